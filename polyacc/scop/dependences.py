"""Exact memory-based dependences: every ordered pair of instances that touch one element, one writing."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import Protocol, TypeVar

import islpy as isl

from .affine import dimensions
from .model import Access, Scop, Statement


@dataclass(frozen=True, eq=False)
class Dependence:
    source: Statement
    sink: Statement
    first: Access
    """The access of the source, or one of several like it."""
    second: Access
    level: int
    """The depth of the loop that carries it. Within one iteration of all shared loops, it is their number."""
    relation: isl.Map

    @property
    def is_carried(self) -> bool:
        return self.level < self.source.shared_loops(self.sink)

    @property
    def commutes(self) -> bool:
        """Whether both ends are contributions to one reduction, so that their order is free."""
        a, b = self.first.reduction, self.second.reduction
        return bool(a and b and (a is b or a.op == b.op != "select"))

    def distances(self, loops: range) -> isl.Set:
        """Its distance vectors in these loops, which both ends have, at any sizes."""
        pairs = self.relation
        for side in (isl.dim_type.in_, isl.dim_type.out):
            pairs = pairs.project_out(side, loops.stop, pairs.dim(side) - loops.stop)
            pairs = pairs.project_out(side, 0, loops.start).reset_tuple_id(side)
        return pairs.deltas().project_out_all_params()

    def may_be_reversed(self, exact: bool) -> bool:
        """Whether its ends may change places in the model, which would then forget the order of the source."""
        if not self.commutes or not (reduction := self.first.reduction):
            return False
        return not (self.breaks_ties or reduction.narrows or (exact and reduction.reorders_rounding))

    @property
    def breaks_ties(self) -> bool:
        """Whether it belongs to a selection, whose ties a kernel can settle only within one launch."""
        return bool(self.first.reduction and self.first.reduction.op == "select")


def dependences(scop: Scop, sources: Sequence[Statement], sinks: Sequence[Statement] | None = None) -> list[Dependence]:
    """Those from `sources` to `sinks`, which by default are the same statements."""
    groups = {statement: _grouped(statement.accesses) for statement in (*sources, *(sinks or ()))}
    found = []
    for source, sink in itertools.product(sources, sinks or sources):
        orders = list(precedes(source, sink))
        for first, second in itertools.product(groups[source], groups[sink]) if orders else ():
            if first.array == second.array and (first.writes or second.writes):
                pairs = conflicts(first, second)
                pairs = pairs.intersect_params(scop.context) if scop.context else pairs
                for level, order in orders:
                    if level < source.shared_loops(sink) and first.array in source.loops[level].owns:
                        continue
                    if not (relation := pairs.intersect(order)).is_empty():
                        found.append(Dependence(source, sink, first, second, level, relation.coalesce()))
    return found


def precedes(source: Statement, sink: Statement) -> Iterator[tuple[int, isl.Map]]:
    """The pairs of instances in which the source runs first, by the level that decides it."""
    shared = source.shared_loops(sink)
    for level in range(shared + (source.position < sink.position)):
        order = _order(source.depth, sink.depth, level, level < shared)
        yield level, order.set_tuple_name(isl.dim_type.in_, source.name).set_tuple_name(isl.dim_type.out, sink.name)


def same_iteration(first: Statement, second: Statement, loops: int) -> isl.Map:
    """The pairs of instances whose outer indices are equal."""
    pairs = _order(first.depth, second.depth, loops, False)
    return pairs.set_tuple_name(isl.dim_type.in_, first.name).set_tuple_name(isl.dim_type.out, second.name)


@cache
def _order(source_depth: int, sink_depth: int, level: int, carried: bool) -> isl.Map:
    terms = ["true", *(f"i{k} = o{k}" for k in range(level)), *[f"i{level} < o{level}"] * carried]
    return isl.Map(f"{{ [{dimensions(source_depth)}] -> [{dimensions(sink_depth, 'o')}] : {' and '.join(terms)} }}")


def conflicts(first: Access, second: Access) -> isl.Map:
    """The pairs of instances that may touch one element, in either order."""
    if first.digits and second.digits and _digit_space(first) == _digit_space(second):
        return first.digits.apply_range(second.digits.reverse())
    return first.relation.apply_range(second.relation.reverse())


def _digit_space(access: Access) -> str | None:
    return access.digits.get_tuple_name(isl.dim_type.out) if access.digits else None


def _grouped(accesses: Iterable[Access]) -> list[Access]:
    """One access for all that differ only in their subscripts."""
    groups: dict[object, list[Access]] = {}
    for access in accesses:
        groups.setdefault((access.array, access.writes, access.reduction, _digit_space(access)), []).append(access)
    return [
        replace(
            group[0],
            relation=union(access.relation for access in group),
            digits=union(access.digits for access in group) if group[0].digits else None,
        )
        for group in groups.values()
    ]


def union(parts: Iterable[isl.Map | isl.Set]) -> isl.Map | isl.Set:
    return reduce(lambda whole, part: whole.union(part), parts).coalesce()


def unwritten_reads(statements: Sequence[Statement], array: str, scope: int = 0) -> Iterator[isl.Map]:
    """The reads of `array` that may see a value from before the current iteration of `scope` loops."""
    writes = [(s, a.relation) for s in statements for a in s.accesses_to(array) if a.writes and a.exact]
    for reader in statements:
        for access in _grouped(a for a in reader.accesses_to(array) if not a.writes):
            exposed = access.relation
            for writer, written in (each for each in writes if each[0].until in ("", reader.until)):
                for level, order in precedes(writer, reader):
                    if level >= scope and not exposed.is_empty():
                        exposed = exposed.subtract(order.reverse().apply_range(written)).coalesce()
            if not exposed.is_empty():
                yield exposed


def components(statements: Sequence[Statement], edges: Iterable[tuple[Statement, Statement]]) -> list[list[Statement]]:
    """The strongly connected components, in an order that respects the edges and else the program's."""
    before = {statement: {statement} for statement in statements}
    for source, sink in edges:
        before[sink].add(source)
    for middle in statements:
        for statement in statements:
            if middle in before[statement]:
                before[statement] |= before[middle]
    ordered: list[list[Statement]] = []
    done: set[Statement] = set()
    while len(done) < len(statements):
        cycles = ([s for s in statements if s in before[t] and t in before[s]] for t in statements if t not in done)
        ordered.append(next(cycle for cycle in cycles if before[cycle[0]] <= done.union(cycle)))
        done.update(ordered[-1])
    return ordered


def among(found: Iterable[Dependence], statements: Iterable[Statement], level: int = 0) -> list[Dependence]:
    """Those between `statements` that remain within one iteration of the outer `level` loops."""
    members = set(statements)
    return [d for d in found if d.level >= level and d.source in members and d.sink in members]


class _Placed(Protocol):
    @property
    def position(self) -> tuple[int, ...]: ...


_P = TypeVar("_P", bound=_Placed)


def nests(statements: Iterable[_P], depth: int = 0) -> list[list[_P]]:
    """The statements, grouped by the loop at `depth` that they are in. One in no such loop stands alone."""
    return [list(group) for _, group in itertools.groupby(statements, lambda s: s.position[: depth + 1])]
