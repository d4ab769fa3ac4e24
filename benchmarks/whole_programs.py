"""The example programs under polyacc's default target, beside the better of numba's two modes.

    python -m benchmarks.whole_programs [NAME...]

A time is what a program's `main` spends in its decorated functions, with all copies and without compilation.
"""

import argparse
import contextlib
import io
import math
import multiprocessing
import runpy
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numba
from numba.core.dispatcher import Dispatcher

import polyacc

EXAMPLES = Path(__file__).parent.parent / "examples"
_NOT_NUMBAS = {"drum", "smoke_plume"}
"""They use device arrays and Dask."""
_RUNS = 5
_MOST_SECONDS = 30
"""numba's parallel mode takes minutes where it shares out a sum of a few elements in an inner loop."""


class Timed:
    """A compiled function that adds up the time of its calls."""

    def __init__(self, function: Any) -> None:
        self._function, self.stats, self.seconds = function, function.stats, 0.0

    def __call__(self, *args: Any) -> Any:
        start = time.perf_counter()
        result = self._function(*args)
        self.seconds += time.perf_counter() - start
        return result


def numbas_decorator(is_parallel: bool, function: Callable[..., Any] | None = None, **_: Any) -> Any:
    decorator = numba.njit(parallel=is_parallel)
    return decorator(function) if function else decorator


def measure(name: str, is_parallel: bool | None) -> float:
    """Under numba, or with None under polyacc."""
    warnings.simplefilter("ignore", numba.NumbaPerformanceWarning)
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        if is_parallel is not None:
            stack.enter_context(mock.patch.object(polyacc, "jit", partial(numbas_decorator, is_parallel)))
            stack.enter_context(mock.patch.object(Dispatcher, "stats", SimpleNamespace(calls={})))
        program = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]
        program()
        names, times = program.__globals__, []
        timers = {key: Timed(value) for key, value in names.items() if isinstance(value, Dispatcher)}
        names |= timers
        for _ in range(_RUNS):
            before = sum(each.seconds for each in timers.values())
            program()
            times.append(sum(each.seconds for each in timers.values()) - before)
    return min(times)


def measure_alone(name: str, is_parallel: bool | None) -> float:
    """In a process of its own, where no other pool of threads spins. A parallel run that fails takes for ever."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        result = pool.apply_async(measure, (name, is_parallel))
        if not is_parallel:
            return result.get()
        result.wait(_MOST_SECONDS)
        return result.get() if result.ready() and result.successful() else math.inf


def main() -> None:
    known = sorted({path.stem for path in EXAMPLES.glob("*.py")} - _NOT_NUMBAS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    print(f"{'':18}{'numba':>12}{'parallel':>12}{'polyacc':>12}{'speed-up':>10}")
    ratios = []
    for name in parser.parse_args().names or known:
        *theirs, ours = times = [measure_alone(name, mode) for mode in (False, True, None)]
        ratios.append(min(theirs) / ours)
        print(f"{name:18}{''.join(f'{1e3 * each:9.1f} ms' for each in times)}{ratios[-1]:10.2f}", flush=True)
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}.")


if __name__ == "__main__":
    main()
