"""What `timings` returns: where the compilation of one signature went."""

from __future__ import annotations

import html
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..timing import Span

_SMALL = 0.002
"""The share of the total below which a table folds a minor row."""


@dataclass(frozen=True)
class _Row:
    """All runs of a stage under one parent, in nanoseconds."""

    name: str
    wall: int
    cpu: int
    parts: Sequence[_Row] = ()
    minor: bool = False

    @staticmethod
    def of(name: str, spans: Sequence[Span]) -> _Row:
        named = defaultdict(list)
        for child in (child for span in spans for child in span.children):
            named[child.name].append(child)
        wall, cpu = sum(span.end - span.start for span in spans), sum(span.cpu for span in spans)
        return _Row(name, wall, cpu, [_Row.of(*each) for each in named.items()], all(span.minor for span in spans))

    @property
    def rest(self) -> _Row:
        parts = _sum("", self.parts)
        return _Row("rest", self.wall - parts.wall, self.cpu - parts.cpu)


def _sum(name: str, rows: Sequence[_Row]) -> _Row:
    return _Row(name, sum(row.wall for row in rows), sum(row.cpu for row in rows))


@dataclass(frozen=True)
class Timings:
    """Print it to see the table. All times are seconds of wall time."""

    total: float
    stages: dict[str, float]
    """The top-level stages, in the order in which they began."""
    rest: float
    """The part of the total that is in none of the stages."""
    _root: _Row = field(repr=False)
    _episodes: Sequence[Span] = field(repr=False)

    @staticmethod
    def of(title: str, episodes: Iterable[Span]) -> Timings:
        """If the episodes of several threads overlap, each moment counts for the one that began first."""
        separate: list[Span] = []
        for episode in sorted(episodes, key=lambda episode: episode.start):
            covered = separate[-1].end if separate else episode.start
            separate.append(episode.within(covered, max(covered, episode.end)))
        root = _Row.of(title, separate)
        stages = {part.name: part.wall / 1e9 for part in root.parts}
        return Timings(root.wall / 1e9, stages, root.rest.wall / 1e9, root, separate)

    def __str__(self) -> str:
        root, heading = self._root, f"{'wall ms':>9}{'CPU ms':>17}{'':9}stage"
        lines = (
            f"{_cell(row.wall, root.wall)} {_cell(row.cpu, root.cpu)}  {name}"
            for name, row in (*self._lines(root, ""), ("total", root))
        )
        return "\n".join([f"Compiling {root.name}", heading, *lines])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

    def _lines(self, parent: _Row, indent: str) -> Iterator[tuple[str, _Row]]:
        """Rows that add up to `parent`, each followed by those that add up to it."""
        small = [row for row in parent.parts if self._is_small(row)]
        shown = [row for row in parent.parts if not self._is_small(row)]
        folded = [_sum(f"{len(small)} smaller", small)] if len(small) > 1 else small
        for row in (*shown, *folded, parent.rest):
            yield indent + row.name, row
            if not all(map(self._is_small, row.parts)):
                yield from self._lines(row, indent + "  ")

    def _is_small(self, row: _Row) -> bool:
        return row.minor and row.wall < _SMALL * self._root.wall

    def chrome_trace(self, path: str | os.PathLike[str] | None = None) -> dict[str, Any]:
        """Every run of every stage, for Perfetto or chrome://tracing. With a `path`, it is also written as JSON."""
        origin = min((episode.start for episode in self._episodes), default=0)
        trace = {"traceEvents": list(_events(self._episodes, origin)), "displayTimeUnit": "ms"}
        if path is not None:
            Path(path).write_text(json.dumps(trace))
        return trace


def _cell(part: int, whole: int) -> str:
    return f"{part / 1e6:9.1f} {part / (whole or 1):6.1%}"


def _events(spans: Iterable[Span], origin: int) -> Iterator[dict[str, Any]]:
    for span in spans:
        times = {"ts": (span.start - origin) / 1e3, "dur": (span.end - span.start) / 1e3}
        yield {"name": span.name, "ph": "X", "pid": span.process, "tid": 0, **times, "args": {"cpu_ms": span.cpu / 1e6}}
        yield from _events(span.children, origin)
