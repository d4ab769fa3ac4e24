"""Keep a row in its team's registers from one shared loop to the next.

    for j: s += a[i, j]; for j: a[i, j] /= s   ->   r = the lane's a[i, j]; for r: s += r; for r: a[i, j] = r / s

A lane has the same elements in each loop. What a long row has beyond its registers goes through memory as before.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...scop.effects import Load, Store, While, accesses, operands
from ...scop.expr import BYTES, TRUE, Expr, Substitution, const, index, postorder, select
from ...scop.names import SCHEDULED, PointIndex
from ..analysis.linear import Linear
from ..analysis.loop_bounds import Range
from ..analysis.nesting import Nest, instances
from ..mapping.accumulators import WARP
from ..mapping.launch import Launch
from ..mapping.serial import Cell, Place, Register
from ..plan.nodes import Let, Step, load, store, unrolled, when

_MOST_BYTES, _MOST_SLOTS = 128, 16
"""Of a thread. That leaves it half of the 64 registers that a full multiprocessor has for each."""
_GROUP = 4
"""So many elements are skipped by one test, where a row is short."""
_MOST_OPERATIONS = 60
"""Of a loop, whose body is repeated for each element."""
_COLUMN, _QUARTER, _ELEMENT = map(index, ("z2", "z3", "z4"))
_SLOT = _QUARTER * _GROUP + _ELEMENT


@dataclass(frozen=True)
class _Use:
    nest: Nest
    access: Load | Store
    is_certain: bool
    """Whether every iteration makes the access."""


class RowRegisters:
    def __init__(self, launch: Launch, shared: Sequence[Nest]) -> None:
        self._launch, self._space = launch, launch.space
        self._rows: list[list[_Use]] = []
        size = 0
        for uses in self._uses(shared).values():
            more = max(BYTES[self._space.type_of(uses[0].access.array)], 4)
            if self._is_reused(uses) and (size + more) * _GROUP <= _MOST_BYTES:
                self._rows.append(uses)
                size += more
        self.slots = min(_MOST_BYTES // size // _GROUP * _GROUP, _MOST_SLOTS) if size else 0
        """The elements of each row that a lane keeps."""
        self._memories = [self._space.stack(self._space.type_of(row[0].access.array), self.slots) for row in self._rows]

    @staticmethod
    def of(launch: Launch, shared: Sequence[Nest]) -> RowRegisters | None:
        """None unless two loops have a row in common."""
        rows = RowRegisters(launch, shared)
        return rows if rows.slots else None

    def _uses(self, shared: Sequence[Nest]) -> dict[tuple[Cell, Range], list[_Use]]:
        """Those of each cell, in the order of the code, by loops with the same range."""
        scanner, found = self._launch.inside(self._launch.body.axes), dict[tuple[Cell, Range], list[_Use]]()
        for nest in (nest for nest in shared if nest in self._launch.body.parts and _is_light(nest)):
            bounds, inside = nest.range(scanner)
            renamed = Substitution({bounds.index: _COLUMN})
            for member in instances([nest]):
                always = inside.guard([member.points])[0] is TRUE
                for access in accesses(member.body):
                    key = (access.array, tuple(map(renamed, access.subscripts))), replace(bounds, index=_COLUMN)
                    is_certain = always and not access.guard
                    found.setdefault(key, []).append(_Use(nest, access, is_certain))
        return found

    def _is_reused(self, uses: Sequence[_Use]) -> bool:
        """Whether several loops use a row of the point's own, and nothing could see that it is not in memory."""
        first, subscripts = uses[0], uses[0].access.subscripts
        if len({use.nest for use in uses}) < 2 or not all(each.varies_only_with(*SCHEDULED) for each in subscripts):
            return False
        moves = any(Linear.of(each).slope(index(first.nest.name)) for each in subscripts)
        if not moves or not any(each.varies_with(PointIndex) for each in subscripts):
            return False
        stores = [use for use in uses if isinstance(use.access, Store)]
        if any(use.access.in_bounds for use in uses) or not all(use.is_certain for use in (first, *stores)):
            return False
        everywhere = [a for m in self._launch.members for a in accesses(m.body) if a.array == first.access.array]
        return len(everywhere) == len(uses) or not any(isinstance(access, Store) for access in everywhere)

    def keeps(self, nest: Nest) -> bool:
        return any(use.nest is nest for row in self._rows for use in row)

    def fetching(self, nest: Nest, bounds: Range, lane: Expr, lanes: Expr) -> list[Step]:
        """The loads of the rows that begin with this loop. None waits for another."""
        steps: list[Step] = []
        for (first, *_), memory in zip(self._rows, self._memories, strict=True):
            if first.nest is nest and isinstance(first.access, Load):
                steps += [first.access, store(memory, _SLOT, first.access.result)]
        return self._each_slot(bounds, lane, lanes, steps)

    def running(
        self, nest: Nest, place: Place, bounds: Range, lane: Expr, lanes: Expr, body: Callable[[Place], list[Step]]
    ) -> list[Step]:
        """The first iterations of a lane. Only the last loop that writes a row stores it, and none a private one."""
        registers, storing = dict(place.registers), list[Step]()
        for row, memory in zip(self._rows, self._memories, strict=True):
            for access in (use.access for use in row if use.nest is nest):
                registers[access.array, access.subscripts] = Register(memory, _SLOT, None)
            last = next((use for use in reversed(row) if isinstance(use.access, Store)), None)
            if last and last.nest is nest and isinstance(last.access, Store):
                value = self._space.var(last.access.value.type)
                is_private = last.access.array in self._space.private
                storing += [] if is_private else [load(memory, _SLOT, value), replace(last.access, value=value)]
        return self._each_slot(bounds, lane, lanes, [*body(replace(place, registers=registers)), *storing])

    def _each_slot(self, bounds: Range, lane: Expr, lanes: Expr, steps: Sequence[Step]) -> list[Step]:
        """A warp takes a piece of the row, so that a lane's elements lie at constant distances."""
        if not steps:
            return []
        within, left = lane & const(WARP - 1), self._space.index()
        first = bounds.start + (lane - within) * self.slots + within
        element = [Let(bounds.index, first + _SLOT * WARP), *when(left > _SLOT * WARP, steps)]
        group = when(left > _QUARTER * (_GROUP * WARP), [unrolled(_ELEMENT, _GROUP, element)])
        return when(lanes >= WARP, [Let(left, bounds.stop - first), unrolled(_QUARTER, self.slots // _GROUP, group)])

    def held(self, lanes: Expr) -> Expr:
        """The elements of a row that a team keeps. One with less than a warp has rows that stay in the cache."""
        return select(lanes >= WARP, lanes * self.slots, 0)


def _is_light(nest: Nest) -> bool:
    effects = [effect for member in instances([nest]) for effect in member.body]
    nodes = [node for node in postorder(operands(effects)) if node.args and node.free]
    has_loops = any(isinstance(each, Nest | While) for each in (*nest.parts, *effects))
    return not has_loops and len(nodes) <= _MOST_OPERATIONS
