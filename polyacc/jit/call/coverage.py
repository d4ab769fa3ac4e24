"""How much of a signature's work is offloaded, and what holds back the rest."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...scop.rejection import Rejection
from .effort import Effort, SourceLoop, Weights
from .glue import PATIENCE, USUAL_TOLL
from .specialization import Specialization

_LAUNCHES = "stays on the host, and launches the kernels inside it"
_TINY = 4000
"""The operations that numba's loops do in the 2 µs below which `tiny` has no launch made."""


@dataclass(frozen=True)
class Obstacle:
    """One cause for which loops, or a statement on whole arrays, run as numba's own."""

    file: str
    line: int
    """That of the cause."""
    message: str
    """One clause, without a full stop."""
    remedy: str
    """Whole sentences, without the last full stop. Empty if none is known."""
    subject: str
    """The outermost thing that it holds back, such as "the loop over `i`"."""
    start: int
    """The line of that."""
    share: float = 0.0
    """Of the function's work, by a rough estimate."""
    fate: str = "runs as numba's own"
    """What becomes of the subject."""
    call: int | None = None
    """If it is in a helper, the line of the function that calls that."""

    @property
    def launches(self) -> bool:
        """Whether it is a loop of the host with kernels inside it, as a time loop often is. That needs no remedy."""
        return self.fate == _LAUNCHES

    @property
    def reason(self) -> str:
        """The message and the remedy, as they are shown at the `start`."""
        where = "" if self.line == self.start else f"in line {self.line}, "
        return ". ".join(filter(None, [where + self.message, self.remedy]))

    @property
    def text(self) -> str:
        return f"{self.subject} {self.fate}: {self.reason}."

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.start}: {self.text}"


@dataclass(frozen=True)
class Coverage:
    obstacles: tuple[Obstacle, ...]
    """The one that holds back the most work comes first. Those in the helpers that host code calls are among them."""
    offloaded: frozenset[int]
    """The lines of the function's own file that kernels can run."""
    helpers: Mapping[int, str]
    """The lines that call a helper with kernels of its own, with its name."""
    share: float
    """Of the work, the part that is offloaded."""
    work: float
    """Roughly, the operations in all its loops and in its statements on whole arrays."""

    @property
    def portion(self) -> str:
        """The `share` in words that are no more exact than it is."""
        if 0.01 <= self.share <= 0.99:
            return f"about {self.share:.0%}"
        extreme = "none" if self.share < 0.5 else "all"
        return extreme if self.share in (0, 1) else f"almost {extreme}"


def coverage(
    compiled: Specialization,
    arguments: Sequence[Any] | None = None,
    refusals: Mapping[int, Rejection] | None = None,
    unused: Collection[int] = (),
) -> Coverage:
    """By default for the sizes of the first call, and with the refusals that the calls so far have met.

    `refusals` are by the numbers of the regions. The `unused` regions have no obstacle, and yet run in numba's loops.
    """
    outline = compiled.outline
    weights = Weights(outline.efforts, outline.shapes, compiled.sizes if arguments is None else arguments)
    refused = _refusals_so_far(compiled) if refusals is None else {k: {why: 1.0} for k, why in refusals.items()}
    by_line = {each.line: each for each in compiled.rejections}
    refused |= {k: {why: 1.0} for k, why in _split_up(outline.efforts, weights, by_line).items() if k not in refused}
    in_use = [each for each in outline.efforts if each.region is not None and each.region not in refused]
    causes, held = _Causes(compiled, in_use), defaultdict[Obstacle, float](float)
    lines, helpers, offloaded, idle = set[int](), dict[int, str](), 0.0, 0.0
    for effort in outline.efforts:
        work = weights.of(effort)
        if effort.region is not None:
            shares = refused.get(effort.region, {})
            for why, share in shares.items():
                held[causes.add(why)] += work * share
            if (rest := 1 - sum(shares.values())) > 0 and effort.region in unused:
                idle += work * rest
            elif rest > 0:
                offloaded += work * rest
                lines.add(effort.line)
        elif effort.helper and (helper := _own_helper(effort)):
            inner = coverage(helper, [weights.values.get(name) for name in effort.helper.arguments])
            work = inner.work * weights.repeats(effort.loop)
            offloaded += work * inner.share
            for each in inner.obstacles:
                held[replace(each, share=0.0, call=effort.line)] += work * each.share
            helpers |= {effort.line: helper.name} if inner.share else {}
            causes.defer(effort.line)
        elif blamed := _blamed(effort, by_line):
            held[causes.add(blamed)] += work
    total = offloaded + idle + sum(held.values())
    weighed = (replace(each, share=held[each] / (total or 1)) for each in dict.fromkeys([*held, *causes.remaining()]))
    return Coverage(by_share(weighed), frozenset(lines), helpers, offloaded / (total or 1), total)


def by_share(obstacles: Iterable[Obstacle]) -> tuple[Obstacle, ...]:
    return tuple(sorted(obstacles, key=lambda each: (-each.share, each.start)))


