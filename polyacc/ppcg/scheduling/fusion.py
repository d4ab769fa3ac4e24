"""Kernel fusion, which saves a launch and keeps what two kernels share in registers or caches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations

import islpy as isl

from ...scop.affine import dimensions
from ...scop.convergence import is_exit
from ...scop.dependences import Dependence, dependences
from ...scop.model import Scop
from .cutoffs import exiting_statements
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
        if isinstance(node, Sequential):
            fused.append(Sequential(tuple(_fused(scop, node.body, found))))
        elif fused and (joined := _joined(scop, fused[-1], node, found)):
            fused[-1] = joined
        elif _may_go_first(fused[-2:]) and (joined := _joined(scop, fused[-2], node, found)):
            fused[-2:] = [fused[-1], joined]
        else:
            fused.append(node)
    return fused


def _may_go_first(pair: Sequence[Node]) -> bool:
    """Whether the second is a single point that is independent of the first, as the start of a sum is."""
    if len(pair) < 2 or not isinstance(first := pair[0], Parallel) or not isinstance(second := pair[1], Parallel):
        return False
    if any(map(is_exit, (*first.statements, *second.statements))):
        return False
    ours, theirs = ([access for s in kernel.statements for access in s.accesses] for kernel in (first, second))
    return not second.rank and not any(a.array == b.array and (a.writes or b.writes) for a in ours for b in theirs)


def _joined(scop: Scop, first: Node, second: Parallel, found: list[Dependence]) -> Parallel | None:
    if not isinstance(first, Parallel) or not (aligned := _aligned(scop, first, second)):
        return None
    statements = (*first.statements, *second.statements)
    if len({s.position[0] for s in statements}) > 1 and not exiting_statements(scop).isdisjoint(statements):
        return None  # the other nest has to run to its end
    if any(map(is_exit, statements)) and any(each.depth > 1 for each in statements):
        return None  # an inner loop does not test whether the one around it has ended
    kernel, (known, new) = first.joined(aligned), between(scop, first, second, found)
    if not all(stays_at_its_point(kernel, dependence) for dependence in known + new):
        return None
    found += new
    return kernel


def _aligned(scop: Scop, first: Parallel, second: Parallel) -> Parallel | None:
    """The second kernel, if it is worth fusing, with its points moved to where the first has the same elements.

    Touching an array in the same pattern, different at each point, also means that the grids have about one shape.
    Points are moved only for the sake of an array that the region makes, which may then need no memory.
    """
    size = len(first.members) + len(second.members)
    if (first.rank, first.relaxed_from) != (second.rank, second.relaxed_from):
        return None
    if size > (MOST_STATEMENTS if first.rank else 4 * MOST_STATEMENTS):
        return None
    if first.rank and any(_has_inner_loops(a) and _reduces_points(b) for a, b in permutations((first, second))):
        return None  # a reduction across the points would keep the other's loops from their teams or tiles
    ours, theirs = _patterns(first), _patterns(second)
    pairs = [(scop.arrays[name], a, b) for name, a in ours for other, b in theirs if name == other]
    shifts = (_shift(b, a, first.depth) for array, a, b in pairs if not array.buffer or array.buffer.is_new)
    if first.rank and any(shift := next(filter(None, shifts), ())):
        move = isl.Map(f"{{ [{dimensions(len(shift))}] -> [{', '.join(f'i{k} + {n}' for k, n in enumerate(shift))}] }}")
        return replace(second, members=tuple(replace(m, point=m.point.apply_range(move)) for m in second.members))
    return second if not first.rank or any(a.is_equal(b) for _, a, b in pairs) else None


def _has_inner_loops(kernel: Parallel) -> bool:
    return not _reduces_points(kernel) and any(s.depth > kernel.depth + kernel.rank for s in kernel.statements)


def _reduces_points(kernel: Parallel) -> bool:
    """Whether all the points of a launch contribute to one cell."""
    return any(
        access.reduction and member.time.reverse().apply_range(access.relation).is_single_valued()
        for member in kernel.members
        for access in member.statement.stores
    )


def _shift(source: isl.Map, target: isl.Map, depth: int) -> tuple[int, ...]:
    """The constant distance from the points of one pattern to those that have the same element in another, if any."""
    distances = source.apply_range(target.reverse()).deltas().project_out(isl.dim_type.set, 0, depth)
    if (distances := distances.project_out_all_params()).is_empty() or not distances.is_singleton():
        return ()
    point, axes = distances.sample_point(), range(distances.dim(isl.dim_type.set))
    return tuple(point.get_coordinate_val(isl.dim_type.set, axis).to_python() for axis in axes)


def _patterns(kernel: Parallel) -> list[tuple[str, isl.Map]]:
    """The arrays of which each point touches an element, each with the map from places to elements."""
    return [
        (access.array, isl.Map.from_basic_map(pattern.affine_hull()))
        for member in kernel.members
        for access in member.statement.accesses
        if access.exact and (pattern := member.place.reverse().apply_range(access.relation)).is_single_valued()
        if pattern.dim(isl.dim_type.out) >= kernel.rank
    ]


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
