"""Time the work on a stream with a ring of device events, whose code is `events.ll`.

The host program is not compiled again for this: it is handed a function that launches between two events.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ..abi.batcher import FUNCTIONS, Batcher
from ..abi.timers import LAPS, Ring, Timer
from .program import Program, timing_function
from .timers import RECORDER, Activity, Detail, Timers

EVENTS = 2 * LAPS
IN, OUT = range(2)
_DIRECTIONS = ("[copy to device]", "[copy to host]")
_Routine = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64)

Launching = tuple[int, int, int, Sequence[int]]
"""What a host program launches with: the function, the stream, the batcher and the kernels."""


def batcher_without_graphs(launch: int, stream: int) -> Batcher:
    """A batcher that cannot make graphs, so it launches each kernel singly and never waits."""
    return Batcher([launch, *[timing_function("refuse_graph")] * (len(FUNCTIONS) - 1)], stream)


_COPIES = {kind: Timers([Activity("copy", name, kind) for name in _DIRECTIONS]) for kind in ("cuda", "emulate")}


class Stopwatch:
    """Times the work on one stream. `functions` are `Ring.FUNCTIONS`, and `fault` turns a status into an exception."""

    def __init__(
        self,
        target: str,
        stream: int,
        functions: Sequence[int],
        events: Sequence[int],
        fault: Callable[[int], Exception],
    ) -> None:
        self._copies, self._fault = _COPIES[target].each, fault
        self._ring = Ring(*functions, stream=stream, laps=tuple(zip(events[::2], events[1::2], strict=True)))
        self._address = ctypes.addressof(self._ring)
        self._batchers: dict[tuple[int, int], Batcher] = {}

    def _call(self, name: str, argument: int = 0) -> None:
        if status := _Routine(timing_function(name))(self._address, argument):
            self._ring.read = self._ring.ended
            raise self._fault(status)

    @contextmanager
    def _lap(self, timer: Timer) -> Iterator[None]:
        self._call("begin_lap")
        yield
        self._call("end_lap", ctypes.addressof(timer))

    @contextmanager
    def copying(self, direction: int, size: int) -> Iterator[None]:
        with self._lap(self._copies[direction]):
            yield
        self._copies[direction].bytes += size

    @contextmanager
    def running(self, program: Program, usual: Launching) -> Iterator[Launching]:
        """Gives a replacement for `usual` that times the region, or each of its kernels."""
        (launch, stream, batcher, kernels), (region, *timers) = usual, program.timers.each
        if RECORDER.detail == Detail.KERNELS:
            for timer, kernel in zip(timers, kernels, strict=True):
                timer.kernel = kernel
            self._ring.cuLaunchKernel, timed = launch, (timing_function("timed_launch"), self._address)
            yield *timed, batcher and self._without_graphs(*timed), [ctypes.addressof(timer) for timer in timers]
            return
        if batcher and RECORDER.detail == Detail.REGIONS_WITHOUT_GRAPHS:
            batcher = self._without_graphs(launch, stream)
        with self._lap(region):
            yield launch, stream, batcher, kernels

    def _without_graphs(self, launch: int, stream: int) -> int:
        if (launch, stream) not in self._batchers:
            self._batchers[launch, stream] = batcher_without_graphs(launch, stream)
        return ctypes.addressof(self._batchers[launch, stream])

    def read(self) -> None:
        """Wait for all the laps, and add them to their timers."""
        self._call("read_laps", 0)
