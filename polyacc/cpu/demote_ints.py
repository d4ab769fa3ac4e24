"""Type demotion: do the arithmetic of small integers in their own width, of which a vector holds more.

numba widens them to 64 bits first. The rules here change no bit of any result.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

from ..scop.expr import CASTS, Expr, Substitution, bits, make, postorder, select

_MIRRORED = {"slt": "sgt", "sgt": "slt", "sle": "sge", "sge": "sle"}
_WRAPPING = ("add", "sub", "mul", "and", "or", "xor")
_DEEPEST = 12


class Narrowing(Substitution):
    """trunc(min(sext(a), sext(b) + sext(c)))   ->   min(a, b + c), with a test for the sum's overflow"""

    def rewrite(self, node: Expr) -> Expr:
        if node.op == "trunc" and node.type != "i1":
            return _truncated(node.args[0], node.type, _DEEPEST)
        if node.op in (*_MIRRORED, "eq", "ne", "sitofp", "uitofp") and (type := _least_type(node)):
            op = "sitofp" if node.op == "uitofp" else node.op
            return make(op, node.type, *(_truncated(arg, type, _DEEPEST) for arg in node.args))
        if node.op in _MIRRORED:
            left, right = node.args
            return _compared(node.op, left, right) or _compared(_MIRRORED[node.op], right, left) or node
        if (
            node.op in ("eq", "ne")
            and (terms := _terms(node.args[1]))
            and node.args[0] is make("sext", node.args[1].type, terms[0] + terms[1])
        ):
            overflows = _overflows(*terms) < 0
            return overflows if node.op == "ne" else ~overflows
        return node


def _least_type(node: Expr) -> str | None:
    """One that holds all the values of the operands, if they have 64 bits and need fewer."""
    if node.args[0].type != "i64":
        return None
    ranges: dict[Expr, tuple[int, int]] = {}
    for each in postorder(node.args, lambda each: each.type == "i64"):
        if each.type == "i64":
            ranges[each] = _range(each, [ranges[arg] for arg in each.args if arg.type == "i64"])
    if node.op == "uitofp" and ranges[node.args[0]][0] < 0:
        return None
    largest = max(max(-ranges[arg][0], ranges[arg][1] + 1) for arg in node.args)
    return next((type for type in ("i16", "i32")[node.op in CASTS :] if largest <= 1 << bits(type) - 1), None)


def _range(node: Expr, args: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """The least and the greatest value of a 64-bit integer, given those of its operands."""
    ends = [-(1 << 63), (1 << 63) - 1]
    if node.op == "const":
        ends = [node.value]
    elif node.op in ("sext", "zext"):
        count = 1 << bits(node.args[0].type)
        ends = [0, count - 1] if node.op == "zext" else [-count // 2, count // 2 - 1]
    elif node.op == "select":
        ends = [*args[0], *args[1]]
    elif node.op in ("add", "sub", "mul"):
        unwrapped = [getattr(operator, node.op)(a, b) for a in args[0] for b in args[1]]
        ends = unwrapped if ends[0] <= min(unwrapped) and max(unwrapped) <= ends[1] else ends
    return min(ends), max(ends)


def _terms(node: Expr) -> tuple[Expr, Expr] | None:
    """Those of a sum of two small integers."""
    if node.op != "add" or any(arg.op != "sext" for arg in node.args):
        return None
    a, b = (arg.args[0] for arg in node.args)
    return (a, b) if a.type == b.type != "i1" else None


def _overflows(a: Expr, b: Expr) -> Expr:
    """In the sign bit, because vectors of truth values are slow to combine."""
    return _xor(a, a + b) & _xor(b, a + b)


def _truncated(node: Expr, type: str, depth: int) -> Expr:
    if depth and node.op in _WRAPPING:
        return make(node.op, type, *(_truncated(arg, type, depth - 1) for arg in node.args))
    if depth and node.op == "select":
        return select(node.args[0], *(_truncated(arg, type, depth - 1) for arg in node.args[1:]))
    return make("trunc", type, node)


def _compared(op: str, left: Expr, right: Expr) -> Expr | None:
    """A sum of two that overflows is beyond every narrow value, on the side of its terms' sign."""
    terms = _terms(left)
    if not terms or right.op != "sext" or right.args[0].type != terms[0].type:
        return None
    if op in ("sgt", "sge"):
        opposite = _compared("sle" if op == "sgt" else "slt", left, right)
        return ~opposite if opposite else None
    a, b = terms
    plain = make("sext", a.type, make(op, "i1", a + b, right.args[0]))
    return _xor(plain, _overflows(a, b) & _xor(plain, b)) < 0


def _xor(a: Expr, b: Expr) -> Expr:
    return make("xor", a.type, a, b)
