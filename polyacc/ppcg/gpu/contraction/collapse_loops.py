"""Loop collapsing, which makes a tensor contraction or a convolution a product of matrices (implicit GEMM).

    for c in range(C):
        for q in range(Q): use(c, q)   ->   for k in range(C * Q): use(k // Q, k % Q)

The instances keep their order.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import islpy as isl

from ....scop.expr import TRUE, ZERO, Expr, Substitution
from ...analysis.loop_bounds import Range, project
from ...analysis.nesting import Instance, Nest, Part, instances, map_instances, nests_in
from ...mapping.geometry import count_of, unflatten
from ...mapping.launch import Launch
from .masks import masked


def collapse_loops(launch: Launch) -> Launch:
    """Make one loop of each perfect nest in a point that is rectangular, or can be with a mask."""
    parts = (map_instances(part, partial(_unguarded, launch)) for part in launch.body.parts)
    return _with_parts(launch, (_as_one_loop(launch, part) for part in parts))


def collapse_axes(launch: Launch, axes: Sequence[Range]) -> Launch:
    """Let the first axis run through the others too, if all the statements fill their box."""
    name = axes[0].index
    if len(axes) == 1 or not (collapse := _collapsing(launch, launch.members, axes, name)):
        return launch
    kept = {key: axis for key, axis in launch.axes.items() if axis not in axes[1:]}
    count = count_of(axes)
    kept[name.value] = Range(name, TRUE, ZERO, count, count.value if count.op == "const" else None)
    return _with_parts(replace(launch, axes=kept), (map_instances(part, collapse) for part in launch.body.parts))


def wraps(node: Expr, name: Expr) -> bool:
    """Whether `node` is the fastest of the indices that were collapsed into `name`, less its start."""
    return node.op == "urem" and node.args[0] is name


class Unwrapped(Substitution):
    """An expression while only the fastest index of each collapsed loop moves."""

    def rewrite(self, node: Expr) -> Expr:
        return node.args[0] if node.op == "urem" else ZERO if node.op == "udiv" else node


def _with_parts(launch: Launch, parts: Iterable[Part]) -> Launch:
    return replace(launch, body=replace(launch.body, parts=tuple(parts), axes=tuple(launch.axes)))


def _as_one_loop(launch: Launch, part: Part) -> Part:
    nests = list(nests_in([part]))
    if len(nests) < 2 or any(nest.parts != (inner,) for nest, inner in itertools.pairwise(nests)):
        return part
    if whole := _collapsed_nest(launch, nests):
        return whole
    instance, *others = instances([part])
    if others or not (in_box := masked(launch, instance, [nest.name for nest in nests])):
        return part
    return _collapsed_nest(launch, list(nests_in([map_instances(part, lambda _: in_box)]))) or part


def _collapsed_nest(launch: Launch, nests: Sequence[Nest]) -> Part | None:
    spans = [launch.span(nest) for nest in reversed(nests)]
    if not (collapse := _collapsing(launch, list(instances(nests[:1])), spans, spans[-1].index)):
        return None
    kinds = {nest.kind for nest in nests}
    reductions = frozenset.intersection(*(nest.reductions for nest in nests))
    whole = replace(nests[0], parts=nests[-1].parts, reductions=reductions)
    return map_instances(whole if len(kinds) == 1 else replace(whole, kind="sequential"), collapse)


def _collapsing(
    launch: Launch, members: Sequence[Instance], ranges: Sequence[Range], flat: Expr
) -> Callable[[Instance], Instance] | None:
    """How to express `members` with `flat` in place of `ranges`, of which the first is the fastest."""
    affine, names = launch.scanner.affine, {each.index.value for each in ranges}
    box = [bound for each in ranges for bound in (each.index >= each.start, each.index < each.stop)]
    line = [flat >= 0, flat < count_of(ranges)]
    if not all(map(affine.condition, box + line)):
        return None

    def without_ranges(points: isl.Set) -> isl.Set:
        return project(points, set(points.get_var_names(isl.dim_type.param)) - names)

    inside = affine.satisfying(*box).intersect(launch.scanner.context)
    for member in members:
        known = project(member.points, _coordinates(launch, member))
        if not without_ranges(known).intersect(inside).is_subset(known):
            return None
    digits = Substitution({let.name: let.value for let in unflatten(flat, ranges)})

    def collapse(member: Instance) -> Instance:
        points = without_ranges(project(member.points, _coordinates(launch, member)))
        return replace(member.rewritten(digits), points=points.intersect(affine.satisfying(*line)))

    return collapse


def _unguarded(launch: Launch, member: Instance) -> Instance:
    """Without the conditions that hold all over its domain, as the `and` of several tests leaves them."""
    affine, terms = launch.scanner.affine, [term for effect in member.body for term in effect.guard if term.free]
    affine_terms = ((term, text) for term in terms if (text := affine.condition(term)))
    certain = {term: TRUE for term, text in affine_terms if member.points.is_subset(affine.where(text))}
    return member.rewritten(Substitution(certain)) if certain else member


def _coordinates(launch: Launch, member: Instance) -> set[str]:
    """Without the loops of the source that are functions of these."""
    return {*launch.body.time, *launch.axes, *(name for value in member.indices for name in value.free)}
