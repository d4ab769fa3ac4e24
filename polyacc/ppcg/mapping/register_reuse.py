"""Predictive commoning: rotating registers for accesses that follow one another through an array.

for i: f(A[i - 1], A[i + 1])   ->   b, c = A[0], A[1]; for i: a, b, c = b, c, A[i + 1]; f(a, c)
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from ...scop.effects import Effect, Load, Store, accesses, map_accesses, written
from ...scop.expr import Expr, Substitution, all_of, any_of, conjuncts, const
from ...scop.names import SCHEDULED
from ..analysis.linear import Linear
from ..plan.nodes import Step, store
from .workspace import Workspace

_LONGEST = 17
"""Of a queue, which is that of a stencil of radius 8."""


@dataclass(frozen=True, eq=False)
class Stream:
    index: Expr
    lags: dict[Load | Store, int]
    """How many iterations after the stream's head each access comes to a cell. They are in the order of the code."""

    @property
    def head(self) -> Load | Store:
        return min(self.lags, key=self.lags.__getitem__)

    @property
    def length(self) -> int:
        return max(self.lags.values()) + 1

    @property
    def stores(self) -> list[Store]:
        return [access for access in self.lags if isinstance(access, Store)]

    def exposed(self, lag: int = 0) -> list[Load]:
        """The loads that may see what a cell holds when it is `lag` iterations behind the head."""
        later = sorted((access for access in self.lags if self.lags[access] >= lag), key=self.lags.__getitem__)
        before = itertools.takewhile(lambda access: isinstance(access, Load) or access.guard, later)
        return [access for access in before if isinstance(access, Load)]

    def fetch(self, iteration: Expr, stop: Expr, result: Expr, lag: int = 0) -> Load:
        """The cell that is `lag` behind the head, if this iteration or a later one before `stop` may read it."""
        cases = []
        for access in self.exposed(lag):
            then = iteration + (self.lags[access] - lag)
            known = map(Substitution({self.index: then}), filter(is_known_early, access.guard))
            cases.append(all_of([*known, *[then < stop] * (then is not iteration)]))
        subscripts = tuple(map(Substitution({self.index: iteration - lag}), self.head.subscripts))
        return Load(conjuncts(any_of(dict.fromkeys(cases))), self.head.line, self.head.array, subscripts, result)


def is_known_early(value: Expr) -> bool:
    """Whether it depends on indices alone, and on nothing that is loaded."""
    return value.varies_only_with(*SCHEDULED)


def find_streams(space: Workspace, effects: Sequence[Effect], index: Expr) -> list[Stream]:
    """An array that changes has streams only if they hold all its accesses, and no two of them meet."""
    groups: dict[object, dict[Load | Store, int]] = {}
    for access in effects:
        if isinstance(access, Load | Store) and _is_plain(space, access) and (track := _track(access, index)):
            groups.setdefault((access.array, track[0]), {})[access] = track[1]
    found = [Stream(index, {a: max(g.values()) - lead for a, lead in g.items()}) for g in groups.values()]
    found = [stream for stream in found if stream.length <= _LONGEST]
    unsafe = {array for array in written(effects) if not _are_complete(array, found, effects)}
    return [stream for stream in found if stream.head.array not in unsafe]


def _is_plain(space: Workspace, access: Load | Store) -> bool:
    """Whether it goes to global memory, at a place that needs no check and depends on no data."""
    lasting = access.array in space.scop.arrays and access.array not in space.private
    return lasting and not access.in_bounds and all(map(is_known_early, access.subscripts))


def _track(access: Load | Store, index: Expr) -> tuple[tuple[Linear, ...], int] | None:
    """What the accesses of a stream have in common, and by how many iterations this one is ahead of that."""
    forms = [Linear.of(subscript) for subscript in access.subscripts]
    slopes = [slope for form in forms if (slope := form.slope(index)) is not None]
    if len(slopes) < len(forms) or not any(slopes):
        return None
    pairs = list(zip(forms, slopes, strict=True))
    lead = next(form.constant // slope for form, slope in pairs if slope)
    return tuple(replace(form, constant=form.constant - lead * slope) for form, slope in pairs), lead


def _are_complete(array: str, streams: Collection[Stream], effects: Sequence[Effect]) -> bool:
    own = [stream for stream in streams if stream.head.array == array]
    if sum(len(stream.lags) for stream in own) != sum(access.array == array for access in accesses(effects)):
        return False
    return all(itertools.starmap(_are_apart, itertools.combinations(own, 2)))


def _are_apart(first: Stream, second: Stream) -> bool:
    """Whether a subscript that stays the same differs between them, as for the parts of a complex number."""
    pairs = zip(*(map(Linear.of, stream.head.subscripts) for stream in (first, second)), strict=True)
    return any(a.terms == b.terms and a.constant != b.constant and not a.slope(first.index) for a, b in pairs)


class Queues:
    """For each stream, the cells from its head to its last access, in registers."""

    def __init__(self, space: Workspace, streams: Sequence[Stream]) -> None:
        self._space = space
        self.memories = {stream: space.stack(space.type_of(stream.head.array), stream.length) for stream in streams}

    def var(self, stream: Stream) -> Expr:
        return self._space.var(self._space.type_of(stream.head.array))

    def fill(self, start: Expr, stop: Expr) -> Iterator[Step]:
        """Before a loop that has at least one iteration."""
        for stream, memory in self.memories.items():
            for lag in filter(stream.exposed, range(1, stream.length)):
                value = self.var(stream)
                yield from (stream.fetch(start, stop, value, lag), store(memory, lag, value))

    def redirect(self, effects: Sequence[Effect], deferred: Collection[Stream] = ()) -> tuple[Effect, ...]:
        """Stores go to memory as well, unless their stream is one of those `deferred`."""
        streams = {access: stream for stream in self.memories for access in stream.lags}

        def change(access: Load | Store) -> Iterator[Effect]:
            if stream := streams.get(access):
                yield replace(access, array=self.memories[stream], subscripts=(const(stream.lags[access]),))
            if not stream or (isinstance(access, Store) and stream not in deferred):
                yield access

        return map_accesses(effects, change)

    def advance(self) -> Iterator[Step]:
        for stream, memory in self.memories.items():
            for lag in reversed(range(1, stream.length)):
                yield from self._space.move(memory, lag - 1, memory, lag)
