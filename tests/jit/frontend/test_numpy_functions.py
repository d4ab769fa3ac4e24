"""NumPy's functions that make arrays, against numba's own."""

import numpy as np
import pytest
from numpy import inf, nan

from tests.support.compare import Pair, described, floats, integers


def test_linspace_has_numbas_ends():
    def spaced(start, stop, n):
        return np.linspace(start, stop, n) * 2, np.linspace(np.float32(0.1), 3 + 1j)

    pair = Pair(spaced, "cpu", exact=True)
    for stop, n in [(0.7, 23), (0.7, 1), (np.inf, 3), (-0.0, 2)]:
        pair.offloads(0.1, stop, n)


def test_differences_wrap_in_the_type_of_the_array():
    def bends(a):
        return np.diff(a, 2)

    Pair(bends, "cpu").offloads(integers(0, 256, 4, 9, dtype=np.uint8)).offloads(np.ones((4, 1), np.uint8))


def test_joins():
    def joins(a, b, v):
        return np.concatenate((a, b), axis=-1), np.dstack((a, b)), np.column_stack((v, a)), np.stack((v, v), 1)

    pair = Pair(joins, "cpu").offloads(floats(3, 4), integers(0, 9, 3, 4), floats(3))
    pair.falls_back(floats(3, 4), integers(0, 9, 2, 4), floats(3), because="raises")


def test_diagonals_and_triangles():
    def shapes(a, k):
        return np.diag(a, k), np.diag(a[0], k), np.eye(3, 5, k), np.tril(a.T, k)

    pair = Pair(shapes, "cpu")
    for k in (1, -2, 7):
        pair.offloads(floats(3, 4), k)


def test_roll_and_repeat_go_through_the_flattened_array():
    def moved(a, k):
        return np.roll(a, k), np.repeat(a, k + 2)

    pair = Pair(moved, "cpu")
    for k in (5, -2):
        pair.offloads(floats(3, 4), k)
    pair.agrees(floats(3, 4), -3)


def test_extremes_keep_numbas_zeros_and_nans():
    def extremes(a):
        return np.ptp(a), np.nanmin(a), np.nanmax(a)

    pair = Pair(extremes, "emulate", exact=True)
    for values in (floats(300), [nan, 0.0, -0.0, nan], [-0.0, 0.0], [nan], [nan, inf]):
        pair.offloads(np.array(values))


def test_arange_with_a_step():
    def steps(start, stop, step):
        return np.arange(start, stop, step) * 2

    pair = Pair(steps, "cpu", exact=True).offloads(1.0, 1.3, 0.1).offloads(2.0, -1.0, -0.7)
    pair.falls_back(1.0, 2.0, 0.0, because="raises")


_POINTS = np.array([*np.linspace(-1.5, 1.5, 97), *floats(70), nan, inf, -inf, -0.0])


def test_interp_has_numbas_bits(device):
    def resample(x, knots, values):
        return np.interp(x, knots, values)

    pair = Pair(resample, device, exact=True)
    for knots in (np.linspace(-1, 1, 17), np.sort(floats(40)), [-inf, -1, 0, 0, 0.5, inf], [0.25]):
        pair.offloads(_POINTS, np.array(knots), floats(len(knots)))
    pair.offloads(_POINTS, np.array([-1.0, 0, 1, 1.25]), np.array([inf, inf, 1, -inf]))
    pair.falls_back(_POINTS, floats(9), floats(9), because="the data")
    pair.falls_back(_POINTS, np.arange(9000.0), floats(9000), because="more knots than values")


def test_interp_of_one_number_needs_no_order():
    def resample(x, knots, values):
        for i in range(len(x)):
            x[i] = np.interp(x[i], knots, values)

    pair = Pair(resample, "cpu", exact=True)
    for count in (1, 4, 5, 10, 11, 30):
        pair.offloads(_POINTS, np.linspace(-1, 1, count) + floats(count) / 3, floats(count))


def test_digitize_at_the_edges():
    def bins(x, edges, right):
        return np.digitize(x, edges, right)

    pair, edges = Pair(bins, "cpu"), np.array([-1, -0.5, 0, 0, 1.5])
    for right in (False, True):
        pair.offloads(_POINTS, edges, right).offloads(_POINTS, edges[::-1].copy(), right)
    pair.falls_back(_POINTS, floats(9), False, because="the data")


