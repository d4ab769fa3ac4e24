"""Strip-mine a loop into stretches that grow, so that little is done past the point where it may stop.

    launch(for i: search)   ->   for first, stop in stretches: if nothing is found: launch(for i in that: search)

The work past a hit is then at most a fixed part of that before it, and the number of launches is logarithmic.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import islpy as isl

from ...scop.affine import Affine, host_index
from ...scop.dependences import union
from ...scop.expr import FALSE, Expr, ceil_div, const, make, maximum, minimum, power_of_two
from ...scop.model import Scop, Statement
from ..analysis.nesting import Body, Instance, map_instances
from ..plan.nodes import Let, Loop, Step, rolled, when

_NUMBER, FIRST, STOP = map(host_index, (90, 91, 92))


def within_stretch(body: Body, affine: Affine) -> Body:
    def clipped(member: Instance) -> Instance:
        inside = affine.satisfying(member.indices[0] >= FIRST, member.indices[0] < STOP)
        return replace(member, points=member.points.intersect(inside))

    return replace(body, parts=tuple(map_instances(part, clipped) for part in body.parts))


@dataclass(frozen=True)
class Stretches:
    """A target's way of cutting."""

    least: int
    """The unit of length, in instances. A stretch ends after `(equal + k) * 2 ** (doublings * m) - equal` of them."""
    equal: int
    """So many stretches have one length."""
    doublings: int
    """Of the length, after those."""

    def loop(self, scop: Scop, nest: Sequence[Statement], steps: Sequence[Step]) -> tuple[Expr, Loop]:
        """When the nest runs, and its loop. `steps` run the iterations from `FIRST` up to `STOP`."""
        from_isl = scop.from_isl
        outer = union(s.domain.project_out(isl.dim_type.set, 1, s.depth - 1).reset_tuple_id() for s in nest)
        (start, last), unit = from_isl.bounds(outer, 0), const(self.least)
        deepest = max(nest, key=lambda statement: statement.depth)
        for low, high in (from_isl.bounds(deepest.domain, k) for k in range(1, deepest.depth)):
            unit = ceil_div(unit, maximum(high - low + 1, 1))

        def boundary(number: Expr) -> Expr:
            growth = power_of_two(number // self.equal * self.doublings)
            return minimum(start + ((number % self.equal + self.equal) * growth - self.equal) * unit, last + 1)

        digits = const(64) - make("call", "i64", (last - start) // (unit * self.equal) + 1, FALSE, value="ctlz")
        body = [Let(FIRST, boundary(_NUMBER)), Let(STOP, boundary(_NUMBER + 1)), *when(FIRST < STOP, steps)]
        return from_isl.condition(outer), rolled(_NUMBER, 0, ceil_div(digits, self.doublings) * self.equal, body)
