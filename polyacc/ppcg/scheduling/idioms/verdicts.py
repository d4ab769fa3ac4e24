"""Stores that happen only if the new value beats the one in their cell, or if the cell is still free."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import islpy as isl

from ....scop.affine import Affine
from ....scop.effects import Effect, Guard, Load, Store, Trap, While, accesses, operands, walk, written
from ....scop.expr import (
    FALSE,
    FLOATS,
    TRUE,
    Expr,
    Substitution,
    all_of,
    any_of,
    conjuncts,
    const,
    make,
    postorder,
    select,
    var,
)
from ....scop.floats import resized
from ....scop.model import Scop, Statement, accesses_to
from ....scop.names import SourceIndex
from ....scop.reductions import compares_unsigned, truth_table
from .idiom import Miss

_LEAST, _GREATEST = const(-(2**63)), const(2**63 - 1)
_WIDENINGS = ("sext", "zext", "fpext")


@dataclass(frozen=True)
class Body:
    """All the statements of a loop, also those that distribution has put into other kernels."""

    scop: Scop
    statements: tuple[Statement, ...]
    depth: int

    @property
    def effects(self) -> Iterator[tuple[Statement, Effect]]:
        return ((statement, effect) for statement in self.statements for effect in walk(statement.body))

    @cached_property
    def spills(self) -> dict[str, Store]:
        """The scalars that only hand a value to an inner loop, each with its one store."""
        stores = [e for _, e in self.effects if isinstance(e, Store)]
        scalars = (e for e in stores if not e.guard and self.is_private(e.array))
        return {
            each.array: each
            for each in scalars
            if not self.scop.arrays[each.array].extents and sum(e.array == each.array for e in stores) == 1
        }

    @cached_property
    def resolved(self) -> Substitution:
        """Gives an expression as it was before any value was spilled."""
        known: dict[Expr, Expr] = {}
        for _, load in self.effects:
            if isinstance(load, Load) and load.array in self.spills:
                known[load.result] = Substitution(known)(self.spills[load.array].value)
        return Substitution(known)

    def guard(self, effect: Effect) -> set[Expr]:
        return set(conjuncts(*map(self.resolved, effect.guard)))

    def place(self, access: Load | Store) -> list[Expr]:
        """Its subscripts, before negative ones are counted from the end."""
        return [unwrapped(self.resolved(each)) for each in access.subscripts]

    def is_private(self, array: str) -> bool:
        return self.scop.arrays[array].scope > self.depth


def unwrapped(subscript: Expr) -> Expr:
    return (
        subscript.args[1] if subscript.op == "select" and subscript.args[0] is (subscript.args[1] >= 0) else subscript
    )


@dataclass(frozen=True)
class Verdict:
    """`if test(cell): cell = value`."""

    statement: Statement
    store: Store
    old: Expr
    """The value that was loaded from the cell."""

    @property
    def test(self) -> Guard:
        return tuple(term for term in self.store.guard if self.old.value in term.free)

    @property
    def others(self) -> Guard:
        """The rest of the store's guard."""
        return tuple(term for term in self.store.guard if term not in self.test)

    @cached_property
    def _condition(self) -> Expr:
        """The test, over the same loads as the value. In `if isnan(m[k]) or x[i] > m[k]: m[k] = x[i]` they differ."""
        first: dict[tuple[str, tuple[Expr, ...]], Expr] = {}
        same, changing = dict[Expr, Expr](), written(self.statement.body)
        for load in (e for e in accesses(self.statement.body) if isinstance(e, Load) and e.array not in changing):
            same[load.result] = first.setdefault(
                (load.array, (*map(Substitution(same), load.subscripts),)), load.result
            )
        stored = {origin: each for each, origin in same.items() if each.value in self.store.value.free}
        return Substitution({each: stored.get(origin, each) for each, origin in same.items()})(all_of(self.test))

    @property
    def is_claim(self) -> bool:
        """Whether the test only asks if the cell is free, as `first[k] < 0` does."""
        return all(term.free == {self.old.value} for term in self.test)

    @property
    def overtakes(self) -> Expr:
        """Whether the store would happen again after itself, so that the last of equal values wins."""
        return Substitution({self.old: self.store.value})(self._condition) if self.test else FALSE

    @cached_property
    def _compared(self) -> tuple[Expr, Expr]:
        """The value and the cell in the type of their comparison. A float may be rounded only afterwards."""
        value = self.store.value
        widened = (node for node in postorder([self._condition]) if node.op in _WIDENINGS and node.args[0] is self.old)
        if not (cell := next(widened, None)):
            return value, self.old
        is_rounded = value.op == "fptrunc" and value.args[0] in postorder(
            [self._condition], lambda node: node is not value
        )
        return value.args[0] if is_rounded else make(cell.op, cell.type, value), cell

    @cached_property
    def rule(self) -> Expr:
        """The test over the vars `later` and `earlier`."""
        if self.is_claim:
            return Substitution({self.old: var("earlier", self.old.type)})(self._condition)
        value, cell = self._compared
        return Substitution({value: var("later", cell.type), cell: var("earlier", cell.type)})(self._condition)

    @cached_property
    def ranking(self) -> tuple[Expr, Expr] | None:
        """If the test ranks the values: whether this one can win, and an i64 that is greater for a better one."""
        cell, value = self._compared[1], self.store.value
        if not (table := truth_table(self.rule, var("later", cell.type), var("earlier", cell.type))):
            return None
        less, _, greater, nan_wins, nan_loses, nan_replaces_nan = table
        if less == greater or cell.type == "i1":
            return None
        if cell.type not in FLOATS:
            is_unsigned = compares_unsigned(self.rule)
            wide = make(
                "zext" if is_unsigned else "sext", "i64", make(cell.op, cell.type, value) if cell.args else value
            )
            rank = make("xor", "i64", wide, _LEAST) if is_unsigned else wide
            return TRUE, const(-1) - rank if less else rank
        if nan_wins == nan_loses and (nan_wins or nan_replaces_nan):
            return None
        is_number, rank = make("ford", "i1", value, value), _in_order(resized(value, "double"), less)
        if nan_wins == nan_loses:
            return is_number, rank
        return TRUE, select(is_number, rank, _GREATEST if nan_wins else _LEAST)


