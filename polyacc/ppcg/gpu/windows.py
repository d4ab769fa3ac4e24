"""The cells of an array that one tile of a band touches, as a box in shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import islpy as isl
import numpy as np

from ...scop.affine import as_parameters, dimensions
from ...scop.dependences import union
from ...scop.effects import Effect, Load, Store, accesses, written
from ...scop.expr import BYTES, FALSE, TRUE, Expr, all_of, conjuncts, const, dot, index, total
from ...scop.model import Array, Scop
from ...scop.names import HostIndex
from ..analysis.linear import Linear
from ..mapping.workspace import Workspace
from ..plan.nodes import THREAD, Let, Loop, Step, load, rolled, store, unrolled, when
from ..scheduling.bands import Band, Row, as_text

_FURTHEST, _STEEPEST = 16, 8
"""Accesses that are further apart, or take longer strides, would leave most of a box unused."""


@dataclass(frozen=True, eq=False)
class Footprint:
    """Accesses to `array[slopes @ coordinates + base + offset]`, which differ only in their offsets."""

    name: str
    array: Array
    slopes: tuple[Row, ...]
    base: tuple[Expr, ...]
    offsets: dict[Load | Store, Row]

    @property
    def reads(self) -> set[Row]:
        return {offset for access, offset in self.offsets.items() if isinstance(access, Load)}

    @property
    def writes(self) -> set[Row]:
        return {offset for access, offset in self.offsets.items() if isinstance(access, Store)}

    def box(self, sizes: Sequence[int]) -> list[range]:
        """For the tile whose coordinates start at 0, and without the base."""
        reaches = [[slope * (size - 1) for slope, size in zip(row, sizes, strict=True)] for row in self.slopes]
        return [
            range(sum(min(r, 0) for r in reach) + min(shifts), sum(max(r, 0) for r in reach) + max(shifts) + 1)
            for reach, shifts in zip(reaches, zip(*self.offsets.values(), strict=True), strict=True)
        ]

    def shared_bytes(self, sizes: Sequence[int]) -> int:
        """An upper bound, with the padding and the flags."""
        lengths = sorted(map(len, self.box(sizes)))
        return (lengths[0] + 1) * math.prod(lengths[1:]) * (BYTES[self.array.type] + bool(self.writes)) + 32

    def cells(self, offset: Row) -> isl.Map:
        """From the band's coordinates to the cell at `offset`."""
        names = [f"i{k}" for k in range(len(self.slopes[0]))]
        values = (f"{as_text(row, names)} + {shift}" for row, shift in zip(self.slopes, offset, strict=True))
        return isl.Map(f"{{ [{', '.join(names)}] -> [{', '.join(values)}] }}")

    @property
    def is_ordered(self) -> bool:
        """Whether no tile would read what another on its diagonal writes, even if the loops had no bounds."""
        rank = len(self.slopes[0])
        sides = (" and ".join(f"i{k} {sign} 0" for k in range(rank)) for sign in (">=", "<="))
        ordered = isl.Set(f"{{ [{dimensions(rank)}] : {' or '.join(f'({side})' for side in sides)} }}")
        return all(
            self.cells(read).apply_range(self.cells(write).reverse()).deltas().is_subset(ordered)
            for read in self.reads
            for write in self.writes
        )


def footprints(scop: Scop, effects: Sequence[Effect], band: Band, indices: Sequence[Expr]) -> list[Footprint]:
    """Those that can be kept in shared memory. For an array that changes, that takes all its accesses."""
    groups: dict[object, Footprint] = {}
    for access in accesses(effects):
        array, forms = scop.arrays.get(access.array), [Linear.of(subscript) for subscript in access.subscripts]
        slopes = [[form.slope(name) for name in indices] for form in forms]
        moves = any(map(any, slopes)) and not any(None in row for row in slopes)
        if not array or array.scope or access.in_bounds or not moves:
            continue
        base = tuple(form.without(indices) for form in forms)
        if all(part.varies_only_with(HostIndex) for part in base):
            in_band = tuple(map(tuple, (np.array(slopes) @ band.inverse).tolist()))
            group = groups.setdefault((access.array, in_band, base), Footprint(access.array, array, in_band, base, {}))
            group.offsets[access] = tuple(form.constant for form in forms)
    changing = written(effects)
    return [
        group
        for group in groups.values()
        if np.ptp(list(group.offsets.values()), axis=0).max() <= _FURTHEST
        if np.abs(group.slopes).max() <= _STEEPEST
        if group.name not in changing
        or (all(a in group.offsets for a in accesses(effects) if a.array == group.name) and group.is_ordered)
    ]


