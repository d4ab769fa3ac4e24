"""Software pipelining: a contraction's loop a chunk at a time, with the loads of later chunks under way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import islpy as isl

from ....scop.effects import Effect, Load, Store, prune, rewrite, uses
from ....scop.expr import TRUE, ZERO, Expr, Substitution, ceil_div, const, make, maximum, minimum
from ....scop.reductions import Reduction, without
from ...analysis.nesting import Instance, Nest, instances
from ...mapping.accumulators import Accumulator
from ...mapping.serial import Place, promote, with_operands
from ...plan.async_copy import AwaitCopies, GroupCopies
from ...plan.nodes import Barrier, If, Let, Step, rolled, when
from .operand_layout import OperandLayout
from .staging import Offsets, Stage, stages_of
from .tile import CHUNK, SLOT, Side, Tile, in_groups, starting

_UNROLLED_POINTS = 512
"""How often a light body is repeated without a branch, for all points and iterations together."""


class Chunks:
    def __init__(self, tile: Tile, nest: Nest, layouts: Sequence[OperandLayout], memories: Mapping[str, str]) -> None:
        self.tile, self.nest = tile, nest
        self.bounds = tile.at_corner.range(nest.name, tile.within([nest]))[0]
        self._at_chunk = starting(tile.at_corner.guard(tile.within([nest]))[1], self.bounds, CHUNK)
        self.at_iteration = starting(tile.at_point, self.bounds, self.bounds.index)
        self.stages = stages_of(tile, layouts, memories, self.at_iteration, self._at_chunk)
        self._round = tile.space.index()
        self._lead = tile.shape.stages - 1 if any(layout.is_async for layout in layouts) else 1
        self.number = self._round - self._lead
        """Of the chunk that is in use."""

    def _buffer(self, stage: Stage, ahead: int = 0) -> Expr:
        """That of the chunk in use, or of a later one."""
        buffers = stage.layout.buffers
        turn = self._round + (ahead - self._lead) % buffers
        return make("urem", "i64", turn, const(buffers)) if buffers > 1 else ZERO

    def read(self, stage: Stage, offsets: Offsets, result: Expr) -> Step:
        return stage.read(offsets, self._buffer(stage), result)

    def read_matrices(self, stage: Stage, corner: Offsets, shift: Offsets, target: str, slots: tuple[int, ...]) -> Step:
        return stage.read_matrices(corner, shift, self._buffer(stage), target, slots)

    @property
    def length(self) -> Expr:
        return minimum(self.bounds.stop - CHUNK, self.tile.shape.depth)

    @property
    def is_full(self) -> Expr:
        return self.bounds.stop - CHUNK >= self.tile.shape.depth

    def is_complete(self, instance: Instance, active: isl.Set) -> Expr:
        """Whether each of the `active` points of the tile has the statement in all the iterations of the chunk."""
        tile, k = self.tile, self.bounds.index
        chunk = tile.box(k, Side(CHUNK, tile.shape.depth)).intersect(tile.affine.satisfying(k < self.bounds.stop))
        missing = active.intersect(tile.points).intersect(chunk)
        missing = missing.subtract(tile.at_point.visible([instance.points], self.nest.name))
        return ~self._at_chunk.guard([missing])[0]

    def pipeline(self, start: Expr, stop: Expr, use: Sequence[Step]) -> list[Step]:
        """Run `use` on each chunk from `start` to `stop`. The first rounds only fill the pipeline.

            for k: use(A[i, k])   ->   for chunk: await it; barrier; start to fetch a later one; use(tile[i, :])

        What is fetched after the barrier overwrites the chunk before this one, which all have then finished with.
        With one stage there is no other buffer, and a second barrier keeps a deposit from overtaking slow readers.
        """
        depth, stages, lead = self.tile.shape.depth, self.tile.shape.stages, self._lead
        count = ceil_div(stop - start, depth)
        copied = [stage for stage in self.stages if stage.layout.is_async]
        held = [stage for stage in self.stages if not stage.layout.is_async]

        def at(ahead: int, steps: Sequence[Step]) -> list[Step]:
            chunk = self.number + ahead
            exists = (chunk >= 0 if ahead < lead else TRUE) & (chunk < count if ahead else TRUE)
            first = start + (maximum(chunk, 0) if ahead < lead else chunk) * depth
            return when(exists, [Let(CHUNK, first), *steps]) if steps else []

        arrive = [step for stage in held for step in stage.deposit(self._buffer(stage))]
        arrive += [AwaitCopies(lead - 1)] if copied else []
        round = (
            *at(0, [*arrive, Barrier()]),
            *at(lead, [step for stage in copied for step in stage.fetch(self._buffer(stage, lead))]),
            *([GroupCopies()] if copied else []),
            *at(1, [step for stage in held for step in stage.fetch(ZERO)]),
            *at(0, [*use, *([Barrier()] if stages == 1 else [])]),
        )
        return [
            Let(CHUNK, start),
            *(step for stage in self.stages for step in stage.prepare()),
            rolled(self._round, 0, count + lead, round),
            *([Barrier()] if stages > 1 else []),
        ]


class PointwiseLoop:
    """Each thread runs the loop's statements for its own points, with operands from shared memory."""

    def __init__(self, chunks: Chunks, light: bool) -> None:
        self._chunks, self._tile, self._light = chunks, chunks.tile, light
        self._inner = chunks.tile.space.index()

    def in_order(self, place: Place) -> list[Step]:
        """The loop as it stands, after the statements before it."""
        chunks, tile = self._chunks, self._tile
        before, after, place = promote([chunks.nest], place, SLOT, tile.shape.slots)
        bodies = {}
        for instance in instances([chunks.nest]):
            reads, staged = self._reads(instance)
            bodies[instance] = [*reads, *with_operands(instance, staged, place)]
        registers = [register.memory for register in place.registers.values() if not register.original]
        everywhere = tile.at_point.visible(tile.launch.points)
        use = self._chunk(bodies, registers, dict.fromkeys(bodies, everywhere))
        loop = chunks.pipeline(chunks.bounds.start, chunks.bounds.stop, use)
        return when(chunks.bounds.guard, [*tile.each_point(before), *loop, *tile.each_point(after)])

    def accumulating(self, accumulators: Mapping[Reduction, Accumulator]) -> list[Step]:
        """One chunk's contributions."""
        bodies: dict[Instance, list[Step]] = {}
        for instance in instances([self._chunks.nest]):
            (reads, staged), own = self._reads(instance), list(instance.reductions.values())
            contributions: list[Effect] = []
            for reduction in own:
                partial = accumulators[reduction].partial
                contributions += accumulators[reduction].add(list(map(staged, partial.term)), staged(partial.guard))
            loads = prune(rewrite(without(instance.body, own), staged), uses(contributions))
            bodies[instance] = [*reads, *loads, *contributions]
        registers = [memory for accumulator in accumulators.values() for memory in accumulator.cells]
        return self._chunk(bodies, registers, {i: self._tile.at_point.visible([i.points]) for i in bodies})

    def _reads(self, instance: Instance) -> tuple[list[Step], Substitution]:
        chunks, offsets = self._chunks, {self._chunks.bounds.index: self._inner, **self._tile.offsets}
        names = {s: self._tile.space.var(s.operand.value.type) for s in chunks.stages if s.operand.instance is instance}
        reads = [chunks.read(stage, offsets, name) for stage, name in names.items()]
        return reads, Substitution({stage.operand.value: name for stage, name in names.items()})

    def _chunk(
        self, bodies: Mapping[Instance, list[Step]], registers: Sequence[str], users: Mapping[Instance, isl.Set]
    ) -> list[Step]:
        """A chunk that every point needs all of runs without tests. `users` are the points whose registers count."""
        chunks, tile, inner = self._chunks, self._tile, self._inner
        speculable = all(self._is_speculable(step, registers) for body in bodies.values() for step in body)
        complete, checked, unchecked = chunks.is_full, [], []
        for instance, body in bodies.items():
            active = users[instance] if speculable else tile.at_point.visible([instance.points])
            complete &= chunks.is_complete(instance, active)
            scanner = chunks.at_iteration.knowing(given=active if speculable and active.n_basic_set() == 1 else None)
            unchecked += when(TRUE if speculable else tile.at_point.guard([instance.points])[0], body)
            checked += when(scanner.guard([instance.points])[0], body)
        bind = Let(chunks.bounds.index, CHUNK + inner)
        together = min(_UNROLLED_POINTS // tile.shape.slots, 16) if speculable and self._light else 1
        whole = in_groups(tile.space, inner, tile.shape.depth, together, [bind, *tile.each_point(unchecked)])
        partial = rolled(inner, 0, chunks.length, [bind, *tile.each_point(checked)])
        return [If(complete, (whole,), (partial,))]

    def _is_speculable(self, step: Step, registers: Sequence[str]) -> bool:
        """Whether a point outside the kernel's domain may run the step too, since it touches no global memory."""
        space = self._tile.space
        if isinstance(step, Load) and (step.array in space.memories or space.is_on_stack(step.array)):
            return True
        return isinstance(step, Store) and step.array in registers
