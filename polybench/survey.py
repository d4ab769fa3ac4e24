"""`--mode survey`: what changing `numba.njit` to `polyacc.jit` does to speed, first calls and memory on the CPU.

`--mode speed` is its first part alone.
"""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from polyacc import files

from . import KERNELS, report
from .benchmark import SIZES
from .turns import take_turns

FORMAT_VERSION = 1
_SUM_TOLERANCE = 1e-5

Figures = dict[str, Any]


@dataclass(frozen=True)
class Measure:
    """A figure of one of polyacc's processes beside the same figure of one of numba's."""

    heading: str
    meaning: str
    process: str
    baseline: str
    keys: tuple[str, ...]

    @property
    def is_speedup(self) -> bool:
        return self.keys[-1] == "seconds"

    def figure(self, figures: Figures, process: str) -> float | None:
        found = figures[process]
        for key in self.keys:
            found = found[key]
        return found and float(found)

    def ratio(self, figures: Figures) -> float | None:
        ours, theirs = self.figure(figures, self.process), self.figure(figures, self.baseline)
        return None if not ours or not theirs else theirs / ours if self.is_speedup else ours / theirs


def _sizes(largest: str) -> tuple[Sequence[str], Sequence[str]]:
    """Those that are timed, and the next one, if any, at which only memory is measured."""
    end = SIZES.index(largest) + 1
    return SIZES[:end], SIZES[end : end + 1]


def _speedups(largest: str) -> list[Measure]:
    return [
        Measure(f"{target} {size[:2]}", f'speed-up, target="{target}", {size}', target, "numba", (size, "seconds"))
        for target in ("cpu", "auto")
        for size in _sizes(largest)[0]
    ]


def _costs(largest: str) -> list[Measure]:
    return [
        Measure("first", 'first call, target="cpu"', "cpu", "numba", ("first_seconds",)),
        Measure("ptx", "first call of inspect_ptx", "ptx", "numba", ("first_seconds",)),
        Measure("cached", "first call with a warm cache", "cpu again", "numba again", ("first_seconds",)),
        *(
            Measure(f"mem {size[:2]}", f"peak memory, {size}", "cpu", "numba", (size, "peak_bytes"))
            for size in (largest, *_sizes(largest)[1])
        ),
    ]


def _probe_all(name: str, largest: str, figures: Figures) -> None:
    """Add to `figures`. Raises `CalledProcessError`. The caches start empty, and the first processes fill them."""
    weighed = _sizes(largest)[1]
    commands = {"numba": [largest], "cpu": [largest], "ptx": [], "numba again": weighed, "cpu again": weighed}
    with tempfile.TemporaryDirectory() as caches:
        environment = os.environ | {"NUMBA_CACHE_DIR": f"{caches}/numba", "POLYACC_CACHE_DIR": f"{caches}/polyacc"}
        for process, sizes in commands.items():
            command = [sys.executable, "-m", "polybench.probe", name, compiler := process.split()[0], *sizes]
            done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
            found = json.loads(done.stdout)
            figures.setdefault(process, {})["first_seconds"] = found["first_seconds"]
            for size in sizes:
                figures[compiler].setdefault(size, {}).update(found[size])


def _mismatch(figures: Figures, largest: str) -> str | None:
    for target in ("cpu", "auto"):
        for size in _sizes(largest)[0]:
            pairs = zip(figures[target][size]["sums"], figures["numba"][size]["sums"], strict=True)
            if not all(math.isclose(*pair, rel_tol=_SUM_TOLERANCE) for pair in pairs):
                return f'the results of target="{target}" at {size} are not numba\'s'
    return None


def _survey(name: str, largest: str, measures: Sequence[Measure]) -> Figures:
    try:
        figures = take_turns(KERNELS[name], _sizes(largest)[0])
        if not all(each.is_speedup for each in measures):
            _probe_all(name, largest, figures)
    except subprocess.CalledProcessError as failure:
        return {"name": name, "error": (failure.stderr.strip() or str(failure)).splitlines()[-1]}
    except Exception as error:
        return {"name": name, "error": f"{type(error).__name__}: {error}"}
    if mismatch := _mismatch(figures, largest):
        return {"name": name, "error": mismatch}
    return {
        "name": name,
        "ratios": {each.meaning: each.ratio(figures) for each in measures},
        "processes": figures,
    }


def _row(label: str, cells: Sequence[str]) -> str:
    return f"{label:<15}" + "".join(f"{cell:>8}" for cell in cells)


def _summary(measure: Measure, outcomes: Sequence[Figures]) -> str:
    ratios = {each["name"]: ratio for each in outcomes if (ratio := each["ratios"][measure.meaning])}
    if not ratios:
        return f"{measure.meaning:<40}not measured"
    worst = (min if measure.is_speedup else max)(ratios, key=ratios.__getitem__)
    mean = statistics.geometric_mean(ratios.values())
    line = f"{measure.meaning:<40}mean {mean:5.2f}, worst {ratios[worst]:5.2f} ({worst})"
    if measure.keys == ("first_seconds",):
        line += f", longest {max(each['processes'][measure.process]['first_seconds'] for each in outcomes):.2f} s"
    return line


def run(names: Sequence[str], mode: str, largest: str, output: Path | None) -> bool:
    """Print a row for each kernel, and then the geometric mean and the worst of each measure."""
    outcomes: list[Figures] = []
    measures = _speedups(largest) + (_costs(largest) if mode == "survey" else [])

    def save() -> None:
        if output:
            about = {"format_version": FORMAT_VERSION, "mode": mode, "size": largest, "host": report.host()}
            files.write(output, json.dumps(about | {"benchmarks": outcomes}, indent=2) + "\n")

    save()
    print("Speed-ups are numba's time over polyacc's. The other ratios are polyacc's figure over numba's.\n")
    print(_row("", [each.heading for each in measures]), flush=True)
    for name in names:
        outcomes.append(outcome := _survey(name, largest, measures))
        cells = [f"{ratio:.2f}" if ratio else "-" for ratio in outcome.get("ratios", {}).values()]
        print(_row(name, cells or [f"ERROR: {outcome['error']}"]), flush=True)
        save()
    measured = [each for each in outcomes if "ratios" in each]
    print("", *(_summary(measure, measured) for measure in measures), sep="\n")
    return len(measured) == len(outcomes)
