"""Counting in closed form, and the choice that `target="auto"` makes from the counts."""

import math
import pickle

import islpy as isl
import numpy as np
import pytest
from numba import prange

import polyacc
import polybench
from polyacc.abi.chip import Chip
from polyacc.jit.call import executor
from polyacc.jit.call.demands import Origin, demand
from polyacc.ppcg.scheduling.reorder_policy import ReorderPolicy
from polyacc.scop.counting import count
from polyacc.scop.expr import Substitution, const, float_value, input_
from tests.support.compare import Pair, described, floats, integers
from tests.support.scops import given


def product(C, A, B):
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            C[i, j] = 0.0
            for k in range(A.shape[1]):
                C[i, j] += A[i, k] * B[k, j]


def lower_product(y, L, x):
    for i in range(len(y)):
        for j in range(i + 1):
            y[i] += L[i, j] * x[j]


def smooth(steps, a, b):
    for _ in range(steps):
        for i in range(1, a.shape[0] - 1):
            for j in range(1, a.shape[1] - 1):
                b[i, j] = 0.25 * (a[i - 1, j] + a[i + 1, j] + a[i, j - 1] + a[i, j + 1])


def double(a):
    for i in range(len(a)):
        a[i] *= 2


def halve_until_small(a):
    for i in range(len(a)):
        while a[i] > 1e-3:
            a[i] /= 2


def huge(*shape):
    """It has no memory, and no two of them overlap if it is only read."""
    return np.lib.stride_tricks.as_strided(np.zeros(1), shape, (0,) * len(shape))


def square_product(n):
    return floats(n, n), floats(n, n, seed=1), floats(n, n, seed=2)


@pytest.mark.parametrize(
    "points",
    [
        "[] : n > 3",
        "[i] : 0 <= i < n and i % 3 != 1",
        "[i, j] : 0 <= i < n and i < m and 0 <= 2j < n",
        "[i, j] : 0 <= i < n and 0 <= j < m and j <= i + 3 and i != j",
        "[i, j, k] : 0 <= i < n and -m <= j <= i and j <= k < n",
    ],
)
def test_closed_forms_agree_with_enumeration(points):
    points, n, m = isl.Set(f"[n, m] -> {{ {points} }}"), input_("n"), input_("m")
    counted = count(points, {"n": n, "m": m})
    for sizes in [(-1, 2), (0, 5), (1, 1), (7, 12), (40, 13)]:
        fixed = points.intersect_params(isl.Set("[n, m] -> {{ : n = {} and m = {} }}".format(*sizes)))
        known = dict(zip((n, m), map(const, sizes), strict=True))
        assert counted.at(known) == fixed.project_out_all_params().count_val().to_python()
        assert float_value(Substitution(known)(counted.estimate)) == pytest.approx(counted.at(known))


def test_flops_and_bytes_of_a_product():
    function = polyacc.jit(product, target="cpu")
    for m, n, k in [(3, 5, 7), (0, 5, 7), (10**5, 10**6, 10**7 + 1)]:
        report = function.explain(huge(m, n), huge(m, k), huge(k, n))
        assert (report.flops, report.bytes) == (2 * m * n * k, 8 * (m * n + m * k + k * n) * bool(m))


