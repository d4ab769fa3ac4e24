"""A time loop as a stencil: sweeps over some grids, in which each access stays within a fixed reach of an anchor.

Time tiles need those reaches. A GPU's tiles overlap along every axis, so there the anchor is the cell that is written.
The CPU's are skewed along the slowest axis only, so there it is a row, and the rest of a sweep may be any code.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import islpy as isl

from ...scop.affine import outputs
from ...scop.effects import Load, Store, accesses
from ...scop.model import Access, Array, Scop, Statement
from ..scheduling.schedule import Placed, Schedule, Sequential, loops_of, members_in, statements_in
from .nesting import Body, Instance, Nest, Part, instance_of, instances

Offset = tuple[int, ...]
Margins = tuple[tuple[int, int], ...]
"""For each axis, a number of cells at its start and at its end."""

_FARTHEST = 8
"""Rows between the ends of a dependence."""
_OUT = isl.dim_type.out


@dataclass(frozen=True)
class Reach:
    """The least and the greatest distance of an access from its anchor, along each axis of that, at any sizes."""

    access: Access
    low: Offset
    high: Offset


@dataclass(frozen=True, eq=False)
class Sweep:
    part: Part
    reaches: tuple[Reach, ...]
    """One for each access to a grid."""
    lead: int | None = None
    """If the anchor is a row that moves: that row less the index of the sweep's outermost loop."""

    @property
    def stores(self) -> list[Access]:
        return [reach.access for reach in self.reaches if reach.access.writes]

    @property
    def written(self) -> set[str]:
        return {store.array for store in self.stores}

    @property
    def instance(self) -> Instance:
        """If the anchor is a cell: the one statement, with that cell as its point."""
        assert isinstance(self.part, Instance)
        return self.part

    @cached_property
    def offsets(self) -> dict[Load | Store, Offset]:
        """From that cell, for each of its loads and stores on a grid."""
        effects = dict(zip(self.instance.statement.accesses, accesses(self.instance.body), strict=True))
        return {effects[reach.access]: reach.low for reach in self.reaches}

    def distance(self, other: Sweep) -> int:
        """The longest dependence distance between the two, along the first axis."""
        distances = (
            max(ours.high[0] - theirs.low[0], theirs.high[0] - ours.low[0])
            for ours in self.reaches
            for theirs in other.reaches
            if ours.access.array == theirs.access.array and (ours.access.writes or theirs.access.writes)
        )
        return max(distances, default=0)


@dataclass(frozen=True, eq=False)
class Stencil:
    rank: int
    """Of the anchors."""
    sweeps: tuple[Sweep, ...]
    arrays: tuple[str, ...]
    """The grids: the arrays that change, and that outlive a sweep."""

    @property
    def lags(self) -> list[int]:
        """For skewed tiles: how far each sweep has to stay behind the last one of the step before."""
        return list(accumulate(max(map(sweep.distance, self.sweeps)) for sweep in self.sweeps))

    def margins(self, steps: int) -> Margins:
        """For overlapped tiles: the width of the halo that `steps` time steps use up."""
        halos = {array: [(0, 0)] * self.rank for array in self.arrays}
        for sweep in self.sweeps * steps:
            reads = [
                [(a - low, b + high) for (a, b), low, high in zip(halos[r.access.array], r.low, r.high, strict=True)]
                for r in sweep.reaches
            ]
            for array in sweep.written:
                halos[array] = list(_widest(reads))
        return _widest(list(halos.values()))


def _widest(margins: Sequence[Sequence[tuple[int, int]]]) -> Margins:
    return tuple((max(low for low, _ in axis), max(high for _, high in axis)) for axis in zip(*margins, strict=True))


def is_time_loop(loop: Sequential) -> bool:
    """Whether the host loop is the outermost loop of the source, and has no other inside."""
    return all(m.time.dim(_OUT) == 1 and m.time.is_subset(loops_of(m.statement, [0])) for m in members_in([loop]))


def by_cells(schedule: Schedule, loop: Sequential) -> Stencil | None:
    """None unless each statement is plain arithmetic on neighbouring cells, which can be repeated harmlessly."""
    scop, members = schedule.scop, schedule.as_sweeps(loop) or []
    grids = _written(member.statement for member in members)
    ranks = {len(scop.arrays[name].extents) for name in grids}
    if len(ranks) != 1 or 0 in ranks or any(scop.arrays[name].scope > 1 for name in grids) or not is_time_loop(loop):
        return None
    sweeps = [_Grids(scop, grids, _cell_axes).cell_sweep(member) for member in members]
    return Stencil(ranks.pop(), tuple(filter(None, sweeps)), grids) if all(sweeps) else None


