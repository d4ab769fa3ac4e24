"""Unroll-and-jam of an innermost loop, with its operands in shared memory and a sliding window in registers.

    for p: for k: s[p] += x[p + k] * h[k]
    ->   for chunk: stage x and h; for k: shift one element into window; for slot: s[slot] += window[slot] * h[k]

Each point keeps the order of its iterations, so no result changes. Only a filter that decimates, as in
`x[4 * p + k]`, takes every fourth iteration first, since the window slides by one element in those.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from ....scop.effects import Effect, Load, Store, rewrite
from ....scop.expr import (
    BYTES,
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Expr,
    Substitution,
    all_of,
    ceil_div,
    conjuncts,
    const,
    maximum,
    minimum,
)
from ....scop.names import SCHEDULED
from ...analysis.linear import Linear
from ...analysis.loop_bounds import Range
from ...analysis.nesting import Nest, points_of
from ...mapping.accumulators import WARP
from ...mapping.serial import Place, serial
from ...plan.nodes import If, Let, Step, WarpBarrier, load, rolled, store, unrolled, when
from ...plan.straight_line import straightened
from .matching import Motion, motion_of
from .strip import FIRST, LANE, SLOT, WARP_NUMBER, WARPS, Strip

_CHUNK = 2 * WARP
"""The most iterations that are staged at a time."""
_UNROLLED = 4
"""The iterations of a group, where no window asks for another number."""
_MOST_BYTES = 256
"""Of the operands that a thread holds, which is a quarter of its registers."""
_INEQUALITIES = ("slt", "sle", "sgt", "sge")


class Unsuited(Exception):
    """A loop has more operands than a thread can hold."""


@dataclass(frozen=True, eq=False)
class _Operand:
    access: Load
    motion: Motion
    registers: str


class Sweep:
    def __init__(self, strip: Strip, nest: Nest, place: Place) -> None:
        """`place` is that of the whole warp, inside the loop. Raises `Unsuited`."""
        self._strip, self._space, self._nest = strip, place.space, nest
        self._index = strip.launch.span(nest).index
        self._group = strip.slots if strip.in_runs else min(strip.slots, _UNROLLED)
        self._start, self._count = self._space.index(), self._space.index()
        self._operands: dict[object, _Operand] = {}
        scanner = strip.at_point(place.scanner)
        hull = scanner.visible(points_of([nest])).remove_divs().simple_hull().to_set()
        within, inside = scanner.guard([hull])
        if (effects := straightened(when(within, serial(nest.parts, place.at(inside))))) is None:
            raise Unsuited
        self._edges = self._edge_tests(effects)
        passed = Substitution({**dict.fromkeys(self._edges, TRUE), **{~test: FALSE for test in self._edges}})
        self._at_edges, self._inside = (
            [self._as_operand(effect) or self._speculated(effect) for effect in version]
            for version in (effects, rewrite(effects, passed))
        )
        held = (self._space.memories[each.registers] for each in self._operands.values())
        if sum(memory.size.value * BYTES[memory.type] for memory in held) > _MOST_BYTES:
            raise Unsuited
        moving = (each for each in self._operands.values() if each.motion.with_loop)
        self._staged = {each: self._space.shared(each.access.result.type, WARPS * self._room(each)) for each in moving}
        if not self._staged:
            raise Unsuited
        self._phases = maximum(next((each.motion.phases for each in self._staged if each.motion.slides), ONE), 1)

    def _edge_tests(self, effects: Sequence[Effect]) -> list[Expr]:
        """The linear inequalities in the guards. One that holds at the corners of a chunk holds all through it."""
        tests: list[Expr] = []
        for term in (term for effect in effects for term in effect.guard):
            is_new = term.op in _INEQUALITIES and term not in tests and ~term not in tests
            if is_new and term.free and term.varies_only_with(*SCHEDULED) and all(map(self._is_linear, term.args)):
                tests.append(term)
        return tests

    def _is_linear(self, value: Expr) -> bool:
        form = Linear.of(value)
        is_small = self._strip.scanner.affine.value(value) is not None
        return is_small and all(form.slope(name) is not None for name in (self._strip.axis.index, self._index))

    def _as_operand(self, effect: Effect) -> _Operand | None:
        strip = self._strip
        if not isinstance(effect, Load):
            return None
        if not (motion := motion_of(strip.launch, effect, strip.axis.index, self._index)):
            return None
        key = effect.array, tuple(map(Linear.of, effect.subscripts))
        if key not in self._operands:
            registers = self._space.stack(effect.result.type, strip.slots if motion.with_point else 1)
            self._operands[key] = _Operand(effect, motion, registers)
        return replace(self._operands[key], access=effect)

    def _speculated(self, effect: Effect) -> Effect:
        """A point that does not exist may compute in its registers, and nothing else."""
        is_own = isinstance(effect, Load | Store) and effect.array in {*self._space.memories, *self._space.private}
        return effect if is_own else replace(effect, guard=conjuncts(self._strip.exists, *effect.guard))

    def _room(self, operand: _Operand) -> int:
        return self._strip.width * operand.motion.with_point + _CHUNK

    def steps(self, bounds: Range) -> list[Step]:
        """A chunk that touches no edge runs a copy of the body without the tests for them."""
        strip, start, count, phases = self._strip, self._start, self._count, self._phases
        corners = product((FIRST, strip.last), (start, start + (count - 1) * phases))
        places = [Substitution({strip.axis.index: p, self._index: k}) for p, k in corners]
        is_inside = all_of(at(test) for test in self._edges for at in places)
        work = self._chunk(self._inside)
        if self._edges:
            work = [If(is_inside, tuple(work), tuple(self._chunk(self._at_edges)))]
        length = _CHUNK // self._group * self._group
        fetches, deposits = zip(*map(self._staging, self._staged), strict=True)
        body = [Let(count, minimum(ceil_div(bounds.stop - start, phases), length)), *fetches, *deposits]
        body += [WarpBarrier(), *work, WarpBarrier()]
        fixed = (step for each in self._operands.values() if each not in self._staged for step in self._fixed(each))
        if phases is ONE:
            return [*fixed, rolled(start, bounds.start, bounds.stop, body, length)]
        chunks = rolled(start, bounds.start + (phase := self._space.index()), bounds.stop, body, phases * length)
        return [*fixed, rolled(phase, 0, phases, [chunks])]

    def _fetch(self, operand: _Operand, point: Expr, iteration: Expr, *guard: Expr) -> Load:
        """An element outside the array is one that no instance reads."""
        at, access = Substitution({self._strip.axis.index: point, self._index: iteration}), operand.access
        subscripts = tuple(map(at, access.subscripts))
        extents = self._space.scop.arrays[access.array].extents
        inside = ((s >= 0) & (s < n) for s, n in zip(subscripts, extents, strict=True))
        result = self._space.var(access.result.type)
        return replace(access, guard=conjuncts(*guard, *inside), subscripts=subscripts, result=result)

    def _fixed(self, operand: _Operand) -> list[Step]:
        """Load before the loop what does not change in it."""
        strip, is_own = self._strip, operand.motion.with_point
        fetch = self._fetch(operand, strip.axis.index if is_own else FIRST, ZERO)
        steps: list[Step] = [fetch, store(operand.registers, SLOT if is_own else 0, fetch.result)]
        return strip.each_slot(steps) if is_own else steps

    def _staging(self, operand: _Operand) -> tuple[Step, Step]:
        """The loads of a chunk, none of which waits for another, and their stores to shared memory."""
        space, room, turn = self._space, self._room(operand), self._space.index()
        slides, position = operand.motion.slides, turn * WARP + LANE
        needed = self._count + (self._strip.width - 1 if slides else 0)

        def fetch(element: Expr, *guard: Expr) -> Load:
            if slides:
                return self._fetch(operand, FIRST + element - self._lead(operand), self._start, *guard)
            return self._fetch(operand, FIRST, self._start + element * self._phases, *guard)

        def each_turn(access: Load) -> Step:
            return unrolled(turn, room // WARP, [access, store(kept, turn, access.result)])

        kept = space.stack(operand.access.result.type, room // WARP)
        fetching = each_turn(tested := fetch(position, position < needed))
        if slides and all(map(self._is_linear, operand.access.subscripts)):
            is_inside = all_of((*fetch(ZERO).guard, *fetch(needed - 1).guard))
            untested = replace(tested, guard=((turn < self._strip.slots) | (position < needed),))
            fetching = If(is_inside, (each_turn(untested),), (fetching,))
        deposit = space.move(kept, turn, self._staged[operand], WARP_NUMBER * room + position)
        return fetching, unrolled(turn, room // WARP, deposit)

    def _lead(self, operand: _Operand) -> Expr:
        """Where in shared memory the first point's first element lies. A window that moves backwards starts late."""
        return self._count - 1 if operand.motion.with_loop < 0 else ZERO

    def _chunk(self, effects: Sequence[Effect | _Operand]) -> list[Step]:
        """A window turns through its registers once in a group of iterations, so nothing is ever moved."""
        first, slots = self._space.index(), self._strip.slots
        filling: list[Step] = []
        for operand in (each for each in self._staged if each.motion.slides):
            held = range(slots - 1) if operand.motion.with_loop > 0 else range(1, slots)
            filling += (step for element in held for step in self._take(operand, ZERO, element))
        group: list[Step] = []
        for number in reversed(range(self._group)):
            body = self._strip.each_slot(self._body(effects, number))
            position = self._start + first * self._phases + self._phases * number
            iteration = [Let(self._index, position), *self._taking(first, number), *body]
            group = when(first + number < self._count if number else TRUE, [*iteration, *group])
        return [*filling, rolled(first, 0, self._count, group, self._group)]

    def _taking(self, first: Expr, number: int) -> Iterator[Step]:
        """What is new in one iteration of a group."""
        for operand in self._staged:
            is_ahead = operand.motion.slides and operand.motion.with_loop > 0
            yield from self._take(
                operand, first, number * operand.motion.with_loop + (self._strip.slots - 1) * is_ahead
            )

    def _take(self, operand: _Operand, first: Expr, element: int) -> Sequence[Step]:
        """The `element` counts from the one that the thread's first point reads in the iteration `first`."""
        motion, slots = operand.motion, self._strip.slots
        origin = WARP_NUMBER * self._room(operand) + LANE * (slots * motion.with_point) + self._lead(operand)
        register = element % slots if motion.slides else 0
        return self._space.move(
            self._staged[operand], origin + first * motion.with_loop + element, operand.registers, register
        )

    def _body(self, effects: Sequence[Effect | _Operand], number: int) -> Iterator[Effect]:
        for effect in effects:
            if isinstance(effect, _Operand):
                motion, slots = effect.motion, self._strip.slots
                register = (SLOT + number * motion.with_loop % slots) % slots if motion.with_point else const(0)
                yield load(effect.registers, register, effect.access.result)
            else:
                yield effect
