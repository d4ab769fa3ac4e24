"""The choice of `target="auto"` as a native function, which becomes part of the host code."""

from ...codegen.host import load_input
from ...codegen.text import Function, Module
from ...codegen.values import Values
from ...scop.expr import Expr
from ...scop.interface import Interface
from ..call.costs import THREADS


class _Chooser(Values):
    def __init__(self, function: Function, interface: Interface) -> None:
        super().__init__(function)
        self._interface = interface

    def outside(self, node: Expr) -> str | None:
        if node is THREADS:
            return "%threads"
        return load_input(self.function, self._interface, node)


def chooser(name: str, interface: Interface, choice: Expr) -> str:
    """The LLVM IR of `name(frame, threads)`."""
    function = Function(module := Module())
    function.do(f"ret {_Chooser(function, interface).typed(choice)}")
    function.define(f'i64 @"{name}"(ptr %frame, double %threads)')
    return str(module)
