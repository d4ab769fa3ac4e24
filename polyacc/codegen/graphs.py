"""The host program for a GPU, whose loops hand their launches to the batcher in `graphs.ll`."""

from __future__ import annotations

from collections.abc import Iterable
from ctypes import sizeof
from dataclasses import replace

from ..abi import layouts
from ..abi.batcher import BATCH_BYTES, FUNCTIONS, SLOT_BITS, Batch, Batcher, TapedLaunch
from ..abi.binary import Environment
from ..ppcg.passes.launch_batching import is_batched
from ..ppcg.plan.nodes import Kernel, Loop, Primitive, Step
from .host import DeviceHostWriter

_STRUCTURES = {"batcher": Batcher, "batch": Batch, "launch": TapedLaunch}
_CONSTANTS = {"BATCH_BYTES": BATCH_BYTES, "LAUNCH_BYTES": sizeof(TapedLaunch), "SLOT_SHIFT": 64 - SLOT_BITS}
_CONSTANTS |= {name: k for k, name in enumerate(FUNCTIONS)}


class _EndOfIteration(Primitive):
    """The preferred place to end a batch."""


class BatchingHostWriter(DeviceHostWriter):
    """for t: launch(f); launch(g)   ->   begin; for t: (record(f); record(g); flush if there are enough); flush"""

    _batcher: str | None = None
    """The batcher as an operand, while a batched loop is being written."""

    def emit(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if isinstance(step, _EndOfIteration):
                self._ask("next")
            elif isinstance(step, Loop) and not self._batcher and is_batched(step):
                self._batched(step)
            else:
                super().emit([step])

    def _batched(self, loop: Loop) -> None:
        self.function.module.include(layouts.read(__package__, "graphs.ll", **_STRUCTURES, **_CONSTANTS))
        self._batcher = f"ptr {self.environment(Environment.BATCHER)}"
        self.function.do(f"call void @graphs.begin({self._batcher})")
        super().emit([replace(loop, body=(*loop.body, _EndOfIteration()))])
        self._ask("flush")
        self._batcher = None

    def flush(self) -> None:
        """The next batch then begins with an iteration, and so equals an earlier one."""
        if self._batcher:
            self._ask("flush")
            self.function.do(f"call void @graphs.begin({self._batcher})")

    def interrupt_if(self, condition: str) -> None:
        """The user's own arrays need the rest of the iteration, which may still be in the batch."""
        if self._batcher:
            with self.function.when(condition):
                self.function.do(f"call i32 @graphs.flush({self._batcher})")
        super().interrupt_if(condition)

    def _ask(self, operation: str, *args: str) -> None:
        assert self._batcher
        self.check(self.function.let(f"call i32 @graphs.{operation}({', '.join([self._batcher, *args])})"))

    def launch(self, kernel: Kernel, arguments: str) -> None:
        if self._batcher:
            count = len(self.signatures[kernel])
            self._ask("launch", self.configuration(kernel), f"ptr {arguments}", f"i64 {count}")
        else:
            super().launch(kernel, arguments)
