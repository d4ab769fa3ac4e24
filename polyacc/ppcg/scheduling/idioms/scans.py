"""Scans and filters: loops whose iterations depend on one another only through running values.

The loop is cut into chunks. A pass finds the function that each chunk applies to a running value, and composing those
gives the value that each chunk starts from. The last pass runs the loop as it is written, in all the chunks at once.
A running value whose steps depend on another is of a higher level, and takes another pass.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from ....scop.effects import Effect, Load, Store, Trap, While, accesses, walk, written
from ....scop.expr import FALSE, FLOATS, TRUE, Expr, Substitution, any_of, bits, const, postorder, product
from ....scop.model import Statement, accesses_to, users_of
from ....scop.names import SourceIndex
from .idiom import Candidate, Idiom, Miss
from .running_values import Running, loaded, name_of, running_value, sliced

_MOST_RUNNING, _MOST_LEVELS = 8, 3
_MOST_SCRATCH = 256
"""Elements of an iteration's own array."""
_LEAST_COUNTER_BITS = 32
"""A narrower counter can go all the way round within a chunk, which its values at the two ends do not show."""


@dataclass(frozen=True)
class Output:
    """An array that a filter appends to. While the counter goes from m to n, the subscripts on one axis stay within
    `scale * m + offset <= subscript < scale * n + offset`. Each store checks that, so no two chunks can meet."""

    counter: Running
    axis: int
    scale: int = 1
    offset: int = 0


@dataclass(frozen=True, eq=False)
class Scan(Idiom):
    levels: tuple[tuple[Running, ...], ...]
    outputs: Mapping[str, Output]
    temporaries: tuple[frozenset[str], ...]
    """The iteration's own arrays that each level's pass needs."""
    only_appends: bool
    """Whether it is a filter that does nothing at all in the iterations that leave its counters as they are."""

    @property
    def running(self) -> list[Running]:
        return [each for level in self.levels for each in level]

    @property
    def amplifies(self) -> Expr:
        """When the inputs make a recurrence unstable, so that it has to stay in order."""
        return any_of(condition for each in self.running for condition in each.amplifications if not condition.free)

    @property
    def host_cost(self) -> tuple[float, float]:
        return 1 + sum(map(_summarising_cost, self.levels)), 0


def _summarising_cost(level: Sequence[Running]) -> float:
    """As a part of numba's loop, measured on an EPYC. A running extreme there is a branch that is seldom taken."""
    if is_overwritten(level):
        return 0.1
    if commutes(level):
        return 0.3
    return 2.5 if any(each.composition.op == "select" for each in level) else 0.5


def commutes(level: Sequence[Running]) -> bool:
    return all(each.composition.commutes for each in level)


def is_overwritten(level: Sequence[Running]) -> bool:
    """Whether each step forgets all the earlier ones, as with the previous element kept in a scalar."""
    return all(each.composition.keeps(c.function) is FALSE for each in level for c in each.changes.values())


def recognise_scan(loop: Candidate) -> Scan | None:
    """With as many loops flattened into the points as can be."""
    ranks = range(loop.shared_depth - loop.depth, 0, -1)
    return next(filter(None, (_scan(loop, rank) for rank in ranks)), None)


def _scan(loop: Candidate, rank: int) -> Scan | None:
    carried = [d for d in loop.dependences if d.level < loop.depth + rank]
    stores = {d.first.array for d in carried if d.first.writes and d.second.writes}
    unread = stores - set[str]().union(*(loaded(statement.body) for statement in loop.statements))
    handed = dict.fromkeys(d.first.array for d in carried if d in loop.binding and d.first.array not in unread)
    if not 0 < len(handed) <= _MOST_RUNNING or not _has_small_scratch(loop):
        return None
    if not _all_are_cells(loop, handed):
        return None
    running = {name: found for name in handed if (found := running_value(loop, name, rank))}
    if len(running) < len(handed):
        return None
    flow = _Flow(loop, running, rank)
    outputs = {name: output for name in sorted(unread) if (output := _output(loop, name, running, flow))}
    kept = tuple(d for d in carried if d.first.array in running or d.first.array in outputs)
    others = [d for d in carried if d not in kept]
    if any(d in loop.binding or (d.breaks_ties and _is_scattered(loop, d.first.array)) for d in others):
        return None
    if not outputs and _has_parallel_loops(loop, rank):
        return None
    levels = flow.levels()
    _check_rounding(loop, running, flow)
    temporaries = tuple(flow.temporaries(level) for level in levels)
    return Scan(
        loop.members(rank), loop.depth, kept, levels, outputs, temporaries, _only_appends(loop, running, outputs)
    )


