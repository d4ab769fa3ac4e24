"""Recognise rounds in which every cell is updated from the row and the column of a pivot, as in Floyd-Warshall.

for k: for i: for j: A[i, j] = f(A[i, j], A[i, k], A[k, j])
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import islpy as isl

from ...scop.affine import loop_index
from ...scop.assumptions import keeps_size
from ...scop.dependences import among, conflicts, dependences, precedes, union
from ...scop.effects import Load, Store, accesses
from ...scop.expr import BYTES, Expr
from ...scop.interface import Assumption
from ...scop.model import Access, Scop, Statement
from ...scop.normal.forwarding import Producer, producers
from .declining import attempt, check, named
from .schedule import Node, Ordered, Placed, Schedule, Sequential, loops_of, statements_in, varies_in_shape

_SQUARE = "the loops over rows, columns and pivots differ in their range"
_MOST_BYTES = 16
"""Of one element of each array that changes. A thread has 16 cells in its registers."""
_MOST_SIDE_BYTES = 24
"""Of one element of each of the pivots' rows and columns that is read. Shared memory has 2,048 of each, in 48 KiB."""
_MOST_ACCESSES = 24
_K, _I, _J = map(loop_index, range(3))


@dataclass(frozen=True, eq=False)
class Rounds(Ordered):
    """The points are the cells, and each has the loop over the pivots."""

    values: isl.Set
    """All that any of the three loops takes, which have no gaps."""
    early: frozenset[Expr]
    """The results of the loads that get the pivot's row or column as it was when the round began."""


def gather_rounds(schedule: Schedule) -> Schedule:
    """Replace each nest that is a loop over pivots by `Rounds`."""
    for position in dict.fromkeys(s.position[0] for s in schedule.scop.statements if s.depth == 3):
        nest = [statement for statement in schedule.scop.statements if statement.position[0] == position]
        nodes = [node for node in schedule.nodes if any(s.position[0] == position for s in statements_in([node]))]
        if not _has_pivots(nest) or not any(isinstance(node, Sequential) for node in nodes):
            continue
        with attempt(nest[0].loops[0], "run 32 rounds at a time", partial(_is_square, nest)):
            rounds = _as_rounds(schedule, nest, nodes)
            inside = set(among(schedule.dependences, statements_in(nodes)))
            others = tuple(dependence for dependence in schedule.dependences if dependence not in inside)
            kept = (rounds if node is nodes[0] else node for node in schedule.nodes if node not in nodes[1:])
            scop = _with_square_matrix(schedule.scop, rounds)
            schedule = replace(schedule, scop=scop, dependences=others).with_nodes(kept, rounds.kept)
    return schedule


def _has_pivots(nest: Sequence[Statement]) -> bool:
    """Whether it reads both a row and a column of what it changes, at the index of its outermost loop."""
    changed = {store.array for statement in nest for store in statement.stores}
    loads = (a.effect for statement in nest for a in statement.accesses if a.array in changed and not a.writes)
    crossing = {load.subscripts for load in loads if _K in load.subscripts and {_I, _J} & {*load.subscripts}}
    return len({each for each in crossing if len(each) == 2}) > 1


def _is_square(nest: Sequence[Statement]) -> bool:
    """Whether the rounds go over the same cells, unlike the steps of a factorisation."""
    return not any(varies_in_shape(statement, 0) for statement in nest if statement.depth == 3)


def _as_rounds(schedule: Schedule, nest: Sequence[Statement], nodes: Sequence[Node]) -> Rounds:
    scop, position = schedule.scop, nest[0].position[0]
    is_own = all(statement.position[0] == position for statement in statements_in(nodes))
    check(is_own, "it shares a kernel with another nest. `config={'fusion': False}` keeps them apart")
    statements, early = _without_temporaries(scop, nest)
    innermost = next(statement for statement in statements if statement.depth >= 3)
    for statement in statements:
        check(
            statement.depth == 3 == statement.shared_loops(innermost),
            f"line {statement.line} is outside the innermost loop of line {innermost.line}. Give it a nest of its own",
        )
    _check_accesses(scop, statements, early)
    values = _values(statements, range(3))
    if values.n_basic_set() != 1:
        values = _values(statements, [1])
        check(_SQUARE not in scop.dropped and keeps_size(innermost.domain, _beyond(values, statements)), _SQUARE)
    check(values.n_basic_set() == 1 and values.remove_divs().is_subset(values), "its loops skip some rows")
    members = tuple(Placed.as_written(statement, 0, (1, 2)) for statement in statements)
    return Rounds(members, 0, tuple(dependences(scop, statements)), values, early)


