"""Stable ranks within a key, as in a counting sort or a cell list.

A cursor that only moves by a fixed step holds its first value, plus a step for each earlier move of the same cursor:

    for i: k = key[i]                       for i: k = key[i]
           out[cursor[k]] = i        ->            out[cursor[k] + (how many j < i have key[j] == k)] = i
           cursor[k] += 1                   for k: cursor[k] += (how many j have key[j] == k)

The iterations are then independent, provided that no two of them store to the same slot.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import islpy as isl

from ....scop.dependences import Dependence
from ....scop.effects import Effect, Load, Store, While, accesses, results, uses, walk, written
from ....scop.expr import (
    Expr,
    Substitution,
    bits,
    conjuncts,
    lift,
    make,
    maximum,
    minimum,
    postorder,
    product,
    select,
)
from ....scop.model import Access, Statement
from ....scop.names import SourceIndex
from .idiom import Candidate, Idiom, Miss
from .scatters import sliced
from .verdicts import Body, unwrapped


@dataclass(frozen=True, eq=False)
class Move:
    """One place in the body that advances a cursor."""

    statement: Statement
    effects: tuple[Effect, ...]
    """What decides whether it happens and to which cursor. The last is a store to that, whose value means nothing."""


class Reading(NamedTuple):
    """A load of the cursor that one of the moves advances."""

    move: int
    is_after: bool


@dataclass(frozen=True, eq=False)
class Ranking(Idiom):
    cursors: str
    step: int
    limit: Expr | None
    """A cursor that has reached it stays where it is."""
    moves: tuple[Move, ...]
    readings: Mapping[Expr, Reading]
    """By the result of the load."""
    key_axes: tuple[int, ...]
    """The subscripts of `cursors` that vary. Together they are the key."""
    key_extents: tuple[Expr, ...]
    targets: frozenset[str]
    """The arrays that are stored to at a slot."""
    slot_axes: Mapping[str, int] | None
    """If there is one move, and slots are all that tells the stores to a target apart: the subscript that has them.

    Those stores cannot meet unless the ranges of two cursors overlap, or a subscript is negative.
    """
    only_places: bool
    """Whether an iteration does nothing unless its first move happens."""

    @property
    def keys(self) -> Expr:
        return product(self.key_extents)

    @property
    def is_plain(self) -> bool:
        """Whether counting each key in each chunk of the loop tells all."""
        return self.slot_axes is not None and self.limit is None and self.only_places

    @property
    def host_cost(self) -> tuple[float, float]:
        """Counting adds about a third."""
        return (1.35, 0) if self.is_plain else (0, 1)

    def advanced(self, cursor: Expr, moves: Expr | int) -> Expr:
        """The value of a cursor after so many moves."""
        start = make("sext", "i64", cursor)
        end = start + lift(moves) * self.step
        if self.limit:
            is_reachable = self.limit < (1 << bits(cursor.type) - 1) - 1
            end = select(is_reachable, minimum(end, maximum(start, self.limit)), end)
        return make("trunc", cursor.type, end)


def recognise_ranking(loop: Candidate) -> Ranking | None:
    read = {d.first.array for d in loop.binding if _has_a_load(d)}
    return _Recogniser(loop, read.pop()).ranking() if len(read) == 1 else None


def _has_a_load(dependence: Dependence) -> bool:
    return not (dependence.first.writes and dependence.second.writes)


def _changing(loop: Candidate) -> set[str]:
    """The arrays of which the statements may load an element that they also store."""
    both = ({a.array for a in s.stores if _meets_a_load(a, s)} for s in loop.statements)
    return {d.first.array for d in loop.dependences if _has_a_load(d)}.union(*both)


def _meets_a_load(store: Access, statement: Statement) -> bool:
    """Within one instance, where no dependence shows it."""
    loads = (access for access in statement.accesses_to(store.array) if not access.writes)
    return any(not load.relation.is_disjoint(store.relation) for load in loads)


class _Contents(Substitution):
    """Replaces the result of a load by the element that it reads, so that two loads of one element are equal."""

    def __init__(self, loop: Candidate) -> None:
        super().__init__()
        everything = tuple(s for s in loop.scop.statements if s.shared_loops(loop.statements[0]) > loop.depth)
        self._unspilled = Body(loop.scop, everything, loop.depth).resolved
        self._loads: dict[Expr, Load] = {}
        anywhere = written(effect for statement in everything for effect in statement.body)
        for statements, changing in ((everything, anywhere), (loop.statements, _changing(loop))):
            effects = (effect for statement in statements for effect in statement.body)
            self._loads |= {e.result: e for e in effects if isinstance(e, Load) and e.array not in changing}

    def rewrite(self, node: Expr) -> Expr:
        if node.op == "var" and (value := self._unspilled(node)) is not node:
            return self(value)
        if not (load := self._loads.get(node)):
            return node
        return make("element", node.type, *map(self, load.subscripts), value=load.array)


class _Recogniser:
    def __init__(self, loop: Candidate, cursors: str) -> None:
        self._loop, self._cursors, self._array = loop, cursors, loop.scop.arrays[cursors]
        self._targets = frozenset(d.first.array for d in loop.binding) - {cursors}
        self._changing = _changing(loop)
        self._contents = _Contents(loop)
        self._outer = set(SourceIndex.first(loop.depth))
        self._accesses = [(s, e) for s in loop.statements for e in accesses(s.body) if e.array == cursors]
        self._stores = [(s, e) for s, e in self._accesses if isinstance(e, Store)]
        self._values = {e.result for _, e in self._accesses if isinstance(e, Load)}
        self._name = f"`{self._array.name}`"

    def ranking(self) -> Ranking | None:
        loop = self._loop
        steps = {self._step(statement, store) for statement, store in self._stores}
        subscripts = zip(*(store.subscripts for _, store in self._stores), strict=True)
        axes = [k for k, column in enumerate(subscripts) if len({*column}) > 1 or not column[0].free <= self._outer]
        if len(steps) > 1 or not (step := steps.pop()) or not axes or axes[0] < self._array.scope:
            return None
        if any(access not in statement.body for statement, access in self._accesses):
            raise Miss(f"{self._name} is used in a loop that the data ends")
        if any(statement.depth > loop.shared_depth for statement, _ in self._stores) or not self._is_linear():
            raise Miss(f"{self._name} moves in an inner loop, too often for the moves to be listed")
        limit, *others = {self._limit(store, step) for _, store in self._stores}
        if others:
            raise Miss(f"the cursors in {self._name} stop at different limits")
        moves = tuple(self._move(statement, store) for statement, store in self._stores)
        readings = dict(self._readings(moves))
        placing = [a.effect for s in loop.statements for a in s.stores if a.array in self._targets]
        slots = list(map(self._slot, placing))
        go_by_ranges = len(moves) == 1 and not any(self._has_key(store, axes) for store in placing)
        kept = tuple(d for d in loop.dependences if d.first.array in {self._cursors, *self._targets})
        return Ranking(
            loop.members(loop.shared_depth - loop.depth),
            loop.depth,
            tuple(d for d in kept if d.level < loop.shared_depth),
            self._cursors,
            step,
            limit,
            moves,
            readings,
            tuple(axes),
            tuple(maximum(self._array.extents[k - self._array.scope], 0) for k in axes),
            self._targets,
            self._slot_axes(slots) if go_by_ranges else None,
            all(self._goes_with(s, e, moves[0]) for s in loop.statements for e in s.body if not isinstance(e, Load)),
        )

    def _step(self, statement: Statement, store: Store) -> int:
        """What the store adds to the integer that it replaces, or 0 if it does anything else."""
        value = store.value.args[0] if store.value.op == "trunc" else store.value
        if value.op != "add" or value.args[1].op != "const" or store.value.type == "i1":
            return 0
        own = [access for s, access in self._accesses if s is statement]
        for access in reversed(own[: own.index(store)]):
            if isinstance(access, Store):
                break
            if access.result is _narrow(value.args[0]) and self._cell(access) == self._cell(store):
                return int(value.args[1].value)
        return 0

    def _cell(self, access: Load | Store) -> list[Expr]:
        return list(map(self._contents, access.subscripts))

    def _is_linear(self) -> bool:
        """Whether the iterations are one loop's, or no more than the elements of some array."""
        loop, kind = self._loop, isl.dim_type.in_
        arrays, statements = loop.scop.arrays, (s for s in loop.statements if s.depth == loop.shared_depth)
        own = (a.relation for s in statements for a in s.accesses if arrays[a.array].scope <= loop.depth)
        inner = (each.move_dims(isl.dim_type.out, 0, kind, 0, loop.depth) for each in own)
        return loop.shared_depth == loop.depth + 1 or any(each.is_injective() for each in inner)

    def _limit(self, store: Store, step: int) -> Expr | None:
        """`capacity` in `if count[k] < capacity: count[k] += 1`."""
        if not (tests := [term for term in store.guard if self._values & {*postorder([term])}]):
            return None
        test, old = tests[0], next(iter(self._values & {*postorder([store.value])}))
        if len(tests) == 1 and step == 1 and old.type in ("i32", "i64") and test.op in ("slt", "sle", "sgt", "sge"):
            cursor, bound = test.args if test.op in ("slt", "sle") else test.args[::-1]
            if cursor is make("sext", cursor.type, old) and not bound.free:
                return make("sext", "i64", bound) + int(test.op in ("sle", "sge"))
        raise Miss(f"whether a cursor in {self._name} moves depends on where it is, other than by a fixed limit")

    def _move(self, statement: Statement, store: Store) -> Move:
        guard = tuple(term for term in store.guard if self._values.isdisjoint(postorder([term])))
        earlier = statement.body[: statement.body.index(store)]
        pure = (e for e in earlier if all(isinstance(each, Load | While) for each in walk([e])))
        effects = sliced([*pure, replace(store, guard=guard, value=store.subscripts[-1])])
        known = {result.value for effect in effects for result in results(effect)}
        needed = {result.value for effect in earlier for result in results(effect)} & uses(effects)
        if needed - known or any(access.array in self._changing for access in accesses(effects[:-1])):
            raise Miss(f"which cursor in {self._name} moves depends on what the loop has written")
        return Move(statement, effects)

    def _readings(self, moves: Sequence[Move]) -> Iterator[tuple[Expr, Reading]]:
        """Each load has to belong to the move just before it or just after it."""
        passed = 0
        for statement, access in self._accesses:
            if isinstance(access, Store):
                passed += 1
                continue
            near = (Reading(k, k < passed) for k in (passed, passed - 1) if 0 <= k < len(moves))
            if not (found := next((each for each in near if self._belongs(statement, access, moves[each.move])), None)):
                raise Miss(f"line {access.line} reads a cursor in {self._name} without moving it")
            yield access.result, found

    def _belongs(self, statement: Statement, load: Load, move: Move) -> bool:
        """Whether the load reads the cursor of the move, and makes no difference where that does not happen."""
        store, tainted = move.effects[-1], {load.result.value}
        assert isinstance(store, Store)
        users = []
        for effect in statement.body:
            if not tainted.isdisjoint(uses([effect])):
                tainted.update(result.value for result in results(effect))
                users.append(effect)
        is_idle = self._goes_with(statement, load, move) or all(self._goes_with(statement, e, move) for e in users)
        return is_idle and self._cell(load) == self._cell(store)

    def _goes_with(self, statement: Statement, effect: Effect, move: Move) -> bool:
        """Whether the effect happens only in iterations in which the move does."""
        shared = self._loop.shared_depth
        iterations = statement.domain.project_out(isl.dim_type.set, shared, statement.depth - shared).reset_tuple_id()
        own, required = ({*conjuncts(*map(self._contents, each.guard))} for each in (effect, move.effects[-1]))
        return own >= required and iterations.is_subset(move.statement.domain.reset_tuple_id())

    def _slot(self, store: Load | Store) -> tuple[str, int, Expr]:
        """The target, the axis along which the store follows a cursor, and its subscript there."""
        if any(store in statement.body for statement in self._loop.statements):
            for axis, subscript in enumerate(store.subscripts):
                if self._follows(unwrapped(subscript)):
                    return store.array, axis, unwrapped(subscript)
        name = self._loop.scop.arrays[store.array].name
        raise Miss(f"line {store.line} does not store to `{name}` at the place that a cursor in {self._name} gives")

    def _follows(self, subscript: Expr) -> bool:
        """Whether it has a cursor in it, and changes as that does."""
        following = [arg for arg in subscript.args if self._values & {*postorder([arg])}]
        is_linear = subscript.op in ("add", "sub", "mul", "sext", "zext", "trunc") and len(following) == 1
        return subscript in self._values or (is_linear and self._follows(following[0]))

    def _has_key(self, store: Load | Store, key_axes: Sequence[int]) -> bool:
        """As in `cells[k, count[k]]`, where the cursors of different rows are meant to have the same range."""
        cursor = self._cell(self._stores[0][1])
        return not {unwrapped(cursor[k]) for k in key_axes}.isdisjoint(map(unwrapped, self._cell(store)))

    def _slot_axes(self, slots: Sequence[tuple[str, int, Expr]]) -> dict[str, int] | None:
        """Each target has to have one subscript, a fixed distance from a cursor that is too wide to wrap round."""
        axes = {name: axis for name, axis, _ in slots}
        for _, _, subscript in slots:
            cursor = subscript.args[0] if subscript.op == "add" and subscript.args[1].op == "const" else subscript
            if _narrow(cursor) not in self._values:
                return None
        return axes if len({*slots}) == len(axes) and self._array.type in ("i32", "i64") else None


def _narrow(value: Expr) -> Expr:
    """Without its widening."""
    return value.args[0] if value.op in ("sext", "zext") else value
