"""What one parallel point of a kernel does: its statements, in the loops that remain."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import islpy as isl

from ...scop.affine import as_parameters, loop_index, outputs
from ...scop.dependences import Dependence, among, components
from ...scop.effects import Effect, Rewrite
from ...scop.expr import Expr, Substitution, index
from ...scop.model import Scop, Statement
from ...scop.names import DataName, HostIndex, PointIndex, SourceIndex
from ...scop.reductions import Reduction
from ..scheduling.reorder_policy import is_fixed
from ..scheduling.schedule import Ordered, Parallel, Placed, Schedule, loops_of, together
from .loop_bounds import Range, Scanner, along, project, values_of

Kind = Literal["parallel", "reduction", "sequential"]


@dataclass(frozen=True, eq=False)
class Instance:
    """A statement in the kernel's coordinates."""

    statement: Statement
    points: isl.Set
    indices: tuple[Expr, ...]
    """The index of each loop of the source: itself, or what the kernel's coordinates make it."""
    body: tuple[Effect, ...]
    reductions: dict[Reduction, Reduction]
    """Each reduction of the statement, and the same in these coordinates."""

    def is_free(self, depth: int) -> bool:
        return depth < len(self.indices) and self.indices[depth] is loop_index(depth)

    def rewritten(self, change: Rewrite) -> Instance:
        own = replace(self.statement, body=self.body, accesses=(), reductions=tuple(self.reductions.values()))
        moved = own.rewritten(change)
        return replace(self, body=moved.body, reductions=dict(zip(self.reductions, moved.reductions, strict=True)))

    @property
    def free_loops(self) -> int:
        return sum(map(self.is_free, range(len(self.indices))))


@dataclass(frozen=True, eq=False)
class Nest:
    depth: int
    kind: Kind
    parts: tuple[Part, ...]
    reductions: frozenset[Reduction] = frozenset()
    """Those whose order the loop carries, if its kind is `reduction`."""
    histograms: frozenset[Reduction] = frozenset()
    """The counts in cells that the data picks, if they are all that makes the loop `sequential`."""

    @property
    def name(self) -> str:
        return SourceIndex.numbered(self.depth)

    def range(self, scanner: Scanner) -> tuple[Range, Scanner]:
        """The loop's bounds at a place, and the place inside it."""
        return scanner.range(self.name, points_of([self]))


Part = Instance | Nest


def instances(parts: Sequence[Part]) -> Iterator[Instance]:
    for part in parts:
        yield from instances(part.parts) if isinstance(part, Nest) else [part]


def map_instances(part: Part, change: Callable[[Instance], Instance]) -> Part:
    if isinstance(part, Nest):
        return replace(part, parts=tuple(map_instances(inner, change) for inner in part.parts))
    return change(part)


def points_of(parts: Sequence[Part]) -> list[isl.Set]:
    return [instance.points for instance in instances(parts)]


def nests_in(parts: Sequence[Part]) -> Iterator[Nest]:
    for part in parts:
        if isinstance(part, Nest):
            yield part
            yield from nests_in(part.parts)


@dataclass(frozen=True, eq=False)
class Body:
    kernel: Parallel
    axes: tuple[str, ...]
    parts: tuple[Part, ...]
    shared: frozenset[Reduction]
    """The reductions to which different points contribute."""
    dependences: tuple[Dependence, ...]
    """Those within one point."""

    @property
    def time(self) -> list[str]:
        return HostIndex.first(self.kernel.depth)

    @property
    def reductions(self) -> dict[Reduction, Reduction]:
        """Each shared reduction, and the same in the kernel's coordinates."""
        return {
            r: moved for member in instances(self.parts) for r, moved in member.reductions.items() if r in self.shared
        }

    @property
    def gathered(self) -> list[Reduction]:
        """The shared reductions whose cells are the same all through a launch."""
        return [r for r, moved in self.reductions.items() if all(is_fixed(u, set(self.time)) for u in moved.updates)]


def body_of(schedule: Schedule, kernel: Parallel) -> Body:
    time, axes = HostIndex.first(kernel.depth), PointIndex.first(kernel.rank)
    names = time + axes
    sets = {member: _coordinates(member, names) for member in kernel.members}
    for axis in axes[::-1]:
        # The points of an ordered kernel run in the order of its axes, so a later one cannot stand for an earlier.
        others = axes[: axes.index(axis)] if isinstance(kernel, Ordered) else axes
        if values_of(sets.values(), axis, time + others).is_singleton():
            axes.remove(axis)
    members = {
        member.statement: _instance(schedule.scop, member, points, names, time + axes)
        for member, points in sets.items()
    }
    local, shared = [], set()
    for dependence in among(schedule.dependences, members):
        source, sink = kernel.placed(dependence.source), kernel.placed(dependence.sink)
        pairs = dependence.relation.intersect(together(source.time, sink.time))
        if not pairs.is_subset(together(source.point, sink.point)):
            shared |= {dependence.first.reduction, dependence.second.reduction}
        elif not pairs.is_empty():
            local.append(replace(dependence, relation=pairs))
    local = [d for d in local if not (d.commutes and {d.first.reduction, d.second.reduction} <= shared)]
    parts = _Nester(schedule, members, {*time, *axes}).parts(list(members), local, 0)
    return Body(kernel, tuple(axes), tuple(parts), frozenset(filter(None, shared)), tuple(local))


