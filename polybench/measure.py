"""Run one benchmark under polyacc and under numba, to compare their results and their times."""

from collections.abc import Callable
from dataclasses import dataclass

import numba

import polyacc
from polyacc.measurement.stopwatch import Repeats, clocked
from polyacc.measurement.verification import Values
from polyacc.measurement.workspace import Workspace

from .benchmark import Benchmark
from .verify import revealing_arguments, tolerance

_ONCE = Repeats(warmup=0, least=1)
_A_FEW_TIMES = Repeats(warmup=0, least=1, seconds=0.25, most=5)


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
    workspace = Workspace(benchmark.function, revealing_arguments(benchmark, settings.size))

    # polyacc goes first, so that a missing GPU is reported before minutes are spent in numba's loops.
    function = polyacc.jit(benchmark.function, target=settings.target, exact=settings.exact)
    first_seconds, first_results = _best_call(function, workspace, _ONCE)
    polyacc_seconds, last_results = _best_call(function, workspace, _A_FEW_TIMES)

    baseline = numba.njit(tuple(map(numba.typeof, workspace.arguments)))(benchmark.function)
    numba_seconds, expected = _best_call(baseline, workspace, _A_FEW_TIMES)

    allowed = tolerance(benchmark, exact=settings.exact)
    return Measurement(
        name=benchmark.name,
        mismatch=allowed.mismatch(first_results, expected) or allowed.mismatch(last_results, expected),
        compile_seconds=max(first_seconds - polyacc_seconds, 0.0),
        polyacc_seconds=polyacc_seconds,
        numba_seconds=numba_seconds,
        ran_on=[place for place, count in function.stats.calls.items() if count],
        fallbacks=[str(cause) for cause, count in function.stats.fallbacks.items() if count],
        kernels={kernel.name: kernel.line for kernel in function.explain(*workspace.arguments).kernels},
    )


def _best_call(function: Callable[..., object], workspace: Workspace, repeats: Repeats) -> tuple[float, Values]:
    """The shortest time of some calls, and the results of the last."""
    samples = repeats.samples(lambda: clocked(function, workspace.arguments), workspace)
    return min(sample.whole for sample in samples), workspace.results(None)
