"""Past a limit, or without its compile worker, polyacc gives numba's answer and names the cause."""

import signal
import sys
from unittest import mock

import pytest

import polyacc
from polyacc import worker
from polyacc.jit.call.variants import WORKER
from polyacc.jit.frontend import finder
from polyacc.scop import limits
from tests.support.compare import Pair, floats


def generated(lines):
    namespace = {}
    exec("\n    ".join(["def f(a, b):", *lines]), namespace)
    return namespace["f"]


def stencil(a, b):
    for _ in range(3):
        for i in range(1, a.shape[0] - 1):
            for j in range(1, a.shape[1] - 1):
                b[i, j] = a[i - 1, j] + a[i, j + 1]
        for i in range(1, a.shape[0] - 1):
            for j in range(1, a.shape[1] - 1):
                a[i, j] = b[i + 1, j] + b[i, j - 1]


def arguments():
    return floats(6, 6), floats(6, 6, seed=1)


def gives_up(function, because):
    """The call has numba's result, and both the counts and the report have the cause."""
    pair = Pair(function, "emulate").falls_back(*arguments(), because=because)
    assert any(because in rejection.reason for rejection in pair.jitted.explain(*arguments()).rejections)
    return pair


@pytest.mark.parametrize(
    "limit, value, because",
    [
        ("NEST_DEPTH", 2, "deep"),
        ("STORES_PER_NEST", 1, "more than 1 assignments"),
        ("STATEMENTS_PER_NEST", 1, "more than 1 separate statements"),
        ("MODELLING_OPERATIONS", 10, "too intricate"),
        ("SCHEDULING_SECONDS", 1e-6, "scheduling took more than the limit of 1e-06 s"),
        ("TRANSLATION_SECONDS", 1e-6, "generating code took more than the limit of 1e-06 s"),
    ],
)
def test_a_limit_is_named(limit, value, because, monkeypatch):
    monkeypatch.setattr(limits, limit, value)
    gives_up(stencil, because)


def test_a_parameter_past_the_limit_is_still_right():
    def shifted(a, start):
        for i in range(start, start + len(a)):
            a[i - start] = i

    pair = Pair(shifted, "emulate").offloads(floats(9), limits.PARAMETER_MAGNITUDE // 2)
    assert pair.agrees(floats(9), 2**62).calls == {"numba": 1}


def test_only_so_many_variants_are_compiled(monkeypatch):
    def add(a, b):
        for i in range(len(a)):
            a[i] += b[i]

    monkeypatch.setattr(limits, "VARIANTS_PER_REGION", 1)
    a = floats(9)
    assert Pair(add, "emulate").falls_back(a, a, because="`a` and `b`").offloads(a, floats(9, seed=1))


@pytest.fixture
def new_worker():
    WORKER.stop()
    yield
    WORKER.stop()


def test_a_worker_that_dies_at_work_is_named_and_replaced(new_worker):
    dying = "import os, sys; sys.stdin.buffer.read(1); os.kill(os.getpid(), 9)"
    with mock.patch.object(worker, "_BOOTSTRAP", dying):
        gives_up(stencil, "the compile worker died (Killed")
    Pair(stencil, "emulate").offloads(*arguments())


def test_a_worker_that_died_between_jobs_goes_unnoticed():
    pair = Pair(stencil, "emulate")
    pair.jitted.inspect_scop(*arguments())
    WORKER._process.kill()
    assert WORKER._process.wait() == -signal.SIGKILL
    pair.offloads(*arguments())


def test_a_stuck_worker_is_not_waited_for(new_worker, monkeypatch):
    monkeypatch.setattr(worker, "_BOOTSTRAP", "import sys; sys.stdin.buffer.read()")
    monkeypatch.setattr(worker, "_PATIENCE", 0.001)
    gives_up(stencil, "the compile worker gave no answer")


def test_a_worker_that_cannot_start_is_named(new_worker, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    gives_up(stencil, "the compile worker could not be started")


def test_a_bug_in_the_compiler_warns_and_is_left_to_numba():
    jitted, (a, b), expected = polyacc.jit(stencil, target="emulate"), arguments(), arguments()
    with (
        mock.patch.object(finder, "model", side_effect=KeyError("oops")),
        pytest.warns(polyacc.BugWarning, match="oops"),
    ):
        jitted(a, b)
    stencil(*expected)
    assert (a == expected[0]).all() and jitted.stats.calls == {"numba": 1}


def test_a_body_of_200_statements_is_within_the_limits():
    loop = [
        "for i in range(len(a)):",
        "    x = b[i]",
        *(f"    x = x * 0.{k} + 1.0" for k in range(198)),
        "    a[i] = x",
    ]
    assert Pair(generated(loop), "emulate").offloads(floats(9), floats(9, seed=1))


def test_a_function_of_50_nests_is_within_the_limits():
    nests = [f"for i in range(1, len(a)): {'ab'[k % 2]}[i] = {'ba'[k % 2]}[i - 1] * 0.{k}" for k in range(50)]
    assert Pair(generated(nests), "emulate").offloads(floats(99), floats(99, seed=1))
