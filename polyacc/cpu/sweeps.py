"""A time loop as sweeps over the rows of some grids, each of which needs only nearby rows of the sweeps before it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import islpy as isl

from ..ppcg.analysis.nesting import Body, Instance, Nest, Part, instances
from ..ppcg.scheduling.schedule import loops_of
from ..scop.model import Access, Array, Scop

_FARTHEST = 8
_OUT = isl.dim_type.out


@dataclass(frozen=True, eq=False)
class Sweep:
    part: Part
    store: Access
    """Its row is the one that this writes."""
    lead: int | None
    """That row less the index of the sweep's outermost loop, or None if all of the sweep is in one row."""
    reaches: tuple[tuple[Access, int, int], ...]
    """The least and the greatest distance from that row, for each access to a grid that changes."""

    def distance(self, other: Sweep) -> int:
        """The most rows that lie between the ends of a dependence."""
        return max(
            (
                max(high - other_low, other_high - low)
                for access, low, high in self.reaches
                for second, other_low, other_high in other.reaches
                if access.array == second.array and (access.writes or second.writes)
            ),
            default=0,
        )


def row_axis(array: Array) -> int:
    """The subscript that moves the slowest."""
    return (
        len(array.extents) - 1
        if array.buffer and array.contiguous_axis == 0 and array.buffer.parts == 1
        else array.scope
    )


def as_sweeps(scop: Scop, body: Body) -> list[Sweep] | None:
    """For a kernel that is one point and one sequential loop."""
    loop, *others = body.parts
    if body.axes or body.kernel.depth or others or not isinstance(loop, Nest) or loop.kind != "sequential":
        return None
    written = {a.array for member in instances([loop]) for a in member.statement.accesses if a.writes}
    grids = {name for name in written if scop.arrays[name].scope <= 1}
    if not all(scop.arrays[name].extents for name in grids):
        return None
    sweeps = [_sweep(scop, part, grids) for whole in loop.parts for part in _by_row(scop, whole, grids)]
    found = [sweep for sweep in sweeps if sweep]
    if len(found) < len(sweeps) or all(sweep.lead is None for sweep in found):
        return None
    return found if max(a.distance(b) for a in found for b in found) <= _FARTHEST else None


def _by_row(scop: Scop, part: Part, grids: set[str]) -> Sequence[Part]:
    """A loop that sets both the first row and the last is two sweeps."""
    if not isinstance(part, Nest) or part.kind != "parallel" or _sweep(scop, part, grids):
        return [part]
    if any(scop.arrays[a.array].scope > 1 for member in instances([part]) for a in member.statement.accesses):
        return [part]
    return [replace(part, parts=(inner,)) for inner in part.parts]


def _rows(scop: Scop, access: Access) -> isl.Map:
    axis, relation = row_axis(scop.arrays[access.array]), access.relation.reset_tuple_id(_OUT)
    return relation.project_out(_OUT, axis + 1, relation.dim(_OUT) - axis - 1).project_out(_OUT, 0, axis)


def _spread(origin: isl.Map, target: isl.Map) -> tuple[int, int] | None:
    """The least and the greatest of `target - origin`, at any sizes."""
    distances = origin.reverse().apply_range(target).deltas().project_out_all_params()
    low, high = distances.dim_min_val(0), distances.dim_max_val(0)
    return (low.to_python(), high.to_python()) if low.is_int() and high.is_int() else None


def _accesses(member: Instance, grids: set[str]) -> Iterator[Access]:
    return (access for access in member.statement.accesses if access.array in grids)


def _sweep(scop: Scop, part: Part, grids: set[str]) -> Sweep | None:
    members = list(instances([part]))
    stores = [(member, access) for member in members for access in _accesses(member, grids) if access.writes]
    if not stores or (isinstance(part, Nest) and part.kind != "parallel"):
        return None
    writer, store = stores[0]
    origins: dict[Instance, tuple[isl.Map, int]]
    if not store.effect.subscripts[row_axis(scop.arrays[store.array])].free:
        if len(members) > 1 or store.effect.in_bounds or not _rows(scop, store).range().is_singleton():
            return None
        lead, origins = None, {writer: (_rows(scop, store), 0)}
    elif isinstance(part, Nest) and part.depth == 1 and all(member.is_free(1) for member in members):
        if not (spread := _spread(loops_of(writer.statement, [1]), _rows(scop, store))):
            return None
        lead, origins = spread[0], {member: (loops_of(member.statement, [1]), spread[0]) for member in members}
    else:
        return None
    reaches = []
    for member, (origin, shift) in origins.items():
        for access in _accesses(member, grids):
            if not (spread := _spread(origin, _rows(scop, access))):
                return None
            reaches.append((access, spread[0] - shift, spread[1] - shift))
    return Sweep(part, store, lead, tuple(reaches))
