"""Fuse the launches of a single thread into their neighbours.

launch(s = 0); launch(for i: s += a[i]); launch(r = 1 / s)
->   launch(for i: part += a[i]; in the last block: s = 0; s += the parts; r = 1 / s)
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace

from ...scop.effects import Load, Store, Trap, While, accesses
from ...scop.expr import ONE, TRUE, Expr, all_of
from ..plan.nodes import (
    BLOCK,
    THREAD,
    Atomic,
    Barrier,
    Fence,
    Finally,
    If,
    Kernel,
    Let,
    Loop,
    Once,
    Plan,
    Primitive,
    Shuffle,
    Step,
    map_steps,
    walk_steps,
    when,
)


def fuse_scalar_steps(plan: Plan) -> Plan:
    return replace(plan, host=_fused(plan.host, set(plan.flags)))


def _fused(steps: Sequence[Step], flags: Set[str]) -> tuple[Step, ...]:
    """A scalar step joins the launch before it if it can, and else the one after it. `flags` end convergence loops."""
    items: list[Step | _Launch] = []
    for step in steps:
        item = _Launch.of(step) or _fused_inside(step, flags)
        while items and isinstance(item, _Launch) and isinstance(last := items[-1], _Launch):
            if not (joined := last.taking(item, flags, goes_first=False) or item.taking(last, flags, goes_first=True)):
                break
            items.pop()
            item = joined
        items.append(item)
    return tuple(step for item in items for step in (item.steps() if isinstance(item, _Launch) else [item]))


def _fused_inside(step: Step, flags: Set[str]) -> Step:
    if isinstance(step, If):
        return If(step.condition, _fused(step.body, flags), _fused(step.otherwise, flags))
    return replace(step, body=_fused(step.body, flags)) if isinstance(step, Loop) else step


@dataclass(frozen=True)
class _Launch:
    guard: Expr
    kernel: Kernel
    guests: tuple[Kernel, ...] = ()
    """The scalar steps that it has taken in. They have their own launches where the `guard` fails."""

    @staticmethod
    def of(step: Step) -> _Launch | None:
        match step:
            case Kernel():
                return _Launch(TRUE, step)
            case If(condition, (Kernel() as kernel,), ()):
                return _Launch(condition, kernel)
        return None

    def steps(self) -> list[Step]:
        if self.guard is TRUE or not self.guests:
            return when(self.guard, [self.kernel])
        remark = f", within {self.kernel.name} unless that has no points"
        return [If(self.guard, (self.kernel,), tuple(replace(k, summary=k.summary + remark) for k in self.guests))]

    @property
    def is_scalar(self) -> bool:
        kernel = self.kernel
        is_plain = all(isinstance(step, Load | Store | Trap | Let | If) for step in walk_steps(kernel.body))
        return self.guard is TRUE and is_plain and all(extent is ONE for extent in (*kernel.grid, *kernel.block))

    def taking(self, other: _Launch, flags: Set[str], goes_first: bool) -> _Launch | None:
        """None unless the `other` is a scalar step that is independent of all that runs in parallel here."""
        kernel, guest = self.kernel, other.kernel
        if not other.is_scalar or self.is_scalar or kernel.memories.keys() & guest.memories.keys():
            return None
        parallel = map_steps(kernel.body, lambda step: [] if isinstance(step, Once) else None)
        if not goes_first and any(isinstance(step, Finally) for step in walk_steps(kernel.body)):
            # Each block has tested the flag by then, so the guest may set it.
            parallel = tuple(step for step in parallel if not (isinstance(step, Load) and step.array in flags))
        if kernel.plain_body or not all(map(_shows_accesses, walk_steps(parallel))) or _conflict(parallel, guest.body):
            return None

        def extended(step: Step) -> list[Step] | None:
            if not isinstance(step, Once):
                return None
            return [replace(step, body=(*guest.body, *step.body) if goes_first else (*step.body, *guest.body))]

        body = map_steps(_with_once(kernel), extended)
        guests = (guest, *self.guests) if goes_first else (*self.guests, guest)
        return _Launch(self.guard, replace(kernel, body=body, memories={**kernel.memories, **guest.memories}), guests)


def _shows_accesses(step: Step) -> bool:
    return not isinstance(step, Primitive) or isinstance(step, Atomic | Barrier | Fence | Shuffle)


def _with_once(kernel: Kernel) -> tuple[Step, ...]:
    """A kernel that has no part for a single thread gets an empty one, in its first thread."""
    if any(isinstance(step, Once) for step in walk_steps(kernel.body)):
        return kernel.body
    extents = zip((*BLOCK, *THREAD), (*kernel.grid, *kernel.block), strict=True)
    return Once(all_of(name.equals(0) for name, extent in extents if extent is not ONE), ()), *kernel.body


def _conflict(first: Iterable[Step], second: Iterable[Step]) -> bool:
    theirs = set(_uses(second))
    return any((array, True) in theirs or (writes and (array, False) in theirs) for array, writes in _uses(first))


def _uses(steps: Iterable[Step]) -> Iterator[tuple[str, bool]]:
    """The memory of each access, and whether that writes."""
    for step in walk_steps(steps):
        if isinstance(step, Load | Store | While):
            yield from ((access.array, isinstance(access, Store)) for access in accesses([step]))
        elif isinstance(step, Atomic):
            yield step.array, True
