"""numba's own lowering of scalar expressions, detached from the function that it usually serves."""

from __future__ import annotations

import operator
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
from numba.core import cgutils, ir, lowering, types
from numba.core.imputils import force_error_model
from numba.np import npyimpl
from numba.np.ufunc.dufunc import DUFunc

from ...call.specialization import Specialization
from .markers import I64, Int, Markers, is_element
from .samples import Samples
from .values import Maybe, Typed

_MARKED = {operator.floordiv: "floordiv", operator.mod: "floormod"}
_EXPONENT_BITS = 6
_POWERS_ARE_ROUNDED = numba.version_info.short < (0, 64)
"""Whether numba passes the power of an integer through a float64."""


@dataclass(frozen=True)
class Code:
    """A function's typed numba IR, and the target context that holds its options."""

    name: str
    blocks: dict[int, Any]
    typemap: Any
    calltypes: Any
    context: Any
    exact: bool = False
    is_routine: bool = False
    """Whether it is one of polyacc's own functions, whose loops have no name that the user would know."""

    @staticmethod
    def kept_by(compiled: Any) -> Code | None:
        """Of one of numba's compile results. What comes from a disk cache has no IR."""
        if ours := Specialization.of(compiled):
            return ours.code  # type: ignore[no-any-return]
        if compiled.objectmode or isinstance(typed := compiled.type_annotation, str):
            return None
        return Code(compiled.fndesc.qualname, typed.blocks, typed.typemap, typed.calltypes, compiled.target_context)


def is_plain(type: Any) -> bool:
    """Whether a value is numbers and times only, and so lives in LLVM registers as numba would have it."""
    return all(map(is_plain, type)) if isinstance(type, types.BaseTuple) else is_element(type)


def is_phantom(type: Any) -> bool:
    """Whether the type says all there is to know about a value, as for a module, a function or a dtype."""
    if isinstance(type, types.BoundFunction | types.FunctionType | types.ExternalFunctionPointer):
        return False
    kinds = types.Callable | types.Module | types.DTypeSpec | types.NoneType | types.EllipsisType
    return isinstance(type, kinds | types.StringLiteral | types.Omitted)


