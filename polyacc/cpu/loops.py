"""The code of one task: vectorisation, interchange, strip-mining and unroll-and-jam of its loops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import islpy as isl

from ..ppcg.analysis.loop_bounds import Range, Scanner
from ..ppcg.analysis.nesting import Nest, Part, instances, points_of
from ..ppcg.mapping.accumulators import Accumulator, cleared
from ..ppcg.mapping.launch import Launch
from ..ppcg.mapping.serial import Place, promote, serial, unless_idle
from ..ppcg.plan.nodes import If, Let, Loop, Step, for_range, rolled, walk_steps, when
from ..scop.expr import Expr, index, minimum
from ..scop.model import arrays_of
from .accumulators import LaneAccumulator, folded
from .cut_offs import cut_off
from .interiors import interior_of
from .patterns import Patterns
from .processor import Processor
from .tasks import Limits
from .vectorize import LANE, ROW, in_lanes, in_rows, is_plain, never_unrolled, suits_vectors
from .windows import with_fixed_windows

_JAMMED_ROWS = 4
_STRIP = 8
"""Rows that a loop down the columns takes at a time. The processor prefetches about that many streams."""
_RECURRENCES = 8
_AHEAD = 12
"""Rows. The hardware prefetcher misses a recurrence that goes down the columns, so it gets software prefetches."""
_LONG_SELECTION, _LONG_SUM = 128, 48
_GATHERED_LANES = 8
"""For a sum with guard digits, whose arithmetic outweighs loading its terms one by one."""
_WIDE = 16
"""Lanes. What so many leave over is worth narrower vectors, if each iteration has loops of its own."""


@dataclass(frozen=True)
class Free:
    """A loop whose iterations are independent, or only contribute to accumulators."""

    name: str
    parts: tuple[Part, ...]
    private: frozenset[str]
    """The temporaries of which an iteration needs its own copy."""
    limits: Limits | None = None

    def within(self, bounds: Range) -> Limits:
        return self.limits.within(bounds) if self.limits else Limits(bounds.start, bounds.stop)


class Loops:
    def __init__(self, launch: Launch, processor: Processor) -> None:
        self._space = launch.space
        self.patterns = Patterns(launch, processor)
        self.shared_out: list[Nest] = []
        """The inner loops whose iterations no longer run one after another."""
        self.remarks: dict[str, None] = {}
        self.units: dict[str, int] = {}
        """How many iterations of a loop run at a time, by its index."""

    def parts(self, parts: Sequence[Part], place: Place) -> list[Step]:
        each = (
            unless_idle(part, place, self.nest(part, place)) if isinstance(part, Nest) else serial([part], place)
            for part in parts
        )
        return [step for steps in each for step in steps]

    def nest(self, nest: Nest, place: Place, limits: Limits | None = None) -> list[Step]:
        if self.patterns.is_short(nest) and not limits:
            return serial([nest], place)
        inner = self.patterns.long_loops(nest.parts)
        # Reordering an extreme that numba cuts down could trap, which would cost a copy of the results.
        suited = self.patterns.is_contiguous(nest.parts, nest.name) and not any(r.narrows for r in nest.reductions)
        if nest.kind == "reduction" and not inner and not suited:
            self.shared_out.append(nest)  # by LLVM, if its flags allow
            return serial([nest], place)
        if nest.kind == "parallel" or (nest.kind == "reduction" and not inner):
            self.shared_out.append(nest)
            loop = self._cut_off(Free(nest.name, nest.parts, self.private_to(nest), limits), place)
            accumulators, inside = place.accumulating(loop.parts, nest.reductions - place.apart.keys(), LaneAccumulator)
            steps = self.free(loop, inside)
            steps = [*cleared(accumulators), *steps, *(step for each in accumulators for step in each.commit())]
            return self._unless_short(nest, place, steps, max(map(_least_length, accumulators), default=0))
        if not inner:
            return serial([nest], place)
        bounds, scanner = nest.range(place.scanner)
        return bounds.loop(self.parts(nest.parts, place.at(scanner)), "rolled")

    def _cut_off(self, loop: Free, place: Place) -> Free:
        if self.patterns.innermost(loop.parts) or not (cut := cut_off(loop.parts, loop.name, place.scanner.names)):
            return loop
        limits = loop.within(place.scanner.range(loop.name, points_of(loop.parts))[0])
        return replace(loop, parts=cut[1], limits=Limits(limits.start, minimum(limits.stop, cut[0])))

    @staticmethod
    def _unless_short(nest: Nest, place: Place, steps: list[Step], least: int) -> list[Step]:
        if not least:
            return steps
        bounds = nest.range(place.scanner)[0]
        if bounds.count and bounds.count < least:
            return serial([nest], place)
        return [If(bounds.extent < least, tuple(serial([nest], place)), tuple(steps))]

    def private_to(self, nest: Nest) -> frozenset[str]:
        used, space = arrays_of(instance.statement for instance in instances([nest])), self._space
        return frozenset(name for name in used if name in space.private and space.scop.arrays[name].scope > nest.depth)

    def goes_inside(self, parts: Sequence[Part], name: str) -> bool:
        """Whether the loop over `name` should be moved inside the others, so that memory is read row by row."""
        loops = self.patterns.innermost(parts)
        return self._is_best_along(parts, name) and any(self.patterns.crosses_rows(nest, name) for nest in loops)

    def _is_best_along(self, parts: Sequence[Part], name: str) -> bool:
        return all(self.patterns.streams(nest, name) for nest in self.patterns.innermost(parts))

    def _has_own_vectors(self, nest: Nest) -> bool:
        return nest.kind != "sequential" and self.patterns.streams(nest, nest.name)

    def rows(self, row: Free, outer: Sequence[tuple[Range, Limits]], place: Place) -> list[Step]:
        """The loops over the `outer` axes, the last of them outermost."""
        if not outer:
            return self.free(self._cut_off(row, place), place)
        axis, wanted = outer[-1]
        bounds, inside = place.scanner.range(axis.index.value, points_of(row.parts))
        limits, body = wanted.within(bounds), self.rows(row, outer[:-1], place.at(inside))
        return when(bounds.guard, [rolled(axis.index, limits.start, limits.stop, body)])

    def free(self, loop: Free, place: Place) -> list[Step]:
        patterns, parts, name = self.patterns, loop.parts, loop.name
        inner, lanes = patterns.innermost(parts), patterns.lanes(parts)
        if not loop.private and self.goes_inside(parts, name):
            return self._inside(loop, place)
        bounds, scanner = place.scanner.range(name, points_of(parts))
        limits, outside, place = loop.within(bounds), place, place.at(scanner)
        if not inner and (interior := interior_of(parts, index(name), {*self._space.scop.parameters.values()})):
            middle = interior.within(limits)
            edges = Limits(limits.start, middle.start), Limits(middle.stop, limits.stop)
            before, after = (self._one_by_one(loop, each, place) for each in edges)
            inside = self.free(replace(loop, parts=interior.parts, limits=middle), outside)
            return when(bounds.guard, [*before, *inside, *after])
        if steps := self._along_windows(loop, limits, place):
            return when(bounds.guard, steps)
        own_vectors = any(map(self._has_own_vectors, inner))
        if not inner:
            width = lanes * self._flat_vectors(parts, place) * patterns.is_contiguous(parts, name)
            if not width and any(each.partial.is_costly for each in self._accumulators(parts, place)):
                width = min(lanes, _GATHERED_LANES) * patterns.only_reads(parts)
        elif self._is_best_along(parts, name):
            width = lanes * self._vectors(parts)
        else:
            width = 0 if own_vectors else _RECURRENCES
        steps = self._across(loop, limits, place, width, lambda: serial(parts, place))
        return when(bounds.guard, steps or self._one_by_one(loop, limits, place))

    def _along_windows(self, loop: Free, limits: Limits, place: Place) -> list[Step]:
        """Empty unless the loops inside slide with this one. An accumulator's terms are in the unshifted indices."""
        parts, patterns = with_fixed_windows(loop.parts, loop.name), self.patterns
        if not parts or self._accumulators(parts, place):
            return []
        if not (patterns.is_contiguous(parts, loop.name) and self._is_best_along(parts, loop.name)):
            return []
        width = patterns.lanes(parts) * (self._vectors(parts) if patterns.innermost(parts) else 1)
        return self._across(replace(loop, parts=parts), limits, place, width, lambda: serial(parts, place))

    def _vectors(self, parts: Sequence[Part]) -> int:
        """How many to keep under way, so that none waits for its last result."""
        return 4 if self.patterns.is_light(parts) else 2

    def _flat_vectors(self, parts: Sequence[Part], place: Place) -> int:
        """The same for an innermost loop. Without a sum to wait for, two only save on counting and on broadcasts."""
        if accumulators := self._accumulators(parts, place):
            if any(each.reduction.op == "select" for each in accumulators):
                return 1
            return 2 if any(each.partial.is_costly for each in accumulators) else self._vectors(parts)
        if self.patterns.has_opaque_reads(parts):
            return 4  # they share its tests of bounds
        return 2 if self.patterns.is_light(parts) and self.patterns.lanes(parts) <= 8 else 1

    @staticmethod
    def _accumulators(parts: Sequence[Part], place: Place) -> list[Accumulator]:
        found = (place.apart.get(reduction) for instance in instances(parts) for reduction in instance.reductions)
        return [accumulator for accumulator in found if isinstance(accumulator, Accumulator)]

    def _with_memories(self, build: Callable[[], list[Step]]) -> tuple[list[Step], set[str]]:
        """Some steps, and the registers and accumulators that were made for them."""
        before = set(self._space.memories)
        return build(), self._space.memories.keys() - before

    def _across(
        self, loop: Free, limits: Limits, place: Place, width: int, build: Callable[[], list[Step]]
    ) -> list[Step]:
        if not width or not all(map(self._space.is_on_stack, loop.private)):
            return []
        body, registers = self._with_memories(build)
        inner = () if self._is_best_along(loop.parts, loop.name) else self.patterns.innermost(loop.parts)
        ahead = {index(nest.name): index(nest.name) + _AHEAD for nest in inner}
        private, accumulators = {*loop.private, *registers}, self._accumulators(loop.parts, place)
        return self.in_lanes(index(loop.name), limits, width, body, private, accumulators, ahead)

    def in_lanes(
        self,
        name: Expr,
        limits: Limits,
        width: int,
        body: list[Step],
        private: set[str],
        accumulators: Sequence[Accumulator] = (),
        ahead: Mapping[Expr, Expr] | None = None,
    ) -> list[Step]:
        """Vectors for as long as they are full. Each lane has its own accumulators. Empty if the body is not suited.

        for i: s += f(i)   ->   for i0 by 16: lanes += f(i0 : i0 + 16);   s += sum(lanes);   for the rest: s += f(i)
        """
        if not width or not suits_vectors(body, name.value):
            return []
        first, end = self._space.index(), limits.whole(width)
        partials = {a: a.memories(self._space.stack, width) for a in accumulators}
        steps = cleared(partials)
        steps.append(rolled(first, limits.start, end, [Let(name, first + LANE), *body], width))
        steps += (step for a, own in partials.items() for step in a.save(own, LANE))
        cells = {cell for accumulator in accumulators for cell in accumulator.cells}
        vectors: list[Step] = [in_lanes(width, steps, private | cells, ahead)]
        vectors += (step for a, own in partials.items() for step in folded(a, own, width))
        rest: list[Step] = [rolled(name, end, limits.stop, never_unrolled(body))]
        if width >= _WIDE and not accumulators and any(isinstance(step, Loop) for step in walk_steps(body)):
            rest = self.in_lanes(name, Limits(end, limits.stop), min(width // 4, _WIDE // 2), body, private)
        self.remarks["vectors"], self.units[name.value] = None, width
        return [*when(limits.start < end, vectors), *rest]

    def _one_by_one(self, loop: Free, limits: Limits, place: Place) -> list[Step]:
        """The loops inside get the vectors. Rows run side by side, to share loads and overlap their chains of sums."""
        name, inner = index(loop.name), self.patterns.innermost(loop.parts)
        body, registers = self._with_memories(lambda: self.parts(loop.parts, place))
        if not inner:  # LLVM may still find vectors
            return [for_range(name, limits.start, limits.stop, body)]
        if not self._gains_from_jamming(loop, inner, body):
            return [rolled(name, limits.start, limits.stop, body)]
        first, end = self._space.index(), limits.whole(_JAMMED_ROWS)
        rows = in_rows(_JAMMED_ROWS, [Let(name, first + ROW), *body], {*loop.private, *registers})
        self.remarks[f"{_JAMMED_ROWS} rows at a time"] = None
        if self.patterns.shares_loads(inner[0], loop.name):  # otherwise, a few long rows are better off as tasks
            self.units[loop.name] = _JAMMED_ROWS
        return [
            rolled(first, limits.start, end, [rows], _JAMMED_ROWS),
            rolled(name, end, limits.stop, body),
        ]

    def _gains_from_jamming(self, loop: Free, inner: Sequence[Nest], body: Sequence[Step]) -> bool:
        (nest, *others), patterns = inner, self.patterns
        if others or nest not in loop.parts or nest.kind != "reduction" or len(nest.reductions) > 1:
            return False
        if not self._space.settings.tiles or not all(map(self._space.is_on_stack, loop.private)):
            return False
        return patterns.is_light([nest]) and is_plain(body) and suits_vectors(body, loop.name)

    def _inside(self, loop: Free, place: Place) -> list[Step]:
        """Move the loop inside the others. An innermost one is cut into strips, over which cells stay in registers.

        for j: for i: y[j] += A[i, j]   ->   for i0 by 8: for j: r = y[j]; for i in i0 : i0 + 8: r += A[i, j]; y[j] = r
        """
        steps: list[Step] = []
        for is_long, group in groupby(loop.parts, lambda part: bool(self.patterns.long_loops([part]))):
            if not is_long:
                steps += self.free(replace(loop, parts=tuple(group)), place)
                continue
            for nest in group:
                assert isinstance(nest, Nest)
                steps += self._in_strips(loop, nest, place) or self.around(loop, nest, place)
        return steps

    def around(self, loop: Free, nest: Nest, place: Place) -> list[Step]:
        """The nest's loop, with the free one inside it."""
        bounds, scanner = nest.range(place.scanner)
        return bounds.loop(self._inside(replace(loop, parts=nest.parts), place.at(scanner)), "rolled")

    def _in_strips(self, loop: Free, nest: Nest, place: Place) -> list[Step]:
        if self.patterns.long_loops(nest.parts):
            return []
        bounds, scanner = place.scanner.range(loop.name, points_of([nest]))
        (own, inside), first = nest.range(scanner), self._space.index()
        if loop.name in own.guard.free | own.start.free | own.stop.free:
            return []

        def strip() -> list[Step]:
            before, after, inner = promote([nest], place.at(scanner))
            body = tuple(serial(nest.parts, inner.at(inside)))
            return [*before, for_range(own.index, first, minimum(first + _STRIP, own.stop), body), *after]

        width = self.patterns.lanes([nest]) * self._vectors([nest])
        across = self._across(replace(loop, parts=(nest,)), loop.within(bounds), place, width, strip)
        strips = rolled(first, own.start, own.stop, across, _STRIP)
        return when(bounds.guard & own.guard, [strips]) if across else []


def scan(
    names: Sequence[Expr], points: Sequence[isl.Set], scanner: Scanner, build: Callable[[Scanner], list[Step]]
) -> list[Step]:
    """Plain loops over `names`, the first outermost, around what `build` makes."""
    if not names:
        return build(scanner)
    bounds, inside = scanner.range(names[0].value, points)
    return bounds.loop(scan(names[1:], points, inside, build), "rolled")


def _least_length(accumulator: Accumulator) -> int:
    """The least trip count that repays vectors, if their lanes have ties to settle or guard digits to keep."""
    if accumulator.reduction.op == "select":
        return _LONG_SELECTION
    return _LONG_SUM if accumulator.partial.is_costly else 0
