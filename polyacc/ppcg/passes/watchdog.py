"""Keep each launch short on a GPU that drives a display, whose watchdog would end a long one and the context with it.

The time of a block is bounded from the kernel's code, in clock cycles of a multiprocessor that runs no other block.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ...abi.chip import Chip
from ...scop.effects import Effect, Load, Store, Trap, While
from ...scop.expr import (
    FALSE,
    ONE,
    ZERO,
    Expr,
    Substitution,
    all_of,
    any_of,
    ceil_div,
    const,
    index,
    make,
    maximum,
    minimum,
    postorder,
    product,
    select,
    var,
)
from ...scop.floats import exceeds, float_total, volume
from ...scop.functions import LIBM
from ...scop.interface import Assumption
from ...scop.names import HostIndex
from ..analysis.extremes import Extremes
from ..plan.async_copy import Copy
from ..plan.nodes import (
    BLOCK,
    THREAD,
    Atomic,
    If,
    Kernel,
    Let,
    Loop,
    Memory,
    OpenLoop,
    Plan,
    Step,
    Surroundings,
    for_range,
    load,
    map_launches,
    own_operands,
    store,
    walk_steps,
)
from ..plan.tensor_cores import MatrixProduct

_CYCLES_A_SECOND = 1e9
_SHARE = 0.25
"""Of the watchdog's time, for one launch. The rest is for the errors of the estimate."""

# The cycles that a thread waits for a result, and those for which each thread occupies the multiprocessor.
# They are round figures for a GeForce card, which has 2 units for float64 beside 64 or 128 for float32.
_OPERATION, _DOUBLE = (2, 1 / 64), (20, 1 / 2)
_GLOBAL, _CACHED = (200, 2), (10, 1 / 32)
_DIVISION, _FUNCTION = 10, 50
"""In operations."""
_ATOMIC = 2
"""All the multiprocessors may be waiting for one address, which takes this many cycles for each update."""

_RESIDENT_THREADS = 2048
_SPENT = "watchdog.spent"
_FOR_EVER = const(float("inf"), "double")
_FIRST = tuple(index(HostIndex(f"h.first.{axis}")) for axis in "xyz")


def slice_long_launches(plan: Plan, chip: Chip) -> Plan:
    """Launch a long kernel in slices of its grid, and assume that no single block takes too long.

        launch(grid)   ->   for first in range(0, grid, most): launch(min(most, grid - first)), with block += first

    A loop that the data ends has no bound. It counts its cycles as it runs, and traps when they run out.
    """
    if not chip.watchdog_seconds:
        return plan
    assumptions = list(plan.assumptions)

    def sliced(kernel: Kernel, around: Surroundings) -> Step:
        loops = [for_range(b.name, b.value, b.value + 1, []) if isinstance(b, Let) else b for b in around.bindings]
        launch = _Launch(kernel, plan.memories, chip, [loop.index for loop in loops])
        is_too_long = _ever(all_of(around.conditions) & launch.is_too_long, loops)
        reason = "one block of a kernel could run long enough for the display's watchdog to end it"
        assumptions.append(Assumption(is_too_long, reason, kernel.line))
        return launch.sliced()

    host = map_launches(plan.host, sliced)
    return replace(plan, host=host, assumptions=tuple(each for each in assumptions if each.broken is not FALSE))


