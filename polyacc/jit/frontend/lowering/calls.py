"""The builtins and NumPy functions that make iterators and slices, and `len`."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numba
import numpy as np
from numba.core import types
from numba.parfors.parfor import internal_prange

from . import iteration
from .arrays import ArrayCall, listed, lowers
from .iteration import Counted, Iterable, Typed
from .markers import Int
from .scalars import ScalarLowering, is_phantom, is_plain
from .values import Elements, Flat, Listed, Slice, View
from .variables import describe


def iterable(scalars: ScalarLowering, operand: Typed) -> Iterable:
    value, type = operand
    if isinstance(value, Iterable):
        return value
    if isinstance(value, Elements):
        return iteration.over_array(_iterated(value), type)
    if isinstance(value, Flat):
        array = _iterated(value.array)
        return iteration.Nest(array.shape, lambda position: (array.read(position), array.dtype))
    if isinstance(value, Listed) or (isinstance(type, types.BaseTuple) and is_plain(type)):
        return iteration.over_items(listed(scalars, operand))
    what = "a tuple of arrays" if isinstance(type, types.BaseTuple) else describe(type)
    raise scalars.markers.unsupported(f"a loop over {what} is not offloaded")


def _iterated(array: Elements) -> View:
    """An iterator hides which array it holds, so that array's memory must not be reused for another."""
    view = array.view()
    view.markers.scratch.discard(view.name)
    return view


@lowers(range, numba.prange, internal_prange, required=None)
def _range(call: ArrayCall) -> Counted:
    scalars, dtype = call.scalars, call.result.dtype
    zero, one = scalars.markers.int(0), scalars.markers.int(1)
    bounds = [
        scalars.as_int(*arg) if isinstance(arg[1], types.Literal) else scalars.as_int(scalars.cast(arg, dtype), dtype)
        for arg in call.args
    ]
    start, stop, step = [zero, *bounds, one] if len(bounds) == 1 else [*bounds, one][:3]
    return iteration.over_range(start, stop, step, dtype)


@lowers(slice, required=None)
def _slice(call: ArrayCall) -> Slice:
    parts: list[Int | None] = [None if is_phantom(arg[1]) else call.scalars.as_int(*arg) for arg in call.args]
    return Slice(*([None, *parts, None] if len(parts) == 1 else [*parts, None][:3]))


@lowers(enumerate, optional=["start"])
def _enumerate(call: ArrayCall) -> Iterable:
    start = call.optional(1, "start")
    first = call.scalars.as_int(*start) if start else call.markers.int(0)
    return iteration.enumerated(iterable(call.scalars, call.args[0]), first)


@lowers(zip, required=None)
def _zip(call: ArrayCall) -> Counted:
    parts = [iterable(call.scalars, arg) for arg in call.args]
    counted = [part for part in parts if isinstance(part, Counted)]
    if not parts or len(counted) < len(parts):
        raise call.refusal()
    return iteration.zipped(counted)


@lowers(np.ndindex, numba.pndindex, required=None)
def _ndindex(call: ArrayCall) -> Iterable:
    shape = call.new_shape()
    if not shape:
        raise call.refusal()
    return iteration.Nest(shape, iteration.as_tuple)


@lowers(np.ndenumerate)
def _ndenumerate(call: ArrayCall) -> Iterable:
    array = _iterated(call.elements(0))
    if not array.shape:
        raise call.refusal()
    return iteration.Nest(
        array.shape,
        lambda position: iteration.together([iteration.as_tuple(position), (array.read(position), array.dtype)]),
    )


@lowers(np.nditer)
def _nditer(call: ArrayCall) -> Iterable:
    """Its items are arrays without axes."""
    array, type = _iterated(call.elements(0)), call.args[0][1]
    if not array.shape:
        raise call.refusal()
    array = array.transposed() if type.layout == "F" else array
    return iteration.Nest(
        array.shape, lambda position: (reduce(View.row, position, array), type.copy(ndim=0, layout="C"))
    )


@lowers(len)
def _len(call: ArrayCall) -> Any:
    value, type = call.args[0]
    if isinstance(value, Listed) or isinstance(type, types.BaseTuple):
        return call.markers.int(len(value.values if isinstance(value, Listed) else type)).value
    return (value.array.size if isinstance(value, Flat) else call.elements(0).shape[0]).value
