"""Loops that their own results end are regions, and a GPU runs several of their steps between two waits."""

import numpy as np

import polyacc
from tests.jit.call.test_processes import ctrl_c
from tests.support.compare import Pair, described, floats
from tests.support.isolation import Log, simulate


def conjugate_gradients(diagonal, b, tolerance, steps):
    x = np.zeros_like(b)
    residual = b.copy()
    direction = b.copy()
    size, count = np.sum(residual * residual), -1
    for count in range(steps):
        pushed = diagonal * direction
        alpha = size / np.sum(direction * pushed)
        x += alpha * direction
        residual -= alpha * pushed
        size, before = np.sum(residual * residual), size
        if size < tolerance:
            break
        direction = residual + size / before * direction
    return x, count


def jacobi(u, v, history, tolerance):
    change, count = 1.0, 0
    while change > tolerance:
        change = 0.0
        for i in range(1, len(u) - 1):
            v[i] = 0.25 * (u[i - 1] + u[i + 1])
            change = max(change, abs(v[i] - u[i]))
        u, v = v, u
        history[count % len(history)] = change
        count += 1
    return u, count, change


def bounded(u, v, tolerance, most):
    change, count = 1.0, 0
    while change > tolerance and count < most:
        v[:] = 0.5 * u
        change = np.sum(np.abs(v - u))
        u, v = v, u
        count += 1
    return u, count


def halve(a, b, out, least, steps):
    for t in range(steps):
        total = 0
        for i in range(len(a)):
            b[i] = a[i] // 2
            total += b[i]
        if total < least:
            return b, t
        for i in range(len(a)):
            out[i] = 1000 // total + a[i]
        a, b = b, a
        if total % 7 == 0:
            break
    return a, -1


def shrink(a, tolerance):
    a += 1
    size, count = 1.0, 0
    while size > tolerance:
        a *= 0.5
        size = np.sum(a * a)
        count += 1
    return count


def test_a_loop_that_its_arguments_skip_ends_at_once(target):
    pair = Pair(shrink, target)
    for tolerance in (0.01, 2.0, np.nan):
        pair.offloads(floats(50), tolerance)


def renewed(u, tolerance, most):
    x, change, count = u.copy(), 1.0, 0
    while change > tolerance and count < most:
        new = x.copy()
        new[1:-1] = 0.25 * (x[:-2] + x[2:])
        change = np.abs(new - x).max()
        x = new
        count += 1
    return x, count


def test_each_step_may_make_its_array_anew(device):
    pair = Pair(renewed, device)
    for tolerance, most in [(1e-3, 99), (1e-3, 3), (2.0, 99)]:
        pair.offloads(floats(99), tolerance, most)


def test_conjugate_gradients_end_in_numbas_step(target):
    pair, diagonal = Pair(conjugate_gradients, target, tolerance=1e6), 2 + floats(300)
    for tolerance, steps in [(1e-9, 100), (1e-9, 5), (1e9, 100), (1e-9, 0)]:
        pair.offloads(diagonal, floats(300, seed=1), tolerance, steps)
    assert "its own results end it" in described(pair, diagonal, diagonal, 1.0, 1)
    assert pair.agrees(diagonal, np.zeros(300), -1.0, 10**9).fallbacks  # it divides by zero, and ends there


def test_swapped_buffers_have_their_names_after_any_step(target):
    pair, u = Pair(jacobi, target), floats(200)
    pair.agrees(u, u.copy(), np.zeros(5), 2.0)
    for tolerance in (0.9, 0.1, 0.05, 1e-12):
        pair.offloads(u, u.copy(), np.zeros(5), tolerance)


def test_a_while_with_two_tests_may_swap_too(target):
    pair, u = Pair(bounded, target), floats(200)
    for most in (1, 2, 99):
        pair.offloads(u, u.copy(), 0.01, most)
    assert "the `while` loop stays sequential, on the host: its own results end it" in described(pair, u, 2 * u, 0.1, 9)


def test_nothing_is_written_past_either_exit(target):
    pair = Pair(halve, target)
    for scale in (1, 5, 100, 1001, 77777):
        for least, steps in [(10**9, 9), (50, 99), (50, 3), (50, 2)]:
            pair.offloads(np.arange(70) * scale, np.zeros(70, np.int64), np.full(70, -1), least, steps)
    assert pair.agrees(np.ones(70, np.int64), np.ones(70, np.int64), np.full(70, -1), 0, 9).fallbacks


def count_waits():
    jitted, diagonal, b = polyacc.jit(conjugate_gradients, target="cuda"), 1.001 + floats(9000), floats(9000, seed=1)
    expected, count = conjugate_gradients(diagonal, b, 1e-3, 1000)
    arguments, log = (polyacc.to_device(diagonal), polyacc.to_device(b)), Log()
    x, ours = jitted(*arguments, 1e-3, 1000)
    launches, waits = len(log.launches()), len(log.copies("d2h"))
    np.testing.assert_allclose(x.copy_to_host(), expected, atol=1e-3)
    assert ours == count and 128 < count < 160
    assert waits == 9 and launches == 2 + 4 * 160 + 1 and log.events("graph")  # after 4, 8, 16, 32, 64, ... steps


def test_a_gpu_is_waited_for_now_and_then():
    simulate(count_waits, "--races", "--order", "shuffle")


def test_ctrl_c_ends_a_loop_that_never_converges(target):
    jitted = polyacc.jit(jacobi, target=target)
    jitted(floats(50), floats(50), np.zeros(5), 0.1)
    with ctrl_c(0.1):
        jitted(floats(50), floats(50), np.zeros(5), -1.0)
