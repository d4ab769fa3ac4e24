"""A picture of the results: speed along the sweep, and the roofline. It needs matplotlib."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..job import Job
from ..results import EMULATOR_NOTE, Result, Roof, spelled
from . import Report

FORMATS = (".png", ".svg", ".pdf")
_MOST_SERIES = 20
_MARKERS = "osD^vP"


class Plot(Report):
    def __init__(self, path: Path, job: Job) -> None:
        self._path, self._job = path, job
        numeric = [name for name in job.varied if all(type(each[name]) in (int, float) for each in job.problems)]
        self._axis = max(numeric, key=lambda name: len({each[name] for each in job.problems}), default=None)

    def finish(self, results: Sequence[Result]) -> None:
        self.figure(results).savefig(self._path, dpi=120)

    def figure(self, results: Sequence[Result]) -> Any:
        """Wrong results are left out, as their speed means nothing."""
        from matplotlib.figure import Figure

        timed = [each for each in results if each.runtime and not each.disposition.is_bad]
        counted = all(each.gigaflops_per_second for each in timed)
        every = self._series(timed)
        kept = set(sorted(every, key=lambda label: min(map(_milliseconds, every[label])))[:_MOST_SERIES])
        series = {label: members for label, members in every.items() if label in kept}

        figure = Figure(figsize=(13, 5.5), layout="constrained")
        left, right = figure.subplots(1, 2)
        (self._curves if self._axis else _bars)(left, series, _gigaflops if counted else _milliseconds)
        (left.set_ylabel if self._axis else left.set_xlabel)("GFLOP/s" if counted else "runtime (ms)")
        _roofline(right, series)
        if self._axis and series:
            figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
        fixed = (
            f"{name}={spelled(value)}" for name, value in self._job.problems[0].items() if name not in self._job.varied
        )
        title = [f"{self._job.operation.name} on {self._job.polyacc.target}:  {'  '.join(fixed)}".rstrip(": ")]
        if any(each.place == "emulate" for each in timed):
            title.append(EMULATOR_NOTE)
        if len(series) < len(every):
            title.append(f"The fastest {len(series)} of {len(every)} series.")
        figure.suptitle(_literal("\n".join(title)), wrap=True, fontsize=11)
        return figure

    def _series(self, results: Sequence[Result]) -> dict[str, list[Result]]:
        """By all that tells results apart, except the axis. The winners of a search make one curve."""
        job, series = self._job, defaultdict(list)
        named = job.search.reports_all if job.search else bool(job.selection)
        others = [name for name in job.varied if name != self._axis and not self._follows_axis(name)]
        for result in results:
            parts = [result.kernel if named and result.kernel else result.provider]
            parts += (f"{name}={spelled(result.problem[name])}" for name in others)
            series[_literal(" ".join(parts))].append(result)
        return series

    def _follows_axis(self, name: str) -> bool:
        """As a derived default does."""
        if not self._axis:
            return False
        pairs = {(each[self._axis], spelled(each[name])) for each in self._job.problems}
        return len(pairs) == len(dict(pairs))

    def _curves(self, axes: Any, series: dict[str, list[Result]], height: Any) -> None:
        for number, (label, members) in enumerate(series.items()):
            points = sorted((each.problem[self._axis or ""], height(each)) for each in members)
            axes.plot(*zip(*points, strict=True), label=label, markevery=len(points) // 40 + 1, **_style(number))
        places = sorted({each[self._axis or ""] for each in self._job.problems})
        if len(places) > 2 and places[0] > 0 and places[-1] - places[-2] >= 4 * (places[1] - places[0]):
            axes.set_xscale("log")
            axes.minorticks_off()
        if len(places) <= 12:
            axes.set_xticks(places, map(spelled, places))
        axes.set(title="Sweep", xlabel=self._axis, ylim=(0, None))
        axes.grid(alpha=0.3)


def _bars(axes: Any, series: dict[str, list[Result]], length: Any) -> None:
    colours = [_style(number)["color"] for number in range(len(series))]
    bars = axes.barh(list(series), [length(members[0]) for members in series.values()], 0.6, color=colours)
    axes.bar_label(bars, fmt="%.4g", padding=3)
    axes.margins(x=0.12)
    axes.set(title="Results", ylim=(max(len(series), 3) - 0.5, -0.5))


def _roofline(axes: Any, series: dict[str, list[Result]]) -> None:
    placed = {
        label: [each for each in members if each.intensity and _gigaflops(each)] for label, members in series.items()
    }
    results = [each for members in placed.values() for each in members]
    axes.set_title("Roofline")
    if not results:
        axes.text(0.5, 0.5, "No result has a time and counts of FLOPs and bytes.", ha="center")
        axes.set_axis_off()
        return
    for number, members in enumerate(placed.values()):
        axes.plot([each.intensity for each in members], [*map(_gigaflops, members)], linestyle="", **_style(number))
    roofs = _outermost([each.roof for each in results if each.roof])
    spots = [*(each.intensity or 1 for each in results), *map(_ridge, roofs)]
    low, high = _decades(min(spots) / 2, max(spots) * 2)
    for number, roof in enumerate(roofs):
        corners = np.array([low, _ridge(roof), high])
        limits = np.minimum(corners * roof.bytes_per_second, roof.flops_per_second) / 1e9
        label = (
            f"{roof.device}: {roof.flops_per_second / 1e9:,.0f} GFLOP/s, {roof.bytes_per_second / (1 << 30):,.0f} GiB/s"
        )
        axes.plot(corners, limits, color="black", linestyle=("-", "--", ":", "-.")[number % 4], label=_literal(label))
    axes.set(xscale="log", yscale="log", xlabel="FLOPs per byte", ylabel="GFLOP/s")
    axes.set(xlim=(low, high), ylim=_decades(*axes.get_ylim()))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,.12g}")
        axis.set_minor_formatter("")
    axes.grid(alpha=0.3)
    if roofs:
        axes.legend(fontsize=9, loc="upper left")
    else:
        axes.set_title("Roofline (the device has no known limits)")


def _outermost(roofs: list[Roof]) -> list[Roof]:
    """A CPU has a bandwidth for each size of problem. The highest and the lowest stand for all."""
    groups: dict[tuple[str, float], list[Roof]] = {}
    for roof in roofs:
        groups.setdefault((roof.device, roof.flops_per_second), []).append(roof)
    return list(dict.fromkeys(end(group, key=_ridge) for group in groups.values() for end in (min, max)))


def _decades(low: float, high: float) -> tuple[float, float]:
    return 10 ** np.floor(np.log10(low)), 10 ** np.ceil(np.log10(high))


def _ridge(roof: Roof) -> float:
    return roof.flops_per_second / roof.bytes_per_second


def _gigaflops(result: Result) -> float:
    return result.gigaflops_per_second or 0.0


def _milliseconds(result: Result) -> float:
    return result.runtime.median * 1e3 if result.runtime else 0.0


def _style(number: int) -> dict[str, Any]:
    return {"color": f"C{number % 10}", "marker": _MARKERS[number % len(_MARKERS)], "markersize": 5}


def _literal(text: str) -> str:
    """matplotlib takes text between dollars for a formula."""
    return text.replace("$", r"\$")
