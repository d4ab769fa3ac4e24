"""Kernels whose PTX says which line of the Python source each instruction comes from."""

from __future__ import annotations

import os
from collections.abc import Iterable
from urllib.parse import quote

from ..abi.target import Target
from ..codegen.text import Function, Module
from ..ppcg.plan.nodes import Kernel, Plan, Step
from .kernel import PtxKernelWriter

_FILE, _UNIT, _FLAG = "!1000000000", "!1000000001", "!1000000002"
"""Shared by the kernels of a module, and beyond the numbers that it gives out."""
_PLAIN = " !#$%&'()*+,/:;<=>?@[]^`{|}"
"""ptxas reads only ASCII, and no escapes. So quotes, backslashes and other letters are spelled as in a URL."""


class _LocatedFunction(Function):
    def __init__(self, module: Module, scope: str, line: int) -> None:
        super().__init__(module)
        self.scope, self.line = scope, line

    def do(self, instruction: str) -> None:
        super().do(f"{instruction}, !dbg !DILocation(line: {self.line}, scope: {self.scope})")

    def define(self, header: str) -> None:
        super().define(f"{header} !dbg {self.scope}")


class LocatedKernelWriter(PtxKernelWriter):
    """An access has the line of its statement, as has the arithmetic that a store needs. The rest has the loop's."""

    def __init__(self, module: Module, plan: Plan, kernel: Kernel, target: Target) -> None:
        super().__init__(module, plan, kernel, target)
        assert target.source_file is not None
        _describe_file(module, target.source_file)
        scope = f"!{int(_FLAG[1:]) + 1 + plan.kernels.index(kernel)}"
        module.add(
            f'{scope} = distinct !DISubprogram(name: "{kernel.name}", file: {_FILE}, line: {kernel.line}, '
            f"type: !DISubroutineType(types: !{{}}), spFlags: DISPFlagDefinition, unit: {_UNIT})"
        )
        self.function = self._located = _LocatedFunction(module, scope, kernel.line)

    def emit(self, steps: Iterable[Step]) -> None:
        outer = self._located.line
        for step in steps:
            self._located.line = getattr(step, "line", 0) or outer
            super().emit([step])
        self._located.line = outer


def _describe_file(module: Module, path: str) -> None:
    escaped = quote(os.fsencode(path), _PLAIN)
    module.add(f'{_FILE} = !DIFile(filename: "{escaped}", directory: "")')
    module.add(
        f"{_UNIT} = distinct !DICompileUnit(language: DW_LANG_Python, file: {_FILE}, isOptimized: true, "
        "emissionKind: DebugDirectivesOnly)"
    )
    module.add(f'{_FLAG} = !{{i32 2, !"Debug Info Version", i32 3}}')
    module.add(f"!llvm.dbg.cu = !{{{_UNIT}}}")
    module.add(f"!llvm.module.flags = !{{{_FLAG}}}")
