"""The table of buffers: what host code costs between regions, and what the journal recovers."""

import sys
import warnings
from contextlib import contextmanager
from unittest import mock

import numba
import numpy as np
import pytest

import polyacc
from polyacc.runtime import journal, staging, table
from polyacc.runtime.device import Fault
from polyacc.runtime.emulator import Emulator
from tests.support.compare import Pair, assert_same, clone, floats, integers
from tests.support.isolation import Log, simulate
from tests.support.producers import OnDevice

SIDE = 40


@numba.njit
def seed():
    np.random.seed(1)


@numba.njit
def wavelet(t):
    return np.sin(0.1 * t)


def draws(a, b, log, steps):
    for _ in range(steps):
        kick = np.random.random()
        for i in range(1, SIDE - 1):
            for j in range(1, SIDE - 1):
                b[i, j] = 0.25 * (a[i - 1, j] + a[i + 1, j] + a[i, j - 1] + a[i, j + 1]) + kick
        a, b = b, a


def logs(a, b, log, steps):
    for t in range(steps):
        for i in range(1, SIDE - 1):
            for j in range(1, SIDE - 1):
                b[i, j] = 0.25 * (a[i - 1, j] + a[i + 1, j] + a[i, j - 1] + a[i, j + 1])
        a, b = b, a
        log[t] = np.random.random() + a[3, 4]


def swaps(a, b, log, steps):
    v = np.zeros_like(a)
    while steps * steps > 0:
        for i in range(1, SIDE - 1):
            for j in range(1, SIDE - 1):
                v[i, j] = 0.25 * (a[i - 1, j] + a[i + 1, j] + a[i, j - 1] + a[i, j + 1])
        a, v = v, a
        steps -= 1


def prints(a, b, log, steps):
    for t in range(steps):
        change = 0.0
        for i in range(1, SIDE - 1):
            for j in range(1, SIDE - 1):
                b[i, j] = 0.25 * (a[i - 1, j] + a[i + 1, j] + a[i, j - 1] + a[i, j + 1])
                change = max(change, abs(b[i, j] - a[i, j]))
        a, b = b, a
        print(t, change)


def injects(a, b, log, steps):
    for t in range(steps):
        a[-5, t % SIDE] += wavelet(t) * np.random.random()
        for i in range(1, SIDE - 1):
            for j in range(1, SIDE - 1):
                b[i, j] = 0.25 * (a[i - 1, j] + a[i + 1, j] + a[i, j - 1] + a[i, j + 1])
        a, b = b, a


LOOPS = (draws, logs, swaps, prints, injects)


def arguments(steps):
    return floats(SIDE, SIDE), floats(SIDE, SIDE, seed=1), np.zeros(100), steps


class Seeded:
    def __init__(self, function):
        self._function = function

    def __getattr__(self, name):
        return getattr(self._function, name)

    def __call__(self, *args):
        seed()
        return self._function(*args)


def seeded_pair(function, target, **options):
    pair = Pair(function, target, exact=True, **options)
    pair.jitted, pair.reference = Seeded(pair.jitted), Seeded(pair.reference)
    return pair


@contextmanager
def python_calls():
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        yield calls
    finally:
        sys.setprofile(None)


def cross_the_bus_once():
    size = 8 * SIDE * SIDE
    for function in LOOPS:
        jitted = polyacc.jit(target="cuda", exact=True)(function)
        for move in (np.copy, polyacc.to_device):
            expected = arguments(20)
            given = [move(each) for each in expected[:3]]
            Seeded(numba.njit(function))(*expected)
            log = Log()
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                Seeded(jitted)(*given, 20)
            results = [np.asarray(each) for each in given]
            assert_same(results, list(expected[:3]))
            inward, outward = ([n for n in log.copies(way) if n > 1000] for way in ("h2d", "d2h"))
            on_host = (2 - (function is swaps)) * (move is np.copy)
            assert inward == [size] * on_host, (function, move, inward)
            assert len(outward) <= 2 and len(log.launches()) >= 20 and not log.events("error")
        assert len(jitted.signatures) == 1 and jitted.stats.calls == {"cuda": 2}


def move_one_element():
    @polyacc.jit
    def poke(a, i, j, k, v):
        a[i, j, k] += v
        return a[-1, 0, 1]

    a = polyacc.to_device(values := floats(9, 9, 9))
    log = Log()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert poke(a, 2, -3, 4, 1.5) == values[-1, 0, 1]
    assert (log.copies("h2d"), log.copies("d2h")) == ([8], [8, 8])
    values[2, -3, 4] += 1.5
    assert_same(a.copy_to_host(), values)


