"""Device memory that is kept from call to call, since allocating takes long and freeing waits for the whole GPU.

A spare block lies in the list of the queue on which work may still use it. Later work on that queue can have it at
once, as in CUDA's stream-ordered allocator, so giving a block back never waits.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

from .device import Fault

IDLE, ANYWHERE = 0, -1
"""In place of a queue: no work uses the block, or work on any stream may."""
MOST_SPARE_BLOCKS = 128
_SPARE_SHARE = 8
"""The idle blocks take at most one part in this many of the device's memory."""
_LARGE_SHARE = 64
"""A block of more than one part in this many is not rounded up, or a few arrays could not fill the device."""
_UNSURE_BLOCKS = 4
"""It takes a wait for the whole device to use a block from `ANYWHERE` again, so they are left to gather."""
_LEAST_BYTES = 512


@lru_cache(256)
def size_class(size: int) -> int:
    """There are four to each doubling, so a block is at most a quarter larger than was asked for."""
    step = max(_LEAST_BYTES, 1 << size.bit_length() >> 3)
    return -(-size // step) * step


class Lease(weakref.ref["Block"]):
    """What the pool knows of a `Block`. It outlives the block."""

    __slots__ = ("address", "queue")
    address: int
    queue: int


class Block:
    """Memory that returns to its pool with the last reference to this, behind the work on `lease.queue`."""

    __slots__ = ("__weakref__", "lease")
    lease: Lease


class MemoryPool:
    """The block that was released last is used first, so that a repeated call gets the same addresses."""

    def __init__(self, allocate: Callable[[int], int], free: Callable[[int], object], capacity: int) -> None:
        self._allocate, self._free = allocate, free
        self._most_bytes, self._large = capacity // _SPARE_SHARE, capacity // _LARGE_SHARE
        self._lock = threading.RLock()
        self._used: dict[int, int] = {}
        self._peak = 0
        """The most bytes that have been in use at once."""
        self._spare: dict[tuple[int, int], list[int]] = {}
        """Addresses by their queue and size, from the longest unused on. No list is empty."""
        self._leases: dict[int, Lease] = {}
        self._ended: deque[Lease] = deque()

    def _rounded(self, size: int) -> int:
        return size_class(size) if size <= self._large else -(-size // _LEAST_BYTES) * _LEAST_BYTES

    def reuse(self, size: int, queue: int) -> int:
        """A spare block that work on the queue may use, or 0."""
        rounded = self._rounded(size)
        with self._lock:
            if self._ended:
                self._take_back()
            for key in ((queue, rounded), (IDLE, rounded), (queue, size)):
                if blocks := self._spare.get(key):
                    self._used[address := blocks.pop()] = key[1]
                    if not blocks:
                        del self._spare[key]
                    return address
        return 0

    def reuse_after(self, wait_for_all: Callable[[], object], size: int) -> int:
        """The same from among the blocks that any stream may be using, if there are enough to be worth the wait."""
        with self._lock:
            if len(self._spare.get(key := (ANYWHERE, self._rounded(size)), ())) < _UNSURE_BLOCKS:
                return 0
            wait_for_all()
            self._spare.setdefault((IDLE, key[1]), []).extend(self._spare.pop(key))
            return self.reuse(size, IDLE)

    def grow(self, size: int) -> int:
        """A block from the driver. If the device is full, the spare blocks give way, and the exact size will do."""
        rounded = self._rounded(size)
        with self._lock:
            self._peak = max(self._peak, sum(self._used.values()) + rounded)
            self._trim(list(self._spare), MOST_SPARE_BLOCKS, self._most_bytes + self._peak)
        try:
            return self._new(rounded)
        except Fault as fault:
            if not fault.out_of_memory:
                raise
        self.empty()
        return self._new(size)

    def _new(self, size: int) -> int:
        address = self._allocate(size)
        self._used[address] = size
        return address

    def release(self, address: int, queue: int) -> None:
        with self._lock:
            self._spare.setdefault((queue, self._used.pop(address)), []).append(address)

    def lend(self, address: int, queue: int) -> Block:
        """The callback is a built-in, so it takes no lock and cannot swallow Ctrl-C, wherever the block is dropped."""
        block = Block()
        lease = block.lease = Lease(block, self._ended.append)
        lease.address, lease.queue = address, queue
        self._leases[address] = lease
        return block

    def _take_back(self) -> None:
        while self._ended:
            lease = self._ended.popleft()
            del self._leases[lease.address]
            self.release(lease.address, lease.queue)

    def settle(self, queue: int) -> None:
        """The work that was queued when its blocks were released is done."""
        with self._lock:
            for key in [key for key in self._spare if key[0] == queue]:
                self._spare[IDLE, key[1]] = self._spare.pop((IDLE, key[1]), []) + self._spare.pop(key)
            self._trim([key for key in self._spare if key[0] == IDLE and key[1] > self._most_bytes], 0, 0)
            self._trim([key for key in self._spare if key[0] == IDLE], MOST_SPARE_BLOCKS, self._most_bytes)

    def empty(self) -> None:
        with self._lock:
            self._take_back()
            self._trim(list(self._spare), 0, 0)
            self._peak = 0

    def _trim(self, keys: list[tuple[int, int]], most_blocks: int, most_bytes: int) -> None:
        """Free the oldest blocks of these lists. The driver first waits for the GPU's queued work."""
        blocks = sum(len(self._spare[key]) for key in keys)
        size = sum(len(self._spare[key]) * key[1] for key in keys)
        for key in keys:
            while key in self._spare and (blocks > most_blocks or size > most_bytes):
                address, blocks, size = self._spare[key].pop(0), blocks - 1, size - key[1]
                if not self._spare[key]:
                    del self._spare[key]
                with suppress(Fault):
                    self._free(address)
