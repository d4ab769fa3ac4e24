"""Several time steps of a two-dimensional stencil in one launch, on overlapping tiles in shared memory.

A block loads a tile, sweeps over it again and again, and stores the middle, which the missing
surroundings have not reached. Its neighbours still need the old values, so each array has a twin,
and launches go from the one to the other and back.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from ...scop.dependences import union
from ...scop.effects import Load, Store, accesses
from ...scop.expr import (
    BYTES,
    ONE,
    ZERO,
    Expr,
    all_of,
    ceil_div,
    conjuncts,
    const,
    index,
    make,
    maximum,
    minimum,
    product,
    select,
)
from ...scop.model import Scop
from ..launch import HostLoop
from ..plan import BLOCK, THREAD, Barrier, If, Kernel, Let, Loop, Memory, Step, load, store, unrolled, when
from ..scan import Scanner
from ..stencil import Stencil, Sweep, as_stencil

_WIDTH, _STRIPS = 64, 4
"""Each of the `_WIDTH * _STRIPS` threads has a strip of one column, so that it can reuse what it loads."""
_SHARED_BYTES = 46 << 10
_MOST_STEPS = 8
_MOST_ACCESSES = 64
_FEWEST_CELLS, _MOST_CELLS = 1 << 12, 1 << 28
"""Below these, the tiles would be mostly margin. Above them, the twins would take too much memory."""
_ROW, _LAUNCH, _TIME, _Y, _X = map(index, ("s0", "h1", "h0", "p0", "p1"))


@dataclass(frozen=True)
class _Box:
    first: tuple[Expr, ...]
    last: tuple[Expr, ...]

    @property
    def extents(self) -> list[Expr]:
        return [last - first + 1 for first, last in zip(self.first, self.last, strict=True)]

    @property
    def cells(self) -> Expr:
        return product(self.extents)

    @property
    def holds_cell(self) -> Expr:
        return all_of(
            (p >= first) & (p <= last) for p, first, last in zip((_Y, _X), self.first, self.last, strict=True)
        )


def in_time_tiles(loop: HostLoop) -> list[Step] | None:
    """The loop's first steps as scheduled, and all that then make whole pairs of launches in tiles."""
    scop = loop.schedule.scop
    stencil = as_stencil(loop.schedule, loop.node)
    if not stencil or stencil.rank != 2 or sum(len(sweep.offsets) for sweep in stencil.sweeps) > _MOST_ACCESSES:
        return None
    if any(scop.arrays[name].contiguous_axis != scop.arrays[name].scope + 1 for name in stencil.arrays):
        return None
    if all(scop.arrays[name].scope for name in stencil.arrays):
        return None
    reach = max(abs(dy) + bool(dx) for sweep in stencil.sweeps for dy, dx in sweep.offsets.values())
    rows = _SHARED_BYTES // (_WIDTH * sum(BYTES[scop.arrays[name].type] for name in stencil.arrays)) - 2 * reach
    height = min(rows, _WIDTH) // _STRIPS * _STRIPS
    for steps in range(_MOST_STEPS, 1, -1):
        useful = [size - sum(margin) for size, margin in zip((height, _WIDTH), stencil.margins(steps), strict=True)]
        if min(useful) > 0 and 2 * useful[0] * useful[1] >= height * _WIDTH:
            return _launches(loop, stencil, steps, height, reach * _WIDTH)
    return None


