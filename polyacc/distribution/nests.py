"""A nest with the sizes of one call: which iterations a tile has, and which elements these touch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from ..scop.affine import Affine, loop_index
from ..scop.effects import Store, may_trap
from ..scop.expr import FALSE, ONE, Expr, input_
from .bounds import Bounds, bounds_of
from .boxes import Boxes, Flags, Span, Spans, hull, terms
from .cutting import kernel_of, radix
from .kernels import Packed
from .operands import Operand, Use, operands_of
from .program import Program
from .splitting import Cycle

Times = Sequence[Span]
"""The indices of the time loops around a nest."""


@dataclass(frozen=True)
class Reach:
    """A `Use` with numbers for its inputs."""

    member: int
    subscripts: tuple[Expr, ...]
    guard: tuple[Expr, ...]
    writes: bool


class Link(NamedTuple):
    """A subscript is mostly `factor` times the index of one of the nest's axes. The rest adds `least` or more."""

    operand: int
    dimension: int
    axis: int
    factor: int
    least: int


class Iterations(NamedTuple):
    """Those of one statement in each tile."""

    spans: Spans
    present: Flags


def iterations(bounds: Bounds, limits: dict[int, Span], present: Flags) -> Iterations:
    """`limits` narrows some of the loops, by their depth."""
    spans, present = Spans({}), present & (FALSE not in bounds.conditions)
    for depth, (starts, stops) in enumerate(zip(bounds.starts, bounds.stops, strict=True)):
        limit = [limits[depth]] if depth in limits else []
        least = reduce(np.maximum, [span.least for span in (*limit, *map(spans, starts))])
        most = reduce(np.minimum, [*(span.most for span in limit), *(spans(stop).most - 1 for stop in stops)])
        present = present & (least <= most)
        spans.bind(loop_index(depth), Span(np.where(present, least, 0), np.where(present, most, 0)))
    return Iterations(spans, present)


class Nest:
    def __init__(self, program: Program, cycle: Cycle) -> None:
        self._program, self.cycle, self.axes = program, cycle, cycle.axes
        self.operands = operands_of(program, cycle)
        self.may_trap = any(may_trap(statement.body) for statement in cycle.statements)
        self._bounds = [bounds_of(statement, program.scop).map(program.known) for statement in cycle.statements]
        self.reaches = [list(dict.fromkeys(map(self._reach, operand.uses))) for operand in self.operands]
        self._kernels: dict[bool, tuple[Packed, list[Expr]]] = {}

    def _reach(self, use: Use) -> Reach:
        """Only affine conditions spare an element: a kernel may load ahead of any other."""
        affine, known = Affine(self._program.scop.dropped), self._program.known
        guard = tuple(known(term) for term in use.effect.guard if affine.condition(term))
        return Reach(use.member, tuple(map(known, use.subscripts)), guard, isinstance(use.effect, Store))

    def tiled(self, times: Times, tiles: Boxes | None = None) -> Tiled:
        """`tiles` has a column for each axis. By default there is one tile, with everything."""
        tiles = Boxes.everything(1, len(self.axes)) if tiles is None else tiles
        limits = dict(enumerate(times))
        limits |= {axis.depth: Span(tiles.start[:, k], tiles.stop[:, k] - 1) for k, axis in enumerate(self.axes)}
        return Tiled(self, [iterations(bounds, limits, tiles.present) for bounds in self._bounds])

    @cached_property
    def selections(self) -> list[Operand]:
        """The operands that hold the best value of a selection, which the others only go along with."""
        selected = [operand for operand in self.operands if operand.reduction and operand.reduction.op == "select"]
        return [each for each in selected if each.reduction and each.array == each.reduction.updates[0].array]

    def kernel(self, times: Times, ranked: bool) -> tuple[Packed, tuple[int, ...]]:
        """The code, and its last scalars, which are the same for all tiles."""
        ranked = ranked and bool(self.selections)
        if ranked not in self._kernels:
            kernel = kernel_of(self._program, self.cycle, self.operands, self.selections if ranked else [])
            varying = self.cycle.depth + 2 * len(self.axes) + sum(buffer.rank for buffer in kernel.interface.buffers)
            fixed = [input_(scalar.name, scalar.type) for scalar in kernel.interface.scalars[varying:]]
            self._kernels[ranked] = kernel.pack(), fixed
        packed, fixed = self._kernels[ranked]
        words = {**self._program.known.words, **(self.tiled(times).radices() if ranked else {})}
        return packed, tuple(words[name] for name in fixed)


@dataclass(frozen=True, eq=False)
class Tiled:
    """Some tiles of a nest."""

    nest: Nest
    members: list[Iterations]

    @cached_property
    def tiles(self) -> Boxes:
        """Each shrunk to its iterations."""
        return hull(_boxes(each, [loop_index(axis.depth) for axis in self.nest.axes]) for each in self.members)

    @property
    def work(self) -> float:
        """About the number of iterations in all the tiles."""
        return sum(float(boxes.volumes.sum()) for boxes in self._loops())

    def _loops(self) -> Iterator[Boxes]:
        for statement, member in zip(self.nest.cycle.statements, self.members, strict=True):
            yield _boxes(member, [loop_index(depth) for depth in range(self.nest.cycle.depth, statement.depth)])

    def radices(self) -> dict[Expr, int]:
        found: dict[Expr, int] = {}
        for boxes in self._loops():
            for depth, extent in enumerate(boxes.extents.max(axis=0).tolist(), self.nest.cycle.depth):
                found[radix(depth)] = max(extent, found.get(radix(depth), 1))
        return found

    def reached(self, reach: Reach) -> Boxes:
        spans, present = self.members[reach.member]
        for term in reach.guard:
            present = present & (spans(term).most > 0)
        return _boxes(Iterations(spans, present), reach.subscripts)

    def touched(self, operand: int, only_writes: bool = False) -> Boxes:
        """The boxes may reach beyond the array."""
        return hull(self.reached(reach) for reach in self.nest.reaches[operand] if reach.writes or not only_writes)

    def links(self) -> Iterator[Link]:
        """For a single tile: the subscripts that the chunks of an array can be carried over to an axis by, and back."""
        axes = {loop_index(axis.depth): k for k, axis in enumerate(self.nest.axes)}
        for operand, reaches in enumerate(self.nest.reaches):
            reach = max(reaches, key=lambda reach: reach.writes)
            spans, present = self.members[reach.member]
            for dimension, subscript in enumerate(reach.subscripts if present[0] else ()):
                parts = {leaf: factor for leaf, factor in terms(subscript).items() if leaf is not ONE}
                sweep = {leaf: abs(k) * _number(spans(leaf).most - spans(leaf).least) for leaf, k in parts.items()}
                if parts and (index := max(parts, key=sweep.__getitem__)) in axes:
                    rest = spans(subscript - index * parts[index])
                    if _number(rest.most - rest.least) <= sweep[index]:
                        yield Link(operand, dimension, axes[index], parts[index], _number(rest.least))


def _number(value: object) -> int:
    return int(np.ravel(value)[0])  # type: ignore[call-overload]


def _boxes(iterations: Iterations, values: Sequence[Expr]) -> Boxes:
    return Boxes.of([(span.least, span.most + 1) for span in map(iterations.spans, values)], iterations.present)
