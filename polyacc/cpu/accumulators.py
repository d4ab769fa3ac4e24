"""Accumulators for the lanes of a vector."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..ppcg.analysis.nesting import Nest, instances
from ..ppcg.mapping.accumulators import Accumulator
from ..ppcg.mapping.serial import Place, Sink
from ..ppcg.plan.nodes import Loop, Step, load, when
from ..scop.expr import FALSE, ZERO, const, make
from ..scop.partials import Selection, in_cell_type
from ..scop.reductions import Reduction
from .vectorize import LANE, in_lanes


class LaneAccumulator(Accumulator):
    def contribute(self) -> list[Step]:
        """Few values are as good as a selection's best so far, so one comparison spares the others the test of ties."""
        if not isinstance(self.partial, Selection):
            return super().contribute()
        first, beats = self.reduction.updates[0], self.reduction.beats
        best, any_yet = self.space.var(first.value.type), self.space.var("i1")
        contends = ~any_yet | ~beats(best, first.value) | beats(first.value, best)
        loads = load(self.cells[0], 0, best), load(self.cells[-1], 0, any_yet)
        return [*loads, *when(self.partial.guard & contends, super().contribute())]


@dataclass(frozen=True)
class _Watched:
    accumulator: Sink
    overflows: Accumulator

    def contribute(self) -> list[Step]:
        return [*self.accumulator.contribute(), *self.overflows.contribute()]


def watching_overflows(nest: Nest, place: Place) -> tuple[list[Accumulator], Nest, Place]:
    """An extreme of small integers may be reordered only if no term overflows. Note that, where it would trap.

    Returns accumulators that end up negative after an overflow, and the innermost loop and the place that feed them.
    """
    flags, apart, members = [], dict(place.apart), []
    for member in instances([nest]):
        reductions = dict(member.reductions)
        for original, reduction in member.reductions.items():
            if reduction.overflows is not FALSE and (sink := apart.get(original)):
                (update,) = reduction.updates
                noted = replace(update, value=make("sext", update.value.type, reduction.overflows))
                flags.append(Accumulator.new(place.space, in_cell_type(Reduction("or", (noted,), ()))))
                apart[original], reductions[original] = _Watched(sink, flags[-1]), replace(reduction, narrows=False)
        members.append(replace(member, reductions=reductions))
    return flags, replace(nest, parts=tuple(members)), replace(place, apart=apart)


def folded(accumulator: Accumulator, partials: Sequence[str], width: int) -> list[Step]:
    """A horizontal reduction: add the lanes' results to the accumulator, for arithmetic by halves."""
    if isinstance(accumulator.partial, Selection):
        lane = accumulator.space.index()
        return [Loop(lane, ZERO, const(width), tuple(accumulator.absorb(partials, lane)), hint="rolled")]
    steps: list[Step] = []
    while (width := width // 2) > 1:
        halves = [*accumulator.absorb(partials, LANE), *accumulator.absorb(partials, LANE + width)]
        body = [*accumulator.clear(), *halves, *accumulator.save(partials, LANE)]
        steps.append(in_lanes(width, body, accumulator.cells))
    return [*steps, *accumulator.absorb(partials, ZERO), *accumulator.absorb(partials, const(1))]
