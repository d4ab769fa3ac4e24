"""Partial results of reductions, and how threads, warps and blocks combine them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...scop.effects import Load, Trap
from ...scop.expr import FALSE, TRUE, ZERO, Expr, all_of, const, differs, lift, make, maximum, minimum, select
from ...scop.reductions import Reduction
from ..plan.nodes import Atomic, Barrier, Fence, If, Loop, Memory, Shuffle, Step, load, store, when
from .partials import Partial, State, atomic_term, representation
from .workspace import Workspace

WARP = 32


@dataclass(frozen=True, eq=False)
class Accumulator:
    """One thread's share of a reduction.

    The state of a selection is its values, then the source's loop indices at which they arose (which
    settles ties as the source would), then whether there were any values at all.
    """

    space: Workspace
    reduction: Reduction
    position: tuple[Expr, ...]
    present: Expr
    """Whether any instance contributes. If none does, the cell may not even exist."""
    cells: tuple[str, ...]
    slot: Expr = ZERO

    @staticmethod
    def new(space: Workspace, reduction: Reduction, position: Sequence[Expr], present: Expr) -> Accumulator:
        blank = Accumulator(space, reduction, tuple(position), present, ())
        return replace(blank, cells=tuple(space.stack(part.type) for part in blank._empty))

    def kept_in(self, memories: Sequence[str], slot: Expr) -> Accumulator:
        return replace(self, cells=tuple(memories), slot=slot)

    @property
    def _selects(self) -> bool:
        return self.reduction.op == "select"

    @property
    def _partial(self) -> Partial:
        return representation(self.reduction)

    @property
    def _empty(self) -> State:
        if not self._selects:
            return self._partial.empty
        values = [update.value for update in self.reduction.updates]
        return [*(const(0, part.type) for part in (*values, *self.position)), FALSE]

    def _merged(self, ours: State, theirs: State) -> State:
        if not self._selects:
            return self._partial.merged(ours, theirs)
        count, later = len(self.reduction.updates), FALSE
        for mine, other in reversed(list(zip(ours[count:-1], theirs[count:-1], strict=True))):
            later = (other > mine) | (other.equals(mine) & later)
        wins = select(later, self.reduction.beats(theirs[0], ours[0]), ~self.reduction.beats(ours[0], theirs[0]))
        take = theirs[-1] & (~ours[-1] | wins)
        return [select(take, other, mine) for mine, other in zip(ours, theirs, strict=True)]

    def _read(self, memories: Sequence[str], offset: Expr) -> tuple[list[Step], State]:
        state = [self.space.var(part.type) for part in self._empty]
        return [load(memory, offset, part) for memory, part in zip(memories, state, strict=True)], state

    def _write(self, memories: Sequence[str], offset: Expr, state: State) -> list[Step]:
        return [store(memory, offset, part) for memory, part in zip(memories, state, strict=True)]

    def _absorb(self, other: State) -> list[Step]:
        loads, state = self._read(self.cells, self.slot)
        return [*loads, *self._write(self.cells, self.slot, self._merged(state, other))]

    def clear(self) -> list[Step]:
        return self._write(self.cells, self.slot, self._empty)

    def contribute(self) -> list[Step]:
        updates, (loads, state) = self.reduction.updates, self._read(self.cells, self.slot)
        if self._selects:
            state = self._merged(state, [*(update.value for update in updates), *self.position, TRUE])
        else:
            state = self._partial.added(state)
        return when(all_of(updates[0].guard), [*loads, *self._write(self.cells, self.slot, state)])

    def save(self, memories: Sequence[str], offset: Expr) -> list[Step]:
        loads, state = self._read(self.cells, self.slot)
        return [*loads, *self._write(memories, offset, state)]

    def absorb(self, memories: Sequence[str], offset: Expr) -> list[Step]:
        loads, state = self._read(memories, offset)
        return [*loads, *self._absorb(state)]

    def memories(self, make_one: Callable[[int, str], str]) -> list[str]:
        return [make_one(k, part.type) for k, part in enumerate(self._empty)]

    def commit(self) -> list[Step]:
        """Fold the partial result into the reduction's own cells."""
        loads, state = self._read(self.cells, self.slot)
        first = self.reduction.updates[0]
        old = self.space.var(first.value.type)
        fetch = Load((), first.line, first.array, first.subscripts, old, first.in_bounds)
        if not self._selects:
            new = self._partial.applied(old, state)
            may_be_unwritten = (first.guard or self.reduction.is_extreme) and self.space.scop.arrays[first.array].buffer
            update = replace(first, guard=(differs(new, old),) if may_be_unwritten else (), value=new)
            return when(self.present, [*loads, fetch, update])
        wins = self.reduction.beats(state[0], old)
        updates = [replace(u, guard=(), value=value) for u, value in zip(self.reduction.updates, state, strict=False)]
        return [*loads, *when(state[-1], [*([fetch] if wins is not TRUE else []), *when(wins, updates)])]

    def _butterfly(self, levels: Expr) -> Step:
        level = self.space.index()
        loads, state = self._read(self.cells, self.slot)
        theirs = [self.space.var(part.type) for part in state]
        mask = make("shl", "i64", const(1), level)
        shuffles = [Shuffle(other, mine, mask) for mine, other in zip(state, theirs, strict=True)]
        body = (*loads, *shuffles, *self._write(self.cells, self.slot, self._merged(state, theirs)))
        return Loop(level, ZERO, levels, body, hint="unroll" if levels.op == "const" else "")

    def gather_neighbours(self, thread: Expr, levels: Expr, most_threads: int) -> list[Step]:
        """Leave in the first of each `2 ** levels` consecutive threads the result of them all."""
        scratch = self.memories(lambda k, type: self.space.scratch(k, type, most_threads // WARP))
        lane, warp = _low_bits(thread, lift(5)), make("lshr", "i64", thread, const(5))
        beyond = maximum(levels - 5, 0)  # the host computes the shifts by it even for a team within one warp
        warps = make("shl", "i64", const(1), beyond)
        across_warps = [
            *when(lane.equals(0), self.save(scratch, warp)),
            Barrier(),
            *self.clear(),
            *when(lane < warps, self.absorb(scratch, warp - _low_bits(warp, beyond) + lane)),
            Barrier(),
            self._butterfly(beyond),
        ]
        return [self._butterfly(minimum(levels, 5)), *when(levels > 5, across_warps)]

    def gather_strided(self, thread: Expr, stride: Expr, count: Expr, most_threads: int) -> list[Step]:
        """Leave in each of the first `stride` threads the result of the `count` threads that are `stride` apart."""
        scratch = self.memories(lambda k, type: self.space.scratch(k, type, most_threads))
        other = self.space.index()
        combining = Loop(other, const(1), count, tuple(self.absorb(scratch, thread + other * stride)))
        return when(count > 1, [*self.save(scratch, thread), Barrier(), *when(thread < stride, [combining]), Barrier()])


def _low_bits(value: Expr, count: Expr) -> Expr:
    return value & (make("shl", "i64", const(1), count) - 1)


def atomically(reduction: Reduction, divert: Callable[[Atomic], Step] = lambda atomic: atomic) -> list[Step]:
    """One contribution, made straight to memory. That to a float32 is a float64, for copies that have guard digits."""
    (update,) = reduction.updates
    atomic = divert(Atomic(reduction.op, update.array, update.subscripts, atomic_term(reduction)))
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
    partials = {
        accumulator: accumulator.memories(
            lambda _, type: space.lasting(Memory("global", type, const(most_blocks), volatile=True))
        )
        for accumulator in accumulators
    }
    ticket, seen, other = space.var("i32"), space.var("i32"), space.index()
    announcement, leader = space.shared("i32", 1), thread.equals(0)
    steps: list[Step] = []
    finishing: list[Step] = [Fence()]
    for accumulator, memories in partials.items():
        steps += accumulator.gather_neighbours(thread, levels, most_threads)
        steps += when(leader, accumulator.save(memories, block))
        threads = make("shl", "i64", const(1), levels)
        finishing += [
            *accumulator.clear(),
            Loop(other, thread, blocks, tuple(accumulator.absorb(memories, other)), threads),
        ]
        finishing += [*accumulator.gather_neighbours(thread, levels, most_threads), *when(leader, accumulator.commit())]
    counter = space.counter()
    steps += when(
        leader,
        [Fence(), Atomic("add", counter, (ZERO,), const(1, "i32"), ticket), Fence(), store(announcement, 0, ticket)],
    )
    finishing += when(leader, [store(counter, 0, const(0, "i32"))])
    return [
        *steps,
        Barrier(),
        load(announcement, 0, seen),
        *when(make("sext", "i64", seen).equals(blocks - 1), finishing),
    ]
