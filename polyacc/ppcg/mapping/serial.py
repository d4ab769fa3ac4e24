"""The code of one thread: loops in the order of the source, with scalar replacement of cells."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from ...scop.affine import both
from ...scop.effects import Effect, Load, Store, Trap, accesses, map_accesses, prune, rewrite
from ...scop.expr import FALSE, ZERO, Expr, Substitution, conjuncts, const, differs
from ...scop.names import DataName, PointIndex
from ...scop.partials import for_bins, for_strided
from ...scop.reductions import Reduction, without
from ..analysis.loop_bounds import Scanner
from ..analysis.nesting import Instance, Nest, Part, instances, points_of
from ..plan.nodes import Step, for_range, load, store, when
from .accumulators import Accumulator, RowSum, atomically, cleared
from .open_loops import opened
from .unswitching import common_condition
from .workspace import Workspace

Cell = tuple[str, tuple[Expr, ...]]
"""An array and subscripts."""


class Sink(Protocol):
    """Takes the contributions to a reduction, in place of its cells."""

    def contribute(self) -> list[Step]: ...


@dataclass(frozen=True)
class Register:
    memory: str
    slot: Expr
    original: str | None
    """Keeps the value that was loaded, unless the cell is surely written. It is then stored only if it has changed."""


@dataclass(frozen=True)
class Place:
    """Where in a kernel code is being made."""

    space: Workspace
    scanner: Scanner
    apart: Mapping[Reduction, Sink | None] = field(default_factory=dict)
    """The reductions that go to a sink here, or else to memory by atomics."""
    registers: Mapping[Cell, Register] = field(default_factory=dict)

    def at(self, scanner: Scanner) -> Place:
        return replace(self, scanner=scanner)

    def accumulating(
        self, parts: Sequence[Part], reductions: Iterable[Reduction], kind: type[Accumulator] = Accumulator
    ) -> tuple[list[Accumulator], Place]:
        """New accumulators for `reductions`, and the place where they are used."""
        wanted, made = set(reductions), {}
        for instance in instances(parts):
            for original, reduction in instance.reductions.items():
                if original in wanted:
                    position = [value for value in instance.indices if not value.free <= self.scanner.names]
                    present = self.scanner.guard([instance.points])[0]
                    made[original] = kind.new(self.space, for_strided(reduction, position), present)
        return list(made.values()), replace(self, apart={**self.apart, **made})


def serial(parts: Iterable[Part], place: Place) -> list[Step]:
    steps: list[Step] = []
    for part in parts:
        if isinstance(part, Instance):
            steps += when(place.scanner.guard([part.points])[0], run(part, place))
            continue
        bounds, inside = part.range(place.scanner)
        before, after, inner = promote([part], place.at(place.scanner.guard(points_of([part]))[1]))
        body = tuple(serial(part.parts, inner.at(inside)))
        loop = for_range(bounds.index, bounds.start, bounds.stop, body)
        steps += when(bounds.guard, unless_idle(part, place, [*before, loop, *after]))
    return steps


def unless_idle(nest: Nest, place: Place, steps: list[Step]) -> list[Step]:
    """The steps of a loop, left out where the data gives it nothing to do."""
    if not (found := common_condition(nest, place.space, place.scanner)):
        return steps
    return [*in_registers(found[0], place), *when(found[1], steps)]


def effects_of(instance: Instance, place: Place) -> tuple[Effect, ...]:
    """The body without the reductions that are done apart."""
    apart = [reduction for original, reduction in instance.reductions.items() if original in place.apart]
    return without(instance.body, apart) if apart else instance.body


def run(instance: Instance, place: Place) -> list[Step]:
    """One instance of a statement, whatever its domain."""
    apart, sums = sinks_of(instance, place)
    steps = [*cleared(sums), *opened(in_registers(effects_of(instance, place), place), at_marks(apart), place.space)]
    steps += (step for each in sums for step in each.commit())
    return steps + [step for each, sink in apart.items() if not each.is_repeated for step in contribution(each, sink)]


def sinks_of(instance: Instance, place: Place) -> tuple[dict[Reduction, Sink | None], list[RowSum]]:
    """Those of the reductions that are done apart, and among them the sums that last only for this instance.

    for k in row: atomic h[i] += f(k)   ->   for k in row: s += f(k);  atomic h[i] += s
    """
    apart = {moved: place.apart[original] for original, moved in instance.reductions.items() if original in place.apart}
    sums = {
        each: RowSum.new(place.space, for_bins(each))
        for each, sink in apart.items()
        if each.is_repeated and each.op != "select" and not isinstance(sink, Accumulator) and not each.narrows
        if not each.updates[0].in_bounds and not any(s.varies_with(DataName) for s in each.updates[0].subscripts)
        if any(subscript.varies_with(PointIndex) for subscript in each.updates[0].subscripts)
    }
    return {**apart, **sums}, list(sums.values())


def contribution(reduction: Reduction, sink: Sink | None) -> list[Step]:
    update = reduction.updates[0]
    overflow = [] if reduction.overflows is FALSE else [Trap((*update.guard, reduction.overflows), update.line)]
    return [*overflow, *(sink.contribute() if sink else atomically(reduction))]


def at_marks(sinks: Mapping[Reduction, Sink | None]) -> dict[Effect, list[Step]]:
    """What is to happen at the marks that `without` leaves in opaque loops."""
    return {
        update: [] if k else contribution(reduction, sink)
        for reduction, sink in sinks.items()
        for k, update in enumerate(reduction.updates if reduction.is_repeated else ())
    }


def in_registers(effects: Iterable[Effect], place: Place) -> tuple[Effect, ...]:
    def redirect(access: Load | Store) -> Iterator[Effect]:
        register = place.registers.get((access.array, access.subscripts))
        yield replace(access, array=register.memory, subscripts=(register.slot,)) if register else access

    return map_accesses(effects, redirect)


def with_operands(instance: Instance, known: Substitution, place: Place) -> tuple[Effect, ...]:
    """The body with some of its values `known` already, and without the loads that only those needed."""
    return in_registers(prune(rewrite(instance.body, known), set()), place)


def promote(
    parts: Sequence[Part], place: Place, slot: Expr = ZERO, slots: int = 1
) -> tuple[list[Step], list[Step], Place]:
    """Keep in registers the cells that `parts` update again and again.

        for k: C[i, j] += f(k)   ->   r = C[i, j]; for k: r += f(k); C[i, j] = r

    Returns the steps before and after them, and the place inside.
    """
    bodies = {instance: effects_of(instance, place) for instance in instances(parts)}
    stores = [access for body in bodies.values() for access in accesses(body) if isinstance(access, Store)]
    before: list[Step] = []
    after: list[Step] = []
    registers = dict(place.registers)
    for cell in dict.fromkeys((access.array, access.subscripts) for access in stores):
        array, subscripts = cell
        users = [i for i, body in bodies.items() if any((a.array, a.subscripts) == cell for a in accesses(body))]
        if (
            cell in registers
            or (slots == 1 and place.space.is_on_stack(array))
            or not _is_promotable(cell, users, bodies, place)
        ):
            continue
        own = [access for access in stores if (access.array, access.subscripts) == cell]
        if len(own) == 1 and not users[0].free_loops and len(users) == 1:
            continue
        type, space, line, scanner = own[0].value.type, place.space, own[0].line, place.scanner
        writers = [user for user in users if any(not access.guard and access in bodies[user] for access in own)]
        original = None if _cover(writers, users, scanner) else space.stack(type, slots)
        register = registers[cell] = Register(space.stack(type, slots), slot, original)
        used, old, new = scanner.guard(points_of(users))[0], space.var(type), space.var(type)
        first = next(access for access in accesses(bodies[users[0]]) if (access.array, access.subscripts) == cell)
        overwritten = first in own and not first.guard and users[0] in parts and _cover(users[:1], users, scanner)
        before += [] if overwritten else [Load(conjuncts(used), line, array, subscripts, old)]
        before.append(store(register.memory, slot, const(0, type) if overwritten else old))
        back, guard = [load(register.memory, slot, new)], conjuncts()
        if original:
            before.append(store(original, slot, old))
            back.append(load(original, slot, loaded := space.var(type)))
            guard = conjuncts(differs(new, loaded))
        after += when(used, [*back, Store(guard, line, array, subscripts, new)])
    return before, after, replace(place, registers=registers)


def _cover(some: Sequence[Instance], users: Sequence[Instance], scanner: Scanner) -> bool:
    """Whether one of `some` runs wherever one of `users` does."""
    return bool(some and scanner.visible(points_of(users)).is_subset(scanner.visible(points_of(some))))


def _is_promotable(cell: Cell, users: list[Instance], bodies: dict[Instance, tuple[Effect, ...]], place: Place) -> bool:
    """The cell stays the same, surely exists, and is reached by no other subscripts while the loop runs."""
    array, subscripts = cell
    if not all(subscript.free <= place.scanner.names for subscript in subscripts):
        return False
    for user in users:
        direct = (e for e in bodies[user] if isinstance(e, Load | Store) and (e.array, e.subscripts) == cell)
        if not any(not access.guard and not access.in_bounds for access in direct):
            return False
    affine, used = place.scanner.affine, place.scanner.visible(user.points for user in users)
    for instance in bodies:
        for other in accesses(instance.body):
            if other.array == array and (other.subscripts != subscripts or instance not in users):
                same = affine.constraints(a.equals(b) for a, b in zip(subscripts, other.subscripts, strict=True))
                meeting = affine.where(both(same, affine.constraints(other.guard)))
                if not meeting.intersect(instance.points).intersect(used).is_empty():
                    return False
    return True
