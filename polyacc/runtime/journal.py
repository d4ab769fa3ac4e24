"""What has happened since the host's arrays were last whole, so that a failing device loses nothing.

    rewind()   puts the host's memory back as it was then, and gives the steps that lead from there to now

Native code adds the launches and the single elements, and Python the whole arrays. Before the host's memory changes,
its old values are recorded. What host code has written is a step of its own.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..abi.table import NEW_ELEMENT, Element, Table
from .assignments import Assignment
from .host_buffers import array_at
from .program import Program, Words

_WORDS = 1 << 19
"""Enough for some 20,000 launches, after which a commit costs next to nothing beside them."""
_ARRAY = 0


class Launch(NamedTuple):
    program: Program
    frame: Words


class Store(NamedTuple):
    """Values for some of the host's memory."""

    elements: NDArray[Any]
    values: NDArray[Any]

    def apply(self) -> None:
        """What has its value already is left alone: it may be read-only, or another thread's."""
        ours, theirs = (each[..., None].view(np.uint8) for each in (self.elements, self.values))
        np.copyto(ours, theirs, where=ours != theirs)


class _Undo(Store):
    """With the values from before a change."""


class _Handover(NamedTuple):
    """Memory that host code may write from here on, and no launch uses until the next record of it."""

    elements: NDArray[Any]


class Journal:
    def __init__(self, native: Table) -> None:
        self._native, self._words = native, np.empty(_WORDS, np.int64)
        self._start = self._words.ctypes.data
        end = array_at(ctypes.addressof(native) + Table.journal.offset, 8, (1,), None)
        self._reset = Assignment(end, np.array([self._start], end.dtype))
        self._arrays: list[_Undo | _Handover] = []
        self.snapshot_bytes = 0

    def begin(self) -> None:
        self._native.journal, self._native.journal_end = self._start, self._start + self._words.nbytes
        self._arrays, self.snapshot_bytes = [], 0

    def emptying(self) -> list[Assignment]:
        """To go with the results, since Ctrl-C may strike before `begin`, and a rewind would then spoil them."""
        return [self._reset] if len(self) else []

    def stop(self) -> None:
        """Until `begin`, nothing is recorded."""
        self._native.journal, self._native.journal_end = 0, 1 << 62
        self._arrays, self.snapshot_bytes = [], 0

    @property
    def is_kept(self) -> bool:
        return bool(self._native.journal)

    def __len__(self) -> int:
        """In words."""
        return max(int(self._native.journal) - self._start, 0) // 8

    def has_room(self, words: int) -> bool:
        return len(self) + words < _WORDS

    def snapshot(self, elements: NDArray[Any]) -> None:
        self._add(_Undo(elements, elements.copy()))
        self.snapshot_bytes += elements.nbytes

    def hand_over(self, elements: NDArray[Any]) -> None:
        """Only after a snapshot of them, and once the results have arrived in them."""
        self._add(_Handover(elements))

    def _add(self, record: _Undo | _Handover) -> None:
        self._arrays.append(record)
        self._words[len(self)] = _ARRAY
        self._native.journal += 8

    def rewind(self) -> list[Launch | Store]:
        steps: list[Launch | Store] = []
        for record in reversed(list(self._records())):
            if isinstance(record, _Undo):
                record.apply()
            elif isinstance(record, _Handover):
                steps.append(Store(record.elements, record.elements.copy()))
            else:
                steps.append(record)
        self.begin()
        return steps[::-1]

    def _records(self) -> Iterator[Launch | Store | _Handover]:
        words, arrays = self._words[: len(self)].copy(), iter(self._arrays)
        while len(words):
            if words[0] == _ARRAY:
                size = 1
                yield next(arrays)
            elif words[0] < 0:
                size, (tag, itemsize, address) = ctypes.sizeof(Element) // 8, words[:3].tolist()
                kind = Store if tag == NEW_ELEMENT else _Undo
                yield kind(array_at(address, 1, (itemsize,), None), words[3:].view(np.uint8)[:itemsize])
            else:
                program = Program.by_kernels[int(words[0])]
                size = 1 + program.binary.interface.words
                yield Launch(program, words[1:size])
            words = words[size:]
