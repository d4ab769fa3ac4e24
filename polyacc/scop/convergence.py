"""A loop of steps that its own results end, as a counted loop with a flag.

    while error > tolerance:            ended = False
        for i: ...              ->      for t in range(very many), until ended:
        error = ...                         for i: ...
                                            error = ...
                                            if not error > tolerance: ended = True

Scalar code tests the flag itself. The inner loops do not, so they have the model that they have in any time loop, and
it is the host program's duty that they do nothing once the flag is set (`ppcg/mapping/convergence.py`).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import islpy as isl

from .affine import dimensions
from .counted import defined_in
from .effects import (
    Allocate,
    Carried,
    Effect,
    For,
    Load,
    While,
    accesses,
    results,
    rewrite,
    rewrite_carried,
    walk,
    written,
)
from .exits import Exiting, results_in
from .expr import FLOATS, TRUE, ZERO, Expr, Substitution, all_of, conjuncts, const, make, postorder, select, var
from .logic import assuming, is_impossible
from .model import Scop, Statement
from .names import DataName
from .rejection import Unsupported
from .scalars import Cells

UNBOUNDED = const(2**39)
"""Stands in the model for the bound of a loop that has none. The host program goes on past it."""
WHILE = "while"
"""The name of such a loop if it has no index."""
USUAL_STEPS = 20
"""What a cost model takes it to run, as it does any loop of numba's around a region."""
_NO, _YES = const(0, "i32"), const(1, "i32")


def flag_convergence(
    effects: Sequence[Effect], outputs: Sequence[Expr], cells: Cells
) -> tuple[list[Effect], tuple[Expr, ...]]:
    """For the outermost loops whose last iteration no search can find beforehand."""
    done: list[Effect] = []
    finals: dict[Expr, Expr] = {}
    lists = {each.array for each in walk(effects) if isinstance(each, Allocate) and _is_list(each)}
    for position, original in enumerate(effects):
        for effect in rewrite([original], Substitution(finals)) if finals else [original]:
            is_suspect = isinstance(effect, While) and _repeats_sweeps(effect) and lists.isdisjoint(written([effect]))
            if isinstance(effect, While) and is_suspect and (loop := _converging(effect)):
                lasting = _lasting(loop.loop, effects[position + 1 :])
                body = tuple(each for each in loop.loop.body if each not in lasting)
                flagged, values = _Flagged(replace(loop, loop=replace(loop.loop, body=body)), cells).whole()
                done += (*(replace(each, guard=()) for each in lasting), *flagged)
                finals |= values
            else:
                done.append(effect)
    return done, tuple(map(Substitution(finals), outputs))


def _lasting(loop: For, later: Sequence[Effect]) -> list[Allocate]:
    """The arrays that a step makes, and that are used after the last. They are made once, before the loop."""
    used = {each.array for each in accesses(later)}
    return [each for each in loop.body if isinstance(each, Allocate) and each.array in used]


def _is_list(allocation: Allocate) -> bool:
    return any(extent.op == "room" for extent in allocation.extents)


def _repeats_sweeps(loop: While) -> bool:
    """Whether it has inner loops that write, and all go over the same elements in each step, or in every other."""
    sweeps = [each for each in loop.body if isinstance(each, For)]
    changing = {each.var.value for each in loop.carried} | {v.value for each in loop.body for v in results(each)}
    places = [subscript for access in accesses(sweeps) for subscript in access.subscripts]
    places += (end for each in walk(sweeps) if isinstance(each, For) for end in (each.start, each.stop))
    places += (extent for each in walk(loop.body) if isinstance(each, Allocate) for extent in each.extents)
    leaves = postorder(places, lambda node: node.op not in ("floormod", "and") or node.args[1].op != "const")
    is_plain = not any(isinstance(each, While) and any(accesses([each])) for each in loop.body)
    moves = any(node.op == "var" and node.value in changing for node in leaves)
    return is_plain and bool(written(sweeps)) and not moves


def _converging(loop: While) -> Exiting | None:
    """None if its exit needs nothing that it computes from arrays, or if `scop/exits.py` can search for that."""
    needed = set(loop.again.free)
    for _ in loop.carried:
        needed.update(*(each.next.free for each in loop.carried if each.var.value in needed))
    if needed.isdisjoint(results_in(loop.body)):
        return None
    if not (exiting := Exiting.of(loop)):
        step, after = (var(f"{min(defined_in(loop))}.{stage}", "i64") for stage in ("step", "steps"))
        return Exiting.counted(loop, Carried(step, ZERO, step + 1, after), UNBOUNDED, TRUE).simplified()
    try:
        exiting.with_inner_searches().simplified().split()
    except Unsupported:
        return exiting.simplified()
    return None


