"""Functions that make and return arrays, beside numba: the time of a call, and the memory at its peak. For Linux."""

import ctypes
import multiprocessing
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

import polyacc

from .programs import Array

N = 1 << 22


def expression(a: float, x: Array, y: Array) -> Any:
    return a * x + y


def standardised(x: Array) -> Any:
    z = (x - x.mean()) / x.std()
    z[z > 3] = 3
    return z


def smoothed(x: Array) -> Any:
    a = x[1:] + x[:-1]
    b = np.sqrt(a[1:] * a[:-1])
    c = np.sqrt(b[1:] * b[:-1])
    d = np.sqrt(c[1:] * c[:-1])
    return d[1:] - d[:-1]


@numba.njit
def slope(u: Array) -> Any:
    return np.roll(u, 1) - 2 * u + np.roll(u, -1) - u**3


def heun(u: Array, dt: float, steps: int) -> Array:
    for _ in range(steps):
        first = slope(u)
        u = u + dt / 2 * (first + slope(u + dt * first))
    return u


def distances(a: Array, b: Array) -> Any:
    squares = (a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1)
    return np.sqrt(np.maximum(squares - 2 * a @ b.T, 0.0))


def product(a: Array, b: Array) -> Any:
    return a @ b + 1


def counted(x: Array) -> Any:
    return np.histogram(x, 64, (0.0, 1.0))[0]


def three_numbers(y: Array, steps: int) -> Array:
    for _ in range(steps):
        y = y - 0.001 * y * y.sum()
    return y


def arguments(function: Callable[..., Any]) -> tuple[Any, ...]:
    random = np.random.default_rng(0).random
    makers: dict[Callable[..., Any], Callable[[], tuple[Any, ...]]] = {
        expression: lambda: (2.5, random(N), random(N)),
        heun: lambda: (random(N), 0.01, 3),
        distances: lambda: (random((2000, 32)), random((2000, 32))),
        product: lambda: (random((1000, 1000)), random((1000, 1000))),
        three_numbers: lambda: (random(3), 200_000),
    }
    return makers.get(function, lambda: (random(N),))()


def kibibytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(function: Callable[..., Any], is_ours: bool) -> tuple[float, float]:
    """In a process of its own, where no other pool of threads spins. The memory is the inputs, and what a call adds."""
    compiled, given = polyacc.jit(function) if is_ours else numba.njit(function), arguments(function)
    compiled(*given)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, times = kibibytes("VmRSS"), []
    for _ in range(9):
        start = time.perf_counter()
        compiled(*given)
        times.append(time.perf_counter() - start)
    return min(times), kibibytes("VmHWM") - before + sum(np.asarray(each).nbytes for each in given) / 1024


def main() -> None:
    print(f"{'':15}{'speed-up':>10}{'memory':>10}")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for function in (expression, standardised, smoothed, heun, distances, product, counted, three_numbers):
            (their_time, their_peak), (time_, peak) = (pool.apply(measure, (function, ours)) for ours in (False, True))
            memory = f"{peak / their_peak:.2f}" if their_peak > 1024 else ""
            print(f"{function.__name__:15}{their_time / time_:10.2f}{memory:>10}", flush=True)


if __name__ == "__main__":
    main()
