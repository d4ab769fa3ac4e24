"""The CUDA driver, as far as it can be asked without a context on any GPU."""

import ctypes
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from .device import Fault

NOT_READY = 600
CAPTURE_IMPLICIT = 906
"""What the legacy stream answers while a stream that it would wait for is being captured."""
_OUT_OF_MEMORY = 2
_STICKY = frozenset({214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911, 999})
"""Errors that leave the context unusable until the process ends."""
_DEVICE_ORDINAL = 9
_PointerQuery = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int), ctypes.c_int, ctypes.c_uint64)


class Driver:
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
        self.gpus = int(self._call("cuDeviceGetCount"))

    def _call(self, function: str, *args: object) -> Any:
        status, *results = getattr(self._driver, function)(*args)
        if status:
            raise self.fault(function, int(status))
        return results[0] if results else None

    def addresses(self, functions: Iterable[str], version: int = 12000) -> list[int]:
        return [int(self._call("cuGetProcAddress", name.encode(), version, 0)) for name in functions]

    def fault(self, function: str, status: int) -> Fault:
        try:
            message = f"{function} failed with {self._driver.CUresult(status).name}"
        except ValueError:
            message = f"{function} failed with status {status}"
        self.lost = self.lost or (message if status in _STICKY else None)
        return Fault(message, out_of_memory=status == _OUT_OF_MEMORY)

    @cached_property
    def _pointer_attribute(self) -> Any:
        """cuda-bindings 12.9.6 to 12.9.8 and 13.2.0 to 13.4.1 read every device ordinal as 0."""
        return _PointerQuery(*self.addresses(["cuPointerGetAttribute"]))

    def holder_of(self, address: int) -> int:
        """The ordinal of the GPU that has this memory."""
        if status := self._pointer_attribute(ordinal := ctypes.c_int(), _DEVICE_ORDINAL, address):
            raise self.fault("cuPointerGetAttribute", status)
        return ordinal.value
