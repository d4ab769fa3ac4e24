"""NumPy's running sums and products, as the plain loops that a back end recognises as scans."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from numba.core import cgutils, types

from .arrays import ArrayCall, lowers
from .markers import I64, Int
from .values import Elements, Lazy, Typed, View, flat_position


def _step(call: ArrayCall, total: Any, item: Typed) -> Any:
    """The total after one more item. The functions that pass over a NaN take the identity for it."""
    scalars, dtype, builder = call.scalars, call.result.dtype, call.markers.builder
    term = scalars.cast(item, dtype)
    if call.name.startswith("nan") and isinstance(dtype, types.Float):
        term = builder.select(builder.fcmp_ordered("ord", term, term), term, _identity(call))
    op = operator.mul if call.name.endswith("prod") else operator.add
    return scalars.cast(scalars.apply(op, [(total, dtype), (term, dtype)]), dtype)


def _identity(call: ArrayCall) -> Any:
    return call.scalars.convert(I64(int(call.name.endswith("prod"))), types.int64, call.result.dtype)


def _run(call: ArrayCall, array: Elements, write: Callable[[Sequence[Int], Any], None]) -> None:
    """Through all of `array`, in row-major order."""
    builder = call.markers.builder
    total = cgutils.alloca_once_value(builder, _identity(call))
    with call.markers.nest(array.shape) as position:
        builder.store(_step(call, builder.load(total), (array.read(position), array.dtype)), total)
        write(position, builder.load(total))


def _along(call: ArrayCall, array: Elements, axis: int) -> View:
    """Along the last axis the total is a scalar. Along another it is the element before, so memory is read in order."""
    markers, out = call.markers, View.allocate(call.markers, call.target, call.result.dtype, array.shape)
    outer, inner = array.shape[:axis], array.shape[axis + 1 :]
    with markers.nest(outer) as before:
        if not inner:
            line = Lazy(markers, array.dtype, array.shape[axis:], lambda at: array.read([*before, *at]))
            _run(call, line, lambda at, total: out.write([*before, *at], total))
        else:
            with markers.builder.if_then((array.shape[axis] > 0).value), markers.nest(inner) as after:
                first = [*before, markers.int(0), *after]
                out.write(first, _step(call, _identity(call), (array.read(first), array.dtype)))
            with markers.nest([array.shape[axis] - 1, *inner]) as (k, *after):
                here = [*before, k + 1, *after]
                out.write(here, _step(call, out.read([*before, k, *after]), (array.read(here), array.dtype)))
    return out


@lowers("cumsum", optional=["axis", "dtype"])
@lowers("cumprod", "nancumsum", "nancumprod")
def _cumulative(call: ArrayCall) -> View:
    array, axis = call.elements(0), call.optional(1, "axis")
    if not array.shape or (call.name.startswith("nan") and isinstance(array.dtype, types.Complex)):
        raise call.refusal()
    if axis:
        return _along(call, array, call.axis(axis))
    out = View.allocate(call.markers, call.target, call.result.dtype, [array.size])
    _run(call, array, lambda position, total: out.write([flat_position(position, array.shape)], total))
    return out
