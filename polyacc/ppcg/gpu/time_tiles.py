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
from functools import partial, reduce

from ...abi.chip import Chip
from ...scop.affine import host_index
from ...scop.dependences import union
from ...scop.effects import Effect, Load, Store, uses
from ...scop.expr import BYTES, ZERO, Expr, all_of, ceil_div, conjuncts, dot, maximum, minimum, product, select
from ...scop.model import Scop
from ..analysis.arithmetic import arithmetic_seconds
from ..analysis.grids import SHORTEST_RING, Grids
from ..analysis.loop_bounds import Range
from ..analysis.stencil import Stencil, by_cells, is_stencil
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
from ..scheduling.declining import attempt, check, named
from ..scheduling.schedule import statements_in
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
    grids: Grids
    tile: Tile
    steps: int
    boxes: dict[str, _Box]
    """The cells that the loop touches, for each array that lives from one time step to the next."""
    swept: Expr
    """The cells of the first step or the last, whichever has more."""
    most_cells: int

    @property
    def periods(self) -> list[Expr | None]:
        return [next(iter(lengths), None) for lengths in self.grids.periods]

    @property
    def whole(self) -> _Box:
        """The cells that the middles of the tiles cover."""
        box = _around(self.boxes.values())
        return _Box(
            tuple(ZERO if period else first for first, period in zip(box.first, self.periods, strict=True)),
            tuple(period - 1 if period else last for last, period in zip(box.last, self.periods, strict=True)),
        )

    @property
    def _rings_hold(self) -> Expr:
        """Whether each axis wraps around at one length, beyond which the loop uses no cell."""
        if not any(self.periods):
            return self.grids.holds
        box, terms = _around([_touched(self.grids, name) for name in self.stencil.arrays]), [self.grids.holds]
        for axis, period in ((axis, period) for axis, period in enumerate(self.periods) if period):
            terms += (box.last[axis] < period, period >= max(self.tile.shape[axis], SHORTEST_RING))
            terms += (other.equals(period) for other in self.grids.periods[axis])
        return all_of(terms)

    @property
    def pays(self) -> Expr:
        time, cells = self.loop.bounds, self.whole.cells
        large = (cells >= _FEWEST_CELLS[self.stencil.rank]) & (cells <= self.most_cells)
        is_dense = cells // _SPARSEST <= self.swept
        return time.guard & (time.extent > _FEWEST_STEPS) & large & is_dense & self._rings_hold

    def launches(self) -> list[Step]:
        """The loop's first step as scheduled, and the others spread over pairs of launches."""
        tiled = select(self.pays, self.loop.bounds.extent - 1, 0)
        return [*self.loop.as_scheduled(leave=tiled), _TimeTiler(self).launches(tiled)]


def as_time_tiles(loop: HostLoop, chip: Chip) -> TimeTiles | None:
    scop, statement = loop.site.schedule.scop, statements_in([loop.node])[0]
    with attempt(statement.loops[0], "tiled in time", partial(is_stencil, scop, loop.node)):
        return _time_tiles(loop, *by_cells(loop.site.schedule, loop.node), chip)
    return None


