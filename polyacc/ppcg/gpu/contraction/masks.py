"""Predication: give a nest of sums a rectangular domain, and a mask that says which of its iterations count.

    for u: for v: if 0 <= x + v - 1 < W: s += a[u, x + v - 1] * w[u, v]

becomes

    for u: for v: s = s + (a[u, x + v - 1] if inside else garbage) * w[u, v] if mask[x, v] else s

Such a nest can be collapsed, and its mask staged like an operand. That is how a convolution with padding is tiled.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import reduce

import islpy as isl

from ....scop.effects import Effect, Load, Store
from ....scop.expr import Expr, conjuncts, const, make, select
from ...analysis.loop_bounds import along, project
from ...analysis.nesting import Instance
from ...mapping.launch import Launch

_PARAM = isl.dim_type.param


def is_mask(value: Expr) -> bool:
    return value.op == "ult" and value.args[1].op == "zext" and value is _as_mask(value.args[1].args[0])


def _as_mask(condition: Expr) -> Expr:
    """The condition in a form that does not come apart into its terms."""
    return make("ult", "i1", const(0, "i8"), make("zext", "i8", condition))


def masked(launch: Launch, instance: Instance, loops: Sequence[str]) -> Instance | None:
    """None unless the statement only adds to cells of its point, and each loop has bounds of its own too."""
    outer = {*launch.body.time, *launch.axes}
    if not _only_updates(instance, outer, {*outer, *loops}):
        return None
    points = project(instance.points, {*outer, *loops})
    spans = [_own_bounds(points, name, {*launch.axes, *loops} - {name}) for name in loops]
    if not all(along(span, name).is_bounded() for span, name in zip(spans, loops, strict=True)):
        return None
    box = reduce(isl.Set.intersect, spans, _with_cells(launch, instance, outer))

    def inside(names: Collection[str]) -> Expr:
        """Whether any instance has these values of the indices `names`."""
        kept = {*launch.body.time, *names}
        return launch.scanner.from_isl.condition(project(points, kept).gist_params(project(box, kept)))

    mask, changed = _as_mask(inside({*outer, *loops})), dict[Effect, Load | Store]()
    reductions = {}
    for key, reduction in instance.reductions.items():
        old, new = reduction.replaces
        assert isinstance(old, Load) and isinstance(new, Store)
        changed |= {old: old, new: replace(new, value=select(mask, new.value, old.result))}
        update = replace(reduction.updates[0], guard=(mask,))
        reductions[key] = replace(reduction, updates=(update,), replaces=(old, changed[new]))
    for effect in instance.body:
        if isinstance(effect, Load) and effect not in changed:
            names = {name for subscript in effect.subscripts for name in subscript.free}
            changed[effect] = replace(effect, guard=conjuncts(inside(names)))

    return replace(instance, points=box, body=tuple(changed[effect] for effect in instance.body), reductions=reductions)


def _only_updates(instance: Instance, outer: set[str], known: set[str]) -> bool:
    """Whether it is arithmetic reductions into fixed cells, of loads that have no conditions and follow no data."""
    reductions = instance.reductions.values()
    updates = {effect for reduction in reductions for effect in reduction.replaces}
    if not reductions or any(reduction.op == "select" or reduction.updates[0].guard for reduction in reductions):
        return False
    return all(
        isinstance(effect, Load | Store)
        and (effect in updates or isinstance(effect, Load))
        and not (effect.guard or effect.in_bounds)
        and all(subscript.free <= (outer if effect in updates else known) for subscript in effect.subscripts)
        for effect in instance.body
    )


def _own_bounds(points: isl.Set, name: str, others: Collection[str]) -> isl.Set:
    """The constraints on `name` that involve none of the `others`."""
    hull = points.remove_divs().simple_hull().to_set()
    for position, other in enumerate(hull.get_var_names(_PARAM)):
        hull = hull.drop_constraints_involving_dims(_PARAM, position, 1) if other in others else hull
    return hull.drop_constraints_not_involving_dims(_PARAM, hull.find_dim_by_name(_PARAM, name), 1)


def _with_cells(launch: Launch, instance: Instance, outer: set[str]) -> isl.Set:
    """Points that own the statement's cells: those of a statement that stores them anyway, or else its own."""
    own = project(instance.points, outer)
    cells = {(effect.array, effect.subscripts) for effect in instance.body if isinstance(effect, Store)}
    for part in (part for part in launch.body.parts if isinstance(part, Instance)):
        stored = {(e.array, e.subscripts) for e in part.body if isinstance(e, Store) and not (e.guard or e.in_bounds)}
        if cells <= stored and own.is_subset(points := project(part.points, outer)):
            return points
    return own
