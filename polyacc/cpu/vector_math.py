"""`exp` and `log` as plain arithmetic, which vectors can do. They err by about one unit in the last place."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Context
from fractions import Fraction

import numpy as np

from ..scop.expr import Expr, const, make, select
from ..scop.fastmath import APPROXIMATE, CONTRACT

_LN2 = Fraction(Context(prec=40).ln(2))
_FUSED = frozenset({CONTRACT})


@dataclass(frozen=True)
class _Format:
    type: str
    integer: str
    fraction_bits: int
    bias: int
    exp_degree: int
    log_terms: int

    def number(self, value: Expr | float) -> Expr:
        if isinstance(value, Expr):
            return value
        return const(float(np.float32(value)) if self.type == "float" else value, self.type)

    def add(self, a: Expr, b: Expr | float) -> Expr:
        return make("fadd", self.type, a, self.number(b), flags=_FUSED)

    def subtract(self, a: Expr, b: Expr | float) -> Expr:
        return make("fsub", self.type, a, self.number(b), flags=_FUSED)

    def times(self, a: Expr, b: Expr | float) -> Expr:
        return make("fmul", self.type, a, self.number(b), flags=_FUSED)

    def compare(self, a: Expr, predicate: str, b: float) -> Expr:
        return make(predicate, "i1", a, self.number(b))

    def bits(self, value: Expr) -> Expr:
        return make("bitcast", self.integer, value)

    def from_bits(self, bits: Expr) -> Expr:
        return make("bitcast", self.type, bits)

    def shifted(self, op: str, bits: Expr, count: int) -> Expr:
        return make(op, self.integer, bits, const(count, self.integer))

    def pattern(self, value: float) -> int:
        """The bits of a positive, normal number."""
        fraction, exponent = math.frexp(value)
        return ((exponent + self.bias - 1) << self.fraction_bits) + int((2 * fraction - 1) * 2**self.fraction_bits)

    @property
    def ln2(self) -> tuple[float, float]:
        """In two parts, the first so short that its product with any exponent is exact."""
        scale = 1 << self.fraction_bits - self.bias.bit_length()
        high = Fraction(round(_LN2 * scale), scale)
        return float(high), float(_LN2 - high)

    def polynomial(self, x: Expr, coefficients: Sequence[float]) -> Expr:
        """From the constant term up. The even and the odd terms make two chains, each half as long as Horner's."""
        square, halves = self.times(x, x), []
        for *lower, highest in (coefficients[::2], coefficients[1::2]):
            value = self.number(highest)
            for coefficient in reversed(lower):
                value = self.add(self.times(value, square), coefficient)
            halves.append(value)
        return self.add(self.times(halves[1], x), halves[0])


_FORMATS = {"float": _Format("float", "i32", 23, 127, 8, 5), "double": _Format("double", "i64", 52, 1023, 13, 11)}


def _exp(x: Expr, f: _Format) -> Expr:
    """exp(k ln 2 + r) = 2^k exp(r), with Taylor's series for |r| <= ln 2 / 2."""
    high, low = f.ln2
    rounder = 1.5 * 2**f.fraction_bits  # adding it leaves an integer, in the lowest bits
    rounded = f.add(f.times(x, 1 / math.log(2)), rounder)
    k = f.subtract(rounded, rounder)
    r = f.subtract(f.subtract(x, f.times(k, high)), f.times(k, low))
    series = f.polynomial(r, [1 / math.factorial(n) for n in range(2, f.exp_degree + 1)])
    value = f.add(f.add(f.times(f.times(r, r), series), r), 1)
    # 2^k comes as two factors, because on its own it can overflow or be subnormal.
    exponents = f.bits(rounded) + (2 * f.bias - f.pattern(rounder))
    first = f.shifted("lshr", exponents, 1)
    for exponent in (first, exponents - first):
        value = f.times(value, f.from_bits(f.shifted("shl", exponent, f.fraction_bits)))
    beyond = (f.bias + f.fraction_bits + 2) * math.log(2)
    value = select(f.compare(x, "folt", -beyond), f.number(0), value)
    return select(f.compare(x, "fogt", beyond), f.number(math.inf), value)


def _log(x: Expr, f: _Format) -> Expr:
    """log(2^k (1 + u)) = k ln 2 + 2 atanh(s), where 1 + u is within a factor of sqrt 2 of one, and s = u / (2 + u)."""
    high, low = f.ln2
    unit, is_subnormal = 2.0**f.fraction_bits, f.compare(x, "folt", 2.0 ** (1 - f.bias))
    lowest = f.pattern(math.sqrt(0.5))
    moved = f.bits(select(is_subnormal, f.times(x, unit), x)) + (f.pattern(1) - lowest)
    biased = f.from_bits(f.shifted("lshr", moved, f.fraction_bits) + f.pattern(unit))
    k = f.subtract(biased, select(is_subnormal, f.number(unit + f.bias + f.fraction_bits), f.number(unit + f.bias)))
    u = f.subtract(f.from_bits((moved & const((1 << f.fraction_bits) - 1, f.integer)) + lowest), 1)
    s = make("fdiv", f.type, u, f.add(u, 2))
    square, half = f.times(s, s), f.times(f.times(u, 0.5), u)
    series = f.times(square, f.polynomial(square, [2 / (2 * n + 3) for n in range(f.log_terms)]))
    # 2s = u - half + s * half, and u is exact, so the roundings are all in small terms.
    small = f.add(f.times(s, f.add(half, series)), f.times(k, low))
    value = f.add(f.times(k, high), f.subtract(u, f.subtract(half, small)))
    value = select(f.compare(x, "folt", math.inf), value, x)
    edge = select(f.compare(x, "foeq", 0), f.number(-math.inf), f.number(math.nan))
    return select(f.compare(x, "fole", 0), edge, value)


_FUNCTIONS: dict[str, Callable[[Expr, _Format], Expr]] = {"exp": _exp, "log": _log}


def is_approximate(node: Expr) -> bool:
    """Whether it is a call that is to be written out."""
    return APPROXIMATE in node.flags


def written_out(call: Expr) -> Expr:
    return _FUNCTIONS[call.value](call.args[0], _FORMATS[call.type])