def _in_order(value: Expr, descending: bool) -> Expr:
    """A double as an integer that compares like it. Adding 0.0 makes the two zeros one."""
    pattern = make("bitcast", "i64", make("fadd", "double", value, const(0, "double")))
    rank = select(pattern < 0, make("xor", "i64", pattern, _GREATEST), pattern)
    return const(-1) - rank if descending else rank


def verdicts_on(array: str, statements: Sequence[Statement]) -> list[Verdict] | None:
    """One for each store to the array, if those account for all its loads and follow one rule."""
    loads = {e.result: e for s in statements for e in accesses(s.body) if isinstance(e, Load) and e.array == array}
    found = []
    for statement in statements:
        own = [effect for effect in accesses(statement.body) if effect.array == array]
        for k, store in enumerate(own):
            if not isinstance(store, Store):
                continue
            tested = [load for old, load in loads.items() if any(old.value in term.free for term in store.guard)]
            load, *more = tested or loads.values()
            if more or load.subscripts != store.subscripts or not loads.keys().isdisjoint(postorder([store.value])):
                return None
            if tested and (not k or not isinstance(before := own[k - 1], Load) or before.result is not load.result):
                return None
            found.append(Verdict(statement, store, load.result))
    if len(found) != len(loads) or len({each.old for each in found}) != len(loads):
        return None
    is_known = all(each.is_claim or each.ranking for each in found)
    return found if is_known and len({each.rule for each in found}) == 1 else None


