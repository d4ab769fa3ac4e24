"""The choice of `target="auto"` as a native function, which becomes part of the host code."""

from ...codegen.host import FrameValues
from ...codegen.text import Function, Module
from ...scop.expr import Expr
from ...scop.interface import Interface
from ..call.costs import THREADS


def chooser(name: str, interface: Interface, choice: Expr) -> str:
    """The LLVM IR of `name(frame, threads)`."""
    function = Function(module := Module())
    values = FrameValues(function, interface)
    values.bind(THREADS, "%threads")
    function.do(f"ret {values.typed(choice)}")
    function.define(f'i64 @"{name}"(ptr %frame, double %threads)')
    return str(module)
