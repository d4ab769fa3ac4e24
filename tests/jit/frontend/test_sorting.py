"""Sorting and selecting, against numba's own ties, zeros and NaNs."""

import itertools

import numpy as np
import pytest

from polyacc.jit.frontend.lowering.networks import _comparators
from tests.support.compare import Pair, floats, integers

LEFT_TO_NUMBA = "numba's own algorithm"


def awkward(*shape):
    """With ties, NaNs of both signs and infinities."""
    values = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, 1.5, -1.5, 5e-324])
    return np.where(floats(*shape) > 0, values[integers(0, len(values), *shape)], floats(*shape, seed=1))


@pytest.mark.parametrize("count", [1, 2, 3, 7, 8, 9, 13])
def test_a_network_sorts_every_sequence_of_bits(count):
    bits = np.array(list(itertools.product((0, 1), repeat=count)))
    for i, j in _comparators(count):
        bits[:, [i, j]] = np.sort(bits[:, [i, j]])
    assert (np.diff(bits) >= 0).all()


def test_rows_of_any_length_are_sorted_in_place():
    def rows(a):
        for i in range(len(a)):
            a[i].sort()

    pair = Pair(rows, "emulate", exact=True)
    for length in (1, 2, 37, 256, 257, 1030):
        pair.offloads(awkward(3, length))
    pair.falls_back(np.array([[0.0, -0.0] * 20] * 3), because=LEFT_TO_NUMBA)


def test_ties_are_where_numbas_quicksort_leaves_them():
    def rows(a, out):
        for i in range(len(a)):
            out[i] = np.argsort(a[i])

    pair = Pair(rows, "cpu", exact=True)
    for length in (15, 16, 100, 700):
        a = np.vstack([awkward(4, length), floats(1, length), np.resize([0.0, -0.0, 1], (1, length))])
        pair.offloads(a, np.zeros(a.shape, np.int64))


def test_partitions_are_numbas():
    def rows(a, k):
        return np.partition(a, k), np.argpartition(a, -k)

    pair, a = Pair(rows, "emulate"), integers(0, 9, 5, 30, dtype=np.uint8)
    pair.offloads(a, 0).offloads(a, 7).falls_back(a, 30, because="exception")


def test_a_window_is_selected_in_registers_unless_an_edge_cuts_it():
    def smooth(image, inner, edge):
        out = np.zeros(image.shape)
        for i in range(1, len(image) - edge):
            for j in range(1, inner):
                out[i, j] = np.median(image[i - 1 : i + 2, j - 1 : j + 2])
        return out

    pair, image = Pair(smooth, "emulate", exact=True), floats(9, 12, dtype=np.float32)
    pair.offloads(image, 11, 1)
    assert "for i2" not in pair.jitted.inspect_schedule(image, 11, 1)
    pair.offloads(image, 12, 0)
    image[4, 4] = np.nan
    pair.falls_back(image, 11, 1, because=LEFT_TO_NUMBA)


def test_percentiles_of_short_and_long_rows():
    def rows(a, q, out):
        for i in range(len(a)):
            out[i] = np.nanpercentile(a[i], q)

    pair = Pair(rows, "cpu", exact=True)
    for length, q in itertools.product((1, 2, 48, 300), (0.0, 12.5, 50.0, 100.0)):
        a = np.where(floats(5, length) > 0.5, np.nan, floats(5, length, seed=1).round(1) + 0.0)
        pair.offloads(a, q, np.zeros(5))
    pair.falls_back(a, 101.0, np.zeros(5), because="exception")


def test_whole_arrays(target):
    def summary(a):
        return np.argsort(a, kind="mergesort"), np.median(a)

    pair = Pair(summary, target)
    for size, low, high in ((1, 5, 6), (2048, -3, 3), (2049, -(2**62), 2**62), (5000, 10**9, 10**9 + 70000)):
        pair.offloads(integers(low, high, size))


def test_several_quantiles_of_a_matrix():
    def quartiles(a):
        return np.quantile(a, (0.25, 0.5, 1.0))

    pair = Pair(quartiles, "cpu", exact=True)
    pair.offloads(floats(30, 7, dtype=np.float32)).offloads(np.full((2, 2), np.nan, np.float32))
