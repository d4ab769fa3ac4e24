"""What an operation may do with an array of narrow floats, by allow-list."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
from numba import literal_unroll
from numba.core import errors, types, utils
from numba.core.inline_closurecall import length_of_iterator
from numba.np.ufunc.dufunc import DUFunc
from numba.stencils.stencil import StencilFunc

from ...narrow_types import Narrow

_MOVING_NAMES = """
    append array array_split asarray ascontiguousarray asfortranarray astype atleast_1d atleast_2d atleast_3d
    broadcast_to column_stack concatenate copy diag dstack empty empty_like expand_dims fill flatten flip fliplr flipud
    full full_like hstack identity item moveaxis ndenumerate ndim ones ones_like ravel repeat reshape roll shape size
    split stack swapaxes take transpose view vstack zeros zeros_like
"""
"""NumPy's functions and methods that only move or store elements. Their results have the narrow type."""
_COMPUTING_NAMES = """
    all allclose amax amin any argmax argmin argpartition argsort argwhere around array_equal average clip convolve
    corrcoef correlate count_nonzero cov cross cumprod cumsum diff digitize dot flatnonzero histogram interp isclose
    kron max mean median min nancumprod nancumsum nanmax nanmean nanmedian nanmin nanpercentile nanprod nanquantile
    nanstd nansum nanvar nonzero outer partition percentile prod ptp quantile round searchsorted std sum trace tril triu
    unique var vdot where
"""
"""Those that give a new value, and write to no argument other than `out`. They are given float32."""
_INPUTS = {"around": 2, "clip": 3, "dot": 2, "outer": 2, "round": 2}
"""How many arguments come before `out`."""


def _functions(names: str) -> set[object]:
    return {*names.split(), *(getattr(np, name) for name in names.split() if hasattr(np, name))}


_MOVING = _functions(_MOVING_NAMES) | {enumerate, isinstance, iter, len, next, print, tuple, zip}
_MOVING |= {"getiter", "iternext", operator.getitem, operator.is_, operator.is_not, length_of_iterator, literal_unroll}
_COMPUTING = _functions(_COMPUTING_NAMES) | {all, any, bool, list, max, min, sorted, sum, np.sort, operator.matmul}
_COMPUTING |= {getattr(np.linalg, name) for name in np.linalg.__all__} | set(utils.OPERATORS_TO_BUILTINS)
_MUTABLE = types.List | types.ListType | types.DictType
_CONTAINERS = _MUTABLE | types.BaseTuple
_INNER = ("dtype", "this", "type", "types", "value_type", "yield_type")
"""The attributes in which numba's types have those of their parts."""


class Use(Enum):
    AS_IT_IS = "there is no narrow float in it, or numba only moves them"
    WIDENED = "it is given float32 copies of the arrays"
    INTO = "the same, and the result is assigned to its output"
    HELPER = "it is compiled again, with these passes"


def narrow_in(type: Any) -> Narrow | None:
    """The first narrow type that a value has in it, yields or stands for."""
    if isinstance(type, Narrow):
        return type
    return next(filter(None, map(narrow_in, _parts(type))), None)


def _parts(type: Any) -> Iterator[Any]:
    for part in (getattr(type, name, None) for name in (() if isinstance(type, types.Record) else _INNER)):
        yield from (each for each in (part if isinstance(part, tuple) else [part]) if isinstance(each, types.Type))


def is_narrow_array(type: Any) -> bool:
    return isinstance(type, types.Array) and isinstance(type.dtype, Narrow)


def widened(type: Any) -> Any:
    """Of `array.astype(np.float32)`, if it is an array of narrow floats."""
    if not is_narrow_array(type):
        return type
    return types.Array(types.float32, type.ndim, "F" if type.layout == "F" else "C")


def function_of(callee: Any) -> Any:
    """For a method, its name."""
    function = getattr(callee, "typing_key", callee)
    if isinstance(callee, types.BoundFunction):
        return function[1] if isinstance(function, tuple) else str(function).rpartition(".")[2]
    return function


