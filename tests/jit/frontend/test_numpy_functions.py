"""NumPy's functions that make arrays, against numba's own."""

import numpy as np

from tests.support.compare import Pair, floats, integers


def test_slopes_by_linspace_diff_and_concatenate():
    def slopes(y, out):
        x = np.linspace(0.0, 1.0, len(y))
        inner = np.diff(y) / np.diff(x)
        out[:] = np.concatenate((inner[:1], inner))

    pair = Pair(slopes, "emulate", exact=True)
    for n in (2, 37):
        pair.offloads(floats(n), np.zeros(n))
    pair.agrees(floats(1), np.zeros(0))


def test_linspace_has_numbas_ends():
    def spaced(start, stop, out, waves):
        out[:] = np.linspace(start, stop, len(out))
        waves[:] = np.linspace(np.float32(0.1), 3 + 1j)

    pair = Pair(spaced, "cpu", exact=True)
    for stop, n in [(0.7, 23), (0.7, 1), (np.inf, 3), (-0.0, 2)]:
        pair.offloads(0.1, stop, np.zeros(n), np.zeros(50, complex))


def test_differences_wrap_in_the_type_of_the_array():
    def bends(a, out):
        out[:] = np.diff(a, 2)

    Pair(bends, "cpu").offloads(integers(0, 256, 4, 9, dtype=np.uint8), np.zeros((4, 7)))


def test_joins():
    def joins(a, b, v, wide, tall, deep, last, columns):
        wide[:] = np.concatenate((a, b * 2), axis=-1) + np.hstack((b, a))
        tall[:] = np.vstack((a, b)) + np.vstack((v, v + 1))[:, :1].sum()
        deep[:] = np.dstack((a, b))
        last[:] = np.stack((a, b), 1)
        columns[:] = np.column_stack((v, a))

    pair = Pair(joins, "cpu")
    outs = [np.zeros(shape) for shape in [(3, 8), (6, 4), (3, 4, 2), (3, 2, 4), (3, 5)]]
    pair.offloads(floats(3, 4), integers(0, 9, 3, 4), floats(3), *outs)
    pair.falls_back(floats(3, 4), integers(0, 9, 2, 4), floats(3), *outs, because="raises")
