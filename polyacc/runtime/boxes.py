"""Boxes of an array's elements, and their shape as copies. The array is packed, with its last axis contiguous."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from ..scop.interface import Buffer

Box = tuple[range, ...]
"""The subscripts along each axis. None of them is empty: where a box can be, it is None."""

_ROW_BYTES = 64
"""Each row of a two-dimensional copy is taken to cost as much as this many more bytes."""
_LEAST_SAVING = 4096
MOST_PITCH = (1 << 31) - 1

_remembered = lru_cache(256)
"""For a small call, working out the same answers again would take longer than the copies."""


class Window(NamedTuple):
    """What one copy can reach: `rows` stretches of `width` bytes, `pitch` apart. On the host they are packed."""

    start: int
    width: int
    rows: int = 1
    pitch: int = 0


def volume(box: Box | None) -> int:
    return math.prod(map(len, box)) if box else 0


def hull(first: Box | None, second: Box | None) -> Box | None:
    if not first or not second or first == second:
        return first or second
    return tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(first, second, strict=True))


def overlap(first: Box, second: Box) -> Box | None:
    axes = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    return axes if all(axes) else None


def joined(first: Box, second: Box) -> Box | None:
    """Their union, if that is a box."""
    both = hull(first, second)
    return both if volume(both) == volume(first) + volume(second) - volume(overlap(first, second)) else None


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop) for axis in box)


def _with(box: Box, axis: int, subscripts: range) -> Box:
    return (*box[:axis], subscripts, *box[axis + 1 :])


def _first_long_axis(box: Box) -> int:
    return next((k for k, axis in enumerate(box) if len(axis) > 1), len(box) - 1)


class Packing(NamedTuple):
    """How an array lies on the device."""

    shape: tuple[int, ...]
    itemsize: int
    reversed: bool = False
    """Whether the axes are those of the user's array from last to first."""

    @staticmethod
    def of(buffer: Buffer, shape: Sequence[int], strides: Sequence[int]) -> Packing:
        """An axis along which the array is broadcast is stored once."""
        if buffer.layout == "A":
            shape = [extent if stride else min(extent, 1) for extent, stride in zip(shape, strides, strict=True)]
        backwards = buffer.layout == "F"
        return Packing(tuple(shape[::-1] if backwards else shape) or (1,), buffer.itemsize, backwards)

    @property
    @_remembered
    def whole(self) -> Box:
        return tuple(map(range, self.shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def strides(self) -> list[int]:
        return [math.prod(self.shape[k + 1 :]) * self.itemsize for k in range(len(self.shape))]

    @_remembered
    def box(self, *ends: int) -> Box | None:
        """From the start and the stop along each axis of the user's array."""
        axes = list(map(range, ends[::2], ends[1::2])) or [range(1)]
        if not all(axes):
            return None
        pairs = zip(axes[::-1] if self.reversed else axes, self.shape, strict=True)
        return tuple(axis if extent > 1 else range(1) for axis, extent in pairs)

    @_remembered
    def rounded(self, box: Box) -> Box:
        """The box to copy for the sake of `box`: everything, whole rows, or a part of each row.

        A narrower one has to save an eighth, as what it leaves out may be wanted later.
        """
        best = whole = self.whole
        if box == whole or self.size <= _LEAST_SAVING:
            return whole
        first = _first_long_axis(box)
        rows = (*box[: first + 1], *whole[first + 1 :])
        for other in (rows, *(_with(rows, axis, box[axis]) for axis in range(first + 1, len(box)))):
            if self._cost(other) < min(self._cost(best) * 7 // 8, self._cost(best) - _LEAST_SAVING):
                best = other
        return best

    def _cost(self, box: Box) -> int:
        window = self.window(box)
        return window.rows * (window.width + _ROW_BYTES) if window else self.size

    def around(self, box: Box) -> Iterator[Box]:
        """Boxes that make up the rest of the array."""
        rest = self.whole
        for k, (inside, extent) in enumerate(zip(box, self.shape, strict=True)):
            yield from (_with(rest, k, side) for side in (range(inside.start), range(inside.stop, extent)) if side)
            rest = _with(rest, k, inside)

    @_remembered
    def pieces(self, box: Box, most: int) -> tuple[tuple[Box, Window], ...]:
        """The box, cut into copies of at most `most` bytes."""
        return tuple(self._cut(box, most))

    def _cut(self, box: Box, most: int) -> Iterator[tuple[Box, Window]]:
        window, size = self.window(box), volume(box) * self.itemsize
        if window and size <= most:
            yield box, window
            return
        axis = _first_long_axis(box)
        step = max(most * len(box[axis]) // size, 1) if window else 1
        for k in range(0, len(box[axis]), step):
            yield from self._cut(_with(box, axis, box[axis][k : k + step]), most)

    def window(self, box: Box) -> Window | None:
        """None if the box takes more than one copy."""
        start, width, rows, pitch = 0, self.itemsize, 1, 0
        for axis, stride in zip(box[::-1], self.strides[::-1], strict=True):
            start += axis.start * stride
            if len(axis) == 1:
                continue
            if rows == 1 and stride == width:
                width *= len(axis)
            elif rows == 1 and stride <= MOST_PITCH:
                rows, pitch = len(axis), stride
            elif stride == rows * pitch:
                rows *= len(axis)
            else:
                return None
        return Window(start, width, rows, pitch)

    def first_upload(self, needed: Box | None, changed: Box | None, lasting: bool) -> Box | None:
        """What to copy in for the first region that uses the array.

        If the array is to stay for later regions, all that the device then holds has to be one rounded box.
        """
        if lasting and changed and (needed or self.rounded(changed) != changed):
            needed = hull(needed, changed)
        return needed and self.rounded(needed)
