"""numba types for the floats of 16 and 8 bits, which are only stored (as C's `__fp16` is).

A `Narrow` is no number to numba, so none of numba's arithmetic accepts its bits, while all that only moves elements
works as it is. `numba.typeof` never gives these types, so code that polyacc does not compile is as it was.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba.core import boxing, cgutils, pythonapi, sigutils, types, typing
from numba.core.typeconv import Conversion
from numba.extending import NativeValue, box, lower_cast, models, register_model, unbox
from numba.np.numpy_support import map_layout
from numpy.typing import NDArray

from ..codegen.narrow_library import definition
from ..runtime.dtypes import dtype_named, format_of
from ..scop.narrow import NARROW_FLOATS

_STICKY = (1 << 11) - 1
"""The bits of a 64-bit integer that a float64 may lose."""


class Narrow(types.Type):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.bitwidth = NARROW_FLOATS[name].width

    def can_convert_to(self, context: Any, other: Any) -> Any:
        if other == types.float32:
            return Conversion.promote
        return context.can_convert(types.float32, other) if _is_real(other) or _is_complex(other) else None

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.unsafe if _is_real(other) else None

    def unify(self, context: Any, other: Any) -> Any:
        if isinstance(other, Narrow):
            return types.float32
        return context.unify_pairs(types.float32, other) if _is_real(other) or _is_complex(other) else None

    def cast_python_value(self, value: Any) -> Any:
        return dtype_named(self.name).type(value)


NARROW = {name: Narrow(name) for name in NARROW_FLOATS}
_ARRAY_TYPES: dict[object, Any] = {}


def _is_real(type: Any) -> bool:
    return isinstance(type, types.Integer | types.Float | types.Boolean | Narrow) and type != types.float16


def _is_complex(type: Any) -> bool:
    return isinstance(type, types.Complex)


@register_model(Narrow)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, type: Narrow) -> None:
        super().__init__(manager, type, ir.IntType(type.bitwidth))


def _convert(context: Any, builder: Any, symbol: str, result: Any, value: Any) -> Any:
    """A region keeps a conversion as a call, for each target to make its own."""
    if symbol not in builder.module.globals and not getattr(builder, "is_for_region", False):
        context.active_code_library.add_llvm_module(llvm.parse_assembly(definition(symbol)))
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, [value.type]), symbol)
    return builder.call(function, [value])


@lower_cast(Narrow, types.Number)
@lower_cast(Narrow, types.Boolean)
@lower_cast(Narrow, Narrow)
def _widen(context: Any, builder: Any, source: Narrow, target: Any, value: Any) -> Any:
    single = _convert(context, builder, f"polyacc.widen.{source}", ir.FloatType(), value)
    return context.cast(builder, single, types.float32, target)


@lower_cast(types.Float, Narrow)
@lower_cast(types.Integer, Narrow)
@lower_cast(types.Boolean, Narrow)
def _round(context: Any, builder: Any, source: Any, target: Narrow, value: Any) -> Any:
    """Once. An integer that float32 cannot hold overflows every format but bfloat16."""
    source = types.unliteral(source)
    is_long = target.name == "bfloat16" and isinstance(source, types.Integer) and source.bitwidth > 16
    if is_long and source.bitwidth == 64:
        value = _rounded_to_odd(builder, value, source.signed)
    exact, suffix = (types.float64, ".f64") if is_long or source == types.float64 else (types.float32, "")
    value = context.cast(builder, value, source, exact)
    return _convert(context, builder, f"polyacc.round.{target}{suffix}", ir.IntType(target.bitwidth), value)


def _rounded_to_odd(builder: Any, value: Any, is_signed: bool) -> Any:
    """An integer that float64 holds, and that lies on the same side of each tie of a shorter format."""
    word, limit = value.type, 1 << 53
    sticky = builder.add(builder.and_(value, word(_STICKY)), word(_STICKY))
    odd = builder.and_(builder.or_(value, sticky), word(~_STICKY))
    is_exact = builder.icmp_unsigned("<", builder.add(value, word(limit * is_signed)), word(limit << is_signed))
    return builder.select(is_exact, value, odd)


@box(Narrow)
def _box(type: Narrow, value: Any, boxer: Any) -> Any:
    return boxer.box(types.float32, boxer.context.cast(boxer.builder, value, type, types.float32))


@unbox(Narrow)
def _unbox(type: Narrow, value: Any, unboxer: Any) -> Any:
    double = unboxer.unbox(types.float64, value)
    return NativeValue(unboxer.context.cast(unboxer.builder, double.value, types.float64, type), double.is_error)


def _box_array(type: Any, value: Any, boxer: Any) -> Any:
    """numba asks `as_dtype` for the dtype, and that has no way to learn of a new type."""
    if not isinstance(type.dtype, Narrow):
        return boxing.box_array(type, value, boxer)
    dtype = boxer.env_manager.read_const(boxer.env_manager.add_const(dtype_named(type.dtype.name)))
    array = boxer.pyapi.nrt_adapt_ndarray_to_python(type, value, dtype)
    boxer.context.nrt.decref(boxer.builder, type, value)
    return array


pythonapi._boxers.functions[types.Array] = _box_array


def narrow_type_of(value: Any) -> Any:
    """The type of an array, a scalar, a dtype or a class of one of the formats, or of a tuple with one. Else None."""
    if isinstance(value, np.ndarray):
        return None if isinstance(value, np.ma.MaskedArray) else array_type_of(value)
    if isinstance(value, np.generic):
        return types.float32 if format_of(value.dtype) else None
    if isinstance(value, np.dtype):
        return (name := format_of(value)) and types.DType(NARROW[name])
    if isinstance(value, type):
        return types.NumberClass(NARROW[value.__name__]) if _is_narrow_class(value) else None
    if isinstance(value, tuple) and is_narrow(value):
        return types.BaseTuple.from_types([type_of(item) for item in value], type(value))
    return None


def is_narrow(value: Any) -> bool:
    """Whether `narrow_type_of` is for it."""
    return any(map(is_narrow, value)) if isinstance(value, tuple) else narrow_type_of(value) is not None


def array_type_of(value: NDArray[Any]) -> Any:
    """None unless its elements are narrow floats. numba's dispatcher remembers no such type, and asks in each call."""
    if (key := (value.dtype, value.ndim, value.flags.num)) not in _ARRAY_TYPES:
        if not (name := format_of(value.dtype)):
            return None
        _ARRAY_TYPES[key] = types.Array(NARROW[name], value.ndim, map_layout(value), not value.flags.writeable)
    return _ARRAY_TYPES[key]


