"""Split reductions: several blocks for each point, where the points are too few to fill the GPU.

    launch(for k: s += f(k); use(s))   ->   launch(for k in slice: part[slice] += f(k)); launch(s += sum(part); use(s))

Both launches are of one kernel. The slices are combined in a fixed order, so results repeat.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ...scop.affine import host_index
from ...scop.expr import FALSE, Expr, as_number, const, maximum, minimum, select
from ..analysis.nesting import Body, Nest, instances
from ..mapping.accumulators import Accumulator
from ..plan.nodes import BLOCK, If, Kernel, Step, for_range

_MOST_PARTIALS = 1 << 18
_PHASE = host_index(90)


def is_divisible(body: Body, shared: Sequence[Nest]) -> bool:
    """Whether the shared loops can run before all the rest, which they meet only in the cells that they reduce into."""
    if not body.axes or not all(nest in body.parts and nest.kind == "reduction" for nest in shared):
        return False
    for nest in shared:
        inside = {instance.statement for instance in instances([nest])}
        incoming = (d for d in body.dependences if d.sink in inside and d.source not in inside)
        if any(d.second.reduction not in nest.reductions for d in incoming):
            return False
    return True


@dataclass(frozen=True)
class SplitReduction:
    count: Expr
    points: Expr
    point: Expr
    """The number of the team's own."""
    room: Expr
    """For partial results."""
    given: Expr = FALSE
    """When an earlier kernel has left the partial results."""
    partials: dict[Accumulator, list[str]] = field(default_factory=dict)

    @staticmethod
    def up_to(wanted: Expr, points: Expr, point: Expr) -> SplitReduction:
        """Memory is allotted before any launch, when sizes that vary with a host loop are not yet known."""
        count = maximum(minimum(wanted, const(_MOST_PARTIALS) // maximum(points, 1)), 1)
        room = select(count > 1, maximum(count * points, 0), 0)
        return SplitReduction(count, points, point, const(_MOST_PARTIALS) if room.free else room)

    def from_elsewhere(self, condition: Expr, count: Expr, room: Expr) -> SplitReduction:
        return replace(self, count=select(condition, count, self.count), room=maximum(self.room, room), given=condition)

    @property
    def starts(self) -> Expr:
        return _PHASE.equals(0)

    @property
    def finishes(self) -> Expr:
        return _PHASE.equals(1) | self.count.equals(1)

    @property
    def blocks(self) -> Expr:
        """For each group of points."""
        return select(self.starts, self.count, 1)

    def launches(self, kernel: Kernel) -> Step:
        return for_range(_PHASE, as_number(self.given), as_number(self.count > 1) + 1, [kernel])

    def share(self, lane: Expr, lanes: Expr) -> tuple[Expr, Expr]:
        """The first iteration of a lane, and the distance to its next."""
        return BLOCK[1] * lanes + lane, lanes * self.count

    def instead_of(
        self, work: Sequence[Step], accumulators: Sequence[Accumulator], lane: Expr, lanes: Expr
    ) -> list[Step]:
        """The second launch takes up the results of the first."""
        number, absorbing = accumulators[0].space.index(), []
        for accumulator in accumulators:
            absorbing += accumulator.absorb(self._partials(accumulator), number * self.points + self.point)
        return [If(self.starts, tuple(work), (for_range(number, lane, self.count, absorbing, lanes),))]

    def commit(self, accumulator: Accumulator) -> list[Step]:
        saving = accumulator.save(self._partials(accumulator), BLOCK[1] * self.points + self.point)
        return [If(self.finishes, tuple(accumulator.commit()), tuple(saving))]

    def _partials(self, accumulator: Accumulator) -> list[str]:
        if accumulator not in self.partials:
            self.partials[accumulator] = accumulator.global_memories(self.room)
        return self.partials[accumulator]
