"""Interval analysis of integers that come from data, whose types, masks and clamps may keep a subscript in bounds."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache

from .expr import FALSE, FLOATS, ZERO, Expr, bits, conjuncts, const, maximum, minimum
from .limits import PARAMETER_MAGNITUDE

_WIDEST_TABLE = 16
"""Bits. The range of a wider type says nothing about a real table."""
_MOST_STEPS = 200
"""Each arm of a choice is analysed under its own facts, which could take exponential time."""
_MIRRORED = {"slt": "sgt", "sle": "sge", "ult": "ugt", "ule": "uge"}
_MIRRORED |= {second: first for first, second in _MIRRORED.items()}

_Facts = tuple[Expr, ...]


@dataclass(frozen=True)
class Interval:
    """Inclusive, as signed 64-bit expressions of the inputs. An end that is None is unknown."""

    low: Expr | None = None
    high: Expr | None = None

    def __or__(self, other: Interval) -> Interval:
        low = minimum(self.low, other.low) if self.low and other.low else None
        return Interval(low, maximum(self.high, other.high) if self.high and other.high else None)

    def __and__(self, other: Interval) -> Interval:
        low = maximum(self.low, other.low) if self.low and other.low else self.low or other.low
        return Interval(low, minimum(self.high, other.high) if self.high and other.high else self.high or other.high)

    @property
    def is_natural(self) -> bool:
        return bool(self.low and self.low.op == "const" and self.low.value >= 0)


class Intervals:
    def __init__(self, affine_bounds: Callable[[Expr], tuple[Expr, Expr] | None]) -> None:
        self._affine_bounds = affine_bounds
        self._steps = 0
        self._cached = cache(self._new)
        self.unsound = FALSE
        """A condition on the inputs under which the intervals given so far may be wrong."""

    def of(self, value: Expr, facts: _Facts) -> Interval:
        """Where all the `facts` hold."""
        return self._cached(value, facts)

    def _new(self, value: Expr, facts: _Facts) -> Interval:
        self._steps += 1
        if value.op == "const":
            return Interval(const(value.value), const(value.value))
        if value.type == "i64" and (ends := self._affine_bounds(value)):
            return Interval(*ends)
        found = self._operation(value, facts) if self._steps < _MOST_STEPS else Interval()
        if 1 < (width := bits(value.type)) <= _WIDEST_TABLE:
            found &= Interval(const(-(1 << width - 1)), const((1 << width - 1) - 1))
        for op, bound in _comparisons(value, facts):
            found &= self._satisfying(op, self.of(bound, ()))
        return found

    def _satisfying(self, op: str, bound: Interval) -> Interval:
        """A strict bound that wraps is no less true, as no value satisfies it."""
        low, high = bound.low, bound.high
        if op in ("ult", "ule") and low and high:
            self.unsound |= low < 0
            return Interval(ZERO, high - int(op == "ult"))
        if op in ("slt", "sle"):
            return Interval(None, high and high - int(op == "slt"))
        return Interval(low and low + int(op == "sgt")) if op in ("sgt", "sge") else Interval()

    def _operation(self, value: Expr, facts: _Facts) -> Interval:
        if value.op == "select":
            condition, yes, no = value.args
            return self.of(yes, conjuncts(*facts, condition)) | self.of(no, conjuncts(*facts, ~condition))
        if value.op in ("zext", "sext") and value.args[0].type == "i1":
            return Interval(ZERO, const(1)) if value.op == "zext" else Interval(const(-1), ZERO)
        if value.op in ("zext", "sext"):
            inner, width = self.of(value.args[0], facts), bits(value.args[0].type)
            if value.op == "sext" or inner.is_natural:
                return inner
            return Interval(ZERO, const((1 << width) - 1) if width <= _WIDEST_TABLE else None)
        if value.op not in ("add", "sub", "mul", "and", "floordiv", "floormod", "urem", "ashr", "lshr"):
            return Interval()
        a, b = (self.of(operand, facts) for operand in value.args)
        if value.op == "and":
            return Interval(ZERO, b.high) if b.low and self._assume(b.low >= 0) else Interval()
        return self._arithmetic(value, a, b) if value.type == "i64" else Interval()

    def _arithmetic(self, value: Expr, a: Interval, b: Interval) -> Interval:
        if not (b.low and b.high):
            return Interval()
        if value.op in ("floormod", "urem"):
            return Interval(ZERO, b.high - 1) if self._assume(b.low > 0) else Interval()
        if not (a.low and a.high):
            return Interval()
        limit = 2**30 if value.op == "mul" else PARAMETER_MAGNITUDE
        if not all(self._assume((end > -limit) & (end < limit)) for end in (a.low, a.high, b.low, b.high)):
            return Interval()
        match value.op, value.args[1]:
            case "add", _:
                return Interval(a.low + b.low, a.high + b.high)
            case "sub", _:
                return Interval(a.low - b.high, a.high - b.low)
            case "mul", _ if self._assume((a.low >= 0) & (b.low >= 0)):
                return Interval(a.low * b.low, a.high * b.high)
            case "floordiv", divisor if not divisor.free and self._assume(divisor > 0):
                return Interval(a.low // divisor, a.high // divisor)
            case "ashr" | "lshr", shift if shift.op == "const" and 0 <= shift.value < 62 and self._assume(a.low >= 0):
                return Interval(a.low // (1 << shift.value), a.high // (1 << shift.value))
        return Interval()

    def _assume(self, condition: Expr) -> bool:
        if condition is not FALSE:
            self.unsound |= ~condition
        return condition is not FALSE


def _comparisons(value: Expr, facts: _Facts) -> Iterable[tuple[str, Expr]]:
    """Each fact about an integer, as `value op bound`."""
    for fact in (fact for fact in facts if fact.op in _MIRRORED and value.type not in FLOATS):
        left, right = fact.args
        if left is value:
            yield fact.op, right
        elif right is value:
            yield _MIRRORED[fact.op], left
