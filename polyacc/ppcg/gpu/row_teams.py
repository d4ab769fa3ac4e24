"""The code of a team that shares the ragged rows of one point.

    s = 0; for k in range(a, b): s += f(k); y[i] = s
    ->   s = 0; for k in range(a + lane, b, lanes): s += f(k); s = the sum over the lanes; if lane == 0: y[i] = s

Every lane works out for itself what the rows need, in temporaries of its own. The first lane does the rest.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace

from ...scop.counted import as_counted, defined_in, offset_from
from ...scop.effects import Effect, For, Load, While, accesses, prune, results, uses, written
from ...scop.expr import ZERO, Expr, all_of, conjuncts, power_of_two
from ...scop.partials import for_strided
from ...scop.reductions import Reduction, find, without
from ...scop.scalars import forward_loads
from ..analysis.nesting import Instance, Nest, Part, instances
from ..mapping.accumulators import Accumulator, cleared
from ..mapping.open_loops import Scalars, moved_to, opened, strided
from ..mapping.serial import Place, at_marks, contribution, effects_of, serial, sinks_of
from ..plan.nodes import THREAD, Barrier, Step, when
from ..scheduling.reorder_policy import ReorderPolicy


class Unshared(Exception):
    """The point has something that one lane has to do and that all of them need."""


def shareable_rows(instance: Instance, policy: ReorderPolicy, place: Place) -> Iterator[tuple[For, Sequence[Effect]]]:
    """Each loop that lanes can share, and the loads that the ends of its row need."""
    apart = (moved for original, moved in instance.reductions.items() if original in place.apart)
    effects = effects_of(instance, place)
    marks: dict[Effect, list[Step]] = {update: [] for each in apart for update in each.updates}
    for position, effect in enumerate(effects):
        if row := _Row.of(effect, policy, place, marks) or _Columns.of(effect, policy, place, marks):
            loads = [each for each in effects[:position] if isinstance(each, Load)]
            shared = row.loop if isinstance(row, _Row) else next(iter(row.inner.values())).loop
            yield shared, prune(loads, {*row.loop.start.free, *row.loop.stop.free})


@dataclass(frozen=True)
class _Row:
    """A counted loop whose iterations are independent, but for reductions into cells that stay the same."""

    loop: For
    scalars: Scalars
    reductions: tuple[Reduction, ...]
    rest: tuple[Effect, ...]
    marks: Mapping[Effect, Sequence[Step]]

    @staticmethod
    def of(effect: Effect, policy: ReorderPolicy, place: Place, marks: Mapping[Effect, Sequence[Step]]) -> _Row | None:
        if not isinstance(effect, While) or not (loop := as_counted(effect)):
            return None
        scalars, varying = Scalars(loop.carried, place.space), defined_in(loop)
        changes = forward_loads([*scalars.before_round, *scalars.after_round])[len(scalars.before_round) :]
        body = prune((*scalars.before_round, *loop.body, *changes), set())
        marks = moved_to(loop, effect, marks)
        own = tuple(
            each
            for each in find(body)
            if isinstance(each.replaces[0], Load) and policy.may_reorder(each) and not each.narrows
            if marks.keys().isdisjoint(each.replaces)
            if all(varying.isdisjoint(subscript.free) for update in each.updates for subscript in update.subscripts)
        )
        rest = without(body, own)
        reduced = {update.array for each in own for update in each.updates}
        plain = [a for a in accesses(rest) if a not in marks and all(a not in each.updates for each in own)]
        for name in written(plain) | reduced:
            columns = zip(*(access.subscripts for access in plain if access.array == name), strict=True)
            is_apart = any(len(set(c)) == 1 and offset_from(loop.index, c[0], varying) for c in columns)
            is_touched = any(access.array == name for access in plain)
            if is_touched and (name in reduced or name in place.space.private or not is_apart):
                return None
        return _Row(loop, scalars, own, rest, marks)


@dataclass(frozen=True)
class _Columns:
    """A loop along a row that all the lanes run, since each keeps to its own columns of what it writes.

    for k in row: for c in range(m): y[i, c] += v[k] * x[column[k], c]
    """

    loop: For
    inner: Mapping[Effect, _Row]

    @staticmethod
    def of(
        effect: Effect, policy: ReorderPolicy, place: Place, marks: Mapping[Effect, Sequence[Step]]
    ) -> _Columns | None:
        if not isinstance(effect, While) or not (loop := as_counted(effect)) or loop.carried:
            return None
        marks, changing = moved_to(loop, effect, marks), written(loop.body)
        inner = {each: row for each in loop.body if written([each]) and (row := _Row.of(each, policy, place, marks))}
        if not inner or any(a.array in changing for a in accesses(each for each in loop.body if each not in inner)):
            return None
        if any(
            row.reductions or row.loop.carried or row.loop.start is not ZERO or row.loop.stop.free
            for row in inner.values()
        ):
            return None
        for name in changing:
            axes = [
                {axis for axis, subscript in enumerate(access.subscripts) if subscript is row.loop.index}
                for row in inner.values()
                for access in accesses(row.rest)
                if access.array == name and access not in row.marks
            ]
            if axes and not set.intersection(*axes):
                return None
        return _Columns(loop, inner)


@dataclass
class _Hazards:
    """What has been read and written since the last barrier, by the first lane alone and by any lane."""

    reads: dict[bool, set[str]] = field(default_factory=lambda: {False: set(), True: set()})
    writes: dict[bool, set[str]] = field(default_factory=lambda: {False: set(), True: set()})
    ever_by_all: set[str] = field(default_factory=set)

    def include(self, other: _Hazards) -> None:
        for by_all in (False, True):
            self.reads[by_all] |= other.reads[by_all]
            self.writes[by_all] |= other.writes[by_all]

    def before(self, reads: set[str], writes: set[str], by_all: bool) -> list[Step]:
        others = (False, True) if by_all else (True,)
        clashes = any((reads | writes) & self.writes[each] or writes & self.reads[each] for each in others)
        for names in (*self.reads.values(), *self.writes.values()) if clashes else ():
            names.clear()
        self.reads[by_all] |= reads
        self.writes[by_all] |= writes
        self.ever_by_all |= reads | writes if by_all else set()
        return [Barrier()] if clashes else []


class RowTeam:
    """Its `2 ** levels` lanes are neighbours. All the threads of the block run its steps, which have barriers."""

    def __init__(self, policy: ReorderPolicy, levels: Expr, most_threads: int, axes: Iterable[str]) -> None:
        self._policy, self._levels, self._most_threads, self._axes = policy, levels, most_threads, set(axes)
        self._lane = THREAD[0] & (power_of_two(levels) - 1)
        self._hazards = _Hazards()

    @property
    def leads(self) -> Expr:
        return self._lane.equals(0)

    def steps(self, parts: Sequence[Part], place: Place, active: Expr) -> list[Step]:
        """Raises `Unshared`."""
        steps: list[Step] = []
        for part in parts:
            if isinstance(part, Nest):
                steps += self._nest(part, place, active)
            else:
                steps += self._instance(part, place, active & place.scanner.guard([part.points])[0])
        return steps

    def _waiting(self, effects: Iterable[Effect], place: Place, by_all: bool) -> list[Step]:
        scop, private = place.space.scop, place.space.private
        shared = [a for a in accesses(effects) if a.array in scop.written and a.array not in private]
        return self._hazards.before({a.array for a in shared if isinstance(a, Load)}, written(shared), by_all)

    def _nest(self, nest: Nest, place: Place, active: Expr) -> list[Step]:
        space, members = place.space, list(instances([nest]))
        effects = [effect for member in members for effect in member.body]
        bounds, inside = nest.range(place.scanner)
        lasting = {
            name
            for name in written(effects)
            if name not in space.private or space.scop.arrays[name].scope <= nest.depth
        }
        if not any(map(as_counted, effects)):
            if lasting.isdisjoint(space.private):
                return [*self._waiting(effects, place, False), *when(active & self.leads, serial([nest], place))]
            if lasting <= space.private.keys():
                return [*self._waiting(effects, place, True), *when(active, serial([nest], place))]
        if self._axes & (bounds.guard.free | bounds.start.free | bounds.stop.free):
            raise Unshared
        skipped = deepcopy(self._hazards)
        body = self.steps(nest.parts, place.at(inside), active)
        is_shared = not self._hazards.ever_by_all.isdisjoint(written(effects))
        self._hazards.include(skipped)
        return bounds.loop([*body, Barrier()] if is_shared else body, "rolled")

    def _instance(self, instance: Instance, place: Place, active: Expr) -> list[Step]:
        (apart, sums), private = sinks_of(instance, place), place.space.private
        effects, marks = effects_of(instance, place), at_marks(apart)
        rows = {effect: row for effect in effects if (row := _Row.of(effect, self._policy, place, marks))}
        others = (effect for effect in effects if effect not in rows)
        columns = {effect: found for effect in others if (found := _Columns.of(effect, self._policy, place, marks))}
        needed, by_all = set[str](), set[Effect]()
        for effect in reversed(effects):
            is_source = any(each.value in needed for each in results(effect))
            is_shared = effect in rows or effect in columns
            if is_shared or is_source or not written([effect]).isdisjoint(private):
                if not is_shared and not written([effect]) <= private.keys():
                    raise Unshared
                by_all.add(effect)
                needed |= uses([effect])
        steps = cleared(sums)
        for effect in effects:
            if row := rows.get(effect):
                steps += self._row(row, place, active)
                continue
            if effect in columns:
                steps += [*self._waiting([effect], place, True), *when(active, self._columns(columns[effect], place))]
                continue
            guard = conjuncts(active if effect in by_all else active & self.leads, *effect.guard)
            steps += self._waiting([effect], place, effect in by_all)
            steps += opened([replace(effect, guard=guard)], marks, place.space)
        steps += (step for each in sums for step in each.gather_neighbours(THREAD[0], self._levels, self._most_threads))
        ending = [step for each, sink in apart.items() if not each.is_repeated for step in contribution(each, sink)]
        return [*steps, *when(active & self.leads, [*(step for each in sums for step in each.commit()), *ending])]

    def _columns(self, columns: _Columns, place: Place) -> list[Step]:
        space, lanes = place.space, power_of_two(self._levels)
        shared = {
            effect: strided(row.loop, opened(row.rest, row.marks, space), space, self._lane, lanes)
            for effect, row in columns.inner.items()
        }
        return strided(columns.loop, (step for each in columns.loop.body for step in shared.get(each, [each])), space)

    def _row(self, row: _Row, place: Place, active: Expr) -> list[Step]:
        space, loop = place.space, replace(row.loop, guard=conjuncts(active, *row.loop.guard))
        sums = {each: Accumulator.new(space, for_strided(each, [loop.index])) for each in row.reductions}
        marks = {**row.marks, **at_marks(sums)}
        body = opened(row.rest, marks, space)
        body += (step for each, sink in sums.items() if not each.is_repeated for step in sink.contribute())
        steps = self._waiting([each for each in accesses(row.rest) if each not in marks], place, True)
        steps += [*cleared(sums.values()), *strided(loop, body, space, self._lane, power_of_two(self._levels))]
        has_run = all_of(loop.guard) & (loop.start < loop.stop)
        for sink in sums.values():
            steps += self._committed(sink, place, has_run)
        return row.scalars.around(steps)

    def _committed(self, sink: Accumulator, place: Place, has_run: Expr) -> list[Step]:
        """Each lane gets the results that go to its own temporaries."""
        space, reduction = place.space, sink.reduction
        own = {*space.private, *space.memories}
        is_needed = not own.isdisjoint(update.array for update in reduction.updates)
        steps = sink.gather_neighbours(THREAD[0], self._levels, self._most_threads, everywhere=is_needed)
        if not is_needed:
            return [
                *steps,
                *self._waiting(reduction.replaces, place, False),
                *when(has_run & self.leads, sink.commit()),
            ]
        for effect in sink.commit_as_statement():
            by_all = written([effect]) <= own
            guard = conjuncts(has_run if by_all else has_run & self.leads, *effect.guard)
            steps += [*self._waiting([effect], place, by_all), replace(effect, guard=guard)]
        return steps
