"""Reductions into cells that the data picks. Each task but the first has a copy, and the copies are added in order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..ppcg.mapping.partials import atomic_term
from ..ppcg.mapping.storage import Layout, own_extents, row_major
from ..ppcg.mapping.workspace import Workspace
from ..ppcg.plan.nodes import Atomic, If, Loop, Memory, Step, load, store
from ..ppcg.scheduling.reorder_policy import ReorderPolicy
from ..scop.effects import Guard, Load, Store, Trap
from ..scop.expr import ONE, ZERO, Expr, conjuncts, const, differs, make, maximum, minimum, product, total, volume
from ..scop.floats import resized
from ..scop.reductions import Reduction, combine, identity
from .tasks import MOST_DOUBLINGS, TASK, log2

_SPARE_ELEMENTS, _SPARE_SHARE = 1 << 18, 8
"""The copies may take this many elements, or this part of those of the arguments."""
_COST_OF_A_CELL = 16


class HostReorderPolicy(ReorderPolicy):
    def may_be_atomic(self, reduction: Reduction) -> bool:
        """Where a loop picks the row, that loop is parallel without any copies."""
        subscripts = reduction.updates[0].subscripts
        by_loop = any(each.free and all(name.startswith("i") for name in each.free) for each in subscripts)
        return super().may_be_atomic(reduction) and not by_loop


@dataclass(frozen=True)
class _Copies:
    memory: str
    type: str
    extents: tuple[Expr, ...]

    def offset(self, task: Expr, subscripts: Sequence[Expr]) -> Expr:
        return Layout(Memory("global", ""), row_major(self.extents), (task - 1) * product(self.extents)).offset(
            subscripts
        )


def _checked_atomic(step: If) -> Atomic | None:
    """The update in `if in bounds: update; else: trap`."""
    match step.body, step.otherwise:
        case (Atomic() as atomic,), (Trap(guard=()),):
            return atomic
    return None


class Histograms:
    def __init__(self, space: Workspace, reductions: Iterable[Reduction], cores: int) -> None:
        self._space, scop = space, space.scop
        kinds = {(each.updates[0].array, each.op): atomic_term(each).type for each in reductions}
        self._size = maximum(total(product(own_extents(scop.arrays[name])) for name, _ in kinds), 1)
        given = total(product(buffer.shape) for buffer in scop.interface.buffers)
        room = maximum(given // _SPARE_SHARE, _SPARE_ELEMENTS) // self._size
        wanted = space.settings.shared_histograms and not any(scop.arrays[name].scope for name, _ in kinds)
        self._most = log2(volume([room + 1]), min((2 * cores - 1).bit_length(), MOST_DOUBLINGS)) if wanted else ZERO
        self._copies: dict[tuple[str, str], _Copies] = {}
        for name, op in kinds if wanted else ():
            array = scop.arrays[name]
            size = product(own_extents(array)) * (make("shl", "i64", ONE, self._most) - 1)
            type = kinds[name, op]
            self._copies[name, op] = _Copies(
                space.lasting(Memory("global", type, size)), type, tuple(own_extents(array))
            )

    def doublings(self, work: Expr) -> Expr:
        """The binary logarithm of the most tasks whose copies fit, and cost little beside `work`."""
        shares = make("fdiv", "double", work, volume([self._size * _COST_OF_A_CELL]))
        return minimum(self._most, log2(shares, MOST_DOUBLINGS))

    def task(self, steps: Sequence[Step]) -> list[Step]:
        """Clear the task's copies, and let the atomic updates in `steps` go to them."""
        clear: list[Step] = []
        for (_, op), copies in self._copies.items():
            cell, size = self._space.index(), product(copies.extents)
            empty = store(copies.memory, (TASK - 1) * size + cell, identity(op, copies.type))
            clear.append(Loop(cell, ZERO, size, (empty,)))
        direct = self._redirected(steps, {})
        return [If(TASK > 0, (*clear, *self._redirected(steps, self._copies)), direct)] if clear else list(direct)

    def _redirected(self, steps: Iterable[Step], to: Mapping[tuple[str, str], _Copies]) -> tuple[Step, ...]:
        changed: list[Step] = []
        for step in steps:
            if isinstance(step, Atomic):
                changed += self._update(step.op, *self._cell(step, to), step.value)
            elif isinstance(step, If) and (atomic := _checked_atomic(step)):
                changed += self._update(atomic.op, *self._cell(atomic, to), atomic.value, conjuncts(step.condition))
            elif isinstance(step, If):
                changed.append(
                    If(step.condition, self._redirected(step.body, to), self._redirected(step.otherwise, to))
                )
            else:
                changed.append(replace(step, body=self._redirected(step.body, to)) if isinstance(step, Loop) else step)
        return tuple(changed)

    @staticmethod
    def _cell(atomic: Atomic, to: Mapping[tuple[str, str], _Copies]) -> tuple[str, tuple[Expr, ...]]:
        copies = to.get((atomic.array, atomic.op))
        return (
            (copies.memory, (copies.offset(TASK, atomic.subscripts),)) if copies else (atomic.array, atomic.subscripts)
        )

    def _update(
        self, op: str, array: str, subscripts: tuple[Expr, ...], value: Expr, in_bounds: Guard = ()
    ) -> tuple[Step, ...]:
        """An extreme is stored only where it wins, as the source may leave the other cells alone."""
        own = self._space.scop.arrays.get(array)
        old = self._space.var(own.type if own else value.type)
        new = resized(combine(op, resized(old, value.type), value), old.type)
        guard = (differs(new, old),) if own and new.op == "select" else ()
        return Load((), 0, array, subscripts, old, in_bounds), Store(guard, 0, array, subscripts, new)

    def merge(self, tasks: Expr) -> Iterator[Step]:
        for (name, op), copies in self._copies.items():
            task, cell = self._space.index(), tuple(self._space.index() for _ in copies.extents)
            value = self._space.var(copies.type)
            update = If(differs(value, identity(op, value.type)), self._update(op, name, cell, value))
            steps: tuple[Step, ...] = (load(copies.memory, copies.offset(task, cell), value), update)
            for position, extent in zip(cell[::-1], copies.extents[::-1], strict=True):
                steps = (Loop(position, ZERO, extent, steps),)
            yield Loop(task, const(1), tasks, steps, hint="rolled")
