"""The GPU, through the CUDA driver. Nothing here runs until a GPU is first asked for."""

from __future__ import annotations

import atexit
import ctypes
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from ..binary import KernelInfo
from ..ppcg.chip import Chip
from .boxes import Window
from .device import PINNED_BYTES, Fault, Pinned
from .events import EVENT_FUNCTIONS, EVENTS, Stopwatch
from .graphs import FUNCTIONS, Batcher
from .memory import MemoryPool
from .program import Program

_OLDEST_ARCHITECTURE = 70
_ATTRIBUTES = (
    "COMPUTE_CAPABILITY_MAJOR",
    "COMPUTE_CAPABILITY_MINOR",
    "MULTIPROCESSOR_COUNT",
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
)
_OUT_OF_MEMORY = 2
_STICKY = frozenset({214, 220, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 999})
"""Errors that leave the context unusable until the process ends."""
_MOST_PINNED_BUFFERS = 32


class Cuda:
    """The first visible device, in its primary context, which is shared with other libraries and never reset."""

    def __init__(self) -> None:
        self.lost: str | None = None
        """Why the device can no longer be used in this process."""
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise Fault("the package cuda-bindings is not installed (it exists only for Linux)") from error
        self._driver = driver
        try:
            self._call("cuInit", 0)
        except (RuntimeError, OSError) as error:
            raise Fault("the NVIDIA driver (libcuda) was not found") from error
        device = self._device = self._call("cuDeviceGet", 0)
        self.name = str(self._call("cuDeviceGetName", 256, device).split(b"\0")[0].decode(errors="replace").strip())
        major, minor, multiprocessors, shared_bytes = map(self.attribute, _ATTRIBUTES)
        self.chip = Chip(10 * major + minor, multiprocessors, shared_bytes)
        if self.chip.architecture < _OLDEST_ARCHITECTURE:
            raise Fault(f"the {self.name} has compute capability {major}.{minor}, and 7.0 is needed")
        self._functions = self._addresses(FUNCTIONS)
        self.capacity = int(self._call("cuDeviceTotalMem", device))
        self._context = self._call("cuDevicePrimaryCtxRetain", device)
        self._lock = threading.Lock()
        self._streams: list[int] = []
        self._batchers: dict[int, Batcher] = {}
        self._stopwatches: dict[int, Stopwatch] = {}
        self._memory = MemoryPool(self._allocate, partial(self._call, "cuMemFree"), self.capacity)
        self._pinned: list[Pinned] = []
        self._pinned_quota = threading.Semaphore(_MOST_PINNED_BUFFERS)
        self._modules: dict[Program, list[int]] = {}
        atexit.register(self._at_exit)

    def _call(self, function: str, *args: object) -> Any:
        status, *results = getattr(self._driver, function)(*args)
        if status:
            raise self._fault(function, int(status))
        return results[0] if results else None

    def _addresses(self, functions: Iterable[str], version: int = 12000) -> list[int]:
        return [int(self._call("cuGetProcAddress", name.encode(), version, 0)) for name in functions]

    def attribute(self, name: str) -> int:
        key = getattr(self._driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self._call("cuDeviceGetAttribute", key, self._device))

    def _fault(self, function: str, status: int) -> Fault:
        try:
            message = f"{function} failed with {self._driver.CUresult(status).name}"
        except ValueError:
            message = f"{function} failed with status {status}"
        self.lost = self.lost or (message if status in _STICKY else None)
        return Fault(message, out_of_memory=status == _OUT_OF_MEMORY)

    def launch_failure(self, status: int, stream: int) -> Fault:
        return self._fault(self._batchers[stream].take_failure(), status)

    def give_up(self, fault: Fault) -> None:
        self.lost = self.lost or str(fault)

    @contextmanager
    def current(self) -> Iterator[None]:
        if self.lost:
            raise Fault(self.lost)
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            with suppress(Fault):
                self._call("cuCtxPopCurrent")

    def take_stream(self) -> int:
        with suppress(IndexError):
            return self._streams.pop()
        stream = int(self._call("cuStreamCreate", self._driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._batchers[stream] = Batcher(self._functions, stream)
        return stream

    def return_stream(self, stream: int) -> None:
        self._streams.append(stream)

    def batcher(self, stream: int) -> int:
        return ctypes.addressof(self._batchers[stream])

    def stopwatch(self, stream: int) -> Stopwatch:
        if stream not in self._stopwatches:
            events = [int(self._call("cuEventCreate", 0)) for _ in range(EVENTS)]
            version = min(int(self._call("cuDriverGetVersion")), 12080)  # which has a new `cuEventElapsedTime`
            functions, fault = self._addresses(EVENT_FUNCTIONS, version), partial(self._fault, "timing with events")
            self._stopwatches[stream] = Stopwatch("cuda", stream, functions, events, fault)
        return self._stopwatches[stream]

    def allocate(self, size: int) -> int:
        return self._memory.take(size)

    def _allocate(self, size: int) -> int:
        return int(self._call("cuMemAlloc", size))

    def release(self, address: int) -> None:
        self._memory.release(address)

    def drop_graphs(self, stream: int) -> None:
        for graph in self._batchers[stream].take_graphs():
            self._call("cuGraphExecDestroy", graph)

    def _at_exit(self) -> None:
        with suppress(Fault), self.current():
            self._memory.empty()

    def take_pinned(self) -> Pinned | None:
        with suppress(IndexError):
            return self._pinned.pop()
        if self._pinned_quota.acquire(blocking=False):
            with suppress(Fault):
                return self._pin()
            self._pinned_quota.release()
        if self.lost:
            raise Fault(self.lost)
        return None

    def _pin(self) -> Pinned:
        event = int(self._call("cuEventCreate", self._driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        try:
            return Pinned(int(self._call("cuMemHostAlloc", PINNED_BYTES, 0)), event)
        except Fault:
            self._call("cuEventDestroy", event)
            raise

    def return_pinned(self, buffer: Pinned) -> None:
        self._pinned.append(buffer)

    def mark(self, buffer: Pinned, stream: int) -> None:
        self._call("cuEventRecord", buffer.event, stream)

    def wait_for(self, buffer: Pinned) -> None:
        self._call("cuEventSynchronize", buffer.event)

    def upload(self, address: int, window: Window, host: int, stream: int) -> None:
        if window.rows == 1:
            self._call("cuMemcpyHtoDAsync", address + window.start, host, window.width, stream)
        else:
            self._copy_rows(window, stream, device=("dst", address), host=("src", host))

    def download(self, host: int, address: int, window: Window, stream: int) -> None:
        if window.rows == 1:
            self._call("cuMemcpyDtoHAsync", host, address + window.start, window.width, stream)
        else:
            self._copy_rows(window, stream, device=("src", address), host=("dst", host))

    def _copy_rows(self, window: Window, stream: int, device: tuple[str, int], host: tuple[str, int]) -> None:
        """Each end is its side, as the driver's field names have it, and its address."""
        copy, kinds = self._driver.CUDA_MEMCPY2D(), self._driver.CUmemorytype
        copy.WidthInBytes, copy.Height = window.width, window.rows
        for side, place, kind, address, pitch in (
            (device[0], "Device", kinds.CU_MEMORYTYPE_DEVICE, device[1] + window.start, window.pitch),
            (host[0], "Host", kinds.CU_MEMORYTYPE_HOST, host[1], window.width),
        ):
            for field, value in (("MemoryType", kind), (place, address), ("Pitch", pitch)):
                setattr(copy, side + field, value)
        self._call("cuMemcpy2DAsync", copy, stream)

    def clear(self, address: int, size: int, stream: int) -> None:
        self._call("cuMemsetD8Async", address, 0, size, stream)

    def wait(self, stream: int) -> None:
        self._call("cuStreamSynchronize", stream)

    def load(self, program: Program) -> tuple[int, list[int]]:
        with self._lock:
            if program not in self._modules:
                self._modules[program] = self._load(program)
        return self._functions[0], self._modules[program]

    def _load(self, program: Program) -> list[int]:
        module = self._call("cuModuleLoadData", program.binary.ptx.encode() + b"\0")
        try:
            return [self._function(module, kernel) for kernel in program.binary.kernels]
        except Fault:
            with suppress(Fault):
                self._call("cuModuleUnload", module)
            raise

    def _function(self, module: object, kernel: KernelInfo) -> int:
        function = self._call("cuModuleGetFunction", module, kernel.name.encode())
        if kernel.dynamic_shared_bytes:
            limit = self._driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call("cuFuncSetAttribute", function, limit, kernel.dynamic_shared_bytes)
        return int(function)


_device: Cuda | None = None
_absent = False
_opening = threading.Lock()


def open_device() -> Cuda:
    """Raises `Fault` if there is no usable GPU. A later call tries again."""
    global _device
    with _opening:
        _device = _device or Cuda()
    return _device


def usable_device() -> Cuda | None:
    """The GPU, if there is one and it still works. Its absence is remembered."""
    global _absent
    try:
        device = _device or (None if _absent else open_device())
    except Fault:
        _absent = True
        return None
    return device if device and not device.lost else None


def _after_fork() -> None:
    global _opening
    _opening = threading.Lock()
    if _device:
        _device.lost = "CUDA cannot be used in a process that was forked after it started; spawn the process instead"


os.register_at_fork(after_in_child=_after_fork)
