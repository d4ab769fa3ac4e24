"""A stretch of work on a device, which changes the user's arrays all at once or not at all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np

from ..abi.binary import DONE, Transfer
from .boxes import Box, Packing, Window, hull, slices
from .claims import Claim, Claims
from .delivery import deliver
from .device import Device, Fault, Stream
from .events import Launching
from .program import ProbeResult, Program, Words, keep_for_ever
from .resident import Region, Resident
from .staging import Staging
from .timers import RECORDER

_MOST_IDLE_BLOCKS = 32
_CLAIMS = Claims()


class Owner(Protocol):
    """A reference that keeps an array's memory from being freed and used for another."""

    @property
    def abandoned(self) -> bool:
        """Whether this is the last reference."""


class Trapped(Exception):
    """A kernel met something at which numba would raise."""


class Use(NamedTuple):
    """A buffer in one call."""

    word: int
    """Where it starts in the frame."""
    written: bool
    solid: bool
    packing: Packing
    region: Region | None
    """None if there is nothing to copy."""
    strides: Sequence[int] | None
    """Those on the device, if they differ."""


@lru_cache(256)
def _locate(transfer: Transfer, word: int, address: int, *layout: int) -> Use:
    buffer = transfer.buffer
    shape, strides = layout[: buffer.rank], layout[buffer.rank :]
    packing = Packing.of(buffer, shape, strides)
    if 0 in shape:
        return Use(word, transfer.written, transfer.solid, packing, None, None)
    if buffer.layout == "A" and buffer.rank:
        packed = [stride * (extent > 1) for stride, extent in zip(packing.strides, packing.shape, strict=True)]
        if any(ours not in (0, theirs) for ours, theirs in zip(packed, strides, strict=True)):
            region = Region(address, buffer.itemsize, packing.shape, strides)
            return Use(word, transfer.written, transfer.solid, packing, region, packed)
    return Use(word, transfer.written, transfer.solid, packing, Region.gapless(address, packing.size), None)


