"""Results for a reader: a block for each result of a single problem, and a table for a sweep."""

from __future__ import annotations

import shutil
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ...measurement.stopwatch import Spread
from ..job import Job
from ..results import EMULATOR_NOTE, Disposition, Result, as_flags, spelled
from . import Report

_WIDTH = 120
_PLACES = {"cuda": "the GPU", "cpu": "the CPU", "emulate": "the emulator", "numba": "the CPU, as numba's own loops"}


class Progress:
    """A line at the bottom of a terminal. Elsewhere the numbered rows are the progress."""

    def __init__(self, total: int) -> None:
        self._total, self._start, self._left = total, time.monotonic(), ""
        self.number = 0

    def next(self) -> None:
        """The first problem pays for compilation, so the estimate starts after it."""
        self.number += 1
        if self.number == 2:
            self._start = time.monotonic()
        elif self.number > 2:
            seconds = (time.monotonic() - self._start) / (self.number - 2) * (self._total - self.number + 1)
            self._left = f", about {seconds:.0f} s left" if seconds < 120 else f", about {seconds / 60:.0f} min left"

    def show(self, activity: str) -> None:
        self._replace(f"[{self.number}/{self._total}{self._left}] {activity}")

    def clear(self) -> None:
        self._replace("")

    @staticmethod
    def _replace(line: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}", end="", file=sys.stderr, flush=True)


class Blocks(Report):
    def __init__(self, *, sorts: bool) -> None:
        self._sorts = sorts

    def add(self, result: Result) -> None:
        if not self._sorts:
            print(_block(result), flush=True)

    def finish(self, results: Sequence[Result]) -> None:
        print(*map(_block, results if self._sorts else ()), _summary(results), sep="\n")


def _block(result: Result) -> str:
    lines = []
    for label, text in _fields(result):
        if text:
            first, *others = (line for each in text.splitlines() for line in _wrapped(each, 17))
            lines += [f"{label:>15}: {first}", *(" " * 17 + line for line in others)]
    return "\n".join([*lines, ""])


def _wrapped(text: str, margin: int) -> list[str]:
    return textwrap.wrap(text, _WIDTH - margin, break_on_hyphens=False, break_long_words=False)


def _fields(result: Result) -> Iterator[tuple[str, str]]:
    yield "Provider", result.provider
    yield "Operation", result.operation
    yield "Kernel", result.kernel
    yield "Arguments", " ".join(as_flags(result.problem))
    yield "Disposition", "\n".join([result.disposition, *result.notes])
    for label, count in (("Bytes", result.work.bytes), ("FLOPs", result.work.flops)):
        if count is not None or result.runtime:
            yield label, "not known to the polyhedral model" if count is None else str(count)
    if not result.runtime:
        return
    yield "Ran on", result.roof.device if result.roof and result.place != "numba" else _PLACES[result.place]
    yield "Runtime", _with_spread(result.runtime)
    yield "Memory", _number(result.gibibytes_per_second, " GiB/s")
    yield "Math", _number(result.gigaflops_per_second, " GFLOP/s")
    if roof := result.roof:
        limit = {
            "memory": _number(roof.bytes_per_second / (1 << 30), " GiB/s"),
            "arithmetic": _number(roof.flops_per_second / 1e9, " GFLOP/s"),
        }[result.bound or ""]
        yield "Roofline", f"{_share(result)} of {limit}, bound by {result.bound}"
    if result.copies and result.whole:
        yield "Copies", _with_spread(result.copies)
        yield "Whole call", _with_spread(result.whole)
    yield "Compilation", _number(result.compile_seconds, " s", digits=2)


def _with_spread(spread: Spread) -> str:
    median, least, most = (_number(each * 1e3) for each in (spread.median, spread.least, spread.most))
    if spread.count == 1:
        return f"{median} ms"
    return f"{median} ms +- {_scatter(spread)}  (median of {spread.count} calls, from {least} to {most})"


def _median(spread: Spread | None) -> str:
    return _number(spread.median * 1e3) if spread else ""


def _scatter(spread: Spread | None) -> str:
    return f"{spread.scatter / spread.median:.0%}" if spread and spread.count > 1 and spread.median else ""


def _share(result: Result) -> str:
    return _number(result.roofline_share and result.roofline_share * 100, "%", digits=2)


def _number(value: float | None, unit: str = "", digits: int = 4) -> str:
    """With so many significant digits, and no exponent."""
    if value is None:
        return ""
    exponent = int(f"{value:.{digits - 1}e}".partition("e")[2]) if value else digits
    return f"{value:.{min(max(digits - 1 - exponent, 0), 6)}f}{unit}"


