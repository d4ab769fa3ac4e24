"""A tile of points for each block, several of them for each thread, and their operands in shared memory."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import islpy as isl

from ...scop.effects import Load, Store, accesses, prune, rewrite
from ...scop.expr import BYTES, ONE, TRUE, ZERO, Expr, Substitution, ceil_div, const, index, minimum
from ..geometry import MOST_BLOCKS, by_contiguity, count_of, unflatten
from ..mapping import Launch
from ..nesting import Instance, Nest, Part, instances, points_of
from ..operands import Operand, dependence_of_loads, find_operands
from ..plan import BLOCK, THREAD, Barrier, If, Kernel, Let, Loop, Step, load, store, unrolled, when
from ..scan import Range, Scanner
from ..serial import Place, in_registers, promote, serial
from ..strides import FAR, stride

_SHARED_BYTES = 44 << 10
_SHORT = 8
_SLOT, _ROW, _COLUMN, _X, _Y, _CHUNK = map(index, ("s0", "s1", "s2", "x0", "y0", "z0"))


@dataclass(frozen=True)
class Shape:
    """A block of `threads` (x, y), of which each has `points` (x, y)."""

    threads: tuple[int, int]
    points: tuple[int, int]
    depth: int = 1
    """How many iterations of the loop are staged at a time."""

    @property
    def tile(self) -> tuple[int, int]:
        return self.threads[0] * self.points[0], self.threads[1] * self.points[1]

    @property
    def size(self) -> int:
        return self.threads[0] * self.threads[1]


def map_to_tiles(launch: Launch) -> Kernel | None:
    """None unless a loop has operands that rows and columns share, or an access needs transposing."""
    axes = by_contiguity(launch)
    if len(axes) < 2 or any(launch.space.private.values()):
        return None
    for x, y in itertools.permutations(axes, 2):
        staged = {part: found for part in launch.body.parts if (found := _shared_operands(launch, part, x, y))}
        width = sum(BYTES[operand.value.type] for found in staged.values() for operand in found)
        if staged and (depth := next((d for d in (16, 8, 4) if d * 65 * width <= _SHARED_BYTES), None)):
            return _Tiler(launch, x, y, Shape((16, 16), (4, 4), depth), staged).kernel()
    for y in axes[1:]:
        staged = {part: found for part in launch.body.parts if (found := _transposed(launch, part, axes[0], y))}
        if 0 < sum(map(len, staged.values())) <= 4 and all(isinstance(part, Instance) for part in launch.body.parts):
            return _Tiler(launch, axes[0], y, Shape((32, 8), (1, 4)), staged).kernel()
    return None


def _changing(launch: Launch) -> set[str]:
    return {access.array for member in launch.members for access in member.statement.accesses if access.writes}


def _shared_operands(launch: Launch, part: Part, x: Range, y: Range) -> list[Operand]:
    if not isinstance(part, Nest) or not all(isinstance(inner, Instance) for inner in part.parts):
        return []
    count, axes = launch.span(part).count, (x.index.value, y.index.value)
    found = [
        operand
        for instance in instances([part])
        for operand in find_operands(instance, _changing(launch), axes)
        if part.name in operand.indices and not operand.indices.isdisjoint(axes)
    ]
    both_ways = all(any(axis in operand.indices for operand in found) for axis in axes)
    thin = any(extent is not None and extent < _SHORT for extent in (count, x.count, y.count))
    return found if both_ways and not thin else []


def _transposed(launch: Launch, part: Part, x: Range, y: Range) -> list[Operand]:
    """The loads that are contiguous along y, while the threads lie along x."""
    if not isinstance(part, Instance) or any(axis.count is not None and axis.count < _SHORT for axis in (x, y)):
        return []
    early, arrays = dependence_of_loads(part.body, _changing(launch)), launch.space.scop.arrays
    return [
        Operand(part, effect.result, (effect,), early[effect.result.value])
        for effect in part.body
        if isinstance(effect, Load) and effect.result.value in early and not effect.guard
        if all(name[0] in "hp" for subscript in effect.subscripts for name in subscript.free)
        if stride(effect, x.index.value, arrays) == FAR and stride(effect, y.index.value, arrays) == 1
    ]


class _Tiler:
    def __init__(self, launch: Launch, x: Range, y: Range, shape: Shape, staged: dict[Part, list[Operand]]) -> None:
        self._launch, self._space = launch, launch.space
        self._x, self._y, self._shape, self._staged = x, y, shape, staged
        self._others = [axis for axis in by_contiguity(launch) if axis not in (x, y)]
        self._slots = shape.points[0] * shape.points[1]
        self._thread = THREAD[1] * shape.threads[0] + THREAD[0]
        outer = launch.inside([axis.index.value for axis in self._others])
        self._in_tile = self._box(x.index, _X, shape.tile[0]).intersect(self._box(y.index, _Y, shape.tile[1]))
        self._tile = outer.knowing(_X, _Y)
        self._point = outer.knowing(x.index, y.index)

    def _box(self, name: Expr, origin: Expr, size: int) -> isl.Set:
        affine = self._launch.scanner.affine
        return affine.where(affine.constraints([name >= origin, name < origin + size]))

    def _within_tile(self, parts: Sequence[Part]) -> list[isl.Set]:
        return [points.intersect(self._in_tile) for points in points_of(parts)]

    def kernel(self) -> Kernel:
        launch, space, shape = self._launch, self._space, self._shape
        for name in space.private:
            loops = (
                part
                for part in launch.body.parts
                if isinstance(part, Nest) and part.depth < space.scop.arrays[name].scope
            )
            inner = any(all(m in instances([loop]) for m in launch.members if _touches(m, name)) for loop in loops)
            space.put_on_stack(name, *(() if inner else (_SLOT, self._slots)))
        steps = [step for part in launch.body.parts for step in self._phase(part)]
        steps = when(self._tile.guard(self._within_tile(launch.body.parts))[0], steps)
        counts = (
            ceil_div(self._x.extent, shape.tile[0]),
            ceil_div(self._y.extent, shape.tile[1]),
            count_of(self._others),
        )
        grid = [minimum(count, limit) for count, limit in zip(counts, MOST_BLOCKS, strict=True)]
        for k in range(2 + bool(self._others)):
            number = space.index()
            origin, axis = ((_X, self._x), (_Y, self._y))[k % 2]
            bind = [Let(origin, axis.start + number * shape.tile[k])] if k < 2 else unflatten(number, self._others)
            steps = [Loop(number, BLOCK[k], counts[k], (*bind, *steps), grid[k], "rolled")]
        summary = f"tiles of {shape.tile[1]} x {shape.tile[0]} points, with operands in shared memory"
        block = (const(shape.threads[0]), const(shape.threads[1]), ONE)
        return Kernel(
            space.name,
            launch.line,
            summary,
            (grid[0], grid[1], grid[2]),
            block,
            shape.size,
            space.memories,
            space.finish(steps),
        )

    def _offsets(self) -> tuple[Expr, Expr]:
        """Where in the tile the thread's current point lies."""
        return THREAD[0] + _COLUMN * self._shape.threads[0], THREAD[1] + _ROW * self._shape.threads[1]

    def _each_point(self, steps: Sequence[Step]) -> list[Step]:
        (columns, rows), (across, down) = self._shape.points, self._offsets()
        bind = [Let(_SLOT, _ROW * columns + _COLUMN), Let(self._x.index, _X + across), Let(self._y.index, _Y + down)]
        return [unrolled(_ROW, rows, [unrolled(_COLUMN, columns, [*bind, *steps])])] if steps else []

    def _phase(self, part: Part) -> list[Step]:
        place = Place(self._space, self._point)
        if part not in self._staged:
            return self._each_point(serial([part], place))
        if isinstance(part, Instance):
            copies, body = self._stage(part, None)
            guard = self._point.guard([part.points])[0]
            return [*copies, Barrier(), *self._each_point(when(guard, body[part])), Barrier()]
        return self._staged_loop(part, place)

    def _staged_loop(self, nest: Nest, place: Place) -> list[Step]:
        """
        for k: use(A[i, k])   ->   for k0: copy tile; barrier; for k1: use(tile[i, k1]); barrier

        The second barrier keeps the next copy from overtaking slow readers.
        """
        depth, inner = self._shape.depth, self._space.index()
        before, after, place = promote(nest, place, _SLOT, self._slots)
        bounds, _ = self._tile.range(nest.name, self._within_tile([nest]))
        copies, bodies = self._stage(nest, inner, place)
        registers = {register.memory for register in place.registers.values() if not register.dirty}
        complete, checked, unchecked = TRUE, [], []
        for instance, body in bodies.items():
            active = self._point.visible([instance.points])
            missing = (
                active.intersect(self._in_tile)
                .intersect(self._box(bounds.index, _CHUNK, depth))
                .subtract(instance.points)
            )
            complete &= ~self._tile.knowing(_CHUNK).guard([missing])[0]
            harmless = len(bodies) == 1 and all(self._is_harmless(step, registers) for step in body)
            present = TRUE if harmless else self._point.guard([instance.points])[0]
            scanner = self._point.knowing(
                bounds.index, given=active if harmless and active.n_basic_set() == 1 else None
            )
            unchecked += when(present, body)
            checked += when(scanner.guard([instance.points])[0], body)
        bind = Let(bounds.index, _CHUNK + inner)
        whole = unrolled(inner, depth, [bind, *self._each_point(unchecked)])
        partial = Loop(
            inner, ZERO, minimum(bounds.stop - _CHUNK, depth), (bind, *self._each_point(checked)), hint="rolled"
        )
        chunk = (*copies, Barrier(), If(complete, (whole,), (partial,)), Barrier())
        loop = Loop(_CHUNK, bounds.start, bounds.stop, chunk, const(depth), "rolled")
        return when(bounds.guard, [*self._each_point(before), loop, *self._each_point(after)])

    def _is_harmless(self, step: Step, registers: set[str]) -> bool:
        """Whether a point outside the statement's domain may take the step too, as nothing comes of it."""
        if isinstance(step, Load) and (step.array in self._space.memories or self._space.is_on_stack(step.array)):
            return True
        return isinstance(step, Store) and step.array in registers

    def _stage(
        self, part: Part, inner: Expr | None, place: Place | None = None
    ) -> tuple[list[Step], dict[Instance, list[Step]]]:
        """The steps that fill shared memory, and the bodies that then read from it."""
        x, y, (across, down) = self._x.index, self._y.index, self._offsets()
        sides = {x: (_X, self._shape.tile[0], across), y: (_Y, self._shape.tile[1], down)}
        if isinstance(part, Nest) and inner:
            sides = {index(part.name): (_CHUNK, self._shape.depth, inner), **sides}
        copies: list[Step] = []
        bodies: dict[Instance, list[Step]] = {}
        for instance in instances([part]):
            fetches, names = [], {}
            for operand in (operand for operand in self._staged[part] if operand.instance is instance):
                slow, fast = (name for name in sides if name.value in operand.indices)
                pitch = sides[fast][1] + 1  # an odd pitch spreads a column over the banks
                memory = self._space.shared(operand.value.type, sides[slow][1] * pitch)
                copies.append(self._copy(operand, memory, pitch, {name: sides[name][:2] for name in (slow, fast)}))
                names[operand.value] = self._space.var(operand.value.type)
                fetches.append(load(memory, sides[slow][2] * pitch + sides[fast][2], names[operand.value]))
            effects = prune(rewrite(instance.body, Substitution(names)), set())
            bodies[instance] = [*fetches, *(in_registers(effects, place) if place else effects)]
        return copies, bodies

    def _copy(self, operand: Operand, memory: str, pitch: int, sides: dict[Expr, tuple[Expr, int]]) -> Step:
        """All the threads fill a tile, neighbours taking the elements that are neighbours in global memory."""
        space, arrays = self._space, self._space.scop.arrays
        slow, fast = sides
        across, along = sorted(
            sides, key=lambda name: -sum(stride(a, name.value, arrays) for a in accesses(operand.loads))
        )
        turn, length = space.index(), sides[along][1]
        offsets = {along: self._thread % length, across: self._thread // length + turn * (self._shape.size // length)}
        scanner: Scanner = replace(self._tile, names=self._tile.names - {_X.value, _Y.value}).knowing(slow, fast)
        target = offsets[slow] * pitch + offsets[fast]
        needed = If(
            scanner.guard([operand.instance.points])[0],
            (*operand.loads, store(memory, target, operand.value)),
            (store(memory, target, const(0, operand.value.type)),),
        )
        bind = [Let(name, sides[name][0] + offsets[name]) for name in sides]
        return unrolled(turn, sides[slow][1] * sides[fast][1] // self._shape.size, [*bind, needed])


def _touches(instance: Instance, array: str) -> bool:
    return any(access.array == array for access in instance.statement.accesses)
