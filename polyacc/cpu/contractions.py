"""Contractions in the manner of GotoBLAS and BLIS: cache blocks, packed operands and a register tile.

    for y: for x: for k: C[y, x] = f(C[y, x], a(y, k), b(k, x))

becomes, for each tile and each chunk of k: pack a; for each block of columns: pack b; for each few rows and few
vectors of columns: run the chunk with their cells in registers. Each cell sees k in the order of the source.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ..ppcg.analysis.loop_bounds import Range, Scanner, project
from ..ppcg.analysis.nesting import Instance, Nest, Part, instances, nests_in, points_of
from ..ppcg.analysis.operands import Operand, OperandFinder
from ..ppcg.analysis.strides import stride
from ..ppcg.mapping.geometry import by_contiguity, count_of, tiles_of, unflatten
from ..ppcg.mapping.launch import Launch
from ..ppcg.mapping.serial import Place, serial
from ..ppcg.plan.nodes import If, Kernel, Let, Step, rolled, when
from ..scop.effects import Store, operands
from ..scop.expr import BYTES, Expr, ceil_div, const, index, maximum, minimum, postorder, select, total
from ..scop.floats import exceeds, volume
from .loops import Free, Loops, scan
from .processor import Processor
from .register_tiles import Box, RegisterTile, Shape
from .tasks import TASK, WORTH_THREADS, Limits, cost, make_kernel
from .vectorize import MOST_OPERATIONS, is_plain, never_unrolled

_SHORT = 8
_MOST_OPERANDS = 8
_FEWEST, _LEAST_WORK = 4, 400
_MOST_TASKS = 256
_TILE = 512
_MOST_SLOTS = 1 << 18
"""Points of a tile, if each has scalars of its own to be kept."""
_PANEL_BYTES, _BLOCK_BYTES = 16 << 10, 256 << 10
"""A chunk of a register tile's rows stays in the first-level cache, and a block of columns in the second."""
_X, _Y, _X_END, _Y_END, _CHUNK, _BLOCK = map(index, ("x0", "y0", "x1", "y1", "z0", "x2"))

Staged = dict[Part, list[Operand]]


def map_contraction(launch: Launch, processor: Processor) -> tuple[list[Step], list[Nest]] | None:
    """None unless a loop has operands that rows share and others that columns share."""
    space = launch.space
    if not space.settings.tiles or launch.body.shared or any(space.private.values()) or len(launch.axes) < 2:
        return None
    axes = sorted(by_contiguity(launch), key=lambda axis: not _stores_along(launch, axis))
    for x, y in itertools.permutations(axes, 2):
        if staged := {part: found for part in launch.body.parts if (found := _shared_operands(launch, part, x, y))}:
            tiler = _Tiler(launch, processor, x, y, staged)
            return [tiler.kernel()], tiler.loops.shared_out
    return None


def _stores_along(launch: Launch, axis: Range) -> bool:
    deepest, arrays = max(launch.members, key=lambda member: member.free_loops), launch.space.scop.arrays
    stores = [e for e in deepest.body if isinstance(e, Store) and arrays[e.array].extents]
    stores = stores or [e for m in launch.members for e in m.body if isinstance(e, Store) and arrays[e.array].extents]
    return any(stride(store, axis.index.value, arrays) == 1 for store in stores)


def _shared_operands(launch: Launch, part: Part, x: Range, y: Range) -> list[Operand]:
    if not isinstance(part, Nest) or not all(isinstance(p, Instance) and is_plain(p.body) for p in part.parts):
        return []
    axes = (x.index.value, y.index.value)
    finders = (OperandFinder(launch.body.kernel, instance) for instance in instances([part]))
    found = [operand for finder in finders for operand in finder.largest(axes)]
    both_ways = all(any({axis, part.name} <= operand.indices for operand in found) for axis in axes)
    if not both_ways or len(found) > _MOST_OPERANDS or not _is_one_convex_set(launch, part):
        return []
    if len(list(postorder(operands(e for member in instances([part]) for e in member.body)))) > MOST_OPERATIONS // 8:
        return []
    thin = any(extent is not None and extent < _SHORT for extent in (launch.span(part).count, x.count, y.count))
    return [] if thin else found


