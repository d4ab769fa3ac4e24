"""A definition for the C functions that numba calls for the power of a complex number."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import types

from ..routines.arithmetic import POWER_DIVIDES, complex_power
from .builder import Builder
from .function import FunctionLowering
from .helpers import run
from .markers import Markers
from .scalars import Code
from .variables import ConstantArray

_FUNCTIONS = {"numba_cpow": types.complex128, "numba_cpowf": types.complex64}
"""Each takes the addresses of the base, the exponent and the result, and computes in double precision."""


def define_complex_powers(module: Any, code: Code, constant_array: ConstantArray) -> None:
    """One definition serves the operator, the builtin and the ufunc. It is inlined with the rest."""
    convention = code.context.call_conv
    for name, type in _FUNCTIONS.items():
        if declared := module.globals.get(name):
            builder, kinds = Builder(declared.append_basic_block()), (type, type)
            power = ir.Function(module, convention.get_function_type(type, kinds), f"{name}.body")
            _, result = convention.call_function(builder, power, type, kinds, [*map(builder.load, declared.args[:2])])
            builder.store(result, declared.args[2])
            builder.ret_void()
            _define_power(power, type, code, constant_array)


def _define_power(function: Any, type: Any, code: Code, constant_array: ConstantArray) -> None:
    """With numba's calling convention, which its lowering takes for granted."""
    context, builder, wide = code.context, Builder(function.append_basic_block()), types.complex128
    scalars = FunctionLowering(Markers(context, builder, code.exact, 0), code, constant_array)
    given = context.call_conv.decode_arguments(builder, (type, type), function)
    divides = context.get_constant(types.boolean, POWER_DIVIDES), types.boolean
    result = run(scalars, complex_power, *((scalars.convert(each, type, wide), wide) for each in given), divides)
    context.call_conv.return_value(builder, scalars.cast(result, type))
