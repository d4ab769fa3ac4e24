"""Expressions as LLVM instructions. None of them can trap or give poison."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..scop.expr import FLOATS, INVERSE, Expr, bits, const, make, postorder, var
from ..scop.functions import JUMP_WORD, LIBM
from ..scop.narrow import FLOAT16, NARROW_CONVERSIONS
from . import jumps
from .conversions import CONVERSIONS, convert
from .narrow import spelled_out
from .text import Function

DIVISIONS = ("sdiv", "srem", "udiv", "urem", "floordiv", "floormod")


class Values:
    """Emits each expression once for each scope. A subclass says where the inputs come from."""

    narrow: frozenset[Expr] = frozenset()
    """See `Kernel.narrow`."""
    library_prefix = ""
    """Of the names of the math library's functions."""
    converts_halves = False
    """Whether the processor has instructions that convert between float16 and float32."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self._known: dict[Expr, str] = {}

    def outside(self, node: Expr) -> str | None:
        """The value of `node`, if it is not computed here."""
        raise NotImplementedError

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = self._known
        self._known = dict(outer)
        yield
        self._known = outer

    def bind(self, name: Expr, value: str) -> None:
        if name in self._known:
            self._known = {node: known for node, known in self._known.items() if name.value not in node.free}
        self._known[name] = value

    def typed(self, root: Expr) -> str:
        return f"{root.type} {self.value(root)}"

    def value(self, root: Expr) -> str:
        known = self._known

        def is_new(node: Expr) -> bool:
            if node not in known and (value := _constant(node) if node.op == "const" else self.outside(node)):
                known[node] = value
            return node not in known

        for node in postorder([root], is_new):
            if is_new(node):
                assert node.args, f"`{node}` has no value here"
                args = [known[arg] for arg in node.args]
                known[node] = self._in_32_bits(node, args) if node in self.narrow else self._compute(node, args)
        return known[root]

    def _in_32_bits(self, node: Expr, args: list[str]) -> str:
        """LLVM cancels the widening of one result against the narrowing for the next operation."""
        let = self.function.let
        args = [
            let(f"trunc i64 {text} to i32") if arg.type == "i64" else text
            for arg, text in zip(node.args, args, strict=True)
        ]
        if node.op in ("add", "sub", "mul"):
            result = let(f"{node.op} nsw i32 {args[0]}, {args[1]}")
        else:
            operands = (_like_in_32_bits(arg, str(k)) for k, arg in enumerate(node.args))
            result = self._compute(make(node.op, "i1" if node.type == "i1" else "i32", *operands), args)
        return result if node.type == "i1" else let(f"sext i32 {result} to i64")

    def _compute(self, node: Expr, args: list[str]) -> str:
        let, op, type, source = self.function.let, node.op, node.type, node.args[0].type

        if op in CONVERSIONS:
            return convert(node, f"{source} {args[0]}", type, self.function, self.value)
        if op in NARROW_CONVERSIONS:
            return self.convert_narrow(node, args[0], self.value)
        if op in DIVISIONS:
            return self._divide(node, *args)
        match op:
            case "select":
                return let(f"select i1 {args[0]}, {type} {args[1]}, {type} {args[2]}")
            case "not":
                return let(f"xor i1 {args[0]}, true")
            case "fneg":
                return let(f"fneg {type} {args[0]}")
            case "call":
                return self._call(node, args)
            case "shl" | "lshr" | "ashr":  # the host's shifts ignore the high bits of the count
                return let(f"{op} {type} {args[0]}, {let(f'and {type} {args[1]}, {max(bits(type), 2) - 1}')}")
        return let(f"{opcode(node)} {source} {args[0]}, {args[1]}")

    def convert_narrow(self, node: Expr, operand: str, value: Callable[[Expr], str], lanes: int = 0) -> str:
        """Of one number, or of a vector with so many `lanes`. `value` emits an expression in the same way."""
        if not self.converts_halves or node.value != FLOAT16.name or node.args[0].type == "double":
            return value(spelled_out(node))
        let = self.function.let
        single, half, stored = (f"<{lanes} x {type}>" if lanes else type for type in ("float", "half", "i16"))
        if node.op == "widen":
            return let(f"fpext {half} {let(f'bitcast {stored} {operand} to {half}')} to {single}")
        # The fence keeps LLVM from computing in float16, where a fused multiply-add would skip a rounding.
        fence = f"llvm.arithmetic.fence.v{lanes}f32" if lanes else "llvm.arithmetic.fence.f32"
        operand = self.function.call(single, fence, f"{single} {operand}")
        return let(f"bitcast {half} {let(f'fptrunc {single} {operand} to {half}')} to {stored}")

    def _divide(self, node: Expr, a: str, b: str) -> str:
        """Dividing by zero gives zero, as in numba when it does not raise. So does the one quotient that overflows."""
        let, op, type, divisor = self.function.let, node.op, node.type, node.args[1]
        if shift := as_shift(node):
            return let(f"{shift[0]} {type} {a}, {shift[1]}")
        if divisor.op != "const" or divisor.value <= 0:
            bad = let(f"icmp eq {type} {b}, 0")
            if op[0] != "u":
                least = let(f"icmp eq {type} {a}, {-(1 << bits(type) - 1)}")
                overflows = let(f"and i1 {least}, {let(f'icmp eq {type} {b}, -1')}")
                bad = let(f"or i1 {bad}, {overflows}")
            a, b = let(f"select i1 {bad}, {type} 0, {type} {a}"), let(f"select i1 {bad}, {type} 1, {type} {b}")
        if not op.startswith("floor"):
            return let(f"{op} {type} {a}, {b}")
        remainder = let(f"srem {type} {a}, {b}")
        opposed = let(f"icmp slt {type} {let(f'xor {type} {remainder}, {b}')}, 0")
        rounded_up = let(f"and i1 {opposed}, {let(f'icmp ne {type} {remainder}, 0')}")
        if op == "floormod":
            return let(f"add {type} {remainder}, {let(f'select i1 {rounded_up}, {type} {b}, {type} 0')}")
        return let(f"sub {type} {let(f'sdiv {type} {a}, {b}')}, {let(f'zext i1 {rounded_up} to {type}')}")

    def _call(self, node: Expr, args: list[str]) -> str:
        typed = [f"{arg.type} {value}" for arg, value in zip(node.args, args, strict=True)]
        if node.value == JUMP_WORD:
            return jumps.load_word(self.function, *args)
        if node.value in LIBM:
            name = self.library_prefix + node.value + ("f" if node.type == "float" else "")
            return self.function.call(node.type, name, *typed, attributes="nounwind willreturn memory(none)")
        suffix = f"f{bits(node.type)}" if node.type in FLOATS else node.type
        return self.function.call(node.type, f"llvm.{node.value}.{suffix}", *typed)


class PureValues(Values):
    """For the body of a function that has nothing but its parameters."""

    def outside(self, node: Expr) -> None:
        return None


def opcode(node: Expr) -> str:
    """Of a binary operation, with its predicate or its fast-math flags."""
    if node.op in INVERSE:
        return f"fcmp {node.op[1:]}" if node.args[0].type in FLOATS else f"icmp {node.op}"
    return " ".join([node.op, *sorted(node.flags)])


def as_shift(node: Expr) -> tuple[str, int] | None:
    """The shift or the mask that a division or a remainder comes down to, as an operation and its constant."""
    divisor = node.args[1].value if node.op.startswith("floor") and node.args[1].op == "const" else 0
    if divisor <= 0 or divisor.bit_count() > 1:
        return None
    return ("ashr", divisor.bit_length() - 1) if node.op == "floordiv" else ("and", divisor - 1)


def _like_in_32_bits(operand: Expr, name: str) -> Expr:
    """Stands for an operand. Only a divisor has to keep its value, for the sake of cheaper instructions."""
    type = "i32" if operand.type == "i64" else operand.type
    return const(operand.value, type) if operand.op == "const" and name == "1" else var(name, type)


def _constant(node: Expr) -> str:
    if node.type in FLOATS:
        return f"0x{node.value:016X}"
    return ("false", "true")[node.value] if node.type == "i1" else str(node.value)
