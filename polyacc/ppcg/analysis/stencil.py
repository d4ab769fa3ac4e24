"""A time loop as a stencil: sweeps over some grids, in which each access stays within a fixed reach of an anchor.

Time tiles need those reaches. A GPU's tiles overlap along every axis, so there the anchor is the cell that is written.
The CPU's are skewed along the slowest axis only, so there it is a row, and the rest of a sweep may be any code.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

import islpy as isl

from ...scop.affine import loop_index, outputs
from ...scop.dependences import dependences
from ...scop.effects import Load, Store, accesses
from ...scop.expr import Expr
from ...scop.model import Access, Array, Scop, Statement
from ...scop.normal.forwarding import producers
from ..scheduling.declining import check, named
from ..scheduling.schedule import (
    Parallel,
    Placed,
    Schedule,
    Sequential,
    loops_of,
    members_in,
    statements_in,
    varies_in_shape,
    violated,
)
from .grids import Grids, Offset, anchor_of
from .nesting import Body, Instance, Nest, Part, instance_of, instances

Margins = tuple[tuple[int, int], ...]
"""For each axis, a number of cells at its start and at its end."""

_FARTHEST = 8
"""Rows between the ends of a dependence."""
_PROBES = ""
"""Stands for the arrays in which sweeps only record values."""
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
    edges: Mapping[int, Expr] = field(default_factory=dict)
    """If the anchor is a cell: the axes along which it stays in one place, as in a ghost row, each with that place."""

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
        """For overlapped tiles: the width of the halo that `steps` time steps use up.

        What spreads inwards passes each place once. So the reach of the sweeps at one edge counts once in all.
        """
        halos = {array: [(0, 0)] * self.rank for array in (*self.arrays, _PROBES)}
        for sweep in self.sweeps * steps:
            reads = [
                [
                    (a, b) if axis in sweep.edges else (a - r.low[axis], b + r.high[axis])
                    for axis, (a, b) in enumerate(halos[r.access.array])
                ]
                for r in sweep.reaches
            ]
            for array in sweep.written or [_PROBES]:
                halos[array] = list(_widest([halos[array], *reads]))
        margins = list(_widest(list(halos.values())))
        for axis, place in dict.fromkeys(edge for sweep in self.sweeps for edge in sweep.edges.items()):
            there = (r for sweep in self.sweeps if sweep.edges.get(axis) is place for r in sweep.reaches)
            ((low, high),) = _widest([[(0, 0)], *([(-r.low[axis], r.high[axis])] for r in there)])
            margins[axis] = margins[axis][0] + low, margins[axis][1] + high
        return tuple(margins)


def _widest(margins: Sequence[Sequence[tuple[int, int]]]) -> Margins:
    return tuple((max(low for low, _ in axis), max(high for _, high in axis)) for axis in zip(*margins, strict=True))


def is_time_loop(loop: Sequential) -> bool:
    """Whether the host loop is the outermost loop of the source, has no other inside, and runs to its bound."""
    own = (m.time.dim(_OUT) == 1 and m.time.is_subset(loops_of(m.statement, [0])) for m in members_in([loop]))
    return not loop.until and all(own)


def by_cells(schedule: Schedule, loop: Sequential) -> tuple[Stencil, Grids]:
    """Raises `Declined` unless each statement is plain arithmetic on neighbouring cells, which can be repeated."""
    members = check(
        (is_time_loop(loop) and schedule.as_sweeps(loop)) or None,
        "a step sums over cells, or has an inner loop that is not parallel. Do that between calls, every so many steps",
    )
    grids = Grids(schedule.scop, _without_scalars(schedule.scop, members))
    names = tuple(dict.fromkeys([*(name for name in _written(grids.statements) if name in grids.grids), *grids.grids]))
    sweeps = map(_Grids(grids.scop, names, _cell_axes).cell_sweep, grids.statements)
    placed = (replace(each, edges=grids.edges(each.instance.statement)) for each in sweeps)
    return Stencil(grids.rank, tuple(placed), names), grids


def _without_scalars(scop: Scop, sweeps: Sequence[Placed]) -> list[Statement]:
    """What a step computes once, such as the strength of a source, each cell that needs it computes again."""
    statements = sorted((sweep.statement for sweep in sweeps), key=lambda statement: statement.position)
    for found in producers(scop, statements):
        if not scop.arrays[found.store.array].extents and not found.overwritten(statements):
            new = {each.name: each for each in found.forwarded(scop, statements)}
            kept = [replace(each, statement=new[each.statement.name]) for each in sweeps if each.statement.name in new]
            apart = Sequential(tuple(Parallel((each,), 0) for each in kept))
            if not any(violated([apart], dependences(scop, list(new.values())))):
                return _without_scalars(scop, kept)
    return [sweep.statement for sweep in sweeps]


def is_stencil(scop: Scop, loop: Sequential) -> bool:
    """Whether each step computes the cells of a line or a plane from several cells of an array that changes."""
    statements = statements_in([loop])
    deepest, changing = max(statement.depth for statement in statements), _written(statements)
    for statement in (each for each in statements if each.depth == deepest <= 3):
        cells = {(a.array, a.effect.subscripts) for a in statement.accesses if a.array in changing and not a.writes}
        stays = all(
            loop_index(0).value not in each.free
            for access in statement.accesses
            if access.array in changing
            for each in access.effect.subscripts[scop.arrays[access.array].scope :]
        )
        if stays and len(cells) > len({name for name, _ in cells}) and not varies_in_shape(statement, 0):
            return is_time_loop(loop)
    return False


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

    def cell_sweep(self, statement: Statement) -> Sweep:
        anchor, line = anchor_of(statement, self.names), f"line {statement.line}"
        assert anchor
        anchored = Placed(statement, loops_of(statement, [0]), self._subscripts(anchor))
        check(
            anchored.point.is_single_valued()
            and anchored.place.is_injective()
            and all(each.relation.domain().is_subset(anchored.point.domain()) for each in statement.stores),
            f"{line} does not go over the cells of {named(self.scop, [anchor.array])} once each",
        )
        sweep = self._sweep(instance_of(self.scop, anchored), lambda _: anchored.point)
        is_fixed = sweep and all(reach.low == reach.high for reach in sweep.reaches)
        sweep = check(sweep if is_fixed else None, f"{line} uses cells that are at no fixed distance from each other")
        check(
            not any(any(reach.low) for reach in sweep.reaches if reach.access.writes),
            f"{line} writes to several cells at once",
        )
        return sweep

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
