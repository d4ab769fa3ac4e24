"""The expressions of the text formats: what each spelling means, and the check of its types."""

from __future__ import annotations

import ast
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from ..files import shortened
from ..scop.expr import CASTS, FLOATS, INVERSE, Expr, bits, const, float_from_bits, make, select
from ..scop.fastmath import APPROXIMATE, CONTRACT, REASSOCIATE, permitted
from ..scop.functions import BITWISE, EXACT, LIBM
from ..scop.interface import Buffer
from ..scop.narrow import NARROW_CONVERSIONS, NARROW_FLOATS
from .kinds import MACHINE_TYPES
from .syntax import arguments, callee, fault, literal

TYPE_NAMES = {type: name for name, type in MACHINE_TYPES.items()}
OPERATORS: dict[type[ast.AST], tuple[str | None, str | None]] = {
    ast.Add: ("add", "fadd"),
    ast.Sub: ("sub", "fsub"),
    ast.Mult: ("mul", "fmul"),
    ast.Div: (None, "fdiv"),
    ast.FloorDiv: ("floordiv", None),
    ast.Mod: ("floormod", None),
    ast.BitAnd: ("and", None),
    ast.BitOr: ("or", None),
    ast.BitXor: ("xor", None),
    ast.LShift: ("shl", None),
    ast.RShift: ("ashr", None),
    ast.Eq: ("eq", "foeq"),
    ast.NotEq: ("ne", "fune"),
    ast.Lt: ("slt", "folt"),
    ast.LtE: ("sle", "fole"),
    ast.Gt: ("sgt", "fogt"),
    ast.GtE: ("sge", "foge"),
}
"""What each means for integers and for floats."""
_NAMED = {
    name: (None, name) if name[0] == "f" else (name, None)
    for name in ("sdiv", "udiv", "srem", "urem", "lshr", *INVERSE)
}
_ARITIES = {
    **dict.fromkeys(EXACT | LIBM | BITWISE, 1),
    **dict.fromkeys(("copysign", "minnum", "maxnum", "atan2", "pow", "hypot", "fmod", "ldexp", "nextafter"), 2),
    **dict.fromkeys(("fma", "fshl", "fshr"), 3),
}


@dataclass(frozen=True)
class Sized:
    """An array, and its shape."""

    buffer: Buffer
    shape: tuple[Expr, ...]

    @property
    def extents(self) -> tuple[Expr, ...]:
        """The parts of a complex element are one more axis."""
        return self.shape + (const(2),) * (self.buffer.parts - 1)


Value: TypeAlias = "Expr | Sized | tuple[Value, ...]"


def wrapped(position: Expr, extent: Expr, array: str) -> Expr:
    """A subscript as Python has it: a negative one counts from the end."""
    forwards = make("usually", "i1", position >= 0, value=f"a subscript of `{array}` is negative")
    return select(forwards, position, position + extent)


def number(value: float, type: str) -> Expr:
    with np.errstate(over="ignore"):
        return const(float(np.float32(value)) if type == "float" else value, type)


