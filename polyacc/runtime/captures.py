"""The user's stream captures, and the device memory that their graphs own."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any, NamedTuple

from ..abi.layouts import expand
from ..codegen.native import host_object
from ..errors import DeviceError
from .memory import Block
from .program import ObjectCode, keep_for_ever

_libc = ctypes.CDLL(None)
_Semaphore = ctypes.c_int64 * 8

DESTRUCTOR = ctypes.cast(_libc.sem_post, ctypes.c_void_p).value
"""What the driver calls when a graph is gone. It may neither call CUDA nor wait for the GIL, so it only signals."""

_STATUS = """
define i32 @status(ptr %probe) {
entry:
  %answer = alloca i64
  %pushed = call i32 %probe->push(ptr %probe->context)
  %current = icmp eq i32 %pushed, 0
  br i1 %current, label %look, label %failed
look:
  %asked = call i32 %probe->ask(ptr %probe->stream, ptr %answer)
  %status = load i32, ptr %answer
  call i32 %probe->pop(ptr %answer)
  %known = icmp eq i32 %asked, 0
  br i1 %known, label %exit, label %failed
exit:
  ret i32 %status
failed:
  %error = phi i32 [ %pushed, %entry ], [ %asked, %look ]
  %negated = sub i32 0, %error
  ret i32 %negated
}
"""


class Probe(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in ("push", "ask", "pop", "context", "stream"))


@cache
def capture_status() -> Any:
    """A native function that gives the capture status of a `Probe`'s stream, or minus the driver's error."""
    return ctypes.PYFUNCTYPE(ctypes.c_int)(ObjectCode(host_object(expand(_STATUS, probe=Probe), 0)).address("status"))


class Capture(NamedTuple):
    number: int
    """Unique in the process."""
    graph: int


def refusal(why: str) -> DeviceError:
    return DeviceError(f"this call cannot be captured in a CUDA graph, as {why}.")


class Loans:
    """Blocks of device memory that graphs use, each with a semaphore for `DESTRUCTOR`."""

    def __init__(self) -> None:
        self._signals: dict[Block, Any] = {}
        keep_for_ever(self._signals)

    def lend(self, block: Block) -> int:
        """Returns the argument for `DESTRUCTOR`."""
        _libc.sem_init(signal := _Semaphore(), 0, 0)
        self._signals[block] = signal
        return ctypes.addressof(signal)

    def end(self) -> None:
        """Let go of the blocks whose graphs are gone. Any number of threads may ask."""
        for block, signal in list(self._signals.items()):
            if _libc.sem_trywait(signal) == 0:
                del self._signals[block]
