"""Propositional reasoning about conditions. A comparison is an atom, and only its own negation is related to it."""

from collections.abc import Iterable

from .expr import FALSE, TRUE, Expr, Substitution, postorder

_MOST_ATOMS = 10
_CONNECTIVES = ("and", "or", "not", "select")


def assuming(conditions: Iterable[Expr]) -> Substitution:
    """Simplifies an expression for where all the conditions hold."""
    return Substitution({term: value for each in conditions for term, value in ((each, TRUE), (~each, FALSE))})


def is_impossible(condition: Expr, atoms: int = _MOST_ATOMS) -> bool:
    """By Shannon expansion. False also if that takes more than so many `atoms`."""
    if condition.op == "const" or not atoms:
        return condition is FALSE
    nodes = postorder([condition], lambda node: node.op in _CONNECTIVES)
    atom = next(node for node in nodes if node.op not in (*_CONNECTIVES, "const"))
    return all(is_impossible(assuming([each])(condition), atoms - 1) for each in (atom, ~atom))
