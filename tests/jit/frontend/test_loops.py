"""Ways to write a loop, and what its body may call."""

import math
from collections import namedtuple

import numba
import numpy as np
import pytest
from numba.extending import overload, register_jitable

import polyacc
from tests.support.compare import Pair, floats, integers, offloads


def test_imperfect_triangular_nest(target):
    def packed_product(a, x, y):
        for i in numba.prange(len(a)):
            y[i] = a[i][i] * x[i]
            for j in range(i - 1, -1, -1):
                y[i] += a[i][j] * x[j]

    offloads(packed_product, target, floats(41, 41), floats(41), floats(41), exact=True)


def test_step_from_an_argument(target):
    def stripe(a, first, last, step):
        for i in range(first, last, step):
            a[i] = i
        return a

    pair = offloads(stripe, target, floats(90), 2, 88, 5).offloads(floats(90), 80, 3, -7).offloads(floats(9), 5, 2, 1)
    pair.agrees(floats(9), 0, 9, 0)


@pytest.mark.parametrize("kind", [np.int32, np.uint64])
def test_range_of_another_integer_type(device, kind):
    def squares(a, first, last):
        for i in range(first, last):
            a[i] = i * i - 1

    offloads(squares, device, floats(70), kind(0), kind(66)).offloads(floats(70), kind(9), kind(4))


def test_enumerate_and_zip(device):
    def weigh(rows, weights, out):
        for k, (row, weight) in enumerate(zip(rows, weights), 1):  # noqa: B905
            for j, value in enumerate(row):
                out[k - 1, j] = k * weight * value

    offloads(weigh, device, floats(37, 9), floats(35), floats(37, 9))


def test_ndindex_and_ndenumerate(target):
    def shade(a, out):
        for i, j in np.ndindex(a.shape):
            out[i, j] = a[i, j] * i - j
        for where, value in np.ndenumerate(out):
            if value > 0:
                continue
            a[where] = value + where[1]

    offloads(shade, target, floats(37, 21), floats(37, 21)).offloads(floats(3, 0), floats(3, 0))


def test_flat(device):
    def unroll(a, out):
        for k, value in enumerate(a.flat):
            out[k] = value
        for k in range(a.size):
            out[k] += a.flat[a.size - 1 - k]

    offloads(unroll, device, floats(13, 7).T, floats(91))


def test_break_leaves_all_of_an_ndindex(device):
    def first_peak(images, out):
        for n in range(len(images)):
            for y, x in np.ndindex(*images.shape[1:]):
                if images[n, y, x] > 0.9:
                    out[n] = y, x
                    break

    offloads(first_peak, device, floats(40, 4, 5), np.full((40, 2), -1))


def test_unpacking_rows(target):
    def turn(points, out):
        for i, (x, y, z) in enumerate(points):
            u, v = out[i, :2]
            out[i] = y * u, z * v, x

    pair = offloads(turn, target, floats(50, 3), floats(50, 3, seed=1))
    pair.falls_back(floats(50, 4), floats(50, 3), because="exception")


def test_tuples_and_lists_of_offsets(device):
    def neighbours(a, out, weights):
        for i in range(1, a.shape[0] - 1):
            for j in range(1, a.shape[1] - 1):
                across = [-1, 1]
                for k, (di, dj) in enumerate(((0, 1), (1, 0), (-1, 0))):
                    out[i, j] += weights[k] * a[i + di, j + dj] + a[i, j + across[k % 2]]

    offloads(neighbours, device, floats(20, 30), floats(20, 30, seed=1), (0.5, 0.25, 2.0))


def test_a_list_from_before_the_loop(device):
    def hop(a, change):
        steps = [1, -1, 2]
        others = [0.5, 2.0, 4.0]
        others[0] = change
        out = np.zeros_like(a)
        for i in range(2, len(a) - 2):
            for k in range(3):
                out[i] += a[i + steps[k]]
        for i in range(len(a)):
            a[i] = others[i % 3]
        return out

    stats = Pair(hop, device).agrees(floats(50), 3.0)
    assert stats.calls == {device: 1}
    assert ["the items of a list are read" in reason for reason in stats.fallbacks] == [True]


