"""The allow-list of builtins, NumPy functions and array methods that take or give more than numbers."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numba
import numpy as np
from numba.core import types
from numba.parfors.parfor import internal_prange

from . import arrays, iteration, reductions
from .arrays import Call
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
        return iteration.over_items(arrays.listed(scalars, operand))
    what = "a tuple of arrays" if isinstance(type, types.BaseTuple) else describe(type)
    raise scalars.markers.unsupported(f"a loop over {what} is not offloaded")


def _iterated(array: Elements) -> View:
    """An iterator hides which array it holds, so that array's memory must not be reused for another."""
    view = array.view()
    view.markers.scratch.discard(view.name)
    return view


def _counted(call: Call, position: int) -> Counted:
    if not isinstance(over := iterable(call.scalars, call.args[position]), Counted):
        raise call.refusal()
    return over


def _range(call: Call) -> Counted:
    scalars, dtype = call.scalars, call.result.dtype
    zero, one = scalars.markers.int(0), scalars.markers.int(1)
    bounds = [
        scalars.as_int(*arg) if isinstance(arg[1], types.Literal) else scalars.as_int(scalars.cast(arg, dtype), dtype)
        for arg in call.args
    ]
    start, stop, step = [zero, *bounds, one] if len(bounds) == 1 else [*bounds, one][:3]
    return iteration.over_range(start, stop, step, dtype)


def _slice(call: Call) -> Slice:
    parts: list[Int | None] = [None if is_phantom(arg[1]) else call.scalars.as_int(*arg) for arg in call.args]
    return Slice(*([None, *parts, None] if len(parts) == 1 else [*parts, None][:3]))


def _enumerate(call: Call) -> Iterable:
    call.expect(1, "start")
    start = call.optional(1, "start")
    first = call.scalars.as_int(*start) if start else call.scalars.markers.int(0)
    return iteration.enumerated(iterable(call.scalars, call.args[0]), first)


def _zip(call: Call) -> Counted:
    call.expect(max(len(call.args), 1))
    return iteration.zipped([_counted(call, k) for k in range(len(call.args))])


def _ndindex(call: Call) -> Iterable:
    scalars = call.scalars
    given = scalars.unpack(call.args[0]) if isinstance(call.args[0][1], types.BaseTuple) else call.args
    shape = [scalars.as_int(*extent) for extent in given]
    if not shape:
        raise call.refusal()
    for extent in shape:
        scalars.markers.trap_if(extent < 0)
    return iteration.Nest(shape, iteration.as_tuple)


def _ndenumerate(call: Call) -> Iterable:
    array = _iterated(call.elements(0))
    if not array.shape:
        raise call.refusal()
    return iteration.Nest(
        array.shape,
        lambda position: iteration.together([iteration.as_tuple(position), (array.read(position), array.dtype)]),
    )


def _nditer(call: Call) -> Iterable:
    """Its items are arrays without axes."""
    array, type = _iterated(call.elements(0)), call.args[0][1]
    if not array.shape:
        raise call.refusal()
    array = array.transposed() if type.layout == "F" else array
    return iteration.Nest(
        array.shape, lambda position: (reduce(View.row, position, array), type.copy(ndim=0, layout="C"))
    )


def _len(call: Call) -> Any:
    value, type = call.args[0]
    if isinstance(value, Listed) or isinstance(type, types.BaseTuple):
        return call.scalars.markers.int(len(value.values if isinstance(value, Listed) else type)).value
    return (value.array.size if isinstance(value, Flat) else call.elements(0).shape[0]).value


METHODS: dict[str, Callable[[Call], Any]] = arrays.FUNCTIONS | reductions.FUNCTIONS
"""By the name that the array method shares with the NumPy function, if there are both."""

FUNCTIONS: dict[Any, Callable[[Call], Any]] = {
    **{getattr(np, name): lower for name, lower in METHODS.items() if hasattr(np, name)},
    **dict.fromkeys((range, numba.prange, internal_prange), _range),
    **dict.fromkeys((min, max), reductions.builtin_extreme),
    enumerate: _enumerate,
    len: _len,
    slice: _slice,
    sum: reductions.builtin_sum,
    zip: _zip,
    np.linalg.norm: reductions.norm,
    np.ndenumerate: _ndenumerate,
    np.nditer: _nditer,
    np.ndindex: _ndindex,
    numba.pndindex: _ndindex,
}
