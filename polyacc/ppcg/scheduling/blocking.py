"""Block a factorisation, so that the bulk of its work becomes a matrix product.

    for k: update the rows and columns after k

becomes, for each block of steps: the diagonal block; the rest of its rows; the rest of its columns;
and then all of its steps at once on what remains. A triangular solve, which updates a vector, is
blocked in the same way, and its bulk is a product of a matrix and a vector.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import islpy as isl

from ...scop.affine import Affine, dimensions, loop_index
from ...scop.expr import Expr
from ...scop.model import Scop, Statement, arrays_of
from ...scop.normal.reindexing import reindexed, slope, solved
from .declining import attempt, check, named
from .schedule import (
    Parallel,
    Placed,
    Schedule,
    Sequential,
    kernels,
    loops_of,
    members_in,
    strip_mined,
    varies_in_shape,
)

_STEPS = 32
_MOST_STATEMENTS = 6
_STEP = loop_index(0)


@dataclass(frozen=True)
class _Sweep:
    """A statement whose loops are the steps, and then subscripts of the matrix."""

    statement: Statement
    cell: isl.Map
    """To the element that an instance works on."""
    due: isl.Map
    """To the steps whose pivots have the row and the column of that element."""


def block_factorisations(schedule: Schedule) -> Schedule:
    """Block each outermost host loop for which that keeps all the dependences, as LAPACK's right-looking LU does."""
    for node in (each for each in schedule.nodes if isinstance(each, Sequential)):
        bulk = max(members_in([node]), key=lambda member: member.statement.depth)
        if bulk.statement.depth in (2, 3) and (step := _step_of(bulk)) is not None:
            is_near_miss = partial(_is_elimination, bulk.statement, step)
            with attempt(bulk.statement.loops[step], "blocked into matrix products", is_near_miss):
                schedule = _blocked(schedule, node, bulk.statement.depth - 1)
    return schedule


def _step_of(member: Placed) -> int | None:
    """The loop of the source that the outermost host loop is."""
    statement, time = member.statement, member.time
    time = time.project_out(isl.dim_type.out, 1, time.dim(isl.dim_type.out) - 1)
    return next((depth for depth in range(statement.depth) if time.is_subset(loops_of(statement, [depth]))), None)


def _is_elimination(statement: Statement, step: int) -> bool:
    """Whether each step takes a product of a column and a row from what is left of a matrix."""
    others = [loop_index(depth).value for depth in range(statement.depth) if depth != step]
    indices = [{name for each in access.effect.subscripts for name in each.free} for access in statement.accesses]
    has_factors = all(any(name not in used and loop_index(step).value in used for used in indices) for name in others)
    is_update = any(each.op == "fadd" for each in statement.reductions)
    return len(others) == 2 and has_factors and is_update and varies_in_shape(statement, step)


def _blocked(schedule: Schedule, loop: Sequential, rank: int) -> Schedule:
    scop = schedule.scop
    members = check(
        schedule.as_sweeps(loop),
        "a step searches, sums or exchanges elements, as pivoting does, besides updating each once",
    )
    check(len(members) <= _MOST_STATEMENTS, f"a step has more than {_MOST_STATEMENTS} statements")
    check(max(kernel.rank for kernel, _ in kernels([loop])) == rank, "its inner loops are not all parallel")
    statements = [_steps_first(scop, member, number) for number, member in enumerate(members)]
    matrices = {store.array for statement in statements if statement.depth > rank for store in statement.stores}
    pivot = _pivot(statements, matrices)
    blocked = Sequential(tuple(_kernels([_sweep(scop, each, matrices, pivot, rank) for each in statements], rank)))
    _check_temporaries(schedule, loop, blocked, rank)
    reason = "a step needs elements that steps just before it have changed, beyond the pivot's row and column"
    return check(schedule.replaced_if_legal(loop, blocked), reason)


def _steps_first(scop: Scop, member: Placed, number: int) -> Statement:
    """With its loops interchanged as the schedule has them."""
    statement, step = member.statement, _step_of(member)
    check(step is not None, f"line {statement.line} runs in another order than the steps")
    order = sorted(range(statement.depth), key=lambda depth: depth != step)
    moved = reindexed(scop, statement, [loop_index(order.index(depth)) for depth in range(statement.depth)])
    position = (statement.position[0], number, *[0] * (statement.depth - 1))
    return replace(moved, loops=tuple(statement.loops[depth] for depth in order), position=position)


def _pivot(statements: Sequence[Statement], matrices: Collection[str]) -> Expr:
    """Its subscript, which goes down if the factorisation starts at the end."""
    subscripts = (each for s in statements for a in s.accesses if a.array in matrices for each in a.effect.subscripts)
    return next((each for each in subscripts if each.free == {_STEP.value} and slope(each, _STEP) in (1, -1)), _STEP)


