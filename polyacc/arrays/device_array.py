"""An array that stays on the GPU between calls."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numba
import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..errors import DeviceError
from ..runtime import cuda
from ..runtime.boxes import Window
from ..runtime.captures import refusal
from ..runtime.device import Fault
from ..runtime.device_buffers import address_space, download
from ..runtime.memory import ANYWHERE, Block
from ..runtime.views import View, packed_strides
from ..versions import OBJECTION
from . import dlpack
from .dlpack import Unusable
from .places import checked_device, checked_stream, opened_gpu
from .protocols import speaks_a_protocol, view_of


class DeviceArray:
    """What `to_device` returns. On a machine with no GPU, its elements are in host memory."""

    __slots__ = ("__weakref__", "_home", "_owner", "_view")

    def __init__(self, view: View, owner: object, home: object = None) -> None:
        """Not for users, who call `to_device`. `owner` keeps the memory alive, and `home` the view's stream."""
        self._view, self._owner, self._home = view, owner, home

    def _escape(self) -> None:
        """From now on, streams that we do not know of may use the memory."""
        if type(self._owner) is Block:
            self._owner.lease.queue = ANYWHERE

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._view.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array of no dimensions has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        place = "the host" if self._view.gpu is None else f"GPU {self._view.gpu}"
        return f"<DeviceArray of {self.dtype}, shape {self.shape}, on {place}>"

    def copy_to_host(self) -> NDArray[Any]:
        """A new NumPy array, with the results of all the calls so far."""
        return copy_of(self._view)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a DeviceArray can only become a NumPy array by a copy")
        return np.asarray(self.copy_to_host(), dtype)

    def __reduce__(self) -> Any:
        return to_device, (self.copy_to_host(),)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._view.gpu is None:
            raise AttributeError("this DeviceArray is in host memory, so it has no __cuda_array_interface__")
        self._escape()
        return {**self._view.interface, "stream": self._view.stream}

    def __dlpack_device__(self) -> tuple[int, int]:
        return (dlpack.CPU, 0) if self._view.gpu is None else (dlpack.CUDA, self._view.gpu)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        view, here = self._view, self.__dlpack_device__()
        if (wanted := tuple(dl_device or here)) != here:
            if wanted != (dlpack.CPU, 0) or copy is False:
                raise BufferError(f"the array is on the DLPack device {here}, and cannot be given on {wanted}")
            return _on_host(self.copy_to_host()).__dlpack__(max_version=max_version)
        if copy:
            return to_device(self, device=view.gpu).__dlpack__(stream=stream, max_version=max_version)
        self._escape()
        if view.gpu is not None and (consumer := stream or cuda.LEGACY_STREAM) not in (-1, view.stream):
            with _using(view.gpu, "sharing an array") as device:
                if device.is_capturing(view.stream) == device.is_capturing(consumer):
                    device.order(view.stream, consumer)
        return dlpack.export(view, self, max_version)


class _PlainArray(np.ndarray[Any, Any]):
    """What `to_device` returns when polyacc does not compile functions, which then index their arguments themselves."""

    def copy_to_host(self) -> NDArray[Any]:
        return np.array(self)


def to_device(array: object, *, device: Any = None, stream: Any = None) -> DeviceArray:
    """Copy an array to the GPU, where decorated functions then use it in place.

    device  The GPU's number. The default is the first.
    stream  The CUDA stream that orders the work on it. The default is the legacy default stream.

    With no usable GPU the copy is in host memory, and the same program runs on the CPU.
    """
    ordinal, home = checked_device(device), checked_stream(stream)
    if home and home.handle == cuda.PER_THREAD_STREAM:
        raise ValueError("an array cannot belong to the per-thread default stream, which is another in each thread")
    host = _as_numpy(array)
    if host.dtype.kind not in "biufc":
        raise TypeError(f"to_device takes an array of numbers, and this one has the type {host.dtype}")
    order: Any = "F" if host.flags.f_contiguous and not host.flags.c_contiguous else "C"
    if numba.config.DISABLE_JIT or OBJECTION:
        return np.array(host, order=order).view(_PlainArray)  # type: ignore[return-value]
    if not (gpu := opened_gpu(ordinal)):
        return _on_host(np.array(host, host.dtype.newbyteorder("="), order=order))
    host, handle = np.asarray(host, host.dtype.newbyteorder("="), order), home.handle if home else cuda.LEGACY_STREAM
    with _using(gpu.ordinal, f"to_device of {host.nbytes:,} bytes", waits_on=handle):
        address = gpu.allocate(host.nbytes, handle) if host.nbytes else 0
        memory = gpu.lend(address, handle) if address else None
        if host.nbytes:
            gpu.upload(address, Window(0, host.nbytes), host.ctypes.data, handle)
            gpu.wait(handle)
    return DeviceArray(replace(_view(host), address=address, gpu=gpu.ordinal, stream=handle), memory, home)


def _view(host: NDArray[Any]) -> View:
    """Of a contiguous array. NumPy leaves the stride of an axis with one element to chance."""
    strides = packed_strides(host.shape, host.itemsize) if host.flags.c_contiguous else host.strides
    return View(host.ctypes.data, host.shape, strides, host.dtype, True, None)


def _on_host(array: NDArray[Any]) -> DeviceArray:
    return DeviceArray(_view(array), array)


def _as_numpy(array: object) -> NDArray[Any]:
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("to_device would lose the mask of a masked array. Pass its `filled()`.")
    if isinstance(array, np.ndarray) or not speaks_a_protocol(array):
        return np.asarray(array)
    held: list[object] = [array]
    try:
        view = view_of(array, cuda.LEGACY_STREAM, held)
    except Unusable as why:
        raise TypeError(f"to_device(): the array {why}.") from None
    return view.array(held) if view.gpu is None else copy_of(view)


def copy_of(view: View) -> NDArray[Any]:
    """In host memory, and without gaps."""
    if view.gpu is None:
        return view.array(None).copy("K")
    if not view.nbytes:
        return np.empty(view.shape, view.dtype)
    start, stop = view.span
    is_whole = view.is_dense
    space = np.empty(view.nbytes, np.uint8) if is_whole else address_space(stop - start)
    array: NDArray[Any] = np.ndarray(view.shape, view.dtype, space, view.address - start, view.strides)
    with _using(view.gpu, "copy_to_host", waits_on=view.stream) as device:
        download(view, array.ctypes.data, device, view.stream)
        device.wait(view.stream)
    return array if is_whole else array.copy("K")


@contextmanager
def _using(ordinal: int, purpose: str, waits_on: int | None = None) -> Iterator[cuda.Cuda]:
    device = None
    try:
        with (device := cuda.open_device(ordinal)).current():
            if waits_on and device.is_capturing(waits_on):
                raise refusal(f"{purpose} waits for its copy")
            yield device
    except Fault as fault:
        loss = " The contents of the arrays on the GPU are undefined." if device and device.lost else ""
        raise DeviceError(f"{purpose} failed: {fault}.{loss}") from None