def _is_narrow_class(kind: type) -> bool:
    return kind.__name__ in NARROW and issubclass(kind, np.generic)


def type_of(value: Any) -> Any:
    """`numba.typeof`, for the arguments of a decorated function."""
    return numba.typeof(value) if (found := narrow_type_of(value)) is None else found


def with_elements(type: Any, change: Callable[[Any], Any]) -> Any:
    """With `change` applied to each scalar type in it, also in arrays and in tuples."""
    if isinstance(type, types.Array):
        return type if (element := change(type.dtype)) == type.dtype else type.copy(dtype=element)
    if isinstance(type, types.Optional):
        return types.Optional(with_elements(type.type, change))
    if isinstance(type, types.BaseTuple):
        items = [with_elements(item, change) for item in type]
        return type if items == list(type) else types.BaseTuple.from_types(items, getattr(type, "instance_class", None))
    return change(type)


def declared(signature: Any) -> Any:
    """A signature in which numba's `float16` is ours. In a string, the other formats have their names too."""
    if isinstance(signature, str) and any(name in signature for name in NARROW):
        signature = eval(signature, {}, vars(types) | NARROW)  # as numba reads one
    args, result = sigutils.normalize_signature(signature)
    given = [result, *args]
    ours = [with_elements(each, lambda type: NARROW["float16"] if type == types.float16 else type) for each in given]
    if ours == given:
        return signature
    return tuple(ours[1:]) if result is None else typing.signature(*ours)