def _sweep(scop: Scop, statement: Statement, matrices: Collection[str], pivot: Expr, rank: int) -> _Sweep:
    """A slice, or a loop that runs backwards, gets the subscript for its index."""
    old = list(map(loop_index, range(statement.depth)))
    for subscript in _element(scop, statement, matrices, pivot, rank):
        for depth, index in enumerate(map(loop_index, range(1, statement.depth)), 1):
            if subscript.free <= {_STEP.value, index.value} and slope(subscript, index) in (1, -1):
                old[depth] = solved(subscript, index, index)
    statement = reindexed(scop, statement, old)
    element, affine = _element(scop, statement, matrices, pivot, rank), Affine(parameters=scop.parameters, closed=True)
    cell, due = (
        affine.map(statement.name, statement.depth, "", values, "").intersect_domain(statement.domain)
        for values in (element, [solved(pivot, _STEP, each) for each in element])
    )
    check(
        due.is_single_valued() and due.is_subset(_where(statement, [">= i0"] * rank)),
        f"line {statement.line} also updates rows or columns that the pivot has passed. Start its loops at the pivot",
    )
    return _Sweep(statement, cell, due)


def _element(scop: Scop, statement: Statement, matrices: Collection[str], pivot: Expr, rank: int) -> tuple[Expr, ...]:
    """That of a running sum, or the one that it writes, or else reads. Any other goes with the pivot's column."""
    affine, inner = Affine(parameters=scop.parameters, closed=True), list(map(loop_index, range(1, statement.depth)))
    found = [
        access.effect.subscripts
        for access in sorted(statement.accesses, key=lambda a: (not scop.arrays[a.array].scope, not a.writes))
        if access.array in matrices or (access.writes and not scop.arrays[access.array].scope)
        if all(map(affine.value, access.effect.subscripts))
        if all(any(index.value in each.free for each in access.effect.subscripts) for index in inner)
    ]
    element = next((each for each in found if len(each) == rank), min(found, key=len, default=tuple(inner)))
    check(len(element) <= rank, f"line {statement.line} writes to an array with more than {rank} axes")
    return (*element, *[pivot] * (rank - len(element)))


def _check_temporaries(schedule: Schedule, loop: Sequential, blocked: Sequential, rank: int) -> None:
    """One that several kernels use is kept for all the steps. Within a kernel, it would need the source's order."""
    scop, users = schedule.scop, [arrays_of(kernel.statements) for kernel, _ in kernels([blocked])]
    users += (arrays_of(kernel.statements) for kernel, _ in kernels([n for n in schedule.nodes if n is not loop]))
    for name in arrays_of(member.statement for member in members_in([loop])):
        array = scop.arrays[name]
        check(
            not array.temporary or (array.scope + len(array.extents) <= rank and sum(name in u for u in users) > 1),
            f"{named(scop, [name])} would have to be kept for each step. Update the matrix in place",
        )


def _where(statement: Statement, constraints: Sequence[str]) -> isl.Map:
    """To the elements whose subscripts each meet their constraint."""
    sides = " and ".join(f"o{axis} {constraint}" for axis, constraint in enumerate(constraints))
    return isl.Map(
        f"{{ {statement.name}[{dimensions(statement.depth)}] -> [{dimensions(len(constraints), 'o')}] : {sides} }}"
    )


def _kernels(sweeps: Sequence[_Sweep], rank: int) -> Iterator[Parallel]:
    for beyond in itertools.product((False, True), repeat=rank):
        members = [member for sweep in sweeps if (member := _piece(sweep, beyond))]
        # Each statement of the bulk gets a kernel of its own, whose tiles then need no tests.
        for group in ([member] for member in members) if all(beyond) else [members] * bool(members):
            yield Parallel(tuple(group), 0)


def _piece(sweep: _Sweep, beyond: Sequence[bool]) -> Placed | None:
    """The instances whose row and whose column are, or are not, `beyond` the current block."""
    statement, cell, end = sweep.statement, sweep.cell, f"{_STEPS}*floor(i0/{_STEPS}) + {_STEPS}"
    domain = sweep.due.intersect(_where(statement, [f"{'>=' if far else '<'} {end}" for far in beyond])).domain()
    if domain.is_empty():
        return None
    piece = statement.restricted(domain, f"{statement.name}_{''.join(f'{far:d}' for far in beyond)}")
    for axis in (axis for axis in reversed(range(len(beyond))) if not beyond[axis]):
        cell = cell.project_out(isl.dim_type.out, axis, 1)
    point = cell.gist_domain(statement.domain).set_tuple_name(isl.dim_type.in_, piece.name)
    return Placed(piece, strip_mined(piece, _STEPS), point)
