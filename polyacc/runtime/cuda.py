"""The GPU, through the CUDA driver. Nothing here runs until a GPU is first asked for."""

from __future__ import annotations

import atexit
import ctypes
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache, partial
from typing import Any

from ..abi.batcher import FUNCTIONS, Batcher
from ..abi.binary import KernelInfo
from ..abi.chip import Chip
from ..abi.table import DRIVER
from ..abi.timers import IN, OUT, WITHIN, Ring
from .boxes import Window
from .captures import DESTRUCTOR, Capture, Loans, Probe, capture_status, refusal
from .device import PINNED_BYTES, Fault, Pinned, Stream
from .driver import CAPTURE_IMPLICIT, NOT_READY, Driver
from .events import EVENTS, Stopwatch, Stopwatches
from .memory import IDLE, Block, MemoryPool
from .program import Program
from .timers import RECORDER

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
"""The handles of the two default streams."""

_OLDEST_ARCHITECTURE = 70
_ATTRIBUTES = (
    "COMPUTE_CAPABILITY_MAJOR",
    "COMPUTE_CAPABILITY_MINOR",
    "MULTIPROCESSOR_COUNT",
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "KERNEL_EXEC_TIMEOUT",
)
_WATCHDOG_SECONDS = 2.0
"""The driver says only whether there is a limit. This is Windows' default, also under WSL. X11's is longer."""
_MOST_PINNED_BUFFERS = 32
_PROBING = ("cuCtxPushCurrent", "cuStreamIsCapturing", "cuCtxPopCurrent")
_INVALIDATED = 2


