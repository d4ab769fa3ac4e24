"""Make one kernel of a host loop, where a launch for each step would not suit the caches."""

from __future__ import annotations

from dataclasses import replace

from ..ppcg.analysis.nesting import body_of
from ..ppcg.analysis.stencil import by_rows, is_time_loop
from ..ppcg.analysis.wavefronts import Wavefront
from ..ppcg.scheduling.schedule import Parallel, Placed, Schedule, Sequential, kernels, statements_in


def gather_time_loops(schedule: Schedule) -> Schedule:
    """Hand each time loop around a stencil to the mapping as one kernel, which it then tiles in time."""
    nodes = ((_in_time_tiles(schedule, n) or n) if isinstance(n, Sequential) else n for n in schedule.nodes)
    return replace(schedule, nodes=tuple(nodes))


def in_one_kernel(schedule: Schedule, loop: Sequential) -> Parallel | None:
    """The whole loop in the order of the source, unless an earlier pass has made something else of it."""
    statements = statements_in([loop])
    if not set(statements) <= set(schedule.scop.statements):
        return None
    if any(kernel.depth > 1 or isinstance(kernel, Wavefront) for kernel, _ in kernels([loop])):
        return None
    return Parallel(tuple(Placed.as_written(statement, 0) for statement in statements), 0)


def _in_time_tiles(schedule: Schedule, loop: Sequential) -> Parallel | None:
    whole = in_one_kernel(schedule, loop) if is_time_loop(loop) else None
    return whole if whole and by_rows(schedule.scop, body_of(schedule, whole)) else None
