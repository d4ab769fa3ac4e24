"""Compiled functions that programs call."""

import random

import numba
import numpy as np

import polyacc


@numba.njit
def blend(a, b):
    return a * b - a if a > b else a + b


@numba.njit
def put(array, position, value):
    array[position] += value


@numba.njit
def fill_row(matrix, row, source, count):
    for k in range(count):
        matrix[row, k] = blend(matrix[row, k], source[k])


@numba.njit
def fill_row_on_host(matrix, row, source, count):
    """No region can hold it, so the loop around it is left to numba's threads."""
    matrix[row, :count] = np.sort(source[:count]) + len(str(row))


@numba.njit
def on_host(value):
    """No region draws random numbers."""
    np.random.random()
    return value


@numba.njit
def last_on_host(matrix):
    np.random.random()
    return matrix[-1, -1]


@numba.njit
def added(i, first, *rows):
    for row in rows:
        first += row[i]
    return first


@numba.njit
def weight(weights, i):
    return 1.0 if weights is None else weights[i]


@numba.vectorize
def shrunk(x, level):
    return np.sign(x) * max(abs(x) - level, 0.0)


@polyacc.vectorize(["f4(f4, f4)", "f8(f8, f8)"])
def quotient(x, y):
    return x / y if x > 0 else x // y


@numba.guvectorize("(n),()->(n),()")
def scaled_row(row, factor, out, last):
    for k in range(len(row)):
        out[k] = row[k] / factor
        last[0] = out[k] - last[0]


@numba.stencil
def cross(v):
    return max(v[0, 0], v[-1, 0], v[0, 2]) - v[1, 0]


@polyacc.stencil(neighborhood=((-1, 1), (-1, 1)), cval=2.0, standard_indexing=["weights"])
def slanted(v, w, weights):
    total = 0.0
    for k in range(-1, 2):
        total += weights[k] * v[k, k] - w[0, k]
    return total


_HELPERS = blend, put, fill_row, fill_row_on_host, on_host, last_on_host, added, weight, shrunk, quotient, scaled_row
NAMES = {each.__name__: each for each in (numba, random, *_HELPERS)} | {"LIMIT": 50, "cross": cross, "slanted": slanted}
