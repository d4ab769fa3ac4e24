"""Programs on which polyacc once differed from numba.

Where the fault was to run a loop in parallel, the program has a second loop, so that kernels still run.
"""

import numpy as np

from tests.compare import Pair, floats, integers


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
