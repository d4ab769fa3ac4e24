"""What the table of buffers needs of a device."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ..abi.batcher import Batcher
from .boxes import Window
from .events import Stopwatches
from .program import Program

PINNED_BYTES = 1 << 22


class Pinned(NamedTuple):
    """A buffer of `PINNED_BYTES` in host memory that the device reaches directly."""

    address: int
    mark: Callable[[int], None]
    """Note that the work queued so far on a stream uses it."""
    wait: Callable[[], None]
    """Until the work before its last mark is done."""


@dataclass(eq=False)
class Stream:
    """A stream, with what launching on it takes. It has one user at a time, though others may have the `handle`."""

    handle: int
    batcher: Batcher | None = None
    """What the host program needs to make graphs of its launches."""

    @property
    def batcher_address(self) -> int:
        return ctypes.addressof(self.batcher) if self.batcher else 0


class Fault(Exception):
    """An operation on the device failed."""

    def __init__(self, message: str, out_of_memory: bool = False) -> None:
        super().__init__(message)
        self.out_of_memory = out_of_memory


class NoRoom(Fault):
    """The device's memory ran out before a region's first launch, so nothing is lost."""

    @staticmethod
    def if_so(fault: Fault) -> Fault:
        return NoRoom(str(fault), True) if fault.out_of_memory else fault


class Device(Protocol):
    """Copies and launches are queued on a stream, and are only known to have worked after `wait`.

    Every method that can fail raises `Fault`. All but `allocate` and `release` are called within `current`.
    """

    ordinal: int
    capacity: int
    spare_pinned: list[Pinned]
    stopwatches: Stopwatches

    def current(self) -> AbstractContextManager[None]: ...

    def stream(self, handle: int | None) -> Stream:
        """One of the user's, or else a new one."""

    def native_functions(self) -> list[int]:
        """The address of the function that launches, the context, and the addresses of `abi.table.DRIVER`."""

    def drop_graphs(self, stream: Stream) -> None:
        """They take device memory."""

    def allocate(self, size: int, stream: int, home: int = 0) -> int:
        """For work on `stream`, which may be made to wait for the stream `home` to have a block that was left there."""

    def release(self, address: int, stream: int) -> None:
        """Only work that is queued on the stream may still use the memory. It does not wait for that."""

    def settle(self, stream: int) -> None:
        """The stream is idle, and nobody else releases memory on it."""

    def new_pinned(self) -> Pinned | None:
        """None if no more are to be had."""

    def upload(self, address: int, window: Window, host: int, stream: int, packed: bool = True) -> None:
        """Unless `packed`, the rows are as far apart on the host as on the device."""

    def download(self, host: int, address: int, window: Window, stream: int, packed: bool = True) -> None: ...

    def wait(self, stream: int) -> None: ...

    def wait_for_all(self) -> None: ...

    def load(self, program: Program) -> list[int]:
        """The handles of the program's kernels."""

    def fault(self, function: str, status: int) -> Fault: ...

    def give_up(self, fault: Fault) -> None:
        """Refuse all further work in this process."""
