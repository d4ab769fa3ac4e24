"""Ask isl for a schedule of one nest, and cut its tree into host loops and kernels as PPCG does."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import islpy as isl

from ...scop.budget import TooIntricate, operation_limit
from ...scop.dependences import Dependence, union
from ...scop.model import Statement
from ...scop.names import HostIndex
from .schedule import Node, Parallel, Placed, Sequential, kernels, loops_of, together

_MOST_OPERATIONS = 1_500_000
_Kind = isl.schedule_node_type


def schedule_with_isl(
    nest: Sequence[Statement], found: Sequence[Dependence], depth: int, gist: bool
) -> list[Node] | None:
    """Schedule what is inside the outer `depth` loops. Returns None if isl gives up.

    With `gist`, isl sees the dependences without the loop bounds. They are then more, but far simpler.
    """
    domain = reduce(isl.UnionSet.union, (_fix_outer(s.domain, depth) for s in nest), isl.UnionSet("{}"))
    relations = [_fix_outer_of_pairs(dependence.relation, depth) for dependence in found]
    exact = union([isl.UnionMap("{}"), *map(isl.UnionMap.from_map, relations)])
    seen = exact.gist_domain(domain).gist_range(domain).coalesce() if gist else exact
    context = domain.get_ctx()
    context.set_schedule_outer_coincidence(1)
    context.set_schedule_maximize_band_depth(1)
    context.set_schedule_maximize_coincidence(1)
    context.set_schedule_whole_component(0)
    context.set_schedule_max_coefficient(4)
    constraints = isl.ScheduleConstraints.on_domain(domain)
    constraints = constraints.set_validity(seen).set_coincidence(seen).set_proximity(seen)
    try:
        with operation_limit(_MOST_OPERATIONS):
            tree = constraints.compute_schedule()
    except (TooIntricate, isl.Error):  # with gisted dependences there may be no schedule at all
        return None
    return _Cutter(nest, depth).cut(tree.get_root().child(0), [], exact)


def _name_outer(relation: isl.Map, depth: int, kind: isl.dim_type) -> isl.Map:
    """Turn the outer indices into the parameters `h0`, `h1`, ..."""
    name, count = relation.get_tuple_name(kind), relation.dim(isl.dim_type.param)
    for k in range(depth):
        relation = relation.set_dim_id(kind, k, isl.Id.read_from_str(relation.get_ctx(), HostIndex.numbered(k)))
    return relation.move_dims(isl.dim_type.param, count, kind, 0, depth).set_tuple_name(kind, name)


def _fix_outer(domain: isl.Set, depth: int) -> isl.Set:
    return _name_outer(isl.Map.from_domain(domain), depth, isl.dim_type.in_).domain()


def _fix_outer_of_pairs(relation: isl.Map, depth: int) -> isl.Map:
    sink = relation.get_tuple_name(isl.dim_type.out)
    relation = relation.project_out(isl.dim_type.out, 0, depth).set_tuple_name(isl.dim_type.out, sink)
    return _name_outer(relation, depth, isl.dim_type.in_)


class _Cutter:
    def __init__(self, nest: Sequence[Statement], depth: int) -> None:
        self._nest = nest
        self._depth = depth

    def cut(self, node: isl.ScheduleNode, time: list[isl.UnionPwAff], pending: isl.UnionMap) -> list[Node]:
        """`pending` has the dependences that the host loops `time` do not carry."""
        if node.get_type() in (_Kind.sequence, _Kind.set):
            children = [node.child(k).child(0) for k in range(node.n_children())]
            if node.get_type() == _Kind.set:
                children.sort(key=lambda child: self._statements(child.get_domain())[0].position)
            return [part for child in children for part in self.cut(child, time, pending)]
        domain = node.get_domain()
        pending = pending.intersect_domain(domain).intersect_range(domain)
        if node.get_type() != _Kind.band:
            return [self._kernel(domain, time, [])]
        first = node.band_get_partial_schedule().get_union_pw_aff(0)
        if self._is_parallel(first, pending):
            return [self._kernel(domain, time, self._parallel_members(node, pending))]
        rest = node.band_split(1).child(0) if node.band_n_member() > 1 else node.child(0)
        body = self.cut(rest, [*time, first], pending.intersect(self._same(first)))
        if any(kernel.rank for kernel, _ in kernels(body)):
            return [Sequential(tuple(body))]
        return [self._kernel(domain, time, [])]

    def _same(self, function: isl.UnionPwAff) -> isl.UnionMap:
        values = isl.UnionMap.from_union_pw_aff(function)
        return together(values, values)

    def _is_parallel(self, function: isl.UnionPwAff, pending: isl.UnionMap) -> bool:
        return bool(pending.is_subset(self._same(function)))

    def _parallel_members(self, node: isl.ScheduleNode, pending: isl.UnionMap) -> list[isl.UnionPwAff]:
        found = []
        while node.get_type() == _Kind.band:
            band = node.band_get_partial_schedule()
            members = (band.get_union_pw_aff(k) for k in range(node.band_n_member()))
            found += [member for member in members if self._is_parallel(member, pending)]
            node = node.child(0)
        return found

    def _statements(self, domain: isl.UnionSet) -> list[Statement]:
        parts = domain.get_set_list()
        names = {parts.get_at(k).get_tuple_name() for k in range(parts.n_set())}
        return [statement for statement in self._nest if statement.name in names]

    def _kernel(self, domain: isl.UnionSet, time: list[isl.UnionPwAff], points: list[isl.UnionPwAff]) -> Parallel:
        members = (
            Placed(s, self._map(s, range(self._depth), time), self._map(s, (), points))
            for s in self._statements(domain)
        )
        return Parallel(tuple(members), self._depth)

    def _map(self, statement: Statement, outer: Sequence[int], functions: list[isl.UnionPwAff]) -> isl.Map:
        """The `outer` loops and then the functions, over all the loops of the statement again."""
        result = loops_of(statement, outer)
        for function in functions:
            space = _fix_outer(statement.domain, self._depth).get_space()
            part = isl.UnionMap.from_union_pw_aff(function).intersect_domain(isl.Set.universe(space)).as_map()
            for k in reversed(range(self._depth)):
                if (position := part.find_dim_by_name(isl.dim_type.param, HostIndex.numbered(k))) < 0:
                    part = part.insert_dims(isl.dim_type.in_, 0, 1)
                else:
                    part = part.move_dims(isl.dim_type.in_, 0, isl.dim_type.param, position, 1)
            result = result.flat_range_product(part.set_tuple_name(isl.dim_type.in_, statement.name))
        return result
