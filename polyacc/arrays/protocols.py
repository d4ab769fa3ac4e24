"""Where the elements of another library's array are, by `__cuda_array_interface__` or `__dlpack__`."""

from __future__ import annotations

import operator
import sys
from functools import cache, lru_cache
from typing import Any

from numpy.lib.format import descr_to_dtype

from ..runtime import cuda
from ..runtime.device import Fault
from ..runtime.driver import Driver
from ..runtime.dtypes import dtype_named
from ..runtime.views import View, packed_strides
from ..scop.narrow import NARROW_FLOATS
from . import dlpack
from .dlpack import Unusable
from .places import outside_capture

_INTERFACE = "__cuda_array_interface__"
_IMMUTABLE = frozenset({"jax", "jaxlib", "pyarrow", "tensorflow"})
"""Libraries whose arrays must not change. DLPack had no way to say so before version 1."""


def speaks_a_protocol(value: object) -> bool:
    return hasattr(value, "__dlpack__") or hasattr(value, _INTERFACE)


def view_of(value: Any, stream: int, held: list[object]) -> View:
    """Raises `Unusable`. The view is good while `value` and what is added to `held` live.

    An array that names its stream is taken at its word, so that later work there can be made to wait for ours.
    Any other is asked, by DLPack, to be ready on `stream`.
    """
    try:
        interface = _interface_of(value)
        if interface and "stream" in interface:
            return _described(interface, interface["stream"])
        kind: type = type(value)
        if "torch" in (libraries := libraries_of(kind)):
            if value.is_conj() or value.is_neg():
                raise Unusable("is conjugated or negated lazily. Pass its `resolve_conj().resolve_neg()`")
            if interface:
                return _described(interface, sys.modules["torch"].cuda.current_stream(value.device).cuda_stream)
        if not hasattr(value, "__dlpack__"):
            return _described(interface or getattr(value, _INTERFACE), None)
        is_read_only = bool(interface and interface["data"][1]) or not _IMMUTABLE.isdisjoint(libraries)
        return _borrowed(value, stream, held, not is_read_only)
    except (AttributeError, BufferError, RuntimeError, KeyError, ValueError, TypeError) as error:
        cause = f"its `{_INTERFACE}` has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise Unusable(f"cannot be shared: {cause}") from None


def _interface_of(value: Any) -> Any:
    """It has no code for bfloat16 or for 8-bit floats, so the name of the array's own `dtype` tells those."""
    narrow = _format_named(getattr(value, "dtype", None))
    if narrow and "torch" in libraries_of(value.__class__) and not value.requires_grad:  # its float8 has none at all
        torch = sys.modules["torch"]
        value = value.view(torch.int16 if NARROW_FLOATS[narrow].width == 16 else torch.int8)
    interface = getattr(value, _INTERFACE, None)
    return {**interface, "typestr": narrow} if interface and narrow else interface


@lru_cache(256)
def _format_named(dtype: object) -> str | None:
    name = str(dtype).removeprefix("torch.")
    return name if name in NARROW_FLOATS and name != "float16" else None


def _borrowed(value: Any, stream: int, held: list[object], writable: bool) -> View:
    place, ordinal = map(int, value.__dlpack_device__()) if hasattr(value, "__dlpack_device__") else (dlpack.CPU, 0)
    if place not in (dlpack.CPU, dlpack.PINNED, dlpack.CUDA, dlpack.MANAGED):
        raise Unusable(f"is neither on the host nor on an NVIDIA GPU (its DLPack device type is {place})")
    ready_on = outside_capture(ordinal, stream) if place in (dlpack.CUDA, dlpack.MANAGED) else None
    held.append(capsule := dlpack.borrow(value, ready_on))
    return dlpack.view_in(capsule, stream, writable)


@lru_cache(256)
def libraries_of(kind: type) -> frozenset[str]:
    """Those that define a class or its bases."""
    return frozenset(base.__module__.partition(".")[0] for base in kind.__mro__)


def _described(interface: dict[str, Any], stream: int | None) -> View:
    if interface.get("mask") is not None:
        raise Unusable("has a mask, which numba cannot compile for")
    (address, is_read_only), strides, kind = interface["data"], interface.get("strides"), interface["typestr"]
    if kind[1] == "V":
        kind = descr_to_dtype(interface.get("descr") or kind)
    shape, strides = tuple(interface["shape"]), strides and tuple(strides)
    view, may_move = _located(address or 0, shape, strides, kind, not is_read_only, stream, None)
    return _located(address, shape, strides, kind, view.writable, stream, _holder(address))[0] if may_move else view


@lru_cache(1024)
def _located(
    address: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    kind: Any,
    writable: bool,
    stream: int | None,
    gpu: int | None,
) -> tuple[View, bool]:
    """Also whether the same address could be on another GPU the next time."""
    dtype, shape = dtype_named(kind), tuple(map(operator.index, shape))
    strides = tuple(map(operator.index, strides)) if strides else packed_strides(shape, dtype.itemsize)
    if len(strides) != len(shape) or min(shape, default=0) < 0 or dtype.hasobject:
        raise Unusable(f"has an `{_INTERFACE}` that makes no sense: shape {shape}, strides {strides}, type {dtype}")
    if gpu is None:
        gpu = _holder(address) if all(shape) else 0
    view = View(int(address), shape, strides, dtype, writable, gpu, stream or cuda.LEGACY_STREAM)
    return view, all(shape) and _driver().gpus > 1


@cache
def _driver() -> Driver:
    """To open a GPU only for this would take its memory from the process that works on it."""
    try:
        return Driver()
    except Fault as fault:
        raise Unusable(f"is on a GPU, but polyacc can use none: {fault}") from None


def _holder(address: int) -> int:
    try:
        return _driver().holder_of(address)
    except Fault as fault:
        raise Unusable(f"does not point at memory of a GPU that works in this process: {fault}") from None