def _ever(condition: Expr, loops: Sequence[Loop]) -> Expr:
    """In the first, the middle or the last iteration of each loop. A kernel's work peaks at one of these, or nearly."""
    for loop in reversed(loops):
        last = ceil_div(loop.stop - loop.start, loop.step) - 1
        samples = (loop.start + number * loop.step for number in (ZERO, last // 2, last))
        if loop.index.value in condition.free:
            condition = any_of([Substitution({loop.index: sample})(condition) for sample in samples])
    return condition


@dataclass(frozen=True)
class _Scope:
    """The indices that have a value at some step. Each loop's gets a new name, as loops may share one."""

    values: Mapping[Expr, Expr]
    spans: Mapping[Expr, tuple[Expr, Expr]]

    def value(self, node: Expr) -> Expr:
        return Substitution(self.values)(node)

    def defining(self, step: Let) -> _Scope:
        return _Scope({**self.values, step.name: self.value(step.value)}, self.spans)

    def entering(self, loop: Loop) -> _Scope:
        name = index(f"w{len(self.spans)}")
        span = self.value(loop.start), self.value(loop.stop) - 1
        return _Scope({**self.values, loop.index: name}, {**self.spans, name: span})

    def varies_by_thread(self, nodes: Iterable[Expr], host: Iterable[Expr]) -> bool:
        """A value that is loaded counts as varying."""
        uniform = {name.value for name in host}
        for name, ends in self.spans.items():
            if name not in THREAD and all(end.free <= uniform for end in ends):
                uniform.add(name.value)
        return not all(self.value(node).free <= uniform for node in nodes)


class _Launch:
    def __init__(self, kernel: Kernel, memories: Mapping[str, Memory], chip: Chip, host: Sequence[Expr]) -> None:
        """`host` has the indices of the host's loops."""
        self._kernel, self._memories, self._chip, self._host = kernel, {**memories, **kernel.memories}, chip, host
        self._limit = _number(chip.watchdog_seconds * _SHARE * _CYCLES_A_SECOND)
        self._is_opaque = any(isinstance(step, While | OpenLoop) for step in walk_steps(kernel.body))
        self._numbers = itertools.count()
        block = (minimum(extent, kernel.most_threads) for extent in kernel.block)
        extents = zip((*BLOCK, *THREAD), (*kernel.grid, *block), strict=True)
        self._inside = _Scope({}, {name: (ZERO, extent - 1) for name, extent in extents})
        self._cycles = self._of_steps(kernel.body, self._inside, set())

    @property
    def is_too_long(self) -> Expr:
        return ~exceeds(self._limit, self._cycles)

    def sliced(self) -> Step:
        kernel, multiprocessors = self._kernel, self._chip.multiprocessors
        fitting = make("fdiv", "double", self._limit, float_total([self._cycles, _number(1)]))
        each = maximum(make("fptosi", "i64", fitting), 1)
        if self._is_opaque:  # few blocks, so that each of them has long
            each = minimum(each, ceil_div(const(_RESIDENT_THREADS), kernel.most_threads))
            sharing = minimum(each, ceil_div(product(kernel.grid), multiprocessors))
            body = self._metered(kernel.body, self._inside, make("fdiv", "double", self._limit, volume([sharing])))
            memories = {**kernel.memories, _SPENT: Memory("stack", "double")}
            kernel = replace(kernel, memories=memories, body=(store(_SPENT, 0, _number(0)), *body))
        room, grid, loops, shifts = each * multiprocessors, list(kernel.grid), [], []
        for axis, (extent, first) in enumerate(zip(kernel.grid, _FIRST, strict=True)):
            if extent is not ONE:
                grid[axis] = minimum(extent - first, room)
                loops.append(for_range(first, 0, extent, [], room))
                shifts.append(Let(BLOCK[axis], BLOCK[axis] + first))
                room = maximum(room // extent, 1)
        part = grid[0], grid[1], grid[2]
        step: Step = replace(kernel, grid=part, whole_grid=kernel.grid, body=(*shifts, *kernel.body))
        for loop in loops:
            step = replace(loop, body=(step,))
        return step

    def _metered(self, steps: Iterable[Step], scope: _Scope, allowance: Expr) -> Iterator[Step]:
        """while True: f; if not again: break   ->   ...; spent += cycles of f; if spent > allowance: trap, break"""
        for step in steps:
            match step:
                case Let():
                    scope = scope.defining(step)
                case OpenLoop():
                    meter, is_out = self._meter(step, scope, allowance, ~step.until)
                    body = (*self._metered(step.body, scope.entering(step), allowance), *meter)
                    step = replace(step, body=body, until=step.until | is_out)
                case Loop():
                    step = replace(step, body=tuple(self._metered(step.body, scope.entering(step), allowance)))
                case If():
                    arms = (tuple(self._metered(arm, scope, allowance)) for arm in (step.body, step.otherwise))
                    step = If(step.condition, *arms)
                case While():
                    meter, is_out = self._meter(step, scope, allowance, step.again)
                    inner = [each for each in self._metered(step.body, scope, allowance) if isinstance(each, Effect)]
                    step = replace(step, body=(*inner, *meter), again=step.again & ~is_out)
            yield step

    def _meter(self, loop: While | OpenLoop, scope: _Scope, allowance: Expr, again: Expr) -> tuple[list[Effect], Expr]:
        """The effects that end a round, and whether the time has run out."""
        before = var(f"spent{next(self._numbers)}", "double")
        spent = float_total([before, self._of_step(loop, scope, set())])
        is_out = again & exceeds(spent, allowance)
        return [load(_SPENT, 0, before), store(_SPENT, 0, spent), Trap((is_out,), loop.line)], is_out

    def _of_steps(self, steps: Iterable[Step], scope: _Scope, computed: set[Expr]) -> Expr:
        """The cycles of a block. What is `computed` already costs nothing again."""
        parts = []
        for step in steps:
            parts.append(self._of_step(step, scope, computed))
            scope = scope.defining(step) if isinstance(step, Let) else scope
        return float_total(sorted(parts, key=lambda part: part.op != "const"))

    def _of_step(self, step: Step, scope: _Scope, computed: set[Expr]) -> Expr:
        """A loop that the data ends counts with one round."""
        own = self._of_arithmetic(own_operands(step), computed)
        match step:
            case Loop():
                body = self._of_steps(step.body, scope.entering(step), set(computed))
                each = float_total([body, _number(self._paid(_OPERATION))])
                return float_total([own, make("fmul", "double", self._rounds(step, scope), each)])
            case If():
                arms = [self._of_steps(arm, scope, set(computed)) for arm in (step.body, step.otherwise)]
                return float_total([own, float_total(arms) if step.condition.free else select(step.condition, *arms)])
            case While():
                return float_total([own, self._of_steps(step.body, scope, computed), _number(self._paid(_OPERATION))])
            case Load() | Store() | Atomic() | Copy():
                return float_total([own, _number(self._paid(self._of_access(step, scope)))])
            case MatrixProduct():
                products = 2 * step.rows * step.columns * step.instruction.depth
                is_double = self._memories[step.sum].type == "double"
                return _number(products * self._paid(_DOUBLE if is_double else _OPERATION))
        return own

    def _of_access(self, access: Load | Store | Atomic | Copy, scope: _Scope) -> tuple[float, float]:
        space = self._memories[access.array].space if access.array in self._memories else "status"
        if isinstance(access, Atomic):
            return _GLOBAL[0], _ATOMIC * (1 if space == "shared" else self._chip.multiprocessors)
        if space == "stack":
            return 0, 0
        return _GLOBAL if space != "shared" and scope.varies_by_thread(access.subscripts, self._host) else _CACHED

    def _of_arithmetic(self, roots: Iterable[Expr], computed: set[Expr]) -> Expr:
        cycles = 0.0
        for node in postorder(roots, lambda node: node not in computed):
            if node.args and node.free and node not in computed:
                is_division = node.op.endswith(("div", "rem", "mod")) or node.value == "sqrt"
                count = _FUNCTION if node.op == "call" and node.value in LIBM else _DIVISION if is_division else 1
                is_double = "double" in (node.type, node.args[0].type) and node.op != "select"
                cycles += count * self._paid(_DOUBLE if is_double else _OPERATION)
            computed.add(node)
        return _number(cycles)

    def _paid(self, cost: tuple[float, float]) -> float:
        latency, occupancy = cost
        return latency + occupancy * self._kernel.most_threads

    def _rounds(self, loop: Loop, scope: _Scope) -> Expr:
        """The greatest trip count in any thread."""
        if isinstance(loop, OpenLoop):
            return _number(1)
        within = Extremes(scope.spans, self._host)
        length, step = within.most(scope.value(loop.stop - loop.start)), within.least(scope.value(loop.step))
        return volume([ceil_div(maximum(length, 0), maximum(step or ONE, 1))]) if length else _FOR_EVER


def _number(value: float) -> Expr:
    return const(value, "double")
