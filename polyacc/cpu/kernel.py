"""A kernel as an LLVM function that does one task."""

from __future__ import annotations

import platform
from collections.abc import Mapping, Sequence
from typing import ClassVar

from ..codegen.kernel import KernelWriter
from ..codegen.native import processor
from ..codegen.text import Function
from ..ppcg.plan.nodes import STATUS, Kernel, Loop, Memory, walk_steps
from ..scop.effects import Carried, Guard, Load, Store, While, results, rewrite
from ..scop.expr import FALSE, FLOATS, TRUE, Expr, Substitution, all_of, conjuncts, maximum, postorder, select
from .vector_math import is_approximate, written_out
from .vectorize import Jammed, Vector, jam
from .vectors import VectorWriter

_LINE = 64
_SCALAR = ('!"llvm.loop.unroll.disable"', '!"llvm.loop.isvectorized", i32 1')
_X86_TRUNCATIONS = {
    ("double", "i64"): ("llvm.x86.sse2.cvttsd2si64", "<2 x double>"),
    ("float", "i64"): ("llvm.x86.sse.cvttss2si64", "<4 x float>"),
}
_TRUNCATIONS = _X86_TRUNCATIONS if platform.machine() in ("x86_64", "AMD64") else {}


def _padded(memory: Memory) -> int:
    return -(-memory.padded_bytes // _LINE) * _LINE


def arena_bytes(kernel: Kernel) -> int:
    """The `shared` memories of a task lie in an arena that belongs to its thread."""
    return sum(_padded(memory) for memory in kernel.memories.values() if memory.space == "shared")


def is_small(kernel: Kernel) -> bool:
    """Whether it has no loop, so that the host program may inline it."""
    return not any(isinstance(step, Loop) for step in walk_steps(kernel.body))


def call_task(function: Function, kernel: Kernel, task: str, thread: str, arguments: Sequence[str]) -> None:
    """The arguments begin with the arena, if there is one."""
    function.do(f'call void @"{kernel.name}.body"({", ".join([f"i64 {task}", f"i64 {thread}", *arguments])})')


def _bounded(checks: Guard) -> list[tuple[Expr, ...]]:
    """Each subscript that is checked at both ends, with the extent of its axis."""
    return [check.args for check in checks if check.op == "slt" and (check.args[0] >= 0) in checks]


class TaskWriter(KernelWriter):
    """The function `(task, thread, arguments)` that the pool calls, and its body, which the host may call itself."""

    hints: ClassVar[Mapping[str, Sequence[str]]] = {**KernelWriter.hints, "rolled": _SCALAR}
    has_hosts_library = True
    converts_halves = platform.machine() in ("aarch64", "arm64") or "+f16c" in processor()[1].split(",")
    _unpredictable: frozenset[Expr] = frozenset()

    def coordinate(self, kind: str, axis: int) -> str:
        return {("block", 0): "%task", ("thread", 0): "%thread"}.get((kind, axis), "0")

    def shared(self, memory: Memory) -> str:
        offset = self.reserve_shared(_padded(memory))
        return "ptr " + self.function.at_entry(f"getelementptr i8, ptr %arena, i64 {offset}")

    def _loop(self, loop: Loop) -> None:
        if isinstance(loop, Vector):
            VectorWriter(self, loop, self._end_if).emit(loop.body)
        elif isinstance(loop, Jammed):
            self._nested(jam(loop, self._copy_of))
        else:
            super()._loop(loop)

    def _call(self, node: Expr, args: list[str]) -> str:
        """As in a vector, so that equal arguments give equal results all along a loop."""
        return self.value(written_out(node)) if is_approximate(node) else super()._call(node, args)

    def _compute(self, node: Expr, args: list[str]) -> str:
        """LLVM would turn the choices of a binary search into branches, of which every other is mispredicted."""
        if node not in self._unpredictable:
            return super()._compute(node, args)
        choice = f"select i1 {args[0]}, {node.type} {args[1]}, {node.type} {args[2]}"
        return self.function.let(f"{choice}, !unpredictable !{{}}")

    def _check(self, access: Load | Store) -> Guard:
        """The bounds are left to `_access`, which is inside the guard."""
        return access.guard

    def _access(self, access: Load | Store) -> tuple[str, str, str]:
        for node in postorder(self._unproven(access), lambda node: node not in self._known):
            if node.op == "fptosi" and node not in self._known and (node.args[0].type, node.type) in _TRUNCATIONS:
                self._truncate(node)
        for subscript, extent in _bounded(self._unproven(access)):
            given, limit = subscript.args[1] if subscript.op == "select" else subscript, self.value(maximum(extent, 0))
            if subscript is select(given >= 0, given, given + extent):
                self._wrap(subscript, self.value(given), limit)
            else:
                self._end_if(self.function.let(f"icmp uge {self.typed(subscript)}, {limit}"))
            self.bind(subscript >= 0, "true")
            self.bind(subscript < extent, "true")
        if checks := self._unproven(access):
            self._end_if(self.value(~all_of(checks)))
        return super()._access(access)

    def _unproven(self, access: Load | Store) -> Guard:
        return tuple(check for check in access.in_bounds if self._known.get(check) != "true")

    def _truncate(self, node: Expr) -> None:
        """The instruction itself needs no test of the range. It has no vector form, but nor has a checked access."""
        name, vector = _TRUNCATIONS[node.args[0].type, node.type]
        lanes = self.function.let(f"insertelement {vector} poison, {self.typed(node.args[0])}, i32 0")
        self.bind(node, self.function.call(node.type, name, f"{vector} {lanes}"))

    def _wrap(self, subscript: Expr, given: str, extent: str) -> None:
        """One comparison does for a subscript that is in bounds and not negative, and that is less than numba spends.

        k = i if i >= 0 else i + n; check 0 <= k < n   ->   k = i; if seldom k >=u n: k += n; check k <u n
        """
        function, type = self.function, subscript.type
        outside, before = self._seldom(function.let(f"icmp uge {type} {given}, {extent}")), function.block
        with function.when(outside):
            wrapped = function.let(f"add {type} {given}, {extent}")
            self._end_if(function.let(f"icmp uge {type} {wrapped}, {extent}"))
            after = function.block
        self.bind(subscript, function.let(f"phi {type} [{given}, %{before}], [{wrapped}, %{after}]"))

    def _seldom(self, condition: str) -> str:
        return self.function.call("i1", "llvm.expect.i1", f"i1 {condition}", "i1 false")

    def _end_if(self, out_of_bounds: str) -> None:
        """A task has nobody to wait for, so it ends at a subscript that is out of bounds."""
        with self.function.when(self._seldom(out_of_bounds)):
            self.function.do(f"store volatile i32 1, {self.base(STATUS)}")
            self.function.do("ret void")
            self.function.begin(self.function.name("b"))

    def _round(self, loop: While, slots: Mapping[Carried, str], after: str) -> str:
        """The last iteration often only finds that it is the last. Kept apart from it, the others need no tests."""
        found = {result.value for effect in loop.body for result in results(effect)}
        self._note_choices(loop, Substitution())
        if not found.isdisjoint(loop.again.free) or any(isinstance(effect, While) for effect in loop.body):
            return super()._round(loop, slots, after)
        with self.function.when(self.value(~loop.again)), self.scope():
            self._round_given(loop, slots, {loop.again: FALSE, ~loop.again: TRUE})
            self.function.leave_if("true", after)
        self._round_given(loop, slots, dict.fromkeys((loop.again, *conjuncts(loop.again)), TRUE))
        return "true"

    def _note_choices(self, loop: While, simplified: Substitution) -> None:
        """Those between integers that the loop carries, and that turn on what it has just loaded."""
        loaded = {effect.result.value for effect in loop.body if isinstance(effect, Load)}
        nodes = postorder(simplified(each.next) for each in loop.carried if each.var.type not in FLOATS)
        self._unpredictable |= {each for each in nodes if each.op == "select" and each.args[0].free & loaded}

    def _round_given(self, loop: While, slots: Mapping[Carried, str], known: Mapping[Expr, Expr]) -> None:
        simplified = Substitution(known)
        self._note_choices(loop, simplified)
        self.emit(rewrite(loop.body, simplified))
        for carried, slot in slots.items():
            self.function.do(f"store {self._carried(carried.var, simplified(carried.next))}, ptr {slot}")

    def _carried(self, name: Expr, following: Expr) -> str:
        """Each round waits for a running sum, and an addition takes less long than a fused multiply-add."""
        if following.op not in ("fadd", "fsub") or name not in following.args:
            return self.typed(following)
        left, right = following.args
        return f"{name.type} " + self.function.let(f"{following.op} {self.typed(left)}, {self.value(right)}")

    def _leave_if_trapped(self, rounds: str, after: str) -> None:
        """The flag is in the cache, so to look at it costs less than to count the rounds."""
        self.function.leave_if(self._seldom(self.anyone_trapped()), after)

    def _copy_of(self, memory: str, row: int) -> str:
        name = f"{memory}.{row}"
        self.memories = {**self.memories, name: self.memories[memory]}
        return name

    def define(self, parameters: list[tuple[str, str]]) -> None:
        kernel, arena = self.kernel, arena_bytes(self.kernel)
        parameters = [("ptr noalias", "%arena")] * bool(arena) + parameters
        listed = ", ".join(["i64 %task", "i64 %thread", *map(" ".join, parameters)])
        self.function.do("ret void")
        self.function.define(f'internal void @"{kernel.name}.body"({listed}){"" if is_small(kernel) else " noinline"}')

        entry = Function(self.function.module)
        types = (type.split()[0] for type, _ in parameters)
        arguments = [f"{type} {entry.load_word(type, '%arguments', k)}" for k, type in enumerate(types)]
        if arena:
            arguments[0] = "ptr " + entry.let(f"getelementptr [{arena} x i8], {arguments[0]}, i64 %thread")
        call_task(entry, kernel, "%task", "%thread", arguments)
        entry.do("ret void")
        entry.define(f'internal void @"{kernel.name}"(i64 %task, i64 %thread, ptr %arguments)')
