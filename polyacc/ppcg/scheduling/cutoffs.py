"""Nests whose later iterations do nothing once a scalar has a certain value, such as a search after its first hit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...scop.affine import loop_index
from ...scop.dependences import nests
from ...scop.effects import Effect, Load, Store, may_trap, walk
from ...scop.exits import END
from ...scop.expr import Expr
from ...scop.model import Scop, Statement
from .idioms.idiom import Idiom
from .schedule import Node, Parallel, Schedule, statements_in


@dataclass(frozen=True)
class Cutoff:
    nest: int
    """Its position."""
    cell: str
    op: str
    """`end` for the index of the last iteration that counts, or the `and` or `or` that accumulates in the cell."""

    def is_before(self, value: Expr, index: Expr) -> Expr:
        """Whether the iterations from `index` on can be left out, if the cell holds `value`."""
        return value < index if self.op == "end" else value if self.op == "or" else ~value


def cutoff_of(schedule: Schedule, node: Node) -> Cutoff | None:
    """That of an outermost node's nest, if kernels that follow one another run this nest and nothing else."""
    position = statements_in([node])[0].position[0]
    own = [k for k, each in enumerate(schedule.nodes) if any(s.position[0] == position for s in statements_in([each]))]
    nodes = schedule.nodes[own[0] : own[-1] + 1]
    nest = statements_in(nodes)
    if any(type(each) is not Parallel and not isinstance(each, Idiom) for each in nodes):
        return None
    if any(statement.position[0] != position for statement in nest):
        return None
    return early_exit(schedule.scop, nest) or _saturation(schedule.scop, nest)


def exiting_statements(scop: Scop) -> set[Statement]:
    return {statement for nest in nests(scop.statements) if early_exit(scop, nest) for statement in nest}


def early_exit(scop: Scop, nest: Sequence[Statement]) -> Cutoff | None:
    """For the search that `scop/exits.py` makes of a loop with an exit, and for the rest of that loop."""
    accesses = [access for statement in nest if statement.depth for access in statement.accesses]
    read = {access.array: scop.arrays[access.array] for access in accesses if not access.writes}
    for cell in (name for name, array in read.items() if array.name == END and not array.scope and not array.extents):
        if any(a.writes and a.array == cell for a in accesses) or all(_stops_at(cell, s, scop) for s in nest):
            return Cutoff(nest[0].position[0], cell, "end")
    return None


def _stops_at(cell: str, statement: Statement, scop: Scop) -> bool:
    """Whether all that shows of the statement is under `if i <= cell` or `if i < cell`."""
    ends = [effect.result for effect in statement.body if isinstance(effect, Load) and effect.array == cell]
    tests = {test for end in ends for test in (loop_index(0) < end, loop_index(0) <= end)}
    return all(
        not tests.isdisjoint(effect.guard) or not (may_trap([effect]) or _shows(effect, scop))
        for effect in statement.body
    )


def _shows(effect: Effect, scop: Scop) -> bool:
    return any(isinstance(each, Store) and not scop.arrays[each.array].scope for each in walk([effect]))


def _saturation(scop: Scop, nest: Sequence[Statement]) -> Cutoff | None:
    """For `np.any` and `np.all`: the nest does nothing but accumulate one truth value."""
    statement, *others = nest
    if others or not statement.depth or len(statement.stores) != 1 or may_trap(statement.body):
        return None
    (store,) = statement.stores
    array, reduction = scop.arrays[store.array], store.reduction
    is_flag = array.type == "i1" and not array.extents and not array.scope and not array.buffer
    if not is_flag or not reduction or reduction.op not in ("and", "or"):
        return None
    return Cutoff(statement.position[0], store.array, reduction.op)
