"""NumPy's broadcasting: the loops that a call of a ufunc stands for."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..scop.rejection import Unsupported
from .nests import Axis
from .operands import Form, Misfit

Shape = tuple[int, ...]
Cores = tuple[tuple[str, ...], ...]
"""For each operand, the names of its core dimensions, which the function gets whole."""


class Broadcast:
    """Of some operands. An output that is to be made has no shape."""

    def __init__(self, cores: Cores, shapes: Sequence[Shape | None], places: Sequence[Shape] | None = None) -> None:
        """`places` has the positions of each operand's core axes, which are its last ones by default."""
        self._cores, self._shapes = cores, shapes
        self._places = places or [tuple(range(-len(core), 0)) for core in cores]
        self.extents: dict[Axis, int] = {}
        """Of each loop and each core dimension."""
        parts = []
        for k, shape in enumerate(shapes):
            if shape is not None:
                named = self._core_axes(k, len(shape))
                parts.append(tuple(extent for axis, extent in enumerate(shape) if axis not in named))
                for axis, name in named.items():
                    if self.extents.setdefault(name, shape[axis]) != shape[axis]:
                        raise Misfit(f"the operands differ in the core dimension `{name}`")
        try:
            self.loops: Shape = np.broadcast_shapes(*parts)
        except ValueError:
            raise Misfit("the operands cannot be broadcast together") from None
        self.extents.update(enumerate(self.loops))

    def _core_axes(self, operand: int, rank: int) -> dict[int, str]:
        named = dict(zip(normalised(self._places[operand], rank), self._cores[operand], strict=True))
        if list(named) != sorted(named):
            raise Unsupported("`axes=` exchanges core dimensions")
        return named

    def axes(self, operand: int) -> tuple[Axis, ...]:
        shape, core = self._shapes[operand], self._cores[operand]
        rank = len(self.loops) + len(core) if shape is None else len(shape)
        named, loops = self._core_axes(operand, rank), iter(range(len(self.loops) + len(core) - rank, len(self.loops)))
        axes = [named[axis] if axis in named else next(loops) for axis in range(rank)]
        return tuple(axis if not shape or shape[k] == self.extents[axis] else None for k, axis in enumerate(axes))


@lru_cache(1024)
def size_of(cores: Cores, shapes: tuple[Shape, ...]) -> int:
    """A measure of a call's work: one step for each combination of subscripts. It is 0 if the shapes do not fit."""
    try:
        return math.prod(Broadcast(cores, shapes[: len(cores)]).extents.values())
    except Misfit:
        return 0


def normalised(axes: Sequence[Any], rank: int) -> Shape:
    if not all(type(axis) is not bool and isinstance(axis, int | np.integer) and -rank <= axis < rank for axis in axes):
        raise Misfit("an operand does not have an axis that the call needs")
    if len(set(positions := [int(axis) % rank for axis in axes])) < len(positions):
        raise Misfit("an axis is named twice")
    return tuple(positions)


def core_places(cores: Cores, inputs: int, keywords: Mapping[str, Any]) -> list[Shape] | None:
    """What `axis=` or `axes=` says."""
    if "axis" in keywords:
        if "axes" in keywords or len({name for core in cores for name in core}) != 1 or max(map(len, cores)) != 1:
            raise Misfit("`axis=` takes a layout with one core dimension")
        return [(keywords["axis"],) * len(core) for core in cores]
    if "axes" not in keywords:
        return None
    if type(given := keywords["axes"]) is tuple and any(cores):
        places = [each if type(each) is tuple else (each,) for each in given]
        places += [()] * (len(cores) - inputs if len(places) == inputs else 0)
        if list(map(len, places)) == list(map(len, cores)):
            return places
    raise Misfit("`axes=` does not fit the layout")


def loop_order(loops: Shape, operands: Sequence[tuple[Form, Sequence[Axis]]], order: Any) -> Shape:
    """From the outermost on, as NumPy's iterator sorts them by the operands' strides, and lays out its outputs."""
    samples = []
    for form, axes in operands:
        strides = dict(zip(axes, form.strides, strict=True))
        shape = [2 if loop in strides and extent > 1 else 1 for loop, extent in enumerate(loops)]
        samples.append(as_strided(np.empty(1, "u1"), shape, [strides.get(loop, 0) for loop in range(len(loops))]))
    try:
        iterator = np.nditer([*samples, None], op_dtypes=["u1"] * (len(samples) + 1), order=order)  # it reads nothing
    except (TypeError, ValueError):
        raise Misfit("`order` is none of NumPy's") from None
    steps = iterator.operands[-1].strides
    return tuple(sorted(range(len(steps)), key=lambda loop: -steps[loop]))
