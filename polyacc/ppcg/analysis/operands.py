"""Invariant subexpressions: the parts of a statement that are the same for a whole row or column of points."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...scop.effects import Effect, Load, operands, prune, results, uses
from ...scop.expr import Expr, maximal
from ...scop.names import SCHEDULED
from ..scheduling.schedule import Parallel, together
from .nesting import Instance


@dataclass(frozen=True, eq=False)
class Operand:
    """A value that can be computed once and kept for all the points that use it, such as `alpha * A[i, k]`."""

    instance: Instance
    value: Expr
    loads: tuple[Effect, ...]
    indices: frozenset[str]
    """The indices that it depends on."""

    @property
    def results(self) -> list[Expr]:
        return [result for effect in self.loads for result in results(effect) if result.value in self.value.free]

    @property
    def only_load(self) -> Load | None:
        """Its load, if there is one and that is unconditional."""
        return load if len(self.loads) == 1 and isinstance(load := self.loads[0], Load) and not load.guard else None

    @property
    def is_plain(self) -> bool:
        """Whether it is an element of an array and no more."""
        return self.only_load is not None and self.only_load.result is self.value


def steady_loads(kernel: Parallel, instance: Instance) -> set[Expr]:
    """The results of the statement's loads of elements that nothing in the same launch writes."""
    time = kernel.placed(instance.statement).time
    writes = [(member.time, a) for member in kernel.members for a in member.statement.stores]
    return {
        read.effect.result
        for read in instance.statement.accesses
        if isinstance(read.effect, Load)
        and all(
            together(read.relation, write.relation).intersect(together(time, when)).is_empty()
            for when, write in writes
            if write.array == read.array
        )
    }


class OperandFinder:
    """For one statement of a kernel."""

    def __init__(self, kernel: Parallel, instance: Instance) -> None:
        self.instance = instance
        self.early: dict[str, frozenset[str]] = {}
        """For the result of each load that may be done early, the indices that it depends on."""
        steady = steady_loads(kernel, instance)
        for effect in instance.body:
            if isinstance(effect, Load) and not effect.in_bounds and effect.result in steady:
                indices = self.behind(uses([effect]))
                if _are_indices(indices):
                    self.early[effect.result.value] = indices

    def behind(self, names: Iterable[str]) -> frozenset[str]:
        """`names`, with the indices of each early load in place of its result."""
        return frozenset().union(*(self.early.get(name, {name}) for name in names))

    def operand(self, value: Expr) -> Operand | None:
        """None if the value needs more than indices and early loads."""
        indices, loads = self.behind(value.free), [each for each in self.instance.body if isinstance(each, Load)]
        return Operand(self.instance, value, prune(loads, set(value.free)), indices) if _are_indices(indices) else None

    def largest(self, axes: Sequence[str]) -> list[Operand]:
        """The largest values that come from memory and do not depend on all of `axes`."""

        def is_operand(value: Expr) -> bool:
            indices = self.behind(value.free)
            return not value.free.isdisjoint(self.early) and _are_indices(indices) and not indices >= set(axes)

        consumers = [e for e in self.instance.body if not (isinstance(e, Load) and is_operand(e.result))]
        return list(filter(None, map(self.operand, maximal(operands(consumers), is_operand))))


def _are_indices(names: Iterable[str]) -> bool:
    return all(isinstance(name, SCHEDULED) for name in names)
