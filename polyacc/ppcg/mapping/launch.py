"""A kernel of a schedule, as the mapping for a target receives it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import islpy as isl

from ...scop.expr import Expr, index, select
from ..analysis.loop_bounds import Range, Scanner
from ..analysis.nesting import Body, Instance, Nest, instances, points_of
from .workspace import Workspace


@dataclass(frozen=True)
class Launch:
    """One kernel."""

    body: Body
    space: Workspace
    scanner: Scanner
    """On the host, where the launch is known to have work."""
    axes: dict[str, Range]
    """The bounding box of its points."""
    line: int
    alternative: Callable[[], Launch]
    """The same work under the next name, for a kernel that runs instead of this one at some sizes."""

    @property
    def members(self) -> list[Instance]:
        return list(instances(self.body.parts))

    @property
    def points(self) -> list[isl.Set]:
        return points_of(self.body.parts)

    @property
    def largest_extents(self) -> list[Expr]:
        """Those of the box around all the launches in the host's loops. Memory is sized before these begin."""
        host = Scanner.outermost(self.scanner.affine)
        boxes = (host.range(name, self.points)[0] for name in self.axes)
        return [select(box.guard, box.extent, 0) for box in boxes]

    def inside(self, names: Sequence[str]) -> Scanner:
        """The place where the axes `names` have values within the box."""
        boxes = (self.scanner.range(name, self.points)[1] for name in names)
        return reduce(lambda a, b: a.knowing(*map(index, b.names), given=b.context), boxes, self.scanner)

    def span(self, nest: Nest) -> Range:
        """The values that a loop takes at any point."""
        return nest.range(self.scanner)[0]
