"""Compiled functions that programs call."""

import numba
import numpy as np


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


_HELPERS = blend, put, fill_row, fill_row_on_host, on_host, last_on_host
NAMES = {each.__name__: each for each in (numba, *_HELPERS)} | {"LIMIT": 50}
