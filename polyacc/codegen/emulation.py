"""GPU kernels for the host: the same grids, blocks and barriers, with each thread a coroutine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from llvmlite.binding import llvm_version_info

from ..ppcg.plan.async_copy import AwaitCopies, GroupCopies
from ..ppcg.plan.nodes import Barrier, Fence, Memory, Shuffle, Step
from ..ppcg.plan.tensor_cores import MatrixProduct
from ..scop.expr import const
from .kernel import KernelWriter
from .text import Function

_COORDINATES = [f"i64 %{kind}{axis}" for kind in ("block", "thread") for axis in range(3)]
_SHAPE = [f"%{kind}{axis}" for kind in ("grid", "block") for axis in range(3)]


class EmulatedKernelWriter(KernelWriter):
    """A barrier suspends the thread. The block resumes its threads in turn, until they have all ended."""

    unrolls = False

    def coordinate(self, kind: str, axis: int) -> str:
        if self.synchronises and (kind, axis) == ("thread", 0):
            self._begin_coroutine()
        return f"%{kind}{axis}"

    def _begin_coroutine(self) -> None:
        call = self.function.call
        self._token = call("token", "llvm.coro.id", "i32 0", "ptr null", "ptr null", "ptr null")
        memory = call("ptr", "malloc", f"i64 {call('i64', 'llvm.coro.size.i64')}")
        self._handle = call("ptr", "llvm.coro.begin", f"token {self._token}", f"ptr {memory}")

    def shared(self, memory: Memory) -> str:
        offset = self.reserve_shared(memory.padded_bytes)
        return "ptr " + self.function.at_entry(f"getelementptr i8, ptr %shared, i64 {offset}")

    def barrier(self, final: bool = False) -> None:
        function = self.function
        event = function.call("i8", "llvm.coro.suspend", "token none", f"i1 {str(final).lower()}")
        resumed = function.name("b")
        function.do(f"switch i8 {event}, label %suspend [i8 0, label %{resumed} i8 1, label %destroy]")
        function.begin(resumed)

    def special(self, step: Step) -> None:
        match step:
            case Barrier():
                self.barrier()
            case Shuffle():
                self.bind(step.result, self._shuffle(step.value.type, self.value(step.value), self.value(step.mask)))
            case MatrixProduct():
                self.emit(step.spelled_out(self._exchange(step.instruction.sum_type, step.factors)))
            case Fence() | GroupCopies() | AwaitCopies():
                pass  # one thread runs at a time, and copies at once
            case _:
                super().special(step)

    def _exchange(self, type: str, each: int) -> str:
        """A shared memory by which threads pass `each` values to the others of their warp."""
        name = f"exchange.{type}.{each}"
        self.memories = {**self.memories, name: Memory("shared", type, const(each * self.kernel.most_threads))}
        return name

    def _shuffle(self, type: str, value: str, mask: str) -> str:
        function, words = self.function, self.base(self._exchange("i64", 1)).split()[1]
        function.store_word(f"{type} {value}", words, "%number")
        self.barrier()
        result = function.load_word(type, words, function.let(f"xor i64 %number, {mask}"))
        self.barrier()
        return result

    def define(self, parameters: list[tuple[str, str]]) -> None:
        function, name = self.function, self.kernel.name
        listed = ", ".join([*_COORDINATES, "i64 %number", "ptr %shared", *map(" ".join, parameters)])
        if self.synchronises:
            self._end_coroutine()
            function.define(f'internal ptr @"{name}.thread"({listed}) presplitcoroutine')
        else:
            function.do("ret ptr null")
            function.define(f'internal ptr @"{name}.thread"({listed})')
        self._define_grid(parameters)

    def _end_coroutine(self) -> None:
        function = self.function
        self.barrier(final=True)
        function.do("unreachable")
        function.begin("destroy")
        memory = function.call("ptr", "llvm.coro.free", f"token {self._token}", f"ptr {self._handle}")
        function.call("void", "free", f"ptr {memory}")
        function.jump("suspend")
        function.begin("suspend")
        result = "void" if llvm_version_info >= (22,) else "i1"
        function.call(result, "llvm.coro.end", f"ptr {self._handle}", "i1 false", "token none")
        function.do(f"ret ptr {self._handle}")

    def _define_grid(self, parameters: list[tuple[str, str]]) -> None:
        function, name = Function(self.function.module), self.kernel.name
        shared = function.at_entry(f"alloca [{self.shared_bytes} x i8], align 16")
        handles = function.at_entry(f"alloca [{self.kernel.most_threads} x ptr]")
        arguments = []
        for k, type in enumerate(type.split()[0] for type, _ in parameters):  # a launch passes a pointer to each
            pointer = function.load_word("ptr", "%arguments", k)
            arguments.append(f"{type} " + function.let(f"load {type}, ptr {pointer}"))
        shape = [function.let(f"zext i32 {extent} to i64") for extent in _SHAPE]
        with _each(function, shape[:3]) as (block, _):
            with _each(function, shape[3:]) as (thread, number):
                given = [*(f"i64 {value}" for value in (*block, *thread, number)), f"ptr {shared}", *arguments]
                handle = function.let(f'call ptr @"{name}.thread"({", ".join(given)})')
                function.store_word(f"ptr {handle}", handles, number)
            if self.synchronises:
                _run_block(function, handles, shape[3:])
        function.do("ret void")
        function.define(f'void @"{name}"({", ".join(f"i32 {extent}" for extent in _SHAPE)}, ptr %arguments)')


@contextmanager
def _each(function: Function, shape: Sequence[str]) -> Iterator[tuple[list[str], str]]:
    """Loops over a grid or a block. Gives the coordinates, and the number that counts them with x fastest."""
    with ExitStack() as loops:
        position, number = [], "0"
        for extent in reversed(shape):
            position.append(loops.enter_context(function.loop("0", extent, hints=['!"llvm.loop.unroll.disable"'])))
            number = function.let(f"add i64 {function.let(f'mul i64 {number}, {extent}')}, {position[-1]}")
        yield position[::-1], number


def _run_block(function: Function, handles: str, shape: Sequence[str]) -> None:
    """Warps that only wait for their own threads may end at different times."""
    again, ended, resumed = function.name("b"), function.name("b"), function.at_entry("alloca i1")
    function.jump(again)
    function.begin(again)
    function.do(f"store i1 false, ptr {resumed}")
    with _each(function, shape) as (_, number):
        handle = f"ptr {function.load_word('ptr', handles, number)}"
        with function.when(function.let(f"xor i1 {function.call('i1', 'llvm.coro.done', handle)}, true")):
            function.call("void", "llvm.coro.resume", handle)
            function.do(f"store i1 true, ptr {resumed}")
    function.branch(function.let(f"load i1, ptr {resumed}"), again, ended)
    function.begin(ended)
    with _each(function, shape) as (_, number):
        function.call("void", "llvm.coro.destroy", f"ptr {function.load_word('ptr', handles, number)}")
