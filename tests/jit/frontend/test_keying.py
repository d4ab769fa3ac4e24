"""Random numbers in a `prange` come from Philox, and are the same wherever the loop runs."""

import random

import numba
import numpy as np
import pytest
from numba import prange
from scipy import stats

import polyacc
from polyacc.jit.frontend.routines import samplers
from polyacc.jit.frontend.routines.intrinsics import philox_4x32

DRAWS = 200_000


@numba.njit
def sow(value):
    np.random.seed(value)
    random.seed(value)


@numba.njit
def block(key, low, high):
    return philox_4x32(key, low, high)


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        ("243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
    ],
)
def test_philox_gives_the_known_answers_of_random123(counter, key, expected):
    def packed(words):
        return np.array([int(each, 16) for each in words.split()], "<u4")

    assert block(*packed(key).view("<i8"), *packed(counter).view("<i8")) == tuple(packed(expected).view("<u8"))


@numba.njit
def sample(kind, a, b):
    out = np.empty(DRAWS)
    for i in range(DRAWS):
        if kind == 0:
            out[i] = samplers.uniform(17, i, 1, i % 2 == 0, a, b)
        elif kind == 1:
            out[i] = samplers.exponential(17, i, 1, False, a)
        elif kind == 2:
            out[i] = samplers.normal(17, i, 1, a, b)
        elif kind == 3:
            out[i] = samplers.lognormal(17, i, 1, a, b)
        elif kind == 4:
            out[i] = samplers.gamma(17, i, 1, a, b)
        elif kind == 5:
            out[i] = samplers.integer(17, i, 1, int(a), int(b))
        elif kind == 6:
            out[i] = samplers.poisson(17, i, 1, a)
        else:
            out[i] = samplers.binomial(17, i, 1, int(a), b)
    return out


def fits(values, law):
    """A chi-squared test, in up to 200 bins of about equal chance."""
    edges = np.unique(law.ppf(np.linspace(0, 1, 201)[1:-1]))
    expected = np.diff([0, *law.cdf(edges), 1]) * len(values)
    counts = np.bincount(np.searchsorted(edges, values), minlength=len(expected))
    assert not counts[expected == 0].any()
    return stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_each_distribution_fits_scipys():
    cases = [
        (0, -1, 3, stats.uniform(-1, 4)),
        (1, 2, 0, stats.expon(0, 2)),
        (2, 1, 2, stats.norm(1, 2)),
        (3, 0, 3, stats.lognorm(3)),
        *((4, shape, 2, stats.gamma(shape, 0, 2)) for shape in (0.05, 0.7, 1, 4.5, 1e6)),
        (5, -3, 8, stats.randint(-3, 8)),
        (5, 0, 3 * 2**61, stats.uniform(0, 3 * 2.0**61)),
        *((6, mean, 0, stats.poisson(mean)) for mean in (0.1, 9.9, 10, 55, 1e9)),
        *(
            (7, n, p, stats.binom(n, p))
            for n, p in [(1, 0.5), (19, 0.5), (20, 0.5), (400, 0.9), (10**9, 1e-9), (10**9, 0.3)]
        ),
    ]
    assert [case[:3] for case in cases if not fits(sample(case[0], *map(float, case[1:3])), case[3])] == []
    certain = [(6, 0.0, 0.0), (7, 5.0, 0.0), (7, 5.0, 1.0), (5, 4.0, 5.0)]
    assert [set(sample(*case)) for case in certain] == [{0}, {0}, {5}, {4}]


@numba.njit
def shock(size):
    if size < 0:
        raise ValueError("a size is negative")
    return np.random.normal(0, size)


def walks(n, size, top):
    out = np.zeros((n, 4))
    for i in prange(n):
        out[i, 0], out[i, 1] = np.random.rand(), np.random.random()
        out[i, 2] = random.randint(1, top)
        while np.random.random() < 0.7:
            out[i, 3] += shock(size)
    return out


@pytest.fixture(scope="module")
def on_numbas_threads():
    return polyacc.jit(parallel=True)(walks)


