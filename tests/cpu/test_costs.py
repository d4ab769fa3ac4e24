"""Loops that `auto` has to leave to numba, because the CPU target would be slower."""

import numpy as np
import pytest

import polyacc
import polybench
from polyacc.jit.call import executor
from polyacc.jit.report import dry_run
from tests.support.compare import Pair, described, floats, integers


def gather(out, table, places):
    for i in range(len(out)):
        out[i] += table[places[i]]


def test_two_threads_do_not_repay_checking_a_gather_first(monkeypatch):
    places, args = [], (np.zeros(1_000_000), floats(99), integers(0, 99, 1_000_000))
    for threads in (2, 4):
        monkeypatch.setattr(executor, "thread_count", lambda threads=threads: threads)
        places += Pair(gather, "auto").agrees(*args).calls
    assert places == ["numba", "cpu"]


def add_rows(sums, labels, points):
    for i in range(len(points)):
        for k in range(points.shape[1]):
            sums[labels[i], k] += points[i, k]


def test_narrow_rows_that_the_data_scatters_stay_with_numba(monkeypatch):
    monkeypatch.setattr(executor, "thread_count", lambda: 4)
    pair, labels = Pair(add_rows, "auto"), integers(0, 9, 200_000)
    places = [pair.agrees(np.zeros((9, k)), labels, floats(len(labels), k)).calls for k in (3, 16, 32)]
    assert places == [{"numba": 1}, {"numba": 1}, {"cpu": 1}]


def test_a_single_chain_of_steps_stays_with_numba(monkeypatch):
    def walks(out, thresholds, draws):
        for i in range(out.shape[0]):
            for t in range(out.shape[1] - 1):
                out[i, t + 1] = np.searchsorted(thresholds[out[i, t]], draws[i, t]) % len(thresholds)

    monkeypatch.setattr(executor, "thread_count", lambda: 2)
    pair, thresholds = Pair(walks, "auto"), np.sort(floats(9, 9))
    places = [pair.agrees(np.zeros((n, 50_000), int), thresholds, floats(n, 50_000)).calls for n in (1, 4)]
    assert places == [{"numba": 1}, {"cpu": 1}]


@pytest.mark.skipif(bool(polyacc.device_name()), reason="a GPU would get the product")
def test_blas_keeps_a_large_product_and_the_rest_gets_threads():
    @polyacc.jit
    def layer(x, w):
        y = np.exp(x)
        return y @ w

    report = " ".join(str(layer.explain(np.ones((1000, 1000)), np.ones((1000, 1000)))).split())
    assert "return y @ w | this call runs in numba's loops" in report
    assert report.count("this call runs") == 2


def test_frames_that_overlap_are_left_to_numbas_vectors(monkeypatch):
    def overlap_add(y, frames, hop):
        length = len(frames)
        for k in range(frames.shape[1]):
            length = min(length, len(y) - k * hop)
            y[k * hop : k * hop + length] += frames[:length, k]

    monkeypatch.setattr(executor, "thread_count", lambda: 2)
    pair, args = Pair(overlap_add, "auto"), (np.zeros(50_000), floats(2048, 90), 512)
    assert pair.agrees(*args).calls == {"numba": 1}
    assert "µs in numba's loops" in described(pair, *args)


def predicted(function, threads, monkeypatch, *calls, **options):
    """Where `explain` says that each call would run."""
    monkeypatch.setattr(dry_run, "thread_count", lambda: threads)
    jitted = polyacc.jit(function, **options)
    return [region.choice.kind for args in calls for region in jitted._dry_run(args, {})[1]]


without_a_gpu = pytest.mark.skipif(bool(polyacc.device_name()), reason="a GPU would get the large call")


@without_a_gpu
def test_a_scatter_is_shared_only_if_its_stores_miss_the_cache(monkeypatch):
    def place(out, order, x):
        for i in range(len(x)):
            out[order[i]] = x[i]

    calls = ((np.empty(n), np.empty(n, np.int64), np.empty(n)) for n in (2 << 20, 16 << 20))
    assert predicted(place, 8, monkeypatch, *calls) == ["numba", "cpu"]


@without_a_gpu
def test_a_stencil_in_the_cache_is_left_to_numbas_vectors(monkeypatch):
    stencil = polybench.KERNELS["jacobi-2d"]
    calls = map(stencil.arguments, ("SMALL", "MEDIUM"))
    assert predicted(stencil.function, 16, monkeypatch, *calls) == ["numba", "cpu"]


def couple(x, y, steps):
    for _ in range(steps):
        for i in range(1, len(x)):
            y[i] = np.sin(x[i - 1])
        for i in range(1, len(x)):
            x[i] = y[i] - y[i - 1]


def swing(x, y, steps):
    for _ in range(steps):
        for i in range(len(x)):
            x[i] = np.sin(x[i]) + y[i]


@without_a_gpu
def test_short_steps_gain_nothing_from_threads_unless_their_loops_can_be_interchanged(monkeypatch):
    short, long = ((floats(n), floats(n), 1000) for n in (500, 50_000))
    assert predicted(couple, 8, monkeypatch, short, long) == ["numba", "cpu"]
    assert predicted(swing, 8, monkeypatch, short) == ["cpu"]


def row_sums(out, offsets, values):
    for i in range(len(offsets) - 1):
        for k in range(offsets[i], offsets[i + 1]):
            out[i] += values[k]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_slice_of_the_offsets_is_priced_by_its_ends(dtype, monkeypatch):
    monkeypatch.setattr(executor, "thread_count", lambda: 4)
    offsets, values = np.arange(0, 1_000_001, 10, dtype), floats(1_000_000)
    pair, calls = Pair(row_sums, "auto"), [(np.zeros(100_000), part, values) for part in (offsets[70:90], offsets)]
    assert [pair.agrees(*args).calls for args in calls] == [{"numba": 1}, {"cpu": 1}]
    assert predicted(row_sums, 4, monkeypatch, *calls) == ["numba", "cpu"]
    assert pair.agrees(np.zeros(0), offsets[:0], values).calls == {"numba": 1}
