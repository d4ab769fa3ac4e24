"""Tiny runs of a region, which host code passes by after a comparison or two, whatever the target.

Asking the cost model would take a good part of such a run, and a launch for each pixel or pair many times as long.
But a target that the user names is to be used, and so is a GPU that has the arrays. So such a call has *patience*.
It launches tiny runs too, and each pays a *toll*, until the patience is used up. Any other launch renews it, and so
does a tiny one that is a step over whole arrays, as in a time loop. This depends on no clock and on no earlier call.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from ...scop.counting import Count, count
from ...scop.expr import FALSE, ZERO, Expr, all_of, const, float_value, maximum, product, select, total
from ...scop.floats import Double
from ...scop.model import Scop
from .costs import covers
from .demands import Origin, seconds_of, traffic
from .glue import PATIENCE, USUAL_TOLL

_TINY = 2e-6
"""Seconds in numba's loops. It is less than queueing a launch takes, and a hundred times the cost model's own time."""
_BYTES_A_LAUNCH = 1 << 18
"""The bus moves these in the 20 µs of a launch that the host waits for. Large arrays are given up that much later."""


@dataclass(frozen=True)
class Smallness:
    """Both are expressions of a region's inputs."""

    is_tiny: Expr = FALSE
    toll: Expr = ZERO
    """0 renews the patience."""


def smallness(scop: Scop, origin: Origin, may_be_step: bool) -> Smallness:
    counts = {statement: count(statement.domain, scop.parameters) for statement in scop.statements}
    rounds = origin.rounds(scop)
    seconds = defaultdict[tuple[Count, Double], float](float)
    for statement in scop.statements:
        seconds[counts[statement], rounds[statement]] += seconds_of(statement)
    is_tiny = all_of(_is_within(*key, _TINY / len(seconds) / each) for key, each in seconds.items() if each)
    if not origin.repeats:
        return Smallness(is_tiny)
    runs = {each: Double(counts[each].estimate) * rounds[each] for each in scop.statements}
    is_step = covers(traffic(scop, runs), scop.interface) if may_be_step else FALSE
    size = total(product(each.stored_shape) * each.itemsize for each in scop.interface.buffers)
    toll = maximum(const(PATIENCE) // maximum(size // _BYTES_A_LAUNCH, PATIENCE // USUAL_TOLL), 1)
    return Smallness(is_tiny, select(is_tiny & ~is_step, toll, 0))


def _is_within(instances: Count, rounds: Double, most: float) -> Expr:
    """In integers if it can be, which are quicker, and which LLVM can reason about."""
    if rounds.node.op == "const":
        return instances.is_at_most(int(most / max(float_value(rounds.node), 1)))
    return Double(instances.estimate) * rounds < most
