"""Random numbers in a `range` are numba's own, and leave its generators where its loops would."""

import math
import random
from unittest import mock

import numba
import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import polyacc
from polyacc.abi.twister import JUMP, JUMPS, STATE
from polyacc.codegen import jumps
from polyacc.jit.call import executor
from polyacc.jit.call.ragged import Unfit
from tests.support.compare import Pair, assert_same, described


@numba.njit
def sow(value):
    np.random.seed(value)
    random.seed(value)


@numba.njit
def sequential(words, normals):
    """Its draws move both generators by single words, and may leave a spare normal number."""
    total = 0.0
    for _ in range(words):
        total += np.random.randint(0, 4) + random.getrandbits(5)
    for _ in range(normals):
        total += np.random.normal() + random.gauss(0.0, 1.0)
    return total


def history(function, calls):
    sow(5)
    found = []
    for words, normals, *args in calls:
        found.append(sequential(words, normals))
        try:
            found.append(function(*args))
        except (ValueError, ZeroDivisionError) as error:
            found.append(error)
    return [*found, sequential(STATE, 1)]


def interleaves(pair, *calls, fallbacks=0):
    """Before each call come so many words and normal numbers."""
    before = pair.jitted.stats.calls[pair.target]
    rounding = 8 if pair.target == "cuda" else 0  # a GPU has its own `log`
    assert_same(history(pair.jitted, calls), history(pair.reference, calls), rounding)
    assert pair.jitted.stats.calls[pair.target] - before == len(calls) - fallbacks


@numba.njit
def shock(size):
    return np.random.normal(1.0, size)


def uniforms(n, m):
    out = np.empty((n, m))
    for i in range(n):
        low = np.random.uniform(-1, 1)
        for j in range(m):
            out[i, j] = low + np.random.exponential(2.0)
    return out


def normals(n, m):
    out = np.empty(n)
    for i in range(n):
        out[i] = shock(m)
    return out


def integers(n, m):
    return np.random.randint(3, 3 + m, n)


def mixed(n, m):
    out = np.empty((n, 2))
    for i in range(n):
        out[i, 0], out[i, 1] = np.random.randint(m), np.random.random()
        for _ in range(m if m > 2.5 else 0):
            out[i, 1] = max(out[i, 1], shock(1.0) * np.random.randint(2**40))
    return out


