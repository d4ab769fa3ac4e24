"""Memory planning: temporaries whose lives do not overlap take turns in one allocation, as numba's do on the heap."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from ...scop.expr import BYTES, ceil_div, maximum
from ..plan.nodes import Kernel, Plan, Primitive, Step, kernels_in


@dataclass(frozen=True, eq=False)
class Release(Primitive):
    """Nothing uses this memory any more."""

    memory: str


def share_temporaries(plan: Plan, parameters: Callable[[Kernel], Iterable[object]], releases: bool) -> Plan:
    """A life is counted in the outermost steps of the host program, by the `parameters` of their kernels.

    With `releases`, an allocation is given back after its last step, before later ones touch their own pages.
    """
    memories, lives = dict(plan.memories), dict[str, list[int]]()
    for position, step in enumerate(plan.host):
        for name in (each for kernel in kernels_in([step]) for each in parameters(kernel) if isinstance(each, str)):
            if "." not in name and memories[name].space == "global" and memories[name].size.op != "const":
                lives.setdefault(name, []).append(position)
    ends: dict[str, int] = {}
    for name, life in lives.items():
        owner = next((other for other, end in ends.items() if end < life[0]), name)
        ends[owner] = life[-1]
        if owner != name:
            guest, host = memories[name], memories[owner]
            size = maximum(host.size, ceil_div(guest.size * BYTES[guest.type], BYTES[host.type]))
            memories[owner], memories[name] = replace(host, size=size), replace(guest, within=owner)
    host_steps: list[Step] = []
    for position, step in enumerate(plan.host):
        is_early = releases and position < len(plan.host) - 1
        host_steps += [step, *(Release(name) for name, end in ends.items() if end == position and is_early)]
    return replace(plan, memories=memories, host=tuple(host_steps))
