"""A session in which some of the arrays are the user's own on the GPU, and are changed where they are."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import numpy as np

from ..abi.binary import DONE, NO_MEMORY, TRAPPED
from .channels import StreamState
from .device import Fault
from .events import Launching
from .mirrors import Mirror
from .program import ProbeResult, Program, Words
from .session import Owner, Session, Trapped, Use

_Launch = ctypes.PYFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 5)


class NoRoom(Exception):
    """The device's memory ran out before a region's first launch."""


def mirrored(channel: StreamState, program: Program, frame: Words) -> dict[int, tuple[Mirror, bool]]:
    """The buffers that stand in for device memory, by their word in the frame, with whether they are written."""
    found = {}
    for transfer, word in program.places:
        if frame[word + 2 : word + 2 + transfer.buffer.rank].all() and (mirror := channel.mirrors.at(int(frame[word]))):
            found[word] = mirror, transfer.written
    return found


def launch_in_place(
    channel: StreamState, program: Program, theirs: Words, frame: Words, launching: int, kernels: int
) -> int:
    """`theirs` has the device's addresses, and `frame` gets the results. Returns the host program's status."""
    launch = _Launch(program.code.address("launch_in_place"))
    while (status := launch(theirs.ctypes.data, frame.ctypes.data, channel.address, launching, kernels)) == NO_MEMORY:
        channel.grow_scratch()
    return int(status)


class InPlaceSession(Session):
    """It cannot start again from the host's arrays. Instead, a region that traps or finds no room is undone."""

    def __init__(self, channel: StreamState, own: Callable[[int], Owner]) -> None:
        super().__init__(channel.device, own, channel.stream)
        self._channel = channel
        self._mirrored: dict[int, tuple[Mirror, bool]] = {}
        self._has_launched = False

    @property
    def holds_arrays(self) -> bool:
        """Any of the host's."""
        return bool(self._residents)

    def _uses(self, program: Program, frame: Words) -> list[Use]:
        self._mirrored = mirrored(self._channel, program, frame)
        uses = super()._uses(program, frame)
        return [use._replace(region=None, strides=None) if use.word in self._mirrored else use for use in uses]

    def run(self, program: Program, frame: Words, answers: ProbeResult) -> None:
        """After `Trapped` or `NoRoom`, the session can still be committed."""
        before = {region: (resident.packing, resident.dirty) for region, resident in self._residents.items()}
        self._has_launched = False
        try:
            super().run(program, frame, answers)
        except (Trapped, Fault) as failure:
            if isinstance(failure, Fault) and (self._has_launched or not failure.out_of_memory):
                raise
            for region, resident in self._residents.items():
                resident.packing, resident.dirty = before.get(region, (resident.packing, None))
            if isinstance(failure, Fault):
                raise NoRoom(str(failure)) from None
            raise
        for mirror, written in self._mirrored.values():
            mirror.fetched = None if written else mirror.fetched

    def _place_all(self, frame: Words, answers: ProbeResult) -> Words:
        channel, theirs = self._channel, super()._place_all(frame, answers)
        channel.mirrors.store({mirror for mirror, _ in self._mirrored.values()}, channel.device, channel.stream.handle)
        for word, (mirror, _) in self._mirrored.items():
            theirs[word] = int(frame[word]) + mirror.shift
        return theirs

    def _execute(self, program: Program, frame: Words, theirs: Words, answers: ProbeResult, usual: Launching) -> None:
        assert self._staging
        self._busy |= self.holds_arrays or self._staging.stopwatch is not None
        with self._launching(program, usual) as (*fixed, kernels):
            launching = np.array([*fixed, *kernels], np.uint64)
            addresses = launching.ctypes.data, launching[len(fixed) :].ctypes.data
            status = launch_in_place(self._channel, program, theirs, frame, *addresses)
            self._has_launched = True
            if status not in (DONE, TRAPPED):
                raise self._channel.failure()
        if status == TRAPPED:
            raise Trapped
