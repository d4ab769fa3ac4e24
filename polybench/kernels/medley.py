"""An image filter and two dynamic programs."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..benchmark import Arguments, Benchmark
from .arrays import tabulate

Image: TypeAlias = NDArray[np.float32]


def deriche(alpha: np.float32, imgIn: Image, imgOut: Image, y1: Image, y2: Image) -> None:
    """Deriche's recursive smoothing filter: forwards and backwards along the rows, then the columns."""
    w, h = imgIn.shape
    # numba takes a Python literal as 64 bits wide, which would promote all that it touches.
    zero, one, two = np.float32(0.0), np.float32(1.0), np.float32(2.0)

    decay = np.exp(-alpha)
    k = (one - decay) * (one - decay) / (one + two * alpha * decay - np.exp(two * alpha))
    a1 = a5 = k
    a2 = a6 = k * decay * (alpha - one)
    a3 = a7 = k * decay * (alpha + one)
    a4 = a8 = -k * np.exp(-two * alpha)
    b1 = two**-alpha
    b2 = -np.exp(-two * alpha)
    c1 = c2 = one

    for i in range(w):
        ym1 = ym2 = xm1 = zero
        for j in range(h):
            y1[i, j] = a1 * imgIn[i, j] + a2 * xm1 + b1 * ym1 + b2 * ym2
            xm1 = imgIn[i, j]
            ym2 = ym1
            ym1 = y1[i, j]

    for i in range(w):
        yp1 = yp2 = xp1 = xp2 = zero
        for j in range(h - 1, -1, -1):
            y2[i, j] = a3 * xp1 + a4 * xp2 + b1 * yp1 + b2 * yp2
            xp2 = xp1
            xp1 = imgIn[i, j]
            yp2 = yp1
            yp1 = y2[i, j]

    for i in range(w):
        for j in range(h):
            imgOut[i, j] = c1 * (y1[i, j] + y2[i, j])

    for j in range(h):
        tm1 = ym1 = ym2 = zero
        for i in range(w):
            y1[i, j] = a5 * imgOut[i, j] + a6 * tm1 + b1 * ym1 + b2 * ym2
            tm1 = imgOut[i, j]
            ym2 = ym1
            ym1 = y1[i, j]

    for j in range(h):
        tp1 = tp2 = yp1 = yp2 = zero
        for i in range(w - 1, -1, -1):
            y2[i, j] = a7 * tp1 + a8 * tp2 + b1 * yp1 + b2 * yp2
            tp2 = tp1
            tp1 = imgOut[i, j]
            yp2 = yp1
            yp1 = y2[i, j]

    for i in range(w):
        for j in range(h):
            imgOut[i, j] = c2 * (y1[i, j] + y2[i, j])


def deriche_inputs(w: int, h: int) -> Arguments:
    imgIn = tabulate(lambda i, j: (313 * i + 991 * j) % 65536, w, h, dtype=np.float32) / np.float32(65535)
    return np.float32(0.25), imgIn, np.zeros_like(imgIn), np.zeros_like(imgIn), np.zeros_like(imgIn)


def floyd_warshall(path: NDArray[np.int32]) -> None:
    """Replace the lengths of a graph's edges by those of its shortest paths."""
    n = path.shape[0]
    for k in range(n):
        for i in range(n):
            for j in range(n):
                path[i, j] = min(path[i, j], path[i, k] + path[k, j])


def floyd_warshall_inputs(n: int) -> Arguments:
    def length(i: NDArray[np.int64], j: NDArray[np.int64]) -> NDArray[np.int64]:
        no_edge = ((i + j) % 13 == 0) | ((i + j) % 7 == 0) | ((i + j) % 11 == 0)
        return np.where(no_edge, 999, i * j % 7 + 1)

    return (tabulate(length, n, n, dtype=np.int32),)


def nussinov(seq: NDArray[np.int8], table: NDArray[np.int32]) -> None:
    """RNA folding: `table[i, j]` becomes the most base pairs that bases i to j of `seq` can form."""
    n = seq.shape[0]
    for i in range(n - 1, -1, -1):
        for j in range(i + 1, n):
            if j - 1 >= 0:
                table[i, j] = max(table[i, j], table[i, j - 1])
            if i + 1 < n:
                table[i, j] = max(table[i, j], table[i + 1, j])

            if j - 1 >= 0 and i + 1 < n:
                if i < j - 1:  # Neighbours cannot bond.
                    bond = 1 if seq[i] + seq[j] == 3 else 0
                    table[i, j] = max(table[i, j], table[i + 1, j - 1] + bond)
                else:
                    table[i, j] = max(table[i, j], table[i + 1, j - 1])

            for k in range(i + 1, j):
                table[i, j] = max(table[i, j], table[i, k] + table[k + 1, j])


def nussinov_inputs(n: int) -> Arguments:
    return tabulate(lambda i: (i + 1) % 4, n, dtype=np.int8), np.zeros((n, n), np.int32)


BENCHMARKS = (
    Benchmark("deriche", deriche, deriche_inputs, [(64, 64), (192, 128), (720, 480), (4096, 2160), (7680, 4320)]),
    Benchmark("floyd-warshall", floyd_warshall, floyd_warshall_inputs, [(60,), (180,), (500,), (2800,), (5600,)]),
    Benchmark("nussinov", nussinov, nussinov_inputs, [(60,), (180,), (500,), (2500,), (5500,)]),
)
