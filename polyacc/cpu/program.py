"""A region for the host. It works in place, so its `run` also checks the assumptions and can undo a trap."""

from __future__ import annotations

import mmap
from collections.abc import Iterable
from dataclasses import replace

from ..abi import layouts
from ..abi.binary import BROKEN, INTERRUPTED, NO_MEMORY, TRAPPED
from ..abi.pool import Copy, PoolState
from ..abi.target import Target, TargetKind
from ..codegen.host import HostWriter, byte_size, temporaries
from ..codegen.kernel import Signature
from ..codegen.text import Module
from ..ppcg.plan.nodes import STATUS, Kernel, Loop, Pause, Plan, Step, walk_steps
from ..scop.expr import BYTES, ONE, Expr, any_of
from .kernel import TaskWriter, arena_bytes, call_task
from .tasks import WORTH_THREADS, exceeds
from .undo import Saved, Undo

_LINE = 64
_SHARED_COPY_BYTES, _HUGE_BYTES, _HUGE_PAGE = 1 << 20, 8 << 20, 2 << 20


class CpuHostWriter(HostWriter):
    """`run(frame, pool)`."""

    def __init__(self, module: Module, plan: Plan, signatures: dict[Kernel, Signature], undo: Undo) -> None:
        self._undo = undo
        checks = (step for step in walk_steps(self._undo.precheck or ()) if isinstance(step, Kernel))
        signatures = signatures | {
            each: TaskWriter(module, plan, each, Target(TargetKind.CPU, True)).write() for each in checks
        }
        super().__init__(module, plan, signatures)
        module.include(layouts.read(__package__, "pool.ll", pool=PoolState, copy=Copy))
        self._heap = temporaries(plan)
        self._addresses = {name: self.function.at_entry("alloca ptr") for name in self._heap}
        self._threads = self.function.at_entry("alloca i64")
        self._arenas = self.function.at_entry("alloca ptr")

    def status_address(self) -> str:
        return self.function.word("%frame", self.plan.interface.trap_word)

    def global_address(self, memory: str) -> str:
        return self.function.let(f"load ptr, ptr {self._addresses[memory]}")

    def special(self, step: Step) -> None:
        """A launch of one task is a plain call, which is all that small sizes pay."""
        if isinstance(step, Pause):
            with self.function.when(self._has_trapped("eq")):
                self._poll()
            return
        assert isinstance(step, Kernel)
        self._count_launch()
        function, parameters = self.function, self.signatures[step]
        arguments = [self.widened(each) if isinstance(each, Expr) else self.base(each) for each in parameters]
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
        launches = any(isinstance(step, Kernel) for step in walk_steps(loop.body))
        super()._loop(replace(loop, hint="rolled") if launches else loop)

    def launch(self, kernel: Kernel, arguments: str) -> None:
        function = self.function
        self._count_threads("true")
        threads = function.let(f"load i64, ptr {self._threads}")
        tasks = self.typed(kernel.grid[0])
        function.do(f'call void @pool.run(ptr %pool, ptr @"{kernel.name}", ptr {arguments}, {tasks}, i64 {threads})')

    def _count_threads(self, wanted: str) -> None:
        function = self.function
        unknown = function.let(f"icmp eq i64 {function.let(f'load i64, ptr {self._threads}')}, 0")
        with function.when(function.let(f"and i1 {wanted}, {unknown}")):
            self._start_threads()

    def _allocate_arenas(self) -> None:
        """One for each thread, so their number is settled first."""
        function = self.function
        if not (size := max(map(arena_bytes, self.plan.kernels), default=0)):
            return
        self._count_threads(self.value(exceeds(self.plan.work, WORTH_THREADS)))
        threads = function.call(
            "i64", "llvm.smax.i64", f"i64 {function.let(f'load i64, ptr {self._threads}')}", "i64 1"
        )
        function.do(f"store i64 {threads}, ptr {self._threads}")
        self._allocate(self._arenas, function.let(f"add i64 {function.let(f'mul i64 {threads}, {size}')}, {_LINE}"))

    def _first_arena(self) -> str:
        return self._aligned(self.function.let(f"load ptr, ptr {self._arenas}"), _LINE)

    def _aligned(self, address: str, unit: int) -> str:
        last = self.function.let(f"getelementptr i8, ptr {address}, i64 {unit - 1}")
        return self.function.call("ptr", "llvm.ptrmask.p0.i64", f"ptr {last}", f"i64 {-unit}")

    def _allocate(self, slot: str, size: str, cleared: bool = False) -> None:
        call = self.function.call
        address = call("ptr", "calloc", f"i64 {size}", "i64 1") if cleared else call("ptr", "malloc", f"i64 {size}")
        self.function.do(f"store ptr {address}, ptr {slot}")
        self.fail_if(self.function.let(f"icmp eq ptr {address}, null"), NO_MEMORY)

    def _ask_for_huge_pages(self, name: str, size: Expr) -> None:
        """A large block is new at each call, and the faults of small pages take several times as long as filling it."""
        if (advice := getattr(mmap, "MADV_HUGEPAGE", None)) is None:
            return
        with self.function.when(self.value(size >= _HUGE_BYTES)), self.scope():
            first, length = self._aligned(self.global_address(name), _HUGE_PAGE), (size // _HUGE_PAGE - 1) * _HUGE_PAGE
            self.function.call("i32", "madvise", f"ptr {first}", self.typed(length), f"i32 {advice}")

    def _start_threads(self) -> None:
        """Once in a run, and only if a launch is large."""
        count = self.function.let("call i64 @pool.start(ptr %pool)")
        self.function.do(f"store i64 {count}, ptr {self._threads}")
        self.fail_if(self.function.let(f"icmp slt i64 {count}, 0"), INTERRUPTED)

    def write(self) -> None:
        function, plan, undo = self.function, self.plan, self._undo
        function.do(f"store i64 0, ptr {self._threads}")
        for address in (*self._addresses.values(), self._arenas):
            function.do(f"store ptr null, ptr {address}")
        self.fail_if(self.value(any_of(assumption.broken for assumption in plan.assumptions)), BROKEN)
        marked = [saved for saved in undo.arrays if not saved.transfer.solid]
        for name, memory in self._heap.items():
            is_marks = any(name == saved.marks for saved in marked)
            self._allocate(self._addresses[name], self.value(byte_size(memory) + 1), cleared=is_marks)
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
        for address in (*self._addresses.values(), self._arenas):
            function.call("void", "free", f"ptr {function.let(f'load ptr, ptr {address}')}")
        function.do(f"ret i32 {status}")
        function.define("i32 @run(ptr %frame, ptr %pool)")

    def _has_trapped(self, predicate: str = "ne") -> str:
        return self.function.let(f"icmp {predicate} i32 {self.function.let(f'load i32, {self.base(STATUS)}')}, 0")

    def _copy(self, arrays: Iterable[Saved], restore: bool) -> None:
        for saved in arrays:
            with self.scope():
                self._copy_one(saved, restore)

    def _copy_one(self, saved: Saved, restore: bool) -> None:
        """The pool shares out the copy of a box without gaps."""
        function, buffer, (first, length) = self.function, saved.transfer.buffer, saved.stretch

        def in_loops() -> None:
            self._nested(saved.copy(restore))

        if buffer.layout == "A" or not saved.transfer.solid:
            return in_loops()
        with function.when(self.value(length.equals(saved.count)), in_loops), self.scope():
            size, offset = length * BYTES[buffer.type], self.typed(first * BYTES[buffer.type])
            ends = [
                self.base(saved.values),
                "ptr " + function.let(f"getelementptr i8, {self.base(saved.array)}, {offset}"),
            ]
            self._count_threads(self.value(size > _SHARED_COPY_BYTES))
            threads = "i64 " + function.let(f"load i64, ptr {self._threads}")
            arguments = ", ".join([*(ends[::-1] if restore else ends), self.typed(size), threads])
            function.do(f"call void @pool.copy(ptr %pool, {arguments})")
