"""A team of threads for each point, which shares out the point's inner loops and reductions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from ...scop.effects import accesses
from ...scop.expr import ONE, TRUE, ZERO, Expr, ceil_div, const, make, maximum, minimum, select
from ..chip import Chip
from ..geometry import MOST_BLOCKS, by_contiguity, count_of, log2_ceil, power_of_two, unflatten
from ..launch import Launch
from ..nesting import Nest, Part, instances, nests_in, points_of
from ..plan import BLOCK, THREAD, Barrier, Kernel, Let, Loop, Step, when
from ..scan import Range, Scanner
from ..serial import Place, effects_of, serial
from ..strides import contiguity

_SHORT = 16
"""A loop that is known to be no longer is not worth sharing."""
_ENOUGH_THREADS = 1024
"""For one multiprocessor."""
_MOST_STATE = 8
_MOST_COLLAPSED = 64


def loops_to_share(launch: Launch) -> list[Nest]:
    """The outermost loops that may be shared out, if the points alone would be too few or would not coalesce."""

    def outermost(parts: Sequence[Part]) -> Iterator[Nest]:
        for nest in (part for part in parts if isinstance(part, Nest)):
            count = launch.inside(launch.body.axes).range(nest.name, points_of([nest]))[0].count
            narrow = all(
                len(reduction.updates) + len(list(nests_in([nest]))) < _MOST_STATE - 1 for reduction in nest.reductions
            )
            if nest.kind != "sequential" and narrow and (count is None or count > _SHORT):
                yield nest
            else:
                yield from outermost(nest.parts)

    found = list(outermost(launch.body.parts))
    # A team would wait at barriers between the rounds of a sequential loop, where a thread just goes on.
    return found if len(launch.axes) <= 1 or _lanes_are_neighbours(launch, found) else []


def _lanes_are_neighbours(launch: Launch, shared: Sequence[Nest]) -> bool:
    """Whether memory is contiguous along the shared loops, more than along the points."""
    arrays = launch.space.scop.arrays
    lanes = sum(contiguity(instances([nest]), nest.name, arrays) for nest in shared)
    return all(lanes > contiguity(launch.members, axis, arrays) for axis in launch.axes)


@dataclass(frozen=True)
class _Team:
    shared: Sequence[Nest]
    levels: Expr
    """A team has 2 ** levels lanes."""
    lane: Expr
    teams: Expr
    """Per block."""
    neighbours: bool
    most_threads: int

    def steps(self, parts: Sequence[Part], place: Place, active: Expr) -> list[Step]:
        """Every thread of the block runs these. Those that are not `active` only keep the barriers company."""
        steps: list[Step] = []
        alone: list[Part] = []
        for part in (*parts, None):
            if part and not any(nest in self.shared for nest in nests_in([part])):
                alone.append(part)
                continue
            if alone:
                steps += [*when(active & self.lane.equals(0), serial(alone, place)), Barrier()]
                alone = []
            if isinstance(part, Nest):
                steps += (
                    self._shared(part, place, active) if part in self.shared else self._together(part, place, active)
                )
        return steps

    def _together(self, nest: Nest, place: Place, active: Expr) -> list[Step]:
        bounds, inside = place.scanner.range(nest.name, points_of([nest]))
        body = tuple(self.steps(nest.parts, place.at(inside), active))
        return when(bounds.guard, [Loop(bounds.index, bounds.start, bounds.stop, body, hint="rolled")])

    def _shared(self, nest: Nest, place: Place, active: Expr) -> list[Step]:
        bounds, inside = place.scanner.range(nest.name, points_of([nest]))
        accumulators, inner = place.accumulating([nest], nest.reductions)
        lanes, thread = power_of_two(self.levels), THREAD[0]
        loop = _strided(nest, inner.at(inside), bounds, self.lane, lanes)
        steps = [step for accumulator in accumulators for step in accumulator.clear()]
        steps += when(active & bounds.guard, [loop])
        for accumulator in accumulators:
            if self.neighbours:
                steps += accumulator.gather_neighbours(thread, self.levels, self.most_threads)
            else:
                steps += accumulator.gather_strided(thread, self.teams, lanes, self.most_threads)
            steps += when(active & self.lane.equals(0), accumulator.commit())
        return [*steps, Barrier()]


def _short_inner(nest: Nest, inside: Scanner) -> tuple[Nest, Range, Scanner] | None:
    """The parallel loop of bounded length that is all of a parallel loop's body, if it has one."""
    inner = nest.parts[0]
    if len(nest.parts) > 1 or not isinstance(inner, Nest) or {nest.kind, inner.kind} != {"parallel"}:
        return None
    bounds, innermost = inside.range(inner.name, points_of([inner]))
    return (inner, bounds, innermost) if bounds.count and bounds.count <= _MOST_COLLAPSED else None


