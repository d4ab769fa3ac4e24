"""Several time steps of a stencil in one launch, on overlapping tiles in shared memory.

A block loads a tile, sweeps over it again and again, and stores the middle, which the missing
surroundings have not reached. Its neighbours still need the old values, so each array has a twin,
and launches go from the one to the other and back.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from ...scop.dependences import union
from ...scop.effects import Effect, Load, Store, accesses, uses
from ...scop.expr import (
    BYTES,
    ONE,
    TRUE,
    ZERO,
    Expr,
    all_of,
    ceil_div,
    conjuncts,
    const,
    index,
    maximum,
    minimum,
    product,
    select,
    total,
)
from ...scop.model import Scop
from ..geometry import count_of, unflatten
from ..launch import HostLoop
from ..plan import BLOCK, THREAD, Barrier, If, Kernel, Let, Loop, Memory, Step, load, store, unrolled, walk_steps, when
from ..scan import Range, Scanner
from ..stencil import Margins, Offset, Stencil, Sweep, as_stencil
from ..storage import row_major

_THREADS, _WIDTH, _STRIP = 256, 64, 5
"""A strip of a line has an odd length, so that neighbouring threads use different banks."""
_SHARED_BYTES = 46 << 10
_MOST_STEPS = {1: 64, 2: 8}
"""By the stencil's rank. In three dimensions, a tile that fits shared memory would be half margin."""
_FEWEST_STEPS = 6
_MOST_ACCESSES = 64
_FEWEST_CELLS, _MOST_CELLS = {1: 1 << 10, 2: 1 << 12}, 1 << 28
"""Below these, the tiles would be mostly margin. Above them, the twins would take too much memory."""
_ROW, _LAUNCH, _TIME = map(index, ("s0", "h1", "h0"))
_POINT = (index("p0"), index("p1"))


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
        return all_of((p >= first) & (p <= last) for p, first, last in zip(_POINT, self.first, self.last, strict=False))


@dataclass(frozen=True)
class _Tile:
    """Each thread has a strip along the first axis, so that it can reuse what it loads."""

    shape: tuple[int, ...]
    padding: int
    """The cells before and after it in shared memory, which those at its edges read."""

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def strip(self) -> int:
        return math.prod(self.shape) // _THREADS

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


@dataclass(frozen=True)
class TimeTiles:
    loop: HostLoop
    stencil: Stencil
    tile: _Tile
    steps: int
    boxes: dict[str, _Box]
    """The cells that the loop touches, for each array that lives from one time step to the next."""

    @property
    def pays(self) -> Expr:
        time, cells = self.loop.bounds, _around(self.boxes.values()).cells
        large = (cells >= _FEWEST_CELLS[self.stencil.rank]) & (cells <= _MOST_CELLS)
        return time.guard & (time.extent > _FEWEST_STEPS) & large

    def launches(self) -> list[Step]:
        """The loop's first step as scheduled, and the others spread over pairs of launches."""
        tiled = select(self.pays, self.loop.bounds.extent - 1, ZERO)
        return [*self.loop.as_scheduled(leave=tiled), _TimeTiler(self).launches(tiled)]


