"""How a launch is cut into tasks. That follows from its sizes alone, so the number of threads changes no result."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..abi.binary import Choices
from ..abi.pool import MOST_THREADS
from ..ppcg.analysis.loop_bounds import Range, Scanner, most_points, values_of
from ..ppcg.analysis.nesting import Instance, Nest, Part, points_of
from ..ppcg.mapping.launch import Launch
from ..ppcg.mapping.workspace import Workspace
from ..ppcg.plan.nodes import BLOCK, THREAD, Kernel, Step
from ..scop.effects import accesses, operands
from ..scop.expr import ZERO, Expr, ceil_div, const, make, maximum, minimum, postorder, power_of_two, select
from ..scop.floats import Double, exceeds, float_product, float_total, volume
from ..scop.functions import LIBM
from ..scop.names import HostIndex
from ..scop.work import has_opaque_loop, opaque_rounds

TASK, WORKER = BLOCK[0], THREAD[0]
MOST_DOUBLINGS = 6
MOST_TASKS = 1 << MOST_DOUBLINGS
WORTH_THREADS = 200_000
"""The cost of a launch, counted in accesses, below which waking other threads takes longer than it saves."""
_SLOW_OPERATION, _ROUND = 30, 2


@dataclass(frozen=True)
class Limits:
    """The part of a loop's range that is wanted."""

    start: Expr
    stop: Expr

    def within(self, bounds: Range | Limits) -> Limits:
        return Limits(maximum(self.start, bounds.start), minimum(self.stop, bounds.stop))

    def whole(self, unit: int) -> Expr:
        """The end of the last whole unit."""
        return self.start + maximum(self.stop - self.start, 0) // unit * unit


def cost(launch: Launch) -> Expr:
    """The work of a launch, roughly, as a double that counts accesses."""
    at_point = launch.scanner.knowing(*(axis.index for axis in launch.axes.values()))
    points = volume(axis.extent for axis in launch.axes.values())
    return float_product([points, cost_of(launch, launch.body.parts, at_point)])


def cost_of(launch: Launch, parts: Sequence[Part], scanner: Scanner) -> Expr:
    members = [part for part in parts if isinstance(part, Instance)]
    opaque = [member for member in members if has_opaque_loop(member.statement)]
    terms = [const(sum(_weight(member) for member in members if member not in opaque), "double")]
    for member in opaque:
        rounds = opaque_rounds(member.body, launch.space.scop.arrays)
        terms.append(float_product([rounds, const(_weight(member) + _ROUND, "double")]))
    for nest in (part for part in parts if isinstance(part, Nest)):
        # A loop within a tile has far fewer iterations than the values that it takes in all the tiles.
        span, most = launch.span(nest), most_points(values_of(points_of([nest]), nest.name, scanner.names))
        count = select(span.guard, minimum(span.extent, most) if most else span.extent, 0)
        terms.append(float_product([volume([count]), cost_of(launch, nest.parts, scanner.knowing(span.index))]))
    return float_total(terms)


def _weight(instance: Instance) -> int:
    nodes = list(postorder(operands(instance.body), lambda node: not node.varies_only_with(HostIndex)))
    slow = sum(node.op == "call" and node.value in LIBM for node in nodes if node.free)
    return len(list(accesses(instance.body))) + len(nodes) // 8 + slow * _SLOW_OPERATION


def log2(number: Expr, most: int) -> Expr:
    """That of a double, rounded down and kept between 0 and `most`. It is the exponent's bits."""
    return minimum(maximum(make("bitcast", "i64", number) // (1 << 52) - 1023, 0), most)


def doublings(work: Expr) -> Expr:
    """The binary logarithm of the number of tasks that `work` is good for."""
    shares = (Double(work) * (4 / WORTH_THREADS)).node
    return select(exceeds(work, WORTH_THREADS), log2(shares, MOST_DOUBLINGS), 0)


class Cuts:
    """Halves the axes of a box, one axis after another, until there are `2 ** most` pieces or no more can be made."""

    def __init__(self, most: Expr) -> None:
        self._left, self._made = most, ZERO

    @property
    def tasks(self) -> Expr:
        return power_of_two(self._made)

    def cut(self, axis: Range, unit: int = 1, most: int = MOST_DOUBLINGS) -> Limits:
        """The task's part of `axis`, which is a multiple of `unit` long, after at most `most` halvings."""
        units = ceil_div(axis.extent, unit)
        own = minimum(self._left, log2(volume([units]), most))
        piece = make("lshr", "i64", TASK, self._made) & (power_of_two(own) - 1)
        self._left, self._made = self._left - own, self._made + own
        start, stop = (axis.start + make("lshr", "i64", units * end, own) * unit for end in (piece, piece + 1))
        return Limits(start, minimum(stop, axis.stop))


def make_kernel(launch: Launch, summary: Iterable[str], tasks: Expr, steps: Iterable[Step], choices: Choices) -> Kernel:
    return launch.space.kernel(launch.line, ", ".join(summary), steps, [tasks], 1, choices)


def place_private(space: Workspace, slot: Expr = ZERO, slots: int = 1) -> None:
    """Each thread needs one copy of the temporaries that belong to a point, or one for each of `slots` points."""
    for name in space.private:
        if space.fits_stack(name):
            space.put_on_stack(name, slot, slots)
        else:
            space.put_in_slabs(name, WORKER, MOST_THREADS)
