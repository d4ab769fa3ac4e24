"""A warp for each strip of points, whose threads run the inner loops once for several points.

Where the strips are too few to fill the GPU, each of several warps takes a slice of a reduction's loop.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from ....abi.binary import Choices
from ....abi.chip import Chip
from ....scop.effects import Load, Store, written
from ....scop.expr import ONE, TRUE, Expr, Substitution, all_of, ceil_div, const, index, maximum, minimum, select
from ....scop.partials import in_cell_type
from ...analysis.loop_bounds import Range
from ...analysis.nesting import Nest, Part, instances
from ...mapping.accumulators import WARP, Accumulator, cleared
from ...mapping.geometry import by_contiguity, count_of, unflatten
from ...mapping.launch import Launch
from ...mapping.serial import Place, promote, serial
from ...plan.nodes import BLOCK, Let, Step, store, walk_steps, when
from ...scheduling.reorder_policy import ReorderPolicy
from ..split_reduction import SplitReduction
from .matching import Match, matches
from .reshaping import innermost_loops
from .strip import FIRST, SLOT, WARP_NUMBER, WARPS, Strip
from .sweeps import Sweep, Unsuited

_SLOTS = {8: (7, 4), 24: (5, 4), 160: (3, 2)}
"""By the most operations in a loop's body, the points of a thread with a window and without one.

The first are odd, which spreads the lanes' windows over the banks of shared memory.
"""
_ENOUGH_WARPS, _FEWEST_WARPS = 32, 4
"""For one multiprocessor: those that hide its latencies, and those that give each of its schedulers one."""
_FEWEST_TAPS, _FEWEST_ITERATIONS = 4, 32
"""Of an innermost loop with a window, and of one without. Fewer do not repay the staging."""
_MOST_PHASES = 16
"""Past this, each lane stages from a cache line of its own, and the phases no longer find those in the cache."""
_SHORTEST_SLICE, _FEWEST_SLICES, _MOST_SLICES = 64, 3, 64
"""More slices would take the second launch too long, and fewer do not make up for it."""
_NUMBER = index("t2")


def coarsen(launch: Launch, chip: Chip, policy: ReorderPolicy, has_teams: bool) -> Iterator[tuple[Expr, Step]]:
    """Each kernel that suits the loops, and the sizes at which it pays. They are named after the launch's own."""
    if not launch.axes or any(launch.space.private.values()):
        return
    for match in matches(launch, by_contiguity(launch)[0], policy):
        if match.cost <= max(_SLOTS) and (space := launch.alternative().space).settings.tiles:
            own = replace(match.launch, space=space)
            with suppress(Unsuited):
                kernel = _StripKernel(replace(match, launch=own), launch.space.name, chip)
                yield kernel.pays(has_teams), kernel.launches()


