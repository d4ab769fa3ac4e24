"""How the points of a tile are dealt out to the threads of a block."""

from dataclasses import dataclass

from ...scop.expr import BYTES, Expr
from ..plan import THREAD

_VECTOR_BYTES = 16


@dataclass(frozen=True)
class Shape:
    """`threads` (x, y), each with `points` (x, y) that lie in runs of `run`, so that it can load them as vectors."""

    threads: tuple[int, int]
    points: tuple[int, int]
    depth: int = 1
    """How many iterations of the loop are staged at a time."""
    run: int = 1

    @property
    def tile(self) -> tuple[int, int]:
        return self.threads[0] * self.points[0], self.threads[1] * self.points[1]

    @property
    def size(self) -> int:
        return self.threads[0] * self.threads[1]

    def offsets(self, column: Expr, row: Expr) -> tuple[Expr, Expr]:
        """Where in the tile one of the thread's points lies."""
        across, down = THREAD[0] % self.threads[0], THREAD[0] // self.threads[0]
        x = (column // self.run * self.threads[0] + across) * self.run + column % self.run
        return x, (row // self.run * self.threads[1] + down) * self.run + row % self.run

    def pitch(self, length: int, type: str) -> int:
        """The padded length of a row in shared memory. It spreads a column over the banks and keeps vectors aligned."""
        return length + (_VECTOR_BYTES // BYTES[type] if self.run > 1 else 1)

    @property
    def follows_memory(self) -> bool:
        """Whether an operand may keep its order in shared memory. Otherwise the loop's index is the slow one."""
        return False


@dataclass(frozen=True)
class MatrixShape(Shape):
    """The layout of the tensor cores' accumulators: four warps, each with 32 x 32 points."""

    threads: tuple[int, int] = (8, 16)
    points: tuple[int, int] = (8, 4)

    def _corner(self) -> tuple[Expr, Expr]:
        warp = THREAD[0] // 32
        return warp % 2 * 32, warp // 2 * 32

    def offsets(self, column: Expr, row: Expr) -> tuple[Expr, Expr]:
        x, y = self._corner()
        return x + column // 2 * 8 + THREAD[0] % 4 * 2 + column % 2, y + row * 8 + THREAD[0] % 32 // 4

    def fragment(self, number: Expr) -> tuple[Expr, Expr, Expr]:
        """The x of a thread's right factor, the y of its left factor, and the iteration among four of both."""
        (x, y), group = self._corner(), THREAD[0] % 32 // 4
        return x + number * 8 + group, y + number * 8 + group, THREAD[0] % 4

    def pitch(self, length: int, type: str) -> int:
        return length + 4

    @property
    def follows_memory(self) -> bool:
        return True


def run_for(type: str) -> int:
    return min(_VECTOR_BYTES // BYTES[type], 4)
