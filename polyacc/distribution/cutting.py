"""From the statements of a nest to the kernel that runs one tile of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..scop.affine import loop_index
from ..scop.effects import Effect, Load, Store, map_accesses, operands, rewrite
from ..scop.expr import ZERO, Expr, Substitution, input_
from ..scop.interface import Buffer, Interface, Scalar
from ..scop.model import Array, Statement
from .bounds import Bounds, bounds_of
from .kernels import Member, TileKernel, traps_in
from .known import inputs_in
from .operands import Operand, outer_axes, parts_of
from .program import Program
from .splitting import Cycle


def radix(depth: int) -> Expr:
    """An input: more than the distance between any two indices of a loop."""
    return input_(f"radix {depth}")


def kernel_of(program: Program, cycle: Cycle, used: Sequence[Operand], ranked: Sequence[Operand]) -> TileKernel:
    """Its scalars are the time loops' indices, the tile's starts and stops, the windows' origins, and then the rest.

    Each selection in `ranked` gets one more window, for the place in the order of the loops at which it last won.
    """
    outer = [input_(f"time {depth}") for depth in range(cycle.depth)]
    starts, stops = ([input_(f"{end} {axis.depth}") for axis in cycle.axes] for end in ("start", "stop"))
    windows = _Windows(program, cycle, used, ranked)
    deepest = max(statement.depth for statement in cycle.statements)
    indices = [*outer, *map(loop_index, range(deepest))]
    inside = Substitution({loop_index(depth): indices[depth] for depth in range(deepest)})
    members = tuple(
        Member(
            statement.loops[cycle.depth :],
            statement.position[cycle.depth :],
            _tile(program, cycle, statement, starts, stops).map(inside),
            rewrite(windows.body(k), inside),
        )
        for k, statement in enumerate(cycle.statements)
    )
    roots = [root for member in members for root in (*member.bounds.terms(), *operands(member.body))]
    roots += (extent for array in windows.arrays.values() if array.temporary for extent in array.extents)
    scalars = dict.fromkeys([*outer, *starts, *stops, *windows.origins, *inputs_in(roots)])
    buffers = tuple(array.buffer for array in windows.arrays.values() if array.buffer)
    interface = Interface(tuple(Scalar(each.value, each.type) for each in scalars), buffers, ())
    raised = tuple(map(program.model.raised_at, traps_in(members)))
    return TileKernel(program.scop.function, cycle.statements[0].line, interface, windows.arrays, members, raised)


def _tile(
    program: Program, cycle: Cycle, statement: Statement, starts: Sequence[Expr], stops: Sequence[Expr]
) -> Bounds:
    """A tile is within the bounds that all the statements share, unless these move with another loop of the nest."""
    own, everyone = bounds_of(statement, program.scop), [bounds_of(s, program.scop) for s in cycle.statements]
    times = {loop_index(depth).value for depth in range(cycle.depth)}
    sides = list(own.starts), list(own.stops)
    for axis, *ends in zip(cycle.axes, starts, stops, strict=True):
        for k, (side, end) in enumerate(zip(sides, ends, strict=True)):
            shared = set.intersection(*(set((each.starts, each.stops)[k][axis.depth]) for each in everyone))
            side[axis.depth] = (end, *(old for old in side[axis.depth] if old not in shared or not old.free <= times))
    around = Bounds(own.starts[: cycle.depth], own.stops[: cycle.depth], own.conditions)
    is_alone = len(everyone) == 1  # then no task is made where these fail
    conditions = tuple(term for term in around.terms() if not is_alone or (term.free and term in own.conditions))
    return Bounds(tuple(sides[0][cycle.depth :]), tuple(sides[1][cycle.depth :]), conditions)


class _Windows:
    """The arrays of a kernel, and the accesses moved to them."""

    def __init__(self, program: Program, cycle: Cycle, used: Sequence[Operand], ranked: Sequence[Operand]) -> None:
        self._program, self._cycle = program, cycle
        self.arrays: dict[str, Array] = {}
        self.origins: list[Expr] = []
        self._moved: dict[tuple[int, Effect], list[Effect]] = {}
        for operand in used:
            self._add(operand)
        for operand in ranked:
            self._add_ranks(operand)

    def _window(self, operand: Operand, type: str, parts: int) -> tuple[str, list[Expr]]:
        name, rank = f"{operand.array}_window{len(self.arrays)}", len(operand.wraps)
        buffer = Buffer(name, type, rank, "C", parts)
        extents = buffer.shape + (ZERO + parts,) * (parts > 1)
        self.arrays[name] = Array(self._program.scop.arrays[operand.array].name, type, extents, buffer=buffer)
        self.origins += (origins := [input_(f"{name} from {axis}") for axis in range(rank)])
        return name, origins

    def _add(self, operand: Operand) -> None:
        parts = parts_of(self._program, operand.array)
        name, origins = self._window(operand, self._program.scop.arrays[operand.array].type, parts)
        for use in operand.uses:
            subscripts = (*map(_shifted, use.subscripts, origins), *use.effect.subscripts[-1:] * (parts > 1))
            self._moved[use.member, use.effect] = [replace(use.effect, array=name, subscripts=subscripts)]

    def _add_ranks(self, operand: Operand) -> None:
        name, origins = self._window(operand, "i64", 1)
        use = next(use for use in operand.uses if isinstance(use.effect, Store))
        rank = ZERO
        for depth in range(self._cycle.depth, self._cycle.statements[use.member].depth):
            rank = rank * radix(depth) + loop_index(depth)
        subscripts = tuple(map(_shifted, use.subscripts, origins))
        store = Store(use.effect.guard, use.effect.line, name, subscripts, rank, use.effect.in_bounds)
        self._moved[use.member, use.effect].append(store)

    def body(self, member: int) -> tuple[Effect, ...]:
        def moved(access: Load | Store) -> Iterator[Effect]:
            if (member, access) in self._moved:
                yield from self._moved[member, access]
                return
            array = self._program.scop.arrays[access.array]
            dropped = outer_axes(array, self._cycle.depth)
            self.arrays[access.array] = replace(array, scope=array.scope - dropped)
            yield replace(access, subscripts=access.subscripts[dropped:])

        return map_accesses(self._cycle.statements[member].body, moved)


def _shifted(subscript: Expr, origin: Expr) -> Expr:
    """With the constant last, where the mappings look for it."""
    if subscript.op == "add" and subscript.args[1].op == "const":
        return subscript.args[0] - origin + subscript.args[1]
    return ZERO - origin + subscript if subscript.op == "const" else subscript - origin
