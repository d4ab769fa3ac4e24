"""Loops that `return` or `break` can end."""

import numpy as np
import pytest

import polyacc
from tests.support.compare import Pair, described, floats, integers

PLACES = [(0, None), (1, 0), (700, None), (700, 0), (700, 63), (700, 64), (700, 256), (700, 699)]
"""Lengths, and where the first hit is. The CPU's first stretch has 64 iterations."""


def with_hit(count, place):
    x = floats(count)
    if place is not None:
        x[place :: count // 3 + 1] = 2 + x[place]
    return x


def first_above(x):
    for i in range(len(x)):
        if x[i] > 1:
            return i, x[i]
        if x[i] != x[i]:
            return -2, 0.0
    return -1, 0.0


def copy_until(x):
    y, total, k = np.zeros(len(x)), 0.0, 5
    for i in range(len(x)):
        y[i] = 2 * x[i]
        total += x[i]
        if y[i] > 2:
            break
        x[i] = k
        k += 2
    return y, total, k


def skip_small(x):
    i = 0
    while i < len(x) and x[i] < 1:
        i += 1
    return i


def any_and_all(x):
    return np.any(x > 1), np.all(x > -2)


@pytest.mark.parametrize(
    ("function", "target"),
    [
        (first_above, "emulate"),
        (first_above, "cpu"),
        (copy_until, "cpu"),
        (skip_small, "emulate"),
        (any_and_all, "cpu"),
    ],
)
def test_the_first_hit_ends_the_loop(function, target):
    pair = Pair(function, target)
    for count, place in PLACES:
        pair.offloads(with_hit(count, place))


def first_asymmetry(a):
    for i in range(len(a)):
        for j in range(i):
            if a[i, j] != a[j, i]:
                return i, j
    return -1, -1


def flagged(a):
    found, row = False, -1
    for i in range(len(a)):
        for j in range(len(a)):
            if a[i, j] < a[j, i]:
                found = True
                break
        if found:
            row = i
            break
    return row


@pytest.mark.parametrize(("function", "target"), [(first_asymmetry, "emulate"), (flagged, "cpu")])
def test_an_exit_from_a_nest_leaves_both_loops_parallel(function, target):
    pair, a = Pair(function, target), floats(70, 70)
    a += a.T
    assert "sequential" not in described(pair.offloads(a), a) or target == "cpu"
    for cell in [(69, 3), (40, 39), (40, 7), (1, 0)]:
        a[cell] = 5
        pair.offloads(a)


def test_the_rows_of_a_distributed_search_have_their_own_exits():
    dask = pytest.importorskip("dask")
    results = polyacc.distribute(polyacc.jit(first_asymmetry), floats(9, 9))
    assert dask.compute(*results["return"], scheduler="sync") == (1, 0)


def first_large_inverse(x):
    for i in range(len(x)):
        if 1 / x[i] > 9:
            return i
    return -1


def test_only_what_comes_before_the_exit_raises(device):
    pair, x = Pair(first_large_inverse, device), np.ones(50)
    x[20], x[21] = 0.1, 0
    pair.offloads(x)
    pair.agrees(x[::-1].copy())


def first_multiple(step, least):
    for n in range(10**11):
        if n * n > least and n % step == 0:
            return n
    return -1


def test_the_iterations_far_past_the_exit_do_not_run():
    Pair(first_multiple, "cpu").offloads(7, 10**6)


def smooth_until(u, v, last):
    for t in range(10**11):
        v[1:] = u[:-1] + u[1:]
        u[:] = v / 2
        if t == last:
            break


def test_a_loop_of_steps_stays_in_the_host_code():
    assert Pair(smooth_until, "cpu").agrees(floats(9), floats(9), 3).calls["cpu"]


def first_long_orbit(starts):
    for i in range(len(starts)):
        n, steps = starts[i], 0
        while n != 1:
            n, steps = n // 2 if n % 2 == 0 else 3 * n + 1, steps + 1
        if steps > 100:
            return i
    return -1


def until_spent(x):
    total = 0.0
    for i in range(len(x)):
        total += x[i]
        if total > 3:
            return i
    return -1


@pytest.mark.parametrize(
    ("function", "argument", "reason"),
    [(first_long_orbit, np.array([4, 27, 0]), "might never end"), (until_spent, np.ones(9), "depends on `total`")],
)
def test_an_exit_that_cannot_be_found_beforehand_is_left_to_numba(function, argument, reason):
    pair = Pair(function, "emulate")
    assert reason in described(pair, argument)
    assert not pair.agrees(argument).calls["emulate"]


def positive_until(x):
    out, n, total = np.zeros(len(x)), 0, 0.0
    for i in range(len(x)):
        if x[i] > 1:
            break
        total += x[i]
        if x[i] > 0:
            out[n] = total
            n += 1
    return out, n


def first_two(x):
    places, n = np.zeros(2, np.int64), 0
    for i in range(len(x)):
        if x[i] > 1:
            places[n] = i
            n += 1
            if n == 2:
                break
    return places, n


@pytest.mark.parametrize(("function", "target"), [(positive_until, "cpu"), (first_two, "emulate")])
def test_a_scan_stops_at_the_exit(function, target):
    pair = Pair(function, target)
    for place in (None, 0, 300):
        pair.offloads(with_hit(700, place))


def positive_up_to(x):
    out, n = np.zeros(len(x)), 0
    for i in range(len(x)):
        if x[i] > 0:
            out[n] = x[i]
            n += 1
        if x[i] > 1:
            break
    return out, n


def test_the_iteration_that_exits_may_append():
    pair = Pair(positive_up_to, "cpu")
    for place in (None, 0, 300):
        pair.offloads(with_hit(700, place))


def place_until(key, cursor, order):
    for i in range(len(key)):
        if key[i] < 0:
            break
        order[cursor[key[i]]] = i
        cursor[key[i]] += 1


def test_a_counting_sort_stops_at_the_exit():
    key = integers(0, 7, 700)
    key[300] = -1
    Pair(place_until, "cpu").offloads(key, 100 * np.arange(7), np.full(700, -1))


def first_heavy(counts, x):
    for i in range(len(counts)):
        total = 0.0
        for k in range(counts[i]):
            total += x[k % len(x)]
        if total > 4:
            return i
    return -1


def test_a_subscript_that_goes_round_does_not_end_a_loop():
    Pair(first_heavy, "cpu").falls_back(np.array([3, 5, 9]), np.ones(3), because="might never end")
