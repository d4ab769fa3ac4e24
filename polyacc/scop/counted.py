"""Opaque loops that count from one value to another, such as the loop over a row of a sparse matrix."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from .effects import Carried, Effect, For, Load, Store, While, results, rewrite, rewrite_carried, uses, walk
from .expr import FALSE, TRUE, ZERO, Expr, Substitution, select, var

KEPT_OPAQUE = "looking into opaque loops"
"""A variant that drops this finds no reductions, rows or bounds in them. A user's schedule needs such a model."""


def as_while(loop: For, counter: Expr) -> While:
    """The loop, run one extra time in which it does nothing but find that it has ended. `counter` is for its index."""
    running = counter < loop.stop
    carried = [replace(c, next=select(running, c.next, c.var)) for c in loop.carried]
    carried.append(Carried(counter, loop.start, counter + 1, var(f"{loop.index.value}.end", "i64")))
    body = tuple(replace(effect, guard=(running, *effect.guard)) for effect in loop.body)
    return While(loop.guard, loop.line, running, tuple(carried), body)


def as_counted(loop: Effect) -> For | None:
    """The inverse of `as_while`. The index of the result is a var."""
    if not isinstance(loop, While) or loop.again.op != "slt":
        return None
    running, (position, stop) = loop.again, loop.again.args
    counter = next((c for c in loop.carried if c.var is position and c.next is position + 1), None)
    if not counter or not defined_in(loop).isdisjoint(stop.free) or not counter.final.value.endswith(".end"):
        return None
    others = [c for c in loop.carried if c is not counter]
    busy, idle = (Substitution({running: outcome, ~running: ~outcome}) for outcome in (TRUE, FALSE))
    if any(idle(c.next) is not c.var for c in others) or any(running not in e.guard for e in loop.body):
        return None
    carried = rewrite_carried(others, Substitution(), busy)
    return For(loop.guard, loop.line, "", position, counter.initial, stop, carried, rewrite(loop.body, busy))


def with_plain_finals(loop: While, needed: set[str]) -> While:
    """A value that leaves a `while` is a scalar of its own. Where it is that of another scalar, merge the two."""
    inside = uses([loop])
    carried = [each for each in loop.carried if each.var.value in inside or each.final.value in needed]
    for leaving in [each for each in carried if each.var.value not in inside]:
        unused = (c for c in carried if c.final.value not in needed and c.var.value in inside)
        if twin := next((c for c in unused if _continues(leaving.next, c)), None):
            merged = replace(twin, next=select(loop.again, twin.next, leaving.next), final=leaving.final)
            carried = [merged if each is twin else each for each in carried if each is not leaving]
    return replace(loop, carried=tuple(carried))


def _continues(value: Expr, carried: Carried) -> bool:
    """Whether it is the scalar as it is at some exit."""
    if value in (carried.var, carried.next):
        return True
    return value.op == "select" and all(_continues(arm, carried) for arm in value.args[1:])


def defined_in(loop: For | While) -> set[str]:
    """The names that may have another value in each iteration."""
    names = {each.value for effect in walk(loop.body) for each in results(effect)}
    for inner in walk([loop]):
        if isinstance(inner, For | While):
            names |= {carried.var.value for carried in inner.carried}
            names |= {inner.index.value} if isinstance(inner, For) else set()
    return names


def offset_from(position: Expr, subscript: Expr, varying: set[str]) -> Expr | None:
    """`subscript - position`, if the subscript only adds to it what does not depend on the names `varying`."""
    offset = ZERO
    while subscript is not position:
        if subscript.op not in ("add", "sub"):
            return None
        rest, term = subscript.args
        if subscript.op == "add" and not varying.isdisjoint(term.free):
            rest, term = term, rest
        if not varying.isdisjoint(term.free):
            return None
        offset, subscript = offset + term if subscript.op == "add" else offset - term, rest
    return offset


def swept(loop: For) -> list[Load | Store]:
    """The accesses that each iteration makes, one element further along some axis than the iteration before."""
    varying = defined_in(loop)
    return [
        effect
        for effect in loop.body
        if isinstance(effect, Load | Store) and not effect.guard
        if any(offset_from(loop.index, subscript, varying) for subscript in effect.subscripts)
    ]


def opaque_loops(effects: Iterable[Effect]) -> list[While]:
    """At any depth."""
    return [effect for effect in walk(effects) if isinstance(effect, While)]
