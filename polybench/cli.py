"""`python -m polybench`: run the chosen benchmarks one after another."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import polyacc
from polyacc import files

from . import KERNELS, options, report, survey
from .benchmark import Benchmark
from .measure import Failure, Settings, measure, trace

T = TypeVar("T")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    chosen = options.parse(argv)
    benchmarks = [KERNELS[name] for name in chosen.kernels]
    settings = Settings(chosen.size, chosen.target, chosen.exact)
    try:
        if chosen.mode == "trace":
            passed = _trace_all(benchmarks, settings)
        elif chosen.mode in options.SURVEYS:
            passed = survey.run(chosen.kernels, chosen.mode, chosen.size, chosen.output)
        else:
            passed = _verify_all(benchmarks, settings, chosen.output)
    except (polyacc.DeviceError, OSError) as error:
        print(f"\npolybench: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\npolybench: interrupted", file=sys.stderr)
        return 130
    return 0 if passed else 1


def _trace_all(benchmarks: Sequence[Benchmark], settings: Settings) -> bool:
    passed = True
    for benchmark in benchmarks:
        if failure := _attempt(trace, benchmark, settings):
            print(f"{failure.name}: {failure.error}", file=sys.stderr)
            passed = False
    return passed


def _verify_all(benchmarks: Sequence[Benchmark], settings: Settings, output: Path | None) -> bool:
    outcomes: list[report.Outcome] = []

    def save() -> None:
        if output:
            files.write(output, report.as_json(settings, outcomes))

    save()  # A path that cannot be written should fail now, not after the first benchmark.
    print(report.heading(settings))
    for number, benchmark in enumerate(benchmarks, start=1):
        print(report.row_start(benchmark.name, number, len(benchmarks)), end="", flush=True)
        outcomes.append(_attempt(measure, benchmark, settings))
        print(report.row_end(outcomes[-1]), flush=True)
        save()  # An interrupted run keeps what it has finished.
    print(report.summary(outcomes))
    return all(report.status(outcome) == "ok" for outcome in outcomes)


def _attempt(run: Callable[[Benchmark, Settings], T], benchmark: Benchmark, settings: Settings) -> T | Failure:
    """Keep one benchmark's exception from stopping the others, unless it says that the GPU is unusable."""
    try:
        return run(benchmark, settings)
    except polyacc.DeviceError:
        raise
    except Exception as error:
        return Failure(benchmark.name, f"{type(error).__name__}: {error}")
