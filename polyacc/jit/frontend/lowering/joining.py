"""`concatenate` and the `stack` family: one new array, and a loop nest that fills each part of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numba.core import types

from .arrays import ArrayCall, as_elements, lowers
from .values import Elements, Lazy, View
from .views import flattened


def joined(call: ArrayCall, parts: Sequence[Elements], axis: int, type: Any) -> View:
    """A new array of the numba type `type`, with `parts` after one another along `axis`."""
    shape = list(parts[0].shape)
    for part in parts[1:]:
        part.require_shape([*shape[:axis], part.shape[axis], *shape[axis + 1 :]])
        shape[axis] += part.shape[axis]
    whole = View.allocate(call.markers, call.target, type.dtype, shape, type.layout)
    start = call.markers.int(0)
    for part in parts:
        with call.markers.nest(part.shape, type.layout) as position:
            value = call.scalars.convert(part.read(position), part.dtype, type.dtype)
            whole.write([*position[:axis], start + position[axis], *position[axis + 1 :]], value)
        start += part.shape[axis]
    return whole


def with_new_axis(array: Elements, axis: int) -> Lazy:
    shape = [*array.shape[:axis], array.markers.int(1), *array.shape[axis:]]
    return Lazy(array.markers, array.dtype, shape, lambda at: array.read([*at[:axis], *at[axis + 1 :]]), [array])


def _parts(call: ArrayCall) -> list[Elements]:
    if not isinstance(call.args[0][1], types.BaseTuple):
        raise call.refusal()
    return [as_elements(call.scalars, item) for item in call.scalars.unpack(call.args[0])]


@lowers("concatenate", optional=["axis"])
def _concatenate(call: ArrayCall) -> View:
    return joined(call, _parts(call), call.axis(call.optional(1, "axis")), call.result)


@lowers("append", required=2, optional=["axis"])
def _append(call: ArrayCall) -> View:
    parts, axis = [call.elements(0), call.elements(1)], call.optional(2, "axis")
    return joined(call, parts if axis else list(map(flattened, parts)), call.axis(axis), call.result)


@lowers("stack", optional=["axis"])
def _stack(call: ArrayCall) -> View:
    axis = call.axis(call.optional(1, "axis"))
    return joined(call, [with_new_axis(part, axis) for part in _parts(call)], axis, call.result)


_STACKS = {"hstack": (1, ()), "vstack": (0, (0,)), "dstack": (2, (0, 2)), "column_stack": (1, (1,))}
"""The axis that each function joins along, and where it gives a vector its second and third axes."""


@lowers(*_STACKS)
def _stack_along_fixed_axis(call: ArrayCall) -> View:
    (axis, added), parts = _STACKS[call.name], _parts(call)
    if not all(part.shape for part in parts):
        raise call.refusal()
    for rank, position in enumerate(added, 1):
        parts = [with_new_axis(part, position) if len(part.shape) == rank else part for part in parts]
    return joined(call, parts, min(axis, call.result.ndim - 1), call.result)
