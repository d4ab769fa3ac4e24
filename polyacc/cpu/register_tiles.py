"""The micro-kernel of a contraction: its packed operands, and the rows of vectors that stay in registers."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import islpy as isl

from ..ppcg.analysis.loop_bounds import Range, Scanner
from ..ppcg.analysis.nesting import Instance, Nest, Part, instances, points_of
from ..ppcg.analysis.operands import Operand
from ..ppcg.analysis.strides import stride
from ..ppcg.mapping.serial import Place, promote, with_operands
from ..ppcg.mapping.workspace import Workspace
from ..ppcg.plan.nodes import If, Let, Step, load, rolled, store, unrolled, when
from ..scop.effects import Load, Store, accesses, operands
from ..scop.expr import (
    BYTES,
    TRUE,
    Expr,
    Substitution,
    all_of,
    as_number,
    conjuncts,
    const,
    index,
    maximum,
    minimum,
    postorder,
    select,
)
from ..scop.names import SCHEDULED
from .processor import Processor
from .tasks import Limits
from .vectorize import LANE, ROW, in_lanes, in_rows

_MOST_ROWS, _MOST_COLUMNS = 12, 32
_TILES_AHEAD, _ROWS_AHEAD = 2, 4
_PARAM = isl.dim_type.param
_LEFT, _TOP = index("x3"), index("y3")


@dataclass(frozen=True)
class Shape:
    rows: int
    columns: int

    @staticmethod
    def fitting(processor: Processor, staged: Mapping[Part, Sequence[Operand]], x: str) -> Shape:
        """As many rows as leave registers for the operands and for the results on the way."""
        members = list(instances(list(staged)))
        widest = max(BYTES[effect.value.type] for m in members for effect in m.body if isinstance(effect, Store))
        vectors = 4 if processor.vector_bytes == 16 and processor.registers > 16 else 2
        rows = _MOST_ROWS
        for part, found in staged.items():
            cells = len({(e.array, e.subscripts) for i in instances([part]) for e in i.body if isinstance(e, Store)})
            needed = sum(vectors if x in operand.indices else 1 for operand in found)
            spare = 1 if _operations(part, found) <= 2 else 2 if len(found) > 2 else 4
            rows = min(rows, (processor.registers - needed - spare) // (vectors * cells))
        return Shape(max(rows, 2), min(vectors * processor.vector_bytes // widest, _MOST_COLUMNS))


def _operations(part: Part, found: Sequence[Operand]) -> int:
    """The number of operations that each point does for itself, beyond the packed operands."""
    known = {operand.value for operand in found}
    roots = operands(effect for instance in instances([part]) for effect in instance.body if isinstance(effect, Store))
    nodes = postorder(roots, lambda node: node not in known)
    return sum(bool(node.args) and node not in known and not node.varies_only_with(*SCHEDULED) for node in nodes)


def _unmasked(steps: Sequence[Step], active: Expr) -> tuple[Step, ...]:
    """For a point that is known to be `active`."""
    plain: list[Step] = []
    for step in steps:
        if isinstance(step, Load) and step.guard == conjuncts(active):
            step = replace(step, guard=())
        plain += step.body if isinstance(step, If) and step.condition is active else [step]
    return tuple(plain)


@dataclass(frozen=True)
class Box:
    """Some points of a kernel, between limits that are indices."""

    outer: Scanner
    sides: Mapping[Expr, Limits]

    @property
    def scanner(self) -> Scanner:
        ends = (end for side in self.sides.values() for end in (side.start, side.stop))
        return self.outer.knowing(*(index(name) for end in ends for name in end.free))

    @property
    def corners(self) -> Iterator[dict[Expr, Expr]]:
        ends = ((side.start, side.stop - 1) for side in self.sides.values())
        return (dict(zip(self.sides, corner, strict=True)) for corner in itertools.product(*ends))

    def range(self, nest: Nest) -> Range:
        """The iterations that any of the points has."""
        satisfying = self.outer.affine.satisfying
        within = satisfying(*(c for name, side in self.sides.items() for c in (name >= side.start, name < side.stop)))
        filled = satisfying(*(side.start < side.stop for side in self.sides.values()))
        return self.scanner.knowing(given=filled).range(nest.name, [points_of([nest])[0].intersect(within)])[0]

    def common(self, nest: Nest, bounds: isl.Set) -> Range:
        """The iterations that are within the convex `bounds` at all the points, which is to say at the corners."""
        corners = (self.outer.affine.satisfying(*map(Expr.equals, corner, corner.values())) for corner in self.corners)
        allowed = (self.scanner.visible([bounds.intersect(corner)], nest.name) for corner in corners)
        return self.scanner.range(nest.name, [reduce(isl.Set.intersect, allowed)])[0]


@dataclass
class RegisterTile:
    space: Workspace
    outer: Scanner
    nest: Nest
    shape: Shape
    x: Expr
    y: Expr
    chunk: Limits
    depth: int
    """The most iterations in a chunk."""
    private: frozenset[str]

    def __post_init__(self) -> None:
        self._k = index(self.nest.name)
        self._point = self.outer.knowing(self.x, self.y)
        self._reads: dict[Operand, Load] = {}

    def pack(self, found: Sequence[Operand], axis: Expr, limits: Limits, most: int) -> list[Step]:
        """Store a chunk of each operand in the order in which the tiles read it. Outside the domain it is 0."""
        space, k, arrays = self.space, self._k, self.space.scop.arrays
        first, size = (_LEFT, self.shape.columns) if axis is self.x else (_TOP, self.shape.rows)
        offset = (first - limits.start) * self.depth + (k - self.chunk.start) * size + (LANE if axis is self.x else ROW)
        position = space.index()
        in_panel = Substitution({LANE: position, ROW: position})(offset)
        exists = self.outer.knowing(axis, k).guard(points_of([self.nest]))[0]
        steps: list[Step] = []
        for operand in found:
            type, memory = operand.value.type, space.shared(operand.value.type, most * self.depth)
            self._reads[operand] = load(memory, offset, space.var(type))
            steps += [replace(effect, guard=conjuncts(exists, *effect.guard)) for effect in operand.loads]
            steps.append(store(memory, in_panel, select(exists, operand.value, const(0, type))))
        strides = [stride(effect, axis.value, arrays) for operand in found for effect in accesses(operand.loads)]
        contiguous = max(strides) <= 1
        if contiguous and axis is self.x:
            body = (Let(position, LANE), Let(axis, first + LANE), *steps)
            panel: Step = in_lanes(size, body, ahead={k: k + _ROWS_AHEAD})
        else:
            body = (Let(axis, first + position), *steps)
            panel = unrolled(position, size, body) if size <= 8 else rolled(position, 0, size, body)
        loops = [(k, self.chunk, 1), (first, limits, size)]
        for name, bounds, step in loops[::-1] if contiguous else loops:
            panel = rolled(name, bounds.start, bounds.stop, [panel], step)
        return [panel]

    def over(self, rows: Limits, columns: Limits) -> Step:
        """All the tiles of a block, whose operands are packed."""
        shape = self.shape
        sides = {self.x: Limits(_LEFT, _LEFT + shape.columns), self.y: Limits(_TOP, _TOP + shape.rows)}
        bounds = (box := Box(self.outer, sides)).range(self.nest)
        wanted = self.chunk.within(bounds)
        tile = when(bounds.guard & (wanted.start < wanted.stop), self._one_tile(box, wanted))
        across = rolled(_LEFT, columns.start, columns.stop, tile, shape.columns)
        return rolled(_TOP, rows.start, rows.stop, [across], shape.rows)

    def _one_tile(self, box: Box, wanted: Limits) -> list[Step]:
        """A point outside the domain computes along with the others, if it touches only its own registers.

        Whatever needs a mask, at an edge of the domain, is done a row at a time before and after the rows in registers.
        Written out for each row, the masks would be most of the code, and of the time that it takes to compile.
        """
        space, shape, points, k = self.space, self.shape, points_of([self.nest]), self._k
        known, active = set(space.memories), self._point.guard(points)[0]
        before, after, place = promote([self.nest], Place(space, self._point))
        after = when(active, (step for each in after for step in (each.body if isinstance(each, If) else [each])))
        registers = [name for name in space.memories if name not in known]
        body = [step for instance in instances([self.nest]) for step in self._body(instance, place)]
        own = self.private | {register.memory for register in place.registers.values()}
        speculable = all(isinstance(step, Load | Store) and step.array in own for step in body)
        private = self.private | (space.memories.keys() - known)
        spill, reload = self._spills(registers)

        def loop(start: Expr, stop: Expr, guard: Expr) -> list[Step]:
            steps = (*self._reads.values(), *when(guard, body))
            return [rolled(k, start, stop, steps)] if start is not stop else []

        def row(*steps: Step) -> list[Step]:
            point = Let(self.x, _LEFT + LANE), Let(self.y, _TOP + ROW)
            return [in_lanes(shape.columns, [*point, *steps], private, {_LEFT: _LEFT + _TILES_AHEAD * shape.columns})]

        common, checked = self._common(box, wanted), self._point.knowing(k).guard(points)[0]
        is_whole = all_of(Substitution(corner)(active) for corner in box.corners)
        is_whole &= common.start.equals(wanted.start) & common.stop.equals(wanted.stop)
        flag, start, stop = (space.index() for _ in range(3))  # or each row would get a copy of the expressions
        named = Let(flag, as_number(is_whole)), Let(start, common.start), Let(stop, common.stop)
        is_inside = flag.equals(1)
        first = row(*before, *loop(wanted.start, common.start, checked), *spill)
        last = row(*reload, *loop(common.stop, wanted.stop, checked), *after)
        middle = row(
            If(is_inside, _unmasked(before, active), reload),
            *loop(start, stop, TRUE if speculable else active),
            If(is_inside, _unmasked(after, active), spill),
        )
        return [
            *named,
            *when(~is_inside, [rolled(ROW, 0, shape.rows, first)]),
            in_rows(shape.rows, middle, private),
            *when(~is_inside, [rolled(ROW, 0, shape.rows, last)]),
        ]

    def _spills(self, registers: Iterable[str]) -> tuple[tuple[Step, ...], tuple[Step, ...]]:
        """The steps that put a point's registers aside, and those that take them up again."""
        spill, reload, slot = list[Step](), list[Step](), ROW * self.shape.columns + LANE
        for register in registers:
            type = self.space.memories[register].type
            memory = self.space.stack(type, self.shape.rows * self.shape.columns)
            going, coming = self.space.var(type), self.space.var(type)
            spill += [load(register, 0, going), store(memory, slot, going)]
            reload += [load(memory, slot, coming), store(register, 0, coming)]
        return tuple(spill), tuple(reload)

    def _body(self, instance: Instance, place: Place) -> Sequence[Step]:
        packed = {operand.value: read.result for operand, read in self._reads.items() if operand.instance is instance}
        return with_operands(instance, Substitution(packed), place)

    def _common(self, box: Box, wanted: Limits) -> Limits:
        """The part of `wanted` in which no active point needs a test. Only a triangle has other parts."""
        name = self.nest.name
        (domain,) = self._point.visible(points_of([self.nest])[:1], name).get_basic_sets()
        domain = domain.remove_divs().remove_redundancies()
        k, *axes = (domain.get_var_names(_PARAM).index(each) for each in (name, self.x.value, self.y.value))
        bounds = [constraint for constraint in domain.get_constraints() if constraint.involves_dims(_PARAM, k, 1)]
        sloping = [c for c in bounds if any(c.involves_dims(_PARAM, axis, 1) for axis in axes)]
        if not sloping:
            return wanted
        early = any(c.is_equality() or c.is_lower_bound(_PARAM, k) for c in sloping)
        late = any(c.is_equality() or c.is_upper_bound(_PARAM, k) for c in sloping)
        common = box.common(self.nest, reduce(isl.Set.add_constraint, bounds, isl.Set.universe(domain.get_space())))
        start = select(common.guard, minimum(maximum(common.start, wanted.start), wanted.stop), wanted.stop)
        start = start if early else wanted.start
        stop = select(common.guard, maximum(minimum(common.stop, wanted.stop), start), start)
        return Limits(start, stop if late else wanted.stop)
