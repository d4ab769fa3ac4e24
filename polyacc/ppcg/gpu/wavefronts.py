"""A launch for each diagonal of tiles, a block for each tile, and a barrier for each diagonal of its points.

    for d: launch(for i: f(i, d - i))   ->   for D: launch(for I: load; (for d: (for i: f); barrier); store)

A thread has one line of the tile, along the band's last coordinate, and starts when its neighbours are a point ahead.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import islpy as isl

from ...scop.affine import both
from ...scop.effects import Effect, Load, Store, map_accesses
from ...scop.expr import ONE, ZERO, Expr, all_of, const, index, minimum, total
from ..accumulators import WARP, gather_grid
from ..chip import Chip
from ..freedom import is_fixed
from ..geometry import MOST_BLOCKS, count_of, unflatten
from ..launch import Launch
from ..nesting import points_of
from ..plan import BLOCK, THREAD, Barrier, Kernel, Let, Loop, Step, when
from ..scan import project
from ..serial import Place, serial
from ..settings import Settings
from ..straight import straightened
from ..wavefronts import Wavefront
from .windows import Footprint, Window, footprints

_SIZES = {2: (64, 64), 3: (16, 16, 64), 4: (4, 4, 8, 32)}
_SMALLEST = 4
_THREADS, _MOST_THREADS = 256, 1024
"""Those that have no line of the tile help to copy it."""
_SHARED_BYTES = 46 << 10
_RESIDENT_BLOCKS = 16


def map_to_wavefront(launch: Launch, chip: Chip) -> list[Step] | None:
    """None unless the scheduler has left the order of the points to us."""
    kernel = launch.body.kernel
    return _WavefrontTiler(launch, kernel, chip).launches() if isinstance(kernel, Wavefront) else None


def _sizes(rank: int, settings: Settings, wanted: Sequence[Footprint]) -> list[int]:
    """The settings' sizes or ours, with the longest side halved until the tile fits a block."""
    given = [*[settings.time_steps, None][: rank - 2], settings.cta_m, settings.cta_n]
    sizes = [chosen or usual for chosen, usual in zip(given, _SIZES[rank], strict=True)]
    while math.prod(sizes[:-1]) > _MOST_THREADS:
        sizes[sizes.index(max(sizes[:-1]))] //= 2
    while sum(each.shared_bytes(sizes) for each in wanted) > _SHARED_BYTES and max(sizes) > _SMALLEST:
        sizes[sizes.index(max(sizes))] //= 2
    return sizes


