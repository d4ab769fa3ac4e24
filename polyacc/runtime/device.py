"""What a session needs of a device."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Protocol

from .program import Program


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

    def take_stream(self) -> int: ...

    def return_stream(self, stream: int) -> None: ...

    def allocate(self, size: int) -> int: ...

    def release(self, address: int, size: int) -> None:
        """The memory is no longer in use by any stream."""

    def upload(self, address: int, host: int, size: int, stream: int) -> None: ...

    def download(self, host: int, address: int, size: int, stream: int) -> None: ...

    def clear(self, address: int, size: int, stream: int) -> None: ...

    def wait(self, stream: int) -> None: ...

    def load(self, program: Program) -> tuple[int, list[int]]:
        """The address of the function that launches, and the handles of the program's kernels."""

    def launch_failure(self, status: int) -> Fault: ...

    def give_up(self, fault: Fault) -> None:
        """Refuse all further work in this process."""
