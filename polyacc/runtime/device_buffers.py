"""A call's arguments that are on the GPU, with stand-ins in host memory.

numba's code is given the stand-ins, which have the shapes, strides, alignment and overlaps of the originals. They are
address space only, until the host is about to use their elements. Kernels get the originals' addresses instead.
"""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..abi.table import READ, WRITE, Row
from .boxes import Window
from .device import Device
from .memory import size_class
from .views import View

_ALIGNMENT = 256
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
"""Untouched pages do not count against the host's memory, so arrays may be larger than that."""
_MOST_RUNS = 256
_MOST_LAYOUTS = 256
_SPARSEST = 4
"""A view is fetched with its gaps, in one piece, if that takes at most this many times its bytes."""


def address_space(size: int) -> NDArray[np.uint8]:
    try:
        return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE), np.uint8)
    except OSError as error:
        message = f"arrays on the GPU need as much address space on the host, here {size:,} bytes: {error.strerror}"
        raise MemoryError(message) from None


@dataclass(eq=False)
class DeviceBuffer:
    """A stretch of device memory, with all the arguments that lie in it."""

    start: int
    stop: int
    views: list[View]
    shift: int = 0
    """From an address on the host to the one on the device."""
    is_on_host: bool = False
    fetches: int = 0
    baselines: dict[View, NDArray[Any]] | None = None
    """While host code may write: what each writable view held when the device last agreed."""

    @property
    def is_writable(self) -> bool:
        return any(view.writable for view in self.views)

    def meets(self, start: int, stop: int) -> bool:
        """Whether its stand-in overlaps this memory of the host."""
        return start + self.shift < self.stop and self.start < stop + self.shift

    def row(self) -> Row:
        span, nothing = (self.start - self.shift, self.stop - self.shift), (0, 0)
        if self.baselines is not None:
            return Row(*span, self.shift)
        denies, dirty = (WRITE, nothing) if self.is_on_host else (READ | WRITE, span if self.is_writable else nothing)
        return Row(*span, self.shift, denies, self.is_writable, *span, *dirty)


def _buffers_of(views: Iterable[View]) -> list[DeviceBuffer]:
    buffers: list[DeviceBuffer] = []
    for view in sorted((view for view in dict.fromkeys(views) if view.nbytes), key=lambda view: view.span):
        start, stop = view.span
        if buffers and start < buffers[-1].stop:
            buffers[-1].stop = max(buffers[-1].stop, stop)
            buffers[-1].views.append(view)
        else:
            buffers.append(DeviceBuffer(start, stop, [view]))
    return buffers


