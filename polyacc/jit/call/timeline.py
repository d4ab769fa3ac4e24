"""The times at which one signature was being compiled, and `POLYACC_TIMING`.

A signature is compiled in episodes: its host code first, and each binary when a call needs it. The user's code
runs between them, and does not count.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numba.core import event

from ... import timing
from ...codegen.native import release_llvm
from ...runtime import meter
from ...timing import Span
from ..timings import Timings

_NOTICEABLE = 1_000_000
"""Nanoseconds."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.timelines: list[Timeline] = []
        """Those that have an episode open in this thread."""
        self.unprinted: dict[Timeline, None] | None = None


_thread = _Thread()


def _is_printing() -> bool:
    return os.environ.get("POLYACC_TIMING", "").strip().lower() not in ("", "0", "false", "no", "off")


def would_print() -> bool:
    """Whether a compilation that began now would print its table as soon as it ended."""
    return _is_printing() and _thread.unprinted is None


@contextmanager
def printed_afterwards() -> Iterator[None]:
    """If timings are printed, each signature that the block compiles gets one table, at the end."""
    if _thread.unprinted is not None:
        yield
        return
    unprinted: dict[Timeline, None] = {}
    _thread.unprinted = unprinted
    try:
        yield
    finally:
        _thread.unprinted = None
        if unprinted and _is_printing():
            print(*(timeline.report() for timeline in unprinted), sep="\n\n", file=sys.stderr)


class Timeline:
    def __init__(self, function: str) -> None:
        self._function = function
        self.title = function
        self._episodes: list[Span] = []
        self.nanoseconds = 0
        """Of the episodes that were no part of another signature's, as that of a helper is of its first caller's."""

    def add(self, episode: Span) -> None:
        """Call it within `printed_afterwards`."""
        self._episodes.append(episode)
        self.nanoseconds += 0 if timing.is_recording() else episode.end - episode.start
        assert _thread.unprinted is not None
        _thread.unprinted[self] = None

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """A stage of the episode that this thread is in, or else an episode of one stage."""
        if self in _thread.timelines:
            with timing.stage(name):
                yield
            return
        with printed_afterwards(), meter.paused():
            try:
                _thread.timelines.append(self)
                with timing.recording(f"`{self._function}`") as episode, timing.stage(name):
                    yield
            finally:
                _thread.timelines.pop()
            self.add(episode)

    def report(self) -> Timings:
        return Timings.of(self.title, list(self._episodes))


@contextmanager
def holding(lock: Any) -> Iterator[None]:
    """Like `with lock`, for a compilation. A wait for it is a stage."""
    asked, _ = timing.clock()
    with lock:
        if (now := timing.clock()[0]) - asked > _NOTICEABLE:
            timing.adopt(Span("waiting for other threads", asked, now, 0))
        try:
            yield
        except BaseException:
            release_llvm()
            raise


class _NumbaListener(event.Listener):
    """Makes stages of numba's passes, and of the helpers and implementations that it compiles meanwhile."""

    def on_start(self, heard: Any) -> None:
        if name := self._name(heard):
            timing.begin(name, minor=True)

    def on_end(self, heard: Any) -> None:
        if self._name(heard):
            timing.end()

    @staticmethod
    def _name(heard: Any) -> str | None:
        """None for polyacc's own functions and passes, which have stages already."""
        if dispatcher := heard.data.get("dispatcher"):
            function = dispatcher.py_func.__qualname__.replace("<locals>.", "")
            return None if hasattr(dispatcher, "_state") else f"`{function}`"
        name: str = heard.data["name"].partition(" ")[0]
        return None if name.startswith("polyacc_") else name


for _kind in ("numba:compile", "numba:run_pass"):
    event.register(_kind, _NumbaListener())
