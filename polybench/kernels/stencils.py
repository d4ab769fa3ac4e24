"""Time-stepping on regular grids."""

import numpy as np

from ..benchmark import Arguments, Benchmark
from .arrays import Array, tabulate


def adi(tsteps: int, u: Array, v: Array, p: Array, q: Array) -> None:
    """Heat diffusion in 2D by alternating directions: a tridiagonal solve per column, then per row."""
    n = u.shape[0]
    dx = dy = 1.0 / n
    dt = 1.0 / tsteps
    mul1 = 2.0 * dt / (dx * dx)
    mul2 = 1.0 * dt / (dy * dy)
    a = c = -mul1 / 2.0
    b = 1.0 + mul1
    d = f = -mul2 / 2.0
    e = 1.0 + mul2

    for t in range(1, tsteps + 1):
        for i in range(1, n - 1):
            v[0, i] = 1.0
            p[i, 0] = 0.0
            q[i, 0] = v[0, i]
            for j in range(1, n - 1):
                p[i, j] = -c / (a * p[i, j - 1] + b)
                q[i, j] = (-d * u[j, i - 1] + (1.0 + 2.0 * d) * u[j, i] - f * u[j, i + 1] - a * q[i, j - 1]) / (
                    a * p[i, j - 1] + b
                )
            v[n - 1, i] = 1.0
            for j in range(n - 2, 0, -1):
                v[j, i] = p[i, j] * v[j + 1, i] + q[i, j]

        for i in range(1, n - 1):
            u[i, 0] = 1.0
            p[i, 0] = 0.0
            q[i, 0] = u[i, 0]
            for j in range(1, n - 1):
                p[i, j] = -f / (d * p[i, j - 1] + e)
                q[i, j] = (-a * v[i - 1, j] + (1.0 + 2.0 * a) * v[i, j] - c * v[i + 1, j] - d * q[i, j - 1]) / (
                    d * p[i, j - 1] + e
                )
            u[i, n - 1] = 1.0
            for j in range(n - 2, 0, -1):
                u[i, j] = p[i, j] * u[i, j + 1] + q[i, j]


def adi_inputs(tsteps: int, n: int) -> Arguments:
    u = tabulate(lambda i, j: (i + n - j) / n, n, n)
    return tsteps, u, np.zeros((n, n)), np.zeros((n, n)), np.zeros((n, n))


def fdtd_2d(tmax: int, ex: Array, ey: Array, hz: Array, _fict_: Array) -> None:
    """Maxwell's equations in 2D by finite differences, with the source `_fict_` along one edge."""
    nx, ny = hz.shape
    for t in range(tmax):
        for j in range(ny):
            ey[0, j] = _fict_[t]
        for i in range(1, nx):
            for j in range(ny):
                ey[i, j] -= 0.5 * (hz[i, j] - hz[i - 1, j])
        for i in range(nx):
            for j in range(1, ny):
                ex[i, j] -= 0.5 * (hz[i, j] - hz[i, j - 1])
        for i in range(nx - 1):
            for j in range(ny - 1):
                hz[i, j] -= 0.7 * (ex[i, j + 1] - ex[i, j] + ey[i + 1, j] - ey[i, j])


def fdtd_2d_inputs(tmax: int, nx: int, ny: int) -> Arguments:
    ex = tabulate(lambda i, j: i * (j + 1) / nx, nx, ny)
    ey = tabulate(lambda i, j: i * (j + 2) / ny, nx, ny)
    hz = tabulate(lambda i, j: i * (j + 3) / nx, nx, ny)
    return tmax, ex, ey, hz, tabulate(lambda t: t, tmax)