def test_the_numbers_are_the_same_in_kernels_and_on_numbas_threads(target, on_numbas_threads):
    function = polyacc.jit(target=target, parallel=True)(walks)
    sow(1)
    first, second = function(100_000, 1.0, 6), function(100_000, 1.0, 6)
    assert function.stats.calls == {target: 2}
    for threads in (1, numba.config.NUMBA_NUM_THREADS):
        numba.set_num_threads(threads)
        sow(1)
        assert on_numbas_threads(50, 1.0, 6).tobytes() == first[:50].tobytes()
    assert set(on_numbas_threads.stats.calls) == {"numba"}

    correlations = np.corrcoef(np.hstack([first[1:], first[:-1], second[1:]]).T)
    assert abs(correlations - np.eye(12)).max() < 4.5 / np.sqrt(len(first))

    with pytest.raises(ValueError, match="a size is negative"):
        function(99, -1.0, 6)
    with pytest.raises(ValueError, match="empty range for randrange"):
        function(99, 1.0, 0)


def test_a_small_call_loses_no_tally_and_exact_keeps_the_numbers():
    def tallied(n):
        counts, total = np.zeros(2), 0.0
        for _ in prange(n):
            counts[int(np.random.random() < 0.5)] += 1
        for _ in prange(n):
            total += random.random()
        return counts[0], counts[1], total

    results = []
    for options in ({}, {"exact": True}):
        sow(3)
        results.append((function := polyacc.jit(parallel=True, **options)(tallied))(400))
        assert function.stats.calls == {"numba": 1}
    assert results[0] == pytest.approx(results[1], rel=1e-12) and sum(results[0][:2]) == 400


def test_numbas_other_samplers_are_built_on_ours():
    @polyacc.jit(target="cpu", parallel=True)
    def built(n, choices):
        out = np.empty((n, 2))
        for i in prange(n):
            out[i, 0], out[i, 1] = np.random.beta(0.5, 2.0), np.random.choice(choices, 3).sum()
        return out

    sow(2)
    betas, sums = built(50_000, np.array([0.0, 1.0])).T
    assert (built.stats.calls, built.stats.fallbacks) == ({"cpu": 1}, {})
    assert fits(betas, stats.beta(0.5, 2)) and fits(sums, stats.binom(3, 0.5))


def everywhere(function, *args):
    """Its result in kernels, which has to be that on numba's threads too. Also returns both functions."""
    functions, results = [polyacc.jit(target=each, parallel=True)(function) for each in ("cpu", "auto")], []
    for each in functions:
        sow(6)
        results.append(each(*args))
    assert [each.stats.calls for each in functions] == [{"cpu": 1}, {"numba": 1}]
    np.testing.assert_array_equal(*results)
    return results[0], functions


@polyacc.jit(parallel=True)
def scatter_over(row):
    for j in prange(len(row)):
        row[j] = np.random.random()


def test_a_helpers_prange_takes_its_key_from_the_iteration_that_calls_it():
    def rows(n):
        out = np.empty((n, 3))
        for i in prange(n):
            scatter_over(out[i])
        return out

    assert len(np.unique(everywhere(rows, 20)[0])) == 60


def test_getrandbits_has_the_key_too():
    def words(n, count):
        out = np.empty(n, np.uint64)
        for i in prange(n):
            out[i] = random.getrandbits(count)
        return out

    values, (function, _) = everywhere(words, 100, 2)
    assert set(values) == {0, 1, 2, 3} and int(function(100, 64).max()).bit_length() == 64
    for count in (0, 65):
        with pytest.raises(OverflowError, match="limited to 64 bits"):
            function(9, count)


def test_a_sampler_that_checks_in_a_function_of_its_own_raises():
    @polyacc.jit(target="cpu", parallel=True)
    def squares(n, freedom):
        out = np.empty(n)
        for i in prange(n):
            out[i] = np.random.noncentral_chisquare(freedom, 1.0)
        return out

    assert (squares(20, 2.0) > 0).all() and squares.stats.calls == {"cpu": 1}
    with pytest.raises(ValueError, match="df <= 0"):
        squares(20, 0.0)


def test_a_sampler_that_divides_by_zero_raises():
    def waits(n, rate):
        out = np.empty(n)
        for i in prange(n):
            out[i] = random.expovariate(rate)
        return out

    for function in everywhere(waits, 20, 2.0)[1]:
        with pytest.raises(ZeroDivisionError, match="division by zero"):
            function(20, 0.0)
