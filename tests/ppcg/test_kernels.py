"""Each way of mapping a nest onto a GPU, at sizes on both sides of its tiles, warps and blocks."""

import numpy as np
import pytest

from polyacc.jit.call.variants import WORKER
from polyacc.pipeline import build
from polyacc.scop import limits
from tests.support.compare import Pair, described, floats, integers


def transpose(out, a):
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            out[j, i] = 2 * a[i, j]


def row_sums(out, a):
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            out[i] += a[i, j]


def column_sums(out, a):
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            out[j] += a[i, j]


def smooth(steps, a, b):
    for _ in range(steps):
        for i in range(1, len(a) - 1):
            b[i] = a[i - 1] - a[i] + a[i + 1]
        for i in range(1, len(a) - 1):
            a[i] = b[i - 1] - b[i] + b[i + 1]


def largest_sums(best, a, b):
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            best[i] = max(best[i], a[i, j] + b[i, j])


def lu_by_rows(A):
    for i in range(len(A)):
        for j in range(i):
            entry = A[i, j]
            for k in range(j):
                entry -= A[i, k] * A[k, j]
            A[i, j] = entry / A[j, j]
        for j in range(i, len(A)):
            for k in range(i):
                A[i, j] -= A[i, k] * A[k, j]


def eliminate(A):
    for k in range(min(A.shape)):
        for i in range(k + 1, A.shape[0]):
            A[i, k] /= A[k, k]
        for i in range(k + 1, A.shape[0]):
            for j in range(k + 1, A.shape[1]):
                A[i, j] -= A[i, k] * A[k, j]


def waves(steps, u, v, source, gain):
    for t in range(steps):
        for j in range(u.shape[1]):
            u[0, j] = source[t]
        for i in range(1, u.shape[0]):
            for j in range(u.shape[1] - 2):
                u[i, j] -= gain[j] * (v[i, j + 2] - v[i - 1, j])
        for i in range(v.shape[0] - 1):
            for j in range(1, u.shape[1]):
                if u[i, j] > -0.5:
                    v[i, j] += 0.25 * (u[i + 1, j] - u[i, j - 1])


def relax(steps, u):
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def test_a_transposition_goes_through_shared_memory(device):
    pair = Pair(transpose, device, exact=True)
    for n, m in [(0, 3), (1, 1), (32, 32), (33, 31), (1, 200), (200, 1), (70, 101)]:
        args = floats(m, n, seed=1), floats(n, m)
        pair.offloads(*args)
    assert "shared memory" in described(pair, *args)


@pytest.mark.parametrize(("function", "axis"), [(row_sums, 0), (column_sums, 1)])
def test_teams_share_a_reduction_at_any_shape(device, function, axis):
    pair = Pair(function, device)
    for shape in [(0, 4), (4, 0), (1, 1), (1, 5000), (5000, 1), (33, 129), (129, 33), (3, 700), (300, 300)]:
        args = integers(-9, 9, shape[axis]), integers(-99, 99, *shape)
        pair.offloads(*args)
    assert "a team of threads" in described(pair, *args)


def test_a_time_loop_around_short_loops_runs_in_one_block_and_around_long_ones_on_the_host(device):
    pair = Pair(smooth, device)
    for steps, n in [(0, 50), (3, 2), (3, 3), (515, 40), (2, 1500), (2, 8194), (2, 8195)]:
        args = steps, integers(-9, 9, n, dtype=np.int8), np.zeros(n, np.int8)
        pair.offloads(*args)
    assert "a single block" in described(pair, *args)


@pytest.mark.parametrize(("function", "exact"), [(lu_by_rows, True), (eliminate, False)])
def test_factorisations_are_blocked(target, function, exact):
    pair = Pair(function, target, exact=exact)
    for n in (0, 1, 2, 31, 32, 33, 65, 100):
        pair.offloads(matrix := floats(n, n) + n * np.eye(n))
    if function is eliminate:
        pair.offloads(matrix[:, :40].copy()).offloads(matrix[:40].copy())
    assert len(pair.jitted.explain(matrix).kernels) >= 4
    assert target == "cpu" or "tiles of 64 x 64" in described(pair, matrix)


def test_stencils_take_several_time_steps_in_one_launch(device):
    with_sources, with_slices = Pair(waves, device, exact=True), Pair(relax, device, exact=True)
    for steps, n, m in [
        (0, 70, 70),
        (1, 70, 70),
        (9, 5, 5),
        (19, 70, 131),
        (17, 3, 1500),
        (17, 1500, 3),
        (18, 2, 2100),
    ]:
        args = steps, floats(n, m), floats(n, m + 3, seed=1), floats(20), floats(m, seed=2) / 4
        with_sources.offloads(*args)
        with_slices.offloads(*args[:2])
    assert "time steps at once" in described(with_sources, *args)
    assert "time steps at once" in described(with_slices, *args[:2])


def test_arrays_may_have_the_names_that_the_compiler_uses(target):
    def named(status, stack0, t0, h0, p0, min):
        for i in range(h0, p0):
            for j in range(min):
                status[i] += stack0[i, j] / t0[j]

    Pair(named, target).offloads(floats(40), floats(40, 50), floats(50) + 2, 1, 39, 50)


def test_a_nest_stays_whole_when_splitting_it_would_store_too_much(target, monkeypatch):
    def nearest(points, centres, out):
        for i in range(len(points)):
            best = np.inf
            for c in range(len(centres)):
                distance = 0.0
                for k in range(points.shape[1]):
                    distance += abs(points[i, k] - centres[c, k])
                best = min(best, distance)
            out[i] = best

    monkeypatch.setattr(limits, "TEMPORARY_BYTES", 0)
    monkeypatch.setattr(limits, "DEVICE_TEMPORARY_BYTES", 0)
    monkeypatch.setattr(WORKER, "build", lambda *args: build(*args[:-1], True, lambda stage: None))
    pair = Pair(nearest, target)
    split = floats(9, 40), floats(9, 40, seed=1), floats(9)
    assert len(pair.offloads(*split).jitted.explain(*split).kernels) == 2
    pair.offloads(floats(300, 5), floats(200, 5), floats(300))
    (region,) = pair.jitted.overloads[pair.jitted.signatures[0]].metadata["polyacc"].regions
    assert [len(program.binary.kernels) for program in region.variants._programs.values()] == [2, 1]


def test_a_narrow_maximum_is_shared_out_until_a_sum_overflows(device):
    pair = Pair(largest_sums, device)
    best, a = np.zeros(5, np.int32), integers(-1000, 1000, 5, 300, dtype=np.int32)
    pair.offloads(best, a, a[::-1].copy())
    assert "parallel reduction" in described(pair, best, a, a)
    a[2, 100] = 2**31 - 1
    assert pair.agrees(best, a, a).calls == {"numba": 1}