class DeviceArguments:
    """It serves any number of calls, one at a time, until the host has needed one of its arrays."""

    def __init__(self, views: Sequence[View], space: NDArray[np.uint8] | None = None) -> None:
        """The stand-ins lie in `space` if that has room for them."""
        self.buffers = _buffers_of(views)
        room = _ALIGNMENT + sum(buffer.stop - buffer.start + 2 * _ALIGNMENT for buffer in self.buffers)
        self.space = space if space is not None and len(space) >= room else address_space(size_class(room))
        self.cause: tuple[int, str] | None = None
        """The line at which the host first needed one, and why."""
        self.fetched, self.stored = Counter[View](), Counter[View]()
        """The bytes that have been copied each way."""
        base = free = self.space.ctypes.data
        for buffer in self.buffers:
            buffer.shift = (buffer.start - free - _ALIGNMENT) // _ALIGNMENT * _ALIGNMENT
            free = buffer.stop - buffer.shift
        offsets = {view: view.address - buffer.shift - base for buffer in self.buffers for view in buffer.views}
        self.stand_ins = {view: self._stand_in(view, offsets.get(view, 0)) for view in views}
        self._rows = (Row * len(self.buffers))(*(buffer.row() for buffer in self.buffers))
        self.rows, self.count = ctypes.addressof(self._rows), len(self.buffers)
        self.first_rows = bytes(self._rows)

    def _stand_in(self, view: View, offset: int) -> NDArray[Any]:
        array = np.ndarray(view.shape, view.dtype, self.space, offset, view.strides)
        array.flags.writeable = view.writable
        return array

    def at(self, host_address: int) -> DeviceBuffer | None:
        return next((buffer for buffer in self.buffers if buffer.meets(host_address, host_address + 1)), None)

    def to_host(self, start: int, stop: int, use: int, device: Device, stream: int) -> None:
        wanted = [buffer for buffer in self.buffers if buffer.meets(start, stop)]
        if missing := [buffer for buffer in wanted if not buffer.is_on_host]:
            for buffer in missing:
                for view in buffer.views:
                    self.fetched[view] += download(view, view.address - buffer.shift, device, stream)
            device.wait(stream)
        for buffer in wanted:
            buffer.is_on_host, buffer.fetches = True, buffer.fetches + (buffer in missing)
            if use & WRITE and buffer.baselines is None:
                buffer.baselines = {v: v.stretches.array(buffer.shift).copy() for v in buffer.views if v.writable}

    def to_device(self, buffer: DeviceBuffer, is_written: bool, device: Device, stream: int) -> None:
        """Give it what the host has changed. The rest may be another thread's to change."""
        for view, baseline in (buffer.baselines or {}).items():
            for first, stop in _changed_slabs(baseline, view.stretches.array(buffer.shift)):
                part = view.stretches.slabs(first, stop)
                for window in part.windows():
                    device.upload(part.start, window, part.start - buffer.shift + window.start, stream, False)
                    self.stored[view] += window.width * window.rows
        if buffer.baselines:
            device.wait(stream)
        buffer.baselines, buffer.is_on_host = None, buffer.is_on_host and not is_written


NO_ARGUMENTS = DeviceArguments(())


class StandIns:
    """For the arguments of recent calls, in one stretch of address space."""

    def __init__(self) -> None:
        self._known: dict[tuple[View, ...], DeviceArguments] = {}

    def of(self, views: tuple[View, ...]) -> DeviceArguments:
        if (arguments := self._known.get(views)) and not arguments.cause:
            return arguments
        space = next(iter(self._known.values())).space if self._known and not arguments else None
        arguments = DeviceArguments(views, space)
        if arguments.space is not space or len(self._known) == _MOST_LAYOUTS:
            self._known = {}
        return self._known.setdefault(views, arguments)


def _changed_slabs(before: NDArray[Any], now: NDArray[Any]) -> list[tuple[int, int]]:
    """Runs of rows that cover all that differ. Past a limit, those with the least between them are joined."""
    word = next(f"u{size}" for size in (8, 4, 2, 1) if now.shape[-1] % size == 0)
    differs = (before.view(word) != now.view(word)).reshape(len(now), -1).any(axis=1)
    starts, stops = np.flatnonzero(np.diff(differs, prepend=False, append=False)).reshape(-1, 2).T
    if len(starts) > _MOST_RUNS:
        cuts = np.sort(np.argpartition(starts[1:] - stops[:-1], 1 - _MOST_RUNS)[1 - _MOST_RUNS :])
        starts, stops = starts[np.r_[0, cuts + 1]], stops[np.r_[cuts, -1]]
    return list(zip(starts.tolist(), stops.tolist(), strict=True))


def is_sparse(view: View) -> bool:
    start, stop = view.span
    return stop - start > _SPARSEST * view.nbytes


def download(view: View, host: int, device: Device, stream: int) -> int:
    """Queue copies to an array with the same strides, whose gaps may be overwritten. Returns their bytes."""
    start, stop = view.span
    windows = list(view.stretches.windows()) if is_sparse(view) else [Window(0, stop - start)]
    for window in windows:
        device.download(host + start - view.address + window.start, start, window, stream, packed=False)
    return sum(window.width * window.rows for window in windows)
