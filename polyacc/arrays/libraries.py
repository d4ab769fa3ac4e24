"""A result as an array of the library that the arguments came from. That library is imported already."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from typing import Any

from ..runtime import cuda
from ..runtime.views import packed_strides
from .device_array import DeviceArray
from .dlpack import Unusable
from .protocols import libraries_of

_KNOWN = {"cupy": "cupy", "torch": "torch", "jax": "jax", "jaxlib": "jax"}
_JAX_ALIGNMENT = 256
"""That of a block from the driver, which is the most that XLA can count on."""


def library_of(argument: object) -> str | None:
    """The one whose arrays the results are."""
    kind: type = type(argument)
    for name in libraries_of(kind).intersection(_KNOWN):
        if _KNOWN[name] in sys.modules:
            return _KNOWN[name]
    return None


class _Gift(DeviceArray):
    """For a library that takes it on the stream that it belongs to, and then treats it as memory of its own there."""

    __slots__ = ()

    def _escape(self) -> None:
        pass


def in_library_of(model: Any, array: DeviceArray) -> Any:
    """With the same memory. Raises `Unusable` if the library has no such array."""
    view, name = array._view, library_of(model)
    assert name and view.gpu is not None
    if name == "torch" and min(view.strides, default=0) < 0:  # some versions abort on these
        raise Unusable("has a negative stride")
    try:
        if name == "jax":
            return _for_jax(array)
        with model.device if name == "cupy" and cuda.find_device(view.gpu).gpus > 1 else nullcontext():
            return sys.modules[name].from_dlpack(_Gift(view, array._owner))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Unusable(f"is refused: {str(error).rstrip('.')}") from None


def _for_jax(array: DeviceArray) -> Any:
    """Its arrays are aligned, show no strides and never change, so a copy serves as well as a view."""
    view = array._view
    is_usual = view.strides == packed_strides(view.shape, view.dtype.itemsize) and not view.address % _JAX_ALIGNMENT
    result = sys.modules["jax"].dlpack.from_dlpack(array if is_usual and view.writable else array.copy())
    if result.dtype != array.dtype:
        raise Unusable(f"would lose bits as {result.dtype}, since `jax_enable_x64` is off")
    return result
