"""Time the work on a stream with rings of device events, whose code is `events.ll`.

The host program is not compiled again for this: it is handed functions that launch and copy between two events.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from ..abi.batcher import FUNCTIONS, Batcher
from ..abi.timers import LAPS, Ring
from . import meter
from .program import Program, timing_function
from .timers import RECORDER, Activity, Detail, Timers

EVENTS = 4 * LAPS
"""Two for each lap of two rings."""
_DIRECTIONS = ("[copy to device]", "[copy to host]", "[copy on device]")
_Routine = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)

Launching = tuple[int, int, int, Sequence[int]]
"""What a host program launches with: the function, the stream, the batcher and the kernels."""


def batcher_without_graphs(launch: int, stream: int) -> Batcher:
    """A batcher that cannot make graphs, so it launches each kernel singly and never waits."""
    return Batcher([launch, *[timing_function("refuse_graph")] * (len(FUNCTIONS) - 1)], stream)


_COPIES = {kind: Timers([Activity("copy", name, kind) for name in _DIRECTIONS]) for kind in ("cuda", "emulate")}


class Stopwatch:
    """Times the work on one stream. Copies have a ring of their own, since they may lie within the lap of a region.

    `functions` are `Ring.FUNCTIONS` and `Ring.FORWARDED`, and `fault` turns a status into an exception.
    """

    def __init__(
        self,
        target: str,
        stream: int,
        functions: Sequence[int],
        events: Sequence[int],
        fault: Callable[[int], Exception],
    ) -> None:
        laps, timers = tuple(zip(events[::2], events[1::2], strict=True)), map(ctypes.addressof, _COPIES[target].each)
        self._launches = Ring(*functions, stream=stream, laps=laps[:LAPS])
        self._copies = Ring(*functions, stream=stream, copies=tuple(timers), laps=laps[LAPS:])
        self._fault = fault
        self._batchers: dict[tuple[int, int], Batcher] = {}
        self.table_fields = {name: timing_function(f"timed_{name}") for name in Ring.FORWARDED}
        """What a table has in place of its stream and of the driver's functions, for native code's copies."""
        self.table_fields["stream"] = ctypes.addressof(self._copies)

    def _call(self, name: str, ring: Ring, first: int = 0, second: int = 0) -> None:
        if status := _Routine(timing_function(name))(ctypes.addressof(ring), first, second):
            self._launches.read, self._copies.read = self._launches.ended, self._copies.ended
            raise self._fault(status)

    @contextmanager
    def copying(self, direction: int, size: int) -> Iterator[None]:
        self._call("begin_lap", self._copies)
        yield
        self._call("end_copy", self._copies, direction, size)

    @contextmanager
    def running(self, program: Program, usual: Launching) -> Iterator[Launching]:
        """Gives a replacement for `usual` that times the region, or each of its kernels."""
        (launch, stream, batcher, kernels), (region, *timers) = usual, program.timers.each
        if RECORDER.detail == Detail.KERNELS:
            for timer, kernel in zip(timers, kernels, strict=True):
                timer.kernel = kernel
            self._launches.cuLaunchKernel = launch
            timed = timing_function("timed_launch"), ctypes.addressof(self._launches)
            yield *timed, batcher and self._without_graphs(*timed), [ctypes.addressof(timer) for timer in timers]
            return
        if batcher and RECORDER.detail == Detail.REGIONS_WITHOUT_GRAPHS:
            batcher = self._without_graphs(launch, stream)
        self._call("begin_lap", self._launches)
        yield launch, stream, batcher, kernels
        self._call("end_lap", self._launches, ctypes.addressof(region))

    def _without_graphs(self, launch: int, stream: int) -> int:
        if (launch, stream) not in self._batchers:
            self._batchers[launch, stream] = batcher_without_graphs(launch, stream)
        return ctypes.addressof(self._batchers[launch, stream])

    def read(self) -> None:
        """Wait for all the laps, and add them to their timers."""
        for ring in (self._launches, self._copies):
            if ring.read < ring.ended:
                self._call("read_laps", ring)


class Stopwatches:
    """Those of one device. Threads may share a stream, so each thread has its own for each stream that it times."""

    def __init__(self, make: Callable[[int], Stopwatch]) -> None:
        self._make = make
        self._each: dict[tuple[int, int], Stopwatch] = {}

    def of(self, stream: int) -> Stopwatch:
        if (key := (threading.get_ident(), stream)) not in self._each:
            self._each[key] = self._make(stream)
        return self._each[key]

    def copying(self, direction: int, size: int, stream: int) -> AbstractContextManager[None]:
        """The device queues each copy that Python asks for within this."""
        meter.count(direction, size)
        return self.of(stream).copying(direction, size) if RECORDER.detail else nullcontext()

    def read(self, stream: int) -> None:
        """The device does this whenever it has waited for the stream."""
        if stopwatch := self._each.get((threading.get_ident(), stream)):
            stopwatch.read()
