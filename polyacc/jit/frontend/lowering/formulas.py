"""NumPy's functions whose every element is a formula of its position, so that they need no memory of their own."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba.core import cgutils, types

from .arrays import ArrayCall, elementwise, lowers
from .lists import Growing
from .markers import I64, Int
from .scalars import ScalarLowering, is_phantom
from .values import Elements, Lazy, Typed, broadcast_to, constant, position_at
from .views import flattened

_HIGHEST_DIFFERENCE = 4
"""Each order doubles the reads in an element's formula."""
_MOST_STEPS = 2.0**53


def _stepped(scalars: ScalarLowering, start: Typed, step: Typed, count: Int) -> Typed:
    return scalars.apply(operator.add, [start, scalars.apply(operator.mul, [(count.value, types.int64), step])])


@lowers("arange", required=None, optional=["step", "dtype"])
def _arange(call: ArrayCall) -> Elements:
    """numba counts the steps in floating point. For integers and a step of 1, the same count is affine."""
    scalars, markers, dtype = call.scalars, call.markers, call.result.dtype
    *given, stop = (arg for arg in call.args[:2] if not is_phantom(arg[1]))
    start, step = given[0] if given else (I64(0), types.int64), call.optional(2, "step")
    if not step and dtype == types.int64 and all(isinstance(type, types.Integer) for _, type in (start, stop)):
        first, end = scalars.as_int(*start), scalars.as_int(*stop)
        length = (end >= first).usually("a range ends before it starts").choose(end - first, 0)
        return Lazy(markers, types.int64, [length], lambda position: (first + position[0]).value)
    stride = step or (I64(1), types.int64)
    steps = scalars.apply(np.divide, [scalars.apply(operator.sub, [stop, start]), stride])
    if not isinstance(steps[1], types.Float):
        raise call.refusal()
    size = scalars.cast(scalars.apply(abs, [steps]), types.float64)
    markers.trap_if(markers.int(scalars.builder.fcmp_unordered(">", size, size.type(_MOST_STEPS))))
    count = scalars.as_int(*scalars.apply(math.ceil, [steps]))
    shape = [(count > 0).choose(count, 0)]
    return Lazy(markers, dtype, shape, lambda at: scalars.cast(_stepped(scalars, start, stride, at[0]), dtype))


def evenly_spaced(scalars: ScalarLowering, start: Typed, stop: Typed, count: Int, dtype: Any) -> Lazy:
    markers, builder = scalars.markers, scalars.builder
    markers.trap_if(count < 0)
    one = scalars.context.get_constant(types.float64, 1.0), types.float64
    start, stop = (scalars.apply(operator.mul, [end, one]) for end in (start, stop))
    step = scalars.apply(np.divide, [scalars.apply(operator.sub, [stop, start]), ((count - 1).value, types.int64)])

    def element(position: Sequence[Int]) -> Any:
        inner = _stepped(scalars, start, step, position[0])
        last = builder.select((count > 1).value, scalars.cast(stop, dtype), scalars.cast(start, dtype))
        return builder.select((position[0] < count - 1).value, scalars.cast(inner, dtype), last)

    return Lazy(markers, dtype, [count], element)


@lowers("linspace", required=2, optional=["num"])
def _linspace(call: ArrayCall) -> Elements:
    return evenly_spaced(call.scalars, call.args[0], call.args[1], call.integer(2, "num", 50), call.result.dtype)


def _differences(scalars: ScalarLowering, array: Elements) -> Lazy:
    *outer, length = array.shape

    def element(position: Sequence[Int]) -> Any:
        pair = [(array.read([*position[:-1], position[-1] + k]), array.dtype) for k in (1, 0)]
        return scalars.cast(scalars.apply(operator.sub, pair), array.dtype)

    shorter = (length > 0).usually("`diff` is given an empty array").choose(length - 1, 0)
    return Lazy(scalars.markers, array.dtype, [*outer, shorter], element, [array])


@lowers("diff", optional=["n"])
def _diff(call: ArrayCall) -> Elements:
    """numba reshapes its argument to a matrix, which fails for a Fortran-ordered array of more axes."""
    array, order = call.elements(0), call.constant(call.optional(1, "n"), 1)
    if not 0 <= order <= _HIGHEST_DIFFERENCE or (call.args[0][1].layout == "F" and len(array.shape) > 2):
        raise call.refusal()
    for _ in range(order):
        array = _differences(call.scalars, array)
    return elementwise(call.scalars, call.result.dtype, [array], lambda item: item)