def _strided(nest: Nest, place: Place, bounds: Range, lane: Expr, lanes: Expr) -> Loop:
    """One lane's share of a loop, or of two loops taken as one."""
    if not (collapsed := _short_inner(nest, place.scanner)):
        return Loop(bounds.index, bounds.start + lane, bounds.stop, tuple(serial(nest.parts, place)), lanes)
    inner, short, innermost = collapsed
    flat, count = place.space.index(), short.count or 1
    bind = [Let(bounds.index, bounds.start + flat // count), Let(short.index, short.start + flat % count)]
    body = when(short.guard & (short.index < short.stop), serial(inner.parts, place.at(innermost)))
    return Loop(flat, lane, bounds.extent * count, (*bind, *body), lanes)


def _iterations(launch: Launch, nest: Nest) -> Expr:
    """The most that a shared loop has to deal out."""
    span, inside = launch.scanner.range(nest.name, points_of([nest]))
    collapsed = _short_inner(nest, inside)
    return select(span.guard, span.extent * ((collapsed and collapsed[1].count) or 1), ZERO)


def map_to_teams(launch: Launch, shared: Sequence[Nest], chip: Chip) -> Kernel:
    """The size of a team is chosen at each launch: as many lanes as fill the GPU and have something to do."""
    space, body, axes = launch.space, launch.body, by_contiguity(launch)
    points, scanner = count_of(axes), launch.inside(body.axes)
    neighbours, most_levels = _lanes_are_neighbours(launch, shared), 9 if axes else 10
    longest = reduce(maximum, (_iterations(launch, nest) for nest in shared))
    useful = log2_ceil(ceil_div(longest, 4 if axes else 2), most_levels)
    wanted = maximum(
        log2_ceil(const(_ENOUGH_THREADS * chip.multiprocessors) // points, most_levels), 5 if neighbours else 0
    )
    levels = minimum(minimum(wanted, useful), most_levels if neighbours else 6)
    block_levels = maximum(levels + (0 if neighbours else 3), 7)
    if not axes or _loops_differ(body.parts, shared, scanner, set(body.axes)):
        block_levels = levels = maximum(levels, 5)
        neighbours = True
    teams, thread = power_of_two(block_levels - levels), THREAD[0]
    low = levels if neighbours else block_levels - levels
    fast, slow = thread & (power_of_two(low) - 1), make("lshr", "i64", thread, low)
    lane, member = (thread, ZERO) if teams is ONE else (fast, slow) if neighbours else (slow, fast)
    _place_temporaries(launch, shared)

    group = space.index()
    flat, groups = group * teams + member, ceil_div(points, teams)
    team = _Team(shared, levels, lane, teams, neighbours, 1 << most_levels)
    steps = team.steps(body.parts, Place(space, scanner), TRUE if teams is ONE else flat < points)
    grid = minimum(groups, MOST_BLOCKS[0])
    if axes:
        steps = [Loop(group, BLOCK[0], groups, (*unflatten(flat, axes), *steps), grid, "rolled")]
    summary = "a team of threads for each point" if axes else "a single block"
    block = (power_of_two(block_levels), ONE, ONE)
    return Kernel(
        space.name, launch.line, summary, (grid, ONE, ONE), block, 1 << most_levels, space.memories, space.finish(steps)
    )


def _loops_differ(parts: Sequence[Part], shared: Sequence[Nest], scanner: Scanner, axes: set[str]) -> bool:
    """Whether a loop with barriers in it differs from point to point, so that teams cannot share a block."""
    for nest in parts:
        if isinstance(nest, Nest) and nest not in shared and any(inner in shared for inner in nests_in([nest])):
            bounds, inside = scanner.range(nest.name, points_of([nest]))
            if axes & (bounds.guard.free | bounds.start.free | bounds.stop.free) or _loops_differ(
                nest.parts, shared, inside, axes
            ):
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
            space.put_in_slabs(name, ZERO, ONE, ONE, interleave=False)
        elif not launch.axes and name in seen_by_lanes:
            space.put_in_shared(name)
