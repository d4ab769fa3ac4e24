"""A wavefront whose points have long reductions, such as the best split of an interval.

    for D: launch(each tile, in order)   ->   for D: launch(the bulk, as a product); launch(the rest, in order)

The bulk needs only earlier diagonals, so all the points of a tile take it at once, in slices, and share its
operands in the cache. A team of lanes then finishes each point from those partial results.
"""

from __future__ import annotations

from ...abi.chip import Chip
from ...scop.affine import host_index
from ...scop.expr import Expr, ceil_div, const, minimum, select
from ..analysis.nesting import Nest, instances
from ..analysis.wavefronts import Split, Wavefront, bulk_tile, long_nests, split
from ..mapping.accumulators import Accumulator, cleared
from ..mapping.diagonals import Diagonals
from ..mapping.launch import Launch
from ..mapping.serial import Place, serial
from ..plan.nodes import BLOCK, THREAD, Barrier, If, Step, for_range, when

_LEVELS = 3
"""A team has 2 ** 3 lanes."""
_MOST_SLICES = 32
_POINTS = 2048
"""That a multiprocessor has under way in the bulk."""
_PHASE = host_index(98)


class BulkTiler:
    def __init__(self, launch: Launch, kernel: Wavefront, chip: Chip) -> None:
        sizes, nests = bulk_tile(launch.space.settings), long_nests(launch.body, launch.scanner.affine)
        self._launch, self._space, self._diagonals = launch, launch.space, Diagonals(launch, kernel, sizes)
        self._points, self._threads = sizes[0] * sizes[1], sizes[0] << _LEVELS
        self._most = max(_POINTS * chip.multiprocessors // self._points, 1)
        """Of tiles times slices."""
        self._present, scanner = self._diagonals.in_tile.guard(launch.points)
        self._place = Place(self._space, scanner)
        self._splits = {nest: split(kernel, nest, self._diagonals.in_tile, sizes) for nest in nests}
        self._places: dict[Nest, Place] = {}
        self._partials: dict[Nest, dict[Accumulator, list[str]]] = {}
        for nest in nests:
            accumulators, self._places[nest] = self._place.accumulating([nest], nest.reductions)
            self._partials[nest] = {
                each: each.global_memories(const(self._most * self._points)) for each in accumulators
            }

    def launches(self) -> list[Step]:
        self._space.put_small_on_stack()
        return self._diagonals.launches(self._most, self._both_phases)

    def _both_phases(self, tiles: Expr) -> Step:
        space, diagonals, first = self._space, self._diagonals, _PHASE.equals(0)
        slices, blocks = minimum(const(self._most) // tiles, _MOST_SLICES), self._points // self._threads
        share = BLOCK[0] // blocks % self._most  # the remainder shows that offsets stay small
        tile, point = BLOCK[0] % self._most, BLOCK[0] % blocks * self._threads + THREAD[0]
        bulk = [step for each in self._splits.values() for step in self._bulk(each, share, slices)]
        bulk = [*diagonals.bind(point, 2), *diagonals.bind_point(), *when(self._present, bulk)]
        rest = diagonals.sweep(THREAD[0] // (1 << _LEVELS), lambda on_line: self._finish(on_line, tile, slices))
        body = If(first, tuple(diagonals.at_tile(share // slices, bulk)), tuple(diagonals.at_tile(tile, rest)))
        rows, columns = diagonals.sizes
        summary = f"a wavefront of tiles of {rows} x {columns} points, each after the bulk of its reductions"
        grid, choices = [select(first, tiles * slices * blocks, tiles)], {"cta_m": rows, "cta_n": columns}
        kernel = space.kernel(self._launch.line, summary, [body], grid, self._threads, choices)
        return for_range(_PHASE, 0, 2, [kernel])

    def _offset(self, share: Expr) -> Expr:
        row, column = self._diagonals.within
        return share * self._points + row * self._diagonals.sizes[1] + column

    def _bulk(self, parts: Split, share: Expr, slices: Expr) -> list[Step]:
        """One slice of it, for one point."""
        partials, place, nest = self._partials[parts.nest], self._places[parts.nest], parts.bulk
        steps = cleared(partials)
        if nest.parts:
            bounds, inside = nest.range(place.scanner)
            length = ceil_div(bounds.extent, slices)
            start = bounds.start + share % slices * length
            body = tuple(serial(nest.parts, place.at(inside)))
            steps += when(bounds.guard, [for_range(bounds.index, start, minimum(start + length, bounds.stop), body)])
        return steps + [step for each, kept in partials.items() for step in each.save(kept, self._offset(share))]

    def _overwrites_operands(self) -> bool:
        """Whether the first lane may write what the others of its team read."""
        nests = list(self._splits)
        readers, own = {m.statement for m in instances(nests)}, {r for nest in nests for r in nest.reductions}
        return any(d.source in readers and d.first.reduction not in own for d in self._launch.body.dependences)

    def _finish(self, on_line: Expr, tile: Expr, slices: Expr) -> list[Step]:
        """Every thread of the block runs these. The first lane of a team does all that is not shared out."""
        active, lane, lanes = on_line & self._present, THREAD[0] % (1 << _LEVELS), const(1 << _LEVELS)
        together: list[Step] = []
        shuffles: list[Step] = []
        alone: list[Step] = []
        for part in self._launch.body.parts:
            if part not in self._splits:
                alone += serial([part], self._place)
                continue
            place, number = self._places[part], self._space.index()
            for accumulator, kept in self._partials[part].items():
                absorb = accumulator.absorb(kept, self._offset(tile * slices + number))
                together.append(for_range(number, lane, slices, absorb, lanes))
                shuffles += accumulator.gather_neighbours(THREAD[0], const(_LEVELS), self._threads)
                alone += accumulator.commit()
            for piece in self._splits[part].near:
                bounds, inside = piece.range(place.scanner)
                body = tuple(serial(piece.parts, place.at(inside)))
                together += when(bounds.guard, [for_range(bounds.index, bounds.start + lane, bounds.stop, body, lanes)])
        clear = cleared(each for partials in self._partials.values() for each in partials)
        shuffles += [Barrier()] * self._overwrites_operands()
        return [*clear, *when(active, together), *shuffles, *when(active & lane.equals(0), alone)]
