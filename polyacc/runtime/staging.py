"""Copies between the host's arrays and a device. Large ones pass through a ring of pinned buffers.

The driver stages a pageable copy too, but with one thread, which is several times slower than the bus. Here a
few threads fill or empty buffers while the bus is busy with others.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .boxes import Box, Window, overlap, slices, volume
from .copiers import LANES, Copiers, in_threads
from .delivery import Delivery
from .device import PINNED_BYTES, Device, Pinned
from .events import IN, OUT, Stopwatch
from .resident import Resident, array_at

Piece = tuple[NDArray[Any], int, Window]
"""Some of the host's elements, and the address and the window of their place on the device."""

_LEAST_STAGED_BYTES = 1 << 21
_LEAST_PIECE_BYTES = 1 << 19
_UPLOAD_RING = 2 * LANES


class Staging:
    """The copies of one stream. What they use is kept until the owner has waited for the stream."""

    def __init__(self, device: Device, stream: int, may_pin: bool) -> None:
        self._device, self.stream, self._may_pin = device, stream, may_pin
        self._ring: deque[Pinned] = deque()
        self.in_flight: list[NDArray[Any]] = []
        """Pageable memory that queued copies may still use."""
        self.stopwatch: Stopwatch | None = None

    def _send(self, address: int, window: Window, host: int) -> None:
        with self._timed(IN, window):
            self._device.upload(address, window, host, self.stream)

    def fetch(self, host: int, address: int, window: Window) -> None:
        """Queue one copy to the host."""
        with self._timed(OUT, window):
            self._device.download(host, address, window, self.stream)

    def _timed(self, direction: int, window: Window) -> AbstractContextManager[None]:
        return self.stopwatch.copying(direction, window.width * window.rows) if self.stopwatch else nullcontext()

    def upload(self, resident: Resident, boxes: Sequence[Box]) -> None:
        """What is to be compared later is sent from the copy, since another thread may change the array meanwhile."""
        size, source = sum(map(volume, boxes)) * resident.packing.itemsize, resident.elements
        if resident.before is not None:
            _copy_boxes(resident.before, source, [box for box, _ in _cut(resident, boxes, _piece_bytes(size))], size)
            source = resident.before
        if self._has_ring(size, min(len(self._ring) + LANES, _UPLOAD_RING)):
            cut = _cut(resident, boxes, _piece_bytes(size))
            return self._upload_staged([(source[slices(box)], resident.address, window) for box, window in cut])
        for box, window in _cut(resident, boxes, size):
            self.in_flight.append(packed := np.ascontiguousarray(source[slices(box)]))
            self._send(resident.address, window, packed.ctypes.data)

    def _upload_staged(self, pieces: Sequence[Piece]) -> None:
        device, lanes = self._device, min(LANES, len(self._ring) // 2)
        filling: deque[tuple[Future[None], Pinned, int, Window]] = deque()

        def send_oldest() -> None:
            filled, buffer, address, window = filling.popleft()
            filled.result()
            self._send(address, window, buffer.address)
            device.mark(buffer, self.stream)

        with Copiers() as copiers:
            for elements, address, window in pieces:
                if len(filling) == lanes:
                    send_oldest()
                device.wait_for(buffer := self._next_buffer())
                filling.append((copiers.start(_like(elements, buffer), elements), buffer, address, window))
            while filling:
                send_oldest()

    def download(self, residents: Sequence[Resident]) -> list[Delivery]:
        """Fetch what is dirty into memory of our own. It has arrived once the stream has been waited for."""
        arrivals = self.fetch_all([(r, r.packing.rounded(r.dirty)) for r in residents if r.dirty])
        masks = {resident.region: resident.written_otherwise() for resident in residents}
        return [each for r, box, values in arrivals for each in _deliveries(r, box, values, masks[r.region])]

    def fetch_all(self, boxes: Sequence[tuple[Resident, Box]]) -> list[tuple[Resident, Box, NDArray[Any]]]:
        """The values of these boxes, in pieces. They last until the next copy."""
        size = sum(volume(box) * resident.packing.itemsize for resident, box in boxes)
        most = _piece_bytes(size)
        staged = self._has_ring(size, size // most + 2 * len(boxes))
        cut = [(r, *piece) for r, box in boxes for piece in r.packing.pieces(box, most if staged else size)]
        pieces = [(resident.elements[slices(box)], resident.address, window) for resident, box, window in cut]
        arrivals = self._download_staged(pieces) if staged else [self._download_pageable(*piece) for piece in pieces]
        return [(resident, box, values) for (resident, box, _), values in zip(cut, arrivals, strict=True)]

    def _download_pageable(self, elements: NDArray[Any], address: int, window: Window) -> NDArray[Any]:
        self.in_flight.append(values := np.empty(elements.shape, elements.dtype))
        self.fetch(values.ctypes.data, address, window)
        return values

    def _download_staged(self, pieces: Sequence[Piece]) -> list[NDArray[Any]]:
        """The last pieces stay in the ring. Earlier ones are moved out, a few steps before their buffer's next turn."""
        device, ring = self._device, list(self._ring)
        lanes = min(LANES, len(ring) // 2)
        arrivals: list[NDArray[Any]] = []
        emptying: deque[Future[None]] = deque()
        with Copiers() as copiers:
            for k, (elements, address, window) in enumerate(pieces):
                if 0 <= (early := k + lanes - len(ring)) < len(pieces) - len(ring):
                    device.wait_for(ring[early % len(ring)])
                    pinned, arrivals[early] = arrivals[early], np.empty_like(arrivals[early])
                    emptying.append(copiers.start(arrivals[early], pinned))
                if k >= len(ring):
                    emptying.popleft().result()
                buffer = ring[k % len(ring)]
                self.fetch(buffer.address, address, window)
                device.mark(buffer, self.stream)
                arrivals.append(_like(elements, buffer))
        return arrivals

    def _has_ring(self, size: int, wanted: int) -> bool:
        """Whether to stage a copy of `size` bytes. The ring grows to `wanted` buffers, as far as there are any."""
        if not self._may_pin or size < _LEAST_STAGED_BYTES:
            return False
        while len(self._ring) < wanted and (buffer := self._device.take_pinned()):
            self._ring.appendleft(buffer)
        return len(self._ring) >= 2

    def _next_buffer(self) -> Pinned:
        self._ring.rotate(-1)
        return self._ring[-1]

    def give_back(self) -> None:
        """The stream has to be idle."""
        while self._ring:
            self._device.return_pinned(self._ring.pop())


def _piece_bytes(size: int) -> int:
    """Small enough to occupy all the threads."""
    return min(max(size // LANES, _LEAST_PIECE_BYTES), PINNED_BYTES)


def _cut(resident: Resident, boxes: Sequence[Box], most: int) -> list[tuple[Box, Window]]:
    return [piece for box in boxes for piece in resident.packing.pieces(box, most)]


def _copy_boxes(target: NDArray[Any], source: NDArray[Any], boxes: Sequence[Box], size: int) -> None:
    if size < _LEAST_STAGED_BYTES:
        for box in boxes:
            target[slices(box)] = source[slices(box)]
    else:
        in_threads(partial(np.copyto, target[slices(box)], source[slices(box)]) for box in boxes)


def _deliveries(resident: Resident, box: Box, values: NDArray[Any], mask: NDArray[Any] | None) -> Iterator[Delivery]:
    """Those of the `values` of a box that the user's array is to get."""
    elements, before = resident.elements, resident.before
    if mask is not None:
        yield Delivery(elements[slices(box)], values, where=mask[slices(box)])
    for written in resident.written:
        if part := overlap(written, box):
            yield Delivery(elements[slices(part)], values[_within(part, box)])
    unsure = None if resident.dirty in resident.written else resident.dirty
    if before is not None and unsure and (part := overlap(unsure, box)):
        yield Delivery(elements[slices(part)], values[_within(part, box)], before[slices(part)])


def _like(elements: NDArray[Any], buffer: Pinned) -> NDArray[Any]:
    return array_at(buffer.address, elements.itemsize, elements.shape, None)


def _within(part: Box, box: Box) -> tuple[slice, ...]:
    """The elements of `part` in an array that holds `box`."""
    return tuple(slice(p.start - b.start, p.stop - b.start) for p, b in zip(part, box, strict=True))
