"""The host program for the CPU, with the clock readings that a profile asks for."""

from __future__ import annotations

import ctypes

from ..abi import layouts
from ..abi.binary import DONE
from ..abi.timers import Timer, Watch
from ..codegen.kernel import Signature
from ..codegen.text import Module
from ..ppcg.plan.nodes import Kernel, Plan, Step
from .program import CpuHostWriter
from .undo import Undo


class TimedCpuHostWriter(CpuHostWriter):
    """launch   ->   if timer: start = now(); launch; if timer: add_since(timer, start)

    The binary's own `watch` points at the timers, so calls that never come through Python are timed too.
    """

    def __init__(self, module: Module, plan: Plan, signatures: dict[Kernel, Signature], undo: Undo) -> None:
        super().__init__(module, plan, signatures, undo)
        module.add(f"@watch = global [{len(Watch._fields_)} x ptr] zeroinitializer")
        self._numbers = {kernel: k for k, kernel in enumerate(kernel for kernel in plan.kernels if kernel.summary)}
        self._region, self._kernels = self._watched("region"), self._watched("kernels")
        self._started = self.function.at_entry("alloca i64")
        self._start(self._region)

    def _watched(self, field: str) -> str:
        return self.function.load_word("ptr", "@watch", layouts.word(Watch, field))

    def _is_set(self, timer: str) -> str:
        return self.function.let(f"icmp ne ptr {timer}, null")

    def _start(self, timer: str) -> None:
        with self.function.when(self._is_set(timer)):
            now = self.function.let(f"call i64 {self._watched('now')}() cold")
            self.function.do(f"store i64 {now}, ptr {self._started}")

    def _stop(self, timers: str, number: int) -> None:
        function = self.function
        with function.when(self._is_set(timers)):
            timer = function.word(timers, ctypes.sizeof(Timer) // 8 * number)
            start = function.let(f"load i64, ptr {self._started}")
            function.do(f"call void {self._watched('add_since')}(ptr {timer}, i64 {start}) cold")

    def special(self, step: Step) -> None:
        if not isinstance(step, Kernel) or step not in self._numbers:
            return super().special(step)
        self._start(self._kernels)
        super().special(step)
        self._stop(self._kernels, self._numbers[step])

    def arrive(self) -> str:
        status = super().arrive()
        with self.function.when(self.function.let(f"icmp eq i32 {status}, {DONE}")):
            self._stop(self._region, 0)
        return status
