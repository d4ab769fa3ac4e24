"""What users give as `device=` and `stream=`."""

from __future__ import annotations

import operator
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ..errors import DeviceError
from ..runtime import cuda
from ..runtime.device import Fault

_LEAST_ADDRESS = 4096


@dataclass(frozen=True)
class UserStream:
    handle: int
    owner: object = field(compare=False)
    """The stream lives as long as this does."""

    def __reduce__(self) -> Any:
        """A handle means nothing to another process, which gets None."""
        return type(None), ()


def checked_stream(given: Any) -> UserStream | None:
    if given is None or isinstance(given, UserStream):
        return given
    handle = _handle(given)
    if handle is None:
        raise TypeError(f"stream must be a CUDA stream of CuPy, PyTorch or cuda-python, or its handle, not {given!r}")
    if handle < 0 or cuda.PER_THREAD_STREAM < handle < _LEAST_ADDRESS:
        raise ValueError(f"stream cannot be {handle}, which is no handle of a CUDA stream")
    return UserStream(handle or cuda.LEGACY_STREAM, given)


def _handle(stream: Any) -> int | None:
    if protocol := getattr(stream, "__cuda_stream__", None):
        return int((protocol() if callable(protocol) else protocol)[1])
    for name in ("cuda_stream", "ptr", "handle", "value"):  # PyTorch, CuPy, numba, ctypes
        if hasattr(stream, name):
            return _handle(getattr(stream, name) or 0)
    return int(stream) if type(stream).__name__ in ("CUstream", "cudaStream_t") else _index(stream)


def _index(value: Any) -> int | None:
    return operator.index(value) if hasattr(value, "__index__") and not isinstance(value, bool) else None


def checked_device(given: Any) -> int | None:
    if given is None:
        return None
    if named := re.fullmatch(r"cuda(?::(\d+))?", str(given)):  # also how a `torch.device` prints
        return int(named[1] or 0)
    if (ordinal := _index(getattr(given, "id", getattr(given, "device_id", given)))) is None:
        advice = ' To run on the CPU, use target="cpu".' if str(given) == "cpu" else ""
        raise TypeError(f'device must be the number of a GPU, or a name such as "cuda:1", not {given!r}.{advice}')
    if ordinal < 0:
        raise ValueError(f"device cannot be {ordinal}, as GPUs are numbered from 0")
    return ordinal


def chosen_gpu(ordinal: int | None) -> cuda.Cuda | None:
    """None on a machine with no usable GPU. To ask for one that is missing among others is an error."""
    if (device := cuda.usable_device(ordinal or 0)) or not ordinal or not cuda.usable_device():
        return device
    try:
        cuda.open_device(ordinal)
    except Fault as fault:
        raise DeviceError(f"device={ordinal} cannot be used: {fault}") from None
    return cuda.usable_device(ordinal)


def opened_gpu(ordinal: int | None) -> cuda.Cuda | None:
    """The same with its context, for which a GPU that looks usable may have no room."""
    if device := chosen_gpu(ordinal):
        with suppress(Fault):
            device.open()
    return chosen_gpu(ordinal)


def outside_capture(ordinal: int, stream: int) -> int:
    """The stream, or one of ours if it is being captured: waiting for work from outside would end the capture."""
    with suppress(Fault):  # the call will report it
        if stream != cuda.LEGACY_STREAM and (device := cuda.open_device(ordinal)).is_capturing(stream):
            return device.idle_stream
    return stream
