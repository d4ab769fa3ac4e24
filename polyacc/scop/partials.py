"""Partial results of a reduction: the one algebra behind lanes, threads, tiles, histograms, `rfactor` and Dask.

    for k: cell = op(cell, f(k))   ->   each part: s = identity; for its k: s = accumulate(s)
                                        cell = finish(cell, combine(all the parts))

A thread or a lane takes every n-th term, so its partial result can be far larger than any that the source's order
passes through: the terms 1e15, -1e15, 0.25 put all the large ones of one sign into one lane. A floating-point partial
result therefore has more range and precision than its cell.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from .expr import FALSE, FLOATS, TRUE, Expr, all_of, bits, const, flagged, make, select
from .fastmath import CONTRACT, REASSOCIATE
from .floats import Double, is_finite, resized
from .reductions import Reduction, combine, identity

State = list[Expr]

_HEADROOM = 2.0**48
"""A sum of this many finite terms cannot overflow after each is divided by it."""
_FUSED = frozenset({CONTRACT})


def in_cell_type(reduction: Reduction) -> Partial:
    """For a part that takes consecutive terms, in the order of the source."""
    type = reduction.updates[0].value.type
    return Selection(reduction, type) if reduction.op == "select" else Partial(reduction, type)


def for_bins(reduction: Reduction) -> Partial:
    """For a private copy of a histogram. An atomic update has room for a single value."""
    type = reduction.updates[0].value.type
    return Partial(reduction, "double" if (reduction.op, type) == ("fadd", "float") else type)


def for_strided(reduction: Reduction, position: Sequence[Expr] = ()) -> Partial:
    """For a part that takes any terms. `position` has the loop indices that order them in the source."""
    type = reduction.updates[0].value.type
    if reduction.op == "select":
        return Selection(reduction, type, (*position, *(reduction.rounds or ())))
    if not reduction.reorders_rounding:
        return Partial(reduction, type)
    if all(REASSOCIATE in node.flags for node in reduction.path if node.op in ("fadd", "fsub", "fmul")):
        return _Reassociated(reduction, type)
    if reduction.op == "fmul":
        return _Normalised(reduction, "double")
    return (_Reassociated if type == "float" else _Compensated)(reduction, "double")


@dataclass(frozen=True)
class Partial:
    """A state of one value. Subclasses have longer ones."""

    reduction: Reduction
    type: str

    is_costly: ClassVar[bool] = False
    """Whether a term takes several operations."""

    @property
    def identity(self) -> State:
        return [identity(self.reduction.op, self.type)]

    @property
    def guard(self) -> Expr:
        """Whether an instance contributes."""
        return all_of(self.reduction.updates[0].guard)

    @property
    def term(self) -> State:
        """An instance's contribution."""
        value = self.reduction.updates[0].value
        return [_wide_term(self.reduction) if (value.type, self.type) == ("float", "double") else value]

    def accumulate(self, state: State) -> State:
        return self.combine(state, self.term)

    def combine(self, ours: State, theirs: State) -> State:
        return [combine(self.reduction.op, ours[0], theirs[0])]

    def combine_if(self, condition: Expr, ours: State, theirs: State) -> State:
        return either(condition, self.combine(ours, theirs), ours)

    def is_occupied(self, state: State) -> Expr:
        """False only for a state that `finish` must not be given, since it has had no contribution."""
        return TRUE

    def replaces(self, old: Expr, state: State) -> Expr:
        """Whether the reduction's cells get new values, if the first of them holds `old`."""
        return TRUE

    def finish(self, old: Expr, state: State) -> State:
        """Those values."""
        return [resized(self.combine([resized(old, self.type)], state)[0], old.type)]


@dataclass(frozen=True)
class Selection(Partial):
    """A min, max, argmin or argmax: the values, then their position, then whether there were any.

    Without a `position`, states must be combined in the order of the source, which then settles ties. If the
    comparison has an identity element, that takes the place of the last part too.
    """

    position: tuple[Expr, ...] | None = None

    @property
    def _worst(self) -> Expr | None:
        return _identity_of(self.reduction.wins) if self.position is None else None

    @property
    def identity(self) -> State:
        first, *others = (const(0, part.type) for part in self.term)
        return [self._worst or first, *others]

    @property
    def guard(self) -> Expr:
        """A NaN never beats the identity element, so it needs no test of its own."""
        update = self.reduction.updates[0]
        implied = self._worst and make("ford", "i1", update.value, update.value)
        return all_of(term for term in update.guard if term is not implied)

    @property
    def term(self) -> State:
        values = [update.value for update in self.reduction.updates]
        return values if self._worst else [*values, *(self.position or ()), TRUE]

    def combine(self, ours: State, theirs: State) -> State:
        return self.combine_if(TRUE, ours, theirs)

    def combine_if(self, condition: Expr, ours: State, theirs: State) -> State:
        beats, count = self.reduction.beats, len(self.reduction.updates)
        later = TRUE if self.position is None or self.reduction.is_repeated else FALSE
        for mine, other in reversed(list(zip(ours[count:-1], theirs[count:-1], strict=True))):
            later = (other > mine) | (other.equals(mine) & later)
        wins = select(later, beats(theirs[0], ours[0]), ~beats(ours[0], theirs[0]))
        return either(condition & (self.is_occupied(theirs) & (~self.is_occupied(ours) | wins)), theirs, ours)

    def is_occupied(self, state: State) -> Expr:
        return TRUE if self._worst else state[-1]

    def replaces(self, old: Expr, state: State) -> Expr:
        return self.reduction.beats(state[0], old)

    def finish(self, old: Expr, state: State) -> State:
        return state[: len(self.reduction.updates)]