def as_time_tiles(loop: HostLoop) -> TimeTiles | None:
    scop = loop.schedule.scop
    stencil = as_stencil(loop.schedule, loop.node)
    if not stencil or stencil.rank not in _MOST_STEPS or sum(len(s.offsets) for s in stencil.sweeps) > _MOST_ACCESSES:
        return None
    arrays = [scop.arrays[name] for name in stencil.arrays]
    if any(a.contiguous_axis != a.scope + stencil.rank - 1 for a in arrays) or all(a.scope for a in arrays):
        return None
    tile = _tile(stencil, _SHARED_BYTES // sum(BYTES[array.type] for array in arrays))
    steps = tile.most_steps(stencil, _MOST_STEPS[stencil.rank], 0.75 if stencil.rank == 1 else 0.5) if tile.strip else 0
    if steps < 2:
        return None
    boxes = {name: _touched(scop, stencil, name) for name in stencil.arrays if not scop.arrays[name].scope}
    return TimeTiles(loop, stencil, tile, steps, boxes)


def _tile(stencil: Stencil, room: int) -> _Tile:
    """The largest that is of use, in `room` cells."""
    width = _WIDTH if stencil.rank == 2 else 1
    padding = max(abs(_flat(offset, width)) for sweep in stencil.sweeps for offset in sweep.offsets.values())
    strip = max((room - 2 * padding) // _THREADS, 0)
    if stencil.rank == 1:
        return _Tile((min(strip, _STRIP) * _THREADS,), padding)
    return _Tile((min(strip * _THREADS // width, width), width), padding)


def _flat(offset: Offset, width: int) -> int:
    return offset[0] * width + sum(offset[1:])


def _touched(scop: Scop, stencil: Stencil, name: str) -> _Box:
    statements = (sweep.instance.statement for sweep in stencil.sweeps)
    touched = union(a.relation.range() for statement in statements for a in statement.accesses if a.array == name)
    present = scop.from_isl.condition(touched)
    bounds = [scop.from_isl.bounds(touched, axis) for axis in range(stencil.rank)]
    return _Box(*(tuple(select(present, ends[k], const(-k)) for ends in bounds) for k in range(2)))


def _around(boxes: Collection[_Box]) -> _Box:
    return _Box(
        tuple(reduce(minimum, ends) for ends in zip(*(box.first for box in boxes), strict=True)),
        tuple(reduce(maximum, ends) for ends in zip(*(box.last for box in boxes), strict=True)),
    )


class _TimeTiler:
    def __init__(self, tiles: TimeTiles) -> None:
        self._loop, self._stencil, self._tile, self._boxes = tiles.loop, tiles.stencil, tiles.tile, tiles.boxes
        self._space = space = tiles.loop.workspace()
        wanted = space.settings.time_steps
        self._steps = self._tile.most_steps(self._stencil, wanted, 0.1) if wanted else tiles.steps
        self._margins = self._stencil.margins(self._steps)
        self._shared = {
            name: space.shared(space.scop.arrays[name].type, self._tile.size) for name in self._stencil.arrays
        }
        self._point = _POINT[: self._stencil.rank]
        self._corner = [space.index() for _ in self._point]
        row, column = THREAD[0] // self._tile.width, THREAD[0] % self._tile.width
        self._in_strip = (row * self._tile.strip + _ROW, column)[: self._stencil.rank]
        self._coalesced = (row + _ROW * (_THREADS // self._tile.width), column)[: self._stencil.rank]

    def _cell(self, offset: Offset) -> Expr:
        """A neighbour of the thread's current cell, as the top of its strip plus what will be a constant."""
        tile = self._tile
        top = THREAD[0] // tile.width * (tile.strip * tile.width) + THREAD[0] % tile.width
        return top + (_ROW * tile.width + (_flat(offset, tile.width) + tile.padding))

    @property
    def _copied_cell(self) -> Expr:
        return THREAD[0] + (_ROW * _THREADS + self._tile.padding)

    def launches(self, tiled: Expr) -> Loop:
        """For the loop's last `tiled` steps."""
        space, whole, count = self._space, _around(self._boxes.values()), ceil_div(tiled, 2 * self._steps) * 2
        twins = {
            name: space.lasting(Memory("global", space.scop.arrays[name].type, select(tiled > 0, box.cells, ZERO)))
            for name, box in self._boxes.items()
        }
        each, step, outward = ceil_div(tiled, count), space.index(), (_LAUNCH % 2).equals(0)
        sweeps = list(self._sweeps(self._loop.scanner.knowing(_TIME, *self._point)))
        # Without the time, the launches have the same arguments again and again, and can be replayed.
        if _TIME.value in uses(effect for effect in walk_steps(sweeps) if isinstance(effect, Effect)):
            sweeps.insert(0, Let(_TIME, self._loop.bounds.stop - tiled + _LAUNCH * each + step))
        middle = self._tile.middle(self._margins)
        tiles = [Range(space.index(), TRUE, ZERO, n, None) for n in map(ceil_div, whole.extents, middle)]
        corners = zip(self._corner, whole.first, tiles, middle, self._margins, strict=True)
        body: list[Step] = [
            *self._clear(),
            *unflatten(BLOCK[0], tiles[::-1]),
            *(Let(name, first + tile.index * side - margin[0]) for name, first, tile, side, margin in corners),
            If(outward, tuple(self._load({})), tuple(self._load(twins))),
            Barrier(),
            Loop(step, ZERO, minimum(tiled - _LAUNCH * each, each), tuple(sweeps), hint="rolled"),
            If(outward, tuple(self._store(twins)), tuple(self._store({}))),
        ]
        shape = " x ".join(map(str, self._tile.shape))
        summary = f"{self._steps} time step{'s' * (self._steps > 1)} at once on large arrays, "
        summary += f"in tiles of {shape} in shared memory"
        shapes = (count_of(tiles), ONE, ONE), (const(_THREADS), ONE, ONE)
        steps, choices = space.finish(body), {"time_steps": self._steps}
        kernel = Kernel(space.name, self._loop.line, summary, *shapes, _THREADS, space.memories, steps, choices=choices)
        return Loop(_LAUNCH, ZERO, count, (kernel,))

    def _each_cell(self, place: Sequence[Expr], steps: Sequence[Step]) -> Step:
        bind = (Let(name, corner + at) for name, corner, at in zip(self._point, self._corner, place, strict=True))
        return unrolled(_ROW, self._tile.strip, [*bind, *steps])

    def _clear(self) -> list[Step]:
        """The margins compute with whatever lies around the tile, which has at least to be initialised."""
        position = self._space.index()
        zeros = (store(name, position, const(0, self._space.memories[name].type)) for name in self._shared.values())
        return [Loop(position, THREAD[0], const(self._tile.size), tuple(zeros), const(_THREADS)), Barrier()]

    def _element(self, name: str, twins: dict[str, str]) -> tuple[str, tuple[Expr, ...]]:
        box = self._boxes[name]
        sides = zip(self._point, box.first, row_major(box.extents), strict=True)
        return (
            (twins[name], (total((p - first) * stride for p, first, stride in sides),))
            if twins
            else (name, self._point)
        )

    def _load(self, twins: dict[str, str]) -> Iterator[Step]:
        for name, box in self._boxes.items():
            value = self._space.var(self._space.scop.arrays[name].type)
            kept = self._space.stack(value.type, self._tile.strip)
            fetch = Load(conjuncts(box.holds_cell), 0, *self._element(name, twins), value)
            yield self._each_cell(self._coalesced, [fetch, store(kept, _ROW, value)])
            yield unrolled(
                _ROW, self._tile.strip, [load(kept, _ROW, value), store(self._shared[name], self._copied_cell, value)]
            )

    def _store(self, twins: dict[str, str]) -> Iterator[Step]:
        sides = zip(self._coalesced, self._margins, self._tile.shape, strict=True)
        in_middle = all_of((place >= low) & (place < size - high) for place, (low, high), size in sides)
        for name, box in self._boxes.items():
            value = self._space.var(self._space.scop.arrays[name].type)
            copy: list[Step] = [
                load(self._shared[name], self._copied_cell, value),
                Store((), 0, *self._element(name, twins), value),
            ]
            yield self._each_cell(self._coalesced, when(in_middle & box.holds_cell, copy))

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
                step = replace(step, array=self._shared[access.array], subscripts=(self._cell(sweep.offsets[access]),))
            if isinstance(step, Load) and access in sweep.offsets and access.array not in sweep.written:
                kept = self._space.stack(step.result.type, self._tile.strip)
                early += [replace(step, guard=()), store(kept, _ROW, step.result)]
                step = load(kept, _ROW, step.result)
            rest.append(step)
        yield from (self._each_cell(self._in_strip, steps) for steps in (early, rest))


def _meet(writer: Sweep, reader: Sweep) -> bool:
    """Whether one sweep reads another thread's cell of an array that the other writes."""
    return any(access.array in writer.written and any(offset) for access, offset in reader.offsets.items())
