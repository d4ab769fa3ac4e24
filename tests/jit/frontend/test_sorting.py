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
    for length in (1, 2, 37, 200, 201, 1030):
        pair.offloads(awkward(3, length))
    pair.falls_back(np.array([[0.0, -0.0] * 20] * 3), because=LEFT_TO_NUMBA)


def test_ties_are_where_numbas_quicksort_leaves_them():
    def rows(a, out):
        for i in range(len(a)):
            out[i] = np.argsort(a[i])

    pair = Pair(rows, "cpu", exact=True)
    for length in (15, 16, 100):
        a = np.vstack([awkward(4, length), floats(1, length), np.resize([0.0, -0.0, 1], (1, length))])
        pair.offloads(a, np.zeros(a.shape, np.int64))


def test_partitions_are_numbas():
    def rows(a, k):
        return np.argpartition(a, k)

    pair, a = Pair(rows, "cpu"), awkward(5, 30)
    pair.offloads(a, 0).offloads(a, -7).falls_back(a, 30, because="exception")


def test_a_window_is_selected_in_registers_unless_an_edge_cuts_it():
    def smooth(image, inner, edge):
        out = np.zeros(image.shape)
        for i in range(1, len(image) - edge):
            for j in range(1, inner):
                out[i, j] = np.median(image[i - 1 : i + 2, j - 1 : j + 2])
        return out

    pair, image = Pair(smooth, "emulate", exact=True), floats(9, 12)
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


def test_a_whole_array_gets_a_pass_for_each_digit_that_differs(device):
    def order(a):
        return np.argsort(a)

    pair = Pair(order, device)
    for a in (np.ones(1), awkward(15), 1 + np.arange(2048)[::-1] * 2.0**-52, floats(2049)):
        pair.offloads(a)
    pair.falls_back(awkward(99), because=LEFT_TO_NUMBA)


def test_the_last_few_ranks_need_no_sort():
    def best(a, k, out):
        for i in range(len(a)):
            out[i] = np.sort(a[i])[-k:]

    Pair(best, "cpu").offloads(awkward(9, 40), 4, np.zeros((9, 4)))
