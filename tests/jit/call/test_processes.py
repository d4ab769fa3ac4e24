"""Threads, forked and spawned workers, the end of the interpreter, and Ctrl-C."""

import gc
import multiprocessing
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import llvmlite.binding as llvm
import numpy as np
import pytest

import polyacc
from polyacc.codegen.native import release_llvm
from polyacc.jit.call.variants import WORKER
from polyacc.runtime.table import BufferTable
from tests.support.compare import Pair, floats
from tests.support.isolation import in_fork, recorded_warnings, simulate


def increment(a, start, stop):
    for i in range(start, stop):
        a[i] += 1.0


@polyacc.jit(target="cpu")
def total(a):
    s = 0.0
    for i in range(len(a)):
        s += a[i]
    return s


def test_threads_compile_and_call_at_once(target):
    jitted = polyacc.jit(increment, target=target)

    def work(k):
        a = np.zeros(50_000 + k, (np.float32, np.float64)[k % 2])
        for _ in range(10):
            jitted(a, 0, len(a))
        return set(a.tolist())

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [{10.0}] * 8
    assert jitted.stats.calls == {target: 80}


def test_threads_that_write_to_parts_of_one_array_lose_nothing(target):
    jitted, a = polyacc.jit(increment, target=target), np.zeros(40_000)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda k: jitted(a, k % 4 * 10_000, (k % 4 + 1) * 10_000), range(100)))
    assert set(a.tolist()) == {25.0} and jitted.stats.calls == {target: 100}


def test_an_importable_function_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(total)) is total


def use(jitted):
    a = np.zeros(200_000)
    jitted(a, 0, len(a))
    return total(a), dict(jitted.stats.calls)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_process_compiles_a_function_once(method):
    total(np.ones(1_000_000))  # a forked child inherits the compile worker's pipes and a pool without threads
    jitted = polyacc.jit(increment, target="emulate")
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.map(use, [jitted] * 2, 1) == [(200_000, {"emulate": 1}), (200_000, {"emulate": 2})]
    assert use(jitted) == (200_000, {"emulate": 1})


def fork_and_exit():
    jitted = polyacc.jit(increment, target="cuda")

    def call(where):
        a, before = np.zeros(100), jitted.stats.calls
        jitted(a, 0, 100)
        assert a.sum() == 100 and jitted.stats.calls - before == {where: 1}

    def call_after_fork():
        with recorded_warnings() as warned:
            call("numba")
        assert ["spawn" in str(warning.message) for warning in warned] == [True]

    assert in_fork(call, "cuda")
    call("cuda")
    assert in_fork(call_after_fork)
    call("cuda")


def call_at_exit():
    Pair(increment, "cuda").offloads(floats(100), 0, 100)
    print(total(np.ones(1_000_000)))


def test_the_gpu_across_a_fork_and_after_polyacc_has_cleaned_up():
    first = "import atexit; atexit.register(lambda: module.call_at_exit())"
    assert simulate(fork_and_exit, first=first) == "1000000.0\n"


@contextmanager
def ctrl_c(after):
    """The signal comes from a timer of the system, as a thread would need the GIL."""
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, after)
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_ctrl_c_ends_a_compilation():
    pair = Pair(increment, "emulate")
    pair.jitted.inspect_scop(floats(10), 0, 10)
    worker = WORKER._process
    worker.send_signal(signal.SIGSTOP)
    with ctrl_c(0.2):
        pair.jitted(floats(10), 0, 10)
    assert worker.returncode == -signal.SIGKILL
    pair.offloads(floats(10), 0, 10)


def test_ctrl_c_within_llvms_lock_does_not_block_other_threads():
    pair, lock = Pair(increment, "cpu"), llvm.ffi.lib._lock
    with mock.patch.object(lock, "_cblist", [(mock.Mock(side_effect=[KeyboardInterrupt, *[None] * 10**5]), int)]):
        gc.disable()  # a finaliser would swallow it
        try:
            with pytest.raises(KeyboardInterrupt):
                pair.jitted(floats(10), 0, 10)
        finally:
            gc.enable()
    assert not release_llvm()
    pair.offloads(floats(10), 0, 10)


def counted_sweeps(a, b, steps):
    for _ in range(steps):
        for i in range(1, len(a) - 1):
            b[i] = 0.5 * (a[i - 1] + a[i + 1])
        for i in range(1, len(a) - 1):
            a[i] = 0.5 * (b[i - 1] + b[i + 1])


def swapped_sweeps(a, b, steps):
    for _ in range(steps):
        for i in range(1, len(a) - 1):
            b[i] = 0.5 * (a[i - 1] + a[i + 1])
        a, b = b, a


@pytest.mark.parametrize("function", [counted_sweeps, swapped_sweeps])
def test_ctrl_c_ends_a_host_loop_and_its_session(function, target):
    pair = Pair(function, target)
    assert pair.agrees(floats(50), floats(50), 2).calls == {target: 1}
    with mock.patch.object(BufferTable, "give_back", autospec=True, side_effect=BufferTable.give_back) as close:
        with ctrl_c(0.05):
            pair.jitted(floats(50), floats(50), 10**8)
    assert close.called == (target != "cpu")
    assert pair.agrees(floats(50), floats(50), 2).calls == {target: 1}


def test_the_first_kernels_are_built_while_numba_compiles_the_host_code():
    def halve(a):
        for i in range(len(a)):
            a[i] /= 2

    with mock.patch.object(WORKER, "_send", wraps=WORKER._send) as send:
        polyacc.jit(halve)(floats(9))
        assert send.call_count == 0
        with mock.patch.object(WORKER, "run", wraps=WORKER.run) as run:
            Pair(halve, "cpu").offloads(floats(9))
        assert send.call_count == 1 and run.call_args.args[1] is True


def test_a_build_that_nobody_wants_is_not_taken_for_another():
    def double(a, names):
        if "a" in names:
            for i in range(len(a)):
                a[i] *= 2

    def halve(a):
        for i in range(len(a)):
            a[i] /= 2

    (pair := Pair(double, "cpu")).agrees(floats(9), "b")
    assert WORKER._ahead
    Pair(halve, "cpu").offloads(floats(9))
    pair.offloads(floats(9), "a")
