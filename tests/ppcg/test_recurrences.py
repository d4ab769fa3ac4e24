"""Recurrences along rows, dynamic programs and the short kernels of factorisations."""

import numpy as np
import pytest

import polyacc
from tests.support.compare import Pair, described, floats, integers


def tridiagonal(a, b, c, d, x):
    n = d.shape[1]
    for i in range(len(d)):
        for j in range(1, n):
            w = a[i, j] / b[i, j - 1]
            b[i, j] -= w * c[i, j - 1]
            d[i, j] -= w * d[i, j - 1]
        x[i, n - 1] = d[i, n - 1] / b[i, n - 1]
        for j in range(n - 2, -1, -1):
            x[i, j] = (d[i, j] - c[i, j] * x[i, j + 1]) / b[i, j]


def resonate(y, x, gain, last):
    for i in range(y.shape[0]):
        for c in range(y.shape[1]):
            state = 0j
            for t in range(2, min(y.shape[2], 40 + 9 * i)):
                state = 0.5j * state + gain[t] * x[i, c, t]
                y[i, c, t] = state - 0.25 * y[i, c, t - 2]
            last[i, c] = state


def hold_peaks(y, x):
    for j in range(x.shape[1]):
        for i in range(1, len(x)):
            if x[i, j] > y[i - 1, j]:
                y[i, j] = x[i, j]


def scan_segments(x, count):
    for i in range(count):
        for j in range(64 * i + 1, 64 * i + 64):
            x[j] += 0.5 * x[j - 1]


def align(a, b, score, h):
    best = 0
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            value = max(0, h[i - 1, j - 1] + score[a[i - 1], b[j - 1]], h[i - 1, j] - 2, h[i, j - 1] - 2)
            h[i, j] = value
            best = max(best, value)
    return best


def fold(table, bonds):
    n = len(table)
    for i in range(n - 1, -1, -1):
        for j in range(i + 1, n):
            table[i, j] = table[i + 1, j - 1] + bonds[i, j]
            for k in range(i, j):
                table[i, j] = max(table[i, j], table[i, k] + table[k + 1, j])


def triangulate(cost, w):
    n = len(w)
    for length in range(1, n):
        for i in range(n - length):
            j = i + length
            best = np.inf
            for k in range(i, j):
                best = min(best, cost[i, k] * cost[k + 1, j])
            cost[i, j] = min(max(best * w[i], -1.0), 1.0)


def allocate(value, gain):
    for i in range(1, len(value)):
        for budget in range(value.shape[1]):
            for spent in range(budget + 1):
                value[i, budget] = max(value[i, budget], value[i - 1, budget - spent] + gain[i, spent])


def routes(distance, hop):
    n = len(distance)
    for k in range(n):
        for i in range(n):
            for j in range(n):
                if distance[i, k] + distance[k, j] < distance[i, j]:
                    distance[i, j] = distance[i, k] + distance[k, j]
                    hop[i, j] = hop[i, k]


def scramble(a, w, first):
    n = len(a) - 2
    for k in range(first, n):
        for i in range(first, n):
            for j in range(first, n):
                a[j, i] = a[j, i] + 3 * a[j, k] + a[k, i] * w[k]
                if i != j + 1:
                    a[j, i] = a[j, i] ^ (a[k, i] + a[j, k] + i)


