"""Do the arithmetic of small integers in their own width, of which a vector holds more.

numba widens them to 64 bits first. The rules here change no bit of any result.
"""

from __future__ import annotations

from ..scop.expr import BYTES, Expr, Substitution, const, make, select

_MIRRORED = {"slt": "sgt", "sgt": "slt", "sle": "sge", "sge": "sle"}
_WRAPPING = ("add", "sub", "mul", "and", "or", "xor")
_DEEPEST = 6


class Narrowing(Substitution):
    """trunc(min(sext(a), sext(b) + sext(c)))   ->   min(a, b + c), with a test for the sum's overflow"""

    def rewrite(self, node: Expr) -> Expr:
        if node.op == "trunc" and node.type != "i1":
            return _truncated(node.args[0], node.type, _DEEPEST)
        if node.op in _MIRRORED:
            left, right = node.args
            return _compared(node.op, left, right) or _compared(_MIRRORED[node.op], right, left) or node
        return node


def _truncated(node: Expr, type: str, depth: int) -> Expr:
    if depth and node.op in _WRAPPING:
        return make(node.op, type, *(_truncated(arg, type, depth - 1) for arg in node.args))
    if depth and node.op == "select":
        return select(node.args[0], *(_truncated(arg, type, depth - 1) for arg in node.args[1:]))
    return make("trunc", type, node)


def _compared(op: str, left: Expr, right: Expr) -> Expr | None:
    """A sum of two that overflows is beyond every narrow value, on the side of its terms' sign."""
    if left.op != "add" or any(side.op != "sext" for side in (*left.args, right)):
        return None
    a, b, other = (side.args[0] for side in (*left.args, right))
    if not a.type == b.type == other.type != "i1" or BYTES[a.type] >= BYTES[left.type]:
        return None
    wrapped, zero = a + b, const(0, a.type)
    if op in ("slt", "sle"):
        overflows = ~make("eq", "i1", wrapped < a, b < zero)
        return select(overflows, b < zero, make(op, "i1", wrapped, other))
    return ~(_compared("sle" if op == "sgt" else "slt", left, right) or zero)
