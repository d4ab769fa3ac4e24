"""Value range analysis: how large an integer can become in a kernel, in terms of what the host knows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from ...scop.expr import ONE, Expr, Substitution, as_extreme, const, float_value, make, maximum, postorder
from ...scop.floats import exceeds, float_product, float_total

_LIMIT = 2**31 - 2**10
"""With room for the rounding of the bound itself."""
_FEW = 1 << 12
_MOST_TERMS = 64

Polynomial = Mapping[tuple[int, ...], float]
"""Coefficients, by the numbers of the factors. No factor or coefficient is negative."""


@dataclass(frozen=True)
class ValueRange:
    """`low <= value <= high`, and `abs(value) <= size`."""

    size: Polynomial
    low: float = -math.inf
    high: float = math.inf

    @staticmethod
    def between(low: float, high: float) -> ValueRange:
        return ValueRange({(): max(-low, high)}, low, high)

    def __add__(self, other: ValueRange) -> ValueRange:
        size = {term: self.size.get(term, 0) + other.size.get(term, 0) for term in (*self.size, *other.size)}
        return ValueRange(size, self.low + other.low, self.high + other.high)

    def __neg__(self) -> ValueRange:
        return ValueRange(self.size, -self.high, -self.low)

    def __mul__(self, other: ValueRange) -> ValueRange:
        size: dict[tuple[int, ...], float] = {}
        for (ours, a), (theirs, b) in itertools.product(self.size.items(), other.size.items()):
            term = tuple(sorted(ours + theirs))
            size[term] = size.get(term, 0) + a * b
        ends = [a * b if a and b else 0 for a in (self.low, self.high) for b in (other.low, other.high)]
        return ValueRange(size, min(ends), max(ends))

    def __or__(self, other: ValueRange) -> ValueRange:
        """Either value."""
        size = {term: max(self.size.get(term, 0), other.size.get(term, 0)) for term in (*self.size, *other.size)}
        return ValueRange(size, min(self.low, other.low), max(self.high, other.high))


@dataclass(frozen=True)
class Span:
    """An index takes values from `first` up to, but without, `stop`. With no `stop` it is just `first`."""

    first: Expr
    stop: Expr | None = None


class ValueRanges:
    """The bounds are true only where `too_large` does not hold, as they take no account of wrapping."""

    def __init__(self, spans: Mapping[Expr, Sequence[Span]], typical: Substitution) -> None:
        """`typical` gives the inputs of a large call."""
        self._spans, self._typical = spans, typical
        self._typical_factors: list[float] = []
        self._known: dict[Expr, ValueRange | None] = {}
        self._factors: dict[Expr, int] = {}

    def is_small(self, value: Expr) -> bool:
        """Whether its bound fits in 32 bits for a large call. A looser one would only make such calls compile twice."""
        if not (found := self._of(value)):
            return False
        terms = (c * math.prod(self._typical_factors[k] for k in term) for term, c in found.size.items())
        return sum(terms) < _LIMIT / 4

    def too_large(self, small: Collection[Expr]) -> Expr:
        """A condition on the inputs that holds if one of `small` may need more than 32 bits, or anything may wrap."""
        bounds = (
            found if value in small else found * ValueRange({(): 1 / _LIMIT})
            for value, found in self._known.items()
            if found and (value in small or value.free or found.low > -math.inf)
        )
        factors, size = list(self._factors), reduce(ValueRange.__or__, bounds, ValueRange({})).size
        terms = (float_product([const(c, "double"), *(factors[k] for k in term)]) for term, c in size.items())
        return ~exceeds(_LIMIT, float_total(terms, 0))

    def _of(self, root: Expr) -> ValueRange | None:
        """None for a value that depends on data, or that may be huge whatever the inputs."""
        for node in postorder([root], lambda node: node.type == "i64" and node not in self._known):
            if node not in self._known:
                self._known[node] = None  # what an index that depends on itself finds
                self._known[node] = self._new(node) if node.type == "i64" else None
        return self._known[root]

    def _factor(self, value: Expr) -> Polynomial:
        if value not in self._factors:
            self._factors[value], typical = len(self._factors), self._typical(value)
            self._typical_factors.append(float_value(typical) if typical.op == "const" else 1)
        return {(self._factors[value],): 1}

    def _new(self, node: Expr) -> ValueRange | None:
        if not node.free and node.op != "const":
            return self._parameter(node)
        if node.op == "const":
            found: ValueRange | None = ValueRange.between(node.value, node.value)
        else:
            found = self._index(node) if node.op == "index" else self._operation(node)
        if found and max(-found.low, found.high) <= _FEW:
            found = ValueRange.between(found.low, found.high)
        return found if found and len(found.size) <= _MOST_TERMS and max(found.size.values()) < 2**40 else None

    def _parameter(self, node: Expr) -> ValueRange:
        """The host knows its value. Bounds from its operands are kept only where overflow cannot falsify them."""
        size = self._factor(make("uitofp", "double", maximum(node, const(0) - node)))
        derived = self._operation(node)
        if derived and (node.op == "select" or max(-derived.low, derived.high) < _LIMIT):
            return replace(derived, size=size)
        return ValueRange(size, 1) if node.op == "shl" and node.args[0] is ONE else ValueRange(size)

    def _index(self, name: Expr) -> ValueRange | None:
        found = []
        for span in self._spans.get(name, ()):
            first, stop = self._of(span.first), self._of(span.stop or span.first)
            if not first or not stop:
                return None
            found.append(ValueRange((first | stop).size, first.low, max(stop.high - bool(span.stop), first.low)))
        return reduce(ValueRange.__or__, found) if found else None

    def _operation(self, node: Expr) -> ValueRange | None:
        if node.op == "zext" and node.args[0].type == "i1":
            return ValueRange.between(0, 1)
        operands = [self._known[arg] for arg in node.args[node.op == "select" :]]
        if len(operands) != 2 or not (a := operands[0]) or not (b := operands[1]):
            return None
        match node.op:
            case "add" | "sub":
                return a + (b if node.op == "add" else -b)
            case "mul":
                return a * b
            case "select":
                return _chosen(node, a, b)
            case "floordiv":
                return self._quotient(a, b, node.args[1])
            case "udiv" if a.low >= 0:
                return replace(self._quotient(a, b, node.args[1]), low=0)
            case "floormod":
                return ValueRange(b.size, min(b.low + 1, 0), max(b.high - 1, 0))
            case "urem" if a.low >= 0:
                return ValueRange(b.size if b.low >= 0 else self._remainder(a, node.args[1]), 0, a.high)
            case "and" if a.low >= 0 or b.low >= 0:
                return replace(a if a.low >= 0 else b, low=0)
            case "xor" | "or" if a.low >= 0 and b.low >= 0:
                return replace(a + b, low=0)
            case "shl" if b.low >= 0 and b.high < 31:
                return a * ValueRange.between(2**b.low, 2**b.high)
            case "lshr" if a.low >= 0 and b.low >= 0 and b.high < 32:
                return replace(a, low=0)
        return None

    def _quotient(self, a: ValueRange, b: ValueRange, divisor: Expr) -> ValueRange:
        """Rounding down makes a negative quotient larger by up to one."""
        if divisor.free or divisor.op == "const":
            shrunk = a * ValueRange({(): 1 / max(b.low, 1)})
        else:
            least = make("uitofp", "double", maximum(divisor, 1))
            shrunk = a * ValueRange(self._factor(make("fdiv", "double", const(1, "double"), least)))
        size = (shrunk + ValueRange.between(0, 1)).size
        if b.low < 0:
            return ValueRange(size)
        return ValueRange(size, min(a.low, 0), max(a.high, 0) / max(b.low, 1))

    def _remainder(self, a: ValueRange, divisor: Expr) -> Polynomial:
        """A negative divisor is a huge one here."""
        return a.size if divisor.free else self._factor(make("uitofp", "double", divisor))


def _chosen(choice: Expr, a: ValueRange, b: ValueRange) -> ValueRange:
    """A minimum or a maximum says more than any other choice."""
    if not (extreme := as_extreme(choice)):
        return a | b
    pick = max if extreme is maximum else min
    low, high = pick(a.low, b.low), pick(a.high, b.high)
    # A cap that is not negative, such as a grid's limit, makes nothing larger.
    return ValueRange(a.size if pick is min and b.low >= 0 else (a | b).size, low, high)
