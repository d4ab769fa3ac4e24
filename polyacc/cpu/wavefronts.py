"""Wavefront tiling: a launch for each diagonal of tiles, whose points then run along the rows.

    for d: launch(for i: f(i, d - i))   ->   for D: launch(for I: for i in tile: for j in tile: f(i, j))

Where each point would wait for the arithmetic of the one before it, a few rows run together, along their diagonals.
The long reductions of a dynamic program mostly need only earlier tiles. That bulk is done first, in vectors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ..ppcg.analysis.loop_bounds import Scanner
from ..ppcg.analysis.nesting import Nest, Part, instances, points_of
from ..ppcg.analysis.wavefronts import Split, Wavefront, bulk_tile, long_nests, split
from ..ppcg.mapping.accumulators import Accumulator, cleared
from ..ppcg.mapping.diagonals import Diagonals
from ..ppcg.mapping.launch import Launch
from ..ppcg.mapping.serial import Place, run, serial
from ..ppcg.plan.nodes import If, Let, Step, load, rolled, when
from ..scop.effects import operands
from ..scop.expr import FLOATS, TRUE, Expr, any_of, const, dot, index, minimum, postorder, power_of_two
from ..scop.floats import float_product, volume
from .accumulators import LaneAccumulator, TaskReductions, watching_overflows
from .loops import Loops, scan
from .processor import Processor
from .tasks import MOST_TASKS, TASK, Limits, cost_of, place_private
from .vectorize import never_unrolled

_SIZES = {2: (64, 512), 3: (16, 16, 256), 4: (4, 8, 16, 256)}
"""By the rank of the band."""
_OVERLAPPED_ROWS = 16
_ROWS_PER_CORE = 8
"""Of tiles, between two pauses for signals."""
_SLOW = 2
"""Floating-point operations. A shorter chain costs less than the strides of a diagonal."""
_DIAGONAL = index("z0")


def _is_slow(launch: Launch) -> bool:
    effects = (effect for member in launch.members for effect in member.body)
    nodes = postorder(operands(effects), lambda node: bool(node.free))
    return sum(node.type in FLOATS and bool(node.args and node.free) for node in nodes) >= _SLOW


class WavefrontTiler:
    def __init__(self, launch: Launch, kernel: Wavefront, processor: Processor) -> None:
        self._launch, self._space, self._kernel = launch, launch.space, kernel
        self._loops, self._totals = Loops(launch, processor), TaskReductions(launch, processor)
        self._point = kernel.point
        self._slopes = [sum(column) for column in zip(*kernel.band.rows, strict=True)]
        """Of a function that every dependence increases."""
        self._overlaps = not kernel.has_bulk and self._slopes[-1] == 1 and _is_slow(launch)
        self._sizes = self._tile_sizes()
        self._diagonals = Diagonals(launch, kernel, self._sizes, _ROWS_PER_CORE * processor.cores)
        tile = kernel.in_tile(launch.scanner.affine, self._sizes)
        self._points = [points.intersect(tile) for points in launch.points]
        self._in_tile = launch.scanner.knowing(*kernel.tile)

    def _tile_sizes(self) -> list[int]:
        settings = self._space.settings
        if self._kernel.has_bulk:
            return bulk_tile(settings)
        *outer, rows, columns = _SIZES[self._kernel.rank]
        outer[:1] = [settings.time_steps or steps for steps in outer[:1]]
        return [*outer, settings.cta_m or (_OVERLAPPED_ROWS if self._overlaps else rows), settings.cta_n or columns]

    def launches(self) -> list[Step]:
        place_private(self._space)
        return self._diagonals.launches(MOST_TASKS, self._one_diagonal)

    def _one_diagonal(self, tiles: Expr) -> Step:
        launch, sizes, number = self._launch, self._sizes, self._space.index()
        steps = self._with_bulk() if self._kernel.has_bulk else self._each_point(self._one_point)
        each = cost_of(launch, launch.body.parts, self._diagonals.in_tile)
        work = float_product([volume([tiles, const(4 * math.prod(sizes))]), each])
        tasks = minimum(tiles, power_of_two(self._totals.doublings(work)))
        body = rolled(number, TASK, tiles, self._diagonals.at_tile(number, steps), tasks)
        summary = [f"a wavefront of tiles of {' x '.join(map(str, sizes))} points", *self._loops.remarks]
        summary += ["rows overlapped"] * self._overlaps + ["the bulk of the reductions first"] * self._kernel.has_bulk
        choices = dict(zip(("cta_n", "cta_m", "time_steps"), [*sizes[:-3:-1], *sizes[:-2][:1]], strict=False))
        return If(TRUE, tuple(self._totals.kernels(summary, tasks, [body], choices)))

    def _one_point(self, place: Place) -> list[Step]:
        return serial(self._launch.body.parts, place)

    def _each_point(self, build: Callable[[Place], list[Step]]) -> list[Step]:
        """In the order of the source, or else along the diagonals of the two innermost loops."""
        (*outer, row, column), affine, points = self._point, self._in_tile.affine, self._points
        others = dot(self._point[:-1], self._slopes)
        on_diagonal = affine.satisfying(_DIAGONAL.equals(others + column))
        if self._overlaps:
            points = [each.intersect(on_diagonal) for each in points]

        def at_point(scanner: Scanner) -> list[Step]:
            scanner = scanner.knowing(column, given=on_diagonal) if self._overlaps else scanner
            # The innermost loop runs between two points, so what holds for all the statements needs no test.
            guard, inside = scanner.knowing(given=scanner.visible(points).remove_divs().simple_hull()).guard(points)
            steps = when(guard, build(self._totals.place.at(inside)))
            return [Let(column, _DIAGONAL - others), *steps] if self._overlaps else steps

        return scan([*outer, _DIAGONAL, row] if self._overlaps else self._point, points, self._in_tile, at_point)

    def _with_bulk(self) -> list[Step]:
        launch, inside, (rows, columns) = self._launch, self._diagonals.in_tile, self._sizes
        coordinates = [dot(self._point, row) for row in self._kernel.band.rows]
        row, column = (value - origin for value, origin in zip(coordinates, self._diagonals.origin, strict=True))
        slot, place = row * columns + column, self._totals.place.at(inside.guard(launch.points)[1])
        bulk: list[Step] = []
        rest: dict[Part, list[Step]] = {}
        for nest in long_nests(launch.body, launch.scanner.affine):
            accumulators, apart = place.accumulating([nest], nest.reductions, LaneAccumulator)
            flags, watched, apart = watching_overflows(nest, apart)
            pieces = split(self._kernel, watched, inside, self._sizes)
            kept = {a: a.memories(self._space.shared, rows * columns) for a in accumulators + flags}
            bulk += self._bulk(pieces, kept, slot, apart)
            rest[nest] = [step for a, memories in kept.items() for step in (*a.clear(), *a.absorb(memories, slot))]
            rest[nest] += [
                *never_unrolled(serial(pieces.near, apart)),
                *self._committed(nest, accumulators, flags, place),
            ]
        point = [step for part in launch.body.parts for step in rest.get(part) or serial([part], place)]
        return [*bulk, *self._each_point(lambda _: point)]

    def _committed(
        self, nest: Nest, accumulators: Sequence[Accumulator], flags: Sequence[Accumulator], place: Place
    ) -> list[Step]:
        """After an overflow the point runs its loop again, in order. A trap would cost a copy of the table."""
        commits = [step for accumulator in accumulators for step in accumulator.commit()]
        if not flags:
            return commits
        noted = {flag.cells[0]: self._space.var(flag.reduction.updates[0].value.type) for flag in flags}
        again = If(any_of(value < 0 for value in noted.values()), never_unrolled(serial([nest], place)), tuple(commits))
        return [*(load(cell, 0, value) for cell, value in noted.items()), again]

    def _bulk(self, pieces: Split, kept: dict[Accumulator, list[str]], slot: Expr, apart: Place) -> list[Step]:
        """The partial results of all the points of a tile."""
        *outer, column = self._point
        body = cleared(kept)
        body += self._bulk_loop(pieces.bulk, apart) if pieces.bulk.parts else []
        body += [step for accumulator, memories in kept.items() for step in accumulator.save(memories, slot)]
        cells = {cell for accumulator in kept for cell in accumulator.cells}

        def one_row(scanner: Scanner) -> list[Step]:
            bounds, inside = scanner.range(column.value, self._points)
            steps = when(inside.guard(self._points)[0], body)
            patterns, limits = self._loops.patterns, Limits(bounds.start, bounds.stop)
            width = min(4 * patterns.lanes([pieces.nest]), self._sizes[1]) * patterns.streams(pieces.nest, column.value)
            vectors = self._loops.in_lanes(column, limits, width, steps, cells)
            return when(bounds.guard, vectors or [rolled(column, limits.start, limits.stop, steps)])

        return scan(outer, self._points, self._in_tile, one_row)

    def _bulk_loop(self, bulk: Nest, place: Place) -> list[Step]:
        """Over the iterations of the whole tile, so that its points keep in step. Only those at the ends need tests."""
        present = place.scanner.context.intersect(place.scanner.visible(self._points))
        bounds = self._in_tile.range(bulk.name, [points.intersect(present) for points in points_of([bulk])])[0]
        inside, body = place.at(place.scanner.knowing(bounds.index)), list[Step]()
        for member in instances([bulk]):
            lacking = present.subtract(inside.scanner.visible([member.points]))
            some_lack = self._in_tile.knowing(bounds.index).guard([lacking])[0]
            body.append(If(some_lack, tuple(serial([member], inside)), tuple(run(member, inside))))
        return bounds.loop(body)
