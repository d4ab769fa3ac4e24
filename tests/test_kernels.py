"""Each way of mapping a nest onto a GPU, at sizes on both sides of its tiles, warps and blocks."""

import shutil
import subprocess

import numpy as np
import pytest

import polyacc
from polyacc.binary import Target
from polyacc.jit.variants import WORKER
from polyacc.pipeline import build
from polyacc.ppcg.chip import Chip
from polyacc.scop import limits
from tests.compare import Pair, described, floats, integers

PRODUCT_SIZES = [(1, 1, 1), (0, 5, 5), (5, 5, 0), (64, 64, 16), (65, 63, 17), (130, 3, 40), (2, 131, 33), (70, 70, 70)]


def gemm(alpha, beta, C, A, B):
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            C[i, j] *= beta
        for k in range(A.shape[1]):
            for j in range(C.shape[1]):
                C[i, j] += alpha * A[i, k] * B[k, j]


def lower_product(C, A, B):
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            for k in range(i + 1):
                C[i, j] -= A[i, k] * B[k, j]


def min_plus(C, A, B):
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            best = np.inf
            for k in range(A.shape[1]):
                best = min(best, A[i, k] + B[k, j])
            C[i, j] = best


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


def test_gemm_is_one_tiled_kernel_with_shared_memory():
    function = polyacc.jit(gemm)
    ptx = function.inspect_ptx(2.0, 0.5, floats(9, 9), floats(9, 9, seed=1), floats(9, 9, seed=2))
    assert ptx.count(".entry ") == 1
    for expected in (".entry gemm_kernel_0(", ".shared ", "bar.sync", "ld.global.nc", "mma.sync"):
        assert expected in ptx


@pytest.mark.parametrize(("dtype", "exact"), [(np.float64, False), (np.float64, True), (np.float32, False)])
def test_products(target, dtype, exact):
    pair = Pair(gemm, target, exact=exact)
    for n, m, k in PRODUCT_SIZES:
        arrays = floats(n, m, dtype=dtype), floats(n, k, seed=1, dtype=dtype), floats(k, m, seed=2, dtype=dtype)
        pair.offloads(dtype(1.5), dtype(0.25), *arrays)
    assert len(pair.jitted.signatures) == 1


def test_products_of_transposed_operands(device):
    pair = Pair(gemm, device)
    for n, m, k in PRODUCT_SIZES[3:]:
        pair.offloads(1.5, 0.25, floats(n, m), floats(k, n, seed=1).T, floats(m, k, seed=2).T)


def test_exact_kernels_neither_fuse_nor_use_tensor_cores():
    function = polyacc.jit(gemm, exact=True)
    ptx = function.inspect_ptx(2.0, 0.5, floats(9, 9), floats(9, 9, seed=1), floats(9, 9, seed=2))
    assert "mul.rn.f64" in ptx
    assert "fma" not in ptx and "mma" not in ptx


def test_what_a_triangular_product_leaves_out_does_not_reach_it(device):
    pair = Pair(lower_product, device)
    for n, m in [(1, 9), (64, 64), (150, 70)]:
        lower, right = floats(n, n, seed=1), floats(n, m, seed=2)
        lower[np.triu_indices(n, 1)] = np.nan
        right[-1] = np.inf
        pair.offloads(floats(n, m), lower, right)
    assert "tensor cores" in described(pair, floats(n, m), lower, right)


def test_any_semiring_is_tiled(device):
    pair = Pair(min_plus, device, exact=True)
    for n, m, k in PRODUCT_SIZES:
        args = floats(n, m), floats(n, k, seed=1), floats(k, m, seed=2)
        pair.offloads(*args)
    assert "shared memory" in described(pair, *args)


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
    monkeypatch.setattr(WORKER, "build", lambda scop, *args: build(scop, *args, True, lambda stage: None))
    pair = Pair(nearest, target)
    split = floats(9, 40), floats(9, 40, seed=1), floats(9)
    assert len(pair.offloads(*split).jitted.explain(*split).kernels) == 2
    pair.offloads(floats(300, 2), floats(200, 2), floats(300))
    (region,) = pair.jitted.overloads[pair.jitted.signatures[0]].metadata["polyacc"].regions
    assert [len(program.binary.kernels) for program in region.variants._programs.values()] == [2, 1]


def test_a_narrow_maximum_is_shared_out_until_a_sum_overflows(device):
    pair = Pair(largest_sums, device)
    best, a = np.zeros(5, np.int32), integers(-1000, 1000, 5, 300, dtype=np.int32)
    pair.offloads(best, a, a[::-1].copy())
    assert "parallel reduction" in described(pair, best, a, a)
    a[2, 100] = 2**31 - 1
    assert pair.agrees(best, a, a).calls == {"numba": 1}


@pytest.mark.skipif(not shutil.which("ptxas"), reason="ptxas is not on PATH")
@pytest.mark.parametrize(
    ("architecture", "product"), [(75, "fma.rn.f64"), (80, "m8n8k4"), (89, "m8n8k4"), (120, "m16n8k4")]
)
def test_kernels_assemble_for_other_chips(architecture, product, tmp_path):
    function = polyacc.jit(gemm, target="emulate")
    function(2.0, 0.5, floats(9, 9), floats(9, 9, seed=1), floats(9, 9, seed=2))
    (region,) = function.overloads[function.signatures[0]].metadata["polyacc"].regions
    ptx = build(region.variants.scop, Target("cuda", False, Chip(architecture)), 0, True, lambda stage: None).ptx
    assert product in ptx
    (tmp_path / "gemm.ptx").write_text(ptx)
    subprocess.run(["ptxas", f"-arch=sm_{architecture}", "gemm.ptx", "-o", "gemm.cubin"], cwd=tmp_path, check=True)