def seen_by_losers(verdict: Verdict, body: Body) -> dict[Expr, Expr] | None:
    """For a claim that only one iteration can win: what the others find. Then anything may depend on the outcome.

    if not seen[k]: seen[k] = True; count += 1
    """
    store, old = verdict.store, verdict.old
    if not verdict.is_claim or len(verdict.test) > 1 or not _never(verdict.overtakes, verdict.statement, body.scop):
        return None
    views = dict.fromkeys(verdict.test, FALSE) | {~term: TRUE for term in verdict.test} or {old: store.value}
    if not verdict.test and (store.value.free or not _is_loaded_first(verdict, body)):
        return None
    hidden, needed = Substitution(views), set(conjuncts(*map(body.resolved, verdict.others)))
    for statement in body.statements:
        for load in (e for e in accesses(statement.body) if isinstance(e, Load) and e.result is old):
            if any(old.value in hidden(each).free for each in operands(statement.body)):
                return None
            if not _runs_within(statement, verdict.statement) or not _is_beside(load, statement, verdict):
                return None
            users = [e for e in walk(statement.body) if any(old.value in each.free for each in operands([e]))]
            are_winners = (
                isinstance(e, Load) or body.guard(e) >= {*needed, *verdict.test} for e in users if verdict.test
            )
            if not body.guard(load) >= needed and not (verdict.test and all(are_winners)):
                return None
    return views


def _never(condition: Expr, statement: Statement, scop: Scop) -> bool:
    affine = Affine(parameters=scop.parameters)
    text = affine.condition(condition)
    return bool(text and affine.set(statement.depth, text, statement.name).is_disjoint(statement.domain))


def _is_loaded_first(verdict: Verdict, body: Body) -> bool:
    own = [e for _, e in body.effects if isinstance(e, Load | Store) and e.array == verdict.store.array]
    return own[-1] is verdict.store


def _is_beside(load: Load, statement: Statement, verdict: Verdict) -> bool:
    """Whether the load and the verdict's store are in the same opaque loop, or in none."""
    if verdict.store in verdict.statement.body:
        return load in statement.body
    return any(isinstance(e, While) and load in e.body and verdict.store in e.body for e in walk(statement.body))


def outer_part(statement: Statement, depth: int) -> isl.Set:
    return statement.domain.project_out(isl.dim_type.set, depth, statement.depth - depth).reset_tuple_id()


def _runs_within(statement: Statement, other: Statement) -> bool:
    """Whether it is in all the loops of `other`, and runs only in iterations in which that runs."""
    is_inside = statement.shared_loops(other) >= other.depth
    return is_inside and bool(outer_part(statement, other.depth).is_subset(other.domain.reset_tuple_id()))


def spoils(verdicts: Sequence[Verdict], views: Mapping[Expr, Expr], body: Body) -> set[str]:
    """The arrays whose elements go with a claimed cell, and that the losers leave alone."""
    losing, places = Substitution(views), dict[str, set[tuple[int, ...] | None]]()

    def place_of_key(access: Load | Store, verdict: Verdict) -> tuple[int, ...] | None:
        key, subscripts = body.place(verdict.store), body.place(access)
        is_won = any(verdict.old.value in term.free and losing(term) is FALSE for term in body.guard(access))
        return tuple(map(subscripts.index, key)) if is_won and set(key) <= set(subscripts) else None

    for _, effect in body.effects:
        if isinstance(effect, Load | Store):
            found = (place for verdict in verdicts if (place := place_of_key(effect, verdict)) is not None)
            places.setdefault(effect.array, set()).add(next(found, None))
    return {array for array, found in places.items() if len(found) == 1 and None not in found}


def companions(verdicts: Sequence[Verdict], body: Body) -> set[str]:
    """The arrays of which each winner of a cell overwrites the same elements, so that only the last winner shows.

        if z < depth[k]: depth[k] = z; colour[k, :] = c

    Raises `Miss` if an earlier winner would show.
    """
    shapes: list[set[_Shape]] = []
    stores: set[Store] = set()

    def miss(effect: Effect) -> Miss:
        store = verdicts[0].store
        name = body.scop.arrays[store.array].name
        return Miss(
            f"line {effect.line} depends on each value that an element of `{name}` has in "
            f"turn (line {store.line}). Only stores to the same place in other arrays can go with the one that stays"
        )

    for verdict in verdicts:
        shapes.append(set())
        for statement, effect in body.effects:
            if effect is verdict.store or not _depends(effect, verdict, body):
                continue
            if isinstance(effect, Store) and (shape := _shape(effect, statement, verdict, body)):
                shapes[-1].add(shape)
                stores.add(effect)
            elif not _is_harmless(effect, verdict, body):
                raise miss(effect)
    arrays = {store.array for store in stores}
    for _, effect in body.effects:
        is_astray = effect not in stores or any(each != shapes[0] for each in shapes)
        if isinstance(effect, Load | Store) and effect.array in arrays and is_astray:
            raise miss(effect)
    keys = {
        (shape.array, tuple(each if isinstance(each, int) else None for each in shape.places)) for shape in shapes[0]
    }
    if len(keys) > len(arrays):  # as in `m[i, j] = m[j, i] = c`, where the winners of two cells meet
        raise miss(min(stores, key=lambda store: store.line))
    return arrays


