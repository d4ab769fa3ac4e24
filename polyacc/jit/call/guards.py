"""Native code that tells which assumptions of a model a frame breaks, where no program has been compiled to do so.

Python takes up to tens of milliseconds for that, and a call that needs a variant, or falls back, asks each time.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from itertools import compress

from ...codegen.host import FrameValues
from ...codegen.native import host_object
from ...codegen.text import Function, Module
from ...runtime.program import ObjectCode
from ...scop.expr import as_number
from ...scop.interface import Assumption, Interface

_Test = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


class Guards:
    def __init__(self, interface: Interface, assumptions: Sequence[Assumption]) -> None:
        function = Function(module := Module())
        values = FrameValues(function, interface)
        for word, assumption in enumerate(assumptions):
            function.store_word(values.typed(as_number(assumption.broken)), "%answers", word)
        function.do("ret void")
        function.define("void @test(ptr %frame, ptr %answers)")
        self._assumptions, self._test = assumptions, _Test(ObjectCode(host_object(str(module), 0)).address("test"))

    def broken(self, frame: int) -> list[Assumption]:
        answers = (ctypes.c_int64 * len(self._assumptions))()
        self._test(frame, answers)
        return list(compress(self._assumptions, answers))
