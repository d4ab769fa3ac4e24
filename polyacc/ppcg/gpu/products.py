"""Recognise the statements that tensor cores can do: a cell plus products of a row's and a column's operands."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from ...scop.effects import Load, Store
from ...scop.expr import Expr, const, make
from ..nesting import Instance
from ..operands import Operand


@dataclass(frozen=True)
class Product:
    """`left * right`, where the first is the same for a row of points and the second for a column."""

    left: Expr
    right: Expr


def as_products(instance: Instance, operands: Sequence[Operand], x: str) -> list[Product] | None:
    """The terms of `cell += a * b + ...` in doubles, if the statement is that and no more."""
    others = [effect for effect in instance.body if not isinstance(effect, Load)]
    if len(instance.reductions) != 1 or len(others) != 1 or not isinstance(others[0], Store):
        return None
    (reduction,) = instance.reductions.values()
    if reduction.op != "fadd" or others[0].guard or others[0].value.type != "double":
        return None
    sides = {operand.value: x in operand.indices for operand in operands}
    products = []
    for sign, term in _terms(reduction.updates[0].value, 1, sides):
        factors = list(_factors(term, sides))
        left = [factor for factor in factors if not sides.get(factor)]
        right = [factor for factor in factors if sides.get(factor)]
        if not right or not any(factor in sides for factor in left):
            return None
        if any(name[0] != "h" for factor in left if factor not in sides for name in factor.free):
            return None
        products.append(Product(_product([const(sign, "double"), *left]), _product(right)))
    return products


def _terms(node: Expr, sign: int, leaves: dict[Expr, bool]) -> Iterator[tuple[int, Expr]]:
    if node.op in ("fadd", "fsub") and node not in leaves:
        yield from _terms(node.args[0], sign, leaves)
        yield from _terms(node.args[1], sign if node.op == "fadd" else -sign, leaves)
    elif node is not const(-0.0, "double"):
        yield sign, node


def _factors(node: Expr, leaves: dict[Expr, bool]) -> Iterator[Expr]:
    if node.op == "fmul" and node not in leaves:
        for arg in node.args:
            yield from _factors(arg, leaves)
    else:
        yield node


def _product(factors: Sequence[Expr]) -> Expr:
    return reduce(lambda a, b: make("fmul", "double", a, b), factors)