class Cuda(Driver):
    """One visible device, in its primary context, which is shared with other libraries and never reset.

    A context takes hundreds of MB on the host and on the device, so it is only opened for the first piece of work.
    """

    def __init__(self, ordinal: int) -> None:
        super().__init__()
        self.ordinal = ordinal
        if ordinal >= self.gpus:
            raise Fault(f"there is no GPU {ordinal}: the driver shows {self.gpus}, and they are numbered from 0")
        device = self._device = self._call("cuDeviceGet", ordinal)
        self.name = str(self._call("cuDeviceGetName", 256, device).split(b"\0")[0].decode(errors="replace").strip())
        major, minor, multiprocessors, shared_bytes, has_watchdog = map(self.attribute, _ATTRIBUTES)
        self.chip = Chip(10 * major + minor, multiprocessors, shared_bytes, _WATCHDOG_SECONDS if has_watchdog else 0)
        if self.chip.architecture < _OLDEST_ARCHITECTURE:
            raise Fault(f"the {self.name} has compute capability {major}.{minor}, and 7.0 is needed")
        self._functions = self.addresses(FUNCTIONS)
        self._probing = self.addresses(_PROBING)
        self.capacity = int(self._call("cuDeviceTotalMem", device))
        self._context: Any = None
        self.is_shut = False
        """Whether the last attempt to open the context failed, as it does on a full GPU or one in exclusive mode."""
        self._lock = threading.Lock()
        self._events: list[int] = []
        self._memory = MemoryPool(self._allocate, self._free, self.capacity)
        self._loans = Loans()
        self.spare_pinned: list[Pinned] = []
        self.stopwatches = Stopwatches(self._new_stopwatch)
        self._pinned_quota = threading.Semaphore(_MOST_PINNED_BUFFERS)

    def open(self) -> Any:
        """The context."""
        if self._context is None:
            if self.lost:
                raise Fault(self.lost)
            try:
                self._context, self.is_shut = self._call("cuDevicePrimaryCtxRetain", self._device), False
            except Fault:
                self.is_shut = True
                raise
            atexit.register(self._at_exit)
        return self._context

    def attribute(self, name: str) -> int:
        key = getattr(self._driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self._call("cuDeviceGetAttribute", key, self._device))

    @property
    def bus_address(self) -> str:
        """The same in every process, unlike the ordinal."""
        return ":".join(str(self.attribute(f"PCI_{part}_ID")) for part in ("DOMAIN", "BUS", "DEVICE"))

    def give_up(self, fault: Fault) -> None:
        self.lost = self.lost or str(fault)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Also relaxes the thread's capture mode, or allocating and waiting would end any capture of the user's."""
        if self.lost:
            raise Fault(self.lost)
        self._call("cuCtxPushCurrent", self.open())
        try:
            relaxed = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            mode = self._call("cuThreadExchangeStreamCaptureMode", relaxed)
            try:
                yield
            finally:
                with suppress(Fault):
                    self._call("cuThreadExchangeStreamCaptureMode", mode)
        finally:
            with suppress(Fault):
                self._call("cuCtxPopCurrent")

    def stream(self, handle: int | None) -> Stream:
        handle = handle or self._new_stream()
        return Stream(handle, Batcher(self._functions, handle))

    def _new_stream(self) -> int:
        with self.current():
            return int(self._call("cuStreamCreate", self._driver.CUstream_flags.CU_STREAM_NON_BLOCKING))

    @cached_property
    def idle_stream(self) -> int:
        """One that no call launches on."""
        return self._new_stream()

    def native_functions(self) -> list[int]:
        return [self._functions[0], int(self.open()), *self.addresses(DRIVER)]

    def _new_stopwatch(self, stream: int) -> Stopwatch:
        with self.current():
            events = [int(self._call("cuEventCreate", 0)) for _ in range(EVENTS)]
        version = min(int(self._call("cuDriverGetVersion")), 12080)  # which has a new `cuEventElapsedTime`
        functions = [*self.addresses(Ring.FUNCTIONS, version), *self.addresses(Ring.FORWARDED)]
        return Stopwatch("cuda", stream, functions, events, partial(self.fault, "timing with events"))

    def order(self, earlier: int, later: int) -> None:
        """Have the stream `later` wait for what is queued on `earlier` now. The host does not wait."""
        self._call("cuStreamWaitEvent", later, event := self.record(earlier), 0)
        self._events.append(event)

    @lru_cache(256)  # noqa: B019 (a device lasts as long as the process)
    def capture_probe(self, stream: int) -> Callable[[], bool]:
        """A function that tells whether work on the stream would meet a capture.

        Every call on device arrays asks, so the driver's arguments are made ready here, and there is no `current`.
        """
        status_of, words = capture_status(), ctypes.byref(Probe(*self._probing, int(self.open()), stream))

        def probe() -> bool:
            if (status := status_of(words)) < 0 and -status != CAPTURE_IMPLICIT:
                raise self.fault("cuStreamIsCapturing", -status)
            return bool(status)

        return probe

    def is_capturing(self, stream: int) -> bool:
        return self.capture_probe(stream)()

    @cached_property
    def _capture_info(self) -> Any:
        """cuda-bindings always asks for the dependencies too, and crashes if the driver has no data on their edges."""
        version = min(int(self._call("cuDriverGetVersion")), 12030)  # which adds an optional result
        return ctypes.CFUNCTYPE(ctypes.c_int)(*self.addresses(["cuStreamGetCaptureInfo"], version))

    def capture_of(self, stream: int) -> Capture | None:
        """Raises `DeviceError` if work on the stream could neither run nor be captured."""
        status, number, graph = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_void_p()
        error = self._capture_info(ctypes.c_void_p(stream), *map(ctypes.byref, (status, number, graph)), *[None] * 3)
        if error == CAPTURE_IMPLICIT:
            raise refusal("it would run on the legacy default stream. Pass the stream that is captured as `stream=`")
        if error:
            raise self.fault("cuStreamGetCaptureInfo", error)
        if status.value == _INVALIDATED:
            raise refusal("an earlier error has invalidated the capture")
        return Capture(number.value, graph.value) if status and graph.value else None

    def keep(self, kept: deque[tuple[int, object]], stream: int, owner: object) -> None:
        """Hold on to the owner of some memory until the work that is queued now is done, and a later call sees that."""
        while kept and self._has_passed(kept[0][0]):
            kept.popleft()
        kept.append((self.record(stream), owner))

    def record(self, stream: int) -> int:
        """An event that follows what is queued now."""
        try:
            event = self._events.pop()
        except IndexError:
            event = self._new_event()
        self._call("cuEventRecord", event, stream)
        return event

    def _has_passed(self, event: int) -> bool:
        """If so, the event is the device's again."""
        (status,) = self._driver.cuEventQuery(event)
        if status and status != NOT_READY:
            raise self.fault("cuEventQuery", int(status))
        if not status:
            self._events.append(event)
        return not status

    def _new_event(self) -> int:
        return int(self._call("cuEventCreate", self._driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def allocate(self, size: int, stream: int, home: int = 0) -> int:
        memory = self._memory
        if address := memory.reuse(size, _queue(stream)):
            return address
        with self.current():
            self._loans.end()
            if address := memory.reuse(size, _queue(home)):
                if home:
                    self.order(home, stream)
                return address
            return memory.reuse_after(self.wait_for_all, size) or memory.grow(size)

    def release(self, address: int, stream: int) -> None:
        self._memory.release(address, _queue(stream))

    def settle(self, stream: int) -> None:
        self._memory.settle(_queue(stream))

    def lend(self, address: int, stream: int) -> Block:
        """Have what was allocated released on the stream when the result is dropped."""
        return self._memory.lend(address, _queue(stream))

    def allocate_for_graph(self, size: int, graph: int) -> Block:
        """Memory that the graph refers to until it, its copies and their launches are all gone."""
        self._loans.end()
        block, driver = self.lend(self._memory.reuse(size, IDLE) or self._memory.grow(size), IDLE), self._driver
        flags = driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        owner = self._call("cuUserObjectCreate", self._loans.lend(block), DESTRUCTOR, 1, flags)
        self._call(
            "cuGraphRetainUserObject", graph, owner, 1, driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
        )
        return block

    def free_spare_memory(self) -> None:
        self._loans.end()
        self._memory.empty()

    def _allocate(self, size: int) -> int:
        return int(self._call("cuMemAlloc", size))

    def _free(self, address: int) -> None:
        self._call("cuMemFree", address)

    def drop_graphs(self, stream: Stream) -> None:
        assert stream.batcher
        for graph in stream.batcher.take_graphs():
            self._call("cuGraphExecDestroy", graph)

    def _at_exit(self) -> None:
        with suppress(Fault), self.current():
            self.free_spare_memory()

    def new_pinned(self) -> Pinned | None:
        if self._pinned_quota.acquire(blocking=False):
            with suppress(Fault):
                return self._pin()
            self._pinned_quota.release()
        if self.lost:
            raise Fault(self.lost)
        return None

    def _pin(self) -> Pinned:
        event = self._new_event()
        try:
            address = int(self._call("cuMemHostAlloc", PINNED_BYTES, 0))
        except Fault:
            self._call("cuEventDestroy", event)
            raise
        return Pinned(
            address, partial(self._call, "cuEventRecord", event), partial(self._call, "cuEventSynchronize", event)
        )

    def upload(self, address: int, window: Window, host: int, stream: int, packed: bool = True) -> None:
        with self.stopwatches.copying(IN, window.width * window.rows, stream):
            if window.rows == 1:
                self._call("cuMemcpyHtoDAsync", address + window.start, host, window.width, stream)
            else:
                self._copy_rows(window, stream, packed, device=("dst", address), host=("src", host))

    def download(self, host: int, address: int, window: Window, stream: int, packed: bool = True) -> None:
        with self.stopwatches.copying(OUT, window.width * window.rows, stream):
            if window.rows == 1:
                self._call("cuMemcpyDtoHAsync", host, address + window.start, window.width, stream)
            else:
                self._copy_rows(window, stream, packed, device=("src", address), host=("dst", host))

    def _copy_rows(
        self, window: Window, stream: int, packed: bool, device: tuple[str, int], host: tuple[str, int]
    ) -> None:
        """Each end is its side, as the driver's field names have it, and its address."""
        copy, kinds = self._driver.CUDA_MEMCPY2D(), self._driver.CUmemorytype
        copy.WidthInBytes, copy.Height = window.width, window.rows
        for side, place, kind, address, pitch in (
            (device[0], "Device", kinds.CU_MEMORYTYPE_DEVICE, device[1] + window.start, window.pitch),
            (host[0], "Host", kinds.CU_MEMORYTYPE_HOST, host[1], window.width if packed else window.pitch),
        ):
            for field, value in (("MemoryType", kind), (place, address), ("Pitch", pitch)):
                setattr(copy, side + field, value)
        self._call("cuMemcpy2DAsync", copy, stream)

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        """Nobody else waits for such a copy, so a profile does, unless it only becomes a node of a graph."""
        queue = partial(self._call, "cuMemcpyDtoDAsync", target, source, size, stream)
        if RECORDER.detail and not self.is_capturing(stream):
            with self.stopwatches.copying(WITHIN, size, stream):
                queue()
            self.stopwatches.read(stream)
        else:
            queue()

    def fill(self, address: int, word: int, width: int, count: int, stream: int) -> None:
        """With `count` words of 1, 2 or 4 bytes."""
        self._call(f"cuMemsetD{8 * width}Async", address, word, count, stream)

    def wait(self, stream: int) -> None:
        self._call("cuStreamSynchronize", stream)
        self.stopwatches.read(stream)

    def wait_for_all(self) -> None:
        self._call("cuCtxSynchronize")

    def load(self, program: Program) -> list[int]:
        with self._lock:
            if self.ordinal not in program.kernels:
                program.bind(self.ordinal, self._load(program))
        return program.kernels[self.ordinal]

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


def _queue(stream: int) -> int:
    """What the memory pool knows a stream by. The handle of the per-thread one is another stream in each thread."""
    return -threading.get_ident() if stream == PER_THREAD_STREAM else stream


_devices: dict[int, Cuda] = {}
_absent: set[int] = set()
_opening = threading.Lock()


def find_device(ordinal: int = 0) -> Cuda:
    """Opens no context. Raises `Fault` if there is no such GPU, or it is too old. A later call tries again."""
    with _opening:
        if ordinal not in _devices:
            _devices[ordinal] = Cuda(ordinal)
    return _devices[ordinal]


def open_device(ordinal: int = 0) -> Cuda:
    """The same with its context, unless the device is lost."""
    if not (device := find_device(ordinal)).lost:
        device.open()
    return device


def opened_devices() -> list[Cuda]:
    return [device for device in list(_devices.values()) if device._context is not None]


def usable_device(ordinal: int = 0) -> Cuda | None:
    """The GPU, if there is one and it has not failed. It opens no context, and its absence is remembered."""
    try:
        device = _devices.get(ordinal) or (None if ordinal in _absent else find_device(ordinal))
    except Fault:
        _absent.add(ordinal)
        return None
    return device if device and not device.lost and not device.is_shut else None


def _after_fork() -> None:
    """`cuInit` in the parent is enough to bar a child from the driver, even if there is no context."""
    global _opening
    _opening = threading.Lock()
    for device in _devices.values():
        device.lost = "CUDA cannot be used in a process that was forked after it started; spawn the process instead"


os.register_at_fork(after_in_child=_after_fork)
