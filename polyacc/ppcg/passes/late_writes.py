"""Spare the copy of an array that a region writes only after all that can trap."""

from __future__ import annotations

from dataclasses import replace

from ..plan.nodes import Memory, Plan, launches_may_trap, map_launches, unless_set
from .trap_precheck import written_by

_FLAG = "status.trapped"
"""The trap flag, for kernels during which it cannot change, and which may so read it through the cache."""


def guard_late_writes(plan: Plan) -> Plan:
    """
    save x; launch(may trap); launch(x += ...)   ->   launch(may trap); launch(if not trapped: x += ...)
    """
    split = max((k + 1 for k, step in enumerate(plan.host) if launches_may_trap([step])), default=0)
    early, late = plan.host[:split], plan.host[split:]
    buffers = {name: buffer for name, memory in plan.memories.items() if (buffer := memory.buffer)}
    spoilt = {buffers[name] for name in written_by(early) & buffers.keys()}
    names = {
        name for name in written_by(late) & buffers.keys() if buffers[name] not in spoilt and not buffers[name].is_new
    }
    if not early or not names:
        return plan
    guarded = map_launches(late, lambda kernel, _: unless_set(_FLAG, kernel))  # one may rely on what another stores
    return replace(
        plan,
        memories={**plan.memories, _FLAG: Memory("status", "i32")},
        host=(*early, *guarded),
        written_late=frozenset(buffers[name] for name in names),
    )