class _Flagged:
    def __init__(self, exiting: Exiting, cells: Cells) -> None:
        self._exiting, self._loop, self._cells = exiting, exiting.loop, cells
        self._flag = cells.new("i32", 0)
        self._left = {each: cells.new(each.var.type, 0) for each in exiting.ends}
        """A cell for each value that an exit leaves."""
        count = cells.fresh("i64")
        self._counter = Carried(count, self._loop.start, count + 1, cells.fresh("i64"))
        self._counting = Substitution({self._loop.index: count})
        """Scalar code counts the steps for itself. Its launches are then the same in each, and can be replayed."""
        self._passed: list[Expr] = []
        """What holds in the rest of a step, after the exits so far."""
        self._running = TRUE
        """The same, by the flag."""

    def whole(self) -> tuple[list[Effect], dict[Expr, Expr]]:
        """The loop with what goes before and after it, and the values that it leaves.

        If the loop is not entered, the flag starts out set, since a guard that fails also skips the exits.
        """
        loop, cells = self._loop, self._cells
        guard = tuple(filter(_is_about_sizes, loop.guard))
        going_on = conjuncts(self._exiting.goes_on)
        scalars = rewrite_carried(loop.carried, Substitution(), lambda value: self._counting(assuming(going_on)(value)))
        flagged = replace(loop, guard=guard, carried=(*scalars, self._counter), body=(*self._body(),))
        fetch, running = self._fetch()
        effects: list[Effect] = [
            cells.store(self._flag, make("zext", "i32", ~all_of(loop.guard)), (), loop.line),
            replace(flagged, name=loop.name or WHILE, until=self._flag),
            fetch,
        ]
        at_bound, finals = Substitution({each.var: each.final for each in loop.carried}), {}
        for end, cell in self._left.items():
            effects.append(left := cells.load(cell, cells.fresh(end.var.type), (), loop.line))
            finals[end.final] = select(running, at_bound(end.initial), left.result)
        return effects, finals

    def _fetch(self) -> tuple[Load, Expr]:
        """A load of the flag, and whether the loop is still running by that."""
        fetch = self._cells.load(self._flag, self._cells.fresh("i32"), (), self._loop.line)
        return fetch, fetch.result.equals(_NO)

    def _body(self) -> Iterator[Effect]:
        """There is an exit before each inner loop that one may skip, and one at the end."""
        body, goes_on = self._loop.body, self._exiting.goes_on
        for position, effect in enumerate(body):
            kept: list[Expr] = []
            for term in effect.guard:
                stops = all_of(kept) & ~term
                if is_impossible(all_of(self._passed) & stops):
                    continue
                later = (goes_on, *(all_of(each.guard) for each in body[position:]))
                is_by_data = isinstance(effect, For) and term.varies_with(DataName)
                if is_by_data and all(is_impossible(all_of(self._passed) & stops & each) for each in later):
                    yield from self._exit(stops, body[position:])
                else:
                    kept.append(term)
            for known in rewrite([replace(effect, guard=tuple(kept))], assuming(self._passed)):
                yield from self._while_running(known)
        if not is_impossible(all_of(self._passed) & ~goes_on):
            yield from self._exit(~goes_on, ())

    def _exit(self, stops: Expr, skipped: Sequence[Effect]) -> Iterator[Effect]:
        unset = Substitution({each: const(0, each.type) for effect in skipped for each in results(effect)})
        known, loop = assuming([*self._passed, *conjuncts(stops)]), self._loop
        guard = conjuncts(self._running, self._counting(assuming(self._passed)(stops)))
        line = max((each.line for each in loop.body if stops.free & results_in([each])), default=loop.line)
        for end, cell in self._left.items():
            yield self._cells.store(cell, self._counting(unset(known(end.next))), guard, line)
        yield self._cells.store(self._flag, _YES, guard, line)
        fetch, self._running = self._fetch()
        self._passed += conjuncts(~stops)
        yield fetch

    def _while_running(self, effect: Effect) -> Sequence[Effect]:
        if isinstance(effect, For | Allocate):
            return [effect]
        if isinstance(effect, Load) and not any(each.free for each in effect.subscripts):
            return rewrite([effect], self._counting)  # it does no harm, and later loops may then repeat it
        return rewrite([replace(effect, guard=(self._running, *effect.guard))], self._counting)


def _is_about_sizes(term: Expr) -> bool:
    """Or about flags. The bounds of subscripts may follow from those, and from no other part of a loop's guard."""
    return not term.free and not any(node.type in FLOATS for node in postorder([term]))


def is_exit(statement: Statement) -> bool:
    return any(store.array == statement.until for store in statement.stores)


def as_expected(scop: Scop) -> Scop:
    """For estimates alone: with the usual number of steps in each such loop."""

    def shortened(statement: Statement) -> Statement:
        steps = statement.domain.project_out(isl.dim_type.set, 1, statement.depth - 1).reset_tuple_id()
        usual = isl.Map(f"{{ [t] -> {statement.name}[{dimensions(statement.depth)}] : i0 < t + {USUAL_STEPS} }}")
        return statement.restricted(statement.domain.intersect(steps.lexmin().apply(usual)), statement.name)

    return replace(scop, statements=tuple(shortened(each) if each.until else each for each in scop.statements))
