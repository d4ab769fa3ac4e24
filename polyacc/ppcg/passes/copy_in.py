"""Copy-in, which removes anti-dependences: a nest reads from a copy what it only overwrites afterwards."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import islpy as isl

from ...scop.affine import loop_index
from ...scop.dependences import dependences, nests, precedes, union
from ...scop.effects import Load
from ...scop.expr import var
from ...scop.model import Access, Array, Loop, Scop, Statement

_LEAST_DEPTH = 3


def copy_in(scop: Scop) -> Scop:
    """Copy an array before a nest whose sums read old elements again and again, if that frees one of its loops.

    for i: for k > i: B[i] += A[k, i] * B[k]   ->   old = B.copy(); for i: for k > i: B[i] += A[k, i] * old[k]
    """
    for nest in reversed(list(nests(scop.statements))):
        reads = [access for s in nest for access in s.accesses if _rereads_old_values(scop, nest, s, access)]
        if not reads:
            continue
        copies = {read.array: f"{read.array}_before{nest[0].position[0]}" for read in reads}
        redirected = [_redirect(statement, reads, copies) for statement in nest]
        if _carriers(scop, redirected) < _carriers(scop, nest):
            scop = _with_copies(scop, redirected, reads, copies)
    return scop


def _rereads_old_values(scop: Scop, nest: Sequence[Statement], statement: Statement, read: Access) -> bool:
    array = scop.arrays[read.array]
    if read.writes or read.reduction or not read.exact or read.effect not in statement.body or array.scope:
        return False
    if not statement.reductions or statement.depth < _LEAST_DEPTH or not array.extents or read.relation.is_injective():
        return False
    writes = [(s, access) for s in nest for access in s.accesses if access.writes and access.array == read.array]
    same = [(writer, write.relation.apply_range(read.relation.reverse())) for writer, write in writes]
    earlier = (pairs.intersect(order) for writer, pairs in same for _, order in precedes(writer, statement))
    # A store earlier in the same instance is no dependence.
    before = statement.body[: statement.body.index(read.effect)]
    own = any(write.effect in before or write.effect not in s.body for s, write in writes if s is statement)
    return bool(writes) and not own and all(pairs.is_empty() for pairs in earlier)


def _carriers(scop: Scop, nest: Sequence[Statement]) -> set[int]:
    return {dependence.level for dependence in dependences(scop, nest) if dependence.is_carried}


def _redirect(statement: Statement, reads: Collection[Access], copies: dict[str, str]) -> Statement:
    loads = {read.effect for read in reads}
    return statement.redirected(
        lambda effect: replace(effect, array=copies[effect.array]) if effect in loads else effect,
        lambda access: access.relation.set_tuple_name(isl.dim_type.out, copies[access.array]),
    )


def _with_copies(scop: Scop, nest: Sequence[Statement], reads: Sequence[Access], copies: dict[str, str]) -> Scop:
    """`nest` reads from the copies already. Each copy is a nest of its own, for which the later nests make room."""
    first, arrays = nest[0].position[0], dict(scop.arrays)
    statements = [statement for statement in scop.statements if statement.position[0] < first]
    for number, (name, copy) in enumerate(copies.items()):
        arrays[copy] = Array(arrays[name].name, arrays[name].type, arrays[name].extents)
        needed = union(read.relation.range() for read in reads if read.array == name).intersect(scop.elements(name))
        statements.append(_copying(needed.coalesce(), arrays[name], copy, first + number, nest[0].line))
    later = (*nest, *(statement for statement in scop.statements if statement.position[0] > first))
    statements += (replace(s, position=(s.position[0] + len(copies), *s.position[1:])) for s in later)
    return replace(scop, arrays=arrays, statements=tuple(statements))


def _copying(elements: isl.Set, array: Array, copy: str, position: int, line: int) -> Statement:
    rank = len(array.extents)
    old = var(f"old.{copy}", array.type)
    load = Load((), line, elements.get_tuple_name(), tuple(map(loop_index, range(rank))), old)
    loops, place = (Loop("", line),) * rank, (position, *[0] * rank)
    return Statement.copying(elements.set_tuple_name(f"S_{copy}"), loops, place, load, copy, rank)
