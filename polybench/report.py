"""The outcomes of a run as text for the terminal, and as JSON."""

import dataclasses
import json
import os
import platform
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

import numba

import polyacc

from .measure import Failure, Measurement, Settings

Outcome: TypeAlias = Measurement | Failure

FORMAT_VERSION = 1  # of the JSON; to be raised when a field is removed or changes its meaning

EMULATOR_NOTE = "These are times of the emulator on the CPU, not GPU times."

_LABEL = "{:>7}  {:<15}"
_FIGURES = "{:<9}{:<8}{:>8}{:>10}{:>10}{:>10}  {}"
_INDENT = " " * 9


def status(outcome: Outcome) -> str:
    if isinstance(outcome, Failure):
        return "error"
    return "mismatch" if outcome.mismatch else "ok"


def heading(settings: Settings) -> str:
    check = "bit for bit" if settings.exact else "within rounding"
    lines = [f"PolyBench at size {settings.size} on target {settings.target}, checked against numba {check}."]
    if settings.target == "emulate":
        lines.append(EMULATOR_NOTE)
    columns = _FIGURES.format("result", "ran on", "compile", "numba", "polyacc", "speed-up", "kernels")
    return "\n".join([*lines, "", _LABEL.format("", "benchmark") + columns])


def row_start(name: str, number: int, total: int) -> str:
    """The part of a row that shows as progress while the benchmark runs."""
    return _LABEL.format(f"{number}/{total}", name)


def row_end(outcome: Outcome) -> str:
    """The rest of the row, and below it whatever went wrong."""
    if isinstance(outcome, Failure):
        return "\n".join(["ERROR", *(_INDENT + line for line in outcome.error.splitlines())])
    figures = _FIGURES.format(
        "MISMATCH" if outcome.mismatch else "ok",
        "+".join(outcome.ran_on),
        f"{outcome.compile_seconds:.1f} s",
        _duration(outcome.numba_seconds),
        _duration(outcome.polyacc_seconds),
        _ratio(outcome.speedup),
        _kernel_names(list(outcome.kernels)),
    )
    notes = [outcome.mismatch] if outcome.mismatch else []
    notes += [f"ran numba's own loops: {cause}" for cause in outcome.fallbacks]
    return "\n".join([figures, *(_INDENT + note for note in notes)])


def summary(outcomes: Sequence[Outcome]) -> str:
    lines = [""]
    if places := _places(outcomes):
        lines.append(f"Ran {', '.join(f'{count} {_describe(place)}' for place, count in places.items())}.")
    if (mean := _mean_speedup(outcomes)) is not None:
        lines.append(f"Geometric mean of the speed-ups over numba, compilation apart: {_ratio(mean)}.")
    if "emulate" in places:
        lines.append(EMULATOR_NOTE)
    failed = [outcome.name for outcome in outcomes if status(outcome) != "ok"]
    verdict = f"{len(outcomes) - len(failed)} of {len(outcomes)} correct."
    lines.append(f"{verdict} Failed: {', '.join(failed)}." if failed else verdict)
    return "\n".join(lines)


def as_json(settings: Settings, outcomes: Sequence[Outcome]) -> str:
    document = {
        "format_version": FORMAT_VERSION,
        **dataclasses.asdict(settings),
        "gpu": polyacc.device_name() if "cuda" in _places(outcomes) else None,
        "host": host(),
        "mean_speedup": _mean_speedup(outcomes),
        "benchmarks": [dataclasses.asdict(outcome) | {"status": status(outcome)} for outcome in outcomes],
    }
    return json.dumps(document, indent=2) + "\n"


def host() -> dict[str, object]:
    return {
        "platform": platform.platform(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "numba": numba.__version__,
    }


def _places(outcomes: Sequence[Outcome]) -> Counter[str]:
    """How many benchmarks ran in each place."""
    return Counter(place for each in outcomes if isinstance(each, Measurement) for place in each.ran_on)


def _describe(place: str) -> str:
    if place == "cuda":
        return f"on the GPU ({polyacc.device_name()})"
    return {"cpu": "on the CPU", "emulate": "in the emulator", "numba": "as numba's own loops"}[place]


def _mean_speedup(outcomes: Sequence[Outcome]) -> float | None:
    """The geometric mean over the benchmarks with correct results."""
    speedups = [each.speedup for each in outcomes if isinstance(each, Measurement) and not each.mismatch]
    return statistics.geometric_mean(speedups) if speedups else None


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def _ratio(ratio: float) -> str:
    return f"{ratio:.1f}x" if ratio >= 1 else f"{ratio:#.2g}x"


def _kernel_names(names: Sequence[str]) -> str:
    """`f_kernel_0..2` for three kernels. Their numbers are consecutive."""
    if len(names) > 1:
        return f"{names[0]}..{names[-1].rpartition('_')[2]}"
    return names[0] if names else "-"
