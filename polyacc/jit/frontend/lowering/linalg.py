"""`np.linalg` for each of many small matrices, where a call of LAPACK would cost more than its arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba.core import cgutils, types

from ....scop.rejection import LARGE_MATRIX
from . import factorisations
from .arrays import ArrayCall, lowers
from .joining import with_new_axis
from .markers import Int
from .staged import Matrix, Registers, Scratch
from .values import Elements, Lazy, View

_IN_REGISTERS = 4
"""Up to this order a matrix is padded to it and the loops are unrolled. That covers geometry in space."""
_LARGEST = 12
"""Beyond this order LAPACK is faster."""


def _square(call: ArrayCall) -> Elements:
    markers, array = call.markers, call.elements(0)
    if markers.exact:
        raise markers.unsupported(f"numba's `{call.name}` rounds as LAPACK does, and `exact` is set")
    if not markers.in_loop:
        raise markers.unsupported(f"numba hands one `{call.name}` to LAPACK")
    markers.trap_if(~array.shape[0].equals(array.shape[1]))
    return array


def _by_size(call: ArrayCall, extents: Sequence[Int], work: Callable[[Callable[..., Matrix]], None]) -> None:
    """Do `work` in registers or in scratch arrays. It is given what copies an array to there."""
    markers, largest = call.markers, extents[0]
    for extent in extents[1:]:
        largest = (extent > largest).choose(extent, largest)
    markers.decline_if(largest > _LARGEST, LARGE_MATRIX)
    small = (largest <= _IN_REGISTERS).usually(f"a matrix has more than {_IN_REGISTERS} rows or columns")
    with markers.builder.if_else(small.value) as (unrolled, looping):
        with unrolled:
            work(lambda array: Registers(call.scalars, array, _IN_REGISTERS))
        with looping:
            work(lambda array: Scratch(call.scalars, array))


def _new_result(call: ArrayCall, shape: Sequence[Int]) -> View:
    return View.allocate(call.markers, call.target, call.result.dtype, shape, call.result.layout)


@lowers(np.linalg.solve, required=2)
def _solve(call: ArrayCall) -> View:
    matrix, given = _square(call), call.elements(1)
    call.markers.trap_if(~given.shape[0].equals(matrix.shape[0]))
    return _solved(call, matrix, given)


@lowers(np.linalg.inv)
def _inv(call: ArrayCall) -> View:
    matrix = _square(call)

    def element(position: Sequence[Int]) -> Any:
        return call.scalars.convert(position[0].equals(position[1]).value, types.boolean, matrix.dtype)

    return _solved(call, matrix, Lazy(call.markers, matrix.dtype, matrix.shape, element))


def _solved(call: ArrayCall, matrix: Elements, given: Elements) -> View:
    result = _new_result(call, given.shape)
    sides = given if len(given.shape) == 2 else with_new_axis(given, 1)

    def work(copy: Callable[..., Matrix]) -> None:
        factorisations.solve(copy(matrix), solutions := copy(sides))
        solutions.store(result if len(given.shape) == 2 else result.subscript([..., None], check_bounds=False))

    _by_size(call, given.shape, work)
    return result


@lowers(np.linalg.det)
def _det(call: ArrayCall) -> Any:
    matrix, builder = _square(call), call.markers.builder
    result = cgutils.alloca_once(builder, call.scalars.context.get_value_type(call.result))

    def work(copy: Callable[..., Matrix]) -> None:
        builder.store(factorisations.determinant(copy(matrix)).to(call.result).value, result)

    _by_size(call, matrix.shape[:1], work)
    return builder.load(result)


@lowers(np.linalg.cholesky)
def _cholesky(call: ArrayCall) -> View:
    matrix = _square(call)
    result = _new_result(call, matrix.shape)

    def work(copy: Callable[..., Matrix]) -> None:
        factorisations.cholesky(factor := copy(matrix))
        factor.store(result)

    _by_size(call, matrix.shape[:1], work)
    return result
