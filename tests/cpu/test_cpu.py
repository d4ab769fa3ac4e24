"""The CPU target's transformations: that each applies, and gives numba's answer at awkward sizes."""

import re

import numba
import numpy as np
import pytest

import polyacc
from polyacc.cpu import tasks
from polyacc.cpu.processor import Processor
from tests.support.compare import assert_same, clone, described, floats, integers, on_cpu

SMALL_TILES = {"cta_m": 16, "cta_n": 16, "cta_k": 8}


def scaled_product(C, A, B):
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            total = 0.0
            for k in range(A.shape[1]):
                total += A[i, k] * B[j, k]
            C[i, j] = 0.5 * C[i, j] + total


def band_product(C, A, B, width):
    for i in range(C.shape[0]):
        for j in range(i + 1):
            for k in range(j, min(i + width, A.shape[1])):
                C[i, j] += A[i, k] * B[k, j]


def shortest_detours(C, A, B):
    for b in range(C.shape[0]):
        for i in range(C.shape[1]):
            for j in range(C.shape[2]):
                for k in range(A.shape[2]):
                    if A[b, i, k] + B[k, j] < C[b, i, j]:
                        C[b, i, j] = A[b, i, k] + B[k, j]


def ratios(C, A, B):
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            for k in range(A.shape[1]):
                C[i, j] += A[i, k] / B[k, j]


@pytest.mark.parametrize("config", [{}, SMALL_TILES])
def test_a_product_keeps_its_order_in_packed_tiles(config):
    pair = on_cpu(scaled_product, **config)
    for m, n, k in [(0, 3, 3), (3, 3, 0), (1, 1, 1), (1, 700, 5), (37, 41, 19), (530, 9, 300), (131, 133, 67)]:
        pair.offloads(*(args := (floats(m, n), floats(m, k, seed=1), floats(n, k, seed=2))))
    assert "packed tiles" in described(pair, *args)
    assert pair.jitted.explain(*args).kernels[0].config.items() >= config.items()


def test_a_product_whose_bounds_slope_at_both_ends():
    pair = on_cpu(band_product, **SMALL_TILES)
    for n, width in [(1, 1), (3, 9), (7, 0), (45, 3), (45, -20), (130, 200)]:
        A, B = floats(n, n, seed=1), floats(n, n, seed=2)
        B[np.triu_indices(n, 1)] = np.nan  # which no point reads
        pair.offloads(args := floats(n, n), A, B, width)
    assert "packed tiles" in described(pair, args, A, B, width)


def test_a_batch_of_products_over_another_semiring():
    pair, limit = on_cpu(shortest_detours), np.iinfo(np.int32)
    C, A, B = (integers(limit.min, limit.max, *shape, dtype=np.int32) for shape in [(3, 29, 35), (3, 29, 9), (9, 35)])
    assert "packed tiles" in described(pair.offloads(C, A, B), C, A, B)


def test_tiles_can_be_turned_off():
    args = floats(9, 9), floats(9, 9, seed=1), floats(9, 9, seed=2)
    assert "packed" not in described(on_cpu(ratios, tiles=False).offloads(*args), *args)


def test_a_tile_traps_only_for_the_points_that_exist():
    pair, (C, A, B) = on_cpu(ratios), (floats(13, 11), floats(13, 9), floats(9, 11))
    assert "packed tiles" in described(pair.offloads(C, A, B), C, A, B)
    pair.offloads(floats(3, 1030), floats(3, 9), floats(9, 1030))
    B[4, 10] = 0
    pair.falls_back(C, A, B, because="raise")


@pytest.mark.parametrize(
    ("processor", "shape"),
    [(Processor(64, 32, 48), "12 x 16"), (Processor(16, 32, 8), "6 x 8")],
    ids=["avx512", "neon"],
)
def test_register_tiles_fit_other_instruction_sets(processor, shape, build_for):
    build_for(processor)
    args = floats(131, 133), floats(131, 67), floats(133, 67)
    assert f"{shape} points in registers" in described(on_cpu(scaled_product).offloads(*args), *args)


