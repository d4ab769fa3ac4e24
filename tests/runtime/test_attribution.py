"""`polyacc.profile`, NVTX ranges and line info."""

import ctypes
import os
import re
import shutil
import subprocess
import threading
import warnings
from functools import cache
from urllib.parse import unquote

import numpy as np
import pytest

import polyacc
from polyacc.profiling import duration
from tests.support.compare import floats
from tests.support.isolation import Log, run_alone, simulate


def smooth(a, b, steps):
    for t in range(steps):
        for i in range(1, len(a) - 1):
            b[i] = (a[i - 1] + a[i + 1]) / 2
        for i in range(1, len(a) - 1):
            a[i] = (b[i - 1] + b[i + 1]) / 2


def divide(a, b):
    for i in range(len(a)):
        a[i] = a[i] // b[i]


FIRST = smooth.__code__.co_firstlineno
SIZE = 1000


@cache
def jitted(function, target):
    return polyacc.jit(target=target, config={"one_block": False, "time_tiles": False})(function)


def run(target, steps):
    jitted(smooth, target)(floats(SIZE), floats(SIZE), steps)


def calls(profile, kind="kernel"):
    return {row.name: row.calls for row in profile.rows if row.kind == kind}


def each_kernel(count):
    return {"smooth_kernel_0": count, "smooth_kernel_1": count}


def test_rows_count_every_launch_and_know_its_source(target):
    run(target, 1)  # on the CPU, later calls do not come through Python
    with polyacc.profile() as profile:
        run(target, 300)  # more launches than the ring has events
    run(target, 1)
    kernels = [row for row in profile.rows if row.kind == "kernel"]
    assert calls(profile) == each_kernel(300)
    assert {(row.file, row.line, row.target) for row in kernels} == {(__file__, FIRST + k, target) for k in (2, 4)}
    assert all(0 < row.minimum <= row.average <= row.maximum < row.seconds for row in kernels)
    assert profile.kernel_seconds == pytest.approx(sum(row.seconds for row in kernels))
    copied = {row.name: row.bytes for row in profile.rows if row.kind == "copy"}
    assert copied == ({} if target == "cpu" else {"[copy to device]": 16 * SIZE, "[copy to host]": 16 * SIZE})
    assert (profile.copy_seconds > 0) == (target != "cpu")


def test_the_table_is_nvprofs(target):
    with polyacc.profile() as profile:
        assert str(profile) == "No kernel has run."
        run(target, 2)
    heading, columns, *rows = str(profile).splitlines()
    assert ("not GPU times" in heading) == (target == "emulate")
    assert columns.split() == ["Time(%)", "Time", "Calls", "Avg", "Min", "Max", "Name"]
    shares = [float(row.split("%")[0]) for row in rows]
    assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(100, abs=0.03)
    assert any(re.search(rf" 2 .* smooth_kernel_1 +test_attribution.py:{FIRST + 4}$", row) for row in rows)


def test_durations_have_four_digits():
    times = 2.5e-8, 1.23456e-6, 0.00099999, 0.25, 1234.4
    assert list(map(duration, times)) == ["25ns", "1.235us", "1.000ms", "250.0ms", "1234s"]


def test_regions_are_timed_as_a_whole(target):
    with polyacc.profile(per_kernel=False) as profile:
        run(target, 50)
        run(target, 1)
    assert (calls(profile, "region"), calls(profile)) == ({"smooth": 2}, {})
    assert profile.kernel_seconds > 0


@pytest.mark.cuda
def test_a_call_that_copies_nothing_is_in_the_profile():
    function, (a, b) = polyacc.jit(smooth, target="cuda"), (polyacc.zeros(100), polyacc.zeros(100))
    function(a, b, 1)
    with polyacc.profile(per_kernel=False) as profile:
        function(a, b, 1)
    assert [(row.kind, row.calls) for row in profile.rows] == [("region", 1)]


def test_profiles_nest_and_can_be_opened_again(target):
    with polyacc.profile() as outer:
        run(target, 1)
        with polyacc.profile() as inner:
            run(target, 2)
            assert calls(outer) == each_kernel(3)
        with pytest.raises(RuntimeError, match="open already"), outer:
            pass
        run(target, 4)
    with inner:
        run(target, 8)
    assert (calls(outer), calls(inner)) == (each_kernel(7), each_kernel(10))


