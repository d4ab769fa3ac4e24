"""Overlapped tiling in time: several steps of a stencil in one launch, on tiles with halos in shared memory.

A block loads a tile, sweeps over it again and again, and stores the middle, which the missing
surroundings have not reached. Its neighbours still need the old values, so each array has a twin,
and launches go from the one to the other and back.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import reduce

from ...abi.chip import Chip
from ...scop.affine import host_index
from ...scop.dependences import union
from ...scop.effects import Effect, Load, Store, uses
from ...scop.expr import BYTES, Expr, all_of, ceil_div, conjuncts, dot, maximum, minimum, product, select
from ...scop.model import Scop
from ..analysis.arithmetic import arithmetic_seconds
from ..analysis.loop_bounds import Range
from ..analysis.stencil import Stencil, by_cells
from ..mapping.geometry import at_either_end, count_of, unflatten
from ..mapping.host_program import HostLoop
from ..mapping.storage import row_major
from ..plan.nodes import (
    BLOCK,
    THREAD,
    Barrier,
    If,
    Let,
    Loop,
    Pause,
    Step,
    for_range,
    load,
    rolled,
    store,
    unrolled,
    walk_steps,
    when,
)
from .strips import POINT, ROW, THREADS, Strips, Tile, largest_tile

_SHARED_BYTES = 60 << 10
_MOST_STEPS = {1: 64, 2: 8}
"""By the stencil's rank. In three dimensions, a tile that fits shared memory would be half margin."""
_FEWEST_STEPS = 6
_MOST_ACCESSES = 64
_FEWEST_CELLS, _MOST_CELLS = {1: 1 << 10, 2: 1 << 12}, 1 << 28
"""Below these, the tiles would be mostly margin. Above them, the twins would take too much memory."""
_SPARSEST = 8
"""Each step runs over all the cells that any step touches, so it needs to have this part of them."""
_LAUNCH_SECONDS = 1.5e-6
"""Of a short kernel in a graph, on an H100."""
_LAUNCH, _TIME = host_index(1), host_index(0)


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
        return all_of((p >= first) & (p <= last) for p, first, last in zip(POINT, self.first, self.last, strict=False))


