"""An IR builder that gives each operation the fast-math flags of the function that it comes from.

numba flags a whole module at once, but a region's module also holds its helpers, each with its own `fastmath`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from ....scop.fastmath import APPROXIMATE, CONTRACT, REASSOCIATE

_HEEDED = {APPROXIMATE, CONTRACT, REASSOCIATE}
"""The others would only let LLVM fold away the tests for NaN and infinity."""


class Builder(ir.IRBuilder):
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

    def _insert(self, instruction: Any) -> None:
        if instruction.opname in ("fadd", "fsub", "fmul") and not instruction.flags:
            instruction.flags.extend(self._flags)
        elif instruction.opname == "call" and instruction.type in (ir.FloatType(), ir.DoubleType()):
            instruction.fastmath.update(self._flags)
        super()._insert(instruction)
