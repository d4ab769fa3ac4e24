"""An array in host memory, with its copy on a device."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..abi.table import OPAQUE, READ, WRITE, Row
from .boxes import Box, Packing, hull, joined, slices

_MOST_BOXES = 32


class Extent(NamedTuple):
    """Host memory as an array sees it. One without gaps is just its bytes, whatever its shape."""

    address: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def gapless(address: int, size: int) -> Extent:
        return Extent(address, 1, (size,), (1,))

    @property
    def span(self) -> tuple[int, int]:
        first, stop = self.address, self.address + self.itemsize
        for stride, extent in zip(self.strides, self.shape, strict=True):
            if stride < 0:
                first += stride * (extent - 1)
            else:
                stop += stride * (extent - 1)
        return first, stop

    def meets(self, start: int, stop: int) -> bool:
        first, last = self.span
        return start < last and first < stop

    def overlaps(self, other: Extent) -> bool:
        """False also if each lies in the gaps of the other, by the test of `scop.memory`."""
        if not self.meets(*other.span):
            return False
        for period in filter(None, map(abs, self.strides)):
            (start, stop), (other_start, other_stop) = self._folded(period).span, other._folded(period).span
            if stop - start <= (other_start - start) % period <= period - (other_stop - other_start):
                return False
        return True

    def _folded(self, period: int) -> Extent:
        return self._replace(strides=tuple(stride if stride % period else 0 for stride in self.strides))


class Memory:
    """What NumPy makes an array of."""

    def __init__(self, interface: dict[str, Any], owner: object = None) -> None:
        self.__array_interface__, self._owner = interface, owner


def array_at(address: int, itemsize: int, shape: tuple[int, ...], strides: tuple[int, ...] | None) -> NDArray[Any]:
    """Elements that are only ever copied, bit for bit. Without strides they are packed."""
    kind = f"<c{itemsize}" if itemsize > 8 else f"<u{itemsize}"
    interface = {"version": 3, "data": (address, False), "typestr": kind, "shape": shape, "strides": strides}
    return np.asarray(Memory(interface))


@lru_cache(256)
def new_row(start: int, size: int, address: int) -> bytes:
    """What `HostBuffer.row` gives for an array that is all the device's."""
    span = start, start + size
    return bytes(Row(*span, address - start, READ | WRITE | OPAQUE, True, *span, *span))


@dataclass(eq=False, slots=True)
class HostBuffer:
    """The device has room for all the elements, but the values of only those in `valid`."""

    extent: Extent
    packing: Packing
    address: int
    owner: int
    valid: Box | None = None
    dirty: Box | None = None
    """Where the host's values may be out of date."""
    written: tuple[Box, ...] = ()
    """Boxes in that of which every element is written."""
    by_packing: dict[Packing, tuple[Box, ...]] = field(default_factory=dict)
    """The same for the other shapes that the array has been seen in."""
    baseline: NDArray[Any] | None = None
    """What the device began with. It tells which other elements are written, and is kept only if any may be."""
    is_new: bool = False
    """Whether a region has made it. The host then has nothing that the device's values could spoil."""

    def renew(self, packing: Packing, is_written: bool) -> None:
        """Note a region's use of one that `is_new`, which needs neither boxes nor a baseline."""
        whole = packing.whole
        self.packing, self.valid, self.baseline, self.is_new = packing, whole, None, True
        if is_written or self.dirty:
            self.dirty, self.written, self.by_packing = whole, (whole,), {}

    @property
    def is_gapless(self) -> bool:
        """Whether the host has the elements packed as the device has."""
        return self.extent.itemsize == 1 and self.extent.strides == (1,)

    @property
    def elements(self) -> NDArray[Any]:
        """The host's, with the axes of the packing."""
        strides = None if self.is_gapless else self.extent.strides
        return array_at(self.extent.address, self.packing.itemsize, self.packing.shape, strides)

    def copy(self) -> HostBuffer:
        return replace(self, by_packing=dict(self.by_packing))

    def holds(self, view: Extent, itemsize: int) -> bool:
        """Whether another view of this memory had better use our copy than get one of its own."""
        (start, stop), (first, last) = self.extent.span, view.span
        is_inside = self.is_gapless and view != self.extent and start <= first and last <= stop
        is_aligned = (view.address - start) % itemsize == 0 or start % itemsize == 0
        return is_inside and is_aligned and bool(self.dirty or self.valid == self.packing.whole)

    def row(self) -> Row:
        """Native code can work only with a box that is one stretch of memory, on both sides."""
        start, stop = self.extent.span
        is_one_box = self.is_gapless and self.valid and hull(self.valid, self.dirty) == self.valid
        window = self.packing.window(self.valid) if is_one_box and self.valid else None
        valid = (start + window.start, start + window.start + window.width) if window and window.rows == 1 else (0, 0)
        is_accounted = self.dirty == self.valid and (self.baseline is not None or self.valid in self.written)
        denies = WRITE | OPAQUE | (READ if self.dirty else 0)
        baseline = 0 if self.baseline is None else self.baseline.ctypes.data - start
        dirty = valid if is_accounted else (0, 0)
        return Row(start, stop, self.address - start, denies, True, *valid, *dirty, baseline)

    def note_delivered(self) -> None:
        self.dirty, self.written, self.by_packing = None, (), {}

    def use(self, needed: Box | None, changed: Box | None, lasting: bool) -> list[Box]:
        """Note what a region does to the array, and return the boxes to upload for it.

        An array that outgrows its box is completed at once, lest a loop over its rows make a copy for each.
        """
        self.dirty = hull(self.dirty, changed)
        if not self.valid:
            upload = self.packing.first_upload(needed, changed, lasting)
            self.valid = upload or changed
            return [upload] if upload else []
        if hull(self.valid, hull(needed, changed)) == self.valid:
            return []
        missing, self.valid = list(self.packing.around(self.valid)), self.packing.whole
        return missing if needed or changed != self.valid else []

    def note_written(self, box: Box, solid: bool) -> bool:
        """False if `written` cannot account for what a region writes in `box`, so that it takes `baseline`."""
        if any(hull(other, box) == other for other in self.written):
            return True
        if not solid:
            return False
        apart = []
        for other in self.written:
            if both := joined(other, box):
                box = both
            else:
                apart.append(other)
        if len(apart) >= _MOST_BOXES:
            return False
        self.written = (*apart, box)
        return True

    def written_otherwise(self) -> NDArray[np.bool_] | None:
        """The elements that are written in boxes of another shape, if there are any."""
        mask = None
        for packing, boxes in self.by_packing.items():
            unit = math.gcd(packing.itemsize, self.packing.itemsize)
            theirs = np.zeros((*packing.shape, packing.itemsize // unit), bool)
            for box in boxes:
                theirs[slices(box)] = True
            ours = np.asarray(theirs.reshape(*self.packing.shape, -1).any(axis=-1))
            mask = ours if mask is None else mask | ours
        return mask

    def repack(self, packing: Packing) -> None:
        """See the same bytes in another shape. They have to be all valid, or none."""
        if self.written:
            self.by_packing[self.packing] = self.written
        self.written = self.by_packing.pop(packing, ())
        self.packing, self.valid, self.dirty = packing, self.valid and packing.whole, self.dirty and packing.whole
        if self.baseline is not None:
            self.baseline = self.baseline.reshape(-1).view(self.elements.dtype).reshape(packing.shape)
