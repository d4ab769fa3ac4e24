"""A schedule as plain text, and the checks that make a schedule of such text again. They run in the worker."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import islpy as isl

from ..abi.settings import Config
from ..files import Malformed, shortened
from ..ppcg.scheduling.reorder_policy import ReorderPolicy
from ..ppcg.scheduling.schedule import (
    Node,
    Parallel,
    Placed,
    Schedule,
    Sequential,
    Violation,
    loops_of,
)
from ..ppcg.scheduling.verifier import across_nests, broken, keeps_exits
from ..scop.dependences import dependences, nests, union
from ..scop.model import Scop, Statement

_HUGE = re.compile(r"\d{6,}(\s*\*|[a-zA-Z(])|\*\s*\d{6,}|\d{14,}")
"""A coefficient or a constant with which an index could overflow."""


@dataclass(frozen=True)
class Place:
    """Where the instances of a statement run. The maps are in isl's notation."""

    statement: str
    launch: str
    point: str
    where: str | None = None
    """The instances that this is about, if not all. The set's name is that of the part."""
    remark: str = ""
    line: int = 0
    """In the file."""


@dataclass(frozen=True)
class KernelEntry:
    places: tuple[Place, ...]
    outer_loops: int
    """How many of the source's loops are the first host loops around it."""


@dataclass(frozen=True)
class HostLoop:
    body: tuple[KernelEntry | HostLoop, ...]


Entry = KernelEntry | HostLoop


def entries_of(scop: Scop, nodes: Sequence[Node]) -> tuple[Entry, ...]:
    whole = {statement.position: statement for statement in scop.statements}

    def place(member: Placed) -> Place:
        statement, origin = member.statement, whole[member.statement.position]
        where = None if statement.name == origin.name else str(statement.domain)
        loops = "".join(f", i{depth} = {loop.name}" for depth, loop in enumerate(statement.loops) if loop.name)
        return Place(origin.name, str(member.time), str(member.point), where, f"line {statement.line}{loops}")

    def entry(node: Node) -> Entry:
        if isinstance(node, Sequential):
            return HostLoop(tuple(map(entry, node.body)))
        return KernelEntry(tuple(map(place, node.members)), node.relaxed_from)

    return tuple(map(entry, nodes))


def checked_schedule(scop: Scop, policy: ReorderPolicy, config: Config, entries: Sequence[Entry]) -> Schedule:
    """Raises `Malformed` unless every instance runs once, and in an order that keeps the exact dependences."""
    reader = _Reader(scop)
    nodes = tuple(reader.node(entry, 0) for entry in entries)
    statements = [part for statement in scop.statements for part in reader.parts_of(statement)]
    found = [dependence for nest in nests(statements) for dependence in dependences(scop, nest)]
    found += across_nests(scop, nodes)
    for violation in broken(nodes, found, policy):
        raise Malformed(_broken(scop, violation), reader.lines[violation.dependence.sink])
    if not keeps_exits(nodes):
        raise Malformed("a loop that its results end needs a host loop, with each statement on its side of the exit")
    return Schedule(scop, policy, config, nodes, tuple(found))


