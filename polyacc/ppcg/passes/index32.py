"""Compute indices in 32 bits. A GPU needs two to four instructions, and two registers, for a 64-bit one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ...abi.settings import Config
from ...scop.effects import Effect, Load, Store, accesses
from ...scop.expr import FALSE, INVERSE, ONE, ZERO, Expr, Substitution, all_of, any_of, const, minimum, postorder
from ...scop.interface import Assumption, Interface
from ...scop.model import Scop
from ..analysis.value_ranges import Span, ValueRanges
from ..plan.nodes import (
    BLOCK,
    THREAD,
    Kernel,
    Let,
    Loop,
    Plan,
    Step,
    Surroundings,
    map_launches,
    own_operands,
    walk_steps,
)

WIDE = "wide indices"
"""A variant that drops this assumption keeps 64-bit indices."""

_TYPICAL_ELEMENTS = 1 << 24
_NARROWED = frozenset({"add", "sub", "mul", "select", "floordiv", "floormod", "udiv", "urem", "and", "or", "xor"})


def narrow_indices(plan: Plan, scop: Scop, config: Config) -> Plan:
    """Mark what fits in 32 bits at ordinary sizes, and assume that the sizes are ordinary."""
    if WIDE in scop.dropped:
        return plan
    overflows: list[Expr] = []
    typical = _typical_inputs(plan.interface)

    def narrowed(kernel: Kernel, around: Surroundings) -> Kernel:
        if not config.for_kernel(kernel.name).narrow_indices:
            return kernel
        marked, overflow = _marked(kernel, around.loops, typical)
        overflows.append(all_of(condition for condition in around.conditions if not condition.free) & overflow)
        return replace(kernel, narrow=marked)

    host = map_launches(plan.host, narrowed)
    if (broken := any_of(overflows)) is FALSE:
        return replace(plan, host=host)
    assumption = Assumption(broken, "its indices need more than 32 bits", plan.kernels[0].line, WIDE)
    return replace(plan, host=host, assumptions=(*plan.assumptions, assumption))


def _typical_inputs(interface: Interface) -> Substitution:
    """Every size is the same, and the arrays of the highest rank have `_TYPICAL_ELEMENTS`."""
    rank = max([1, *(buffer.rank for buffer in interface.buffers)])
    extent = round(_TYPICAL_ELEMENTS ** (1 / rank))
    values = {name: const(extent, name.type) for name in interface.inputs if name.type in ("i32", "i64")}
    for buffer in interface.buffers:
        values |= {stride: const(buffer.itemsize * extent**k) for k, stride in enumerate(buffer.strides[::-1])}
    return Substitution(values)


def _marked(kernel: Kernel, host_loops: Sequence[Loop], typical: Substitution) -> tuple[frozenset[Expr], Expr]:
    """The operations and the loop indices to narrow, and when that would be wrong."""
    steps = list(walk_steps(kernel.body))
    spans = _spans(kernel, [*host_loops, *steps])
    wide = {step.index for step in steps if isinstance(step, Loop) and _may_carry_loads(step, kernel)}
    sizes = ValueRanges({name: found for name, found in spans.items() if name not in wide}, typical)
    marked: set[Expr] = set()
    relied_on: set[Expr] = set()
    for node in postorder(_index_arithmetic(steps), lambda node: bool(node.free)):
        values = [value for value in (node, *node.args) if value.type == "i64"]
        wanted = node.op in _NARROWED or node.op in INVERSE
        if wanted and node.free and values and all(map(sizes.is_small, values)):
            marked.add(node)
            relied_on.update(values)
    counting: dict[Expr, list[Expr]] = defaultdict(list)
    for loop in (step for step in steps if isinstance(step, Loop)):
        counting[loop.index] += (loop.start, loop.stop, loop.step, loop.index + loop.step)
    for name, values in counting.items():
        if all(map(sizes.is_small, values)):
            marked.add(name)
            relied_on.update(values)
    return frozenset(marked), sizes.too_large(relied_on)


def _may_carry_loads(loop: Loop, kernel: Kernel) -> bool:
    """Whether an iteration may load what the one before it stored. LLVM forwards that only if the index is wide."""
    if loop.step is not ONE or loop.hint:
        return False
    moving = [
        step
        for step in walk_steps(loop.body)
        if isinstance(step, Load | Store) and step.array not in kernel.memories
        if loop.index.value in step.subscripts[0].free
    ]
    stores = [step for step in moving if isinstance(step, Store)]
    return any(a.array == b.array and a.subscripts != b.subscripts for a in moving for b in stores)


def _spans(kernel: Kernel, steps: Iterable[Step]) -> dict[Expr, list[Span]]:
    """All the values that each index has anywhere in the kernel."""
    spans: dict[Expr, list[Span]] = defaultdict(list)
    for axis in range(3):
        spans[THREAD[axis]].append(Span(ZERO, minimum(kernel.block[axis], const(kernel.most_threads))))
        spans[BLOCK[axis]].append(Span(ZERO, kernel.grid[axis]))
    for step in steps:
        if isinstance(step, Let):
            spans[step.name].append(Span(step.value))
        elif isinstance(step, Loop):
            spans[step.index].append(Span(step.start, step.stop))
    return spans


def _index_arithmetic(steps: Iterable[Step]) -> Iterator[Expr]:
    """Bounds, conditions and offsets. The values that the user's code computes are left alone."""
    for step in steps:
        if isinstance(step, Effect):
            yield from (value for access in accesses([step]) for value in (*access.guard, *access.subscripts))
        else:
            yield from own_operands(step)
