"""Gaussian elimination and Cholesky's method, in place on a `Matrix`.

Whether LAPACK finds a matrix singular depends on its rounding. So one that is nearly singular, or not finite, is left
to numba, which then raises or does not.
"""

from __future__ import annotations

import math

import numpy as np
from numba.core import types

from .staged import Index, Matrix, Number, Variable

_NOISE = {32: 2.0**-20, 64: 2.0**-40}
"""For each precision, the share of a column below which a pivot may be nothing but rounding errors."""
_RANGE = 1e290


def _is_significant(pivot: Number, scale: Number) -> Number:
    return pivot > scale * _NOISE[scale.type.bitwidth] + float(np.finfo(str(scale.type)).tiny)


def _column_sum(a: Matrix, column: Index) -> Number:
    total = Variable(a.number(0).real)
    for i in a.range(0, a.rows):
        total.value += a[i, column].magnitude
    return total.value


def _require_finite(a: Matrix) -> None:
    total = Variable(a.number(0).real)
    for j in a.range(0, a.columns):
        total.value += _column_sum(a, j)
    (total.value < math.inf).require()


def _eliminate(a: Matrix, *sides: Matrix) -> Number:
    """Make `a` upper triangular with partial pivoting, and return the sign of the permutation.

    Each row that beats the pivot so far is exchanged with it. That finds LAPACK's pivot with no subscript from data.
    """
    sign = Variable(a.number(1).real)
    for k in a.range(0, a.rows):
        for i in a.range(k + 1, a.rows):
            larger = a[i, k].magnitude > a[k, k].magnitude
            sign.value = larger.choose(-sign.value, sign.value)
            for m, first in [(a, k), *((side, 0) for side in sides)]:
                for j in a.range(first, m.columns):
                    m[k, j], m[i, j] = larger.choose(m[i, j], m[k, j]), larger.choose(m[k, j], m[i, j])
        inverse = a[k, k].equals(0).choose(a.number(0), a.number(1) / a[k, k])
        for i in a.range(k + 1, a.rows):
            factor = a[i, k] * inverse
            for m, first in [(a, k + 1), *((side, 0) for side in sides)]:
                for j in a.range(first, m.columns):
                    m[i, j] -= factor * m[k, j]
    return sign.value


def solve(a: Matrix, b: Matrix) -> None:
    """`b` becomes the solutions. A pivot is never significant in a column that is not finite."""
    given = a.copy()
    _require_finite(b)
    _eliminate(a, b)
    for count in a.range(0, a.rows):
        k = a.rows - 1 - count
        _is_significant(a[k, k].magnitude, _column_sum(given, k)).require()
        inverse = a.number(1) / a[k, k]
        for j in a.range(0, b.columns):
            b[k, j] *= inverse
            for i in a.range(0, k):
                b[i, j] -= a[i, k] * b[k, j]


def determinant(a: Matrix) -> Number:
    """numba adds logarithms, so it takes over if the product nears the end of the range of floats."""
    _require_finite(a)
    product = Variable(_eliminate(a).to(types.complex128 if a.number(0).is_complex else types.float64))
    for k in a.range(0, a.rows):
        vanishes = product.value.equals(0) | a[k, k].equals(0)
        product.value *= a[k, k]
        size = product.value.magnitude
        ((size < _RANGE) & (vanishes | (size > 1 / _RANGE))).require()
    return product.value + 0


def cholesky(a: Matrix) -> None:
    """From the lower triangle alone."""
    for j in a.range(0, a.rows):
        diagonal = a[j, j].real.magnitude
        for i in a.range(j, a.rows):
            for k in a.range(0, j):
                a[i, j] -= a[i, k] * a[j, k].conjugate
        _is_significant(a[j, j].real, diagonal).require()
        a[j, j] = root = a[j, j].real.sqrt()
        inverse = root.like(1) / root
        for i in a.range(j + 1, a.rows):
            a[i, j], a[j, i] = a[i, j] * inverse, a.number(0)
