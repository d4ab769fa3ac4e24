"""The box of an array that one iteration of a loop uses, for a copy in faster memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import islpy as isl

from ..errors import ScheduleError
from ..ppcg.analysis.linear import Linear
from ..ppcg.analysis.loop_bounds import project, values_of
from ..scop.affine import as_parameters
from ..scop.effects import Load, Store
from ..scop.expr import BYTES, Expr, index
from ..scop.model import Access
from .nesting import Nesting
from .tree import THREAD_AXES, Block, Cache, For, Tree, blocks, fixed_ends, known_in, most_values
from .witness import witness


@dataclass(frozen=True, eq=False)
class Box:
    """Its sets have the subscripts of an element as the indices `e0`, `e1`..."""

    array: str
    type: str
    origin: tuple[Expr, ...]
    shape: tuple[int, ...]
    cells: frozenset[tuple[Expr, ...]]
    """The subscripts of the accesses that it covers."""
    needed: tuple[isl.Set, ...]
    """The elements whose old values may count."""
    changed: tuple[isl.Set, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * BYTES[self.type]

    def offsets(self, subscripts: tuple[Expr, ...]) -> tuple[Expr, ...]:
        """With like terms cancelled, so that unrolling leaves constants and the box can lie in registers."""
        forms = (Linear.of(subscript - origin) for subscript, origin in zip(subscripts, self.origin, strict=True))
        return tuple(form.without(()) + form.constant for form in forms)

    def covers(self, access: Load | Store) -> bool:
        return access.array == self.array and access.subscripts in self.cells


def element(axis: int) -> Expr:
    return index(f"e{axis}")


def uses(loop: For, array: str) -> list[tuple[Block, Access]]:
    return [(block, access) for block in blocks(loop) for access in block.code.accesses_to(array)]


def box_of(tree: Tree, found: list[tuple[Block, Access]], known: set[str]) -> Box | None:
    """Around the elements of some accesses, while the variables `known` stay the same. None if it has no fixed size."""
    first = found[0][1]
    names = [element(axis).value for axis in range(len(first.effect.subscripts))]
    sets = {}
    for block, access in found:
        touched = block.widened(access.relation, isl.dim_type.in_).wrap().flatten()
        sets[access] = project(as_parameters(touched, [*block.variables, *names]), {*known, *names})
    axes = zip(names, first.effect.subscripts, strict=True)
    sides = [side for axis in axes if (side := _side(tree, list(sets.values()), *axis, known))]
    if len(sides) < len(names):
        return None
    return Box(
        first.array,
        tree.scop.arrays[first.array].type,
        tuple(origin for origin, _ in sides),
        tuple(length for _, length in sides),
        frozenset(access.effect.subscripts for access in sets),
        tuple(points for access, points in sets.items() if not (access.writes and access.exact)),
        tuple(points for access, points in sets.items() if access.writes),
    )


def _side(tree: Tree, sets: list[isl.Set], name: str, subscript: Expr, known: set[str]) -> tuple[Expr, int] | None:
    """The start and the length along one axis. If it can, the start is the part of the subscript that is known."""
    if (length := most_values(sets, name, known)) is None:
        return None
    form = Linear.of(subscript)
    start = form.without([term for term, _ in form.terms if not term.free <= known])
    if tie := tree.affine.condition(index("d0").equals(index(name) - start)):
        least, greatest = fixed_ends([points.intersect(tree.affine.where(tie)) for points in sets], "d0")
        if least is not None and greatest is not None and greatest - least < length:
            return start + least, length
    return tree.scop.from_isl.bounds(values_of(sets, name, known), 0)[0], length


def cached_box(nesting: Nesting, loop: For, cache: Cache, by_block: bool) -> Box:
    """With `by_block`, it serves all the threads of a block. Raises `ScheduleError`."""
    tree, name = nesting.tree, nesting.tree.array_name(cache.array)
    wanted = [(b, access) for b, access in uses(loop, cache.array) if cache.writes or not access.writes]
    found = [(block, access) for block, access in wanted if _is_predictable(tree, access.effect)]
    if not any(access.writes == cache.writes for _, access in wanted):
        raise ScheduleError(f"loop `{loop.name}` does not {'write' if cache.writes else 'read'} `{name}`")
    if not found or (cache.writes and len(found) < len(wanted)):
        line = next(access.effect.line for block, access in wanted if (block, access) not in found)
        raise ScheduleError(
            f"which elements of `{name}` line {line} uses cannot be predicted, so they cannot be cached"
        )
    known = known_in(each for each in (*nesting.paths[loop], loop) if not (by_block and each.mode in THREAD_AXES))
    if any(_is_half_known(block, known) for block, _ in found):
        raise ScheduleError(
            f"`{loop.name}` lies amid a fused loop whose length is not fixed, so the part of `{name}` that it uses "
            "is not known. Split the loops before fusing them"
        )
    if not (box := box_of(tree, found, known)):
        who = "the threads of a block use" if by_block else "is used"
        raise ScheduleError(
            f"the part of `{name}` that {who} in one iteration of `{loop.name}` grows with the arguments. "
            "Split the loops that run over it, and cache it inside the outer ones"
        )
    # Threads that take turns each store the whole box, so all of it has to hold what the array does.
    return replace(box, needed=box.needed + box.changed) if by_block else box


def _is_predictable(tree: Tree, access: Load | Store) -> bool:
    return not access.in_bounds and all(map(tree.affine.value, access.subscripts))


def _is_half_known(block: Block, known: set[str]) -> bool:
    return any(each.outer not in known and block.value(each.flat).free & known for each in block.flattened)


def stale_reads(nesting: Nesting, loop: For, array: str) -> Iterator[str]:
    """Why a copy from the start of an iteration would be out of date."""
    for dependence, pairs in nesting.inside(loop):
        is_flow = dependence.first.array == array and dependence.first.writes and not dependence.second.writes
        if is_flow and (left := pairs.within([loop])):
            yield witness(nesting.tree, dependence, left)
    for block in blocks(loop):
        own = block.statement.accesses_to(array)
        for write, read in ((w, r) for w in own for r in own if w.writes and not r.writes):
            may_follow = own.index(write) < own.index(read) or read.effect not in block.statement.body
            if may_follow and not write.relation.intersect(read.relation).is_empty():
                name = nesting.tree.array_name(array)
                yield f"line {write.effect.line} writes `{name}`, and line {read.effect.line} then reads it"
