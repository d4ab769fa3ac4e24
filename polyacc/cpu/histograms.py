"""Privatised histograms. Each task but the first has a copy, and the copies are added in order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..ppcg.mapping.storage import own_extents, row_major
from ..ppcg.mapping.workspace import Workspace
from ..ppcg.plan.nodes import Atomic, If, Step, for_range, load, map_steps, over_box, rolled, store
from ..ppcg.scheduling.reorder_policy import ReorderPolicy
from ..scop.effects import Guard, Load, Store, Trap
from ..scop.expr import ZERO, Expr, conjuncts, differs, dot, maximum, minimum, power_of_two, product, select, total
from ..scop.floats import Double, volume
from ..scop.model import Scop
from ..scop.names import SourceIndex
from ..scop.partials import for_bins
from ..scop.reductions import Reduction
from ..scop.strided import split
from .tasks import MOST_DOUBLINGS, TASK, log2

_SPARE_ELEMENTS, _SPARE_SHARE = 1 << 18, 8
"""The copies may take this many elements, or this part of those of the arguments."""
_COST_OF_A_CELL = 16


class HostReorderPolicy(ReorderPolicy):
    elects_writers = False

    def may_be_atomic(self, reduction: Reduction) -> bool:
        """Where a loop picks the row, that loop is parallel without any copies."""
        subscripts = reduction.updates[0].subscripts
        by_loop = any(each.free and each.varies_only_with(SourceIndex) and not split(each) for each in subscripts)
        return super().may_be_atomic(reduction) and not by_loop


@dataclass(frozen=True)
class _Copies:
    memory: str
    extents: tuple[Expr, ...]
    first: int

    def offset(self, task: Expr, subscripts: Sequence[Expr]) -> Expr:
        return (task - self.first) * product(self.extents) + dot(subscripts, row_major(self.extents))


def _checked_atomic(step: If) -> Atomic | None:
    """The update in `if in bounds: update; else: trap`."""
    match step.body, step.otherwise:
        case (Atomic() as atomic,), (Trap(guard=()),):
            return atomic
    return None


def room_for_copies(scop: Scop, names: Iterable[str]) -> Expr:
    """How many copies of these arrays there may be."""
    given = total(product(buffer.shape) for buffer in scop.interface.buffers)
    return maximum(given // _SPARE_SHARE, _SPARE_ELEMENTS) // _cells(scop, names)


def _cells(scop: Scop, names: Iterable[str]) -> Expr:
    return maximum(total(product(own_extents(scop.arrays[name])) for name in names), 1)


class Histograms:
    def __init__(self, space: Workspace, reductions: Sequence[Reduction], cores: int) -> None:
        self._space, scop = space, space.scop
        self._partials = kinds = {(each.updates[0].array, each.op): for_bins(each) for each in reductions}
        names = [name for name, _ in kinds]
        self._size, room = _cells(scop, names), room_for_copies(scop, names)
        buffers = (scop.arrays[each.updates[0].array].buffer for each in reductions if each.is_repeated)
        self._first = int(not any(buffer and not buffer.is_new for buffer in buffers))
        """The first task with a copy. In an opaque loop, to save the caller's old values would cost more than one."""
        wanted = space.settings.shared_histograms and not any(scop.arrays[name].scope for name, _ in kinds)
        self._most = log2(volume([room + 1]), min((2 * cores - 1).bit_length(), MOST_DOUBLINGS)) if wanted else ZERO
        self._copies: dict[tuple[str, str], _Copies] = {}
        for name, op in kinds if wanted else ():
            array = scop.arrays[name]
            size = product(own_extents(array)) * (power_of_two(self._most) - self._first)
            memory = space.lasting(kinds[name, op].type, size)
            self._copies[name, op] = _Copies(memory, tuple(own_extents(array)), self._first)

    def doublings(self, work: Expr) -> Expr:
        """The binary logarithm of the most tasks whose copies fit, and cost little beside `work`."""
        shares = Double(work) / Double(volume([self._size * _COST_OF_A_CELL]))
        return minimum(self._most, log2(shares.node, MOST_DOUBLINGS))

    def task(self, steps: Sequence[Step], tasks: Expr) -> list[Step]:
        """Clear the task's copies, and let the atomic updates in `steps` go to them."""
        clear: list[Step] = []
        for key, copies in self._copies.items():
            cell, size = self._space.index(), product(copies.extents)
            empty = store(copies.memory, (TASK - self._first) * size + cell, self._partials[key].identity[0])
            clear.append(for_range(cell, 0, size, [empty]))
        direct = self._redirected(steps, {})
        has_copy = TASK > 0 if self._first else tasks > 1
        return [If(has_copy, (*clear, *self._redirected(steps, self._copies)), direct)] if clear else list(direct)

    def _redirected(self, steps: Iterable[Step], to: Mapping[tuple[str, str], _Copies]) -> tuple[Step, ...]:
        def plain(step: Step) -> Iterable[Step] | None:
            if isinstance(step, If) and (atomic := _checked_atomic(step)):
                return self._update(atomic, to, conjuncts(step.condition))
            return self._update(step, to) if isinstance(step, Atomic) else None

        return map_steps(steps, plain)

    def _update(self, atomic: Atomic, to: Mapping[tuple[str, str], _Copies], in_bounds: Guard = ()) -> tuple[Step, ...]:
        """A plain load and store. An extreme is stored only where it wins, as the source may leave a cell alone."""
        partial, copies = self._partials[atomic.array, atomic.op], to.get((atomic.array, atomic.op))
        old = self._space.var(partial.type if copies else self._space.type_of(atomic.array))
        (new,) = partial.finish(old, [atomic.value])
        guard = (differs(new, old),) if not copies and new.op == "select" else ()
        memory = copies.memory if copies else atomic.array
        cell = (copies.offset(TASK, atomic.subscripts),) if copies else atomic.subscripts
        return Load((), 0, memory, cell, old, in_bounds), Store(guard, 0, memory, cell, new)

    def merge(self, tasks: Expr) -> Iterator[Step]:
        for (name, op), copies in self._copies.items():
            task, cell = self._space.index(), tuple(self._space.index() for _ in copies.extents)
            (empty,) = self._partials[name, op].identity
            value = self._space.var(empty.type)
            update = If(differs(value, empty), self._update(Atomic(op, name, cell, value), {}))
            steps = over_box(cell, copies.extents, [load(copies.memory, copies.offset(task, cell), value), update])
            yield rolled(task, select(tasks > 1, self._first, 1), tasks, steps)