def _all_are_cells(loop: Candidate, arrays: Collection[str]) -> bool:
    """A quick test, so that a time loop is not blamed for a scalar that it carries too."""
    inner = set(SourceIndex.first(loop.depth + 1))
    own = (access.effect for name in arrays for access in accesses_to(loop.statements, name))
    return all(subscript.free <= inner for access in own for subscript in access.subscripts)


def _has_small_scratch(loop: Candidate) -> bool:
    arrays = (loop.scop.arrays[name] for statement in loop.statements for name in written(statement.body))
    sizes = (product(array.extents) for array in arrays if array.scope > loop.depth)
    return all(size.op == "const" and size.value <= _MOST_SCRATCH for size in sizes)


def _is_scattered(loop: Candidate, array: str) -> bool:
    outer = set(SourceIndex.first(loop.depth))
    return any(not s.free <= outer for access in accesses_to(loop.statements, array) for s in access.effect.subscripts)


def _has_parallel_loops(loop: Candidate, rank: int) -> bool:
    """Whether an iteration has work to share out by itself. There may then be few, as in a time loop."""
    depth = loop.depth + rank
    deeper = [statement for statement in loop.statements if statement.depth > depth]
    carriers = {d.source for d in loop.dependences if d.level == depth and d.is_carried}
    return any(not any(each.shared_loops(other) > depth for other in carriers) for each in deeper)


class _Flow:
    """Which of the arrays that the loop writes lead to which, within an iteration."""

    def __init__(self, loop: Candidate, running: Mapping[str, Running], rank: int) -> None:
        self._loop, self._running, self._depth = loop, running, loop.depth + rank
        self._written = set[str]().union(*(written(statement.body) for statement in loop.statements))

    def behind(self, arrays: Collection[str]) -> set[str]:
        """Those that loads of `arrays` get their values from, as far back as the running values."""
        found, todo = set[str](), list(arrays)
        while todo:
            if (name := todo.pop()) in self._written and name not in found:
                found.add(name)
                if name not in self._running:
                    todo += (each for s in self._loop.statements for each in loaded(sliced(s.body, [name])))
        return found

    def sources(self, running: Running) -> set[str]:
        """What its steps read of the loop's own results. Raises `Miss` unless a pass without stores can have those."""
        found: set[str] = set()
        todo = [
            (s, loaded(change.effects)) for key, change in running.changes.items() for s in self._makers(running, key)
        ]
        while todo:
            statement, names = todo.pop()
            for name in sorted(names & self._written):
                is_fresh = self._is_written_first(statement, name)
                is_early = running.moves or (statement in running.changes and _stores_first(statement, name))
                if is_fresh and (is_early or not (name in self._running or self._is_repeatable(name))):
                    raise self._entangled(running, name)
                if name in self._running:
                    found.add(name)
                elif is_fresh and name not in found:
                    found.add(name)
                    todo += ((s, loaded(sliced(s.body, [name]))) for s in self._loop.statements)
        return found

    def _makers(self, running: Running, key: Statement | None) -> list[Statement]:
        return [key] if key else [s for s in self._loop.statements if running.array in written(s.body)]

    def _is_written_first(self, statement: Statement, name: str) -> bool:
        """Whether the statement may load what the same iteration has stored."""
        flows = (d for d in self._loop.dependences if d.sink is statement and d.first.writes and not d.second.writes)
        return _stores_first(statement, name) or any(d.first.array == name and d.level >= self._depth for d in flows)

    def _is_repeatable(self, name: str) -> bool:
        users = users_of(self._loop.scop.statements, name)
        is_inside = all(user in self._loop.statements for user in users if name in written(user.body))
        return self._loop.scop.arrays[name].scope >= self._depth and is_inside

    def _entangled(self, running: Running, other: str) -> Miss:
        return Miss(
            f"each iteration needs the value of {name_of(self._loop, running.array)} that the one before it left, and "
            f"that is computed from what the loop writes to {name_of(self._loop, other)}"
        )

    def levels(self) -> tuple[tuple[Running, ...], ...]:
        graph = {name: sorted(self.sources(each) & self._running.keys()) for name, each in self._running.items()}
        order = TopologicalSorter(graph)
        try:
            order.prepare()
        except CycleError as cycle:
            raise self._entangled(self._running[cycle.args[1][1]], cycle.args[1][0]) from None
        levels = []
        while ready := order.get_ready():
            levels.append(tuple(self._running[name] for name in sorted(ready)))
            order.done(*ready)
        if len(levels) > _MOST_LEVELS:
            raise Miss(f"more than {_MOST_LEVELS} running values depend on one another in a chain")
        return tuple(levels)

    def temporaries(self, level: Sequence[Running]) -> frozenset[str]:
        return frozenset(name for each in level for name in self.sources(each) if name not in self._running)


