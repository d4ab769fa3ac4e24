"""Invariant subexpressions: the parts of a statement that are the same for a whole row or column of points."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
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
    writes = [(member.time, a) for member in kernel.members for a in member.statement.accesses if a.writes]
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


def dependence_of_loads(body: Sequence[Effect], steady: Collection[Expr]) -> dict[str, frozenset[str]]:
    """For the result of each load that may be done early, the indices that it depends on."""
    found: dict[str, frozenset[str]] = {}
    for effect in body:
        if isinstance(effect, Load) and not effect.in_bounds and effect.result in steady:
            names = uses([effect])
            if all(name in found or isinstance(name, SCHEDULED) for name in names):
                found[effect.result.value] = frozenset().union(*(found.get(name, {name}) for name in names))
    return found


def as_operand(instance: Instance, loads: Mapping[str, frozenset[str]], value: Expr) -> Operand | None:
    """None if the value needs more than indices and the results of the early `loads`."""
    indices = _indices(value, loads)
    if not all(isinstance(name, SCHEDULED) for name in indices):
        return None
    needed = prune([effect for effect in instance.body if isinstance(effect, Load)], set(value.free))
    return Operand(instance, value, needed, indices)


def _indices(value: Expr, loads: Mapping[str, frozenset[str]]) -> frozenset[str]:
    return frozenset().union(*(loads.get(name, {name}) for name in value.free))


def find_operands(instance: Instance, steady: Collection[Expr], axes: Sequence[str]) -> list[Operand]:
    """The largest values that come from memory and do not depend on all of `axes`."""
    loads = dependence_of_loads(instance.body, steady)

    def is_operand(value: Expr) -> bool:
        known = _indices(value, loads)
        return (
            not value.free.isdisjoint(loads)
            and all(isinstance(name, SCHEDULED) for name in known)
            and not known >= set(axes)
        )

    consumers = [e for e in instance.body if not (isinstance(e, Load) and is_operand(e.result))]
    return [
        found for value in maximal(operands(consumers), is_operand) if (found := as_operand(instance, loads, value))
    ]
