"""Decide which loops are cut among tasks, and which are time loops that the graph repeats.

A task works on its own copies of the old values, so it may overwrite what another has yet to read. What keeps a loop
from being cut is a value that passes from one iteration to another, or two iterations that write one element.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import dask.array as da
import islpy as isl

from ..ppcg.scheduling.reasons import why_sequential
from ..ppcg.scheduling.reorder_policy import ReorderPolicy
from ..ppcg.scheduling.schedule import loops_of, together
from ..scop.affine import loop_index
from ..scop.dependences import Dependence, among, components, dependences, nests
from ..scop.model import Access, Scop, Statement
from ..scop.reductions import WITH_NAT, Reduction
from ..scop.rejection import Unsupported
from .bounds import bounds_of
from .boxes import is_from_data
from .pointers import is_fence, move_of
from .program import Program

_MOST_IN_ONE_TASK = 1 << 22
"""Elements of an array in a nest that cannot be cut, and that no array of several chunks takes part in."""


class _ChunkPolicy(ReorderPolicy):
    def may_reorder(self, reduction: Reduction | None) -> bool:
        """A chunk's own product could be out of range where the running product is not."""
        return super().may_reorder(reduction) and not (reduction and reduction.op in ("fmul", *WITH_NAT))


@dataclass(frozen=True)
class Axis:
    """A loop that can be cut, in at least one of these ways."""

    depth: int
    is_parallel: bool
    """The pieces are independent."""
    reduces: bool
    """The pieces can each start from nothing, and their results be combined."""
    is_ordered: bool
    """The pieces can run one after another."""


@dataclass(frozen=True, eq=False)
class Cycle:
    """Statements that depend on one another, and so share their tasks."""

    scop: Scop
    statements: tuple[Statement, ...]
    depth: int
    """The number of time loops around it."""
    axes: tuple[Axis, ...]
    private: frozenset[str]
    """The temporaries that never leave its tasks."""
    reduced: frozenset[str]
    """The arrays that the pieces of an axis that `reduces` all contribute to."""
    beside: tuple[Statement, ...]
    """All the statements of its loop in the source."""


@dataclass(frozen=True, eq=False)
class Move:
    number: int
    statement: Statement
    """Its fence, which tells in which iterations it happens."""


@dataclass(frozen=True, eq=False)
class Repeat:
    statements: tuple[Statement, ...]
    depth: int
    body: tuple[Cycle | Move | Repeat, ...]
    reason: str
    """Why it is not cut."""


Node = Cycle | Move | Repeat


def split(program: Program) -> list[Node]:
    """Raises `Unsupported`. What holds for all sizes is preferred, as it leads to the same kernels for all."""
    scop = program.scop
    try:
        return list(_Splitter(program, scop).nodes(scop.statements, 0))
    except Unsupported:
        values = program.known.integers(scop.parameters.values())
        sizes = "".join(f" and {name} = {value}" for name, value in zip(scop.parameters, values, strict=True))
        sized = replace(scop, context=isl.Set(f"[{', '.join(scop.parameters)}] -> {{ : true{sizes} }}"))
    return list(_Splitter(program, sized).nodes(scop.statements, 0))


@lru_cache(256)
def _dependences(scop: Scop, statements: tuple[Statement, ...]) -> list[Dependence]:
    return dependences(scop, statements)