def _masked(call: ArrayCall, array: Elements, keeps: Callable[[Int, Int], Int]) -> Lazy:
    """Zero wherever `keeps(row, column)` is false. There `array` is not read."""
    scalars, dtype, builder = call.scalars, call.result.dtype, call.markers.builder

    def element(position: Sequence[Int]) -> Any:
        value = cgutils.alloca_once_value(builder, scalars.convert(I64(0), types.int64, dtype))
        with builder.if_then(keeps(*position[-2:]).value):
            builder.store(scalars.convert(array.read(position), array.dtype, dtype), value)
        return builder.load(value)

    return Lazy(call.markers, dtype, array.shape, element, [array])


def _ones(call: ArrayCall, columns: Typed | None) -> Elements:
    shape = [call.integer(0, "N", 0), call.integer(1, "M", 0) if columns else call.integer(0, "N", 0)]
    for extent in shape:
        call.markers.trap_if(extent < 0)
    return constant(call.markers, types.int64, I64(1), shape)


@lowers("identity", optional=["dtype"])
def _identity(call: ArrayCall) -> Elements:
    return _masked(call, _ones(call, None), lambda row, column: row.equals(column))


@lowers("eye", optional=["M", "k", "dtype"])
@lowers("tri", optional=["M", "k"])
def _eye(call: ArrayCall) -> Elements:
    k, ones = call.integer(2, "k", 0), _ones(call, call.optional(1, "M"))
    return _masked(
        call, ones, lambda row, column: (column - row).equals(k) if call.name == "eye" else column - row <= k
    )


@lowers("triu", "tril", optional=["k"])
def _triangle(call: ArrayCall) -> Elements:
    """A vector stands for a matrix with that in each row."""
    array, k = call.elements(0), call.integer(1, "k", 0)
    if len(array.shape) == 1:
        array = broadcast_to(array, array.shape * 2)
    return _masked(call, array, lambda row, column: column - row >= k if call.name == "triu" else column - row <= k)


@lowers("diag", optional=["k"])
def _diag(call: ArrayCall) -> Elements:
    """Unlike NumPy, numba copies the diagonal of a matrix."""
    array, k, markers = call.elements(0), call.integer(1, "k", 0), call.markers
    top, left = (k < 0).choose(k * -1, 0), (k < 0).choose(0, k)
    if len(array.shape) == 1:
        shape = [array.shape[0] + top + left] * 2
        rows = Lazy(markers, array.dtype, shape, lambda at: array.read([at[0] - top]), [array])
        return _masked(call, rows, lambda row, column: (column - row).equals(k))
    height, width = array.shape[0] - top, array.shape[1] - left
    length = (height < width).choose(height, width)
    length = (length >= 0).usually("a diagonal lies outside its matrix").choose(length, 0)
    return Lazy(markers, array.dtype, [length], lambda at: array.read([at[0] + top, at[0] + left]), [array])


def _repeat_each(call: ArrayCall, array: Elements, counts: Elements) -> Elements:
    """Each position depends on a running sum, as in a list that gets each element so many times."""
    if len(counts.shape) != 1 or not isinstance(counts.dtype, types.Integer):
        raise call.refusal()
    markers, items = call.markers, Growing(call.markers, array.dtype)
    markers.decline_if(~counts.size.equals(array.size), "`repeat` does not have one count for each element")
    with markers.nest(array.shape) as position:
        times, item = call.scalars.as_int(counts.read(position), counts.dtype), array.read(position)
        markers.trap_if(times < 0)
        with markers.nest([times]):
            items.append(call.scalars, (item, array.dtype))
    return items.as_array(call.scalars, call.target, call.result)


@lowers("repeat", optional=["repeats"])
def _repeat(call: ArrayCall) -> Elements:
    if (given := call.optional(1, "repeats")) and isinstance(given[0], Elements):
        return _repeat_each(call, flattened(call.elements(0)), given[0])
    array, times = call.elements(0), call.integer(1, "repeats", 1)
    call.markers.trap_if(times < 0)
    wider = Lazy(call.markers, array.dtype, [*array.shape, times], lambda at: array.read(at[:-1]), [array])
    return flattened(wider)


@lowers("roll", optional=["shift"])
def _roll(call: ArrayCall) -> Elements:
    """numba rolls the flattened array. Subtracting the shift digit by digit spares each element a division."""
    array, shift, markers = call.elements(0), call.integer(1, "shift", 0), call.markers
    if len(array.shape) == 1:
        return Lazy(
            markers, array.dtype, array.shape, lambda at: array.read([(at[0] - shift) % array.shape[0]]), [array]
        )
    digits = position_at(shift % array.size, array.shape)

    def element(position: Sequence[Int]) -> Any:
        source: list[Int] = []
        borrow = markers.int(0)
        for offset, digit, extent in reversed(list(zip(position, digits, array.shape, strict=True))):
            back = offset - digit - borrow
            source, borrow = [(back < 0).choose(back + extent, back), *source], (back < 0).choose(1, 0)
        return array.read(source)

    return Lazy(markers, array.dtype, array.shape, element, [array])
