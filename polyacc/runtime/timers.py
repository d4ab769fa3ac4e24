"""The timers that native code adds to while a profile is open, and how the open profiles collect them."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Literal, NamedTuple

from ..abi.timers import Timer

_NO_MINIMUM = (1 << 63) - 1


class Detail(IntEnum):
    """What is timers. Of the open profiles, the one that wants the most decides."""

    NOTHING = 0
    REGIONS = 1
    REGIONS_WITHOUT_GRAPHS = 2
    KERNELS = 3


class Activity(NamedTuple):
    kind: Literal["kernel", "region", "copy"]
    name: str
    target: str
    file: str = ""
    line: int = 0


@dataclass(frozen=True)
class Row:
    """All the runs of one kernel, region or direction of copies. Times are in seconds."""

    kind: str
    """`kernel`, `region` or `copy`."""
    name: str
    target: str
    file: str
    line: int
    calls: int
    seconds: float
    minimum: float
    maximum: float
    bytes: int

    @property
    def average(self) -> float:
        return min(max(self.seconds / self.calls, self.minimum), self.maximum)  # against rounding

    def __add__(self, other: Row) -> Row:
        return replace(
            self,
            calls=self.calls + other.calls,
            seconds=self.seconds + other.seconds,
            minimum=min(self.minimum, other.minimum),
            maximum=max(self.maximum, other.maximum),
            bytes=self.bytes + other.bytes,
        )


class Timers:
    """A timer for each activity. Counts only grow, so reading them loses nothing that another thread is adding."""

    def __init__(self, activities: Sequence[Activity], aim: Callable[[int, Detail], None] | None = None) -> None:
        """`aim` tells native code the address of the timers and the level of detail, whenever that changes."""
        self._activities, self._aim = activities, aim
        self.each = list((Timer * len(activities))(*(Timer(minimum=_NO_MINIMUM) for _ in activities)))
        self._taken = [(0, 0, 0)] * len(activities)
        RECORDER.enrol(self)

    def watch(self, detail: Detail) -> None:
        if self._aim:
            self._aim(ctypes.addressof(self.each[0]), detail)

    def take(self) -> Iterator[tuple[Activity, Row]]:
        """What has been added since the last time."""
        for k, (timer, before) in enumerate(zip(self.each, self._taken, strict=True)):
            if timer.calls > before[0]:
                self._taken[k] = timer.calls, timer.total, timer.bytes
                calls, total, size = (now - then for now, then in zip(self._taken[k], before, strict=True))
                times = total, min(timer.minimum, total), timer.maximum
                timer.minimum, timer.maximum = _NO_MINIMUM, 0
                seconds, least, most = (time / 1e9 for time in times)
                yield self._activities[k], Row(*self._activities[k], calls, seconds, least, most, size)


@dataclass(eq=False)
class Recording:
    detail: Detail
    rows: dict[Activity, Row] = field(default_factory=dict)


class Recorder:
    """Whenever a recording starts or stops, the timers are emptied into all that were open until then."""

    def __init__(self) -> None:
        self.detail = Detail.NOTHING
        self._open: list[Recording] = []
        self._timers: weakref.WeakSet[Timers] = weakref.WeakSet()
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    def enrol(self, timers: Timers) -> None:
        with self._lock:
            self._timers.add(timers)
            if self.detail:
                timers.watch(self.detail)

    def start(self, recording: Recording) -> None:
        with self._lock:
            self._change([*self._open, recording])

    def stop(self, recording: Recording) -> None:
        with self._lock:
            self._change([each for each in self._open if each is not recording])

    def rows(self, recording: Recording) -> list[Row]:
        with self._lock:
            if recording in self._open:
                self._collect()
            return list(recording.rows.values())

    def _change(self, recordings: list[Recording]) -> None:
        self._collect()
        self._open, self.detail = recordings, max((each.detail for each in recordings), default=Detail.NOTHING)
        for timers in self._timers:
            timers.watch(self.detail)

    def _collect(self) -> None:
        for timers in self._timers:
            for activity, row in timers.take():
                for rows in (recording.rows for recording in self._open):
                    rows[activity] = rows[activity] + row if activity in rows else row


RECORDER = Recorder()
