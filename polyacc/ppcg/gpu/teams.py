"""A team of threads for each point, which shares out the point's inner loops and reductions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import groupby

from ...abi.chip import Chip
from ...scop.effects import Effect, Load, accesses, written
from ...scop.expr import ONE, TRUE, ZERO, Expr, ceil_div, conjuncts, const, make, maximum, minimum, power_of_two, select
from ...scop.names import DataName
from ..analysis.loop_bounds import Range, Scanner
from ..analysis.nesting import Nest, Part, instances, nests_in
from ..analysis.strides import contiguity, stride
from ..mapping.accumulators import Accumulator, cleared
from ..mapping.geometry import FIRST_BLOCK, MOST_BLOCKS, by_contiguity, count_of, in_grids, log2_ceil, unflatten
from ..mapping.launch import Launch
from ..mapping.serial import Cell, Place, Register, effects_of, serial, unless_idle
from ..plan.nodes import BLOCK, THREAD, Barrier, Kernel, Let, Loop, Step, for_range, rolled, store, when
from .row_registers import RowRegisters
from .split_reduction import SplitReduction, is_divisible

SHORT = 16
"""A loop that is known to be no longer is not worth sharing."""
_ENOUGH_THREADS = 1024
"""For one multiprocessor."""
_MOST_STATE = 8
_MOST_COLLAPSED = 64
_FEWEST_SLICES = 4
"""Fewer do not make up for the second launch."""


def loops_to_share(launch: Launch) -> list[Nest]:
    """The outermost loops that may be shared out, if the points alone could be too few or would not coalesce."""
    scanner = launch.inside(launch.body.axes)

    def outermost(parts: Sequence[Part]) -> Iterator[Nest]:
        for nest in (part for part in parts if isinstance(part, Nest)):
            count = nest.range(scanner)[0].count
            depth = len(list(nests_in([nest])))
            narrow = all(len(reduction.updates) + depth < _MOST_STATE - 1 for reduction in nest.reductions)
            if (nest.kind != "sequential" or nest.histograms) and narrow and (count is None or count > SHORT):
                yield nest
            else:
                yield from outermost(nest.parts)

    found = list(outermost(launch.body.parts))
    worthwhile = len(launch.axes) <= 1 or _lanes_are_neighbours(launch, found) or _reduces_an_axis(launch, found)
    return found if worthwhile else []


def _lanes_are_neighbours(launch: Launch, shared: Sequence[Nest]) -> bool:
    """Whether memory is contiguous along the shared loops, more than along the points."""
    arrays = launch.space.scop.arrays
    lanes = sum(contiguity(instances([nest]), nest.name, arrays) for nest in shared)
    return all(lanes > contiguity(launch.members, axis, arrays) for axis in launch.axes)


def _points_coalesce(launch: Launch, shared: Sequence[Nest]) -> bool:
    """Whether neighbouring points read the same or neighbouring cells all through the loops, as a filter's do."""
    arrays, fastest = launch.space.scop.arrays, by_contiguity(launch)[:1]
    used = [access for instance in instances(shared) for access in accesses(instance.body) if access.array in arrays]
    if not fastest or any(launch.space.private.values()):
        return False
    return all(
        not any(subscript.varies_with(DataName) for subscript in access.subscripts)
        and (access.array in launch.space.private or stride(access, fastest[0].index.value, arrays) <= 1)
        for access in used
    )


def _reduces_an_axis(launch: Launch, shared: Sequence[Nest]) -> bool:
    """Whether a loop runs along an axis of an array whose other axes are the points. Any may be the long one."""
    return is_divisible(launch.body, shared) and any(
        {subscript.free for subscript in access.subscripts} >= {frozenset([name]) for name in (nest.name, *launch.axes)}
        for nest in shared
        for instance in instances([nest])
        for access in accesses(instance.body)
    )


