"""A stretch of work on a device, which changes the user's arrays all at once or not at all."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..binary import DONE
from ..scop.interface import Buffer
from .claims import Claim, Claims
from .device import Device, Fault
from .program import Answers, Program, Words, keep_for_ever

_MOST_IDLE_BLOCKS = 32
_CLAIMS = Claims()


class Owner(Protocol):
    """A reference that keeps an array's memory from being freed and used for another."""

    @property
    def abandoned(self) -> bool:
        """Whether this is the last reference."""


class Trapped(Exception):
    """A kernel met something at which numba would raise."""


@dataclass(frozen=True)
class _Region:
    """Host memory as an array sees it. One without gaps is just its bytes, whatever its shape."""

    address: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def __array_interface__(self) -> dict[str, Any]:
        kind = f"<c{self.itemsize}" if self.itemsize > 8 else f"<u{self.itemsize}"
        return {
            "version": 3,
            "data": (self.address, False),
            "typestr": kind,
            "shape": self.shape,
            "strides": self.strides,
        }

    @property
    def elements(self) -> NDArray[Any]:
        """Not cached: the array refers to `self`, and the collector cannot see a cycle through an array."""
        return np.asarray(self)

    @cached_property
    def span(self) -> tuple[int, int]:
        reaches = [stride * (extent - 1) for stride, extent in zip(self.strides, self.shape, strict=True)]
        first = self.address + sum(reach for reach in reaches if reach < 0)
        return first, first + sum(map(abs, reaches)) + self.itemsize

    def overlaps(self, other: _Region) -> bool:
        return self.span[0] < other.span[1] and other.span[0] < self.span[1]


@dataclass
class _Resident:
    address: int
    size: int
    owner: int
    dirty: bool = False


def _locate(buffer: Buffer, frame: list[int], word: int) -> tuple[_Region | None, list[int]]:
    """The memory of a buffer, or None if it is empty, and its strides once that is packed on the device."""
    address, _, *rest = frame[word : word + 2 + 2 * buffer.rank]
    shape, strides = rest[: buffer.rank], rest[buffer.rank :]
    if 0 in shape:
        return None, strides
    shape = (
        [extent if stride else 1 for extent, stride in zip(shape, strides, strict=True)]
        if buffer.layout == "A"
        else shape
    )
    packed: list[int] = []
    size = buffer.itemsize
    for extent in reversed(shape):
        packed.insert(0, size if extent > 1 else 0)
        size *= extent
    if buffer.layout != "A" or all(ours in (0, theirs) for ours, theirs in zip(packed, strides, strict=True)):
        return _Region(address, 1, (size,), (1,)), strides
    return _Region(address, buffer.itemsize, tuple(shape), tuple(strides)), packed


