"""An IR builder that gives each operation the fast-math flags of the function that it comes from.

numba flags a whole module at once, but a region's module also holds its helpers, each with its own `fastmath`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from llvmlite import ir

from ....scop.fastmath import APPROXIMATE, CONTRACT, REASSOCIATE

_HEEDED = {APPROXIMATE, CONTRACT, REASSOCIATE}
"""The others would only let LLVM fold away the tests for NaN and infinity."""


class Builder(ir.IRBuilder):
    is_for_region = True
    _flags: tuple[str, ...] = ()

    @contextmanager
    def within(self, context: Any) -> Iterator[None]:
        """While the function with this target context is lowered."""
        outer, given = self._flags, context.fastmath.flags if context.fastmath else set()
        self._flags = tuple(sorted(_HEEDED if "fast" in given else _HEEDED & given))
        try:
            yield
        finally:
            self._flags = outer

    def goto_entry_block(self) -> AbstractContextManager[None]:
        """It may be nested. llvmlite's would then go on behind the block's last instruction."""
        return nullcontext() if self.block is self.function.entry_basic_block else super().goto_entry_block()

    def alloca(self, type: Any, size: Any = None, name: str = "") -> Any:
        """Only a variable of the entry block is promoted to a register."""
        with self.goto_entry_block() if size is None else nullcontext():
            return super().alloca(type, size, name)

    def _insert(self, instruction: Any) -> None:
        if instruction.opname in ("fadd", "fsub", "fmul") and not instruction.flags:
            instruction.flags.extend(self._flags)
        elif instruction.opname == "call" and instruction.type in (ir.FloatType(), ir.DoubleType()):
            instruction.fastmath.update(self._flags)
        super()._insert(instruction)
