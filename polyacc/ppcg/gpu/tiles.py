"""A tile of points for each block, several of them for each thread, and their operands in shared memory."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import islpy as isl

from ...scop.effects import Load, Store, prune, rewrite
from ...scop.expr import BYTES, ONE, TRUE, ZERO, Expr, Substitution, ceil_div, const, index, minimum
from ..chip import Chip
from ..geometry import MOST_BLOCKS, by_contiguity, count_of, unflatten
from ..launch import Launch
from ..nesting import Instance, Nest, Part, instances, points_of
from ..operands import Operand, dependence_of_loads, find_operands, steady_loads
from ..plan import BLOCK, Barrier, If, Kernel, Let, Loop, MatrixProduct, Step, store, unrolled, when
from ..scan import Range, Scanner
from ..serial import Place, in_registers, promote, serial
from ..strides import FAR, stride
from .products import Product, as_products
from .shapes import MatrixShape, Shape, run_for
from .staging import Side, Stage

_SHARED_BYTES = 46 << 10
_LONGEST_ROW = 96
"""Elements of shared memory that one iteration of one operand takes at most, with padding."""
_SHORT = 8
_SLOT, _ROW, _COLUMN, _X, _Y, _CHUNK = map(index, ("s0", "s1", "s2", "x0", "y0", "z0"))
_FIRST_TILE = index("h99")

Staged = dict[Part, list[Operand]]


def map_to_tiles(launch: Launch, chip: Chip, math: str | None) -> list[Step] | None:
    """None unless a loop has operands that rows and columns share, or an access needs transposing."""
    axes, parts = by_contiguity(launch), launch.body.parts
    if len(axes) < 2 or any(launch.space.private.values()):
        return None
    settings = launch.space.settings
    tensor_cores = chip.architecture >= 80 and not launch.exact and settings.op_class != "simt"
    for x, y in itertools.permutations(axes, 2) if settings.tiles else ():
        staged = {part: found for part in parts if (found := _shared_operands(launch, part, x, y))}
        if staged and (shape := _shape(staged, x, tensor_cores)):
            return [_Tiler(launch, x, y, shape, staged).kernel()]
    for y in axes[1:] if settings.transposition else ():
        staged = {part: found for part in parts if (found := _transposed(launch, part, axes[0], y))}
        if 0 < sum(map(len, staged.values())) <= 4 and all(isinstance(part, Instance) for part in parts):
            return [_Tiler(launch, axes[0], y, Shape((32, 8), (1, 4)), staged).kernel()]
    return None


def _shape(staged: Staged, x: Range, tensor_cores: bool) -> Shape | None:
    """The most points for each thread, and the deepest stage, that its registers and shared memory can hold."""
    operands = [operand for found in staged.values() for operand in found]
    width = sum(BYTES[operand.value.type] for operand in operands)
    depth = next(
        (each for each in (16, 8, 4) if each * _LONGEST_ROW * width <= _SHARED_BYTES and each * width <= 256), None
    )
    if not depth:
        return None
    if tensor_cores and depth > 4 and all(_products(part, found, x) for part, found in staged.items()):
        return MatrixShape(depth=depth)
    run = min(run_for(operand.value.type) for operand in operands)
    light = width <= 8 and all(len(instance.body) <= 4 for instance in instances(list(staged)))
    return Shape((16, 8), (4, 8), depth, run) if light else Shape((16, 16), (4, 4), depth, run)


def _products(part: Part, operands: list[Operand], x: Range) -> list[Product] | None:
    first, *others = instances([part])
    return None if others else as_products(first, operands, x.index.value)


def _shared_operands(launch: Launch, part: Part, x: Range, y: Range) -> list[Operand]:
    if not isinstance(part, Nest) or not all(isinstance(inner, Instance) for inner in part.parts):
        return []
    count, axes = launch.span(part).count, (x.index.value, y.index.value)
    found = [
        operand
        for instance in instances([part])
        for operand in find_operands(instance, steady_loads(launch.body.kernel, instance), axes)
        if part.name in operand.indices and not operand.indices.isdisjoint(axes)
    ]
    both_ways = all(any(axis in operand.indices for operand in found) for axis in axes)
    thin = any(extent is not None and extent < _SHORT for extent in (count, x.count, y.count))
    return found if both_ways and not thin else []


def _transposed(launch: Launch, part: Part, x: Range, y: Range) -> list[Operand]:
    """The loads that are contiguous along y, while the threads lie along x."""
    if not isinstance(part, Instance) or any(axis.count is not None and axis.count < _SHORT for axis in (x, y)):
        return []
    early, arrays = dependence_of_loads(part.body, steady_loads(launch.body.kernel, part)), launch.space.scop.arrays
    return [
        Operand(part, effect.result, (effect,), early[effect.result.value])
        for effect in part.body
        if isinstance(effect, Load) and effect.result.value in early and not effect.guard
        if all(name[0] in "hp" for subscript in effect.subscripts for name in subscript.free)
        if stride(effect, x.index.value, arrays) == FAR and stride(effect, y.index.value, arrays) == 1
    ]


class _Tiler:
    def __init__(self, launch: Launch, x: Range, y: Range, shape: Shape, staged: Staged) -> None:
        self._launch, self._space = launch, launch.space
        self._x, self._y, self._shape, self._staged = x, y, shape, staged
        self._others = [axis for axis in by_contiguity(launch) if axis not in (x, y)]
        self._slots = shape.points[0] * shape.points[1]
        self._sides = {x.index: Side(_X, shape.tile[0]), y.index: Side(_Y, shape.tile[1])}
        self._offsets = dict(zip(self._sides, shape.offsets(_COLUMN, _ROW), strict=True))
        self._in_tile = self._box(x.index, _X, shape.tile[0]).intersect(self._box(y.index, _Y, shape.tile[1]))
        self._outer = launch.inside([axis.index.value for axis in self._others])
        self._tile = self._from(self._from(self._outer, x, _X), y, _Y)
        self._point = self._from(self._from(self._outer, x, x.index), y, y.index)
        self._uses_tensor_cores = False

    def _box(self, name: Expr, origin: Expr, size: int) -> isl.Set:
        affine = self._launch.scanner.affine
        return affine.where(affine.constraints([name >= origin, name < origin + size]))

    @staticmethod
    def _from(scanner: Scanner, bounds: Range, name: Expr) -> Scanner:
        """The place where `name` has a value, which may be past the end of `bounds` but not before their start."""
        simple = bounds.start.op == "const"
        return scanner.knowing(name, given=scanner.affine.where(f"{name} >= {bounds.start}") if simple else None)

    def _within_tile(self, parts: Sequence[Part]) -> list[isl.Set]:
        return [points.intersect(self._in_tile) for points in points_of(parts)]

    def kernel(self) -> Step:
        launch, space, shape, parts = self._launch, self._space, self._shape, self._launch.body.parts
        for name in space.private:
            loops = (part for part in parts if isinstance(part, Nest) and part.depth < space.scop.arrays[name].scope)
            inner = any(all(m in instances([loop]) for m in launch.members if _touches(m, name)) for loop in loops)
            space.put_on_stack(name, *(() if inner else (_SLOT, self._slots)))
        before, after, place = promote(parts, Place(space, self._point), _SLOT, self._slots)
        phases = [step for part in parts for step in self._phase(part, place)]
        steps = [*self._each_point(before), *phases, *self._each_point(after)]
        steps = when(self._tile.guard(self._within_tile(parts))[0], steps)
        tiles = [
            Range(index(f"t{k}"), TRUE, ZERO, ceil_div(axis.extent, size), None)
            for k, (axis, size) in enumerate(zip((self._x, self._y), shape.tile, strict=True))
        ]
        count = count_of([*tiles, *self._others])
        steps[:0] = [
            *unflatten(_FIRST_TILE + BLOCK[0], [*tiles, *self._others]),
            Let(_X, self._x.start + tiles[0].index * shape.tile[0]),
            Let(_Y, self._y.start + tiles[1].index * shape.tile[1]),
        ]
        summary = f"tiles of {shape.tile[1]} x {shape.tile[0]} points, with operands in shared memory"
        summary += ", on tensor cores" * self._uses_tensor_cores
        shapes = (minimum(count, MOST_BLOCKS[0]), ONE, ONE), (const(shape.size), ONE, ONE)
        body = space.finish(when(_FIRST_TILE + BLOCK[0] < count, steps))
        kernel = Kernel(space.name, launch.line, summary, *shapes, shape.size, space.memories, body)
        # A loop over tiles inside the kernel would cost registers, so the host covers what one grid cannot.
        return Loop(_FIRST_TILE, ZERO, count, (kernel,), const(MOST_BLOCKS[0]))

    def _each_point(self, steps: Sequence[Step]) -> list[Step]:
        columns, rows = self._shape.points
        bind = [Let(name, side.origin + self._offsets[name]) for name, side in self._sides.items()]
        bind.append(Let(_SLOT, _ROW * columns + _COLUMN))
        return [unrolled(_ROW, rows, [unrolled(_COLUMN, columns, [*bind, *steps])])] if steps else []

    def _phase(self, part: Part, place: Place) -> list[Step]:
        if part not in self._staged:
            return self._each_point(serial([part], place))
        if isinstance(part, Nest):
            return self._staged_loop(part, place)
        stages = self._stages(part, self._sides, self._point)
        body = when(self._point.guard([part.points])[0], self._reading(part, stages, self._offsets, place))
        copies = [*(stage.fetch() for stage in stages.values()), *(stage.deposit() for stage in stages.values())]
        return [*copies, Barrier(), *self._each_point(body), Barrier()]

    def _stages(self, part: Part, sides: dict[Expr, Side], inside: Scanner) -> dict[Operand, Stage]:
        scanner = self._outer.knowing(given=inside.context)
        return {operand: Stage(self._space, operand, sides, self._shape, scanner) for operand in self._staged[part]}

    def _reading(
        self, instance: Instance, stages: dict[Operand, Stage], offsets: dict[Expr, Expr], place: Place
    ) -> list[Step]:
        """The statement's body, with its operands from shared memory."""
        names = {operand: self._space.var(operand.value.type) for operand in stages if operand.instance is instance}
        effects = rewrite(instance.body, Substitution({operand.value: name for operand, name in names.items()}))
        return [
            *(stages[operand].read(offsets, name) for operand, name in names.items()),
            *in_registers(prune(effects, set()), place),
        ]

    def _staged_loop(self, nest: Nest, place: Place) -> list[Step]:
        """Stage the loop's operands a chunk at a time, fetching each chunk while the one before it is used.

            for k: use(A[i, k])   ->   fetch; for k0: deposit; barrier; fetch next; for k1: use(tile[i, k1]); barrier

        The second barrier keeps the next deposit from overtaking slow readers. A chunk that every
        point needs all of runs without tests.
        """
        depth, inner = self._shape.depth, self._space.index()
        before, after, place = promote([nest], place, _SLOT, self._slots)
        bounds, _ = self._tile.range(nest.name, self._within_tile([nest]))
        iteration = self._from(self._point, bounds, bounds.index)
        stages = self._stages(nest, {bounds.index: Side(_CHUNK, depth), **self._sides}, iteration)
        bodies = {i: self._reading(i, stages, {bounds.index: inner, **self._offsets}, place) for i in instances([nest])}
        registers = [register.memory for register in place.registers.values() if not register.dirty]
        harmless = all(self._is_harmless(step, registers) for body in bodies.values() for step in body)
        complete, checked, unchecked = TRUE, [], []
        for instance, body in bodies.items():
            active = self._point.visible(points_of(self._launch.body.parts if harmless else [instance]))
            needed = active.intersect(self._in_tile).intersect(self._box(bounds.index, _CHUNK, depth))
            complete &= ~self._from(self._tile, bounds, _CHUNK).guard(
                [needed.subtract(self._point.visible([instance.points], nest.name))]
            )[0]
            scanner = iteration.knowing(given=active if harmless and active.n_basic_set() == 1 else None)
            unchecked += when(TRUE if harmless else self._point.guard([instance.points])[0], body)
            checked += when(scanner.guard([instance.points])[0], body)
        bind = Let(bounds.index, _CHUNK + inner)
        whole = Loop(
            inner, ZERO, const(depth), (bind, *self._each_point(unchecked)), hint="unroll" if harmless else "rolled"
        )
        if harmless and isinstance(self._shape, MatrixShape):
            cell = next(step.array for body in bodies.values() for step in body if isinstance(step, Store))
            whole = self._on_tensor_cores(nest, self._shape, stages, cell)
        partial = Loop(
            inner, ZERO, minimum(bounds.stop - _CHUNK, depth), (bind, *self._each_point(checked)), hint="rolled"
        )
        chunk = [stage.deposit() for stage in stages.values()]
        chunk += [Barrier(), *(stage.fetch({bounds.index: _CHUNK + depth}) for stage in stages.values())]
        loop = Loop(
            _CHUNK,
            bounds.start,
            bounds.stop,
            (*chunk, If(complete, (whole,), (partial,)), Barrier()),
            const(depth),
            "rolled",
        )
        first = [stage.fetch({bounds.index: bounds.start}) for stage in stages.values()]
        return when(bounds.guard, [*self._each_point(before), *first, loop, *self._each_point(after)])

    def _is_harmless(self, step: Step, registers: Sequence[str]) -> bool:
        """Whether a point outside the kernel's domain may take the step too, as nothing comes of it."""
        if isinstance(step, Load) and (step.array in self._space.memories or self._space.is_on_stack(step.array)):
            return True
        return isinstance(step, Store) and step.array in registers

    def _on_tensor_cores(self, nest: Nest, shape: MatrixShape, stages: dict[Operand, Stage], cell: str) -> Loop:
        """A whole chunk, four iterations at a time."""
        space, four, number = self._space, self._space.index(), self._space.index()
        self._uses_tensor_cores = True
        x, y, k = shape.fragment(number)
        offsets = {self._x.index: x, self._y.index: y, index(nest.name): four * 4 + k}
        names = {operand: space.var(operand.value.type) for operand in stages}
        staged = Substitution({operand.value: name for operand, name in names.items()})
        reads = [stages[operand].read(offsets, name) for operand, name in names.items()]
        steps: list[Step] = []
        for product in _products(nest, self._staged[nest], self._x) or ():
            left, right = space.stack("double", 4), space.stack("double", 4)
            fragments = [store(left, number, staged(product.left)), store(right, number, staged(product.right))]
            steps += [unrolled(number, 4, [*reads, *fragments]), MatrixProduct(cell, left, right)]
        return unrolled(four, shape.depth // 4, steps)


def _touches(instance: Instance, array: str) -> bool:
    return any(access.array == array for access in instance.statement.accesses)
