"""Give a wavefront to a mapping that tiles it, and take the bulk of a dynamic program out of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..scop.affine import Affine
from .bands import Band, find_band, is_skewed
from .nesting import Body, body_of, nests_in, points_of
from .scan import Scanner
from .schedule import Node, Parallel, Placed, Sequential
from .scheduler import Schedule

_SHORT = 64
"""The most iterations of a loop that a point of a tile runs by itself."""


@dataclass(frozen=True, eq=False)
class Wavefront(Parallel):
    """The points are the iterations of the band's loops. They are not independent: the mapping has to order them."""

    band: Band


def kernel_body(schedule: Schedule, kernel: Parallel) -> Body:
    if isinstance(kernel, Wavefront):
        kept = set(kernel.band.kept)
        schedule = replace(schedule, dependences=tuple(d for d in schedule.dependences if d not in kept))
    return body_of(schedule, kernel)


def tile_wavefronts(schedule: Schedule) -> Schedule:
    """Replace each host loop over diagonals of points by a `Wavefront`."""
    if not schedule.config.everywhere.wavefronts:
        return schedule
    return replace(schedule, nodes=_tiled(schedule, schedule.nodes, 0))


def _tiled(schedule: Schedule, nodes: Sequence[Node], depth: int) -> tuple[Node, ...]:
    return tuple(
        _wavefront(schedule, node, depth) or Sequential(_tiled(schedule, node.body, depth + 1))
        if isinstance(node, Sequential)
        else node
        for node in nodes
    )


def _wavefront(schedule: Schedule, loop: Sequential, depth: int) -> Wavefront | None:
    if not is_skewed(loop, depth) or not (band := find_band(schedule, loop, depth)):
        return None
    kernel = Wavefront(tuple(Placed.as_written(s, depth, band.loops) for s in band.statements), band.relaxed_from, band)
    scanner = Scanner.outermost(Affine(parameters=schedule.scop.parameters))
    counts = (
        scanner.range(nest.name, points_of([nest]))[0].count for nest in nests_in(kernel_body(schedule, kernel).parts)
    )
    return kernel if all(count and count <= _SHORT for count in counts) else None
