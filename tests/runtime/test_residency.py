"""What crosses the bus, and that arrays which stay on the device are always right when the host looks."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

from polyacc.runtime.boxes import Window
from polyacc.runtime.cuda import Cuda
from polyacc.runtime.emulator import Emulator
from tests.support.compare import Pair, floats, integers
from tests.support.isolation import Log, simulate

N = 100


@contextmanager
def array_copies():
    """The numbers of copies of at least N bytes so far, in and out."""
    counts = {"upload": 0, "download": 0}

    def counting(device, name):
        original = getattr(device, name)

        def copy(*args):
            (window,) = (arg for arg in args if isinstance(arg, Window))
            counts[name] += window.rows * window.width >= N
            original(*args)

        return mock.patch.object(device, name, copy)

    with counting(Cuda, "upload"), counting(Cuda, "download"):
        with counting(Emulator, "upload"), counting(Emulator, "download"):
            yield counts


def copies(pair, *args):
    with array_copies() as counts:
        assert pair.agrees(*args).calls == {pair.target: 1}
    return counts["upload"], counts["download"]


def heat_until_converged(u, tolerance, most):
    v = u.copy()
    sweeps = 0
    change = tolerance + 1.0
    while change > tolerance and sweeps < most:
        change = 0.0
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                v[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
                change = max(change, abs(v[i, j] - u[i, j]))
        u, v = v, u
        sweeps += 1
    return u, sweeps, change


def count_the_bytes_of_heat():
    pair, u = Pair(heat_until_converged, "cuda"), floats(30, 30)
    for sweeps in (10, 200):
        log = Log()
        assert pair.agrees(u, 0.0, sweeps).calls == {"cuda": 1}
        arrays_out, scalars_out = ([n for n in log.copies("d2h") if (n > 64) == large] for large in (True, False))
        assert (log.copies("h2d"), arrays_out) == ([u.nbytes], [u.nbytes] * 2)  # either buffer may be the result
        assert len(scalars_out) <= 4 + sweeps // 16 and sweeps <= len(log.launches())


def test_heat_moves_the_same_array_bytes_for_10_sweeps_as_for_200():
    simulate(count_the_bytes_of_heat)


def test_only_what_is_read_goes_in_and_only_what_is_written_comes_out(device):
    def add(out, a, b, unused, n):
        for i in range(n):
            out[i] = a[i] + b[i]

    pair, arrays = Pair(add, device), [floats(N, seed=seed) for seed in range(4)]
    assert copies(pair, *arrays, N) == (2, 1)
    assert copies(pair, *arrays, N - 1) == (2, 1)  # the last element of `out` does not come back
    assert copies(pair, arrays[0], arrays[1], arrays[1], arrays[3], N) == (1, 1)


def test_a_host_loop_copies_once_and_a_temporary_never(device):
    def smooth(a, steps):
        b = np.zeros(len(a))
        for _ in range(steps):
            for i in range(1, len(a) - 1):
                b[i] = a[i - 1] + a[i + 1]
            for i in range(1, len(a) - 1):
                a[i] = 0.5 * b[i]

    assert copies(Pair(smooth, device), floats(N), 20) == (1, 1)


def test_scalar_code_on_elements_does_not_end_residency(device):
    def relax(a, b, limit):
        total = 0.0
        while total < limit:
            a[0] = a[1] + 1.0
            for i in range(1, len(a)):
                b[i] = abs(a[i - 1]) + 1.0
            a, b = b, a
            total += a[5]
        return total

    pair = Pair(relax, device)
    assert copies(pair, floats(N), floats(N, seed=1), 200.0) == (2, 2)


def test_a_sequential_loop_beside_a_nest_is_not_run_a_launch_a_step():
    def recur_and_scale(a):
        for i in range(1, len(a)):
            a[i] += abs(a[i - 1])
        for i in range(len(a)):
            a[i] *= 2.0

    pair = Pair(recur_and_scale, "emulate")
    with mock.patch.object(Emulator, "load", autospec=True, side_effect=Emulator.load) as runs:
        assert pair.agrees(floats(N)).calls == {"emulate": 1}
    assert runs.call_count == len(pair.jitted.explain(floats(N)).kernels) == 1


def edges_first(a, b, sweeps):
    while sweeps > 0:
        for j in range(a.shape[1]):
            a[0, j] = 1.0
        a, b = b, a
        for i in range(1, a.shape[0] - 1):
            for j in range(a.shape[1]):
                a[i, j] = b[i - 1, j] + b[i, j] + b[i + 1, j]
        sweeps //= 2


def keep_large_arrays_resident():
    pair = Pair(edges_first, "auto")
    for size, where in ((10, "numba"), (1100, "cuda"), (10, "numba")):
        log = Log()
        assert pair.agrees(floats(size, size), floats(size, size, seed=1), 4).calls == {where: 1}
        assert max(sum(log.copies("h2d")), sum(log.copies("d2h"))) == 2 * 8 * size**2 * (where == "cuda")


def test_under_auto_a_small_nest_on_large_arrays_stays_with_them():
    simulate(keep_large_arrays_resident)


def test_an_array_allocated_in_each_sweep_is_never_mistaken_for_the_one_before(device):
    def grow(a, limit):
        largest = 0.0
        while largest < limit:
            b = np.ones(len(a))
            for i in range(1, len(a)):
                b[i] += abs(a[i - 1])
                largest = max(largest, b[i])
            a = b
        return a

    pair = Pair(grow, device)
    assert copies(pair, floats(N), 5.0)[1] == copies(pair, floats(N), 80.0)[1] == 1


def test_other_views_of_a_resident_array_see_its_changes(device):
    def shrink(a):
        while len(a) > 3:
            for i in range(len(a)):
                a[i] = a[i] * 0.5 + i
            a = a[1:][::-1] if len(a) % 2 else a[::2]

    def rows_and_whole(m, steps):
        while steps > 0:
            row = m[steps]
            for j in range(len(row)):
                row[j] += 1.0
            m = m[::-1]
            for i in range(m.shape[0]):
                for j in range(m.shape[1]):
                    m[i, j] *= 2.0
            steps //= 2

    assert Pair(shrink, device).agrees(floats(N)).calls == {device: 1}
    assert Pair(rows_and_whole, device).agrees(floats(9, 9), 8).calls == {device: 1}


def test_host_code_that_looks_at_an_array_sees_it_up_to_date(device):
    def record(a, steps):
        seen = []
        for _ in range(steps):
            for i in range(len(a)):
                a[i] = a[i] * a[i] - 0.5
            seen.append(a[3])
            a[4] = len(seen)
        return seen

    assert Pair(record, device, exact=True).agrees(floats(N), 4).calls == {device: 1}


def countdown(a, b, divisors, n):
    scale = 1
    while scale < 1000:
        for i in range(len(a)):
            divisors[i] -= 1
            b[i] += a[i] / divisors[i] + scale
        a, b, n = b, a, n - 1
        scale += 10 // n
    return scale


@pytest.mark.parametrize("n, least", [(5, 100), (100, 4), (100, 1)], ids=["host code", "kernel", "first kernel"])
def test_an_exception_in_a_resident_loop_leaves_what_numba_leaves(device, n, least):
    stats = Pair(countdown, device).agrees(floats(N), floats(N, seed=1), integers(least, least + 9, N), n)
    assert stats.calls == {"numba" if least == 1 else device: 1}
    assert sum(count for reason, count in stats.fallbacks.items() if "raise" in reason) == (least < 100)


def test_a_sweep_that_breaks_an_assumption_runs_on_up_to_date_arrays(device):
    def shift(a, b, d):
        while d >= 0:
            for i in range(50):
                b[i + d] = b[i] + a[i]
            a, b, d = b, a, d - 12 - d % 2

    stats = Pair(shift, device).agrees(floats(2 * N), floats(2 * N, seed=1), 84)
    assert stats.calls == {device: 1} and any("`b`" in reason for reason in stats.fallbacks)
