"""The time of a first call over numba's, in a process that has compiled something before.

python -m benchmarks.first_calls
"""

import heapq
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numba
import numpy as np

import polyacc
import polybench

from .programs import Array, total

Calls = Iterator[tuple[str, Callable[..., Any], tuple[Any, ...]]]


def collatz(n: int) -> int:
    steps = 0
    while n != 1:
        n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
    return steps


def logistic(x: Array) -> None:
    for i in range(1, len(x)):
        x[i] = 3.7 * x[i - 1] * (1 - x[i - 1])


def insertion_sort(x: Array) -> None:
    for i in range(1, len(x)):
        value, j = x[i], i
        while j > 0 and x[j - 1] > value:
            x[j], j = x[j - 1], j - 1
        x[j] = value


def distinct(x: Array) -> int:
    seen = {}
    for i in range(len(x)):
        seen[int(10 * x[i])] = i
    return len(seen)


def smallest(x: Array) -> float:
    heap = [-x[0]]
    for value in x[1:]:
        heapq.heappushpop(heap, -value)
    return float(-heap[0])


def polybench_calls() -> Calls:
    return ((name, each.function, each.arguments("MINI")) for name, each in polybench.KERNELS.items())


def sequential_calls() -> Calls:
    yield "collatz", collatz, (27,)
    for function in (logistic, insertion_sort, distinct, smallest):
        yield function.__name__, function, (np.linspace(0.1, 0.9, 50),)


def calls_after_the_driver() -> Calls:
    """`auto` looks for a GPU once in a process."""
    polyacc.device_name()
    return sequential_calls()


def first_calls(calls: Callable[[], Calls], target: str | None) -> dict[str, float]:
    """Without a target, under numba."""
    warnings.simplefilter("ignore", polyacc.OffloadWarning)
    (partial(polyacc.jit, target="cpu") if target else numba.njit)(total)(np.ones(9))
    seconds = {}
    for name, function, arguments in calls():
        start = time.perf_counter()
        (polyacc.jit(function, target=target) if target else numba.njit(function))(*arguments)
        seconds[name] = time.perf_counter() - start
    return seconds


def main() -> None:
    rows = [
        ('PolyBench, target="cpu"', polybench_calls, "cpu"),
        ('PolyBench, target="auto"', polybench_calls, "auto"),
        ("Nothing parallel", sequential_calls, "auto"),
        ("The same, the driver started", calls_after_the_driver, "auto"),
    ]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for title, calls, target in rows:
            theirs, ours = (pool.apply(first_calls, (calls, each)) for each in (None, target))
            ratios = {name: ours[name] / theirs[name] for name in ours}
            highest = ", ".join(f"{name} {ratios[name]:.2f}" for name in heapq.nlargest(3, ratios, ratios.__getitem__))
            print(f"{title:34}{statistics.geometric_mean(ratios.values()):6.2f}; highest {highest}", flush=True)


if __name__ == "__main__":
    main()
