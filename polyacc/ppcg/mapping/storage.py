"""Where each array lives, with array contraction of temporaries, and the offset of an element there."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import islpy as isl

from ...scop.affine import outputs
from ...scop.dependences import union
from ...scop.effects import Effect, Load, Store, map_accesses
from ...scop.expr import ONE, ZERO, Expr, dot, maximum, product, select
from ...scop.floats import exceeds, volume
from ...scop.memory import element_strides
from ...scop.model import Array, Scop
from ..plan.nodes import Memory, Primitive, Step, map_steps
from ..scheduling.schedule import Node, Parallel, Placed, kernels

MOST_ON_STACK = 256
"""Elements of a private array. A larger one, or one whose size is a parameter, lies in global memory."""


@dataclass(frozen=True)
class Layout:
    memory: Memory
    strides: tuple[Expr, ...] = ()
    """One for each subscript. A missing one is zero."""
    origin: Expr = ZERO

    def offset(self, subscripts: Sequence[Expr]) -> Expr:
        return self.origin + dot(subscripts, self.strides)


def row_major(extents: Sequence[Expr], unit: Expr = ONE) -> tuple[Expr, ...]:
    return tuple(product(extents[k + 1 :]) * unit for k in range(len(extents)))


def own_extents(array: Array) -> list[Expr]:
    return [maximum(extent, 0) for extent in array.extents]


class Storage:
    """What the schedule implies for the temporaries of a SCoP."""

    def __init__(self, scop: Scop, nodes: Sequence[Node]) -> None:
        self._scop = scop
        self._uses: dict[str, list[tuple[Parallel, tuple[int, ...], Placed, isl.Map]]] = {}
        for kernel, position in kernels(nodes):
            for member in kernel.members:
                for access in member.statement.accesses:
                    self._uses.setdefault(access.array, []).append((kernel, position, member, access.relation))

    def private_extents(self, name: str, kernel: Parallel) -> list[Expr] | None:
        """The shape of the one copy that a point of `kernel` needs, if no other point shares the elements."""
        array, uses = self._scop.arrays[name], self._uses[name]
        if not array.temporary or any(user is not kernel for user, *_ in uses):
            return None
        owners = union(relation.reverse().apply_range(member.place) for *_, member, relation in uses)
        if array.extents and owners.is_single_valued() and owners.is_injective():
            return []
        by_scope = owners.project_out(isl.dim_type.in_, array.scope, len(array.extents))
        return own_extents(array) if by_scope.is_single_valued() else None

    def lasting(self, name: str) -> Layout:
        """The layout of an array that outlives a kernel."""
        array = self._scop.arrays[name]
        if array.buffer:
            return Layout(Memory("argument", array.type, buffer=array.buffer), tuple(element_strides(array.buffer)))
        if array.output is not None:
            return Layout(Memory("status", array.type, word=1 + array.output))
        touched = union(relation.range() for *_, relation in self._uses[name])
        touched = touched.project_out(isl.dim_type.set, array.scope, len(array.extents))
        used, reused = self._scop.from_isl.condition(touched), self._reused(name)
        bounds = [(ZERO, ZERO) if k in reused else self._scop.from_isl.bounds(touched, k) for k in range(array.scope)]
        extents = [last - first + 1 for first, last in bounds] + own_extents(array)
        strides = [ZERO if k in reused else stride for k, stride in enumerate(row_major(extents))]
        origin = ZERO - dot((first for first, _ in bounds), strides)
        return Layout(Memory("global", array.type, _size(used, extents)), tuple(strides), origin)

    def _reused(self, name: str) -> set[int]:
        """The subscripts that only count host loops, between whose iterations no element stays live."""
        array, uses = self._scop.arrays[name], self._uses[name]
        positions = zip(*(position[:-1] for _, position, *_ in uses), strict=False)
        shared = next((k for k, column in enumerate([*positions, ()]) if len(set(column)) != 1))
        for depth in range(shared, 0, -1):
            times = union(
                relation.reverse().apply_range(outputs(member.time, 0, depth)) for *_, member, relation in uses
            )
            if times.is_single_valued():
                return {k for k in range(array.scope) if outputs(times.reverse(), k, k + 1).is_single_valued()}
        return set()


def _size(used: Expr, extents: Sequence[Expr]) -> Expr:
    """The number of elements. One that would overflow becomes a number that no allocation can meet."""
    return select(used, select(exceeds(2**56, volume(extents)), product(extents), 2**56), 0)


def address(steps: Iterable[Step], layouts: Mapping[str, Layout]) -> tuple[Step, ...]:
    """Replace the subscripts of the arrays in `layouts` by offsets."""

    def offset(array: str, subscripts: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return (layouts[array].offset(subscripts),) if array in layouts else subscripts

    def flat(access: Load | Store) -> list[Load | Store]:
        access = replace(access, element=access.subscripts) if isinstance(access, Store) else access
        return [replace(access, subscripts=offset(access.array, access.subscripts))]

    def addressed(step: Step) -> Iterable[Step] | None:
        if isinstance(step, Effect):
            return map_accesses([step], flat)
        return [step.addressed(offset)] if isinstance(step, Primitive) else None

    return map_steps(steps, addressed)
