"""Find consecutive kernels that each sweep over one matrix, and could take it a row at a time together.

    for i, j: m[i] = max(m[i], A[i, j])            for i:
    for i, j: B[i, j] = A[i, j] - m[i]        ->       for j: m[i] = max(m[i], A[i, j])
    for i, j: s[j] += A[i, j]                          for j: B[i, j] = A[i, j] - m[i]
                                                       for j: partial[j] += A[i, j]

The row is then still in the cache. One reduction down the columns can take part, by way of partial results.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import islpy as isl

from ...scop.dependences import Dependence, among
from ...scop.model import Scop
from ...scop.reductions import Reduction
from .fusion import MOST_STATEMENTS, between, stays_at_its_point
from .schedule import Parallel, Placed, Schedule, loops_of


@dataclass(frozen=True)
class Columns:
    """A kernel with a point for each column, and the reduction of it that moves into the pass."""

    kernel: Parallel
    reduction: Reduction
    loop: int
    """The depth of the loop over the columns."""


@dataclass(frozen=True)
class RowPass:
    kernel: Parallel
    """With a point for each row."""
    dependences: tuple[Dependence, ...]
    replaced: tuple[Parallel, ...]
    columns: Columns | None = None
    """It runs after the pass, or after the kernels that the pass replaces."""

    @property
    def length(self) -> int:
        """The number of kernels that take part."""
        return len(self.replaced) + bool(self.columns)


def row_passes(schedule: Schedule, nodes: Sequence[Parallel]) -> Iterator[RowPass]:
    """Those that begin with the first of `nodes`, the longest first."""
    nodes = list(takewhile(lambda node: type(node) is Parallel, nodes))  # the points of other kinds have an order
    if len(nodes) < 2 or not any(statement.reductions for node in nodes for statement in node.statements):
        return
    yield from _row_passes(schedule, nodes)
    if _down_columns(nodes[0]) and not _dependences(schedule, nodes[0], nodes[1]):
        yield from (found for found in _row_passes(schedule, [nodes[1], nodes[0]]) if found.columns)


def _row_passes(schedule: Schedule, nodes: Sequence[Parallel]) -> Iterator[RowPass]:
    for start in _along_rows(schedule.scop, nodes[0]):
        found = [RowPass(start, tuple(among(schedule.dependences, start.statements)), (nodes[0],))]
        for node in nodes[1:]:
            if found[-1].columns or not (longer := _extended(schedule, found[-1], node)):
                break
            found.append(longer)
        for each in reversed(found[1:]):
            reduces_rows = any(node.rank == start.rank for node in each.replaced)
            if reduces_rows and all(stays_at_its_point(each.kernel, d) for d in each.dependences):
                yield each


def _extended(schedule: Schedule, before: RowPass, node: Parallel) -> RowPass | None:
    ours = _rows(schedule.scop, before.kernel)
    options: list[tuple[Parallel, Columns | None]] = [(kernel, None) for kernel in _along_rows(schedule.scop, node)]
    for kernel, columns in [*options, *_down_columns(node)]:
        if kernel.rank != before.kernel.rank or len((joined := before.kernel.joined(kernel)).members) > MOST_STATEMENTS:
            continue
        theirs = _rows(schedule.scop, kernel)
        if not any(array == other and a.is_equal(b) for array, a in ours for other, b in theirs):
            continue
        new = [*_dependences(schedule, before.kernel, kernel), *among(schedule.dependences, kernel.statements)]
        new = [d for d in new if not columns or columns.reduction not in (d.first.reduction, d.second.reduction)]
        if all(stays_at_its_point(joined, dependence) for dependence in new):
            return RowPass(joined, (*before.dependences, *new), before.replaced + (() if columns else (node,)), columns)
    return None


def _dependences(schedule: Schedule, first: Parallel, second: Parallel) -> list[Dependence]:
    """In either direction, as a host loop may carry some back."""
    found = list(schedule.dependences)
    return [
        d for pair in ((first, second), (second, first)) for part in between(schedule.scop, *pair, found) for d in part
    ]


def _along_rows(scop: Scop, node: Parallel) -> Iterator[Parallel]:
    """The kernel as it is, or with one of its axes as a loop inside each point, if its points are then rows."""
    inside = max(statement.depth for statement in node.statements) - node.depth - node.rank
    options = [node] if inside == 1 and node.rank else []
    for axis in range(node.rank) if inside == 0 and node.rank > 1 else ():
        members = (
            replace(member, point=member.point.project_out(isl.dim_type.out, axis, 1)) for member in node.members
        )
        options.append(replace(node, members=tuple(members)))
    return (kernel for kernel in options if _rows(scop, kernel))


def _rows(scop: Scop, kernel: Parallel) -> list[tuple[str, isl.BasicMap]]:
    """The arrays of which each point has a contiguous row to itself, each with the map from points to rows."""
    found = []
    for member in kernel.members:
        for access in member.statement.accesses:
            if access.exact and access.relation.dim(isl.dim_type.out) > kernel.rank:
                touched = member.place.reverse().apply_range(access.relation)
                row = touched.project_out(isl.dim_type.out, scop.arrays[access.array].contiguous_axis, 1)
                owners = row.project_out(isl.dim_type.in_, 0, kernel.depth)
                if row.is_single_valued() and not touched.is_single_valued() and owners.is_injective():
                    found.append((access.array, row.affine_hull()))
    return found


def _down_columns(node: Parallel) -> list[tuple[Parallel, Columns]]:
    """The kernel's one looping statement with a point for each row, if all that it does is to reduce."""
    looping = [member for member in node.members if member.statement.depth > node.depth + 1]
    if node.rank != 1 or len(looping) != 1:
        return []
    statement, time, loops = looping[0].statement, looping[0].time, (node.depth, node.depth + 1)
    if statement.depth != node.depth + 2 or not time.is_subset(loops_of(statement, range(node.depth))):
        return []
    writes = statement.stores
    if len(writes) != 1 or not (reduction := writes[0].reduction) or reduction.op == "select":
        return []
    return [
        (
            replace(node, members=(Placed(statement, time, loops_of(statement, [row])),)),
            Columns(node, reduction, column),
        )
        for row, column in (loops, loops[::-1])
        if looping[0].point.is_subset(loops_of(statement, [column]))
    ]