def test_histograms_at_the_edges():
    def histograms(x, edges):
        return np.histogram(x, 12, (-1.5, 1.5)), np.histogram(x[:-3]), np.histogram(x, edges)[0]

    pair = Pair(histograms, "emulate", exact=True)
    pair.offloads(_POINTS, np.array([-1, -0.5, 0, 0, 1.5])).offloads(np.ones(9), np.ones(1))


def test_bincount_is_two_regions(device):
    def counts(channel, weight, least):
        return np.argmax(np.bincount(channel)), np.bincount(channel, weight, minlength=least)

    pair, channel = Pair(counts, device), integers(0, 9, 50, dtype=np.int16)
    for least in (0, 30):
        stats = pair.agrees(channel, floats(50), least)
        assert (stats.calls, stats.fallbacks) == ({device: 1}, {})
    assert not pair.jitted.explain(channel, floats(50), 0).rejections
    for args in [(channel - 1, floats(50), 0), (channel, floats(49), 0), (channel, floats(50), -1)]:
        pair.agrees(*args)


def test_convolutions_with_either_argument_the_longer():
    def sums(a, b):
        return np.convolve(a, b), np.correlate(a, b, "same")

    Pair(sums, "cpu").offloads(floats(20), floats(4)).offloads(floats(4), floats(21))


def test_complex_powers():
    def powers(z, w):
        return z**w

    pair, z = Pair(powers, "cpu", exact=True), np.array([0, 1, -2, inf, *(floats(9) + 1j * floats(9, seed=1))])
    for w in (1.5 - 2j, 3, 2, 0, -1):
        pair.offloads(z, complex(w))


def _batch(n):
    """Their greatest elements lie off the diagonal."""
    return floats(7, n, n) + 4 * np.eye(n)[::-1]


def test_small_systems(device):
    def solve_each(a, b, volume):
        for e in range(len(a)):
            b[e] = np.linalg.solve(a[e], b[e])
            volume[e] = np.linalg.det(a[e])

    pair = Pair(solve_each, device)
    for n in (1, 3, 4, 6):
        pair.offloads(_batch(n), floats(7, n), np.zeros(7))
    pair.falls_back(_batch(40), floats(7, 40), np.zeros(7), because="LAPACK")
    for last in (np.arange(9.0).reshape(3, 3) / 10, np.zeros((3, 3)), np.diag([1, inf, 1]), np.diag([1, 1, nan])):
        pair.falls_back(np.array([*_batch(3), last]), floats(8, 3), np.zeros(8), because="the data")


def test_inverses_and_cholesky_factors():
    def factorise(a, out):
        for e in range(len(a)):
            out[e] = np.linalg.inv(np.linalg.cholesky(a[e]))

    pair = Pair(factorise, "cpu")
    for n in (2, 5):
        pair.offloads(floats(7, n, n) + n * np.eye(n), np.zeros((7, n, n)))
    pair.falls_back(_batch(2), np.zeros((7, 2, 2)), because="the data")


@pytest.mark.parametrize(("exact", "reason"), [(False, "no loop around this matrix is parallel"), (True, "`exact`")])
def test_a_sequence_of_systems_stays_with_lapack(exact, reason):
    def iterate(a, x):
        for _ in range(3):
            x[:] = np.linalg.solve(a, x)

    assert reason in described(Pair(iterate, "cpu", exact=exact), _batch(3)[0], floats(3))


def test_sums_of_sums_in_a_loop_need_no_array_between():
    def filtered(x, w, out):
        for i in range(out.shape[1]):
            out[:, i] = np.sum((x[:, i : i + len(w), :, None] * w).sum(axis=2), axis=1)

    arguments = floats(3, 9, 4), floats(2, 4, 5), np.zeros((3, 8, 5))
    pair = Pair(filtered, "cpu").offloads(*arguments)
    assert "temporary_2" not in pair.jitted.inspect_schedule(*arguments)


def test_covariance():
    def covariance(a):
        return np.cov(a, rowvar=False)

    Pair(covariance, "cpu").offloads(floats(9, 3)).falls_back(floats(1, 3), because="raises")
