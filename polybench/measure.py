"""Run one benchmark under polyacc and under numba, to compare their results and their times."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass

import numba

import polyacc

from .benchmark import Arguments, Benchmark
from .verify import find_mismatch, revealing_arguments

# A time is the best of up to this many calls. No more are made once they have taken this long together.
MAX_CALLS = 5
ENOUGH_SECONDS = 0.25


@dataclass(frozen=True)
class Settings:
    size: str
    target: str
    exact: bool


@dataclass(frozen=True)
class Measurement:
    """The outcome for a benchmark that ran to its end."""

    name: str
    mismatch: str | None
    compile_seconds: float
    polyacc_seconds: float
    numba_seconds: float
    ran_on: list[str]
    fallbacks: list[str]  # why numba's own loops ran, if they did
    kernels: dict[str, int]  # the source line of each GPU kernel, by name

    @property
    def speedup(self) -> float:
        return self.numba_seconds / self.polyacc_seconds


@dataclass(frozen=True)
class Failure:
    """The outcome for a benchmark that raised an exception."""

    name: str
    error: str


def trace(benchmark: Benchmark, settings: Settings) -> None:
    """Make one call, so that a profiler sees that and nothing else."""
    function = polyacc.jit(benchmark.function, target=settings.target, exact=settings.exact)
    function(*benchmark.arguments(settings.size))


def measure(benchmark: Benchmark, settings: Settings) -> Measurement:
    """Verify and time `benchmark`. The times are of whole calls, so they include copies to and from a GPU."""
    inputs = revealing_arguments(benchmark, settings.size)

    # polyacc goes first, so that a missing GPU is reported before minutes are spent in numba's loops.
    function = polyacc.jit(benchmark.function, target=settings.target, exact=settings.exact)
    first_seconds, first_results = _timed_call(function, inputs)
    polyacc_seconds, last_results = _best_call(function, inputs)

    baseline = numba.njit(benchmark.function)
    baseline.compile(tuple(map(numba.typeof, inputs)))
    numba_seconds, expected = _best_call(baseline, inputs)

    return Measurement(
        name=benchmark.name,
        mismatch=find_mismatch(benchmark, first_results, expected, exact=settings.exact)
        or find_mismatch(benchmark, last_results, expected, exact=settings.exact),
        compile_seconds=max(first_seconds - polyacc_seconds, 0.0),
        polyacc_seconds=polyacc_seconds,
        numba_seconds=numba_seconds,
        ran_on=[place for place, count in function.stats.calls.items() if count],
        fallbacks=[str(cause) for cause, count in function.stats.fallbacks.items() if count],
        kernels={kernel.name: kernel.line for kernel in function.explain(*inputs).kernels},
    )


def _timed_call(function: Callable[..., object], inputs: Arguments) -> tuple[float, Arguments]:
    """Call `function` on a copy of `inputs`. Return the seconds it took, and that copy."""
    arguments = copy.deepcopy(inputs)
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start, arguments


def _best_call(function: Callable[..., object], inputs: Arguments) -> tuple[float, Arguments]:
    """Like `_timed_call`, but with the shortest time of several calls and the results of the last."""
    times: list[float] = []
    while len(times) < MAX_CALLS and sum(times) < ENOUGH_SECONDS:
        seconds, results = _timed_call(function, inputs)
        times.append(seconds)
    return min(times), results
