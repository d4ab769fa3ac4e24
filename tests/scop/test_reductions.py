"""Reductions, written as loops and as calls."""

import numpy as np
import pytest

from tests.support.compare import Pair, floats, integers, offloads


def with_nans(array, *places):
    array.flat[list(places)] = np.nan
    return array


def test_arithmetic_and_logical_operators(target):
    def summarise(a):
        total, product, bits, parity, everywhere, anywhere = 0, 1, 0, 0, True, False
        for value in a:
            total -= value
            product *= value | 1
            bits |= 1 << value
            parity ^= value
            everywhere = everywhere and value < 30
            anywhere |= value == 7
        return total, product, bits, parity, everywhere, anywhere

    offloads(summarise, target, integers(0, 31, 900)).offloads(integers(0, 5, 0))


def test_the_position_of_the_least_keeps_ties_and_nans(target):
    def lowest(a):
        best, row, column = np.inf, -1, -1
        for i in range(a.shape[0]):
            for j in range(a.shape[1]):
                if a[i, j] < best:
                    best, row, column = a[i, j], i, j
        return best, row, column

    tied = integers(0, 4, 30, 40).astype(float)
    offloads(lowest, target, tied).offloads(with_nans(tied, 0, 77)).offloads(np.full((3, 3), np.nan))


def test_histograms(device):
    def bin_up(x, weights, counts, sums):
        for i in range(len(x)):
            k = int((x[i] + 1) * 4)
            counts[k] += 1
            sums[k] += weights[i]

    offloads(bin_up, device, floats(900), floats(900, seed=1), np.zeros(8, np.int32), np.zeros(8), tolerance=2000)


def test_a_reduction_that_is_returned(target):
    def error(a, b):
        return np.sqrt(np.mean((a - b) ** 2)), np.abs(a - b).max()

    offloads(error, target, floats(30, 41), floats(41))


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.bool_])
def test_numpy_reductions_have_numbas_types_and_bits(device, dtype):
    def describe(a, out):
        for i in range(len(a)):
            row = a[i]
            out[i, 0] = row.sum()
            out[i, 1] = row[:4].prod()
            out[i, 2] = row.mean()
            out[i, 3] = np.var(row)
            out[i, 4] = row.std()
            out[i, 5] = row.any() + 2 * np.all(row) + 4 * np.count_nonzero(row)

    offloads(describe, device, (integers(0, 9, 33, 13) * 1.7).astype(dtype), floats(33, 6), exact=True)


def test_numpy_and_the_builtins_differ_on_nan(device):
    def extremes(a, out):
        for i in range(len(a)):
            out[i, 0], out[i, 1] = a[i].min(), np.argmax(a[i])
            out[i, 2], out[i, 3], out[i, 4] = min(a[i]), max(a[i, 1:]), sum(a[i])

    a = with_nans(floats(33, 8), 0, 9, 19, 21, 39)
    offloads(extremes, device, a, floats(33, 5), exact=True).agrees(floats(33, 1), floats(33, 5))


def test_along_an_axis(target):
    def centre(a, places):
        a -= a.sum(axis=0) / len(a)
        places[:] = np.argmin(a, 1) + np.sum(a > 0, axis=-1)

    offloads(centre, target, floats(37, 21), np.zeros(37, int), exact=True)


def test_exact_sums_follow_the_order_in_memory(device):
    def totals(a, out):
        for i in range(len(out)):
            out[i] = (a * i).sum() + a.mean() + a.T.sum()

    offloads(totals, device, np.asfortranarray(floats(9, 14)), floats(40), exact=True)


def test_exact_leaves_to_numba_what_has_no_known_order(device):
    def totals(a, out):
        for i in range(len(a)):
            out[i] = a[i].sum()
        for i in range(len(a)):
            out[i] += np.dot(a[i, 0].copy(), a[i, 1].copy())

    pytest.importorskip("scipy")
    a = floats(20, 30, 40).transpose(0, 2, 1)
    Pair(totals, device, exact=True).falls_back(a, floats(20), because="strides").falls_back(
        a, floats(20), because="BLAS"
    )


def test_a_norm_whose_squares_leave_the_range(device):
    def distances(a, out):
        for i in range(len(a)):
            for j in range(len(a)):
                out[i, j] = np.linalg.norm(a[i] - a[j])

    pytest.importorskip("scipy")
    pair = offloads(distances, device, floats(20, 3), floats(20, 20))
    for scale in (1e200, 1e-200):
        assert pair.agrees(scale * floats(20, 3), floats(20, 20)).calls == {"numba": 1}
