"""First-order recurrences whose steps compose, so that a scan can run them.

Each step is a function of the running value `s`, of the form

    s  ->  op(factor * s, term) if keeps else term

Two such functions make a third of the same form, and that composition is associative.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from .effects import Store
from .expr import BYTES, FALSE, FLOATS, INVERSE, TRUE, Expr, Substitution, const, make, postorder, select, var
from .floats import Double, exceeds, is_finite, resized
from .partials import Partial, State, either
from .reductions import Reduction, identity, truth_table

_MOST_CONDITIONS = 6
_TINY = 2.0**-960
"""A product of factors gets no smaller. Zero would turn an infinite running value into NaN, and subnormals are slow."""


@dataclass(frozen=True)
class _Case:
    """A step without branches. A factor or a term that is absent is neutral."""

    keeps: bool = True
    op: str = ""
    factor: Expr | None = None
    term: Expr | None = None
    wins: Expr = TRUE
    """Of the op `select`, as in a `Reduction`."""
    cancels: bool = False
    """Whether the running value occurs twice, as in `s + a * (x - s)`, which turns an infinity into NaN."""


class _Branch(NamedTuple):
    condition: Expr
    yes: Update
    no: Update


Update = _Case | _Branch


def update_of(following: Expr, running: Expr, conditions: int = _MOST_CONDITIONS) -> Update | None:
    """The step from the var `running` to `following`, split on the conditions that do not depend on it."""
    if running.type == "i1":
        low, high = (Substitution({running: value})(following) for value in (FALSE, TRUE))
        return _Branch(low.equals(high), _Case(False, term=low), _Case(op="xor", term=low))
    if case := _arithmetic(following, running) or _extreme(following, running):
        return case
    if not conditions or not (condition := _free_condition(following, running)):
        return None
    arms = (Substitution({condition: value, ~condition: ~value})(following) for value in (TRUE, FALSE))
    yes, no = (update_of(arm, running, conditions - 1) for arm in arms)
    return _Branch(condition, yes, no) if yes and no else None


def _free_condition(following: Expr, running: Expr) -> Expr | None:
    """Tests for NaN come last, as they may belong to a minimum or maximum."""
    nodes = postorder([following], lambda node: running.value in node.free)
    found = [node for node in nodes if node.type == "i1" and node.op != "const" and running.value not in node.free]
    return min(found, key=lambda node: node.op in ("ford", "funo"), default=None)


def _working_type(type: str) -> str:
    return "double" if type in FLOATS else type


def _arithmetic(following: Expr, running: Expr) -> _Case | None:
    """Floats are composed in float64. Integers wrap, so the bits above those of the cell make no difference."""
    type, cases = _working_type(running.type), {running: _Case()}

    def case_of(node: Expr) -> _Case:
        if node in cases:
            return cases[node]
        return _Case(False, term=resized(node, type) if type in FLOATS else make("trunc", type, node))

    for node in postorder([following], lambda node: running.value in node.free):
        if running.value not in node.free or node is running:
            continue
        is_alike = (node.type in FLOATS) == (type in FLOATS) and node.type != "i1"
        if not is_alike or BYTES[node.type] < BYTES[running.type] or node.op == "select":
            return None
        if not (case := _operation(node.op, type, *map(case_of, node.args))):
            return None
        cases[node] = case
    return case_of(following)


def _operation(op: str, type: str, a: _Case, b: _Case | None = None, *_: _Case) -> _Case | None:
    add, mul = ("fadd", "fmul") if type in FLOATS else ("add", "mul")
    if op in ("sext", "zext", "trunc", "fpext", "fptrunc"):
        return a
    if op == "fneg":
        return _scaled(a, const(-1, type))
    if not b:
        return None
    if op in ("sub", "fsub"):
        b = _scaled(b, const(-1, type))
        return b and _operation(add, type, a, b)
    if op == "fdiv" and not b.keeps and b.term:
        return _scaled(a, make(op, type, const(1, type), b.term))
    if op == "shl" and not b.keeps and b.term and b.term.op == "const" and 0 <= b.term.value < 8 * BYTES[type]:
        return _scaled(a, const(1 << b.term.value, type))
    if not a.keeps:
        a, b = b, a
    if op == mul and not b.keeps and b.term:
        return _scaled(a, b.term)
    if op not in (add, "and", "or", "xor") or not {a.op, b.op} <= {"", op}:
        return None
    term = make(op, type, a.term, b.term) if a.term and b.term else a.term or b.term
    if not b.keeps:
        return replace(a, op=op, term=term) if op == add or not a.factor else None
    factor = make(add, type, *(each.factor or const(1, type) for each in (a, b)))
    return _Case(True, op, factor, term, cancels=type in FLOATS) if op == add else None


def _scaled(case: _Case, factor: Expr) -> _Case | None:
    def times(value: Expr) -> Expr:
        return make("fmul" if factor.type in FLOATS else "mul", factor.type, value, factor)

    if case.op not in ("", "add", "fadd"):
        return None
    own = (times(case.factor) if case.factor else factor) if case.keeps else None
    return replace(case, factor=own, term=case.term and times(case.term))


def _extreme(following: Expr, running: Expr) -> _Case | None:
    """A choice between the running value and one other, by a comparison that ranks them."""

    def is_choice(node: Expr) -> bool:
        return node.op == "select" and running.value in node.free

    def arms(node: Expr) -> Iterator[Expr]:
        yield from (leaf for arm in node.args[1:] for leaf in arms(arm)) if is_choice(node) else [node]

    def taken(node: Expr, leaves: Collection[Expr]) -> Expr:
        if is_choice(node):
            return select(node.args[0], *(taken(arm, leaves) for arm in node.args[1:]))
        return const(node in leaves, "i1")

    compared = {
        arg for node in postorder([following]) if running in node.args and node.op in INVERSE for arg in node.args
    }
    others = dict.fromkeys(arm for arm in arms(following) if arm is not running)
    if not (term := next((arm for arm in others if arm in compared and running.value not in arm.free), None)):
        return None
    later, earlier = var("later", running.type), var("earlier", running.type)
    named = Substitution({term: later, running: earlier})
    wins, astray = named(taken(following, [term])), named(taken(following, others.keys() - {term}))
    if not (table := truth_table(wins, later, earlier)) or any(truth_table(astray, later, earlier) or [True]):
        return None
    less, _, greater, nan_wins, nan_loses, _ = table
    if less == greater or (running.type in FLOATS and nan_wins and nan_loses):
        return None
    return _Case(True, "select", term=term, wins=wins)


def _cases(update: Update) -> Iterator[_Case]:
    if isinstance(update, _Case):
        yield update
    else:
        yield from (*_cases(update.yes), *_cases(update.no))


def amplifications(update: Update) -> list[Expr]:
    """For each case of a linear recurrence, whether it enlarges the rounding errors of the steps before it."""
    factors = (case.factor for case in _cases(update) if case.factor and case.factor.type in FLOATS)
    return [exceeds(factor, 1) | exceeds(-1, factor) for factor in factors]


class _Function(NamedTuple):
    keeps: Expr
    factor: Expr
    term: Expr
    lost: Expr
    """What rounding has taken from the term of a sum."""


@dataclass(frozen=True)
class Composition(Partial):
    """The function that some consecutive steps make. Its state has only the parts that vary.

    The `op` of its reduction is empty if no step combines the running value with a term.
    """

    resets: bool = False
    scales: bool = False
    cancels: bool = False

    @staticmethod
    def of(updates: Sequence[Update], store: Store) -> Composition | None:
        """For all the updates of the cell that `store` writes, if they are of one kind."""
        cases, type = [case for update in updates for case in _cases(update)], store.value.type
        kinds = [Reduction(case.op, (store,), (), case.wins) for case in cases if case.op] or [
            Reduction("", (store,), ())
        ]
        op, scales = kinds[0].op, any(case.factor for case in cases)
        rankings = {(*kind.outcomes, kind.is_unsigned) for kind in kinds if kind.op == "select"}
        if any(kind.op != op for kind in kinds) or len(rankings) > 1 or (scales and op not in ("", "add", "fadd")):
            return None
        resets, cancels = not all(case.keeps for case in cases), any(case.cancels for case in cases)
        working = _working_type(type) if scales or op == "fadd" else type
        return Composition(kinds[0], working, resets, scales, cancels)

    @property
    def op(self) -> str:
        return self.reduction.op

    @property
    def rounds(self) -> bool:
        """Whether composing steps changes the last bits."""
        return self.type in FLOATS and (self.scales or self.op == "fadd")

    @property
    def is_product(self) -> bool:
        return self.rounds and not self.op

    @property
    def commutes(self) -> bool:
        """Among floats, the order decides which of two zeros is the greatest."""
        is_affine = self.scales and bool(self.op)
        return not self.resets and not is_affine and not (self.op == "select" and self.type in FLOATS)

    @property
    def _present(self) -> tuple[bool, ...]:
        return self.resets, self.scales, self.resets or bool(self.op), self.op == "fadd" and not self.scales

    @property
    def _neutral(self) -> _Function:
        term = identity(self.op, self.type)
        if self.op == "select":
            less, _, _, _, nan_loses, _ = self.reduction.outcomes
            if self.type in FLOATS:
                term = const(float("nan" if nan_loses else "inf" if less else "-inf"), self.type)
            else:
                term = identity(("u" if self.reduction.is_unsigned else "s") + ("min" if less else "max"), self.type)
        return _Function(TRUE, const(1, self.type), term, const(-0.0, "double"))

    def _packed(self, function: _Function) -> State:
        return [part for part, present in zip(function, self._present, strict=True) if present]

    def _unpacked(self, state: State) -> _Function:
        parts = iter(state)
        return _Function(
            *(next(parts) if present else p for p, present in zip(self._neutral, self._present, strict=True))
        )

    @property
    def identity(self) -> State:
        return self._packed(self._neutral)

    def step(self, update: Update) -> State:
        if isinstance(update, _Branch):
            return either(update.condition, self.step(update.yes), self.step(update.no))
        neutral = self._neutral
        term = neutral.term if update.term is None else self._converted(update.term, self.type)
        if update.op == "select" and self.type in FLOATS and not any(self.reduction.outcomes[3:5]):
            term = select(make("ford", "i1", term, term), term, neutral.term)  # NaNs are passed over
        return self._packed(_Function(const(update.keeps, "i1"), update.factor or neutral.factor, term, neutral.lost))

    def keeps(self, state: State) -> Expr:
        """Whether the result depends on the running value at all."""
        return self._unpacked(state).keeps

    def amplifies(self, state: State) -> Expr:
        """The same as `amplifications`, for the case that a step takes."""
        return abs(Double(self._unpacked(state).factor)) > 1

    def combine(self, ours: State, theirs: State) -> State:
        """`ours` comes first."""
        first, second = self._unpacked(ours), self._unpacked(theirs)
        term, lost = self._applied(second, first.term, first.lost)
        return self._packed(
            _Function(first.keeps & second.keeps, self._product(first.factor, second.factor), term, lost)
        )

    def finish(self, old: Expr, state: State) -> State:
        """The running value after the steps, if it was `old` before them."""
        value, lost = self._applied(self._unpacked(state), self._converted(old, self.type), self._neutral.lost)
        if self._present[-1]:  # after an infinite term `lost` is NaN, and a zero there would change the sign of -0.0
            value = select(make("fone", "i1", lost, const(0, "double")), (Double(value) + Double(lost)).node, value)
        return [self._converted(value, old.type)]

    @staticmethod
    def _converted(value: Expr, type: str) -> Expr:
        if value.op == "fpext" and value.args[0].type == type:
            return value.args[0]
        return resized(value, type) if type in FLOATS else value

    def _times(self, a: Expr, b: Expr) -> Expr:
        return make("fmul" if self.type in FLOATS else "mul", self.type, a, b)

    def _product(self, a: Expr, b: Expr) -> Expr:
        product = self._times(a, b)
        if not (self.scales and self.op == "fadd"):
            return product
        underflows = (abs(Double(product)) < _TINY) & ~Double(a).equals(0) & ~Double(b).equals(0)
        return select(underflows, Double.of(_TINY).call("copysign", Double(product)).node, product)

    def _applied(self, function: _Function, value: Expr, lost: Expr) -> tuple[Expr, Expr]:
        scaled = self._times(value, function.factor)
        if self.cancels:
            scaled = select(is_finite(value) | Double(function.factor).equals(1), scaled, const(float("nan"), "double"))
        if self._present[-1]:
            total, error = Double(value).two_sum(Double(function.term))
            value, lost = total.node, (Double(lost) + Double(function.lost) + error).node
        elif self.op == "select":
            value = select(self.reduction.beats(function.term, value), function.term, value)
        else:
            value = make(self.op, self.type, scaled, function.term) if self.op else scaled
        return select(function.keeps, value, function.term), select(function.keeps, lost, function.lost)
