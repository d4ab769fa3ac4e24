"""Peel the edges off a row whose subscripts wrap around or are clamped there, so that the rest suits vectors.

for j: f(a[(j + 1) % n], a[max(j - 1, 0)])   ->   j < 2 as it is;  f(a[j + 1], a[j - 1]);  j = n - 1 as it is
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..ppcg.analysis.nesting import Part, instances, map_instances
from ..scop.effects import accesses
from ..scop.expr import Expr, Substitution, const, maximum, minimum
from ..scop.normal.reindexing import slope, solved
from ..scop.polynomials import Polynomial
from .tasks import Limits

_EDGE = 64
"""A test against a larger constant is taken for one at the far end of the row."""


@dataclass(frozen=True)
class Interior:
    parts: tuple[Part, ...]
    starts: Sequence[Expr]
    stops: Sequence[Expr]

    def within(self, limits: Limits) -> Limits:
        start, stop = limits.start, limits.stop
        for each in self.starts:
            start = maximum(start, each)
        for each in self.stops:
            stop = minimum(stop, each)
        start = minimum(start, maximum(limits.stop, limits.start))
        return Limits(start, maximum(stop, start))


def interior_of(parts: Sequence[Part], index: Expr, sizes: Collection[Expr]) -> Interior | None:
    """None if no subscript chooses by the index. The model has bounded the `sizes`, so sums of them cannot overflow."""
    plain = _Inside(index, sizes)
    subscripts = (s for instance in instances(parts) for each in accesses(instance.body) for s in each.subscripts)
    same = Substitution({subscript: plain(subscript) for subscript in subscripts})
    if not plain.starts and not plain.stops:
        return None
    changed = tuple(map_instances(part, lambda instance: instance.rewritten(same)) for part in parts)
    return Interior(changed, list(plain.starts), list(plain.stops))


class _Inside(Substitution):
    """Gives each test of the index the outcome that it has in the middle of a row, and notes where that holds."""

    def __init__(self, index: Expr, sizes: Collection[Expr]) -> None:
        super().__init__()
        self._index, self._sizes = index, sizes
        self.starts: dict[Expr, None] = {}
        self.stops: dict[Expr, None] = {}

    def rewrite(self, node: Expr) -> Expr:
        if node.free != self._index.free or len(node.args) != 2:
            return node
        if node.op == "floormod" and self._is_length(node.args[1]):
            return self._without_remainder(*node.args) or node
        is_test = node.op in ("slt", "sle", "sgt", "sge") and node.args[0].type == "i64"
        return (self._outcome(node) if is_test else None) or node

    def _is_length(self, period: Expr) -> bool:
        return period.value > _EDGE if period.op == "const" and period.type == "i64" else period in self._sizes

    def _without_remainder(self, value: Expr, period: Expr) -> Expr | None:
        for near in (value, Polynomial.of(value - period).value):
            shift = Polynomial.of(near - self._index)
            if shift.terms.keys() <= {()} and abs(shift.constant) <= _EDGE:
                self.starts[const(-shift.constant)] = self.stops[period - shift.constant] = None
                return near
        return None

    def _outcome(self, test: Expr) -> Expr | None:
        """The test is brought into the form `difference >= 0`."""
        a, b = test.args if test.op in ("sgt", "sge") else test.args[::-1]
        difference = a - b - int(test.op in ("sgt", "slt"))
        if (rises := slope(difference, self._index)) not in (1, -1):
            return None
        turn = Polynomial.of(solved(difference, self._index, const(0)) + int(rises < 0))  # the first beyond the change
        if not all(factor in self._sizes for term in turn.terms for factor in term):
            return None
        is_near_start = turn.terms.keys() <= {()} and turn.constant <= _EDGE
        (self.starts if is_near_start else self.stops)[turn.value] = None
        return const(is_near_start == (rises > 0), "i1")
