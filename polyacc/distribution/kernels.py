"""The code of one nest, as it travels to the workers: for any tile of its iterations, on windows of its arrays.

    for i in range(1, n): b[i] = a[i - 1] * i   ->   for i in range(start, stop): b[i - b0] = a[i - 1 - a0] * i

Indices and shapes keep their global values. The tile, the windows' origins and the indices of the time loops around
the nest are inputs, so one compilation serves every chunk and every step.
"""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

from .. import pipeline
from ..abi.binary import Binary, Sequential
from ..abi.target import Target
from ..codegen.sequential import compile_sequential
from ..scop.affine import Affine, loop_index
from ..scop.assumptions import Assumer, Context
from ..scop.dependences import nests
from ..scop.effects import (
    Allocate,
    Effect,
    For,
    Load,
    Simple,
    Store,
    Trap,
    map_simple,
    walk,
    written,
)
from ..scop.expr import Expr, all_of, const, maximum, minimum, postorder, select
from ..scop.interface import Buffer, Interface, Source
from ..scop.model import Array, Loop, Scop
from ..scop.statements import StatementBuilder
from .bounds import Bounds


class Raised(NamedTuple):
    kind: type[Exception]
    args: tuple[Any, ...]

    def exception(self) -> Exception:
        return self.kind(*self.args)


@dataclass(frozen=True, eq=False)
class Member:
    """A statement, without isl's objects."""

    loops: tuple[Loop, ...]
    position: tuple[int, ...]
    bounds: Bounds
    body: tuple[Effect, ...]


@dataclass(frozen=True, eq=False)
class TileKernel:
    function: str
    line: int
    interface: Interface
    arrays: Mapping[str, Array]
    members: tuple[Member, ...]
    raised: tuple[Raised, ...]
    """For each trap, in the order of the bodies."""

    def pack(self) -> Packed:
        has_loops = any(member.loops for member in self.members)
        return Packed(digest(self), pickle.dumps(self), has_loops)

    def scop(self, dropped: frozenset[str]) -> Scop:
        affine, arrays = Affine(dropped), dict(self.arrays)
        assumer = Assumer(affine, dropped)
        builder = StatementBuilder(assumer, arrays, written(e for member in self.members for e in member.body))
        for member in self.members:
            context = Context(len(member.loops)).within(tuple(member.bounds.terms()), affine)
            assert context.certain, "a domain is no longer affine"
            builder.add_whole(member.body, context, member.loops, member.position)
        touched = {access.array for statement in builder.statements for access in statement.accesses}
        arrays = {name: array for name, array in arrays.items() if name in touched}
        statements, assumptions = tuple(builder.statements), tuple(assumer.assumptions())
        parameters = dict(affine.parameters)
        return Scop(self.function, self.interface, parameters, arrays, statements, assumptions, (), dropped)

    def sequential(self) -> Sequential:
        """Code for one thread, which tells the traps apart: each has its number for a line."""
        private = {name: array for name, array in self.arrays.items() if array.temporary}
        numbers = {trap: k for k, trap in enumerate(traps_in(self.members))}

        def plain(effect: Simple) -> list[Effect]:
            """A check that fails sends the access outside its window, where the sequential code notices."""
            if not isinstance(effect, Load | Store):
                return [replace(effect, line=numbers[effect]) if isinstance(effect, Trap) else effect]
            subscripts = effect.subscripts[self.arrays[effect.array].scope :]
            checked = (select(all_of(effect.in_bounds), subscript, const(-1)) for subscript in subscripts)
            return [replace(effect, subscripts=tuple(checked), in_bounds=())]

        members = [replace(member, body=map_simple(member.body, plain)) for member in self.members]
        allocations = [Allocate((), self.line, name, array.extents) for name, array in private.items()]
        buffers = tuple(Buffer(name, array.type, len(array.extents)) for name, array in private.items())
        source = Source(self.function, self.line, "", self.interface, buffers, (), frozenset())
        return compile_sequential(source, [*allocations, *_loops(members, 0)], ())


class Packed(NamedTuple):
    """A worker unpacks only the first kernel that it meets with each `identity`."""

    identity: str
    pickled: bytes
    has_loops: bool


def traps_in(members: Sequence[Member]) -> list[Trap]:
    return [effect for member in members for effect in walk(member.body) if isinstance(effect, Trap)]


def _loops(members: Sequence[Member], depth: int) -> Iterator[Effect]:
    for group in nests(members, depth):
        if len((first := group[0]).loops) == depth:
            yield from (replace(effect, guard=(*first.bounds.terms(), *effect.guard)) for effect in first.body)
            continue
        start = reduce(minimum, (reduce(maximum, member.bounds.starts[depth]) for member in group))
        stop = reduce(maximum, (reduce(minimum, member.bounds.stops[depth]) for member in group))
        loop, body = first.loops[depth], tuple(_loops(group, depth + 1))
        yield For((), loop.line, loop.name, loop_index(depth), start, stop, (), body)


def build(
    packed: Packed, target: Target, dropped: frozenset[str], use_isl: bool, begin: Callable[[str], None]
) -> Binary:
    """A job for the compile worker."""
    begin("schedule")
    return pipeline.build(pickle.loads(packed.pickled).scop(dropped), target, 0, use_isl, begin)


def build_sequential(packed: Packed, use_isl: bool, begin: Callable[[str], None]) -> Sequential:
    """A job for the compile worker."""
    begin("translate")
    kernel: TileKernel = pickle.loads(packed.pickled)
    return kernel.sequential()


def digest(value: object) -> str:
    """The same in every process for equal plain data. A pickle is not, as it shows which strings are one object."""
    nodes: dict[Expr, int] = {}
    listing: list[object] = []

    def plain(item: object) -> object:
        if isinstance(item, Expr):
            for node in postorder([item], lambda node: node not in nodes):
                if node not in nodes:
                    nodes[node] = len(nodes)
                    listing.append((node.op, node.type, node.value, [nodes[arg] for arg in node.args]))
            return ("node", nodes[item])
        if is_dataclass(item) and not isinstance(item, type):
            return type(item).__name__, [plain(getattr(item, each.name)) for each in fields(item)]
        if isinstance(item, Mapping):
            return [plain(pair) for pair in item.items()]
        if isinstance(item, set | frozenset):
            return sorted(map(repr, item))
        return [plain(each) for each in item] if isinstance(item, tuple | list) else item

    return hashlib.sha256(repr((plain(value), listing)).encode()).hexdigest()[:32]
