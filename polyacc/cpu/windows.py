"""Count a window that slides along a row from its point (loop shifting), so that neighbouring points can be lanes.

for k in range(max(j - w, 0), j + w): f(a[k])   ->   for d in range(-w, w): if j + d >= 0: f(a[j + d])
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import islpy as isl

from ..ppcg.analysis.loop_bounds import Range, Scanner, along, project
from ..ppcg.analysis.nesting import Instance, Nest, Part, map_instances, nests_in, points_of
from ..scop.affine import as_parameters
from ..scop.expr import index
from ..scop.normal.reindexing import Cancelling

_SHIFT = isl.Map("{ [point, k] -> [point, k - point] }")


@dataclass(frozen=True, eq=False, kw_only=True)
class _Window(Nest):
    """Its bounds cover those of all the points of a row. Where an edge cuts it, its statements get guards."""

    axis: str

    def range(self, scanner: Scanner) -> tuple[Range, Scanner]:
        (guard, present), names = scanner.guard(points_of([self])), scanner.names - {self.axis}
        bounds, inside = super().range(replace(scanner, names=names, context=project(scanner.context, names)))
        return replace(bounds, guard=guard), present.knowing(bounds.index, given=inside.context)


def with_fixed_windows(parts: Sequence[Part], axis: str) -> tuple[Part, ...] | None:
    """None if no loop slides along the `axis`."""
    if not any(_slides(nest, axis) for nest in nests_in(parts)):
        return None
    return tuple(_fixed(part, axis) for part in parts)


def _fixed(part: Part, axis: str) -> Part:
    if not isinstance(part, Nest):
        return part
    if _slides(part, axis):
        shifted = tuple(map_instances(each, partial(_shifted, part.name, axis)) for each in part.parts)
        part = _Window(part.depth, part.kind, shifted, part.reductions, part.histograms, axis=axis)
    return replace(part, parts=tuple(_fixed(each, axis) for each in part.parts))


def _slides(nest: Nest, axis: str) -> bool:
    """Whether all its statements have a lower and an upper bound that move with the point, step for step."""

    def has_both(piece: isl.BasicSet) -> bool:
        slopes = (
            [each.get_coefficient_val(isl.dim_type.set, k).to_python() for k in range(2)]
            for each in piece.get_constraints()
            if not each.is_equality()
        )
        return len({own > 0 for point, own in slopes if own and point == -own}) == 2

    sets = [project(each, {axis, nest.name}) for each in points_of([nest])]
    if not all({axis, nest.name} <= {*each.get_var_names(isl.dim_type.param)} for each in sets):
        return False
    return all(all(map(has_both, along(each, axis, nest.name).compute_divs().get_basic_sets())) for each in sets)


def _shifted(name: str, axis: str, instance: Instance) -> Instance:
    points = as_parameters(along(instance.points, axis, name).apply(_SHIFT), [axis, name])
    return replace(instance.rewritten(Cancelling({index(name): index(name) + index(axis)})), points=points)
