"""A kernel of a schedule as tasks for the host's threads."""

from __future__ import annotations

from dataclasses import replace

from ..cpu.processor import host
from ..cpu.tasks import MOST_TASKS, TASK
from ..cpu.vectorize import LANE, in_lanes, is_plain
from ..ppcg.plan.nodes import Kernel, Let, Step, rolled, when
from ..scop.expr import BYTES, ONE, ZERO, ceil_div, maximum, minimum
from .tree import BLOCK_AXES, For, blocks, points
from .writer import Place, Spread, Writer


class CpuWriter(Writer):
    """The tree's own order is always a legal one, so the loops of a GPU's threads can run one after another."""

    def kernel(self, line: int) -> Kernel:
        root, place, tasks = self.nodes[0], Place(self.host, self.host), ONE
        if isinstance(root, For) and root.is_spread:
            spread = Spread(self, root, lambda loop: loop.mode in ("parallel", *BLOCK_AXES))
            tasks = minimum(spread.count, MOST_TASKS)
            share = ceil_div(spread.count, tasks)
            steps = spread.steps(place, TASK * share, minimum((TASK + 1) * share, spread.count))
        else:
            steps = self.sequence(self.nodes, place)
        summary = "as scheduled, in a single thread" if tasks is ONE else "as scheduled, in tasks"
        return self.space.kernel(line, summary, steps, [tasks], 1)

    def vectorised(self, loop: For, place: Place) -> list[Step]:
        """Vectors for as long as they are full, and then the rest one by one."""
        bounds, inside = place.scanner.range(loop.variable, points(loop))
        arrays = self.checked.tree.scop.arrays
        widest = max((BYTES[arrays[a.array].type] for block in blocks(loop) for a in block.code.accesses), default=8)
        width = host().vector_bytes // widest
        width = min(width, 1 << bounds.count.bit_length() - 1) if bounds.count else width
        end = bounds.start + maximum(bounds.extent, ZERO) // width * width

        def vectors(summing: Place) -> list[Step]:
            first, others = self.space.index(), set(self.space.memories)
            body = (Let(bounds.index, first + LANE), *self.body(loop, summing.at(inside)))
            vector = in_lanes(width, body, set(self.space.memories) - others)
            return [rolled(first, bounds.start, end, [vector], width)]

        rest = rolled(bounds.index, end, bounds.stop, self.body(loop, place.at(inside)))
        if width == 1 or not is_plain(rest.body):
            return when(bounds.guard, [replace(rest, start=bounds.start, hint="")])
        carried = [r for r in self.reductions(loop) if r in self.checked.in_lanes or r in place.sums]
        return when(bounds.guard, [*self.summing(loop, carried, place, vectors, LANE, width), rest])
