"""Loops whose ends move together, and which therefore have an affine length.

for k in range(p * m, min(p * m + m, n)): f(k)   ->   for j in range(m): if p * m + j < n: f(p * m + j)
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

from ..effects import For, rewrite
from ..expr import ZERO, Expr, Substitution, all_of, conjuncts, index, minimum, postorder, select
from ..names import DataName
from ..polynomials import Polynomial

_MOST_CASES = 64
_SHORT = 1024
"""So many idle iterations do no harm."""


def cancelled(difference: Expr) -> Expr:
    """`(s + n) - s` as `n`, where the model could make nothing of `s`."""
    is_product = any(node.op == "mul" and node.args[1].op != "const" for node in postorder([difference]) if node.free)
    if not is_product and not difference.varies_with(DataName):
        return difference
    return difference if (plain := Polynomial.of(difference)).varying.terms else plain.value


def usual_length(loop: For) -> Expr | None:
    """The length that the loop has wherever it is not cut off at a fixed limit."""
    cases = _cases(loop.stop - loop.start)
    length = next((case for case, moves in cases if moves and not case.varying.terms), None)
    moving = [case.varying for case, _ in cases if case.varying.terms]
    return None if length is None or any(each not in (moving[0], -moving[0]) for each in moving) else length.value


def with_fixed_length(loop: For, is_natural: Callable[[Expr], bool]) -> For | None:
    """The loop from zero to its usual length, if it is never longer, nor that far longer than the loop."""
    if not (length := usual_length(loop)):
        return None
    starts, stops = extreme_operands(loop.start, least=False), extreme_operands(loop.stop, least=True)
    implied = [stop for stop in stops for start in starts if not Polynomial.of(stop - start - length).terms]
    if not implied:
        return None
    if len(starts) + len(stops) > 2 and not (length.op == "const" and length.value <= _SHORT):
        limits = [stop for stop in stops if not stop.free]
        if not limits or not (any(s.op == "const" and s.value >= 0 for s in starts) or is_natural(loop.start)):
            return None
        length = minimum(length, limits[0])
    offset = index(f"{loop.index.value}.offset")
    position = loop.start + offset
    inside = conjuncts(*(position < stop for stop in stops if len(starts) > 1 or stop not in implied))
    rename = Substitution({loop.index: position})
    carried = tuple(replace(each, next=select(all_of(inside), rename(each.next), each.var)) for each in loop.carried)
    body = tuple(replace(effect, guard=(*inside, *effect.guard)) for effect in rewrite(loop.body, rename))
    return replace(loop, index=offset, start=ZERO, stop=length, carried=carried, body=body)


def _cases(value: Expr) -> list[tuple[Polynomial, bool]]:
    """What it is for each way through its choices, the usual one first, and whether any of its terms vary there."""
    if value.free and value.op == "select":
        cases = [*_cases(value.args[1]), *_cases(value.args[2])]
    elif value.free and value.op in ("add", "sub"):
        pairs = itertools.product(*map(_cases, value.args))
        cases = [(a + b if value.op == "add" else a - b, ours or theirs) for (a, ours), (b, theirs) in pairs]
    else:
        cases = []
    distinct = [case for k, case in enumerate(cases) if case not in cases[:k]]
    return distinct if 0 < len(distinct) <= _MOST_CASES else [(Polynomial.of(value), bool(value.free))]


def extreme_operands(value: Expr, least: bool) -> list[Expr]:
    """Those of nested minima, or else of nested maxima."""
    if value.free and value.op == "select" and (test := value.args[0]).op in ("slt", "sle", "sgt", "sge"):
        arms, picks_first = value.args[1:], test.op.startswith("sl") == least
        if arms == (test.args if picks_first else test.args[::-1]):
            return [operand for arm in arms for operand in extreme_operands(arm, least)]
    return [value]