def _launches(loop: HostLoop, stencil: Stencil, steps: int, height: int, padding: int) -> list[Step]:
    scop, time = loop.schedule.scop, loop.bounds
    boxes = {name: _touched(scop, stencil, name) for name in stencil.arrays if not scop.arrays[name].scope}
    cells = _around(boxes.values()).cells
    worthwhile = time.guard & (cells >= _FEWEST_CELLS) & (cells <= _MOST_CELLS)
    count = select(worthwhile, (time.extent - 1) // (2 * steps) * 2, ZERO)
    first_steps = loop.as_scheduled(leave=count * steps)
    kernel = _TimeTiler(loop, stencil, boxes, steps, height, padding).kernel(count)
    return [*first_steps, Loop(_LAUNCH, ZERO, count, (kernel,))]


def _touched(scop: Scop, stencil: Stencil, name: str) -> _Box:
    statements = (sweep.instance.statement for sweep in stencil.sweeps)
    touched = union(a.relation.range() for statement in statements for a in statement.accesses if a.array == name)
    present = scop.from_isl.condition(touched)
    bounds = [scop.from_isl.bounds(touched, axis) for axis in range(2)]
    return _Box(*(tuple(select(present, ends[k], const(-k)) for ends in bounds) for k in range(2)))


def _around(boxes: Collection[_Box]) -> _Box:
    return _Box(
        tuple(reduce(minimum, (box.first[axis] for box in boxes)) for axis in range(2)),
        tuple(reduce(maximum, (box.last[axis] for box in boxes)) for axis in range(2)),
    )


class _TimeTiler:
    def __init__(
        self, loop: HostLoop, stencil: Stencil, boxes: dict[str, _Box], steps: int, height: int, padding: int
    ) -> None:
        self._loop, self._stencil, self._steps, self._height, self._padding = loop, stencil, steps, height, padding
        self._space = space = loop.workspace()
        self._margins = stencil.margins(steps)
        arrays = {name: space.scop.arrays[name] for name in stencil.arrays}
        self._tiles = {name: space.shared(array.type, height * _WIDTH + 2 * padding) for name, array in arrays.items()}
        self._boxes = boxes
        """The cells that the loop touches, for each array that lives from one time step to the next."""
        self._down, self._across = THREAD[0] // _WIDTH * (height // _STRIPS) + _ROW, THREAD[0] % _WIDTH
        self._corner = (space.index(), space.index())

    def _cell(self, down: int = 0, across: int = 0) -> Expr:
        """A neighbour of the thread's current cell, as the top of its strip plus what will be a constant."""
        top = THREAD[0] // _WIDTH * (self._height // _STRIPS * _WIDTH) + self._across
        return top + (_ROW * _WIDTH + (down * _WIDTH + across + self._padding))

    def kernel(self, count: Expr) -> Kernel:
        """For launch `_LAUNCH` of `count`, the last of which ends with the loop."""
        space, time, whole = self._space, self._loop.bounds, _around(self._boxes.values())
        twins = {
            name: space.lasting(Memory("global", space.scop.arrays[name].type, select(count > 0, box.cells, ZERO)))
            for name, box in self._boxes.items()
        }
        outward = (_LAUNCH % 2).equals(0)
        step = space.index()
        sweeps = (
            Let(_TIME, time.stop - (count - _LAUNCH) * self._steps + step),
            *self._sweeps(self._loop.scanner.knowing(_TIME, _Y, _X)),
        )
        body: list[Step] = [
            If(outward, tuple(self._load({})), tuple(self._load(twins))),
            Barrier(),
            Loop(step, ZERO, const(self._steps), sweeps, hint="rolled"),
            If(outward, tuple(self._store(twins)), tuple(self._store({}))),
            Barrier(),
        ]
        useful = [size - sum(margin) for size, margin in zip((self._height, _WIDTH), self._margins, strict=True)]
        rows, columns = map(ceil_div, whole.extents, useful)
        tile = (make("udiv", "i64", BLOCK[0], columns), make("urem", "i64", BLOCK[0], columns))
        body[:0] = (Let(self._corner[k], whole.first[k] + tile[k] * useful[k] - self._margins[k][0]) for k in range(2))
        summary = (
            f"{self._steps} time steps at once on large arrays, in tiles of {self._height} x {_WIDTH} in shared memory"
        )
        threads = _WIDTH * _STRIPS
        shapes = (rows * columns, ONE, ONE), (const(threads), ONE, ONE)
        return Kernel(
            space.name,
            self._loop.line,
            summary,
            *shapes,
            threads,
            space.memories,
            space.finish([*self._clear(), *body]),
        )

    def _each_cell(self, steps: Sequence[Step]) -> Step:
        bind = Let(_Y, self._corner[0] + self._down), Let(_X, self._corner[1] + self._across)
        return unrolled(_ROW, self._height // _STRIPS, [*bind, *steps])

    def _clear(self) -> list[Step]:
        """The margins compute with whatever lies around the tile, which has at least to be initialised."""
        position = self._space.index()
        zeros = (store(tile, position, const(0, self._space.memories[tile].type)) for tile in self._tiles.values())
        size = const(self._height * _WIDTH + 2 * self._padding)
        return [Loop(position, THREAD[0], size, tuple(zeros), const(_WIDTH * _STRIPS)), Barrier()]

    def _element(self, name: str, twins: dict[str, str]) -> tuple[str, tuple[Expr, ...]]:
        box = self._boxes[name]
        return (twins[name], ((_Y - box.first[0]) * box.extents[1] + _X - box.first[1],)) if twins else (name, (_Y, _X))

    def _load(self, twins: dict[str, str]) -> Iterator[Step]:
        for name, box in self._boxes.items():
            value = self._space.var(self._space.scop.arrays[name].type)
            kept = self._space.stack(value.type, self._height // _STRIPS)
            yield self._each_cell(
                [Load(conjuncts(box.holds_cell), 0, *self._element(name, twins), value), store(kept, _ROW, value)]
            )
            yield self._each_cell([load(kept, _ROW, value), store(self._tiles[name], self._cell(), value)])

    def _store(self, twins: dict[str, str]) -> Iterator[Step]:
        sides = zip((self._down, self._across), self._margins, (self._height, _WIDTH), strict=True)
        in_middle = all_of((place >= low) & (place < size - high) for place, (low, high), size in sides)
        for name, box in self._boxes.items():
            value = self._space.var(self._space.scop.arrays[name].type)
            copy: list[Step] = [
                load(self._tiles[name], self._cell(), value),
                Store((), 0, *self._element(name, twins), value),
            ]
            yield self._each_cell(when(in_middle & box.holds_cell, copy))

    def _sweeps(self, scanner: Scanner) -> Iterator[Step]:
        pending: list[Sweep] = []
        for sweep in self._stencil.sweeps:
            if any(_meet(sweep, earlier) or _meet(earlier, sweep) for earlier in pending):
                pending = []
                yield Barrier()
            pending.append(sweep)
            yield from self._sweep(sweep, scanner.guard([sweep.instance.points])[0])
        yield Barrier()

    def _sweep(self, sweep: Sweep, inside: Expr) -> Iterator[Step]:
        """A strip's neighbours are loaded first and without tests, so that its cells can share those loads."""
        early: list[Step] = []
        rest: list[Step] = []
        for access in accesses(sweep.instance.body):
            step = replace(access, guard=conjuncts(inside, *access.guard))
            if access in sweep.offsets:
                step = replace(step, array=self._tiles[access.array], subscripts=(self._cell(*sweep.offsets[access]),))
            if isinstance(step, Load) and access in sweep.offsets and access.array not in sweep.written:
                kept = self._space.stack(step.result.type, self._height // _STRIPS)
                early += [replace(step, guard=()), store(kept, _ROW, step.result)]
                step = load(kept, _ROW, step.result)
            rest.append(step)
        yield from map(self._each_cell, (early, rest))


def _meet(writer: Sweep, reader: Sweep) -> bool:
    """Whether one sweep reads another thread's cell of an array that the other writes."""
    return any(access.array in writer.written and any(offset) for access, offset in reader.offsets.items())
