"""Where a thread's time goes, as a tree of stages.

    with timing.stage("dependences"):
        ...

A stage does nothing unless its thread is within `recording`. Times are whole nanoseconds, so sums are exact.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace


@dataclass
class Span:
    """One run of a stage. Its children lie within it, one after another."""

    name: str
    start: int
    end: int
    cpu: int
    children: list[Span] = field(default_factory=list)
    minor: bool = False
    """Whether a table may fold it into one row with its like, if it is short."""
    process: int = field(default_factory=os.getpid)

    def within(self, start: int, end: int) -> Span:
        """The part of it between two moments. It keeps its processor time, which was spent all the same."""
        start, end = (min(max(moment, start), end) for moment in (self.start, self.end))
        return replace(self, start=start, end=end, children=[child.within(start, end) for child in self.children])


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: list[Span] = []
        self.adopted = 0
        """The processor time that other processes have spent for this thread."""


_thread = _Thread()


def clock() -> tuple[int, int]:
    """The time, which all processes agree on, and this thread's processor time."""
    return time.perf_counter_ns(), time.thread_time_ns()


def _push(name: str, minor: bool) -> Span:
    now, cpu = clock()
    span = Span(name, now, now, -cpu - _thread.adopted, minor=minor)
    if _thread.open:
        _thread.open[-1].children.append(span)
    _thread.open.append(span)
    return span


def _pop_to(depth: int) -> None:
    now, cpu = clock()
    while len(_thread.open) > depth:
        span = _thread.open.pop()
        span.end, span.cpu = now, span.cpu + cpu + _thread.adopted


@contextmanager
def recording(name: str) -> Iterator[Span]:
    """The span is complete after the block. Within another recording, it is a stage of that one as well."""
    depth = len(_thread.open)
    try:
        yield _push(name, minor=False)
    finally:
        _pop_to(depth)


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Also a decorator. Stages of one name and one parent are reported as one."""
    if _thread.open:
        with recording(name):
            yield
    else:
        yield


def is_recording() -> bool:
    return bool(_thread.open)


def begin(name: str, minor: bool = False) -> None:
    """With `end`, a stage for those who hear of its two ends separately."""
    if _thread.open:
        _push(name, minor)


def end() -> None:
    if len(_thread.open) > 1:
        _pop_to(len(_thread.open) - 1)


def switch(name: str) -> None:
    """Let the rest of the innermost stage be a stage of another name."""
    if len(_thread.open) > 1:
        end()
        begin(name)


def adopt(span: Span) -> None:
    """Add what this thread has just waited for, such as the work of another process, for as long as it waited."""
    if _thread.open:
        parent = _thread.open[-1]
        parent.children.append(span.within(parent.children[-1].end if parent.children else parent.start, clock()[0]))
        _thread.adopted += span.cpu
