"""The values that one iteration of a loop hands to the next, and how each iteration changes them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import islpy as isl

from ....scop.affine import Affine, as_parameters, loop_index
from ....scop.dependences import union
from ....scop.effects import (
    Effect,
    Load,
    Simple,
    Store,
    Trap,
    While,
    accesses,
    map_simple,
    prune,
    results,
    rewrite_one,
    uses,
    written,
)
from ....scop.expr import FALSE, TRUE, Expr, Substitution, all_of, conjuncts, select, var
from ....scop.model import Statement, accesses_to, users_of
from ....scop.names import SourceIndex
from ....scop.partials import State
from ....scop.recurrences import Composition, Update, amplifications, update_of
from ..reasons import recurrence
from ..schedule import loops_of
from .counters import from_zero
from .idiom import Candidate, Miss


@dataclass(frozen=True)
class Change:
    """One step of a running value, as a function of it."""

    effects: tuple[Effect, ...]
    """What gives the function its operands."""
    function: State


@dataclass(frozen=True, eq=False)
class Running:
    """A scalar, a fixed element, or the element `y[i]` of which the next iteration reads `y[i - 1]`."""

    array: str
    subscripts: tuple[Expr, ...]
    composition: Composition
    changes: Mapping[Statement | None, Change]
    """By the statement that makes each. That of a moving element is the whole iteration's, and comes under None."""
    amplifications: tuple[Expr, ...]
    """The conditions under which it is unstable, of the inputs or of an iteration."""
    previous: frozenset[Expr] = frozenset()
    """The results of the loads of `y[i - 1]`."""
    current: frozenset[Expr] = frozenset()
    """Those of `y[i]`, or of the fixed cell."""
    in_bounds: tuple[Expr, ...] = ()
    """When the cell exists, unless the source shows that it does."""

    @property
    def moves(self) -> bool:
        return None in self.changes

    @property
    def line(self) -> int:
        return self.composition.reduction.updates[0].line

    @property
    def old(self) -> Expr:
        """Stands in the changes for what a moving element holds before its iteration."""
        return _old(self.array, self.composition.reduction.updates[0].value.type)


def _old(array: str, type: str) -> Expr:
    return var(f"old.{array}", type)


def name_of(loop: Candidate, array: str) -> str:
    return f"`{name}`" if (name := loop.scop.arrays[array].name) else "a scalar"


def sliced(effects: Iterable[Effect], stored: Collection[str], needed: Iterable[str] = ()) -> tuple[Effect, ...]:
    """The backward slice from the stores to some arrays and from some vars. Traps stay where they may end a loop."""

    def kept(effect: Simple) -> list[Simple]:
        return [] if isinstance(effect, Store) and effect.array not in stored else [effect]

    wanted, rest = set(needed), list[Effect]()
    for effect in reversed(map_simple(effects, kept)):
        is_idle = (
            isinstance(effect, While) and not written([effect]) and wanted.isdisjoint(r.value for r in results(effect))
        )
        if not is_idle and not (isinstance(effect, Trap) and not any(isinstance(each, While) for each in rest)):
            rest[:0] = prune([effect], wanted)
    return tuple(rest)


def loaded(effects: Iterable[Effect]) -> set[str]:
    return {access.array for access in accesses(effects) if isinstance(access, Load)}


def running_value(loop: Candidate, array: str, rank: int) -> Running | None:
    """None unless `rank` loops hand `array` on in one of those ways. May raise `Miss` if its steps do not compose."""
    users, own = users_of(loop.statements, array), accesses_to(loop.statements, array)
    store = next(access.effect for access in own if access.writes)
    assert isinstance(store, Store)
    if any(a.effect not in s.body or a.effect.in_bounds for s in users for a in s.accesses_to(array)):
        return None
    outer = set(SourceIndex.first(loop.depth))
    if all(a.effect.subscripts == store.subscripts for a in own) and all(s.free <= outer for s in store.subscripts):
        previous: frozenset[Expr] = frozenset()
        current = frozenset(a.effect.result for a in own if isinstance(a.effect, Load))
        runs: dict[Statement | None, tuple[Effect, ...]] = {s: s.body for s in users if array in written(s.body)}
    elif rank == 1 and (roles := _moving(loop, users, store)):
        previous, current = roles
        runs = {None: tuple(_iteration(loop, [s for s in users if array in written(s.body)]))}
    else:
        return None
    if not (steps := _steps(runs, store, previous, current)):
        if previous:
            return None  # it may as well be a stencil that was meant to read old values
        raise Miss(recurrence(name_of(loop, array)))
    composition, changes, updates = steps
    unstable = tuple(each for update in updates for each in amplifications(update) if not composition.is_product)
    return Running(array, store.subscripts, composition, changes, unstable, previous, current, _in_bounds(loop, store))


