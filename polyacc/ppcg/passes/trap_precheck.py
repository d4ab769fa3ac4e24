"""Find out whether a region will trap before it writes anything, which saves it the copy of what it writes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from ...scop.effects import Load, Store, Trap, While, may_trap, results, written
from ...scop.expr import FALSE, Expr, all_of, const, input_, maximum, postorder, product, total
from ...scop.floats import exceeds, float_product, volume
from ...scop.functions import LIBM
from ..plan.async_copy import Aligned
from ..plan.nodes import (
    Atomic,
    Barrier,
    Fence,
    If,
    Kernel,
    Let,
    Loop,
    OpenLoop,
    Pause,
    Plan,
    Primitive,
    Shuffle,
    Step,
    Surroundings,
    kernels_in,
    map_launches,
    own_operands,
    walk_steps,
)

CHECKING = input_("launch.checks", "i1")
"""Whether a device's host program is run only to find the traps."""

_SUFFIX = ".checks"
_MOST_WORK = 8
"""Checking first beats the copy at up to so many accesses for each copied element."""
_LEAST_WITH_RESULTS = 1 << 21
"""A region with results for the host waits twice if it checks first. Copying so many elements takes about as long."""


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


def gains_by_precheck(work: Expr, copied: Expr, least: int) -> Expr:
    """Whether checks with so much `work` beat a copy of so many elements, which have to be the `least` or more."""
    return (copied >= least) & exceeds(volume([copied, const(_MOST_WORK)]), work)


def add_prechecks(plan: Plan) -> Plan:
    """Let a device's kernels also run as their own checks. The host program is then run twice, first with `CHECKING`.

    kernel: body   ->   kernel: if CHECKING: the slice of body from its traps, else: body
    """
    spoilable = plan.spoilable
    checks = trap_checks(plan.host, written_by(plan.host)) if spoilable else None
    if not checks:
        return plan
    sliced = {kernel.name.removesuffix(_SUFFIX): kernel.body for kernel in kernels_in(checks)}

    def with_checks(kernel: Kernel, _: Surroundings) -> Step:
        if kernel.name not in sliced:
            return If(~CHECKING, (kernel,))
        return replace(kernel, body=(If(CHECKING, sliced[kernel.name], kernel.body),))

    copied = total(product(maximum(stop - start, 0) for start, stop in each.changed) for each in spoilable)
    work = float_product([plan.work, const(_count_accesses(checks) / max(_count_accesses(plan.host), 1), "double")])
    prechecks = gains_by_precheck(work, copied, _LEAST_WITH_RESULTS if None in plan.outputs else 1)
    return plan if prechecks is FALSE else replace(plan, host=map_launches(plan.host, with_checks), prechecks=prechecks)


def _count_accesses(steps: Sequence[Step]) -> int:
    bodies = (step for kernel in kernels_in(steps) for step in walk_steps(kernel.body))
    return sum(isinstance(step, Load | Store | Atomic) for step in bodies)


def written_by(steps: Sequence[Step]) -> set[str]:
    """The memories that a host program or its kernels store to."""
    own = written(step for step in walk_steps(steps) if isinstance(step, Store | While))
    own |= {step.array for step in walk_steps(steps) if isinstance(step, Atomic)}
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
            case Aligned() if step.result.value in self._needed:
                return Let(step.result, FALSE)
            case Trap():
                return step
            case Load() | Store() if step.in_bounds:
                return Trap((*step.guard, ~all_of(step.in_bounds)), step.line)
            case While() if may_trap([step]) or any(final.value in self._needed for final in results(step)):
                raise _NoPrecheck
            case Atomic() | Shuffle() if step.result and step.result.value in self._needed:
                raise _NoPrecheck
            case Primitive() if not isinstance(step, Aligned | Atomic | Barrier | Fence | Pause | Shuffle):
                raise _NoPrecheck
            case OpenLoop() if self.steps(step.body):
                raise _NoPrecheck
            case Loop() if body := self.steps(step.body):
                return replace(step, body=body)
            case If() if any(arms := (self.steps(step.body), self.steps(step.otherwise))):
                return If(step.condition, *arms)
            case Kernel() if body := self.steps(step.plain_body or step.body):
                own = {name: memory for name, memory in step.memories.items() if memory.space == "stack"}
                return replace(step, name=step.name + _SUFFIX, summary="", memories=own, body=body)
        return None


def _varies(node: Expr) -> bool:
    """The host works out the other values, and fuses nothing."""
    return bool(node.free)