class _Splitter:
    def __init__(self, program: Program, scop: Scop) -> None:
        self._program, self._scop = program, scop
        self._policy = _ChunkPolicy(program.call.compiled.options.exact)

    def nodes(
        self, statements: Sequence[Statement], depth: int, found: list[Dependence] | None = None
    ) -> Iterator[Node]:
        moved = set()
        for nest in nests(statements, depth):
            if is_fence(first := nest[0]) and first.depth == depth + 1:
                if (number := move_of(first)) is not None and number not in moved:
                    moved.add(number)
                    yield Move(number, first)
            elif any(map(is_fence, nest)):
                yield self._repeat(nest, depth, None, "each iteration goes on with the arrays that the one before left")
            else:
                yield from self._nest(nest, depth, _dependences(self._scop, tuple(nest)) if found is None else found)

    def _nest(self, nest: list[Statement], depth: int, found: list[Dependence]) -> Sequence[Node]:
        """One loop of the source. Either all its statements are cut, or it is a time loop for all."""
        found, private = among(found, nest, depth), self._private(nest, depth)
        edges = [(d.source, d.sink) for d in found]
        for users in ([s for s in nest if any(a.array == name for a in s.accesses)] for name in private):
            edges += zip(users, users[1:] + users[:1], strict=True)
        cycles = [self._cycle(each, nest, depth, among(found, each), private) for each in components(nest, edges)]
        if not (stuck := [cycle for cycle in cycles if not self._can_be_cut(cycle, found)]):
            return cycles
        carried = [d for d in among(found, stuck[0].statements) if d.is_carried]
        reason = self._reason([d for d in carried if d.level == depth] or carried)
        try:
            return [self._repeat(nest, depth, found, reason)]
        except Unsupported:
            if all(map(self._fits_in_one_task, stuck)):
                return cycles
            raise

    def _reason(self, carried: Sequence[Dependence]) -> str:
        if not carried:
            return "its statements share a scratch array"
        binding = [d for d in carried if d.first.writes and not self._policy.commutes(d)]
        return why_sequential(self._scop, binding or carried, self._policy)

    def _repeat(self, nest: list[Statement], depth: int, found: list[Dependence] | None, reason: str) -> Repeat:
        """Each iteration has to be worth tasks of its own, which those of a factorisation or a scan are not."""
        work = [statement for statement in nest if not is_fence(statement)]
        heaviest = [s for s in work if s.depth == max(other.depth for other in work)]
        is_flat = bool(heaviest) and heaviest[0].depth == depth + 1
        if is_flat or self._has_pivot(heaviest, depth):
            loop = nest[0].loops[depth]
            if not is_flat:
                reason = f"{reason.removesuffix('.')}. It is no time loop, as bounds and subscripts move with it"
            named = f" over `{loop.name}`" if loop.name else ""
            raise Unsupported(f"the loop{named} cannot be split: {reason}", loop.line)
        return Repeat(tuple(nest), depth, tuple(self.nodes(nest, depth + 1, found)), reason)

    def _has_pivot(self, statements: Sequence[Statement], depth: int) -> bool:
        """Whether both bounds and subscripts move with a loop. Those of a stencil on a shrinking range stay."""
        arrays, index = self._scop.arrays, loop_index(depth).value
        places = (a.effect.subscripts[arrays[a.array].scope :] for s in statements for a in s.accesses)
        moves = any(index in subscript.free for place in places for subscript in place)
        return moves and all(self._shrinks(statement, depth) for statement in statements)

    def _shrinks(self, statement: Statement, depth: int) -> bool:
        bounds = bounds_of(statement, self._program.scop)
        inner = (end for side in (bounds.starts, bounds.stops) for ends in side[depth + 1 :] for end in ends)
        return any(loop_index(depth).value in end.free for end in inner)

    def _private(self, nest: Sequence[Statement], depth: int) -> frozenset[str]:
        """A scalar becomes an array of chunks if that is no larger than one which the nest writes anyway, or if it has
        fewer axes than one which the nest reads.

        That frees the `k` of `s += a[i, k] * b[k, j]` to be cut, and keeps all the distances between points unstored.
        """
        arrays = self._scop.arrays
        shared = [access for s in nest for access in s.accesses if arrays[access.array].scope <= depth]
        return frozenset(
            name
            for name in {access.array for statement in nest for access in statement.accesses}
            if (scope := arrays[name].scope) > depth
            if arrays[name].extents or not any(_outweighs(access, range(depth, scope)) for access in shared)
        )

    def _cycle(
        self,
        members: list[Statement],
        nest: list[Statement],
        depth: int,
        found: list[Dependence],
        private: frozenset[str],
    ) -> Cycle:
        axes, reduced = [], set()
        for loop in range(depth, min(members[0].shared_loops(statement) for statement in members)):
            crossing = [d for d in found if not d.relation.is_subset(_same(d, loop))]
            binding = {d.first.array for d in crossing if d.first.writes}
            if not binding.isdisjoint(private):
                continue
            commutes = all(self._policy.commutes(d) for d in crossing if d.first.writes)
            reduces = commutes and all(self._can_be_combined(members, name) for name in binding)
            is_ordered = all(d.relation.intersect(_backwards(d, loop)).is_empty() for d in crossing)
            if reduces or is_ordered:
                axes.append(Axis(loop, not binding, reduces, is_ordered))
                reduced |= binding if reduces else set()
        return Cycle(self._scop, tuple(members), depth, tuple(axes), private, frozenset(reduced), tuple(nest))

    def _can_be_combined(self, members: Sequence[Statement], name: str) -> bool:
        """Whether all writes to an array are of one kind of reduction, and nothing in the cycle reads its result."""
        accesses = [access for statement in members for access in statement.accesses]
        kinds = [a.reduction for a in accesses if a.array == name and (a.writes or not a.reduction)]
        reduction = kinds[0]
        if not reduction or any(not each or each.narrows or each.op != reduction.op for each in kinds):
            return False
        if reduction.op != "select":
            return True
        arrays = {update.array for update in reduction.updates}
        stores = [access for access in accesses if access.writes and access.array in arrays]
        places = {update.subscripts[self._scop.arrays[update.array].scope :] for update in reduction.updates}
        scopes = {self._scop.arrays[update.array].scope for update in reduction.updates}
        is_alone = len(set(kinds)) == 1 and len(stores) == len(reduction.updates) == len(arrays)
        return is_alone and len(places) == len(scopes) == 1 and not any(map(is_from_data, places.pop()))

    def _can_be_cut(self, cycle: Cycle, found: list[Dependence]) -> bool:
        """A sum that `exact` keeps in order goes from chunk to chunk. Other recurrences need an axis beside them."""
        if all(s.depth == cycle.depth for s in cycle.statements) or any(axis.reduces for axis in cycle.axes):
            return True
        carried = [d for d in among(found, cycle.statements) if d.is_carried and d.first.array not in cycle.private]
        return bool(cycle.axes) and all(d.commutes and not _scatters(d) for d in carried)

    def _fits_in_one_task(self, cycle: Cycle) -> bool:
        program = self._program
        for name in {access.array for statement in cycle.statements for access in statement.accesses}:
            given, size = program.given.get(name), math.prod(program.known.integers(self._scop.arrays[name].extents))
            is_large = given.npartitions > 1 if isinstance(given, da.Array) else size > _MOST_IN_ONE_TASK
            if is_large or name in program.pointers:
                return False
        return True


def _outweighs(access: Access, loops: range) -> bool:
    """Whether it makes a scalar for each iteration of some loops cheap to store."""
    varying = [subscript.free for subscript in access.effect.subscripts if subscript.free]
    covers = all(any(loop_index(k).value in names for names in varying) for k in loops)
    return covers and (access.writes or len(varying) > len(loops))


def _scatters(dependence: Dependence) -> bool:
    """Whether it is between plain writes to places that the data picks."""
    return dependence.breaks_ties and any(map(is_from_data, dependence.first.effect.subscripts))


def _same(dependence: Dependence, loop: int) -> isl.Map:
    return together(loops_of(dependence.source, [loop]), loops_of(dependence.sink, [loop]))


def _backwards(dependence: Dependence, loop: int) -> isl.Map:
    return loops_of(dependence.source, [loop]).lex_gt_map(loops_of(dependence.sink, [loop]))
