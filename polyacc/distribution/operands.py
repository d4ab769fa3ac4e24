"""The windows that a nest needs: one for each array that it writes, and one for each way of reading an array.

`a[i, j] + a[j, i]` gets two small windows, where one around both would span the array.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import islpy as isl

from ..scop.affine import Affine
from ..scop.dependences import dependences
from ..scop.effects import Load, Store, accesses
from ..scop.expr import ONE, Expr, Substitution, postorder, total
from ..scop.model import Access, Array, Statement
from ..scop.reductions import Reduction
from .bounds import bounds_of
from .boxes import is_from_data, terms
from .program import Program
from .splitting import Cycle

_NEAR = 64
"""Subscripts that differ by a larger constant get windows of their own."""


@dataclass(frozen=True, eq=False)
class Use:
    member: int
    """The number of its statement in the nest."""
    effect: Load | Store
    subscripts: tuple[Expr, ...]
    """Without those of time loops and of a complex number's parts. One that wraps around may be outside the array."""


@dataclass(eq=False)
class Operand:
    array: str
    wraps: tuple[bool, ...]
    """The axes along which the window goes on from the array's other end."""
    uses: list[Use] = field(default_factory=list)
    reduction: Reduction | None = None
    """If tasks may contribute to the same elements."""

    @property
    def written(self) -> bool:
        return any(isinstance(use.effect, Store) for use in self.uses)


def parts_of(program: Program, name: str) -> int:
    return buffer.parts if (buffer := program.buffers.get(name)) else 1


def operands_of(program: Program, cycle: Cycle) -> list[Operand]:
    placed = [(k, a) for k, s in enumerate(cycle.statements) for a in s.accesses if a.array not in cycle.private]
    uses = {access: Use(k, access.effect, _subscripts(program, cycle, access)) for k, access in placed}
    writes = {(access.array, _pattern(use.subscripts)) for access, use in uses.items() if access.writes}
    operands: dict[object, Operand] = {}
    for access, use in uses.items():
        array, statement = access.array, cycle.statements[use.member]
        wraps = (False,) * len(use.subscripts)
        key: object = array
        if _reads_apart(cycle, statement, access, is_near_writes=(array, _pattern(use.subscripts)) in writes):
            plain = tuple(_unwrapped(program, statement, access, use.subscripts))
            wraps = tuple(new is not old for new, old in zip(plain, use.subscripts, strict=True))
            use, key = replace(use, subscripts=plain), (array, _pattern(plain), wraps)
        operand = operands.setdefault(key, Operand(array, wraps))
        operand.uses.append(use)
        if access.writes and array in cycle.reduced:
            operand.reduction = access.reduction
    return list(operands.values())


def outer_axes(array: Array, depth: int) -> int:
    """How many of its first subscripts are the indices of time loops."""
    return min(array.scope, depth)


def _subscripts(program: Program, cycle: Cycle, access: Access) -> tuple[Expr, ...]:
    subscripts = access.effect.subscripts[outer_axes(program.scop.arrays[access.array], cycle.depth) :]
    return subscripts[:-1] if parts_of(program, access.array) > 1 else subscripts


def _pattern(subscripts: Sequence[Expr]) -> object:
    """The same for subscripts that stay near one another, and for all that the data picks."""
    return tuple(
        None
        if is_from_data(each)
        else frozenset(t for t in terms(each).items() if t[0] is not ONE or abs(t[1]) > _NEAR)
        for each in subscripts
    )


def _reads_apart(cycle: Cycle, statement: Statement, read: Access, is_near_writes: bool) -> bool:
    """Whether a read sees only old values, and is better off with a window of its own.

    One near the writes shares theirs, unless that would keep a loop sequential, as in `a[i] = a[i + 1]`.
    """
    effects = list(accesses(statement.body))
    stores = [effect for effect in effects if isinstance(effect, Store) and effect.array == read.array]
    if read.reduction or read.writes:
        return False
    if any(effects.index(store) < effects.index(read.effect) or store not in statement.body for store in stores):
        return False
    own = ((s, tuple(a for a in s.accesses if a.writes and a.array == read.array)) for s in cycle.statements)
    if not (writers := [replace(s, accesses=writes) for s, writes in own if writes]):
        return True
    reader = [replace(statement, accesses=(read,))]
    if any(flow.level >= cycle.depth for flow in dependences(cycle.scop, writers, reader)):
        return False
    overwrites = dependences(cycle.scop, reader, writers) if is_near_writes else []
    return not is_near_writes or any(each.is_carried and each.level >= cycle.depth for each in overwrites)


def _unwrapped(program: Program, statement: Statement, access: Access, subscripts: Sequence[Expr]) -> Iterator[Expr]:
    """Read a periodic boundary from ghost cells, so that the first chunk does not need all up to the last.

    a[(i + 1) % n],  a[i - 1] where i may be 0,  a[i + 1 if i < n - 1 else 0]   ->   window[i + 1], window[i - 1]
    """
    array = program.scop.arrays[access.array]
    extents = program.known.integers(array.extents)  # an expanded scalar has none, and its subscripts are linear
    for axis, subscript in enumerate(subscripts):
        if not subscript.free or is_from_data(subscript) or _is_linear(subscript) or extents[axis] < 1:
            yield subscript
        else:
            yield _without_wrap(program, statement, subscript, extents[axis]) or subscript


def _without_wrap(program: Program, statement: Statement, subscript: Expr, extent: int) -> Expr | None:
    """A linear subscript that is the same modulo `extent`, and that stays within one period of the array."""
    known = program.known
    congruent = _without_modulo(program, subscript, extent)
    choices = [node for node in postorder([congruent]) if node.op == "select" and node.free]
    candidates = [Substitution({c: c.args[arm]})(congruent) for c in choices[-1:] for arm in (1, 2)] or [congruent]
    affine = Affine()
    domain = affine.constraints(map(known, bounds_of(statement, program.scop).terms()))

    def is_within(value: Expr, allowed: str) -> bool:
        return bool(affine.map("", statement.depth, "", [known(value)], domain).range().is_subset(isl.Set(allowed)))

    periods, near = f"{{ [0]; [{extent}]; [{-extent}] }}", f"{{ [x] : {-extent} <= x < {2 * extent} }}"
    for candidate in sorted(filter(_is_linear, candidates), key=lambda each: len(terms(each))):
        if is_within(congruent - candidate, periods) and is_within(candidate, near):
            return candidate
    return None


def _without_modulo(program: Program, value: Expr, extent: int) -> Expr:
    """`(i - 1 + n) % n` becomes `i - 1`, if `n` is the extent."""
    if value.op != "floormod":
        return value
    dividend, period = value.args
    if period.free or program.known.integers([period]) != [extent]:
        return value
    if period.op == "const":
        return dividend
    return total(leaf * k for leaf, k in terms(dividend).items() if leaf is not period)


def _is_linear(value: Expr) -> bool:
    return bool(value.free) and all(leaf.op == "index" or not leaf.free for leaf in terms(value))
