"""Compute the elements of a temporary array where they are read (Halide's inlining, or producer-consumer fusion).

    for i: t[i] = f(a[i])
    for i: for j: s[i] += t[j]      ->      for i: for j: s[i] += f(a[j])

That is done if only the elements at an edge are then computed twice, or if computing one costs less than a
trip through memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from .affine import loop_index
from .effects import Effect, For, Load, Store, While, accesses, map_accesses, rewrite, rewrite_one, written
from .expr import ONE, ZERO, Expr, Substitution, conjuncts, postorder, var
from .model import Array
from .names import DataName

_CHEAP = 6
"""Operations that vary from element to element. A load from memory takes as long as several more."""
_Loops = tuple[For | While, ...]
SLOW = ("call", "fdiv", "floordiv", "floormod")


@dataclass(frozen=True)
class Formula:
    """How each element of a temporary is computed."""

    array: str
    indices: tuple[Expr, ...]
    """The subscripts of its store, those of the loops around it included."""
    loads: tuple[Load, ...]
    value: Expr

    def read_by(self, effects: Iterable[Effect]) -> tuple[Effect, ...]:
        """The effects, with the formula in place of each load from the array."""
        values: dict[Expr, Expr] = {}

        def computed(access: Load | Store) -> Iterator[Effect]:
            if not isinstance(access, Load) or access.array != self.array:
                yield access
                return
            fresh = {load.result: copy_of(load, access) for load in self.loads}
            here = Substitution({**fresh, **dict(zip(self.indices, access.subscripts, strict=True))})
            values[access.result] = Substitution(values)(here(self.value))
            for load in self.loads:
                moved = rewrite_one(load, here)
                yield replace(moved, result=fresh[load.result], guard=conjuncts(*access.guard, *moved.guard))

        return rewrite(map_accesses(effects, computed), Substitution(values))

    def is_cheap(self, arrays: Mapping[str, Array]) -> bool:
        """One that gathers or transposes is there to make later reads quick."""
        operations = [node for node in postorder([self.value], lambda node: bool(node.free)) if node.free and node.args]
        is_light = len(operations) <= _CHEAP and not any(node.op in SLOW for node in operations)
        varying = [load for load in self.loads if any(subscript.free for subscript in load.subscripts)]
        return is_light and len(varying) <= 1 and all(self._streams(load, arrays[load.array]) for load in varying)

    def _streams(self, load: Load, array: Array) -> bool:
        return load.subscripts[-1] is self.indices[-1] and (not array.buffer or array.buffer.layout == "C")


def copy_of(load: Load, read: Load) -> Expr:
    """The result of one of a formula's loads, where the formula takes the place of the `read`."""
    return var(f"{load.result}.{read.result}", load.result.type)


def inline_producers(effects: Sequence[Effect], arrays: Mapping[str, Array], outputs: Sequence[Expr]) -> list[Effect]:
    return _Inliner(arrays).level(effects, 0, outputs)


class _Inliner:
    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays

    def level(self, effects: Sequence[Effect], depth: int, results: Sequence[Expr]) -> list[Effect]:
        """The body of `depth` loops. The loads that its `results` use have to stay."""
        needed = {name for result in results for name in result.free}
        done: list[Effect] = []
        todo = list(effects)
        while todo:
            effect = todo.pop(0)
            producer = self._producer(effect, depth)
            if producer and self._may_inline(producer, done, todo, needed):
                todo = list(producer.read_by(todo))
            elif isinstance(effect, For):
                body = self.level(effect.body, depth + 1, [carried.next for carried in effect.carried])
                done.append(replace(effect, body=tuple(body)))
            else:
                done.append(effect)
        return done

    def _producer(self, effect: Effect, depth: int) -> Formula | None:
        """For a perfect nest that gives each element of a temporary its value, and does nothing else."""
        body, extents = [effect], list[Expr]()
        while len(body) == 1 and isinstance(loop := body[0], For) and not loop.carried and loop.start is ZERO:
            body, extents = list(loop.body), [*extents, loop.stop]
        if not extents or not body or not isinstance(store := body[-1], Store):
            return None
        array, indices = self._arrays[store.array], tuple(map(loop_index, range(depth + len(extents))))
        loads = tuple(each for each in body if isinstance(each, Load) and not each.in_bounds)
        is_whole = (array.scope, array.extents, store.subscripts) == (depth, tuple(extents), indices)
        is_sure = store.guard == effect.guard and not store.in_bounds
        if not (array.temporary and is_whole and is_sure) or len(loads) < len(body) - 1:
            return None
        return Formula(store.array, indices, loads, store.value)

    def _may_inline(
        self, producer: Formula, before: Sequence[Effect], after: Sequence[Effect], needed: set[str]
    ) -> bool:
        """Neither the array nor what it is computed from may change before its last use."""
        uses = {(load, around) for effect in after for load, around in _loads(effect, producer.array)}
        last = max((k + 1 for k, effect in enumerate(after) if any(_loads(effect, producer.array))), default=0)
        sources = {load.array for load in producer.loads}
        if producer.array in {*sources, *written(after), *(each.array for each in accesses(before))}:
            return False
        if sources & written(after[:last]) or any(load.in_bounds or load.result.value in needed for load, _ in uses):
            return False
        places = {(around, load.subscripts) for load, around in uses}
        rank = len(self._arrays[producer.array].extents)
        sweeps = sum(len(_long(loops)) >= rank for loops, _ in places)
        return (sweeps <= 1 and all(_visits_once(*place) for place in places)) or producer.is_cheap(self._arrays)


def _loads(effect: Effect, array: str, around: _Loops = ()) -> Iterator[tuple[Load, _Loops]]:
    """Each with the loops around it."""
    if isinstance(effect, For | While):
        for inner in effect.body:
            yield from _loads(inner, array, (*around, effect))
    elif isinstance(effect, Load) and effect.array == array:
        yield effect, around


def _long(loops: _Loops) -> list[For | While]:
    return [loop for loop in loops if not (isinstance(loop, For) and (loop.stop - loop.start) is ONE)]


def _visits_once(loops: _Loops, subscripts: Sequence[Expr]) -> bool:
    """Whether each of the loops has a subscript to itself."""
    names = [loop.index.value for loop in loops if isinstance(loop, For)]
    own = [subscript.free & {*names} for subscript in subscripts if not subscript.varies_with(DataName)]
    return len(names) == len(loops) and all({name} in own for name in names)