def _slots(match: Match) -> int:
    if width := match.launch.space.settings.cta_n:
        slots = min(max(width // WARP, 1), 8)
        return (slots - 1) | 1 if match.slides else slots
    return next(slots for most, slots in _SLOTS.items() if match.cost <= most)[not match.slides]


class _StripKernel:
    def __init__(self, match: Match, replaced: str, chip: Chip) -> None:
        self._replaced = replaced
        self._match, self._launch, self._space, self._chip = match, match.launch, match.launch.space, chip
        self._strip = strip = Strip(match.launch, match.axis, _slots(match))
        self._in_loops = replace(strip, in_runs=match.slides)
        # The warps of a block take neighbouring rows, which find in the cache what they have in common.
        self._others = [each for each in by_contiguity(match.launch) if each.index is not match.axis.index]
        self._grid = [*self._others, Range.up_to(_NUMBER, ceil_div(match.axis.extent, strip.width))]
        self._warp, self._strips = BLOCK[0] * WARPS + WARP_NUMBER, count_of(self._grid)
        self._early = _before_slices(match) if self._space.settings.teams else None
        wanted = ONE if self._early is None else self._slice_count()
        point = self._warp * strip.width + strip.offset
        self._slices = SplitReduction.up_to(wanted, self._strips * strip.width, point)

    def _slice_count(self) -> Expr:
        if forced := self._space.settings.split_k_slices:
            return const(forced)
        room = const(_ENOUGH_WARPS * self._chip.multiprocessors) // self._strips
        count = minimum(minimum(room, self._launch.span(self._match.nests[0]).extent // _SHORTEST_SLICE), _MOST_SLICES)
        return select(count < _FEWEST_SLICES, 1, count)

    def pays(self, has_teams: bool) -> Expr:
        """There are warps enough, their strips are mostly full, and their points have mostly the same iterations.

        If the other kernel has no teams, any slices are better than its one thread for each point.
        """
        launch, strip, axis = self._launch, self._strip, self._match.axis
        suits = ((phases := self._match.phases) >= 1) & (phases <= _MOST_PHASES)
        if self._space.settings.cta_n:
            return suits
        middles = {each.index: each.start + each.extent // 2 for each in launch.axes.values()}
        at_middle = Substitution({**middles, FIRST: middles[axis.index] - strip.width // 2})
        are_many = self._strips * self._slices.count >= _FEWEST_WARPS * self._chip.multiprocessors
        terms = [are_many if has_teams else are_many | (self._slices.count > 1), axis.extent >= strip.width // 2]
        for sweep in innermost_loops(self._match.nests):
            own, together = sweep.range(launch.inside(launch.body.axes))[0], strip.range(sweep, strip.scanner)[0]
            terms.append(at_middle(own.extent) >= (phases * _FEWEST_TAPS if self._match.slides else _FEWEST_ITERATIONS))
            terms.append(at_middle(together.extent * 4 <= own.extent * 5))
        return suits & all_of(terms)

    def launches(self) -> Step:
        """Raises `Unsuited`."""
        launch, space, strip, slices = self._launch, self._space, self._strip, self._slices
        for name in space.private:
            space.put_on_stack(name, SLOT, strip.slots)
        place = Place(space, strip.scanner)
        steps: list[Step] = [*unflatten(self._warp, self._grid), Let(FIRST, strip.axis.start + _NUMBER * strip.width)]
        steps += self._zeroed({name: space.type_of(name) for name in space.private})
        for part in launch.body.parts:
            if isinstance(part, Nest) and part in self._match.nests:
                steps += self._in_order(part, place) if self._early is None else self._in_slices(part, place)
            else:
                runs = TRUE if self._early is None or part in self._early else slices.finishes
                steps += when(runs, self._each_point(strip, part, place))
        is_sliced = self._early is not None
        grid = ceil_div(self._strips, WARPS), slices.blocks if is_sliced else ONE
        choices: Choices = {"cta_n": 1 << (strip.width - 1).bit_length(), "tiles": True}
        choices = {**choices, "split_k_slices": slices.count} if is_sliced else choices
        body = when(self._warp < self._strips, steps)
        kernel = space.kernel(launch.line, self._summary, body, grid, WARP * WARPS, choices)
        return slices.launches(kernel) if is_sliced else kernel

    @property
    def _summary(self) -> str:
        kept = "a window in registers" if self._match.slides else "the operands that they share in shared memory"
        return f"{self._strip.slots} points for each thread, with {kept}, in place of {self._replaced} at large sizes"

    def _zeroed(self, types: Mapping[str, str]) -> list[Step]:
        """Points that do not exist compute on their registers too, and LLVM forbids a branch on an undefined value."""
        return self._strip.each_slot(store(name, SLOT, const(0, type)) for name, type in types.items())

    def _each_point(self, strip: Strip, part: Part, place: Place) -> list[Step]:
        return strip.each_slot(when(strip.exists, serial([part], place.at(strip.at_point(place.scanner)))))

    def _in_order(self, nest: Nest, place: Place) -> list[Step]:
        strip = self._strip
        before, after, inner = promote([nest], place.at(strip.at_point(place.scanner)), SLOT, strip.slots)
        cells = [register.memory for register in inner.registers.values()]
        loop = self._with_registers(nest, self._jammed(nest, inner.at(place.scanner)), cells)
        loading, storing = (strip.each_slot(when(strip.exists, steps)) for steps in (before, after))
        return [*self._zeroed({cell: self._space.memories[cell].type for cell in cells}), *loading, *loop, *storing]

    def _in_slices(self, nest: Nest, place: Place) -> list[Step]:
        """A slice has consecutive iterations, and the slices are combined in their order."""
        strip, slices, at_point = self._strip, self._slices, self._strip.at_point(place.scanner)
        sums = {
            original: Accumulator.new(self._space, in_cell_type(own), at_point.guard([m.points])[0], SLOT, strip.slots)
            for m in instances([nest])
            for original, own in m.reductions.items()
            if original in nest.reductions
        }
        accumulators = list(sums.values())
        loop = self._with_registers(nest, self._jammed(nest, replace(place, apart=sums), slices.count), [])
        handing = self._in_loops.handing_to(strip, [cell for each in accumulators for cell in each.cells])
        finishing = slices.instead_of([], accumulators, const(0), ONE)
        finishing += (step for each in accumulators for step in slices.commit(each))
        return [
            *strip.each_slot(cleared(accumulators)),
            *when(slices.starts, [*loop, *handing]),
            *strip.each_slot(when(strip.exists, finishing)),
        ]

    def _with_registers(self, nest: Nest, loop: list[Step], cells: Sequence[str]) -> list[Step]:
        """The loop gets the `cells`, and the scalars that outlive it, in its own order of the points."""
        arrays, accesses = self._space.scop.arrays, [s for s in walk_steps(loop) if isinstance(s, Load | Store)]
        scalars = (name for name in self._space.private if arrays[name].scope <= nest.depth)
        used = [name for name in (*cells, *scalars) if any(access.array == name for access in accesses)]
        changed = [name for name in used if name in written(accesses)]
        return [*self._strip.handing_to(self._in_loops, used), *loop, *self._in_loops.handing_to(self._strip, changed)]

    def _jammed(self, part: Part, place: Place, slices: Expr = ONE) -> list[Step]:
        strip = self._in_loops
        if not isinstance(part, Nest):
            return self._each_point(strip, part, place)
        bounds, inside = strip.range(part, place.scanner)
        start, length = bounds.start, bounds.extent
        if slices is not ONE:
            share = ceil_div(maximum(length, 0), slices)
            start += BLOCK[1] * share
            length = minimum(share, bounds.stop - start)
        most = ceil_div(self._launch.span(part).extent, slices)  # a bound that the watchdog's estimate can see
        bounds = replace(bounds, start=start, stop=start + minimum(length, most))
        if part in innermost_loops([part]):
            return when(bounds.guard, Sweep(strip, part, place.at(inside)).steps(bounds))
        return bounds.loop([step for inner in part.parts for step in self._jammed(inner, place.at(inside))], "rolled")


def _before_slices(match: Match) -> list[Part] | None:
    """The parts that each slice runs for itself. None unless one loop only reduces, and needs no more than those."""
    (nest, *others), launch = match.nests, match.launch
    arrays, private, parts = launch.space.scop.arrays, launch.space.private, launch.body.parts
    members = list(instances([nest]))
    own = [
        reduction
        for member in members
        for original, reduction in member.reductions.items()
        if original in nest.reductions
    ]
    stores = (access for member in members for access in member.statement.stores)
    kept = (access.array for access in stores if access.reduction not in nest.reductions)
    if (
        others
        or nest.kind != "reduction"
        or any(name not in private or arrays[name].scope <= nest.depth for name in kept)
    ):
        return None
    if any(reduction.narrows or reduction.op == "fmul" for reduction in own):
        return None
    early = [
        part
        for part in parts[: parts.index(nest)]
        if written(effect for member in instances([part]) for effect in member.body) <= private.keys()
    ]
    inside = {member.statement for member in instances([*early, nest])}
    incoming = (d for d in launch.body.dependences if d.sink in inside and d.source not in inside)
    return early if all(d.second.reduction in nest.reductions for d in incoming) else None
