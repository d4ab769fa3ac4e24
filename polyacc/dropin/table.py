"""The table that `polyacc exec` prints."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Iterator, Sequence
from typing import TextIO

from . import wording
from .summary import Entry, Summary

_MOST_ROWS = 20
"""With a remark or two for each, they fill a tall terminal."""
_MINOR = 0.01
"""A function with less of the time gets no remark but its obstacle, and one that only compiled for less gets no row."""
_USUAL_WIDTH, _LEAST_WIDTH, _MOST_WIDTH = 100, 60, 140
_LEAST_NAME = 16
_INDENT = "    "


def width_of(stream: TextIO) -> int:
    if (given := os.environ.get("COLUMNS", "")).isdecimal():
        return int(given)
    return (os.get_terminal_size(stream.fileno()).columns if stream.isatty() else 0) or _USUAL_WIDTH


def table(summary: Summary, width: int) -> str:
    width, entries = min(max(width, _LEAST_WIDTH), _MOST_WIDTH), summary.entries
    compiling = sum(each.compile_seconds for each in entries)
    notable = [each for each in entries if each.calls or each.compile_seconds > _MINOR * compiling]
    shown = [each for k, each in enumerate(notable) if k < _MOST_ROWS or each.differs]
    lines = _wrapped(f"polyacc: {wording.headline(summary)}", width)
    if shown:
        lines += ["", *_rows(shown, sum(each.seconds for each in entries), width)]
    closing = [*_folded(notable, shown), *summary.notes, *filter(None, [wording.conclusion(summary)])]
    if closing:
        lines += ["", *(line for text in closing for line in _wrapped(text, width))]
    return "\n".join(lines)


def _rows(entries: Sequence[Entry], seconds: float, width: int) -> Iterator[str]:
    rows = [wording.COLUMNS, *map(wording.cells, entries)]
    if not any(each.bytes_to_device or each.bytes_to_host for each in entries):
        rows = [row[:-1] for row in rows]
    longest, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    room = min(longest, max(width - sum(widths) - 2 * len(widths), _LEAST_NAME))
    for entry, (name, *cells) in zip([None, *entries], rows, strict=True):
        if len(name) > room and entry:
            name = _shortened(name, entry.name, room)
        if len(name) > room:
            yield name
            name = ""
        aligned = (f"{cell:{align}{size}}" for cell, align, size in zip(cells, ">>><>", widths, strict=False))
        yield "  ".join([name.ljust(room), *aligned]).rstrip()
        for text in _remarks(entry, seconds) if entry else ():
            yield from _wrapped(text, width, _INDENT)


def _shortened(name: str, own: str, room: int) -> str:
    """Without as many of its packages as it takes. If its own name is too long, it gets a line to itself."""
    parts = name.split(".")
    tails = (".".join(parts[k:]) for k in range(len(parts) - own.count(".")))
    return next((tail for tail in tails if len(tail) <= room), name)


def _remarks(entry: Entry, seconds: float) -> Iterator[str]:
    if (entry.main_obstacle or entry.seconds >= _MINOR * seconds) and (remark := wording.remark(entry)):
        yield remark
    yield from (sentence for _, sentence in wording.verdicts(entry))


def _folded(notable: Sequence[Entry], shown: Sequence[Entry]) -> Iterator[str]:
    if rest := [each for each in notable if each not in shown]:
        seconds = wording.duration(sum(each.seconds for each in rest))
        yield f"{wording.counted(len(rest), 'more function')} ran for {seconds}. --report lists them all."


def _wrapped(text: str, width: int, indent: str = "") -> list[str]:
    hanging = indent + "  " if indent else ""
    return textwrap.wrap(text, width, initial_indent=indent, subsequent_indent=hanging, break_on_hyphens=False)
