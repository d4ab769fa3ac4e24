"""Vectorised loads and stores: a thread takes a run of neighbouring points, and moves their elements at once.

    for i in range(t, n, T): b[i] = f(a[i])   ->   for i in range(8 t, n, 8 T): b[i:i + 8] = f(a[i:i + 8])

With one element of 1 or 2 bytes for each thread, too few bytes are on their way to keep the memory busy.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...scop.effects import Load, Store, Trap
from ...scop.expr import BYTES, ONE, ZERO, Expr, Substitution, all_of, const, minimum, postorder, select
from ...scop.functions import LIBM
from ...scop.names import HostIndex, PointIndex
from ..analysis.linear import Linear
from ..analysis.loop_bounds import Range
from ..mapping.accumulators import WARP
from ..mapping.workspace import Workspace
from ..plan.async_copy import VECTOR_BYTES, Aligned, Run, plain_accesses
from ..plan.nodes import BLOCK, THREAD, Atomic, If, Let, Loop, Step, own_operands, rolled, walk_steps

_SHORTEST = 4
"""Shorter runs gain nothing over the loads of four bytes that they go with."""
_MOST_OPERATIONS, _FUNCTION = 800, 30
"""Of all the points of a run, whose code is repeated, and those that a library function counts for."""


@dataclass(frozen=True)
class Runs:
    space: Workspace
    axis: Range
    body: tuple[Step, ...]
    streams: tuple[Load | Store, ...]
    """One access of each array that goes along the axis."""
    length: int

    @staticmethod
    def of(space: Workspace, axis: Range, body: Sequence[Step]) -> Runs | None:
        """None unless the body is short and has no loop, and each point takes its own element of narrow arrays."""
        steps = list(walk_steps(body))
        if not all(isinstance(step, Let | Load | Store | Trap | Atomic | If) for step in steps):
            return None
        streams = _streams(space, axis.index, body)
        if not streams or all(space.type_of(each.array) not in ("i8", "i16") for each in streams):
            return None
        nodes = postorder([value for step in steps for value in own_operands(step)], lambda node: bool(node.free))
        operations = sum(_FUNCTION if node.value in LIBM else 1 for node in nodes if node.free)
        widest = max(BYTES[space.type_of(each.array)] for each in streams)
        length = 1 << max(min(VECTOR_BYTES // widest, _MOST_OPERATIONS // operations), 1).bit_length() - 1
        if length < _SHORTEST or (axis.count is not None and axis.count < WARP * length):
            return None
        return Runs(space, axis, tuple(body), tuple(streams), length)

    @property
    def width(self) -> Expr:
        """The points of a thread. On a short axis it has one."""
        return select(self.axis.extent >= WARP * self.length, self.length, ONE)

    def loop(self, threads: Expr, blocks: Expr) -> Loop:
        """Where a block's points are ragged or misaligned, neighbouring threads take neighbouring ones instead."""
        space, axis, chunk = self.space, self.axis, self.space.index()
        span, lane, place = threads * self.width, space.index(), space.index()
        tests = [self._aligned(each, axis.start + chunk) for each in self.streams]
        is_whole = (self.width > 1) & (chunk + span <= axis.extent) & all_of(test.result for test in tests)
        point = Let(axis.index, axis.start + chunk + THREAD[0] * self.length + lane)
        arrays = frozenset(each.array for each in self.streams)
        run = Run(lane, ZERO, const(self.length), (point, *self.body), arrays=arrays)
        stop = minimum(chunk + span, axis.extent)
        singly = Loop(place, chunk + THREAD[0], stop, (Let(axis.index, axis.start + place), *self.body), threads)
        return rolled(chunk, BLOCK[0] * span, axis.extent, [*tests, If(is_whole, (run,), (singly,))], blocks * span)

    def _aligned(self, access: Load | Store, first: Expr) -> Aligned:
        start, second = (tuple(map(Substitution({self.axis.index: first + k}), access.subscripts)) for k in (0, 1))
        return Aligned(self.space.var("i1"), access.array, self.length, (start,), second)


def _streams(space: Workspace, axis: Expr, body: Sequence[Step]) -> list[Load | Store] | None:
    """None if an access follows the axis in another way, since runs would spread a warp's addresses."""
    accesses = (step for step in walk_steps(body) if isinstance(step, Load | Store | Atomic))
    along = (each.array for each in accesses if any(axis.value in subscript.free for subscript in each.subscripts))
    moving = [name for name in dict.fromkeys(along) if name not in space.private]
    plain, defined = plain_accesses(body), {step.name.value for step in walk_steps(body) if isinstance(step, Let)}
    for name in moving:
        array = space.scop.arrays.get(name)
        if not array or name not in plain or array.type == "i1" or array.scope:
            return None
        subscripts = plain[name].subscripts
        if not all(
            each.varies_only_with(HostIndex, PointIndex) and defined.isdisjoint(each.free) for each in subscripts
        ):
            return None
        if [Linear.of(each).slope(axis) for each in subscripts] != [
            k == array.contiguous_axis for k in range(len(subscripts))
        ]:
            return None
    return [plain[name] for name in moving]
