"""Recognise the reductions that tensor cores can do: sums of products of a row's and a column's operands."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from ....scop.effects import Load
from ....scop.expr import BYTES, FLOATS, Expr, const, make, postorder
from ....scop.names import HostIndex
from ....scop.narrow import FLOAT16, NARROW_FLOATS
from ....scop.reductions import Reduction
from ...analysis.nesting import Instance
from ...analysis.operands import Operand, OperandFinder
from ...plan.tensor_cores import Instruction, times
from ...scheduling.schedule import Parallel

_FLOAT_RESIZES = ("fpext", "fptrunc")
_WIDENING = ("fpext",)
_EXTENSIONS = ("sext", "zext")


@dataclass(frozen=True)
class Product:
    """`scale * left * right`, which are the same for all points, for a row of them and for a column."""

    reduction: Reduction
    scale: Expr
    left: Operand
    right: Operand
    signed: tuple[bool, bool] = (True, True)
    outer: Expr | None = None
    """A factor that goes on the whole sum, because it would round an operand."""


class ProductFinder(OperandFinder):
    def __init__(self, kernel: Parallel, instance: Instance, names: Sequence[str]) -> None:
        """`names` are those of x, y and the loop's index."""
        super().__init__(kernel, instance)
        self._x, self._y, self._k = names

    def products(self, instruction: Instruction) -> list[Product] | None:
        """All the terms of all its reductions, if each is a product that suits the instruction."""
        products, format = [], instruction.format
        for reduction in self.instance.reductions.values():
            update = reduction.updates[0]
            if reduction.op != ("add" if format == "int8" else "fadd") or update.guard:
                return None
            # The result is cut down to the cell's type anyway.
            value = update.value.args[0] if update.value.op in ("trunc", "fptrunc") else update.value
            for sign, term in _terms(value, 1, through_casts=format not in ("f64", "int8")):
                if format == "int8":
                    product = self._of_bytes(reduction, term) if sign > 0 else None
                elif instruction.is_exact:
                    product = self._of_narrow_floats(reduction, term, sign, instruction)
                else:
                    product = self._of_floats(reduction, term, sign, "double" if format == "f64" else "float")
                if not product:
                    return None
                products.append(product)
        factors = {(product.reduction, product.outer) for product in products}
        return products if len(factors) == len({reduction for reduction, _ in factors}) else None

    def _sides(self, factors: Sequence[Expr]) -> tuple[Operand | None, Operand | None]:
        right = [factor for factor in factors if self._x in self.behind(factor.free)]
        left = [factor for factor in factors if factor not in right]
        return self._operand(left, self._y, self._x), self._operand(right, self._x, self._y)

    def _operand(self, factors: Sequence[Expr], own: str, other: str) -> Operand | None:
        operand = self.operand(reduce(times, factors)) if factors else None
        return operand if operand and {own, self._k} <= operand.indices and other not in operand.indices else None

    def _of_floats(self, reduction: Reduction, term: Expr, sign: int, type: str) -> Product | None:
        if type == "double" != term.type:
            return None
        factors = [converted(factor, type) for factor in _factors(term, _FLOAT_RESIZES if type == "float" else ())]
        fixed = [factor for factor in factors if factor.varies_only_with(HostIndex)]
        left, right = self._sides([factor for factor in factors if factor not in fixed])
        if not left or not right or (type == "float" and not all(map(_is_single, (left, right)))):
            return None
        return Product(reduction, reduce(times, fixed, const(sign, type)), left, right)

    def _of_narrow_floats(
        self, reduction: Reduction, term: Expr, sign: int, instruction: Instruction
    ) -> Product | None:
        """Each operand keeps its value, and the sum has the precision of its cell."""
        if reduction.updates[0].value.type != instruction.sum_type:
            return None
        factors = list(_factors(term, _WIDENING))
        fixed = [converted(factor, term.type) for factor in factors if factor.varies_only_with(HostIndex)]
        narrow = [factor for factor in factors if not factor.varies_only_with(HostIndex)]
        if len(narrow) != 2 or not all(each.op == "widen" and _takes(instruction, each.value) for each in narrow):
            return None
        stored = instruction.stored
        left, right = self._sides(
            [stored.shorten(f) if stored else converted(f, instruction.factor_type) for f in narrow]
        )
        if not left or not right:
            return None
        outer = reduce(times, fixed, const(sign, term.type)) if fixed or sign < 0 else None
        return Product(reduction, const(1, instruction.factor_type), left, right, outer=outer)

    def _of_bytes(self, reduction: Reduction, term: Expr) -> Product | None:
        if term.op != "mul" or not (first := _byte(term.args[0])) or not (second := _byte(term.args[1])):
            return None
        left, right = self._sides([first[0], second[0]])
        signed = dict((first, second))
        if not left or not right:
            return None
        return Product(reduction, const(1, "i8"), left, right, (signed[left.value], signed[right.value]))


def converted(value: Expr, type: str) -> Expr:
    """A float in another width, or a signed integer."""
    narrower, wider = _FLOAT_RESIZES[::-1] if type in FLOATS else ("trunc", "sext")
    return make(narrower if BYTES[type] < BYTES[value.type] else wider, type, value)


def _takes(instruction: Instruction, format: str) -> bool:
    """tf32 holds every narrow float. A product of bfloat16 may overflow in float32, which one in float64 would miss."""
    return instruction.format == "tf32" or (instruction.stored or FLOAT16).holds(NARROW_FLOATS[format])


def _is_single(operand: Operand) -> bool:
    """Whether it comes from float32 or narrower floats, and from no float64 array."""
    types = {effect.result.type for effect in operand.loads if isinstance(effect, Load)}
    is_widened = any(node.op == "widen" for node in postorder([operand.value]))
    return ("float" in types or is_widened) and "double" not in types


def _terms(node: Expr, sign: int, through_casts: bool) -> Iterator[tuple[int, Expr]]:
    """Sums that are not a product's are split. The zero that stands for the running value is left out."""
    if node.op in ("add", "sub", "fadd", "fsub"):
        yield from _terms(node.args[0], sign, through_casts)
        yield from _terms(node.args[1], sign if node.op.endswith("add") else -sign, through_casts)
    elif node.op in _FLOAT_RESIZES and (through_casts or node.args[0].op == "const"):
        yield from _terms(node.args[0], sign, through_casts)
    elif node is not const(-0.0, node.type) or sign < 0:
        yield sign, node


def _factors(node: Expr, casts: Collection[str]) -> Iterator[Expr]:
    if node.op == "fmul" or node.op in casts:
        for arg in node.args:
            yield from _factors(arg, casts)
    else:
        yield node


def _byte(node: Expr) -> tuple[Expr, bool] | None:
    """The 8-bit integer whose value `node` has, and whether it is signed."""
    extensions = []
    while node.op in _EXTENSIONS and node.type != "i8":
        extensions.append(node.op)
        node = node.args[0]
    if node.type != "i8" or not extensions or (extensions[-1] == "sext" and "zext" in extensions):
        return None
    return node, extensions[-1] == "sext"
