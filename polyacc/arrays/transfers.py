"""What the driver does for a `DeviceArray`: allocating, copying and setting memory, on the array's stream."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import DeviceError
from ..runtime import cuda
from ..runtime.boxes import Window
from ..runtime.captures import refusal
from ..runtime.device import Fault
from ..runtime.device_buffers import address_space, download, is_sparse
from ..runtime.host_buffers import array_at
from ..runtime.memory import Block
from ..runtime.staging import staging_on
from ..runtime.views import View


@contextmanager
def using(
    ordinal: int, purpose: str, stream: int | None = None, why: str = "waits for its copy"
) -> Iterator[cuda.Cuda]:
    """With a `stream`, the work is of a kind that a capture of it cannot have."""
    device = None
    try:
        with (device := cuda.open_device(ordinal)).current():
            if stream and device.is_capturing(stream):
                raise refusal(f"{purpose} {why}")
            yield device
    except Fault as fault:
        loss = " The contents of the arrays on the GPU are undefined." if device and device.lost else ""
        raise DeviceError(f"{purpose} failed: {fault}.{loss}") from None


def allocate(ordinal: int, size: int, stream: int, purpose: str) -> Block:
    with using(ordinal, f"{purpose} of {size:,} bytes", stream, "allocates memory") as device:
        return device.lend(device.allocate(size, stream), stream)


def upload(target: View, source: NDArray[Any]) -> None:
    """Both are dense, with the same strides."""
    assert target.gpu is not None
    with using(target.gpu, "a copy to the GPU", target.stream) as device, staging_on(device, target.stream) as staging:
        staging.send(target.address, array_at(source.ctypes.data, 1, (source.nbytes,), None))


def whole(array: NDArray[Any]) -> NDArray[Any]:
    """Records as their bytes, since NumPy copies them without their padding."""
    return array.view(array.dtype.str) if array.dtype.names else array


def copy_of(view: View) -> NDArray[Any]:
    """In host memory, and without gaps."""
    if view.gpu is None:
        return whole(view.array(None)).copy("K").view(view.dtype)
    if not view.nbytes:
        return np.empty(view.shape, view.dtype)
    start, stop = view.span
    space = np.empty(view.nbytes, np.uint8) if (is_dense := view.is_dense) else address_space(stop - start)
    array: NDArray[Any] = np.ndarray(view.shape, view.dtype, space, view.address - start, view.strides)
    fetch(array, view)
    return array if is_dense else whole(array).copy("K").view(view.dtype)


def element_of(view: View) -> Any:
    """The number in an array of no dimensions."""
    if view.gpu is None:
        return view.array(None)[()]
    value = np.empty((), view.dtype)
    with using(view.gpu, "reading an element", view.stream) as device:
        try:
            device.download(value.ctypes.data, view.address, Window(0, value.nbytes), view.stream)
        finally:
            device.wait(view.stream)
    return value[()]


def fetch(target: NDArray[Any], source: View) -> None:
    """Both have the same strides. The target's gaps may be overwritten."""
    assert source.gpu is not None
    (start, stop), host = source.span, target.ctypes.data
    with using(source.gpu, "copy_to_host", source.stream) as device, staging_on(device, source.stream) as staging:
        if is_sparse(source):
            download(source, host, device, source.stream)
        else:
            staging.receive(array_at(host + start - source.address, 1, (stop - start,), None), start)


def set_memory(device: cuda.Cuda, target: View, element: bytes) -> bool:
    """Fill an array without a kernel of ours, if the driver can: it repeats up to 4 bytes over memory without gaps."""
    start, size, axes = target.stretches.joined()
    width = next(width for width in (4, 2, 1) if start % width == len(element) % width == 0)
    words = np.frombuffer(element, f"u{width}").tolist()
    if len(set(words)) == 1 and not axes:
        device.fill(start, words[0], width, size // width, target.stream)
        return True
    if is_element := target.nbytes == len(element):
        for k, word in enumerate(words):
            device.fill(start + k * width, word, width, 1, target.stream)
    return is_element
