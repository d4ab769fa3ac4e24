"""Temporaries that are as long as a ragged row. They are computed where they are read, or else lie end to end.

for i: t = empty(length(i)); ... t[j] ...   ->   for i: first[i] = used; used += length(i)
                                                 for i: ... pool[first[i] + j] ...
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from ..affine import is_extent
from ..counted import defined_in, offset_from
from ..effects import (
    Allocate,
    Carried,
    Effect,
    For,
    Load,
    Store,
    accesses,
    map_accesses,
    prune,
    results,
    rewrite,
    rewrite_one,
    uses,
    written,
)
from ..expr import TRUE, ZERO, Expr, Substitution, all_of, conjuncts, index, maximum, minimum, postorder, select
from ..functions import LIBM
from ..intervals import Intervals
from ..names import DataName
from ..reader import Unassuming
from ..scalars import Cells

_MOST_BOUND = 4096
_MOST_OPERATIONS = 24
"""Of a value that is computed more than once, rather than stored."""


class RaggedTemporaries:
    def __init__(self, cells: Cells, capacity: Expr) -> None:
        """A pool has room for `capacity` rows of its temporary, and an eighth more for lengths that are rounded up."""
        self._cells, self._capacity = cells, capacity + capacity // 8

    def place_temporaries(self, effects: Sequence[Effect]) -> list[Effect]:
        placed: list[Effect] = []
        for loop in effects:
            if isinstance(loop, For) and not any(end.varies_with(DataName) for end in (loop.start, loop.stop)):
                loop = replace(loop, body=tuple(self.place_temporaries(loop.body)))
                firsts: dict[Expr, Expr] = {}
                for name in [each.array for each in loop.body if isinstance(each, Allocate) and _is_ragged(each)]:
                    before, loop = self._inlined(loop, name) or self._pooled(loop, name, firsts) or ([], loop)
                    placed += before
            placed.append(loop)
        return placed

    def _inlined(self, loop: For, name: str) -> tuple[list[Effect], For] | None:
        """for j: t[j] = f(j); for j: use(t[j])   ->   for j: use(f(j))"""
        allocation = _allocation(loop, name)
        producer, *consumers = [each for each in loop.body if _touches(each, name)] or [allocation]
        if not isinstance(producer, For) or not producer.body or producer.carried or name in written(consumers):
            return None
        *loads, store = producer.body
        if not isinstance(store, Store) or store.array != name or store.guard or producer.guard != allocation.guard:
            return None
        sources = {each.array for each in loads if isinstance(each, Load)}
        if not all(isinstance(each, Load) for each in loads) or name in sources:
            return None
        sweeps = [_sweep(each, name, allocation) for each in (producer, *consumers)]
        if not all(sweeps) or (len(consumers) > 1 and not _is_cheap(store.value)):
            return None
        start = loop.body.index(producer)
        stop = loop.body.index(consumers[-1]) if consumers else start
        if sources & written(loop.body[start:stop]):
            return None
        values: dict[Expr, Expr] = {}

        def computed(position: Expr, access: Load | Store) -> Iterator[Effect]:
            if not isinstance(access, Load) or access.array != name:
                yield access
                return
            fresh = {result: self._cells.fresh(result.type) for each in loads for result in results(each)}
            here = Substitution({**fresh, producer.index: position})
            values[access.result] = here(store.value)
            for moved in (rewrite_one(each, here) for each in loads if isinstance(each, Load)):
                yield replace(moved, result=fresh[moved.result], guard=conjuncts(*access.guard, *moved.guard))

        body: list[Effect] = []
        for effect in (each for each in loop.body if each not in (allocation, producer)):
            if effect in consumers and isinstance(effect, For):
                effect = replace(effect, body=map_accesses(effect.body, partial(computed, effect.index)))
                if not _reads_first(effect, sources):
                    return None
            body.append(effect)
        return [], replace(loop, body=rewrite(body, Substitution(values)))

    def _pooled(self, loop: For, name: str, firsts: dict[Expr, Expr]) -> tuple[list[Effect], For] | None:
        """`firsts` has the place of the iteration's row for each length that has been summed."""
        allocation, cells = _allocation(loop, name), self._cells
        extents, axis = allocation.extents, _ragged_axis(allocation)
        length, others = extents[axis], extents[:axis] + extents[axis + 1 :]
        wanted = select(all_of(allocation.guard), minimum(maximum(length, 0), self._capacity + 1), ZERO)
        loads = prune([each for each in loop.body if isinstance(each, Load)], set(wanted.free))
        defined = {each.value for effect in loop.body for each in results(effect)} | {c.var.value for c in loop.carried}
        missing = (uses(loads) | wanted.free) & defined - {each.value for load in loads for each in results(load)}
        if missing or any(each.free for each in others) or written([loop]) & {a.array for a in accesses(loads)}:
            return None
        before: list[Effect] = [Allocate(loop.guard, allocation.line, name, _with(extents, axis, self._capacity))]
        body = [each for each in loop.body if each is not allocation]
        if wanted not in firsts:
            table, firsts[wanted] = cells.new("i64", 0), cells.fresh("i64")
            before += self._summed(loop, loads, wanted, table)
            body.insert(0, Load((), allocation.line, table, (loop.index - loop.start,), firsts[wanted]))

        def moved(access: Load | Store) -> list[Effect]:
            if access.array != name:
                return [access]
            own = access.subscripts[axis]
            subscripts = _with(access.subscripts, axis, firsts[wanted] + own)
            return [replace(access, subscripts=subscripts, in_bounds=(own >= 0, own < length))]

        return before, replace(loop, body=map_accesses(body, moved), owns=loop.owns | {name})

    def _summed(self, loop: For, loads: Sequence[Effect], length: Expr, table: str) -> list[Effect]:
        """The prefix sums of the lengths."""
        cells, position = self._cells, index(f"{loop.index.value}.{table}")
        fresh = {result: cells.fresh(result.type) for load in loads for result in results(load)}
        here, used, whole = Substitution({**fresh, loop.index: position}), cells.fresh("i64"), cells.fresh("i64")
        body = [replace(rewrite_one(each, here), result=fresh[each.result]) for each in loads if isinstance(each, Load)]
        noting = Store((), loop.line, table, (position - loop.start,), used)
        carried = (Carried(used, ZERO, used + here(length), whole),)
        return [
            Allocate(loop.guard, loop.line, table, (maximum(loop.stop - loop.start, 0),)),
            For(loop.guard, loop.line, "", position, loop.start, loop.stop, carried, (*body, noting)),
        ]


