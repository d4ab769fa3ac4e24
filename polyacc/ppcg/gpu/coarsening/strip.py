"""The points of one warp, and how they are dealt out to its lanes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ....scop.expr import Expr, const, index, minimum
from ...analysis.loop_bounds import Range, Scanner
from ...analysis.nesting import Nest, points_of
from ...mapping.accumulators import WARP
from ...mapping.launch import Launch
from ...plan.nodes import THREAD, Let, Step, WarpBarrier, load, store, unrolled

WARPS = 4
"""In a block. They never wait for one another, and share only the cache."""
LANE, WARP_NUMBER = THREAD[0] & const(WARP - 1), THREAD[0] // WARP
FIRST, SLOT = index("t0"), index("t1")
"""The first point of the strip, and the number of a point among those of its thread."""


@dataclass(frozen=True)
class Strip:
    launch: Launch
    axis: Range
    slots: int
    """The points of a thread."""
    in_runs: bool = False
    """Whether those are neighbours, as a window needs. If not, those of neighbouring lanes are, which coalesces."""

    @property
    def width(self) -> int:
        return WARP * self.slots

    @property
    def offset(self) -> Expr:
        return LANE * self.slots + SLOT if self.in_runs else SLOT * WARP + LANE

    @property
    def last(self) -> Expr:
        return minimum(FIRST + self.width, self.axis.stop) - 1

    @property
    def exists(self) -> Expr:
        return self.axis.index < self.axis.stop

    @property
    def scanner(self) -> Scanner:
        """The place where the warp has its strip."""
        others = [name for name in self.launch.body.axes if name != self.axis.index.value]
        return self.launch.inside(others).knowing(FIRST)

    def at_point(self, scanner: Scanner) -> Scanner:
        """From a place of the whole warp to that of a point that exists."""
        return scanner.knowing(self.axis.index, given=self.launch.inside(self.launch.body.axes).context)

    def range(self, nest: Nest, scanner: Scanner) -> tuple[Range, Scanner]:
        """The iterations that any of the points has, and the place inside."""
        within = scanner.affine.satisfying(self.axis.index >= FIRST, self.axis.index < FIRST + self.width)
        return scanner.range(nest.name, [points.intersect(within) for points in points_of([nest])])

    def each_slot(self, steps: Iterable[Step]) -> list[Step]:
        """Also for the points past the end of the axis."""
        body = list(steps)
        return [unrolled(SLOT, self.slots, [Let(self.axis.index, FIRST + self.offset), *body])] if body else []

    def handing_to(self, other: Strip, registers: Sequence[str]) -> list[Step]:
        """Move the points' `registers` to the lanes that have those points in the `other` order."""
        if self.in_runs == other.in_runs:
            return []
        space, steps = self.launch.space, list[Step]([WarpBarrier()])
        for name in registers:
            value = space.var(space.memories[name].type if name in space.memories else space.type_of(name))
            shared, start = space.scratch(0, value.type, WARPS * self.width), WARP_NUMBER * self.width
            giving = self.each_slot([load(name, SLOT, value), store(shared, start + self.offset, value)])
            taking = self.each_slot([load(shared, start + other.offset, value), store(name, SLOT, value)])
            steps += [*giving, WarpBarrier(), *taking, WarpBarrier()]
        return steps
