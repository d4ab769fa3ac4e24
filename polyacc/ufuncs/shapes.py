"""NumPy's broadcasting: the loops that a call of a ufunc stands for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .operands import Form, Misfit

Shape = tuple[int, ...]
Cores = tuple[tuple[str, ...], ...]
"""For each operand, the names of its core axes, which the function gets whole. The others are its loop axes."""


@dataclass(frozen=True)
class Extents:
    loops: Shape
    cores: dict[str, int]

    @property
    def size(self) -> int:
        """A measure of the work: one step for each combination of subscripts."""
        return math.prod(self.loops) * math.prod(self.cores.values())


def loop_part(shape: Shape, core: Sequence[str]) -> Shape:
    return shape[: len(shape) - len(core)]


def extents_of(cores: Cores, shapes: Sequence[Shape | None]) -> Extents:
    """An output that is to be made has no shape."""
    named: dict[str, int] = {}
    given = [(shape, core) for shape, core in zip(shapes, cores, strict=False) if shape is not None]
    for shape, core in given:
        if len(shape) < len(core):
            raise Misfit("an operand has too few dimensions")
        for name, extent in zip(reversed(core), reversed(shape), strict=False):
            if named.setdefault(name, extent) != extent:
                raise Misfit(f"the operands differ in the core dimension `{name}`")
    try:
        return Extents(np.broadcast_shapes(*(loop_part(*each) for each in given)), named)
    except ValueError:
        raise Misfit("the operands cannot be broadcast together") from None


@lru_cache(1024)
def size_of(cores: Cores, shapes: tuple[Shape, ...]) -> int:
    """0 if the shapes do not fit."""
    try:
        return extents_of(cores, shapes).size
    except Misfit:
        return 0


def loop_order(cores: Cores, forms: Sequence[Form | None], order: Any) -> Shape:
    """The loop axes from the outermost on, as NumPy's iterator sorts them by their strides and lays out its outputs."""
    samples = [
        as_strided(np.empty(1, "u1"), [min(n, 2) or 1 for n in shape], form.strides[: len(shape)])
        for form, core in zip(forms, cores, strict=True)
        if form
        for shape in [loop_part(form.shape, core)]
    ]
    try:
        iterator = np.nditer([*samples, None], op_dtypes=["u1"] * (len(samples) + 1), order=order)  # it reads nothing
    except (TypeError, ValueError):
        raise Misfit("`order` is none of NumPy's") from None
    strides = iterator.operands[-1].strides
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))
