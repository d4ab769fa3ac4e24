"""A device in host memory, for kernels that were compiled as coroutines."""

import ctypes
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

from numpy.typing import NDArray

from ..abi import layouts
from ..abi.table import DRIVER
from ..abi.timers import IN, OUT, Ring
from ..codegen.native import host_object
from ..host_memory import host_memory
from .boxes import Window
from .device import Fault, Pinned, Stream
from .events import EVENTS, Stopwatch, Stopwatches
from .host_buffers import array_at
from .program import ObjectCode, Program, keep_for_ever, timing_function

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p


def _rows(address: int, window: Window, packed: bool) -> NDArray[Any]:
    return array_at(address, 1, (window.rows, window.width), None if packed else (window.pitch, 1))


class Emulator:
    def __init__(self) -> None:
        self.ordinal, self.capacity, self.spare_pinned = 0, host_memory(), list[Pinned]()
        self.stopwatches = Stopwatches(self._new_stopwatch)

    def current(self) -> AbstractContextManager[None]:
        return nullcontext()

    def stream(self, handle: int | None) -> Stream:
        return Stream(0)

    @cached_property
    def _code(self) -> ObjectCode:
        return ObjectCode(host_object(layouts.read(__package__, "emulator.ll"), 0))

    def _stand_ins(self, functions: Sequence[str]) -> list[int]:
        names = ("copy" if "Memcpy" in name else "fill" if "Memset" in name else "succeed" for name in functions)
        return list(map(self._code.address, names))

    def native_functions(self) -> list[int]:
        return [self._code.address("launch"), 0, *self._stand_ins(DRIVER)]

    def _new_stopwatch(self, stream: int) -> Stopwatch:
        keep_for_ever(words := (ctypes.c_int64 * EVENTS)())
        clock = map(timing_function, ("record_word", "wait_for_word", "between_words"))
        events = range(first := ctypes.addressof(words), first + 8 * EVENTS, 8)
        functions = [*clock, *self._stand_ins(Ring.FORWARDED)]
        return Stopwatch("emulate", stream, functions, events, partial(self.fault, "timing"))

    def drop_graphs(self, stream: Stream) -> None:
        pass

    def allocate(self, size: int, stream: int, home: int = 0) -> int:
        if not (address := _libc.malloc(ctypes.c_size_t(size))):
            raise Fault("the emulator is out of memory", out_of_memory=True)
        ctypes.memset(address, 0xFF, min(size, 1 << 26))  # NaNs, so that reading what was never written shows
        return int(address)

    def release(self, address: int, stream: int) -> None:
        _libc.free(ctypes.c_void_p(address))

    def settle(self, stream: int) -> None:
        pass

    def new_pinned(self) -> Pinned | None:
        return None

    def upload(self, address: int, window: Window, host: int, stream: int, packed: bool = True) -> None:
        with self.stopwatches.copying(IN, window.width * window.rows, stream):
            _rows(address + window.start, window, False)[...] = _rows(host, window, packed)

    def download(self, host: int, address: int, window: Window, stream: int, packed: bool = True) -> None:
        with self.stopwatches.copying(OUT, window.width * window.rows, stream):
            _rows(host, window, packed)[...] = _rows(address + window.start, window, False)

    def wait(self, stream: int) -> None:
        self.stopwatches.read(stream)

    def wait_for_all(self) -> None:
        pass

    def load(self, program: Program) -> list[int]:
        if self.ordinal not in program.kernels:
            program.bind(self.ordinal, [program.code.address(kernel.name) for kernel in program.binary.kernels])
        return program.kernels[self.ordinal]

    def fault(self, function: str, status: int) -> Fault:
        return Fault(f"{function} failed in the emulator with status {status}")

    def give_up(self, fault: Fault) -> None:
        raise AssertionError("the emulator has no queue that could fail") from fault


EMULATOR = Emulator()
