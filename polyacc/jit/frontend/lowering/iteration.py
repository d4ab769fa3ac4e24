"""Everything that a `for` can run over, as counters with step one and a function of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numba.core import types

from .markers import Int
from .values import Listed, View, flat_position

Typed = tuple[Any, Any]
"""A value and its numba type. A tuple that is built here is a Python tuple of its items' values."""


@dataclass(frozen=True)
class Counted:
    start: Int
    stop: Int
    item: Callable[[Int], Typed]


@dataclass(frozen=True)
class Nest:
    """All the positions in a shape, which one `for` of the user's visits as a nest of loops."""

    shape: Sequence[Int]
    item: Callable[[Sequence[Int]], Typed]


Iterable = Counted | Nest


def as_tuple(position: Sequence[Int]) -> Typed:
    return together([(offset.value, types.intp) for offset in position])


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


def over_items(items: Listed) -> Counted:
    markers = items.markers
    return Counted(markers.int(0), markers.int(len(items.values)), lambda counter: (items.pick(counter), items.dtype))


def enumerated(inner: Iterable, first: Int) -> Iterable:
    def numbered(count: Int, item: Typed) -> Typed:
        return together([((first + count).value, types.intp), item])

    if isinstance(inner, Nest):
        return Nest(inner.shape, lambda position: numbered(flat_position(position, inner.shape), inner.item(position)))
    return Counted(inner.start, inner.stop, lambda counter: numbered(counter - inner.start, inner.item(counter)))


def zipped(parts: Sequence[Counted]) -> Counted:
    shortest = parts[0].stop - parts[0].start
    for part in parts[1:]:
        length = part.stop - part.start
        shortest = (length < shortest).choose(length, shortest)
    zero = shortest.markers.int(0)
    return Counted(zero, shortest, lambda counter: together([part.item(part.start + counter) for part in parts]))


def together(items: Sequence[Typed]) -> Typed:
    return tuple(value for value, _ in items), types.Tuple([type for _, type in items])
