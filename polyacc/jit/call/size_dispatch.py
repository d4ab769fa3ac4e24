"""Native code that sends a call to the program that was tuned for its sizes."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence

from ...abi.binary import BROKEN
from ...abi.settings import Config
from ...codegen.host import FrameValues
from ...codegen.native import host_object
from ...codegen.text import Function, Module
from ...runtime.program import ObjectCode, keep_for_ever
from ...scop.expr import Expr, all_of
from ...scop.interface import Interface

_PARAMETERS = "ptr %frame, ptr %pool"


class SizeDispatch:
    """Stands in for `run` or `enter`. The first case that fits decides, and one without a program asks Python."""

    def __init__(self, interface: Interface, cases: Sequence[Mapping[Expr, int]], configs: Sequence[Config]) -> None:
        """Each case has its sizes, and the config of its program."""
        self._programs, self._configs = (ctypes.c_void_p * len(cases))(), configs
        keep_for_ever(self._programs)
        function = Function(module := Module())
        programs = function.let(f"inttoptr i64 {ctypes.addressof(self._programs)} to ptr")
        run, values = "null", FrameValues(function, interface)
        for number, sizes in reversed(list(enumerate(cases))):
            program = function.let(f"load atomic ptr, ptr {function.word(programs, number)} acquire, align 8")
            fits = values.typed(all_of(name.equals(size) for name, size in sizes.items()))
            run = function.let(f"select {fits}, ptr {program}, ptr {run}")
        function.leave_if(function.let(f"icmp eq ptr {run}, null"), "ask")
        function.do(f"ret i32 {function.let(f'call i32 {run}({_PARAMETERS})')}")
        function.begin("ask")
        function.do(f"ret i32 {BROKEN}")
        function.define(f"i32 @run({_PARAMETERS})")
        self.address = ObjectCode(host_object(str(module), 1)).address("run")

    def add(self, config: Config, entry: int) -> None:
        """Give a program to the cases that have its config and no program yet."""
        for number, wanted in enumerate(self._configs):
            if wanted == config and not self._programs[number]:
                self._programs[number] = entry