def either(condition: Expr, yes: State, no: State) -> State:
    return [select(condition, *arms) for arms in zip(yes, no, strict=True)]


def _identity_of(wins: Expr) -> Expr | None:
    """A value that beats none, and that is beaten by all that beat any. A plain strict comparison has one."""
    if wins.op not in ("folt", "fogt", "slt", "sgt") or {arg.value for arg in wins.args} != {"later", "earlier"}:
        return None
    type, least_wins = wins.args[0].type, wins.op.endswith("lt") == (wins.args[0].value == "later")
    if type in FLOATS:
        return const(math.inf if least_wins else -math.inf, type)
    return identity("smin" if least_wins else "smax", type) if bits(type) > 1 else None


class _Reassociated(Partial):
    """LLVM may regroup the operations again: under `fastmath`, or for a sum of float32 in a float64."""

    def combine(self, ours: State, theirs: State) -> State:
        return [make(self.reduction.op, self.type, ours[0], theirs[0], flags=_FUSED | {REASSOCIATE})]


class _Compensated(Partial):
    """A sum of float64 as `high * _HEADROOM + low`, where `low` collects what rounding `high` has lost."""

    is_costly = True

    @property
    def identity(self) -> State:
        return [const(-0.0, "double")] * 2

    def accumulate(self, state: State) -> State:
        return self._plus(state, self.reduction.updates[0].value)

    @staticmethod
    def _plus(state: State, term: Expr) -> State:
        """Dekker's fast two-sum. It is exact unless the term exceeds the sum, and then the source loses as much."""
        high, low = state
        total = _multiply_add(term, 1 / _HEADROOM, high)
        lost = _multiply_add((Double(total) - Double(high)).node, -_HEADROOM, term)
        return [total, (Double(low) + Double(lost)).node]

    def combine(self, ours: State, theirs: State) -> State:
        total, lost = Double(ours[0]).two_sum(Double(theirs[0]))
        return [total.node, _multiply_add(lost.node, _HEADROOM, (Double(ours[1]) + Double(theirs[1])).node)]

    def finish(self, old: Expr, state: State) -> State:
        """After an infinite term `low` is NaN, and a zero there would change the sign of -0.0."""
        high, low = self.combine(self._plus(self.identity, old), state)
        whole = Double(high) * _HEADROOM
        return [select(make("fone", "i1", low, const(0, "double")), (whole + Double(low)).node, whole.node)]


class _Normalised(Partial):
    """A product as a float64 of a magnitude from 1 to 2, and an exponent. Zero, infinity and NaN stay as they are."""

    is_costly = True

    @property
    def identity(self) -> State:
        return [const(1, "double"), const(0)]

    def accumulate(self, state: State) -> State:
        """Factor by factor, since the product of one iteration's may be out of range too."""
        states = {self.reduction.running: state}
        for node in self.reduction.path:
            first, *others = (states[arg] for arg in node.args if arg in states)
            if node.op == "select":
                states[node] = either(node.args[0], first, others[0])
            elif node.op == "fmul":
                (factor,) = (arg for arg in node.args if arg not in states)
                states[node] = self.combine(first, _away_from_limits(resized(factor, "double")))
            else:
                states[node] = first
        return states[self.reduction.path[-1]]

    def combine(self, ours: State, theirs: State) -> State:
        product = Double(ours[0]) * Double(theirs[0])
        bits = make("bitcast", "i64", product.node) & const(~(0x7FF << 52))
        is_usual = is_finite(product.node) & make("fone", "i1", product.node, const(0, "double"))
        fraction = select(is_usual, make("bitcast", "double", bits | const(1023 << 52)), product.node)
        return [fraction, ours[1] + theirs[1] + product.exponent]

    def finish(self, old: Expr, state: State) -> State:
        fraction, exponent = self.combine(state, _away_from_limits(resized(old, "double")))
        return [resized(Double(fraction).scaled(exponent).node, old.type)]


def _away_from_limits(value: Expr) -> State:
    """A factor and an exponent, such that the factor times a fraction neither overflows nor is subnormal."""
    is_small = abs(Double(value)) < 1
    factor = Double(value) * Double.of(2.0**64).provided(is_small, 2.0**-64)
    return [factor.node, select(is_small, const(-64), const(64))]


def _multiply_add(value: Expr, power: float, addend: Expr) -> Expr:
    """The product by a power of two is exact, so it makes no difference whether the target fuses it."""
    return make("fadd", "double", flagged((Double(value) * power).node, _FUSED), addend, flags=_FUSED)


def _wide_term(reduction: Reduction) -> Expr:
    """The contribution as a float64, without the roundings to the type of the cell."""
    wide = {reduction.running: identity(reduction.op, "double")}
    for node in reduction.path:
        if node.op == "select":
            wide[node] = select(node.args[0], *(wide[arm] for arm in node.args[1:]))
        elif len(node.args) == 1:
            wide[node] = wide[node.args[0]]
        else:
            args = (wide.get(arg) or resized(arg, "double") for arg in node.args)
            wide[node] = make(node.op, "double", *args, flags=node.flags)
    return wide[reduction.path[-1]]
