"""Double-double arithmetic: a number as the sum of two float64, which has about 104 bits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from ..scop.expr import Expr
from ..scop.floats import Double


@dataclass(frozen=True)
class Pair:
    high: Double
    """The nearest float64."""
    low: Double

    @staticmethod
    def of(value: Operand) -> Pair:
        if isinstance(value, Pair):
            return value
        if isinstance(value, Fraction):
            return Pair(*map(Double.of, expansion(value, 2)))
        return Pair(Double.of(value), Double.of(0))

    def __add__(self, operand: Operand) -> Pair:
        other = Pair.of(operand)
        (high, error), (low, rest) = self.high.two_sum(other.high), self.low.two_sum(other.low)
        partial = _normalised(high, error + low)
        return _normalised(partial.high, partial.low + rest)

    def __neg__(self) -> Pair:
        return Pair(-self.high, -self.low)

    def __sub__(self, operand: Operand) -> Pair:
        return self + -Pair.of(operand)

    def __mul__(self, operand: Operand) -> Pair:
        other = Pair.of(operand)
        high, error = self.high.two_product(other.high)
        return _normalised(high, self.high.call("fma", other.low, self.low.call("fma", other.high, error)))

    def __truediv__(self, operand: Operand) -> Pair:
        other = Pair.of(operand)
        first = self.high / other.high
        return _normalised(first, (self - other * first).high / other.high)

    def sqrt(self) -> Pair:
        root = self.high.call("sqrt")
        correction = (self - Pair(*root.two_product(root))).high / (root * 2)
        return _normalised(root, correction.provided(root > 0, 0))

    def scaled(self, exponent: Expr) -> Pair:
        return Pair(self.high.scaled(exponent), self.low.scaled(exponent))

    def provided(self, condition: Expr, otherwise: Operand) -> Pair:
        other = Pair.of(otherwise)
        return Pair(self.high.provided(condition, other.high), self.low.provided(condition, other.low))


Operand = Pair | Double | Fraction | float


def _normalised(large: Double, small: Double) -> Pair:
    total = large + small
    return Pair(total, small - (total - large))


def expansion(value: Fraction, count: int) -> list[float]:
    """Floats that add up to nearly `value`, the largest first."""
    parts: list[float] = []
    for _ in range(count):
        parts.append(float(value - sum(map(Fraction, parts))))
    return parts


def polynomial(x: Pair, coefficients: Sequence[Fraction], precise: int) -> Pair:
    """By Horner's rule, from the constant term on. The terms after the first `precise` are small enough for float64."""
    tail = Double.of(0)
    for coefficient in reversed(coefficients[precise:]):
        tail = tail.call("fma", x.high, float(coefficient))
    result = Pair.of(tail)
    for coefficient in reversed(coefficients[:precise]):
        result = result * x + coefficient
    return result