def instance_of(scop: Scop, member: Placed) -> Instance:
    """A statement in the coordinates of one placing, all of which are kept."""
    names = HostIndex.first(member.time.dim(isl.dim_type.out)) + PointIndex.first(member.point.dim(isl.dim_type.out))
    return _instance(scop, member, _coordinates(member, names), names, names)


def _coordinates(member: Placed, names: list[str]) -> isl.Set:
    return as_parameters(member.place.wrap().flatten(), SourceIndex.first(member.statement.depth) + names)


def _instance(scop: Scop, member: Placed, points: isl.Set, names: list[str], known: list[str]) -> Instance:
    statement, visible, indices = member.statement, list(known), []
    for depth, name in enumerate(SourceIndex.first(statement.depth)):
        if same := next((other for other in _same_as(member, depth, names) if other in known), None):
            indices.append(index(same))
        elif (line := along(project(points, [*visible, name]), name)).is_singleton():
            indices.append(scop.from_isl.bounds(line, 0)[0])
        else:
            indices.append(index(name))
            visible.append(name)
    moved = statement.rewritten(Substitution({loop_index(depth): value for depth, value in enumerate(indices)}))
    reductions = dict(zip(statement.reductions, moved.reductions, strict=True))
    return Instance(statement, points, tuple(indices), moved.body, reductions)


def _same_as(member: Placed, depth: int, names: list[str]) -> Iterator[str]:
    """The coordinates that are just the index of the loop at `depth`."""
    place = member.time.flat_range_product(member.point)
    for k, name in enumerate(names):
        if outputs(place, k, k + 1).is_subset(loops_of(member.statement, [depth])):
            yield name


class _Nester:
    """Allen and Kennedy's distribution again, inside a thread, and the fusion of what it need not have split."""

    def __init__(self, schedule: Schedule, members: dict[Statement, Instance], known: set[str]) -> None:
        self._schedule = schedule
        self._members = members
        self._known = known

    def parts(self, statements: list[Statement], found: list[Dependence], depth: int) -> list[Part]:
        found = among(found, statements, depth)
        edges = [(d.source, d.sink) for d in found] + list(self._inseparable(statements, depth))
        groups: list[list[Statement]] = []
        for cycle in components(statements, edges):
            if groups and self._merges(groups[-1], cycle, found, depth):
                groups[-1] = sorted(groups[-1] + cycle, key=statements.index)
            else:
                groups.append(cycle)
        return [part for group in groups for part in self._nest(group, among(found, group), depth)]

    def _inseparable(self, statements: list[Statement], depth: int) -> Iterator[tuple[Statement, Statement]]:
        """The users of a temporary stay in one loop, so that a thread needs only one copy of it."""
        first_user: dict[str, Statement] = {}
        for statement in statements:
            for access in statement.accesses:
                if self._schedule.scop.arrays[access.array].scope > depth:
                    other = first_user.setdefault(access.array, statement)
                    if other.shared_loops(statement) > depth:
                        yield from ((statement, other), (other, statement))

    def _has_loop(self, group: list[Statement], depth: int) -> bool:
        return any(self._members[statement].is_free(depth) for statement in group)

    def _merges(self, first: list[Statement], second: list[Statement], found: list[Dependence], depth: int) -> bool:
        both = first + second
        if any(statement.shared_loops(first[0]) <= depth for statement in both):
            return False
        if len({self._members[statement].indices[depth] for statement in both}) > 1:
            return False
        if not self._has_loop(both, depth):
            return not any(d.level == depth for d in among(found, both))
        kinds = (self._kind(among(found, group), depth)[0] for group in (first, second, both))
        return len({kind == "sequential" for kind in kinds}) == 1

    def _kind(self, found: list[Dependence], depth: int) -> tuple[Kind, frozenset[Reduction]]:
        carried = [d for d in found if d.level == depth and d.is_carried]
        outer = self._known.union(SourceIndex.first(depth))
        reductions = set()
        for dependence in carried:
            for statement, access in ((dependence.source, dependence.first), (dependence.sink, dependence.second)):
                if not access.reduction or not self._schedule.policy.commutes(dependence):
                    return "sequential", frozenset()
                if not all(is_fixed(u, outer) for u in self._members[statement].reductions[access.reduction].updates):
                    return "sequential", frozenset()
                reductions.add(access.reduction)
        return "reduction" if carried else "parallel", frozenset(reductions)

    def _nest(self, group: list[Statement], found: list[Dependence], depth: int) -> list[Part]:
        if len(group) == 1 and group[0].depth <= depth:
            return [self._members[group[0]]]
        inner = among(found, group, depth + 1)
        parts = self.parts(group, inner, depth + 1)
        if not self._has_loop(group, depth) and len(inner) == len(found):
            return parts
        kind, reductions = self._kind(found, depth)
        histograms = self._histograms(found, depth) if kind == "sequential" else frozenset()
        return [Nest(depth, kind, tuple(parts), reductions, histograms)]

    def _histograms(self, found: list[Dependence], depth: int) -> frozenset[Reduction]:
        """Only of integers, so that the results still repeat."""
        policy, carried = self._schedule.policy, [d for d in found if d.level == depth and d.is_carried]
        reductions = frozenset(filter(None, (access.reduction for d in carried for access in (d.first, d.second))))
        are_picked = (any(s.varies_with(DataName) for s in each.updates[0].subscripts) for each in reductions)
        are_atomic = (policy.may_be_atomic(each) and not each.reorders_rounding for each in reductions)
        return reductions if all(map(policy.commutes, carried)) and all(are_picked) and all(are_atomic) else frozenset()