def _stores_first(statement: Statement, name: str) -> bool:
    """Whether it may load from an array after it has stored to it."""
    own = statement.accesses_to(name)
    is_repeated = any(name in written([effect]) for effect in statement.body if isinstance(effect, While))
    return is_repeated or any(a.writes and not b.writes for k, a in enumerate(own) for b in own[k:])


def _output(loop: Candidate, array: str, running: Mapping[str, Running], flow: _Flow) -> Output | None:
    """The counter that places all the stores to `array`, if one does."""
    stores = [(s, a.effect) for s in loop.statements for a in s.accesses_to(array) if isinstance(a.effect, Store)]
    for axis in range(len(stores[0][1].subscripts)):
        sources = [flow.behind(_behind(s, store, store.subscripts[axis])) for s, store in stores]
        for counter in (each for name, each in running.items() if all(name in found for found in sources)):
            composition = counter.composition
            if composition.op == "add" and not (composition.resets or composition.scales or counter.moves):
                if (width := bits(composition.type)) < _LEAST_COUNTER_BITS:
                    raise Miss(
                        f"{name_of(loop, counter.array)} has only {width} bits, so it may wrap "
                        f"round, and two iterations would then meet in {name_of(loop, array)}. Make it an `int64`"
                    )
                places = [_place(loop, counter, s, store, axis) for s, store in stores]
                return Output(counter, axis, *min(places))
    return None


def _only_appends(loop: Candidate, running: Mapping[str, Running], outputs: Mapping[str, Output]) -> bool:
    def matters(effect: Effect) -> bool:
        if isinstance(effect, Store) and effect.array not in running:
            array, users = loop.scop.arrays[effect.array], users_of(loop.scop.statements, effect.array)
            if not array.temporary or not all(user in loop.statements for user in users):
                return True
        return isinstance(effect, Trap) or (isinstance(effect, Load | Store) and bool(effect.in_bounds))

    def advances(statement: Statement, effect: Effect) -> bool:
        given = Substitution({**dict.fromkeys(effect.guard, TRUE), **{~term: FALSE for term in effect.guard}})
        steps = (
            given(change.function[0])
            for counter in running.values()
            for maker, change in counter.changes.items()
            if maker and _runs_with(statement, maker) and effect in statement.body
        )
        return any(step.op == "const" and step.value > 0 for step in steps)

    are_counters = set(running.values()) == {output.counter for output in outputs.values()}
    return are_counters and all(advances(s, each) for s in loop.statements for each in walk(s.body) if matters(each))


