"""What a region does, as a tree of guarded effects over pure expressions.

There are no branches. An effect happens if all the terms of its `guard` hold; a var whose effect
did not happen has an arbitrary value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from .expr import FALSE, Expr, conjuncts

Guard = tuple[Expr, ...]
Rewrite = Callable[[Expr], Expr]


@dataclass(frozen=True, eq=False)
class Load:
    guard: Guard
    line: int
    array: str
    subscripts: tuple[Expr, ...]
    result: Expr
    in_bounds: Guard = ()
    """What has to be checked as the access runs. If it fails, the access traps instead."""


@dataclass(frozen=True, eq=False)
class Store:
    guard: Guard
    line: int
    array: str
    subscripts: tuple[Expr, ...]
    value: Expr
    in_bounds: Guard = ()
    element: tuple[Expr, ...] = ()
    """The subscripts as they were, in a plan where an offset has just taken their place."""


@dataclass(frozen=True, eq=False)
class Trap:
    """numba would raise here, so the work of the region is to be discarded."""

    guard: Guard
    line: int
    reason: str = "numba raises an exception here"
    """What the user is told if the inputs alone decide it."""


@dataclass(frozen=True, eq=False)
class Allocate:
    """A new array, private to the current iteration of the loops around it."""

    guard: Guard
    line: int
    array: str
    extents: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Carried:
    """A scalar handed from one iteration to the next: `var` in the loop and `final` after it."""

    var: Expr
    initial: Expr
    next: Expr
    final: Expr
    name: str = ""
    """What the user calls it, if that is known."""


@dataclass(frozen=True, eq=False)
class For:
    """`for index in range(start, stop)`. Other steps are rescaled to one."""

    guard: Guard
    line: int
    name: str
    index: Expr
    start: Expr
    stop: Expr
    carried: tuple[Carried, ...]
    body: tuple[Effect, ...]
    is_promised: bool = False
    """Whether it is a `prange` that numba would run on several threads."""
    owns: frozenset[str] = frozenset()
    """The arrays of which no two iterations touch the same element, for a reason that subscripts do not show."""
    joins: int = 0
    """If it was blocked by hand: the loops from where its tiles were counted down to itself."""
    until: str = ""
    """A cell that is not 0 once the loop has ended before its bound. No loop within it has any effect from then on."""


@dataclass(frozen=True, eq=False)
class While:
    """An opaque loop, which runs its body and repeats while `again` holds.

    The `final` of each carried scalar is its `next` in the last iteration.
    """

    guard: Guard
    line: int
    again: Expr
    carried: tuple[Carried, ...]
    body: tuple[Effect, ...]


Simple = Load | Store | Trap | Allocate
Effect = Simple | For | While
AnyEffect = TypeVar("AnyEffect", bound=Effect)


def walk(effects: Iterable[Effect]) -> Iterator[Effect]:
    """The effects and all that they contain, in program order."""
    for effect in effects:
        yield effect
        if isinstance(effect, For | While):
            yield from walk(effect.body)


def accesses(effects: Iterable[Effect]) -> Iterator[Load | Store]:
    return (effect for effect in walk(effects) if isinstance(effect, Load | Store))


def written(effects: Iterable[Effect]) -> set[str]:
    return {effect.array for effect in walk(effects) if isinstance(effect, Store)}


def operands(effects: Iterable[Effect]) -> Iterator[Expr]:
    """Every expression that the effects evaluate."""
    for effect in walk(effects):
        yield from effect.guard
        match effect:
            case Load():
                yield from (*effect.subscripts, *effect.in_bounds)
            case Store():
                yield from (*effect.subscripts, *effect.in_bounds, effect.value)
            case Allocate():
                yield from effect.extents
            case For() | While():
                yield from (effect.start, effect.stop) if isinstance(effect, For) else (effect.again,)
                for carried in effect.carried:
                    yield from (carried.initial, carried.next)


def results(effect: Effect) -> list[Expr]:
    """The vars that later effects can use."""
    if isinstance(effect, For | While):
        return [carried.final for carried in effect.carried]
    return [effect.result] if isinstance(effect, Load) else []


def uses(effects: Iterable[Effect]) -> set[str]:
    """The names of the indices and vars that the effects mention."""
    return set().union(*(operand.free for operand in operands(effects)))


def may_trap(effects: Iterable[Effect]) -> bool:
    return any(isinstance(e, Trap) or (isinstance(e, Load | Store) and e.in_bounds) for e in walk(effects))


def rewrite_carried(carried: Iterable[Carried], before: Rewrite, inside: Rewrite) -> tuple[Carried, ...]:
    return tuple(replace(c, initial=before(c.initial), next=inside(c.next)) for c in carried)


def rewrite(effects: Iterable[Effect], change: Rewrite) -> tuple[Effect, ...]:
    """Apply `change` to every operand, and drop the effects that can then never happen."""
    changed = (rewrite_one(effect, change) for effect in effects)
    return tuple(effect for effect in changed if results(effect) or FALSE not in effect.guard)


def rewrite_one(effect: AnyEffect, change: Rewrite) -> AnyEffect:
    fields: dict[str, object] = {}
    for name, value in vars(effect).items():
        if name in ("guard", "in_bounds"):
            fields[name] = conjuncts(*map(change, value))
        elif name in ("subscripts", "extents"):
            fields[name] = tuple(map(change, value))
        elif name in ("value", "start", "stop", "again"):
            fields[name] = change(value)
        elif name == "carried":
            fields[name] = rewrite_carried(value, change, change)
        elif name == "body":
            fields[name] = rewrite(value, change)
    return replace(effect, **fields)  # type: ignore[arg-type]


def map_simple(effects: Iterable[Effect], change: Callable[[Simple], Iterable[Effect]]) -> tuple[Effect, ...]:
    """Replace each effect that is no loop, also inside loops, by the effects that `change` gives for it."""
    mapped: list[Effect] = []
    for effect in effects:
        if isinstance(effect, For | While):
            mapped.append(replace(effect, body=map_simple(effect.body, change)))
        else:
            mapped += change(effect)
    return tuple(mapped)


def map_accesses(effects: Iterable[Effect], change: Callable[[Load | Store], Iterable[Effect]]) -> tuple[Effect, ...]:
    return map_simple(effects, lambda effect: change(effect) if isinstance(effect, Load | Store) else [effect])


def prune(effects: Iterable[Effect], needed: set[str]) -> tuple[Effect, ...]:
    """Drop the loads, carried scalars and counted loops that nothing depends on.

    `needed` names what is used afterwards, and grows by what the remaining effects use.
    """
    kept: list[Effect] = []
    for effect in reversed(list(effects)):
        if isinstance(effect, For | While):
            effect = _prune_loop(effect, needed)
            if isinstance(effect, For) and not effect.body and not effect.carried:
                continue
        elif isinstance(effect, Load) and effect.result.value not in needed:
            continue
        needed |= uses([effect])
        kept.append(effect)
    return tuple(reversed(kept))


def _prune_loop(loop: For | While, needed: set[str]) -> For | While:
    if isinstance(loop, While):
        needed |= loop.again.free
    live: list[Carried] | None = None
    while live != (found := [c for c in loop.carried if not needed.isdisjoint((c.var.value, c.final.value))]):
        live = found
        needed.update(*(carried.next.free for carried in live))
        body = prune(loop.body, needed)
    return replace(loop, carried=tuple(found), body=body)
