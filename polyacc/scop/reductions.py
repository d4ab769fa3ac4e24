"""Recognise updates of a cell whose order does not matter, however they are spelled."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from .counted import as_counted, opaque_loops
from .effects import Effect, Guard, Load, Store, While, accesses, prune, uses
from .expr import (
    BYTES,
    FALSE,
    FLOATS,
    INVERSE,
    ONE,
    TRUE,
    Expr,
    Substitution,
    all_of,
    bits,
    const,
    make,
    maximal,
    postorder,
    select,
    var,
)
from .fastmath import CONTRACT

_FAMILIES = {"sub": "add", "fsub": "fadd", **{op: op for op in ("add", "mul", "and", "or", "xor", "fadd", "fmul")}}
_RESIZES = ("sext", "zext", "trunc", "fpext", "fptrunc")
EXTREMES = {"smin": "slt", "smax": "sgt", "umin": "ult", "umax": "ugt"}
NAT = const(-(2**63))
"""NumPy's "not a time". Like a NaN, it absorbs what is added to it, and no time compares as greater."""
WITH_NAT = {"nat.add": "add", "nat.smax": "smax"}
"""The operations that give NaT if either operand is, and what they do otherwise."""


@dataclass(frozen=True, eq=False)
class Reduction:
    """Some stores of a statement, as contributions to their cells.

    Each of `updates` has the guard and the value of a contribution. With an arithmetic `op` there
    is one, and it means `cell = op(cell, value)`. With `select`, the values replace the contents of
    all the cells if `wins` says that the first value beats the first cell; argmax is an example.
    """

    op: str
    updates: tuple[Store, ...]
    replaces: tuple[Load | Store, ...]
    """The effects in the statement's body that this stands for."""
    wins: Expr = TRUE
    """Over the vars `later` and `earlier`."""
    narrows: bool = False
    """Whether the value is cut down to the cell's type after it has been compared."""
    rounds: tuple[Expr, ...] | None = None
    """If an opaque loop repeats the contribution: the counter of the outermost such loop, provided that it has one."""

    @property
    def is_repeated(self) -> bool:
        return self.rounds is not None

    @property
    def overflows(self) -> Expr:
        """When cutting loses bits, so that the order matters after all. Such a contribution has to trap."""
        value = self.updates[0].value
        if not self.narrows or value.op != "trunc":
            return FALSE
        return ~make("sext", value.args[0].type, value).equals(value.args[0])

    @property
    def reorders_rounding(self) -> bool:
        return self.op in ("fadd", "fmul")

    @property
    def is_extreme(self) -> bool:
        """A minimum or maximum of integers, whose comparison is no longer a guard of the update."""
        return self.op in EXTREMES

    @property
    def running(self) -> Expr:
        """Of an arithmetic reduction: the old value of the cell."""
        load = self.replaces[0]
        assert isinstance(load, Load)
        return load.result

    @property
    def path(self) -> list[Expr]:
        """The operations that lead from that to the new value, which is the last."""
        store = self.replaces[1]
        assert isinstance(store, Store)
        return _path(self.running, store.value)

    @property
    def outcomes(self) -> list[bool]:
        """Of a selection: whether a later value wins, in each of the cases that `truth_table` lists."""
        type = self.updates[0].value.type
        table = truth_table(self.wins, var("later", type), var("earlier", type))
        assert table
        return table

    @property
    def is_unsigned(self) -> bool:
        return self.op in ("umin", "umax") or compares_unsigned(self.wins)

    def beats(self, later: Expr, earlier: Expr) -> Expr:
        return Substitution({var("later", later.type): later, var("earlier", earlier.type): earlier})(self.wins)


def identity(op: str, type: str) -> Expr:
    if op in WITH_NAT:
        return NAT + 1 if op == "nat.smax" else const(0)
    half = 1 << bits(type) >> 1
    return const(
        {"fadd": -0.0, "fmul": 1, "mul": 1, "and": -1, "umin": -1, "smin": half - 1, "smax": -half}.get(op, 0), type
    )


