"""NumPy's functions on `datetime64` and `timedelta64`. In memory those are integers, of which the least is NaT.

Their scalar arithmetic is numba's own lowering, and with it the conversion of units.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numba.core import types

from .arrays import LOWERINGS, ArrayCall, lowers
from .markers import I64, is_time
from .reductions import fold
from .values import Elements, Lazy, View

NAT = -(2**63)
_MOVING = """
    append asarray ascontiguousarray broadcast_to concatenate copy empty empty_like expand_dims fill flatten flip
    fliplr flipud full full_like item moveaxis ravel repeat reshape roll swapaxes transpose view zeros zeros_like
"""
"""These do nothing to elements but move them, or apply numba's own operators."""
_ITERATING = (len, enumerate, zip, tuple, np.ndenumerate)
_EXTREMES = ("min", "amin", "max", "amax", "argmin", "argmax")

_Lowering = Callable[[ArrayCall], Any]


def _has_times(type: Any) -> bool:
    if isinstance(type, types.BaseTuple):
        return any(map(_has_times, type))
    return is_time(type.dtype if isinstance(type, types.Array) else type)


def with_times(lower: _Lowering, call: ArrayCall) -> Any:
    """Lower a call. If it takes or gives times, it has to be on the allow-list for those."""
    kinds = [call.result, *(type for _, type in (*call.args, *call.keywords.values()))]
    if not any(map(_has_times, kinds)) or lower in map(LOWERINGS.get, (*_MOVING.split(), *_ITERATING)):
        return lower(call)
    if len(call.args) == 1 and not call.keywords and isinstance(call.args[0][0], Elements):
        if lower in map(LOWERINGS.get, _EXTREMES) and (len(call.elements(0).shape) == 1 or "arg" not in call.name):
            return _extreme(lower, call)
        if lower is LOWERINGS["sum"]:
            return _sum(call)
    raise call.markers.unsupported(f"`{call.name}` of dates or time spans is not offloaded")


@lowers("view", required=2)
def _view(call: ArrayCall) -> View:
    """Of times or narrow floats as their integers, or the other way round."""
    array, dtype = call.elements(0).view(), call.result.dtype
    old, new = map(call.markers.context.get_data_type, (array.dtype, dtype))
    if old != new or types.boolean in (array.dtype, dtype) or array.part is not None:
        raise call.refusal()
    return replace(array, storage=replace(array.storage, dtype=dtype))


def _mapped(array: Elements, dtype: Any, function: Callable[[Any], Any]) -> Lazy:
    return Lazy(array.markers, dtype, array.shape, lambda position: function(array.read(position)), [array])


def _extreme(lower: _Lowering, call: ArrayCall) -> Any:
    """NaT wins. Subtracting 1 makes it the greatest integer, and keeps the order of the others."""
    builder, shift = call.markers.builder, I64(int("max" in call.name))
    numbers = _mapped(call.elements(0), types.int64, lambda item: builder.sub(item, shift))
    best = lower(replace(call, args=[(numbers, call.args[0][1].copy(dtype=types.int64))], result=types.int64))
    return best if "arg" in call.name else builder.add(best, shift)


def _sum(call: ArrayCall) -> Any:
    """As two reductions: the sum of the integers, and whether one is NaT."""
    builder, array = call.markers.builder, call.elements(0).view()
    total = fold(call.scalars, "sum", types.int64, _mapped(array, types.int64, lambda item: item))
    are_nat = _mapped(array, types.boolean, lambda item: builder.icmp_signed("==", item, I64(NAT)))
    return builder.select(fold(call.scalars, "any", types.boolean, are_nat), I64(NAT), total)
