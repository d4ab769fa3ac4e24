"""Statistics of `n` observations of `m` variables."""

import math

import numpy as np

from ..benchmark import Arguments, Benchmark
from .arrays import Array, tabulate


def correlation(float_n: float, data: Array, corr: Array, mean: Array, stddev: Array) -> None:
    """Pearson's correlation between each two columns of `data`."""
    n, m = data.shape
    eps = 0.1

    for j in range(m):
        mean[j] = 0.0
        for i in range(n):
            mean[j] += data[i, j]
        mean[j] /= float_n

    for j in range(m):
        stddev[j] = 0.0
        for i in range(n):
            stddev[j] += (data[i, j] - mean[j]) * (data[i, j] - mean[j])
        stddev[j] /= float_n
        stddev[j] = math.sqrt(stddev[j])
        # A constant column must not cause a division by zero below.
        stddev[j] = 1.0 if stddev[j] <= eps else stddev[j]

    for i in range(n):
        for j in range(m):
            data[i, j] -= mean[j]
            data[i, j] /= math.sqrt(float_n) * stddev[j]

    for i in range(m - 1):
        corr[i, i] = 1.0
        for j in range(i + 1, m):
            corr[i, j] = 0.0
            for k in range(n):
                corr[i, j] += data[k, i] * data[k, j]
            corr[j, i] = corr[i, j]
    corr[m - 1, m - 1] = 1.0


def correlation_inputs(m: int, n: int) -> Arguments:
    data = tabulate(lambda i, j: i * j / m + i, n, m)
    return float(n), data, np.zeros((m, m)), np.zeros(m), np.zeros(m)


def covariance(float_n: float, data: Array, cov: Array, mean: Array) -> None:
    """The sample covariance of each two columns of `data`."""
    n, m = data.shape

    for j in range(m):
        mean[j] = 0.0
        for i in range(n):
            mean[j] += data[i, j]
        mean[j] /= float_n

    for i in range(n):
        for j in range(m):
            data[i, j] -= mean[j]

    for i in range(m):
        for j in range(i, m):
            cov[i, j] = 0.0
            for k in range(n):
                cov[i, j] += data[k, i] * data[k, j]
            cov[i, j] /= float_n - 1.0
            cov[j, i] = cov[i, j]


def covariance_inputs(m: int, n: int) -> Arguments:
    data = tabulate(lambda i, j: i * j / m, n, m)
    return float(n), data, np.zeros((m, m)), np.zeros(m)


BENCHMARKS = (
    Benchmark(
        "correlation",
        correlation,
        correlation_inputs,
        [(28, 32), (80, 100), (240, 260), (1200, 1400), (2600, 3000)],
    ),
    Benchmark(
        "covariance",
        covariance,
        covariance_inputs,
        [(28, 32), (80, 100), (240, 260), (1200, 1400), (2600, 3000)],
    ),
)
