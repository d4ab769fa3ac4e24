"""Element types and layouts, as in `--A=f32:column`, and arrays that are described but not yet made."""

from __future__ import annotations

import math
import mmap
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..runtime.dtypes import dtype_named
from ..scop.narrow import NARROW_FLOATS, NarrowFloat
from ..usage import UsageError, look_up
from .sweeps import Parameter, Problem

Array: TypeAlias = NDArray[Any]

TYPES = {
    "f32": "float32",
    "f64": "float64",
    "f16": "float16",
    "bf16": "bfloat16",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "cf32": "complex64",
    "cf64": "complex128",
    **{f"s{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
MATRIX_LAYOUTS = {"row": (0, 1), "column": (1, 0)}
_SYNONYMS = {"t": "row", "col": "column", "n": "column"}


@dataclass(frozen=True)
class ArraySpec:
    """An array without its elements."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: tuple[int, ...] = ()
    """The axes as they lie in memory, outermost first. The default is C's order."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def empty(self) -> Array:
        return self._view(np.empty(self.nbytes, np.uint8))

    def placeholder(self) -> Array:
        """An array that has addresses and no memory. It can be explained, and must never be written.

        If there are not so many addresses, all its elements share one, which is enough to count work.
        """
        try:
            pages = np.frombuffer(mmap.mmap(-1, max(self.nbytes, 1), mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)
        except OSError:
            return np.lib.stride_tricks.as_strided(np.zeros(1, self.dtype), self.shape, [0] * len(self.shape))
        writable = pages.__array_interface__ | {"data": (pages.ctypes.data, False)}
        return self._view(np.asarray(SimpleNamespace(__array_interface__=writable, pages=pages))[: self.nbytes])

    def _view(self, memory: Array) -> Array:
        order = self.order or range(len(self.shape))
        return memory.view(self.dtype).reshape([self.shape[axis] for axis in order]).transpose(np.argsort(order))


@dataclass(frozen=True)
class Tensor:
    """The value of a flag such as `--A`."""

    type: str
    layout: str
    order: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.type}:{self.layout}"

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_named(TYPES[self.type])

    @property
    def format(self) -> NarrowFloat | None:
        return NARROW_FLOATS.get(TYPES[self.type])

    @property
    def read_as(self) -> np.dtype[Any]:
        return np.dtype(np.float32) if self.format else self.dtype

    def outline(self, *shape: int) -> ArraySpec:
        """Axes that the layout does not know, such as a batch's, come first and are outermost."""
        extra = len(shape) - len(self.order)
        return ArraySpec(shape, self.dtype, (*range(extra), *(axis + extra for axis in self.order)))


def has_narrow_floats(problem: Problem) -> bool:
    return any(isinstance(value, Tensor) and value.format for value in problem.values())


def tensor_parameter(name: str, layouts: Mapping[str, tuple[int, ...]], help: str) -> Parameter:
    """The first layout is the default."""
    usual = next(iter(layouts))

    def read(item: str) -> list[Tensor]:
        kind, _, layout = (part.strip().lower() for part in item.partition(":"))
        chosen = layouts if layout == "*" else [look_up(_SYNONYMS.get(layout, layout) or usual, layouts, "layout")]
        return [Tensor(each, layout, layouts[layout]) for each in _types(kind) for layout in chosen]

    return Parameter(name, read, read("f32")[0], f"{help}, as TYPE or TYPE:{'|'.join(layouts)}")


def _types(kind: str) -> list[str]:
    if kind == "tf32":
        raise UsageError("tf32 is no type of array. Use f32 with --math=tf32, which multiplies at that precision")
    if kind == "*":
        return ["f32", "f64"]
    if dtype_named(TYPES[kind := look_up(kind, TYPES, "type")]).names:
        raise UsageError(f"NumPy has no {TYPES[kind]} of its own: run `pip install ml_dtypes`")
    return [kind]
