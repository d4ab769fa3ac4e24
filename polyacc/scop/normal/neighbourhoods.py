"""Unroll the short loops with which a stencil in a time loop visits its neighbours, so that a sweep is one statement.

for t: for i: for d in range(-1, 2): s += u[i + d]   ->   for t: for i: s += u[i - 1] + u[i] + u[i + 1]
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..effects import Effect, For, Load, rewrite, rewrite_carried, written
from ..expr import Expr, Substitution
from ..ragged.normal_forms import unrolled

_WIDEST = 9
_DEPTHS = range(2, 5)
"""Inside the time loop and those over a line or a plane, which are what time tiles take."""


def unroll_neighbourhoods(effects: Sequence[Effect]) -> list[Effect]:
    return [_unrolled_within(each, each, 1) if isinstance(each, For) else each for each in effects]


def _unrolled_within(loop: For, time: For, depth: int) -> For:
    body: list[Effect] = []
    finals: dict[Expr, Expr] = {}
    for original in loop.body:
        for effect in rewrite([original], Substitution(finals)) if finals else [original]:
            if isinstance(effect, For):
                effect = _unrolled_within(effect, time, depth + 1)
                if depth in _DEPTHS and _visits_neighbours(effect, time) and (copies := unrolled(effect, _WIDEST)):
                    body += (replace(each, guard=(*effect.guard, *each.guard)) for each in copies[0])
                    finals |= copies[1]
                    continue
            body.append(effect)
    return replace(loop, body=tuple(body), carried=rewrite_carried(loop.carried, Substitution(), Substitution(finals)))


def _visits_neighbours(loop: For, time: For) -> bool:
    """Whether it only reads, around a cell of an array that the steps change."""
    if loop.start.op != "const" or loop.stop.op != "const" or written(loop.body):
        return False
    changing, own, step = written(time.body), loop.index.free, time.index.free
    return any(
        any(each.free > own for each in load.subscripts) and not any(each.free > step for each in load.subscripts)
        for load in loop.body
        if isinstance(load, Load) and load.array in changing
    )