class _WavefrontTiler:
    def __init__(self, launch: Launch, kernel: Wavefront, chip: Chip) -> None:
        self._launch, self._space, self._band, body = launch, launch.space, kernel.band, launch.body
        self._resident = _RESIDENT_BLOCKS * chip.multiprocessors
        self._indices, self._tile, self._within = (
            [index(f"{letter}{k}") for k in range(kernel.rank)] for letter in "ptu"
        )
        self._wave = index(f"h{kernel.band.depth}")
        reductions = {original: r for member in launch.members for original, r in member.reductions.items()}
        fixed = [r for r in body.shared if all(is_fixed(update, set(body.time)) for update in reductions[r].updates)]
        self._accumulators, place = Place(self._space, launch.scanner, dict.fromkeys(body.shared)).accumulating(
            body.parts, fixed
        )
        for name in filter(self._space.fits_stack, self._space.private):
            self._space.put_on_stack(name)
        self._present, inside = launch.scanner.knowing(*self._indices).guard(points_of(body.parts))
        self._point: Sequence[Step] = serial(body.parts, place.at(inside))
        self._effects = straightened(self._point) or []
        wanted = footprints(self._space.scop, self._effects, self._band, self._indices)
        self._sizes = _sizes(kernel.rank, self._space.settings, wanted)
        while sum(each.shared_bytes(self._sizes) for each in wanted) > _SHARED_BYTES:
            wanted.remove(max(wanted, key=lambda each: each.shared_bytes(self._sizes)))
        self._lines = math.prod(self._sizes[:-1])
        self._threads = max(1 << (self._lines - 1).bit_length(), _THREADS if wanted else WARP)
        self._origin = [tile * size for tile, size in zip(self._tile, self._sizes, strict=True)]
        self._windows = {each: Window(self._space, each, self._sizes, self._origin, self._threads) for each in wanted}

    def _occupied(self) -> isl.Set:
        """The tiles that have points, and perhaps a few that border on those."""
        scanner, names = self._launch.scanner, [tile.value for tile in self._tile]
        sides = zip(self._band.coordinates([name.value for name in self._indices]), names, self._sizes, strict=True)
        box = both(*(f"0 <= {value} - {size}*{tile} < {size}" for value, tile, size in sides))
        points = scanner.knowing(*self._indices).visible(points_of(self._launch.body.parts))
        return project(
            scanner.affine.where(box).intersect(points.remove_divs()), {*scanner.names, *names}
        ).remove_divs()

    def launches(self) -> list[Step]:
        scanner, occupied = self._launch.scanner, self._occupied()
        numbered = occupied.intersect(scanner.affine.where(f"{self._wave} = {' + '.join(map(str, self._tile))}"))

        def seen(*names: Expr) -> list[isl.Set]:
            return [project(numbered, scanner.knowing(*names).names).remove_divs()]

        waves, inside = scanner.range(self._wave.value, seen(self._wave))
        axes = [inside.range(tile.value, seen(self._wave, tile))[0] for tile in reversed(self._tile[:-1])]
        first, count = index(f"h{self._band.depth + 1}"), count_of(axes)
        most = self._resident if self._accumulators else MOST_BLOCKS[0]
        tile = [
            *unflatten(first + BLOCK[0], axes),
            Let(self._tile[-1], self._wave - total(self._tile[:-1])),
            *when(scanner.knowing(*self._tile).guard([occupied])[0], self._one_tile()),
        ]
        # A loop over tiles inside the kernel would cost registers, so the host covers what one grid cannot.
        diagonal = Loop(first, ZERO, count, (self._kernel(tile, minimum(count - first, most)),), const(most))
        any_tiles = all_of(axis.guard & (axis.extent > 0) for axis in axes)
        return when(waves.guard, [Loop(self._wave, waves.start, waves.stop, tuple(when(any_tiles, [diagonal])))])

    def _kernel(self, steps: list[Step], grid: Expr) -> Kernel:
        space, threads, sizes = self._space, self._threads, self._sizes
        if self._accumulators:
            levels = const(threads.bit_length() - 1)
            steps = [step for accumulator in self._accumulators for step in accumulator.clear()] + steps
            steps += gather_grid(self._accumulators, THREAD[0], levels, BLOCK[0], grid, threads, self._resident)
        summary = f"a wavefront of tiles of {' x '.join(map(str, sizes))} points"
        summary += " in shared memory" * bool(self._windows) + ", reduced across the grid" * bool(self._accumulators)
        choices = {"cta_m": sizes[-2], "cta_n": sizes[-1]} | ({"time_steps": sizes[0]} if len(sizes) > 2 else {})
        shapes = (grid, ONE, ONE), (const(threads), ONE, ONE)
        body = space.finish(steps)
        return Kernel(space.name, self._launch.line, summary, *shapes, threads, space.memories, body, choices=choices)

    def _one_tile(self) -> list[Step]:
        step, line, (*across, along) = self._space.index(), THREAD[0], self._within
        steps: list[Step] = []
        for name, size in zip(across[::-1], self._sizes[-2::-1], strict=True):
            steps.append(Let(name, line % size))
            line //= size
        coordinates = [origin + within for origin, within in zip(self._origin, self._within, strict=True)]
        bind = [Let(along, step - total(across))] + [
            Let(name, total(value * slope for value, slope in zip(coordinates, row, strict=True)))
            for name, row in zip(self._indices, self._band.inverse, strict=True)
        ]
        active = (along >= 0) & (along < self._sizes[-1]) & self._present
        point = map_accesses(self._effects, self._redirect) if self._windows else self._point
        turn = when(THREAD[0] < self._lines, [*bind, *when(active, point)])
        diagonals = const(sum(self._sizes) - len(self._sizes) + 1)
        sweep = Loop(step, ZERO, diagonals, (*turn, Barrier()), hint="rolled")
        if not self._windows:
            return [*steps, sweep]
        fetches, deposits = zip(*(window.fill() for window in self._windows.values()), strict=True)
        flushes = (step for window in self._windows.values() for step in window.flush())
        return [*fetches, *deposits, Barrier(), *steps, sweep, *flushes]

    def _redirect(self, access: Load | Store) -> Iterator[Effect]:
        window = next((window for each, window in self._windows.items() if access in each.offsets), None)
        yield from window.redirect(access, self._within) if window else [access]
