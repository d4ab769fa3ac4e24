"""The code of a team: threads that work on one point together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from ...scop.effects import Effect, Load, accesses, written
from ...scop.expr import ONE, TRUE, ZERO, Expr, conjuncts, make, power_of_two, select
from ..analysis.loop_bounds import Range, Scanner
from ..analysis.nesting import Nest, Part, instances, nests_in
from ..mapping.accumulators import Accumulator
from ..mapping.launch import Launch
from ..mapping.serial import Cell, Place, Register, effects_of, serial
from ..plan.nodes import THREAD, Barrier, Let, Loop, Step, store, when
from .split_reduction import SplitReduction

_MOST_COLLAPSED = 64


@dataclass(frozen=True)
class Team:
    shared: Sequence[Nest]
    """The loops that are dealt out to its lanes."""
    levels: Expr
    """It has 2 ** levels lanes."""
    block_levels: Expr
    neighbours: bool
    """Whether its lanes are consecutive threads. If not, the teams of a block are."""
    most_threads: int
    slices: SplitReduction | None = None

    @property
    def per_block(self) -> Expr:
        return power_of_two(self.block_levels - self.levels)

    @property
    def lane(self) -> Expr:
        return THREAD[0] if self.per_block is ONE else self._digits[not self.neighbours]

    @property
    def number(self) -> Expr:
        """Within the block."""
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
        loads, inner = _hoisted(nest, inner)
        lane, lanes, slices = self.lane, power_of_two(self.levels), self.slices
        first, step = slices.share(lane, lanes) if slices else (lane, lanes)
        work = when(bounds.guard, [*loads, _strided(nest, inner.at(inside), bounds, first, step)])
        steps = [step for accumulator in accumulators for step in accumulator.clear()]
        steps += when(active, slices.instead_of(work, accumulators, lane, lanes) if slices else work)
        for accumulator in accumulators:
            steps += self._gather(accumulator)
            steps += when(active & lane.equals(0), slices.commit(accumulator) if slices else accumulator.commit())
        return [*steps, Barrier()]

    def _gather(self, accumulator: Accumulator) -> list[Step]:
        if self.neighbours:
            return accumulator.gather_neighbours(THREAD[0], self.levels, self.most_threads)
        return accumulator.gather_strided(THREAD[0], self.per_block, power_of_two(self.levels), self.most_threads)


def iterations(launch: Launch, nest: Nest) -> Expr:
    """The most that a shared loop has to deal out."""
    span, inside = nest.range(launch.scanner)
    collapsed = _short_inner(nest, inside)
    return select(span.guard, span.extent * ((collapsed and collapsed[1].count) or 1), ZERO)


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
            if (
                not fixed
                or access.guard
                or access.in_bounds
                or cell in registers
                or access.array not in space.scop.written
            ):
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
        return Loop(bounds.index, bounds.start + lane, bounds.stop, tuple(serial(nest.parts, place)), lanes)
    inner, short, innermost = collapsed
    flat, count = place.space.index(), short.count or 1
    bind = [Let(bounds.index, bounds.start + flat // count), Let(short.index, short.start + flat % count)]
    body = when(short.guard & (short.index < short.stop), serial(inner.parts, place.at(innermost)))
    return Loop(flat, lane, bounds.extent * count, (*bind, *body), lanes)
