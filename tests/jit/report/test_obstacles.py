"""Obstacles come once for each cause, in the user's names, and in the order of the work that they hold back."""

import math
from collections import namedtuple

import numba
import numpy as np

import polyacc
from polyacc.jit.report.obstacles import survey
from tests.jit.report.test_explain import line_of, prose
from tests.support.compare import floats
from tests.support.isolation import recorded_warnings, simulate

Fields = namedtuple("Fields", "ex hx")


def two_chains(a, b, c):
    for i in range(len(c)):
        c[i] = 0.0
    for i in range(1, len(a)):
        a[i] = math.sin(a[i - 1])
    for j in range(1, len(b)):
        b[j] = math.sin(b[j - 1])


def test_the_sizes_of_the_call_order_the_obstacles():
    jitted = polyacc.jit(two_chains, target="cpu")
    assert survey(jitted).obstacles == ()
    jitted(floats(30), floats(900), floats(5))
    found = survey(jitted)
    hot, cold = found.obstacles
    assert (hot.file, hot.line, hot.subject) == (__file__, line_of(two_chains, 5), "the loop over `j`")
    assert hot.message == f"line {hot.line + 1} reads elements of `b` that an earlier iteration wrote"
    assert hot.remedy == "If the old values were meant, write to a second array"
    assert hot.share > 0.9 > 0.1 > cold.share > found.share > 0
    assert found.offloaded == {line_of(two_chains, 1), line_of(two_chains, 2)}

    report = jitted.explain(floats(90), floats(3), floats(90_000))
    assert [each.subject for each in report.obstacles] == ["the loop over `i`", "the loop over `j`"]
    assert report.share > 0.99 and "1 kernel on the CPU, with almost all of the work" in prose(report)


def test_a_cause_is_told_once_at_the_hot_loop_and_tiny_launches_count_for_nothing():
    def close(p, steps):
        seen = {-1: 0.0}
        for _ in range(steps):
            for i in range(len(p)):
                for j in range(i):
                    d = 0.0
                    for k in range(p.shape[1]):
                        d += (p[i, k] - p[j, k]) ** 2
                    seen[i] = d

    report = polyacc.jit(close, target="cpu").explain(floats(50, 3), 2)
    (only,) = report.obstacles
    assert (only.subject, only.start, only.line) == ("the loop over `i`", line_of(close, 3), line_of(close, 8))
    assert (len(report.rejections), report.share, only.share) == (3, 0, 1)
    assert prose(report).count("is a dictionary") == 1 and "with none of the work" in prose(report)


def test_a_time_loop_and_an_if_around_kernels_hold_nothing_back_and_a_helper_counts():
    @polyacc.jit(target="cpu", fastmath=True)
    def settle(a, loud):
        if loud:
            print("settling")
            while a[0] > 0.5:
                for i in range(len(a)):
                    a[i] *= 0.5
                print("halved")

    def caller(a):
        settle(a, True)

    report = polyacc.jit(caller, target="cpu").explain(floats(900))
    assert "`caller`: the kernels of `settle`, with almost all of the work" in prose(report)
    (only,) = report.obstacles
    assert (only.start, only.call, only.remedy) == (line_of(settle.py_func, 4), line_of(caller, 1), "")
    assert "this `while` loop stays on the host, and launches the kernels inside it" in prose(report)


@numba.njit(inline="always")
def fill(args, a):
    for i in range(len(a)):
        a[i] = args[i]


def test_names_are_those_of_the_source():
    def names(f, grid_v2_x):
        fill({0: 1.0}, f.ex)
        for i in range(1, len(f.hx)):
            f.hx[i] = math.sin(f.hx[i - 1])
        for i in range(len(f.ex)):
            f.ex[i] = np.nanmean(grid_v2_x[i])
        return np.array([2 * x for x in f.hx])

    text = prose(polyacc.jit(names, target="emulate").explain(Fields(floats(9), floats(9)), floats(9, 4)))
    quoted = set(text.split("`")[1::2])
    assert quoted == {"names", "args", "f.ex", "f.hx", "grid_v2_x", "i", "x"}, text


def test_a_subscript_is_not_blamed_if_it_is_known():
    def twice(z):
        for i in range(1, len(z) - 1):
            z[i] = math.tanh(z[i - 1])
            z[i + 1] += z[i]

    (only,) = polyacc.jit(twice, target="cpu").explain(floats(9)).obstacles
    assert "reads elements of `z` that an earlier iteration wrote" in only.message


def test_a_shared_loop_that_carries_a_dependence_is_called_what_it_is():
    def carrying(a, place, out):
        for t in range(len(a)):
            for i in range(1, len(a) - 1):
                a[i] = math.sin(a[i - 1] + a[i + 1])
        for s in range(1, len(out)):
            out[s] += out[s - 1]
        for p in range(len(place)):
            a[place[p]] = out[p]

    jitted = polyacc.jit(carrying, target="emulate", config={"wavefronts": False})
    text = prose(jitted.explain(floats(9), np.arange(9), floats(9)))
    assert all(each in text for each in ("`t` is part of a wavefront", "`s` is a parallel scan", "a parallel scatter"))
    assert "runs in parallel" not in text


def warn_of_the_hot_loop():
    def halved(x):
        while x > 1:
            x /= 2
        return x

    with recorded_warnings() as warned:
        polyacc.jit(lambda x: x + 1, target="cuda")(1.0)
        polyacc.jit(halved, target="cuda")(9.0)
        assert not warned
        jitted = polyacc.jit(two_chains, target="cuda")
        for _ in range(2):
            jitted(floats(30), floats(900), floats(5))
    (warning,) = warned
    assert (warning.category, warning.lineno) == (polyacc.OffloadWarning, line_of(two_chains, 5))
    assert "almost none of its work is offloaded: the loop over `j` runs as numba's own" in str(warning.message)
    assert jitted.stats.calls == {"cuda": 2}


def test_a_trivial_kernel_does_not_silence_the_warning_and_scalar_helpers_give_none():
    simulate(warn_of_the_hot_loop)
