"""DLPack's capsules."""

from __future__ import annotations

import ctypes
import struct
from functools import lru_cache
from typing import Any

import numpy as np

from ..runtime.dtypes import bits_of, dtype_named, format_of
from ..runtime.views import View, packed_strides

CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13
VERSION = (1, 0)

_NAMES = {b"dltensor": 0, b"dltensor_versioned": 32}
"""With where the tensor starts in the structure."""
_HEADER = struct.Struct("IIPPQ")  # major, minor, manager, deleter, flags
_TENSOR = struct.Struct("PiiiBBHPPQ")  # data, device type and number, rank, kind, bits, lanes, shape, strides, offset
_PLACE, _KIND = 8, 20
"""Where the device's type and number are in a tensor, and the kind of its elements."""
_READ_ONLY, _COPIED = 1, 2
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_NARROW = {"float16": (2, 16), "bfloat16": (4, 16), "float8_e4m3fn": (10, 8), "float8_e5m2": (12, 8)}
"""The kind and the bits of each format."""
_NAMED = {(6, 8): "bool", **{code: name for name, code in _NARROW.items()}}

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_open = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Unusable(Exception):
    """An array cannot be an argument. The message goes on from its name."""


def borrow(producer: Any, stream: int | None) -> object:
    """A capsule that is never taken over, and so releases the tensor when it is dropped."""
    where = {} if stream is None else {"stream": stream}
    try:
        return producer.__dlpack__(**where, max_version=VERSION, copy=False)
    except TypeError:  # a producer from before version 1
        return producer.__dlpack__(**where)


def view_in(capsule: object, stream: int, writable: bool) -> View:
    if (name := _name_of(capsule)) not in _NAMES:
        raise Unusable("gave a DLPack capsule that has been used already")
    address = _open(capsule, name)
    if offset := _NAMES[name]:
        major, _, _, _, flags = _HEADER.unpack(ctypes.string_at(address, offset))
        if major != VERSION[0]:
            raise Unusable(f"has version {major} of DLPack, and polyacc reads version {VERSION[0]}")
        writable &= not flags & (_READ_ONLY | _COPIED)
    tensor = ctypes.string_at(address + offset, _TENSOR.size)
    data, place, number, rank, *kind, shape, strides, skip = _TENSOR.unpack(tensor)
    extents, steps = (ctypes.string_at(each, 8 * rank) if each else b"" for each in (shape, strides))
    return _view(data + skip, extents, steps, *kind, writable, None if place in (CPU, PINNED) else number, stream)


@lru_cache(1024)
def _view(
    address: int,
    extents: bytes,
    steps: bytes,
    kind: int,
    bits: int,
    lanes: int,
    writable: bool,
    gpu: int | None,
    stream: int,
) -> View:
    name = _NAMED.get((kind, bits)) or f"{_KINDS.get(kind, f'kind {kind}, of bits ')}{bits}"
    if lanes != 1 or (name not in _NARROW and not hasattr(np, name)) or bits > 64 * (1 + name.startswith("complex")):
        raise Unusable(f"is an array of {name}{f' x {lanes}' * (lanes != 1)}, which numba cannot compile for")
    dtype, shape = dtype_named(name), tuple(memoryview(extents).cast("q"))
    given = tuple(step * dtype.itemsize for step in memoryview(steps).cast("q"))
    strides = given or packed_strides(shape, dtype.itemsize)
    return View(address, shape, strides, dtype, writable, gpu, stream, hides_stream=gpu is not None)


def export(view: View, owner: object, max_version: tuple[int, int] | None) -> object:
    """NumPy makes the capsule, and with it the code that lets go of `owner`. It knows no GPU and no bfloat16."""
    narrow = format_of(view.dtype)
    array: Any = view.array(owner).view(bits_of(view.dtype)) if narrow else view.array(owner)
    try:
        capsule = array.__dlpack__(max_version=max_version)
    except TypeError:  # before NumPy 2.1
        capsule = array.__dlpack__()
    tensor = _open(capsule, name := _name_of(capsule)) + _NAMES[name]
    if view.gpu is not None:
        (ctypes.c_int32 * 2).from_address(tensor + _PLACE)[:] = [CUDA, view.gpu]
    if narrow:
        (ctypes.c_uint8 * 2).from_address(tensor + _KIND)[:] = list(_NARROW[narrow])
    return capsule
