"""Wavefront tiling: a launch for each diagonal of tiles, and a barrier for each diagonal of a tile's points.

    for d: launch(for i: f(i, d - i))   ->   for D: launch(for I: load; (for d: (for i: f); barrier); store)

A thread has one line of the tile, along the band's last coordinate, and starts when its neighbours are a point ahead.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ...abi.chip import Chip
from ...abi.settings import Settings
from ...scop.effects import Effect, Load, Store, map_accesses
from ...scop.expr import Expr, const
from ..analysis.nesting import points_of
from ..analysis.wavefronts import Wavefront
from ..mapping.accumulators import WARP, cleared, gather_grid
from ..mapping.diagonals import Diagonals
from ..mapping.geometry import MOST_BLOCKS
from ..mapping.launch import Launch
from ..mapping.serial import Place, serial
from ..plan.nodes import BLOCK, THREAD, Barrier, Kernel, Step, when
from ..plan.straight_line import straightened
from .windows import Footprint, Window, footprints

_SIZES = {2: (64, 64), 3: (16, 16, 64), 4: (4, 4, 8, 32)}
_SMALLEST = 4
_THREADS, _MOST_THREADS = 256, 1024
"""Those that have no line of the tile help to copy it."""
_SHARED_BYTES = 46 << 10
_REDUCED_BLOCKS = 16
"""For each multiprocessor, in a launch that keeps a partial result for each block."""


def _sizes(rank: int, settings: Settings, wanted: Sequence[Footprint]) -> list[int]:
    """The settings' sizes or ours, with the longest side halved until the tile fits a block."""
    given = [*[settings.time_steps, None][: rank - 2], settings.cta_m, settings.cta_n]
    sizes = [chosen or usual for chosen, usual in zip(given, _SIZES[rank], strict=True)]
    while math.prod(sizes[:-1]) > _MOST_THREADS:
        sizes[sizes.index(max(sizes[:-1]))] //= 2
    while sum(each.shared_bytes(sizes) for each in wanted) > _SHARED_BYTES and max(sizes) > _SMALLEST:
        sizes[sizes.index(max(sizes))] //= 2
    return sizes


class WavefrontTiler:
    def __init__(self, launch: Launch, kernel: Wavefront) -> None:
        self._launch, space, body = launch, launch.space, launch.body
        outside = Place(space, launch.scanner, dict.fromkeys(body.shared))
        self._accumulators, place = outside.accumulating(body.parts, body.gathered)
        space.put_small_on_stack()
        self._present, inside = launch.scanner.knowing(*kernel.point).guard(points_of(body.parts))
        self._point = serial(body.parts, place.at(inside))
        self._effects = straightened(self._point) or []
        wanted = footprints(space.scop, self._effects, kernel.band, kernel.point)
        sizes = _sizes(kernel.rank, space.settings, wanted)
        while sum(each.shared_bytes(sizes) for each in wanted) > _SHARED_BYTES:
            wanted.remove(max(wanted, key=lambda each: each.shared_bytes(sizes)))
        self._diagonals, self._lines = Diagonals(launch, kernel, sizes), math.prod(sizes[:-1])
        self._threads = max(1 << (self._lines - 1).bit_length(), _THREADS if wanted else WARP)
        self._windows = {each: Window(space, each, sizes, self._diagonals.origin, self._threads) for each in wanted}

    def launches(self, chip: Chip) -> list[Step]:
        most = _REDUCED_BLOCKS * chip.multiprocessors if self._accumulators else MOST_BLOCKS[0]
        return self._diagonals.launches(most, lambda tiles: self._kernel(tiles, most))

    def _kernel(self, tiles: Expr, most: int) -> Kernel:
        space, threads, sizes = self._launch.space, self._threads, self._diagonals.sizes
        steps = self._diagonals.at_tile(BLOCK[0], self._one_tile())
        if self._accumulators:
            levels = const(threads.bit_length() - 1)
            steps = cleared(self._accumulators) + steps
            steps += gather_grid(self._accumulators, THREAD[0], levels, BLOCK[0], tiles, threads, most)
        summary = f"a wavefront of tiles of {' x '.join(map(str, sizes))} points"
        summary += " in shared memory" * bool(self._windows) + ", reduced across the grid" * bool(self._accumulators)
        choices = {"cta_m": sizes[-2], "cta_n": sizes[-1]} | ({"time_steps": sizes[0]} if len(sizes) > 2 else {})
        return space.kernel(self._launch.line, summary, steps, [tiles], threads, choices)

    def _one_tile(self) -> list[Step]:
        point = map_accesses(self._effects, self._redirect) if self._windows else self._point
        sweep = self._diagonals.sweep(
            THREAD[0], lambda on_line: when(THREAD[0] < self._lines, when(on_line & self._present, point))
        )
        if not self._windows:
            return sweep
        fetches, deposits = zip(*(window.fill() for window in self._windows.values()), strict=True)
        flushes = (step for window in self._windows.values() for step in window.flush())
        return [*fetches, *deposits, Barrier(), *sweep, *flushes]

    def _redirect(self, access: Load | Store) -> Iterator[Effect]:
        window = next((window for each, window in self._windows.items() if access in each.offsets), None)
        yield from window.redirect(access, self._diagonals.within) if window else [access]
