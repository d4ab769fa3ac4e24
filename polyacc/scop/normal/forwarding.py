"""Forward substitution of temporaries, by exact dataflow, so that a mapping sees the accesses behind them.

    f = a[i, k] / p; a[i, k] = f                a[i, k] /= p
    for j > k: a[i, j] -= f * a[k, j]      ->   for j > k: a[i, j] -= a[i, k] * a[k, j]

`scop/inlining.py` has done the cases that need no dependences: those whose sources do not change at all.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import islpy as isl

from ..affine import loop_index
from ..dependences import dependences, same_iteration
from ..effects import Load, Store, While, prune
from ..expr import Expr, postorder, var
from ..inlining import SLOW, Formula, copy_of
from ..model import Access, Scop, Statement, users_of
from ..names import SourceIndex
from ..statements import with_body


@dataclass(frozen=True, eq=False)
class Producer:
    """The only store to a temporary. Each instance of the `writer` gives its own element a value."""

    writer: Statement
    store: Access
    readers: tuple[Statement, ...]
    loads: tuple[Load, ...]
    value: Expr
    sources: tuple[Access, ...]
    """For each of the `loads`, the writer's access to that element. It is a store if that has the same value."""

    @property
    def reads(self) -> list[tuple[Statement, Access]]:
        return [(reader, read) for reader in self.readers for read in reader.accesses_to(self.store.array)]

    def producing(self, read: Access) -> isl.Map:
        """From the instances of a reader to those of the writer whose values they get."""
        return read.relation.apply_range(self.store.relation.reverse())

    def overwritten(self, statements: Sequence[Statement]) -> list[Access]:
        """The sources that the loops from the writer's to a reader's may change, other than where they are used."""
        return [
            source
            for source in self.sources
            if any(self._is_overwritten(source, *read, statements) for read in self.reads)
        ]

    def _is_overwritten(self, source: Access, reader: Statement, read: Access, statements: Sequence[Statement]) -> bool:
        shared, producing = self.writer.shared_loops(reader), self.producing(read)
        first, last = self.writer.position[: shared + 1], reader.position[: shared + 1]
        for statement in (each for each in statements if first <= each.position[: shared + 1] <= last):
            for store in (each for each in statement.stores if each.array == source.array):
                pairs = producing.apply_range(source.relation).apply_range(store.relation.reverse())
                pairs = pairs.intersect(same_iteration(reader, statement, shared))
                if store is source:
                    pairs = pairs.subtract(producing)
                elif statement is reader and _comes_later(store, read, reader):
                    pairs = pairs.subtract(same_iteration(reader, reader, reader.depth))
                if not pairs.is_empty():
                    return True
        return False

    def forwarded(self, scop: Scop, statements: Sequence[Statement]) -> list[Statement]:
        """The statements without the temporary."""
        formula = Formula(self.store.array, self.store.effect.subscripts, self.loads, self.value)
        changed = (with_body(scop, s, formula.read_by(s.body)) if s in self.readers else s for s in statements)
        rest = prune((effect for effect in self.writer.body if effect is not self.store.effect), set())
        kept = [with_body(scop, self.writer, rest)] if rest else []
        return [new for each in changed for new in (kept if each is self.writer else [each])]

    def copies(self, source: Access) -> list[Expr]:
        """The results of the loads that take the place of a source in those statements."""
        load = self.loads[self.sources.index(source)]
        return [copy_of(load, read.effect) for _, read in self.reads if isinstance(read.effect, Load)]


def _comes_later(store: Access, read: Access, statement: Statement) -> bool:
    is_straight = store.effect in statement.body and read.effect in statement.body
    return is_straight and statement.body.index(read.effect) < statement.body.index(store.effect)


def producers(scop: Scop, statements: Sequence[Statement]) -> Iterator[Producer]:
    """Those among the statements whose temporaries no others use."""
    for writer, store in ((each, store) for each in statements for store in each.stores):
        if scop.arrays[store.array].temporary and (found := _producer(scop, statements, writer, store)):
            yield found


