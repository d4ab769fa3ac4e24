"""Arrays of half and 8-bit floats on tensor cores, and narrow elements in vectors."""

import re

import ml_dtypes
import numpy as np
import pytest

import polyacc
from tests.support.compare import Pair, described, floats, integers

F16, BF16, E4M3, E5M2 = np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def product(C, A, B):
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            for k in range(A.shape[1]):
                C[i, j] += A[i, k] * B[k, j]


def scaled_triangle(C, A, B):
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            for k in range(min(i + 1, A.shape[1])):
                C[i, j] -= 0.125 * A[i, k] * B[k, j]


def summed_in_float64(C, A, B):
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            total = 0.0
            for k in range(A.shape[1]):
                total += A[i, k] * B[k, j]
            C[i, j] += total


def small(dtype, *shape, seed, order="C"):
    """Every format holds these, and float32 all their sums."""
    return np.asarray(integers(-4, 5, *shape, seed=seed), order=order).astype(dtype)


def run(function, *args):
    """Returns the report, on one line."""
    before = sum(function.stats.calls.values())
    function(*args)
    assert list(function.stats.calls.values()) == [before + 1] and "numba" not in function.stats.calls
    assert not function.stats.fallbacks
    return " ".join(str(function.explain(*args)).replace("|", " ").split())


@pytest.mark.parametrize(
    ("left", "right", "orders", "format"),
    [(F16, F16, "FF", "f16"), (BF16, BF16, "CC", "bf16"), (E4M3, E5M2, "CF", "f16"), (F16, BF16, "FC", "tf32")],
)
def test_products_use_tensor_cores_that_hold_both_factors(left, right, orders, format, device):
    function = polyacc.jit(product, target=device, config={"cta_m": 32, "cta_n": 32})
    for m, n, k in [(64, 32, 96), (33, 41, 50), (34, 2, 7)]:
        A, B = small(left, m, k, seed=1, order=orders[0]), small(right, k, n, seed=2, order=orders[1])
        C = np.ones((m, n), np.float32)
        report = run(function, C, A, B)
        assert np.array_equal(C, 1 + A.astype("f4") @ B.astype("f4"))
    assert f"on tensor cores in {format}" in report


def test_a_factor_goes_on_the_sum_and_what_lies_outside_a_triangle_is_not_used(device):
    A, B, C = small(F16, 70, 70, seed=1), small(F16, 70, 20, seed=2), np.zeros((70, 20), np.float32)
    expected = -0.125 * np.tril(A.astype("f4")) @ B.astype("f4")
    A[np.triu_indices(70, 1)] = np.inf
    report = run(polyacc.jit(scaled_triangle, target=device, config={"cta_m": 32}), C, A, B)
    assert np.array_equal(C, expected) and "on tensor cores in f16" in report


def test_a_float64_sum_keeps_its_precision(device):
    A, B, C = floats(20, 40).astype(F16), floats(40, 20, seed=1).astype(F16), np.zeros((20, 20))
    report = run(polyacc.jit(summed_in_float64, target=device), C, A, B)
    np.testing.assert_allclose(C, A.astype("f8") @ B.astype("f8"), atol=1e-13)
    assert "on tensor cores in f64" in report


def test_a_narrow_cell_is_rounded_at_each_step(target):
    A, B, C = floats(20, 40).astype(F16), floats(40, 20, seed=1).astype(F16), np.zeros((20, 20), F16)
    expected = C.copy()
    for k in range(40):
        expected = (expected.astype("f4") + np.outer(A[:, k].astype("f4"), B[k].astype("f4"))).astype(F16)
    assert "tensor cores" not in run(polyacc.jit(product, target=target), C, A, B)
    assert np.array_equal(C, expected)


def blend(out, a, b):
    total = 0
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            out[i, j] += a[i, j] // b[j]
            total += a[i, j]
    return total


def test_runs_of_narrow_elements_give_numbas_answer_at_any_length_and_alignment(device):
    pair = Pair(blend, device)
    for rows, length, skipped in [(3, 1024, 0), (3, 1027, 0), (1, 5000, 0), (1, 5000, 1), (40, 9, 0)]:
        a = integers(0, 256, rows * length + skipped, dtype=np.uint8)[skipped:].reshape(rows, length)
        args = integers(0, 99, rows, length, dtype=np.int16), a, integers(1, 9, length, dtype=np.uint8)
        pair.offloads(*args)
    assert "8 points, with vector loads and stores" in described(pair, *args)
    divisors = np.r_[np.ones(700, np.uint8), np.zeros(324, np.uint8)]
    pair.agrees(np.zeros((3, 1024), np.int16), np.ones((3, 1024), np.uint8), divisors)


def axpy(y, alpha, x):
    for i in range(len(y)):
        y[i] += alpha * x[i]


def test_halves_are_loaded_and_stored_16_bytes_at_a_time():
    x = np.ones(9, F16)
    ptx = polyacc.jit(axpy, target="emulate").inspect_ptx(x.copy(), np.float32(2), x)
    assert len(re.findall(r"ld\.global(?:\.nc)?\.v4\.[bu]32", ptx)) == 2
    assert len(re.findall(r"st\.global\.v4\.[bu]32", ptx)) == 1
