"""What other threads and signal handlers see of a call, and which memory it touches."""

import contextlib
import ctypes
import math
import mmap
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numba
import numpy as np
import pytest

import polyacc
from polyacc.runtime.assignments import Assignment, assign
from polyacc.runtime.table import BufferTable
from tests.support.compare import Pair, assert_same, floats, integers
from tests.support.isolation import run_alone


def counted(total, x, count):
    before = count[0]
    for i in range(len(total)):
        for k in range(len(x)):
            total[i] += x[k, i]
    count[0] = before + np.delete(np.ones(2), 0)[0]  # which ends the region


def test_calls_from_threads_take_turns_from_the_first(target):
    function, total, count = polyacc.jit(counted, target=target), np.zeros(20_000), np.zeros(1)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: function(total, np.ones((8, 20_000)), count), range(60)))
    assert (set(total), count[0], function.stats.calls) == ({480}, 60, {target: 60})


def test_a_busy_thread_does_not_starve_another(device):
    function, done = polyacc.jit(counted, target=device), threading.Event()
    args = np.zeros(5000), np.ones((8, 5000)), np.zeros(1)
    function(*args)

    def busy():
        while not done.is_set():
            function(*args)

    (thread := threading.Thread(target=busy)).start()
    try:
        before = args[2][0]
        for _ in range(20):
            function(*args)
        assert args[2][0] - before < 400
    finally:
        done.set()
        thread.join()


def test_python_threads_do_not_see_a_warm_call_half_done():
    @polyacc.jit(target="cpu")
    def both(a, b):
        for i in range(len(a)):
            a[i] += math.floor(math.cos(a[i]) * 0) + 1
        a[0] = np.delete(a[:2], 1)[0]  # which ends the region
        for i in range(len(b)):
            b[i] += math.floor(math.cos(b[i]) * 0) + 1

    pair, seen, done = np.zeros((2, 400_000)), set(), threading.Event()
    both(*pair)

    def watch():
        while not done.is_set():
            first, second = pair[:, -1].tolist()
            seen.add(first - second)

    (thread := threading.Thread(target=watch)).start()
    for _ in range(15):
        both(*pair)
    done.set()
    thread.join()
    assert (seen, both.stats.calls) == ({0}, {"cpu": 16})


@contextlib.contextmanager
def alarms(handler, seconds):
    before = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def wavefront(a, b, steps):
    for _ in range(steps):
        for i in range(1, len(a)):
            for j in range(1, len(a)):
                a[i, j] += 1 + 0 * (a[i - 1, j] + a[i, j - 1])


def two_sweeps(a, b, steps):
    for _ in range(steps):
        for i in range(1, len(a) - 1):
            for j in range(1, len(a) - 1):
                b[i, j] = a[i, j] + 1 + 0 * (a[i - 1, j] + a[i + 1, j] + a[i, j - 1])
        for i in range(1, len(a) - 1):
            for j in range(1, len(a) - 1):
                a[i, j] = b[i, j] + 0 * (b[i - 1, j] + b[i + 1, j] + b[i, j + 1])


def transposing(a, b, steps):
    for _ in range(steps):
        for i in range(len(a)):
            for j in range(len(a)):
                b[i, j] = a[j, i] + 1
        for i in range(len(a)):
            for j in range(len(a)):
                a[i, j] = b[j, i]


@pytest.mark.parametrize("function", [wavefront, two_sweeps, transposing])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_handler_and_the_caller_after_it_see_whole_time_steps(function, where):
    jitted, side, seen = polyacc.jit(function, target=where), 400 if where == "cpu" else 66, []
    arrays = [np.zeros((side, side)) for _ in range(2)]
    arrays = arrays if where == "cpu" else list(map(polyacc.to_device, arrays))
    changed = arrays[: 1 if function is wavefront else 2]
    jitted(*arrays, 20)

    def steps_done():
        return set(np.unique([(a if where == "cpu" else a.copy_to_host())[1:-1, 1:-1] for a in changed]))

    def handler(*_):
        seen.append(steps_done() if where == "cpu" else {0})
        if len(seen) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), alarms(handler, 0.05):
        jitted(*arrays, 10**7)
    assert [len(each) for each in (*seen[:3], steps_done())] == [1] * 4
    assert min(steps_done()) > 20
    assert jitted.stats.calls == {where: 1}


@pytest.mark.parametrize("length", [1 << 10, 1 << 17])
def test_no_handler_sees_half_of_the_results(length):
    arrays, seen = np.zeros((16, length), np.uint64), set()
    with alarms(lambda *_: seen.add(len(set(arrays[:, -1].tolist()))), 3e-4):
        for step in range(1, 40):
            assign([Assignment(row, np.full_like(row, step)) for row in arrays])
    assert seen <= {1}
    assert (arrays == 39).all()


def clipped(a, x):
    for i in range(len(a)):
        for j in range(a.shape[1]):
            if x[i, j] > 0 and a[i, j] < 5:
                a[i, j] = x[i, j]


def even_rows(a, x):
    for i in range(0, len(a), 2):
        for j in range(a.shape[1]):
            a[i, j] += 1 / math.sin(x[i, j])


def chosen_rows(a, x):
    for i in range(len(a)):
        for j in range(a.shape[1]):
            if x[i, 0] > 0:
                a[i, j] = 1 / (math.sin(x[i, j]) + a[i, j])


def guarded_sums(a, x):
    for i in range(len(a)):
        for j in range(a.shape[1]):
            if x[i, j] > 0:
                a[i, 0] += x[i, j]


def histogram(a, x):
    for i in range(len(x)):
        for _ in range(40):
            for j in range(x.shape[1]):
                a[2 * int(x[i, j] * x[i, j] * 20), int(abs(x[i, j]) * 9)] += 1