@pytest.mark.parametrize("function", [uniforms, normals, integers, mixed])
def test_offloaded_and_sequential_draws_interleave(function, target):
    pair = Pair(function, target)
    edges = st.integers(0, STATE + 1) | st.sampled_from([0, 1, STATE // 4, STATE // 2, STATE - 1, STATE])

    @seed(17)
    @settings(max_examples=25, database=None, deadline=None)
    @given(st.lists(st.tuples(edges, st.integers(0, 2), edges, st.integers(1, 5)), min_size=1, max_size=4))
    def agrees(calls):
        interleaves(pair, *calls)

    agrees()
    interleaves(pair, (77, 1, JUMP + 1, 3))
    if function is integers:
        interleaves(pair, (1, 0, 9, 0), (1, 0, 9, 2**33), fallbacks=2)


def test_a_jump_gives_the_word_that_far_ahead():
    words = np.random.MT19937(1).random_raw(STATE + 2 * JUMP)[STATE - 1 :]  # tempering is linear too
    terms = np.unpackbits(np.frombuffer(jumps.table(), np.uint8).reshape(JUMPS, -1)[1], bitorder="little")
    assert np.bitwise_xor.reduce(words[1 : 1 + len(terms)][terms == 1]) == words[2 * JUMP]


def test_a_long_loop_runs_in_stretches_and_a_long_array_in_groups_of_streams():
    def darts(n):
        hits = 0
        for _ in range(n):
            hits += random.random() < 0.3
        return hits, (np.random.rand(n) * 9).astype(np.int64).sum()

    pair, n = Pair(darts, "cpu"), (JUMPS + 2) * JUMP // 2
    interleaves(pair, (5, 0, n))
    with polyacc.profile() as profile:
        pair.jitted(n)
    assert {row.calls for row in profile.rows if row.line == darts.__code__.co_firstlineno + 2} == {2}


def test_a_region_that_traps_or_runs_again_draws_only_once():
    def kept(n, top):
        found = []
        for i in range(n):
            for _ in range(9):
                found.append(i // int(np.random.random() * top))
        return np.array(found)

    interleaves(Pair(kept, "cpu"), (3, 0, 20_000, 1e12), (3, 0, 100, 50.0), fallbacks=1)


@numba.njit
def walk(seed, length):
    np.random.seed(seed)
    place = 0.0
    while place < length:
        place += abs(np.random.randn()) + np.random.randint(3) + np.random.random()
    return place


def test_each_iteration_that_seeds_has_a_generator_of_its_own(target):
    def walks(n, length):
        out = np.empty(n)
        for i in range(n):
            random.seed(-i)
            out[i] = walk(7 * i, length) + random.randrange(2**40 + i)
        return out

    interleaves(Pair(walks, target), (3, 1, 0, 9.0), (0, 0, 70, 500.0), (1, 0, 2, 0.1))


def test_a_generator_keeps_its_own_stream(target):
    def spread(n, rng):
        return rng.random(n) + rng.uniform(2, 5.0, n)

    def drawn(function, bits):
        rng, found = np.random.Generator(bits(4)), []
        for n in (0, 1, 2, 1500, 3):
            found += rng.integers(0, 99, 1, np.uint32), rng.random(n % 3), function(n, rng)
        return [*found, rng.integers(0, 99, 3, np.uint32), rng.random(5)]

    pair = Pair(spread, target)
    for bits in (np.random.PCG64, np.random.Philox, np.random.SFC64):
        assert_same(drawn(pair.jitted, bits), drawn(pair.reference, bits))
    assert pair.jitted.stats.calls == {target: 10, "numba": 5}
    assert ["SFC64" in reason for reason in pair.jitted.stats.fallbacks] == [True]


def until_tails(x):
    for i in range(len(x)):
        for _ in range(99):
            if np.random.random() < 0.5:
                break
            x[i] += 1


def of_two_kinds(x):
    for i in range(len(x)):
        x[i] = np.random.random() if x[i] else np.random.normal()


def below_the_index(x):
    for i in range(len(x)):
        x[i] = np.random.randint(i + 1)


def seeded_at_times(x):
    for i in range(len(x)):
        if i % 3 == 0:
            np.random.seed(i)
        x[i] = np.random.random()


@numba.vectorize
def noisy(value):
    return value + np.random.random()


def by_elements(x):
    return np.outer(noisy(x), x)


def chained(x):
    for i in range(1, len(x)):
        x[i] = math.sin(x[i - 1]) + np.random.random()


@pytest.mark.filterwarnings("ignore::polyacc.OffloadWarning")
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (
            until_tails,
            "decides how many random numbers it draws. If the iterations are independent, a `prange` with `parallel",
        ),
        (of_two_kinds, "decides which kinds of random numbers"),
        (below_the_index, "the range of its random integers varies"),
        (seeded_at_times, "do not follow the `seed` of their own iteration"),
        (by_elements, "`vectorize`, `guvectorize` or `stencil` function draws"),
        (chained, "reads elements of `x` that an earlier iteration wrote"),
    ],
)
def test_what_is_left_to_numba_says_why(function, reason):
    assert reason in described(Pair(function, "cpu"), np.zeros(9))


def from_a_generator(out, rng):
    for i in numba.prange(len(out)):
        out[i] = rng.random()


def seeded_on_threads(out, rng):
    for i in numba.prange(len(out)):
        np.random.seed(i)
        out[i] = np.random.random()


def by_indices(out, rng):
    for index in numba.pndindex(out.shape):
        out[index] = np.random.random()


@pytest.mark.parametrize("function", [from_a_generator, seeded_on_threads, by_indices])
def test_a_prange_without_a_key_keeps_its_order_when_it_falls_back(function, monkeypatch):
    def outcome(compiled):
        sow(4)
        compiled(out := np.zeros(200_000), rng := np.random.default_rng(4))
        return out, rng.random(), sequential(3, 1)

    jitted, expected = polyacc.jit(target="cpu", parallel=True)(function), outcome(numba.njit(function))
    assert_same(outcome(jitted), expected)
    monkeypatch.setattr(executor, "lend", mock.Mock(side_effect=Unfit("there is no room")))
    assert_same(outcome(jitted), expected)
    assert jitted.stats.calls == {"cpu": 1, "numba": 1}


def test_a_loop_that_needs_its_constant_range_is_not_cut_into_stretches(target):
    def jitter(n):
        points = np.zeros(n), np.ones(n)
        for axis in range(2):
            for i in range(n):
                points[axis][i] += np.random.random()
        return points

    interleaves(Pair(jitter, target), (1, 0, 700))
