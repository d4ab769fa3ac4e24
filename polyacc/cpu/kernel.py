"""A kernel as an LLVM function that does one task."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

from ..codegen.kernel import KernelWriter
from ..codegen.text import Function
from ..ppcg.plan import STATUS, Kernel, Loop, Memory
from ..scop.effects import Carried, Guard, Load, Store, While, results, rewrite
from ..scop.expr import FALSE, TRUE, Expr, Substitution, all_of, conjuncts
from .lockstep import Jammed, Vector, jam
from .vectors import VectorWriter

_LINE = 64
_SCALAR = ('!"llvm.loop.unroll.disable"', '!"llvm.loop.isvectorized", i32 1')


def _padded(memory: Memory) -> int:
    return -(-memory.padded_bytes // _LINE) * _LINE


def arena_bytes(kernel: Kernel) -> int:
    """The `shared` memories of a task lie in an arena that belongs to its thread."""
    return sum(_padded(memory) for memory in kernel.memories.values() if memory.space == "shared")


def call_task(function: Function, kernel: Kernel, task: str, thread: str, arguments: Sequence[str]) -> None:
    """The arguments begin with the arena, if there is one."""
    function.do(f'call void @"{kernel.name}.body"({", ".join([f"i64 {task}", f"i64 {thread}", *arguments])})')


class TaskWriter(KernelWriter):
    """The function `(task, thread, arguments)` that the pool calls, and its body, which the host may call itself."""

    hints: ClassVar[Mapping[str, Sequence[str]]] = {**KernelWriter.hints, "rolled": _SCALAR}

    @property
    def fuses(self) -> bool:
        return not self.target.exact

    def anyone_trapped(self) -> str | None:
        """None if nothing can."""
        let = self.function.let
        return self.trapped and let(f"or i1 {let(f'load i1, ptr {self.trapped}')}, {self.others_trapped()}")

    def memory(self, name: str) -> Memory:
        return self.memories[name]

    def coordinate(self, kind: str, axis: int) -> str:
        return {("block", 0): "%task", ("thread", 0): "%thread"}.get((kind, axis), "0")

    def shared(self, memory: Memory) -> str:
        self.shared_bytes += _padded(memory)
        return "ptr " + self.function.at_entry(
            f"getelementptr i8, ptr %arena, i64 {self.shared_bytes - _padded(memory)}"
        )

    def _loop(self, loop: Loop) -> None:
        if isinstance(loop, Vector):
            VectorWriter(self, loop).emit(loop.body)
        elif isinstance(loop, Jammed):
            self._nested(jam(loop, self._copy_of))
        else:
            super()._loop(loop)

    def _check(self, access: Load | Store) -> Guard:
        """A task has nobody to wait for, so it ends at a subscript that is out of bounds."""
        if access.in_bounds:
            with self.function.when(self.value(all_of(access.guard) & ~all_of(access.in_bounds))):
                self.function.do(f"store volatile i32 1, {self.base(STATUS)}")
                self.function.do("ret void")
                self.function.begin(self.function.name("b"))
        return access.guard

    def _round(self, loop: While, slots: Mapping[Carried, str], after: str) -> str:
        """The last iteration often only finds that it is the last. Kept apart from it, the others need no tests."""
        found = {result.value for effect in loop.body for result in results(effect)}
        if not found.isdisjoint(loop.again.free) or any(isinstance(effect, While) for effect in loop.body):
            return super()._round(loop, slots, after)
        with self.function.when(self.value(~loop.again)), self.scope():
            self._round_given(loop, slots, {loop.again: FALSE, ~loop.again: TRUE})
            self.function.leave_if("true", after)
        self._round_given(loop, slots, dict.fromkeys((loop.again, *conjuncts(loop.again)), TRUE))
        return "true"

    def _round_given(self, loop: While, slots: Mapping[Carried, str], known: Mapping[Expr, Expr]) -> None:
        simplified = Substitution(known)
        self.emit(rewrite(loop.body, simplified))
        for carried, slot in slots.items():
            self.function.do(f"store {self.typed(simplified(carried.next))}, ptr {slot}")

    def _copy_of(self, memory: str, row: int) -> str:
        name = f"{memory}.{row}"
        self.memories = {**self.memories, name: self.memories[memory]}
        return name

    def define(self, parameters: list[tuple[str, str]]) -> None:
        kernel, arena = self.kernel, arena_bytes(self.kernel)
        parameters = [("ptr noalias", "%arena")] * bool(arena) + parameters
        listed = ", ".join(["i64 %task", "i64 %thread", *map(" ".join, parameters)])
        self.function.do("ret void")
        is_small = not any(isinstance(step, Loop) for step in self.steps)
        self.function.define(f'internal void @"{kernel.name}.body"({listed}){"" if is_small else " noinline"}')

        entry = Function(self.function.module)
        types = (type.split()[0] for type, _ in parameters)
        arguments = [f"{type} {entry.load_word(type, '%arguments', k)}" for k, type in enumerate(types)]
        if arena:
            arguments[0] = "ptr " + entry.let(f"getelementptr [{arena} x i8], {arguments[0]}, i64 %thread")
        call_task(entry, kernel, "%task", "%thread", arguments)
        entry.do("ret void")
        entry.define(f'internal void @"{kernel.name}"(i64 %task, i64 %thread, ptr %arguments)')
