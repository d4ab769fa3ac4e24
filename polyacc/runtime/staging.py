"""Copies between the host's arrays and a device. Large ones pass through a ring of pinned buffers.

The driver stages a pageable copy too, but with one thread, which is several times slower than the bus. Here several
threads fill or empty one buffer while the bus is busy with others.
"""

from __future__ import annotations

import mmap
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .assignments import Assignment, assign
from .boxes import Box, Window, overlap, slices, volume
from .device import PINNED_BYTES, Device, Pinned
from .host_buffers import HostBuffer, array_at

Piece = tuple[NDArray[Any], int, Window]
"""Some of the host's elements, and the address and the window of their place on the device."""
Arrival = tuple[HostBuffer, Box, NDArray[Any]]

_LEAST_STAGED_BYTES = 1 << 19
"""On an H100's host, staging breaks even at half of this, and halves the time at twice this."""
_MOST_IN_FLIGHT = 64 << 20
"""The bytes of pageable copies that may gather before they are waited for. Each counts as a page at least."""
_STREAMING_RING = 8
"""The most buffers for a copy whose pieces need not wait for one another."""


class Staging:
    """The copies of one stream. What they use is kept until `wait`."""

    def __init__(self, device: Device, stream: int, may_pin: bool) -> None:
        self._device, self.stream, self._may_pin = device, stream, may_pin
        self._ring: deque[Pinned] = deque()
        self._in_flight: list[NDArray[Any]] = []
        """Pageable memory that queued copies may still use."""
        self._in_flight_bytes = 0

    def wait(self) -> None:
        self._device.wait(self.stream)
        self._in_flight, self._in_flight_bytes = [], 0

    def _send(self, address: int, window: Window, host: int) -> None:
        self._device.upload(address, window, host, self.stream)

    def _receive(self, host: int, address: int, window: Window) -> None:
        self._device.download(host, address, window, self.stream)

    def upload(self, buffer: HostBuffer, boxes: Sequence[Box]) -> None:
        """What is to be compared later is sent from the copy, since another thread may change the array meanwhile."""
        size, source = sum(map(volume, boxes)) * buffer.packing.itemsize, buffer.elements
        if buffer.baseline is not None:
            assign(Assignment(buffer.baseline[slices(box)], source[slices(box)]) for box in boxes)
            source = buffer.baseline
        if self._has_ring(size, min(len(self._ring) + _buffers_for(size), _STREAMING_RING)):
            cut = _cut(buffer, boxes, PINNED_BYTES)
            return self._upload_staged([(source[slices(box)], buffer.address, window) for box, window in cut])
        if self._in_flight_bytes > _MOST_IN_FLIGHT:
            self.wait()
        self._in_flight_bytes += max(size, mmap.PAGESIZE)
        for box, window in _cut(buffer, boxes, size):
            self._in_flight.append(packed := source[slices(box)].copy())
            self._send(buffer.address, window, packed.ctypes.data)

    def send(self, address: int, source: NDArray[np.uint8]) -> None:
        """Bytes that stay as they are until `wait`."""
        if self._has_ring(len(source), min(_buffers_for(len(source)), _STREAMING_RING)):
            self._upload_staged(_stretches(source, address))
        else:
            self._send(address, Window(0, len(source)), source.ctypes.data)

    def receive(self, target: NDArray[np.uint8], address: int) -> None:
        """Bytes that go to their place as they arrive, and are all there after `wait`."""
        if not self._has_ring(len(target), min(_buffers_for(len(target)), _STREAMING_RING)):
            self._receive(target.ctypes.data, address, Window(0, len(target)))
            return
        arrivals = self._download_staged(pieces := _stretches(target, address), in_place=True)
        for k in range(max(len(pieces) - len(self._ring), 0), len(pieces)):
            self._ring[k % len(self._ring)].wait()
            assign([Assignment(pieces[k][0], arrivals[k])])

    def _upload_staged(self, pieces: Sequence[Piece]) -> None:
        for elements, address, window in pieces:
            (buffer := self._next_buffer()).wait()
            assign([Assignment(_like(elements, buffer), elements)])
            self._send(address, window, buffer.address)
            buffer.mark(self.stream)

    def keep_baseline(self, buffer: HostBuffer) -> None:
        """Keep what the device begins with. If it holds some of the array already, that has to be fetched."""
        if buffer.baseline is None:
            buffer.baseline = np.empty(buffer.packing.shape, buffer.elements.dtype)
            if buffer.valid:
                _update_baselines(self._fetch([(buffer, buffer.valid)]))

    def download(self, buffers: Sequence[HostBuffer], keeps: bool, along: Sequence[Assignment]) -> None:
        """Store what is dirty in the host's arrays, once it has all arrived, and at the same instant `along`.

        With `keeps`, the buffers stay in use.
        """
        arrivals = self._fetch([(each, each.packing.rounded(each.dirty)) for each in buffers if each.dirty])
        masks = {buffer: buffer.written_otherwise() for buffer in buffers}
        results = (each for buffer, box, got in arrivals for each in _deliveries(buffer, box, got, masks[buffer]))
        assign([*results, *along])
        _update_baselines(arrivals if keeps else ())
        for buffer in buffers:
            buffer.note_delivered()

    def _fetch(self, boxes: Sequence[tuple[HostBuffer, Box]]) -> list[Arrival]:
        """The values of these boxes, in pieces. They last until the next copy."""
        size = sum(volume(box) * buffer.packing.itemsize for buffer, box in boxes)
        staged = self._has_ring(size, _buffers_for(size) + 2 * len(boxes) - 1)
        cut = [(r, *piece) for r, box in boxes for piece in r.packing.pieces(box, PINNED_BYTES if staged else size)]
        pieces = [(buffer.elements[slices(box)], buffer.address, window) for buffer, box, window in cut]
        arrivals = self._download_staged(pieces) if staged else [self._download_pageable(*piece) for piece in pieces]
        self.wait()
        return [(buffer, box, values) for (buffer, box, _), values in zip(cut, arrivals, strict=True)]

    def _download_pageable(self, elements: NDArray[Any], address: int, window: Window) -> NDArray[Any]:
        self._in_flight.append(values := np.empty(elements.shape, elements.dtype))
        self._receive(values.ctypes.data, address, window)
        return values

    def _download_staged(self, pieces: Sequence[Piece], in_place: bool = False) -> list[NDArray[Any]]:
        """The last pieces stay in the ring. Earlier ones are moved out when their buffer is needed again."""
        arrivals: list[NDArray[Any]] = []
        for k, (elements, address, window) in enumerate(pieces):
            buffer = self._ring[k % len(self._ring)]
            if (early := k - len(self._ring)) >= 0:
                buffer.wait()
                pinned = arrivals[early]
                arrivals[early] = pieces[early][0] if in_place else np.empty_like(pinned)
                assign([Assignment(arrivals[early], pinned)])
            self._receive(buffer.address, address, window)
            buffer.mark(self.stream)
            arrivals.append(_like(elements, buffer))
        return arrivals

    def _has_ring(self, size: int, wanted: int) -> bool:
        """Whether to stage a copy of `size` bytes. The ring grows to `wanted` buffers, as far as there are any."""
        if not self._may_pin or size < _LEAST_STAGED_BYTES:
            return False
        while len(self._ring) < wanted and (buffer := self._take_pinned()):
            self._ring.appendleft(buffer)
        return bool(self._ring)

    def _take_pinned(self) -> Pinned | None:
        with suppress(IndexError):
            return self._device.spare_pinned.pop()
        return self._device.new_pinned()

    def _next_buffer(self) -> Pinned:
        self._ring.rotate(-1)
        return self._ring[-1]

    def give_back(self) -> None:
        """The stream has to be idle."""
        while self._ring:
            self._device.spare_pinned.append(self._ring.pop())


