"""Unroll and jam the loads of a loop, so that a thread has several on their way at once.

Memory delivers its bandwidth only to about 32 KiB of outstanding loads on each multiprocessor. Neither LLVM nor ptxas
unrolls a loop whose step is a run-time value, so each iteration of a team or of a grid would wait for its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from ...scop.effects import Load, Store, Trap, rewrite_one
from ...scop.expr import BYTES, ONE, Expr, Substitution, conjuncts, index, postorder, var
from ...scop.normal.reindexing import slope
from ..plan.nodes import (
    Atomic,
    If,
    Kernel,
    Let,
    Loop,
    Memory,
    Plan,
    Step,
    map_launches,
    map_steps,
    own_operands,
    walk_steps,
)

_MOST_ITERATIONS, _MOST_BYTES = 4, 64
"""That are loaded ahead, and so held in registers. On an H100, twice as many cost more occupancy than they gain,
unless an iteration loads less than a word.
"""
_FULL_ARRAY = 16
"""A kernel with an array of so many registers has none to spare."""
_MOST_NODES = 150
"""A longer body has enough arithmetic to cover the wait."""
_ROOMY_THREADS = 1024
"""So many on a multiprocessor have 64 registers each, in which ptxas keeps 16 loads of doubles on their way."""
_CALLS = ("call", "fdiv")


def batch_loads(plan: Plan) -> Plan:
    """
    for i in range(t, n, T):        for j in range(t, n, 2 * T):
        x = a[i]               ->       x0 = a[j];  if j + T < n: x1 = a[j + T]
        s += x                          s += x0;    if j + T < n: s += x1
    """

    def batched(kernel: Kernel, _: object) -> Kernel:
        arrays = (each.size.value for each in kernel.memories.values() if each.space == "stack")
        if all(extent is ONE for extent in kernel.grid) or max(arrays, default=0) >= _FULL_ARRAY:
            return kernel  # one block has short loops, over arrays in the cache
        if _sums_down_columns(kernel, plan.memories):
            return replace(kernel, least_blocks=_ROOMY_THREADS // kernel.most_threads)
        return replace(kernel, body=map_steps(kernel.body, partial(_batched, plan.memories)))

    return replace(plan, host=map_launches(plan.host, batched))


def fills_a_batch(size: int) -> bool:
    """For a loop that loads so many bytes in each iteration."""
    return 2 * size <= _MOST_BYTES <= _MOST_ITERATIONS * size


def _sums_down_columns(kernel: Kernel, memories: Mapping[str, Memory]) -> bool:
    """Whether all that a thread does is a light sum, in which each iteration begins a new line of the cache.

    ptxas unrolls that loop itself. But it aims at 32 registers, and within those it makes each load wait for the last.
    """
    steps = list(walk_steps(kernel.body))
    loops = [step for step in steps if isinstance(step, Loop) and step.step is ONE]
    if len(loops) != 1 or not all(isinstance(step, Let | Load | Store | If | Loop) for step in steps):
        return False
    nodes = list(postorder([value for step in steps for value in own_operands(step)], lambda node: bool(node.free)))
    if sum(bool(each.free) for each in nodes) > _MOST_NODES or any(each.free and each.op in _CALLS for each in nodes):
        return False
    (loop,) = loops
    offsets = (load.subscripts[0] for _, load in _streamed(loop, memories))
    is_sum = not any(isinstance(step, Store) and step.array in memories for step in walk_steps(loop.body))
    crosses_rows = any(slope(each, loop.index) is None for each in offsets)
    return is_sum and crosses_rows and (loop.stop - loop.start).op != "const"


def _batched(memories: Mapping[str, Memory], loop: Step) -> list[Step] | None:
    if type(loop) is not Loop or loop.hint or loop.step is ONE or not _is_light(loop):
        return None
    loads = dict(_streamed(loop, memories))
    sizes = [BYTES[each.result.type] for each in loads]
    count = min(_MOST_BYTES // sum(sizes), _MOST_ITERATIONS * (2 if sum(sizes) < 4 else 1)) if loads else 1
    if count < 2 or (loop.stop - loop.start).op == "const":
        return None
    first = index(f"{loop.index.value}.batch")
    early: list[Step] = []
    late: list[Step] = []
    for k in range(count):
        here = first + loop.step * k
        values = {each: var(f"{each.result.value}.{k}", each.result.type) for each in loads}
        exists, at = [here < loop.stop] if k else [], Substitution({loop.index: here})
        for original, load in loads.items():
            moved = rewrite_one(load, at)
            early.append(replace(moved, guard=conjuncts(*exists, *moved.guard), result=values[original]))
        body = (Let(step.result, values[step]) if step in loads else step for step in loop.body)
        late.append(If(here < loop.stop, (Let(loop.index, here), *body)))
    return [Loop(first, loop.start, loop.stop, (*early, *late), loop.step * count, "rolled")]


def _is_light(loop: Loop) -> bool:
    steps = list(walk_steps(loop.body))
    nodes = postorder([value for step in steps for value in own_operands(step)], lambda node: bool(node.free))
    is_plain = all(isinstance(step, Let | Load | Store | Atomic | Trap | If) for step in steps)
    return is_plain and sum(bool(each.free) for each in nodes) <= _MOST_NODES


def _streamed(loop: Loop, memories: Mapping[str, Memory]) -> Iterator[tuple[Load, Load]]:
    """The loads that follow from the index alone, and that no iteration overwrites, each also without its `Let`s."""
    changed = {step.array for step in walk_steps(loop.body) if isinstance(step, Store | Atomic)}
    known: dict[Expr, Expr] = {}
    computed: set[str] = set()
    for step in loop.body:
        if isinstance(step, Let):
            known[step.name] = Substitution(known)(step.value)
        elif isinstance(step, Atomic) and step.result:
            computed.add(step.result.value)
        elif isinstance(step, Load):
            load, memory = rewrite_one(step, Substitution(known)), memories.get(step.array)
            needs = {name for value in (*load.guard, *load.subscripts) for name in value.free}
            is_steady = memory and not memory.volatile and step.array not in changed
            if is_steady and not load.in_bounds and loop.index.value in needs and needs.isdisjoint(computed):
                yield step, load
            computed.add(step.result.value)
