"""A bound on the memory that a schedule spends on expanded scalars and scratch arrays.

Splitting a nest can give far better kernels, at the price of storing what passes between them. For
all the distances between two sets of points, say, that is more than a machine has.
"""

from dataclasses import replace

from ...scop import limits
from ...scop.expr import BYTES, product, total
from ...scop.interface import Assumption
from ...scop.model import Scop
from ..plan.nodes import Plan
from ..scheduling.scheduler import FRUGAL


def bound_temporaries(plan: Plan, scop: Scop, on_host: bool) -> Plan:
    """A device can simply refuse an allocation. The host would start to swap, so there the bound always holds."""
    expanded = [
        memory.size * BYTES[memory.type]
        for name, memory in plan.memories.items()
        if (array := scop.arrays.get(name)) and array.scope and array.scope + len(array.extents) > 1
    ]
    if not expanded or (FRUGAL in scop.dropped and not on_host):
        return plan
    given = total(product(each.buffer.stored_shape) * each.buffer.itemsize for each in plan.transfers)
    spare = limits.TEMPORARY_BYTES if on_host else limits.DEVICE_TEMPORARY_BYTES
    too_much = total(expanded) > given * limits.TEMPORARY_FACTOR + spare
    reason = "in parallel, its scalars and scratch arrays would take far more memory than its arguments"
    assumption = Assumption(too_much, reason, plan.kernels[0].line, None if FRUGAL in scop.dropped else FRUGAL)
    return replace(plan, assumptions=(*plan.assumptions, assumption))