def test_all_threads_count(target):
    threads = [threading.Thread(target=run, args=(target, 25)) for _ in range(4)]
    run(target, 1)
    with polyacc.profile() as profile:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert calls(profile) == each_kernel(100)


def test_an_exception_ends_the_profile_and_keeps_its_rows(target):
    a = np.arange(9)
    with pytest.raises(ZeroDivisionError), polyacc.profile() as profile:
        jitted(divide, target)(a, a[::-1].copy())
    jitted(divide, target)(a, np.ones_like(a))
    assert calls(profile) == {"divide_kernel_0": 1}


def events_and_graphs():
    def launches(**options):
        for _ in range(2):  # the first makes the graphs
            log = Log()
            with polyacc.profile(**options) as profile:
                run("cuda", 64)
        assert not log.events("error")
        events = log.events("launch")
        modelled = sum(event["model_us"] for event in (*events, *log.events("graph"))) / 1e6
        assert profile.kernel_seconds == pytest.approx(modelled, rel=0.01)
        assert profile.copy_seconds == pytest.approx(sum(e["model_us"] for e in log.events("copy")) / 1e6, rel=0.01)
        return [event["graph"] for event in events]

    assert launches(per_kernel=False) == [True] * 128
    assert launches(per_kernel=False, graphs=False) == launches() == [False] * 128
    log = Log()
    run("cuda", 64)
    assert all(event["graph"] for event in log.events("launch"))


def test_events_give_the_devices_times_with_and_without_graphs():
    simulate(events_and_graphs, "--profile")


def probed(a, log):
    for t in range(len(log)):
        for i in range(len(a)):
            a[i] += 1
        a[0] = np.random.random()
        log[t] = a[1]


def shuffled(a):
    for i in range(len(a)):
        a[i] += 1
    np.random.shuffle(a)


def spoiling(a, b):
    for i in range(len(a)):
        a[i] += 1
    for i in range(len(a)):
        a[i] = b[a[i]]


def every_copy():
    def compare(action):
        polyacc.synchronize()
        log = Log()
        with polyacc.profile(per_kernel=len(kinds) % 2) as profile:
            action()
        polyacc.synchronize()
        names = {"h2d": "[copy to device]", "d2h": "[copy to host]", "d2d": "[copy on device]"}
        logged = {name: (len(sizes), sum(sizes)) for kind, name in names.items() if (sizes := log.copies(kind))}
        assert {row.name: (row.calls, row.bytes) for row in profile.rows if row.kind == "copy"} == logged
        assert profile.copy_seconds == pytest.approx(sum(e["model_us"] for e in log.events("copy")) / 1e6, rel=0.01)
        kinds.append(sorted(kind for kind in names if log.copies(kind)))

    warnings.simplefilter("ignore", polyacc.OffloadWarning)
    kinds, a, whole = [], polyacc.to_device(floats(SIZE)), polyacc.zeros(SIZE, np.int64)
    compare(lambda: jitted(probed, "cuda")(floats(SIZE), np.zeros(5)))
    compare(lambda: jitted(probed, "cuda")(a, np.zeros(5)))
    compare(lambda: jitted(shuffled, "cuda")(a))
    compare(lambda: polyacc.to_device(floats(1 << 20)).copy().copy_to_host())
    compare(lambda: jitted(spoiling, "cuda")(whole, whole.copy()))
    table = whole.copy()
    compare(lambda: jitted(spoiling, "cuda")(whole, table))
    assert kinds == [*[["d2h", "h2d"]] * 3, ["d2d", "d2h", "h2d"], *[["d2d", "d2h"]] * 2]
    log = Log()
    jitted(probed, "cuda")(a, np.zeros(5))  # with the driver's own functions again
    polyacc.synchronize()
    assert log.launches().count("probed_kernel_0") == 5 and not log.events("error")


def test_a_profile_has_every_copy_in_the_drivers_log():
    simulate(every_copy, "--profile")


