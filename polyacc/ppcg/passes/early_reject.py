"""Refuse, before any scheduling, the nests that no schedule can make parallel.

Doing so early lets the search for regions go on inside and beside them.
"""

from collections.abc import Sequence

from ...scop.affine import loop_index
from ...scop.assumptions import keeps_size
from ...scop.dependences import Dependence, among, dependences, nests, union
from ...scop.effects import While, walk
from ...scop.model import Access, Scop, Statement
from ...scop.names import DataName, SourceIndex
from ...scop.rejection import LARGE_MATRIX, Unsupported
from ..scheduling.cutoffs import early_exit
from ..scheduling.idioms.recognition import cycles, idioms_in, near_miss, recognise
from ..scheduling.reasons import why_sequential
from ..scheduling.reorder_policy import ReorderPolicy, is_fixed


def reject_sequential(scop: Scop, policy: ReorderPolicy) -> Scop:
    """Raise `Unsupported` for such a nest, unless an assumption about a run-time distance frees it."""
    for nest in nests(scop.statements):
        _reject_lone_factorisations(scop, nest, policy)
        _reject_steps_with_exit(scop, nest, policy)
        _reject_serial_steps(scop, nest, policy)
        heaviest = max(map(_weight, nest))
        suspects = [s for s in nest if s.loops and _weight(s) == heaviest and _is_beyond_skewing(s, policy)]
        found = dependences(scop, nest) if suspects else []
        for statement in suspects:
            if not any(policy.is_parallel(statement, nest, found, depth) for depth in range(statement.depth)):
                cycle = next(each for each in cycles(scop, policy, nest, found) if statement in each.statements)
                if any(statement in each.statements for each in idioms_in(scop, policy, cycle.statements, found)):
                    continue
                carried = [d for d in found if d.level == 0 and not policy.relaxes(d, 0)]
                reason = near_miss(cycle) or why_sequential(scop, carried, policy)
                scop = _assume_independent(scop, statement, carried, reason)
                found = among(found, nest, 1)
    return scop


def reject_ordered_reads(scop: Scop, policy: ReorderPolicy, name: str, line: int) -> None:
    """Raise `Unsupported` unless a parallel loop goes through this array of random numbers.

    A loop of steps that draws one for each is better left to the host code.
    """
    for nest in (each for each in nests(scop.statements) if each[0].depth):
        found = dependences(scop, nest)
        for statement in nest:
            loads = (each.effect for each in statement.accesses if scop.arrays[each.array].name == name)
            subscripts = [subscript for load in loads for subscript in load.subscripts]
            depths = [
                k
                for k in range(statement.depth)
                if any(loop_index(k).value in each.free or each.varies_with(DataName) for each in subscripts)
            ]
            if any(policy.is_parallel(statement, nest, found, k) for k in depths):
                return
            if depths and any(statement in each.statements for each in idioms_in(scop, policy, nest, found)):
                return
    raise Unsupported("it draws random numbers in a loop that is not parallel", line)


def _reject_lone_factorisations(scop: Scop, nest: Sequence[Statement], policy: ReorderPolicy) -> None:
    """In a sequential loop, a large matrix would send all the other nests of the region to numba with it."""
    for line in {each.line for each in scop.assumptions if each.reason == LARGE_MATRIX}:
        if own := next((s for s in nest if any(effect.line == line for effect in walk(s.body))), None):
            found, named = dependences(scop, nest), [k for k, loop in enumerate(own.loops) if loop.name]
            if not any(policy.is_parallel(own, nest, found, depth) for depth in named):
                raise Unsupported("no loop around this matrix is parallel, so it is left to LAPACK", line)


def _reject_steps_with_exit(scop: Scop, nest: Sequence[Statement], policy: ReorderPolicy) -> None:
    """A host loop would go on launching past the exit, so a loop of steps is better left to the host code."""
    for cycle in cycles(scop, policy, nest, dependences(scop, nest)) if early_exit(scop, nest) else ():
        if (carried := [d for d in cycle.binding if d.level == 0]) and not recognise(cycle):
            raise Unsupported(near_miss(cycle) or why_sequential(scop, carried, policy), nest[0].loops[0].line)


def _reject_serial_steps(scop: Scop, nest: Sequence[Statement], policy: ReorderPolicy) -> None:
    """Within a convergence loop, a nest would lose its wavefronts or its time tiles. It is better off by itself."""
    found = dependences(scop, nest) if nest[0].until else []
    sweeps = [each for each in nest if each.depth > 1]
    if nest[0].until and not (sweeps and all(policy.is_parallel(each, nest, found, 1) for each in sweeps)):
        reason = "how often this loop runs is not known before it starts, and not all the loops in it are parallel"
        raise Unsupported(reason, nest[0].loops[0].line)


def _weight(statement: Statement) -> int:
    return statement.depth + _has_busy_loop(statement)


def _has_busy_loop(statement: Statement) -> bool:
    """One that the data ends, and that does more than compute with scalars."""
    return any(isinstance(effect, While) and effect.body for effect in walk(statement.body))


def _is_beyond_skewing(statement: Statement, policy: ReorderPolicy) -> bool:
    """A wavefront needs two loops, and writes that move with them in a known way or that only add to a total."""
    moves = [
        any(s.free for s in a.effect.subscripts)
        and all(s.varies_only_with(SourceIndex) for s in a.effect.subscripts)
        and a.relation.is_single_valued()
        for a in statement.accesses
        if a.writes and not _is_total(a, policy)
    ]
    return statement.depth == 1 or _has_busy_loop(statement) or not (moves and all(moves))


def _is_total(access: Access, policy: ReorderPolicy) -> bool:
    """Whether it contributes to one cell, and could do so in any order."""
    reduction = access.reduction
    if not reduction or reduction.op == "select":
        return False
    return policy.may_reorder(reduction) and is_fixed(reduction.updates[0], set())


def _assume_independent(scop: Scop, statement: Statement, carried: Sequence[Dependence], reason: str) -> Scop:
    """`a[i + d] = a[i]` is parallel for the values of `d` that make the two ranges equal or disjoint."""
    line = statement.loops[0].line
    dependent = union(dependence.relation.params() for dependence in carried)
    key = f"{line}: {reason}"
    if key in scop.dropped or not keeps_size(statement.domain, dependent):
        raise Unsupported(reason, line)
    return scop.assuming(dependent, reason, line, key)