class TeamKernel:
    """The size of a team is chosen at each launch: as many lanes as fill the GPU and have something to do."""

    def __init__(self, launch: Launch, shared: Sequence[Nest], chip: Chip) -> None:
        self._launch, self._enough = launch, const(_ENOUGH_THREADS * chip.multiprocessors)
        self._axes, self._scanner = by_contiguity(launch), launch.inside(launch.body.axes)
        self._group = launch.space.index()
        self.points = count_of(self._axes)
        self.longest = reduce(maximum, (_iterations(launch, nest) for nest in shared))
        self.team = self._team(shared)
        _place_temporaries(launch, shared)
        if is_divisible(launch.body, shared):
            self.team = replace(self.team, slices=SplitReduction.up_to(self._slice_count(), self.points, self._point))

    @property
    def _point(self) -> Expr:
        return self._group * self.team.per_block + self.team.number

    @property
    def _groups(self) -> Expr:
        return ceil_div(self.points, self.team.per_block)

    def _team(self, shared: Sequence[Nest]) -> Team:
        launch, threads = self._launch, self._launch.space.settings.threads
        most = threads.bit_length() - 1 if threads else 9 if self._axes else 10
        neighbours = _lanes_are_neighbours(launch, shared) and not _points_coalesce(launch, shared)
        useful = log2_ceil(ceil_div(self.longest, 4 if self._axes else 2), most)
        wanted = maximum(log2_ceil(self._enough // self.points, most), 5 if neighbours else 0)
        rows = RowRegisters.of(launch, shared) if neighbours and not is_divisible(launch.body, shared) else None
        if rows:
            wanted = maximum(log2_ceil(ceil_div(self.longest, rows.slots), most), 5)
        elif neighbours and len(shared) > 1:  # with few rows under way at once, they stay in the cache between loops
            wanted = maximum(wanted, useful - 2)
        if neighbours and not any(nest.reductions or nest.histograms for nest in shared):  # no lanes to combine
            useful = log2_ceil(self.longest, most)
        spare = 0 if neighbours else 3
        levels = minimum(minimum(wanted, useful), most - spare if threads or neighbours else 6)
        if not self._axes or _loops_differ(launch.body.parts, shared, self._scanner, set(launch.body.axes)):
            levels = const(most) if threads else maximum(levels, 5)
            return Team(shared, levels, levels, True, 1 << most, rows)
        block_levels = const(most) if threads else maximum(levels + spare, 7)
        return Team(shared, levels, block_levels, neighbours, 1 << most, rows)

    def _slice_count(self) -> Expr:
        if forced := self._launch.space.settings.split_k_slices:
            return const(forced)
        room = self._enough * 2 // (self._groups * power_of_two(self.team.block_levels))
        count = minimum(room, self.longest // (power_of_two(self.team.levels) * 16))
        return select(count < _FEWEST_SLICES, 1, count)

    def each_point(self, place: Place, blocks: Expr) -> list[Step]:
        team, parts = self.team, self._launch.body.parts
        steps = team.steps(parts, place.at(self._scanner), TRUE if team.per_block is ONE else self._point < self.points)
        if not self._axes:
            return steps
        body = (*unflatten(self._point, self._axes), *steps)
        if team.rows:  # LLVM would hoist each element's index out of a loop, into twice as many registers
            return [Let(self._group, FIRST_BLOCK + BLOCK[0]), *body]
        return [rolled(self._group, BLOCK[0], self._groups, body, blocks)]

    def kernel(self, summary: str, blocks: Expr, body: Sequence[Step]) -> Kernel:
        space, team, slices = self._launch.space, self.team, self.team.slices
        threads = power_of_two(team.block_levels)
        choices = {"threads": threads, **({"split_k_slices": slices.count} if slices else {})}
        grid = blocks, slices.blocks if slices else ONE
        return space.kernel(self._launch.line, summary, body, grid, team.most_threads, choices, [threads])

    def steps(self, summary: str = "") -> list[Step]:
        blocks = minimum(self._groups - FIRST_BLOCK if self.team.rows else self._groups, MOST_BLOCKS[0])
        body = self.each_point(Place(self._launch.space, self._scanner), blocks)
        is_optional = bool(self._axes) and not summary
        summary = summary or ("a team of threads for each point" if self._axes else "a single block")
        kernel = self.kernel(summary, blocks, body)
        kernel = replace(kernel, choices={**kernel.choices, "teams": True}) if is_optional else kernel
        if self.team.rows:
            return [in_grids(self._groups, kernel)]
        return [self.team.slices.launches(kernel) if self.team.slices else kernel]


def _loops_differ(parts: Sequence[Part], shared: Sequence[Nest], scanner: Scanner, axes: set[str]) -> bool:
    """Whether a loop with barriers in it differs from point to point, so that teams cannot share a block."""
    for nest in parts:
        if isinstance(nest, Nest) and nest not in shared and any(inner in shared for inner in nests_in([nest])):
            bounds, inside = nest.range(scanner)
            varying = bounds.guard.free | bounds.start.free | bounds.stop.free
            if axes & varying or _loops_differ(nest.parts, shared, inside, axes):
                return True
    return False


def _place_temporaries(launch: Launch, shared: Sequence[Nest]) -> None:
    """A temporary is a thread's own if only the first lane uses it, or only one iteration of a shared loop."""
    space = launch.space
    seen_by_lanes = set()
    for nest in shared:
        place = Place(space, launch.scanner, dict.fromkeys(nest.reductions))
        used = {a.array for instance in instances([nest]) for a in accesses(effects_of(instance, place))}
        seen_by_lanes |= {name for name in used if space.scop.arrays[name].scope <= nest.depth}
        outside = set(launch.members) - set(instances([nest]))
        seen_by_lanes |= used & {access.array for instance in outside for access in instance.statement.accesses}
    for name in space.private:
        if name not in seen_by_lanes and space.fits_stack(name):
            space.put_on_stack(name)
        elif not launch.axes and name in seen_by_lanes and space.private[name]:
            space.put_in_slabs(name)
        elif not launch.axes and name in seen_by_lanes:
            space.put_in_shared(name)


@dataclass(frozen=True)
class Team:
    """Threads that work on one point together."""

    shared: Sequence[Nest]
    """The loops that are dealt out to its lanes."""
    levels: Expr
    """It has 2 ** levels lanes."""
    block_levels: Expr
    neighbours: bool
    """Whether its lanes are consecutive threads. If not, the teams of a block are."""
    most_threads: int
    rows: RowRegisters | None = None
    slices: SplitReduction | None = None

    @property
    def per_block(self) -> Expr:
        return power_of_two(self.block_levels - self.levels)

    @property
    def lane(self) -> Expr:
        return THREAD[0] if self.per_block is ONE else self._digits[not self.neighbours]

    @property
    def number(self) -> Expr:
        """The number of the thread's team within the block."""
        return ZERO if self.per_block is ONE else self._digits[self.neighbours]

    @property
    def _digits(self) -> tuple[Expr, Expr]:
        low = self.levels if self.neighbours else self.block_levels - self.levels
        return THREAD[0] & (power_of_two(low) - 1), make("lshr", "i64", THREAD[0], low)

    def steps(self, parts: Sequence[Part], place: Place, active: Expr) -> list[Step]:
        """Every thread of the block runs these. Those that are not `active` only take part in the barriers."""
        steps: list[Step] = []
        finishes = self.slices.finishes if self.slices else TRUE
        for by_all, run in groupby(parts, lambda part: any(nest in self.shared for nest in nests_in([part]))):
            if not by_all:
                steps += [*when(active & finishes & self.lane.equals(0), serial(run, place)), Barrier()]
                continue
            for nest in (part for part in run if isinstance(part, Nest)):
                steps += (self._shared if nest in self.shared else self._together)(nest, place, active)
        return steps

    def _together(self, nest: Nest, place: Place, active: Expr) -> list[Step]:
        bounds, inside = nest.range(place.scanner)
        return bounds.loop(self.steps(nest.parts, place.at(inside), active), "rolled")

    def _shared(self, nest: Nest, place: Place, active: Expr) -> list[Step]:
        bounds, inside = nest.range(place.scanner)
        accumulators, inner = place.accumulating([nest], nest.reductions)
        loads, inner = _hoisted(nest, replace(inner, apart={**inner.apart, **dict.fromkeys(nest.histograms)}))
        lane, lanes, slices = self.lane, power_of_two(self.levels), self.slices
        first, step = slices.share(lane, lanes) if slices else (lane, lanes)
        fetches: list[Step] = []
        if self.rows and self.rows.keeps(nest):
            fetches = self.rows.fetching(nest, bounds, lane, lanes)
            loads += self.rows.running(nest, inner.at(inside), bounds, lane, lanes, partial(serial, nest.parts))
            first += self.rows.held(lanes)
        loop = _strided(nest, inner.at(inside), bounds, first, step)
        work = when(bounds.guard, [*fetches, *unless_idle(nest, place, [*loads, loop])])
        steps = cleared(accumulators)
        steps += when(active, slices.instead_of(work, accumulators, lane, lanes) if slices else work)
        for accumulator in accumulators:
            steps += self._gather(accumulator)
            steps += when(active & lane.equals(0), slices.commit(accumulator) if slices else accumulator.commit())
        return [*steps, Barrier()]

    def _gather(self, accumulator: Accumulator) -> list[Step]:
        if self.neighbours:
            return accumulator.gather_neighbours(THREAD[0], self.levels, self.most_threads)
        return accumulator.gather_strided(THREAD[0], self.per_block, power_of_two(self.levels), self.most_threads)


def _iterations(launch: Launch, nest: Nest) -> Expr:
    """The most that a shared loop has to deal out."""
    span, inside = nest.range(launch.scanner)
    collapsed = _short_inner(nest, inside)
    return select(span.guard, span.extent * ((collapsed and collapsed[1].count) or 1), 0)


def _hoisted(nest: Nest, place: Place) -> tuple[list[Step], Place]:
    """Load before the loop what it reads in every iteration. LLVM cannot, if the kernel writes that array elsewhere."""
    bodies = {instance: effects_of(instance, place) for instance in instances([nest])}
    changing = written(effect for instance in bodies for effect in instance.body)
    steps: list[Step] = []
    registers, space = dict(place.registers), place.space
    for instance, body in bodies.items():
        for access in (access for access in body if isinstance(access, Load) and access.array not in changing):
            cell = access.array, access.subscripts
            fixed = all(subscript.free <= place.scanner.names for subscript in access.subscripts)
            is_plain = fixed and not access.guard and not access.in_bounds
            if not is_plain or cell in registers or access.array not in space.scop.written:
                continue
            if all(other is instance or cell not in _cells(theirs) for other, theirs in bodies.items()):
                value, used = space.var(access.result.type), place.scanner.guard([instance.points])[0]
                registers[cell] = Register(space.stack(value.type), ZERO, None)
                steps += [replace(access, guard=conjuncts(used), result=value), store(registers[cell].memory, 0, value)]
    return steps, replace(place, registers=registers)


def _cells(body: Sequence[Effect]) -> set[Cell]:
    return {(access.array, access.subscripts) for access in accesses(body)}


def _short_inner(nest: Nest, inside: Scanner) -> tuple[Nest, Range, Scanner] | None:
    """The parallel loop of bounded length that is all of a parallel loop's body, if it has one."""
    inner = nest.parts[0]
    if len(nest.parts) > 1 or not isinstance(inner, Nest) or {nest.kind, inner.kind} != {"parallel"}:
        return None
    bounds, innermost = inner.range(inside)
    return (inner, bounds, innermost) if bounds.count and bounds.count <= _MOST_COLLAPSED else None


def _strided(nest: Nest, place: Place, bounds: Range, lane: Expr, lanes: Expr) -> Loop:
    """One lane's share of a loop, or of two loops taken as one."""
    if not (collapsed := _short_inner(nest, place.scanner)):
        return for_range(bounds.index, bounds.start + lane, bounds.stop, serial(nest.parts, place), lanes)
    inner, short, innermost = collapsed
    flat, count = place.space.index(), short.count or 1
    bind = [Let(bounds.index, bounds.start + flat // count), Let(short.index, short.start + flat % count)]
    body = when(short.guard & (short.index < short.stop), serial(inner.parts, place.at(innermost)))
    return for_range(flat, lane, bounds.extent * count, [*bind, *body], lanes)
