"""Recognise rounds in which every cell is updated from the row and the column of a pivot, as in Floyd-Warshall.

for k: for i: for j: A[i, j] = f(A[i, j], A[i, k], A[k, j])
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import islpy as isl

from ...scop.affine import loop_index
from ...scop.dependences import among, dependences, union
from ...scop.effects import Load, Store, accesses
from ...scop.expr import BYTES
from ...scop.model import Scop, Statement
from .bands import is_skewed
from .schedule import Ordered, Placed, Schedule, Sequential, loops_of, statements_in

_MOST_BYTES = 12
"""Of one element of each array that changes."""
_MOST_ACCESSES = 24


@dataclass(frozen=True, eq=False)
class Rounds(Ordered):
    """The points are the cells, and each has the loop over the pivots."""

    values: isl.Set
    """All that any of the three loops takes, which have no gaps."""


def gather_rounds(schedule: Schedule) -> Schedule:
    """Replace each outermost host loop over pivots by `Rounds`."""
    for node in schedule.nodes:
        if isinstance(node, Sequential) and (rounds := _as_rounds(schedule, node)):
            inside = set(among(schedule.dependences, rounds.statements))
            others = tuple(dependence for dependence in schedule.dependences if dependence not in inside)
            schedule = replace(schedule, dependences=others).replaced(node, rounds, rounds.kept)
    return schedule


def _as_rounds(schedule: Schedule, loop: Sequential) -> Rounds | None:
    scop = schedule.scop
    positions = {statement.position for statement in statements_in([loop])}
    elsewhere = {s.position for s in statements_in([n for n in schedule.nodes if n is not loop])}
    statements = [statement for statement in scop.statements if statement.position in positions]  # before splitting
    if len(statements) < len(positions) or positions & elsewhere or is_skewed(loop, 0):
        return None
    is_perfect = all(s.depth == 3 == s.shared_loops(statements[0]) for s in statements)
    if not is_perfect or not _follow_pivots(scop, statements):
        return None
    values = union(s.domain.apply(loops_of(s, [depth])) for s in statements for depth in range(3))
    if values.n_basic_set() != 1 or not values.remove_divs().is_subset(values):
        return None
    members = tuple(Placed.as_written(statement, 0, (1, 2)) for statement in statements)
    return Rounds(members, 0, tuple(dependences(scop, statements)), values)


def _follow_pivots(scop: Scop, statements: Sequence[Statement]) -> bool:
    """Whether each array that changes is written at `[i, j]`, and read only there and at `[i, k]` and `[k, j]`."""
    k, i, j = map(loop_index, range(3))
    found = [access for statement in statements for access in accesses(statement.body)]
    local = {a.array for a in found if scop.arrays[a.array].scope == 3 and not scop.arrays[a.array].extents}
    cells = {a.array: a.subscripts for a in found if isinstance(a, Store) and a.array not in local}
    if len(found) > _MOST_ACCESSES or not 0 < sum(BYTES[scop.arrays[name].type] for name in cells) <= _MOST_BYTES:
        return False
    if any(cell not in ((i, j), (j, i)) or scop.arrays[name].scope for name, cell in cells.items()):
        return False
    sides = set()
    for access in (access for access in found if access.array in cells):
        cell = cells[access.array]
        pivots = {tuple(k if each is axis else each for each in cell): axis for axis in (i, j)}
        reads_pivot = isinstance(access, Load) and access.subscripts in pivots
        if access.in_bounds or not (access.subscripts == cell or reads_pivot):
            return False
        sides.add(pivots.get(access.subscripts))
    return {i, j} <= sides
