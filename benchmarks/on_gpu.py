"""Times of calls on a GPU, with the arrays already there.

python -m benchmarks.on_gpu roofline    programs beside an H100's bandwidth and peak rates
python -m benchmarks.on_gpu polybench   PolyBench at LARGE
python -m benchmarks.on_gpu cupy        array code, beside the same source on CuPy
"""

import argparse
import importlib
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

import polyacc
import polybench
from polybench.verify import revealing_arguments

from . import array_programs
from .programs import PROBLEMS, PROGRAMS
from .roofline import roofline_us

_RUNS = 20


def on_device(arguments: Sequence[Any]) -> list[Any]:
    return [polyacc.to_device(each) if isinstance(each, np.ndarray) else each for each in arguments]


def call_us(function: Callable[..., Any], arguments: Callable[[], Sequence[Any]], runs: int = _RUNS) -> float:
    """The best time from a call to the end of its work on the GPU."""
    times = []
    for _ in range(runs):
        given = arguments()
        polyacc.synchronize()
        start = time.perf_counter()
        function(*given)
        polyacc.synchronize()
        times.append(1e6 * (time.perf_counter() - start))
    return min(times)


def roofline() -> None:
    """Floats are random, since a card draws less power on constants and may then run faster."""
    random, shares = np.random.default_rng(0), {}
    print(f"{'program':20}{'us':>10}{'TFLOP/s':>9}{'TB/s':>7}{'of roofline':>13}")
    for name, problem in PROBLEMS.items():
        arguments = problem.arguments()
        for array in (each for each in arguments if each.dtype.kind == "f"):
            array[...] = random.random(array.shape, np.float32)
        function = polyacc.jit(problem.function, target="cuda", strict=True, math=problem.math)
        us = call_us(function, on_device(arguments).copy)
        shares[name] = roofline_us(problem) / us
        print(f"{name:20}{us:10.1f}{problem.flops / us / 1e6:9.1f}{problem.bytes / us / 1e6:7.2f}{shares[name]:13.0%}")
    mean = statistics.geometric_mean(shares[name] for name in PROGRAMS)
    print(f"geometric mean of the last {len(PROGRAMS)}: {mean:.0%}")


def polybench_kernels() -> None:
    for name, benchmark in polybench.KERNELS.items():
        function = polyacc.jit(benchmark.function, target="cuda", strict=True)
        arguments = revealing_arguments(benchmark, "LARGE")
        print(f"{name:20}{call_us(function, partial(on_device, arguments), 5):10.1f} us")


def beside_cupy() -> None:
    cupy = importlib.import_module("cupy")
    ratios = []
    print(f"{'program':15}{'CuPy, us':>10}{'polyacc':>10}{'speed-up':>10}")
    for name in ("expression", "standardised", "smoothed", "heun", "distances", "product", "counted"):
        function = getattr(array_programs, name)
        arguments = array_programs.arguments(function)
        ours = call_us(polyacc.jit(function, target="cuda"), on_device(arguments).copy)
        with mock.patch.object(array_programs, "slope", array_programs.slope.py_func):
            theirs = call_us(function, [cupy.asarray(e) if isinstance(e, np.ndarray) else e for e in arguments].copy)
        ratios.append(theirs / ours)
        print(f"{name:15}{theirs:10.0f}{ours:10.0f}{ratios[-1]:10.2f}")
    print(f"geometric mean: {statistics.geometric_mean(ratios):.2f}")


def main() -> None:
    tables = {"roofline": roofline, "polybench": polybench_kernels, "cupy": beside_cupy}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=tables)
    table = tables[parser.parse_args().table]
    print(polyacc.device_name() or parser.error("there is no usable GPU"))
    table()


if __name__ == "__main__":
    main()
