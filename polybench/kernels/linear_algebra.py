"""Chains of matrix and vector products (PolyBench's linear-algebra/kernels)."""

import numpy as np

from ..benchmark import Arguments, Benchmark
from .arrays import Array, tabulate


def two_mm(alpha: float, beta: float, tmp: Array, A: Array, B: Array, C: Array, D: Array) -> None:
    """D = alpha A B C + beta D."""
    ni, nk = A.shape
    nj, nl = C.shape

    for i in range(ni):
        for j in range(nj):
            tmp[i, j] = 0.0
            for k in range(nk):
                tmp[i, j] += alpha * A[i, k] * B[k, j]

    for i in range(ni):
        for j in range(nl):
            D[i, j] *= beta
            for k in range(nj):
                D[i, j] += tmp[i, k] * C[k, j]


def two_mm_inputs(ni: int, nj: int, nk: int, nl: int) -> Arguments:
    A = tabulate(lambda i, j: (i * j + 1) % ni / ni, ni, nk)
    B = tabulate(lambda i, j: i * (j + 1) % nj / nj, nk, nj)
    C = tabulate(lambda i, j: (i * (j + 3) + 1) % nl / nl, nj, nl)
    D = tabulate(lambda i, j: i * (j + 2) % nk / nk, ni, nl)
    return 1.5, 1.2, np.zeros((ni, nj)), A, B, C, D


def three_mm(E: Array, A: Array, B: Array, F: Array, C: Array, D: Array, G: Array) -> None:
    """G = (A B) (C D)."""
    ni, nk = A.shape
    nj, nm = C.shape
    nl = D.shape[1]

    for i in range(ni):
        for j in range(nj):
            E[i, j] = 0.0
            for k in range(nk):
                E[i, j] += A[i, k] * B[k, j]

    for i in range(nj):
        for j in range(nl):
            F[i, j] = 0.0
            for k in range(nm):
                F[i, j] += C[i, k] * D[k, j]

    for i in range(ni):
        for j in range(nl):
            G[i, j] = 0.0
            for k in range(nj):
                G[i, j] += E[i, k] * F[k, j]


def three_mm_inputs(ni: int, nj: int, nk: int, nl: int, nm: int) -> Arguments:
    A = tabulate(lambda i, j: (i * j + 1) % ni / (5 * ni), ni, nk)
    B = tabulate(lambda i, j: (i * (j + 1) + 2) % nj / (5 * nj), nk, nj)
    C = tabulate(lambda i, j: i * (j + 3) % nl / (5 * nl), nj, nm)
    D = tabulate(lambda i, j: (i * (j + 2) + 2) % nk / (5 * nk), nm, nl)
    return np.zeros((ni, nj)), A, B, np.zeros((nj, nl)), C, D, np.zeros((ni, nl))


def atax(A: Array, x: Array, y: Array, tmp: Array) -> None:
    """y = A' A x."""
    m, n = A.shape
    for i in range(n):
        y[i] = 0.0
    for i in range(m):
        tmp[i] = 0.0
        for j in range(n):
            tmp[i] += A[i, j] * x[j]
        for j in range(n):
            y[j] += A[i, j] * tmp[i]


def atax_inputs(m: int, n: int) -> Arguments:
    A = tabulate(lambda i, j: (i + j) % n / (5 * m), m, n)
    x = tabulate(lambda i: 1 + i / n, n)
    return A, x, np.zeros(n), np.zeros(m)


def bicg(A: Array, s: Array, q: Array, p: Array, r: Array) -> None:
    """s = A' r and q = A p, the two products of a biconjugate gradient step."""
    n, m = A.shape
    for i in range(m):
        s[i] = 0.0
    for i in range(n):
        q[i] = 0.0
        for j in range(m):
            s[j] += r[i] * A[i, j]
            q[i] += A[i, j] * p[j]


def bicg_inputs(m: int, n: int) -> Arguments:
    A = tabulate(lambda i, j: i * (j + 1) % n / n, n, m)
    p = tabulate(lambda i: i / m, m)
    r = tabulate(lambda i: i / n, n)
    return A, np.zeros(m), np.zeros(n), p, r


def doitgen(A: Array, C4: Array, sum: Array) -> None:
    """Multiply the last axis of A by C4, in place: a step of multiresolution analysis."""
    nr, nq, np_ = A.shape
    for r in range(nr):
        for q in range(nq):
            for p in range(np_):
                sum[p] = 0.0
                for s in range(np_):
                    sum[p] += A[r, q, s] * C4[s, p]
            for p in range(np_):
                A[r, q, p] = sum[p]


def doitgen_inputs(nr: int, nq: int, np_: int) -> Arguments:
    A = tabulate(lambda i, j, k: (i * j + k) % np_ / np_, nr, nq, np_)
    C4 = tabulate(lambda i, j: i * j % np_ / np_, np_, np_)
    return A, C4, np.zeros(np_)


def mvt(x1: Array, x2: Array, y_1: Array, y_2: Array, A: Array) -> None:
    """x1 += A y_1 and x2 += A' y_2."""
    n = A.shape[0]
    for i in range(n):
        for j in range(n):
            x1[i] += A[i, j] * y_1[j]
    for i in range(n):
        for j in range(n):
            x2[i] += A[j, i] * y_2[j]


def mvt_inputs(n: int) -> Arguments:
    x1, x2, y_1, y_2 = ((np.arange(n) + shift) % n / n for shift in (0, 1, 3, 4))
    A = tabulate(lambda i, j: i * j % n / n, n, n)
    return x1, x2, y_1, y_2, A


BENCHMARKS = (
    Benchmark(
        "2mm",
        two_mm,
        two_mm_inputs,
        [
            (16, 18, 22, 24),
            (40, 50, 70, 80),
            (180, 190, 210, 220),
            (800, 900, 1100, 1200),
            (1600, 1800, 2200, 2400),
        ],
    ),
    Benchmark(
        "3mm",
        three_mm,
        three_mm_inputs,
        [
            (16, 18, 20, 22, 24),
            (40, 50, 60, 70, 80),
            (180, 190, 200, 210, 220),
            (800, 900, 1000, 1100, 1200),
            (1600, 1800, 2000, 2200, 2400),
        ],
    ),
    Benchmark("atax", atax, atax_inputs, [(38, 42), (116, 124), (390, 410), (1900, 2100), (1800, 2200)]),
    Benchmark("bicg", bicg, bicg_inputs, [(38, 42), (116, 124), (390, 410), (1900, 2100), (1800, 2200)]),
    Benchmark(
        "doitgen",
        doitgen,
        doitgen_inputs,
        [(10, 8, 12), (25, 20, 30), (50, 40, 60), (150, 140, 160), (250, 220, 270)],
    ),
    Benchmark("mvt", mvt, mvt_inputs, [(40,), (120,), (400,), (2000,), (4000,)]),
)
