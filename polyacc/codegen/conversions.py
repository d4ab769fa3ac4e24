"""Conversions of floats to integers, with the results that numba gets on this processor where the value does not fit.

LLVM leaves those undefined. x86 gives one marker value for all of them, and other processors and GPUs saturate.
"""

import platform
from collections.abc import Callable
from functools import cache

from ..scop.expr import CASTS, Expr, bits, const, make, select
from .native import processor
from .text import Function

_IN_RANGE = {"signed in range": "fptosi", "unsigned in range": "fptoui"}
"""The operations that give an arbitrary result for a value that does not fit, and their instructions."""
CONVERSIONS = CASTS | {"narrow", *_IN_RANGE}


def convert(node: Expr, operand: str, type: str, function: Function, value: Callable[[Expr], str]) -> str:
    """Emit one of the `CONVERSIONS`. `operand` comes with its type, and both types may be vectors."""
    if node.op in ("fptosi", "fptoui"):
        return value(as_on_host(node))
    opcode = _IN_RANGE.get(node.op, "trunc" if node.op == "narrow" else node.op)
    result = function.let(f"{opcode} {operand} to {type}")
    return function.let(f"freeze {type} {result}") if node.op in _IN_RANGE else result


def as_on_host(conversion: Expr) -> Expr:
    (value,), type, is_signed = conversion.args, conversion.type, conversion.op == "fptosi"
    if bits(type) < 32:
        return make("trunc", type, make("fptosi", "i32", value))
    if platform.machine() not in ("x86_64", "AMD64"):
        return _saturated(value, type, is_signed)
    if is_signed:
        fits = _compare(make("call", value.type, value, value="fabs"), "folt", 2 ** (bits(type) - 1))
        return select(fits, make("signed in range", type, value), const(1 << bits(type) - 1, type))
    if _has_avx512():
        fits = _compare(value, "fogt", -1) & _compare(value, "folt", 2 ** bits(type))
        return select(fits, make("unsigned in range", type, value), const(-1, type))
    low = make("fptosi", "i64", value)
    if type == "i32":
        return make("trunc", type, low)
    high = make("fptosi", "i64", make("fsub", value.type, value, const(2**63, value.type)))
    return low | select(low < 0, high, const(0))


def _saturated(value: Expr, type: str, is_signed: bool) -> Expr:
    least = -(2 ** (bits(type) - 1)) if is_signed else 0
    stop = least + 2 ** bits(type)
    result = make("signed in range" if is_signed else "unsigned in range", type, value)
    result = select(_compare(value, "folt", stop), result, const(stop - 1, type))
    result = select(_compare(value, "fogt", least), result, const(least, type))
    return select(make("ford", "i1", value, value), result, const(0, type))


def _compare(value: Expr, predicate: str, bound: int) -> Expr:
    return make(predicate, "i1", value, const(bound, value.type))


@cache
def _has_avx512() -> bool:
    """It brought instructions for unsigned results."""
    return "+avx512f" in processor()[1].split(",")
