"""Loop bounds and guards that scan isl sets.

The sets here have no dimensions. Their indices are parameters (see `scop/names.py`), so they can be scanned in
any order.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import islpy as isl

from ...scop.affine import Affine
from ...scop.dependences import union
from ...scop.expr import TRUE, ZERO, Expr, index
from ...scop.from_isl import FromIsl
from ...scop.names import ISL_INDEX
from ..plan.nodes import Hint, Loop, Step, when

_PARAM, _SET = isl.dim_type.param, isl.dim_type.set


def project(points: isl.Set, kept: Collection[str]) -> isl.Set:
    """Eliminate the indices that are not `kept`."""
    for position, name in reversed(list(enumerate(points.get_var_names(_PARAM)))):
        if name not in kept and ISL_INDEX.fullmatch(name):
            points = points.project_out(_PARAM, position, 1)
    return points.coalesce()


def along(points: isl.Set, *names: str) -> isl.Set:
    """The set whose dimensions are the indices `names`."""
    points = isl.Set.from_params(points)
    for k, name in enumerate(names):
        points = points.move_dims(_SET, k, _PARAM, points.find_dim_by_name(_PARAM, name), 1)
    return points


def values_of(sets: Iterable[isl.Set], name: str, known: Collection[str]) -> isl.Set:
    """The values that the index `name` has in any of `sets`, in terms of the `known` ones."""
    return along(union(project(points, {*known, name}) for points in sets), name)


def most_points(line: isl.Set) -> int | None:
    """From the first of a set with one dimension to its last, if that has a bound whatever the parameters."""
    longest = isl.Map.from_domain_and_range(line, line).deltas().project_out_all_params().dim_max_val(0)
    return int(longest.to_python()) + 1 if longest.is_int() else None


@dataclass(frozen=True)
class Range:
    """`for index in range(start, stop)`, to be run only if `guard` holds."""

    index: Expr
    guard: Expr
    start: Expr
    stop: Expr
    count: int | None
    """The most iterations, if that is a constant."""

    @staticmethod
    def up_to(index: Expr, stop: Expr) -> Range:
        return Range(index, TRUE, ZERO, stop, None)

    @property
    def extent(self) -> Expr:
        return self.stop - self.start

    def loop(self, body: Iterable[Step], hint: Hint = "") -> list[Step]:
        return when(self.guard, [Loop(self.index, self.start, self.stop, tuple(body), hint=hint)])


@dataclass(frozen=True)
class Scanner:
    """A place in generated code: the indices that have values there, and what is known about them."""

    affine: Affine
    names: frozenset[str]
    context: isl.Set

    @staticmethod
    def outermost(affine: Affine) -> Scanner:
        return Scanner(affine, frozenset(), affine.where(""))

    @property
    def from_isl(self) -> FromIsl:
        return FromIsl(self.affine.parameters)

    def knowing(self, *indices: Expr, given: isl.Set | None = None) -> Scanner:
        context = self.context.intersect(given).coalesce() if given else self.context
        return replace(self, names=self.names | {name.value for name in indices}, context=context)

    def within(self, name: Expr, start: Expr | int, stop: Expr | int) -> Scanner:
        return self.knowing(name, given=self.affine.satisfying(name >= start, name < stop))

    def visible(self, sets: Iterable[isl.Set], *more: str) -> isl.Set:
        return union(project(points, self.names.union(more)) for points in sets)

    def guard(self, sets: Iterable[isl.Set]) -> tuple[Expr, Scanner]:
        """Whether any of `sets` has a point here, and the place where that is so."""
        present = self.visible(sets)
        inside = self.knowing(given=present) if present.n_basic_set() == 1 else self
        return self.from_isl.condition(present.gist_params(self.context)), inside

    def range(self, name: str, sets: Sequence[isl.Set]) -> tuple[Range, Scanner]:
        """A loop over `name` that covers `sets`, and the place inside it."""
        guard, inside = self.guard(sets)
        covered = self.visible(sets, name)
        line = along(covered, name)
        first, last = self.from_isl.bounds(line, 0, inside.context)
        hull = covered.remove_divs() if covered.n_basic_set() == 1 else None
        return Range(index(name), guard, first, last + 1, most_points(line)), inside.knowing(index(name), given=hull)
