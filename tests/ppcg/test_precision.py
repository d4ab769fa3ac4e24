"""Which floating-point operations have numba's bits, and how good the others are."""

import math

import numba
import numpy as np
import pytest

import polyacc
from polyacc.jit.call.tuned_configs import _essence
from tests.support.compare import Pair, floats, offloads

N = 30_000


def half_chord(r, x, out):
    for i in range(len(r)):
        out[i] = math.sqrt(r[i] * r[i] - x[i] * x[i])


def axpy(r, x, out):
    for i in range(len(r)):
        out[i] += r[i] * x[i]


def leapfrog(r, x, out):
    for _ in range(5):
        for i in range(1, len(r)):
            out[i] += 0.1 * (x[i - 1] - x[i])
        for i in range(len(r) - 1):
            x[i] += 0.3 * out[i + 1]


def cell_after_a_sum(r, x, out):
    for i in range(len(r)):
        s = 0.0
        for _ in range(9):
            s += 1.0
        out[i] = s * r[i] - x[i] * x[i]


def softmax_of_a_peak(r, x, out):
    for i in range(len(r)):
        s = 0.0
        for k in range(50):
            s += math.exp(r[i] - 900.0 * k)
        out[i] = math.exp(r[i]) / s


@pytest.mark.parametrize("function", [half_chord, axpy, leapfrog, cell_after_a_sum, softmax_of_a_peak])
def test_nothing_is_fused_outside_a_reduction(function, target):
    offloads(function, target, floats(2000), floats(2000), floats(2000, seed=1), tolerance=0)


@numba.njit(fastmath=True)
def fast_square_less(a, b):
    return a * a - b


@numba.njit(fastmath=False)
def square_less(a, b):
    return a * a - b


def test_fastmath_belongs_to_the_function_that_has_it():
    def both(x, out):
        for i in range(len(x)):
            out[0, i], out[1, i] = fast_square_less(x[i], 2.0), square_less(x[i] + 1, 2.0)
            out[2, i] = x[i] * 3.0 + 1.0

    args = floats(100), np.zeros((3, 100))
    for fastmath, fused in ((False, 1), (True, 2), ({"contract"}, 2), ({"nnan"}, 1)):
        assert polyacc.jit(both, fastmath=fastmath).inspect_ptx(*args).count("fma.rn") == fused


def product(a, cell):
    for i in range(len(a)):
        cell[0] *= a[i]


def three_factors(a, cell):
    for i in range(len(a) // 3):
        cell[0] = cell[0] * a[3 * i] * a[3 * i + 1] * a[3 * i + 2]


def total(a, cell):
    for i in range(len(a)):
        cell[0] += a[i]


@pytest.mark.parametrize(
    ("function", "terms", "start"),
    [
        (product, [1.25, 0.8], 1.0),
        (product, [1e200, 1e-200, -1.0], 1e-5),
        (product, [1e-50, 1e50], np.float32(1e30)),
        (three_factors, [1e-170] * 3 + [1e170] * 3, 1e300),
        (product, [3.0, 0.0, -1.0], 1.0),
        (product, [2.0, math.inf], -1.0),
        (total, np.float32([1e4, -1e4, 0.25, 0.25]), np.float32(0)),
        (total, [1e15, -1e15, 0.25, 0.25], 0.0),
        (total, [1e308, -1e308], 0.0),
        (total, [5e-324, 1e-320], 0.0),
        (total, [1.0, math.inf], 0.0),
        (total, [-0.0], -0.0),
    ],
)
def test_a_reduction_is_no_worse_than_in_order(function, terms, start, target):
    a, cell, wanted = np.resize(terms, 12 * N), np.array([start]), np.array([start])
    jitted = polyacc.jit(function, target=target)
    jitted(a, cell)
    numba.njit(function)(a, wanted)
    np.testing.assert_allclose(cell, wanted, rtol=1e-6 if cell.dtype == np.float32 else 1e-10)
    assert (np.signbit(cell), jitted.stats.calls) == (np.signbit(wanted), {target: 1})


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64])
def test_conversions_out_of_range(dtype, target):
    def convert(x, y, out):
        for i in range(len(x)):
            out[0, i], out[1, i] = x[i], y[i]

    x = np.resize([math.nan, math.inf, -math.inf, 1e30, -1e30, 2.0**63, -(2.0**63), 1.5e19, 3e9, -3e9, 7e4, -1.5], 13)
    y, out = x.astype(np.float32), np.zeros((2, 13), dtype)
    scalar, jitted = numba.njit(lambda value: dtype(value)), polyacc.jit(convert, target=target)
    jitted(x, y, out)
    assert out.tolist() == [[scalar(value) for value in row] for row in (x, y)]  # numba's vectors may differ
    assert jitted.stats.calls == {target: 1}


def binned(bins, weights, out):
    for i in range(len(bins)):
        out[bins[i]] += weights[i]


def test_a_cell_that_the_data_picks_for_one_term_has_numbas_bits():
    def deposit(places, x, out):
        for i in range(len(x)):
            out[places[i]] += x[i] * x[i]

    places = np.random.default_rng(0).permutation(N)
    for dtype in (np.float32, np.float64):
        offloads(deposit, "cpu", places, floats(N), floats(N, seed=1, dtype=dtype), tolerance=0)


def test_the_copies_of_a_float32_histogram_have_guard_digits(target):
    weights = np.resize(np.float32([4096, -4096, 2.0**-10, 2.0**-10]), 8 * N)
    offloads(binned, target, np.zeros(8 * N, int), weights, np.zeros(4, np.float32), tolerance=0)


def test_atomic_sums_keep_subnormal_numbers(target):
    pair = Pair(binned, target, tolerance=0)
    for size in (7, 20_000):
        weights = np.resize(np.float32([1e-42, 0, 3e-45]), N)
        pair.offloads(np.arange(N) % size, weights, np.full(size, 1e-40, np.float32))


def test_fastmath_does_not_change_the_key_of_a_saved_tuning():
    def key(**options):
        function = polyacc.jit(half_chord, target="cpu", **options)
        function(*np.ones((3, 5)))
        (region,) = function.overloads[function.signatures[0]].metadata["polyacc"].regions
        return _essence(region.variants.source)

    assert key(fastmath=True) == key()
