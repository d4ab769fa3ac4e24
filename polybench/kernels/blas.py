"""Routines of the BLAS."""

import numpy as np

from ..benchmark import Arguments, Benchmark
from .arrays import Array, tabulate

ALPHA, BETA = 1.5, 1.2


def gemm(alpha: float, beta: float, C: Array, A: Array, B: Array) -> None:
    """C = alpha A B + beta C."""
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            C[i, j] *= beta
        for k in range(A.shape[1]):
            for j in range(C.shape[1]):
                C[i, j] += alpha * A[i, k] * B[k, j]


def gemm_inputs(ni: int, nj: int, nk: int) -> Arguments:
    C = tabulate(lambda i, j: (i * j + 1) % ni / ni, ni, nj)
    A = tabulate(lambda i, j: i * (j + 1) % nk / nk, ni, nk)
    B = tabulate(lambda i, j: i * (j + 2) % nj / nj, nk, nj)
    return ALPHA, BETA, C, A, B


def gemver(
    alpha: float,
    beta: float,
    A: Array,
    u1: Array,
    v1: Array,
    u2: Array,
    v2: Array,
    w: Array,
    x: Array,
    y: Array,
    z: Array,
) -> None:
    """A += u1 v1' + u2 v2', then x += beta A' y + z, then w += alpha A x."""
    n = A.shape[0]

    for i in range(n):
        for j in range(n):
            A[i, j] = A[i, j] + u1[i] * v1[j] + u2[i] * v2[j]

    for i in range(n):
        for j in range(n):
            x[i] += beta * A[j, i] * y[j]

    for i in range(n):
        x[i] += z[i]

    for i in range(n):
        for j in range(n):
            w[i] += alpha * A[i, j] * x[j]


def gemver_inputs(n: int) -> Arguments:
    A = tabulate(lambda i, j: i * j % n / n, n, n)
    u1 = tabulate(lambda i: i, n)
    ramp = tabulate(lambda i: (i + 1) / n, n)
    u2, v1, v2, y, z = ramp / 2, ramp / 4, ramp / 6, ramp / 8, ramp / 9
    return ALPHA, BETA, A, u1, v1, u2, v2, np.zeros(n), np.zeros(n), y, z


def gesummv(alpha: float, beta: float, A: Array, B: Array, tmp: Array, x: Array, y: Array) -> None:
    """y = alpha A x + beta B x."""
    n = A.shape[0]
    for i in range(n):
        tmp[i] = 0.0
        y[i] = 0.0
        for j in range(n):
            tmp[i] += A[i, j] * x[j]
            y[i] += B[i, j] * x[j]
        y[i] = alpha * tmp[i] + beta * y[i]


def gesummv_inputs(n: int) -> Arguments:
    A = tabulate(lambda i, j: (i * j + 1) % n / n, n, n)
    B = tabulate(lambda i, j: (i * j + 2) % n / n, n, n)
    x = tabulate(lambda i: i / n, n)
    return ALPHA, BETA, A, B, np.zeros(n), x, np.zeros(n)


def symm(alpha: float, beta: float, C: Array, A: Array, B: Array) -> None:
    """C = alpha A B + beta C, for a symmetric A given by its lower triangle."""
    m, n = C.shape
    for i in range(m):
        for j in range(n):
            temp2 = 0.0
            for k in range(i):
                C[k, j] += alpha * B[i, j] * A[i, k]
                temp2 += B[k, j] * A[i, k]
            C[i, j] = beta * C[i, j] + alpha * B[i, j] * A[i, i] + alpha * temp2


def symm_inputs(m: int, n: int) -> Arguments:
    C = tabulate(lambda i, j: (i + j) % 100 / m, m, n)
    A = tabulate(lambda i, j: np.where(j <= i, (i + j) % 100 / m, -999), m, m)
    B = tabulate(lambda i, j: (n + i - j) % 100 / m, m, n)
    return ALPHA, BETA, C, A, B


def syr2k(alpha: float, beta: float, C: Array, A: Array, B: Array) -> None:
    """The lower triangle of C = alpha A B' + alpha B A' + beta C."""
    n, m = A.shape
    for i in range(n):
        for j in range(i + 1):
            C[i, j] *= beta
        for k in range(m):
            for j in range(i + 1):
                C[i, j] += A[j, k] * alpha * B[i, k] + B[j, k] * alpha * A[i, k]


def syr2k_inputs(n: int, m: int) -> Arguments:
    C = tabulate(lambda i, j: (i * j + 3) % n / m, n, n)
    A = tabulate(lambda i, j: (i * j + 1) % n / n, n, m)
    B = tabulate(lambda i, j: (i * j + 2) % m / m, n, m)
    return ALPHA, BETA, C, A, B


def syrk(alpha: float, beta: float, C: Array, A: Array) -> None:
    """The lower triangle of C = alpha A A' + beta C."""
    n, m = A.shape
    for i in range(n):
        for j in range(i + 1):
            C[i, j] *= beta
        for k in range(m):
            for j in range(i + 1):
                C[i, j] += alpha * A[i, k] * A[j, k]


def syrk_inputs(n: int, m: int) -> Arguments:
    C = tabulate(lambda i, j: (i * j + 2) % m / m, n, n)
    A = tabulate(lambda i, j: (i * j + 1) % n / n, n, m)
    return ALPHA, BETA, C, A


def trmm(alpha: float, A: Array, B: Array) -> None:
    """B = alpha A' B, for a lower triangular A with a unit diagonal."""
    m, n = B.shape
    for i in range(m):
        for j in range(n):
            for k in range(i + 1, m):
                B[i, j] += A[k, i] * B[k, j]
            B[i, j] = alpha * B[i, j]


def trmm_inputs(m: int, n: int) -> Arguments:
    A = np.tril(tabulate(lambda i, j: (i + j) % m / m, m, m))
    np.fill_diagonal(A, 1.0)
    B = tabulate(lambda i, j: (n + i - j) % n / n, m, n)
    return ALPHA, A, B


BENCHMARKS = (
    Benchmark(
        "gemm",
        gemm,
        gemm_inputs,
        [(20, 25, 30), (60, 70, 80), (200, 220, 240), (1000, 1100, 1200), (2000, 2300, 2600)],
    ),
    Benchmark("gemver", gemver, gemver_inputs, [(40,), (120,), (400,), (2000,), (4000,)]),
    Benchmark("gesummv", gesummv, gesummv_inputs, [(30,), (90,), (250,), (1300,), (2800,)]),
    Benchmark("symm", symm, symm_inputs, [(20, 30), (60, 80), (200, 240), (1000, 1200), (2000, 2600)]),
    Benchmark("syr2k", syr2k, syr2k_inputs, [(30, 20), (80, 60), (240, 200), (1200, 1000), (2600, 2000)]),
    Benchmark("syrk", syrk, syrk_inputs, [(30, 20), (80, 60), (240, 200), (1200, 1000), (2600, 2000)]),
    Benchmark("trmm", trmm, trmm_inputs, [(20, 30), (60, 80), (200, 240), (1000, 1200), (2000, 2600)]),
)
