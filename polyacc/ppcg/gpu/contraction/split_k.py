"""Split-K: share a contraction's loop among several blocks, where there are too few tiles to fill the GPU.

    launch: for k in all: accumulate; finish   ->   launch: for k in my slice: accumulate; save
                                                    launch: for each slice in order: absorb; finish

Both launches are of the one kernel. Nothing depends on which block runs when.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....abi.chip import Chip
from ....scop.affine import host_index
from ....scop.expr import ONE, Expr, ceil_div, const, make, maximum, minimum, power_of_two, select
from ...analysis.loop_bounds import Range
from ...mapping.accumulators import Accumulator
from ...mapping.geometry import log2_ceil
from ...plan.nodes import THREAD, If, Step, for_range, rolled, unrolled, when
from .shapes import MatrixShape
from .tile import SLOT, Tile

_PASS = host_index(98)
_MOST_BLOCKS, _MOST_BLOCKS_IN_LOOPS = 2048, 256
"""Bounds on the tiles of partial results. Within a host loop the memory is taken whether it is needed or not."""
_SHORTEST, _SHORTEST_FAST = 256, 2048
"""The iterations of a slice that outweigh a second launch, and the same on tensor cores below float64."""


class SplitK:
    """For `tiles` tiles, and loops of at most `length` iterations. The number of a block is `number`."""

    def __init__(self, tile: Tile, tiles: Expr, length: Expr | None, number: Expr, chip: Chip) -> None:
        """Without a length nothing is split."""
        self._tile, self._tiles, self._number = tile, tiles, number
        self.count = ONE if length is None else self._count(length, chip)
        self.first = _PASS.equals(0) if self.count is not ONE else const(1, "i1")
        self.blocks = select(self.first, tiles * self.count, tiles)
        self.tile_number = number if self.count is ONE else make("urem", "i64", number, tiles)

    def _count(self, length: Expr, chip: Chip) -> Expr:
        shape, given = self._tile.shape, self._tile.space.settings.split_k_slices
        varies = bool(self._tiles.free | length.free)
        if given == 1 or (varies and not given):
            return ONE
        if given:
            most = const(_MOST_BLOCKS_IN_LOOPS if varies else _MOST_BLOCKS) // self._tiles
            return maximum(minimum(minimum(most, given), ceil_div(length, shape.depth)), 1)
        fast = isinstance(shape, MatrixShape) and shape.instruction.format != "f64"
        filling = const(2 * chip.multiprocessors) // self._tiles
        # One block absorbs the slices in turn, so their number stays near the root of the work.
        balanced = power_of_two(log2_ceil(length // 16, 20) // 2)
        worthwhile = minimum(length // (_SHORTEST_FAST if fast else _SHORTEST), balanced)
        return select(filling >= 4, maximum(minimum(filling, worthwhile), 1), 1)

    def part_of(self, bounds: Range) -> tuple[Expr, Expr]:
        """The block's first iteration and the one after its last. Only the last slice ends within a chunk."""
        if self.count is ONE:
            return bounds.start, bounds.stop
        depth = self._tile.shape.depth
        chunks = make("udiv", "i64", maximum(ceil_div(bounds.extent, depth) + self.count - 1, 0), self.count)
        length = maximum(chunks * depth, depth)
        start = bounds.start + make("udiv", "i64", self._number, self._tiles) * length
        return start, minimum(start + length, bounds.stop)

    def finishing(self, accumulators: Sequence[Accumulator], finish: Sequence[Step]) -> list[Step]:
        """What follows the loops, given the steps that need the complete results."""
        if self.count is ONE:
            return list(finish)
        shape, other = self._tile.shape, self._tile.space.index()

        def place(block: Expr) -> Expr:
            return (block * shape.slots + SLOT) * shape.size + THREAD[0]

        save: list[Step] = []
        absorb: list[Step] = []
        for accumulator in accumulators:
            memories = accumulator.global_memories(self._room)
            save += accumulator.save(memories, place(self._number))
            absorb += accumulator.absorb(memories, place(other))
        each_slot = (unrolled(SLOT, shape.slots, absorb),)
        gather = rolled(other, self._number, self._tiles * self.count, each_slot, self._tiles)
        rest = (*when(~self.first, [gather]), *finish)
        return [If(self.first & (self.count > 1), (unrolled(SLOT, shape.slots, save),), rest)]

    @property
    def _room(self) -> Expr:
        shape, count = self._tile.shape, self.count
        blocks = const(_MOST_BLOCKS_IN_LOOPS) if count.free else select(count > 1, self._tiles * count, 0)
        return maximum(blocks, 0) * (shape.slots * shape.size)

    def launches(self, step: Step) -> Step:
        return step if self.count is ONE else for_range(_PASS, 0, minimum(self.count, 2), [step])
