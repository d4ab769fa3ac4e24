"""A schedule: which instances run in which launch, and at which parallel point of it.

The instances that share a launch and a point keep the order of the source.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import islpy as isl

from ...abi.settings import Config
from ...scop.affine import dimensions, outputs
from ...scop.dependences import Dependence, among, dependences
from ...scop.model import Scop, Statement
from ...scop.names import SourceIndex
from .reorder_policy import ReorderPolicy


@dataclass(frozen=True, eq=False)
class Placed:
    statement: Statement
    time: isl.Map
    """To the indices of the host loops around the launch."""
    point: isl.Map

    @staticmethod
    def as_written(statement: Statement, depth: int, parallel: Sequence[int] = ()) -> Placed:
        """The outer `depth` loops run on the host, and the loops `parallel` become the points."""
        return Placed(statement, loops_of(statement, range(depth)), loops_of(statement, parallel))

    @property
    def place(self) -> isl.Map:
        return self.time.flat_range_product(self.point).intersect_domain(self.statement.domain)


@dataclass(frozen=True, eq=False)
class Parallel:
    """One kernel."""

    members: tuple[Placed, ...]
    relaxed_from: int
    """The depth for which `ReorderPolicy.relaxes` was asked."""

    @property
    def rank(self) -> int:
        return int(self.members[0].point.dim(isl.dim_type.out))

    @property
    def depth(self) -> int:
        return int(self.members[0].time.dim(isl.dim_type.out))

    @property
    def statements(self) -> list[Statement]:
        return [member.statement for member in self.members]

    def placed(self, statement: Statement) -> Placed:
        return next(member for member in self.members if member.statement is statement)

    def joined(self, other: Parallel) -> Parallel:
        members = sorted((*self.members, *other.members), key=lambda member: member.statement.position)
        return replace(self, members=tuple(members))


@dataclass(frozen=True, eq=False)
class Ordered(Parallel):
    """A whole nest whose points are not independent. Only the mapping that was made for its kind may take it."""

    kept: tuple[Dependence, ...]
    """The dependences that this mapping has to keep by itself."""

    def keeps(self, dependence: Dependence) -> bool:
        return dependence in self.kept


@dataclass(frozen=True, eq=False)
class Sequential:
    """A host loop over the next dimension of time."""

    body: tuple[Parallel | Sequential, ...]

    @property
    def until(self) -> str:
        """The flag of the convergence loop that it is, or that it lies in."""
        return members_in([self])[0].statement.until


Node = Parallel | Sequential


@dataclass(frozen=True, eq=False)
class Schedule:
    scop: Scop
    policy: ReorderPolicy
    config: Config
    nodes: tuple[Node, ...]
    dependences: tuple[Dependence, ...]
    """All those within a nest, and those between nests that share a kernel."""

    def with_nodes(self, nodes: Iterable[Node], new: Iterable[Dependence] = ()) -> Schedule:
        """`new` has the dependences of the statements that are new, or that have come to share a kernel."""
        nodes = tuple(nodes)
        return replace(self, nodes=nodes, dependences=tuple(among((*self.dependences, *new), statements_in(nodes))))

    def replaced(self, old: Node, new: Node, found: Iterable[Dependence] = ()) -> Schedule:
        """With another node in place of an outermost one."""
        return self.with_nodes((new if node is old else node for node in self.nodes), found)

    def replaced_if_legal(self, old: Node, new: Node) -> Schedule | None:
        """The same for a node of new statements, unless it breaks a dependence among them."""
        found = dependences(self.scop, statements_in([new]))
        return None if any(violated([new], found)) else self.replaced(old, new, found)

    def as_sweeps(self, loop: Sequential) -> list[Placed] | None:
        """The statements of a host loop, if each iteration may run them one after another, each wholly in parallel."""
        members, is_flat = members_in([loop]), all(isinstance(node, Parallel) for node in loop.body)
        if not is_flat or not all(member.place.is_injective() for member in members):
            return None
        apart = Sequential(tuple(Parallel((member,), 0) for member in members))
        return None if any(violated([apart], among(self.dependences, (m.statement for m in members)))) else members


def mapped(statement: Statement, values: Iterable[str]) -> isl.Map:
    """From its instances to some functions of their indices, in isl's notation."""
    return isl.Map(f"{{ {statement.name}[{dimensions(statement.depth)}] -> [{', '.join(values)}] }}")


def loops_of(statement: Statement, depths: Sequence[int]) -> isl.Map:
    return mapped(statement, map(SourceIndex.numbered, depths))


def varies_in_shape(statement: Statement, depth: int) -> bool:
    """Whether the bounds of its other loops depend on the index at `depth`."""
    order = sorted(range(statement.depth), key=lambda each: each != depth)
    first, rest, whole = (statement.domain.apply(loops_of(statement, each)) for each in ([depth], order[1:], order))
    return not first.flat_product(rest).is_subset(whole)


def strip_mined(statement: Statement, steps: int) -> isl.Map:
    """To the number of the strip of `steps` iterations of the outermost loop."""
    return mapped(statement, [f"floor(i0/{steps})"])


def kernels(nodes: Sequence[Node], position: tuple[int, ...] = ()) -> Iterator[tuple[Parallel, tuple[int, ...]]]:
    """Each kernel, with its place in the body of each host loop."""
    for k, node in enumerate(nodes):
        if isinstance(node, Sequential):
            yield from kernels(node.body, (*position, k))
        else:
            yield node, (*position, k)


def members_in(nodes: Sequence[Node]) -> list[Placed]:
    return [member for kernel, _ in kernels(nodes) for member in kernel.members]


def statements_in(nodes: Sequence[Node]) -> list[Statement]:
    """In the order of the source."""
    return sorted((member.statement for member in members_in(nodes)), key=lambda statement: statement.position)


def together(source: isl.Map, sink: isl.Map) -> isl.Map:
    """The pairs of instances that two maps send to the same value."""
    return source.apply_range(sink.reverse())


class Violation(NamedTuple):
    dependence: Dependence
    pairs: isl.Map
    """Some of its pairs that are out of order."""
    same_launch: bool
    """Whether they are only at different points of one launch."""


def violated(nodes: Sequence[Node], found: Sequence[Dependence]) -> Iterator[Violation]:
    """The dependences that the schedule does not keep."""
    where = {m.statement: (m, position) for kernel, position in kernels(nodes) for m in kernel.members}
    for dependence in found:
        (source, first), (sink, second) = where[dependence.source], where[dependence.sink]
        shared = next((k for k, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first) - 1)
        earlier, later = (outputs(member.time, 0, shared) for member in (source, sink))
        if shared and not (swapped := dependence.relation.intersect(earlier.lex_gt_map(later))).is_empty():
            yield Violation(dependence, swapped, False)
        elif first >= second:
            tied = dependence.relation.intersect(together(earlier, later))
            if first == second and not tied.is_empty():
                tied = tied.subtract(together(source.point, sink.point))
            if not tied.is_empty():
                yield Violation(dependence, tied, first == second)
