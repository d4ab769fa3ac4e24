"""A loop that `return` or `break` can end, as a search for the iteration that ends it and a loop up to there.

    for i in range(n):                 end = n
        y[i] = f(x[i])          ->     for i in range(n): if x[i] < 0 and i < end: end = i
        if x[i] < 0: break             for i in range(n): if i <= end: y[i] = f(x[i])

The search is a minimum, and changes nothing, so it may run past the exit. What the exit's iteration leaves for the
code after the loop goes with that minimum, as the place does in an argmin.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from .effects import (
    Allocate,
    Carried,
    Effect,
    For,
    Load,
    Store,
    Trap,
    While,
    accesses,
    map_simple,
    prune,
    results,
    rewrite,
    rewrite_carried,
    uses,
    walk,
    written,
)
from .expr import (
    FALSE,
    FLOATS,
    TRUE,
    Expr,
    Substitution,
    all_of,
    any_of,
    conjuncts,
    const,
    index,
    make,
    maximal,
    maximum,
    postorder,
    select,
    var,
)
from .induction import solve_inductions
from .logic import assuming, is_impossible
from .names import DataName
from .rejection import Unsupported

END = "the iteration that ends the loop"
"""What the result of a search is called. Whatever the iterations after it do, even raising, need not happen."""
_LINEAR = ("add", "sub", "mul", "sext", "zext", "trunc", "narrow")


def split_exits(effects: Sequence[Effect], outputs: Sequence[Expr]) -> tuple[list[Effect], tuple[Expr, ...]]:
    """For the outermost loops. Raises `Unsupported` for one whose exit cannot be found beforehand."""
    split, finals = _split_all(effects, lambda _: True)
    return split, tuple(map(finals, outputs))


def _split_all(effects: Iterable[Effect], is_wanted: _Wanted) -> tuple[list[Effect], Substitution]:
    """Also returns what becomes of the values that the loops leave."""
    done: list[Effect] = []
    finals: dict[Expr, Expr] = {}
    for original in effects:
        for effect in rewrite([original], Substitution(finals)):
            if (loop := Exiting.of(effect)) and loop.goes_on is not TRUE and is_wanted(loop):
                loops, values = loop.with_inner_searches().simplified().split()
                done += loops
                finals |= values
            else:
                done.append(effect)
    return done, Substitution(finals)


def results_in(effects: Iterable[Effect]) -> set[str]:
    return {result.value for effect in walk(effects) for result in results(effect)}


@dataclass(frozen=True)
class Exiting:
    """An opaque loop that counts up to a bound, unless it ends sooner."""

    loop: For
    """All its iterations, with the scalars that pass from one to the next."""
    goes_on: Expr
    ends: tuple[Carried, ...]
    """What it leaves: `next` after an exit, and `initial` at the bound, both over the scalars of that iteration."""

    @staticmethod
    def of(loop: Effect) -> Exiting | None:
        """numba tests a `for` at its top, and a `while` at its bottom, where the counter has advanced already."""
        if not isinstance(loop, While):
            return None
        varying = results_in(loop.body) | {carried.var.value for carried in loop.carried}
        counters = [c for c in loop.carried if c.var.type == "i64" and c.next is c.var + 1]
        for test in (node for node in postorder([loop.again]) if node.op in ("slt", "sle")):
            stop = test.args[1] + int(test.op == "sle")
            counter = next((c for c in counters if test.args[0] in (c.var, c.next)), None)
            if not counter or not varying.isdisjoint(stop.free) or not is_impossible(~test & loop.again):
                continue
            if test.args[0] is counter.next and not is_impossible(test & ~loop.again):
                return Exiting.counted(loop, counter, maximum(stop, counter.initial + 1), TRUE)
            if test.args[0] is counter.var and all(test in effect.guard for effect in loop.body):
                return Exiting.counted(loop, counter, stop, test)
        return None

    @staticmethod
    def counted(loop: While, counter: Carried, stop: Expr, running: Expr) -> Exiting:
        """Unless `running` always holds, the loop has one more round, in which it only finds that it has ended."""
        number, used = index(f"{counter.var.value}.number"), uses([loop])
        tests = [] if running is TRUE else [running, ~running]
        busy = Substitution({**dict(zip(tests, (TRUE, FALSE), strict=False)), counter.var: number})
        unset = {each: const(0, each.type) for effect in loop.body for each in results(effect)}
        unset[counter.var] = maximum(stop, counter.initial)
        idle = Substitution({**dict(zip(tests, (FALSE, TRUE), strict=False)), **unset})
        others = [carried for carried in loop.carried if carried is not counter]
        scalars = rewrite_carried((c for c in others if c.var.value in used), Substitution(), busy)
        ends = tuple(replace(c, initial=idle(c.next), next=busy(c.next)) for c in others if c.var.value not in used)
        counted = For(
            loop.guard, loop.line, counter.name, number, counter.initial, stop, scalars, rewrite(loop.body, busy)
        )
        return Exiting(counted, busy(loop.again), ends)

    def _changed(self, change: Substitution, loop: For) -> Exiting:
        carried = rewrite_carried(loop.carried, Substitution(), change)
        ends = tuple(replace(each, next=change(each.next)) for each in self.ends)
        return Exiting(replace(loop, carried=carried, body=rewrite(loop.body, change)), change(self.goes_on), ends)

    def with_inner_searches(self) -> Exiting:
        """An inner loop whose exit also ends this one loses nothing by running to its bound. The others keep theirs."""

        def ends_this(inner: Exiting) -> bool:
            after_exit = Substitution({each.final: each.next for each in inner.ends})
            return is_impossible(all_of(inner.loop.guard) & ~inner.goes_on & after_exit(self.goes_on))

        try:
            body, finals = _split_all(self.loop.body, ends_this)
        except Unsupported:
            return self
        return self._changed(finals, replace(self.loop, body=tuple(body)))

    def simplified(self) -> Exiting:
        """Without other counters, flags that end the loop when they change, and loads of what it has just stored."""
        loop, known = self.loop, dict[Expr, Expr]()
        for flag in (each for each in loop.carried if each.initial in (TRUE, FALSE)):
            at_first = Substitution({flag.var: flag.initial})
            if is_impossible(at_first(self.goes_on) & ~at_first(flag.next).equals(flag.initial)):
                known[flag.var] = flag.initial
        scalars = tuple(each for each in loop.carried if each.var not in known)
        at_bound = dict(known)
        for each in scalars:
            solved, after = solve_inductions(
                replace(loop, carried=(each, replace(each, var=each.final, next=each.var)))
            )
            if all(other.var is not each.var for other in solved.carried):
                known[each.var], at_bound[each.var] = solved.carried[0].next, after[each.var]
        last: dict[str, Effect] = {}
        for effect in loop.body:
            last |= dict.fromkeys(written([effect]), effect)
            if not isinstance(effect, Load) or not isinstance(store := last.get(effect.array), Store):
                continue
            if store.subscripts == effect.subscripts and set(store.guard) <= set(effect.guard):
                known[effect.result] = Substitution(known)(store.value)
        scalars = tuple(self._unless_leaving(each) for each in scalars if each.var not in known)
        ends = tuple(replace(each, initial=Substitution(at_bound)(each.initial)) for each in self.ends)
        return replace(self, ends=ends)._changed(Substitution(known), replace(loop, carried=scalars))

    def _unless_leaving(self, scalar: Carried) -> Carried:
        """No iteration follows the exit, so a counter's step need not test whether the counter ends the loop."""
        if scalar.next.op != "select":
            return scalar
        condition, *arms = scalar.next.args
        others = all_of(term for term in conjuncts(condition) if scalar.var.value not in term.free)
        is_implied = is_impossible(self.goes_on & others & ~condition)
        return replace(scalar, next=select(others, *arms)) if is_implied else scalar

    def split(self) -> tuple[list[Effect], dict[Expr, Expr]]:
        """The search and the rest, and the values that the loop leaves. A trap is one more exit."""
        loop, counts = self.loop, self._counts
        inside = results_in(loop.body) | {carried.var.value for carried in counts}
        scalars = {carried.var.value for carried in loop.carried} - inside
        traps = [e for e in loop.body if isinstance(e, Trap) and uses([e]) & inside and self._is_known(e)]
        raises, rest = any_of(all_of(trap.guard) for trap in traps), [e for e in loop.body if e not in traps]
        has_rest = bool(scalars or written(rest) - _local_arrays(rest))
        leaving = {each: self._after_exit(each.next) for each in self.ends}
        early = self._early_counters(scalars, rest, leaving.values())
        taken_back = Substitution({each.var: each.var - term for each, term in early.items()})
        leaving = {each: taken_back(value) for each, value in leaving.items()}
        wanted = maximal([*leaving.values(), raises], lambda node: bool(node.free & inside and not node.free & scalars))
        search = self._search(~self.goes_on | raises, wanted, [] if has_rest else rest)
        end, *kept = (carried.final for carried in search.carried[len(counts) :])
        finals = {carried.var: carried.final for carried in loop.carried} | {c.var: c.final for c in counts}
        at_exit, at_bound = (
            Substitution({**finals, **dict(zip(wanted, kept, strict=True)), loop.index: end}),
            Substitution(finals),
        )
        loops: list[Effect] = [search]
        loops += [Trap(conjuncts(*loop.guard, at_exit(raises)), traps[0].line)] if traps else []
        loops += [self._up_to(end, rest, early)] if has_rest else []
        if _local_arrays(loops[:1]) & _local_arrays(loops[1:]):
            raise Unsupported("both the test that ends this loop and its results need one temporary array", loop.line)
        return loops, {c.final: select(end < loop.stop, at_exit(leaving[c]), at_bound(c.initial)) for c in self.ends}

    def _early_counters(
        self, scalars: set[str], rest: Sequence[Effect], leaving: Collection[Expr]
    ) -> dict[Carried, Expr]:
        """The counters of the `rest` that advance before the exit, each with what an iteration adds to it.

        These take the exit's step in the loop too, as that of a filter has to if the exit's iteration appends.
        """
        going_on, used = assuming(conjuncts(self.goes_on)), uses(rest) & scalars
        steps = {each: going_on(each.next) for each in self.loop.carried if each.var.value in used}
        terms = {
            each: Substitution({each.var: const(0, step.type)})(step)
            for each, step in steps.items()
            if step.type == "i64" and step in leaving and _adds_to(step, each.var)
        }
        return {each: term for each, term in terms.items() if scalars.isdisjoint(term.free)}

    @cached_property
    def _counts(self) -> list[Carried]:
        """The integers that the exit depends on, as in `n += 1; if n == wanted: break`. The search is then a scan."""
        found: list[Carried] = []
        while True:
            needed = set(self.goes_on.free).union(*(each.next.free for each in found))
            search = self._slice(needed)
            more = [each for each in self.loop.carried if each.var.value in needed | uses(search)]
            if any(each.var.type in FLOATS for each in more) or any(isinstance(e, For | While) for e in search):
                return []
            if more == found:
                return [replace(each, final=var(f"{each.final.value}.searched", each.var.type)) for each in found]
            found = more

    def _search(self, hit: Expr, wanted: Sequence[Expr], traps_of: Sequence[Effect]) -> For:
        """A loop that leaves the index of the first `hit`, and the values `wanted` of that iteration.

        If the data skips the whole loop, the search begins with a result before all its iterations.
        """
        loop, name = self.loop, self.loop.index.value
        entered = tuple(term for term in loop.guard if term.varies_with(DataName))
        end, unfound = var(f"{name}.end", "i64"), select(all_of(entered), loop.stop, loop.start - 1)
        is_first = hit & (loop.index < end)
        found = [Carried(end, unfound, select(is_first, loop.index, end), var(f"{name}.ended", "i64"), END)]
        for k, value in enumerate(wanted):
            kept, final = (var(f"{name}.{stage}{k}", value.type) for stage in ("keeps", "kept"))
            found.append(Carried(kept, const(0, value.type), select(is_first, value, kept), final))
        found[:0] = self._counts
        body = self._slice(set().union(*(c.next.free for c in found)), traps_of)
        if refusal := self._obstacle(body, [c.next for c in found]):
            raise Unsupported(refusal, loop.line)
        guard = tuple(term for term in loop.guard if term not in entered)
        body = tuple(replace(effect, guard=(*entered, *effect.guard)) for effect in body)
        return replace(loop, guard=guard, carried=tuple(found), body=body)

    def _up_to(self, end: Expr, effects: Sequence[Effect], early: Collection[Carried]) -> For:
        """What comes after the exit in an iteration needs no test but that of the index.

        The `early` counters also take the step of the exit's iteration.
        """
        loop, going_on = self.loop, assuming(conjuncts(self.goes_on))
        body = [
            replace(effect, guard=conjuncts(loop.index < end, *map(going_on, effect.guard)))
            if is_impossible(all_of(effect.guard) & ~self.goes_on)
            else replace(effect, guard=(loop.index <= end, *effect.guard))
            for effect in effects
        ]
        counts = {each.var for each in self._counts}
        carried = tuple(
            replace(c, next=select(loop.index <= end, c.next, c.var))
            if c.var in counts
            else replace(c, next=select(loop.index <= end if c in early else loop.index < end, going_on(c.next), c.var))
            for c in loop.carried
        )
        passed = set().union(*(c.next.free for c in carried))
        return replace(loop, carried=carried, body=_without_unused_locals(prune(body, set(passed)), passed))

    def _after_exit(self, value: Expr) -> Expr:
        """Simplified for the iteration that ends the loop."""
        if value.type == "i1":
            for outcome, otherwise in ((TRUE, ~value), (FALSE, value)):
                if is_impossible(~self.goes_on & otherwise):
                    return outcome
        return assuming(conjuncts(~self.goes_on))(value)

    def _slice(self, needed: set[str], traps_of: Sequence[Effect] = ()) -> tuple[Effect, ...]:
        """What an iteration needs for the vars `needed`, and for the traps among some of its effects."""
        local, wanted = _local_arrays(self.loop.body), set(walk(traps_of))

        def kept(effect: Load | Store | Trap | Allocate) -> Iterator[Effect]:
            if effect in wanted if isinstance(effect, Trap) else not isinstance(effect, Store) or effect.array in local:
                yield effect

        return _without_unused_locals(prune(map_simple(self.loop.body, kept), set(needed)), needed)

    def _is_known(self, trap: Trap) -> bool:
        return not self._obstacle(self._slice(uses([trap])), trap.guard)

    def _obstacle(self, search: Sequence[Effect], roots: Iterable[Expr]) -> str | None:
        """Why the iterations cannot all do `search` and compute the `roots` at once, before anything else."""
        needed = uses(search).union(*(root.free for root in roots))
        if not any(isinstance(effect, For | While) for effect in search):
            needed -= {each.var.value for each in self._counts}
        for carried in (each for each in self.loop.carried if each.var.value in needed):
            name = f"`{carried.name}`" if carried.name else "a scalar"
            return (
                f"how often this loop runs is not known before it starts, as that depends on {name}, which it updates. "
                "Find where it ends in one loop, and do the rest of its work in a second"
            )
        for array in {each.array for each in accesses(search)} & written(self.loop.body) - _local_arrays(search):
            if not self._is_read_first(array, search):
                return "how often this loop runs is not known before it starts, as that depends on what it writes"
        for inner in walk(search):
            if isinstance(inner, For | While) and not self._surely_ends(inner):
                return f"past the iteration that ends this loop, the loop in line {inner.line} might never end"
        return None

    def _is_read_first(self, array: str, search: Sequence[Effect]) -> bool:
        """Whether each iteration has an element of its own, which the search reads before it is written."""
        own = [each for each in accesses(self.loop.body) if each.array == array]
        position, start = self.loop.index, self.loop.start
        unwrapped = assuming([make("usually", "i1", position >= 0, value=node.value) for node in _hints(own[0])])
        if len({each.subscripts for each in own}) > 1 or position not in map(unwrapped, own[0].subscripts):
            return False
        searched = {each.result for each in accesses(search) if isinstance(each, Load)}
        first = next(k for k, effect in enumerate(self.loop.body) if array in written([effect]))
        late = (each for each in accesses(self.loop.body[first:]) if isinstance(each, Load) and each.array == array)
        return (start >= 0) is TRUE and not any(each.result in searched for each in late)

    def _surely_ends(self, loop: For | While) -> bool:
        """It has a bound. If that comes from the data, it also runs along an array, whose end would stop it."""
        counted = loop if isinstance(loop, For) else (exiting := Exiting.of(loop)) and exiting.loop
        if not counted:
            return False
        return results_in(self.loop.body).isdisjoint((counted.stop - counted.start).free) or _runs_along_array(counted)


