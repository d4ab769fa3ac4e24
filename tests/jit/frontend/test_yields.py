"""Arrays that a region makes, and that later code or the caller gets."""

import numba
import numpy as np
import pytest
from numba.core.runtime import _nrt_python, rtsys

import polyacc
from tests.support.compare import Pair, described, falls_back, floats, integers, offloads


def test_an_expression_is_returned(target):
    def axpy(a, x, y):
        return a * x + y

    pair = offloads(axpy, target, 2.5, floats(100), floats(100, seed=1), exact=True)
    pair.offloads(2.5, floats(1), floats(7)).offloads(2.5, floats(0), floats(0))
    with pytest.raises(ValueError, match="unable to broadcast"):
        pair.jitted(2.5, floats(5), floats(7))


def test_results_have_numbas_layout(target):
    def several(a, n):
        doubled, zeros = 2 * a, np.zeros((n, 3), np.int32)
        for i in range(n):
            zeros[i, i % 3] = i
        return doubled, (zeros, n + 1), a.copy(), np.empty_like(a[:0])

    offloads(several, target, floats(5, 7).T, 4, exact=True).offloads(floats(5, 7).T, 0)


def test_results_share_memory_where_numbas_do(target):
    def views(a):
        b = c = a + 1
        tail = a[1:]
        tail *= 2
        return b, c.T, b[::-2, 1], tail, a + 1

    a = floats(5, 4)
    b, transposed, column, tail, other = offloads(views, target, a, exact=True).jitted(a)
    assert np.shares_memory(b, transposed)
    assert np.shares_memory(b, column)
    assert np.shares_memory(a, tail)
    assert not np.shares_memory(b, other)


@numba.njit
def differences(u):
    out = np.zeros_like(u)
    out[1:-1] = u[2:] + u[:-2] - 2 * u[1:-1]
    return out


def stepped(u, steps):
    first = u
    for t in range(steps):
        u = u + 0.1 * differences(u)
        if t == 1:
            first = u
    return first, u


def test_a_loop_rebinds_its_array(target):
    pair, u = Pair(stepped, target, exact=True), floats(50)
    assert pair.agrees(u, 7).calls == {target: 1}
    assert pair.jitted(u, 0)[1] is u


def test_each_branch_makes_the_result(target):
    def either(a, b, adds):
        if adds:
            return a + b
        c = a * b if len(a) > 3 else a - b
        if len(c):
            return c / 2

    pair = Pair(either, target, exact=True)
    for size, adds in [(5, True), (5, False), (2, False)]:
        assert pair.agrees(floats(size), floats(size, seed=1), adds).calls == {target: 1}


def test_a_size_that_the_data_decides_begins_a_region(target):
    def counts(keys):
        top = keys.max()
        found = np.zeros(top + 1, np.int64)
        for key in keys:
            found[key] += 1
        return found

    offloads(counts, target, integers(0, 9, 200))


def test_an_impossible_size_raises_as_in_numba(target):
    def filled(a, n):
        a += 1
        b = np.ones((n, n))
        b *= 2
        return b

    pair = offloads(filled, target, floats(5), 3)
    for n in (-1, 2**27, 2**40):
        assert pair.agrees(floats(5), n).calls == {"numba": 1}


def test_an_empty_array_may_be_too_big():
    pair = offloads(lambda a, n: (a + 1, np.empty((n, n, 0))), "cpu", floats(5), 3)
    assert pair.agrees(floats(5), 2**32).calls == {"numba": 1}


def test_no_array_is_leaked(target):
    def picked(a, index, steps):
        for _ in range(steps):
            b = np.empty_like(a)
            for i in range(len(a)):
                b[i] = 1 / a[index[i]]
            a = b - 1
        return a

    pair = Pair(picked, target)
    pair.agrees(np.full(9, 3.0), integers(0, 9, 9), 5)
    _nrt_python.memsys_enable_stats()
    try:
        before = rtsys.get_allocation_stats()
        pair.jitted(np.full(9, 3.0), integers(0, 9, 9), 5)
        after = rtsys.get_allocation_stats()
    finally:
        _nrt_python.memsys_disable_stats()
    assert after.mi_alloc - before.mi_alloc == after.mi_free - before.mi_free > 0
    with pytest.raises(ZeroDivisionError):
        pair.jitted(np.ones(9), integers(0, 9, 9), 5)


def test_heavy_statements_on_the_host_are_reported():
    def mixed(a, b):
        b += 1
        scratch = np.zeros(3)
        try:
            b *= a
        except Exception:
            scratch[0] = 1
        return np.linalg.eigvalsh(np.outer(a, b) + scratch[0])

    pair = falls_back(mixed, "cpu", floats(4), floats(4), because="`eigvalsh` is not offloaded")
    first = mixed.__code__.co_firstlineno
    assert [each.line - first for each in pair.jitted.explain(floats(4), floats(4)).rejections] == [4, 7]
    assert "this statement runs as numba's own: `eigvalsh`" in described(pair, floats(4), floats(4))


