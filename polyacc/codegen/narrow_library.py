"""The conversions of floats of 16 and 8 bits as LLVM functions, for numba's own code to link with."""

from functools import cache

from ..scop.expr import var
from ..scop.narrow import NARROW_FLOATS
from .text import Function, Module
from .values import PureValues


@cache
def definition(symbol: str) -> str:
    """A module with one of the functions that `scop/narrow.py` names. It runs on any processor, and inlines.

    A numba library may take it any number of times, by `add_llvm_module`.
    """
    _, operation, name, *is_double = symbol.split(".")
    format = NARROW_FLOATS[name]
    parameter = var("x", format.storage if operation == "widen" else "double" if is_double else "float")
    result = format.widen(parameter) if operation == "widen" else format.shorten(parameter)
    writer = PureValues(Function(module := Module()))
    writer.bind(parameter, "%x")
    writer.function.do(f"ret {writer.typed(result)}")
    writer.function.define(f"weak_odr {result.type} @{symbol}({parameter.type} %x) alwaysinline nounwind memory(none)")
    return str(module)
