"""The reductions to which several tasks contribute. Their results are combined in order, by a kernel that follows."""

from __future__ import annotations

from collections.abc import Sequence

from ..abi.binary import Choices
from ..ppcg.mapping.launch import Launch
from ..ppcg.mapping.serial import Place
from ..ppcg.plan.nodes import Kernel, Loop, Step
from ..scop.expr import ONE, ZERO, Expr, const, minimum
from .accumulators import LaneAccumulator
from .histograms import Histograms
from .processor import Processor
from .tasks import MOST_TASKS, TASK, doublings, make_kernel


class TaskReductions:
    def __init__(self, launch: Launch, processor: Processor) -> None:
        self._launch, space, body = launch, launch.space, launch.body
        shared = {r: own for member in launch.members for r, own in member.reductions.items() if r in body.shared}
        fixed = body.gathered
        scattered = [own for r, own in shared.items() if r not in fixed]
        self._histograms = Histograms(space, scattered, processor.cores) if scattered else None
        outermost = Place(space, launch.scanner, dict.fromkeys(shared))
        self._accumulators, self.place = outermost.accumulating(body.parts, fixed, LaneAccumulator)

    def doublings(self, work: Expr) -> Expr:
        """The binary logarithm of the most tasks."""
        return minimum(doublings(work), self._histograms.doublings(work)) if self._histograms else doublings(work)

    def kernels(self, summary: Sequence[str], tasks: Expr, steps: list[Step], choices: Choices) -> list[Step]:
        space, finishing = self._launch.space, list[Step]()
        if self._histograms:
            steps, finishing = self._histograms.task(steps), list(self._histograms.merge(tasks))
            summary = [*summary, *["a copy of the histogram for each task"] * space.settings.shared_histograms]
        for accumulator in self._accumulators:
            memories = accumulator.global_memories(const(MOST_TASKS))
            steps, task = [*accumulator.clear(), *steps, *accumulator.save(memories, TASK)], space.index()
            combining = Loop(task, ZERO, tasks, tuple(accumulator.absorb(memories, task)), hint="rolled")
            finishing += [*accumulator.clear(), combining, *accumulator.commit()]
        kernels: list[Step] = [make_kernel(self._launch, summary, tasks, steps, choices)]
        if finishing:
            single, body = (ONE, ONE, ONE), space.finish(finishing)
            own = {name: memory for name, memory in space.memories.items() if memory.space == "stack"}
            kernels.append(Kernel(f"{space.name}.finish", self._launch.line, "", single, single, 1, own, body))
        return kernels