def test_work_is_seen_behind_tuples_and_scalar_signatures():
    @numba.njit
    def inner(pair):
        return (pair[0] * pair[1]).sum()

    @numba.njit
    def series(n):
        return np.sum(1 / np.arange(1, n))

    offloads(lambda pair: inner(pair), "cpu", (floats(9), floats(9)))
    offloads(lambda n: series(n), "cpu", 9)
    offloads(lambda a, rows: a[rows, 1:], "cpu", floats(4, 4), integers(0, 4, 3))


def test_work_that_no_type_shows_is_reported():
    @numba.njit
    def draws(n):
        total = 0.0
        for _ in range(n):
            total += np.random.vonmises(0.0, 1.0)
        return total > -1

    def mixed(n):
        grid = np.logspace(0, 1, n)
        is_drawn = draws(n)
        return is_drawn, sum([x * x for x in grid])

    reasons = [each.reason for each in polyacc.jit(mixed, target="cpu").explain(9).rejections]
    assert all(word in reason for word, reason in zip(["logspace", "random", "comprehension"], reasons, strict=True))


def test_an_array_for_sequential_loops_is_made_on_the_host():
    def running(a):
        out = np.zeros_like(a)
        for i in range(1, len(a)):
            out[i] = np.sin(out[i - 1]) + a[i]
        return out

    assert Pair(running, "emulate").agrees(floats(9)).calls == {"numba": 1}


def test_small_arrays_for_a_host_loop_take_no_launch():
    def walk(a):
        total = 0.0
        for i in range(len(a)):
            row = a[i] * total + 1
            total = np.linalg.eigvalsh(np.diag(row))[0]
        return total

    pair = Pair(walk, "emulate")
    assert pair.agrees(floats(9, 3)).calls == {"numba": 1}
    assert "nothing is offloaded" in (report := described(pair, floats(9, 3)))
    assert "too small for a launch" in report


def test_with_numbas_threads(target):
    jitted, u = polyacc.jit(target=target, parallel=True)(stepped), floats(50)
    np.testing.assert_allclose(jitted(u, 5), numba.njit(stepped)(u, 5))
    assert jitted.stats.calls == {target: 1}


@numba.njit
def relaxed(u, source, tolerance=1e-3, most=50):
    if most < 0:
        raise ValueError("most is negative")
    for step in range(most):
        new = u + 0.2 * (differences(u) + source)
        if np.abs(new - u).max() < tolerance:
            return new, step
        u = new
    return u, most


@numba.njit
def projected(u, most):
    return u - 0.5 * relaxed(np.zeros_like(u), u, most=most)[0]


def test_a_helper_with_a_loop_of_regions_is_inlined(target):
    def simulate(u, most):
        for _ in range(3):
            u = 2 * u + projected(u, most)
        return u

    pair = Pair(simulate, target, exact=True)
    for most in (5, 0):
        assert pair.agrees(floats(40), most).calls == {target: 1}
    pair.agrees(floats(40), -1)
    lines = {kernel.line for kernel in pair.jitted.explain(floats(40), 5).kernels}
    assert relaxed.py_func.__code__.co_firstlineno + 5 in lines


def test_a_helper_keeps_its_own_options():
    @numba.njit(error_model="numpy")
    def scaled(u, n):
        while u[0] < 4:
            u = u * 2
        return u + 1 / n

    def twice(u, n):
        return scaled(u, n)

    assert Pair(twice, "cpu").agrees(np.ones(5), 0).calls == {"numba": 1}


def test_a_helper_for_each_row_stays_a_call():
    def rows(a):
        for i in range(len(a)):
            a[i, 0] = relaxed(a[i], a[0])[1]

    assert Pair(rows, "emulate").agrees(floats(4, 6)).calls == {"numba": 1}


def test_a_value_that_is_only_logged_is_computed_in_a_kernel(capsys):
    def logged(u):
        history, peaks = [], {}
        for t in range(3):
            u *= 2
            history.append(u.sum() / (t + 1))
            print("step", t, u.min())
            peaks[t] = u.max()
            peaks[0] += 1
        return history, peaks[0] + peaks[2]

    pair, u = Pair(logged, "emulate"), floats(400_000).round()
    assert pair.agrees(u).calls == {"emulate": 1}
    lines = capsys.readouterr().out.splitlines()
    assert lines[:3] == lines[3:] and lines[0] == "step 0 -2.0"
    assert [each.line - logged.__code__.co_firstlineno for each in pair.jitted.explain(u).rejections] == [2]
