"""`timings`: its arithmetic on a clock that the tests move, and what it covers in real compilations."""

import json
import re
import threading
import time
from contextlib import contextmanager
from unittest import mock

import numba
import numpy as np
import pytest

import polyacc
from polyacc import timing
from polyacc.jit.call.timeline import Timeline, holding
from polyacc.jit.timings import Timings
from polyacc.timing import Span
from tests.support.isolation import Log, simulate

SECOND = 10**9


@pytest.fixture
def spend(monkeypatch):
    """Let some seconds pass, half of them on the processor."""
    now = [0]
    monkeypatch.setattr(timing, "clock", lambda: (now[0], now[0] // 2))
    return lambda seconds: now.__setitem__(0, now[0] + round(seconds * SECOND))


def table(report):
    """The depth, name, wall time and processor time of each row. On the way, that every level adds up."""
    rows = [re.fullmatch(r" *(\S+) +\S+% +(\S+) +\S+%  ( *)(.+)", line) for line in str(report).splitlines()[2:]]
    *rows, total = [(len(row[3]) // 2, row[4], float(row[1]), float(row[2])) for row in rows]
    for position, (depth, _, *times) in enumerate([(-1, *total[1:]), *rows]):
        end = next((k for k in range(position, len(rows)) if rows[k][0] <= depth), len(rows))
        parts = [row[2:] for row in rows[position:end] if row[0] == depth + 1]
        assert min(times) >= 0
        assert not parts or np.allclose(np.sum(parts, 0), times, rtol=0, atol=0.051 * (len(parts) + 1))
    assert sum(report.stages.values()) + report.rest == pytest.approx(report.total)
    return rows


def names(report):
    return {name for _, name, _, _ in table(report)}


def test_stages_nest_and_repeat(spend):
    with timing.recording("") as episode:
        spend(1)
        for _ in range(2):
            with timing.stage("outer"):
                spend(2)
                with timing.stage("inner"):
                    spend(3)
        with timing.stage("first"):
            spend(4)
            timing.switch("second")
            spend(5)
    report = Timings.of("f", [episode])
    assert (report.total, report.stages, report.rest) == (20, {"outer": 10, "first": 4, "second": 5}, 1)
    assert table(report)[:3] == [(0, "outer", 10_000, 5000), (1, "inner", 6000, 3000), (1, "rest", 4000, 2000)]
    assert " 50.0%" in str(report).splitlines()[2]


def test_an_exception_ends_the_stages_that_it_leaves(spend):
    with timing.recording("") as episode:
        with pytest.raises(KeyError), timing.stage("failing"):
            timing.begin("never ended")
            spend(1)
            raise KeyError
        spend(2)
    report = Timings.of("f", [episode])
    assert (report.stages, report.rest) == ({"failing": 1}, 2)


def test_another_process_counts_for_as_long_as_it_was_waited_for(spend):
    spend(10)
    with timing.recording("") as episode:
        spend(4)
        timing.adopt(Span("start", 0, 11 * SECOND, 7 * SECOND, [Span("imports", 0, 5 * SECOND, SECOND)]))
        timing.adopt(Span("work", 10 * SECOND, 99 * SECOND, 3 * SECOND))
    report = Timings.of("f", [episode])
    assert (report.total, report.stages, report.rest) == (4, {"start": 1, "work": 3}, 0)
    assert [row[2:] for row in table(report)] == [(1000, 7000), (0, 1000), (1000, 6000), (3000, 3000), (0, 2000)]


def test_the_time_between_episodes_is_left_out_and_overlaps_count_once():
    def episode(name, start, end):
        return Span("", start * SECOND, end * SECOND, 0, [Span(name, start * SECOND, end * SECOND, 0)])

    report = Timings.of("f", [episode("b", 2, 6), episode("a", 0, 4), episode("c", 3, 5), episode("a", 50, 51)])
    assert (report.total, report.stages, report.rest) == (7, {"a": 5, "b": 2, "c": 0}, 0)


def test_a_helper_counts_for_itself_and_for_its_caller(spend):
    caller, helper = Timeline("caller"), Timeline("helper")
    with caller.stage("typing"):
        spend(1)
        with helper.stage("lowering"), helper.stage("LLVM"):
            spend(2)
    assert (caller.report().stages, helper.report().stages) == ({"typing": 3}, {"lowering": 2})
    assert (1, "`helper`", 2000, 1000) in table(caller.report())


def test_other_threads_show_only_as_waiting(spend):
    def elsewhere():
        with timing.stage("unrelated"):
            spend(2)

    @contextmanager
    def contended():
        (thread := threading.Thread(target=elsewhere)).start()
        yield thread.join()

    with timing.recording("") as episode, holding(contended()):
        spend(1)
    assert Timings.of("f", [episode]).stages == {"waiting for other threads": 2}


def test_small_passes_are_folded_in_the_table_but_not_in_the_trace(spend, tmp_path):
    with timing.recording("f") as episode:
        for name, seconds in (("a", 0.001), ("b", 9), ("c", 0.002)):
            timing.begin(name, minor=True)
            spend(seconds)
            timing.end()
    report = Timings.of("f", [episode])
    assert [row[1:3] for row in table(report)] == [("b", 9000), ("2 smaller", 3), ("rest", 0)]
    trace = report.chrome_trace(tmp_path / "trace")
    assert trace == json.loads((tmp_path / "trace").read_text())
    events = [(event["name"], event["ph"], event["ts"], event["dur"]) for event in trace["traceEvents"]]
    assert events == [("f", "X", 0, 9_003_000), ("a", "X", 0, 1000), ("b", "X", 1000, 9e6), ("c", "X", 9_001_000, 2000)]


def make():
    @numba.njit
    def halve(x):
        return 0.5 * x

    def f(a):
        for i in range(len(a)):
            a[i] = halve(a[i])

    return f


def test_it_compiles_all_that_a_call_needs_and_does_not_run_it(target):
    f, a = polyacc.jit(make(), target=target), np.ones(9)
    before = time.perf_counter()
    report = f.timings(a)
    assert 0 <= report.rest < 0.05 * report.total and report.total <= time.perf_counter() - before
    assert {"nopython_type_inference", "`make.halve`", "schedule", "f_kernel_0", "LLVM: machine code"} <= names(report)
    assert {"worker's start", "numba's front end", "extraction", "numba's back end", "kernels"} <= set(report.stages)
    assert a.tolist() == [1.0] * 9 and not f.stats.calls
    f(a)
    assert f.timings(a).total == report.total and f.stats.calls == {target: 1}


def test_a_loaded_function_has_only_the_cache_to_report(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYACC_CACHE_DIR", str(tmp_path))
    cold, warm = (polyacc.jit(make(), target="cpu", cache=True).timings(np.ones(9)) for _ in range(2))
    assert "schedule" in names(cold) - names(warm) and "cache" in warm.stages and "extraction" not in warm.stages


def test_threads_that_compile_one_signature_count_once():
    f = polyacc.jit(make(), target="cpu")
    threads, before = [threading.Thread(target=f, args=[np.ones(9)]) for _ in range(4)], time.perf_counter()
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    seconds, report = time.perf_counter() - before, f.timings(np.ones(9))
    assert "schedule" in names(report) and 0 <= report.rest <= report.total <= seconds


def test_the_environment_prints_one_table_for_each_compilation(capsys):
    f, a = polyacc.jit(lambda a, by=2.0: np.sum(a) * by, target="cpu"), np.ones(9)
    with mock.patch.dict("os.environ", POLYACC_TIMING="1"):
        assert f(a) == f(a) == 18
    printed = capsys.readouterr()
    assert (printed.out, printed.err) == ("", f"{f.timings(a)}\n") and "kernels" in printed.err


def with_a_driver():
    f, log = polyacc.jit(make(), target="cuda"), Log()
    assert {"driver's start", "driver's compiler", "LLVM: PTX", "worker's start"} <= names(f.timings(np.ones(9)))
    assert not log.launches()


def test_the_drivers_share():
    simulate(with_a_driver)
