"""Undo blocking by hand, since each target blocks a nest to suit itself.

    for ii in range(0, n, size): for jj in ...: for i in range(ii, min(ii + size, n)): for j in ...
->  for i in range(n): for j in ...

The loops of the tiles are dropped before the nest is modelled, as a run-time size is not affine. The dependences
then tell whether the two orders are equivalent, and if not, the region is modelled again as it is written.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import islpy as isl

from ..dependences import dependences, nests
from ..effects import Effect, For, Load, Store, Trap, accesses, rewrite, uses, walk, written
from ..expr import Expr, Substitution, postorder
from ..limits import PARAMETER_MAGNITUDE
from ..model import Scop
from ..names import DataName
from ..polynomials import Polynomial
from ..ragged.lengths import extreme_operands
from ..reader import Unassuming

BLOCKS = "loops that are blocked by hand"
"""The key of the assumptions that the tiles have a positive size and cover their range."""
_REASON = "its blocks are empty or leave out the end of their range"

Require = Callable[[Expr, str, int, str], None]
"""As `Assumer.require`."""


class OrderMatters(Exception):
    """The nest cannot be shown to do the same without its tiles."""


def merge_blocks(effects: Sequence[Effect], require: Require) -> list[Effect]:
    merged: list[Effect] = []
    for effect in effects:
        if isinstance(effect, For):
            effect = replace(effect, body=tuple(merge_blocks(effect.body, require)))
            merged += _without_tiles(effect, require) or [effect]
        else:
            merged.append(effect)
    return merged


def _band(loop: For) -> Iterator[For]:
    """The loops inside it, as far as each is all that the one around it does, but for loads and checks."""
    while len(inner := [each for each in loop.body if not isinstance(each, Load | Trap)]) == 1:
        if not isinstance(inner[0], For):
            return
        yield (loop := inner[0])


def _without_tiles(tiles: For, require: Require) -> list[Effect] | None:
    """The body of the loop, if its index only chooses the part of a range that an inner loop takes."""
    name, band = tiles.index.value, list(_band(tiles))
    depth = next((k for k, loop in enumerate(band) if name in loop.start.free), None)
    if depth is None or not _may_dissolve(tiles, band[: depth + 1]):
        return None
    points = band[depth]
    first, size = Substitution({tiles.index: tiles.start})(points.start), _step(points.start, tiles.index)
    stops = extreme_operands(points.stop, least=True)
    ends, limits = [each for each in stops if each.free], [each for each in stops if not each.free]
    if not size or first.free or len(limits) > 1 or any(Polynomial.of(e - points.start - size).terms for e in ends):
        return None
    covered = first + (tiles.stop - tiles.start) * size
    whole = replace(points, start=first, stop=limits[0] if limits else covered, joins=max(points.joins, depth + 1))
    body = _replaced(tiles.body, points, whole)
    loop = next(each for each in body if isinstance(each, For))
    if not ends or name in uses(body) or not _hands_on(tiles, loop, body):
        return None
    broken = (size <= 0) | (size > PARAMETER_MAGNITUDE) | (covered < whole.stop)
    require(Unassuming()(broken), _REASON, tiles.line, BLOCKS)
    finals = {each.next: each.final for each in tiles.carried}
    body = _replaced(body, loop, replace(loop, carried=tuple(replace(c, final=finals[c.final]) for c in loop.carried)))
    body = rewrite(body, Substitution({each.var: each.initial for each in tiles.carried}))
    return [replace(effect, guard=(*tiles.guard, *effect.guard)) for effect in body]


def _may_dissolve(tiles: For, band: Sequence[For]) -> bool:
    """A `prange` promises nothing about the iterations within a tile, so its stores have to do without."""
    outside = (each for loop in (tiles, *band[:-1]) for each in loop.body if isinstance(each, Load))
    stores = (each for each in accesses(tiles.body) if isinstance(each, Store))
    are_direct = all(_is_direct(subscript) for store in stores for subscript in store.subscripts)
    return (
        bool(tiles.name)
        and not (tiles.start.free or tiles.stop.free)
        and written(tiles.body).isdisjoint(load.array for load in outside)
        and not any(each.is_promised for each in band)
        and (are_direct or not tiles.is_promised)
    )


def _is_direct(subscript: Expr) -> bool:
    is_scaled = any(node.op == "mul" and node.args[1].op != "const" for node in postorder([subscript]) if node.free)
    return not is_scaled and not subscript.varies_with(DataName)


def _step(start: Expr, index: Expr) -> Expr | None:
    """The coefficient of the index, if nothing else in `start` varies."""
    step = Polynomial.of(Substitution({index: index + 1})(start) - start)
    return step.value if step.terms and not step.varying.terms else None


def _replaced(effects: Sequence[Effect], old: For, new: For) -> tuple[Effect, ...]:
    return tuple(
        new if each is old else replace(each, body=_replaced(each.body, old, new)) if isinstance(each, For) else each
        for each in effects
    )


def _hands_on(tiles: For, loop: For, body: Sequence[Effect]) -> bool:
    """Whether each scalar that the loop of tiles carries only goes into the next loop and comes out of it."""
    pairs = {(each.initial, each.final) for each in loop.carried}
    own = {(each.var, each.next) for each in tiles.carried}
    names = {value.value for pair in own for value in pair}
    rest = _replaced(body, loop, replace(loop, carried=tuple(replace(each, initial=each.var) for each in loop.carried)))
    return own == pairs and len(own) == len(loop.carried) == len(tiles.carried) and names.isdisjoint(uses(rest))


def interchanges(effects: Sequence[Effect]) -> int:
    """The loops whose tiles have been moved across other loops."""
    return sum(isinstance(effect, For) and effect.joins > 1 for effect in walk(effects))


def check_order(scop: Scop, exact: bool) -> None:
    """Raise `OrderMatters` if a dependence leads back to an earlier tile, or a statement is outside the tiles."""
    for nest in nests(scop.statements):
        loops = ((each, depth, loop) for each in nest for depth, loop in enumerate(each.loops) if loop.joins > 1)
        for position, last in {(each.position[: depth + 2 - loop.joins], depth) for each, depth, loop in loops}:
            inside = [each for each in nest if each.position[: len(position)] == position]
            if any(each.shared_loops(inside[0]) <= last for each in inside):
                raise OrderMatters
            for each in (d for d in dependences(scop, inside) if d.level >= len(position) - 1):
                backwards = each.relation.order_gt(isl.dim_type.in_, last, isl.dim_type.out, last)
                if not each.may_be_reversed(exact) and not backwards.is_empty():
                    raise OrderMatters
