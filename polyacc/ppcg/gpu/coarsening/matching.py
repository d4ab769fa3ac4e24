"""Find the inner loops whose loads neighbouring points can share, and how each load moves with the point."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import islpy as isl

from ....scop.affine import as_parameters
from ....scop.effects import Load, Store, While, accesses, operands, walk, written
from ....scop.expr import Expr, Substitution, index, postorder
from ....scop.functions import LIBM
from ....scop.names import SCHEDULED, DataName
from ...analysis.linear import Linear
from ...analysis.loop_bounds import Range, along, project
from ...analysis.nesting import Instance, Nest, Part, instances, map_instances, nests_in
from ...mapping.launch import Launch
from ...mapping.unswitching import common_condition
from ..teams import SHORT

_UNROLLED = 4
"""A loop with no more iterations, such as one over coordinates, counts as part of the body around it."""
_COSTS = {"fdiv": 10, "sqrt": 10, "floordiv": 10, "floormod": 10}
_LIBRARY_COST = 30
"""Both in plain operations, roughly."""


@dataclass(frozen=True)
class Motion:
    """How a load's element changes with the point `p` and the loop's index `k`. It is a function of `a p + b k`."""

    with_point: int
    with_loop: int

    @property
    def slides(self) -> bool:
        return bool(self.with_point and self.with_loop)


def motion_of(launch: Launch, access: Load, point: Expr, loop: Expr) -> Motion | None:
    """None unless the element can be loaded early, and is the same for several points or iterations."""
    array = launch.space.scop.arrays.get(access.array)
    if not array or array.scope or access.in_bounds or len(array.extents) != len(access.subscripts):
        return None
    if access.array in written(effect for member in launch.members for effect in member.body):
        return None
    if not all(subscript.varies_only_with(*SCHEDULED) for subscript in access.subscripts):
        return None
    slopes = {pair for subscript in access.subscripts for pair in _slopes(subscript, point, loop)}
    across, onwards = (any(pair[k] for pair in slopes) for k in (0, 1))
    if not across or not onwards:
        return Motion(int(across), int(onwards))
    return next((Motion(1, sign) for sign in (1, -1) if all(b == sign * a for a, b in slopes)), None)


def _slopes(root: Expr, point: Expr, loop: Expr) -> Iterator[tuple[int, int]]:
    """Those of each linear form in an expression, which may go through a clamp or a remainder."""
    terms = dict(Linear.of(root).terms)
    yield terms.get(point, 0), terms.get(loop, 0)
    for term in (term for term in terms if not term.free.isdisjoint((point.value, loop.value))):
        yield from (pair for arg in term.args for pair in _slopes(arg, point, loop))


def sweeps_in(launch: Launch, parts: Sequence[Part]) -> Iterator[Nest]:
    """The innermost loops, but for those that are unrolled."""
    for nest in (part for part in parts if isinstance(part, Nest) and not _is_short(launch, part, _UNROLLED)):
        yield from list(sweeps_in(launch, nest.parts)) or [nest]


def _is_short(launch: Launch, nest: Nest, most: int) -> bool:
    counts = (each.range(launch.inside(launch.body.axes))[0].count for each in nests_in([nest]))
    return all(count is not None and count <= most for count in counts)


@dataclass(frozen=True)
class Match:
    launch: Launch
    axis: Range
    """That along which a thread's points lie."""
    nests: tuple[Nest, ...]
    """The outermost loops that a thread runs once for all of its points."""
    slides: bool
    """Whether a point reads what its neighbour read in the iteration before."""
    cost: int
    """Of the heaviest loop body, in operations."""


def matches(launch: Launch, axis: Range) -> list[Match]:
    """One, or two if only the sizes tell whether a loop's range moves with the point."""
    plain = _match(launch, axis)
    parts = tuple(_skewed(launch, part, axis.index) for part in launch.body.parts)
    if parts == launch.body.parts:
        return [plain] if plain else []
    skewed = _match(replace(launch, body=replace(launch.body, parts=parts)), axis)
    return [each for each in (plain, skewed) if each and each.slides]


def _match(launch: Launch, axis: Range) -> Match | None:
    space, scanner = launch.space, launch.inside(launch.body.axes)
    nests = tuple(part for part in launch.body.parts if isinstance(part, Nest) and not _is_short(launch, part, SHORT))
    if not nests or any(common_condition(nest, space, scanner) for nest in nests):
        return None
    slides, cost = False, 0
    for sweep in sweeps_in(launch, nests):
        effects = [effect for member in instances([sweep]) for effect in member.body]
        motions = _motions(launch, sweep, axis.index)
        if not motions or any(isinstance(effect, While) for effect in walk(effects)):
            return None
        slides |= any(motion.slides for motion in motions)
        nodes = postorder(operands(effects))
        cost = max(cost, sum(_cost(node) for node in nodes if node.args and node.varies_with(DataName)))
    return Match(launch, axis, nests, slides, cost)


def _motions(launch: Launch, sweep: Nest, point: Expr) -> list[Motion]:
    """Those of the loads that move with the loop. There are none if it also runs along an array that is not shared."""
    found, loop = [], index(sweep.name)
    for access in accesses(effect for member in instances([sweep]) for effect in member.body):
        if access.array in launch.space.private or not any(sweep.name in each.free for each in access.subscripts):
            continue
        if isinstance(access, Store) or not (motion := motion_of(launch, access, point, loop)):
            return []
        found += [motion] if motion.with_loop else []
    return found


def _cost(node: Expr) -> int:
    name = node.value if node.op == "call" else node.op
    return _COSTS.get(name, _LIBRARY_COST if name in LIBM else 1)


def _skewed(launch: Launch, part: Part, point: Expr) -> Part:
    """Count from the point the loops both of whose bounds move with it.

    for k in range(p - r, p + r): f(x[k])   ->   for k in range(-r, r): f(x[p + k])
    """
    if not isinstance(part, Nest):
        return part
    if part not in sweeps_in(launch, [part]):
        parts = tuple(_skewed(launch, inner, point) for inner in part.parts)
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
