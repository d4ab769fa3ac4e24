"""Take a `prange` at its word: its iterations are independent, where the model cannot tell."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...scop.affine import loop_index
from ...scop.dependences import dependences, nests
from ...scop.effects import Load, While, walk
from ...scop.model import Access, Scop, Statement, accesses_to, users_of
from ..scheduling.reorder_policy import ReorderPolicy


def take_promises(scop: Scop, policy: ReorderPolicy) -> Scop:
    """Let each `prange` own the arrays that it writes.

        for i in prange(n): out[order[i]] = x[i]   ->   no dependence on `out` between two values of `i`

    What numba reduces is not covered by the promise: a scalar, or an array whose cells are the same in each iteration.
    """
    return replace(scop, statements=tuple(_taken(scop, scop.statements, 0, policy)))


def _taken(
    scop: Scop, statements: Sequence[Statement], depth: int, policy: ReorderPolicy, is_inner: bool = False
) -> list[Statement]:
    """A loop without a name is one of polyacc's own, whose promise holds anywhere."""
    taken: list[Statement] = []
    for nest in nests(statements, depth):
        if nest[0].depth == depth:
            taken += nest
        elif not (loop := nest[0].loops[depth]).is_promised or (is_inner and loop.name):
            taken += _taken(scop, nest, depth + 1, policy, is_inner)
        else:
            names = {access.array for statement in nest for access in statement.stores}
            loop = replace(
                loop, owns=loop.owns | {name for name in names if _is_covered(scop, nest, name, depth, policy)}
            )
            owned = [replace(each, loops=(*each.loops[:depth], loop, *each.loops[depth + 1 :])) for each in nest]
            taken += _taken(scop, owned, depth + 1, policy, is_inner=True)
    return taken


def _is_covered(scop: Scop, nest: Sequence[Statement], name: str, depth: int, policy: ReorderPolicy) -> bool:
    """Exact dependences need no promise, and a histogram is right without one."""
    users = users_of(nest, name)
    if all(access.exact for access in accesses_to(users, name)):
        return False
    for user in users:
        varying = _following(user, loop_index(depth).value)
        stores = (access.effect for access in user.accesses_to(name) if access.writes)
        if any(all(varying.isdisjoint(subscript.free) for subscript in store.subscripts) for store in stores):
            return False
    carried = (d for d in dependences(scop, users) if d.first.array == name and d.level == depth)
    return not all(policy.relaxes(each, depth) and _combines(each.first) for each in carried)


def _combines(access: Access) -> bool:
    """Whether it belongs to a reduction that looks at the old value, unlike "the last write wins"."""
    return bool(access.reduction and isinstance(access.reduction.replaces[0], Load))


def _following(statement: Statement, name: str) -> set[str]:
    """The name of an index, and those of the vars whose values follow from it."""
    sources: list[tuple[str, frozenset[str]]] = []
    for effect in walk(statement.body):
        if isinstance(effect, Load):
            sources += ((effect.result.value, subscript.free) for subscript in effect.subscripts)
        elif isinstance(effect, While):
            sources += ((end.value, c.initial.free | c.next.free) for c in effect.carried for end in (c.var, c.final))
    names = {name}
    while more := {result for result, used in sources if not names.isdisjoint(used)} - names:
        names |= more
    return names
