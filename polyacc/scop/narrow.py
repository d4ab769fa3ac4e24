"""Floats of 16 and 8 bits. They are storage types: to the model an array of them holds integers.

Two operations convert, and their `value` is the name of the format. `widen` gives the float32 that the bits stand for.
`shorten` rounds a float32 or a float64 once, to nearest with ties to even. Lowered code calls them as

    float @polyacc.widen.<format>(i16 | i8)
    i16 | i8 @polyacc.round.<format>(float)
    i16 | i8 @polyacc.round.<format>.f64(double)

`codegen/narrow.py` has their code, and `codegen/narrow_library.py` offers it to numba's own.
"""

from __future__ import annotations

from dataclasses import dataclass

from .expr import Expr, make


@dataclass(frozen=True)
class NarrowFloat:
    name: str
    """That of NumPy or `ml_dtypes`."""
    exponent_bits: int
    fraction_bits: int
    has_infinity: bool = True
    """If not, only the two patterns of all ones are NaN, and what overflows becomes one."""

    @property
    def width(self) -> int:
        return 1 + self.exponent_bits + self.fraction_bits

    @property
    def storage(self) -> str:
        return f"i{self.width}"

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1

    def holds(self, other: NarrowFloat) -> bool:
        """Whether it has every value of the other format."""
        return self.exponent_bits >= other.exponent_bits and self.fraction_bits >= other.fraction_bits

    def widen(self, bits: Expr) -> Expr:
        return make("widen", "float", bits, value=self.name)

    def shorten(self, value: Expr) -> Expr:
        return make("shorten", self.storage, value, value=self.name)


FLOAT16 = NarrowFloat("float16", 5, 10)
BFLOAT16 = NarrowFloat("bfloat16", 8, 7)
E4M3 = NarrowFloat("float8_e4m3fn", 4, 3, has_infinity=False)
E5M2 = NarrowFloat("float8_e5m2", 5, 2)
NARROW_FLOATS = {format.name: format for format in (FLOAT16, BFLOAT16, E4M3, E5M2)}
NARROW_CONVERSIONS = ("widen", "shorten")
