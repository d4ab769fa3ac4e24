"""Python's operators on float64 expressions, for estimates and for the numerical code that the compiler writes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

from .expr import BYTES, Expr, const, make, maximum, minimum, select


@dataclass(frozen=True)
class Double:
    """Each operation is rounded by itself."""

    node: Expr

    @staticmethod
    def of(value: Double | Expr | float) -> Double:
        if isinstance(value, Double):
            return value
        return Double(value if isinstance(value, Expr) else const(value, "double"))

    @staticmethod
    def sum(terms: Iterable[Double]) -> Double:
        return Double(float_total(each.node for each in terms))

    def _binary(self, op: str, other: Double | float, type: str = "double") -> Expr:
        return make(op, type, self.node, Double.of(other).node)

    def __add__(self, other: Double | float) -> Double:
        return Double(self._binary("fadd", other))

    def __sub__(self, other: Double | float) -> Double:
        return Double(self._binary("fsub", other))

    def __mul__(self, other: Double | float) -> Double:
        return Double(self._binary("fmul", other))

    def __truediv__(self, other: Double | float) -> Double:
        return Double(self._binary("fdiv", other))

    def __neg__(self) -> Double:
        return Double(make("fneg", "double", self.node))

    def __abs__(self) -> Double:
        return self.call("fabs")

    def __lt__(self, other: Double | float) -> Expr:
        return self._binary("folt", other, "i1")

    def __le__(self, other: Double | float) -> Expr:
        return self._binary("fole", other, "i1")

    def __gt__(self, other: Double | float) -> Expr:
        return self._binary("fogt", other, "i1")

    def equals(self, other: Double | float) -> Expr:
        return self._binary("foeq", other, "i1")

    def call(self, function: str, *others: Double | float) -> Double:
        return Double(make("call", "double", self.node, *(Double.of(each).node for each in others), value=function))

    def at_least(self, other: Double | float) -> Double:
        return Double.of(other).provided(self < other, self)

    def at_most(self, other: Double | float) -> Double:
        return self.provided(self < other, other)

    def provided(self, condition: Expr, otherwise: Double | float) -> Double:
        return Double(select(condition, self.node, Double.of(otherwise).node))

    @property
    def exponent(self) -> Expr:
        """The binary logarithm of a normal number's magnitude, rounded down."""
        return (make("bitcast", "i64", self.node) // (1 << 52) & const(0x7FF)) - 1023

    def scaled(self, exponent: Expr) -> Double:
        """Times a power of two, in two steps so that each factor is a normal number."""
        exponent = minimum(maximum(exponent, -2000), 2000)
        return self * _power_of_two(exponent // 2) * _power_of_two(exponent - exponent // 2)

    def two_sum(self, other: Double) -> tuple[Double, Double]:
        """The rounded sum and its exact error (Knuth)."""
        total = self + other
        theirs = total - self
        return total, (self - (total - theirs)) + (other - theirs)

    def two_product(self, other: Double) -> tuple[Double, Double]:
        """The rounded product and its exact error."""
        product = self * other
        return product, self.call("fma", other, -product)


def _power_of_two(exponent: Expr) -> Double:
    """For an exponent from -1022 to 1023."""
    return Double(make("bitcast", "double", (exponent + 1023) * (1 << 52)))


def resized(value: Expr, type: str) -> Expr:
    return make("fptrunc" if BYTES[type] < BYTES[value.type] else "fpext", type, value)


def exceeds(a: Expr | float, b: Expr | float) -> Expr:
    """Whether the double `a` is greater than `b`."""
    return Double.of(b) < Double.of(a)


def volume(extents: Iterable[Expr]) -> Expr:
    """A product of integers as a double, which cannot overflow."""
    return float_product(make("sitofp", "double", extent) for extent in extents)


def float_total(terms: Iterable[Expr], start: float = -0.0) -> Expr:
    return reduce(lambda a, b: make("fadd", "double", a, b), terms, const(start, "double"))


def float_product(factors: Iterable[Expr]) -> Expr:
    return reduce(lambda a, b: make("fmul", "double", a, b), factors, const(1, "double"))


def is_finite(value: Expr) -> Expr:
    return make("folt", "i1", make("call", value.type, value, value="fabs"), const(math.inf, value.type))
