"""Symbolic bounds of an index expression over the loops around it, in terms of what those leave fixed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from functools import reduce

from ...scop.expr import ONE, ZERO, Expr, as_extreme, maximum, minimum, power_of_two, total
from .linear import Form, linear_form

_MOST_CASES = 400
"""Each minimum or maximum in a bound doubles them."""


class Extremes:
    """Symbolic range analysis. Terms cancel before they are bounded, so `min(n, 32 * i + 32) - 32 * i` is at most 32.

    None stands for a value that depends on data, or that is too intricate.
    """

    def __init__(self, spans: Mapping[Expr, tuple[Expr, Expr]], fixed: Iterable[Expr] = ()) -> None:
        """`spans` has the first and the last value of each index, from the outermost on. The `fixed` indices stay."""
        self._spans, self._fixed = spans, {name.value for name in fixed}
        self._depths = {name.value: depth for depth, name in enumerate(spans)}
        self._known: dict[Expr, Expr | None] = {}

    def least(self, value: Expr) -> Expr | None:
        negated = self.most(ZERO - value)
        return negated and ZERO - negated

    def most(self, value: Expr) -> Expr | None:
        if not self._varies(value):
            return value
        if value not in self._known and len(self._known) < _MOST_CASES:
            self._known[value] = None
            self._known[value] = self._eliminate(linear_form(value, self._varies))
        return self._known.get(value)

    def _varies(self, value: Expr) -> bool:
        return not value.free <= self._fixed

    def _eliminate(self, form: Form) -> Expr | None:
        """Replace the term with the innermost index. One that holds an index goes before the index itself."""
        terms = [term for term in form if term is not ONE]
        if not terms:
            return form.get(ONE, ZERO)
        term = max(terms, key=lambda t: (max(self._depths.get(n, -1) for n in t.free), t.op != "index"))
        weight, rest = form[term], total(other * w for other, w in form.items() if other is not term)
        if term.op == "floordiv" and (divisor := term.args[1]).op == "const" and divisor.value > 0:
            scaled = self.most(rest * divisor + (term.args[0] - term.args[0] % divisor) * weight)
            return scaled and scaled // divisor
        if term.op == "select":
            arms = [self.most(rest + arm * weight) for arm in term.args[1:]]
            if weight.op == "const" and as_extreme(term) is (minimum if weight.value > 0 else maximum):
                return _picked(minimum, list(filter(None, arms)))
            return _picked(maximum, arms)
        ends = self._ends(term)
        wanted = [ends[weight.value > 0]] if weight.op == "const" else ends
        return _picked(maximum, [end and self.most(rest + end * weight) for end in wanted])

    def _ends(self, term: Expr) -> tuple[Expr | None, Expr | None]:
        """The divisors and the masks in the bounds of a plan are positive."""
        match term.op, term.args:
            case "index", _ if term in self._spans:
                return self._spans[term]
            case "zext", [value] if value.type == "i1":
                return ZERO, ONE
            case "floormod" | "urem", [_, divisor]:
                return ZERO, divisor - 1
            case "and", [_, mask] if not self._varies(mask):
                return ZERO, mask
            case "floordiv" | "udiv" | "sdiv", [value, divisor]:
                low, high, least = self.least(value), self.most(value), maximum(self.least(divisor) or ONE, 1)
                return low and minimum(low, 0) // least, high and maximum(high, 0) // least
            case "lshr" | "ashr" | "shl", [value, shift] if not self._varies(shift):
                power = power_of_two(shift)
                scaled = value * power if term.op == "shl" else value // power
                return scaled, scaled
            case "mul", factors:
                ranges = [(self.least(factor), self.most(factor)) for factor in factors]
                corners = [a and b and a * b for a, b in itertools.product(*ranges)]
                return _picked(minimum, corners), _picked(maximum, corners)
        return None, None


def _picked(pick: Callable[[Expr, Expr], Expr], values: list[Expr | None]) -> Expr | None:
    known = list(filter(None, values))
    return reduce(pick, known) if known and len(known) == len(values) else None
