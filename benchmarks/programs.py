"""Programs from outside PolyBench, as a user would write them, with the least work that each one has to do."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Problem:
    function: Callable[..., Any]
    arguments: Callable[[], tuple[Any, ...]]
    bytes: float
    """Each input read once, and each output written once."""
    flops: float = 0
    """A division, a square root or an exponential counts as one."""
    unit: str = "float32"
    """The fastest arithmetic that could do them."""
    data_dependent: bool = False
    math: str | None = None


def gemm(C: Array, A: Array, B: Array) -> None:
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            for k in range(A.shape[1]):
                C[i, j] += A[i, k] * B[k, j]


def total(a: Array) -> float:
    result = 0.0
    for i in range(len(a)):
        result += a[i]
    return result


def transpose(out: Array, a: Array) -> None:
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            out[j, i] = a[i, j]


def matrix_vector(y: Array, A: Array, x: Array) -> None:
    for i in range(A.shape[0]):
        y[i] = 0.0
        for j in range(A.shape[1]):
            y[i] += A[i, j] * x[j]


def scaling(out: Array, a: Array) -> None:
    for i in range(len(a)):
        out[i] = 0.5 * a[i] + 1.0


def sweep(out: Array, u: Array) -> None:
    for i in range(1, u.shape[0] - 1):
        for j in range(1, u.shape[1] - 1):
            out[i, j] = 0.2 * (u[i, j] + u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])


def image_filter(out: Array, image: Array, weights: Array) -> None:
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            value = np.float32(0)
            for u in range(5):
                for v in range(5):
                    value += weights[u, v] * image[i + u, j + v]
            out[i, j] = value


def convolution_layer(out: Array, images: Array, filters: Array) -> None:
    for n in range(out.shape[0]):
        for y in range(out.shape[1]):
            for x in range(out.shape[2]):
                for f in range(out.shape[3]):
                    value = np.float32(0)
                    for u in range(filters.shape[0]):
                        for v in range(filters.shape[1]):
                            for c in range(filters.shape[2]):
                                value += images[n, y + u, x + v, c] * filters[u, v, c, f]
                    out[n, y, x, f] = value


def n_body(acceleration: Array, position: Array, mass: Array) -> None:
    for i in range(len(mass)):
        ax = ay = az = 0.0
        for j in range(len(mass)):
            dx = position[j, 0] - position[i, 0]
            dy = position[j, 1] - position[i, 1]
            dz = position[j, 2] - position[i, 2]
            square = dx * dx + dy * dy + dz * dz + 1e-4
            pull = mass[j] / (square * math.sqrt(square))
            ax += pull * dx
            ay += pull * dy
            az += pull * dz
        acceleration[i, 0] = ax
        acceleration[i, 1] = ay
        acceleration[i, 2] = az


def distances(out: Array, a: Array, b: Array) -> None:
    for i in range(len(a)):
        for j in range(len(b)):
            square = np.float32(0)
            for k in range(a.shape[1]):
                square += (a[i, k] - b[j, k]) ** 2
            out[i, j] = math.sqrt(square)


def softmax(out: Array, scores: Array) -> None:
    for i in range(scores.shape[0]):
        largest = scores[i, 0]
        for j in range(scores.shape[1]):
            largest = max(largest, scores[i, j])
        norm = np.float32(0)
        for j in range(scores.shape[1]):
            out[i, j] = math.exp(scores[i, j] - largest)
            norm += out[i, j]
        for j in range(scores.shape[1]):
            out[i, j] /= norm


def layer_norm(out: Array, x: Array, gain: Array, bias: Array) -> None:
    n = x.shape[1]
    for i in range(x.shape[0]):
        mean = 0.0
        for j in range(n):
            mean += x[i, j] / n
        variance = 0.0
        for j in range(n):
            variance += (x[i, j] - mean) ** 2
        scale = 1 / math.sqrt(variance / n + 1e-5)
        for j in range(n):
            out[i, j] = (x[i, j] - mean) * scale * gain[j] + bias[j]


def histogram(counts: Array, labels: Array) -> None:
    for i in range(len(labels)):
        counts[labels[i]] += 1


def small_products(C: Array, A: Array, B: Array) -> None:
    for n in range(C.shape[0]):
        for i in range(C.shape[1]):
            for j in range(C.shape[2]):
                value = 0.0
                for k in range(A.shape[2]):
                    value += A[n, i, k] * B[n, k, j]
                C[n, i, j] = value


def wave(out: Array, u: Array, c: Array) -> None:
    for i in range(4, u.shape[0] - 4):
        for j in range(4, u.shape[1] - 4):
            for k in range(4, u.shape[2] - 4):
                value = c[0] * u[i, j, k]
                for r in range(1, 5):
                    value += c[r] * (
                        u[i - r, j, k]
                        + u[i + r, j, k]
                        + u[i, j - r, k]
                        + u[i, j + r, k]
                        + u[i, j, k - r]
                        + u[i, j, k + r]
                    )
                out[i, j, k] = value


def sparse_product(y: Array, starts: Array, columns: Array, values: Array, x: Array) -> None:
    for i in range(len(y)):
        value = 0.0
        for k in range(starts[i], starts[i + 1]):
            value += values[k] * x[columns[k]]
        y[i] = value


def _ones(dtype: type, *shapes: tuple[int, ...]) -> Callable[[], tuple[Array, ...]]:
    return lambda: tuple(np.ones(shape, dtype) for shape in shapes)


def _labels() -> tuple[Array, ...]:
    return np.zeros(256, np.int64), np.random.default_rng(0).integers(0, 256, 1 << 25, np.int32)


def banded(rows: int = 1 << 18, width: int = 32) -> tuple[Array, ...]:
    near = np.sort(np.random.default_rng(0).integers(-2000, 2000, (rows, width)))
    columns = (np.arange(rows)[:, None] + near).clip(0, rows - 1).astype(np.int32).ravel()
    return np.ones(rows), np.arange(rows + 1, dtype=np.int32) * width, columns, np.ones(rows * width), np.ones(rows)


def _halves() -> tuple[Array, ...]:
    return np.ones((_M, _N), _F4, "F"), np.ones((_M, _K), np.float16, "F"), np.ones((_K, _N), np.float16, "F")


_M, _N, _K = 3456, 4096, 8192
_F4, _F8, _SQUARE = np.float32, np.float64, (4096, 4096)

PRODUCTS = {
    "gemm-f64": Problem(gemm, _ones(_F8, _SQUARE, _SQUARE, _SQUARE), 32 * 4096**2, 2 * 4096**3, "float64 mma"),
    "gemm-f32": Problem(gemm, _ones(_F4, _SQUARE, _SQUARE, _SQUARE), 16 * 4096**2, 2 * 4096**3),
    **{
        f"gemm-{name}": Problem(gemm, _ones(_F4, *[_SQUARE] * 3), 16 * 4096**2, 2 * 4096**3, name, math=name)
        for name in ("tf32", "f16", "bf16")
    },
    "gemm-int8": Problem(
        gemm, lambda: (np.ones(_SQUARE, np.int32), *np.ones((2, *_SQUARE), np.int8)), 10 * 4096**2, 2 * 4096**3, "int8"
    ),
    "gemm-half": Problem(gemm, _halves, 4 * _M * _N + 2 * (_M + _N) * _K, 2 * _M * _N * _K, "f16"),
}
STREAMS = {
    "sum": Problem(total, _ones(_F8, (1 << 27,)), 1 << 30),
    "transposition": Problem(transpose, _ones(_F8, (8192, 8192), (8192, 8192)), 1 << 30),
    "matrix-vector": Problem(matrix_vector, _ones(_F8, (8192,), (8192, 16384), (16384,)), 1 << 30),
    "sweep": Problem(sweep, _ones(_F8, (8192, 8192), (8192, 8192)), 1 << 30),
    "half-scaling": Problem(scaling, _ones(np.float16, (1 << 28,), (1 << 28,)), 1 << 30),
}
PROGRAMS = {
    "image-filter": Problem(image_filter, _ones(_F4, (8192, 8192), (8196, 8196), (5, 5)), 8 * 8192**2, 50 * 8192**2),
    "convolution-layer": Problem(
        convolution_layer,
        _ones(_F4, (32, 56, 56, 128), (32, 58, 58, 128), (3, 3, 128, 128)),
        4 * 32 * 128 * (56**2 + 58**2),
        2 * 32 * 56**2 * 128 * 9 * 128,
    ),
    "n-body": Problem(n_body, _ones(_F8, (1 << 14, 3), (1 << 14, 3), (1 << 14,)), 56 << 14, 18 << 28, "float64"),
    "distances": Problem(distances, _ones(_F4, (8192, 8192), (8192, 128), (8192, 128)), 4 * 8192**2, 384 * 8192**2),
    "softmax": Problem(softmax, _ones(_F4, (16384, 4096), (16384, 4096)), 8 << 26, 5 << 26),
    "layer-norm": Problem(layer_norm, _ones(_F4, (65536, 1024), (65536, 1024), (1024,), (1024,)), 8 << 26, 9 << 26),
    "histogram": Problem(histogram, _labels, 4 << 25, data_dependent=True),
    "small-products": Problem(small_products, _ones(_F8, *[(1 << 17, 16, 16)] * 3), 24 << 25, 32 << 25, "float64 mma"),
    "wave": Problem(wave, _ones(_F4, (512,) * 3, (512,) * 3, (5,)), 4 * (512**3 + 504**3), 29 * 504**3),
    "sparse-product": Problem(sparse_product, banded, (12 * 32 + 20) << 18, 64 << 18, "float64", True),
}
PROBLEMS = PRODUCTS | STREAMS | PROGRAMS
