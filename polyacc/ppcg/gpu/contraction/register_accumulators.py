"""The contributions of a loop to one reduction, gathered apart from its cells for each point of a thread."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ....scop.effects import Effect, Load, Rewrite, Store
from ....scop.expr import FALSE, FLOATS, TRUE, Expr, all_of, bits, const, make, select
from ....scop.reductions import Reduction, combine, identity
from ...mapping.workspace import Workspace
from ...plan.nodes import Step, load, store
from .tile import SLOT

State = Sequence[Expr]


class Tally:
    """Unlike an `Accumulator`, it receives everything in the order of the source, so it keeps no positions.

    A selection that no value stands for the absence of has one more part: whether there were any values.
    """

    def __init__(self, space: Workspace, reduction: Reduction, slots: int) -> None:
        self._space, self._reduction = space, reduction
        self.empty = empty_state(reduction)
        self.memories = [space.stack(part.type, slots) for part in self.empty]

    def _read(self, memories: Sequence[str], offset: Expr) -> tuple[list[Load], State]:
        state = [self._space.var(part.type) for part in self.empty]
        return [load(memory, offset, part) for memory, part in zip(memories, state, strict=True)], state

    @staticmethod
    def _write(memories: Sequence[str], offset: Expr, state: State) -> list[Store]:
        return [store(memory, offset, part) for memory, part in zip(memories, state, strict=True)]

    def _wins(self, later: State, earlier: State) -> Expr:
        count = len(self._reduction.updates)
        return all_of(later[count:]) & (~all_of(earlier[count:]) | self._reduction.beats(later[0], earlier[0]))

    def add(self, later: State, guard: Expr = TRUE) -> list[Effect]:
        loads, state = self._read(self.memories, SLOT)
        if self._reduction.op == "select":
            guard &= self._wins(later, state)
        else:
            later = [combine(self._reduction.op, state[0], later[0])]
        new = [select(guard, theirs, ours) for ours, theirs in zip(state, later, strict=True)]
        return [*loads, *self._write(self.memories, SLOT, new)]

    def clear(self) -> list[Store]:
        return self._write(self.memories, SLOT, self.empty)

    def contribute(self, change: Rewrite) -> list[Effect]:
        """One instance's contribution, with `change` applied to its expressions."""
        updates = self._reduction.updates
        values, guard = [update.value for update in updates], updates[0].guard
        if len(self.empty) > len(values):
            values.append(TRUE)
        elif self._reduction.op == "select":  # a NaN fails the comparison anyway
            guard = tuple(term for term in guard if term is not make("ford", "i1", values[0], values[0]))
        return self.add([change(value) for value in values], change(all_of(guard)))

    def save(self, memories: Sequence[str], offset: Expr) -> list[Step]:
        loads, state = self._read(self.memories, SLOT)
        return [*loads, *self._write(memories, offset, state)]

    def absorb(self, memories: Sequence[str], offset: Expr) -> list[Step]:
        loads, state = self._read(memories, offset)
        return [*loads, *self.add(state)]

    def commit(self) -> list[Effect]:
        """Fold it into the reduction's own cells."""
        reduction, first = self._reduction, self._reduction.updates[0]
        (loads, state), old = self._read(self.memories, SLOT), self._space.var(first.value.type)
        fetch = Load((), first.line, first.array, first.subscripts, old)
        if reduction.op != "select":
            return [*loads, fetch, replace(first, guard=(), value=combine(reduction.op, old, state[0]))]
        wins = self._wins(state, [old])
        updates = (replace(u, guard=(wins,), value=value) for u, value in zip(reduction.updates, state, strict=False))
        return [*loads, *([fetch] if old.value in wins.free else []), *updates]


def empty_state(reduction: Reduction) -> State:
    first, *companions = (update.value.type for update in reduction.updates)
    if reduction.op != "select":
        return [identity(reduction.op, first)]
    zeros = [const(0, type) for type in companions]
    return [worst, *zeros] if (worst := _worst(reduction.wins)) else [const(0, first), *zeros, FALSE]


def _worst(wins: Expr) -> Expr | None:
    """A value that beats none, and that is beaten by all that beat any. A plain strict comparison has one."""
    if wins.op not in ("folt", "fogt", "slt", "sgt") or {arg.value for arg in wins.args} != {"later", "earlier"}:
        return None
    type, least_wins = wins.args[0].type, wins.op.endswith("lt") == (wins.args[0].value == "later")
    if type in FLOATS:
        return const(math.inf if least_wins else -math.inf, type)
    return identity("smin" if least_wins else "smax", type) if bits(type) > 1 else None
