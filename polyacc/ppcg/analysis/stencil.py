"""A time loop as a stencil: sweeps that each read a fixed neighbourhood of the cell that they write."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import islpy as isl

from ...scop.effects import Load, Store, accesses
from ...scop.model import Access, Scop
from ..scheduling.schedule import Placed, Schedule, Sequential, loops_of
from .nesting import Instance, instance_of

Offset = tuple[int, ...]
Margins = tuple[tuple[int, int], ...]
"""For each axis, a number of cells at its start and at its end."""


@dataclass(frozen=True, eq=False)
class Sweep:
    instance: Instance
    """With the cell that it writes as the point `p0, p1, ...`."""
    offsets: dict[Load | Store, Offset]
    """From that cell, for each access to a changing array."""

    @property
    def written(self) -> set[str]:
        return {access.array for access in self.offsets if isinstance(access, Store)}


@dataclass(frozen=True, eq=False)
class Stencil:
    rank: int
    sweeps: tuple[Sweep, ...]
    arrays: tuple[str, ...]
    """Those that change."""

    def margins(self, steps: int) -> Margins:
        """How far into a tile the lack of its surroundings has spread after `steps` time steps."""
        spoilt = {array: [(0, 0)] * self.rank for array in self.arrays}
        for sweep in self.sweeps * steps:
            reads = [
                [(low - shift, high + shift) for (low, high), shift in zip(spoilt[access.array], offset, strict=True)]
                for access, offset in sweep.offsets.items()
            ]
            for array in sweep.written:
                spoilt[array] = list(_widest(reads))
        return _widest(list(spoilt.values()))


def _widest(margins: Sequence[Sequence[tuple[int, int]]]) -> Margins:
    return tuple((max(low for low, _ in axis), max(high for _, high in axis)) for axis in zip(*margins, strict=True))


def as_stencil(schedule: Schedule, loop: Sequential) -> Stencil | None:
    """None unless each statement is plain arithmetic on neighbouring cells, which can be repeated harmlessly."""
    scop, members = schedule.scop, schedule.as_sweeps(loop) or []
    arrays = tuple(dict.fromkeys(a.array for member in members for a in member.statement.accesses if a.writes))
    ranks = {len(scop.arrays[name].extents) for name in arrays}
    if len(ranks) != 1 or 0 in ranks or any(scop.arrays[name].scope > 1 for name in arrays):
        return None
    if not all(member.time.is_subset(loops_of(member.statement, [0])) for member in members):
        return None
    sweeps = [_sweep(scop, member, arrays) for member in members]
    return Stencil(ranks.pop(), tuple(filter(None, sweeps)), arrays) if all(sweeps) else None


def _sweep(scop: Scop, member: Placed, arrays: Sequence[str]) -> Sweep | None:
    statement = member.statement
    if not all(isinstance(effect, Load | Store) and not effect.in_bounds for effect in statement.body):
        return None

    def cells(access: Access) -> isl.Map:
        return access.relation.project_out(isl.dim_type.out, 0, scop.arrays[access.array].scope).reset_tuple_id(
            isl.dim_type.out
        )

    stores = [access for access in statement.accesses if access.writes]
    anchored = Placed(statement, member.time, cells(stores[0]))
    if not anchored.point.is_single_valued() or not anchored.place.is_injective():
        return None
    if any(not access.relation.domain().is_subset(anchored.point.domain()) for access in stores):
        return None
    instance = instance_of(scop, anchored)
    offsets = {}
    for access, effect in zip(statement.accesses, accesses(instance.body), strict=True):
        if access.array in arrays:
            distances = anchored.point.reverse().apply_range(cells(access)).deltas().project_out_all_params()
            if distances.is_empty() or not distances.is_singleton():
                return None
            point = distances.sample_point()
            offset = tuple(
                point.get_coordinate_val(isl.dim_type.set, k).to_python()
                for k in range(distances.dim(isl.dim_type.set))
            )
            if any(offset) and any(store.array == access.array for store in stores):
                return None
            offsets[effect] = offset
    return Sweep(instance, offsets)
