"""Reductions along an axis: split over blocks, in one pass over a matrix, and into histograms."""

import numpy as np
import pytest

import polyacc
from tests.support.compare import Pair, described, floats, integers

SHAPES = [(0, 4), (4, 0), (1, 1), (1, 700), (700, 1), (33, 129), (300, 35)]


def column_statistics(mean, peak, where, a):
    for j in range(a.shape[1]):
        total, best, row = 0, -1000, -1
        for i in range(a.shape[0]):
            total += a[i, j]
            if a[i, j] > best:
                best, row = a[i, j], i
        mean[j] = total // 3
        peak[j], where[j] = best, row


def softmax(out, scores):
    for i in range(scores.shape[0]):
        largest = -np.inf
        for j in range(scores.shape[1]):
            largest = max(largest, scores[i, j])
        norm = 0.0
        for j in range(scores.shape[1]):
            out[i, j] = np.exp(scores[i, j] - largest)
            norm += out[i, j]
        for j in range(scores.shape[1]):
            out[i, j] /= norm


def normal_equations(steps, y, A, x):
    for _ in range(steps):
        y[:] = 1
        for i in range(A.shape[0]):
            t = 0
            for j in range(A.shape[1]):
                t += A[i, j] * x[j]
            for j in range(A.shape[1]):
                y[j] += A[i, j] * t
        for j in range(A.shape[1]):
            x[j] = y[j] % 7


def both_sums(columns, rows, A):
    for j in range(1, A.shape[1]):
        columns[j] = 5
        for i in range(min(j + 40, A.shape[0])):
            columns[j] -= A[i, j]
    for i in range(A.shape[0]):
        for j in range(A.shape[1]):
            rows[i] += A[i, j]


def centre_by_next_row(out, sums, A):
    for i in range(A.shape[0]):
        for j in range(A.shape[1]):
            sums[i] += A[i, j]
    for i in range(A.shape[0] - 1):
        for j in range(A.shape[1]):
            out[i, j] = A[i, j] - sums[i + 1]


def histograms(counts, weights, labels, values):
    for i in range(len(labels)):
        counts[1, labels[i]] += 1
        if values[i] > 0:
            weights[labels[i]] += values[i]


def statistics_of(shape):
    return *(np.zeros(shape[1], np.int64) for _ in range(3)), integers(-99, 99, *shape)


def test_a_split_reduction_keeps_its_start_its_ties_and_what_follows_it(device):
    pair = Pair(column_statistics, device, config={"split_k_slices": 3, "threads": 64})
    for shape in SHAPES:
        pair.offloads(*statistics_of(shape))
    assert pair.jitted.explain(*statistics_of(shape)).kernels[0].config["split_k_slices"] == 3


def test_only_a_long_reduction_into_few_cells_is_split(device):
    pair = Pair(column_statistics, device).offloads(*statistics_of((9001, 2)))
    thin, wide = (pair.jitted.explain(*statistics_of(shape)).kernels[0].config for shape in [(9001, 2), (90, 200)])
    assert thin["split_k_slices"] > 1 == wide["split_k_slices"]


def test_the_sum_over_a_leading_axis_is_shared_out(device):
    def average(out, a):
        for n in range(a.shape[0]):
            for i in range(a.shape[1]):
                for j in range(a.shape[2]):
                    out[i, j] += a[n, i, j]

    args = integers(0, 9, 3, 2), integers(0, 9, 5000, 3, 2)
    assert "parallel reduction" in described(Pair(average, device).offloads(*args), *args)


def test_sweeps_over_rows_become_one_pass_unless_the_rows_are_few_and_long(device):
    pair = Pair(softmax, device)
    for shape in [*SHAPES, (2, 4100)]:
        pair.offloads(*(args := (floats(*shape), floats(*shape, seed=1))))
    assert "one pass over the rows, in place of 4 kernels" in described(pair, *args)
    assert "one pass" not in str(polyacc.jit(softmax, target="emulate", config={"one_pass": False}).explain(*args))


def test_sums_of_columns_join_the_pass(device):
    nested, apart = (Pair(function, device, config={"one_pass": True}) for function in (normal_equations, both_sums))
    for shape in [*SHAPES[:3], (700, 1), (70, 129), (1, 15000)]:
        A, x = integers(-9, 9, *shape), integers(-9, 9, shape[1])
        nested.offloads(2, x.copy(), A, x)
        apart.offloads(x, integers(-9, 9, shape[0]), A)
    assert "one pass" in described(nested, 2, x.copy(), A, x)
    assert "one pass" in described(apart, x, x.copy(), A)


def test_a_row_that_needs_another_stays_out_of_the_pass(device):
    args = floats(70, 40), floats(70), floats(70, 40, seed=1)
    pair = Pair(centre_by_next_row, device, config={"one_pass": True}).offloads(*args)
    assert "one pass" not in described(pair, *args)


@pytest.mark.parametrize("shared", [True, False])
def test_histograms_on_both_sides_of_shared_memory(device, shared):
    pair = Pair(histograms, device, config={"shared_histograms": shared})
    for bins, n in [(1, 0), (1, 1), (7, 3000), (1024, 900), (1025, 900)]:
        weights = np.full(bins, -0.0)
        args = integers(0, 9, 2, bins), weights, integers(-bins, bins, n), integers(-9, 9, n).astype(float)
        pair.offloads(*args)
    assert ("in shared memory" in described(pair, *args)) == shared


def test_a_row_stays_in_registers_as_far_as_they_reach(device):
    def scale_gaps(out, a):
        for i in range(a.shape[0]):
            least, total = 99, 0
            for j in range(a.shape[1]):
                least = min(least, a[i, j])
            for j in range(a.shape[1]):
                out[i, j] = a[i, j] - least
                total += out[i, j]
            for j in range(a.shape[1]):
                out[i, j] *= total

    pair = Pair(scale_gaps, device, config={"threads": 64, "one_pass": True})
    for shape in [(5, 30), (3, 129), (3, 1024), (2, 1100)]:  # less than a warp, a part, all the registers, and more
        pair.offloads(*(args := (integers(0, 9, *shape), integers(-99, 99, *shape))))
    assert "stack.1[(z3 * 4) + z4]" in pair.jitted.inspect_schedule(*args)
