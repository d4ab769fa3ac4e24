"""Find the stretches of host code across which arrays can stay on the device.

In such a scope, everything outside the regions leaves the elements of arrays alone and has no other
effect than on variables. So the results can come back when the scope ends, and if anything goes
wrong before that, the scope can be run again from its start.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numba
import numpy as np
from numba.core import ir, types

from .cfg import Structure
from .finder import Candidate
from .lowering.scalars import Code, is_phantom, is_plain

_PURE: set[object] = {abs, bool, complex, divmod, float, int, len, max, min, pow, range, round, slice, numba.prange}
_ALLOCATORS: set[object] = {
    np.empty,
    np.empty_like,
    np.full,
    np.full_like,
    np.ones,
    np.ones_like,
    np.zeros,
    np.zeros_like,
}
_PURE |= _ALLOCATORS
_PURE |= {function for module in (math, cmath) for function in vars(module).values() if callable(function)}


@dataclass(frozen=True)
class Scope:
    entry: int
    blocks: frozenset[int]
    regions: tuple[Candidate, ...] = field(compare=False)


def find_scopes(code: Code, structure: Structure, regions: Sequence[Candidate]) -> Iterator[Scope]:
    flow = structure.flow
    regions = [found for found in regions if found.has_loops or is_beside_loops(structure, found, regions)]
    offloaded = {label for found in regions for label in found.piece.blocks}
    free = offloaded | {label for label in flow.order if is_harmless(code, code.blocks[label])}
    for found in sorted(regions, key=lambda found: flow.rank[found.piece.entry]):
        if found.piece.entry not in free:
            continue
        entry = _outermost_start(structure, found.piece.entry, free)
        blocks = _grow(structure, entry, free)
        blocks &= flow.reaching(blocks & offloaded, stop=entry) | offloaded | _latches(structure, entry, blocks)
        inside = [other for other in regions if other.piece.entry in blocks]
        repeats = any(
            other.piece.entry in loop <= blocks and not loop <= other.piece.blocks
            for other in inside
            for loop in flow.loops.values()
        )
        if any(other.has_loops for other in inside) and (repeats or len(inside) > 1):
            yield Scope(entry, frozenset(blocks), tuple(inside))
            free -= blocks


def is_beside_loops(structure: Structure, scalar_code: Candidate, regions: Sequence[Candidate]) -> bool:
    """Whether every loop around some scalar code launches real kernels too. If not, it would be a launch a step."""
    around = (loop for loop in structure.flow.loops.values() if scalar_code.piece.entry in loop)
    return all(any(found.has_loops and found.piece.entry in loop for found in regions) for loop in around)


def _latches(structure: Structure, entry: int, blocks: set[int]) -> set[int]:
    loop = structure.flow.loops.get(entry, set())
    return loop if loop <= blocks else set()


def _outermost_start(structure: Structure, label: int, free: set[int]) -> int:
    """The start of the outermost loop around `label` that could be a scope, before its iterator is made."""
    flow = structure.flow
    for header, loop in flow.loops.items():
        if label in loop and loop <= free:
            start = header
            while start in free and not structure.is_between_statements(start, set()):
                start = min(flow.predecessors[start], key=flow.rank.__getitem__)
            if start in free and label in _grow(structure, start, free):
                return start
    return label


def _grow(structure: Structure, entry: int, free: set[int]) -> set[int]:
    """The largest set of `free` blocks that can be entered only at `entry`."""
    flow = structure.flow
    blocks = {label for label in free if flow.rank.get(label, -1) >= flow.rank[entry]}
    while outside := {label for label in blocks - {entry} if not blocks.issuperset(flow.predecessors[label])}:
        blocks -= outside
    return blocks


def is_harmless(code: Code, block: Any) -> bool:
    *statements, end = block.body
    return (
        isinstance(end, ir.Jump | ir.Branch)
        and all(is_harmless_statement(code, statement) for statement in statements)
        and (not isinstance(end, ir.Branch) or is_plain(code.typemap[end.cond.name]))
    )


def is_inert(type: Any) -> bool:
    """Whether using a value of this type can reach no array's elements and no mutable state."""
    if isinstance(type, types.BaseTuple):
        return all(map(is_inert, type))
    if isinstance(type, types.Pair):
        return is_inert(type.first_type)
    return (
        is_plain(type)
        or is_phantom(type)
        or isinstance(type, types.RangeType | types.RangeIteratorType | types.SliceType)
    )


def is_harmless_statement(code: Code, statement: Any) -> bool:
    if not isinstance(statement, ir.Assign):
        return False
    expr, result = statement.value, code.typemap[statement.target.name]
    if not isinstance(expr, ir.Expr):
        return True
    inert = all(is_inert(code.typemap[variable.name]) for variable in expr.list_vars())
    if expr.op == "call":
        callee = code.typemap[expr.func.name]
        function = getattr(callee, "typing_key", None)
        if isinstance(callee, types.NumberClass) or (
            isinstance(callee, types.Function) and isinstance(function, np.ufunc)
        ):
            return inert
        shape_only = function in (len, np.empty_like, np.full_like, np.ones_like, np.zeros_like)
        return isinstance(callee, types.Function) and function in _PURE and (inert or shape_only)
    if inert or expr.op in ("build_tuple", "cast"):
        return is_inert(result) or expr.op in ("build_tuple", "cast", "null", "undef")
    if expr.op not in ("getattr", "getitem", "static_getitem", "exhaust_iter"):
        return False
    owner = code.typemap[expr.value.name]
    if isinstance(owner, types.BaseTuple):
        return bool(expr.op != "getattr")
    if expr.op == "getattr":
        return isinstance(owner, types.Array) and expr.attr in ("shape", "size", "ndim", "dtype", "T")
    subscripts = (code.typemap[variable.name] for variable in expr.list_vars() if variable is not expr.value)
    return isinstance(owner, types.Array) and isinstance(result, types.Array) and all(map(is_inert, subscripts))
