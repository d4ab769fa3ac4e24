"""How a partial result of an arithmetic reduction is represented.

A thread or a lane takes every n-th term, so its partial result can be far larger than any that the source's order
passes through: the terms 1e15, -1e15, 0.25 put all the large ones of one sign into one lane. A floating-point partial
result therefore has more range and precision than its cell.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ...scop.expr import Expr, const, flagged, make, select
from ...scop.fastmath import CONTRACT, REASSOCIATE
from ...scop.floats import Double, is_finite, resized
from ...scop.reductions import Reduction, combine, identity

State = Sequence[Expr]

_HEADROOM = 2.0**48
"""A sum of this many finite terms cannot overflow after each is divided by it."""
_FUSED = frozenset({CONTRACT})


def representation(reduction: Reduction) -> Partial:
    if not reduction.reorders_rounding:
        return Partial(reduction)
    if all(REASSOCIATE in node.flags for node in reduction.path if node.op in ("fadd", "fsub", "fmul")):
        return _Reassociated(reduction)
    if reduction.op == "fmul":
        return _Normalised(reduction)
    return _Widened(reduction) if reduction.updates[0].value.type == "float" else _Compensated(reduction)


def atomic_term(reduction: Reduction) -> Expr:
    """The contribution to a histogram, in the type that private copies of that have."""
    value = reduction.updates[0].value
    return _wide_term(reduction) if (reduction.op, value.type) == ("fadd", "float") else value


@dataclass(frozen=True)
class Partial:
    """One value of the cell's type, which is all that integers need."""

    reduction: Reduction

    is_costly: ClassVar[bool] = False
    """Whether a term takes several operations."""

    @property
    def empty(self) -> State:
        return [identity(self.reduction.op, self.reduction.updates[0].value.type)]

    def added(self, state: State) -> State:
        """With the reduction's contribution."""
        return self.merged(state, [self.reduction.updates[0].value])

    def merged(self, ours: State, theirs: State) -> State:
        return [combine(self.reduction.op, ours[0], theirs[0])]

    def applied(self, old: Expr, state: State) -> Expr:
        """The new value of a cell that holds `old`."""
        return self.merged([old], state)[0]


class _Reassociated(Partial):
    """Under `fastmath`, where LLVM may regroup the operations again."""

    def merged(self, ours: State, theirs: State) -> State:
        return [make(self.reduction.op, ours[0].type, ours[0], theirs[0], flags=_FUSED | {REASSOCIATE})]


class _Widened(_Reassociated):
    """A sum of float32 in a float64."""

    @property
    def empty(self) -> State:
        return [const(-0.0, "double")]

    def added(self, state: State) -> State:
        return self.merged(state, [_wide_term(self.reduction)])

    def applied(self, old: Expr, state: State) -> Expr:
        return resized(self.merged([resized(old, "double")], state)[0], old.type)


class _Compensated(Partial):
    """A sum of float64 as `high * _HEADROOM + low`, where `low` collects what rounding `high` has lost."""

    is_costly = True

    @property
    def empty(self) -> State:
        return [const(-0.0, "double")] * 2

    def added(self, state: State) -> State:
        return self._plus(state, self.reduction.updates[0].value)

    @staticmethod
    def _plus(state: State, term: Expr) -> State:
        """Dekker's fast two-sum. It is exact unless the term exceeds the sum, and then the source loses as much."""
        high, low = state
        total = _multiply_add(term, 1 / _HEADROOM, high)
        lost = _multiply_add((Double(total) - Double(high)).node, -_HEADROOM, term)
        return [total, (Double(low) + Double(lost)).node]

    def merged(self, ours: State, theirs: State) -> State:
        total, lost = Double(ours[0]).two_sum(Double(theirs[0]))
        return [total.node, _multiply_add(lost.node, _HEADROOM, (Double(ours[1]) + Double(theirs[1])).node)]

    def applied(self, old: Expr, state: State) -> Expr:
        """After an infinite term `low` is NaN, and a zero there would change the sign of -0.0."""
        high, low = self.merged(self._plus(self.empty, old), state)
        whole = Double(high) * _HEADROOM
        return select(make("fone", "i1", low, const(0, "double")), (whole + Double(low)).node, whole.node)


class _Normalised(Partial):
    """A product as a float64 of a magnitude from 1 to 2, and an exponent. Zero, infinity and NaN stay as they are."""

    is_costly = True

    @property
    def empty(self) -> State:
        return [const(1, "double"), const(0)]

    def added(self, state: State) -> State:
        """Factor by factor, since the product of one iteration's may be out of range too."""
        states = {self.reduction.running: state}
        for node in self.reduction.path:
            first, *others = (states[arg] for arg in node.args if arg in states)
            if node.op == "select":
                states[node] = [select(node.args[0], *arms) for arms in zip(first, *others, strict=True)]
            elif node.op == "fmul":
                (factor,) = (arg for arg in node.args if arg not in states)
                states[node] = self.merged(first, _away_from_limits(resized(factor, "double")))
            else:
                states[node] = first
        return states[self.reduction.path[-1]]

    def merged(self, ours: State, theirs: State) -> State:
        product = Double(ours[0]) * Double(theirs[0])
        bits = make("bitcast", "i64", product.node) & const(~(0x7FF << 52))
        is_usual = is_finite(product.node) & make("fone", "i1", product.node, const(0, "double"))
        fraction = select(is_usual, make("bitcast", "double", bits | const(1023 << 52)), product.node)
        return [fraction, ours[1] + theirs[1] + product.exponent]

    def applied(self, old: Expr, state: State) -> Expr:
        fraction, exponent = self.merged(state, _away_from_limits(resized(old, "double")))
        return resized(Double(fraction).scaled(exponent).node, old.type)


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
