"""Unimodular changes of a statement's loop indices: interchange, reversal and shifts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..affine import Affine, loop_index
from ..expr import ZERO, Expr, Substitution
from ..model import Scop, Statement
from ..polynomials import Polynomial


def slope(value: Expr, index: Expr) -> int | None:
    """The coefficient of the index, or None if that is also part of another term."""
    terms = Polynomial.of(value).terms
    is_hidden = any(index.value in factor.free for term in terms if term != (index,) for factor in term)
    return None if is_hidden else terms.get((index,), 0)


def solved(subscript: Expr, index: Expr, value: Expr) -> Expr:
    """What the index is where the subscript has that value. Its slope is 1 or -1."""
    rest = Substitution({index: ZERO})(subscript)
    return value - rest if slope(subscript, index) == 1 else rest - value


class Cancelling(Substitution):
    """`(k + 1) + (j - (k + 1))` becomes `j`, so that it is seen not to vary with `k`."""

    def rewrite(self, node: Expr) -> Expr:
        if node.op not in ("add", "sub") or node.type != "i64" or not node.free:
            return node
        plain = Polynomial.of(node).value
        return plain if plain.free < node.free or plain.op == "index" else node


def reindexed(scop: Scop, statement: Statement, old: Sequence[Expr]) -> Statement:
    """In new indices, of which `old` has each of the present ones as an affine function.

    The caller sees to the order of the instances, and to the loops and the position of the result.
    """
    affine, name = Affine(parameters=scop.parameters, closed=True), statement.name
    assert all(map(affine.value, old))
    back = affine.map(name, statement.depth, name, old, "")
    changed = statement.rewritten(Cancelling({loop_index(depth): value for depth, value in enumerate(old)}))
    accesses = (
        replace(each, relation=back.apply_range(each.relation), digits=each.digits and back.apply_range(each.digits))
        for each in changed.accesses
    )
    return replace(changed, domain=statement.domain.apply(back.reverse()), accesses=tuple(accesses))
