"""Make one kernel of a host loop, where a launch for each step would not suit the caches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import islpy as isl

from ..ppcg.analysis.nesting import body_of, instances, nests_in
from ..ppcg.analysis.stencil import by_rows, is_time_loop
from ..ppcg.analysis.strides import FAR, contiguity, stride
from ..ppcg.analysis.wavefronts import Wavefront
from ..ppcg.scheduling.schedule import (
    Parallel,
    Placed,
    Schedule,
    Sequential,
    kernels,
    loops_of,
    members_in,
    statements_in,
    strip_mined,
)
from ..scop.model import Statement
from ..scop.names import SourceIndex

_ROWS = 128
"""Of one block of a triangular solve."""


def gather_time_loops(schedule: Schedule) -> Schedule:
    """Hand each time loop around a stencil to the mapping as one kernel, which it then tiles in time."""
    nodes = (_in_time_tiles(schedule, n) if isinstance(n, Sequential) else n for n in schedule.nodes)
    return replace(schedule, nodes=tuple(nodes))


def _in_one_kernel(schedule: Schedule, loop: Sequential) -> Parallel | None:
    """The whole loop in the order of the source, unless an earlier pass has made something else of it."""
    statements = statements_in([loop])
    if not set(statements) <= set(schedule.scop.statements):
        return None
    if any(kernel.depth > 1 or isinstance(kernel, Wavefront) for kernel, _ in kernels([loop])):
        return None
    return Parallel(tuple(Placed.as_written(statement, 0) for statement in statements), 0)


def _in_time_tiles(schedule: Schedule, loop: Sequential) -> Parallel | Sequential:
    whole = _in_one_kernel(schedule, loop) if is_time_loop(loop) else None
    return whole if whole and by_rows(schedule.scop, body_of(schedule, whole)) else loop


def solve_by_rows(schedule: Schedule) -> Schedule:
    """Give each triangular solve the order of the source back, in blocks of rows if that keeps all the dependences.

    isl interchanges its loops to find a parallel one, which then goes down the matrix's columns.
    """
    for node in schedule.nodes:
        if isinstance(node, Sequential) and (whole := _by_rows(schedule, node)):
            blocked = _blocked(schedule, whole.statements) if schedule.config.everywhere.blocking else None
            schedule = (blocked and schedule.replaced_if_legal(node, blocked)) or schedule.replaced(node, whole)
    return schedule


def _by_rows(schedule: Schedule, loop: Sequential) -> Parallel | None:
    """The loop as it is written, if its rows then suit vectors."""
    if not _goes_down_columns(schedule, loop) or not (whole := _in_one_kernel(schedule, loop)):
        return None
    inner, arrays = [nest for nest in nests_in(body_of(schedule, whole).parts) if nest.depth], schedule.scop.arrays
    fit = (nest.kind != "sequential" and contiguity(instances([nest]), nest.name, arrays) > 0 for nest in inner)
    return whole if inner and all(fit) else None


def _goes_down_columns(schedule: Schedule, loop: Sequential) -> bool:
    """Whether each step is a single loop with a long stride."""
    if max(statement.depth for statement in statements_in([loop])) != 2:
        return False
    arrays, (row, column) = schedule.scop.arrays, SourceIndex.first(2)
    for member in members_in([loop]):
        if member.statement.depth == 2 and member.time.is_subset(loops_of(member.statement, [1])):
            accesses = [a.effect for a in member.statement.accesses]
            return any(stride(a, row, arrays) == FAR and stride(a, column, arrays) == 1 for a in accesses)
    return False


def _blocked(schedule: Schedule, statements: Sequence[Statement]) -> Sequential | None:
    """The columns before a block make a product of a matrix and a vector, whose rows are independent.

        for i: for j < i: x[i] -= L[i, j] * x[j]
    ->  for block: parallel i in block: for j before block: ...;   for i in block: for j < i in block: ...
    """
    if any(schedule.scop.arrays[access.array].scope for statement in statements for access in statement.accesses):
        return None  # array contraction of a temporary relies on the source's order
    bulk, rest = [], []
    for statement in statements:
        if statement.depth == 2:
            before = isl.Set(f"{{ {statement.name}[i0, i1] : i1 < {_ROWS}*floor(i0/{_ROWS}) }}")
            bulk += _piece(statement, statement.domain.intersect(before), "_1", [0])
            rest += _piece(statement, statement.domain.subtract(before), "_0", [])
        else:
            rest += _piece(statement, statement.domain, "_0", [])
    return Sequential((Parallel(tuple(bulk), 0), Parallel(tuple(rest), 0))) if bulk else None


def _piece(statement: Statement, domain: isl.Set, suffix: str, parallel: Sequence[int]) -> list[Placed]:
    if domain.is_empty():
        return []
    piece = statement.restricted(domain.coalesce(), statement.name + suffix)
    return [Placed(piece, strip_mined(piece, _ROWS), loops_of(piece, parallel))]
