"""Other spellings of a loop over a row, as the plain one."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from ..counted import defined_in, with_plain_finals
from ..effects import (
    Carried,
    Effect,
    For,
    Load,
    Store,
    Trap,
    While,
    operands,
    results,
    rewrite,
    rewrite_carried,
    rewrite_one,
    uses,
    walk,
    written,
)
from ..expr import Expr, Substitution, const, index, postorder, var

_MOST_COPIES, _MOST_EFFECTS = 4, 64


def share_bounds(effects: Sequence[Effect]) -> Sequence[Effect]:
    """Load the ends of a row only once, so that the lengths of its slices are seen to be equal."""
    bounds = {name for e in walk(effects) if isinstance(e, For) for name in e.start.free | e.stop.free}
    for loop in (effect for effect in walk(effects) if isinstance(effect, While)):
        tests = (term for term in (loop.again, *loop.guard) if term.op in ("slt", "sle"))
        bounds.update(*(term.args[1].free for term in tests))
    same: dict[Expr, Expr] = {}

    def visit(level: Sequence[Effect], earlier: list[Load], changing: set[str]) -> None:
        for effect in level:
            if isinstance(effect, For | While):
                own = written([effect])
                visit(effect.body, [each for each in earlier if each.array not in own], own)
            elif isinstance(effect, Load) and effect.array not in changing and effect.result.value in bounds:
                load = rewrite_one(effect, Substitution(same))
                twins = (e for e in earlier if (e.array, e.subscripts) == (load.array, load.subscripts))
                if twin := next((each for each in twins if set(each.guard) <= set(load.guard)), None):
                    same[load.result] = twin.result
                else:
                    earlier.append(load)

    for nest in (effect for effect in effects if isinstance(effect, For)):
        visit(nest.body, [], written([nest]))
    return rewrite(effects, Substitution(same)) if same else effects


def merge_exits(effects: Sequence[Effect]) -> Sequence[Effect]:
    """Let an inner loop with several exits choose among their values itself, so that a sum stays one scalar.

    while: ...; s = a if left_early else b   ->   while: (...; s = a if leaves_early else b)
    """
    choices = [node for node in postorder(operands(effects)) if node.op == "select" and node.type != "i1" and node.free]
    merged: dict[Expr, Expr] = {}

    def visit(effect: Effect, is_inner: bool) -> Effect:
        if not isinstance(effect, For | While):
            return effect
        effect = replace(effect, body=tuple(visit(each, True) for each in effect.body))
        last = {each.final: each.next for each in effect.carried if is_inner and isinstance(effect, While)}
        own = (node for node in choices if node.free <= {each.value for each in last} and _picks_among(node, last))
        for choice in own:
            name = f"{min(choice.free)}.merged{len(merged)}"
            merged[choice] = final = var(name, choice.type)
            leaving = Carried(
                var(f"{name}.inside", choice.type), const(0, choice.type), Substitution(last)(choice), final
            )
            effect = replace(effect, carried=(*effect.carried, leaving))
        return effect

    effects = [visit(effect, False) for effect in effects]
    return rewrite(effects, Substitution(merged)) if merged else effects


def _picks_among(value: Expr, values: Collection[Expr]) -> bool:
    return all(_picks_among(arm, values) for arm in value.args[1:]) if value.op == "select" else value in values


def count_whiles(effects: Sequence[Effect]) -> Sequence[Effect]:
    """Inside another loop:  k = a; while k < b: f(k); k += 1   ->   for k in range(a, b): f(k)"""
    needed, finals = uses(effects), dict[Expr, Expr]()

    def counted(effect: Effect, is_inner: bool) -> Effect:
        if isinstance(effect, For | While):
            effect = replace(effect, body=tuple(counted(each, True) for each in effect.body))
        if not is_inner or not isinstance(effect, While) or not (loop := _as_for(effect, needed)):
            return effect
        last, varying = Substitution({**finals, loop.index: loop.stop - 1}), defined_in(loop) - {loop.index.value}
        finals.update((c.final, last(c.next)) for c in loop.carried if varying.isdisjoint(c.next.free))
        return loop

    effects = [counted(effect, False) for effect in effects]
    return rewrite(effects, Substitution(finals)) if finals else effects


def _as_for(loop: While, needed: set[str]) -> For | None:
    """Python tests the condition before the loop, and again at the end of its body."""
    if loop.again.op not in ("slt", "sle"):
        return None
    following, limit = loop.again.args
    counter = next((c for c in loop.carried if c.var.type == "i64" and c.next is following is c.var + 1), None)
    if not counter or counter.final.value in needed or not defined_in(loop).isdisjoint(limit.free):
        return None
    if Substitution({following: counter.initial})(loop.again) not in loop.guard:
        return None
    position = index(f"{counter.var.value}.index")
    others = with_plain_finals(
        replace(loop, carried=tuple(c for c in loop.carried if c is not counter)), needed
    ).carried
    rename, stop = Substitution({counter.var: position}), limit + int(loop.again.op == "sle")
    carried, body = rewrite_carried(others, Substitution(), rename), rewrite(loop.body, rename)
    return For(loop.guard, loop.line, counter.name, position, counter.initial, stop, carried, body)


def unrolled(loop: For, most: int = _MOST_COPIES) -> tuple[list[Effect], dict[Expr, Expr]] | None:
    """The effects of a short loop, such as one over three coordinates, and the final values of its scalars."""
    if (loop.start.op, loop.stop.op) != ("const", "const"):
        return None
    copies = range(loop.start.value, loop.stop.value)
    is_plain = all(isinstance(effect, Load | Store | Trap) for effect in loop.body)
    if not is_plain or loop.stop.value - loop.start.value > most or len(copies) * len(loop.body) > _MOST_EFFECTS:
        return None
    effects: list[Effect] = []
    values = {each.var: each.initial for each in loop.carried}
    for number, position in enumerate(copies):
        fresh = {each: var(f"{each.value}.{number}", each.type) for effect in loop.body for each in results(effect)}
        here = Substitution({**values, **fresh, loop.index: const(position)})
        effects += (replace(e, result=fresh[e.result]) if isinstance(e, Load) else e for e in rewrite(loop.body, here))
        values = {each.var: here(each.next) for each in loop.carried}
    return effects, {each.final: values[each.var] for each in loop.carried}