def _steps(
    runs: Mapping[Statement | None, Sequence[Effect]],
    store: Store,
    previous: Collection[Expr],
    current: Collection[Expr],
) -> tuple[Composition, dict[Statement | None, Change], list[Update]] | None:
    """None unless they compose."""
    found = {key: step for key, body in runs.items() if (step := _update(body, store, previous, current))}
    updates = [update for _, update in found.values()]
    if len(found) < len(runs) or not (composition := Composition.of(updates, store)):
        return None
    changes = {}
    for key, (effects, update) in found.items():
        function = composition.step(update)
        changes[key] = Change(sliced(effects, (), {name for part in function for name in part.free}), function)
        if _before(store).value in uses(changes[key].effects):
            return None
    return composition, changes, updates


def _before(store: Store) -> Expr:
    return var(f"before.{store.array}", store.value.type)


def _moving(
    loop: Candidate, users: Sequence[Statement], store: Store
) -> tuple[frozenset[Expr], frozenset[Expr]] | None:
    """The results of the loads of the previous element and of the current one, if no others meet a store."""
    affine, number = Affine(parameters=loop.scop.parameters), loop_index(loop.depth)
    own = accesses_to(users, store.array)
    is_affine = all(affine.value(subscript) for access in own for subscript in access.effect.subscripts)
    if not is_affine or any(user.depth != loop.depth + 1 for user in users):
        return None

    def cells(subscripts: Iterable[Expr]) -> isl.Map:
        return affine.map("", loop.depth + 1, store.array, tuple(subscripts), "")

    here, behind = cells(store.subscripts), cells(map(Substitution({number: number - 1}), store.subscripts))
    changed = union(access.relation.range() for access in own if access.writes)
    if (
        not loops_of(users[0], range(loop.depth))
        .reset_tuple_id(isl.dim_type.in_)
        .flat_range_product(here)
        .is_injective()
    ):
        return None
    previous, current = set(), set()
    for access in own:
        effect, cell = access.effect, cells(access.effect.subscripts)
        if cell.is_equal(here):
            current.update(results(effect))
        elif isinstance(effect, Load) and cell.is_equal(behind):
            previous.add(effect.result)
        elif not access.relation.range().is_disjoint(changed):
            return None
    return (frozenset(previous), frozenset(current)) if previous else None


def _iteration(loop: Candidate, statements: Sequence[Statement]) -> Iterator[Effect]:
    """Their bodies as one, with their domains as guards."""
    names = SourceIndex.first(loop.depth + 1)

    def iterations(statement: Statement) -> isl.Set:
        outer = statement.domain.project_out(isl.dim_type.set, len(names), statement.depth - len(names))
        return as_parameters(outer, names)

    every = union(map(iterations, loop.statements))
    for statement in statements:
        own = iterations(statement)
        runs = loop.scop.from_isl.condition(own.gist_params(every.remove_divs()) if every.n_basic_set() == 1 else own)
        yield from (replace(effect, guard=conjuncts(runs, *effect.guard)) for effect in statement.body)


def _update(
    body: Sequence[Effect], store: Store, previous: Collection[Expr], current: Collection[Expr]
) -> tuple[list[Effect], Update] | None:
    """Execute `body` symbolically. Returns its other effects, and the step that it takes."""
    before = _before(store)
    value = _old(store.array, before.type) if previous else before
    known: dict[Expr, Expr] = {}
    others: list[Effect] = []
    for original in sliced(body, [store.array]):
        effect = rewrite_one(original, Substitution(known))
        if isinstance(effect, Load) and effect.result in (*previous, *current):
            known[effect.result] = before if effect.result in previous else value
        elif isinstance(effect, Store):
            guard = all_of(effect.guard)
            value = select(
                guard, effect.value, Substitution({guard: FALSE, ~guard: TRUE})(value) if effect.guard else value
            )
        elif isinstance(effect, Load) and not effect.in_bounds:  # it is in bounds whatever the data
            others.append(replace(effect, guard=tuple(term for term in effect.guard if before.value not in term.free)))
        elif isinstance(effect, While):
            effect, finals = from_zero(effect, before)
            others.append(effect)
            known |= finals
        else:
            others.append(effect)
    update = update_of(value, before)
    return (others, update) if update else None


def _in_bounds(loop: Candidate, store: Store) -> tuple[Expr, ...]:
    array = loop.scop.arrays[store.array]
    pairs = zip(store.subscripts[array.scope :], array.extents, strict=True)
    return conjuncts(*((subscript >= 0) & (subscript < extent) for subscript, extent in pairs))