class Session:
    """Arrays stay on the device from one `run` to the next. The host's copies do not change before `commit`."""

    def __init__(self, device: Device, own: Callable[[int], Owner] | None = None, stream: Stream | None = None) -> None:
        """Without `own` there is only one `run`. Without a `stream`, it takes one of the device's."""
        self._device = device
        self._own = own
        self._stream, self._owns_stream = stream, not stream
        self._staging: Staging | None = None
        self._residents: dict[Region, Resident] = {}
        self._owners: dict[int, Owner] = {}
        self._held: dict[int, int] = {}
        """The sizes of our blocks by address."""
        self._idle: list[int] = []
        self._admitted: list[Use] = []
        self._busy = False

    def admit(self, program: Program, frame: Words) -> bool:
        """Claim the memory for the next `run`. A new session waits for it, and always succeeds.

        False if the session has to be committed first: the program sees changed memory through another
        view than the one that the device holds, or another thread is using the memory.
        """
        self._admitted = self._uses(program, frame)
        wanted = [(use.region, use.written) for use in self._admitted if use.region]
        if self._staging:
            dirty = [region for region, resident in self._residents.items() if resident.dirty]
            if any(region != other and region.overlaps(other) for region, _ in wanted for other in dirty):
                return False
            _CLAIMS.keep_only(self, {region.span for region in self._residents})
        return _CLAIMS.take(self, [Claim(*region.span, written) for region, written in wanted])

    def _uses(self, program: Program, frame: Words) -> list[Use]:
        words = frame.tolist()
        return [_locate(t, k, words[k], *words[k + 2 : k + 2 + 2 * t.buffer.rank]) for t, k in program.places]

    def run(self, program: Program, frame: Words, answers: ProbeResult) -> None:
        """Fills in the frame's outputs. After `Fault` or `Trapped`, the session can only be closed."""
        device, may_pin = self._device, program.binary.target.config.everywhere.pinned_staging
        with device.current():
            self._forget_abandoned()
            launcher, kernels = device.load(program)
            stream = self._stream = self._stream or device.take_stream()
            self._staging = self._staging or Staging(device, stream.handle, may_pin)
            if RECORDER.detail and not self._staging.stopwatch:
                self._staging.stopwatch = device.stopwatch(stream)
            theirs = self._place_all(frame, answers)
            self._execute(program, frame, theirs, answers, (launcher, stream.handle, stream.batcher_address, kernels))

    def _execute(self, program: Program, frame: Words, theirs: Words, answers: ProbeResult, usual: Launching) -> None:
        """`theirs` is the frame with the device's addresses."""
        assert self._staging and self._stream
        binary, status = program.binary, np.zeros(len(program.binary.interface.outputs) + 2, np.int64)
        sizes = [status.nbytes * binary.needs_status, *answers.temporaries]
        scratch = [self._allocate(size) if size else 0 for size in sizes]
        self._busy = True
        if binary.needs_status:
            self._device.clear(scratch[0], status.nbytes, self._stream.handle)
        with self._launching(program, usual) as (*fixed, kernels):
            environment = np.array([*fixed, scratch[0], *kernels, *scratch[1:]], np.uint64)
            if (result := program.run(theirs.ctypes.data, environment.ctypes.data)) != DONE:
                raise self._device.launch_failure(result, self._stream)
        self._idle += filter(None, reversed(scratch))
        if binary.may_trap or binary.computed_outputs:
            self._staging.in_flight.append(status)
            self._staging.fetch(status.ctypes.data, scratch[0], Window(0, status.nbytes - 8))
            self._wait()
        if status[0]:
            raise Trapped
        for k in binary.computed_outputs:
            frame[binary.interface.trap_word + 1 + k] = status[1 + k]

    def _launching(self, program: Program, usual: Launching) -> AbstractContextManager[Launching]:
        assert self._staging
        stopwatch = self._staging.stopwatch
        return stopwatch.running(program, usual) if stopwatch else nullcontext(usual)

    def _place_all(self, frame: Words, answers: ProbeResult) -> Words:
        """Put the buffers on the device, and return the frame as the device's host program needs it."""
        theirs = frame.copy()
        for use, (upload, *ends) in zip(self._admitted, answers.transfers, strict=True):
            theirs[use.word] = 0
            if use.region:
                resident = self._resident(use.region, use, int(frame[use.word + 1]))
                needed = use.packing.box(*ends[: len(ends) // 2]) if upload else None
                changed = use.packing.box(*ends[len(ends) // 2 :]) if use.written else None
                # A box with gaps is always needed, so one that is not has none at these sizes.
                if changed and not resident.note_written(changed, use.solid or hull(needed, changed) != needed):
                    self._remember(resident)
                self._upload(resident, resident.use(needed, changed, lasting=bool(self._own)))
                theirs[use.word] = resident.address
            if use.strides:
                theirs[use.word + 2 + len(use.strides) : use.word + 2 + 2 * len(use.strides)] = use.strides
        return theirs

    def _resident(self, region: Region, use: Use, owner: int) -> Resident:
        if use.written:
            for stale in [other for other in self._residents if other != region and other.overlaps(region)]:
                self._evict(stale)
        if not (resident := self._residents.get(region)):
            resident = self._residents[region] = Resident(region, use.packing, self._allocate(use.packing.size), owner)
            if self._own and owner and owner not in self._owners:
                self._owners[owner] = self._own(owner)
        elif resident.packing != use.packing:
            if resident.valid:
                self._upload(resident, resident.use(resident.packing.whole, None, lasting=True))
            resident.repack(use.packing)
        return resident

    def _remember(self, resident: Resident) -> None:
        """Keep what the device begins with. If it holds some of the array already, that has to be fetched."""
        assert self._staging
        if resident.before is None:
            resident.before = before = np.empty(resident.packing.shape, resident.elements.dtype)
            self._busy |= bool(resident.valid)
            if arrivals := self._staging.fetch_all([(resident, resident.valid)] if resident.valid else []):
                self._wait()
                for _, box, values in arrivals:
                    before[slices(box)] = values

    def _upload(self, resident: Resident, boxes: Sequence[Box]) -> None:
        assert self._staging
        if boxes:
            self._busy = True
            self._staging.upload(resident, boxes)

    def _evict(self, region: Region) -> None:
        self._idle.append(self._residents.pop(region).address)

    def _forget_abandoned(self) -> None:
        """Drop the arrays that the host code has let go of, and blocks that are no longer being used again."""
        abandoned = {address for address, owner in self._owners.items() if owner.abandoned}
        if abandoned or len(self._idle) > _MOST_IDLE_BLOCKS:
            self._wait()
            for region in [region for region, resident in self._residents.items() if resident.owner in abandoned]:
                self._evict(region)
            self._owners = {address: owner for address, owner in self._owners.items() if address not in abandoned}
            self._release_idle(keep=_MOST_IDLE_BLOCKS)

    def _release_idle(self, keep: int) -> None:
        while len(self._idle) > keep:
            del self._held[address := self._idle.pop(0)]
            self._device.release(address)

    def _allocate(self, size: int) -> int:
        """A block that earlier work on our own stream is done with needs no waiting for."""
        assert self._stream
        if address := next((block for block in reversed(self._idle) if self._held[block] == size), None):
            self._idle.remove(address)
            return address
        try:
            address = self._device.allocate(size)
        except Fault as fault:
            if not fault.out_of_memory:
                raise
            self._wait()
            self._release_idle(keep=0)
            self._device.drop_graphs(self._stream)
            address = self._device.allocate(size)
        self._held[address] = size
        return address

    def _wait(self) -> None:
        if self._busy and self._staging:
            self._device.wait(self._staging.stream)
            self._staging.in_flight.clear()
            if self._staging.stopwatch:
                self._staging.stopwatch.read()
            self._busy = False

    def commit(self) -> None:
        """Bring all the results to the host first, so that a `Fault` leaves the user's arrays as they were."""
        if not self._staging:
            return
        with self._device.current():
            self._forget_abandoned()
            dirty = [resident for resident in self._residents.values() if resident.dirty]
            self._busy |= bool(dirty)
            deliveries = self._staging.download(dirty)
            self._wait()
        deliver(deliveries)

    def close(self) -> None:
        """Give everything back. A device on which that fails twice is given up, as its queue cannot be emptied."""
        _CLAIMS.release(self)
        for last_try in (False, True):
            try:
                return self._give_back()
            except Fault as fault:
                if last_try:
                    self._device.give_up(fault)
                    keep_for_ever(self._staging)

    def _give_back(self) -> None:
        if not (staging := self._staging):
            return  # nothing is taken before the stream
        with self._device.current():
            self._wait()
            while self._held:
                self._device.release(self._held.popitem()[0])
            staging.give_back()
            self._staging = None
            if self._stream and self._owns_stream:
                self._device.return_stream(self._stream)