def operands(callee: Any, args: Sequence[Any]) -> list[Any]:
    return [callee.this, *args] if isinstance(callee, types.BoundFunction) else list(args)


def use_of(callee: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Use:
    """Raises `TypingError` for what is on no list. `callee` may be an operator."""
    given, function = operands(callee, args), function_of(callee)
    narrow = [each for each in (*given, *keywords.values()) if narrow_in(each) and not isinstance(each, Narrow)]
    if not narrow or _takes_them(callee, function, given):
        return Use.AS_IT_IS
    if isinstance(callee, types.Dispatcher) or jitable_template(callee):
        return Use.HELPER
    if all(map(is_narrow_array, narrow)) and not narrow_in(keywords.get("out")):
        if function in utils.INPLACE_BINOPS_TO_OPERATORS.values():
            return Use.INTO if is_narrow_array(given[0]) else Use.WIDENED
        is_ufunc = isinstance(function, np.ufunc | DUFunc)
        outputs = given[function.nin if is_ufunc else _INPUTS.get(_name(function), len(given)) :]
        computes = is_ufunc or function in _COMPUTING or isinstance(function, StencilFunc)
        if (computes or _is_extend(callee, function)) and not any(map(narrow_in, outputs)):
            return Use.WIDENED
        if is_ufunc and function.nout == len(outputs) == 1:
            return Use.INTO
    raise refusal(function, max(narrow, key=lambda each: isinstance(each, types.DTypeSpec)))


def _takes_them(callee: Any, function: Any, given: Sequence[Any]) -> bool:
    if isinstance(callee, types.NamedTupleClass | types.RecursiveCall | types.ObjModeDispatcher | types.FunctionType):
        return True
    if isinstance(callee, types.BoundFunction) and not isinstance(callee.this, types.Array):
        return isinstance(callee.this, _CONTAINERS) and not _is_extend(callee, function)
    if function in (operator.eq, operator.ne) and all(isinstance(each, types.DTypeSpec) for each in given):
        return True
    if function is operator.add and all(isinstance(each, _CONTAINERS) for each in given):
        return True
    return function in _MOVING


def _is_extend(callee: Any, function: Any) -> bool:
    return function == "extend" and isinstance(callee.this, _CONTAINERS)


def check_container(type: Any) -> None:
    """A list of the tuples that `zip` gives for such arrays would round whatever else is put into it."""
    items = [type.value_type if isinstance(type, types.DictType) else type.dtype] if isinstance(type, _MUTABLE) else []
    while items:
        if isinstance(item := items.pop(), Narrow):
            advice = "Unpack the tuples first, or convert the array with `astype(np.float32)`."
            raise errors.TypingError(f"a list or a dictionary cannot take tuples of elements of {item}. {advice}")
        items += item if isinstance(item, types.BaseTuple) else ()


def jitable_template(callee: Any) -> Any:
    """That of a function under `register_jitable`, or None."""
    for template in callee.templates if isinstance(callee, types.Function) else ():
        if getattr(template, "_overload_func", _name).__qualname__.startswith("register_jitable."):
            return template
    return None


def _name(function: Any) -> str:
    return str(utils.OPERATORS_TO_BUILTINS.get(function) or getattr(function, "__name__", function))


def refusal(function: Any, type: Any) -> Any:
    element = narrow_in(type)
    if isinstance(type, types.DTypeSpec):
        advice = f"Use float32, and convert the result with `astype` if it has to be {element}."
        return errors.TypingError(f"`{_name(function)}` cannot take the type {element}. {advice}")
    what = "an array" if is_narrow_array(type) else "a value with elements"
    advice = "Convert it first, with `astype(np.float32)`."
    return errors.TypingError(f"`{_name(function)}` cannot take {what} of {element}. {advice}")
