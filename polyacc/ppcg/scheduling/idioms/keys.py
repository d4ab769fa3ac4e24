"""The subscript that tells which iterations of a scatter can meet. Those that differ in it are independent."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from ....scop.effects import Effect, Load, Store, operands, prune, uses, written
from ....scop.expr import BYTES, Expr, Substitution, all_of, const, postorder
from ....scop.floats import exceeds, float_total, volume
from ....scop.model import Statement
from ....scop.names import DataName, SourceIndex
from .idiom import Candidate
from .verdicts import Body, outer_part, unwrapped

_CACHED_BYTES = 4 << 20
"""Fewer cells stay near the core, and a store to one takes no longer than reading its key, which every task does."""


@dataclass(frozen=True)
class Key:
    statement: Statement
    loads: tuple[Effect, ...]
    """What that statement needs for the value."""
    value: Expr
    extent: Expr
    depth: int
    """How many loops it varies in."""
    pays: Expr
    """When it is worth it, and right, to share the iterations out by this value."""
    size: Expr
    """The bytes of the cells, as a double."""


def find_key(loop: Candidate, arrays: Collection[str], rank: int) -> Key | None:
    """A subscript that all the accesses to `arrays` have, each array on one axis."""
    body = Body(loop.scop, loop.statements, loop.depth)
    uses_of = [(s, e) for s, e in body.effects if isinstance(e, Load | Store) and e.array in arrays]
    leader, users = uses_of[0][1], {statement for statement, _ in uses_of}
    array = loop.scop.arrays[leader.array]
    for value, extent in zip(map(body.resolved, leader.subscripts[array.scope :]), array.extents, strict=True):
        raw = unwrapped(value)
        if not raw.varies_with(DataName) or any(raw not in body.place(access) for _, access in uses_of):
            continue
        axes = {access: body.place(access).index(raw) for _, access in uses_of}
        if len({(access.array, axis) for access, axis in axes.items()}) > len(arrays):
            continue
        last = Substitution({raw: const(-1)})
        alike = all_of(
            last(body.resolved(access.subscripts[axis])).equals(last(value)) for access, axis in axes.items()
        )
        own = (loop.scop.arrays[name] for name in arrays)
        size = float_total([volume([*each.extents, const(BYTES[each.type])]) for each in own])
        for statement in loop.statements if not alike.free else ():
            if not (loads := _loads_for(value, statement, loop)):
                continue
            used = uses(loads) | value.free
            depth = max(k for k in range(statement.depth) if k == loop.depth or SourceIndex.numbered(k) in used) + 1
            covers = (outer_part(each, depth).is_subset(outer_part(statement, depth)) for each in users)
            if depth <= loop.depth + rank and all(covers):
                return Key(statement, loads, value, extent, depth, alike & exceeds(size, _CACHED_BYTES), size)
    return None


def _loads_for(value: Expr, statement: Statement, loop: Candidate) -> tuple[Effect, ...]:
    """Empty unless the statement has them all, and they give the same value at any time and in any kernel."""
    needed, changing = set(value.free), written(e for each in loop.statements for e in each.body)
    loads = prune((e for e in statement.body if isinstance(e, Load) and e.array not in changing), needed)
    found = {each.result.value for each in loads if isinstance(each, Load)}
    is_whole = all(name in found for name in needed if isinstance(name, DataName))
    return loads if is_whole and not any(node.flags for node in postorder([value, *operands(loads)])) else ()
