"""Block and register tiling: a tile of points for each block, and several of them for each thread."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

from ....abi.binary import Choices
from ....abi.chip import Chip
from ....scop.expr import FALSE, ZERO, Expr, Substitution, maximum, minimum
from ....scop.partials import in_cell_type
from ...analysis.loop_bounds import Range
from ...analysis.nesting import Instance, Nest, Part, instances, nests_in
from ...mapping.accumulators import Accumulator, cleared
from ...mapping.geometry import FIRST_BLOCK, MOST_BLOCKS, by_contiguity, count_of, in_grids, tiles_of, unflatten
from ...mapping.launch import Launch
from ...mapping.serial import Place, promote, serial, with_operands
from ...plan.nodes import BLOCK, Barrier, If, Let, Step, unrolled, when
from ...plan.tensor_cores import Instruction
from ..threads import map_to_threads
from .collapse_loops import collapse_axes, collapse_loops
from .matching import Staged, contractions, on_tensor_cores, transpositions
from .matrix_loop import MatrixLoop
from .operand_layout import OperandLayout
from .shapes import MatrixShape, Shape
from .software_pipeline import Chunks, PointwiseLoop
from .split_k import SplitK
from .staging import Stage, shared_elements, stages_of
from .tile import SLOT, Tile, X, Y
from .tile_sizes import TileSizer

_MOST_TRANSPOSED = 4
_FINISHED_TOGETHER = 16
"""The points whose cells a thread loads before it stores any of them."""
_SPARSEST = 8
"""Points that would fill only this part of their tiles may do better with a thread each."""


def map_to_tiles(launch: Launch, chip: Chip, math: str | None) -> list[Step] | None:
    """None unless a loop has operands that rows and columns share, or an access needs transposing."""
    if len(launch.axes) < 2 or any(launch.space.private.values()):
        return None
    settings = launch.space.settings
    step = _contraction(launch, chip, math) if settings.tiles else None
    step = step or (_transposition(launch, chip) if settings.transposition else None)
    return [step] if step else None


def _contraction(launch: Launch, chip: Chip, math: str | None) -> Step | None:
    if not (tiler := _first_tiler(flat := collapse_loops(launch), chip, math)):
        return None
    has_window = len(list(nests_in(flat.body.parts))) < len(list(nests_in(launch.body.parts)))
    tiled, sparse = tiler.kernel(), tiler.is_sparse(has_window)
    if sparse is FALSE:
        return tiled
    untiled = map_to_threads(launch.alternative(), chip)
    summary = f"{untiled.summary}, in place of {launch.space.name} where its tiles would be nearly empty"
    return If(~sparse, (tiled,), (replace(untiled, summary=summary),))


def _first_tiler(launch: Launch, chip: Chip, math: str | None) -> _Tiler | None:
    """For the first pair of axes that will do, each with the other axes that the same operands follow."""
    for x, y in itertools.permutations(by_contiguity(launch), 2):
        if not (loops := contractions(launch, x, y)):
            continue
        rest = [axis for axis in by_contiguity(launch) if axis not in (x, y)]
        collapsed = launch
        for axis in (x, y):
            collapsed = collapse_axes(collapsed, [axis, *(other for other in rest if _go_together(loops, axis, other))])
        if collapsed is not launch:
            x, y = collapsed.axes[x.index.value], collapsed.axes[y.index.value]
            loops = contractions(collapsed, x, y)
        sizer = _best_units(TileSizer(collapsed, x, y, loops, None, chip), math)
        if loops and (shape := sizer.shape()):
            return _Tiler(Tile(collapsed, x, y, shape), sizer.loops, sizer.layouts(shape), chip, sizer.is_light)
    return None


def _go_together(loops: Sequence[Staged], first: Range, second: Range) -> bool:
    operands = (operand for loop in loops for operand in loop.operands)
    return all((first.index.value in each.indices) == (second.index.value in each.indices) for each in operands)


def _best_units(sizer: TileSizer, math: str | None) -> TileSizer:
    """With the first kind of tensor core that the chip has, the options allow and the loops suit."""
    if sizer.launch.space.settings.op_class == "simt":
        return sizer

    def available(*formats: str | None) -> Iterator[Instruction]:
        return filter(None, (Instruction.best(format, sizer.chip.architecture) for format in formats if format))

    exact = (each.exact() for each in available("f16", "bf16", "tf32", "f64"))
    for instruction in (*exact, *available(math, "f64", "int8")):
        if loops := on_tensor_cores(sizer.launch, sizer.loops, sizer.x, sizer.y, instruction):
            return replace(sizer, loops=loops, instruction=instruction)
    return sizer


def _transposition(launch: Launch, chip: Chip) -> Step | None:
    (x, *others), shape = by_contiguity(launch), Shape((32, 8), (1, 4))
    for y in others:
        staged = transpositions(launch, x, y)
        if 0 < sum(len(each.operands) for each in staged) <= _MOST_TRANSPOSED:
            names, space = (x.index, y.index), launch.space
            layouts = [[OperandLayout(space, each, shape, chip, names) for each in part.operands] for part in staged]
            return _Tiler(Tile(launch, x, y, shape), staged, layouts, chip, light=True).kernel()
    return None


class _Tiler:
    """Loops that only reduce run first, into accumulators. Committing those then takes each loop's place."""

    def __init__(
        self, tile: Tile, staged: Sequence[Staged], layouts: Sequence[Sequence[OperandLayout]], chip: Chip, light: bool
    ) -> None:
        self._tile, self._launch, self._space, self._shape = tile, tile.launch, tile.space, tile.shape
        self._staged, self._light = staged, light
        self._layouts = {each.part: own for each, own in zip(staged, layouts, strict=True)}
        self._memories = {type: self._space.shared(type, size) for type, size in shared_elements(layouts).items()}
        self._accumulators = {
            reduction: Accumulator.new(self._space, in_cell_type(reduction), slot=SLOT, slots=self._shape.slots)
            for loop in staged
            for reduction in loop.accumulated
        }
        self._accumulating = {each.part: each for each in staged if each.accumulated and isinstance(each.part, Nest)}
        self._grid = tiles_of((tile.x, tile.y), self._shape.tile) + tile.others
        lengths = [self._launch.span(nest).extent for nest in self._accumulating if isinstance(nest, Nest)]
        length = reduce(maximum, lengths) if lengths else None
        self._split_k = SplitK(tile, count_of(self._grid), length, FIRST_BLOCK + BLOCK[0], chip)

    def kernel(self) -> Step:
        self._place_temporaries()
        blocks, size = self._split_k.blocks, self._shape.size
        body, grid = when(FIRST_BLOCK + BLOCK[0] < blocks, self._tiled()), [minimum(blocks, MOST_BLOCKS[0])]
        kernel = self._space.kernel(self._launch.line, self._summary, body, grid, size, self._choices)
        return self._split_k.launches(in_grids(blocks, kernel))

    def is_sparse(self, has_window: bool) -> Expr:
        """For a batch of small products, or a convolution with few filters. A thin product still streams well."""
        tile, (columns, rows) = self._tile, self._shape.tile
        small = count_of([tile.x, tile.y]) <= columns * rows // _SPARSEST if tile.others else FALSE
        thin = (tile.x.extent < columns // _SPARSEST) | (tile.y.extent < rows // _SPARSEST) if has_window else FALSE
        return (small | thin) & self._split_k.count.equals(1)

    @property
    def _summary(self) -> str:
        shape = self._shape
        summary = f"tiles of {shape.tile[1]} x {shape.tile[0]} points, with operands in shared memory"
        return summary + (f", on tensor cores in {shape.instruction.format}" if isinstance(shape, MatrixShape) else "")

    @property
    def _choices(self) -> Choices:
        shape = self._shape
        if not isinstance(self._staged[0].part, Nest):
            return {}
        return {
            "cta_m": shape.tile[1],
            "cta_n": shape.tile[0],
            "cta_k": shape.depth,
            "stages": shape.stages,
            "split_k_slices": self._split_k.count,
            "op_class": "tensorop" if isinstance(shape, MatrixShape) else "simt",
        }

    def _place_temporaries(self) -> None:
        """One that lives within an iteration of a loop serves all of a thread's points in turn."""
        launch, space = self._launch, self._space
        for name in space.private:
            users = [m for m in launch.members if m.statement.accesses_to(name)]
            nests = (part for part in launch.body.parts if isinstance(part, Nest))
            loops = (nest for nest in nests if nest.depth < space.scop.arrays[name].scope)
            inner = any(all(user in instances([loop]) for user in users) for loop in loops)
            space.put_on_stack(name, *(() if inner else (SLOT, self._shape.slots)))

    def _tiled(self) -> list[Step]:
        tile, shape, slices = self._tile, self._shape, self._split_k
        clear = cleared(self._accumulators.values())
        loops = [step for loop in self._accumulating.values() for step in self._accumulate(loop)]
        steps = [
            *([unrolled(SLOT, shape.slots, clear)] if clear else []),
            *when(slices.first, loops),
            *slices.finishing(list(self._accumulators.values()), self._finish()),
        ]
        return [
            *unflatten(slices.tile_number, self._grid),
            Let(X, tile.x.start + self._grid[0].index * shape.tile[0]),
            Let(Y, tile.y.start + self._grid[1].index * shape.tile[1]),
            *when(tile.at_corner.guard(tile.within(self._launch.body.parts))[0], steps),
        ]

    def _chunks(self, nest: Part) -> Chunks:
        assert isinstance(nest, Nest)
        return Chunks(self._tile, nest, self._layouts[nest], self._memories)

    def _accumulate(self, loop: Staged) -> list[Step]:
        chunks = self._chunks(loop.part)
        start, stop = self._split_k.part_of(chunks.bounds)
        if isinstance(self._shape, MatrixShape):
            steps = MatrixLoop(chunks, self._shape, loop.products, self._accumulators).steps(start, stop)
        else:
            steps = chunks.pipeline(start, stop, PointwiseLoop(chunks, self._light).accumulating(self._accumulators))
        return when(chunks.bounds.guard, steps)

    def _commits(self, part: Part) -> list[Part]:
        if part not in self._accumulating:
            return [part]
        return [
            replace(instance, body=self._accumulators[reduction].commit_as_statement(), reductions={})
            for instance in instances([part])
            for reduction in instance.reductions.values()
        ]

    def _finish(self) -> list[Step]:
        """The epilogue. Without barriers in it, it goes a few rows at a time, to save registers."""
        tile, parts = self._tile, [each for part in self._launch.body.parts for each in self._commits(part)]
        before, after, place = promote(parts, Place(self._space, tile.at_point), SLOT, self._shape.slots)
        if any(part in self._layouts for part in parts):
            phases = [step for part in parts for step in self._phase(part, place)]
            return [*tile.each_point(before), *phases, *tile.each_point(after)]
        (columns, rows), group = self._shape.points, self._space.index()
        together = min(max(_FINISHED_TOGETHER // columns, 1), rows)
        pieces = [before, *(serial([part], place) for part in parts), after]
        steps = [step for piece in pieces for step in tile.each_point(piece, group * together, together)]
        return [unrolled(group, rows // together, steps)]

    def _phase(self, part: Part, place: Place) -> list[Step]:
        if part not in self._layouts:
            return self._tile.each_point(serial([part], place))
        if isinstance(part, Nest):
            return PointwiseLoop(self._chunks(part), self._light).in_order(place)
        return self._transposing(part, place)

    def _transposing(self, instance: Instance, place: Place) -> list[Step]:
        tile = self._tile
        stages = stages_of(tile, self._layouts[instance], self._memories, tile.at_point, tile.at_corner)
        names = {stage: self._space.var(stage.operand.value.type) for stage in stages}
        effects = with_operands(instance, Substitution({s.operand.value: name for s, name in names.items()}), place)
        reads = [stage.read(tile.offsets, ZERO, name) for stage, name in names.items()]
        body = when(tile.at_point.guard([instance.points])[0], [*reads, *effects])
        copies = [step for copy in (Stage.fetch, Stage.deposit) for stage in stages for step in copy(stage, ZERO)]
        return [*copies, Barrier(), *tile.each_point(body), Barrier()]
