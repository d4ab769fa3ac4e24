"""Unrolling and skewing of a point's inner loops, after which their loads show what neighbouring points share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import islpy as isl

from ....scop.affine import as_parameters
from ....scop.dependences import among
from ....scop.expr import Expr, Substitution, const, index
from ....scop.names import SourceIndex
from ...analysis.loop_bounds import along, project
from ...analysis.nesting import Instance, Nest, Part, instances, map_instances
from ...mapping.launch import Launch
from ...scheduling.reorder_policy import ReorderPolicy, is_fixed

_MOST_UNROLLED = 4
"""The iterations of a loop over coordinates."""


def unroll_inner_loops(launch: Launch, part: Part, policy: ReorderPolicy) -> Part:
    """Within a loop, write out those over a few coordinates. Each of their sums then has a cell that stays the same.

    for j: for c in range(2): a[i, c] += f(j, c)   ->   for j: a[i, 0] += f(j, 0); a[i, 1] += f(j, 1)
    """
    if not isinstance(part, Nest):
        return part
    parts = tuple(new for inner in part.parts for new in _unrolled(launch, unroll_inner_loops(launch, inner, policy)))
    return part if parts == part.parts else _classified(launch, replace(part, parts=parts), policy)


def _unrolled(launch: Launch, part: Part) -> Iterator[Part]:
    if not isinstance(part, Nest) or not _is_innermost(part):
        yield part
        return
    span = launch.span(part)
    if span.start.op != "const" or span.stop.op != "const" or span.extent.value > _MOST_UNROLLED:
        yield part
        return
    for value in map(const, range(span.start.value, span.stop.value)):
        at, there = Substitution({span.index: value}), launch.scanner.affine.satisfying(span.index.equals(value))
        for member in instances([part]):
            if not (points := member.points.intersect(there)).is_empty():
                copy = member.rewritten(at)
                own = {each: each for each in map(replace, copy.reductions.values())}
                yield replace(copy, points=points, indices=tuple(map(at, copy.indices)), reductions=own)


def _classified(launch: Launch, nest: Nest, policy: ReorderPolicy) -> Nest:
    """With its kind and reductions after unrolling. Apart, the copies of a selection would break ties wrongly."""
    members = list(instances([nest]))
    inside = among(launch.body.dependences, [member.statement for member in members], nest.depth)
    carried = [each for each in inside if each.level == nest.depth and each.is_carried]
    if not carried:
        return nest
    originals = frozenset(filter(None, (access.reduction for each in carried for access in (each.first, each.second))))
    pairs = (zip(m.statement.reductions, m.reductions.items(), strict=True) for m in members)
    own = [(original, key, moved) for each in pairs for original, (key, moved) in each if original in originals]
    outer = {*launch.inside(launch.body.axes).names, *SourceIndex.first(nest.depth)}
    are_fixed = (is_fixed(update, outer) for *_, moved in own for update in moved.updates)
    are_whole = (key is original or key.op != "select" for original, key, _ in own)
    if all(map(policy.commutes, carried)) and all(are_fixed) and all(are_whole):
        return Nest(nest.depth, "reduction", nest.parts, originals | {key for _, key, _ in own})
    return Nest(nest.depth, "sequential", nest.parts)


def innermost_loops(parts: Sequence[Part]) -> Iterator[Nest]:
    for nest in (part for part in parts if isinstance(part, Nest)):
        yield from [nest] if _is_innermost(nest) else innermost_loops(nest.parts)


def _is_innermost(nest: Nest) -> bool:
    return all(isinstance(inner, Instance) for inner in nest.parts)


def skew_bands(launch: Launch, part: Part, point: Expr) -> Part:
    """Count from the point the innermost loops both of whose bounds move with it.

    for k in range(p - r, p + r): f(x[k])   ->   for k in range(-r, r): f(x[p + k])
    """
    if not isinstance(part, Nest):
        return part
    if not _is_innermost(part):
        parts = tuple(skew_bands(launch, inner, point) for inner in part.parts)
        return part if parts == part.parts else replace(part, parts=parts)
    loop, members = index(part.name), list(instances([part]))
    known = {*launch.inside(launch.body.axes).names, part.name}
    if not all(_is_band(along(project(member.points, known), point.value, part.name)) for member in members):
        return part

    def moved(member: Instance) -> Instance:
        plane = along(member.points, point.value, part.name).apply(isl.Map("{ [p, k] -> [p, k - p] }"))
        points = as_parameters(plane, [point.value, part.name])
        return replace(member.rewritten(Substitution({loop: loop + point})), points=points)

    return map_instances(part, moved)


def _is_band(plane: isl.Set) -> bool:
    """Whether the second coordinate less the first has a bound on either side."""
    normals = {
        tuple(constraint.get_coefficient_val(isl.dim_type.set, axis).to_python() for axis in (0, 1))
        for constraint in plane.remove_divs().simple_hull().get_constraints()
    }
    return {(1, -1), (-1, 1)} <= normals
