"""Calls of the math library in a GPU kernel: libdevice's function, and where that is not enough, a more accurate one.

r = __nv_log2(x)   ->   r = __nv_log2(x); if r is next to a whole number: r = rounded_log2(x, r)
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import reduce

from ..codegen.text import Function, Module
from ..codegen.values import PureValues, Values
from ..scop.expr import FALSE, TRUE, Expr, bits, const, make, maximum, power_of_two, select, var
from ..scop.fastmath import DECISIVE, ROUNDED
from ..scop.floats import Double, resized
from .rounded import AVAILABLE, rounded

LIBDEVICE = "__nv_"
_PRECISION = {"float": 24, "double": 53}
_LEAST_NORMAL = {"float": 2.0**-126, "double": 2.0**-1022}
_MOST_ERROR = 8
"""In units of the last place. libdevice documents at most 4 for the functions that have exact results."""


def shortfalls(calls: Iterable[Expr], exact: bool) -> Iterator[str]:
    """Why a GPU cannot make these calls as the region needs them."""
    for call in calls:
        name = call.value.replace("tgamma", "gamma")
        if exact:
            yield f"`exact=True` asks for numba's bits of `{name}`, and the GPU's math library rounds differently"
        elif ROUNDED in call.flags and call.value not in AVAILABLE:
            yield f"the last bit of `{name}` decides a whole number or an equality, and a GPU may round it wrongly"


def corrected(caller: Values, call: Expr, args: list[str], result: str) -> str:
    """The value of a call, given libdevice's `result`."""
    function, type = caller.function, call.type
    typed = [f"{arg.type} {value}" for arg, value in zip(call.args, args, strict=True)]
    with caller.scope():
        caller.bind(first := var("library.result", type), result)
        if call.value == "tgamma":
            return caller.value(_with_factorials(call.args[0], first))
        if (needed := _needs_rounding(call, first)) is FALSE:
            return result
        condition, before = caller.value(needed), function.block
    with function.when(condition):
        accurate = _define_accurate(function.module, call.value, type, len(args))
        better = function.let(f"call {type} {accurate}({', '.join(typed)}, {type} {result})")
        block = function.block
    return function.let(f"phi {type} [{better}, %{block}], [{result}, %{before}]")


def _needs_rounding(call: Expr, result: Expr) -> Expr:
    """Whether the last bit decides something, or the true result may be representable."""
    if call.value not in AVAILABLE:
        return FALSE
    if call.flags & DECISIVE or call.value == "hypot":
        return TRUE
    x = Double(resized(call.args[0], "double"))
    is_trivial = x.equals(0) | x.equals(1)
    match call.value:
        case "exp2" | "exp10":
            return _is_whole(x) & ~x.equals(0)
        case "log2" | "log10" | "cbrt":
            return ~is_trivial & _is_nearly_short(result, const(_PRECISION[call.type] // 3 + 1))
        case "pow":
            # An odd number of n bits has at most n * y bits in its power, and more than (n - 1) * y.
            y, length = Double(resized(call.args[1], "double")), _significant_bits(x)
            least, most = (length - 1) * y, (length * y).call("minnum", 64).call("maxnum", 1).call("ceil")
            fits = (least > -1e-9) & (least < _PRECISION[call.type] + 1) & _is_whole(y * 1024)
            return ~is_trivial & fits & _is_nearly_short(result, make("signed in range", "i64", most.node))
    return FALSE


def _is_whole(x: Double) -> Expr:
    return x.equals(x.call("rint"))


def _significant_bits(x: Double) -> Double:
    pattern = make("bitcast", "i64", (x * 2.0**64).provided(abs(x) < 1, x).node) | const(1 << 52)
    return Double(make("sitofp", "double", const(53) - make("call", "i64", pattern, FALSE, value="cttz")))


def _is_nearly_short(value: Expr, length: Expr) -> Expr:
    """Whether it is within libdevice's error of a number with `length` significant bits."""
    pattern = make("zext", "i64", make("bitcast", f"i{bits(value.type)}", value))
    spare = power_of_two(maximum(const(_PRECISION[value.type]) - length, 0)) - 1
    is_subnormal = abs(Double(resized(value, "double"))) < _LEAST_NORMAL[value.type]
    return ((pattern + _MOST_ERROR & spare) <= 2 * _MOST_ERROR) | is_subnormal


def _with_factorials(x: Expr, result: Expr) -> Expr:
    """22! is the last that a float64 holds exactly."""

    def with_one(rest: Expr, n: int) -> Expr:
        factorial = resized(const(float(math.factorial(n)), "double"), x.type)
        return select(make("foeq", "i1", x, const(n + 1, x.type)), factorial, rest)

    return reduce(with_one, range(23), result)


class _Accurate(PureValues):
    """The body of a function of its own, so that the rare path costs a kernel neither registers nor compile time."""

    library_prefix = LIBDEVICE


def _define_accurate(module: Module, name: str, type: str, arity: int) -> str:
    """It takes the arguments and libdevice's result. For a float32, libdevice's function of float64 is enough."""
    writer, parameters = _Accurate(Function(module)), [var(f"x{k}", type) for k in range(arity + 1)]
    for parameter in parameters:
        writer.bind(parameter, f"%{parameter.value}")
    *args, first = (Double(resized(parameter, "double")) for parameter in parameters)
    value = rounded(name, args, first) if type == "double" else args[0].call(name, *args[1:])
    writer.function.do(f"ret {writer.typed(resized(value.node, type))}")
    symbol, header = f"@polyacc_rounded_{name}_{type}", ", ".join(map(writer.typed, parameters))
    writer.function.define(f"internal {type} {symbol}({header}) {'noinline' * (name != 'hypot')} nounwind memory(none)")
    return symbol
