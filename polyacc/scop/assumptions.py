"""What the model takes for granted, collected as conditions that each call checks."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

import islpy as isl

from . import strided
from .affine import Affine, both
from .counted import KEPT_OPAQUE
from .effects import Guard
from .expr import FALSE, TRUE, ZERO, Expr, all_of, minimum, product
from .from_isl import FromIsl
from .interface import Assumption
from .intervals import Intervals

FULL_TABLES = "full tables"
"""The assumption that a table has an element for each value that its subscripts can take."""


@dataclass(frozen=True)
class Context:
    """The iterations in which something happens."""

    depth: int = 0
    constraints: str = ""
    certain: bool = True
    """False if it happens in only some of them, depending on data."""

    def within(self, guard: Guard, affine: Affine) -> Context:
        certain = self.certain and all(affine.condition(term) for term in guard)
        return replace(self, constraints=both(self.constraints, affine.constraints(guard)), certain=certain)


class Assumer:
    def __init__(self, affine: Affine, dropped: frozenset[str]) -> None:
        self.affine = affine
        self._dropped = dropped
        self._from_isl = FromIsl(affine.parameters)
        self._made: dict[tuple[str, int, str | None], Expr] = {}
        self._violation = cache(self._find_violation)

    def assumptions(self) -> list[Assumption]:
        return [Assumption(broken, *key) for key, broken in self._made.items()]

    def may_assume(self, key: str) -> bool:
        return key not in self._dropped

    def require(self, broken: Expr, reason: str, line: int, key: str | None = None) -> None:
        if broken is not FALSE:
            self._made[reason, line, key] = self._made.get((reason, line, key), FALSE) | broken

    def proves(self, condition: Expr, context: Context) -> bool:
        failing = self.affine.condition(~condition)
        return bool(failing and self._points(context, failing).is_empty())

    def assume(self, condition: Expr, context: Context, reason: str, line: int, *, fatal: bool = False) -> bool:
        """Prove `condition` in all of `context`, or assume it, or return False.

        If `fatal`, numba raises or misbehaves when the condition fails, so there is nothing to
        lose by assuming it. Otherwise it is assumed only if that leaves the loops their size.
        """
        if (violation := self._violation(condition, context)) is None:
            return False
        broken, plausible = violation
        key = f"{line}: {reason}"
        if fatal and context.certain and (not condition.free or self.affine.condition(condition)):
            self.require(broken, reason, line)
        elif broken is FALSE or (plausible and key not in self._dropped):
            self.require(broken, reason, line, key)
        else:
            return False
        return True

    def assume_if_enabled(self, condition: Expr, guard: Guard, context: Context, reason: str, line: int) -> bool:
        """The same for an affine condition, but only for calls whose flags, as in `if keep:`, let the `guard` hold."""
        flags = [term for term in guard if not term.free and not self.affine.condition(term)]
        key = f"{line}: {reason}, given its flags"
        if not flags or not self.affine.condition(condition) or key in self._dropped:
            return False
        broken, plausible = self._violation(condition, context) or (FALSE, False)
        if plausible:
            self.require(broken & all_of(flags), reason, line, key)
        return plausible

    def assume_in_range(self, subscript: Expr, extent: Expr | None, guard: Guard, context: Context, line: int) -> bool:
        """The same for a subscript that comes from data, by its type and the masks, clamps and `guard` around it.

        It is to be less than the `extent`, or without one, not negative.
        """
        intervals = Intervals(lambda value: self.bounds(value, context))
        found = intervals.of(subscript, guard)
        if not (end := found.high if extent else found.low):
            return False
        broken = intervals.unsound | (end >= extent if extent else end < 0)
        if broken is TRUE or (broken is not FALSE and FULL_TABLES in self._dropped):
            return False
        reason = "a subscript that comes from the data could be out of bounds"
        self.require(self._from_isl.condition(self._points(context)) & broken, reason, line, FULL_TABLES)
        return True

    def bounds(self, value: Expr, context: Context) -> tuple[Expr, Expr] | None:
        """The least and the greatest of an affine value."""
        if not value.free:
            return value, value
        if not self.affine.value(value):
            return None
        return self._from_isl.bounds(self.affine.map("", context.depth, "", [value], context.constraints).range(), 0)

    def _points(self, context: Context, constraint: str = "") -> isl.Set:
        return self.affine.extents_are_sizes(self.affine.set(context.depth, both(context.constraints, constraint)))

    def _find_violation(self, condition: Expr, context: Context) -> tuple[Expr, bool] | None:
        """When the condition may fail, and whether real calls can be expected to avoid that."""
        if failing := self.affine.condition(~condition):
            bad = self._points(context, failing)
            if bad.is_empty():
                return FALSE, True
            return self._from_isl.condition(bad), keeps_size(self._points(context), bad.params())
        broken = ~condition if not condition.free else self._broken_bound(condition, context)
        return None if broken is None else (self._from_isl.condition(self._points(context)) & broken, True)

    def _broken_bound(self, condition: Expr, context: Context) -> Expr | None:
        """Interval arithmetic, for bounds on `x % m` and on subscripts with run-time strides."""
        if condition.op == "sle" and not condition.args[1].free and self.may_assume(KEPT_OPAQUE):
            condition = condition.args[0] < condition.args[1] + 1
        if condition.op not in ("slt", "sge") or condition.args[0].type != "i64" or condition.args[1].free:
            return None
        value, bound = condition.args
        if value.op == "floormod" and not (modulus := value.args[1]).free:
            return (modulus <= 0) | (modulus > bound if condition.op == "slt" else bound > 0)
        if not (form := strided.split(value if condition.op == "sge" else ZERO - value)):
            return None
        least = form.base
        for stride, digit in zip(form.strides, form.digits, strict=True):
            if not (ends := self.bounds(digit, context)):
                return None
            least += minimum(product(stride) * ends[0], product(stride) * ends[1])
        return least < bound if condition.op == "sge" else ZERO - least >= bound


def keeps_size(points: isl.Set, excluded: isl.Set) -> bool:
    """Whether, without the `excluded` parameter values, each loop can still be as long as before."""
    before = points.project_out_all_params()
    after = points.intersect_params(excluded.complement()).project_out_all_params()
    return not after.is_empty() and all(
        before.dim_is_bounded(isl.dim_type.set, k) or not after.dim_is_bounded(isl.dim_type.set, k)
        for k in range(points.dim(isl.dim_type.set))
    )
