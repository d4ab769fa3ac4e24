"""Expressions of the model as instructions amid those that numba emits.

A function of their own would be inlined only after LLVM has first looked for tests to move out of loops.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from llvmlite import ir as llvm
from numba.core import cgutils

from ...codegen.text import Function, Module
from ...codegen.values import Values
from ...scop.expr import Expr


def spliced(builder: Any, value: Expr, inputs: Mapping[Expr, Any]) -> Any:
    return llvm.FormattedConstant(_type(value.type), _Values(_Code(builder), inputs).value(value))


def _type(name: str) -> Any:
    return {"double": llvm.DoubleType(), "float": llvm.FloatType()}.get(name) or llvm.IntType(int(name[1:]))


class _Values(Values):
    def __init__(self, function: Function, inputs: Mapping[Expr, Any]) -> None:
        super().__init__(function)
        self._inputs = inputs

    def outside(self, node: Expr) -> str | None:
        return str(self._inputs[node].get_reference()) if node.op == "input" else None


class _Code(Function):
    """Without branches."""

    def __init__(self, builder: Any) -> None:
        super().__init__(Module())
        self._builder = builder

    def name(self, prefix: str = "%t") -> str:
        return f"%{self._builder.function.scope.register('polyacc', deduplicate=True)}"

    def do(self, instruction: str) -> None:
        self._builder._insert(_Text(self._builder.block, llvm.VoidType(), instruction, ()))

    def call(self, result: str, callee: str, *args: str, attributes: str = "") -> str:
        signature = llvm.FunctionType(_type(result), [_type(each.split()[0]) for each in args])
        cgutils.get_or_insert_function(self._builder.module, signature, callee)
        return super().call(result, callee, *args)


class _Text(llvm.Instruction):
    def descr(self, parts: list[str]) -> None:
        parts.append(f"{self.opname}\n")
