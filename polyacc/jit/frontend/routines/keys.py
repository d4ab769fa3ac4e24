"""Sort keys: signed integers in the order that numba sorts numbers in, with NaNs last.

Each function emits code. The intrinsics at the end are for routines to call.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

_FRACTION_BITS = {32: 23, 64: 52}


def is_sortable(dtype: Any) -> bool:
    return isinstance(dtype, types.Integer | types.Boolean) or dtype in (types.float32, types.float64)


def key_type(dtype: Any) -> Any:
    return types.int64 if getattr(dtype, "bitwidth", 1) == 64 else types.int32


def greatest_key(dtype: Any) -> Any:
    return _word(dtype)(key_type(dtype).maxval)


def _word(dtype: Any) -> Any:
    return ir.IntType(key_type(dtype).bitwidth)


def _fold_negatives(builder: Any, bits: Any) -> Any:
    """From sign and magnitude to two's complement, and back."""
    return builder.xor(bits, builder.lshr(builder.ashr(bits, bits.type(bits.type.width - 1)), bits.type(1)))


def _offset(dtype: Any) -> Any:
    """Subtracting it makes -inf the least key, so that the NaNs with a sign bit wrap round to the others."""
    if isinstance(dtype, types.Float):
        return _word(dtype)((1 << _FRACTION_BITS[dtype.bitwidth]) - 1)
    return _word(dtype)(key_type(dtype).minval if dtype in (types.uint32, types.uint64) else 0)


def to_key(builder: Any, number: Any, dtype: Any) -> Any:
    """One to one, so -0.0 comes before 0.0."""
    if isinstance(dtype, types.Float):
        bits = _fold_negatives(builder, builder.bitcast(number, _word(dtype)))
    else:
        bits = (builder.sext if getattr(dtype, "signed", False) else builder.zext)(number, _word(dtype))
    return builder.sub(bits, _offset(dtype))


def from_key(builder: Any, key: Any, dtype: Any) -> Any:
    bits = builder.add(key, _offset(dtype))
    if isinstance(dtype, types.Float):
        real = ir.DoubleType() if dtype == types.float64 else ir.FloatType()
        return builder.bitcast(_fold_negatives(builder, bits), real)
    return builder.trunc(bits, ir.IntType(getattr(dtype, "bitwidth", 1)))


def to_tying_key(builder: Any, number: Any, dtype: Any) -> Any:
    """The same for numbers of which neither is less than the other: both zeros, or any two NaNs."""
    if not isinstance(dtype, types.Float):
        return to_key(builder, number, dtype)
    unsigned = builder.select(builder.fcmp_ordered("==", number, number.type(0)), number.type(0), number)
    is_nan = builder.fcmp_unordered("uno", number, number)
    return builder.select(is_nan, greatest_key(dtype), to_key(builder, unsigned, dtype))


@intrinsic
def key_of(_: Any, dtype: Any) -> Any:
    return key_type(dtype)(dtype), lambda _, builder, __, args: to_key(builder, args[0], dtype)


@intrinsic
def counted(_: Any, count: Any, holds: Any) -> Any:
    """`count + holds`, which stays in the type of `count`."""
    return count(count, holds), lambda _, builder, __, args: builder.add(args[0], builder.zext(args[1], args[0].type))
