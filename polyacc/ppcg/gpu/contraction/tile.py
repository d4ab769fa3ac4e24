"""The tile of points that a block has: its coordinates, and what is known about them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import islpy as isl

from ....scop.expr import ZERO, Expr, index
from ...analysis.loop_bounds import Range, Scanner
from ...analysis.nesting import Part, points_of
from ...mapping.geometry import by_contiguity
from ...mapping.launch import Launch
from ...mapping.workspace import Workspace
from ...plan.nodes import Let, Step, rolled, unrolled
from .shapes import Shape

SLOT, ROW, COLUMN, X, Y, CHUNK = map(index, ("s0", "s1", "s2", "x0", "y0", "z0"))
"""A thread's point by number, row and column; the first x and y of the tile; and the first iteration of a chunk."""


@dataclass(frozen=True)
class Side:
    """The range of one index that a tile covers."""

    origin: Expr
    length: int


class Tile:
    def __init__(self, launch: Launch, x: Range, y: Range, shape: Shape) -> None:
        self.launch, self.space, self.affine = launch, launch.space, launch.scanner.affine
        self.x, self.y, self.shape = x, y, shape
        self.others = [axis for axis in by_contiguity(launch) if axis not in (x, y)]
        self.sides = {x.index: Side(X, shape.tile[0]), y.index: Side(Y, shape.tile[1])}
        self.offsets = dict(zip(self.sides, shape.offsets(COLUMN, ROW), strict=True))
        self.points = self.box(x.index, self.sides[x.index]).intersect(self.box(y.index, self.sides[y.index]))
        self.outer = launch.inside([axis.index.value for axis in self.others])
        self.at_corner = starting(starting(self.outer, x, X), y, Y)
        self.at_point = starting(starting(self.outer, x, x.index), y, y.index)

    def box(self, name: Expr, side: Side) -> isl.Set:
        return self.affine.satisfying(name >= side.origin, name < side.origin + side.length)

    def within(self, parts: Sequence[Part]) -> list[isl.Set]:
        return [points.intersect(self.points) for points in points_of(parts)]

    def each_point(self, steps: Sequence[Step], first_row: Expr = ZERO, rows: int | None = None) -> list[Step]:
        """The steps for each point of the thread, or for those in some of its rows."""
        columns, row = self.shape.points[0], self.space.index()
        bind = [Let(ROW, first_row + row), Let(SLOT, ROW * columns + COLUMN)]
        bind += [Let(name, side.origin + self.offsets[name]) for name, side in self.sides.items()]
        inner = unrolled(COLUMN, columns, [*bind, *steps])
        return [unrolled(row, rows or self.shape.points[1], [inner])] if steps else []


def starting(scanner: Scanner, bounds: Range, name: Expr) -> Scanner:
    """The place where `name` has a value, which may be past the end of `bounds` but not before their start."""
    simple = bounds.start.op == "const"
    return scanner.knowing(name, given=scanner.affine.where(f"{name} >= {bounds.start}") if simple else None)


def in_groups(space: Workspace, name: Expr, count: int, together: int, steps: Sequence[Step]) -> Step:
    """A loop over a power of two of iterations, of which `together` are unrolled."""
    if together >= count:
        return unrolled(name, count, steps)
    group, part = space.index(), space.index()
    run = unrolled(part, together, [Let(name, group * together + part), *steps])
    return rolled(group, 0, count // together, [run])
