"""Block a factorisation, so that the bulk of its work becomes a matrix product.

    for k: update the rows and columns after k

becomes, for each block of steps: the diagonal block; the rest of its rows; the rest of its columns;
and then all of its steps at once on what remains. A triangular solve, which updates a vector, is
blocked in the same way, and its bulk is a product of a matrix and a vector.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import islpy as isl

from ...scop.affine import dimensions, loop_index
from ...scop.expr import Substitution
from ...scop.model import Scop, Statement, arrays_of
from .schedule import Node, Parallel, Placed, Schedule, Sequential, kernels, loops_of, statements_in, strip_mined

_STEPS = 32
_MOST_STATEMENTS = 6


def block_factorisations(schedule: Schedule) -> Schedule:
    """Block each outermost host loop for which that keeps all the dependences, as LAPACK's right-looking LU does."""
    for node in schedule.nodes:
        if isinstance(node, Sequential) and (statements := _in_scheduled_order(schedule, node)):
            schedule = schedule.replaced_if_legal(node, Sequential(tuple(_kernels(statements)))) or schedule
    return schedule


def _in_scheduled_order(schedule: Schedule, loop: Sequential) -> list[Statement] | None:
    """The statements with their loops interchanged as the schedule has them, if they look like a factorisation."""
    rank = max(kernel.rank for kernel, _ in kernels([loop]))
    if rank not in (1, 2) or _has_own_temporaries(schedule.scop, schedule.nodes, loop):
        return None
    if not (members := schedule.as_sweeps(loop)) or len(members) > _MOST_STATEMENTS:
        return None
    statements = []
    for number, member in enumerate(members):
        statement = member.statement
        step = next((d for d in range(statement.depth) if member.time.is_subset(loops_of(statement, [d]))), None)
        if step is None or statement.depth > rank + 1:
            return None
        order = [step, *(depth for depth in range(statement.depth) if depth != step)]
        statements.append(_interchange(statement, order, (statement.position[0], number, *[0] * (statement.depth - 1))))
    if max(statement.depth for statement in statements) != rank + 1:
        return None
    return statements if all(_writes_ahead(statement, rank) for statement in statements) else None


def _has_own_temporaries(scop: Scop, nodes: Sequence[Node], loop: Sequential) -> bool:
    """Array contraction of those relies on the source's loop order."""
    others = arrays_of(statements_in([node for node in nodes if node is not loop]))
    return any(scop.arrays[name].temporary and name not in others for name in arrays_of(statements_in([loop])))


def _interchange(statement: Statement, order: Sequence[int], position: tuple[int, ...]) -> Statement:
    moved = loops_of(statement, order).set_tuple_name(isl.dim_type.out, statement.name)
    rewritten = statement.rewritten(Substitution({loop_index(old): loop_index(new) for new, old in enumerate(order)}))
    return replace(
        rewritten,
        loops=tuple(statement.loops[depth] for depth in order),
        position=position,
        domain=statement.domain.apply(moved),
        accesses=tuple(replace(a, relation=a.relation.apply_domain(moved), digits=None) for a in rewritten.accesses),
    )


def _cell(statement: Statement) -> isl.Map | None:
    """The element that an instance writes."""
    first, *others = [access.relation for access in statement.stores] or [None]
    return first.reset_tuple_id(isl.dim_type.out) if first and not others and first.is_single_valued() else None


def _where(statement: Statement, constraints: Sequence[str]) -> isl.Map:
    """To the elements whose subscripts each meet their constraint."""
    sides = " and ".join(f"o{axis} {constraint}" for axis, constraint in enumerate(constraints))
    return isl.Map(
        f"{{ {statement.name}[{dimensions(statement.depth)}] -> [{dimensions(len(constraints), 'o')}] : {sides} }}"
    )


def _writes_ahead(statement: Statement, rank: int) -> bool:
    cell = _cell(statement)
    return bool(cell and cell.dim(isl.dim_type.out) == rank and cell.is_subset(_where(statement, [">= i0"] * rank)))


def _kernels(statements: Sequence[Statement]) -> Iterator[Parallel]:
    for beyond in itertools.product((False, True), repeat=max(statement.depth for statement in statements) - 1):
        members = [member for statement in statements if (member := _piece(statement, beyond))]
        # Each statement of the bulk gets a kernel of its own, whose tiles then need no tests.
        for group in ([member] for member in members) if all(beyond) else [members] * bool(members):
            yield Parallel(tuple(group), 0)


def _piece(statement: Statement, beyond: Sequence[bool]) -> Placed | None:
    """The instances whose row and whose column are, or are not, `beyond` the current block."""
    cell, end = _cell(statement), f"{_STEPS}*floor(i0/{_STEPS}) + {_STEPS}"
    assert cell
    domain = cell.intersect(_where(statement, [f"{'>=' if far else '<'} {end}" for far in beyond])).domain()
    if domain.is_empty():
        return None
    piece = statement.restricted(domain, f"{statement.name}_{''.join(f'{far:d}' for far in beyond)}")
    for axis in (axis for axis in reversed(range(len(beyond))) if not beyond[axis]):
        cell = cell.project_out(isl.dim_type.out, axis, 1)
    point = cell.gist_domain(statement.domain).set_tuple_name(isl.dim_type.in_, piece.name)
    return Placed(piece, strip_mined(piece, _STEPS), point)
