"""What launching on one stream takes, kept from call to call so that the next need not allocate or wait."""

from __future__ import annotations

import ctypes
from collections import deque
from contextlib import nullcontext, suppress

import numpy as np

from ..abi.binary import DONE, NO_MEMORY, TRAPPED
from ..abi.table import DRIVER, MOST_GPUS, Table
from ..abi.timers import Ring
from .device import Device, Fault, NoRoom, Stream
from .events import Stopwatch
from .memory import IDLE
from .program import Program, Words
from .timers import RECORDER

_SCRATCH_SHARE = 16
"""Scratch memory of more than one part in this many of the device's returns to the pool between calls."""


class Trapped(Exception):
    """A kernel met something at which numba would raise."""


class Launcher:
    """It has one user at a time, and launches with the device current."""

    def __init__(self, device: Device, stream: Stream) -> None:
        self.device, self.stream = device, stream
        launch, context, *functions = device.native_functions()
        ordinal = min(device.ordinal, MOST_GPUS)
        self.native = Table(launch, stream.handle, stream.batcher_address, 0, context, ordinal, *functions)
        self.stopwatch: Stopwatch | None = None
        self._untimed = {name: getattr(self.native, name) for name in ("stream", *Ring.FORWARDED)}
        self.is_bloated = False
        """Whether the scratch memory is too large to keep."""
        self.home = 0
        """The stream that the call's results belong to, if that is another."""
        self.kept: deque[tuple[int, object]] = deque()
        """The owners of memory that queued work uses, each with an event that follows that work."""

    def watch(self) -> None:
        """Have the call that now begins timed if a profile is open, and else not."""
        self.stopwatch = self.device.stopwatches.of(self.stream.handle) if RECORDER.detail else None
        for name, value in (self.stopwatch.table_fields if self.stopwatch else self._untimed).items():
            setattr(self.native, name, value)

    def launch(self, program: Program, theirs: Words, frame: Words, anywhere: bool) -> None:
        """`theirs` has the device's addresses, and `frame` gets the results.

        With `anywhere`, signal handlers may run between any two kernels, and not only between whole iterations.
        """
        native, stopwatch = self.native, self.stopwatch
        usual = native.launch, self.stream.handle, self.stream.batcher_address, self.device.load(program)
        with stopwatch.running(program, usual) if stopwatch else nullcontext(usual) as (*fixed, kernels):
            words = np.array([*fixed, anywhere, *kernels], np.uint64)
            frames, launching = (theirs.ctypes.data, frame.ctypes.data), words.ctypes.data
            arguments = (*frames, ctypes.addressof(native), launching, launching + 8 * (len(fixed) + 1))
            while (status := program.queue(*arguments)) == NO_MEMORY:
                self._grow_scratch()
            if status not in (DONE, TRAPPED):
                raise self.failure()
        if status == TRAPPED:
            raise Trapped

    def failure(self) -> Fault:
        """After native code has reported one."""
        status, function = self.native.failure, self.native.failed_in
        if function < len(DRIVER):
            return self.device.fault(DRIVER[function], status)
        return self.device.fault(self.stream.batcher.take_failure() if self.stream.batcher else "a launch", status)

    def allocate(self, size: int) -> int:
        try:
            return self.device.allocate(size, self.stream.handle, self.home)
        except Fault as fault:
            if not fault.out_of_memory:
                raise
        with self.device.current():
            self.device.wait(self.stream.handle)
            self.device.drop_graphs(self.stream)
        try:
            return self.device.allocate(size, self.stream.handle)
        except Fault as fault:
            raise NoRoom.if_so(fault) from None

    def release(self, address: int) -> None:
        self.device.release(address, self.stream.handle)

    def _grow_scratch(self) -> None:
        self.drop_scratch()
        wanted = self.native.wanted
        self.native.scratch, self.native.capacity = self.allocate(wanted), wanted
        self.is_bloated = wanted > self.device.capacity // _SCRATCH_SHARE

    def drop_scratch(self) -> None:
        if address := self.native.scratch:
            self.native.scratch = self.native.capacity = self.is_bloated = False
            self.release(address)

    def close(self) -> None:
        """The user may have destroyed the stream by now."""
        with suppress(Fault), self.device.current():
            if self.native.scratch or self.kept:
                self.device.wait_for_all()
            if self.native.scratch:
                self.device.release(self.native.scratch, IDLE)
            self.device.drop_graphs(self.stream)
