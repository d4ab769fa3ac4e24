"""Keeps the tables of different threads off one another's memory.

A table copies whole boxes of arrays out and back while other threads run. Without this, of two calls that
write to different parts of one array, the later would undo the earlier.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Claim:
    start: int
    stop: int
    writes: bool
    thread: int = field(default_factory=threading.get_ident)

    def excludes(self, other: Claim) -> bool:
        overlap = self.start < other.stop and other.start < self.stop
        return overlap and (self.writes or other.writes) and self.thread != other.thread


class Claims:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._held: dict[object, set[Claim]] = {}
        self._changed = threading.Condition()

    def __contains__(self, holder: object) -> bool:
        return holder in self._held

    def take(self, holder: object, wanted: Sequence[Claim]) -> bool:
        """Wait until the memory is free. A holder of other memory gets False instead, so none waits in a circle.

        A nested call cannot give up what its caller holds, so it shares the memory.
        """
        thread = threading.get_ident()
        with self._changed:
            while any(ours.excludes(theirs) for held in self._held.values() for theirs in held for ours in wanted):
                if holder in self._held:
                    return False
                if any(claim.thread == thread for held in self._held.values() for claim in held):
                    break
                self._changed.wait()
            self._held.setdefault(holder, set()).update(wanted)
        return True

    def keep_only(self, holder: object, spans: set[tuple[int, int]]) -> None:
        with self._changed:
            if held := {claim for claim in self._held.pop(holder, ()) if (claim.start, claim.stop) in spans}:
                self._held[holder] = held
            self._changed.notify_all()

    def release(self, holder: object) -> None:
        with self._changed:
            self._held.pop(holder, None)
            self._changed.notify_all()
