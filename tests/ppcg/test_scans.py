"""Scans and filters: loops that depend on earlier iterations only through running values."""

import numba
import numpy as np
import pytest

from tests.support.compare import Pair, described, floats, integers

LONG = 70_001
"""Enough for several tasks on the CPU."""


def sizes(target):
    """Around the edge of a tile on a device."""
    return (1, 2, LONG) if target == "cpu" else (1, 1792, 4000)


def with_nans(n):
    return np.where(floats(n, seed=1) > 0.5, np.nan, floats(n))


def running_total(x):
    out, total = np.empty_like(x), 0.0
    for i in range(len(x)):
        total += x[i]
        out[i] = total
    return out, total


def in_place(counts):
    for i in range(1, len(counts)):
        counts[i] += counts[i - 1]


def backwards(x):
    y = np.zeros(len(x) + 1, np.int64)
    for i in range(len(x) - 1, -1, -1):
        y[i] = 3 * y[i + 1] - x[i]
    return y


def moving_average(x, alpha):
    y = np.empty_like(x)
    for i in range(len(x)):
        if i == 0:
            y[i] = x[i]
        else:
            y[i] = y[i - 1] + alpha * (x[i] - y[i - 1])
    return y


def fill_forward(x):
    for i in range(1, len(x)):
        if np.isnan(x[i]):
            x[i] = x[i - 1]


def drawdown(x):
    peak, worst, when = -np.inf, 0.0, -1
    for i in range(len(x)):
        if x[i] > peak:
            peak = x[i]
        if peak - x[i] > worst:
            worst, when = peak - x[i], i
    return worst, when


def lowest_in_segment(x, starts):
    out, low = np.empty_like(x), 0.0
    for i in range(len(x)):
        if starts[i] == 0:
            low = np.inf
        low = np.minimum(low, x[i])
        out[i] = low
    return out


def run_lengths(x):
    out, previous, length = np.empty(len(x), np.int64), -1, 0
    for i, value in enumerate(x):
        length = length + 1 if value == previous else 1
        previous = value
        out[i] = length
    return out


def transitions(state):
    counts, before, inside = np.zeros((5, 5), np.int64), 0, False
    for t in range(len(state)):
        if state[t] == 0:
            inside = not inside
        if inside:
            counts[before, state[t]] += 1
        before = state[t]
    return counts


def growth(x):
    out, worth = np.empty_like(x), 1.0
    for i in range(len(x)):
        worth *= x[i]
        out[i] = worth
    return out


def two_filters(x, found, pairs):
    n, m = 0, -1
    for i in range(len(x)):
        if x[i] > 0.5:
            found[n] = i
            n += 1
        elif x[i] < 0:
            m += 1
            pairs[2 * m], pairs[2 * m + 1] = i, x[i]
    return n, m


SCANS = {
    running_total: lambda n: (floats(n) + 1,),
    in_place: lambda n: (integers(0, 200, n, dtype=np.uint8),),
    backwards: lambda n: (integers(-9, 9, n),),
    moving_average: lambda n: (floats(n), 0.05),
    fill_forward: lambda n: (with_nans(n + 1),),
    drawdown: lambda n: (with_nans(n),),
    lowest_in_segment: lambda n: (np.where(floats(n, seed=1) > 0.999, np.nan, floats(n)), integers(0, 900, n)),
    run_lengths: lambda n: (integers(0, 2, n),),
    transitions: lambda n: (integers(0, 5, n),),
    growth: lambda n: (1 + floats(n) / 100,),
    two_filters: lambda n: (floats(n), np.zeros(n, np.int32), np.zeros(2 * n)),
}


@pytest.mark.parametrize("function", SCANS)
def test_a_running_value_is_shared_out(target, function):
    pair = Pair(function, target, tolerance=2000)
    for n in sizes(target):
        pair.offloads(*SCANS[function](n))
    assert "a scan" in described(pair, *SCANS[function](LONG))


def close_pairs(points, out):
    n = 0
    for i in range(len(points)):
        for j in range(i):
            distance = 0.0
            for d in range(points.shape[1]):
                distance += abs(points[i, d] - points[j, d])
            if distance < 1:
                out[n, 0], out[n, 1] = i, j
                n += 1
    return n


def compressed_rows(a, start, columns):
    n = 0
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            if a[i, j] > 0:
                columns[n] = j
                n += 1
        start[i + 1] = n


