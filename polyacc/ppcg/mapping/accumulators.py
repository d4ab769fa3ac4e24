"""Where partial results of reductions live, and how threads, warps and blocks combine them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from ...scop.effects import Effect, Load, Store, Trap, prune
from ...scop.expr import TRUE, ZERO, Expr, all_of, const, differs, lift, make, maximum, minimum, power_of_two
from ...scop.partials import Partial, Selection, State, for_bins
from ...scop.reductions import Reduction
from ..plan.nodes import Atomic, Barrier, Fence, Finally, If, Loop, Shuffle, Step, for_range, load, store, when
from .workspace import Workspace

WARP = 32


@dataclass(frozen=True, eq=False)
class Accumulator:
    """The state of a `Partial` in memory, which is by default a thread's registers."""

    space: Workspace
    partial: Partial
    cells: tuple[str, ...]
    """A memory for each part of the state."""
    slot: Expr = ZERO
    present: Expr = TRUE
    """Whether any instance contributes. If none does, the reduction's cell may not even exist."""

    @classmethod
    def new(cls, space: Workspace, partial: Partial, present: Expr = TRUE, slot: Expr = ZERO, slots: int = 1) -> Self:
        """With `slots`, a thread has one for each of that many points, and `slot` tells them apart."""
        return cls(space, partial, tuple(space.stack(part.type, slots) for part in partial.identity), slot, present)

    @property
    def reduction(self) -> Reduction:
        return self.partial.reduction

    def kept_in(self, memories: Sequence[str], slot: Expr) -> Accumulator:
        return replace(self, cells=tuple(memories), slot=slot)

    def memories(self, allocate: Callable[[str, int], str], size: int) -> list[str]:
        """Room for `size` states."""
        return [allocate(part.type, size) for part in self.partial.identity]

    def global_memories(self, size: Expr, volatile: bool = False) -> list[str]:
        return [self.space.lasting(part.type, size, volatile) for part in self.partial.identity]

    def scratch(self, size: int) -> list[str]:
        return [self.space.scratch(k, part.type, size) for k, part in enumerate(self.partial.identity)]

    def _read(self, memories: Sequence[str], offset: Expr) -> tuple[list[Load], State]:
        state = [self.space.var(part.type) for part in self.partial.identity]
        return [load(memory, offset, part) for memory, part in zip(memories, state, strict=True)], state

    def _write(self, memories: Sequence[str], offset: Expr, state: State) -> list[Store]:
        return [store(memory, offset, part) for memory, part in zip(memories, state, strict=True)]

    def read(self) -> tuple[list[Load], State]:
        return self._read(self.cells, self.slot)

    def write(self, state: State) -> list[Store]:
        return self._write(self.cells, self.slot, state)

    def apply(self, old: Expr, memory: str, offset: Expr | int) -> list[Step]:
        """Store what the partial result makes of the value `old`."""
        loads, state = self.read()
        return [*loads, store(memory, offset, self.partial.finish(old, state)[0])]

    def _update(self, change: Callable[[State], State]) -> list[Effect]:
        loads, state = self.read()
        return [*loads, *self.write(change(state))]

    def clear(self) -> list[Step]:
        return [*self.write(self.partial.identity)]

    def contribute(self) -> list[Step]:
        return when(self.partial.guard, self._update(self.partial.accumulate))

    def add(self, other: State, condition: Expr = TRUE) -> list[Effect]:
        """Without a branch."""
        return self._update(lambda state: self.partial.combine_if(condition, state, other))

    def save(self, memories: Sequence[str], offset: Expr) -> list[Step]:
        loads, state = self.read()
        return [*loads, *self._write(memories, offset, state)]

    def absorb(self, memories: Sequence[str], offset: Expr) -> list[Step]:
        loads, state = self._read(memories, offset)
        return [*loads, *self.add(state)]

    def _finishing(self) -> tuple[list[Load], State, Load, list[Store]]:
        """The loads of the state, that state, the load of the reduction's first cell, and the stores to its cells."""
        (loads, state), updates = self.read(), self.reduction.updates
        first, old = updates[0], self.space.var(updates[0].value.type)
        values = zip(updates, self.partial.finish(old, state), strict=True)
        fetch = Load((), first.line, first.array, first.subscripts, old, first.in_bounds)
        return loads, state, fetch, [replace(update, guard=(), value=value) for update, value in values]

    def commit(self) -> list[Step]:
        """Fold the partial result into the reduction's own cells. What the source may leave alone is not stored to."""
        loads, state, fetch, stores = self._finishing()
        if isinstance(self.partial, Selection):
            wins = self.partial.replaces(fetch.result, state)
            steps = when(wins, stores) if wins is TRUE else [fetch, *when(wins, stores)]
            return [*loads, *when(self.partial.is_occupied(state), steps)]
        (update,), is_conditional = stores, self.partial.guard is not TRUE or self.reduction.is_extreme
        if is_conditional and self.space.scop.arrays[update.array].buffer:
            update = replace(update, guard=(differs(update.value, fetch.result),))
        return when(self.present, [*loads, fetch, update])

    def commit_as_statement(self) -> tuple[Effect, ...]:
        """The same as a statement's body, for cells that surely exist, and that `promote` may keep in registers."""
        loads, state, fetch, stores = self._finishing()
        changes = self.partial.is_occupied(state) & self.partial.replaces(fetch.result, state)
        stores = [replace(each, guard=() if changes is TRUE else (changes,)) for each in stores]
        return (*loads, *prune([fetch, *stores], set()))

    def _butterfly(self, levels: Expr) -> Step:
        level = self.space.index()
        loads, state = self.read()
        theirs = [self.space.var(part.type) for part in state]
        mask = power_of_two(level)
        shuffles = [Shuffle(other, mine, mask) for mine, other in zip(state, theirs, strict=True)]
        stores = self.write(self.partial.combine(state, theirs))
        return Loop(level, ZERO, levels, (*loads, *shuffles, *stores), hint="unroll" if levels.op == "const" else "")

    def gather_neighbours(self, thread: Expr, levels: Expr, most_threads: int, everywhere: bool = False) -> list[Step]:
        """Leave in the first of each `2 ** levels` consecutive threads, or `everywhere`, the result of them all."""
        scratch = self.scratch(most_threads // WARP)
        lane, warp = _low_bits(thread, lift(5)), make("lshr", "i64", thread, const(5))
        beyond = maximum(levels - 5, 0)  # the host computes the shifts by it even for a team within one warp
        warps, other = power_of_two(beyond), _low_bits(lane, beyond) if everywhere else lane
        across_warps = [
            *when(lane.equals(0), self.save(scratch, warp)),
            Barrier(),
            *self.clear(),
            *when(other < warps, self.absorb(scratch, warp - _low_bits(warp, beyond) + other)),
            Barrier(),
            self._butterfly(beyond),
        ]
        return [self._butterfly(minimum(levels, 5)), *when(levels > 5, across_warps)]

    def gather_strided(self, thread: Expr, stride: Expr, count: Expr, most_threads: int) -> list[Step]:
        """Leave in each of the first `stride` threads the result of the `count` threads that are `stride` apart."""
        scratch = self.scratch(most_threads)
        other = self.space.index()
        combining = for_range(other, 1, count, self.absorb(scratch, thread + other * stride))
        return when(count > 1, [*self.save(scratch, thread), Barrier(), *when(thread < stride, [combining]), Barrier()])


def _low_bits(value: Expr, count: Expr) -> Expr:
    return value & (power_of_two(count) - 1)


def cleared(accumulators: Iterable[Accumulator]) -> list[Step]:
    return [step for accumulator in accumulators for step in accumulator.clear()]


class RowSum(Accumulator):
    """Collects what an opaque loop would add to one cell by an atomic update in each round."""

    def commit(self) -> list[Step]:
        (loads, (value,)), (update,) = self.read(), self.reduction.updates
        atomic = Atomic(self.reduction.op, update.array, update.subscripts, value)
        return [*loads, *when(differs(value, self.partial.identity[0]), [atomic])]


def atomically(reduction: Reduction, divert: Callable[[Atomic], Step] = lambda atomic: atomic) -> list[Step]:
    """One contribution, made straight to memory. That to a float32 is a float64, for copies that have guard digits."""
    (update,) = reduction.updates
    atomic = divert(Atomic(reduction.op, update.array, update.subscripts, for_bins(reduction).term[0]))
    checked = If(all_of(update.in_bounds), (atomic,), (Trap((), update.line),)) if update.in_bounds else atomic
    return when(all_of(update.guard), [checked])


def gather_grid(
    accumulators: Sequence[Accumulator],
    thread: Expr,
    levels: Expr,
    block: Expr,
    blocks: Expr,
    most_threads: int,
    most_blocks: int,
) -> list[Step]:
    """Combine the results of all the threads of a launch, in an order that does not vary from run to run.

    Each block stores its result and takes a ticket. The block with the last ticket combines them.
    """
    space = accumulators[0].space
    partials = {each: each.global_memories(const(most_blocks), volatile=True) for each in accumulators}
    ticket, seen, other = space.var("i32"), space.var("i32"), space.index()
    announcement, leader = space.shared("i32", 1), thread.equals(0)
    steps: list[Step] = []
    finishing: list[Step] = [Fence()]
    for accumulator, memories in partials.items():
        steps += accumulator.gather_neighbours(thread, levels, most_threads)
        steps += when(leader, accumulator.save(memories, block))
        absorbing = for_range(other, thread, blocks, accumulator.absorb(memories, other), power_of_two(levels))
        finishing += [*accumulator.clear(), absorbing, *accumulator.gather_neighbours(thread, levels, most_threads)]
    counter = space.counter()
    taking = Atomic("add", counter, (ZERO,), const(1, "i32"), ticket)
    steps += when(leader, [Fence(), taking, Fence(), store(announcement, 0, ticket)])
    commits = (step for accumulator in accumulators for step in accumulator.commit())
    finishing.append(Finally(leader, (*commits, store(counter, 0, const(0, "i32")))))
    is_last = make("sext", "i64", seen).equals(blocks - 1)
    return [*steps, Barrier(), load(announcement, 0, seen), *when(is_last, finishing)]
