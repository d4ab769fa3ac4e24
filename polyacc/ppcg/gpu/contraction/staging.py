"""Shared memory promotion (TVM's cache_read): the steps that copy a tile of an operand from global memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

import islpy as isl

from ....scop.effects import Load, accesses
from ....scop.expr import BYTES, TRUE, ZERO, Expr, Substitution, all_of, conjuncts, index
from ...analysis.loop_bounds import Scanner
from ...plan.async_copy import ASYNC_BYTES, Aligned, Copy
from ...plan.nodes import THREAD, If, Let, Step, load, store, unrolled, when
from ...plan.tensor_cores import LoadMatrices
from .operand_layout import NOWHERE, OperandLayout
from .tile import CHUNK, Side, Tile, X, Y, in_groups

_MOST_UNROLLED, _FEW = 16, 8
_VECTOR = index("u0")

Offsets = Mapping[Expr, Expr]


def shared_elements(phases: Sequence[Sequence[OperandLayout]]) -> Counter[str]:
    """How much shared memory of each type the operands need. Phases follow one another, and so use the same."""
    most: Counter[str] = Counter()
    for layouts in phases:
        needed: Counter[str] = Counter()
        for layout in layouts:
            needed[layout.operand.value.type] += layout.size * layout.buffers
        most |= needed
    return most


def stages_of(
    tile: Tile, layouts: Sequence[OperandLayout], memories: Mapping[str, str], inside: Scanner, corner: Scanner
) -> list[Stage]:
    """For one phase, given a shared memory of each type, and the places of its statements and of its fetches."""
    stages, taken, scanner = [], Counter[str](), tile.outer.knowing(given=inside.context)
    for layout in layouts:
        type = layout.operand.value.type
        stages.append(Stage(tile, layout, memories[type], taken[type], scanner, corner))
        taken[type] += layout.size * layout.buffers
    return stages


class Stage:
    """One operand of the tile and the chunk that start at `X`, `Y` and `CHUNK`. What no point needs is not loaded."""

    def __init__(
        self, tile: Tile, layout: OperandLayout, memory: str, first: int, scanner: Scanner, corner: Scanner
    ) -> None:
        self.layout, self.operand = layout, layout.operand
        self._tile, self._space, self._memory, self._first = tile, tile.space, memory, first
        origins = {NOWHERE: ZERO, **dict(zip(layout.names, (X, Y, CHUNK), strict=False))}
        self._sides = {name: Side(origins[name], length) for name, length in layout.lengths.items()}
        self._box = reduce(isl.Set.intersect, (tile.box(name, side) for name, side in self._sides.items()))
        self._corner = corner
        self._elements = scanner.knowing(*self._sides).visible([self.operand.instance.points])
        self._needed = scanner.knowing(*self._sides).guard([self._elements])[0]
        self._aligned = {count: self._space.var("i1") for count in self._vectors}
        kept = () if layout.is_async else self.operand.results
        self._kept = {
            result: self._space.stack(result.type, layout.turns(layout.vector) * layout.vector) for result in kept
        }

    @property
    def _vectors(self) -> list[int]:
        """The lengths of vector to try. Elements that are too small to copy asynchronously go in words instead."""
        layout, word = self.layout, ASYNC_BYTES[0] // BYTES[self.operand.value.type]
        return [] if layout.vector == 1 else [layout.vector, word] if layout.is_async and word > 1 else [layout.vector]

    def prepare(self) -> list[Step]:
        """Test the alignment. What holds for one chunk holds for all that follow it."""
        if not self._aligned or not (source := self.operand.only_load):
            return []
        first = tuple(map(Substitution({name: side.origin for name, side in self._sides.items()}), source.subscripts))
        steps = [(*first[:axis], first[axis] + 1, *first[axis + 1 :]) for axis in range(len(first))]
        second = steps.pop(self._space.scop.arrays[source.array].contiguous_axis)
        return [
            Aligned(result, source.array, count, (first, *steps), second) for count, result in self._aligned.items()
        ]

    def fetch(self, buffer: Expr) -> list[Step]:
        """Start the loads. Nothing waits for them before `deposit` or `AwaitCopies`.

        A tile that is needed all over takes no tests, and whole vectors if it is aligned. Others go element by element.
        """
        vector, source = self.layout.vector, self.operand.only_load
        if source and self.layout.is_async:
            quick, careful = self._copies(source, buffer, vector, TRUE), self._copies(source, buffer, 1, self._needed)
            for word in self._vectors[1:]:
                words = self._copies(source, buffer, word, self._needed)
                careful = If(self._allows(word) & ~self._straddles(word), (words,), (careful,))
        elif source and vector > 1:
            quick, careful = self._vector_loads(source), self._loads(self._needed)
        else:
            return [self._loads(self._needed)]
        ragged = self._corner.guard([self._box.subtract(self._elements)])[0]
        return [If(self._allows(vector) & ~ragged, (quick,), (careful,))]

    def deposit(self, buffer: Expr) -> list[Step]:
        def steps(slot: Expr, offsets: Offsets) -> list[Step]:
            kept = (load(memory, slot, result) for result, memory in self._kept.items())
            return [*kept, store(self._memory, self._position(offsets, buffer), self.operand.value)]

        return [] if self.layout.is_async else [self._each_element(steps)]

    def read(self, offsets: Offsets, buffer: Expr, result: Expr) -> Step:
        return load(self._memory, self._position(offsets, buffer), result)

    def read_matrices(self, corner: Offsets, shift: Offsets, buffer: Expr, target: str, slots: tuple[int, ...]) -> Step:
        """Each eight lanes give the `corner` of one matrix, which a constant `shift` moves by whole matrices.

        The rows that arrive are those of the points, not of the iterations.
        """
        across = self.layout.across
        position = self._position({**corner, across: corner[across] + THREAD[0] % 8}, buffer)
        position += self.layout.position(shift)
        return LoadMatrices(target, slots, self._memory, position, transposed=across is self.layout.names[-1])

    def _position(self, offsets: Offsets, buffer: Expr) -> Expr:
        return buffer * self.layout.size + self.layout.position(offsets) + self._first

    def _bind(self, offsets: Offsets) -> list[Step]:
        return [Let(name, side.origin + offsets[name]) for name, side in self._sides.items()]

    def _each_turn(self, vector: int, steps: Callable[[Expr, Offsets], list[Step]], together: int = 0) -> Step:
        """Unrolled entirely, or so many turns `together`."""
        layout, turn = self.layout, self._space.index()
        offsets, rows, turns = layout.offsets(turn, vector), layout.lengths[layout.across], layout.turns(vector)
        busy = offsets[layout.across] < rows if rows * layout.lanes(vector) < layout.shape.size else TRUE
        body = when(busy, [*self._bind(offsets), *steps(turn, offsets)])
        return in_groups(self._space, turn, turns, together or turns, body)

    def _each_element(self, steps: Callable[[Expr, Offsets], list[Step]]) -> Step:
        """Those of the thread's vectors, each with its place in the registers."""
        vector, along, part = self.layout.vector, self.layout.along, self._space.index()

        def parts(turn: Expr, start: Offsets) -> list[Step]:
            offsets = {**start, along: start[along] + part}
            return [unrolled(part, vector, [*self._bind(offsets), *steps(turn * vector + part, offsets)])]

        return self._each_turn(vector, parts)

    def _loads(self, needed: Expr) -> Step:
        loads = [replace(each, guard=conjuncts(needed, *each.guard)) for each in accesses(self.operand.loads)]
        return self._each_element(lambda slot, _: [*loads, *(store(m, slot, v) for v, m in self._kept.items())])

    def _vector_loads(self, source: Load) -> Step:
        vector, kept = self.layout.vector, self._kept[source.result]
        copy = Copy(kept, ZERO, ZERO, source.array, source.subscripts, vector, TRUE, is_async=False)
        return self._each_turn(vector, lambda turn, _: [replace(copy, shift=turn * vector)])

    def _copies(self, source: Load, buffer: Expr, vector: int, needed: Expr) -> Step:
        layout, is_async = self.layout, vector * BYTES[source.result.type] in ASYNC_BYTES
        first = self._position(layout.offsets(ZERO, vector), buffer)
        copy = Copy(self._memory, first, ZERO, source.array, source.subscripts, vector, needed, is_async)
        # Unless it is the quick way, code counts for more than time. A few loads at once still overlap.
        together = _MOST_UNROLLED if needed is TRUE else _FEW
        return self._each_turn(vector, lambda turn, _: [replace(copy, shift=layout.shift(turn, vector))], together)

    def _allows(self, vector: int) -> Expr:
        """Whether the tile's vectors are aligned, and lie each in one row of the array."""
        if vector == 1:
            return TRUE
        starts = (self._sides[self.layout.along].origin, *self.layout.periods) if self.layout.periods else ()
        return self._aligned[vector] & all_of((value % vector).equals(0) for value in starts)

    def _straddles(self, vector: int) -> Expr:
        """Whether only a part is needed of one of the tile's vectors."""
        along = self.layout.along
        vectors = self._box.intersect(self._tile.box(along, Side(self._sides[along].origin + _VECTOR * vector, vector)))
        each = self._corner.knowing(_VECTOR, self.layout.across)
        some, not_all = (each.visible([part(self._elements)]) for part in (vectors.intersect, vectors.subtract))
        return self._corner.guard([some.intersect(not_all)])[0]
