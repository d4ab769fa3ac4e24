"""Launches on a GPU with a display. The watchdogs here are impatient, so that small calls meet them."""

import itertools
import math
import sys
from unittest import mock

import numpy as np
import pytest

import polyacc
from polyacc.abi.chip import Chip
from polyacc.ppcg.analysis.extremes import Extremes
from polyacc.runtime import cuda
from polyacc.scop.expr import ZERO, Substitution, const, index, input_, maximum, minimum, var
from polybench import KERNELS
from tests.support.compare import Pair, described, floats, integers
from tests.support.isolation import Log, recorded_warnings, simulate
from tests.support.paths import SAMPLES

N, I, J = input_("n"), index("i"), index("j")
SPANS = {I: (ZERO, N - 1), J: (I, N - 1)}


@pytest.mark.parametrize(
    "value",
    [
        minimum(N, I * 32 + 32) - I * 32,
        (I + 1) * N - I * N,
        J - I,
        I - J,
        maximum(I, 3) - minimum(J, 5),
        (I + 40) // 8 - I // 8,
        J % 7 + I // N,
        I * J,
    ],
    ids=str,
)
def test_extremes_are_true_and_near(value):
    at = {N: const(50)}
    points = ((i, j) for i, j in itertools.product(range(50), repeat=2) if i <= j)
    values = [Substitution({**at, I: const(i), J: const(j)})(value).value for i, j in points]
    least, most = (Substitution(at)(end(value)).value for end in (Extremes(SPANS).least, Extremes(SPANS).most))
    assert least <= min(values) and max(values) <= most <= max(values) + 1


def test_only_a_cap_bounds_data():
    loaded = var("v", "i64")
    assert Extremes(SPANS).most(loaded + I) is None
    assert Extremes(SPANS).most(minimum(loaded, N)) is N


@pytest.fixture
def watchdog(monkeypatch):
    def set_to(seconds):
        monkeypatch.setattr(
            sys.modules["polyacc.jit.call.specialization"], "Chip", lambda: Chip(86, 2, 99 << 10, seconds)
        )

    return set_to


def waves(a):
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            for k in range(a.shape[2]):
                a[i, j, k] = math.sqrt(a[i, j, k] + 2) + i - j * k


def total(a):
    result = 0
    for i in range(len(a)):
        result += a[i]
    return result


def relax(a, rounds):
    for i in range(len(a)):
        x = a[i]
        for _ in range(rounds):
            x = math.sqrt(x + 2)
        a[i] = x


def halve(a, counts):
    for i in range(len(a)):
        x, count = a[i], 0
        while x > 1:
            x, count = x * 0.999, count + 1
        counts[i] = count


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 2100), (70, 33, 9)])
def test_slices_cover_the_grid_once(watchdog, shape):
    watchdog(1e-4)
    pair = Pair(waves, "emulate", tolerance=0).offloads(floats(*shape))
    assert "h.first" in pair.jitted.inspect_schedule(floats(*shape))
    assert "sized at each launch" not in described(pair, floats(*shape))


def test_a_reduction_spans_its_slices(watchdog):
    watchdog(1e-3)
    Pair(total, "emulate").offloads(integers(0, 100, 300_000))


def test_a_block_that_would_take_too_long_is_not_launched(watchdog):
    watchdog(1e-2)
    pair = Pair(relax, "emulate").offloads(floats(300), 10)
    pair.falls_back(floats(300), 100_000, because="one block of a kernel could run long enough for the display's")
    pair.offloads(floats(300), 10)


def test_ragged_rows_count_their_time(watchdog):
    def sums(start, x, out):
        for i in range(len(out)):
            for k in range(start[i], start[i + 1]):
                out[i] += x[k]

    watchdog(0.1)
    pair = Pair(sums, "emulate").offloads(np.array([0, 3, 3, 5000]), integers(0, 9, 5000), np.zeros(3, np.int64))
    assert "watchdog.spent" in pair.jitted.inspect_schedule(np.array([0, 3]), integers(0, 9, 3), np.zeros(1, np.int64))


def test_a_loop_that_the_data_ends_stops_in_time(watchdog):
    watchdog(1e-1)
    a, counts = floats(5000) + 1, np.zeros(5000, np.int64)
    pair = Pair(halve, "emulate").offloads(a, counts)
    a[4321] = 1e300
    pair.falls_back(a, counts, because="a loop ran long enough to near the display's watchdog")


@pytest.mark.parametrize("name", ["gemm", "atax", "lu", "jacobi-2d", "nussinov"])
def test_the_bound_lets_polybench_through(watchdog, name):
    watchdog(2)
    Pair(KERNELS[name].function, "emulate", tolerance=1e6).offloads(*KERNELS[name].arguments("SMALL"))


def test_the_bound_lets_a_long_filter_through(watchdog):
    def smooth(out, x, taps):
        for i in range(len(out)):
            for k in range(len(taps)):
                if i - k >= 0:
                    out[i] += x[i - k] * taps[k]

    watchdog(0.05)
    Pair(smooth, "emulate").offloads(floats(1 << 17), floats(1 << 17), floats(9))


def meet_a_watchdog():
    attribute = cuda.Cuda.attribute
    answers = {"KERNEL_EXEC_TIMEOUT": 1, "MULTIPROCESSOR_COUNT": 1}
    cuda.Cuda.attribute = lambda device, name: answers.get(name) or attribute(device, name)
    with mock.patch.object(cuda, "_WATCHDOG_SECONDS", 1e-2):
        pair, log = Pair(relax, "cuda"), Log()
        pair.offloads(floats(100), 100)
    assert len(log.launches()) == 1
    pair.offloads(floats(20_000), 100)
    assert len(log.launches()) > 5

    on_gpu, log = polyacc.to_device(np.full(20_000, 2.0)), Log()
    pair.jitted(on_gpu, 100)
    assert (on_gpu.copy_to_host() == 2).all() and len(log.launches()) > 5

    automatic, log = Pair(relax, "auto"), Log()
    assert automatic.agrees(floats(20_000), 5000).calls == {"cpu": 1} and not log.launches()

    with recorded_warnings() as warned:
        assert polyacc.load(SAMPLES / "smooth-1.bin")(np.ones(500_000), np.ones(500_000), 1) == pytest.approx(0.9, 1e-3)
    assert not warned, warned[0].message
    assert len(log.launches()) > len(set(log.launches()))


def test_the_simulated_driver_reports_a_watchdog():
    simulate(meet_a_watchdog)