def combine(op: str, a: Expr, b: Expr) -> Expr:
    if op in WITH_NAT:
        return select(a.equals(NAT) | b.equals(NAT), NAT, combine(WITH_NAT[op], a, b))
    if op in EXTREMES:
        return select(make(EXTREMES[op], "i1", b, a), b, a)
    return make(op, a.type, a, b, flags=frozenset([CONTRACT] if op == "fadd" else []))


def without(body: Sequence[Effect], reductions: Sequence[Reduction]) -> tuple[Effect, ...]:
    """What remains of a body when the reductions are done apart from it, after it.

    One that an opaque loop repeats leaves its `updates` at the end of that loop's body, to mark its place.
    """
    taken = {effect for reduction in reductions for effect in reduction.replaces}
    gone = {effect.result.value for effect in taken if isinstance(effect, Load)}

    def rest(effects: Sequence[Effect]) -> Iterator[Effect]:
        for e in (e for e in effects if e not in taken):
            if isinstance(e, While):
                marks = (update for each in reductions if each.replaces[0] in e.body for update in each.updates)
                yield replace(e, body=(*rest(e.body), *marks))
            else:
                yield replace(e, guard=tuple(t for t in e.guard if gone.isdisjoint(t.free))) if _may_speculate(e) else e

    return prune(rest(body), uses(update for reduction in reductions for update in reduction.updates))


def find(body: Sequence[Effect], in_loops: bool = True) -> tuple[Reduction, ...]:
    """The reductions among the effects of one statement, and perhaps those in its opaque loops."""
    found = updates_in(body)
    for loop in (effect for effect in body if in_loops and isinstance(effect, While)):
        rounds = (counted.index,) if (counted := as_counted(loop)) else ()
        found += (replace(each, rounds=rounds) for inner in opaque_loops([loop]) for each in updates_in(inner.body))
    taken = {effect for reduction in found for effect in reduction.replaces}
    read = {access.array for access in accesses(body) if isinstance(access, Load)}
    for store in (effect for effect in body if isinstance(effect, Store)):
        if store not in taken and store.array not in read:  # the last write wins
            found.append(Reduction("select", (store,), (store,)))
    separable = [reduction for reduction in found if _is_separable(reduction, found, body)]
    spoiled = {update.array for reduction in found if reduction not in separable for update in reduction.updates}
    return tuple(each for each in separable if not each.is_repeated or each.updates[0].array not in spoiled)


def updates_in(body: Sequence[Effect]) -> list[Reduction]:
    """The stores that combine a cell's old value with something else, whatever the other effects do."""
    found: list[Reduction] = []
    for store in (effect for effect in body if isinstance(effect, Store)):
        cell = (store.array, store.subscripts)
        loads = [e for e in body[: body.index(store)] if isinstance(e, Load) and (e.array, e.subscripts) == cell]
        if len(loads) == 1 and (
            reduction := _arithmetic(loads[0], store)
            or _selection(loads[0], store, body)
            or _widened_extreme(loads[0], store)
            or _of_times(loads[0], store)
        ):
            found.append(reduction)
    return found


def _may_speculate(effect: Effect) -> bool:
    """A load without checks is in bounds whatever the data, so its guard may lose terms that depend on data."""
    return isinstance(effect, Load) and not effect.in_bounds


def _is_separable(reduction: Reduction, found: list[Reduction], body: Sequence[Effect]) -> bool:
    """Nothing else in the statement sees the running value, or writes the cell in another way."""
    running = {effect.result.value for effect in reduction.replaces if isinstance(effect, Load)}
    if running & uses([*without(body, [reduction]), *reduction.updates]):
        return False
    if any(other is not reduction and set(other.replaces) & set(reduction.replaces) for other in found):
        return False  # `if x > best: best = x; count += 1`, where the count is no mere companion of the best
    if not all(itertools.starmap(_are_apart, itertools.combinations(reduction.updates, 2))):
        return False
    alike = [other for other in found if other is reduction or other.op == reduction.op != "select"]
    own = {effect for other in alike for effect in other.replaces}
    if any(_is_overtaken(other, body) for other in alike):
        return False
    stored = {update.array for other in alike if other.is_repeated for update in other.updates}
    for access in accesses(body):
        if access in own:
            stored |= {access.array} if isinstance(access, Store) else set()
        elif access.array in (stored if isinstance(access, Load) else {u.array for u in reduction.updates}):
            return False
    return True


