"""Find out whether a region will trap before it writes anything, which saves it the copy of what it writes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from ..ppcg.plan.nodes import If, Kernel, Let, Loop, Pause, Primitive, Step, kernels_in, own_operands, walk_steps
from ..scop.effects import Load, Store, Trap, While, may_trap, results, written
from ..scop.expr import Expr, all_of, postorder
from ..scop.functions import LIBM


class _NoPrecheck(Exception):
    pass


def trap_checks(steps: Sequence[Step], changing: Collection[str]) -> tuple[Step, ...] | None:
    """The backward slice of `steps` from its traps. None if that is slow, or reads memories that are `changing`.

    for i: if b[i] == 0: trap; out[i] = a[i] / b[i]   ->   for i: if b[i] == 0: trap
    """
    try:
        return _Slicer(changing).steps(steps)
    except _NoPrecheck:
        return None


def written_by(steps: Sequence[Step]) -> set[str]:
    """The memories that a host program or its kernels store to."""
    own = written(step for step in walk_steps(steps) if isinstance(step, Store | While))
    return own.union(*(written_by(kernel.body) for kernel in kernels_in(steps)))


class _Slicer:
    """Goes through the steps backwards. One pass is enough, since only memory carries a value round a counted loop."""

    def __init__(self, changing: Collection[str]) -> None:
        self._changing = changing
        self._needed: set[str] = set()

    def steps(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        kept = []
        for step in filter(None, map(self._sliced, reversed(steps))):
            self._need(own_operands(step))
            kept.append(step)
        return tuple(reversed(kept))

    def _need(self, roots: Sequence[Expr]) -> None:
        """An operation with flags could round differently here and in the real run, and the library is slow."""
        if any(node.flags or node.value in LIBM for node in postorder(roots, _varies) if _varies(node)):
            raise _NoPrecheck
        self._needed.update(*(root.free for root in roots))

    def _sliced(self, step: Step) -> Step | None:
        match step:
            case Let() if step.name.value in self._needed:
                return step
            case Load() if step.result.value in self._needed:
                if step.array in self._changing:
                    raise _NoPrecheck
                return step
            case Trap():
                return step
            case Load() | Store() if step.in_bounds:
                return Trap((*step.guard, ~all_of(step.in_bounds)), step.line)
            case While() if may_trap([step]) or any(final.value in self._needed for final in results(step)):
                raise _NoPrecheck
            case Primitive() if not isinstance(step, Pause):
                raise _NoPrecheck
            case Loop() if body := self.steps(step.body):
                return replace(step, body=body)
            case If() if any(arms := (self.steps(step.body), self.steps(step.otherwise))):
                return If(step.condition, *arms)
            case Kernel() if body := self.steps(step.body):
                own = {name: memory for name, memory in step.memories.items() if memory.space == "stack"}
                return replace(step, name=f"{step.name}.checks", summary="", memories=own, body=body)
        return None


def _varies(node: Expr) -> bool:
    """The host works out the other values, and fuses nothing."""
    return bool(node.free)
