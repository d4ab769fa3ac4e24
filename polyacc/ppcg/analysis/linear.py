"""Subscripts as sums of multiples, so that two which differ by a constant can be seen to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ...scop.expr import Expr, postorder, total

Terms = frozenset[tuple[Expr, int]]


@dataclass(frozen=True)
class Linear:
    """`constant`, plus each of the `terms` times its coefficient."""

    terms: Terms
    constant: int

    @staticmethod
    def of(root: Expr) -> Linear:
        forms: dict[Expr, Linear] = {}
        for node in postorder([root], lambda node: bool(_weights(node))):
            if node.op == "const":
                forms[node] = Linear(frozenset(), node.value)
            elif weights := _weights(node):
                forms[node] = _combined([(forms[arg], weight) for arg, weight in zip(node.args, weights, strict=True)])
            else:
                forms[node] = Linear(frozenset({(node, 1)}), 0)
        return forms[root]

    def slope(self, name: Expr) -> int | None:
        """None if the index is also part of another term."""
        hidden = any(term is not name and name.value in term.free for term, _ in self.terms)
        return None if hidden else dict(self.terms).get(name, 0)

    def without(self, names: Sequence[Expr]) -> Expr:
        """The sum of the other terms, in an order that is the same in every process."""
        others = sorted(((term, slope) for term, slope in self.terms if term not in names), key=str)
        return total(term * slope for term, slope in others)


def _weights(node: Expr) -> tuple[int, ...]:
    """What the operands count for, if the node is linear in them."""
    if node.op == "mul" and node.args[1].op == "const":
        return node.args[1].value, 0
    return {"add": (1, 1), "sub": (1, -1)}.get(node.op, ())


def _combined(parts: Sequence[tuple[Linear, int]]) -> Linear:
    slopes: Counter[Expr] = Counter()
    for form, weight in parts:
        slopes.update({term: slope * weight for term, slope in form.terms})
    terms = frozenset((term, slope) for term, slope in slopes.items() if slope)
    return Linear(terms, sum(form.constant * weight for form, weight in parts))