def test_each_array_crosses_the_bus_at_most_once_each_way():
    simulate(cross_the_bus_once)


def test_an_element_of_a_device_array_moves_alone():
    simulate(move_one_element)


@pytest.mark.parametrize("function", LOOPS)
def test_a_warm_step_enters_no_python(function, device):
    pair, counts = seeded_pair(function, device), []
    assert pair.agrees(*arguments(20)).calls == {device: 1}
    for move in (np.copy, *[polyacc.to_device] * (device == "cuda")):
        for steps in (20, 20, 90):
            given = [move(each) for each in arguments(steps)[:3]]
            with python_calls() as calls:
                pair.jitted(*given, steps)
            counts.append(sum(map(calls.count, ("_on_region", "_on_ask", "_on_event"))))
        assert counts[-2] == counts[-1] <= 5 and counts[0] > 0


def meddles(a, b, weights, divisors, steps):
    """Between the launches, host code reads and writes elements, rewrites an input, and looks at a whole result."""
    seen = []
    for t in range(steps):
        for k in range(len(weights)):
            weights[k] = np.random.random()
        a[t] += np.random.random()
        c = np.empty_like(a)
        for i in range(len(a)):
            c[i] = a[i] * weights[i % 4] + b[i] / (divisors[i] - t)
        seen.append(c[2])
        for i in range(len(a)):
            a[i], b[i] = c[i] - b[i], 0.5 * a[i]
        if t % 3 == 2:
            seen.append(np.delete(b, 0)[1])
    return seen


def meddling_arguments(least=100):
    return floats(60), floats(60, seed=1), floats(4), integers(least, least + 5, 60), 7


def rebinds(a, b, weights, divisors, steps):
    """Each step yields an array and abandons one."""
    u = a + b
    for t in range(steps):
        rate = np.random.random()
        u = rate * u[::-1] + a
        np.random.random()
        for i in range(len(a)):
            b[i] += u[i] / (divisors[i] - t)
        a[t] = np.random.random()
    return u


@pytest.fixture(scope="module", params=[meddles, rebinds])
def meddling(request):
    return seeded_pair(request.param, "emulate")


@pytest.mark.parametrize("operation", ["allocate", "upload", "download", "wait"])
def test_the_journal_recovers_from_a_fault_at_any_point(operation, meddling):
    original = getattr(Emulator, operation)
    with mock.patch.object(Emulator, operation, autospec=True, side_effect=original) as spy:
        assert meddling.agrees(*meddling_arguments()).calls == {"emulate": 1}
    assert spy.call_count
    for doomed in range(1, spy.call_count + 1):
        for lasts in (1, 2):

            def fail(*args, first=doomed, lasts=lasts):
                if first <= spy.call_count < first + lasts:
                    raise Fault("injected")
                return original(*args)

            with mock.patch.object(Emulator, operation, autospec=True, side_effect=fail) as spy:
                with mock.patch.object(Emulator, "give_up"):
                    meddling.agrees(*meddling_arguments())


@pytest.mark.parametrize("step", [1, 4, 5])
def test_a_trap_late_in_the_journal_leaves_what_numba_leaves(step, device):
    stats = seeded_pair(meddles, device).agrees(*meddling_arguments(step))
    assert sum(count for reason, count in stats.fallbacks.items() if "raise" in reason) == 1


@pytest.mark.parametrize("limit", [(journal, "_WORDS", 70), (table, "_LEAST_BACKLOG", 0), (table, "_MOST_BUFFERS", 2)])
def test_the_limits_of_a_table_only_cost_copies(limit, meddling):
    with mock.patch.object(*limit), mock.patch.object(table, "_spare", {}):
        assert meddling.agrees(*meddling_arguments()).calls == {"emulate": 1}
        meddling.agrees(*meddling_arguments(5))