def _ragged_axis(allocation: Allocate) -> int:
    return next((k for k, extent in enumerate(allocation.extents) if extent.varies_with(DataName)), 0)


def _with(items: tuple[Expr, ...], axis: int, item: Expr) -> tuple[Expr, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def _is_ragged(allocation: Allocate) -> bool:
    """Not if the length has a small bound, as `min(count[i], 10)` has. Each iteration then gets that much."""
    if not allocation.extents or not (length := allocation.extents[_ragged_axis(allocation)]).varies_with(DataName):
        return False
    most = Intervals(lambda value: None if value.free else (value, value)).of(Unassuming()(length), ()).high
    return not most or any(map(is_extent, postorder([most]))) or (most.op == "const" and most.value > _MOST_BOUND)


def _allocation(loop: For, name: str) -> Allocate:
    return next(each for each in loop.body if isinstance(each, Allocate) and each.array == name)


def _touches(effect: Effect, name: str) -> bool:
    return any(access.array == name for access in accesses([effect]))


def _sweep(effect: Effect, name: str, allocation: Allocate) -> bool:
    """Whether it is a loop over the whole temporary, in which each iteration touches its own element."""
    if not isinstance(effect, For) or (effect.start, (effect.stop,)) != (ZERO, allocation.extents):
        return False
    plain = Substitution({effect.index >= 0: TRUE})
    return all(
        tuple(map(plain, map(Unassuming(), a.subscripts))) == (effect.index,)
        for a in accesses([effect])
        if a.array == name
    )


def _is_cheap(value: Expr) -> bool:
    operations = [node for node in postorder([value], lambda node: bool(node.free)) if node.free and node.args]
    return len(operations) <= _MOST_OPERATIONS and not any(node.value in LIBM for node in operations)


def _reads_first(loop: For, sources: set[str]) -> bool:
    """Whether an iteration overwrites in these arrays only an element of its own, and does so last of all."""
    if not sources & written([loop]):
        return True
    *loads, store = loop.body
    if not isinstance(store, Store) or written(loads):
        return False
    moves = any(offset_from(loop.index, subscript, defined_in(loop)) for subscript in store.subscripts)
    return moves and all(each.subscripts == store.subscripts for each in accesses(loads) if each.array == store.array)
