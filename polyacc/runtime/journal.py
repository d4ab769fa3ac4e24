"""What has happened since the host's arrays were last whole, so that a failing device loses nothing.

    rewind()   puts the host's memory back as it was then, and gives the steps that lead from there to now

Native code adds the launches and the single elements. Python adds a snapshot before an array changes on the host.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..abi.table import ELEMENT_WORDS, WRITE, Table
from .host_buffers import array_at
from .program import Program, Words

_WORDS = 1 << 19
"""Enough for some 20,000 launches, after which a commit costs next to nothing beside them."""
_SNAPSHOT = 0


class Launch(NamedTuple):
    program: Program
    frame: Words


class Store(NamedTuple):
    """Values for some of the host's memory."""

    elements: NDArray[Any]
    values: NDArray[Any]
    is_host_write: bool = True
    """Otherwise results arrive there, which the launches compute again."""

    def apply(self) -> None:
        """What has its value already is left alone: it may be read-only, or another thread's."""
        ours, theirs = (each[..., None].view(np.uint8) for each in (self.elements, self.values))
        np.copyto(ours, theirs, where=ours != theirs)


class Journal:
    def __init__(self, native: Table) -> None:
        self._native, self._words = native, np.empty(_WORDS, np.int64)
        self._start = self._words.ctypes.data
        self._snapshots: list[Store] = []
        self.snapshot_bytes = 0

    def begin(self) -> None:
        self._native.journal, self._native.journal_end = self._start, self._start + self._words.nbytes
        self._snapshots, self.snapshot_bytes = [], 0

    def stop(self) -> None:
        """Until `begin`, nothing is recorded."""
        self._native.journal, self._native.journal_end = 0, 1 << 62
        self._snapshots, self.snapshot_bytes = [], 0

    @property
    def is_kept(self) -> bool:
        return bool(self._native.journal)

    def __len__(self) -> int:
        """In words."""
        return max(int(self._native.journal) - self._start, 0) // 8

    def has_room(self, words: int) -> bool:
        return len(self) + words < _WORDS

    def snapshot(self, elements: NDArray[Any], is_host_write: bool) -> None:
        self._snapshots.append(Store(elements, elements.copy(), is_host_write))
        self.snapshot_bytes += elements.nbytes
        self._words[len(self)] = _SNAPSHOT
        self._native.journal += 8

    def rewind(self) -> list[Launch | Store]:
        steps: list[Launch | Store] = []
        for record in reversed(list(self._records())):
            if isinstance(record, Launch):
                steps.append(record)
                continue
            if record.is_host_write:
                steps.append(Store(record.elements, record.elements.copy()))
            record.apply()
        self.begin()
        return steps[::-1]

    def _records(self) -> Iterator[Launch | Store]:
        """A `Store` has the values from before."""
        words, snapshots = self._words[: len(self)].copy(), iter(self._snapshots)
        while len(words):
            if words[0] == _SNAPSHOT:
                size = 1
                yield next(snapshots)
            elif words[0] < 0:
                size, (use, itemsize, address) = ELEMENT_WORDS, words[:3].tolist()
                yield Store(array_at(address, 1, (itemsize,), None), words[3:].view(np.uint8)[:itemsize], -use == WRITE)
            else:
                program = Program.by_kernels[int(words[0])]
                size = 1 + program.binary.interface.words
                yield Launch(program, words[1:size])
            words = words[size:]
