"""An array that another library owns, as far as its protocol describes it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .boxes import MOST_PITCH, Window
from .dtypes import format_of
from .host_buffers import Extent, Memory, array_at


@lru_cache(256)
def packed_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, eq=False, slots=True)
class View:
    """It keeps no memory alive. Whoever makes views hands out the same one again, as they are keys by identity."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    writable: bool
    gpu: int | None
    """The ordinal of the one that holds it, or None for host memory."""
    stream: int = 0
    """Work on this stream sees its values."""
    hides_stream: bool = False
    """Whether its owner may go on with it on some other stream."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def span(self) -> tuple[int, int]:
        return Extent(self.address, self.dtype.itemsize, self.shape, self.strides).span

    @property
    def is_dense(self) -> bool:
        """Whether its elements fill the memory from its address on, with the axes in any order."""
        start, stop = self.span
        return stop - start == self.nbytes and self.address == start and not self.stretches.joined().axes

    def array(self, owner: object) -> NDArray[Any]:
        """A NumPy array at the same address, which keeps `owner` alive. Only the host's can be indexed."""
        layout = {"shape": self.shape, "strides": self._own_strides, "typestr": self._typestr}
        array = np.asarray(Memory({"version": 3, "data": (self.address or 1, not self.writable), **layout}, owner))
        return array.view(self.dtype) if array.dtype.kind == "V" else array  # a `descr` would make fields of padding

    @property
    def _typestr(self) -> str:
        """NumPy cannot read the `<f1` that float8_e5m2 has for itself."""
        return "|V1" if self.dtype.itemsize == 1 and format_of(self.dtype) else self.dtype.str

    @property
    def _own_strides(self) -> tuple[int, ...] | None:
        return None if self.strides == packed_strides(self.shape, self.dtype.itemsize) else self.strides

    @property
    def interface(self) -> dict[str, Any]:
        """For `__cuda_array_interface__`."""
        layout = {
            "shape": self.shape,
            "strides": self._own_strides,
            "typestr": self._typestr,
            "descr": self.dtype.descr if self.dtype.names else [("", self._typestr)],
        }
        return {"version": 3, "data": (self.address if self.nbytes else 0, not self.writable), **layout}

    @property
    def stretches(self) -> Stretches:
        axes = sorted(zip(map(abs, self.strides), self.shape, strict=True))
        return Stretches(self.span[0], self.dtype.itemsize, tuple(axis for axis in axes if axis[0] and axis[1] > 1))


shared_view = lru_cache(1024)(View)
"""Gives the same object for the same arguments. What one step of a loop has worked out then serves the next."""


class Stretches(NamedTuple):
    """The bytes of an array in the order of their addresses: `width` of them at each point of a grid."""

    start: int
    width: int
    axes: tuple[tuple[int, int], ...]
    """Each is a stride and a count, from the least stride on."""

    def joined(self) -> Stretches:
        """With those that touch or overlap as one."""
        width, axes = self.width, self.axes
        while axes and axes[0][0] <= width:
            width, axes = width + axes[0][0] * (axes[0][1] - 1), axes[1:]
        return Stretches(self.start, width, axes)

    def slabs(self, first: int, stop: int) -> Stretches:
        """Some positions along the last axis."""
        if not self.axes:
            return self
        stride = self.axes[-1][0]
        return Stretches(self.start + first * stride, self.width, (*self.axes[:-1], (stride, stop - first)))

    def array(self, shift: int) -> NDArray[Any]:
        """Of bytes in host memory, `shift` lower, with a row for each slab."""
        _, width, inner = self.slabs(0, 1).joined()
        strides, counts = zip(*self.axes[-1:] or [(0, 1)], *reversed(inner), (1, width), strict=True)
        return array_at(self.start - shift, 1, counts, strides)

    def windows(self) -> Iterator[Window]:
        """Copies that reach these bytes and none between them. They count from `start`."""
        _, width, axes = self.joined()
        longest = max((axis for axis in axes if axis[0] <= MOST_PITCH), key=lambda axis: axis[1], default=(0, 1))
        others = list(axes)
        if longest in others:
            others.remove(longest)
        for offsets in product(*(range(0, stride * count, stride) for stride, count in others)):
            yield Window(sum(offsets), width, longest[1], longest[0])
