"""Kernel fusion, which saves a launch and keeps what two kernels share in registers or caches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import islpy as isl

from ...scop.dependences import Dependence, dependences
from ...scop.model import Scop
from .schedule import Node, Parallel, Schedule, Sequential, together

MOST_STATEMENTS = 16


def fuse(schedule: Schedule) -> Schedule:
    """Loop fusion: join two kernels if each point of the second needs only the same point of the first."""
    found = list(schedule.dependences)
    nodes = _fused(schedule.scop, schedule.nodes, found)
    return replace(schedule, nodes=tuple(nodes), dependences=tuple(found))


def _fused(scop: Scop, nodes: Sequence[Node], found: list[Dependence]) -> list[Node]:
    """`found` gains the dependences between the nests that are fused."""
    fused: list[Node] = []
    for node in nodes:
        previous = fused[-1] if fused else None
        if isinstance(node, Sequential):
            fused.append(Sequential(tuple(_fused(scop, node.body, found))))
        elif isinstance(previous, Parallel) and _is_worthwhile(previous, node):
            known, new = between(scop, previous, node, found)
            if all(stays_at_its_point(previous.joined(node), dependence) for dependence in known + new):
                fused[-1] = previous.joined(node)
                found += new
            else:
                fused.append(node)
        else:
            fused.append(node)
    return fused


def _is_worthwhile(first: Parallel, second: Parallel) -> bool:
    if (first.rank, first.relaxed_from) != (second.rank, second.relaxed_from):
        return False
    if first.rank == 0:
        return len(first.members) + len(second.members) <= 4 * MOST_STATEMENTS
    # Touching an array in the same pattern, different at each point, also means that the grids have about one shape.
    patterns = [
        [
            (a.array, pattern)
            for member in kernel.members
            for a in member.statement.accesses
            if a.exact and (pattern := member.place.reverse().apply_range(a.relation)).is_single_valued()
            if pattern.dim(isl.dim_type.out) >= kernel.rank
        ]
        for kernel in (first, second)
    ]
    return len(first.members) + len(second.members) <= MOST_STATEMENTS and any(
        array == other and mine.affine_hull().is_equal(theirs.affine_hull())
        for array, mine in patterns[0]
        for other, theirs in patterns[1]
    )


def between(
    scop: Scop, first: Parallel, second: Parallel, found: list[Dependence]
) -> tuple[list[Dependence], list[Dependence]]:
    """The dependences from one kernel to the other that are known already, and those across nests."""
    sources, sinks = set(first.statements), set(second.statements)
    known = [d for d in found if d.source in sources and d.sink in sinks]
    new: list[Dependence] = []
    for nest in sorted({statement.position[0] for statement in sinks}):
        elsewhere = [s for s in first.statements if s.position[0] != nest]
        new += dependences(scop, elsewhere, [s for s in second.statements if s.position[0] == nest])
    return known, new


def stays_at_its_point(kernel: Parallel, dependence: Dependence) -> bool:
    source, sink = kernel.placed(dependence.source), kernel.placed(dependence.sink)
    in_one_launch = dependence.relation.intersect(together(source.time, sink.time))
    return bool(in_one_launch.is_subset(together(source.point, sink.point)))
