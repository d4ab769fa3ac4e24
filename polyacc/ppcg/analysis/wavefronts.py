"""Hand a wavefront to a mapping that tiles it, and find the bulk of a dynamic program, which needs no order."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import islpy as isl

from ...abi.settings import Settings
from ...scop.affine import Affine, as_parameters, both, dimensions, point_index
from ...scop.budget import TooIntricate, operation_limit
from ...scop.dependences import Dependence, union
from ...scop.effects import written
from ...scop.expr import Expr, index
from ...scop.names import SourceIndex
from ...scop.reductions import without
from ..scheduling.bands import Band, find_band, is_skewed
from ..scheduling.schedule import Node, Ordered, Parallel, Placed, Schedule, Sequential
from .loop_bounds import Scanner
from .nesting import Body, Nest, body_of, instances, nests_in, points_of

_SHORT = 64
"""The most iterations of a loop that a point of a tile runs by itself."""
_LEAST_SIDE = 8
_MOST_PIECES = 4
_MOST_OPERATIONS = 1_500_000


@dataclass(frozen=True, eq=False)
class Wavefront(Ordered):
    """The points are the iterations of the band's loops."""

    band: Band
    has_bulk: bool = False
    """Whether a point has long loops, all of which are reductions that can be split."""

    def keeps(self, dependence: Dependence) -> bool:
        return super().keeps(dependence) and self.band.is_forward(dependence)

    @property
    def point(self) -> list[Expr]:
        return [point_index(k) for k in range(self.band.rank)]

    @property
    def tile(self) -> list[Expr]:
        """The coordinates of the point's tile."""
        return [index(f"t{k}") for k in range(self.band.rank)]

    def in_tile(self, affine: Affine, sizes: Sequence[int]) -> isl.Set:
        coordinates = self.band.coordinates([name.value for name in self.point])
        sides = zip(coordinates, sizes, self.tile, strict=True)
        return affine.where(both(*(f"0 <= {value} - {size}*{tile} < {size}" for value, size, tile in sides)))


@dataclass(frozen=True, eq=False)
class Split:
    """A point's long reduction, cut where it begins to need the point's own tile."""

    nest: Nest
    bulk: Nest
    near: tuple[Nest, ...]


def bulk_tile(settings: Settings) -> list[int]:
    """The sizes of a tile of a wavefront that has a bulk."""
    return [max(min(side or _SHORT // 2, _SHORT), _LEAST_SIDE) for side in (settings.cta_m, settings.cta_n)]


def kernel_body(schedule: Schedule, kernel: Parallel) -> Body:
    if isinstance(kernel, Ordered):
        kept = set(kernel.kept)
        schedule = replace(schedule, dependences=tuple(d for d in schedule.dependences if d not in kept))
    return body_of(schedule, kernel)


def tile_wavefronts(schedule: Schedule) -> Schedule:
    """Replace each host loop over diagonals of points by a `Wavefront`."""
    return replace(schedule, nodes=tuple(_tiled(schedule, node, 0) for node in schedule.nodes))


def _tiled(schedule: Schedule, node: Node, depth: int) -> Node:
    if not isinstance(node, Sequential):
        return node
    with suppress(TooIntricate), operation_limit(_MOST_OPERATIONS):
        if (depth or not node.until) and (wavefront := _wavefront(schedule, node, depth)):
            return wavefront
    return Sequential(tuple(_tiled(schedule, inner, depth + 1) for inner in node.body))


def _wavefront(schedule: Schedule, loop: Sequential, depth: int) -> Wavefront | None:
    if not (band := find_band(schedule, loop, depth)):
        return None
    members = tuple(Placed.as_written(statement, depth, band.loops) for statement in band.statements)
    kernel = Wavefront(members, band.relaxed_from, band.kept, band)
    body, affine = kernel_body(schedule, kernel), Affine(parameters=schedule.scop.parameters)
    if not (nests := long_nests(body, affine)):
        return kernel if is_skewed(loop, depth) else None
    if band.rank > 2 or body.shared or band.has_parallel_planes or not all(_is_pure(body, nest) for nest in nests):
        return None
    sizes = [_SHORT // 2] * band.rank
    names = *map(index, body.time), *kernel.point, *kernel.tile
    inside = Scanner.outermost(affine).knowing(*names, given=kernel.in_tile(affine, sizes))
    near = [piece for nest in nests for piece in split(kernel, nest, inside, sizes).near]
    if len(near) > _MOST_PIECES or any(_is_long(piece.name, points_of([piece]), inside) for piece in near):
        return None
    return replace(kernel, has_bulk=True)


def _is_long(name: str, points: Sequence[isl.Set], scanner: Scanner) -> bool:
    count = scanner.range(name, points)[0].count
    return count is None or count > _SHORT


def long_nests(body: Body, affine: Affine) -> list[Nest]:
    at_point = Scanner.outermost(affine).knowing(*map(index, (*body.time, *body.axes)))
    return [nest for nest in nests_in(body.parts) if _is_long(nest.name, points_of([nest]), at_point)]


def _is_pure(body: Body, nest: Nest) -> bool:
    """Whether a point's loop does nothing but reduce, and needs nothing from the rest of the point."""
    members = list(instances([nest]))
    if nest not in body.parts or nest.kind != "reduction" or list(nest.parts) != members:
        return False
    own = ([moved for r, moved in member.reductions.items() if r in nest.reductions] for member in members)
    if any(written(without(member.body, apart)) for member, apart in zip(members, own, strict=True)):
        return False
    statements = {member.statement for member in members}
    return all(d.second.reduction in nest.reductions for d in body.dependences if d.sink in statements)


def split(kernel: Wavefront, nest: Nest, scanner: Scanner, sizes: Sequence[int]) -> Split:
    """`scanner` is at a point of a tile.

    for k in range(i, j): use(m[i, k], m[k + 1, j])   ->   the k near i;  the k near j;  the bulk between them
    """
    tiles, band = kernel.tile, kernel.band
    sides = both(*(f"{c} >= {size}*{t}" for c, size, t in zip(band.coordinates(), sizes, tiles, strict=True)))
    waiting = [scanner.affine.where("false")]
    for member in instances([nest]):
        for d in (d for d in band.kept if d.sink is member.statement and d.second.reduction not in nest.reductions):
            space = f"[{', '.join(map(str, tiles))}] -> {{ {d.source.name}[{dimensions(d.source.depth)}] : {sides} }}"
            sinks = isl.Set(space).apply(d.relation)
            waiting.append(as_parameters(sinks, SourceIndex.first(d.sink.depth)).intersect(member.points))
    whole = scanner.visible(points_of([nest]), nest.name).intersect(scanner.context)
    ready = _pieces(whole.subtract(scanner.visible(waiting, nest.name)))
    bulk = union([waiting[0], *(piece for piece in ready if _is_long(nest.name, [piece], scanner))])

    def part(points: isl.Set) -> Nest:
        members = (replace(member, points=member.points.intersect(points)) for member in instances([nest]))
        return replace(nest, parts=tuple(member for member in members if not member.points.is_empty()))

    return Split(nest, part(bulk), tuple(map(part, _pieces(whole.subtract(bulk)))))


def _pieces(points: isl.Set) -> list[isl.Set]:
    return [piece.to_set() for piece in points.coalesce().make_disjoint().get_basic_sets()]