@contextmanager
def staging_on(device: Device, stream: int) -> Iterator[Staging]:
    """For copies outside a call, which are done when the block ends."""
    staging = Staging(device, stream, may_pin=True)
    try:
        yield staging
    finally:
        staging.wait()
        staging.give_back()


def _stretches(host: NDArray[np.uint8], address: int) -> list[Piece]:
    parts = ((start, host[start : start + PINNED_BYTES]) for start in range(0, len(host), PINNED_BYTES))
    return [(part, address, Window(start, len(part))) for start, part in parts]


def _buffers_for(size: int) -> int:
    return -(-size // PINNED_BYTES)


def _cut(buffer: HostBuffer, boxes: Sequence[Box], most: int) -> list[tuple[Box, Window]]:
    return [piece for box in boxes for piece in buffer.packing.pieces(box, most)]


def _update_baselines(arrivals: Sequence[Arrival]) -> None:
    assign(Assignment(each.baseline[slices(box)], got) for each, box, got in arrivals if each.baseline is not None)


def _deliveries(buffer: HostBuffer, box: Box, values: NDArray[Any], mask: NDArray[Any] | None) -> Iterator[Assignment]:
    """Those of the `values` of a box that the user's array is to get."""
    elements, baseline = buffer.elements, buffer.baseline
    if mask is not None:
        yield Assignment.masked(elements[slices(box)], values, mask[slices(box)])
    for written in buffer.written:
        if part := overlap(written, box):
            yield Assignment(elements[slices(part)], values[_within(part, box)])
    if baseline is not None and buffer.dirty and (dirty := overlap(buffer.dirty, box)):
        largest = max(buffer.written, key=volume, default=None)
        for unsure in buffer.packing.around(largest) if largest else [dirty]:
            if part := overlap(unsure, dirty):
                yield Assignment(elements[slices(part)], values[_within(part, box)], baseline[slices(part)])


def _like(elements: NDArray[Any], buffer: Pinned) -> NDArray[Any]:
    return array_at(buffer.address, elements.itemsize, elements.shape, None)


def _within(part: Box, box: Box) -> tuple[slice, ...]:
    """The elements of `part` in an array that holds `box`."""
    return tuple(slice(p.start - b.start, p.stop - b.start) for p, b in zip(part, box, strict=True))