def pokes(a, divisors, steps):
    for t in range(steps):
        c = np.empty_like(a)
        for i in range(len(a)):
            c[i] = 0.5 * a[i]
        c[len(a) // 2] = np.random.random()
        for i in range(len(a)):
            a[i] = c[i] + 1 / (divisors[i] - t)


def test_the_journal_keeps_an_element_of_an_array_that_is_dropped(device):
    seeded_pair(pokes, device).agrees(floats(4000), np.full(4000, 3), 5)


def shuffles(small, large, steps):
    for _ in range(steps):
        for i in range(len(small)):
            small[i] += 1.0
        for i in range(len(large)):
            large[i] += small[i % 4]
        np.random.shuffle(small)


def test_a_fault_in_fetching_an_array_for_host_code_to_write_loses_nothing():
    with mock.patch.object(Emulator, "download", side_effect=Fault("injected")):
        assert seeded_pair(shuffles, "emulate").agrees(floats(4), floats(50), 3).fallbacks


def overlaps(a, large, steps):
    for t in range(steps):
        part = a[t % 2 :][:4]
        np.random.random()
        for i in range(len(part)):
            part[i] += 1.0
            large[i] += part[i]


def test_a_journal_never_outgrows_its_memory():
    pair, begin = seeded_pair(overlaps, "emulate"), journal.Journal.begin

    def checked(self):
        assert len(self) <= journal._WORDS
        begin(self)

    for words in range(60, 90):
        with mock.patch.object(journal, "_WORDS", words), mock.patch.object(table, "_spare", {}):
            with mock.patch.object(journal.Journal, "begin", checked):
                pair.agrees(floats(5), floats(50), 12)


def samples(a, steps):
    for _ in range(steps):
        c = np.empty_like(a)
        np.random.random()
        for i in range(len(a)):
            c[i] = a[i] + 1.0
            a[i] = c[i]
        np.random.seed(int(a[3]))


@pytest.mark.parametrize(
    ("owner", "name", "calls", "steps"), [(Emulator, "release", 3, 0), (staging.HostBuffer, "note_delivered", 1, 5)]
)
def test_ctrl_c_leaves_no_element_apart_from_its_array(owner, name, calls, steps):
    original = getattr(owner, name)

    def interrupted(*args):
        result = original(*args)
        if spy.call_count == calls:
            raise KeyboardInterrupt
        return result

    with (
        mock.patch.object(owner, name, autospec=True, side_effect=interrupted) as spy,
        pytest.raises(KeyboardInterrupt),
    ):
        polyacc.jit(target="emulate")(samples)(a := np.zeros(9), 5)
    assert a.tolist() == [steps] * 9


WATCHED = np.zeros(SIDE)


def peek():
    WATCHED[1] += 1.0
    return WATCHED[0]


@numba.njit
def peeking():
    with numba.objmode(value="float64"):
        value = peek()
    return value


def test_python_that_a_helper_runs_sees_the_arrays_of_the_host(device):
    def watched(a, seen):
        for t in range(len(seen)):
            for i in range(len(a)):
                a[i] += 1.0
            seen[t] = peeking()

    jitted, seen, WATCHED[:] = polyacc.jit(target=device)(watched), np.zeros(3), 0.0
    jitted(WATCHED, seen)
    assert (seen.tolist(), WATCHED[:3].tolist(), jitted.stats.calls) == ([1, 2, 3], [3, 6, 3], {device: 1})


def rows_then_whole(m, steps):
    for t in range(steps):
        for i in range(m.shape[0]):
            for j in range(m.shape[1]):
                m[i, j] = 0.5 * m[i, j] + 1.0
        column = m[:, np.random.randint(m.shape[1])]
        for x in m[t, :2]:
            np.random.seed(int(abs(x) * 100))
        for i in range(len(column)):
            column[i] += t


def test_a_view_of_an_array_on_the_device_uses_that_array(device):
    assert seeded_pair(rows_then_whole, device).agrees(floats(9, 7), 6).calls == {device: 1}


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore::polyacc.OffloadWarning")
@pytest.mark.parametrize("options", [{}, {"nogil": True}, {"parallel": True}])
def test_one_compilation_serves_arrays_wherever_they_are(options):
    jitted = polyacc.jit(target="cuda", exact=True, **options)(meddles)
    expected = meddling_arguments()
    result = Seeded(numba.njit(meddles))(*expected)
    for stays in (lambda array: True, lambda array: False, lambda array: len(array) == 4):
        given = clone(meddling_arguments())
        outcome = Seeded(OnDevice(jitted, stays=stays))(*given)
        assert_same((outcome, given), (result, expected))
    assert len(jitted.signatures) == 1 and jitted.stats.calls == {"cuda": 3}