def kept_rows(a, out):
    n = 0
    for i in range(a.shape[0]):
        if a[i, 0] > 0:
            out[n] = a[i]
            n += 1
    return out[:n]


def repeated(x, counts, out):
    n = 0
    for i in range(len(x)):
        for k in range(counts[i]):
            if k != 1:
                out[n] = x[i]
                n += 1
    return n


NESTS = {
    close_pairs: lambda n: (floats(n, 3), np.zeros((n * n, 2), np.int64)),
    compressed_rows: lambda n: (floats(n, n), np.zeros(n + 1, np.int64), np.zeros(n * n, np.int32)),
    kept_rows: lambda n: (floats(n, n), np.zeros((n, n))),
    repeated: lambda n: (floats(9 * n), integers(0, 4, 9 * n), np.zeros(27 * n)),
}


@pytest.mark.parametrize("function", NESTS)
def test_a_filter_from_a_nest_keeps_the_order(target, function):
    pair = Pair(function, target)
    pair.offloads(*NESTS[function](2)).offloads(*NESTS[function](400 if target == "cpu" else 70))
    assert "a scan" in described(pair, *NESTS[function](400))


def test_a_filter_that_overflows_writes_what_numba_does(target):
    n = sizes(target)[-1]
    pair = Pair(two_filters, target, boundscheck=True)
    pair.reference = numba.njit(two_filters, boundscheck=True)
    pair.falls_back(floats(n), np.zeros(n // 8, np.int32), np.zeros(2 * n), because="")


def test_large_terms_that_cancel_cost_a_running_sum_nothing(target):
    x = np.tile([1e20, -1e20, 1.0, -1.0, 0.0], sizes(target)[-1] // 5)
    Pair(running_total, target, tolerance=0).offloads(x)


def test_a_product_that_underflows_stays_zero(target):
    x = np.repeat([1e-30, 1e30, 1.0], sizes(target)[-1] // 3)
    Pair(growth, target).agrees(x)
    Pair(growth, target).offloads(np.full(sizes(target)[-1], 0.25))


def test_a_factor_above_one_stays_in_order(target):
    def interest(rate, y):
        for i in range(1, len(y)):
            y[i] += rate[i] * y[i - 1]

    n = sizes(target)[-1]
    Pair(moving_average, target, tolerance=0).offloads(floats(n), 2.0001)
    Pair(interest, target).offloads(floats(n), floats(n, seed=1)).falls_back(1.5 * floats(n), floats(n), because="")


def sampled(x, out):
    total = 0.0
    for i in range(len(x)):
        total += x[i]
        out[i] = int(total)


def branchless(x, out):
    n = 0
    for i in range(len(x)):
        out[n] = i
        n += x[i] > 0


def squared(x, out):
    y = 0.0
    for i in range(len(x)):
        y = y * y / 4 + x[i]
        out[i] = y


@pytest.mark.parametrize(
    ("function", "exact", "reason"),
    [
        (sampled, False, "its last bit could change an integer"),
        (branchless, False, "also where `n` does not advance"),
        (squared, False, "can be shared out only for sums, products"),
        (running_total, True, "`exact=True` keeps the order"),
    ],
)
def test_a_near_miss_says_why(function, exact, reason):
    pair = Pair(function, "emulate", exact=exact)
    arguments = (floats(50), np.zeros(51, np.int64))[: function.__code__.co_argcount]
    pair.falls_back(*arguments, because=reason)


def into_ring(x, ring, head):
    for i in range(len(x)):
        if x[i] > 0:
            ring[head[0]] = x[i]
            head[0] += 1


def test_a_counter_that_may_wrap_round_places_no_filter():
    Pair(into_ring, "emulate").falls_back(np.ones(1800), np.zeros(256), np.zeros(1, np.uint8), because="only 8 bits")


def test_a_filter_skips_the_tiles_in_which_it_finds_nothing(device):
    def equal_pairs(found, x):
        count = 0
        for i in range(len(x)):
            for j in range(i + 1, len(x)):
                if x[i] == x[j]:
                    found[count] = i * len(x) + j
                    count += 1
        return count

    x = np.arange(150)
    x[[40, 90]] = x[[0, 89]]
    Pair(equal_pairs, device).offloads(np.zeros(9, np.int64), x).offloads(np.zeros(9, np.int64), np.arange(150))