def heat_3d(tsteps: int, A: Array, B: Array) -> None:
    """Heat diffusion in 3D by explicit steps, from A to B and back."""
    n = A.shape[0]
    for t in range(1, tsteps + 1):
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                for k in range(1, n - 1):
                    B[i, j, k] = (
                        0.125 * (A[i + 1, j, k] - 2.0 * A[i, j, k] + A[i - 1, j, k])
                        + 0.125 * (A[i, j + 1, k] - 2.0 * A[i, j, k] + A[i, j - 1, k])
                        + 0.125 * (A[i, j, k + 1] - 2.0 * A[i, j, k] + A[i, j, k - 1])
                        + A[i, j, k]
                    )
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                for k in range(1, n - 1):
                    A[i, j, k] = (
                        0.125 * (B[i + 1, j, k] - 2.0 * B[i, j, k] + B[i - 1, j, k])
                        + 0.125 * (B[i, j + 1, k] - 2.0 * B[i, j, k] + B[i, j - 1, k])
                        + 0.125 * (B[i, j, k + 1] - 2.0 * B[i, j, k] + B[i, j, k - 1])
                        + B[i, j, k]
                    )


def heat_3d_inputs(tsteps: int, n: int) -> Arguments:
    A = tabulate(lambda i, j, k: (i + j + n - k) * 10 / n, n, n, n)
    return tsteps, A, A.copy()


def jacobi_1d(tsteps: int, A: Array, B: Array) -> None:
    """Average each point with its two neighbours, from A to B and back."""
    n = A.shape[0]
    for t in range(tsteps):
        for i in range(1, n - 1):
            B[i] = 0.33333 * (A[i - 1] + A[i] + A[i + 1])
        for i in range(1, n - 1):
            A[i] = 0.33333 * (B[i - 1] + B[i] + B[i + 1])


def jacobi_1d_inputs(tsteps: int, n: int) -> Arguments:
    return tsteps, tabulate(lambda i: (i + 2) / n, n), tabulate(lambda i: (i + 3) / n, n)


def jacobi_2d(tsteps: int, A: Array, B: Array) -> None:
    """Average each point with its four neighbours, from A to B and back."""
    n = A.shape[0]
    for t in range(tsteps):
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                B[i, j] = 0.2 * (A[i, j] + A[i, j - 1] + A[i, j + 1] + A[i + 1, j] + A[i - 1, j])
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                A[i, j] = 0.2 * (B[i, j] + B[i, j - 1] + B[i, j + 1] + B[i + 1, j] + B[i - 1, j])


def jacobi_2d_inputs(tsteps: int, n: int) -> Arguments:
    A = tabulate(lambda i, j: (i * (j + 2) + 2) / n, n, n)
    B = tabulate(lambda i, j: (i * (j + 3) + 3) / n, n, n)
    return tsteps, A, B


def seidel_2d(tsteps: int, A: Array) -> None:
    """Average each point with its eight neighbours, in place."""
    n = A.shape[0]
    for t in range(tsteps):
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                A[i, j] = (
                    A[i - 1, j - 1] + A[i - 1, j] + A[i - 1, j + 1]
                    + A[i, j - 1] + A[i, j] + A[i, j + 1]
                    + A[i + 1, j - 1] + A[i + 1, j] + A[i + 1, j + 1]
                ) / 9.0  # fmt: skip


def seidel_2d_inputs(tsteps: int, n: int) -> Arguments:
    return tsteps, tabulate(lambda i, j: (i * (j + 2) + 2) / n, n, n)


BENCHMARKS = (
    Benchmark("adi", adi, adi_inputs, [(20, 20), (40, 60), (100, 200), (500, 1000), (1000, 2000)]),
    Benchmark(
        "fdtd-2d",
        fdtd_2d,
        fdtd_2d_inputs,
        [(20, 20, 30), (40, 60, 80), (100, 200, 240), (500, 1000, 1200), (1000, 2000, 2600)],
    ),
    Benchmark("heat-3d", heat_3d, heat_3d_inputs, [(20, 10), (40, 20), (100, 40), (500, 120), (1000, 200)]),
    Benchmark("jacobi-1d", jacobi_1d, jacobi_1d_inputs, [(20, 30), (40, 120), (100, 400), (500, 2000), (1000, 4000)]),
    Benchmark("jacobi-2d", jacobi_2d, jacobi_2d_inputs, [(20, 30), (40, 90), (100, 250), (500, 1300), (1000, 2800)]),
    Benchmark("seidel-2d", seidel_2d, seidel_2d_inputs, [(20, 40), (40, 120), (100, 400), (500, 2000), (1000, 4000)]),
)