def test_while_and_data_dependent_bounds(target):
    def collatz(starts, ends, steps):
        for k in range(len(starts)):
            for seed in range(starts[k], ends[k]):
                n = seed
                while n != 1:
                    n = 3 * n + 1 if n % 2 else n // 2
                    steps[k] += 1

    offloads(collatz, target, integers(1, 9, 70), integers(5, 14, 70), np.zeros(70, int))


def test_first_statement_of_a_while_that_stays_on_the_host(device):
    def settle(u, v):
        while np.abs(u - v).max() > 0.05:
            v[1:-1] = (u[:-2] + 2 * u[1:-1] + u[2:]) / 4
            u, v = v, u
        return u

    u = floats(60)
    v = u.copy()
    v[1:-1] = 0
    pair = Pair(settle, device)
    assert pair.agrees(u, v).calls == {device: 1}
    first = settle.__code__.co_firstlineno
    assert {first + 1, first + 2} <= {kernel.line for kernel in pair.jitted.explain(u, v).kernels}


def test_loops_on_both_sides_of_an_early_return(device):
    def scale(a, mode):
        if mode == "double":
            for i in range(len(a)):
                a[i] *= 2
            return 1
        for i in range(len(a)):
            a[i] /= 2
        return 2

    offloads(scale, device, floats(50), "double").offloads(floats(50), "halve")


def test_optional_arguments(device):
    def weighted(a, weights=None, out=None):
        if out is None:
            out = np.empty_like(a)
        for i in range(len(a)):
            out[i] = a[i] if weights is None else a[i] * weights[i]
        return out

    offloads(weighted, device, floats(50)).offloads(floats(50), floats(50, seed=1), out=floats(50))


@numba.njit
def _bounds(row, margin=0.5, scale=2):
    if len(row) == 0:
        return 0.0, 0.0
    return row.min() - margin, row.max() * scale


@numba.njit
def _centre(row):
    return row - row.mean()


def test_helpers_with_defaults_tuples_and_arrays(target):
    def describe(a, out):
        for i in range(len(a)):
            low, high = _bounds(_centre(a[i]), margin=0.25)
            _store(out, i, low, high)

    offloads(describe, target, floats(40, 9), floats(40, 2), exact=True)


@numba.njit
def _store(out, i, *values):
    rows, _ = out.shape[:2]
    out[rows - 1 - i, 0], out[rows - 1 - i, 1] = values


@register_jitable
def _horner(coefficients, x):
    total = 0.0
    for c in coefficients:
        total = total * x + c
    return total


def _magnitude(x):
    raise NotImplementedError


@overload(_magnitude)
def _magnitude_of_a_float(x):
    return lambda x: math.fabs(x)


@numba.njit("f8(f8, f8)", inline="always", fastmath=True)
def _larger(x, y):
    return x if x > y else y


@numba.vectorize
def _halved(x):
    return x / 2


def test_other_kinds_of_helper(device):
    def evaluate(coefficients, x, out):
        for i in range(len(x)):
            out[i] = _halved(_larger(_horner(coefficients, _magnitude(x[i])), 0.1))
        x[:] = _halved(out) + 1

    offloads(evaluate, device, floats(5), floats(60), floats(60))


def _cube(x):
    return x * x * x


