"""A region for the host. It works in place, so its `run` also checks the assumptions and can undo a trap."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Iterable
from dataclasses import replace

from ..abi import layouts
from ..abi.binary import BROKEN, DONE, INTERRUPTED, NO_MEMORY, TRAPPED
from ..abi.pool import Copy, PoolState
from ..abi.target import Target, TargetKind
from ..abi.timers import Timer, Watch
from ..codegen.host import HeapHostWriter, byte_size, temporaries
from ..codegen.kernel import Signature
from ..codegen.text import Module
from ..ppcg.passes.lifetimes import Release
from ..ppcg.plan.nodes import STATUS, Kernel, Loop, Pause, Plan, Step, kernels_in, walk_steps
from ..scop.effects import While
from ..scop.expr import BYTES, ONE, Expr, any_of
from ..scop.floats import exceeds
from .kernel import TaskWriter, arena_bytes, call_task, is_small
from .tasks import WORTH_THREADS
from .undo import Saved, Undo

_LINE = 64
_ARENAS = ".arenas"
_SHARED_COPY_BYTES, _HUGE_BYTES, _HUGE_PAGE = 1 << 20, 8 << 20, 2 << 20


def _has_short_steps(plan: Plan) -> bool:
    """Whether a host loop launches a kernel that has no loop.

    Only then is the host program worth optimising. Elsewhere that saves 0.1 µs a launch, for a fifth of the build.
    """
    repeated = (kernel for step in walk_steps(plan.host) if isinstance(step, Loop) for kernel in kernels_in(step.body))
    return any(map(is_small, repeated))


class CpuHostWriter(HeapHostWriter):
    """`run(frame, pool)`, with the clock readings that a profile asks for.

    The binary's own `watch` points at the timers, so calls that never come through Python are timed too.
    """

    def __init__(self, module: Module, plan: Plan, signatures: dict[Kernel, Signature], undo: Undo) -> None:
        self._undo = undo
        target = Target(TargetKind.CPU, True)
        self._copies = {(each.array, restore): each.copy(restore) for each in undo.arrays for restore in (False, True)}
        helpers = [*kernels_in(undo.precheck or ()), *self._copies.values()]
        super().__init__(module, plan, signatures | {k: TaskWriter(module, plan, k, target).write() for k in helpers})
        module.include(layouts.read(__package__, "pool.ll", pool=PoolState, copy=Copy))
        module.add(f"@watch = global [{len(Watch._fields_)} x ptr] zeroinitializer")
        self._threads = self.function.at_entry("alloca i64")
        self._addresses[_ARENAS] = self.function.at_entry("alloca ptr")
        self._timed = [kernel for kernel in plan.kernels if kernel.summary]
        self._region_timer, self._kernel_timers = self._watched("region"), self._watched("kernels")
        self._started = self.function.at_entry("alloca i64")
        self._start_timer(self._region_timer)

    def status_address(self) -> str:
        return self.function.word("%frame", self.plan.interface.trap_word)

    def special(self, step: Step) -> None:
        if isinstance(step, Release):
            self.function.call("void", "free", f"ptr {self.global_address(step.memory)}")
            self.function.do(f"store ptr null, ptr {self._addresses[step.memory]}")
        elif not isinstance(step, Kernel):
            assert isinstance(step, Pause)
            with self.function.when(self._has_trapped("eq")):
                self._poll()
        elif step in self._timed:
            self._start_timer(self._kernel_timers)
            self._call_or_launch(step)
            self._stop_timer(self._kernel_timers, self._timed.index(step))
        else:
            self._call_or_launch(step)

    def _call_or_launch(self, step: Kernel) -> None:
        """A launch of one task is a plain call, which is all that small sizes pay."""
        self._count_launch()
        function, arguments = self.function, list(map(self.argument, self.signatures[step]))
        arguments = [f"ptr {self._first_arena()}"] * bool(arena_bytes(step)) + arguments

        def in_pool() -> None:
            words = function.at_entry(f"alloca [{len(arguments)} x i64]")
            for position, argument in enumerate(arguments):
                function.store_word(argument, words, position)
            with self.scope():
                self.launch(step, words)

        if step.grid[0] is ONE:
            call_task(function, step, "0", "0", arguments)
            return
        with function.when(self.value(step.grid[0].equals(1)), in_pool):
            call_task(function, step, "0", "0", arguments)

    def _loop(self, loop: Loop) -> None:
        super()._loop(replace(loop, hint="rolled") if kernels_in(loop.body) else loop)

    def launch(self, kernel: Kernel, arguments: str) -> None:
        function = self.function
        self._count_threads("true")
        threads = function.let(f"load i64, ptr {self._threads}")
        tasks = self.typed(kernel.grid[0])
        run = "try" if any(isinstance(step, While) for step in walk_steps(kernel.body)) else "run"
        function.do(f'call void @pool.{run}(ptr %pool, ptr @"{kernel.name}", ptr {arguments}, {tasks}, i64 {threads})')

    def _count_threads(self, wanted: str) -> None:
        """Start the pool, once in a run and only if a launch is large."""
        function = self.function
        unknown = function.let(f"icmp eq i64 {function.let(f'load i64, ptr {self._threads}')}, 0")
        with function.when(function.let(f"and i1 {wanted}, {unknown}")):
            count = function.let("call i64 @pool.start(ptr %pool)")
            function.do(f"store i64 {count}, ptr {self._threads}")
            self.fail_if(function.let(f"icmp slt i64 {count}, 0"), INTERRUPTED)

    def _allocate_arenas(self) -> None:
        """One for each thread, so their number is settled first."""
        function = self.function
        if not (size := max(map(arena_bytes, self.plan.kernels), default=0)):
            return
        self._count_threads(self.value(exceeds(self.plan.work, WORTH_THREADS)))
        started = function.let(f"load i64, ptr {self._threads}")
        threads = function.call("i64", "llvm.smax.i64", f"i64 {started}", "i64 1")
        function.do(f"store i64 {threads}, ptr {self._threads}")
        total = function.let(f"mul i64 {threads}, {size}")
        self._allocate(_ARENAS, function.let(f"add i64 {total}, {_LINE}"), NO_MEMORY)

    def _first_arena(self) -> str:
        return self._aligned(self.global_address(_ARENAS), _LINE)

    def _aligned(self, address: str, unit: int) -> str:
        last = self.function.let(f"getelementptr i8, ptr {address}, i64 {unit - 1}")
        return self.function.call("ptr", "llvm.ptrmask.p0.i64", f"ptr {last}", f"i64 {-unit}")

    def _ask_for_huge_pages(self, name: str, size: Expr) -> None:
        """A large block is new at each call, and the faults of small pages take several times as long as filling it."""
        if (advice := getattr(mmap, "MADV_HUGEPAGE", None)) is None:
            return
        with self.function.when(self.value(size >= _HUGE_BYTES)), self.scope():
            first, length = self._aligned(self.global_address(name), _HUGE_PAGE), (size // _HUGE_PAGE - 1) * _HUGE_PAGE
            self.function.call("i32", "madvise", f"ptr {first}", self.typed(length), f"i32 {advice}")

    def write(self) -> None:
        function, plan, undo = self.function, self.plan, self._undo
        function.do(f"store i64 0, ptr {self._threads}")
        self._clear_addresses()
        self.fail_if(self.value(any_of(assumption.broken for assumption in plan.assumptions)), BROKEN)
        marked = [saved for saved in undo.arrays if not saved.transfer.solid]
        for name, memory in temporaries(plan).items():
            is_marks = any(name == saved.marks for saved in marked)
            self._allocate(name, self.value(byte_size(memory) + 1), NO_MEMORY, cleared=is_marks)
            if not is_marks and not any(name == saved.values for saved in marked):
                self._ask_for_huge_pages(name, byte_size(memory))
        self._allocate_arenas()
        function.do(f"store i32 0, {self.base(STATUS)}")
        boxes = [saved for saved in undo.arrays if saved.transfer.solid]
        with function.when(self.value(undo.prechecks), lambda: self._copy(boxes, restore=False)), self.scope():
            self.emit(undo.precheck or ())
            self.fail_if(self._has_trapped(), TRAPPED)
        self.emit(plan.host)
        if plan.may_trap:
            trapped = self._has_trapped()
            with function.when(function.let(f"and i1 {trapped}, {self.value(~undo.prechecks)}")):
                self._copy(undo.arrays, restore=True)
            self.fail_if(trapped, TRAPPED)
        self.write_outputs()
        status = self.arrive()
        with function.when(function.let(f"icmp eq i32 {status}, {DONE}")):
            self._stop_timer(self._region_timer, 0)
        self._free_and_return(status)
        function.define("i32 @run(ptr %frame, ptr %pool)" + ("" if _has_short_steps(plan) else " noinline optnone"))

    def _has_trapped(self, predicate: str = "ne") -> str:
        return self.function.let(f"icmp {predicate} i32 {self.function.let(f'load i32, {self.base(STATUS)}')}, 0")

    def _watched(self, field: str) -> str:
        return self.function.load_word("ptr", "@watch", layouts.word(Watch, field))

    def _is_set(self, timer: str) -> str:
        return self.function.let(f"icmp ne ptr {timer}, null")

    def _start_timer(self, timer: str) -> None:
        with self.function.when(self._is_set(timer)):
            now = self.function.let(f"call i64 {self._watched('now')}() cold")
            self.function.do(f"store i64 {now}, ptr {self._started}")

    def _stop_timer(self, timers: str, number: int) -> None:
        function = self.function
        with function.when(self._is_set(timers)):
            timer = function.word(timers, ctypes.sizeof(Timer) // 8 * number)
            start = function.let(f"load i64, ptr {self._started}")
            function.do(f"call void {self._watched('add_since')}(ptr {timer}, i64 {start}) cold")

    def _copy(self, arrays: Iterable[Saved], restore: bool) -> None:
        for saved in arrays:
            with self.scope():
                self._copy_one(saved, restore)

    def _copy_one(self, saved: Saved, restore: bool) -> None:
        """The pool shares out the copy of a box without gaps."""
        function, buffer, (first, length) = self.function, saved.transfer.buffer, saved.stretch

        def in_loops() -> None:
            self._nested([self._copies[saved.array, restore]])

        if buffer.layout == "A" or not saved.transfer.solid:
            return in_loops()
        with function.when(self.value(length.equals(saved.count)), in_loops), self.scope():
            size, offset = length * BYTES[buffer.type], self.typed(first * BYTES[buffer.type])
            kept = self.base(saved.values)
            ends = [kept, "ptr " + function.let(f"getelementptr i8, {self.base(saved.array)}, {offset}")]
            self._count_threads(self.value(size > _SHARED_COPY_BYTES))
            threads = "i64 " + function.let(f"load i64, ptr {self._threads}")
            arguments = ", ".join([*(ends[::-1] if restore else ends), self.typed(size), threads])
            function.do(f"call void @pool.copy(ptr %pool, {arguments})")
