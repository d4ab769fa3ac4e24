"""The diagonals of a tiled band: those of its tiles, for the host, and those of one tile's points, for a block."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

import islpy as isl

from ...scop.affine import host_index
from ...scop.expr import Expr, all_of, const, dot, index, maximum, minimum, total
from ..analysis.loop_bounds import Range, Scanner, along, project
from ..analysis.wavefronts import Wavefront
from ..plan.nodes import Barrier, Let, Pause, Step, for_range, rolled, when
from .geometry import count_of, unflatten
from .launch import Launch

_ROWS = 2048
"""Of tiles. So many keep a GPU full, and the ramps at the ends of a strip are then short beside it."""
_FEW_BOUNDS = 4
"""Two at each end, as a band of two loops has."""


def _tile_range(scanner: Scanner, tile: Expr, tiles: isl.Set) -> Range:
    """From the greatest lower to the least upper bound, if the set is convex and has many of them.

    `Scanner.range` would tell apart the cases in which each bound wins, which takes a second for a dozen.
    """
    kind, parts = isl.dim_type.set, along(tiles, tile.value).get_basic_sets()
    limits = [each for part in parts for each in part.get_constraints() if each.involves_dims(kind, 0, 1)]
    if len(parts) != 1 or len(limits) <= _FEW_BOUNDS or any(each.is_equality() for each in limits):
        return scanner.range(tile.value, [tiles])[0]
    lower, upper = list[Expr](), list[Expr]()
    for each in limits:
        bound = each.get_bound(kind, 0).project_domain_on_params()
        side, rounded = (lower, bound.ceil()) if each.is_lower_bound(kind, 0) else (upper, bound.floor())
        side.append(scanner.from_isl.value(isl.PwAff.from_aff(rounded)))
    return Range(tile, scanner.guard([tiles])[0], reduce(maximum, lower), reduce(minimum, upper) + 1, None)


class Diagonals:
    def __init__(self, launch: Launch, kernel: Wavefront, sizes: Sequence[int], rows: int = _ROWS) -> None:
        """If the first coordinate is the source's outermost index, the wavefront starts afresh after so many `rows`."""
        self.sizes = sizes
        self._launch, self._band = launch, kernel.band
        self._point, self._tile, self.within = kernel.point, kernel.tile, [index(f"u{k}") for k in range(kernel.rank)]
        self.origin = [tile * size for tile, size in zip(self._tile, sizes, strict=True)]
        self._wave, self._first, strip = (host_index(kernel.depth + k) for k in range(3))
        scanner, points = launch.scanner, launch.points
        self.in_tile = scanner.knowing(*self._point, *self._tile, given=kernel.in_tile(scanner.affine, sizes))
        tiles = self.in_tile.visible(points).remove_divs().intersect(self.in_tile.context)
        self._occupied = self._seen(tiles, *self._tile)
        """The tiles that have points, and perhaps a few that border on those."""
        numbered = self._occupied.intersect(scanner.affine.where(f"{self._wave} = {' + '.join(map(str, self._tile))}"))
        self._strips: Range | None = None
        outer = [self._wave]
        if not any(self._band.rows[0][1:]):
            # A strip lies around zero, where a reversed loop ends.
            within = f"0 <= {self._tile[0]} + {rows // 2} - {rows}*{strip} < {rows}"
            numbered = numbered.intersect(scanner.affine.where(within))
            self._strips, scanner = scanner.range(strip.value, [self._seen(numbered, strip)])
            outer.append(strip)
        self._waves, inside = scanner.range(self._wave.value, [self._seen(numbered, *outer)])
        self._axes = [_tile_range(inside, t, self._seen(numbered, *outer, t)) for t in self._tile[-2::-1]]

    def _seen(self, points: isl.Set, *indices: Expr) -> isl.Set:
        return project(points, self._launch.scanner.knowing(*indices).names).remove_divs()

    def launches(self, most: int, steps: Callable[[Expr], Step]) -> list[Step]:
        """The host's loops. `steps` are for a number of tiles of one diagonal, which is at most `most`."""
        count = count_of(self._axes)
        diagonal = for_range(self._first, 0, count, [steps(minimum(count - self._first, most))], most)
        any_tiles = all_of(axis.guard & (axis.extent > 0) for axis in self._axes)
        loop = self._waves.loop(when(any_tiles, [diagonal]))
        return self._strips.loop([Pause(), *loop]) if self._strips else loop

    def at_tile(self, number: Expr, steps: Sequence[Step]) -> list[Step]:
        return [
            *unflatten(self._first + number, self._axes),
            Let(self._tile[-1], self._wave - total(self._tile[:-1])),
            *when(self._launch.scanner.knowing(*self._tile).guard([self._occupied])[0], steps),
        ]

    def bind(self, number: Expr, rank: int) -> list[Step]:
        """The first `rank` coordinates within the tile, from a number that counts them with the last fastest."""
        steps: list[Step] = []
        for k in reversed(range(rank)):
            steps.append(Let(self.within[k], number % self.sizes[k]))
            number //= self.sizes[k]
        return steps

    def bind_point(self) -> list[Step]:
        coordinates = [origin + within for origin, within in zip(self.origin, self.within, strict=True)]
        return [Let(name, dot(coordinates, row)) for name, row in zip(self._point, self._band.inverse, strict=True)]

    def sweep(self, line: Expr, steps: Callable[[Expr], Sequence[Step]]) -> list[Step]:
        """A thread goes along a `line` of the tile, a point behind its neighbours. `steps` hear whether it has one."""
        number, (*across, last) = self._launch.space.index(), self.within
        body = [Let(last, number - total(across)), *self.bind_point(), *steps((last >= 0) & (last < self.sizes[-1]))]
        count = const(sum(self.sizes) - len(self.sizes) + 1)
        return [*self.bind(line, len(across)), rolled(number, 0, count, [*body, Barrier()])]
