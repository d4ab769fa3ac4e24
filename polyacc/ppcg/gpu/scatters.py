"""A scatter: atomic maxima elect the owner of each cell, and then the loop runs with each thread kept to its own cells.

    clear the tables
    for i: atomic best[k[i]] = max(rank of z[i])                   only for a minimum or a maximum
    for i: if best[k[i]] is that rank: atomic owner[k[i]] = max(turn of i)
    for i: the body, as far as owner[k[i]] is i

A turn is the number of the iteration where the last of equals wins, and its complement where the first does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ...abi.chip import Chip
from ...scop.affine import loop_index
from ...scop.effects import Effect, Load, Store, accesses, map_accesses, rewrite
from ...scop.expr import (
    ONE,
    Expr,
    Substitution,
    all_of,
    ceil_div,
    const,
    dot,
    flagged,
    make,
    maximum,
    minimum,
    product,
    select,
    total,
    var,
)
from ...scop.fastmath import CONTRACT
from ...scop.floats import exceeds, volume
from ...scop.reductions import EXTREMES, identity
from ..analysis.nesting import Instance, Nest, Part, instances, map_instances
from ..mapping.geometry import MOST_BLOCKS, by_contiguity, count_of
from ..mapping.launch import Launch
from ..mapping.open_loops import opened
from ..mapping.storage import own_extents, row_major
from ..mapping.workspace import Workspace
from ..plan.nodes import BLOCK, THREAD, Atomic, If, Kernel, Step, load, map_steps, rolled, store, when
from ..scheduling.idioms.scatters import Contest, Scatter, sliced
from .threads import map_to_threads

_THREADS = 256
_CELLS_FOR_A_POINT = 16
"""With more, it is cheaper to clear only the cells that get a bid. Each of those costs a sector and a subscript."""


@dataclass(frozen=True)
class _Table:
    """A word for each cell of a contested array."""

    memory: str
    op: str
    extents: tuple[Expr, ...]

    @staticmethod
    def new(space: Workspace, contest: Contest, op: str) -> _Table:
        extents = tuple(own_extents(space.scop.arrays[contest.array]))
        return _Table(space.lasting("i64", product(extents), volatile=True), op, extents)

    @property
    def empty(self) -> Expr:
        return identity(self.op, "i64")

    def _offset(self, access: Load | Store) -> tuple[Expr]:
        return (dot(access.subscripts[len(access.subscripts) - len(self.extents) :], row_major(self.extents)),)

    def load(self, access: Load | Store, result: Expr) -> Load:
        """Of the word for the cell of `access`, which takes over its check of bounds."""
        return Load(access.guard, access.line, self.memory, self._offset(access), result, access.in_bounds)

    def store(self, access: Store, value: Expr) -> Store:
        return replace(access, array=self.memory, subscripts=self._offset(access), value=value)


class _Unfused(Substitution):
    """Each kernel has to find the same cells and values, so none may fuse operations in its own way."""

    def rewrite(self, node: Expr) -> Expr:
        return flagged(node, node.flags - {CONTRACT}) if node.flags else node


class Election:
    def __init__(self, launch: Launch, scatter: Scatter, chip: Chip) -> None:
        self._launch, self._scatter, self._chip = launch, scatter, chip
        space, contests = launch.space, scatter.contests
        self._owners = {c.array: _Table.new(space, c, "umax" if c.is_claimed else "smax") for c in contests}
        self._ranks = {c.ranks: _Table.new(space, c, "smax") for c in contests if c.is_ranked}
        self._tables = {table.memory: table for table in (*self._owners.values(), *self._ranks.values())}
        axes = list(launch.axes.values())
        self._number = dot((a.index - a.start for a in axes), row_major([a.extent for a in axes])) + 1

    def launches(self) -> list[Step]:
        steps: list[Step] = []
        if self._tables:
            cells = total(product(table.extents) for table in self._owners.values())
            is_sparse = exceeds(
                volume([cells]), volume([count_of(self._launch.axes.values()), const(_CELLS_FOR_A_POINT)])
            )
            sparse = self._bidding("clears the tables where there are few bids", self._clear)
            steps.append(If(is_sparse, (sparse,), (self._clearing(),)))
        if self._ranks:
            steps.append(self._atomic("finds the best value for each cell, with atomics", self._rank))
        if self._owners:
            steps.append(self._atomic("elects the iteration that writes each cell, with atomics", self._elect))
        body = replace(self._launch.body, parts=tuple(map_instances(p, self._owned) for p in self._launch.body.parts))
        kernel = map_to_threads(replace(self._launch, body=body), self._chip)
        remark = "which stores only to the cells that it has won" if self._owners else "which all store the same value"
        return [*steps, replace(kernel, summary=f"{kernel.summary}, {remark}")]

    def _clearing(self) -> Kernel:
        launch = self._launch.alternative()
        space, sizes = launch.space, {table: product(table.extents) for table in self._tables.values()}
        longest = ONE
        for size in sizes.values():
            longest = maximum(longest, size)
        blocks, cell = minimum(ceil_div(longest, 4 * _THREADS), MOST_BLOCKS[0]), space.index()
        stores = [store(table.memory, cell, table.empty, cell < size) for table, size in sizes.items()]
        space.leave_out(space.scop.arrays)
        loop = rolled(cell, BLOCK[0] * _THREADS + THREAD[0], longest, stores, blocks * _THREADS)
        return space.kernel(launch.line, "clears the tables of a scatter", [loop], [blocks], _THREADS)

    def _clear(self, bid: Store, _: Workspace, __: Sequence[Store]) -> Iterator[Effect]:
        table = (self._owners | self._ranks)[bid.array]
        yield table.store(bid, table.empty)

    def _rank(self, bid: Store, _: Workspace, __: Sequence[Store]) -> Iterator[Effect]:
        if bid.array in self._ranks:
            yield self._ranks[bid.array].store(bid, bid.value)

    def _elect(self, bid: Store, space: Workspace, earlier: Sequence[Store]) -> Iterator[Effect]:
        if bid.array in self._ranks:
            return
        owners = self._owners[bid.array]
        if earlier and (ranks := self._ranks.get((rank := earlier[-1]).array)):
            yield ranks.load(bid, best := space.var("i64"))
            bid = replace(bid, guard=(*bid.guard, best.equals(rank.value)))
        yield owners.store(bid, select(bid.value, self._number, const(-1) - self._number))

    def _bidding(
        self, summary: str, instead: _Instead, launch: Launch | None = None, backwards: bool = False
    ) -> Kernel:
        """A kernel that does something `instead` of each bid, given the bids before it in its statement."""
        launch = launch or self._launch.alternative()
        space = launch.space

        def bidding(member: Instance) -> Instance:
            earlier: list[Store] = []

            def changed(access: Load | Store) -> Iterator[Effect]:
                if isinstance(access, Store) and access.array in self._owners | self._ranks:
                    yield from instead(access, space, earlier)
                    earlier.append(access)
                else:
                    yield access

            body = rewrite(self._scatter.bidding.get(member.statement, ()), _in_coordinates(member))
            return replace(member, body=sliced(map_accesses(body, changed)), reductions={})

        parts = tuple(_busy(map_instances(part, bidding) for part in launch.body.parts))
        used = {access.array for member in instances(parts) for access in accesses(member.body)}
        space.leave_out(space.scop.arrays.keys() - used)
        body = replace(launch.body, parts=parts, shared=frozenset())
        kernel = map_to_threads(replace(launch, body=body), self._chip, backwards, by_contiguity(self._launch))
        return replace(kernel, summary=summary)

    def _atomic(self, summary: str, instead: _Instead) -> Kernel:
        """A bid that cannot win makes no atomic update. Where late ones win, those are made first."""
        launch = self._launch.alternative()
        kernel = self._bidding(summary, instead, launch, any(not each.verdicts for each in self._scatter.contests))

        def update(bid: Store) -> list[Step]:
            table, old = self._tables[bid.array], launch.space.var("i64")
            beats = all_of((*bid.guard, *bid.in_bounds)) & make(EXTREMES[table.op], "i1", bid.value, old)
            looking = replace(load(bid.array, bid.subscripts[0], old, *bid.guard), in_bounds=bid.in_bounds)
            return [looking, *when(beats, [Atomic(table.op, bid.array, bid.subscripts, bid.value)])]

        def atomically(step: Step) -> Iterable[Step] | None:
            if not isinstance(step, Effect):
                return None
            bids = (each for each in accesses([step]) if isinstance(each, Store) and each.array in self._tables)
            return opened([step], {bid: update(bid) for bid in bids}, launch.space)

        return replace(kernel, body=map_steps(kernel.body, atomically))

    def _is_owner(self, turn: Expr) -> Expr:
        return select(turn < 0, const(-1) - turn, turn).equals(self._number)

    def _owned(self, member: Instance) -> Instance:
        """The statement, kept from the cells that other iterations own."""
        olds = {each.old.value: each.old for contest in self._scatter.contests for each in contest.verdicts}
        turns = {name: var(f"{name}.owner", "i64") for name in olds}
        views = {
            test: select(self._is_owner(turns[name]), test, seen)
            for test, seen in self._scatter.views.items()
            for name in test.free & olds.keys()
        }
        moved = member.statement.rewritten(Substitution(views)).rewritten(_in_coordinates(member))

        def owned(access: Load | Store) -> Iterator[Effect]:
            is_judged = isinstance(access, Store) and any(term.free & olds.keys() for term in access.guard)
            if access.array not in self._owners or (is_judged and access.array in judged):
                yield access
                return
            turn = turns[access.result.value] if isinstance(access, Load) else self._launch.space.var("i64")
            yield self._owners[access.array].load(access, turn)
            yield replace(access, guard=(*access.guard, self._is_owner(turn)), in_bounds=())

        judged = {contest.array for contest in self._scatter.contests if contest.verdicts}
        reductions = dict(zip(member.statement.reductions, moved.reductions, strict=True))
        return replace(member, body=map_accesses(moved.body, owned), reductions=reductions)


_Instead = Callable[[Store, Workspace, Sequence[Store]], Iterable[Effect]]


def _in_coordinates(member: Instance) -> Substitution:
    return _Unfused({loop_index(depth): value for depth, value in enumerate(member.indices)})


def _busy(parts: Iterable[Part]) -> Iterator[Part]:
    """Without the statements and the loops that have nothing left to do."""
    for part in parts:
        if isinstance(part, Nest):
            part = replace(part, parts=tuple(_busy(part.parts)))
        if part.parts if isinstance(part, Nest) else part.body:
            yield part
