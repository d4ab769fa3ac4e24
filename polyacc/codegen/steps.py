"""The steps of a plan as LLVM instructions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import ClassVar

from ..ppcg.plan.nodes import STATUS, Atomic, If, Let, Loop, Memory, OpenLoop, Step
from ..scop.effects import Carried, Guard, Load, Store, Trap, While
from ..scop.expr import BYTES, FALSE, TRUE, Expr, all_of
from ..scop.floats import resized
from .text import Function
from .values import Values

_ATOMICS = {"smin": "min", "smax": "max"}
_POLL_EVERY = 1024


def in_memory(type: str) -> str:
    return "i8" if type == "i1" else type


def unit_type(memory: Memory) -> str:
    """What its offsets count."""
    return in_memory(memory.type) if memory.unit == BYTES[memory.type] else f"i{8 * memory.unit}"


class Steps(Values):
    """What the host program and the kernels have in common."""

    unrolls = True
    hints: ClassVar[Mapping[str, Sequence[str]]] = {
        "unroll": ['!"llvm.loop.unroll.full"'],
        "rolled": ['!"llvm.loop.unroll.disable"'],
    }

    def __init__(self, function: Function, memories: Mapping[str, Memory]) -> None:
        super().__init__(function)
        self.memories = memories
        self.trapped: str | None = None
        """Where the thread notes that it has trapped, if anything can."""

    def base(self, memory: str) -> str:
        """The type and the value of a pointer to the start of a memory."""
        raise NotImplementedError

    def special(self, step: Step) -> None:
        """A step that only some kinds of function have."""
        raise NotImplementedError

    def anyone_trapped(self) -> str:
        let = self.function.let
        own, flag = let(f"load i1, ptr {self.trapped}"), let(f"load volatile i32, {self.base(STATUS)}")
        return let(f"or i1 {own}, {let(f'icmp ne i32 {flag}, 0')}")

    def emit(self, steps: Iterable[Step]) -> None:
        function = self.function
        for step in steps:
            match step:
                case Let():
                    self.bind(step.name, self.value(step.value))
                case Load():
                    self._load(step)
                case Store():
                    with self._guarded(self._check(step)):
                        self._store(step)
                case Trap():
                    self._trap(all_of(step.guard))
                case Atomic():
                    assert self.memories[step.array].unit == BYTES[self.memories[step.array].type], (
                        "a misaligned atomic"
                    )
                    self._atomic(step)
                case While():
                    self._while(step)
                case OpenLoop():
                    self._open_loop(step)
                case Loop():
                    self._loop(step)
                case If():
                    otherwise = (lambda: self._nested(step.otherwise)) if step.otherwise else None  # noqa: B023
                    with function.when(self.value(step.condition), otherwise):
                        self._nested(step.body)
                case _:
                    self.special(step)

    def _nested(self, steps: Iterable[Step]) -> None:
        with self.scope():
            self.emit(steps)

    @contextmanager
    def _guarded(self, guard: Guard) -> Iterator[None]:
        if (condition := all_of(guard)) is TRUE:
            yield
        else:
            with self.function.when(self.value(condition)), self.scope():
                yield

    def _trap(self, condition: Expr) -> None:
        before = self.function.let(f"load i1, ptr {self.trapped}")
        after = self.function.let(f"or i1 {before}, {self.value(condition)}")
        self.function.do(f"store i1 {after}, ptr {self.trapped}")

    def _check(self, access: Load | Store) -> Guard:
        """Trap if the access is out of bounds, and return when it is to be made."""
        if access.in_bounds:
            self._trap(all_of(access.guard) & ~all_of(access.in_bounds))
        return access.guard + access.in_bounds

    def element(self, memory: str, offset: Expr) -> str:
        """The type and the value of a pointer."""
        base, type = self.base(memory), unit_type(self.memories[memory])
        return f"{base.rsplit(' ', 1)[0]} " + self.function.let(f"getelementptr {type}, {base}, {self.typed(offset)}")

    def _access(self, access: Load | Store) -> tuple[str, str, str]:
        memory, pointer = self.memories[access.array], self.element(access.array, *access.subscripts)
        return "volatile " if memory.volatile else "", in_memory(memory.type), f"{pointer}, align {memory.unit}"

    def _load(self, load: Load) -> None:
        function, guard = self.function, self._check(load)
        condition = all_of(guard)
        self.value(condition)
        before = function.block
        with self._guarded(guard):
            volatile, type, pointer = self._access(load)
            value, loaded = function.let(f"load {volatile}{type}, {pointer}"), function.block
        if condition is not TRUE:
            value = function.let(f"phi {type} [{value}, %{loaded}], [zeroinitializer, %{before}]")
        self.bind(load.result, value if type == load.result.type else function.let(f"trunc i8 {value} to i1"))

    def _store(self, store: Store) -> None:
        value = self.value(store.value)
        volatile, type, pointer = self._access(store)
        value = value if type == store.value.type else self.function.let(f"zext i1 {value} to i8")
        self.function.do(f"store {volatile}{type} {value}, {pointer}")

    def _operand(self, step: Atomic) -> Expr:
        return resized(step.value, self.memories[step.array].type)

    def _atomic(self, step: Atomic) -> None:
        op, pointer = _ATOMICS.get(step.op, step.op), self.element(step.array, *step.subscripts)
        old = self.function.let(f"atomicrmw {op} {pointer}, {self.typed(self._operand(step))} monotonic")
        if step.result:
            self.bind(step.result, old)

    def _loop(self, loop: Loop) -> None:
        start, stop, step = map(self.value, (loop.start, loop.stop, loop.step))
        hints = self.hints.get(loop.hint if self.unrolls else "rolled", ())
        with self.function.loop(start, stop, step, hints, loop.index in self.narrow) as position, self.scope():
            self.bind(loop.index, position)
            self.emit(loop.body)

    def _open_loop(self, loop: OpenLoop) -> None:
        function, (start, stop, step) = self.function, map(self.value, (loop.start, loop.stop, loop.step))
        rounds, after = function.at_entry("alloca i32"), function.name("b")
        function.do(f"store i32 0, ptr {rounds}")
        with function.loop(start, stop, step, self.hints.get(loop.hint, ())) as position, self.scope():
            self.bind(loop.index, position)
            self.emit(loop.body)
            if loop.until is not FALSE:
                function.leave_if(self.value(loop.until), after)
            if self.trapped and not loop.is_bounded:
                self._leave_if_trapped(rounds, after)
        function.jump(after)
        function.begin(after)

    def _while(self, loop: While) -> None:
        function = self.function
        slots = {carried: function.at_entry(f"alloca {carried.var.type}") for carried in loop.carried}
        rounds = function.at_entry("alloca i32")
        for carried, slot in slots.items():
            function.do(f"store {self.typed(carried.initial)}, ptr {slot}")
        function.do(f"store i32 0, ptr {rounds}")
        with self._guarded(loop.guard), self.scope():
            body, after = function.name("b"), function.name("b")
            function.jump(body)
            function.begin(body)
            for carried, slot in slots.items():
                self.bind(carried.var, function.let(f"load {carried.var.type}, ptr {slot}"))
            again = self._round(loop, slots, after)
            if self.trapped:
                self._leave_if_trapped(rounds, after)
            function.branch(again, body, after)
            function.begin(after)
        for carried, slot in slots.items():
            self.bind(carried.final, function.let(f"load {carried.var.type}, ptr {slot}"))

    def _round(self, loop: While, slots: Mapping[Carried, str], after: str) -> str:
        """One iteration, and whether there is to be another. It may also jump to `after`."""
        self.emit(loop.body)
        for carried, slot in slots.items():
            self.function.do(f"store {self.typed(carried.next)}, ptr {slot}")
        return self.value(loop.again)

    def _leave_if_trapped(self, rounds: str, after: str) -> None:
        """Past a trap the data is garbage, on which the loop might never end."""
        function = self.function
        count = function.let(f"add i32 {function.let(f'load i32, ptr {rounds}')}, 1")
        function.do(f"store i32 {count}, ptr {rounds}")
        with function.when(function.let(f"icmp eq i32 {function.let(f'urem i32 {count}, {_POLL_EVERY}')}, 0")):
            function.leave_if(self.anyone_trapped(), after)