def both_products(A, x, rows, columns):
    for i in range(A.shape[0]):
        for j in range(A.shape[1]):
            rows[i] += A[i, j] * x[j]
    for j in range(A.shape[1]):
        previous = 0.0
        for i in range(A.shape[0]):
            columns[j] += A[i, j] * previous
            previous = A[i, j]


def test_products_with_a_vector_along_rows_and_down_columns():
    pair = on_cpu(both_products, exact=False)
    for m, n in [(0, 5), (5, 0), (1, 1), (3, 100), (100, 3), (37, 53), (70, 4500)]:
        pair.offloads(*(args := (integers(-9, 9, m, n) * 1.0, integers(-9, 9, n) * 1.0, np.ones(m), np.ones(n))))
    assert "vectors, 4 rows at a time" in described(pair, *args)


def row_norms(A, out):
    for i in range(A.shape[0]):
        total = 0.0
        for j in range(A.shape[1]):
            total += A[i, j] * A[i, j]
        out[i] = total


def test_sums_of_rows_that_share_nothing_overlap_too():
    pair = on_cpu(row_norms, exact=False)
    for m, n in [(0, 5), (5, 0), (3, 100), (38, 39), (4503, 70)]:
        pair.offloads(*(args := (integers(-9, 9, m, n) * 1.0, np.ones(m))))
    assert "4 rows at a time" in described(pair, *args)


