"""Make one kernel of a host loop, where a launch for each step would not suit the caches."""

from __future__ import annotations

from dataclasses import replace

from ..ppcg.nesting import body_of, instances, nests_in
from ..ppcg.schedule import Node, Parallel, Placed, Sequential, kernels, loops_of
from ..ppcg.scheduler import Schedule
from ..ppcg.strides import FAR, contiguity, stride
from ..ppcg.wavefronts import Wavefront
from .sweeps import as_sweeps


def merge_loops(schedule: Schedule) -> Schedule:
    nodes = ((_as_written(schedule, node) or node) if isinstance(node, Sequential) else node for node in schedule.nodes)
    return replace(schedule, nodes=tuple(nodes))


def _as_written(schedule: Schedule, loop: Sequential) -> Node | None:
    """One kernel for the whole loop, if it can be tiled in time or is better off in one thread."""
    statements = sorted((s for kernel, _ in kernels([loop]) for s in kernel.statements), key=lambda s: s.position)
    if not set(statements) <= set(schedule.scop.statements) or any(kernel.depth > 1 for kernel, _ in kernels([loop])):
        return None
    if any(isinstance(kernel, Wavefront) for kernel, _ in kernels([loop])):
        return None
    whole = Parallel(tuple(Placed.as_written(statement, 0) for statement in statements), 0)
    if _goes_down_columns(schedule, loop):
        inner = [nest for nest in nests_in(body_of(schedule, whole).parts) if nest.depth]
        arrays = schedule.scop.arrays
        fit = (n.kind != "sequential" and contiguity(instances([n]), n.name, arrays) > 0 for n in inner)
        return whole if inner and all(fit) else None
    if schedule.config.everywhere.time_tiles and all(_is_sweep(kernel) for kernel, _ in kernels([loop])):
        return whole if as_sweeps(schedule.scop, body_of(schedule, whole)) else None
    return None


def _goes_down_columns(schedule: Schedule, loop: Sequential) -> bool:
    """Whether each step is a single loop with a long stride, as in a triangular solve that isl has turned round."""
    if max(statement.depth for kernel, _ in kernels([loop]) for statement in kernel.statements) != 2:
        return False
    arrays = schedule.scop.arrays
    for kernel, _ in kernels([loop]):
        for member in (member for member in kernel.members if member.statement.depth == 2):
            if member.time.is_subset(loops_of(member.statement, [1])):
                accesses = [a.effect for a in member.statement.accesses]
                return any(stride(a, "i0", arrays) == FAR and stride(a, "i1", arrays) == 1 for a in accesses)
    return False


def _is_sweep(kernel: Parallel) -> bool:
    return all(member.time.is_subset(loops_of(member.statement, [0])) for member in kernel.members)
