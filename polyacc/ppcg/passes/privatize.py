"""Array privatisation with last-value copy-out: each iteration gets its own copy of a scratch array."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import islpy as isl

from ...scop.affine import loop_index
from ...scop.dependences import Dependence, dependences, union, unwritten_reads
from ...scop.effects import Load, Store, may_trap
from ...scop.expr import var
from ...scop.model import Access, Array, Loop, Scop, Statement, accesses_to, arrays_of, users_of
from ..scheduling.reorder_policy import ReorderPolicy
from ..scheduling.schedule import loops_of

_LAST = 1 << 30
"""A position after all the statements of a loop body."""


def privatize(scop: Scop, policy: ReorderPolicy) -> Scop:
    """Expand the arrays that every iteration of a loop writes before it reads, if that frees the loop.

    for i: s[:] = f(i); use(s)   ->   for i: t[i, :] = f(i); use(t[i]); if i is last: s[:] = t[i, :]
    """
    for position in dict.fromkeys(statement.position[0] for statement in scop.statements):
        nest = [statement for statement in scop.statements if statement.position[0] == position]
        written = dict.fromkeys(a.array for statement in nest for a in statement.stores)
        scopes = {name: scope for name in written if (scope := _scope(scop, nest, name))}
        found = dependences(scop, nest) if scopes else []
        for name, scope in scopes.items():
            users = users_of(nest, name)
            if any(_frees(name, scopes, users[0], found, depth, policy) for depth in range(scope)):
                scop = _expand(scop, position, name, scope)
    return scop


def _outlives(scop: Scop, name: str, users: Sequence[Statement]) -> bool:
    """Whether anything after `users` may see the array, so that the last values have to be stored back."""
    later = [statement for statement in scop.statements if statement.position[0] > users[0].position[0]]
    return not scop.arrays[name].temporary or bool(users_of(later, name))


def _writes(users: Sequence[Statement], name: str, scope: int, exact: bool) -> list[isl.Map]:
    """From elements to the iterations that surely write them, or else to those that may."""
    return [
        access.relation.reverse().apply_range(loops_of(user, range(scope)))
        for user in users
        for access in user.stores
        if access.array == name and access.exact == exact
    ]


def _has_last_writers(scop: Scop, users: Sequence[Statement], name: str, scope: int) -> bool:
    """Whether an iteration surely writes all that it may write, as after `window[:] = 0`."""
    if users[0].until:
        return False  # the data says which iteration is the last
    sure, possible = (_writes(users, name, scope, exact) for exact in (True, False))
    return all(sure and each.intersect_domain(scop.elements(name)).is_subset(union(sure)) for each in possible)


def _scope(scop: Scop, nest: Sequence[Statement], name: str) -> int:
    """The most loops to whose iterations the array could be private, or 0."""
    array, users = scop.arrays[name], users_of(nest, name)
    accesses = accesses_to(users, name)
    if array.scope or not array.extents or len(users) < 2 or all(access.writes for access in accesses):
        return 0
    mentioned = [{i for subscript in a.effect.subscripts for i in subscript.free} for a in accesses if a.writes]
    for scope in range(min(users[0].shared_loops(user) for user in users), 0, -1):
        reused = any(loop_index(depth).value not in indices for indices in mentioned for depth in range(scope))
        exposed = (reads.intersect_range(scop.elements(name)) for reads in unwritten_reads(users, name, scope))
        if reused and all(reads.is_empty() for reads in exposed):
            return scope if not _outlives(scop, name, users) or _has_last_writers(scop, users, name, scope) else 0
    return 0


def _frees(
    name: str, scopes: dict[str, int], user: Statement, found: list[Dependence], depth: int, policy: ReorderPolicy
) -> bool:
    """Whether the loop at `depth` carries a dependence on `name`, and none that privatisation leaves."""
    carried = [d for d in found if d.level == depth and d.is_carried and d.source.shared_loops(user) > depth]
    arrays = {d.first.array for d in carried if not policy.relaxes(d, depth)}
    return name in arrays and all(scopes.get(array, 0) > depth for array in arrays)


def _expand(scop: Scop, position: int, name: str, scope: int) -> Scop:
    array, copy = scop.arrays[name], f"{name}_private{position}"
    users = users_of([statement for statement in scop.statements if statement.position[0] == position], name)
    statements = [_redirect(s, name, copy, scope) if s in users else s for s in scop.statements]
    if _outlives(scop, name, users):
        statements.append(_copy_back(scop, users, name, copy, scope))
    elif all(access.writes for access in accesses_to(statements, name)):  # such as the zeros that it was made with
        statements = [s for s in statements if {a.array for a in s.stores} != {name} or may_trap(s.body)]
    arrays = {**scop.arrays, copy: Array(array.name, array.type, array.extents, scope)}
    statements.sort(key=lambda statement: statement.position)
    used = arrays_of(statements)
    return replace(scop, arrays={k: v for k, v in arrays.items() if k in used}, statements=tuple(statements))


def _redirect(statement: Statement, name: str, copy: str, scope: int) -> Statement:
    outer = tuple(map(loop_index, range(scope)))

    def move(effect: Load | Store) -> Load | Store:
        return replace(effect, array=copy, subscripts=outer + effect.subscripts) if effect.array == name else effect

    def relation(access: Access) -> isl.Map:
        cells = loops_of(statement, range(scope)).flat_range_product(access.relation)
        return cells.set_tuple_name(isl.dim_type.out, copy)

    return statement.redirected(move, relation)


def _copy_back(scop: Scop, users: Sequence[Statement], name: str, copy: str, scope: int) -> Statement:
    """The statement that stores each element in the last iteration that writes it."""
    rank, label = len(scop.arrays[name].extents), f"S_{copy}"
    writers = union(_writes(users, name, scope, exact=True))
    domain = writers.lexmax().reverse().wrap().flatten().set_tuple_name(label).coalesce()
    indices, line = tuple(map(loop_index, range(scope + rank))), users[-1].line
    load = Load((), line, copy, indices, var(f"kept.{copy}", scop.arrays[name].type))
    loops = users[0].loops[:scope] + (Loop("", line),) * rank
    position = (*users[0].position[:scope], _LAST + len(scop.arrays), *[0] * rank)
    return Statement.copying(domain, loops, position, load, name, rank)