def convolved(image, weights):
    out, (h, w) = np.full(image.shape, np.nan), (weights.shape[0] // 2, weights.shape[1] // 2)
    for i in range(h, image.shape[0] - h):
        for j in range(w, image.shape[1] - w):
            total = 0.0
            for y in range(i - h, i + h + 1):
                for x in range(j - w, j + w + 1):
                    total += weights[h + y - i, w + x - j] * image[y, x]
            out[i, j] = total
    return out


def clipped_moments(image, weights):
    out, reach = np.zeros(image.shape), weights.shape[1]
    for i in range(image.shape[0]):
        for j in range(image.shape[1]):
            for x in range(max(j - reach, 0), min(j + reach, image.shape[1])):
                out[i, j] += image[i, x] * x
    return out


@pytest.mark.parametrize("function", [convolved, clipped_moments])
def test_the_points_of_a_sliding_window_are_lanes(function):
    pair = on_cpu(function)  # which is exact, so that no vector can lie along the window
    for image, window in [
        ((0, 0), (1, 1)),
        ((2, 40), (3, 3)),
        ((9, 40), (3, 99)),
        ((9, 77), (1, 1)),
        ((90, 333), (5, 7)),
    ]:
        pair.offloads(*(args := (floats(*image), floats(*window, seed=1))))
    assert re.search(r"for lane in .*\n(.*\n)*? +\w+ = image\[.*i\d \+ p1", pair.jitted.inspect_schedule(*args))


def extremes(a):
    best, where, total = -np.inf, -1, 0
    for i in range(len(a)):
        if a[i] > best:
            best, where = a[i], i
        if a[i] > 0:
            total += i
    return best, where, total


def test_the_lanes_of_a_selection_settle_ties_as_the_source_does():
    pair = on_cpu(extremes)
    for n in (0, 1, 15, 16, 17, 1000, 300_001):
        a = integers(-3, 4, n) * 1.0
        a[::7] = np.nan
        pair.offloads(a)
    assert "vectors" in described(pair, a)


def nearest(labels, points, centres):
    for i in range(len(points)):
        best, which = np.inf, -1
        for c in range(len(centres)):
            if abs(points[i] - centres[c]) < best:
                best, which = abs(points[i] - centres[c]), c
        labels[i] = which


def test_short_and_long_selections_agree():
    pair = on_cpu(nearest)
    for k in (0, 1, 127, 128, 131):
        pair.offloads(integers(0, 9, 37), integers(0, 9, 37) * 1.0, integers(0, 9, k) * 1.0)


def forward_substitution(L, x):
    for i in range(len(x)):
        for j in range(i):
            x[i] -= L[i, j] * x[j]
        x[i] /= L[i, i]


def test_a_triangular_solve_reads_blocks_of_whole_rows():
    pair = on_cpu(forward_substitution, exact=False)
    for n in (0, 1, 128, 129, 1100):
        L, x = np.tril(integers(-3, 4, n, n), -1) + 2.0 * np.eye(n), integers(-3, 4, n)
        L[np.triu_indices(n, 1)], b = np.nan, L @ x
        pair.offloads(L, b)
    assert "4 rows at a time" in described(pair, L, b)


def scatter_ratios(out, places, a, b):
    for i in range(len(places)):
        out[places[i]] += a[i] // b[i]


def divide_by_looked_up(out, places, b):
    for i in range(len(out)):
        out[i] /= b[places[i]]


def invert(out):
    for i in range(len(out)):
        out[i] = 1 / out[i]


@pytest.mark.parametrize("n", [9, 300_001], ids=["copied", "rehearsed"])
def test_a_trap_leaves_what_numba_leaves(n):
    pair, places, b = on_cpu(divide_by_looked_up), integers(-7, 7, n), floats(8)
    pair.offloads(floats(n), places, b)
    places[n // 2], b[7], places[places == -1] = 7, 0, 1
    pair.falls_back(floats(n), places, b, because="raise")


def test_a_large_copy_is_shared_among_threads_and_comes_back(threads):
    threads(3)
    pair, a = on_cpu(invert), floats(1_100_003)
    pair.offloads(a)
    a[5] = 0
    pair.falls_back(a, because="raise")


@pytest.mark.parametrize("n", [9, 50_001], ids=["copied", "rehearsed"])
def test_a_subscript_from_data_wraps_around_once(n):
    pair, memory, ones = on_cpu(scatter_ratios), np.zeros(3 * n, int), np.ones(n, int)
    out, places = memory[n : 2 * n], integers(-n, n, n)
    places[:2] = -n, n - 1
    pair.offloads(out, places, 7 * ones, 2 * ones)
    for beyond in (-n - 1, n):  # numba does not check, so the array has room on both sides
        places[3] = beyond
        pair.falls_back(out, places, 7 * ones, 2 * ones, because="out of bounds")


def smooth_rows(out, image):
    for i in range(image.shape[0]):
        carry = 0.0
        for j in range(image.shape[1] - 1, -1, -1):
            carry = 0.5 * carry + image[i, j]
            if carry > 0:
                out[i, j] = carry


def test_recurrences_along_the_rows_run_in_lanes():
    pair = on_cpu(smooth_rows)
    for shape in [(0, 4), (1, 1), (7, 9), (8, 1), (403, 301)]:
        pair.offloads(*(args := (floats(*shape), floats(*shape, seed=1))))
    assert "vectors" in described(pair, *args)


def relax(a, b, c):
    for i in range(len(a)):
        a[i] = min(a[i], b[i] + c[i])
        b[i] = 1 if b[i] + c[i] >= a[i] else 0


def test_small_integers_are_compared_as_numba_does_when_their_sum_overflows():
    edges = np.array([-32768, -32767, -1, 0, 1, 32766, 32767], np.int16)
    on_cpu(relax).offloads(*(grid.flatten() for grid in np.meshgrid(edges, edges, edges)))


def escape_times(out, points, most):
    for i in range(len(points)):
        z, n = 0.0, 0
        while n < most and abs(z) < 2:
            z, n = z * z + 1 / points[i], n + 1
        out[i] = n


def test_lanes_leave_a_while_loop_at_different_times():
    pair = on_cpu(escape_times)
    for n, most in [(0, 5), (5, 5), (77, 0), (77, 60)]:
        pair.offloads(*(args := (integers(0, 9, n), 5 * floats(n), most)))
    assert "vectors" in described(pair, *args)
    args[1][20] = 0
    pair.falls_back(*args, because="raise")


def sparse_times_dense(C, starts, columns, B):
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            total = 1.0
            for p in range(starts[i], starts[i + 1]):
                total = 0.5 * total + B[columns[p], j]
            C[i, j] = total


def test_much_arithmetic_gets_vectors_around_a_call_of_the_library():
    def wander(x, steps):
        np.random.seed(7)
        for i in numba.prange(len(x)):
            share = 1.0
            for _ in range(steps):
                share *= np.exp(0.1 * np.random.normal())
                if share < 0.8:
                    break
            x[i] = share

    lanes, loops = (polyacc.jit(wander, target=target, parallel=True) for target in ("cpu", "auto"))
    lanes(ours := np.zeros(37), 9)
    loops(theirs := np.zeros(37), 9)  # at this size `auto` keeps numba's loops, which draw the same numbers
    assert (lanes.stats.calls, loops.stats.calls) == ({"cpu": 1}, {"numba": 1})
    assert "threads, vectors" in lanes.inspect_schedule(ours, 9)
    np.testing.assert_array_equal(ours, theirs)


def test_lanes_share_a_loop_whose_bounds_come_from_data():
    pair, starts = on_cpu(sparse_times_dense), np.array([0, 0, 3, 2, 30, 31])
    for n in (0, 1, 8, 29):
        pair.offloads(*(args := (floats(5, n), starts, integers(-7, 7, 31), floats(7, n))))
    assert "vectors" in described(pair, *args)


def crout(A, late):
    for i in range(len(A)):
        for j in range(i + 1):
            w = A[i, j]
            for k in range(j):
                w -= A[i, k] * A[j, k]
            A[i, j] = w / 40


def crout_with_the_old_value(A, late):
    for i in range(len(A)):
        for j in range(i + 1):
            w = A[i, j]
            for k in range(j + late):
                w -= A[i, k] * A[j, k]
            A[i, j] = w / 40


@pytest.mark.parametrize(("function", "in_place"), [(crout, True), (crout_with_the_old_value, False)])
def test_a_running_value_stays_in_its_element_unless_that_is_read(function, in_place):
    pair = on_cpu(function)
    for n in (0, 1, 101):
        pair.offloads(A := floats(n, n), 1)
    assert bool(re.search(r"\bt\d+\[", pair.jitted.inspect_schedule(A, 1))) != in_place


def weigh(counts, sums, labels, weights):
    for i in range(len(labels)):
        counts[labels[i]] += 1
        sums[labels[i] % 3, labels[i]] += weights[i]


def test_each_task_has_its_own_histogram():
    pair = on_cpu(weigh, exact=False)
    for n, bins in [(0, 1), (5, 1), (200_003, 17), (200_003, 400_000)]:
        args = np.ones(bins, np.int32), np.full((3, bins), -0.0), integers(0, bins, n), integers(-9, 9, n) * 1.0
        pair.offloads(*args)
    assert "a copy of the histogram for each task" in described(pair, *args)


def moments(a, labels, sums):
    total = 0.0
    for i in range(len(a)):
        total += a[i] * a[i]
        sums[labels[i]] += a[i]
    return total


def test_results_do_not_depend_on_the_number_of_threads(threads):
    function, n = polyacc.jit(moments, target="cpu"), 40 * tasks.WORTH_THREADS // 8
    args, outcomes = (floats(n), integers(0, 9, n), np.zeros(9)), []
    for count in (1, 2, 7, 100):
        threads(count)
        outcomes.append((function(*(own := clone(args))), own[2]))
    assert function.stats.calls["cpu"] == 4
    assert_same(outcomes[1:], outcomes[:1] * 3)
    assert outcomes[0][0] == pytest.approx(numba.njit(moments)(*args))
