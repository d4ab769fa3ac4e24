"""Ranges as values, tuples of arrays, `*args`, values that may be None, and window buffers."""

from collections import namedtuple

import numba
import numpy as np
from numba.extending import register_jitable

from tests.support.compare import Pair, described, falls_back, floats, integers, offloads


def test_power_as_a_bound(device):
    def levels(a, base, depth):
        for i in range(base**depth):
            for j in range(2 ** (depth - 1)):
                a[i, j + 2**depth] = i - j + (-1) ** (depth * 101)

    pair = Pair(levels, device).offloads(floats(27, 12), 3, 3).offloads(floats(27, 12), -2, 2)
    assert "`j` runs in parallel" in described(pair, floats(27, 12), 3, 3)
    for base, depth in (2, -1), (0, -1), (2, 64):
        assert pair.agrees(floats(27, 12), base, depth).fallbacks


def test_range_that_is_made_before_the_region(target):
    def sweep(a, start, stop, step):
        inner = range(start, stop, step)
        np.random.seed(0)
        for i in inner:
            a[i] = len(inner) * inner.start + inner.stop - inner.step

    pair = Pair(sweep, target)
    for bounds in (1, 30, 1), (30, 2, -3), (5, 2, 1):
        pair.offloads(floats(40), *bounds)
    assert pair.agrees(floats(40), 1, 5, 0).fallbacks


def test_range_that_a_branch_chooses(device):
    def sweep(a, out):
        for i in range(len(a)):
            order = range(a.shape[1]) if a[i, 0] > 0 else range(a.shape[1] - 1, 0, -2)
            for j in order:
                out[i] = 0.5 * out[i] + a[i, j] / len(order)

    offloads(sweep, device, floats(30, 6), floats(30), exact=True)


Fields = namedtuple("Fields", "x y z")


def test_loops_over_tuples_of_arrays(target):
    def scale(fields, others, weights):
        total = 0.0
        for a in fields:
            total += (a**2).sum()
        for k, (a, b, w) in enumerate(zip(fields, others, weights)):  # noqa: B905 - numba has no `strict`
            if w == 0:
                continue
            for i in range(len(b)):
                b[i] += k * w * a[i]
        return total

    fields, others = Fields(floats(30), floats(40), floats(50)), (floats(10), floats(20), floats(25))
    offloads(scale, target, fields, others, np.arange(3.0)).offloads(fields, others, np.ones(2))


@numba.njit
def _along(axes, d, i):
    return axes[d][i % len(axes[d])]


def test_tuple_of_arrays_with_a_loop_index_as_its_subscript(device):
    def locate(points, axes, cells):
        for p in range(len(points)):
            for d in range(points.shape[1]):
                cells[p, d] = np.searchsorted(axes[d], points[p, d])
            for d in range(len(axes) - 1, -1, -1):
                if points[p, 0] > 0.5:
                    break
                cells[p, 0] += _along(axes, (d + 1) % 3 - 3, p) > 0

    axes = tuple(np.linspace(-1, 1, n) for n in (5, 9, 4))
    pair = Pair(locate, device)
    for rank in 3, 2:
        pair.offloads(floats(40, rank), axes, np.zeros((40, rank), np.int64))
    assert pair.agrees(floats(40, 4), axes, np.zeros((40, 4), np.int64)).fallbacks


def test_array_that_the_data_picks_is_left_to_numba(device):
    def look_up(tables, kinds, out):
        for i in range(len(out)):
            out[i] = tables[kinds[i]][0]

    falls_back(look_up, device, (floats(2), floats(3)), integers(0, 2, 9), floats(9), because="picked from a tuple")


@register_jitable
def _weighted(i, scale, *rows):
    total = 0.0
    for row in rows:
        total += scale * row[i]
    return total


@numba.njit
def _affine(x, *terms):
    return terms[0] * x + terms[1] + len(terms)


@numba.njit
def _applied(*args):
    return _affine(*args)


def test_helpers_with_variable_arguments(device):
    def combine(out, terms, *rows):
        for i in range(len(out)):
            out[i] = _weighted(i, 2, *rows) + _weighted(i, 0.5, out) + _applied(rows[0][i], *terms)

    offloads(combine, device, floats(30), (2, 0.5), floats(30, seed=1), floats(31))


@numba.njit
def _weight(weights, i):
    return 1.0 if weights is None else weights[i]


def test_array_that_is_none_unless_asked_for(target):
    def split(x, keep, weigh, writes):
        whole = np.empty(len(x), np.int64)
        weights = np.abs(x) if weigh else None
        rest = np.zeros_like(x) if keep else None
        for i in range(len(x)):
            whole[i] = int(9 * x[i] * _weight(weights, i))
            if writes:
                rest[i] = x[i] - whole[i]
            if rest is not None:
                rest[i] += len(rest)
        return whole, rest

    pair = Pair(split, target)
    for options in (True, True, True), (False, False, False), (True, False, False):
        pair.offloads(floats(40), *options)
    assert any("raises" in reason for reason in pair.agrees(floats(40), False, True, True).fallbacks)


@numba.njit
def _root(x):
    return np.sqrt(x) if x >= 0 else None


def test_number_that_may_be_none(device):
    def roots(x, out, has_limit):
        limit = 0.5 if has_limit else None
        np.random.seed(0)
        for i in range(len(x)):
            root = _root(x[i])
            if root is not None:
                out[i] = root + 1 if limit is None else root * limit

    offloads(roots, device, floats(40), np.zeros(40), True).offloads(floats(40), np.zeros(40), False)


def test_window_that_each_iteration_resets(target):
    def focal(image, footprint, window, out):
        radius = len(footprint) // 2
        for y in range(len(image)):
            for x in range(image.shape[1]):
                window.fill(np.nan)
                for u in range(max(x - radius, 0), min(x + radius + 1, image.shape[1])):
                    if footprint[u - x + radius] > 0:
                        window[u - x + radius] = image[y, u]
                out[y, x] = np.nansum(window)

    args = floats(9, 14), np.array([1, 0, 1, 1, 1]), np.zeros(5), np.zeros((9, 14))
    report = described(offloads(focal, target, *args), *args)
    assert "`y` runs in parallel" in report
    assert "1 kernel" in report


def test_window_that_keeps_values_is_not_private(device):
    def carry(x, window, out):
        for i in range(len(x)):
            window[0] = 0
            for k in range(len(window)):
                if x[i, k] > 0:
                    window[k] = x[i, k]
            out[i] = window[0]

    Pair(carry, device).agrees(floats(30, 4), np.ones(4), np.zeros(30))
