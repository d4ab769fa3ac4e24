"""The conversions of floats of 16 and 8 bits in integer arithmetic, for where there is no instruction.

They give the bits of NumPy and `ml_dtypes`, except that a NaN may lose its payload.
"""

from __future__ import annotations

from ..scop.expr import Expr, const, make, minimum, select
from ..scop.narrow import BFLOAT16, FLOAT16, NARROW_FLOATS, NarrowFloat

_FRACTION_BITS, _BIAS, _INFINITY = 23, 127, 0x7F800000
"""Of a float32."""


def spelled_out(conversion: Expr) -> Expr:
    """The result may still convert between a float16 and a float32, for which the target may have an instruction."""
    (value,), format = conversion.args, NARROW_FLOATS[conversion.value]
    if conversion.op == "shorten":
        return format.shorten(_rounded_to_odd(value)) if value.type == "double" else _shortened(value, format)
    if format is BFLOAT16:
        return _float(_shifted("shl", make("zext", "i32", value), 16))
    return _widened_half(value) if format is FLOAT16 else _widened_byte(value, format)


def _widened_half(half: Expr) -> Expr:
    """No float32 on the way is subnormal, as processors are slow with those."""
    bits = make("zext", "i32", half)
    size = bits & const(0x7FFF, "i32")
    moved = _shifted("shl", size, _FRACTION_BITS - FLOAT16.fraction_bits)
    normal = moved + (_BIAS - FLOAT16.bias << _FRACTION_BITS)
    normal = select(size >= _infinity(FLOAT16), moved | const(_INFINITY, "i32"), normal)
    subnormal = make("fmul", "float", make("sitofp", "float", size), const(_least(FLOAT16), "float"))
    magnitude = select(size < 1 << FLOAT16.fraction_bits, _bits(subnormal), normal)
    return _float(magnitude | _shifted("shl", bits - size, 16))


def _widened_byte(byte: Expr, format: NarrowFloat) -> Expr:
    """Its fields are moved to those of a float16, and a factor makes up for the other bias."""
    half = _shifted("shl", make("zext", "i16", byte), 8)
    if spare := FLOAT16.exponent_bits - format.exponent_bits:
        size = half & const(0x7F00, "i16")
        half = half - size | select(size.equals(0x7F00), size, _shifted("lshr", size, spare))
    return make("fmul", "float", FLOAT16.widen(half), const(2.0 ** (FLOAT16.bias - format.bias), "float"))


def _shortened(value: Expr, format: NarrowFloat) -> Expr:
    size, dropped = _bits(value) & const(0x7FFFFFFF, "i32"), _FRACTION_BITS - format.fraction_bits
    is_odd = _shifted("lshr", size, dropped) & const(1, "i32")
    rebias = _BIAS - format.bias << _FRACTION_BITS
    result = _shifted("lshr", size + ((1 << dropped - 1) - 1 - rebias) + is_odd, dropped)
    all_ones = (1 << format.width - 1) - 1
    if rebias:  # The floats just above `rounder` are as far apart as the format's subnormal numbers.
        rounder = const(_least(format) * 2**_FRACTION_BITS, "float")
        subnormal = _bits(make("fadd", "float", _float(size), rounder)) - _bits(rounder)
        result = select(size < rebias + (1 << _FRACTION_BITS), subnormal, result)
        result = minimum(result, _infinity(format) if format.has_infinity else all_ones)
    if format.has_infinity:
        quiet = const(_infinity(format) | 1 << format.fraction_bits - 1, "i32")
        result = select(size > _INFINITY, quiet, result)
    return make("trunc", format.storage, result | _shifted("lshr", _bits(value) - size, 32 - format.width))


def _rounded_to_odd(value: Expr) -> Expr:
    """A float32 whose last bit notes whether anything was cut off, so that rounding it again is as rounding once."""
    nearest = make("fptrunc", "float", value)
    back = make("fpext", "double", nearest)
    grew = make("fogt", "i1", *(make("call", "double", each, value="fabs") for each in (back, value)))
    odd = _bits(nearest) - make("zext", "i32", grew) | const(1, "i32")
    return select(make("fone", "i1", back, value), _float(odd), nearest)


def _infinity(format: NarrowFloat) -> int:
    return (1 << format.exponent_bits) - 1 << format.fraction_bits


def _least(format: NarrowFloat) -> float:
    return 2.0 ** (1 - format.bias - format.fraction_bits)


def _shifted(op: str, bits: Expr, count: int) -> Expr:
    return make(op, bits.type, bits, const(count, bits.type))


def _bits(value: Expr) -> Expr:
    return make("bitcast", "i32", value)


def _float(bits: Expr) -> Expr:
    return make("bitcast", "float", bits)
