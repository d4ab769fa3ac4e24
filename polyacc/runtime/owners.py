"""References that keep the memory of a table's arrays from being freed, and then mistaken for another array."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable, Collection, Iterable
from typing import Protocol

from ..host_memory import host_memory

_UNTOUCHED_SHARE = 64
"""Address space without pages counts as one part in this many of its size."""
_libc = ctypes.CDLL(None)


class Owner(Protocol):
    start: int
    size: int

    @property
    def abandoned(self) -> bool:
        """Whether nothing else can reach the memory."""


class Owners:
    """By the word that a frame has for them. An abandoned array is kept for as long as the journal refers to it."""

    def __init__(self) -> None:
        self._live: dict[int, Owner] = {}
        self._inputs: set[int] = set()
        """Those whose values on the host the journal starts from."""
        self._dead: list[Owner] = []
        self.backlog = self._reserved = 0

    @property
    def is_overfull(self) -> bool:
        """A replay touches all the pages."""
        return self._reserved > host_memory() // 4

    def add(self, key: int, own: Callable[[int], Owner] | None, is_input: bool) -> None:
        if own and key > 0 and key not in self._live:
            self._live[key] = own(key)
        if is_input:
            self._inputs.add(key)

    def __len__(self) -> int:
        return len(self._live)

    def are_strangers(self, keys: Iterable[int]) -> bool:
        return self._live.keys().isdisjoint(keys)

    def is_numbas(self, key: int) -> bool:
        """Whether compiled code has allocated the memory, which is then no argument's."""
        return bool((owner := self._live.get(key)) and owner.size)

    def at(self, start: int) -> int | None:
        """The key of numba's allocation at this address."""
        for key, owner in self._live.items():
            if owner.start == start and owner.size:
                return key
        return None

    def forget(self, key: int) -> None:
        """Only where no journal is kept."""
        self._live.pop(key, None)
        self._inputs.discard(key)

    def collect(self, is_journaled: bool) -> set[int]:
        """Those that have been abandoned since the last time."""
        abandoned = {key for key, owner in self._live.items() if owner.abandoned}
        for key in abandoned:
            if not is_journaled:
                self.forget(key)
                continue
            self._dead.append(owner := self._live.pop(key))
            self._reserved += owner.size
            self.backlog += owner.size if key in self._inputs else _without_pages(owner)
        return abandoned

    def all(self) -> list[Owner]:
        return [*self._live.values(), *self._dead]

    def keep_only(self, keys: Collection[int]) -> None:
        """As a new journal begins."""
        self._live = {key: owner for key, owner in self._live.items() if key in keys}
        self._inputs, self._dead, self.backlog, self._reserved = set(self._live), [], 0, 0


def _without_pages(owner: Owner) -> int:
    """Give its whole pages back to the system, and return what it counts as then."""
    first = -(-owner.start // mmap.PAGESIZE) * mmap.PAGESIZE
    size = max(owner.start + owner.size - first, 0) // mmap.PAGESIZE * mmap.PAGESIZE
    _libc.madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
    return owner.size - size + size // _UNTOUCHED_SHARE