def _refusals_so_far(compiled: Specialization) -> dict[int, dict[Rejection, float]]:
    """For each region, the part of the calls in which each has sent it back to numba."""
    calls, found = max(sum(compiled.record.calls), 1), {}
    for number, region in enumerate(compiled.regions):
        lines = {region.line, *(each.line for each in compiled.outline.efforts if each.region == number)}
        counts = {why: n for why, n in list(compiled.setbacks.items()) if why.line in lines}
        if region.refusal:
            found[number] = {region.refusal: 1.0}
        elif counts:
            found[number] = {why: n / max(calls, sum(counts.values())) for why, n in counts.items()}
    return found


def _split_up(efforts: Sequence[Effort], weights: Weights, rejections: Mapping[int, Rejection]) -> dict[int, Rejection]:
    """The regions that a refused loop would launch for each element or short row, with the rejection of that loop.

    Host code passes those by, as `tiny` explains.
    """
    found = {}
    for number in {each.region for each in efforts if each.region is not None}:
        own = [each for each in efforts if each.region == number]
        loop = max(own, key=weights.of).loop
        around = [each for each in (loop.nest if loop else ()) if each.line in rejections]
        walked = [each for each in around if loop and each in loop.walked]
        runs = weights.repeats(around[-1] if around else None)
        if walked and runs > PATIENCE // USUAL_TOLL and sum(map(weights.of, own)) < _TINY * runs:
            found[number] = rejections[walked[0].line]
    return found


def _own_helper(effort: Effort) -> Specialization | None:
    """One that is called for each row or element has too little to do, and the loop around it is what counts."""
    if not effort.helper or (effort.loop and effort.loop.walks):
        return None
    return next(iter(Specialization.linked_into([effort.helper.symbol])), None)


def _blamed(effort: Effort, rejections: Mapping[int, Rejection]) -> Rejection | None:
    """The outermost loop that goes through its data would gain the most. A time loop is the last to be blamed."""
    walked, nest = (effort.loop.walked, effort.loop.nest) if effort.loop else ((), ())
    lines = [*(loop.line for loop in walked), effort.line, *(loop.line for loop in reversed(nest))]
    return next((rejections[line] for line in lines if line in rejections), None)


class _Causes:
    """Gives one obstacle for all the rejections that have the same cause, as the loops of a nest often do."""

    def __init__(self, compiled: Specialization, offloaded: Sequence[Effort]) -> None:
        self._compiled = compiled
        self._all = [loop for effort in compiled.outline.efforts if effort.loop for loop in effort.loop.nest]
        self._loops = {loop.line: loop for loop in reversed(self._all)}
        self._launching = {loop for effort in offloaded if effort.loop for loop in effort.loop.nest}
        self._walked = {each for loop in self._all for each in loop.walked}
        self._obstacles: dict[tuple[int, str], Obstacle] = {}
        self._deferred: set[Obstacle] = set()
        for rejection in sorted(filter(self._matters, compiled.rejections), key=self._precedence):
            self.add(rejection)

    def _matters(self, rejection: Rejection) -> bool:
        """A loop that only serves an iteration of another, as a `while` for each element does, need not be parallel."""
        loop = self._loops.get(rejection.line) if rejection.is_loop else None
        return not loop or loop in self._walked or not loop.walks or loop in self._launching or bool(rejection.bug)

    def _precedence(self, rejection: Rejection) -> tuple[int, int]:
        """A cause is told at the outermost loop that goes through data, or else at its statement or at a time loop."""
        if not (loop := self._loops.get(rejection.line) if rejection.is_loop else None):
            return 1, 0
        return 3 if loop in self._launching else 0 if loop in self._walked else 2, len(loop.around)

    def add(self, rejection: Rejection) -> Obstacle:
        cause, line = rejection.cause or rejection, rejection.line
        loop = self._loops.get(line) if rejection.is_loop else None
        subject = self._subject(loop) if loop else "this function" if line == self._compiled.line else "this statement"
        obstacle = Obstacle(self._compiled.filename, cause.line, cause.message, cause.remedy, subject, line)
        if rejection.is_threaded:
            obstacle = replace(obstacle, fate="is left to numba's threads")
        elif loop in self._launching:
            obstacle = replace(obstacle, remedy="", fate=_LAUNCHES)
        place = self._loops[cause.line].nest[0].line if cause.line in self._loops else cause.line
        return self._obstacles.setdefault((place, cause.reason), obstacle)

    def defer(self, line: int) -> None:
        """The helper that is called in this line says better what is in its way."""
        self._deferred |= {each for each in self._obstacles.values() if each.line == line}

    def remaining(self) -> list[Obstacle]:
        return [each for each in self._obstacles.values() if each not in self._deferred]

    def _subject(self, loop: SourceLoop) -> str:
        if any(each.line == loop.line and loop not in each.nest for each in self._all):
            return "a loop in this line"
        return f"the loop over `{loop.name}`" if loop.name else "this loop" if loop.iterator else "this `while` loop"
