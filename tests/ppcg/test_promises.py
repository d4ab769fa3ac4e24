"""With `parallel=True`, a `prange` promises that its iterations are independent."""

import numpy as np
import pytest
from numba import prange

from tests.support.compare import Pair, described, floats, integers, offloads

ORDER = np.random.default_rng(0).permutation(300)


def relax_in_order(order, x, u):
    for i in prange(len(order)):
        u[order[i]] = np.sqrt(abs(u[order[i]])) + x[i]


@pytest.mark.parametrize("target", ["emulate", "cpu"])
def test_the_promise_is_taken(target):
    arguments = ORDER, floats(300), floats(300, seed=1)
    pair = offloads(relax_in_order, target, *arguments, parallel=True)
    assert "`prange` promises that its iterations do not meet in `u`" in described(pair, *arguments)


def test_without_the_option_it_is_a_range():
    Pair(relax_in_order, "emulate").falls_back(ORDER // 2, floats(300), floats(300), because="comes from the data")


def test_reductions_and_histograms_stay_what_they_are():
    def tally(keys, rows, counts, order, out):
        total, whole = 0, np.zeros(rows.shape[1], np.int64)
        for i in prange(len(keys)):
            if keys[i] > 0:
                whole += rows[i]
            counts[keys[i]] += 1
            out[order[i]] = abs(out[order[i]]) + 1
            total += keys[i]
        return total, whole

    arguments = integers(0, 5, 300), integers(0, 9, 300, 3), np.zeros(5, np.int64), ORDER, floats(300)
    offloads(tally, "emulate", *arguments, parallel=True)


@pytest.mark.filterwarnings("ignore::numba.NumbaPerformanceWarning")
def test_a_prange_that_numba_runs_in_order_promises_nothing():
    def checked(order, u):
        for i in prange(len(order)):
            if order[i] < 0:
                raise ValueError("negative")
            u[order[i]] = abs(u[order[i]]) + 1

    def inner(order, u):
        for b in prange(len(u)):
            for i in prange(len(order)):
                u[b, order[i]] = abs(u[b, order[i]]) + i

    Pair(checked, "emulate", parallel=True).falls_back(ORDER // 2, floats(300), because="comes from the data")
    pair = Pair(inner, "emulate", parallel=True).offloads(ORDER // 2, floats(3, 300))
    assert "the loop over `i` stays sequential" in described(pair, ORDER, floats(3, 300))