@dataclass(frozen=True)
class TimeTiles:
    loop: HostLoop
    stencil: Stencil
    tile: Tile
    steps: int
    boxes: dict[str, _Box]
    """The cells that the loop touches, for each array that lives from one time step to the next."""
    swept: Expr
    """The cells of the first step or the last, whichever has more."""
    most_cells: int

    @property
    def pays(self) -> Expr:
        time, cells = self.loop.bounds, _around(self.boxes.values()).cells
        large = (cells >= _FEWEST_CELLS[self.stencil.rank]) & (cells <= self.most_cells)
        return time.guard & (time.extent > _FEWEST_STEPS) & large & (cells // _SPARSEST <= self.swept)

    def launches(self) -> list[Step]:
        """The loop's first step as scheduled, and the others spread over pairs of launches."""
        tiled = select(self.pays, self.loop.bounds.extent - 1, 0)
        return [*self.loop.as_scheduled(leave=tiled), _TimeTiler(self).launches(tiled)]


def as_time_tiles(loop: HostLoop, chip: Chip) -> TimeTiles | None:
    scop = loop.site.schedule.scop
    stencil = by_cells(loop.site.schedule, loop.node)
    if not stencil or stencil.rank not in _MOST_STEPS or sum(len(s.offsets) for s in stencil.sweeps) > _MOST_ACCESSES:
        return None
    arrays = [scop.arrays[name] for name in stencil.arrays]
    if any(a.contiguous_axis != a.scope + stencil.rank - 1 for a in arrays) or all(a.scope for a in arrays):
        return None
    room = min(_SHARED_BYTES, chip.shared_bytes - 1024)
    tile = largest_tile(stencil, room // sum(BYTES[array.type] for array in arrays))
    steps = tile.most_steps(stencil, _MOST_STEPS[stencil.rank], 0.75 if stencil.rank == 1 else 0.5) if tile.strip else 0
    if steps < 2:
        return None
    boxes = {name: _touched(scop, stencil, name) for name in stencil.arrays if not scop.arrays[name].scope}
    at_step, points = loop.site.scanner.knowing(_TIME), [sweep.instance.points for sweep in stencil.sweeps]
    swept = count_of(at_step.range(name.value, points)[0] for name in POINT[: stencil.rank])
    most_cells = _most_cells(
        scop, stencil, math.prod(tile.shape) / math.prod(tile.middle(stencil.margins(steps))), chip
    )
    return TimeTiles(loop, stencil, tile, steps, boxes, at_either_end(swept, [loop.bounds]), most_cells)


def _most_cells(scop: Scop, stencil: Stencil, redundancy: float, chip: Chip) -> int:
    """Where arithmetic bounds the sweeps, the margins have to cost less than the launches that tiles save."""
    statements = [sweep.instance.statement for sweep in stencil.sweeps]
    arithmetic = [arithmetic_seconds(each, chip) for each in statements]
    streams = ({(access.array, access.writes) for access in each.accesses} for each in statements)
    memory = (sum(BYTES[scop.arrays[name].type] for name, _ in each) / chip.bandwidth for each in streams)
    loss = redundancy * sum(arithmetic) - sum(map(max, arithmetic, memory))
    return min(int(len(statements) * _LAUNCH_SECONDS / loss), _MOST_CELLS) if loss > 0 else _MOST_CELLS


def _touched(scop: Scop, stencil: Stencil, name: str) -> _Box:
    statements = (sweep.instance.statement for sweep in stencil.sweeps)
    touched = union(a.relation.range() for statement in statements for a in statement.accesses_to(name))
    present = scop.from_isl.condition(touched)
    bounds = [scop.from_isl.bounds(touched, axis) for axis in range(stencil.rank)]
    return _Box(*(tuple(select(present, ends[k], -k) for ends in bounds) for k in range(2)))


def _around(boxes: Collection[_Box]) -> _Box:
    return _Box(
        tuple(reduce(minimum, ends) for ends in zip(*(box.first for box in boxes), strict=True)),
        tuple(reduce(maximum, ends) for ends in zip(*(box.last for box in boxes), strict=True)),
    )


class _TimeTiler:
    def __init__(self, tiles: TimeTiles) -> None:
        self._loop, self._stencil, self._tile, self._boxes = tiles.loop, tiles.stencil, tiles.tile, tiles.boxes
        self._space = space = tiles.loop.site.workspace(tiles.loop.node)
        wanted = space.settings.time_steps
        self._steps = self._tile.most_steps(self._stencil, wanted, 0.1) if wanted else tiles.steps
        self._margins = self._stencil.margins(self._steps)
        self._strips = Strips(space, self._stencil, self._tile)
        self._point = POINT[: self._stencil.rank]
        self._down = THREAD[0] // self._tile.width + ROW * (THREADS // self._tile.width)
        """In the copies, neighbouring threads have neighbouring cells."""

    @property
    def _copied_cell(self) -> Expr:
        return THREAD[0] + (ROW * THREADS + self._tile.padding)

    def launches(self, tiled: Expr) -> Loop:
        """For the loop's last `tiled` steps."""
        space, whole, count = self._space, _around(self._boxes.values()), ceil_div(tiled, 2 * self._steps) * 2
        twins = {
            name: space.lasting(space.type_of(name), select(tiled > 0, box.cells, 0))
            for name, box in self._boxes.items()
        }
        each, step, outward = ceil_div(tiled, count), space.index(), (_LAUNCH % 2).equals(0)
        sweeps = list(self._strips.one_step(self._loop.site.scanner.knowing(_TIME, *self._point)))
        # Without the time, the launches have the same arguments again and again, and can be replayed.
        if _TIME.value in uses(effect for effect in walk_steps(sweeps) if isinstance(effect, Effect)):
            sweeps.insert(0, Let(_TIME, self._loop.bounds.stop - tiled + _LAUNCH * each + step))
        middle = self._tile.middle(self._margins)
        tiles = [Range.up_to(space.index(), n) for n in map(ceil_div, whole.extents, middle)]
        corners = zip(self._strips.corner, whole.first, tiles, middle, self._margins, strict=True)
        body: list[Step] = [
            *self._strips.clear(self._boxes),
            *unflatten(BLOCK[0], tiles[::-1]),
            *(Let(name, first + tile.index * side - margin[0]) for name, first, tile, side, margin in corners),
            If(outward, tuple(self._load({})), tuple(self._load(twins))),
            Barrier(),
            *self._strips.take(),
            rolled(step, 0, minimum(tiled - _LAUNCH * each, each), sweeps),
            *self._strips.give_back(),
            Barrier(),
            If(outward, tuple(self._store(twins)), tuple(self._store({}))),
        ]
        shape = " x ".join(map(str, self._tile.shape))
        summary = f"{self._steps} time step{'s' * (self._steps > 1)} at once on large arrays, "
        summary += f"in tiles of {shape} in shared memory"
        kernel = space.kernel(self._loop.line, summary, body, [count_of(tiles)], THREADS, {"time_steps": self._steps})
        return for_range(_LAUNCH, 0, count, [If(outward, (Pause(),)), kernel])

    def _element(self, name: str, twins: dict[str, str]) -> tuple[str, tuple[Expr, ...]]:
        if not twins:
            return name, self._point
        box = self._boxes[name]
        return twins[name], (dot(map(operator.sub, self._point, box.first), row_major(box.extents)),)

    def _load(self, twins: dict[str, str]) -> Iterator[Step]:
        for name, box in self._boxes.items():
            value = self._space.var(self._space.type_of(name))
            kept = self._space.stack(value.type, self._tile.strip)
            fetch = Load(conjuncts(box.holds_cell), 0, *self._element(name, twins), value)
            yield self._strips.each_cell(self._down, [fetch, store(kept, ROW, value)])
            deposit = store(self._strips.shared[name], self._copied_cell, value)
            yield unrolled(ROW, self._tile.strip, [load(kept, ROW, value), deposit])

    def _store(self, twins: dict[str, str]) -> Iterator[Step]:
        sides = zip((self._down, THREAD[0] % self._tile.width), self._margins, self._tile.shape, strict=False)
        in_middle = all_of((place >= low) & (place < size - high) for place, (low, high), size in sides)
        for name, box in self._boxes.items():
            value = self._space.var(self._space.type_of(name))
            fetch = load(self._strips.shared[name], self._copied_cell, value)
            copy = fetch, Store((), 0, *self._element(name, twins), value)
            yield self._strips.each_cell(self._down, when(in_middle & box.holds_cell, copy))