def _values(statements: Sequence[Statement], depths: Sequence[int]) -> isl.Set:
    return union(s.domain.apply(loops_of(s, [depth])) for s in statements for depth in depths)


def _beyond(values: isl.Set, statements: Sequence[Statement]) -> isl.Set:
    """The sizes at which one of the three loops takes other values."""
    return _values(statements, range(3)).subtract(values).params()


def _with_square_matrix(scop: Scop, rounds: Rounds) -> Scop:
    """The model does not know that `shape[0]` and `shape[1]` are equal. A call where they are not gets a variant."""
    if (other := _beyond(rounds.values, rounds.statements)).is_empty():
        return scop
    square = Assumption(scop.from_isl.condition(other), _SQUARE, rounds.statements[0].loops[0].line, _SQUARE)
    return replace(scop, assumptions=(*scop.assumptions, square))


def _without_temporaries(scop: Scop, nest: Sequence[Statement]) -> tuple[list[Statement], frozenset[Expr]]:
    """Forward what is computed before the innermost loop, or in a slice. Its operands may change in the meantime.

    for i: t = A[i, k]; for j: A[i, j] = f(t)   ->   for i: for j: A[i, j] = f(A[i, k] as the round found it)
    """
    statements, early = list(nest), set[Expr]()
    while found := next((each for each in producers(scop, statements) if _is_outside(each)), None):
        kept = found.overwritten(statements)
        for source in kept:
            check(
                _K in source.effect.subscripts and _comes_first(found.writer, source, statements),
                f"line {source.effect.line} keeps a value of {named(scop, [source.array])} that its round has changed",
            )
        kept += (source for load, source in zip(found.loads, found.sources, strict=True) if load.result in early)
        early.update(*map(found.copies, kept))
        statements = found.forwarded(scop, statements)
    return statements, frozenset(early)


def _is_outside(producer: Producer) -> bool:
    """Whether it is apart from the innermost loop of its readers, which take its value for their own cell."""
    is_own = all(read.effect.subscripts == producer.store.effect.subscripts for _, read in producer.reads)
    return is_own and any(producer.writer.shared_loops(reader) < 3 for reader in producer.readers)


def _comes_first(reader: Statement, read: Access, statements: Sequence[Statement]) -> bool:
    """Whether nothing writes its element earlier in the same round."""
    return not any(store.array == read.array for store in reader.stores) and all(
        conflicts(store, read).is_disjoint(order)
        for statement in statements
        for store in statement.stores
        if store.array == read.array
        for level, order in precedes(statement, reader)
        if level
    )


def _check_accesses(scop: Scop, statements: Sequence[Statement], early: frozenset[Expr]) -> None:
    """Each array that changes is written at `[i, j]`, and read only there and at `[i, k]` and `[k, j]`."""
    found = [access for statement in statements for access in accesses(statement.body)]
    local = {a.array for a in found if scop.arrays[a.array].scope == 3 and not scop.arrays[a.array].extents}
    cells = {a.array: a.subscripts for a in found if isinstance(a, Store) and a.array not in local}
    k, i, j = (loop.name or ":" for loop in statements[0].loops)
    sides: set[tuple[str, Expr, bool]] = set()
    for access in (access for access in found if access.array in cells):
        cell, where = cells[access.array], f"line {access.line} uses {named(scop, [access.array])}"
        pivots = {tuple(_K if each is axis else each for each in cell): axis for axis in (_I, _J)}
        reads_pivot = isinstance(access, Load) and access.subscripts in pivots
        is_cell = cell in ((_I, _J), (_J, _I)) and not scop.arrays[access.array].scope
        check(
            is_cell and not access.in_bounds and (access.subscripts == cell or reads_pivot),
            f"{where} elsewhere than at `[{i}, {j}]`, `[{i}, {k}]` and `[{k}, {j}]`. Give that a nest of its own",
        )
        if isinstance(access, Load) and reads_pivot:
            sides.add((access.array, pivots[access.subscripts], access.result in early))
    check({_I, _J} == {axis for _, axis, _ in sides}, "it needs only the pivot's row, or only its column")
    check(len(found) <= _MOST_ACCESSES, f"a cell takes more than {_MOST_ACCESSES} loads and stores")
    check(
        sum(BYTES[scop.arrays[name].type] for name in cells) <= _MOST_BYTES
        and sum(BYTES[scop.arrays[name].type] for name, *_ in sides) <= _MOST_SIDE_BYTES,
        f"the elements of {named(scop, cells)} are too wide for its tiles. Types of 32 bits take half the room",
    )
