"""Loops that `auto` has to leave to numba, because the CPU target would be slower."""

import numpy as np
import pytest

import polyacc
from polyacc.jit.call import executor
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
    places = [pair.agrees(np.zeros((9, k)), labels, floats(len(labels), k)).calls for k in (3, 8)]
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