def by_rows(scop: Scop, body: Body) -> Stencil | None:
    """For a kernel that is one point and one sequential loop."""
    loop, *others = body.parts
    if body.axes or body.kernel.depth or others or not isinstance(loop, Nest) or loop.kind != "sequential":
        return None
    names = tuple(name for name in _written(statements_in([body.kernel])) if scop.arrays[name].scope <= 1)
    if not all(scop.arrays[name].extents for name in names):
        return None
    grids = _Grids(scop, names, lambda array: range(row_axis(array), row_axis(array) + 1))
    found = [sweep for part in loop.parts for sweep in grids.row_sweeps(part)]
    sweeps = tuple(filter(None, found))
    if not all(found) or all(sweep.lead is None for sweep in sweeps):
        return None
    return Stencil(1, sweeps, names) if max(a.distance(b) for a in sweeps for b in sweeps) <= _FARTHEST else None


def row_axis(array: Array) -> int:
    """The subscript that moves the slowest."""
    is_fortran = array.buffer and array.contiguous_axis == 0 and array.buffer.parts == 1
    return len(array.extents) - 1 if is_fortran else array.scope


def _cell_axes(array: Array) -> range:
    return range(array.scope, array.scope + len(array.extents))


def _written(statements: Iterable[Statement]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(access.array for each in statements for access in each.stores))


@dataclass(frozen=True)
class _Grids:
    scop: Scop
    names: Collection[str]
    axes: Callable[[Array], range]
    """The subscripts of a grid that an anchor has."""

    def _accesses(self, statement: Statement) -> list[Access]:
        return [access for access in statement.accesses if access.array in self.names]

    def _subscripts(self, access: Access) -> isl.Map:
        axes = self.axes(self.scop.arrays[access.array])
        return outputs(access.relation.reset_tuple_id(_OUT), axes.start, axes.stop)

    def _reach(self, access: Access, origin: isl.Map, lead: int = 0) -> Reach | None:
        """The anchor of an instance is its `origin` plus `lead`."""
        distances = origin.reverse().apply_range(self._subscripts(access)).deltas().project_out_all_params()
        axes = range(origin.dim(_OUT))
        ends = [distances.dim_min_val(k) for k in axes], [distances.dim_max_val(k) for k in axes]
        if not all(value.is_int() for end in ends for value in end):
            return None
        low, high = (tuple(value.to_python() - lead for value in end) for end in ends)
        return Reach(access, low, high)

    def _sweep(self, part: Part, origin: Callable[[Statement], isl.Map], lead: int | None = None) -> Sweep | None:
        statements = (member.statement for member in instances([part]))
        reaches = [
            self._reach(access, origin(each), lead or 0) for each in statements for access in self._accesses(each)
        ]
        return Sweep(part, tuple(filter(None, reaches)), lead) if all(reaches) else None

    def cell_sweep(self, member: Placed) -> Sweep | None:
        statement = member.statement
        if not all(isinstance(effect, Load | Store) and not effect.in_bounds for effect in statement.body):
            return None
        stores = statement.stores
        anchored = replace(member, point=self._subscripts(stores[0]))
        if not anchored.point.is_single_valued() or not anchored.place.is_injective():
            return None
        if any(not access.relation.domain().is_subset(anchored.point.domain()) for access in stores):
            return None
        if not (sweep := self._sweep(instance_of(self.scop, anchored), lambda _: anchored.point)):
            return None
        is_fixed = all(reach.low == reach.high for reach in sweep.reaches)
        is_in_place = any(any(reach.low) and reach.access.array in sweep.written for reach in sweep.reaches)
        return sweep if is_fixed and not is_in_place else None

    def row_sweeps(self, part: Part) -> list[Sweep | None]:
        """A loop that sets both the first row and the last is two sweeps."""
        if (sweep := self._row_sweep(part)) or not isinstance(part, Nest) or part.kind != "parallel":
            return [sweep]
        if any(self.scop.arrays[a.array].scope > 1 for member in instances([part]) for a in member.statement.accesses):
            return [None]
        return [self._row_sweep(replace(part, parts=(inner,))) for inner in part.parts]

    def _row_sweep(self, part: Part) -> Sweep | None:
        """It is all in one row, or its outermost loop goes over the rows."""
        members = list(instances([part]))
        stores = [(m.statement, access) for m in members for access in self._accesses(m.statement) if access.writes]
        if not stores or (isinstance(part, Nest) and part.kind != "parallel"):
            return None
        writer, store = stores[0]
        if not store.effect.subscripts[row_axis(self.scop.arrays[store.array])].free:
            row = self._subscripts(store)
            is_one_row = len(members) == 1 and not store.effect.in_bounds and row.range().is_singleton()
            return self._sweep(part, lambda _: row) if is_one_row else None
        if not isinstance(part, Nest) or part.depth != 1 or not all(member.is_free(1) for member in members):
            return None
        reach = self._reach(store, loops_of(writer, [1]))
        return self._sweep(part, lambda statement: loops_of(statement, [1]), reach.low[0]) if reach else None
