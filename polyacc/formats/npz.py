"""Arguments in NumPy's `.npz` files. A number has no axes, and the items of a tuple `t` are `t[0]`, `t[1]`, ...

That format has no name for bfloat16 or for 8-bit floats. Such an array is a record with one field, named as its type.
"""

from __future__ import annotations

import io
import math
import re
import zipfile
from collections.abc import Mapping
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from ..files import FilePath, Malformed, shortened, writing
from ..host_memory import host_memory
from ..runtime.dtypes import as_record, dtype_named, format_of, storable
from ..scop.narrow import NARROW_FLOATS
from ..tuples import named_leaves
from .archives import opened

Numeric = np.ndarray | np.generic | int | float | complex
_MOST_HEADER_BYTES = 16 << 10
"""NumPy refuses a header of more than 10,000, but only after it has read it."""
_RAW = {as_record(name): name for name in NARROW_FLOATS} | {np.dtype("V2"): "bfloat16"}
"""`np.savez` writes bfloat16 as two raw bytes. One raw byte could be any of many types."""


def read_values(path: FilePath) -> dict[str, Any]:
    with opened(path, "npz") as archive:
        if (size := sum(entry.file_size for entry in archive.infolist())) > (memory := host_memory()):
            raise Malformed(f"its arrays take {size >> 20:,} MiB, and this machine has {memory >> 20:,} MiB of memory")
        return _grouped({name.removesuffix(".npy"): _read_array(archive, name) for name in archive.namelist()})


def _read_array(archive: zipfile.ZipFile, member: str) -> NDArray[Any]:
    name = shortened(member.removesuffix(".npy"))
    try:
        with archive.open(member) as file:
            start = io.BytesIO(file.read(_MOST_HEADER_BYTES))
        read_header = npy.read_array_header_1_0 if npy.read_magic(start) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(start)
    except (ValueError, TypeError, SyntaxError, TokenError):
        if b"'<f1'" not in start.getvalue():  # which `np.savez` writes for float8_e5m2, and cannot read
            raise Malformed(f"`{name}` is damaged, or is no array") from None
        dtype = np.dtype("V1")
    if dtype == np.dtype("V1"):
        raise Malformed(f"`{name}` has lost its type. Save 8-bit floats as `{name}.view([({name}.dtype.name, 'V1')])`")
    if dtype.kind not in "biufc" and dtype not in _RAW:
        raise Malformed(f"`{name}` holds {'Python objects' if dtype.hasobject else dtype}, and only numbers are read")
    if math.prod(shape) * dtype.itemsize > archive.getinfo(member).file_size:
        raise Malformed(f"`{name}` is truncated")
    try:
        with archive.open(member) as file:
            array: NDArray[Any] = npy.read_array(file, allow_pickle=False)
        if dtype in _RAW:
            return array.view(dtype_named(_RAW[dtype]))
        return array if dtype.isnative else array.byteswap(inplace=True).view(dtype.newbyteorder("="))
    except MemoryError:
        raise Malformed(f"there is no memory for `{name}`, whose shape is {shape}") from None


def _grouped(arrays: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    items: dict[str, dict[str, Any]] = {}
    for name, array in arrays.items():
        if item := re.fullmatch(r"(\w+)\[(\d+)\](.*)", name):
            items.setdefault(item[1], {})[item[2] + item[3]] = array
        else:
            values[name] = array
    for name, parts in items.items():
        found = _grouped(parts)
        if name in values or found.keys() != set(map(str, range(len(found)))):
            raise Malformed(f"the items of the tuple `{name}` have to be numbered from 0, and nothing else so named")
        values[name] = tuple(found[str(k)] for k in range(len(found)))
    return values


def write_values(path: FilePath, values: Mapping[str, Any]) -> None:
    """Whatever is neither a number nor an array of numbers is left out."""
    with writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, value in (leaf for pair in values.items() for leaf in named_leaves(*pair)):
            array = np.asarray(value if isinstance(value, Numeric) else None)
            if format_of(array.dtype) or array.dtype.kind in "biufc":
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array(member, storable(array), allow_pickle=False)