class ScalarLowering(lowering.Lower):
    """A subclass supplies `loadvar`. Plain values hold no references, so none are counted."""

    def __init__(self, markers: Markers, code: Code) -> None:
        self.markers = markers
        self.builder = markers.builder
        self.module = markers.builder.module
        self.context = code.context
        self.fndesc = SimpleNamespace(typemap=ChainMap({}, code.typemap), calltypes=code.calltypes)
        self.loc = ir.unknown_loc
        self.flags = None

    def incref(self, type: Any, value: Any) -> None:
        pass

    decref = incref

    def debug_print(self, message: str) -> None:
        pass

    def return_exception(self, *details: Any, **more: Any) -> None:
        self.markers.trap()

    def typed(self, variable: Any) -> Typed:
        return self.loadvar(variable.name), self.typeof(variable.name)

    def convert(self, value: Any, source: Any, target: Any) -> Any:
        """numba's cast, extended to the values that exist only while lowering."""
        if isinstance(target, types.Optional) and source != target:
            return self._as_optional(value, source, target.type)
        if isinstance(source, types.Optional) and source != target:
            return self.convert(self.unwrap(value), source.type, target)
        if isinstance(value, tuple):
            converted = self.pack(self.unpack((value, source)), target)
            return value if isinstance(converted, tuple) and source == target else converted
        if is_plain(source) and source != target:
            return self.context.cast(self.builder, value, source, target)
        return value

    def _as_optional(self, value: Any, source: Any, type: Any) -> Maybe:
        if not isinstance(source, types.Optional):
            is_given = not isinstance(source, types.NoneType)
            return Maybe(self.markers.int(int(is_given)) > 0, self.convert(value, source, type) if is_given else None)
        return Maybe(value.is_present, None if value.value is None else self.convert(value.value, source.type, type))

    def unwrap(self, maybe: Maybe) -> Any:
        if maybe.value is None:
            raise self.markers.unsupported("a value is None, and kernels work on numbers and arrays of numbers")
        self.markers.trap_if(~maybe.is_present)
        return maybe.value

    def unpack(self, operand: Typed) -> list[Typed]:
        """The items of a tuple."""
        value, type = operand
        items = value if isinstance(value, tuple) else cgutils.unpack_tuple(self.builder, value, len(type))
        return list(zip(items, type, strict=True))

    def pack(self, items: Sequence[Typed], type: Any) -> Any:
        values = tuple(self.cast(item, kind) for item, kind in zip(items, type, strict=True))
        return self.context.make_tuple(self.builder, type, values) if is_plain(type) else values

    def cast(self, operand: Typed, target: Any) -> Any:
        return self.convert(operand[0], operand[1], target)

    def as_int(self, value: Any, type: Any) -> Int:
        if isinstance(type, types.IntegerLiteral):
            return self.markers.int(type.literal_value)
        return self.markers.int(self.convert(value, type, types.int64))

    def lower_binop(self, result: Any, expr: Any, op: Any) -> Any:
        signature = self.fndesc.calltypes[expr]
        operands = [self.typed(expr.lhs), self.typed(expr.rhs)]
        value = self._without_branches(op, signature, operands)
        if value is None and op is operator.pow and all(isinstance(type, types.Integer) for _, type in operands):
            value = self._fixed_power(signature.return_type, *operands)
        if value is None:
            return super().lower_binop(result, expr, op)
        return self.convert(value, signature.return_type, result)

    def _without_branches(self, op: Any, signature: Any, operands: Sequence[Typed]) -> Any:
        """The operators that numba expands into branches or loops, in a form that can be analysed."""
        if op in _MARKED and signature.return_type == types.int64:
            left, right = (self.as_int(*operand) for operand in operands)
            if self.context.error_model.raise_on_fp_zero_division:
                self.markers.trap_if(right.equals(0))
            return self.markers.call(_MARKED[op], I64, left.value, right.value)
        exponent = operands[-1][1]
        if op is operator.pow and isinstance(exponent, types.IntegerLiteral) and 0 <= exponent.literal_value <= 0x10000:
            base, power = signature.args
            if isinstance(base, types.Complex) and exponent.literal_value == 2:
                factor = self.cast(operands[0], base), base
                return self.cast(self.apply(operator.mul, [factor, factor]), signature.return_type)
            if isinstance(base, types.Integer | types.Float) and isinstance(power, types.Integer):
                value = self.convert(self.cast(operands[0], base), base, signature.return_type)
                return self._power(value, exponent.literal_value, signature.return_type)
        return None

    def _power(self, square: Any, exponent: int, type: Any) -> Any:
        """The multiplications of numba's loop over the bits of the exponent, in its order."""
        multiply = self.builder.mul if isinstance(type, types.Integer) else self.builder.fmul
        result = square.type(1)
        for bit in range(exponent.bit_length()):
            result = multiply(result, square) if exponent >> bit & 1 else result
            square = multiply(square, square)
        return self._rounded(result, type)

    def _fixed_power(self, type: Any, *operands: Typed) -> Any:
        """An integer power that is the same in all iterations, as a formula that can be a loop's bound. Else None.

        numba takes over if the exponent is negative, or so large that the result is sure to wrap.
        """
        is_fixed = not self.markers.in_loop or all(Samples(self.markers).is_fixed(value) for value, _ in operands)
        if type != types.int64 or not is_fixed:
            return None
        square, exponent = (self.as_int(*operand) for operand in operands)
        is_small = exponent < 1 << _EXPONENT_BITS
        self.markers.trap_if((exponent < 0) | (exponent > 2**53) | (~is_small & ((square < -1) | (square > 1))))
        exponent, result = is_small.choose(exponent, (exponent & 1) + 2), self.markers.int(1)
        for bit in range(_EXPONENT_BITS):
            result *= (exponent & 1 << bit).equals(0).choose(1, square)
            square *= square
        return self._rounded(result.value, type)

    def _rounded(self, power: Any, type: Any) -> Any:
        if _POWERS_ARE_ROUNDED and isinstance(type, types.Integer):
            return self.convert(self.convert(power, type, types.float64), types.float64, type)
        return power

    def apply(self, function: Any, operands: Sequence[Typed]) -> Typed:
        """An operator or a ufunc on scalars, with NumPy's treatment of errors."""
        typing = self.context.typing_context
        callee = typing.resolve_value_type(function)
        signature = typing.resolve_function_type(callee, tuple(types.unliteral(type) for _, type in operands), {})
        with force_error_model(self.context, "numpy"):
            if (value := self._without_branches(function, signature, operands)) is not None:
                return value, signature.return_type
            if isinstance(signature.args[-1], types.StarArgTuple | types.StarArgUniTuple):
                fixed, rest = len(signature.args) - 1, signature.args[-1]
                operands = [*operands[:fixed], (self.pack(operands[fixed:], rest), rest)]
            args = [self.cast(operand, wanted) for operand, wanted in zip(operands, signature.args, strict=True)]
            if isinstance(function, np.ufunc | DUFunc):
                return self.ufunc(function, signature, args), signature.return_type
            return self.context.get_function(callee, signature)(self.builder, args), signature.return_type

    def constant(self, value: Any, name: str) -> Typed:
        raise NotImplementedError

    def inline(self, name: str, dispatcher: Any, signature: Any, args: Sequence[Typed], type: Any) -> Any:
        """Lower the body of a compiled function here, and give its result as a `type`."""
        raise NotImplementedError

    def inline_code(self, name: str, code: Code, signature: Any, args: Sequence[Typed]) -> Any:
        """The same for typed IR that belongs to no dispatcher."""
        raise NotImplementedError

    def ufunc(self, function: Any, signature: Any, args: Sequence[Any]) -> Any:
        """One element of a ufunc, without the loop that numba puts around even a scalar."""
        if isinstance(function, DUFunc):
            loop, _ = function.find_ewise_function(signature.args)
            operands = list(zip(args, signature.args, strict=True))
            with self.markers.any_order():
                result = self.inline(function.__name__, function._dispatcher, loop, operands, loop.return_type)
            kernel = npyimpl._Kernel(self.context, self.builder, signature)
            return kernel.cast(result, loop.return_type, signature.return_type)
        return npyimpl._ufunc_db_function(function)(self.context, self.builder, signature).generate(*args)
