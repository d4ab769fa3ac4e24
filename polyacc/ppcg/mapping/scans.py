"""The passes of a scan, as far as they are the same on every target. A thread keeps the running values in registers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ...scop.affine import loop_index
from ...scop.effects import Effect, Load, Store, Trap, map_accesses, rewrite
from ...scop.expr import TRUE, Expr, Substitution, any_of, conjuncts, const, differs, make, maximum, select
from ...scop.floats import Double, resized
from ..analysis.nesting import Instance, Nest, Part
from ..plan.nodes import Step, load, store, when
from ..scheduling.idioms.running_values import Change, Running, sliced
from ..scheduling.idioms.scans import Scan, is_overwritten
from .accumulators import Accumulator
from .launch import Launch
from .serial import Place, serial


@dataclass(frozen=True)
class Summaries:
    """What a pass leaves for the later ones, for one running value."""

    initial: str
    """A copy of its value before the loop, whose cell the last pass changes."""
    functions: Sequence[str]
    """That of each chunk."""


class Pass:
    """One kernel. That of a level summarises its running values, and that after the last level is the loop itself."""

    def __init__(self, launch: Launch, scan: Scan, level: int) -> None:
        self.launch, self.scan, self.space = launch, scan, launch.space
        self.known = [each for lower in scan.levels[:level] for each in lower]
        """The running values that the earlier passes have summarised."""
        self.is_last = level == len(scan.levels)
        self.wanted = () if self.is_last else scan.levels[level]
        self.values = {each: self.space.stack(self.type_of(each)) for each in self.known}
        """The registers that have them between iterations."""
        self._current = {
            each: self.space.stack(self.type_of(each)) if each.moves else self.values[each] for each in self.known
        }
        self.axes = list(launch.axes.values())

    @property
    def skips_to_the_end(self) -> bool:
        """Whether the last iteration of a chunk tells all about it."""
        makers = {statement for each in self.wanted for statement in each.changes}
        members = [member for member in self.launch.members if member.statement in makers]
        inside = self.launch.inside(self.launch.body.axes)
        always = all(
            member in self.launch.body.parts and inside.guard([member.points])[0] is TRUE for member in members
        )
        return not self.known and len(self.axes) == 1 and is_overwritten(self.wanted) and always

    def type_of(self, running: Running) -> str:
        return self.space.type_of(running.array)

    def accumulator(self, running: Running, slots: int = 1) -> Accumulator:
        return Accumulator.new(self.space, running.composition, slots=slots)

    def value(self, running: Running) -> tuple[Load, Expr]:
        value = self.space.var(self.type_of(running))
        return load(self.values[running], 0, value), value

    def _cell(self, running: Running, result: Expr, iteration: Expr | None = None) -> Load:
        """Load from memory, by default in the current iteration."""
        (member, *_), depth = self.launch.members, self.scan.depth
        indices = {loop_index(k): value for k, value in enumerate(member.indices[: depth + 1])}
        place = Substitution({**indices, loop_index(depth): iteration} if iteration else indices)
        return Load(
            conjuncts(*map(place, running.in_bounds)),
            running.line,
            running.array,
            tuple(map(place, running.subscripts)),
            result,
        )

    def initial(self, running: Running) -> tuple[Load, Expr]:
        """The value before the loop, from its own cell."""
        value = self.space.var(self.type_of(running))
        return self._cell(running, value, self.axes[0].start - 1), value

    def store_finals(self, summaries: Mapping[Running, Summaries]) -> list[Step]:
        """After the last iteration. An element that the source may have left alone is not stored to."""
        steps: list[Step] = []
        for running in (each for each in self.known if not each.moves):
            (fetch, value), (cell, first) = self.value(running), self.initial(running)
            guard = (*cell.guard, differs(value, first)) if self.space.scop.arrays[running.array].buffer else cell.guard
            steps += [
                fetch,
                load(summaries[running].initial, 0, first),
                Store(guard, cell.line, cell.array, cell.subscripts, value),
            ]
        return steps

    def summarising(self, into: Mapping[Running, Accumulator], place: Place) -> list[Step]:
        """One iteration, which writes only registers: it composes the steps of one level, and takes those below it."""
        level = next(k for k, each in enumerate(self.scan.levels) if set(each) == set(into))
        lower = [each for below in self.scan.levels[:level] for each in below]
        stored = {each.array for each in lower}.union(*self.scan.temporaries[: level + 1])

        def body(member: Instance) -> list[Effect]:
            changes = ((each, each.changes[member.statement]) for each in into if member.statement in each.changes)
            composing = [step for each, change in changes for step in self._composing(each, change, into[each], member)]
            return [*composing, *sliced(member.body, stored)]

        moving = [step for each in into if each.moves for step in self._moving(each, into[each], lower)]
        return self._iteration(body, lower, replace(place, apart={}), moving)

    def _composing(self, running: Running, change: Change, into: Accumulator, member: Instance) -> list[Effect]:
        place = Substitution({loop_index(depth): value for depth, value in enumerate(member.indices)})
        function, checks = list(map(place, change.function)), list[Effect]()
        if any(condition.free for condition in running.amplifications):
            checks.append(Trap((running.composition.amplifies(function),), running.line))
        if any(output.counter is running for output in self.scan.outputs.values()) and _may_be_negative(function[0]):
            checks, function = [Trap((function[0] < 0,), running.line)], [maximum(function[0], 0)]
        return [*rewrite(change.effects, place), *checks, *into.add(function)]

    def _moving(self, running: Running, into: Accumulator, lower: Collection[Running]) -> list[Effect]:
        steps = self._composing(running, running.changes[None], into, self.launch.members[0])
        return [self._cell(running, running.old), *self._in_registers(steps, lower)]

    def running(self, place: Place, ends: Mapping[Running, tuple[Expr, Expr]]) -> list[Step]:
        """One iteration as it is written. `ends` has each running value before and after the chunk that it is in."""

        def checked(access: Load | Store) -> list[Effect]:
            if not (output := self.scan.outputs.get(access.array)):
                return [access]
            subscript = access.subscripts[output.axis]
            first, stop = (
                make("sext", subscript.type, end) * output.scale + output.offset for end in ends[output.counter]
            )
            return [replace(access, in_bounds=(*access.in_bounds, subscript >= first, subscript < stop))]

        return self._iteration(lambda member: map_accesses(member.body, checked), self.known, place, [], True)

    def unless_idle(self, ends: Mapping[Running, tuple[Expr, Expr]], steps: list[Step]) -> list[Step]:
        """The `steps` of some iterations, which a filter skips if it appends nothing there."""
        if not self.scan.only_appends:
            return steps
        return when(any_of(~first.equals(last) for first, last in ends.values()), steps)

    def range_checks(self, ends: Mapping[Running, tuple[Expr, Expr]]) -> list[Step]:
        """After a chunk. A product that has once left the range of its type stays outside, but its chunks' may not."""
        steps: list[Step] = []
        for running in (each for each in self.known if each.composition.is_product):
            fetch, value = self.value(running)
            steps += [fetch, Trap((~_magnitude(value).equals(_magnitude(ends[running][1])),), running.line)]
        return steps

    def _iteration(
        self,
        body: Callable[[Instance], Sequence[Effect]],
        held: Sequence[Running],
        place: Place,
        first: Sequence[Step],
        stores: bool = False,
    ) -> list[Step]:
        def changed(parts: Sequence[Part]) -> Iterator[Part]:
            for part in parts:
                if isinstance(part, Nest):
                    if inner := tuple(changed(part.parts)):
                        yield replace(part, parts=inner)
                elif effects := self._in_registers(body(part), held, stores):
                    yield replace(part, body=effects, reductions=part.reductions if stores else {})

        before: list[Step] = []
        after: list[Step] = []
        for running in (each for each in held if each.moves):
            old = self.space.var(self.type_of(running))
            before += [self._cell(running, old), store(self._current[running], 0, old)]
            after += self.space.move(self._current[running], 0, self.values[running], 0)
        return [*before, *first, *serial(changed(self.launch.body.parts), place), *after]

    def _in_registers(
        self, effects: Sequence[Effect], held: Collection[Running], stores: bool = False
    ) -> tuple[Effect, ...]:
        """With `stores`, a moving element goes to memory too."""
        by_array = {each.array: each for each in held}

        def redirected(access: Load | Store) -> Iterator[Effect]:
            running = by_array.get(access.array)
            if not running or (isinstance(access, Load) and access.result not in running.previous | running.current):
                yield access
                return
            is_previous = isinstance(access, Load) and access.result in running.previous
            yield replace(
                access, array=(self.values if is_previous else self._current)[running], subscripts=(const(0),)
            )
            if isinstance(access, Store) and running.moves and stores:
                yield access

        return map_accesses(effects, redirected)


def in_order(launch: Launch) -> list[Step]:
    """The whole loop, for a single thread."""
    launch.space.put_small_on_stack()
    return over_points(launch, lambda place: serial(launch.body.parts, place), Place(launch.space, launch.scanner))


def over_points(launch: Launch, body: Callable[[Place], list[Step]], place: Place) -> list[Step]:
    """Loops over the axes that have no value at `place`, in the order of the source."""
    if not (name := next((axis for axis in launch.axes if axis not in place.scanner.names), None)):
        return body(place)
    bounds, inside = place.scanner.range(name, launch.points)
    return bounds.loop(over_points(launch, body, place.at(inside)))


def _may_be_negative(step: Expr) -> bool:
    if step.op in ("select", "add"):
        return any(map(_may_be_negative, step.args[-2:]))
    return step.value < 0 if step.op == "const" else step.op != "zext"


def _magnitude(value: Expr) -> Expr:
    """0 for zero and subnormals, 1 for normal numbers, 2 for infinity and 3 for NaN."""
    size, least = abs(Double(resized(value, "double"))), 2.0 ** (-126 if value.type == "float" else -1022)
    return select(size < least, 0, select(size < float("inf"), 1, select(size > 0, 2, 3)))
