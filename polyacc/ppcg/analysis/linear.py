"""Linear forms of expressions, in which like terms cancel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from ...scop.expr import ONE, ZERO, Expr, postorder, total

Form = dict[Expr, Expr]
"""A sum of terms that vary, each with its fixed coefficient. The term of the constant is `ONE`."""


def linear_form(root: Expr, varies: Callable[[Expr], bool]) -> Form:
    def is_linear(node: Expr) -> bool:
        is_scaling = node.op == "mul" and not all(map(varies, node.args))
        return varies(node) and (node.op in ("add", "sub") or is_scaling)

    forms: dict[Expr, Form] = {}
    for node in postorder([root], is_linear):
        if not is_linear(node):
            forms[node] = {node: ONE} if varies(node) else {ONE: node}
        elif node.op == "mul":
            factor, other = sorted(node.args, key=varies)
            forms[node] = {term: weight * factor for term, weight in forms[other].items()}
        else:
            left, right = (forms[arg] for arg in node.args)
            combine = Expr.__add__ if node.op == "add" else Expr.__sub__
            forms[node] = left | {term: combine(left.get(term, ZERO), weight) for term, weight in right.items()}
    return {term: weight for term, weight in forms[root].items() if weight is not ZERO}


@dataclass(frozen=True)
class Linear:
    """`constant`, plus each of the `terms` times its constant coefficient."""

    terms: frozenset[tuple[Expr, int]]
    constant: int

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(root: Expr) -> Linear:
        form = linear_form(root, lambda node: node.op != "const")
        constant = form.pop(ONE, ZERO).value
        return Linear(frozenset((term, weight.value) for term, weight in form.items()), constant)

    def slope(self, name: Expr) -> int | None:
        """None if the index is also part of another term."""
        hidden = any(term is not name and name.value in term.free for term, _ in self.terms)
        return None if hidden else dict(self.terms).get(name, 0)

    def without(self, names: Sequence[Expr]) -> Expr:
        """The sum of the other terms, in an order that is the same in every process."""
        others = sorted(((term, slope) for term, slope in self.terms if term not in names), key=str)
        return total(term * slope for term, slope in others)