def _is_one_convex_set(launch: Launch, nest: Nest) -> bool:
    names = {*launch.scanner.names, *launch.axes, nest.name}
    first, *others = (project(points, names) for points in points_of([nest]))
    return first.n_basic_set() == 1 and all(first.is_equal(other) for other in (first.remove_divs(), *others))


def _rounded_up(value: Expr, unit: int) -> Expr:
    return ceil_div(value, unit) * unit


def _power_below(value: int) -> int:
    return 1 << max(value, 4).bit_length() - 1


class _Tiler:
    def __init__(self, launch: Launch, processor: Processor, x: Range, y: Range, staged: Staged) -> None:
        self._launch, self._space, self._processor = launch, launch.space, processor
        self._x, self._y, self._staged = x, y, staged
        self.loops = Loops(launch, processor)
        self._others = [axis for axis in by_contiguity(launch) if axis not in (x, y)]
        self._outer = launch.inside([axis.index.value for axis in self._others])
        self._shape = shape = Shape.fitting(processor, staged, x.index.value)
        self._within = {part: self.loops.private_to(part) for part in launch.body.parts if isinstance(part, Nest)}
        """For each loop, the scalars that live no longer than one iteration."""
        self._streams = all(self.loops.patterns.streams(nest, x.index.value) for nest in nests_in(list(staged)))
        self._in_slots = self._space.private.keys() - {name for names in self._within.values() for name in names}

        settings = self._space.settings
        row, column = (max(self._bytes(found, along_x) for found in staged.values()) for along_x in (False, True))
        self._depth = settings.cta_k or min(_power_below(_PANEL_BYTES // (shape.rows * row)), _TILE)
        self._height, self._width = settings.cta_m or _TILE, max(settings.cta_n or _TILE, shape.columns)
        if self._in_slots:
            widest = _power_below(_MOST_SLOTS // len(self._in_slots) // self._height)
            self._width = max(min(self._width, widest), shape.columns)
        self._block = min(max(_power_below(_BLOCK_BYTES // (self._depth * column)), shape.columns), self._width)
        self._rows = _rounded_up(const(self._height), shape.rows).value

    def _bytes(self, found: Sequence[Operand], along_x: bool) -> int:
        return sum(BYTES[each.value.type] for each in found if (self._x.index.value in each.indices) == along_x)

    def kernel(self) -> Kernel:
        launch, space, x, y = self._launch, self._space, self._x, self._y
        for name in space.private:
            if name in self._in_slots:
                space.put_in_shared(name, (y.index - _Y) * self._width + (x.index - _X), self._rows * self._width)
            else:
                space.put_on_stack(name)
        steps: list[Step] = []
        for is_staged, group in itertools.groupby(launch.body.parts, self._staged.__contains__):
            if is_staged:
                steps += (step for part in group for step in self._contraction(part))
            else:
                steps += self._pointwise(tuple(group))

        worth = exceeds(cost(launch), 4 * WORTH_THREADS)
        width, height = self._even_sizes(worth)
        tiles = tiles_of((x, y), (width, height))
        count, number = count_of([*tiles, *self._others]), space.index()
        tasks = select(worth, minimum(count, _MOST_TASKS), 1)
        corner = [
            *unflatten(number, [*tiles, *self._others]),
            Let(_X, x.start + tiles[0].index * width),
            Let(_Y, y.start + tiles[1].index * height),
            Let(_X_END, minimum(_X + width, x.stop)),
            Let(_Y_END, minimum(_Y + height, y.stop)),
        ]
        tiled = rolled(number, TASK, count, [*corner, *steps], tasks)
        body = [If(self._is_slight(), self._plainly(tasks), (tiled,))]
        summary = f"packed tiles shared among threads, {self._shape.rows} x {self._shape.columns} points in registers"
        choices = {"cta_m": self._height, "cta_n": self._width, "cta_k": self._depth, "tiles": True}
        return make_kernel(launch, [summary], tasks, body, choices)

    def _is_slight(self) -> Expr:
        """Whether the matrices are so thin or so small that packing them would take longer than the work."""
        spans = [self._launch.span(nest) for nest in self._staged if isinstance(nest, Nest)]
        thin = (self._x.extent if self._streams else minimum(self._x.extent, self._y.extent)) < _FEWEST
        depth = total(select(span.guard, span.extent, 0) for span in spans)
        return thin | ~exceeds(volume([self._x.extent, self._y.extent, depth]), _LEAST_WORK)

    def _plainly(self, tasks: Expr) -> tuple[Step, ...]:
        """One point after another. Each is at the corner of a tile, so they all use the first slot."""
        parts, axes = self._launch.body.parts, [self._x, self._y, *self._others][::-1]
        shared_out = axes[0]
        start, stop = (shared_out.start + shared_out.extent * end // tasks for end in (TASK, TASK + 1))

        def point(scanner: Scanner) -> list[Step]:
            corner = Let(_X, self._x.index), Let(_Y, self._y.index)
            return [*corner, *serial(parts, Place(self._space, scanner))]

        outermost = self._launch.inside([shared_out.index.value])
        steps = scan([axis.index for axis in axes[1:]], points_of(parts), outermost, point)
        return (rolled(shared_out.index, start, stop, never_unrolled(steps)),)

    def _even_sizes(self, worth: Expr) -> tuple[Expr, Expr]:
        """Tiles of about equal size within the limits, and enough of them for all the cores."""
        x, y, shape = self._x, self._y, self._shape
        across, down = ceil_div(x.extent, self._width), ceil_div(y.extent, self._height)
        wanted = ceil_div(const(2 * self._processor.cores), across * count_of(self._others))
        down = select(worth, maximum(down, wanted), down)
        down = select(down > 1, _rounded_up(down, 2), down)
        return _rounded_up(ceil_div(x.extent, across), shape.columns), _rounded_up(ceil_div(y.extent, down), shape.rows)

    def _pointwise(self, parts: tuple[Part, ...]) -> list[Step]:
        """What comes before or after the contraction runs over the whole tile, as in any other kernel."""
        private = frozenset(name for part in parts if isinstance(part, Nest) for name in self._within[part])
        row = Free(self._x.index.value, parts, private, Limits(_X, _X_END))
        place = Place(self._space, self._outer)
        return self.loops.rows(row, [(self._y, Limits(_Y, _Y_END))], place)

    def _contraction(self, nest: Part) -> list[Step]:
        assert isinstance(nest, Nest)
        x, y, shape = self._x.index, self._y.index, self._shape
        bounds = Box(self._outer, {x: Limits(_X, _X_END), y: Limits(_Y, _Y_END)}).range(nest)
        chunk = Limits(_CHUNK, minimum(_CHUNK + self._depth, bounds.stop))
        rows, columns = Limits(_Y, _Y_END), Limits(_BLOCK, minimum(_BLOCK + self._block, _X_END))
        tile = RegisterTile(self._space, self._outer, nest, shape, x, y, chunk, self._depth, self._within[nest])
        found = self._staged[nest]
        packing_rows = tile.pack([each for each in found if x.value not in each.indices], y, rows, self._rows)
        packing_columns = tile.pack([each for each in found if x.value in each.indices], x, columns, self._block)
        blocks = rolled(_BLOCK, _X, _X_END, [*packing_columns, tile.over(rows, columns)], self._block)
        chunks = rolled(_CHUNK, bounds.start, bounds.stop, [*packing_rows, blocks], self._depth)
        packed = when(bounds.guard, [chunks])
        if not self._streams or self._launch.body.time:
            return packed
        return [If(self._y.extent < _FEWEST, tuple(self._row_by_row(nest)), tuple(packed))]

    def _row_by_row(self, nest: Nest) -> list[Step]:
        """For a few long rows, which would use each packed operand only a few times."""
        row = Free(self._x.index.value, (nest,), self._within[nest], Limits(_X, _X_END))
        place = Place(self._space, self._outer.knowing(self._y.index))
        return [rolled(self._y.index, _Y, _Y_END, self.loops.around(row, nest, place))]