def longest_paths(a, x):
    for i in range(len(a)):
        for k in range(len(x)):
            for j in range(a.shape[1]):
                if x[i, k] * abs(x[k, j]) > a[i, j]:
                    a[i, j] = x[i, k] * abs(x[k, j])


def integer_maxima(a, x):
    whole = a.view(np.int64)
    for i in range(len(a)):
        for j in range(a.shape[1]):
            if int(x[i, j] * 99) > whole[i, 0]:
                whole[i, 0] = int(x[i, j] * 99)


def separate_regions(a, x):
    for row in (0, 2, 6):
        for j in range(a.shape[1]):
            a[row, j] = x[row, j] + a[1, j]


def write_beside_read_only_rows():
    """A store to one of the odd rows would end the process."""
    shape, libc = (200, mmap.PAGESIZE // 8), ctypes.CDLL(None)
    x = np.abs(floats(*shape)) + 0.1
    x[1::2] *= -1
    trapping = x.copy()
    trapping[100, 7] = 0
    for function in (
        clipped,
        even_rows,
        chosen_rows,
        guarded_sums,
        histogram,
        longest_paths,
        integer_maxima,
        separate_regions,
    ):
        jitted = polyacc.jit(function)
        for given in (x, trapping):
            a, wanted = np.frombuffer(mmap.mmap(-1, x.nbytes)).reshape(shape), np.zeros(shape)
            for row in a[1::2]:
                assert not libc.mprotect(ctypes.c_void_p(row.ctypes.data), ctypes.c_size_t(row.nbytes), mmap.PROT_READ)
            for each, array in ((jitted, a), (numba.njit(function), wanted)):
                with contextlib.suppress(ZeroDivisionError):
                    each(array, given)
            np.testing.assert_allclose(a, wanted, rtol=1e-13)
        assert jitted.stats.calls[os.environ["POLYACC_TARGET"]], function


def test_an_element_that_is_not_written_is_never_stored_to(target):
    run_alone(write_beside_read_only_rows, POLYACC_TARGET=target)


def test_what_another_thread_writes_during_a_call_lasts(device):
    def halves(z, x):
        for i in range(len(z)):
            x[i] = z[i].real
        for row in (0, 1):
            for i in range(row, len(z)):
                if x[i] > 0:
                    z[i] = -0.0 + 1j * row

    z, commit = floats(600).view(complex), BufferTable.commit
    z[z.real <= 0] = math.nan
    wanted = z.copy()
    numba.njit(halves)(wanted, np.zeros(300))
    wanted[others := np.isnan(z)] = 7

    def meddle(session):
        z[others] = 7
        commit(session)

    function = polyacc.jit(halves, target=device)
    with mock.patch.object(BufferTable, "commit", meddle):
        function(z, np.zeros(300))
    assert_same(z, wanted)
    assert function.stats.calls == {device: 1}


def test_views_of_one_array_in_two_shapes(target):
    def both_shapes(a, flat, steps):
        for t in range(steps):
            a[t, 1:-1] += 1.0
            a, flat = a, flat
            for i in range(0, len(flat), 3):
                flat[i] *= 2

    a = floats(30, 40)
    Pair(both_shapes, target).agrees(a, a.reshape(-1), 3)


@pytest.mark.parametrize("layout", [np.array, np.asfortranarray, lambda a: a[::-1, ::2]])
def test_a_trap_takes_back_a_box_or_single_elements(layout):
    def inner_box(a, x, count):
        for i in range(2, count):
            for j in range(1, a.shape[1] - 3):
                a[i, j] += 1 / (math.sin(x[i]) * a[i, j])

    def scattered(a, x, count):
        for i in range(count):
            for j in range(0, a.shape[1], 3):
                a[i, j] += 1 / (math.sin(x[i]) * a[i, j])

    x = floats(600)
    x[400] = 0
    for function in (inner_box, scattered):
        pair = Pair(function, "cpu")
        for a in (floats(600, 300), floats(600, 600).view(complex)):
            pair.offloads(layout(a), x, 300).falls_back(layout(a), x, 500, because="raise an exception")


def status_in_mib(key):
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) for line in file if line.startswith(key)) >> 10


def peak_growth(call):
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = status_in_mib("VmRSS")
    call()
    return status_in_mib("VmHWM") - before


def use_little_memory():
    def picked_rows(a, rows):
        for k in range(len(rows)):
            for j in range(a.shape[1]):
                a[rows[k], j] = 1 / math.sin(a[rows[k], j])

    def first_rows(a, rows):
        for k in range(len(rows)):
            for j in range(a.shape[1]):
                a[k, j] = 1 / math.sin(a[k, j])

    def one_column(a, rows):
        for k in range(len(a)):
            if a[k, 3] > 0:
                a[k, 3] = 1 / math.sin(a[k, 3])

    def distances(x, best):
        for i in range(len(x)):
            d = np.empty(len(x))
            for j in range(len(x)):
                d[j] = np.sum((x[i] - x[j]) ** 2)
            for j in range(len(x)):
                best[j] = 0.5 * best[j] + d[j]

    a = np.ones((10_000, 2000))
    cases = (
        (picked_rows, a, integers(0, 100, 30)),
        (one_column, a, np.arange(1)),
        (first_rows, a, np.arange(100)),
        (distances, floats(5000, 4), floats(5000)),
    )
    for function, *args in cases:
        jitted = polyacc.jit(function, target="cpu")
        jitted(*args)
        assert peak_growth(lambda: jitted(*args)) < 40, function  # noqa: B023
        assert jitted.stats.calls == {"cpu": 2}, jitted.stats


def test_scratch_and_undo_memory_are_in_proportion():
    run_alone(use_little_memory)
