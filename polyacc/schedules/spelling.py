"""Expressions as a person would write them in Python."""

from __future__ import annotations

import re

from ..ppcg.analysis.linear import Linear
from ..scop.expr import CASTS, FLOATS, INVERSE, Expr, as_extreme, float_value, minimum
from ..scop.narrow import NARROW_CONVERSIONS

_DEEPEST = 12
_CHOICE, _OR, _AND, _NOT, _COMPARISON, _BITS, _SHIFT, _SUM, _PRODUCT, _ATOM = range(10)
_BINARY = {
    "fadd": ("+", _SUM),
    "fsub": ("-", _SUM),
    "xor": ("^", _BITS),
    "and": ("&", _BITS),
    "or": ("|", _BITS),
    "mul": ("*", _PRODUCT),
    "fmul": ("*", _PRODUCT),
    "fdiv": ("/", _PRODUCT),
    **dict.fromkeys(("floordiv", "sdiv", "udiv"), ("//", _PRODUCT)),
    **dict.fromkeys(("floormod", "srem", "urem"), ("%", _PRODUCT)),
    "shl": ("<<", _SHIFT),
    "ashr": (">>", _SHIFT),
    "lshr": (">>", _SHIFT),
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_CONVERSIONS = {"fptosi": "int", "fptoui": "int", "bitcast": "bitcast"}


def spelled(node: Expr, least: int = _CHOICE, depth: int = _DEEPEST) -> str:
    """In brackets if it binds less tightly than `least`. What lies below `depth` is left out."""
    text, level = _spelled(node, depth - 1) if depth or not node.args else ("...", _ATOM)
    return text if level >= least else f"({text})"


def _spelled(node: Expr, depth: int) -> tuple[str, int]:
    def part(k: int, least: int = _CHOICE) -> str:
        return spelled(node.args[k], least, depth)

    op = node.op
    if op == "const":
        text = repr(float_value(node) if node.type in FLOATS else bool(node.value) if node.type == "i1" else node.value)
        return text, _PRODUCT if text[0] == "-" else _ATOM
    if not node.args:
        is_made_up = op == "var" and not node.value.endswith(" ")
        return re.sub(r"\W", "_", node.value) if is_made_up else node.value.strip(), _ATOM
    if op in ("add", "sub") or (op == "mul" and node.args[1].op == "const"):
        return _sum(Linear.of(node), depth)
    if op in ("and", "or") and node.type == "i1":
        level = _AND if op == "and" else _OR
        return f"{part(0, level)} {op} {part(1, level)}", level
    if op in _BINARY:
        symbol, level = _BINARY[op]
        return f"{part(0, level + (level == _BITS))} {symbol} {part(1, level + 1)}", level
    if op in INVERSE and op[-2:] in _COMPARISONS:
        return f"{part(0, _BITS)} {_COMPARISONS[op[-2:]]} {part(1, _BITS)}", _COMPARISON
    if extreme := as_extreme(node):
        return f"{'min' if extreme is minimum else 'max'}({part(1)}, {part(2)})", _ATOM
    if op == "select":
        return f"{part(1, _OR)} if {part(0, _OR)} else {part(2)}", _CHOICE
    if op in ("not", "fneg"):
        return (f"not {part(0, _NOT)}", _NOT) if op == "not" else (f"-{part(0, _ATOM)}", _PRODUCT)
    if op in ("narrow", *NARROW_CONVERSIONS) or (op in CASTS and op not in _CONVERSIONS):
        return _spelled(node.args[0], depth)
    name = node.value if op == "call" else _CONVERSIONS.get(op, op)
    return f"{name}({', '.join(part(k) for k in range(len(node.args)))})", _ATOM


def _sum(form: Linear, depth: int) -> tuple[str, int]:
    """Added terms before subtracted ones, and the larger multiples first."""
    if len(form.terms) == 1 and not form.constant and (only := next(iter(form.terms)))[1] == 1:
        return _spelled(only[0], depth)
    terms = [(slope, spelled(term, _PRODUCT if slope == 1 else _ATOM, depth)) for term, slope in form.terms]
    terms.sort(key=lambda term: (term[0] < 0, -abs(term[0]), term[1]))
    signed = [(slope < 0, text if abs(slope) == 1 else f"{abs(slope)} * {text}") for slope, text in terms]
    signed += [(form.constant < 0, str(abs(form.constant)))] * bool(form.constant or not terms)
    text = "-" * signed[0][0] + signed[0][1] + "".join(f" {'+-'[minus]} {text}" for minus, text in signed[1:])
    return text, _SUM if len(signed) > 1 else _PRODUCT