def _time_tiles(loop: HostLoop, stencil: Stencil, grids: Grids, chip: Chip) -> TimeTiles:
    arrays = {name: grids.scop.arrays[name] for name in stencil.arrays}
    lasting, names = [name for name, array in arrays.items() if not array.scope], named(grids.scop, arrays)
    check(lasting, "no step reads what the step before has written")
    check(
        sum(len(sweep.offsets) for sweep in stencil.sweeps) <= _MOST_ACCESSES,
        f"a step has more than {_MOST_ACCESSES} accesses to {names}",
    )
    room = min(_SHARED_BYTES, chip.shared_bytes - 1024)
    tile = largest_tile(stencil, room // sum(BYTES[array.type] for array in arrays.values()))
    steps = tile.most_steps(stencil, _MOST_STEPS[stencil.rank], 0.75 if stencil.rank == 1 else 0.5) if tile.strip else 0
    remedy = ". Tiles of `float32` are larger" if any(BYTES[each.type] > 4 for each in arrays.values()) else ""
    check(steps > 1, f"two steps would use up half of a tile of {names} in shared memory{remedy}")
    boxes = {name: _touched(grids, name) for name in lasting}
    at_step, points = loop.site.scanner.knowing(_TIME), [sweep.instance.points for sweep in stencil.sweeps]
    swept = count_of(at_step.range(name.value, points)[0] for name in POINT[: stencil.rank])
    most_cells = _most_cells(
        grids.scop, stencil, math.prod(tile.shape) / math.prod(tile.middle(stencil.margins(steps))), chip
    )
    return TimeTiles(loop, stencil, grids, tile, steps, boxes, at_either_end(swept, [loop.bounds]), most_cells)


def _most_cells(scop: Scop, stencil: Stencil, redundancy: float, chip: Chip) -> int:
    """Where arithmetic bounds the sweeps, the margins have to cost less than the launches that tiles save."""
    statements = [sweep.instance.statement for sweep in stencil.sweeps]
    arithmetic = [arithmetic_seconds(each, chip) for each in statements]
    streams = ({(access.array, access.writes) for access in each.accesses} for each in statements)
    memory = (sum(BYTES[scop.arrays[name].type] for name, _ in each) / chip.bandwidth for each in streams)
    loss = redundancy * sum(arithmetic) - sum(map(max, arithmetic, memory))
    return min(int(len(statements) * _LAUNCH_SECONDS / loss), _MOST_CELLS) if loss > 0 else _MOST_CELLS


def _touched(grids: Grids, name: str) -> _Box:
    touched, from_isl = union(grids.touched[name]), grids.scop.from_isl
    present, bounds = from_isl.condition(touched), [from_isl.bounds(touched, axis) for axis in range(grids.rank)]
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
        self._grids, self._whole = tiles.grids.grids, tiles.whole
        self._types = {name: space.type_of(self._grids[name].array) for name in self._stencil.arrays}
        self._strips = Strips(space, self._stencil, self._tile, self._types, self._margins, tiles.periods)
        self._point = POINT[: self._stencil.rank]
        self._down = THREAD[0] // self._tile.width + ROW * (THREADS // self._tile.width)
        """In the copies, neighbouring threads have neighbouring cells."""

    @property
    def _copied_cell(self) -> Expr:
        return THREAD[0] + (ROW * THREADS + self._tile.padding)

    def launches(self, tiled: Expr) -> Loop:
        """For the loop's last `tiled` steps."""
        space, whole, count = self._space, self._whole, ceil_div(tiled, 2 * self._steps) * 2
        twins = {
            name: space.lasting(self._types[name], select(tiled > 0, box.cells, 0)) for name, box in self._boxes.items()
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
            return self._grids[name].element(self._point)
        box = self._boxes[name]
        return twins[name], (dot(map(operator.sub, self._point, box.first), row_major(box.extents)),)

    def _load(self, twins: dict[str, str]) -> Iterator[Step]:
        for name, box in self._boxes.items():
            value = self._space.var(self._types[name])
            kept = self._space.stack(value.type, self._tile.strip)
            fetch = Load(conjuncts(box.holds_cell), 0, *self._element(name, twins), value)
            yield self._strips.each_cell(self._down, [fetch, store(kept, ROW, value)])
            deposit = store(self._strips.shared[name], self._copied_cell, value)
            yield unrolled(ROW, self._tile.strip, [load(kept, ROW, value), deposit])

    def _store(self, twins: dict[str, str]) -> Iterator[Step]:
        for name, box in self._boxes.items():
            value = self._space.var(self._types[name])
            fetch = load(self._strips.shared[name], self._copied_cell, value)
            copy = fetch, Store((), 0, *self._element(name, twins), value)
            yield self._strips.each_cell(self._down, when(self._strips.is_own(self._down) & box.holds_cell, copy))
