"""Ragged rows, with a few lanes, a warp or a whole block for each, as in Merrill's graph traversal.

The mean length of a row decides the size of the teams. A block sets aside the points whose rows are too long for
those, and then does them with its warps or as a whole. How a row is summed so depends on its length alone.
"""

from __future__ import annotations

from contextlib import suppress
from functools import reduce

from ...abi.chip import Chip
from ...scop.counted import as_counted, swept
from ...scop.effects import Load, Store, accesses, uses, written
from ...scop.expr import (
    ONE,
    ZERO,
    Expr,
    as_number,
    ceil_div,
    conjuncts,
    const,
    make,
    maximum,
    minimum,
    power_of_two,
    select,
)
from ...scop.work import mean_length
from ..mapping.geometry import MOST_BLOCKS, by_contiguity, count_of, log2_ceil, unflatten
from ..mapping.launch import Launch
from ..mapping.serial import Place
from ..plan.nodes import BLOCK, THREAD, Atomic, Barrier, Kernel, Let, Step, for_range, load, rolled, store, when
from ..scheduling.reorder_policy import ReorderPolicy
from .grid_reductions import GridReductions
from .row_teams import RowTeam, Unshared, shareable_rows

_LEVELS, _WARP_LEVELS = 9, 5
"""A block has 2 ** 9 threads, unless the user says otherwise."""
_RESIDENT_THREADS = 2048
_PER_LANE, _MOST_PER_LANE = 4, 32
"""The elements that a lane gets of a row of the mean length, and of the longest that its team takes."""
_SECTOR_LEVELS = 2
"""So many lanes store a whole sector of float64 at once."""
_SPARE_LEVELS = 3
"""Where the points are too few to fill the GPU, each may get so many lanes whatever its length."""


def map_to_segments(launch: Launch, chip: Chip, policy: ReorderPolicy) -> Kernel | None:
    space = launch.space
    has_rows = any(as_counted(effect) for member in launch.members for effect in member.body)
    if not has_rows or not launch.axes or not all(map(space.fits_stack, space.private)):
        return None
    before, kernel = set(space.memories), _SegmentKernel(launch, chip, policy)
    with suppress(Unshared):
        if kernel.is_worthwhile:
            return kernel.build()
    space.memories = {name: memory for name, memory in space.memories.items() if name in before}
    return None


