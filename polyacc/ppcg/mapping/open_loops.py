"""Opaque loops as loops of a plan, whose bodies can hold any step, such as an atomic update."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ...scop.counted import as_counted, swept
from ...scop.effects import Carried, Effect, For, Store, While, walk, written
from ...scop.expr import ONE, ZERO, Expr, all_of, const
from ..plan.nodes import Let, OpenLoop, Step, load, store, when
from .workspace import Workspace

FOR_EVER = const(2**62)


def opened(effects: Iterable[Effect], instead: Mapping[Effect, Sequence[Step]], space: Workspace) -> list[Step]:
    """The effects, with other steps `instead` of some of them. A loop that only reads stays as it is."""
    steps: list[Step] = []
    for effect in effects:
        if not isinstance(effect, While) or not written([effect]):
            steps += instead.get(effect, [effect])
        elif counted := as_counted(effect):
            steps += _counted(counted, moved_to(counted, effect, instead), space)
        elif instead.keys().isdisjoint(walk([effect])):
            steps.append(effect)
        else:
            scalars = Scalars(effect.carried, space)
            body = (*scalars.before_round, *opened(effect.body, instead, space), *scalars.after_round)
            loop = OpenLoop(space.index(), ZERO, FOR_EVER, body, line=effect.line, until=~effect.again)
            steps += scalars.around(when(all_of(effect.guard), [loop]))
    return steps


def moved_to(counted: For, loop: While, instead: Mapping[Effect, Sequence[Step]]) -> dict[Effect, Sequence[Step]]:
    """`instead`, for the stores of `counted` and no longer for those of `loop`."""
    old, new = ([each for each in walk(body) if isinstance(each, Store)] for body in (loop.body, counted.body))
    return {ours: instead[theirs] for theirs, ours in zip(old, new, strict=True) if theirs in instead}


def _counted(loop: For, instead: Mapping[Effect, Sequence[Step]], space: Workspace) -> list[Step]:
    scalars = Scalars(loop.carried, space)
    body = [*scalars.before_round, *opened(loop.body, instead, space), *scalars.after_round]
    return scalars.around(strided(loop, body, space))


def strided(loop: For, body: Iterable[Step], space: Workspace, first: Expr = ZERO, step: Expr = ONE) -> list[Step]:
    """A counted loop with another body, for every `step`-th iteration from the `first`."""
    position = space.index()
    steps = (Let(loop.index, position), *body)
    is_bounded = any(not access.in_bounds for access in swept(loop))
    opening = OpenLoop(position, loop.start + first, loop.stop, steps, step, line=loop.line, is_bounded=is_bounded)
    return when(all_of(loop.guard), [opening])


class Scalars:
    """Those that a loop carries, in registers."""

    def __init__(self, carried: Sequence[Carried], space: Workspace) -> None:
        self.cells = {each: space.stack(each.var.type) for each in carried}
        self.before_round = [load(cell, 0, each.var) for each, cell in self.cells.items()]
        self.after_round = [store(cell, 0, each.next) for each, cell in self.cells.items()]

    def around(self, loop: Iterable[Step]) -> list[Step]:
        initial = (store(cell, 0, each.initial) for each, cell in self.cells.items())
        return [*initial, *loop, *(load(cell, 0, each.final) for each, cell in self.cells.items())]
