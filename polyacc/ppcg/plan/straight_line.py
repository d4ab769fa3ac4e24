"""Full unrolling and if-conversion, after which every access shows its distance from the others."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from ...scop.effects import Effect, Guard, rewrite
from ...scop.expr import Expr, Substitution, conjuncts, const
from .nodes import If, Loop, Step

_MOST_EFFECTS = 700


class _NotStraightError(Exception):
    pass


def straightened(steps: Iterable[Step]) -> list[Effect] | None:
    """Unroll the loops and turn the branches into guards. None if a loop is long or its bounds are not constant.

    if c: (for k in range(2): s += A[i + k])   ->   if c: s += A[i];  if c: s += A[i + 1]
    """
    try:
        effects = list(itertools.islice(_effects(steps, (), {}), _MOST_EFFECTS + 1))
    except _NotStraightError:
        return None
    return effects if len(effects) <= _MOST_EFFECTS else None


def _effects(steps: Iterable[Step], guard: Guard, known: Mapping[Expr, Expr]) -> Iterator[Effect]:
    value = Substitution(known)
    for step in steps:
        if isinstance(step, Effect):
            yield from rewrite([replace(step, guard=(*guard, *step.guard))], value)
        elif isinstance(step, If):
            yield from _effects(step.body, conjuncts(*guard, step.condition), known)
            yield from _effects(step.otherwise, conjuncts(*guard, ~step.condition), known)
        elif isinstance(step, Loop):
            bounds = [value(bound) for bound in (step.start, step.stop, step.step)]
            if any(bound.op != "const" for bound in bounds) or bounds[1].value - bounds[0].value > _MOST_EFFECTS:
                raise _NotStraightError
            for position in range(*(bound.value for bound in bounds)):
                yield from _effects(step.body, guard, {**known, step.index: const(position)})
        else:
            raise _NotStraightError