class _SegmentKernel:
    def __init__(self, launch: Launch, chip: Chip, policy: ReorderPolicy) -> None:
        self._launch, self._space, self._chip, self._policy = launch, launch.space, chip, policy
        self._axes, forced = by_contiguity(launch), launch.space.settings.threads
        self._block_levels = max(forced.bit_length() - 1, _WARP_LEVELS) if forced else _LEVELS
        self._threads, self._points = 1 << self._block_levels, count_of(self._axes)
        plain = Place(self._space, launch.scanner, dict.fromkeys(launch.body.shared))
        self._rows = [(member, *row) for member in launch.members for row in shareable_rows(member, policy, plain)]

    @property
    def is_worthwhile(self) -> bool:
        """Neighbouring threads that go along one row together are better left as they are."""
        fastest = self._axes[0].index.value
        return any(fastest in uses(loads) | loop.start.free | loop.stop.free for _, loop, loads in self._rows)

    def _team_levels(self) -> Expr:
        arrays = self._space.scop.arrays
        mean = reduce(maximum, (mean_length(loop, loads, arrays) or ZERO for _, loop, loads in self._rows))
        spare = log2_ceil(const(_RESIDENT_THREADS // 2 * self._chip.multiprocessors) // self._points, _SPARE_LEVELS)
        if any(isinstance(access, Store) for _, loop, _ in self._rows for access in swept(loop)):
            spare = maximum(spare, log2_ceil(mean, _SECTOR_LEVELS))
        return maximum(log2_ceil(mean // _PER_LANE, self._block_levels), spare)

    def _length(self, point: Expr) -> tuple[list[Step], Expr] | None:
        """That of a point's longest row, among those whose ends can be loaded before the point has done anything.

        The steps also bind the point's axes.
        """
        launch, active, lengths = self._launch, point < self._points, []
        steps: list[Step] = [*unflatten(point, self._axes)]
        changing = written(effect for member in launch.members for effect in member.body)
        for member, loop, loads in self._rows:
            known = {each.result.value for each in loads if isinstance(each, Load)} | launch.inside(
                launch.body.axes
            ).names
            is_ready = uses(loads) | loop.start.free | loop.stop.free <= known
            if member in launch.body.parts and is_ready and changing.isdisjoint(a.array for a in accesses(loads)):
                runs = active & launch.inside(launch.body.axes).guard([member.points])[0]
                steps += (
                    Load(
                        conjuncts(runs, *each.guard, *each.in_bounds),
                        each.line,
                        each.array,
                        each.subscripts,
                        each.result,
                    )
                    for each in loads
                    if isinstance(each, Load)
                )
                lengths.append(self._space.var("i64"))
                steps.append(Let(lengths[-1], select(runs, loop.stop - loop.start, 0)))
        return (steps, reduce(maximum, lengths)) if lengths else None

    def build(self) -> Kernel:
        launch, space, threads = self._launch, self._space, self._threads
        totals, levels, group = GridReductions(launch), self._team_levels(), space.index()
        place = totals.place.at(launch.inside(launch.body.axes))
        groups = ceil_div(self._points, power_of_two(const(self._block_levels) - levels))
        # Long rows tend to be neighbours, so the warps of a block look for them far apart.
        unit = maximum(levels, _WARP_LEVELS)
        number = _shifted(THREAD[0], unit) * groups + group
        far = number * power_of_two(unit - levels) + _shifted(THREAD[0] & (power_of_two(unit) - 1), levels)
        team = RowTeam(self._policy, levels, threads, launch.body.axes)
        if measured := self._length(far):
            # The short rows of a block are neighbours, which tend to gather from the same part of an array.
            near = group * power_of_two(const(self._block_levels) - levels) + _shifted(THREAD[0], levels)
            (looking, length), waiting, most = (
                measured,
                _Waiting(launch, threads),
                power_of_two(levels) * _MOST_PER_LANE,
            )
            loads, own_length = self._length(near) or measured
            tier = as_number(length > 2 * _MOST_PER_LANE << _WARP_LEVELS)
            body = [*looking, *loads, *waiting.clear(), *when((length > most) & team.leads, waiting.add(tier, far))]
            body += team.steps(launch.body.parts, place, (near < self._points) & (own_length <= most))
            body += [Barrier(), self._long_rows(waiting, place), Barrier()]
        else:
            body = [*unflatten(far, self._axes), *team.steps(launch.body.parts, place, far < self._points)]
        space.put_small_on_stack()
        resident = max(_RESIDENT_THREADS // threads, 1) * self._chip.multiprocessors
        blocks = minimum(groups, resident if launch.body.shared else MOST_BLOCKS[0])
        steps: list[Step] = [rolled(group, BLOCK[0], groups, body, blocks)]
        shape = const(threads), ONE, ONE
        steps = totals.around(steps, shape, const(self._block_levels), (blocks, ONE, ONE), threads, resident)
        summary = "a team of threads for each ragged row" + (
            ", and a warp or a block for a long one" if measured else ""
        )
        return space.kernel(
            launch.line, ", ".join([summary, *totals.remarks]), steps, [blocks], threads, {"threads": const(threads)}
        )

    def _long_rows(self, waiting: _Waiting, place: Place) -> Step:
        launch, space = self._launch, self._space
        tier, first, point = space.index(), space.index(), space.var("i64")
        levels = select(tier.equals(0), _WARP_LEVELS, self._block_levels)
        reading, count = waiting.count(tier)
        slot = first + _shifted(THREAD[0], levels)
        team = RowTeam(self._policy, levels, self._threads, launch.body.axes)
        body = [waiting.fetch(tier, slot, point, slot < count), *unflatten(point, self._axes)]
        body += team.steps(launch.body.parts, place, slot < count)
        rounds = rolled(first, 0, count, body, select(tier.equals(0), self._threads >> _WARP_LEVELS, 1))
        is_order_seen = any(each.reorders_rounding for each in launch.body.gathered)
        return rolled(tier, 0, 2, [reading, *when(count > 0, [*waiting.sort(tier, count) * is_order_seen, rounds])])


class _Waiting:
    """The points that a block has set aside, in two lists in shared memory."""

    def __init__(self, launch: Launch, most: int) -> None:
        self._space, self._most = launch.space, most
        self._counts, self._points = launch.space.shared("i32", 2), launch.space.shared("i64", 2 * most)

    def clear(self) -> list[Step]:
        return [store(self._counts, THREAD[0], const(0, "i32"), THREAD[0] < 2), Barrier()]

    def add(self, tier: Expr, point: Expr) -> list[Step]:
        slot = self._space.var("i32")
        taking = Atomic("add", self._counts, (tier,), const(1, "i32"), slot)
        return [taking, store(self._points, tier * self._most + make("sext", "i64", slot), point)]

    def count(self, tier: Expr) -> tuple[Step, Expr]:
        count = self._space.var("i32")
        return load(self._counts, tier, count), minimum(make("sext", "i64", count), self._most)

    def fetch(self, tier: Expr, slot: Expr, point: Expr, guard: Expr) -> Step:
        return load(self._points, tier * self._most + slot, point, guard)

    def sort(self, tier: Expr, count: Expr) -> list[Step]:
        """So that the same thread gets the same row in every run, and a sum over all the rows repeats."""
        space, holds = self._space, THREAD[0] < count
        own, other, rank, final = (space.var("i64") for _ in range(4))
        slot, cell = space.index(), space.stack("i64")
        counting = [
            self.fetch(tier, slot, other, holds),
            load(cell, 0, rank),
            store(cell, 0, rank + as_number(other < own)),
        ]
        ranking = [store(cell, 0, ZERO), *when(holds, [for_range(slot, 0, count, counting)]), load(cell, 0, final)]
        moving = store(self._points, tier * self._most + final, own, holds)
        return [self.fetch(tier, THREAD[0], own, holds), *ranking, Barrier(), moving, Barrier()]


def _shifted(value: Expr, bits: Expr) -> Expr:
    return make("lshr", "i64", value, bits)
