"""Loop unswitching. The model has the condition around a loop on each effect inside, which would run it in vain.

for j: if c[i]: s += a[j]   ->   if c[i]: for j: if c[i]: s += a[j]
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from ...scop.effects import Effect, Load, Store, prune, uses, written
from ...scop.expr import Expr, all_of, conjuncts
from ...scop.names import DataName
from ..analysis.loop_bounds import Scanner
from ..analysis.nesting import Nest, instances
from .workspace import Workspace


def common_condition(nest: Nest, space: Workspace, scanner: Scanner) -> tuple[Sequence[Effect], Expr] | None:
    """Some loads, and a condition on their data that holds if the loop does anything that outlasts an iteration."""
    members = list(instances([nest]))

    def matters(effect: Effect) -> bool:
        if isinstance(effect, Store) and effect.array in space.private:
            return space.scop.arrays[effect.array].scope <= nest.depth
        return not isinstance(effect, Load)

    guarded = [(member, effect) for member in members for effect in member.body if matters(effect)]
    if not guarded:
        return None
    (first, effect), changing = guarded[0], written(effect for member in members for effect in member.body)
    loads = _invariant_loads(first.body, scanner.names, changing)
    known = {*scanner.names, *(load.result.value for load in loads)}
    shared = (term for term in effect.guard if all(term in other.guard for _, other in guarded))
    if not (terms := [term for term in shared if term.varies_with(DataName) and term.free <= known]):
        return None
    condition, present = all_of(terms), scanner.guard([first.points])[0]
    guarded_loads = [replace(load, guard=conjuncts(present, *load.guard)) for load in loads]
    return prune(guarded_loads, set(condition.free)), ~present | condition


def _invariant_loads(body: Sequence[Effect], outer: Collection[str], changing: Collection[str]) -> list[Load]:
    loads, known = [], set(outer)
    for effect in body:
        if isinstance(effect, Load) and effect.array not in changing and uses([effect]) <= known:
            loads.append(effect)
            known.add(effect.result.value)
    return loads