def _runs_with(statement: Statement, other: Statement) -> bool:
    """Whether each of its instances has one of the `other` in the same iteration of all their loops."""
    is_beside = statement is other or statement.depth == other.depth == statement.shared_loops(other)
    return is_beside and statement.domain.reset_tuple_id().is_subset(other.domain.reset_tuple_id())


def _behind(statement: Statement, store: Store, value: Expr) -> set[str]:
    """The arrays whose elements make up `value` at a store. Within a loop that the data ends, all that it reads."""
    around = [effect for effect in statement.body if isinstance(effect, While) and store in walk([effect])]
    carried = (each.initial for loop in around for each in loop.carried)
    return loaded(sliced(statement.body, (), {name for each in (value, *carried) for name in each.free}))


def _place(loop: Candidate, counter: Running, statement: Statement, store: Store, axis: int) -> tuple[int, int]:
    """The scale and the offset of a store's first element. Raises `Miss` if a later iteration may write that too."""
    subscript = store.subscripts[axis]
    if subscript.op == "select" and subscript.args[0] is (subscript.args[1] >= 0):
        subscript = subscript.args[1]
    given = {**dict.fromkeys(store.guard, TRUE), **{~term: FALSE for term in store.guard}}
    steps = [c.function[0] for c in counter.changes.values()]
    is_direct = store in statement.body and any(each.value in subscript.free for each in counter.current)
    if is_direct and all(_may_be_zero(Substitution(given)(step)) for step in steps):
        raise Miss(
            f"line {store.line} writes {name_of(loop, store.array)} also where {name_of(loop, counter.array)} does not "
            "advance, so two iterations may meet there. Writing only where it advances would avoid that"
        )
    subscript = Substitution(given)(subscript)
    rest = {node: const(0, node.type) for node in postorder([subscript]) if node.type == "i1" or node.op == "index"}
    first, second = (
        Substitution({**rest, **{each: const(value, each.type) for each in counter.current}})(subscript)
        for value in (0, 1)
    )
    is_known = first.op == second.op == "const" and second.value > first.value
    return (second.value - first.value, first.value) if is_known else (1, 0)


def _may_be_zero(step: Expr) -> bool:
    if step.op == "select":
        return any(map(_may_be_zero, step.args[1:]))
    if step.op == "add":
        return all(map(_may_be_zero, step.args))
    if step.op in ("zext", "sext"):
        return _may_be_zero(step.args[0])
    return step.value == 0 if step.op == "const" else step.type == "i1"


def _check_rounding(loop: Candidate, running: Mapping[str, Running], flow: _Flow) -> None:
    """Last bits may change only where they are not amplified, and where they decide no integer and no place."""
    for name, each in running.items():
        if not each.composition.rounds:
            continue
        what = f"the order in which it accumulates into {name_of(loop, name)}"
        if loop.policy.exact:
            raise Miss(f"`exact=True` keeps {what}. Without it, the order is free")
        if TRUE in each.amplifications:
            raise Miss(f"{what} is kept, because a factor above 1 would amplify any change in rounding")
        for line, arrays in _decisions(loop):
            if name in _all_behind(arrays, running, flow):
                raise Miss(f"{what} is kept, because its last bit could change an integer or a place in line {line}")


def _all_behind(arrays: Collection[str], running: Mapping[str, Running], flow: _Flow) -> set[str]:
    found = flow.behind(arrays)
    for _ in range(_MOST_LEVELS):
        found |= {source for name in found & running.keys() for source in flow.sources(running[name])}
    return found


def _decisions(loop: Candidate) -> Iterator[tuple[int, set[str]]]:
    """The lines of the stores of integers and of the subscripts from data, each with the arrays behind it."""
    for statement in loop.statements:
        for access in accesses(statement.body):
            if isinstance(access, Store) and access.value.type not in FLOATS:
                yield access.line, loaded(sliced(statement.body, [access.array]))
            elif names := {name for subscript in access.subscripts for name in subscript.free}:
                yield access.line, loaded(sliced(statement.body, (), names))
