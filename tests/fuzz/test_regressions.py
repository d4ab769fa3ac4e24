"""Programs that polyacc once got wrong, or needlessly left to numba.

Where the fault was to run a loop in parallel, the program has a second loop, so that kernels still run.
"""

import math

import numpy as np

from tests.support.compare import Pair, floats, integers


def agrees_with_kernels(function, target, *args, **options):
    assert Pair(function, target, **options).agrees(*args).calls == {target: 1}


def test_two_bins_read_before_either_is_written(target):
    """Where `p[i] == q[i]`, the second store undoes the first."""

    def count(bins, p, q):
        for k in range(len(bins)):
            bins[k] = 0
        for i in range(len(p)):
            bins[p[i]], bins[q[i]] = bins[p[i]] + 1, bins[q[i]] + 1

    agrees_with_kernels(count, target, np.ones(5, np.int64), integers(0, 5, 200), integers(0, 5, 200, seed=1))


def test_two_maxima_read_before_either_is_written(target):
    def latest(bins, p, q):
        for k in range(len(bins)):
            bins[k] = 0
        for i in range(len(p)):
            first, second = bins[p[i]], bins[q[i]]
            if i > first:
                bins[p[i]] = i
            if i - 7 > second:
                bins[q[i]] = i - 7

    agrees_with_kernels(latest, target, np.ones(5, np.int64), integers(0, 5, 200), integers(0, 5, 200))


def test_the_companion_of_a_maximum_may_be_the_same_cell(target):
    def best(a, out, k):
        for row in range(a.shape[0]):
            for i in range(a.shape[1]):
                if a[row, i] > out[row, 0]:
                    out[row, 0] = a[row, i]
                    out[row, k] = a[row, i] - 0.5

    pair = Pair(best, target)
    for k in (0, 1):
        pair.offloads(floats(20, 200), np.zeros((20, 2)), k)


def test_counting_records_is_no_reduction(target):
    def records(a):
        for i in range(len(a)):
            a[i] += i / 100
        best, count = -1.0, 0
        for i in range(len(a)):
            if a[i] > best:
                best = a[i]
                count += 1
        return best, count

    agrees_with_kernels(records, target, floats(500))


def test_a_wavefront_keeps_the_ties_of_an_argmax(target):
    def last_best(a):
        best, where = -9.0, 0
        for i in range(1, len(a)):
            for j in range(1, len(a)):
                a[i, j] = min(2.0, max(a[i - 1, j], a[i, j - 1]) - a[i, j])
                if a[i, j] >= best and (j < 20 or i < 10):
                    best, where = a[i, j], 100 * i + j
        return where

    Pair(last_best, target).offloads(integers(-3, 4, 70, 70).astype(float))


def test_a_wavefront_may_keep_a_total(device):
    def smith_waterman(x, y, h):
        best = 0
        for i in range(1, len(x) + 1):
            for j in range(1, len(y) + 1):
                score = max(0, h[i - 1, j - 1] + (2 if x[i - 1] == y[j - 1] else -1), h[i - 1, j] - 1, h[i, j - 1] - 1)
                h[i, j] = score
                best = max(best, score)
        return best

    Pair(smith_waterman, device).offloads(integers(0, 4, 70), integers(0, 4, 300), np.zeros((71, 301), np.int64))


def test_a_sequential_inner_loop_is_not_a_launch_a_step(device):
    def decrement_and_sum(counts, a):
        total = 0.0
        for i in range(a.shape[0]):
            for j in range(a.shape[1]):
                counts[i, j] -= 1
            for j in range(a.shape[1]):
                total -= a[i, j]
        return total

    args = integers(0, 9, 5, 40), floats(5, 40)
    pair = Pair(decrement_and_sum, device, exact=True)
    assert pair.agrees(*args).calls == {device: 1}
    assert len(pair.jitted.explain(*args).kernels) == 1


def test_a_carried_scalar_is_called_by_its_name():
    def smooth(a, b):
        level = 0.0
        for i in range(len(a)):
            level = level * level + a[i]
            b[i] = level

    Pair(smooth, "cpu").falls_back(floats(9), floats(9), because="the value of `level`")


def test_gcd_counts_trailing_zeros(target):
    def divisors(a, b, out):
        for i in range(len(a)):
            out[i] = math.gcd(a[i], b[i])

    Pair(divisors, target).offloads(integers(-50, 50, 300), integers(-50, 50, 300, seed=1), np.zeros(300, np.int64))


def test_an_element_of_a_temporary_is_the_result(target):
    def last_double(a):
        return (2 * a)[-1]

    agrees_with_kernels(last_double, target, floats(30))


def test_a_scan_keeps_the_order_of_tiles(target):
    def digest(a, out):
        for left in range(0, a.shape[1], 8):
            for i in range(len(a)):
                for j in range(left, min(left + 8, a.shape[1])):
                    out[0] = out[0] * 3 + a[i, j]

    agrees_with_kernels(digest, target, integers(0, 9, 5, 20), np.zeros(1, np.int64))
