"""What is left to numba gives numba's answer, and a reason that names the cause."""

import numba
import numpy as np
import pytest

import polyacc
from tests.support.compare import Pair, falls_back, floats, integers


def appends(a, found):
    kept = [0.0]
    for i in range(len(a)):
        kept.insert(0, a[i])
    return kept


def counts_in_a_dictionary(a, found):
    seen = {0: 0.0}
    for i in range(len(a)):
        seen[found[i]] = a[i]
    return len(seen)


def prints(a, found):
    for i in range(len(a)):
        if a[i] > 5:
            print(i)


def draws(a, found):
    np.random.seed(1)
    for i in range(len(a)):
        a[i] = np.random.gamma(2.0)


def deletes(a, found):
    for i in range(len(a) - 3):
        found[i] = np.delete(a[i : i + 3], 0)[1] > 0


def returns_early(a, found):
    for i in range(len(a)):
        a[i] += a[i - 1]
        if a[i - 2] > 0.9:
            return i
    return -1


def picks_an_array(a, found):
    b = a + 1
    for i in range(len(a)):
        side = a if found[i] else b
        side[i] = 0


def may_be_none(a, found):
    best = None
    for i in range(len(a)):
        if best is None or a[i] > best:
            best = a[i]
    return best


@numba.njit
def _factorial(n):
    return 1 if n < 2 else n * _factorial(n - 1)


def recurses(a, found):
    for i in range(len(a)):
        a[i] = _factorial(found[i])


@numba.njit
def _evens(n):
    for k in range(n):
        yield 2 * k


def loops_over_a_generator(a, found):
    for i in range(len(a)):
        for k in _evens(3):
            a[i] += k


@numba.njit
def _interpreted(x):
    with numba.objmode(y="float64"):
        y = float(str(x))
    return y


def calls_the_interpreter(a, found):
    for i in range(len(a)):
        a[i] = _interpreted(a[i]) + 1


def catches(a, found):
    for i in range(len(a)):
        try:
            a[i] = 1 / found[i]
        except Exception:
            a[i] = -1


def only_makes_an_array(a, found):
    return np.sinc(a)


REASONS = {
    appends: "`insert` of a list is not offloaded",
    counts_in_a_dictionary: "`seen` is a dictionary",
    prints: "`print` has to run on the host",
    draws: "decides how many random numbers it draws",
    deletes: "`delete` is not offloaded",
    returns_early: "that depends on what it writes",
    picks_an_array: "this chooses between two arrays",
    may_be_none: "`best` is a value that may be None",
    recurses: "in `_factorial`, a kernel cannot make a recursive call",
    loops_over_a_generator: "`_evens` is a generator",
    calls_the_interpreter: "object mode",
    catches: "`try` has to run on the host",
    only_makes_an_array: "`sinc` is not offloaded",
}


@pytest.mark.parametrize("function", REASONS, ids=lambda function: function.__name__)
def test_reason(function):
    falls_back(function, "emulate", floats(30), integers(0, 4, 30), because=REASONS[function])


def test_the_reason_is_at_the_loop_and_names_the_line_of_the_cause():
    (rejection,) = Pair(prints, "emulate").jitted.explain(floats(9), 0).rejections
    first = prints.__code__.co_firstlineno
    assert (rejection.line, rejection.message) == (first + 1, f"in line {first + 3}, `print` has to run on the host")


def test_loops_inside_a_refused_loop_are_offloaded(device):
    def track(a):
        history = []
        for _ in range(3):
            for i in range(len(a)):
                a[i] *= 0.5
            history.insert(0, a[0])
        return history

    stats = Pair(track, device).agrees(floats(50))
    assert stats.calls == {device: 1}
    assert all("`insert` of a list" in reason for reason in stats.fallbacks)


def test_try_catches_only_what_is_raised_inside_it(device):
    def guarded(a, before, inside, after):
        for i in range(len(a)):
            a[i] += 1
        a[0] = 1 / before
        try:
            a[1] = 1 / inside
            a[2] = 2
        except Exception:
            a[3] = 3
        for i in range(len(a)):
            a[i] /= after

    pair = Pair(guarded, device).offloads(floats(40), 1, 1, 1).offloads(floats(40), 1, 0, 1)
    pair.agrees(floats(40), 0, 1, 1)
    pair.agrees(floats(40), 1, 1, 0)


def test_a_generator_runs_as_numbas():
    def doubled(a):
        for value in a:
            yield 2 * value

    pair = Pair(doubled, "emulate")
    assert list(pair.jitted(floats(9))) == list(pair.reference(floats(9)))


@numba.njit(boundscheck=True)
def _checked(row, j):
    return row[j]


def test_boundscheck_applies_to_the_view(target):
    def pick(a, columns, out):
        for i in range(len(a)):
            out[i] = _checked(a[i, :4], columns[i])

    pair = Pair(pick, target).offloads(floats(40, 9), integers(-4, 4, 40), floats(40))
    pair.falls_back(floats(40, 9), integers(0, 6, 40), floats(40), because="exception")


def test_later_calls_find_their_variant_by_native_code():
    def shift(a, b, start):
        for i in range(len(a) - 1):
            a[i] += b[start + i]

    jitted, a = polyacc.jit(shift, target="cpu"), np.arange(20.0)
    for parts in [(slice(1, 10), slice(0, 9), 0), (slice(0, 9), slice(10, 19), -3)] * 3:
        expected = a.copy()
        shift(expected[parts[0]], expected[parts[1]], parts[2])
        jitted(a[parts[0]], a[parts[1]], parts[2])
        assert np.array_equal(a, expected)
    assert jitted.stats.calls == {"numba": 3, "cpu": 3} and sum(jitted.stats.fallbacks.values()) == 3