def _is_overtaken(reduction: Reduction, body: Sequence[Effect]) -> bool:
    """Whether the cell may be written between its load and its store, which would then undo that write."""
    load, update = reduction.replaces[0], reduction.updates[0]
    if not isinstance(load, Load):
        return False
    flat = list(accesses(body))
    between = flat[flat.index(load) : flat.index(reduction.replaces[1])]
    return any(isinstance(other, Store) and not _are_apart(other, update) for other in between)


def _are_apart(first: Store, second: Store) -> bool:
    """Whether they plainly write different cells, as the parts of a complex number are."""
    pairs = zip(first.subscripts, second.subscripts, strict=False)
    return first.array != second.array or any(a is not b and _origin(a) is _origin(b) for a, b in pairs)


def _origin(subscript: Expr) -> Expr:
    """The subscript without its constant term."""
    if subscript.op == "add" and subscript.args[1].op == "const":
        return subscript.args[0]
    return const(0) if subscript.op == "const" else subscript


def _path(running: Expr, value: Expr) -> list[Expr]:
    nodes = postorder([value], lambda node: running.value in node.free)
    return [node for node in nodes if running.value in node.free and node is not running]


def _arithmetic(load: Load, store: Store, absorbing: Expr | None = None) -> Reduction | None:
    """`cell = cell + x`, `cell = x + cell - y`, `cell = cell * (x if c else y)` and the like."""
    running, ops = load.result, set()
    if running.value not in store.value.free:
        return None
    for node in _path(running, store.value):
        holders = [k for k, arg in enumerate(node.args) if running.value in arg.free]
        if node.op in _FAMILIES and (holders == [0] or (holders == [1] and node.op == _FAMILIES[node.op])):
            ops.add(_FAMILIES[node.op])
        elif not (
            (node.op == "select" and holders == [k for k in (1, 2) if node.args[k] is not absorbing])
            or (node.op in _RESIZES and node.type != "i1" != running.type and BYTES[node.type] >= BYTES[running.type])
        ):
            return None
    if len(ops) != 1:
        return None
    (op,) = ops
    term = Substitution({running: identity(op, running.type)})(store.value)
    return Reduction(op, (replace(store, value=term),), (load, store))


def _selection(load: Load, store: Store, body: Sequence[Effect]) -> Reduction | None:
    """`if x > best: best, where = x, i`, with any comparison that ranks the values."""
    running = load.result

    def parts(guard: Guard) -> tuple[Guard, Guard]:
        ranking = tuple(term for term in guard if running.value in term.free)
        return ranking, tuple(term for term in guard if term not in ranking)

    ranking, guard = parts(store.guard)
    later, earlier = var("later", running.type), var("earlier", running.type)
    wins = Substitution({store.value: later, running: earlier})(all_of(ranking))
    if not ranking or not (table := truth_table(wins, later, earlier)):
        return None
    less, _, greater, nan_wins, nan_loses, nan_replaces_nan = table
    if less == greater or (running.type in FLOATS and nan_wins and nan_loses):
        return None
    if running.type in FLOATS and not nan_wins and not nan_loses:  # NaNs are passed over, unless the cell starts as one
        if nan_replaces_nan:
            return None
        guard += (make("ford", "i1", store.value, store.value),)
    others = [e for e in body if isinstance(e, Store) and e is not store and set(e.guard) == set(store.guard)]
    updates = tuple(replace(update, guard=guard) for update in (store, *others))
    if running.type in FLOATS or others or running.type == "i1":
        return Reduction("select", updates, (load, store, *others), wins)
    return Reduction(("u" if compares_unsigned(wins) else "s") + ("min" if less else "max"), updates, (load, store))


def compares_unsigned(wins: Expr) -> bool:
    return any(node.op in INVERSE and node.op[0] == "u" for node in postorder([wins]))


