"""Expressions as LLVM's vector instructions. What is the same in all lanes stays scalar."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ..codegen.conversions import CONVERSIONS, convert
from ..codegen.values import Values, as_shift, opcode
from ..scop.expr import BYTES, FLOATS, INVERSE, TRUE, Expr, Substitution, bits, const, make, postorder, var
from ..scop.functions import BITWISE, EXACT
from ..scop.narrow import NARROW_CONVERSIONS
from .vector_math import is_approximate, written_out
from .vectorize import LANE

_PLAIN = ("add", "sub", "mul", "and", "or", "xor", "fadd", "fsub", "fmul", "fdiv")


class Lanes:
    def __init__(self, scalars: Values, width: int) -> None:
        """`scalars` writes the code around the loop."""
        self.scalars, self.function, self.width = scalars, scalars.function, width
        self.known: dict[Expr, str] = {LANE: self._listed("i64", range(width))}
        self.varying = {LANE.value}

    def type(self, element: str) -> str:
        return f"<{self.width} x {element}>"

    def suffix(self, element: str) -> str:
        return f"v{self.width}" + (f"f{bits(element)}" if element in FLOATS else element)

    def varies(self, node: Expr) -> bool:
        return not self.varying.isdisjoint(node.free)

    def define(self, name: Expr, vector: str | None) -> None:
        """Give `name` a new value, or with None note that it now has one for all lanes."""
        self.known = {node: known for node, known in self.known.items() if name.value not in node.free}
        self.varying.discard(name.value)
        if vector:
            self.known[name] = vector
            self.varying.add(name.value)

    @contextmanager
    def scope(self) -> Iterator[None]:
        known, varying = dict(self.known), set(self.varying)
        with self.scalars.scope():
            yield
        self.known, self.varying = known, varying

    def typed(self, root: Expr) -> str:
        return f"{self.type(root.type)} {self.value(root)}"

    def value(self, root: Expr) -> str:
        known = self.known
        for node in postorder([root], lambda node: node not in known and self.varies(node)):
            if node not in known:
                known[node] = self._compute(node) if self.varies(node) else self._broadcast(node)
        return known[root]

    def shuffled(self, element: str, vector: str, order: Iterable[int]) -> str:
        type, mask = self.type(element), f"{self.type('i32')} {self._listed('i32', order)}"
        return self.function.let(f"shufflevector {type} {vector}, {type} poison, {mask}")

    def joined(self, element: str, values: Iterable[str]) -> str:
        vector = "poison"
        for lane, value in enumerate(values):
            vector = self.function.let(f"insertelement {self.type(element)} {vector}, {element} {value}, i32 {lane}")
        return vector

    def element(self, element: str, vector: str, lane: int) -> str:
        return self.function.let(f"extractelement {self.type(element)} {vector}, i32 {lane}")

    def count(self, mask: str, predicate: str, lanes: int) -> str:
        """Compare the bits of a mask with `lanes`."""
        number = self.function.let(f"bitcast {self.type('i1')} {mask} to i{self.width}")
        return self.function.let(f"icmp {predicate} i{self.width} {number}, {lanes}")

    def opaque(self, element: str, vector: str) -> str:
        """The same value, but LLVM no longer sees how it came about."""
        real = {4: "float", 8: "double"}.get(BYTES[element])
        if not real:
            return vector
        type = self.type(real)
        given = self.function.let(f"bitcast {self.type(element)} {vector} to {type}")
        fenced = self.function.call(type, f"llvm.arithmetic.fence.{self.suffix(real)}", f"{type} {given}")
        return self.function.let(f"bitcast {type} {fenced} to {self.type(element)}")

    @staticmethod
    def _listed(element: str, values: Iterable[int]) -> str:
        return "<" + ", ".join(f"{element} {value}" for value in values) + ">"

    def _broadcast(self, node: Expr) -> str:
        return self.shuffled(node.type, self.joined(node.type, [self.scalars.value(node)]), [0] * self.width)

    def _compute(self, node: Expr) -> str:
        let, op, type = self.function.let, node.op, self.type(node.type)
        typed, last = [self.typed(arg) for arg in node.args], self.known[node.args[-1]]
        if op in _PLAIN or op in INVERSE:
            return let(f"{opcode(node)} {typed[0]}, {last}")
        if op in CONVERSIONS:
            return convert(node, typed[0], type, self.function, self.value)
        if op in NARROW_CONVERSIONS:
            return self.scalars.convert_narrow(node, last, self.value, self.width)
        if op in ("select", "fneg"):
            return let(f"{op} {', '.join(typed)}")
        if op == "not":
            return let(f"xor {typed[0]}, {self.value(TRUE)}")
        if op in ("shl", "lshr", "ashr"):  # the host's shifts ignore the high bits of the count
            count = node.args[1] & const(max(bits(node.type), 2) - 1, node.type)
            return let(f"{op} {typed[0]}, {self.value(count)}")
        if shift := as_shift(node):
            return self.value(make(shift[0], node.type, node.args[0], const(shift[1], node.type)))
        if op == "call" and node.value in EXACT | BITWISE:
            return self.function.call(type, f"llvm.{node.value}.{self.suffix(node.type)}", *typed)
        if is_approximate(node):
            return self.value(written_out(node))
        return self.joined(node.type, [self._in_one_lane(node, lane) for lane in range(self.width)])

    def _in_one_lane(self, node: Expr, lane: int) -> str:
        names = {arg: var(f"lane.{k}", arg.type) for k, arg in enumerate(node.args) if self.varies(arg)}
        with self.scalars.scope():
            for arg, name in names.items():
                self.scalars.bind(name, self.element(arg.type, self.known[arg], lane))
            return self.scalars.value(Substitution(names)(node))
