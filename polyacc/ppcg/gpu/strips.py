"""The sweeps of a stencil over one tile. Each thread keeps a strip of it in registers, along the first axis.

Shared memory has only what threads show one another: the ends of the strips, and arrays that are read sideways.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ...scop.affine import point_index
from ...scop.effects import Store, accesses
from ...scop.expr import FALSE, TRUE, Expr, all_of, any_of, conjuncts, const, index, select
from ..analysis.grids import Offset
from ..analysis.loop_bounds import Scanner
from ..analysis.stencil import Margins, Stencil, Sweep
from ..mapping.workspace import Workspace
from ..plan.nodes import THREAD, Barrier, Let, Step, for_range, load, store, unrolled, when

THREADS = 256
ROW, POINT = index("s0"), (point_index(0), point_index(1))
_WIDTH, _STRIP = 64, 5
"""A strip of a line has an odd length, so that neighbouring threads use different banks."""


@dataclass(frozen=True)
class Tile:
    """Each thread has a strip along the first axis, so that it can reuse what it loads."""

    shape: tuple[int, ...]
    padding: int
    """The cells before and after it in shared memory, which those at its edges read."""

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def strip(self) -> int:
        return math.prod(self.shape) // THREADS

    @property
    def size(self) -> int:
        return math.prod(self.shape) + 2 * self.padding

    def middle(self, margins: Margins) -> list[int]:
        return [max(side - sum(margin), 0) for side, margin in zip(self.shape, margins, strict=True)]

    def most_steps(self, stencil: Stencil, limit: int, share: float) -> int:
        """That leave `share` of the cells right."""
        least = share * math.prod(self.shape)
        return bisect.bisect(
            range(1, limit + 1), False, key=lambda steps: math.prod(self.middle(stencil.margins(steps))) < least
        )


def largest_tile(stencil: Stencil, room: int) -> Tile:
    """The largest that is of use, in `room` cells."""
    width = _WIDTH if stencil.rank == 2 else 1
    padding = max(abs(_flat(offset, width)) for sweep in stencil.sweeps for offset in sweep.offsets.values())
    strip = max((room - 2 * padding) // THREADS, 0)
    if stencil.rank == 1:
        return Tile((min(strip, _STRIP) * THREADS,), padding)
    return Tile((min(strip * THREADS // width, width), width), padding)


def _flat(offset: Offset, width: int) -> int:
    return offset[0] * width + sum(offset[1:])


class Strips:
    def __init__(
        self,
        space: Workspace,
        stencil: Stencil,
        tile: Tile,
        types: Mapping[str, str],
        margins: Margins,
        periods: Sequence[Expr | None],
    ) -> None:
        """An axis with a period is a ring of so many cells, which is at least as long as the tile."""
        self._space, self._stencil, self._tile, self._margins, self._periods = space, stencil, tile, margins, periods
        self.shared = {name: space.shared(type, tile.size) for name, type in types.items()}
        self._own = {name: space.stack(type, tile.strip) for name, type in types.items()}
        self.corner = [space.index() for _ in range(stencil.rank)]

    def each_cell(self, down: Expr, steps: Sequence[Step]) -> Step:
        """`down` is the row in the tile, as a function of `ROW`."""
        cell = (corner + at for corner, at in zip(self.corner, self._place(down), strict=True))
        return unrolled(ROW, self._tile.strip, [*map(Let, POINT, map(_wrapped, cell, self._periods)), *steps])

    def _place(self, down: Expr) -> Sequence[Expr]:
        return (down, THREAD[0] % self._tile.width)[: self._stencil.rank]

    def is_own(self, down: Expr) -> Expr:
        """Whether the cell is in the middle, and not a second time around a ring. One tile has each cell so."""
        sides = zip(self._place(down), self._margins, self._tile.shape, strict=True)
        rings = zip(self.corner, self._place(down), self._periods, strict=True)
        in_middle = all_of((at >= low) & (at < size - high) for at, (low, high), size in sides)
        return in_middle & all_of(corner + at < period for corner, at, period in rings if period)

    @property
    def _row_in_strip(self) -> Expr:
        return THREAD[0] // self._tile.width * self._tile.strip + ROW

    def _along_strip(self, steps: Sequence[Step]) -> Step:
        return self.each_cell(self._row_in_strip, steps)

    def _cell(self, offset: Offset = (0,)) -> Expr:
        """A neighbour of the thread's current cell, as the top of its strip plus what will be a constant."""
        tile = self._tile
        top = THREAD[0] // tile.width * (tile.strip * tile.width) + THREAD[0] % tile.width
        return top + (ROW * tile.width + (_flat(offset, tile.width) + tile.padding))

    def _is_foreign(self, offset: Offset) -> Expr:
        """Whether that neighbour of a cell is in another strip."""
        return TRUE if any(offset[1:]) else (ROW + offset[0] < 0) | (ROW + offset[0] >= self._tile.strip)

    def _is_shown(self, name: str) -> Expr:
        """Whether another thread reads the current cell."""
        offsets = {offset for s in self._stencil.sweeps for a, offset in s.offsets.items() if a.array == name}
        return any_of(self._is_foreign(tuple(-shift for shift in offset)) for offset in sorted(offsets) if any(offset))

    def clear(self, loaded: Collection[str]) -> Iterator[Step]:
        """The margins compute with whatever lies around the tile, which has at least to be initialised."""
        position, size, padding = self._space.index(), self._tile.size, self._tile.padding
        for name, memory in self.shared.items():
            zero = store(memory, position, const(0, self._space.memories[memory].type))
            for start, stop in [(0, padding), (size - padding, size)] if name in loaded else [(0, size)]:
                yield for_range(position, THREAD[0] + start, stop, [zero], THREADS)

    def take(self) -> Iterator[Step]:
        for name, own in self._own.items():
            yield self._along_strip(self._space.move(self.shared[name], self._cell(), own, ROW))

    def give_back(self) -> Iterator[Step]:
        for name, own in self._own.items():
            if (hidden := ~self._is_shown(name)) is not FALSE:
                yield self._along_strip(self._space.move(own, ROW, self.shared[name], self._cell(), hidden))

    def one_step(self, scanner: Scanner) -> Iterator[Step]:
        pending: list[Sweep] = []
        for sweep in self._stencil.sweeps:
            if any(_meet(sweep, earlier) or _meet(earlier, sweep) for earlier in pending):
                pending = []
                yield Barrier()
            pending.append(sweep)
            steps = self._sweep(sweep, scanner.guard([sweep.instance.points])[0])
            across = (axis for axis in sweep.edges if any(offset[axis] for offset in sweep.offsets.values()))
            yield from when(all_of(self._has(axis, sweep.edges[axis]) for axis in across), steps)
        yield Barrier()

    def _has(self, axis: int, place: Expr) -> Expr:
        """Whether the tile has cells at that place. The others skip the copy of a ghost row."""
        distance, period = place - self.corner[axis], self._periods[axis]
        turns = (distance, distance - period, distance + period) if period else (distance,)
        return any_of((each >= 0) & (each < self._tile.shape[axis]) for each in turns)

    def _sweep(self, sweep: Sweep, inside: Expr) -> Iterator[Step]:
        """Other strips are read first and without tests, so that the cells of this one can share those loads."""
        early: list[Step] = []
        rest: list[Step] = []
        for access in accesses(sweep.instance.body):
            step, offset = replace(access, guard=conjuncts(inside, *access.guard)), sweep.offsets.get(access)
            if offset is None:
                once = conjuncts(self.is_own(self._row_in_strip)) if isinstance(step, Store) else ()
                rest.append(replace(step, guard=(*step.guard, *once)))
            elif isinstance(step, Store):
                own, shared = self._own[step.array], self.shared[step.array]
                rest.append(store(own, ROW, step.value, *step.guard))
                rest += self._space.move(own, ROW, shared, self._cell(), self._is_shown(step.array))
            elif not any(offset):
                rest.append(load(self._own[step.array], ROW, step.result))
            else:
                kept, foreign = self._space.stack(step.result.type, self._tile.strip), self._is_foreign(offset)
                theirs, ours = self._space.var(step.result.type), self._space.var(step.result.type)
                early.append(load(self.shared[step.array], self._cell(offset), theirs, foreign))
                early.append(load(self._own[step.array], ROW + offset[0], ours, ~foreign))
                early.append(store(kept, ROW, select(foreign, theirs, ours)))
                rest.append(load(kept, ROW, step.result))
        yield self._along_strip(early)
        if _meet(sweep, sweep):  # it reads only cells that it leaves as they are, but their threads show them again
            yield Barrier()
        yield self._along_strip(rest)


def _wrapped(position: Expr, period: Expr | None) -> Expr:
    if not period:
        return position
    return select(position < 0, position + period, select(position < period, position, position - period))


def _meet(writer: Sweep, reader: Sweep) -> bool:
    """Whether one sweep reads another thread's cell of an array that the other writes."""
    return any(access.array in writer.written and any(offset) for access, offset in reader.offsets.items())
