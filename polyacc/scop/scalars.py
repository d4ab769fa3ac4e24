"""Scalar expansion: put into memory the scalars that pass from one statement to another.

Each becomes a temporary array with one cell per iteration of the loops around it, so that it
adds no false dependence. Storage is contracted again once the schedule is known.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from .affine import loop_index
from .counted import as_counted, with_plain_finals
from .effects import (
    Carried,
    Effect,
    For,
    Guard,
    Load,
    Store,
    While,
    operands,
    prune,
    results,
    rewrite,
    rewrite_carried,
    uses,
    written,
)
from .expr import FALSE, TRUE, Expr, Substitution, all_of, conjuncts, maximal, postorder, select, var
from .model import Array
from .reductions import find

_Loop = TypeVar("_Loop", For, While)
_CHEAP = 2
"""A value of at most this many operations is computed again where it is needed, rather than stored."""


class Cells:
    """Makes scalar temporaries, and the effects on them."""

    def __init__(self, arrays: dict[str, Array]) -> None:
        self.arrays = arrays
        self.made: set[str] = set()
        self._numbers = itertools.count()

    def new(self, type: str, scope: int, variable: str = "") -> str:
        name = f"t{next(self._numbers)}"
        self.arrays[name] = Array(variable, type, scope=scope)
        self.made.add(name)
        return name

    def fresh(self, type: str) -> Expr:
        return var(f"r{next(self._numbers)}", type)

    def load(self, cell: str, result: Expr, guard: Guard, line: int) -> Load:
        return Load(guard, line, cell, tuple(map(loop_index, range(self.arrays[cell].scope))), result)

    def store(self, cell: str, value: Expr, guard: Guard, line: int) -> Store:
        return Store(guard, line, cell, tuple(map(loop_index, range(self.arrays[cell].scope))), value)


def demote_carried(
    effects: Sequence[Effect], cells: Cells, opens: bool, depth: int = 0, outer: Mapping[str, Carried] | None = None
) -> list[Effect]:
    """Replace the scalars that affine loops carry by cells. `outer` has those of the loop around, by cell.

        for i: s = f(s)   ->   cell = s; for i: cell = f(cell); s = cell

    An inner loop that continues the scalar of the outer one uses the same cell, which lets a
    reduction span both. With `opens`, so does an opaque loop, if all that it does to the scalar is a reduction.
    """
    outer = outer or {}
    holders = {cell: {carried.var.value} for cell, carried in outer.items()}
    demoted: list[Effect] = []
    for position, loop in enumerate(effects):
        later = effects[position + 1 :]
        if not isinstance(loop, For) and not (isinstance(loop, While) and opens and outer):
            demoted.append(loop)
            continue
        own: dict[str, Carried] = {}
        if isinstance(loop, While):
            loop = with_plain_finals(loop, uses(later).union(*(around.next.free for around in outer.values())))
        for carried in loop.carried:
            continued = (
                cell
                for cell, around in outer.items()
                if cell not in own
                and around.var.type == carried.var.type
                and holders[cell] & carried.initial.free
                and carried.final.value in _feeding(around.next, later)
            )
            if (cell := next(continued, None)) or isinstance(loop, For):
                cell = cell or cells.new(carried.var.type, depth, carried.name)
                holders.get(cell, set()).add(carried.final.value)
                own[cell] = carried
        if isinstance(loop, While):
            loop, own = _reducing(loop, own, cells, depth) or (effects[position], {})
        else:
            loop = _through(loop, own, loop.guard, cells, opens, depth + 1)
        place = (loop.guard, loop.line)
        demoted += [cells.store(cell, c.initial, *place) for cell, c in own.items()]
        demoted.append(loop)
        demoted += [cells.load(cell, c.final, *place) for cell, c in own.items()]
    return demoted


def _through(loop: _Loop, own: Mapping[str, Carried], guard: Guard, cells: Cells, opens: bool, depth: int) -> _Loop:
    """The loop, with cells in place of its `own` scalars. `guard` holds in the iterations that change them."""
    last_line = max((effect.line for effect in loop.body), default=loop.line)
    body: list[Effect] = [cells.load(cell, c.var, guard, loop.line) for cell, c in own.items()]
    body += demote_carried(loop.body, cells, opens, depth, own)
    body += (cells.store(cell, c.next, guard, last_line) for cell, c in own.items())
    others = tuple(carried for carried in loop.carried if all(carried.var is not c.var for c in own.values()))
    return replace(loop, carried=others, body=tuple(body))


def _reducing(
    loop: While, own: Mapping[str, Carried], cells: Cells, depth: int
) -> tuple[While, dict[str, Carried]] | None:
    """The opaque loop with cells for those of the scalars `own` that it only reduces into, and those scalars."""
    counted = as_counted(loop)
    busy = {carried.var: carried for carried in (counted or loop).carried}
    own = {cell: busy[carried.var] for cell, carried in own.items() if carried.var in busy}
    while own:
        (opened,) = forward_loads([_through(loop, own, (loop.again,) if counted else (), cells, True, depth)])
        assert isinstance(opened, While)
        found = find(prune([opened], {carried.final.value for carried in opened.carried}))
        reduced = {update.array for reduction in found for update in reduction.updates}
        if reduced >= own.keys():
            return opened, own
        own = {cell: carried for cell, carried in own.items() if cell in reduced}
    return None


def _feeding(value: Expr, loops: Sequence[Effect]) -> set[str]:
    """The vars that `value` is made from, directly or by way of the scalars that `loops` carry."""
    names = set(value.free)
    for loop in reversed(loops):
        for carried in loop.carried if isinstance(loop, For | While) else ():
            if carried.final.value in names:
                names |= carried.initial.free
    return names


@dataclass
class _Known:
    """A load, and the guards of the writes to its array since."""

    load: Load
    clobbers: list[Guard] = field(default_factory=list)

    def holds(self, guard: Guard) -> bool:
        """Whether the element still has the loaded value wherever `guard` holds."""
        terms = set(guard)
        return terms.issuperset(self.load.guard) and all(
            terms.issuperset(conjuncts(~all_of(term for term in clobber if term not in terms)))
            for clobber in self.clobbers
        )


def forward_loads(effects: Iterable[Effect], same: dict[Expr, Expr] | None = None) -> list[Effect]:
    """Reuse loaded values, and do not store a value back to where it already is.

    x = A[i]; ...; A[i] = select(c, y, x)   ->   x = A[i]; ...; if c: A[i] = y

    `same` gains the results of the loads that are left out.
    """
    same = {} if same is None else same
    known: dict[str, list[_Known]] = {}
    forwarded: list[Effect] = []
    for original in effects:
        for effect in rewrite([original], Substitution(same)):
            if isinstance(effect, For):
                effect = replace(effect, body=tuple(forward_loads(effect.body)))
            elif isinstance(effect, While):
                effect = _forward_in(effect)
            elif isinstance(effect, Load | Store):
                loads = [k for k in known.get(effect.array, ()) if k.load.subscripts == effect.subscripts]
                if isinstance(effect, Store):
                    changes, value = _change(effect.value, effect.guard, loads)
                    if changes is FALSE:
                        continue
                    effect = replace(effect, guard=conjuncts(*effect.guard, changes), value=value)
                elif earlier := next((k.load for k in loads if k.holds(effect.guard)), None):
                    same[effect.result] = earlier.result
                    continue
                else:
                    known.setdefault(effect.array, []).append(_Known(effect))
            for array in written([effect]):
                for entry in known.get(array, ()):
                    entry.clobbers.append(effect.guard)
            forwarded.append(effect)
    return forwarded


def _forward_in(loop: While) -> While:
    same: dict[Expr, Expr] = {}
    body, known = tuple(forward_loads(loop.body, same)), Substitution(same)
    return replace(loop, body=body, again=known(loop.again), carried=rewrite_carried(loop.carried, known, known))


def _change(value: Expr, guard: Guard, loads: list[_Known], depth: int = 0) -> tuple[Expr, Expr]:
    """When a store of `value` changes the element, and what it stores then."""
    if any(known.load.result is value and known.holds(guard) for known in loads):
        return FALSE, value
    if value.op != "select" or not loads or depth > 8:
        return TRUE, value
    condition, yes, no = value.args
    if_yes, yes = _change(yes, conjuncts(*guard, condition), loads, depth + 1)
    if_no, no = _change(no, conjuncts(*guard, ~condition), loads, depth + 1)
    value = no if if_yes is FALSE else yes if if_no is FALSE else select(condition, yes, no)
    return select(condition, if_yes, if_no), value


def spill(effects: Sequence[Effect], cells: Cells, depth: int = 0) -> list[Effect]:
    """Store the values that are needed in or after a later loop and cannot be computed again there.

    Afterwards each var that crosses the start of a loop is the result of a load that may be repeated.
    """
    done: list[Effect] = []
    todo = list(effects)
    while todo:
        effect = todo.pop(0)
        if not isinstance(effect, For):
            done.append(effect)
            continue
        defined = {result.value: k for k, earlier in enumerate(done) for result in results(earlier)}
        reach = {name: k for k, later in enumerate(todo) for name in uses([later]) & defined.keys()}
        inside = maximal(operands([effect]), lambda node: _is_outside(node, defined, depth))  # noqa: B023
        values = [
            value for value in inside if not _is_cheap(value) or not _repeatable(value.free, defined, done, [effect])
        ]
        after = [
            result
            for earlier in done
            for result in results(earlier)
            if result.value in reach
            and not _repeatable(
                {result.value}, defined, done, [effect, *_up_to_last_loop(todo[: reach[result.value] + 1])]
            )
        ]
        stores, loads, inner = _through_cells(values, cells, depth, effect.line)
        later_stores, later_loads, later = _through_cells(after, cells, depth, effect.line)
        (effect,) = rewrite([replace(effect, guard=())], inner)
        assert isinstance(effect, For)
        done += [*stores, *later_stores, *loads, replace(effect, body=tuple(spill(effect.body, cells, depth + 1)))]
        todo = [*later_loads, *rewrite(todo, later)] if after else todo
    return done


def _up_to_last_loop(effects: list[Effect]) -> list[Effect]:
    """Writes after the last loop do no harm: they join the statement that still needs the old value."""
    return effects[: max((k + 1 for k, effect in enumerate(effects) if isinstance(effect, For)), default=0)]


def _is_outside(node: Expr, defined: Mapping[str, int], depth: int) -> bool:
    """Whether `node` depends on data, and can be computed before a loop at this level starts."""
    indices = {loop_index(k).value for k in range(depth)}
    return not node.free.isdisjoint(defined) and all(name in defined or name in indices for name in node.free)


def _is_cheap(value: Expr) -> bool:
    operations = [node for node in postorder([value], lambda node: bool(node.free)) if node.free and node.args]
    return len(operations) <= _CHEAP and not any(node.op in ("call", "fdiv") for node in operations)


def _repeatable(names: Iterable[str], defined: Mapping[str, int], before: list[Effect], between: list[Effect]) -> bool:
    """Whether the loads that define `names` would give the same values again after `between`."""
    todo, seen = list(names), set()
    while todo:
        if (name := todo.pop()) in defined and name not in seen:
            seen.add(name)
            load = before[defined[name]]
            if not isinstance(load, Load) or load.array in written([*before[defined[name] :], *between]):
                return False
            todo += uses([load])
    return True


def _through_cells(
    values: list[Expr], cells: Cells, depth: int, line: int
) -> tuple[list[Store], list[Load], Substitution]:
    names = {value: cells.new(value.type, depth) for value in values}
    loads = {value: cells.load(name, cells.fresh(value.type), (), line) for value, name in names.items()}
    stores = [cells.store(name, value, (), line) for value, name in names.items()]
    return stores, list(loads.values()), Substitution({value: load.result for value, load in loads.items()})
