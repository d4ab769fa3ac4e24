"""The buffers of a region's lists of arrays, which are put together for each run.

The CPU works on the arrays where they are: the buffer of elements spans the memory from the first to the last.
A device gets a packed copy, and what has changed in that goes back afterwards.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...abi.table import Row as TableRow
from ...abi.table import Table
from ...runtime.host_buffers import Extent, array_at
from ...runtime.program import Words
from ...scop.interface import Buffer, Interface
from .members import Row

_Addresses = NDArray[np.int64]


class Unfit(Exception):
    """The arrays do not lie as the model takes them to. The message says how."""


class Spans(NamedTuple):
    """Stretches of memory, none of them empty."""

    starts: _Addresses
    stops: _Addresses

    def in_order(self) -> Spans:
        """By their starts. Each stop is the greatest so far."""
        order = np.argsort(self.starts)
        return Spans(self.starts[order], np.maximum.accumulate(self.stops[order]))

    def merged(self) -> Spans:
        starts, stops = self.in_order()
        is_first = np.r_[True, starts[1:] > stops[:-1]][: len(starts)]
        return Spans(starts[is_first], stops[np.roll(is_first, -1)])

    def overlap(self) -> bool:
        """If any two overlap, then so do two that are neighbours when the starts and the stops are sorted apart."""
        return bool((np.sort(self.starts)[1:] < np.sort(self.stops)[:-1]).any())

    def meet(self, start: int, stop: int) -> bool:
        return bool(((self.starts < stop) & (start < self.stops)).any())

    def meet_any(self, others: Spans) -> bool:
        starts, stops = others.in_order()
        before = np.searchsorted(starts, self.stops)
        return bool(len(starts) and ((before > 0) & (stops[before - 1] > self.starts)).any())


class RaggedBuffer:
    """One list. In the frame, its table is the list's own memory at first."""

    def __init__(self, interface: Interface, frame: Words, buffer: Buffer, is_written: bool) -> None:
        self.name, self.is_written, self._itemsize = buffer.name, is_written, buffer.itemsize
        table = next(each for each in interface.buffers if each.name == buffer.rows)
        self._frame, self._word, self._table_word = frame, interface.word[buffer.address], interface.word[table.address]
        address, length, words = (int(frame[interface.word[each]]) for each in (table.address, *table.shape))
        self._row = row = Row((words - Row(0).words) // 2)
        self._table = (
            array_at(address, 8, (length, words), None).view(np.int64) if length else np.empty((0, words), np.int64)
        )
        self._rows = self._table.copy()
        self._addresses, self._is_filled = self._table[:, row.address], self._table[:, row.size] > 0
        starts, stops = self._addresses.copy(), self._addresses + buffer.itemsize
        for extent, stride in zip(row.shape, row.strides, strict=True):
            reach = (self._table[:, extent] - 1) * self._table[:, stride]
            starts += np.minimum(reach, 0)
            stops += np.maximum(reach, 0)
            self._rows[:, stride] //= buffer.itemsize
        self.spans = Spans(starts[self._is_filled], stops[self._is_filled])
        self._packed: tuple[NDArray[Any], NDArray[Any], _Addresses, _Addresses] | None = None

    def check(self) -> None:
        """Raises `Unfit`."""
        offsets = (self._table[:, column][self._is_filled] for column in (self._row.address, *self._row.strides))
        if any(np.bitwise_or.reduce(each) % self._itemsize for each in offsets):
            raise Unfit(f"the elements of the arrays in `{self.name}` are not aligned")
        if self.is_written and self.spans.overlap():
            raise Unfit(f"two arrays in `{self.name}` overlap in memory")

    def in_table(self, address: int | None) -> list[tuple[int, int]]:
        """The memory of the buffers in the call's table, if it has one, that its arrays have a part in."""
        table = Table.from_address(address) if address else None
        rows = (TableRow * table.count).from_address(table.rows) if table and table.count else ()
        return [(row.start, row.stop) for row in rows if self.spans.meet(row.start, row.stop)]

    def _publish(self, address: int, count: int, offsets: _Addresses) -> None:
        """`offsets` are in bytes."""
        self._rows[:, self._row.address] = offsets // self._itemsize
        self._frame[self._table_word] = self._rows.ctypes.data
        self._frame[self._word] = address
        self._frame[self._word + 3 : self._word + 6] = count, 0, self._itemsize

    def _memory(self) -> NDArray[Any]:
        first, last = int(self.spans.starts.min()), int(self.spans.stops.max())
        return array_at(first, self._itemsize, ((last - first) // self._itemsize,), None)

    def place(self, packed: bool) -> None:
        if not len(self.spans.starts):
            return self._publish(0, 0, self._addresses)
        memory, size = self._memory(), self._itemsize
        if not packed:
            return self._publish(memory.ctypes.data, len(memory), self._addresses - memory.ctypes.data)
        merged = self.spans.merged()
        starts, stops = ((each - memory.ctypes.data) // size for each in merged)
        elements = np.concatenate(
            [memory[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
        )
        firsts = np.cumsum(stops - starts) - (stops - starts)
        stretch = np.searchsorted(merged.starts, self._addresses, "right") - 1
        self._publish(elements.ctypes.data, len(elements), self._addresses - (merged.starts - firsts * size)[stretch])
        self._packed = elements, elements.copy() if self.is_written else elements, firsts, starts

    def write_back(self) -> None:
        """Only what has changed, as the rest may be another thread's."""
        if self._packed and self.is_written:
            elements, before, firsts, starts = self._packed
            word = f"u{min(self._itemsize, 8)}"
            changed = np.flatnonzero((elements.view(word) != before.view(word)).reshape(len(elements), -1).any(axis=1))
            stretch = np.searchsorted(firsts, changed, "right") - 1
            self._memory()[changed + (starts - firsts)[stretch]] = elements[changed]


def ragged_buffers(interface: Interface, frame: Words, written: Set[str]) -> list[RaggedBuffer]:
    """Raises `Unfit` if a byte that is written belongs to two arrays, one of them in a list."""
    lists = [RaggedBuffer(interface, frame, each, each.name in written) for each in interface.buffers if each.rows]
    for each in lists:
        each.check()
        for name, span in _spans(interface, frame.tolist()):
            if (each.is_written or name in written) and each.spans.meet(*span):
                raise Unfit(f"`{name}` and an array in `{each.name}` overlap in memory")
    for first, second in combinations(lists, 2):
        if (first.is_written or second.is_written) and first.spans.meet_any(second.spans):
            raise Unfit(f"arrays in `{first.name}` and in `{second.name}` overlap in memory")
    return lists


def _spans(interface: Interface, words: Sequence[int]) -> Iterator[tuple[str, tuple[int, int]]]:
    """Of the other buffers."""
    for buffer in interface.buffers:
        shape, strides = (tuple(words[interface.word[e]] for e in part) for part in (buffer.shape, buffer.strides))
        if all(shape) and not buffer.rows:
            yield buffer.name, Extent(words[interface.word[buffer.address]], buffer.itemsize, shape, strides).span
