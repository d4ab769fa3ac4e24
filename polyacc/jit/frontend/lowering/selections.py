"""Arrays whose length the data decides: the elements that a mask selects (stream compaction).

    x[mask]   ->   for i: if mask[i]: out[n] = x[i]; n += 1
                   out[:n]

`out` is *roomy*: it has space for all of `x`. What needs no order, like a sum, goes through `x` and the mask instead,
and the stores to `out` are then dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from llvmlite import ir

from .markers import Int, Markers
from .values import TEMPORARY, Axis, Elements, Lazy, View


class Selected(Lazy):
    """The `items` where a `mask` of the same shape holds, in row-major order."""

    def __init__(self, mask: Elements, items: Elements, stored: View) -> None:
        super().__init__(mask.markers, items.dtype, stored.shape, stored.read, [stored])
        self.mask = mask
        self.items = Lazy(mask.markers, items.dtype, items.shape, items.read, [items, mask], pointwise=True)
        self._stored = stored
        self.is_fresh = True
        """Whether nothing else has got its memory, so that `items` and `mask` still stand for it."""

    def view(self, name: str = TEMPORARY) -> View:
        self.is_fresh = False
        return super().view(name)


def common_mask(arrays: Sequence[Elements]) -> Elements | None:
    """The mask that selects them all."""
    masks = [each.mask for each in arrays if isinstance(each, Selected) and each.is_fresh]
    return masks[0] if masks and len(masks) == len(arrays) and all(each is masks[0] for each in masks) else None


@contextmanager
def each_element(array: Elements, order: str = "C") -> Iterator[Any]:
    """Loops whose body gets each element in turn."""
    markers = array.markers
    if isinstance(array, Selected) and array.is_fresh:
        with markers.nest(array.mask.shape) as position, markers.builder.if_then(array.mask.read(position)):
            yield array.items.read(position)
    else:
        with markers.nest(array.shape, order) as position:
            yield array.read(position)


def allocate_roomy(like: Elements, name: str, dtype: Any, shape: Sequence[Int]) -> View:
    roomy = View.allocate(like.markers, name, dtype, shape)
    like.markers.roomy.add(roomy.name)
    return roomy


def drop_unread(markers: Markers) -> None:
    """Take out the roomy arrays that the region neither reads nor yields."""
    calls = [each for block in markers.builder.function.blocks for each in block.instructions if _is_access(each)]
    for buffer in [each for each in markers.locals if each.name in markers.roomy]:
        own = [each for each in calls if each.args[0].constant == markers.notes[buffer.name]]
        if not any(each.callee.name.startswith("polyacc.load.") for each in own):
            markers.locals.remove(buffer)
            for each in own:
                each.parent.instructions.remove(each)


def _is_access(instruction: Any) -> bool:
    kinds = "polyacc.allocate.", "polyacc.load.", "polyacc.store."
    return isinstance(instruction, ir.CallInstr) and instruction.callee.name.startswith(kinds)


def cut(array: View, axis: int, length: Int) -> View:
    """Its first positions along an axis."""
    old = array.axes[axis]
    return replace(array, axes=(*array.axes[:axis], Axis(length, old.of, old.step), *array.axes[axis + 1 :]))


def is_within(slot: Int, room: Int) -> Any:
    """As the condition around an access, it spares that a bounds check, which would be a trap."""
    return ((slot >= 0) & (slot < room)).value


def clamped(count: Int, room: Int) -> Int:
    """So that the model sees its bounds."""
    count = (count < room).choose(count, room)
    return (count > 0).choose(count, 0)


def compact(mask: Elements, room: Int, visit: Callable[[Sequence[Int], Int], None]) -> Int:
    """Give each position where the mask holds the next slot, as far as there is room. Returns their number."""
    markers, builder = mask.markers, mask.markers.builder
    counter = markers.counter(markers.int(0))
    with markers.nest(mask.shape) as position, builder.if_then(mask.read(position)):
        slot = markers.int(builder.load(counter))
        with builder.if_then(is_within(slot, room)):
            visit(position, slot)
        builder.store((slot + 1).value, counter)
    return markers.int(builder.load(counter))


def select(mask: Elements, columns: Sequence[Elements], name: str = TEMPORARY) -> list[Selected]:
    """Of each of the columns, which have the mask's shape."""
    room = mask.size
    outs = [allocate_roomy(mask, name, each.dtype, [room]) for each in columns]

    def keep(position: Sequence[Int], slot: Int) -> None:
        for column, out in zip(columns, outs, strict=True):
            out.write([slot], column.read(position))

    length = clamped(compact(mask, room, keep), room)
    return [Selected(mask, column, cut(out, 0, length)) for column, out in zip(columns, outs, strict=True)]