def _count(value: int | None) -> str:
    """As in `2.15G`."""
    if value is None:
        return ""
    power = min((len(str(value)) - 1) // 3, 6)
    return _number(value / 1000**power, " kMGTPE"[power], digits=3) if power else str(value)


class _Column(NamedTuple):
    title: str
    width: int
    cell: Callable[[Result], str]
    alignment: str = ">"


class Table(Report):
    """Its columns are chosen before the first row, so that rows can be printed as they come."""

    def __init__(self, job: Job, *, sorts: bool) -> None:
        self._sorts, self._columns = sorts, list(_columns(job))
        self._noted: set[str] = set()
        fixed = {name: value for name, value in job.problems[0].items() if name not in job.varied}
        print(*_wrapped(" ".join([f"{job.operation.name} on {job.polyacc.target}", *as_flags(fixed)]), 0), sep="\n")
        if job.polyacc.target == "emulate" and job.mode == "profile":
            print(EMULATOR_NOTE)
        print("", self._heading(), sep="\n", flush=True)

    def add(self, result: Result) -> None:
        """A note that many rows would have is printed once, unless something went wrong."""
        notes = [note for note in result.notes if result.disposition.is_bad or note not in self._noted]
        self._noted.update(notes)
        lines = (line for note in notes for each in note.splitlines() for line in _wrapped(each, 9))
        print(self._row(result), *(" " * 9 + line for line in lines), sep="\n", flush=True)

    def finish(self, results: Sequence[Result]) -> None:
        if self._sorts:
            print("", "Sorted by GFLOP/s:", self._heading(), *map(self._row, results), sep="\n")
        print("", _summary(results), sep="\n")

    def _heading(self) -> str:
        return self._line([column.title for column in self._columns])

    def _row(self, result: Result) -> str:
        return self._line([column.cell(result) or "-" for column in self._columns])

    def _line(self, cells: Sequence[str]) -> str:
        pairs = zip(cells, self._columns, strict=True)
        return "  ".join(f"{cell:{each.alignment}{max(each.width, len(each.title))}}" for cell, each in pairs).rstrip()


def _columns(job: Job) -> Iterator[_Column]:
    def parameter(name: str) -> _Column:
        width = max(len(spelled(problem[name])) for problem in job.problems)
        return _Column(name, width, lambda result: spelled(result.problem[name]))

    total = len(job.problems)
    yield _Column("Problem", 2 * len(str(total)) + 1, lambda result: f"{result.number}/{total}")
    yield from map(parameter, job.varied)
    if list(job.providers) != [job.polyacc]:
        yield _Column("Provider", max(len(each.name) for each in job.providers), lambda result: result.provider, "<")
    yield _Column("Disposition", 13, lambda result: result.disposition, "<")
    if job.mode != "trace":
        yield _Column("Bytes", 5, lambda result: _count(result.work.bytes))
        yield _Column("FLOPs", 5, lambda result: _count(result.work.flops))
    if job.mode == "profile":
        yield from _timed_columns(job)
    if job.selection or job.search:
        yield _Column("Kernel", 0, lambda result: result.kernel, "<")


def _timed_columns(job: Job) -> Iterator[_Column]:
    yield _Column("Runtime ms", 0, lambda result: _median(result.runtime))
    yield _Column("+-", 4, lambda result: _scatter(result.runtime))
    yield _Column("GiB/s", 7, lambda result: _number(result.gibibytes_per_second, digits=3))
    yield _Column("GFLOP/s", 7, lambda result: _number(result.gigaflops_per_second, digits=3))
    yield _Column("Roofline", 0, _share)
    yield _Column("Bound by", 10, lambda result: result.bound or "", "<")
    if job.polyacc.target != "cpu" or any(each.name == "cublas" for each in job.providers):
        yield _Column("Copies ms", 0, lambda result: _median(result.copies))
    yield _Column("Compile s", 0, lambda result: _number(result.compile_seconds, digits=2))


def _summary(results: Sequence[Result]) -> str:
    counts = Counter(result.disposition for result in results)
    tally = ", ".join(f"{counts[each]} {each.lower()}" for each in Disposition if counts[each])
    lines = [EMULATOR_NOTE] if any(result.place == "emulate" for result in results) else []
    return "\n".join([*lines, f"{tally or 'Nothing was finished'}."])
