"""Everything that a `for` can run over, as a counter with step one and a function of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numba.core import types

from .markers import Int, Markers
from .values import View

Typed = tuple[Any, Any]
"""A value and its numba type. A tuple that is built here is a Python tuple of its items' values."""


@dataclass(frozen=True)
class Counted:
    start: Int
    stop: Int
    item: Callable[[Int], Typed]


def over_range(start: Int, stop: Int, step: Int, type: Any) -> Counted:
    """With a step of 1 or -1 the counter is the value itself or its negative, which keeps subscripts simple."""
    markers = start.markers
    if not type.signed:
        markers.trap_if((start < 0) | (stop < 0) | (step < 0))

    def item(value: Int) -> Typed:
        narrow = markers.context.get_value_type(type)
        return value.value if narrow == value.value.type else markers.call("narrow", narrow, value.value), type

    if (unit := step.constant) in (1, -1):
        return Counted(start * unit, stop * unit, lambda counter: item(counter * unit))
    markers.trap_if(step.equals(0))
    forwards = step > 0
    distance, stride = forwards.choose(stop - start, start - stop), forwards.choose(step, step * -1)
    return Counted(markers.int(0), (distance + stride - 1) // stride, lambda counter: item(start + step * counter))


def over_array(array: View, type: Any) -> Counted:
    def item(counter: Int) -> Typed:
        row = array.row(counter)
        return (row, type.copy(ndim=type.ndim - 1, layout="A")) if row.axes else (row.read([]), type.dtype)

    return Counted(array.markers.int(0), array.shape[0], item)


def over_items(markers: Markers, items: Sequence[Any], type: Any) -> Counted:
    def item(counter: Int) -> Typed:
        chosen = items[-1]
        for k, other in enumerate(items[:-1]):
            chosen = markers.builder.select(counter.equals(k).value, other, chosen)
        return chosen, type

    return Counted(markers.int(0), markers.int(len(items)), item)


def enumerated(inner: Counted, first: Int) -> Counted:
    def item(counter: Int) -> Typed:
        return _together([((first + (counter - inner.start)).value, types.intp), inner.item(counter)])

    return Counted(inner.start, inner.stop, item)


def zipped(parts: Sequence[Counted]) -> Counted:
    shortest = parts[0].stop - parts[0].start
    for part in parts[1:]:
        length = part.stop - part.start
        shortest = (length < shortest).choose(length, shortest)
    zero = shortest.markers.int(0)
    return Counted(zero, shortest, lambda counter: _together([part.item(part.start + counter) for part in parts]))


def _together(items: Sequence[Typed]) -> Typed:
    return tuple(value for value, _ in items), types.Tuple([type for _, type in items])
