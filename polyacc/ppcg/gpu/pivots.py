"""Blocked Floyd-Warshall: 32 pivots at a time, so that the bulk of their rounds is a tiled product.

    for k: launch(each cell)   ->   for K: launch(the pivots' tile); launch(their rows and columns); launch(the rest)

The usual blocked algorithm reads those rows and columns as they are after all 32 rounds. That is right only for
some semirings, and not with a negative cycle, a NaN or an overflow. We record them as they are in each round,
before and after their own update, so every cell sees the very values that it sees in the source.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...scop.affine import as_parameters, host_index, loop_index, point_index
from ...scop.effects import Effect, Load, Store, accesses, map_accesses
from ...scop.expr import (
    TRUE,
    ZERO,
    Expr,
    Substitution,
    all_of,
    as_number,
    ceil_div,
    conjuncts,
    index,
    make,
    minimum,
    select,
)
from ...scop.model import Scop
from ..analysis.nesting import Instance, instance_of
from ..mapping.geometry import by_contiguity
from ..mapping.launch import Launch
from ..mapping.serial import Place, serial
from ..plan.nodes import BLOCK, THREAD, Barrier, If, Let, Loop, Step, for_range, load, rolled, store, unrolled, when
from ..plan.straight_line import straightened
from ..scheduling.pivots import Rounds
from ..scheduling.schedule import Placed

_PIVOTS, _WIDE, _THREADS = 32, 64, 256
_ROUNDS, _PHASE, _SLOT, _ROUND, _K = host_index(0), host_index(1), index("s0"), index("s1"), loop_index(0)
_CORNER, _WITHIN = (index("t0"), index("t1")), (index("u0"), index("u1"))

Side = tuple[str, int]
"""An array, and the axis whose index the pivot replaces."""


def _in_one_round(scop: Scop, member: Placed) -> Instance:
    """The subscripts keep their pivot and their cell apart, even under a condition that makes the two equal."""
    cell = Substitution({loop_index(1): point_index(0), loop_index(2): point_index(1)})
    return replace(instance_of(scop, member), body=member.statement.rewritten(cell).body, reductions={})


class RoundTiler:
    """A thread keeps its cells in registers. Pairs have the contiguous axis first."""

    def __init__(self, launch: Launch, kernel: Rounds) -> None:
        self._launch, self._space, scop = launch, launch.space, launch.space.scop
        space, members = launch.space, [_in_one_round(scop, member) for member in kernel.members]
        self._point = [point_index(0), point_index(1)][:: 1 if by_contiguity(launch)[0].index is point_index(0) else -1]
        self._first, last = scop.from_isl.bounds(kernel.values, 0)
        self._stop, scanner = last + 1, launch.scanner
        for name in (*self._point, _K):
            scanner = scanner.knowing(name, given=as_parameters(kernel.values, [name.value]))
        effects = straightened(serial(members, Place(space, scanner)))
        assert effects
        self._effects = effects
        stores = (a for a in accesses(self._effects) if isinstance(a, Store) and not scop.arrays[a.array].scope)
        self._cells = {access.array: access.subscripts for access in stores}
        self._registers = {name: space.stack(space.type_of(name), _WIDE * _WIDE // _THREADS) for name in self._cells}
        sides = dict.fromkeys(filter(None, map(self._side, accesses(self._effects))))
        self._early = kernel.early
        self._tiles = ceil_div(self._stop - self._first, _PIVOTS)
        self._pitch = ceil_div(self._stop - self._first, _WIDE) * _WIDE
        size = select(launch.scanner.from_isl.condition(kernel.values), self._pitch * (2 * _PIVOTS), 0)
        self._records = {side: space.lasting(space.type_of(side[0]), size) for side in sides}
        """By version, round and the other axis."""
        self._shared = {side: space.shared(space.type_of(side[0]), _PIVOTS * _WIDE) for side in sides}
        """For each round, both versions along a small tile, or one along a wide tile."""
        self._wide: dict[tuple[Side, bool], str] = {}
        """For a wide tile, by side and by whether it is read early. A side that is read both ways needs more memory."""
        for access in accesses(effects):
            if isinstance(access, Load) and (side := self._side(access)):
                key, is_taken = (side, access.result in self._early), self._shared[side] in self._wide.values()
                if key not in self._wide:
                    self._wide[key] = (
                        space.shared(access.result.type, _PIVOTS * _WIDE) if is_taken else self._shared[side]
                    )
        self._count = minimum(self._stop - self._first - _ROUNDS * _PIVOTS, _PIVOTS)

    def _side(self, access: Load | Store) -> Side | None:
        if access.array not in self._cells or _K not in access.subscripts:
            return None
        return access.array, self._point.index(self._cells[access.array][access.subscripts.index(_K)])

    def launches(self) -> list[Step]:
        space, wide = self._space, self._pitch // _WIDE
        space.put_small_on_stack()
        grid = select(_PHASE.equals(0), 1, select(_PHASE.equals(1), self._tiles * 2, wide * wide))
        body = [If(_PHASE < 2, tuple(self._near_pivots()), tuple(self._bulk(wide)))]
        summary = f"{_PIVOTS} rounds at once, their bulk in tiles of {_WIDE} x {_WIDE} points"
        kernel = space.kernel(self._launch.line, summary, body, [grid], _THREADS)
        pivots = self._launch.scanner.range(_K.value, self._launch.points)[0]
        first, stop = (pivots.start - self._first) // _PIVOTS, ceil_div(pivots.stop - self._first, _PIVOTS)
        return [for_range(_ROUNDS, first, stop, [for_range(_PHASE, 0, 3, [kernel])])]

    def _each_cell(self, side: int, steps: Sequence[Step]) -> Loop:
        """Of a square tile. In a wide one, each thread has four rows by four columns."""
        lanes, columns = (16, 4) if side == _WIDE else (side, 1)
        column = THREAD[0] % lanes + _SLOT % columns * lanes
        row = THREAD[0] // lanes + _SLOT // columns * (_THREADS // lanes)
        bind: list[Step] = [*map(Let, _WITHIN, (column, row))]
        bind += (Let(p, self._first + corner + u) for p, corner, u in zip(self._point, _CORNER, _WITHIN, strict=True))
        return unrolled(_SLOT, side * side // _THREADS, [*bind, *steps])

    def _each_round(self, steps: Sequence[Step]) -> Loop:
        return rolled(_ROUND, 0, self._count, [Let(_K, self._first + _ROUNDS * _PIVOTS + _ROUND), *steps])

    @property
    def _in_range(self) -> Expr:
        return all_of(name < self._stop for name in self._point)

    def _with_cells(self, side: int, active: Expr, steps: Sequence[Step]) -> list[Step]:
        """The thread's `active` cells are in its registers while the steps run."""
        before: list[Step] = []
        after: list[Step] = []
        for name, cell in self._cells.items():
            value, extents = self._space.var(self._space.type_of(name)), self._space.scop.arrays[name].extents
            guard = conjuncts(active, *((s >= 0) & (s < extent) for s, extent in zip(cell, extents, strict=True)))
            before += [Load(guard, 0, name, cell, value), store(self._registers[name], _SLOT, value)]
            after += [load(self._registers[name], _SLOT, value), Store(guard, 0, name, cell, value)]
        return [self._each_cell(side, before), *steps, self._each_cell(side, after)]

    def _update(self, near: bool) -> tuple[Effect, ...]:
        """One round of one cell. Only `near` the pivots can it be in their row or column itself."""

        def redirect(access: Load | Store) -> Iterator[Effect]:
            if isinstance(access, Load) and (side := self._side(access)):
                own, later = self._point[side[1]].equals(_K), as_number(self._point[side[1]] > _K)
                is_early = access.result in self._early
                is_current, memory = near and not is_early, self._shared[side] if near else self._wide[side, is_early]
                position = _ROUND * _WIDE + _WITHIN[1 - side[1]] + (later * _PIVOTS if is_current else 0)
                if is_current:  # an earlier statement of the same round may have changed it
                    kept, value = self._space.stack(access.result.type), self._space.var(access.result.type)
                    yield from (load(memory, position, value, ~own), store(kept, 0, value))
                    yield from (load(self._registers[side[0]], _SLOT, value), store(kept, 0, value, own))
                yield load(kept, 0, access.result) if is_current else load(memory, position, access.result)
            elif access.array in self._cells:
                yield replace(access, array=self._registers[access.array], subscripts=(_SLOT,))
            else:
                yield access

        return map_accesses(self._effects, redirect)

    def _copy(self, side: Side, memory: str, version: Expr | None, inwards: bool) -> Loop:
        """Between the records and shared memory: one version for a wide tile, or else both."""
        turn, value, column = self._space.index(), self._space.var(self._space.type_of(side[0])), THREAD[0] % _WIDE
        row = THREAD[0] // _WIDE + turn * (_THREADS // _WIDE)
        version, along = (version, column) if version else (column // _PIVOTS, column % _PIVOTS)
        recorded = self._records[side], (version * _PIVOTS + row) * self._pitch + _CORNER[1 - side[1]] + along
        source, target = [recorded, (memory, row * _WIDE + column)][:: 1 if inwards else -1]
        steps = load(*source, value, row < self._count), store(*target, value)
        return unrolled(turn, _PIVOTS * _WIDE // _THREADS, steps)

    def _publish(self, version: int) -> list[Step]:
        steps: list[Step] = []
        for (name, axis), memory in self._shared.items():
            position = _ROUND * _WIDE + _WITHIN[1 - axis] + version * _PIVOTS
            steps += self._space.move(self._registers[name], _SLOT, memory, position, self._point[axis].equals(_K))
        return steps

    def _near_pivots(self) -> list[Step]:
        """A small tile that has the pivots' rows, their columns, or both. It records those, and reads the others."""
        pivots, stage, other = _ROUNDS * _PIVOTS, self._space.index(), BLOCK[0] // 2 * _PIVOTS
        corners = [select(_PHASE.equals(0) | (BLOCK[0] % 2).equals(axis), pivots, other) for axis in range(2)]
        has = {side: _CORNER[side[1]].equals(pivots) for side in self._shared}
        # The pivot goes first, then its row and column, and then the cells that need those.
        due = (as_number(~self._point[0].equals(_K)) + as_number(~self._point[1].equals(_K))).equals(stage)
        staged = self._each_cell(_PIVOTS, when(due, [*when(self._in_range, self._update(True)), *self._publish(1)]))
        one_round = [
            self._each_cell(_PIVOTS, self._publish(0)),
            rolled(stage, _PHASE, 3, [Barrier(), staged]),
        ]
        steps = [
            *(step for side in has for step in when(~has[side], [self._copy(side, self._shared[side], None, True)])),
            *self._with_cells(_PIVOTS, self._in_range, [self._each_round(one_round)]),
            Barrier(),
            *(step for side in has for step in when(has[side], [self._copy(side, self._shared[side], None, False)])),
        ]
        return [*map(Let, _CORNER, corners), *when(_PHASE.equals(0) | ~other.equals(pivots), steps)]

    def _bulk(self, count: Expr) -> list[Step]:
        """Half of a wide tile may be near the pivots and done. The rest lies wholly before them or after them."""
        corners = (make(op, "i64", BLOCK[0], count) * _WIDE for op in ("urem", "udiv"))
        apart = (~((corner + u) // _PIVOTS).equals(_ROUNDS) for corner, u in zip(_CORNER, _WITHIN, strict=True))
        active, update = self._in_range & all_of(apart), self._update(False)
        own = {*self._space.memories, *self._space.private}
        speculable = all(isinstance(effect, Load | Store) and effect.array in own for effect in update)
        later = [as_number(corner // _PIVOTS + 1 > _ROUNDS) for corner in _CORNER]
        rounds = self._each_round([self._each_cell(_WIDE, when(TRUE if speculable else active, update))])
        copies = [
            self._copy(side, memory, ZERO if is_early else later[side[1]], inwards=True)
            for (side, is_early), memory in self._wide.items()
        ]
        return [*map(Let, _CORNER, corners), *self._with_cells(_WIDE, active, [*copies, Barrier(), rounds])]
