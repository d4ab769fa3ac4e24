"""An undo log: take back the stores of a region that has trapped, so that numba's loops can run it from the start.

Another thread or process may own the elements that the region does not write, so those are never stored to. A box that
is written whole is copied beforehand. In any other array, the first store to an element saves it:

    a[k] = x   ->   if not marks[k]: (saved[k] = a[k]; marks[k] = 1);  a[k] = x
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..abi.binary import Transfer
from ..ppcg.mapping.storage import row_major
from ..ppcg.passes.trap_precheck import gains_by_precheck, trap_checks, written_by
from ..ppcg.plan.nodes import (
    Atomic,
    Kernel,
    Memory,
    OpenLoop,
    Plan,
    Step,
    Surroundings,
    kernels_in,
    load,
    map_launches,
    map_steps,
    over_box,
    store,
    walk_steps,
    when,
)
from ..scop.effects import Effect, Load, Store, Trap, While, map_accesses, walk
from ..scop.expr import (
    BYTES,
    FALSE,
    ONE,
    ZERO,
    Expr,
    conjuncts,
    const,
    dot,
    index,
    maximum,
    product,
    select,
    total,
    var,
)
from ..scop.interface import Interface
from ..scop.memory import element_strides, stretch
from .processor import host

_LEAST_PRECHECKED = 1 << 14
"""Fewer elements are copied sooner than the threads are started once more."""


@dataclass(frozen=True)
class Saved:
    """The old values of one array."""

    array: str
    transfer: Transfer

    @property
    def values(self) -> str:
        return f"{self.array}.undo"

    @property
    def marks(self) -> str:
        return f"{self.array}.marks"

    @property
    def _mark_type(self) -> str:
        """AVX2 has masked accesses for no narrower elements."""
        return "i32" if BYTES[self.transfer.buffer.type] >= 4 and not host().has_quick_masks else "i8"

    @property
    def _box(self) -> list[tuple[Expr, Expr]]:
        """The arrays of a list lie along the second axis alone."""
        buffer, changed = self.transfer.buffer, self.transfer.changed
        changed = ((ZERO, ONE), *changed[1:]) if buffer.rows else changed
        return [*changed, *[(ZERO, const(buffer.parts))] * (buffer.parts > 1)]

    @property
    def _extents(self) -> list[Expr]:
        return [maximum(stop - start, 0) for start, stop in self._box]

    @property
    def count(self) -> Expr:
        return product(self._extents)

    @property
    def stretch(self) -> tuple[Expr, Expr]:
        return stretch(self.transfer.buffer, self.transfer.changed)

    @property
    def _axes(self) -> list[int]:
        """With that of the shortest stride last."""
        buffer = self.transfer.buffer
        return [*range(buffer.rank)][:: -1 if buffer.layout == "F" else 1] + [buffer.rank] * (buffer.parts > 1)

    def _position(self, within: Sequence[Expr]) -> Expr:
        """Among the values and the marks, given the coordinates within the box."""
        return dot((within[k] for k in self._axes), row_major([self._extents[k] for k in self._axes]))

    def memories(self, unneeded: Expr) -> dict[str, Memory]:
        """With marks, only the pages that are touched take memory."""
        size = select(unneeded, 0, self.count)
        values = {self.values: Memory("global", self.transfer.buffer.type, size)}
        return values if self.transfer.solid else {**values, self.marks: Memory("global", self._mark_type, size)}

    def copy(self, restore: bool) -> Kernel:
        """One task that saves the box, or puts it back. The second seldom runs, so it is kept short."""
        buffer, indices = self.transfer.buffer, [index(f"u{k}") for k in range(len(self._box))]
        cell = (position + start for position, (start, _) in zip(indices, self._box, strict=True))
        place = dot(cell, element_strides(buffer))
        kept, value, mark = self._position(indices), var("kept", buffer.type), var("mark", self._mark_type)
        source, target = [(self.array, place), (self.values, kept)][:: -1 if restore else 1]
        steps: list[Step] = [load(*source, value), store(*target, value)]
        if not self.transfer.solid:
            steps = [load(self.marks, kept, mark), *when(mark.equals(1), steps)]
        names, extents = ([each[k] for k in self._axes] for each in (indices, self._extents))
        body, single = over_box(names, extents, steps, "rolled" if restore else ""), (ONE, ONE, ONE)
        return Kernel(f"{self.array}.{'restore' if restore else 'save'}", 0, "", single, single, 1, {}, tuple(body))

    def before(self, access: Store, needed: Expr, number: int) -> Iterator[Effect]:
        element = (ZERO, *access.element[1:]) if self.transfer.buffer.rows else access.element
        kept = self._position([each - start for each, (start, _) in zip(element, self._box, strict=True)])
        mark, old = var(f"vmark{number}", self._mark_type), var(f"vold{number}", access.value.type)
        guard = conjuncts(needed, *access.guard, *access.in_bounds)
        first = (*guard, mark.equals(0))
        yield from (load(self.marks, kept, mark, *guard), load(self.array, access.subscripts[0], old, *first))
        yield from (store(self.values, kept, old, *first), store(self.marks, kept, const(1, mark.type), *first))


def overwritten_again(steps: Sequence[Step], interface: Interface) -> set[str]:
    """The arrays that are only stored to, if only subscripts can trap, as in `out[i] = table[place[i]]`.

    numba's loops do not stop at those, so after a trap they overwrite all that is surely written.
    """
    steps = [*steps, *walk(step for step in steps if isinstance(step, While))]
    if any(isinstance(step, Trap) for step in steps) or any(buffer.rows for buffer in interface.buffers):
        return set()
    read = {step.array for step in steps if isinstance(step, Load | Atomic)}
    return {step.array for step in steps if isinstance(step, Store)} - read


class Undo:
    """What a plan needs in order to take back its stores."""

    def __init__(self, plan: Plan) -> None:
        names = {memory.buffer: name for name, memory in plan.memories.items()}
        written = (each for each in plan.transfers if each.written and plan.may_trap and each.buffer in names)
        self.arrays = [Saved(names[each.buffer], each) for each in written if not each.buffer.is_new]
        steps = [*walk_steps(plan.host), *(step for each in kernels_in(plan.host) for step in walk_steps(each.body))]
        may_end_sooner = any(isinstance(step, OpenLoop) for step in walk_steps(plan.host))
        spared = set() if may_end_sooner else overwritten_again(steps, plan.interface)
        self.arrays = [each for each in self.arrays if not (each.transfer.solid and each.array in spared)]
        self.precheck = trap_checks(plan.host, written_by(plan.host)) if self.arrays else None
        copied = total(each.count for each in self.arrays)
        self.prechecks = gains_by_precheck(plan.work, copied, _LEAST_PRECHECKED) if self.precheck else FALSE
        """When the traps are found beforehand, so that nothing needs saving."""


def save_old_values(plan: Plan, undo: Undo) -> Plan:
    """Add the memories for the old values, and the steps that save single elements."""
    numbers = itertools.count()
    marked = {each.array: each for each in undo.arrays if not each.transfer.solid}

    def saving(access: Load | Store) -> Iterator[Effect]:
        if isinstance(access, Store) and access.array in marked:
            yield from marked[access.array].before(access, ~undo.prechecks, next(numbers))
        yield access

    def in_kernel(kernel: Kernel, _: Surroundings) -> Kernel:
        body = map_steps(kernel.body, lambda step: map_accesses([step], saving) if isinstance(step, Effect) else None)
        return replace(kernel, body=body)

    memories = {name: memory for each in undo.arrays for name, memory in each.memories(undo.prechecks).items()}
    return replace(plan, host=map_launches(plan.host, in_kernel), memories={**plan.memories, **memories})