class Session:
    """Arrays stay on the device from one `run` to the next. The host's copies do not change before `commit`."""

    def __init__(self, device: Device, own: Callable[[int], Owner] | None = None) -> None:
        self._device = device
        self._own = own
        self._stream: int | None = None
        self._residents: dict[_Region, _Resident] = {}
        self._owners: dict[int, Owner] = {}
        self._idle: list[tuple[int, int]] = []
        self._held: dict[int, int] = {}
        self._in_flight: list[NDArray[Any]] = []
        """Host memory that queued copies may still use."""
        self._busy = False

    def _located(self, program: Program, frame: Words) -> list[tuple[int, _Region | None, list[int]]]:
        words, interface = frame.tolist(), program.binary.interface
        places = ((interface.word[transfer.buffer.address], transfer.buffer) for transfer in program.binary.transfers)
        return [(word, *_locate(buffer, words, word)) for word, buffer in places]

    def admit(self, program: Program, frame: Words) -> bool:
        """Claim the memory for `run`. A new session waits for it, and always succeeds.

        False if the session has to be committed first: the program sees changed memory through another
        view than the one that the device holds, or another thread is using the memory.
        """
        located = zip(self._located(program, frame), program.binary.transfers, strict=True)
        wanted = [(region, transfer.written) for (_, region, _), transfer in located if region]
        dirty = [region for region, resident in self._residents.items() if resident.dirty]
        if any(region != other and region.overlaps(other) for region, _ in wanted for other in dirty):
            return False
        _CLAIMS.keep_only(self, {region.span for region in self._residents})
        return _CLAIMS.take(self, [Claim(*region.span, written) for region, written in wanted])

    def run(self, program: Program, frame: Words, answers: Answers) -> None:
        """Fills in the frame's outputs. After `Fault` or `Trapped`, the session can only be closed."""
        binary, device = program.binary, self._device
        with device.current():
            self._forget_abandoned()
            launcher, kernels = device.load(program)
            stream = self._stream = device.take_stream() if self._stream is None else self._stream
            self._busy = True
            theirs = frame.copy()
            for transfer, upload, (word, region, strides) in zip(
                binary.transfers, answers.uploads, self._located(program, frame), strict=True
            ):
                theirs[word] = (
                    self._place(region, int(frame[word + 1]), upload, transfer.written, stream) if region else 0
                )
                theirs[word + 2 + len(strides) : word + 2 + 2 * len(strides)] = strides
            status = np.zeros(len(binary.interface.outputs) + 2, np.int64)
            sizes = [status.nbytes * binary.needs_status, *answers.temporaries]
            scratch = [self._allocate(size) if size else 0 for size in sizes]
            if binary.needs_status:
                device.clear(scratch[0], status.nbytes, stream)
            environment = np.array([launcher, stream, scratch[0], *kernels, *scratch[1:]], np.uint64)
            if (result := program.run(theirs.ctypes.data, environment.ctypes.data)) != DONE:
                raise device.launch_failure(result)
            self._idle += ((address, size) for address, size in zip(scratch, sizes, strict=True) if size)
            if binary.may_trap or binary.computed_outputs:
                self._in_flight.append(status)
                device.download(status.ctypes.data, scratch[0], status.nbytes - 8, stream)
                self._wait()
        if status[0]:
            raise Trapped
        for k in binary.computed_outputs:
            frame[binary.interface.trap_word + 1 + k] = status[1 + k]

    def _place(self, region: _Region, owner: int, upload: int, written: bool, stream: int) -> int:
        if written:
            for stale in [other for other in self._residents if other != region and other.overlaps(region)]:
                self._evict(stale)
        if not (resident := self._residents.get(region)):
            size = region.itemsize * math.prod(region.shape)
            resident = self._residents[region] = _Resident(self._allocate(size), size, owner)
            if self._own and owner and owner not in self._owners:
                self._owners[owner] = self._own(owner)
            if upload:
                self._in_flight.append(packed := np.ascontiguousarray(region.elements))
                self._device.upload(resident.address, packed.ctypes.data, size, stream)
        resident.dirty |= written
        return resident.address

    def _evict(self, region: _Region) -> None:
        resident = self._residents.pop(region)
        self._idle.append((resident.address, resident.size))

    def _forget_abandoned(self) -> None:
        """Drop the arrays that the host code has let go of, and blocks that are no longer being used again."""
        abandoned = {address for address, owner in self._owners.items() if owner.abandoned}
        if abandoned or len(self._idle) > _MOST_IDLE_BLOCKS:
            self._wait()
            for region in [region for region, resident in self._residents.items() if resident.owner in abandoned]:
                self._evict(region)
            self._owners = {address: owner for address, owner in self._owners.items() if address not in abandoned}
            while len(self._idle) > _MOST_IDLE_BLOCKS:
                address, _ = self._idle.pop(0)
                self._device.release(address, self._held.pop(address))

    def _allocate(self, size: int) -> int:
        """A block that earlier work on our own stream is done with needs no waiting for."""
        if block := next((block for block in self._idle if block[1] == size), None):
            self._idle.remove(block)
            return block[0]
        address = self._device.allocate(size)
        self._held[address] = size
        return address

    def _wait(self) -> None:
        if self._busy and self._stream is not None:
            self._device.wait(self._stream)
            self._in_flight.clear()
            self._busy = False

    def commit(self) -> None:
        """Bring all the results to the host first, so that a `Fault` leaves the user's arrays as they were."""
        with self._device.current():
            self._forget_abandoned()
            dirty = {region: resident for region, resident in self._residents.items() if resident.dirty}
            copies = [np.empty(region.shape, region.elements.dtype) for region in dirty]
            self._in_flight += copies
            self._busy |= bool(copies)
            for copy, resident in zip(copies, dirty.values(), strict=True):
                self._device.download(copy.ctypes.data, resident.address, resident.size, self._stream or 0)
            self._wait()
        for copy, region in zip(copies, dirty, strict=True):
            region.elements[...] = copy

    def close(self) -> None:
        """Give everything back. A device on which that fails twice is given up, as its queue cannot be emptied."""
        _CLAIMS.release(self)
        for last_try in (False, True):
            try:
                return self._give_back()
            except Fault as fault:
                if last_try:
                    self._device.give_up(fault)
                    keep_for_ever(self._in_flight)

    def _give_back(self) -> None:
        if self._stream is None:
            return  # nothing is taken before the stream
        with self._device.current():
            self._wait()
            while self._held:
                self._device.release(*self._held.popitem())
            if (stream := self._stream) is not None:
                self._stream = None
                self._device.return_stream(stream)
