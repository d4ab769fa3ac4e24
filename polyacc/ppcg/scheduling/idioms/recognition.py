"""Idiom recognition. The model and the stored schedule keep the sequential loop, and only its mapping differs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce

from ....scop.dependences import Dependence, among, components, nests
from ....scop.model import Scop, Statement
from ..reorder_policy import ReorderPolicy
from ..schedule import Node, Ordered, Parallel, Schedule, Sequential, loops_of
from .idiom import Candidate, Idiom, Miss
from .ranks import recognise_ranking
from .scans import recognise_scan
from .scatters import recognise_scatter

RECOGNISERS: tuple[Callable[[Candidate], Idiom | None], ...] = (recognise_scan, recognise_scatter, recognise_ranking)
"""Each gives None for a loop that is not of its kind, and may raise `Miss`."""


def recognise(loop: Candidate) -> Idiom | None:
    for recogniser in RECOGNISERS if any(d.level == loop.depth for d in loop.binding) else ():
        with suppress(Miss):
            if idiom := recogniser(loop):
                return idiom
    return None


def near_miss(loop: Candidate) -> str | None:
    """Why a loop that looks like an idiom is none."""
    try:
        for recogniser in RECOGNISERS:
            recogniser(loop)
    except Miss as miss:
        return str(miss)
    return None


def candidate(
    scop: Scop, policy: ReorderPolicy, statements: Sequence[Statement], found: Sequence[Dependence], depth: int
) -> Candidate:
    return Candidate(scop, policy, tuple(statements), tuple(among(found, statements, depth)), depth)


def cycles(
    scop: Scop, policy: ReorderPolicy, nest: Sequence[Statement], found: Sequence[Dependence], depth: int = 0
) -> list[Candidate]:
    """The parts into which the loop at `depth` can be distributed, in order."""
    binding = (d for d in among(found, nest, depth) if not policy.relaxes(d, depth))
    parts = components(nest, ((d.source, d.sink) for d in binding))
    return [candidate(scop, policy, part, found, depth) for part in parts]


def idioms_in(
    scop: Scop, policy: ReorderPolicy, nest: Sequence[Statement], found: Sequence[Dependence], depth: int = 0
) -> Iterator[Idiom]:
    """Those of the loop at `depth`, and those within it if it is one of polyacc's own, as over the digits of a sort.

    Within a loop of the user's, an idiom is a region by itself, which each call can place.
    """
    for cycle in cycles(scop, policy, nest, found, depth):
        if idiom := recognise(cycle):
            yield idiom
        elif not nest[0].loops[depth].name and any(d.level == depth for d in cycle.binding):
            inner = (each for each in nests(cycle.statements, depth + 1) if each[0].depth > depth + 1)
            yield from (idiom for each in inner for idiom in idioms_in(scop, policy, each, found, depth + 1))


def take_idioms(schedule: Schedule) -> Schedule:
    """Replace the loops of single threads that are idioms by kernels of their own."""
    return replace(schedule, nodes=tuple(_taken(schedule, schedule.nodes)))


def _taken(schedule: Schedule, nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        if isinstance(node, Sequential):
            yield Sequential(tuple(_taken(schedule, node.body)))
        elif _is_one_thread_as_written(node):
            parts = list(_parts(schedule, node))
            yield from _joined(parts) if any(isinstance(part, Idiom) for part in parts) else [node]
        else:
            yield node


def _is_one_thread_as_written(kernel: Parallel) -> bool:
    outer = range(kernel.depth)
    as_written = (
        m.statement.depth >= kernel.depth and m.time.is_subset(loops_of(m.statement, outer)) for m in kernel.members
    )
    return not kernel.rank and not isinstance(kernel, Ordered) and all(as_written)


def _parts(schedule: Schedule, kernel: Parallel) -> Iterator[Parallel]:
    """A loop is taken whole if it can be, so that its data is read once."""
    scop, policy, found, depth = schedule.scop, schedule.policy, schedule.dependences, kernel.depth
    for nest in nests(kernel.statements, depth):
        if whole := recognise(candidate(scop, policy, nest, found, depth)):
            yield whole
            continue
        for part in cycles(scop, policy, nest, found, depth):
            yield recognise(part) or replace(kernel, members=tuple(map(kernel.placed, part.statements)))


def _joined(parts: Sequence[Parallel]) -> Iterator[Parallel]:
    for are_idioms, group in itertools.groupby(parts, lambda part: isinstance(part, Idiom)):
        run = list(group)
        yield from run if are_idioms else [reduce(Parallel.joined, run)]