@dataclass
class _Reader:
    scop: Scop
    lines: dict[Statement, int] = field(default_factory=dict)
    _parts: dict[str, list[Statement]] = field(default_factory=lambda: defaultdict(list))

    def node(self, entry: Entry, depth: int) -> Node:
        if isinstance(entry, HostLoop):
            return Sequential(tuple(self.node(part, depth + 1) for part in entry.body))
        members = sorted((self._member(place, depth) for place in entry.places), key=lambda m: m.statement.position)
        for member in members:
            statement, line, outer = member.statement, self.lines[member.statement], entry.outer_loops
            if member.point.dim(isl.dim_type.out) != members[0].point.dim(isl.dim_type.out):
                raise Malformed("the points of one kernel need the same number of coordinates", line)
            if outer > min(depth, statement.shared_loops(members[0].statement)) or not member.time.intersect_domain(
                statement.domain
            ).project_out(isl.dim_type.out, outer, depth - outer).is_subset(loops_of(statement, range(outer))):
                raise Malformed(f"with outer_loops={outer}, each launch has to begin with so many shared loops", line)
        return Parallel(tuple(members), entry.outer_loops)

    def _member(self, place: Place, depth: int) -> Placed:
        statement = self._statement(place)
        launch, point = (self._map(text, statement, place.line) for text in (place.launch, place.point))
        if launch.dim(isl.dim_type.out) != depth:
            raise Malformed(f"the launch needs a coordinate for each host loop around it: {depth}", place.line)
        return Placed(statement, launch, point)

    def _statement(self, place: Place) -> Statement:
        whole = {statement.name: statement for statement in self.scop.statements}
        if not (statement := whole.get(place.statement)):
            known = shortened(", ".join(whole), 200)
            raise Malformed(f"there is no statement {shortened(place.statement)}, only {known}", place.line)
        if place.where:
            points = self._parsed(isl.Set, place.where, place.line)
            name = points.get_tuple_name() or ""
            if not re.fullmatch(rf"{statement.name}_\d+", name) or any(name == other.name for other in self.lines):
                raise Malformed(f"a part needs a name of its own, such as {statement.name}_0", place.line)
            points = points.set_tuple_name(statement.name)
            if not points.get_space().has_equal_tuples(statement.domain.get_space()):
                raise Malformed(f"{statement.name} has {statement.depth} indices", place.line)
            inside = points if points.is_subset(statement.domain) else points.intersect(statement.domain)
            statement = statement.restricted(inside, name)
        parts = self._parts[place.statement]
        if any(not _points(part).is_disjoint(_points(statement)) for part in parts):
            raise Malformed(f"instances of {place.statement} would run twice", place.line)
        parts.append(statement)
        self.lines[statement] = place.line
        return statement

    def parts_of(self, statement: Statement) -> list[Statement]:
        parts = self._parts[statement.name]
        if not parts or not _points(statement).is_subset(union(map(_points, parts))):
            some = "some instances of " if parts else ""
            raise Malformed(f"the schedule has no place for {some}{statement.name} (source line {statement.line})")
        return sorted(parts, key=lambda part: (len(part.name), part.name))

    def _parsed(self, kind: type, text: str, line: int) -> isl.Map | isl.Set:
        try:
            parsed = kind(text) if text.isascii() and text.rstrip().endswith("}") else None
        except isl.Error:
            parsed = None
        if parsed is None:
            raise Malformed(f"`{shortened(text)}` is no {kind.__name__.lower()} in isl's notation", line)
        if re.search(r"\d{40}", str(parsed)):  # isl multiplies numbers out
            raise Malformed(f"a number in `{shortened(text)}` is too large", line)
        for name in set(parsed.get_var_names(isl.dim_type.param)) - self.scop.parameters.keys():
            raise Malformed(f"there is no size `{name}`, only {', '.join(self.scop.parameters) or 'constants'}", line)
        return parsed

    def _map(self, text: str, statement: Statement, line: int) -> isl.Map:
        if _HUGE.search(text):
            raise Malformed(f"a number in `{shortened(text)}` is too large", line)
        function = self._parsed(isl.Map, text, line)
        if not function.get_space().domain().has_equal_tuples(statement.domain.get_space()):
            raise Malformed(f"`{shortened(text)}` is no map of {statement.name}'s {statement.depth} indices", line)
        if function.has_tuple_name(isl.dim_type.out) or function.range_is_wrapping():
            raise Malformed(f"`{shortened(text)}` has to give a plain list of coordinates", line)
        used = function.intersect_domain(statement.domain)
        if not used.is_single_valued() or not statement.domain.is_subset(used.domain()):
            raise Malformed(f"`{shortened(text)}` has to give each instance exactly one value", line)
        return function


def _points(statement: Statement) -> isl.Set:
    return statement.domain.reset_tuple_id()


def _broken(scop: Scop, violation: Violation) -> str:
    dependence, pairs, same_launch = violation
    pair = pairs.wrap().sample_point()
    values = (pair.get_coordinate_val(isl.dim_type.set, k) for k in range(pair.get_space().dim(isl.dim_type.set)))
    ends = []
    for statement, access in ((dependence.source, dependence.first), (dependence.sink, dependence.second)):
        at = ", ".join(f"{loop.name or ':'}={next(values)}" for loop in statement.loops)
        verb = "write" if access.writes else "read"
        ends.append(f"the {verb} in source line {statement.line_of(access)} ({statement.name}{at and ' at '}{at})")
    array = scop.arrays[dependence.first.array].name or "a scalar"
    outcome = "they would run at the same time" if same_launch else "it would come after it"
    return f"the schedule breaks a dependence on `{array}`: {ends[0]} has to come before {ends[1]}, but {outcome}"