def _widened_extreme(load: Load, store: Store) -> Reduction | None:
    """`cell = max(cell, a + b)` on narrow integers, which numba adds and compares in 64 bits."""
    if store.value.op != "trunc" or (choice := store.value.args[0]).op != "select":
        return None
    (comparison, *arms), running = choice.args, make("sext", choice.type, load.result)
    if comparison.op not in ("slt", "sgt") or list(comparison.args) != arms or running not in arms:
        return None
    wide = arms[1] if arms[0] is running else arms[0]
    update = replace(store, value=make("trunc", store.value.type, wide))
    return Reduction("smin" if comparison.op == "slt" else "smax", (update,), (load, store), narrows=True)


def _of_times(load: Load, store: Store) -> Reduction | None:
    """A sum, a minimum or a maximum in a cell that stays NaT once it is."""
    running = load.result
    ranking = all_of(term for term in store.guard if running.value in term.free)
    value, guard = select(ranking, store.value, running), tuple(t for t in store.guard if running.value not in t.free)
    if running.type != "i64" or NAT not in postorder([value]):
        return None
    if Substitution({running: NAT})(value) is NAT:
        a_time = Substitution({running.equals(NAT): FALSE, ~running.equals(NAT): TRUE})
        plain = _arithmetic(load, replace(store, guard=guard, value=a_time(value)), NAT)
        if plain and plain.op == "add" and NAT in postorder([plain.updates[0].value]):
            return Reduction("nat.add", plain.updates, (load, store))
    # Any other function that only compares and selects is known by what it does to NaT and two times.
    operands = maximal(
        [value], lambda node: running.value not in node.free and node.op != "const" and node.type == "i64"
    )
    nodes = postorder([value], lambda node: node not in operands)
    if len(operands) != 1 or not all(node in (running, NAT, *operands) or _only_chooses(node) for node in nodes):
        return None
    cases = [(NAT, NAT), (NAT, ONE), (ONE, ONE), (ONE, ONE + 1), (ONE + 1, ONE), (ONE, NAT)]
    *sure, rising, falling, after_nat = (Substitution({running: a, operands[0]: b})(value) for a, b in cases)
    if sure != [NAT, NAT, ONE] or rising is not falling or rising.op != "const":
        return None
    guard += () if after_nat is NAT else (~operands[0].equals(NAT),)
    op = "smin" if rising is ONE else "nat.smax"  # NaT is the least integer
    return Reduction(op, (replace(store, guard=guard, value=operands[0]),), (load, store))


def _only_chooses(node: Expr) -> bool:
    is_logic = node.type == "i1" and node.op in ("and", "or", "xor", "const")
    return is_logic or node.op in ("select", "eq", "ne", "slt", "sle", "sgt", "sge")


def truth_table(wins: Expr, later: Expr, earlier: Expr) -> list[bool] | None:
    """`wins` for a later value that is less, equal, greater, a NaN, after a NaN, and a NaN after a NaN."""
    comparisons = [node for node in postorder([wins], lambda node: node.op not in INVERSE) if node.op in INVERSE]
    if len({node.op[0] for node in comparisons} & {"s", "u"}) > 1:
        return None
    table = []
    for pair in ((1, 2), (1, 1), (2, 1), (math.nan, 1), (1, math.nan), (math.nan, math.nan)):
        values = dict(zip((later, earlier), pair, strict=True))
        outcomes = {node: _compare(node, values) for node in comparisons}
        if None in outcomes.values():
            return None
        outcome = Substitution({node: const(bool(value), "i1") for node, value in outcomes.items()})(wins)
        if outcome.op != "const":
            return None
        table.append(outcome is TRUE)
    return table


def _compare(comparison: Expr, values: dict[Expr, float]) -> bool | None:
    op = comparison.op
    if op in ("ford", "funo"):
        known = [values.get(arg, 0.0 if arg is const(0, arg.type) else None) for arg in comparison.args]
        return None if None in known else any(value != value for value in known) == (op == "funo")
    if not all(arg in values for arg in comparison.args):
        return None
    a, b = (values[arg] for arg in comparison.args)
    return op.startswith("fu") if math.isnan(a + b) else bool(getattr(operator, op[-2:])(a, b))
