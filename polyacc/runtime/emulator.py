"""A device in host memory, for kernels that were compiled as coroutines."""

import ctypes
from contextlib import AbstractContextManager, nullcontext

from .device import Fault
from .program import Program

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p


class Emulator:
    def current(self) -> AbstractContextManager[None]:
        return nullcontext()

    def take_stream(self) -> int:
        return 0

    def return_stream(self, stream: int) -> None:
        pass

    def allocate(self, size: int) -> int:
        if not (address := _libc.malloc(ctypes.c_size_t(size))):
            raise Fault("the emulator is out of memory", out_of_memory=True)
        ctypes.memset(address, 0xFF, min(size, 1 << 26))  # NaNs, so that reading what was never written shows
        return int(address)

    def release(self, address: int, size: int) -> None:
        _libc.free(ctypes.c_void_p(address))

    def upload(self, address: int, host: int, size: int, stream: int) -> None:
        ctypes.memmove(address, host, size)

    def download(self, host: int, address: int, size: int, stream: int) -> None:
        ctypes.memmove(host, address, size)

    def clear(self, address: int, size: int, stream: int) -> None:
        ctypes.memset(address, 0, size)

    def wait(self, stream: int) -> None:
        pass

    def load(self, program: Program) -> tuple[int, list[int]]:
        return program.code.address("launch"), [program.code.address(kernel.name) for kernel in program.binary.kernels]

    def launch_failure(self, status: int) -> Fault:
        return Fault(f"the emulator failed with status {status}")

    def give_up(self, fault: Fault) -> None:
        raise AssertionError("the emulator has no queue that could fail") from fault
