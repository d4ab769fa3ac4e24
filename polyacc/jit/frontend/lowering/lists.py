"""Lists that a region appends to, as filters.

    if c: found.append(v)   ->   if c: out[n] = v; n += 1

No store is made until the items are asked for, as an array or by the host's list. Each `append` leaves a gap for those.
The host decides how much room `out` has, and runs the region again if that was too little. A list that is made in a
loop has room for all the appends that the loops could make.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from numba.core import types

from .markers import I64, Int, Markers
from .scalars import ScalarLowering, is_plain
from .selections import clamped, cut, is_within
from .values import TEMPORARY, Typed, View


def is_growable(type: Any) -> bool:
    """Whether it is a list of numbers, or of tuples of them."""
    return isinstance(type, types.List | types.ListType) and is_plain(type.dtype) and bool(numbers_in(type.dtype))


def numbers_in(type: Any) -> list[Any]:
    return [leaf for item in type for leaf in numbers_in(item)] if isinstance(type, types.BaseTuple) else [type]


class _Gap:
    """A place where code can be added after what follows it has been built."""

    def __init__(self, builder: Any) -> None:
        self._builder, self._last, self._after = builder, builder.block, builder.append_basic_block()
        builder.branch(self._after)
        builder.position_at_end(self._after)

    @contextmanager
    def reopened(self) -> Iterator[None]:
        builder, here = self._builder, self._builder.block
        self._last.instructions.pop()
        self._last.terminator = None
        builder.position_at_end(self._last)
        yield
        self._last = builder.block
        builder.branch(self._after)
        builder.position_at_end(here)


@dataclass(frozen=True)
class _Append:
    gap: _Gap
    slot: Int
    numbers: Sequence[Typed]


class Growing:
    def __init__(self, markers: Markers, dtype: Any, before: Int | None = None) -> None:
        """`before` is the length of a list that the host has. Without it, the list is the region's own."""
        self._markers, self.dtype, self._before = markers, dtype, before
        self._counter = markers.counter(markers.int(0))
        self._appends: list[_Append] = []
        self._made = _Gap(markers.builder) if markers.in_loop else None
        self._is_in_use = False
        self._numbers: View | None = None

    def _count(self) -> Int:
        return self._markers.int(self._markers.builder.load(self._counter))

    def length(self) -> Int:
        return self._count() + (self._before or 0)

    def append(self, scalars: ScalarLowering, item: Typed) -> None:
        def numbers(value: Typed) -> list[Typed]:
            is_tuple = isinstance(value[1], types.BaseTuple)
            return [leaf for each in scalars.unpack(value) for leaf in numbers(each)] if is_tuple else [value]

        if self._is_in_use:
            raise self._markers.unsupported("a list is read while it still grows. Read it in a later loop")
        builder, slot, parts = scalars.builder, self._count(), numbers((scalars.cast(item, self.dtype), self.dtype))
        self._numbers = None
        self._appends.append(_Append(_Gap(builder), slot, parts))
        builder.store((slot + 1).value, self._counter)

    def as_array(self, scalars: ScalarLowering, name: str, type: Any) -> View:
        """With a row for each tuple. numba takes the width from the first, so it has to be there."""
        if type.ndim > 2:
            raise self._markers.unsupported("a list of nested tuples becomes an array")
        if self._before:
            raise self._markers.unsupported(
                "the items of a list are read, and kernels can only append to it. Make an array of it before the loop"
            )
        self._is_in_use |= self._markers.in_loop
        width = [self._markers.int(len(self.dtype))] if type.ndim > 1 else []
        if width:
            self._markers.trap_if(self._count().equals(0))

        def write(row: View, numbers: Sequence[Typed]) -> None:
            for k, number in enumerate(numbers):
                row.write([self._markers.int(k)] if width else [], scalars.cast(number, type.dtype))

        return self._used(self._collected(name, type.dtype, width, write))

    def numbers(self, scalars: ScalarLowering) -> View:
        """The items, for code that only reads them."""
        if isinstance(self.dtype, types.BaseTuple):
            raise self._markers.unsupported("the tuples in a list are read, and kernels can only append them")
        if not self._numbers:
            self._numbers = self.as_array(scalars, TEMPORARY, types.Array(self.dtype, 1, "C"))
        self._is_in_use = True
        return self._used(self._numbers)

    def columns(self, name: str) -> list[View]:
        """What has been appended, with a vector for each number in an item."""
        return [self._column(name, dtype, k) for k, dtype in enumerate(numbers_in(self.dtype))]

    def _column(self, name: str, dtype: Any, k: int) -> View:
        return self._used(self._collected(name, dtype, [], lambda cell, numbers: cell.write([], numbers[k][0])))

    def _used(self, out: View) -> View:
        room, *_ = self._markers.allocations[out.name][1]
        return cut(out, 0, clamped(self._count(), room))

    def _collected(
        self, name: str, dtype: Any, width: Sequence[Int], write: Callable[[View, Sequence[Typed]], None]
    ) -> View:
        markers, builder = self._markers, self._markers.builder
        storage = markers.describe(name, types.Array(dtype, 1 + len(width), "C"))
        with self._made.reopened() if self._made else builder.goto_entry_block():
            if self._made:
                room = markers.int(markers.call("room", I64, markers.note(storage.buffer.name)))
            else:
                room = markers.int(markers.call("input", I64, markers.note(storage.buffer.shape[0].value)))
                markers.needs[storage.buffer.name] = self._counter
            out = View.whole(markers, markers.place(storage, [room, *width]), [room, *width])
        for each in self._appends:
            with each.gap.reopened(), builder.if_then(is_within(each.slot, room)):
                write(out.row(each.slot), each.numbers)
        markers.roomy.add(out.name)
        return out
