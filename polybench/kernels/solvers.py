"""Factorisations and linear solvers."""

import math

import numpy as np

from ..benchmark import Arguments, Benchmark
from .arrays import Array, tabulate


def cholesky(A: Array) -> None:
    """Replace the lower triangle of a positive definite A by L, where A = L L'."""
    n = A.shape[0]
    for i in range(n):
        for j in range(i):
            for k in range(j):
                A[i, j] -= A[i, k] * A[j, k]
            A[i, j] /= A[j, j]
        for k in range(i):
            A[i, i] -= A[i, k] * A[i, k]
        A[i, i] = math.sqrt(A[i, i])


def cholesky_inputs(n: int) -> Arguments:
    return (positive_definite(n),)


def durbin(r: Array, y: Array) -> None:
    """Solve the Yule-Walker equations, a Toeplitz system, by Durbin's recursion."""
    n = r.shape[0]
    z = np.empty(n)

    y[0] = -r[0]
    beta = 1.0
    alpha = -r[0]
    for k in range(1, n):
        beta = (1.0 - alpha * alpha) * beta
        total = 0.0
        for i in range(k):
            total += r[k - i - 1] * y[i]
        alpha = -(r[k] + total) / beta

        for i in range(k):
            z[i] = y[i] + alpha * y[k - i - 1]
        for i in range(k):
            y[i] = z[i]
        y[k] = alpha


def durbin_inputs(n: int) -> Arguments:
    return tabulate(lambda i: n + 1 - i, n), np.zeros(n)


def gramschmidt(A: Array, R: Array, Q: Array) -> None:
    """A = Q R by the modified Gram-Schmidt process, which overwrites A."""
    m, n = A.shape
    for k in range(n):
        nrm = 0.0
        for i in range(m):
            nrm += A[i, k] * A[i, k]
        R[k, k] = math.sqrt(nrm)
        for i in range(m):
            Q[i, k] = A[i, k] / R[k, k]
        for j in range(k + 1, n):
            R[k, j] = 0.0
            for i in range(m):
                R[k, j] += Q[i, k] * A[i, j]
            for i in range(m):
                A[i, j] -= Q[i, k] * R[k, j]


def gramschmidt_inputs(m: int, n: int) -> Arguments:
    """A tall random matrix, whose condition number is about 20.

    PolyBench's own has more columns than rows, so part of its Q is rounding noise and cannot be verified.
    The sizes below are PolyBench's with m and n swapped.
    """
    A = np.random.default_rng(0).uniform(-1.0, 1.0, (m, n))
    return A, np.zeros((n, n)), np.zeros((m, n))


def lu(A: Array) -> None:
    """Replace A by its factors L and U, without pivoting."""
    n = A.shape[0]
    for i in range(n):
        for j in range(i):
            for k in range(j):
                A[i, j] -= A[i, k] * A[k, j]
            A[i, j] /= A[j, j]
        for j in range(i, n):
            for k in range(i):
                A[i, j] -= A[i, k] * A[k, j]


def lu_inputs(n: int) -> Arguments:
    return (positive_definite(n),)


def ludcmp(A: Array, b: Array, x: Array, y: Array) -> None:
    """Solve A x = b by LU decomposition, then forward and back substitution."""
    n = A.shape[0]

    for i in range(n):
        for j in range(i):
            w = A[i, j]
            for k in range(j):
                w -= A[i, k] * A[k, j]
            A[i, j] = w / A[j, j]
        for j in range(i, n):
            w = A[i, j]
            for k in range(i):
                w -= A[i, k] * A[k, j]
            A[i, j] = w

    for i in range(n):
        w = b[i]
        for j in range(i):
            w -= A[i, j] * y[j]
        y[i] = w

    for i in range(n - 1, -1, -1):
        w = y[i]
        for j in range(i + 1, n):
            w -= A[i, j] * x[j]
        x[i] = w / A[i, i]


def ludcmp_inputs(n: int) -> Arguments:
    b = tabulate(lambda i: (i + 1) / n / 2 + 4, n)
    return positive_definite(n), b, np.zeros(n), np.zeros(n)


def trisolv(L: Array, x: Array, b: Array) -> None:
    """Solve L x = b for a lower triangular L."""
    n = L.shape[0]
    for i in range(n):
        x[i] = b[i]
        for j in range(i):
            x[i] -= L[i, j] * x[j]
        x[i] /= L[i, i]


def trisolv_inputs(n: int) -> Arguments:
    L = np.tril(tabulate(lambda i, j: (i + n - j + 1) * 2 / n, n, n))
    return L, np.full(n, -999.0), tabulate(lambda i: i, n)


def positive_definite(n: int) -> Array:
    """L L', where L has a unit diagonal and `1 - j / n` below it in column j.

    The rows of L share a prefix, so each dot product is a running sum of squares and one last term.
    That takes quadratic time and, unlike a matrix product, rounds just as PolyBench's triple loop does.
    """
    column = 1 - np.arange(n) / n
    squares_before = np.concatenate(([0.0], np.cumsum(column * column)[:-1]))
    A = tabulate(lambda i, j: (squares_before + column)[np.minimum(i, j)], n, n)
    np.fill_diagonal(A, squares_before + 1)
    return A


BENCHMARKS = (
    Benchmark("cholesky", cholesky, cholesky_inputs, [(40,), (120,), (400,), (2000,), (4000,)]),
    Benchmark("durbin", durbin, durbin_inputs, [(40,), (120,), (400,), (2000,), (4000,)]),
    Benchmark(
        "gramschmidt",
        gramschmidt,
        gramschmidt_inputs,
        [(30, 20), (80, 60), (240, 200), (1200, 1000), (2600, 2000)],
    ),
    Benchmark("lu", lu, lu_inputs, [(40,), (120,), (400,), (2000,), (4000,)]),
    Benchmark("ludcmp", ludcmp, ludcmp_inputs, [(40,), (120,), (400,), (2000,), (4000,)]),
    Benchmark("trisolv", trisolv, trisolv_inputs, [(40,), (120,), (400,), (2000,), (4000,)]),
)
