"""What a session needs of a device."""

from __future__ import annotations

import ctypes
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ..abi.batcher import Batcher
from .boxes import Window
from .events import Stopwatch
from .program import Program

PINNED_BYTES = 1 << 22


class Pinned(NamedTuple):
    """A buffer of `PINNED_BYTES` in host memory that the device reaches directly."""

    address: int
    event: int


@dataclass(eq=False)
class Stream:
    """A stream, with what launching on it takes. It has one user at a time, though others may have the `handle`."""

    handle: int
    batcher: Batcher | None = None
    """What the host program needs to make graphs of its launches."""
    stopwatch: Stopwatch | None = None

    @property
    def batcher_address(self) -> int:
        return ctypes.addressof(self.batcher) if self.batcher else 0


class Fault(Exception):
    """An operation on the device failed."""

    def __init__(self, message: str, out_of_memory: bool = False) -> None:
        super().__init__(message)
        self.out_of_memory = out_of_memory


class Device(Protocol):
    """Copies, clearing and launches are queued on a stream, and are only known to have worked after `wait`.

    Every method that can fail raises `Fault`. All are called within `current`.
    """

    def current(self) -> AbstractContextManager[None]: ...

    def take_stream(self) -> Stream: ...

    def return_stream(self, stream: Stream) -> None: ...

    def stopwatch(self, stream: Stream) -> Stopwatch:
        """What times the stream's work for a profile."""

    def drop_graphs(self, stream: Stream) -> None:
        """They take device memory."""

    def allocate(self, size: int) -> int: ...

    def release(self, address: int) -> None:
        """The memory is no longer in use by any stream."""

    def take_pinned(self) -> Pinned | None:
        """None if no more are to be had."""

    def return_pinned(self, buffer: Pinned) -> None: ...

    def mark(self, buffer: Pinned, stream: int) -> None:
        """The work queued so far uses the buffer."""

    def wait_for(self, buffer: Pinned) -> None:
        """Until the work before its last mark is done."""

    def upload(self, address: int, window: Window, host: int, stream: int) -> None: ...

    def download(self, host: int, address: int, window: Window, stream: int) -> None: ...

    def clear(self, address: int, size: int, stream: int) -> None: ...

    def wait(self, stream: int) -> None: ...

    def load(self, program: Program) -> tuple[int, list[int]]:
        """The address of the function that launches, and the handles of the program's kernels."""

    def launch_failure(self, status: int, stream: Stream) -> Fault: ...

    def give_up(self, fault: Fault) -> None:
        """Refuse all further work in this process."""
