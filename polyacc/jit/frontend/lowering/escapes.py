"""The arrays that leave a region. Each is a buffer of its frame, or a view of one.

An allocation that escapes becomes one more buffer, which host code allocates just before the region runs.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from numba.core import types

from ....scop.interface import Buffer
from ...call.members import Member
from .markers import I64, Int, Markers, Storage, is_element
from .records import NewRecords, Records, has_records
from .scalars import is_phantom, is_plain
from .values import Elements, Typed, View
from .variables import describe


@dataclass(frozen=True)
class Escape:
    """How host code gets one array."""

    buffer: int | Member
    """The position of the buffer whose memory it has, or the input that it is, if that is an array of records."""
    layout: int | None
    """Unless it is that whole buffer, the first of the outputs that hold its offset, its shape and its strides."""


def can_leave(type: Any, with_records: bool = True) -> bool:
    if isinstance(type, types.BaseTuple):
        return all(map(can_leave, type))
    if type.__class__ is types.Array:
        return is_element(type.dtype) or (with_records and has_records(type))
    return is_plain(type) or type == types.none


def leaves(typed: Typed, unpack: Callable[[Typed], Sequence[Typed]]) -> Iterator[Typed]:
    """The plain values and the arrays in a value, in the order in which they leave."""
    if isinstance(type := typed[1], types.BaseTuple) and not is_plain(type):
        for item in unpack(typed):
            yield from leaves(item, unpack)
    elif not is_phantom(type):
        yield typed


def escape(
    markers: Markers, label: str, value: Any, type: Any, buffers: list[Buffer], output: Callable[[str, Any], int]
) -> Escape:
    """Adds to the `buffers` of the frame if the region has made the array. `output` returns the position of one."""
    if isinstance(value, Records) and value.given_as:
        return Escape(value.given_as, None)
    value = value.words if isinstance(value, NewRecords) else value
    if not isinstance(value, Elements) or (value.stored and value.stored.storage.buffer.rows):
        raise markers.unsupported(f"`{label}` holds {describe(type)}, which a kernel cannot return")
    view = value.view(label)
    hand_over(markers, buffer := view.storage.buffer, buffers)
    if view.is_whole:
        return Escape(buffers.index(buffer), None)
    first, *_ = (output(f"{label}.{name}", word.value) for name, word in _layout(markers, view))
    return Escape(buffers.index(buffer), first)


def hand_over(markers: Markers, buffer: Buffer, buffers: list[Buffer]) -> None:
    """If the region has made it, have host code allocate it.

    An `np.empty` gets its first element written, so that a device takes it over without a copy.
    """
    if buffer not in markers.locals:
        return
    markers.locals.remove(buffer)
    buffers.append(replace(buffer, is_new=True))
    if not markers.writes[buffer.name]:
        dtype, shape = markers.allocations[buffer.name]
        whole = View.whole(markers, Storage(buffer, dtype), shape)
        with markers.builder.if_then(_is_filled(whole).value):
            whole.write(whole.origin, markers.context.get_value_type(whole.dtype)(None))


def _is_filled(view: View) -> Int:
    filled = view.markers.int(1) > 0
    for extent in view.shape:
        filled &= extent > 0
    return filled


def _layout(markers: Markers, view: View) -> Iterator[tuple[str, Int]]:
    buffer, rank = view.storage.buffer, len(view.shape)
    strides = [markers.int(markers.call("input", I64, markers.note(each.value))) for each in buffer.strides]

    def offset(axis: int | None) -> Int:
        """Of the element that is one step along `axis` from the first."""
        subscripts = view.subscripts([markers.int(int(k == axis)) for k in range(rank)])
        return sum(map(operator.mul, subscripts, strides), markers.int(0))

    first = offset(None)
    yield "offset", first + (view.part or 0) * (buffer.itemsize // buffer.parts)
    yield from ((f"shape[{k}]", extent) for k, extent in enumerate(view.shape))
    yield from ((f"strides[{k}]", offset(k) - first) for k in range(rank))
