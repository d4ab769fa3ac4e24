"""How the points of a tile are dealt out to the threads of a block."""

from __future__ import annotations

from dataclasses import dataclass

from ....scop.expr import FLOATS, ZERO, Expr
from ...plan.nodes import THREAD
from ...plan.tensor_cores import Instruction


@dataclass(frozen=True)
class Shape:
    """`threads` (x, y), each with `points` (x, y) that lie in runs of `run`, so that it can load them as vectors."""

    threads: tuple[int, int]
    points: tuple[int, int]
    depth: int = 1
    """How many iterations of the loop are staged at a time."""
    stages: int = 1
    run: int = 1
    interleaved: bool = False
    """Whether its columns form no runs, so that neighbouring threads store neighbouring cells."""

    @property
    def tile(self) -> tuple[int, int]:
        return self.threads[0] * self.points[0], self.threads[1] * self.points[1]

    @property
    def size(self) -> int:
        return self.threads[0] * self.threads[1]

    @property
    def slots(self) -> int:
        return self.points[0] * self.points[1]

    def offsets(self, column: Expr, row: Expr) -> tuple[Expr, Expr]:
        """Where in the tile one of the thread's points lies.

        With runs, four neighbouring threads form a square. Shared memory serves vectors twice as fast if they pair up.
        """
        pair, wide = 2 if self.run > 1 and self.threads[1] > 1 else 1, self.threads[0]
        places = THREAD[0] // pair % wide, THREAD[0] // (pair * wide) * pair + THREAD[0] % pair
        x = column * wide + places[0] if self.interleaved else self._in_runs(column, places[0], 0)
        return x, self._in_runs(row, places[1], 1)

    def _in_runs(self, point: Expr, place: Expr, axis: int) -> Expr:
        run = min(self.run, self.points[axis])
        return (point // run * self.threads[axis] + place) * run + point % run

    def gathered(self, x: Expr) -> Expr:
        """A place for each x, such that a thread's columns lie in runs there."""
        return self._in_runs(x // self.threads[0], x % self.threads[0], 0) if self.interleaved else x

    def scattered(self, place: Expr) -> Expr:
        """The x that is gathered at a place."""
        run, wide = min(self.run, self.points[0]), self.threads[0]
        return (place // (run * wide) * run + place % run) * wide + place // run % wide if self.interleaved else place

    def first_read(self) -> tuple[Expr, Expr, Expr]:
        """The x, the y and the iteration of the operands that the thread reads first."""
        return *self.offsets(ZERO, ZERO), ZERO


@dataclass(frozen=True, kw_only=True)
class MatrixShape(Shape):
    """The layout of the tensor cores' sums. A warp is 4 x 8 threads, and has 2 x 1 points of each block of 8 x 8."""

    instruction: Instruction

    @property
    def blocks(self) -> tuple[int, int]:
        return self.points[0] // 2, self.points[1]

    def _block(self, column: Expr, row: Expr) -> tuple[Expr, Expr]:
        warp, across = THREAD[0] // 32, self.threads[0] // 4
        return (warp % across * self.blocks[0] + column) * 8, (warp // across * self.blocks[1] + row) * 8

    def _shuffled(self, column: Expr) -> Expr:
        """Four lanes that hold every other column of a block get neighbouring doubles, which are one sector."""
        return column // 2 + column % 2 * 4 if self.instruction.format == "f64" else column

    def offsets(self, column: Expr, row: Expr) -> tuple[Expr, Expr]:
        x, y = self._block(column // 2, row)
        return x + self._shuffled(THREAD[0] % 4 * 2 + column % 2), y + THREAD[0] % 32 // 4

    def fragment(self, block: Expr, part: Expr) -> tuple[Expr, Expr, Expr]:
        """The x of one of a thread's right factors, the y of a left one, and the iteration of both.

        Which lane has which iterations does not matter to a sum. Neighbouring lanes take neighbouring words.
        """
        (x, y), group = self.corner(block), THREAD[0] % 32 // 4
        run = 1 if self.instruction.factor_type in FLOATS else self.instruction.packed
        return x + self._shuffled(group), y + group, (part // run * 4 + THREAD[0] % 4) * run + part % run

    def corner(self, block: Expr) -> tuple[Expr, Expr]:
        """The first x of one of the warp's blocks of columns, and the first y of one of its blocks of rows."""
        return self._block(block, block)

    def first_read(self) -> tuple[Expr, Expr, Expr]:
        return self.fragment(ZERO, ZERO)
