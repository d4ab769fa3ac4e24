"""Products and norms, which numba hands to BLAS."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba.core import types

from .arrays import ArrayCall, elementwise, lowers
from .markers import Int
from .reductions import fold
from .values import Lazy


def _refuse_blas_if_exact(call: ArrayCall) -> None:
    if call.markers.exact:
        raise call.markers.unsupported(
            f"numba's `{call.name}` adds in the order of BLAS, and `exact` is set. A loop would be offloaded"
        )


@lowers("dot", required=2)
def dot(call: ArrayCall) -> Any:
    _refuse_blas_if_exact(call)
    scalars, left, right = call.scalars, call.elements(0), call.elements(1)
    rows, columns, dtype = left.shape[:-1], right.shape[1:], left.dtype
    scalars.markers.blas_lines.add(scalars.markers.line)
    if rows and columns:
        left, right = left.view(), right.view()
    scalars.markers.trap_if(~left.shape[-1].equals(right.shape[0]))

    def entry(outer: Sequence[Int]) -> Any:
        def term(k: Sequence[Int]) -> Any:
            factors = left.read([*outer[: len(rows)], *k]), right.read([*k, *outer[len(rows) :]])
            return scalars.apply(operator.mul, [(factor, dtype) for factor in factors])[0]

        return fold(scalars, "sum", dtype, Lazy(scalars.markers, dtype, right.shape[:1], term))

    if not rows and not columns:
        return entry([])
    return Lazy(scalars.markers, dtype, rows + columns, entry, [left, right]).view(call.target)


@lowers(np.linalg.norm)
def _norm(call: ArrayCall) -> Any:
    """The Euclidean norm. BLAS scales the elements, so numba takes over where squares overflow or all underflow."""
    _refuse_blas_if_exact(call)
    scalars, array, double = call.scalars, call.elements(0), types.float64
    markers, builder = scalars.markers, scalars.builder
    if not isinstance(array.dtype, types.Float):
        raise call.refusal()
    squares = elementwise(
        scalars, double, [array], lambda item: scalars.apply(operator.mul, [(scalars.cast(item, double), double)] * 2)
    )
    total, nonzero = fold(scalars, "sum", double, squares), fold(scalars, "any", types.boolean, array)
    large = markers.int(builder.fcmp_unordered(">", total, total.type(1e300)))
    small = markers.int(builder.fcmp_ordered("<", total, total.type(1e-280)))
    markers.trap_if(large | (small & markers.int(nonzero)))
    return scalars.cast(scalars.apply(math.sqrt, [(total, double)]), call.result)
