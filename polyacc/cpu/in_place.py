"""Scalar-to-array mapping, as in Polly's DeLICM: keep a running value in the element that will receive it.

    w = A[i, j]; for k: w -= A[i, k] * A[k, j]; A[i, j] = w / A[j, j]   ->   for k: A[i, j] -= ...; A[i, j] /= A[j, j]

A factorisation is only parallel with its loops turned round, and `w` would then take as much memory as the matrix.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import islpy as isl

from ..ppcg.scheduling.schedule import loops_of
from ..scop.dependences import union
from ..scop.effects import Load, Store, accesses
from ..scop.model import Access, Scop, Statement, users_of
from ..scop.names import SourceIndex


def accumulate_in_place(scop: Scop) -> Scop:
    for name, array in scop.arrays.items():
        users = users_of(scop.statements, name)
        if array.temporary and array.scope > 1 and not array.extents and users and (home := _home(scop, name, users)):
            moved = {user: _moved(user, name, home, array.scope) for user in users}
            scop = replace(scop, statements=tuple(moved.get(each, each) for each in scop.statements))
    return scop


def _home(scop: Scop, name: str, users: Sequence[Statement]) -> Access | None:
    """The store that ends each life of the scalar, if nothing looks at its element during that life."""
    scalar, first, last = scop.arrays[name], users[0], users[-1]
    stores = last.stores
    if len(stores) != 1 or not first.depth == last.depth == scalar.scope or not all(map(_is_straight, users)):
        return None
    (store,), effect = stores, stores[0].effect
    array = scop.arrays[store.array]
    is_sure = store.exact and not (effect.guard or effect.in_bounds or store.digits)
    if first is last or not array.buffer or array.type != scalar.type or not is_sure:
        return None
    if not all(subscript.varies_only_with(SourceIndex) for subscript in effect.subscripts):
        return None
    during = scop.statements[scop.statements.index(first) : scop.statements.index(last) + 1]
    if not any(s.depth > scalar.scope and a.array == store.array for s in during for a in s.accesses):
        return None  # the scalar can stay in a register
    lives = union(user.domain.apply(_iteration(user, last)) for user in users)
    if not lives.is_subset(store.relation.domain()) or first.shared_loops(last) < scalar.scope:
        return None
    if any(a.reduction and len(a.reduction.updates) > 1 for user in users for a in user.accesses):
        return None
    for statement in during:
        home = _iteration(statement, last).apply_range(store.relation)
        for access in _while_alive(statement, name) if statement is first else statement.accesses:
            if access.array == store.array and access is not store and not access.relation.intersect(home).is_empty():
                return None
    return store if last.body[-1] is effect else None


def _is_straight(statement: Statement) -> bool:
    return list(accesses(statement.body)) == [effect for effect in statement.body if isinstance(effect, Load | Store)]


def _while_alive(statement: Statement, name: str) -> Sequence[Access]:
    """The accesses from the first that is to the scalar."""
    return statement.accesses[[access.array for access in statement.accesses].index(name) :]


def _iteration(statement: Statement, last: Statement) -> isl.Map:
    """From instances to that of `last` in the same iteration of its loops."""
    return loops_of(statement, range(last.depth)).set_tuple_name(isl.dim_type.out, last.name)


def _moved(statement: Statement, name: str, home: Access, scope: int) -> Statement:
    def move(effect: Load | Store) -> Load | Store:
        return replace(effect, array=home.array, subscripts=home.effect.subscripts) if effect.array == name else effect

    owner = home.relation.get_tuple_name(isl.dim_type.in_)
    cell = loops_of(statement, range(scope)).set_tuple_name(isl.dim_type.out, owner).apply_range(home.relation)
    return statement.redirected(move, lambda access: cell.intersect_domain(access.relation.domain()))
