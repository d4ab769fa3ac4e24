"""Contractions as tiles: their pipelines, tensor cores, split loops and folded indices, at sizes that fill no tile."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import polyacc
from polyacc.abi.chip import Chip
from polyacc.abi.settings import Config
from polyacc.abi.target import Target, TargetKind
from polyacc.pipeline import build
from tests.support.compare import Pair, described, floats, integers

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


def product(C, A, B):
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            for k in range(A.shape[1]):
                C[i, j] += A[i, k] * B[k, j]


def cheapest_paths(cost, via, A, B):
    for i in range(cost.shape[0]):
        for j in range(cost.shape[1]):
            cost[i, j] += 1
            for k in range(A.shape[1]):
                if A[i, k] + B[k, j] <= cost[i, j]:
                    cost[i, j], via[i, j] = A[i, k] + B[k, j], k
            via[i, j] *= 2


def convolve(out, images, filters, bias):
    for n in range(out.shape[0]):
        for f in range(out.shape[1]):
            for y in range(out.shape[2]):
                for x in range(out.shape[3]):
                    value = bias[f]
                    for c in range(filters.shape[1]):
                        for u in range(filters.shape[2]):
                            for v in range(filters.shape[3]):
                                if 0 <= y + u - 1 < images.shape[2] and 0 <= x + v - 1 < images.shape[3]:
                                    value += images[n, c, y + u - 1, x + v - 1] * filters[f, c, u, v]
                    out[n, f, y, x] = max(value, 0)


def contract(C, A, B):
    for n in range(C.shape[0]):
        for a in range(C.shape[1]):
            for b in range(1, C.shape[2]):
                for c in range(C.shape[3]):
                    for k in range(A.shape[2]):
                        for m in range(A.shape[4]):
                            C[n, a, b, c] += A[n, a, k, b, m] * B[n, m, k, c]


def triangular_in_place(A, B):
    for i in range(B.shape[0]):
        for j in range(B.shape[1]):
            for k in range(i + 1, B.shape[0]):
                B[i, j] += A[k, i] * B[k, j]
            B[i, j] *= 1.5


def matrices(n, m, k, dtype=np.float64):
    return floats(n, m, dtype=dtype), floats(n, k, seed=1, dtype=dtype), floats(k, m, seed=2, dtype=dtype)


def config_of(pair, *args):
    (kernel,) = pair.jitted.explain(*args).kernels
    return kernel.config


def test_gemm_is_one_tiled_kernel_with_shared_memory():
    function = polyacc.jit(gemm)
    ptx = function.inspect_ptx(2.0, 0.5, floats(9, 9), floats(9, 9, seed=1), floats(9, 9, seed=2))
    assert ptx.count(".entry ") == 1
    for expected in (".entry gemm_kernel_0(", ".shared ", "bar.sync", "cp.async", "mma.sync"):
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


@pytest.mark.parametrize(
    ("config", "nearest"),
    [
        ({"cta_m": 16, "cta_n": 32, "cta_k": 8, "stages": 4, "op_class": "tensorop"}, {}),
        ({"cta_m": 4, "cta_n": 8, "cta_k": 64, "stages": 1, "op_class": "simt"}, {}),
        (
            {"cta_m": 4, "cta_n": 4096, "cta_k": 1024, "stages": 8},
            {"cta_m": 16, "cta_n": 1024, "cta_k": 8, "stages": 3},
        ),
    ],
)
def test_a_tile_has_the_sizes_that_were_asked_for_or_the_nearest_that_fit(config, nearest):
    pair = Pair(product, "emulate", config=config)
    for sizes in [(1, 1, 1), (32, 64, 128), (35, 70, 71)]:
        pair.offloads(*(args := matrices(*sizes)))
    assert config_of(pair, *args).items() >= (config | nearest).items()


def test_vectors_are_used_only_where_the_elements_are_neighbours_and_aligned(device):
    pair = Pair(gemm, device)
    C, A, B = matrices(64, 140, 70, np.float32)
    for left, right in [(A[:, :64], B[:64, :64]), (A[:, 1:65], B[1:65, 3:67]), (A[:, :64:2], B[:32, 127::-2])]:
        pair.offloads(np.float32(2), np.float32(1), C[:, :64], left, right)


def test_a_sum_of_negative_zeros_stays_negative_and_an_infinite_scale_meets_no_padding():
    pair, (C, A, B) = Pair(gemm, "emulate", tolerance=0), (np.ones(shape) for shape in [(9, 9), (9, 19), (19, 9)])
    pair.offloads(-1.0, -0.0, C, 0 * A, B).offloads(np.inf, 1.0, C, A, B)


def test_complex_products_use_tensor_cores():
    pair = Pair(product, "emulate")
    for sizes in [(1, 1, 1), (66, 35, 21)]:
        pair.offloads(*(args := [part + 1j * part[::-1] for part in matrices(*sizes)]))
    assert "tensor cores" in described(pair, *args)


def test_a_long_loop_is_split_among_blocks_if_there_are_few_tiles():
    pair, long = Pair(gemm, "emulate", tolerance=2000), (1.5, 0.25, *matrices(3, 66, 1100))
    assert config_of(pair.offloads(*long), *long)["split_k_slices"] == 4
    assert config_of(pair, 1.5, 0.25, *matrices(3, 66, 100))["split_k_slices"] == 1
    exact = Pair(gemm, "emulate", exact=True, config={"split_k_slices": 4})
    assert config_of(exact, *long)["split_k_slices"] == 1


def test_a_split_selection_settles_ties_as_the_source_does(device):
    pair = Pair(cheapest_paths, device, exact=True, config={"split_k_slices": 3, "cta_m": 16, "cta_n": 16})
    for n, m, k in [(1, 1, 1), (5, 5, 0), (3, 3, 17), (17, 33, 100)]:
        cost, A, B = (np.round(2 * part) for part in matrices(n, m, k))
        A[::2, ::3] = cost[-1, -1] = np.nan
        pair.offloads(*(args := (cost - 4, integers(0, 9, n, m), A, B)))
    assert config_of(pair, *args)["split_k_slices"] == 3


def rounded(values, math):
    if math == "f16":
        with np.errstate(over="ignore"):
            return values.astype(np.float16).astype(np.float32)
    fraction, exponent = np.frexp(values.astype(np.float64))
    scaled = np.ldexp(fraction, {"tf32": 11, "bf16": 8}[math])
    whole = np.round(scaled) if math == "bf16" else np.trunc(scaled + np.copysign(0.5, scaled))
    return np.ldexp(whole, exponent - {"tf32": 11, "bf16": 8}[math]).astype(np.float32)


@pytest.mark.parametrize("math", ["tf32", "f16", "bf16"])
def test_math_rounds_the_factors_and_sums_in_float32(device, math):
    pair = Pair(product, device, math=math, config={"cta_m": 32, "cta_n": 32})
    C, A, B = matrices(35, 34, 77, np.float32)
    expected = C + rounded(A, math).astype(np.float64) @ rounded(B, math)
    pair.jitted(C, A, B)
    np.testing.assert_allclose(C, expected, rtol=0, atol=2e-5)
    ties = [1 + 2.0**-11, -1 - 3 * 2.0**-11, 1 + 2.0**-8, 1 + 3 * 2.0**-8]
    edges = np.float32([*ties, 65519, 65520, 3e-6, 2.0**-25, np.inf, np.nan]).reshape(-1, 1)
    edges[-1] = np.uint32(2**31 - 1).view(np.float32)
    pair.jitted(out := np.zeros_like(edges), edges, np.ones((1, 1), np.float32))
    np.testing.assert_array_equal(out, rounded(edges, math))
    assert pair.jitted.stats.calls == {device: 2}
    assert f"on tensor cores in {math}" in described(pair, C, A, B)


def test_float32_takes_no_tensor_cores_without_math_and_float64_ignores_it():
    assert "mma" not in polyacc.jit(product).inspect_ptx(*matrices(9, 9, 9, np.float32))
    assert "f64.f64.f64.f64" in polyacc.jit(product, math="f16").inspect_ptx(*matrices(9, 9, 9))


@pytest.mark.parametrize(("left", "right", "cell"), [(np.int8, np.uint8, np.int64), (np.uint8, np.int8, np.int32)])
def test_products_of_bytes_are_exact_on_tensor_cores(device, left, right, cell):
    pair = Pair(product, device, exact=True, config={"cta_m": 16, "cta_n": 16, "split_k_slices": 1})
    for n, m, k in [(1, 1, 1), (5, 5, 0), (16, 32, 128), (17, 20, 68), (3, 35, 131)]:
        A, B = integers(0, 256, n, k).astype(left), integers(0, 256, k, m, seed=1).astype(right)
        pair.offloads(*(args := (integers(-9, 9, n, m, dtype=cell), A, B)))
    assert "on tensor cores in int8" in described(pair, *args)
    extreme = {np.int8: -128, np.uint8: 255}
    pair.offloads(
        np.zeros((1, 1), cell), np.full((1, 70_000), extreme[left], left), np.full((70_000, 1), extreme[right], right)
    )


def test_a_convolution_is_a_product_over_its_channels_and_window_and_its_padding_meets_no_weight(device):
    pair = Pair(convolve, device)
    for n, f, h, w, c, u, v in [
        (1, 1, 1, 1, 1, 1, 1),
        (2, 9, 4, 4, 0, 3, 3),
        (2, 9, 4, 4, 2, 3, 0),
        (9, 8, 1, 1, 1, 3, 3),
        (3, 66, 5, 7, 4, 2, 3),
    ]:
        args = floats(n, f, h, w), floats(n, c, h, max(w - 2, 1)), floats(f, c, u, v), floats(f)
        args[2][0, :, :1, :1] = np.inf
        pair.offloads(*args)
    assert "tiles of" in described(pair, *args)


def test_a_product_in_place_reads_from_a_snapshot():
    pair = Pair(triangular_in_place, "emulate", exact=True)
    for n, m in [(0, 3), (1, 1), (2, 70), (83, 5)]:
        pair.offloads(*(args := (floats(n, n), floats(n, m, seed=1))))
    assert "tiles of" in described(pair, *args)


def test_batches_of_tensor_contractions_of_any_size(device):
    pair = Pair(contract, device)
    for n, a, b, c, k, m in [
        (0, 2, 2, 2, 2, 2),
        (2, 2, 1, 2, 2, 2),
        (40, 2, 3, 3, 2, 5),
        (2, 9, 9, 66, 3, 7),
        (1, 8, 9, 64, 3, 6),
    ]:
        args = floats(n, a, b, c), floats(n, a, k, b, m), floats(n, m, k, c)
        pair.offloads(*args)
    assert "tensor cores" in described(pair, *args)


@pytest.mark.skipif(not shutil.which("ptxas"), reason="ptxas is not on PATH")
@pytest.mark.parametrize(
    ("dtype", "math", "instructions"),
    [
        (np.float64, None, {75: None, 89: "m8n8k4", 120: "m16n8k4"}),
        (np.float32, "f16", {75: "m16n8k8"}),
        (np.float32, "bf16", {75: None, 80: "m16n8k16"}),
        (np.int8, None, {75: "m8n8k16"}),
    ],
)
def test_kernels_assemble_for_each_chip_with_what_it_has_and_spill_nothing(dtype, math, instructions, tmp_path):
    function = polyacc.jit(product, target="emulate")
    function.explain(*matrices(9, 9, 9, dtype))
    (region,) = function.overloads[function.signatures[0]].metadata["polyacc"].regions
    for architecture, instruction in instructions.items():
        chip = Chip(architecture, shared_bytes={75: 64, 80: 163, 89: 99}.get(architecture, 227) << 10)
        binary = build(
            region.variants.scop, Target(TargetKind.CUDA, False, chip, math, Config()), 0, True, lambda stage: None
        )
        assert set(re.findall(r"mma\.sync\.aligned\.(\w+)", binary.ptx)) == {instruction} - {None}
        assert ("cp.async" in binary.ptx) == (architecture >= 80)
        assert binary.kernels[0].dynamic_shared_bytes <= chip.shared_bytes
        (tmp_path / "product.ptx").write_text(binary.ptx)
        command = ["ptxas", "-v", f"-arch=sm_{architecture}", "product.ptx", "-o", "product.cubin"]
        assert " 0 bytes spill stores" in subprocess.check_output(
            command, cwd=tmp_path, stderr=subprocess.STDOUT, text=True
        )