def _producer(scop: Scop, statements: Sequence[Statement], writer: Statement, store: Access) -> Producer | None:
    effect, users = store.effect, users_of(statements, store.array)
    assert isinstance(effect, Store)
    if not _is_certain(writer, store) or effect.subscripts != tuple(map(loop_index, range(writer.depth))):
        return None
    if users[0] is not writer or writer.accesses_to(store.array) != [store] or len(users) == 1:
        return None
    if not {each.position for each in users_of(scop.statements, store.array)} <= {each.position for each in users}:
        return None
    if any(access.digits for user in users for access in user.accesses):
        return None
    twins = (each for each in writer.stores if each is not store and _is_certain(writer, each))
    if twin := next((each for each in twins if _stands_for(scop, effect, each)), None):
        value = var(f"stored.{store.array}", effect.value.type)
        loads, sources = [Load((), effect.line, twin.array, twin.effect.subscripts, value)], [twin]
    else:
        needed = prune((each for each in writer.body if isinstance(each, Load)), set(effect.value.free))
        value, sources = effect.value, [each for each in writer.accesses if each.effect in needed]
        loads = [each for each in needed if isinstance(each, Load) and not each.in_bounds]
        if len(loads) < len(needed) or any(isinstance(each, While) for each in writer.body):
            return None
    found = Producer(writer, store, tuple(users[1:]), tuple(loads), value, tuple(sources))
    return found if all(_is_supplied(scop, found, *read) for read in found.reads) else None


def _is_certain(statement: Statement, store: Access) -> bool:
    effect = store.effect
    return store.exact and effect in statement.body and not effect.guard and not effect.in_bounds


def _stands_for(scop: Scop, scalar: Store, other: Access) -> bool:
    """Whether the other store gives an element of a real array the scalar's value."""
    is_twin = isinstance(other.effect, Store) and other.effect.value is scalar.value
    return is_twin and not scop.arrays[scalar.array].extents and bool(scop.arrays[other.array].extents)


def _is_supplied(scop: Scop, producer: Producer, reader: Statement, read: Access) -> bool:
    """Whether the writer has made each element that is read, earlier in the same iteration of the loops they share."""
    effect, shared = read.effect, producer.writer.shared_loops(reader)
    if read.writes or effect.in_bounds or not all(each.varies_only_with(SourceIndex) for each in effect.subscripts):
        return False
    needed = read.relation.range().intersect(scop.elements(read.array))
    in_step = producer.producing(read).is_subset(same_iteration(reader, producer.writer, shared))
    return bool(in_step and needed.is_subset(producer.store.relation.range()))


def forward_temporaries(scop: Scop, most_work: int) -> Scop:
    """Forward those that cost nothing to compute again, or less than their trip through memory.

    `most_work` is the loads and operations that the target does in the time of that trip.
    """
    for found in producers(scop, scop.statements):
        if _pays(scop, found, most_work) and not found.overwritten(scop.statements):
            return forward_temporaries(scop.with_statements(found.forwarded(scop, scop.statements)), most_work)
    return scop


def _pays(scop: Scop, producer: Producer, most_work: int) -> bool:
    array, writer, (reader, *others) = scop.arrays[producer.store.array], producer.writer, producer.readers
    if not array.extents:
        is_element = [load.result for load in producer.loads] == [producer.value] and not producer.loads[0].guard
        return is_element and array.scope > 0 and bool(scop.arrays[producer.loads[0].array].extents)
    if others or reader.depth != writer.depth or not _is_a_sweep(scop, reader, writer.shared_loops(reader)):
        return False
    reads = [read for _, read in producer.reads]
    if not all(read.relation.is_injective() and _streams(scop, read) for read in reads):
        return False
    if len(reads) == 1:
        return True
    operations = [node for node in postorder([producer.value], lambda node: bool(node.free)) if node.free and node.args]
    work = len(reads) * (len(operations) + len(producer.loads))
    is_light = work <= most_work and not any(node.op in SLOW for node in operations)
    return is_light and not array.scope and all(_streams(scop, source) for source in producer.sources)


def _is_a_sweep(scop: Scop, statement: Statement, depth: int) -> bool:
    """Whether it has the loops from `depth` inwards to itself, and they are parallel."""
    is_alone = not any(each is not statement and each.shared_loops(statement) > depth for each in scop.statements)
    return is_alone and all(each.level < depth for each in dependences(scop, [statement]))


def _streams(scop: Scop, access: Access) -> bool:
    """Whether the innermost loop moves only along the contiguous axis."""
    inner = loop_index(access.relation.dim(isl.dim_type.in_) - 1).value
    moving = [axis for axis, subscript in enumerate(access.effect.subscripts) if inner in subscript.free]
    is_direct = all(subscript.varies_only_with(SourceIndex) for subscript in access.effect.subscripts)
    return is_direct and moving in ([], [scop.arrays[access.array].contiguous_axis])
