"""NumPy's functions whose every element is a formula of its position, so that they need no memory of their own."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba.core import types

from .arrays import ArrayCall, elementwise, lowers
from .markers import Int
from .scalars import ScalarLowering
from .values import Elements, Lazy, Typed

_HIGHEST_DIFFERENCE = 4
"""Each order doubles the reads in an element's formula."""


def evenly_spaced(scalars: ScalarLowering, start: Typed, stop: Typed, count: Int, dtype: Any) -> Lazy:
    markers, builder = scalars.markers, scalars.builder
    markers.trap_if(count < 0)
    one = scalars.context.get_constant(types.float64, 1.0), types.float64
    start, stop = (scalars.apply(operator.mul, [end, one]) for end in (start, stop))
    step = scalars.apply(np.divide, [scalars.apply(operator.sub, [stop, start]), ((count - 1).value, types.int64)])

    def element(position: Sequence[Int]) -> Any:
        inner = scalars.apply(
            operator.add, [start, scalars.apply(operator.mul, [(position[0].value, types.int64), step])]
        )
        last = builder.select((count > 1).value, scalars.cast(stop, dtype), scalars.cast(start, dtype))
        return builder.select((position[0] < count - 1).value, scalars.cast(inner, dtype), last)

    return Lazy(markers, dtype, [count], element)


@lowers("linspace", required=2, optional=["num"])
def _linspace(call: ArrayCall) -> Elements:
    return evenly_spaced(call.scalars, call.args[0], call.args[1], call.integer(2, "num", 50), call.result.dtype)


def _differences(scalars: ScalarLowering, array: Elements) -> Lazy:
    *outer, length = array.shape

    def element(position: Sequence[Int]) -> Any:
        pair = [(array.read([*position[:-1], position[-1] + k]), array.dtype) for k in (1, 0)]
        return scalars.cast(scalars.apply(operator.sub, pair), array.dtype)

    shorter = (length > 0).usually("`diff` is given an empty array").choose(length - 1, 0)
    return Lazy(scalars.markers, array.dtype, [*outer, shorter], element, [array])


@lowers("diff", optional=["n"])
def _diff(call: ArrayCall) -> Elements:
    """numba reshapes its argument to a matrix, which fails for a Fortran-ordered array of more axes."""
    array, order = call.elements(0), call.constant(call.optional(1, "n"), 1)
    if not 0 <= order <= _HIGHEST_DIFFERENCE or (call.args[0][1].layout == "F" and len(array.shape) > 2):
        raise call.refusal()
    for _ in range(order):
        array = _differences(call.scalars, array)
    return elementwise(call.scalars, call.result.dtype, [array], lambda item: item)