def through_later_half(a):
    for k in range(len(a) // 2, len(a)):
        for i in range(len(a)):
            for j in range(len(a)):
                a[i, j] = min(a[i, j], a[i, k] + a[k, j])


def special_cases(a):
    for k in range(len(a)):
        for i in range(len(a)):
            for j in range(len(a)):
                if i == j:
                    a[i, j] += 1
                elif i == k:
                    a[i, j] ^= a[i, k]
                else:
                    a[i, j] += a[i, k] - 3 * a[k, j]


def launch_for_each_cell(a, first, stop):
    for k in range(max(first, 0), min(stop, len(a))):
        for i in range(len(a)):
            for j in range(len(a)):
                if i == j:
                    a[i, j] += 1
                elif i == k:
                    a[i, j] ^= a[i, k]
                else:
                    a[i, j] += a[i, k] - 3 * a[k, j]


def orthogonalise(a, r):
    for k in range(a.shape[1]):
        square = 0.0
        for i in range(len(a)):
            square += a[i, k] * a[i, k]
        r[k, k] = np.sqrt(square)
        for i in range(len(a)):
            a[i, k] /= r[k, k]
        for j in range(k + 1, a.shape[1]):
            for i in range(len(a)):
                r[k, j] += a[i, k] * a[i, j]
            for i in range(len(a)):
                a[i, j] -= a[i, k] * r[k, j]


def systems(rows, n):
    a, b, c, d, x = (floats(rows, n, seed=seed) for seed in range(5))
    return a, b + 4, c, d, x


def test_rows_of_a_recurrence_pass_through_shared_memory(device):
    pair = Pair(tridiagonal, device, exact=True)
    for rows, n in [(0, 30), (1, 1), (300, 3), (1, 25), (32, 33), (33, 26), (70, 101)]:
        pair.offloads(*systems(rows, n))
    assert "iterations ahead through shared memory" in described(pair, *systems(rows, n))
    a, b, *others = systems(40, 70)
    b[37, 0] = 0
    assert pair.agrees(a, b, *others).calls == {"numba": 1}


def test_rows_may_be_complex_and_differ_in_length():
    pair = Pair(resonate, "emulate", exact=True, config={"cta_k": 4})
    for shape in [(1, 1, 2), (13, 3, 131)]:
        args = floats(*shape) * (1 + 2j), floats(*shape, seed=1), floats(131), floats(*shape[:2]) * 1j
        pair.offloads(*args)
    assert "fed 8 iterations ahead" in described(pair, *args)


@pytest.mark.parametrize("enabled", [True, False])
def test_columns_are_loaded_ahead_of_their_recurrence(enabled):
    pair = Pair(hold_peaks, "emulate", exact=True, config={"transposition": enabled})
    for shape in [(1, 5), (2, 40), (150, 1), (67, 45), (26, 17000)]:
        args = floats(*shape), floats(*shape, seed=1)
        pair.offloads(*args)
    assert ("ahead" in described(pair, *args)) == enabled


def test_the_segments_of_a_line_have_a_thread_each():
    pair = Pair(scan_segments, "emulate", exact=True)
    for count in (3, 300):  # the first go through shared memory, and the second lie too far apart for that
        pair.offloads(floats(64 * count), count)
    assert "one thread for each point" in described(pair, floats(192), 3)


def test_an_alignment_is_tiled_and_keeps_its_best_score(device):
    pair = Pair(align, device, exact=True)
    for n, m in [(0, 5), (1, 1), (1, 200), (200, 2), (63, 64), (150, 131)]:
        table = integers(0, 3, n + 1, m + 1, dtype=np.int32)
        args = integers(0, 4, n), integers(0, 4, m, seed=1), integers(-2, 4, 4, 4), table
        pair.offloads(*args)
    assert "a wavefront of tiles of 64 x 64 points in shared memory, reduced" in described(pair, *args)
    assert "the loop over `j` is part of a wavefront" in described(pair, *args)


def test_the_bulk_of_an_interval_program_comes_first_until_a_sum_wraps(device):
    pair = Pair(fold, device, exact=True)
    for n in (0, 1, 2, 33, 101):
        args = integers(0, 3, n, n, dtype=np.int32), integers(-5, 5, n, n, dtype=np.int32)
        pair.offloads(*args)
    assert "after the bulk of its reductions" in described(pair, *args)
    args[0][[5, 50], [5, 50]] = 2**30
    assert pair.agrees(*args).calls == {"numba": 1}


def test_the_bulk_of_a_minimum_keeps_nans_and_the_sign_of_zero():
    pair = Pair(triangulate, "emulate", exact=True, config={"cta_m": 4, "cta_n": 16})
    cost, w = np.diag(floats(75)), floats(75, seed=1)
    pair.offloads(cost, w)
    cost[np.diag_indices(75)] = np.copysign(0, w)
    cost[20, 20] = w[40] = np.nan
    assert "tiles of 8 x 16 points, each after the bulk" in described(pair.offloads(cost, w), cost, w)


def test_a_program_whose_rows_are_parallel_is_no_wavefront():
    args = integers(0, 9, 4, 90), integers(0, 9, 4, 90, seed=1)
    assert "wavefront" not in described(Pair(allocate, "emulate").offloads(*args), *args)


def test_rounds_of_pivots_are_blocked_with_negative_cycles_and_nans(device):
    pair = Pair(routes, device, exact=True)
    for n in (0, 1, 33, 70):
        args = floats(n, n) + 0.95, integers(0, 99, n, n, dtype=np.int32)
        args[0][n // 2 : n // 2 + 1, ::3] = np.nan
        pair.offloads(*args)
    assert "32 rounds at once" in described(pair, *args)


@pytest.mark.parametrize("enabled", [True, False])
def test_every_cell_sees_the_pivots_as_the_source_does(enabled):
    pair = Pair(scramble if enabled else routes, "emulate", config={"blocking": enabled})
    for n, first in [(2, 0), (5, 9), (34, 0), (135, 3)]:
        args = integers(0, 99, n, n, dtype=np.int32), *((integers(0, 9, n), first) if enabled else [floats(n, n)])
        pair.offloads(*args)
    assert ("rounds at once" in described(pair, *args)) == enabled


def test_a_condition_may_equate_a_cell_with_its_pivot():
    a = integers(0, 99, 35, 35)
    assert "rounds at once" in described(Pair(special_cases, "emulate").offloads(a), a)


def test_only_tiles_with_pivots_have_rounds():
    with polyacc.profile() as profile:
        Pair(through_later_half, "emulate").offloads(integers(-1, 99, 70, 70))
    assert [row.calls for row in profile.rows if row.kind == "kernel"] == [6]


def test_no_schedule_is_taken_that_has_a_launch_for_each_instance():
    args = integers(0, 99, 9, 9), 0, 9
    pair = Pair(launch_for_each_cell, "emulate", config={"blocking": False})
    pair.falls_back(*args, because="an earlier iteration wrote")
    assert "32 rounds at once" in described(Pair(launch_for_each_cell, "emulate").offloads(*args), *args)


def test_the_short_kernels_of_a_step_share_a_block(device):
    pair = Pair(orthogonalise, device)
    for m, n in [(3, 0), (1, 1), (45, 7), (4096, 2), (4097, 2)]:
        args = floats(m, n), np.zeros((n, n))
        pair.offloads(*args)
    assert "a single block, in place of the next kernels" in described(pair, *args)