def test_helper_from_numbas_cache_and_as_an_argument(device, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    numba.njit(cache=True)(_cube)(1.0)
    cached = numba.njit(cache=True)(_cube)

    def tabulate(function, a):
        for i in range(len(a)):
            a[i] = function(a[i])

    offloads(tabulate, device, cached, floats(50))
    assert cached.stats.cache_hits


Grid = namedtuple("Grid", "values spacing")
Point = namedtuple("Point", "x y")


@numba.njit
def _slope(grid, i):
    return Point(i * grid.spacing, (grid.values[i + 1] - grid.values[i]) / grid.spacing)


def test_named_tuples(device):
    def slopes(grid, out):
        for i in range(len(grid.values) - 1):
            point = _slope(Grid(grid.values, spacing=2 * grid.spacing), i)
            out[i] = point.x + point.y

    offloads(slopes, device, Grid(floats(50), 0.1), floats(50))


def test_small_vectors(device):
    def shade(points, light, out):
        for i in range(len(points)):
            normal = np.array([points[i, 0], points[i, 1], 1.0])
            normal /= np.linalg.norm(normal)
            out[i] = max(np.dot(normal, light), 0.0)

    pytest.importorskip("scipy")
    offloads(shade, device, floats(50, 2), floats(3), floats(50))


def test_two_names_for_one_new_array(device):
    def twice(a):
        for i in range(len(a)):
            first = second = np.zeros(3)
            first[1] = a[i]
            a[i] = second[1] + 1

    offloads(twice, device, floats(40))


def test_scratch_rows_that_change_places(target):
    def common_subsequences(words, query, lengths):
        for w in range(len(words)):
            above, row = np.zeros(len(query) + 1, np.int64), np.zeros(len(query) + 1, np.int64)
            for letter in words[w]:
                for j in range(len(query)):
                    row[j + 1] = above[j] + 1 if letter == query[j] else max(row[j], above[j + 1])
                above, row = row, above
            lengths[w] = above[-1] + 100 * row[-1]

    offloads(common_subsequences, target, integers(0, 3, 40, 9), integers(0, 3, 7), np.zeros(40, int))


@numba.njit
def _integrate(start, steps):
    y = start.copy()
    for _ in range(steps):
        y = y + 0.1 * np.array([y[1], -y[0]])
    return y


def test_a_vector_that_is_replaced_in_each_step(device):
    def orbits(starts, ends, steps):
        for i in range(len(starts)):
            ends[i] = _integrate(starts[i], steps)

    offloads(orbits, device, floats(40, 2), floats(40, 2, seed=1), 6, exact=True).offloads(
        floats(4, 2), floats(4, 2), 0
    )


def test_a_replaced_vector_with_a_second_name_is_left_to_numba(device):
    def orbits(a):
        for i in range(len(a)):
            y = first = a[i].copy()
            for _ in range(3):
                y = y * 2
            a[i] = y + first

    Pair(orbits, device).falls_back(floats(9, 3), because="`y` is not always the same array")


def test_a_scratch_array_that_is_sorted_by_an_opaque_loop_is_privatised(target):
    def median_of_five(a, out):
        window = np.empty(5)
        for i in range(len(a) - 4):
            for k in range(5):
                window[k] = a[i + k]
            for k in range(1, 5):
                place = k
                while place > 0 and window[place - 1] > window[place]:
                    window[place - 1], window[place] = window[place], window[place - 1]
                    place -= 1
            out[i] = window[2]

    offloads(median_of_five, target, floats(301), floats(297))


def test_an_update_of_a_slice_writes_it_once():
    """Each Python has its own bytecode for it."""

    def overlap_add(signal, frames, hop):
        for f in range(len(frames)):
            signal[f * hop : f * hop + frames.shape[1]] += frames[f]

    offloads(overlap_add, "emulate", floats(60), floats(9, 16), 4)


def test_a_loop_that_only_a_raise_can_follow():
    def checked_total(a):
        total = 0.0
        for i in range(len(a)):
            if a[i] < 0:
                raise IndexError("negative")
            a[i] += 1
            total += a[i]
        raise ValueError(total)

    jitted, a = polyacc.jit(checked_total, target="cpu"), np.ones(500)
    with pytest.raises(ValueError, match="1000"):
        jitted(a)
    assert jitted.stats.calls == {"cpu": 1}
    a[7] = -1
    with pytest.raises(IndexError, match="negative"):
        jitted(a)
    assert a.tolist() == [3] * 7 + [-1] + [2] * 492


def test_an_unrolled_loop_that_could_break_leaves_its_last_values(target):
    def over_a_tuple(u, v, out):
        for i in range(len(out)):
            total = 0.0
            for each in (u, v):
                total += each[i]
                if total > 0.7:
                    break
            out[i] = total

    def with_a_swap(u, v, steps):
        t = -1
        for t in range(steps):
            v[:] = 0.5 * u
            if np.sum(v * v) < 1e-3:
                break
            u, v = v, u
        return t

    offloads(over_a_tuple, target, floats(50), floats(50, seed=1), np.zeros(50))
    pair = Pair(with_a_swap, target)
    for steps in (0, 1, 2, 99):
        pair.offloads(floats(50), np.zeros(50), steps)
