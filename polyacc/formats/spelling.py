"""Names and expressions as the text formats write them. `expressions` reads them back as the same nodes."""

from __future__ import annotations

import ast
import keyword
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from ..scop.expr import CASTS, FLOATS, INVERSE, Expr, bits, const, float_value
from .expressions import OPERATORS, TYPE_NAMES, number
from .function import user_name

_SYMBOLS = {op: symbol for symbol, meanings in OPERATORS.items() for op in meanings if op}


class Names:
    """Hands out identifiers, each once. `user_name` gives back what one was asked for by."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def new(self, wanted: str) -> str:
        if repeat := re.fullmatch(r"(\w+) \((\d+)\)", wanted):
            wanted, self._counts[repeat[1]] = repeat[1], int(repeat[2]) - 1
        wanted = unicodedata.normalize("NFKC", wanted)
        wanted = wanted if wanted.isidentifier() else re.sub(r"^\d|\W", "_", wanted, flags=re.ASCII)
        name = wanted if not repeat and user_name(wanted) == wanted and not keyword.iskeyword(wanted) else ""
        while not name or name in self._taken:
            self._counts[wanted] = self._counts.get(wanted, 1) + 1
            name = f"{wanted}__{self._counts[wanted]}"
        self._taken.add(name)
        return name

    def release(self, name: str) -> None:
        self._taken.remove(name)

    def numbered(self, prefix: str) -> str:
        """For a value that the user has no name for."""
        self._counts[f"{prefix}#"] = self._counts.get(f"{prefix}#", 0) + 1
        return self.new(f"{prefix}{self._counts[f'{prefix}#']}")


def _call(name: str, *args: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(name), list(args), [])


def spell_constant(node: Expr) -> ast.expr:
    if node.type == "i1":
        return ast.Constant(bool(node.value))
    name, text = TYPE_NAMES[node.type], str(node.value)
    if node.type in FLOATS:
        text = str(np.float32(float_value(node))) if node.type == "float" else repr(float_value(node))
        if number(float(text), node.type) is not node:
            return ast.Name(f"{name}(bits={node.value:#x})")
        if not math.isfinite(float(text)):
            return _call(name, ast.Constant(text))
    return ast.Name(text if node.type in ("i64", "double") else f"{name}({text})")


def spell_operation(node: Expr, args: Sequence[ast.expr]) -> ast.expr:
    plain = _spell_without_flags(node, args)
    return _call("fastmath", plain, ast.Constant(" ".join(sorted(node.flags)))) if node.flags else plain


def _spell_without_flags(node: Expr, args: Sequence[ast.expr]) -> ast.expr:
    op, last = node.op, node.args[-1]
    if op == "add" and last.op == "const" and -(1 << bits(last.type) - 1) < last.value < 0:
        return ast.BinOp(args[0], ast.Sub(), spell_constant(const(-last.value, last.type)))
    if op in ("and", "or") and node.type == "i1":
        join, first = ast.And() if op == "and" else ast.Or(), args[0]
        is_chain = isinstance(first, ast.BoolOp) and type(first.op) is type(join)
        return ast.BoolOp(join, [*(first.values if is_chain else [first]), args[1]])  # type: ignore[attr-defined]
    if op in _SYMBOLS:
        symbol = _SYMBOLS[op]()
        if op in INVERSE:
            return ast.Compare(args[0], [symbol], [args[1]])  # type: ignore[list-item]
        return ast.BinOp(args[0], symbol, args[1])  # type: ignore[arg-type]
    match op:
        case "select":
            return ast.IfExp(*args)
        case "not":
            return ast.UnaryOp(ast.Not(), args[0])
        case "fneg":
            operand = _call(TYPE_NAMES[last.type], args[0]) if _is_bare(args[0]) else args[0]
            return ast.UnaryOp(ast.USub(), operand)
        case "usually":
            return _call(op, args[0], ast.Constant(node.value))
        case "widen" | "shorten":
            return _call(op, args[0], ast.Name(node.value))
    if op in CASTS or op == "narrow":
        return _call(op, args[0], ast.Name(TYPE_NAMES[node.type]))
    return _call(node.value if op == "call" else op, *args)


def _is_bare(node: ast.expr) -> bool:
    """Whether it is a literal, which a minus before it would become part of."""
    return isinstance(node, ast.Name) and node.id[0] in "-0123456789"
