"""Partial results of reductions, for the lanes of a vector and for the tasks of a launch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..abi.binary import Choices
from ..ppcg.analysis.nesting import Nest, instances
from ..ppcg.mapping.accumulators import Accumulator
from ..ppcg.mapping.launch import Launch
from ..ppcg.mapping.serial import Place, Sink
from ..ppcg.plan.nodes import Kernel, Step, load, rolled, when
from ..scop.expr import FALSE, ONE, ZERO, Expr, const, make, maximum, minimum
from ..scop.partials import Selection, in_cell_type
from ..scop.reductions import Reduction
from ..scop.work import has_opaque_loop
from .histograms import Histograms
from .processor import Processor
from .tasks import MOST_DOUBLINGS, MOST_TASKS, TASK, doublings, make_kernel
from .vectorize import LANE, in_lanes

_TASKS_A_CORE = 4
"""Enough to even out loops of unequal length. To claim them takes a lone thread about 50 ns for each core."""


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
        return [rolled(lane, 0, width, accumulator.absorb(partials, lane))]
    steps: list[Step] = []
    while (width := width // 2) > 1:
        halves = [*accumulator.absorb(partials, LANE), *accumulator.absorb(partials, LANE + width)]
        body = [*accumulator.clear(), *halves, *accumulator.save(partials, LANE)]
        steps.append(in_lanes(width, body, accumulator.cells))
    return [*steps, *accumulator.absorb(partials, ZERO), *accumulator.absorb(partials, const(1))]


class TaskReductions:
    """The reductions to which several tasks contribute. A second kernel combines their results in order."""

    def __init__(self, launch: Launch, processor: Processor) -> None:
        self._launch, space, body = launch, launch.space, launch.body
        self._cores = processor.cores
        scattered = [moved for r, moved in body.reductions.items() if r not in body.gathered]
        self._histograms = Histograms(space, scattered, processor.cores) if scattered else None
        outermost = Place(space, launch.scanner, dict.fromkeys(body.shared))
        self._accumulators, self.place = outermost.accumulating(body.parts, body.gathered, LaneAccumulator)

    def doublings(self, work: Expr) -> Expr:
        """The binary logarithm of the most tasks. Loops that the data ends may be far longer than `work` has it."""
        most = doublings(work)
        if any(has_opaque_loop(member.statement) for member in self._launch.members):
            most = maximum(most, min((_TASKS_A_CORE * self._cores - 1).bit_length(), MOST_DOUBLINGS))
        return minimum(most, self._histograms.doublings(work)) if self._histograms else most

    def kernels(self, summary: Sequence[str], tasks: Expr, steps: list[Step], choices: Choices) -> list[Step]:
        space, finishing = self._launch.space, list[Step]()
        if self._histograms:
            steps, finishing = self._histograms.task(steps, tasks), list(self._histograms.merge(tasks))
            summary = [*summary, *["a copy of the histogram for each task"] * space.settings.shared_histograms]
        for accumulator in self._accumulators:
            memories = accumulator.global_memories(const(MOST_TASKS))
            steps, task = [*accumulator.clear(), *steps, *accumulator.save(memories, TASK)], space.index()
            combining = rolled(task, 0, tasks, accumulator.absorb(memories, task))
            finishing += [*accumulator.clear(), combining, *accumulator.commit()]
        kernels: list[Step] = [make_kernel(self._launch, summary, tasks, steps, choices)]
        if finishing:
            single, body = (ONE, ONE, ONE), space.finish(finishing)
            own = {name: memory for name, memory in space.memories.items() if memory.space == "stack"}
            kernels.append(Kernel(f"{space.name}.finish", self._launch.line, "", single, single, 1, own, body))
        return kernels