class Window:
    """Beside each cell that may change lies a flag, so that a tile stores back just what it has written."""

    def __init__(
        self, space: Workspace, footprint: Footprint, sizes: Sequence[int], origin: Sequence[Expr], threads: int
    ) -> None:
        self._space, self._footprint, self._sizes, self._threads = space, footprint, sizes, threads
        self._box = footprint.box(sizes)
        self._corner = [dot(origin, row) + base for row, base in zip(footprint.slopes, footprint.base, strict=True)]
        axes = range(len(self._box))
        self._fastest_first = list(axes if footprint.array.contiguous_axis == 0 else reversed(axes))
        self._strides, size = max(map(self._layout, (0, 1)), key=lambda layout: self._lane_stride(layout[0]) % 2)
        self._memory = space.shared(footprint.array.type, size)
        self._flags = space.shared("i1", size) if footprint.writes else None
        self._cell = [index(f"c{axis}") for axis in axes]

    def _layout(self, padding: int) -> tuple[Row, int]:
        """The stride of each axis, and the size. The padding goes to the longest axis that is not the slowest."""
        strides, size = {}, 1
        padded = max(self._fastest_first[:-1], key=lambda axis: len(self._box[axis]), default=None)
        for axis in self._fastest_first:
            strides[axis] = size
            size *= len(self._box[axis]) + padding * (axis == padded)
        return tuple(strides[axis] for axis in sorted(strides)), size

    def _lane_stride(self, strides: Row) -> int:
        """Neighbouring threads lie across a diagonal. At an odd distance, they use different banks."""
        return sum((row[-2] - row[-1]) * stride for row, stride in zip(self._footprint.slopes, strides, strict=True))

    def _position(self, cell: Sequence[Expr]) -> Expr:
        return total((c - side.start) * stride for c, side, stride in zip(cell, self._box, self._strides, strict=True))

    def redirect(self, access: Load | Store, within: Sequence[Expr]) -> Iterator[Effect]:
        """The access of the point at the coordinates `within` the tile."""
        steps = (np.array(self._strides) @ self._footprint.slopes).tolist()
        position = dot(within, steps) + self._position([const(shift) for shift in self._footprint.offsets[access]])
        yield replace(access, array=self._memory, subscripts=(position,))
        if self._flags and isinstance(access, Store):
            yield store(self._flags, position, TRUE, *access.guard)

    @property
    def _rows(self) -> tuple[int, int]:
        """The length of the rows in which the box is copied, and how many of them the block copies in a turn."""
        first, *others = (len(self._box[axis]) for axis in self._fastest_first)
        length = first if others and first <= self._threads else 1
        return length, self._threads // length

    @property
    def _turns(self) -> int:
        return -(-math.prod(map(len, self._box)) // math.prod(self._rows))

    def _each_cell(self, turn: Expr, steps: Sequence[Step]) -> list[Step]:
        """One turn. A thread keeps to its column, so that little has to be computed again for the next."""
        (length, rows), axes = self._rows, list(self._fastest_first)
        row = THREAD[0] // length + turn * rows
        inside = (THREAD[0] < length * rows) & (row < math.prod(map(len, self._box)) // length)
        cell = {axes.pop(0): THREAD[0] % length} if length > 1 else {}
        for axis in axes[:-1]:
            cell[axis], row = row % len(self._box[axis]), row // len(self._box[axis])
        cell[axes[-1]] = row
        return [*(Let(self._cell[k], value + self._box[k].start) for k, value in cell.items()), *when(inside, steps)]

    @property
    def _subscripts(self) -> tuple[Expr, ...]:
        return tuple(corner + cell for corner, cell in zip(self._corner, self._cell, strict=True))

    def _is_read(self) -> Expr:
        """The corners of the box may belong to other tiles of the diagonal, and its edges to no array."""
        footprint, rank = self._footprint, len(self._sizes)
        inside = all_of((s >= 0) & (s < n) for s, n in zip(self._subscripts, footprint.array.extents, strict=True))
        if not footprint.reads or not footprint.writes:
            return inside if footprint.reads else FALSE
        sides = " and ".join(f"0 <= i{k} < {size}" for k, size in enumerate(self._sizes))
        tile = isl.Set(f"{{ [{dimensions(rank)}] : {sides} }}")
        cells = union(tile.apply(footprint.cells(offset)) for offset in sorted(footprint.reads))
        return inside & self._space.scop.from_isl.condition(as_parameters(cells, [c.value for c in self._cell]))

    def fill(self) -> tuple[Step, Step]:
        """The loads, none of which waits for another, and their stores to shared memory."""
        space, type = self._space, self._footprint.array.type
        turn, value, kept = space.index(), space.var(type), space.stack(type, self._turns)
        position, guard = self._position(self._cell), conjuncts(self._is_read())
        fetch = Load(guard, 0, self._footprint.name, self._subscripts, value), store(kept, turn, value)
        deposit: list[Step] = [load(kept, turn, value), store(self._memory, position, value)]
        deposit += [store(self._flags, position, FALSE)] if self._flags else []
        first, second = (unrolled(turn, self._turns, self._each_cell(turn, steps)) for steps in (fetch, deposit))
        return first, second

    def flush(self) -> list[Loop]:
        if not self._flags:
            return []
        space, position = self._space, self._position(self._cell)
        turn, changed, value = space.index(), space.var("i1"), space.var(self._footprint.array.type)
        loads = load(self._flags, position, changed), load(self._memory, position, value)
        copy = *loads, Store((changed,), 0, self._footprint.name, self._subscripts, value)
        return [rolled(turn, 0, self._turns, self._each_cell(turn, copy))]
