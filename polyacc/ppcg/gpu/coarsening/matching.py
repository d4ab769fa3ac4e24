"""Find the inner loops whose loads neighbouring points can share, and how each load moves with the point."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ....scop.effects import Load, Store, While, accesses, operands, walk, written
from ....scop.expr import FALSE, ONE, Expr, Substitution, const, index, postorder
from ....scop.functions import LIBM
from ....scop.names import SCHEDULED, DataName
from ....scop.polynomials import Polynomial
from ...analysis.linear import Linear
from ...analysis.loop_bounds import Range
from ...analysis.nesting import Nest, instances, nests_in
from ...mapping.launch import Launch
from ...mapping.unswitching import common_condition
from ...scheduling.reorder_policy import ReorderPolicy
from ..teams import SHORT
from .reshaping import innermost_loops, skew_bands, unroll_inner_loops

_COSTS = {"fdiv": 10, "sqrt": 10, "floordiv": 10, "floormod": 10}
_LIBRARY_COST = 30
"""Both in plain operations, roughly."""


@dataclass(frozen=True)
class Motion:
    """How a load's element changes with the point `p` and the loop's index `k`. It is a function of `a p + b k`."""

    with_point: int
    with_loop: int
    phases: Expr = ONE
    """If it slides: the iterations after which a point reads what its neighbour does, as in `x[p * phases + k]`."""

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
    sliding = (Motion(1, sign) for sign in (1, -1) if all(b == sign * a for a, b in slopes))
    return next(sliding, None) or _decimating(access, point, loop)


def _decimating(access: Load, point: Expr, loop: Expr) -> Motion | None:
    moving, *others = (each for each in access.subscripts if not each.free.isdisjoint((point.value, loop.value)))
    across, onwards = (Polynomial.of(Substitution({k: k + 1})(moving) - moving).value for k in (point, loop))
    if others or across.free or onwards not in (ONE, const(-1)) or (across > 1) is FALSE:
        return None
    return Motion(1, onwards.value, across)


def _slopes(root: Expr, point: Expr, loop: Expr) -> Iterator[tuple[int, int]]:
    """Those of each linear form in an expression, which may go through a clamp or a remainder."""
    terms = dict(Linear.of(root).terms)
    yield terms.get(point, 0), terms.get(loop, 0)
    for term in (term for term in terms if not term.free.isdisjoint((point.value, loop.value))):
        yield from (pair for arg in term.args for pair in _slopes(arg, point, loop))


def _is_short(launch: Launch, nest: Nest) -> bool:
    counts = (each.range(launch.inside(launch.body.axes))[0].count for each in nests_in([nest]))
    return all(count is not None and count <= SHORT for count in counts)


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
    phases: Expr
    """Of the loads that slide. With several, each innermost loop is run phase by phase (a polyphase filter)."""


def matches(launch: Launch, axis: Range, policy: ReorderPolicy) -> list[Match]:
    """One, or two if only the sizes tell whether a loop's range moves with the point."""
    unrolled = tuple(unroll_inner_loops(launch, part, policy) for part in launch.body.parts)
    skewed = tuple(skew_bands(launch, part, axis.index) for part in unrolled)
    bodies = (replace(launch.body, parts=parts) for parts in dict.fromkeys((unrolled, skewed)))
    found = filter(None, (_match(replace(launch, body=body), axis) for body in bodies))
    return [each for each in found if each.slides or skewed == unrolled]


def _match(launch: Launch, axis: Range) -> Match | None:
    space, scanner = launch.space, launch.inside(launch.body.axes)
    nests = tuple(part for part in launch.body.parts if isinstance(part, Nest) and not _is_short(launch, part))
    if not nests or any(common_condition(nest, space, scanner) for nest in nests):
        return None
    phases, cost = set[Expr](), 0
    for sweep in innermost_loops(nests):
        effects = [effect for member in instances([sweep]) for effect in member.body]
        motions = _motions(launch, sweep, axis.index)
        if not motions or any(isinstance(effect, While) for effect in walk(effects)):
            return None
        own = {motion.phases for motion in motions if motion.slides}
        if own - {ONE} and not _has_free_order(sweep):
            return None
        phases |= own
        nodes = postorder(operands(effects))
        cost = max(cost, sum(_cost(node) for node in nodes if node.args and node.varies_with(DataName)))
    return Match(launch, axis, nests, bool(phases), cost, next(iter(phases), ONE)) if len(phases) < 2 else None


def _has_free_order(sweep: Nest) -> bool:
    return sweep.kind == "reduction" and not any(each.op == "select" or each.narrows for each in sweep.reductions)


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
