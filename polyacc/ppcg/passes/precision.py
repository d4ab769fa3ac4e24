"""Settle which floating-point operations may depart from numba's bits, by giving each its flags."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import islpy as isl

from ...scop.decisions import rounded_calls, tied_calls
from ...scop.dependences import conflicts, precedes, union
from ...scop.effects import operands
from ...scop.expr import NO_FLAGS, Expr, Flags, Substitution, flagged, postorder
from ...scop.fastmath import APPROXIMATE, CONTRACT, REASSOCIATE, ROUNDED, TIED, applicable
from ...scop.model import Access, Scop, Statement
from ...scop.names import SourceIndex
from ...scop.reductions import Reduction, identity

_ARITHMETIC = ("fadd", "fsub", "fmul", "fdiv", "fneg", "fpext", "fptrunc", "select")


def assign_flags(scop: Scop, exact: bool) -> Scop:
    """
    for k: s += a[k] * exp(x[k])   ->   for k: s = fma(a[k], polynomial(x[k]), s)
    y[i] += a * exp(x[i])          ->   as it is, since each cell gets one term
    """
    flags = {statement: _users_flags(statement, exact) for statement in scop.statements}
    if not exact:
        for statement, own in flags.items():
            sums = [each for each in statement.reductions if each.reorders_rounding]
            for reduction in (each for each in sums if _accumulates(scop, statement, each)):
                for node, more in _accumulation_flags(reduction):
                    own[node] = own.get(node, NO_FLAGS) | more
        for statement, call in _only_summed(flags):
            flags[statement][call] = frozenset({APPROXIMATE})
        for flag, calls in ((TIED, tied_calls(scop)), (ROUNDED, rounded_calls(scop))):
            for statement, call in calls:
                flags[statement][call] = frozenset({flag})
    return replace(scop, statements=tuple(_with_flags(statement, own) for statement, own in flags.items()))


def _users_flags(statement: Statement, exact: bool) -> dict[Expr, Flags]:
    """Reassociating anything but an accumulation gains little, and two copies of a value might then differ."""
    nodes = (node for node in postorder(operands(statement.body)) if node.flags)
    return {node: NO_FLAGS if exact else node.flags - {REASSOCIATE} for node in nodes}


def _accumulation_flags(reduction: Reduction) -> Iterator[tuple[Expr, Flags]]:
    for node in filter(applicable, reduction.path):
        yield node, node.flags | {CONTRACT}
        if reduction.op == "fadd":
            yield from ((arg, frozenset({CONTRACT})) for arg in node.args if arg.op == "fmul")


def _accumulates(scop: Scop, statement: Statement, reduction: Reduction) -> bool:
    """Whether a loop updates one cell again and again, and nothing looks at it in between.

    That tells `C[i, j] += ...` in a loop over `k` from `x[i] += dt * v[i]` in a time loop whose forces depend on `x`.
    A cell that the data picks may get a single term.
    """
    if not all(subscript.varies_only_with(SourceIndex) for subscript in reduction.updates[0].subscripts):
        return False
    update = next(access for access in statement.accesses if access.effect is reduction.replaces[1])
    same_cell = conflicts(update, update)
    levels = [level for level, order in precedes(statement, statement) if not same_cell.is_disjoint(order)]
    if not levels:
        return False
    inside = (other for other in scop.statements if other.shared_loops(statement) > levels[-1])
    return not any(
        _is_between(statement, update, other, access, levels[-1])
        for other in inside
        for access in other.accesses
        if access.array == update.array and not (access.reduction and access.reduction.op == reduction.op)
    )


def _is_between(statement: Statement, update: Access, other: Statement, access: Access, level: int) -> bool:
    """Whether `access` touches a cell that has an update before it and another after it, in one run of a loop."""
    pairs = conflicts(update, access)
    after = pairs.intersect(_orders(statement, other, level)).range()
    before = pairs.reverse().intersect(_orders(other, statement, level)).domain()
    return not after.is_disjoint(before)


def _orders(source: Statement, sink: Statement, least: int) -> isl.Map:
    return union(order for level, order in precedes(source, sink) if level >= least)


def _only_summed(flags: Mapping[Statement, Mapping[Expr, Flags]]) -> list[tuple[Statement, Expr]]:
    """The calls of `exp` and `log` whose results go through plain arithmetic into accumulating sums, and nowhere else.

    No call of that function may serve anything else, or `exp(x[i]) / sum(exp(x))` could exceed 1.
    """
    found, otherwise = [], set()
    for statement, own in flags.items():
        sums = [each for each in statement.reductions if each.op == "fadd" and _is_marked(each, own)]
        totals = {each.path[-1] for each in sums}
        others = _used_otherwise([root for root in operands(statement.body) if root not in totals], totals)
        otherwise |= {node.value for node in others if APPROXIMATE in applicable(node) and node.free}
        found += [(statement, node) for node in postorder(totals) if APPROXIMATE in applicable(node) and node.free]
    return [(statement, call) for statement, call in found if call.value not in otherwise]


def _is_marked(reduction: Reduction, flags: Mapping[Expr, Flags]) -> bool:
    return all(CONTRACT in flags.get(node, ()) for node in filter(applicable, reduction.path))


def _used_otherwise(roots: Sequence[Expr], totals: set[Expr]) -> set[Expr]:
    """All that `roots` need, and all that reaches `totals` through a function or a comparison."""
    leaves = (node for node in postorder(totals, lambda node: node.op in _ARITHMETIC) if node.op not in _ARITHMETIC)
    return set(postorder([*roots, *(arg for leaf in leaves for arg in leaf.args)]))


class _Flagging(Substitution):
    """Goes by the nodes as they were, since an operation changes when its operands get their flags."""

    def __init__(self, statement: Statement, flags: Mapping[Expr, Flags]) -> None:
        super().__init__({})
        for node in postorder(operands(statement.body)):
            if node in flags:
                self._done[node] = flagged(self(node), flags[node])


def _with_flags(statement: Statement, flags: Mapping[Expr, Flags]) -> Statement:
    """The term of a reduction is derived again, as its operations on the cell's old value are not those of the body."""
    if not flags:
        return statement
    changed = statement.rewritten(_Flagging(statement, flags))
    reductions = {each: _with_new_term(each) if each.reorders_rounding else each for each in changed.reductions}
    accesses = (replace(each, reduction=each.reduction and reductions[each.reduction]) for each in changed.accesses)
    return replace(changed, accesses=tuple(accesses), reductions=tuple(reductions.values()))


def _with_new_term(reduction: Reduction) -> Reduction:
    term = Substitution({reduction.running: identity(reduction.op, reduction.running.type)})(reduction.path[-1])
    return replace(reduction, updates=(replace(reduction.updates[0], value=term),))
