"""Results for other programs: CSV for spreadsheets, and JUnit XML for continuous integration."""

from __future__ import annotations

import csv
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree

from ...files import write
from ...measurement.stopwatch import Spread
from ...usage import UsageError
from ..results import Disposition, Result, as_flags, spelled
from . import Report

CSV_VERSION = 1


def _milliseconds(pick: Callable[[Result], Spread | None], figure: str = "median") -> Callable[[Result], object]:
    return lambda result: getattr(spread, figure) * 1e3 if (spread := pick(result)) else None


_BEFORE: dict[str, Callable[[Result], object]] = {
    "Problem": lambda result: result.number,
    "Provider": lambda result: result.provider,
    "Operation": lambda result: result.operation,
    "Kernel": lambda result: result.kernel,
    "Disposition": lambda result: result.disposition,
}
_AFTER: dict[str, Callable[[Result], object]] = {
    "Bytes": lambda result: result.work.bytes,
    "Flops": lambda result: result.work.flops,
    "Flops/Byte": lambda result: result.intensity,
    "Runtime": _milliseconds(lambda result: result.runtime),
    "GB/s": lambda result: result.gibibytes_per_second,
    "GFLOPs": lambda result: result.gigaflops_per_second,
    "Roofline": lambda result: result.roofline_share,
    "Bound": lambda result: result.bound,
    "Iterations": lambda result: result.runtime.count if result.runtime and result.whole else None,
    "RuntimeMin": _milliseconds(lambda result: result.whole and result.runtime, "least"),
    "RuntimeMax": _milliseconds(lambda result: result.whole and result.runtime, "most"),
    "RuntimeStddev": _milliseconds(lambda result: result.whole and result.runtime, "deviation"),
    "Copies": _milliseconds(lambda result: result.copies),
    "CopiesStddev": _milliseconds(lambda result: result.copies, "deviation"),
    "Call": _milliseconds(lambda result: result.whole),
    "Compile": lambda result: result.compile_seconds and result.compile_seconds * 1e3,
    "Target": lambda result: result.place,
    "Notes": lambda result: result.remarks,
    "Version": lambda result: CSV_VERSION,
}


def parse_tags(text: str) -> list[tuple[str, str]]:
    """From `name:value,...`. A value may have colons, and commas too unless a colon follows them."""
    tags = [each.partition(":") for each in re.split(r",(?=[^,]*:)", text)]
    if not all(name.strip() and colon and "," not in name for name, colon, _ in tags):
        raise UsageError(f"{text!r} is not of the form NAME:VALUE,NAME:VALUE")
    return [(name.strip(), value) for name, _, value in tags]


def checked_tags(tags: Iterable[tuple[str, str]], parameters: Iterable[str]) -> dict[str, str]:
    taken = {*_BEFORE, *_AFTER, *parameters}
    for name, _ in tags:
        if name in taken:
            raise UsageError(f"--tags: there is a column {name!r} already")
        taken.add(name)
    return dict(tags)


class Csv(Report):
    """Each row is in the file as soon as it is known."""

    def __init__(self, path: Path, tags: Mapping[str, str], parameters: Iterable[str], *, sorts: bool) -> None:
        self._path, self._tags, self._sorts = path, tags, sorts
        self._header = [_text(name) for name in (*tags, *_BEFORE, *parameters, *_AFTER)]
        self._file = path.open("w", newline="", encoding="utf-8", errors="backslashreplace")
        self._write([self._header])

    def add(self, result: Result) -> None:
        self._write([self._row(result)])

    def finish(self, results: Sequence[Result]) -> None:
        with self._file:
            if self._sorts and self._file.seekable():
                self._file.seek(0)
                self._write([self._header, *map(self._row, results)])

    def _write(self, rows: Iterable[Sequence[str]]) -> None:
        csv.writer(self._file).writerows(rows)
        self._file.flush()

    def _row(self, result: Result) -> list[str]:
        before, after = ([_figure(cell(result)) for cell in columns.values()] for columns in (_BEFORE, _AFTER))
        arguments = ("" if value is None else spelled(value) for value in result.problem.values())
        return [_text(cell) for cell in (*self._tags.values(), *before, *arguments, *after)]


def _figure(value: object) -> str:
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from taking text for a formula."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"-[\d.]+(e[-+]?\d+)?", cell)
    return f"'{cell}" if is_formula else cell


class JUnit(Report):
    """The file has to be written whole, which is done at most once a second."""

    def __init__(self, path: Path, tags: Mapping[str, str], suite: str) -> None:
        self._path, self._tags, self._suite = path, tags, suite
        self._results: list[Result] = []
        self._due = 0.0
        self._write([])

    def add(self, result: Result) -> None:
        self._results.append(result)
        if time.monotonic() > self._due:
            self._write(self._results)
            self._due = time.monotonic() + 1 + len(self._results) / 1000

    def finish(self, results: Sequence[Result]) -> None:
        self._write(results)

    def _write(self, results: Sequence[Result]) -> None:
        kinds = [_OUTCOMES.get(result.disposition) for result in results]
        counts = {"failures": kinds.count("failure"), "errors": kinds.count("error"), "skipped": kinds.count("skipped")}
        totals = {name: str(count) for name, count in {"tests": len(results), **counts}.items()}
        root = ElementTree.Element("testsuites", {"name": "polyacc profile", **totals})
        suite = _element(root, "testsuite", name=self._suite, **totals)
        properties = _element(suite, "properties")
        for name, value in self._tags.items():
            _element(properties, "property", name=name, value=value)
        for result in results:
            _add_case(suite, result)
        ElementTree.indent(root)
        write(self._path, ElementTree.tostring(root, "utf-8", xml_declaration=True) + b"\n")


_OUTCOMES = {
    Disposition.INCORRECT: "failure",
    Disposition.FAILED: "error",
    Disposition.NOT_RUN: "skipped",
    Disposition.NOT_SUPPORTED: "skipped",
    Disposition.NOT_AVAILABLE: "skipped",
}


def _add_case(suite: ElementTree.Element, result: Result) -> None:
    name = " ".join([result.kernel or result.operation, *as_flags(result.problem)])
    seconds = f"{result.runtime.median if result.runtime else 0:.9f}"
    case = _element(suite, "testcase", name=name, classname=f"{result.operation}.{result.provider}", time=seconds)
    if kind := _OUTCOMES.get(result.disposition):
        _element(case, kind, message=f"{result.disposition}. {result.remarks}".strip())
    else:
        _element(case, "system-out").text = _legal(f"{result.disposition}. {result.remarks}".strip())


def _element(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
    return ElementTree.SubElement(parent, tag, {name: _legal(str(value)) for name, value in attributes.items()})


def _legal(text: str) -> str:
    """XML has no way to hold most control characters, so they are spelled out."""
    return re.sub("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", lambda match: ascii(match[0])[1:-1], text)
