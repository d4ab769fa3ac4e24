"""Questions about the blocks of numba's IR."""

from __future__ import annotations

from typing import Any

from numba.core import analysis, ir
from numba.core.unsafe import eh

from ....scop.flow import Flow


def liveness(blocks: dict[int, Any]) -> dict[int, set[str]]:
    """The variables that are live at the start of each block."""
    uses = analysis.compute_use_defs(blocks)
    live = {label: set(uses.usemap[label]) for label in blocks}
    flow, changed = control_flow(blocks), True
    while changed:
        changed = False
        for label in reversed(flow.order):
            size = len(live[label])
            for target in flow.successors[label]:
                live[label] |= live[target] - uses.defmap[label]
            changed |= len(live[label]) != size
    return live


def control_flow(blocks: dict[int, Any]) -> Flow[int]:
    return Flow(min(blocks), {label: block.terminator.get_targets() for label, block in blocks.items()})


def dominates(flow: Flow[int], earlier: int, later: int) -> bool:
    """Whether every way to `later` leads through `earlier`."""
    return earlier == flow.order[0] or flow.order[0] not in flow.reaching([later], stop=earlier)


def is_in_try(block: Any) -> bool:
    """numba catches what is raised in a block, and only there, if the block ends by checking for an exception."""
    values = (assignment.value for assignment in block.find_insts(ir.Assign))
    return any(isinstance(value, ir.Global) and value.value is eh.exception_check for value in values)


def raising_blocks(blocks: dict[int, Any]) -> set[int]:
    """The blocks from which only a `raise` can follow."""
    raising = {
        label for label, block in blocks.items() if isinstance(block.terminator, ir.StaticRaise | ir.DynamicRaise)
    }
    while more := {
        label
        for label, block in blocks.items()
        if label not in raising and raising.issuperset(block.terminator.get_targets() or [None])
    }:
        raising |= more
    return raising
