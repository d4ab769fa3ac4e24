"""The allow-list of functions that lowered code may call, and what each call means."""

import math
import re

from .expr import FLOATS, Expr, const, float_value, make, select
from .reductions import EXTREMES, combine

EXACT = frozenset(
    ["sqrt", "fabs", "copysign", "floor", "ceil", "trunc", "rint", "nearbyint", "round", "minnum", "maxnum", "fma"]
)
"""LLVM intrinsics that every target computes to the same bits."""

BITWISE = frozenset({"ctpop", "bswap", "bitreverse", "fshl", "fshr"})

JUMP_WORD = "jump_word"
"""A look-up in the constant table of `codegen/jumps.py`."""

LIBM = frozenset(
    [
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "atan2",
        "sinh",
        "cosh",
        "tanh",
        "asinh",
        "acosh",
        "atanh",
        "exp",
        "exp2",
        "exp10",
        "expm1",
        "log",
        "log2",
        "log10",
        "log1p",
        "pow",
        "cbrt",
        "hypot",
        "erf",
        "erfc",
        "tgamma",
        "lgamma",
        "fmod",
        "ldexp",
        "nextafter",
    ]
)
"""Functions that come from the C library on the host and from libdevice on the GPU."""

ROUNDED_LIBM = LIBM - {"fmod", "ldexp", "nextafter"}
"""Those of them whose last bits differ between libraries."""

_ALIASES = {"gamma": "tgamma", "fmin": "minnum", "fmax": "maxnum", "roundeven": "rint"}


def call(callee: str, type: str, args: list[Expr], is_fast: bool) -> Expr | None:
    """The value of a call of an intrinsic or a C function, or None if it is not on the list."""
    name = callee.split(".")[1] if callee.startswith("llvm.") else re.sub("^numba_", "", callee)
    if type in FLOATS:
        if type == "float" and not callee.startswith("llvm."):
            name = name.removesuffix("f")
        name = _ALIASES.get(name, name)
        is_fixed_power = name == "pow" and args[1].op == "const"
        if is_fixed_power and (simple := _simple_power(args[0], float_value(args[1]), is_fast)):
            return simple
        return make("call", type, *args, value=name) if name in EXACT or name in LIBM else None
    if not callee.startswith("llvm."):
        return None
    if name in EXTREMES:
        return combine(name, *args)
    if name == "abs":
        return select(args[0] < 0, const(0, type) - args[0], args[0])
    if name in ("cttz", "ctlz"):  # by way of `ctpop`, which is defined for zero too
        word = args[0] if name == "cttz" else make("call", type, args[0], value="bitreverse")
        return make("call", type, make("xor", type, word, const(-1, type)) & (word - 1), value="ctpop")
    if name == "expect":
        return args[0]
    if callee.startswith("llvm.is.fpclass"):
        return _is_in_class(args[0], args[1].value)
    return make("call", type, *args, value=name) if name in BITWISE else None


def _simple_power(base: Expr, exponent: float, is_fast: bool) -> Expr | None:
    """What LLVM makes of `pow` in numba's code. One rounded operation has the same bits on every target."""
    type = base.type
    if exponent == 1 / 3 and is_fast:  # which is how numba spells `np.cbrt`
        return make("call", type, base, value="cbrt")
    if exponent == 0.5:
        root = make("call", type, make("call", type, base, value="sqrt"), value="fabs")
        return select(make("foeq", "i1", base, const(-math.inf, type)), const(math.inf, type), root)
    return {2.0: make("fmul", type, base, base), -1.0: make("fdiv", type, const(1, type), base)}.get(exponent)


def _is_in_class(value: Expr, mask: int) -> Expr | None:
    """The tests for infinity and NaN, which LLVM's optimiser folds into one intrinsic."""
    predicate = {0x204: "foeq", 0x207: "fueq", 0x1F8: "fone", 0x1FB: "fune"}.get(mask)
    magnitude = make("call", value.type, value, value="fabs")
    return make(predicate, "i1", magnitude, const(math.inf, value.type)) if predicate else None