class ExpressionReader:
    def __init__(self, names: Mapping[str, Value]) -> None:
        self._names = names

    def value(self, node: ast.expr) -> Value:
        match node:
            case ast.Name(name):
                if name not in self._names:
                    raise fault(node, "{} has no value here")
                return self._names[name]
            case ast.Tuple(items):
                return tuple(map(self.value, items))
            case ast.Attribute(array, "shape"):
                return self.array(array).shape
            case ast.Subscript(whole, position):
                if not isinstance(parts := self.value(whole), tuple):
                    raise fault(node, "{} has to be read by a statement of its own, as in `x = a[i]`")
                if not 0 <= (k := literal(position, int)) < len(parts):
                    raise fault(node, "{} does not exist")
                return parts[int(k)]
        return self._computed(node)

    def array(self, node: ast.expr) -> Sized:
        if not isinstance(found := self.value(node), Sized):
            raise fault(node, "{} is not an array")
        return found

    def scalar(self, node: ast.expr, type: str | None = None) -> Expr:
        """A bare literal takes the `type` that is wanted."""
        if type and type != "i1" and _is_literal(node):
            return self._literal(node, type)
        if not isinstance(found := self.value(node), Expr):
            raise fault(node, "{} is not a number")
        if type and found.type != type:
            raise fault(node, f"{{}} is {TYPE_NAMES[found.type]}, not {TYPE_NAMES[type]}")
        return found

    def subscripts(self, node: ast.Subscript) -> tuple[Sized, tuple[Expr, ...]]:
        array, items = self.array(node.value), node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        if len(items) != len(array.extents):
            raise fault(node, f"{{}} needs {len(array.extents)} subscript{'s' * (len(array.extents) != 1)}")
        return array, tuple(
            self.scalar(arguments(item, "position")["position"], "i64")
            if callee(item) == "raw"
            else wrapped(self.scalar(item, "i64"), extent, array.buffer.name)
            for item, extent in zip(items, array.extents, strict=True)
        )

    def _alike(self, nodes: Sequence[ast.expr]) -> list[Expr]:
        """Operands of one type, which is that of the first one that is no bare literal."""
        known = min(nodes, key=lambda node: (_is_literal(node), _is_literal(node) and type(literal(node)) is int))
        first = self.scalar(known)
        return [first if node is known else self.scalar(node, first.type) for node in nodes]

    def _computed(self, node: ast.expr) -> Expr:
        if _is_literal(node):
            return self._literal(node, "i64" if type(literal(node)) is int else "double")
        match node:
            case ast.Constant(bool(truth)):
                return const(truth, "i1")
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                return self._binary(node, OPERATORS[type(op)], left, right)
            case ast.Compare(left, ops, rest) if all(type(op) in OPERATORS for op in ops):
                steps = zip(ops, pairwise([left, *rest]), strict=True)
                return reduce(operator.and_, (self._binary(node, OPERATORS[type(op)], *pair) for op, pair in steps))
            case ast.BoolOp(op, terms):
                join = operator.and_ if isinstance(op, ast.And) else operator.or_
                return reduce(join, (self.scalar(term, "i1") for term in terms))
            case ast.UnaryOp(ast.Not(), operand):
                return ~self.scalar(operand, "i1")
            case ast.UnaryOp(ast.USub(), operand):
                x = self.scalar(operand)
                return make("fneg", x.type, x) if x.type in FLOATS else const(0, x.type) - x
            case ast.IfExp(test, yes, no):
                return select(self.scalar(test, "i1"), *self._alike([yes, no]))
            case ast.Call(ast.Name(name)):
                return self._call(name, node)
        raise fault(node, "{} is not an expression of this format")

    def _binary(self, node: ast.expr, meanings: tuple[str | None, str | None], *sides: ast.expr) -> Expr:
        a, b = self._alike(sides)
        if not (op := meanings[a.type in FLOATS]):
            raise fault(node, f"{{}} is not defined for {TYPE_NAMES[a.type]}")
        return make(op, "i1" if op in INVERSE else a.type, a, b)

    def _literal(self, node: ast.expr, type: str) -> Expr:
        value = literal(node)
        if type in FLOATS:
            return number(value, type)
        if not isinstance(value, int) or not -(1 << bits(type) - 1) <= value < 1 << bits(type):
            raise fault(node, f"{{}} is no {TYPE_NAMES[type]}")
        return const(value, type)

    def _call(self, name: str, node: ast.Call) -> Expr:
        if name in MACHINE_TYPES:
            return self._constant(MACHINE_TYPES[name], node)
        if name in _NAMED:
            return self._binary(node, _NAMED[name], *arguments(node, "a", "b").values())
        if name == "usually":
            given = arguments(node, "condition", "otherwise")
            return make(name, "i1", self.scalar(given["condition"], "i1"), value=literal(given["otherwise"], str))
        if name == "fastmath":
            return self._with_flags(node)
        if name in CASTS | {"narrow"} and (name not in _ARITIES or len(node.args) == 2):
            return self._cast(name, node)
        if name in NARROW_CONVERSIONS:
            return self._narrow_conversion(name, node)
        if name not in _ARITIES:
            raise fault(node, f"there is no function `{name}`")
        nodes = list(arguments(node, *"xyz"[: _ARITIES[name]]).values())
        args = [self.scalar(nodes[0]), self.scalar(nodes[1], "i32")] if name == "ldexp" else self._alike(nodes)
        if (args[0].type in FLOATS) == (name in BITWISE):
            raise fault(node, f"{{}} is not defined for {TYPE_NAMES[args[0].type]}")
        return make("call", args[0].type, *args, value=name)

    def _with_flags(self, node: ast.Call) -> Expr:
        given = arguments(node, "operation", "flags")
        operation, flags = self.scalar(given["operation"]), literal(given["flags"], str).split()
        if unknown := set(flags) - {CONTRACT, REASSOCIATE, APPROXIMATE}:
            raise fault(node, f"`{shortened(min(unknown))}` is none of {CONTRACT}, {REASSOCIATE} and {APPROXIMATE}")
        return permitted(operation, flags)

    def _constant(self, type: str, node: ast.Call) -> Expr:
        """`int32(5)`, `float32(0.1)`, `float64("inf")` or, for a NaN with a payload, `float64(bits=0x7ff8...)`."""
        given = arguments(node, optional=("value", "bits"))
        match list(given.items()):
            case [("value", ast.Constant("inf" | "-inf" | "nan" as word))] if type in FLOATS:
                return const(float(word), type)
            case [("value", value)] if _is_literal(value):
                return self._literal(value, type)
            case [("bits", value)] if type in FLOATS and (pattern := literal(value, int)) >= 0:
                if type == "double" or not pattern % (1 << 29):
                    return float_from_bits(pattern, type)
        raise fault(node, "{} is no constant. To convert a value, use `sext`, `trunc`, `sitofp`, `fptosi` and the like")

    def _narrow_conversion(self, op: str, node: ast.Call) -> Expr:
        given = arguments(node, "value", "format")
        value, format = self.scalar(given["value"]), NARROW_FLOATS.get(ast.unparse(given["format"]))
        if not format or value.type not in ((format.storage,) if op == "widen" else FLOATS):
            raise fault(node, f"{{}} is no conversion of {TYPE_NAMES[value.type]}")
        return format.widen(value) if op == "widen" else format.shorten(value)

    def _cast(self, op: str, node: ast.Call) -> Expr:
        given = arguments(node, "value", "type")
        value, type = self.scalar(given["value"]), MACHINE_TYPES.get(ast.unparse(given["type"]))
        if not type or not _converts(op, value.type, type):
            raise fault(node, f"{{}} is no conversion of {TYPE_NAMES[value.type]}")
        return make(op, type, value)


def _converts(op: str, source: str, target: str) -> bool:
    floats, growth = (source in FLOATS, target in FLOATS), bits(target) - bits(source)
    if op == "bitcast":
        return not growth
    if op.endswith(("ext", "trunc", "narrow")):
        return floats == (op[0] == "f",) * 2 and (growth > 0 if op.endswith("ext") else growth < 0)
    return floats == (op[0] == "f", op[0] != "f")


def _is_literal(node: ast.expr) -> bool:
    node = node.operand if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub) else node
    return isinstance(node, ast.Constant) and type(node.value) in (int, float)