_Wanted = Callable[[Exiting], bool]


def _adds_to(value: Expr, counter: Expr) -> bool:
    """Whether it is the integer `counter` plus terms that do not depend on that."""
    parts = [arg for arg in value.args if counter.value in arg.free]
    if value.op == "select":
        return parts == [*value.args[1:]] and all(_adds_to(arm, counter) for arm in parts)
    return value is counter or (value.op == "add" and len(parts) == 1 and _adds_to(parts[0], counter))


def _runs_along_array(loop: For) -> bool:
    """Whether each iteration goes on to another element, which that of `x[k % n]` or `if k < n: x[k]` does not."""
    varying = results_in(loop.body) | {loop.index.value, *(carried.var.value for carried in loop.carried)}

    def moves(subscript: Expr) -> bool:
        if subscript.op == "select":
            return all(map(moves, subscript.args[1:]))
        parts = [arg for arg in subscript.args if not varying.isdisjoint(arg.free)]
        return subscript is loop.index or (subscript.op in _LINEAR and len(parts) == 1 and moves(parts[0]))

    own = (each for each in loop.body if isinstance(each, Load | Store))
    return any(varying.isdisjoint(all_of(each.guard).free) and any(map(moves, each.subscripts)) for each in own)


def _hints(access: Load | Store) -> Iterator[Expr]:
    return (node for node in postorder(access.subscripts) if node.op == "usually")


def _local_arrays(effects: Iterable[Effect]) -> set[str]:
    return {effect.array for effect in walk(effects) if isinstance(effect, Allocate)}


def _without_unused_locals(effects: tuple[Effect, ...], needed: Iterable[str] = ()) -> tuple[Effect, ...]:
    """And without the opaque loops whose results nothing needs."""
    needed = set(needed)
    unread = _local_arrays(effects) - {each.array for each in accesses(effects) if isinstance(each, Load)}
    used = uses(effects) | needed
    idle = [
        loop
        for loop in effects
        if isinstance(loop, While) and used.isdisjoint(carried.final.value for carried in loop.carried)
        if all(isinstance(effect, Load | For | While) for effect in walk(loop.body))
    ]
    if not unread and not idle:
        return effects
    busy = (effect for effect in effects if effect not in idle)
    kept = map_simple(busy, lambda effect: [] if not isinstance(effect, Trap) and effect.array in unread else [effect])
    return _without_unused_locals(prune(kept, set(needed)), needed)