def test_flops_and_bytes_of_a_triangle():
    function = polyacc.jit(lower_product, target="cpu")
    for n in (1, 10, 10**8):
        report = function.explain(huge(n), huge(n, n), huge(n))
        assert (report.flops, report.bytes) == (n * (n + 1), 8 * (n * (n + 1) // 2 + 3 * n))


def test_flops_and_bytes_of_a_stencil():
    steps, n, m = 10**6, 10**5, 30
    report = pickle.loads(pickle.dumps(polyacc.jit(smooth, target="cpu").explain(steps, huge(n, m), huge(n, m))))
    inside = (n - 2) * (m - 2)
    assert (report.flops, report.bytes) == (4 * steps * inside, 8 * (n * m - 4 + inside))


def test_a_sequential_loop_with_a_tuple_for_its_bounds_is_counted_too():
    def recurrence(a, ends):
        for i in range(ends[0] + 1, ends[1]):
            a[i] += abs(a[i - 1])

    report = polyacc.jit(recurrence, target="cpu").explain(floats(50), (10, 41))
    assert (len(report.rejections), report.flops, report.bytes) == (1, 30, 8 * (31 + 30))


def test_a_loop_that_the_data_ends_has_no_count():
    report = polyacc.jit(halve_until_small, target="cpu").explain(floats(9))
    assert (report.flops, report.bytes) == (None, 2 * 8 * 9)


def test_a_tiny_call_stays_with_numba_and_compiles_no_kernel():
    pair = Pair(product, "auto")
    stats = pair.agrees(*square_product(4))
    assert (stats.calls, stats.fallbacks) == ({"numba": 1}, {})
    assert "kernels" not in pair.jitted.timings(*square_product(4)).stages
    assert "this call runs in numba's loops (estimates: " in described(pair, *square_product(4))


def test_each_call_is_placed_by_its_own_sizes_as_the_report_says():
    pair = Pair(product, "auto")
    places = {"numba": "in numba's loops", "cpu": "on the CPU", "cuda": "on the GPU"}
    seen = []
    for n in (50, 3, 50, 0, 20, 25, 30, 35):
        (place,) = pair.agrees(*square_product(n)).calls
        assert f"this call runs {places[place]}" in described(pair, *square_product(n))
        seen.append(place)
    assert seen[:4] == ["cpu", "numba", "cpu", "numba"]


def count_labels(counts, labels):
    for i in range(len(labels)):
        counts[labels[i]] += 1


def scale_row(a, row):
    for j in range(a.shape[1]):
        a[row, j] = 1 / a[row, j]


def test_one_thread_leaves_scalar_work_to_numba(monkeypatch):
    places = []
    for threads in (1, 4):
        monkeypatch.setattr(executor, "thread_count", lambda threads=threads: threads)
        places += Pair(count_labels, "auto").agrees(np.zeros(9, int), integers(0, 9, 1_000_000)).calls
    assert places == ["numba", "cpu"]


def test_a_large_array_is_not_copied_for_the_sake_of_one_row(monkeypatch):
    monkeypatch.setattr(executor, "thread_count", lambda: 2)
    pair = Pair(scale_row, "auto")
    assert [pair.agrees(floats(rows, 200_000), 0).calls for rows in (1, 30)] == [{"cpu": 1}, {"numba": 1}]


def test_strict_asks_for_kernels_at_any_size():
    assert Pair(double, "auto", strict=True).agrees(floats(3)).calls == {"cpu": 1}


@pytest.mark.cuda
def test_the_gpu_gets_only_work_that_repays_its_copies():
    assert Pair(double, "auto").agrees(floats(2_000_000)).calls == {"cpu": 1}
    pair = Pair(product, "auto")
    assert [pair.agrees(*square_product(n)).calls for n in (3, 50)] == [{"numba": 1}, {"cpu": 1}]
    assert "on the GPU" in described(pair, *square_product(2000)).split("(estimates")[0]


def test_work_is_counted_beside_a_sequential_loop_and_a_returned_reduction():
    def accumulate(a):
        for i in range(1, len(a)):
            a[i] += a[i - 1] * a[i - 1]
        return a.sum()

    assert polyacc.jit(target="cpu")(accumulate).explain(floats(9)).flops == 2 * 8 + 9


def settle(out, starts, limit):
    for i in prange(len(starts)):
        x, n = starts[i], 0
        while n < limit and x > 1e-300:
            x, n = 3.9 * x * (1.0 - x), n + 1
        out[i] = x


def look_up(out, table, places):
    for i in prange(len(out)):
        out[i] = table[places[i]]


def test_a_few_loops_that_the_data_ends_get_threads_if_they_may_be_long(monkeypatch):
    monkeypatch.setattr(executor, "thread_count", lambda: 4)
    pair, starts = Pair(settle, "auto", exact=True), np.linspace(0.1, 0.4, 32)
    assert [pair.agrees(np.zeros(32), starts, limit).calls for limit in (9, 20_000)] == [{"numba": 1}, {"cpu": 1}]
    assert "; 1 task." not in described(pair, np.zeros(32), starts, 20_000)


def test_numbas_threads_count_in_its_favour(monkeypatch):
    def waves(out, a):
        for i in prange(len(a)):
            out[i] = np.sin(a[i])

    monkeypatch.setattr(executor, "thread_count", lambda: 2)
    a = floats(20_000)
    places = [Pair(waves, "auto", parallel=parallel).agrees(a.copy(), a).calls for parallel in (False, True)]
    assert places == [{"cpu": 1}, {"numba": 1}]


@pytest.mark.cuda
def test_a_serial_loop_never_gets_one_thread_of_the_gpu():
    jitted, starts = polyacc.jit(settle), np.array([0.1, 0.2])
    assert "on the GPU (est" not in " ".join(str(jitted.explain(np.zeros(2), starts, 10**9)).replace("|", "").split())
    with pytest.warns(polyacc.OffloadWarning):
        jitted(polyacc.to_device(np.zeros(2)), polyacc.to_device(starts), 10**5)
    assert "cuda" not in jitted.stats.calls
    assert "too few parallel" in str(jitted.explain(polyacc.to_device(np.zeros(2)), polyacc.to_device(starts), 10**5))


def test_a_gather_saves_nothing_unless_numba_would_raise():
    table, places = floats(100)[:50], integers(0, 50, 100_000)
    places[70_000] = 60
    unchecked, checked = (Pair(look_up, "cpu", boundscheck=checks) for checks in (False, True))
    assert ".undo" not in unchecked.jitted.inspect_llvm(np.zeros(100_000), table, places)
    assert sum(unchecked.jitted.stats.fallbacks.values()) == 0
    unchecked.jitted(out := np.zeros(100_000), table, places)
    assert np.array_equal(out, table.base[places]) and sum(unchecked.jitted.stats.fallbacks.values()) == 1
    with pytest.raises(IndexError):
        checked.jitted(out := np.zeros(100_000), table, places)
    assert np.array_equal(out[:70_000], table[places[:70_000]]) and not out[70_000:].any()


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["cholesky", "floyd-warshall", "nussinov"])
def test_loops_that_only_a_new_schedule_makes_parallel_are_priced_so(name):
    benchmark = polybench.KERNELS[name]
    report = described(Pair(benchmark.function, "auto"), *benchmark.arguments("MINI", n=2000))
    assert "this call runs on the GPU" in report


def test_float64_costs_more_on_a_consumer_card():
    def polynomial(a):
        for i in range(len(a)):
            a[i] = math.exp(math.sin(a[i]))

    (region,) = polyacc.jit(polynomial, target="cpu")._compiled_for([floats(9)], {})[0].regions
    scop = region.variants.scop
    own = demand(scop, ReorderPolicy(exact=False), Origin(False, frozenset(), frozenset(), {}))
    at_size = given(scop, 1 << 28)
    fast, slow = (float_value(at_size(own.kernels(chip).node)) for chip in (Chip(90, 132), Chip(89, 132)))
    assert slow > 1.5 * fast