def failing_event():
    a, b = floats(SIZE), floats(SIZE)
    expected = a.copy()
    smooth(expected, b.copy(), 20)
    with pytest.warns(polyacc.OffloadWarning), polyacc.profile():
        jitted(smooth, "cuda")(a, b, 20)
    assert np.allclose(a, expected)
    with polyacc.profile() as profile:
        run("cuda", 3)
    assert calls(profile) == each_kernel(3)


def test_a_failing_event_loses_no_data():
    simulate(failing_event, "--fail", "cuEventRecord:9:INVALID_VALUE")


TOOL = r"""
#include <stdio.h>
#include <string.h>
typedef int (*GetTable)(int, void ****, unsigned *);
char heard[1000];
static int push(const char *name) { strcat(strcat(heard, name), "("); return 0; }
static int pop(void) { strcat(heard, ")"); return 0; }
int InitializeInjectionNvtx2(void **(*export_table)(unsigned)) {
    void ***table;
    unsigned size;
    if (!((GetTable)export_table(1)[1])(1, &table, &size) || size < 12) return 0;
    *table[9] = push, *table[11] = pop;
    return 1;
}
"""


def ranges():
    @polyacc.jit(target="cpu")
    def inner(a):
        a[0] = np.delete(a, 0)[0]  # so that it is called, and not made a part of a region
        for i in range(len(a)):
            a[i] += 1

    @polyacc.jit(target="cpu")
    def größe(a):
        inner(a)

    größe(np.arange(3))
    with pytest.raises(ZeroDivisionError):
        jitted(divide, "cpu")(np.arange(3), np.arange(3))
    heard = (ctypes.c_char * 1000).in_dll(ctypes.CDLL(os.environ["NVTX_INJECTION64_PATH"]), "heard")
    assert heard.value.decode() == "größe(inner())divide()", heard.value


@pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in for NVIDIA's tools needs a C compiler")
def test_a_tool_hears_a_range_for_each_call(tmp_path):
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "tool.so"], input=TOOL.encode(), check=True)
    run_alone(ranges, NVTX_INJECTION64_PATH=str(tmp_path / "tool.so"))


def test_a_tool_that_cannot_be_loaded_is_ignored(monkeypatch, tmp_path):
    from polyacc.runtime.nvtx import range_functions

    monkeypatch.setenv("NVTX_INJECTION64_PATH", str(tmp_path / "absent.so"))
    assert range_functions.__wrapped__() == (0, 0)


SOURCE = """
def f(a, b, c, x):
    for i in range(len(x)):
        x[i] = np.sin(x[i])
    for i in range(len(a)):
        for j in range(len(b)):
            for k in range(len(b)):
                c[i, j] += a[i, k] * b[k, j]
"""
FILE = '/home/zoë/a "b";\n\\ 数.py'


def from_odd_file(target):
    exec(compile(SOURCE, FILE, "exec"), namespace := {"np": np})
    return polyacc.jit(target=target, lineinfo=True)(namespace["f"]), (*(floats(9, 9) for _ in range(3)), floats(9))


def test_line_info_points_at_the_source(tmp_path):
    function, args = from_odd_file("emulate")
    ptx = function.inspect_ptx(*args)
    (name,) = re.findall(r'^\s*\.file\s+1 "(.*)"$', ptx, re.MULTILINE)
    assert unquote(name) == FILE
    assert {4, 8} <= {int(line) for line in re.findall(r"\.loc\s+1 (\d+)", ptx)} <= {0, *range(3, 9)}
    assert ".loc\t" not in jitted(divide, "emulate").inspect_ptx(np.arange(3), np.arange(3))
    if shutil.which("ptxas"):
        (tmp_path / "f.ptx").write_text(ptx)
        subprocess.run(["ptxas", "-arch=sm_90", "-lineinfo", "f.ptx"], cwd=tmp_path, check=True)
        assert name.rsplit("/", 1)[1].encode() in (tmp_path / "elf.o").read_bytes()


@pytest.mark.cuda
def test_kernels_with_line_info_run():
    function, (a, b, c, x) = from_odd_file("cuda")
    expected = c + a @ b, np.sin(x)
    function(a, b, c, x)
    assert function.stats.calls == {"cuda": 1} and np.allclose(c, expected[0]) and np.allclose(x, expected[1])