def parts_ways(verdict: Verdict, followers: Collection[str], body: Body) -> Expr:
    """When a negative subscript means another place in an array that goes with the verdict's, which is longer."""
    own = [e for _, e in body.effects if isinstance(e, Load | Store) and e.array in followers]
    subscripts = dict.fromkeys(body.resolved(each) for access in own for each in access.subscripts)
    parting = FALSE
    for ours in verdict.store.subscripts:
        whole = body.resolved(ours)
        raw, last = unwrapped(whole), Substitution({unwrapped(whole): const(-1)})
        differs = any_of(~last(whole).equals(last(each)) for each in subscripts if unwrapped(each) is raw)
        parting |= differs & (raw < 0) if whole is ours else differs
    return parting


def _own_operands(effect: Effect) -> list[Expr]:
    if isinstance(effect, While):
        return [*effect.guard, effect.again, *(part for c in effect.carried for part in (c.initial, c.next))]
    return list(operands([effect]))


def _depends(effect: Effect, verdict: Verdict, body: Body) -> bool:
    return any(verdict.old.value in body.resolved(each).free for each in _own_operands(effect))


def _is_only_guarded(effect: Store | Trap, verdict: Verdict, body: Body) -> bool:
    """Whether the cell's old value decides nothing about it but through the terms of the test."""
    rest = [*(body.guard(effect) - set(verdict.test)), *list(operands([effect]))[len(effect.guard) :]]
    return all(verdict.old.value not in body.resolved(each).free for each in rest)


def _is_harmless(effect: Effect, verdict: Verdict, body: Body) -> bool:
    """A load, a trap, or a temporary that only winners read."""
    if isinstance(effect, Store) and effect.array in body.spills:
        return effect.value in verdict.test
    if isinstance(effect, Load):
        return all(verdict.old.value not in body.resolved(each).free for each in effect.subscripts)
    if not isinstance(effect, Store | Trap) or not _is_only_guarded(effect, verdict, body):
        return False
    if not isinstance(effect, Store):
        return True
    readers = (access.effect for access in accesses_to(body.statements, effect.array) if not access.writes)
    return body.is_private(effect.array) and all(body.guard(each) >= set(verdict.test) for each in readers)


class _Shape(NamedTuple):
    """Which elements a store writes, in terms of a verdict's cell."""

    array: str
    places: tuple[int | Expr, ...]
    """For each axis, the number of one of the cell's subscripts, or what is the same for all cells."""
    guard: frozenset[Expr]
    inner_loops: str


def _shape(store: Store, statement: Statement, verdict: Verdict, body: Body) -> _Shape | None:
    """None if it may differ from one winner to another."""
    judge = verdict.statement
    if body.is_private(store.array) or not _is_only_guarded(store, verdict, body):
        return None
    steady = {*SourceIndex.first(body.depth), *SourceIndex.first(statement.depth)[judge.depth :]}
    key, subscripts = body.place(verdict.store), body.place(store)
    guard, winning = body.guard(store), body.guard(verdict.store)
    rest = [*(each for each in subscripts if each not in key), *(guard - winning)]
    rest += (each for each in key if each not in subscripts)
    if not guard >= winning or not all(each.free <= steady for each in rest) or not _runs_within(statement, judge):
        return None
    inner = statement.domain.project_out(isl.dim_type.set, 0, judge.depth).reset_tuple_id()
    if not judge.domain.reset_tuple_id().flat_product(inner).is_subset(statement.domain.reset_tuple_id()):
        return None
    places = tuple(key.index(each) if each in key else each for each in subscripts)
    return _Shape(store.array, places, frozenset(guard - winning), str(inner))
