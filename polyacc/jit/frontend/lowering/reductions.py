"""NumPy's reductions as loops, with the types, order and errors that numba gives them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numba
import numpy as np
from numba.core import cgutils, ir, types

from .arrays import ArrayCall, elementwise, lowers
from .blocks import op_of
from .markers import Int
from .scalars import ScalarLowering
from .selections import common_mask, each_element
from .values import TEMPORARY, Elements, Lazy, Typed, View, flat_position

_FOLDS = {"sum": (operator.add, 0), "prod": (operator.mul, 1), "any": (operator.or_, 0), "all": (operator.and_, 1)}
_Reduce = Callable[[Elements, Any], Any]
"""Takes an array and the type of its result."""
_EMPTY_MEAN_IS_NAN = numba.version_info.short >= (0, 68)
"""With an earlier release, numba's own code decides."""
_SUMS_BY_ROWS = (0, 67, 0) <= numba.version_info.full < (0, 68, 1)
"""These releases sum a Fortran-ordered array in C order."""


def fold(scalars: ScalarLowering, name: str, type: Any, array: Elements, order: str = "C") -> Any:
    (op, initial), builder = _FOLDS[name], scalars.builder
    running = cgutils.alloca_once_value(builder, scalars.convert(scalars.markers.int(initial).value, types.int64, type))
    with each_element(array, order) as element:
        item = scalars.convert(element, array.dtype, type)
        builder.store(scalars.cast(scalars.apply(op, [(builder.load(running), type), (item, type)]), type), running)
    return builder.load(running)


class _Reduced(Lazy):
    """What remains of `terms` when `reduce` has taken the axes `over`."""

    def __init__(self, terms: Elements, over: Sequence[int], dtype: Any, reduce: _Reduce) -> None:
        self.terms, self.over = terms, over
        self.kept = [k for k in range(len(terms.shape)) if k not in over]

        def element(outer: Sequence[Int]) -> Any:
            def term(inner: Sequence[Int]) -> Any:
                position = dict(zip([*self.kept, *over], [*outer, *inner], strict=True))
                return terms.read([position[k] for k in sorted(position)])

            return reduce(Lazy(terms.markers, terms.dtype, [terms.shape[k] for k in over], term), dtype)

        super().__init__(terms.markers, dtype, [terms.shape[k] for k in self.kept], element, [terms])


def _over_axis(call: ArrayCall, reduce: _Reduce) -> Any:
    """`reduce` gets all of the first argument, or each line of it."""
    array, axis = call.elements(0), call.optional(1, "axis")
    rank = len(array.shape)
    if not axis:
        return reduce(array, call.result)
    if not isinstance(axis[1], types.IntegerLiteral) or not -rank <= axis[1].literal_value < rank:
        raise call.markers.unsupported(f"the `axis` of this `{call.name}` is not one constant axis")
    if not isinstance(call.result, types.Array):
        return reduce(array, call.result)
    over, dtype = [axis[1].literal_value % rank], call.result.dtype
    if isinstance(array, _Reduced) and not array.stored and array.dtype == dtype:
        over, array = sorted([*array.over, array.kept[over[0]]]), array.terms
    reduced = _Reduced(array, over, dtype, reduce)
    return reduced if _is_summed_next(call) else reduced.view(call.target)


def _is_summed_next(call: ArrayCall) -> bool:
    """In a loop, sums over one axis after another are one sum over them all, which needs no array in between.

    np.sum(np.sum(window * weights, axis=1), axis=1)
    """
    if call.name != "sum" or call.target != TEMPORARY or call.markers.exact or not call.markers.in_loop:
        return False
    code, label = call.scalars.code, call.scalars.label
    for statement in code.blocks[label].find_insts(ir.Assign):
        if op_of(statement) == "getattr" and statement.value.value.name == call.variable:
            return bool(statement.value.attr == "sum")
        if op_of(statement) == "call" and [arg.name for arg in statement.value.args[:1]] == [call.variable]:
            return getattr(code.typemap[statement.value.func.name], "typing_key", None) is np.sum
    return False


def _layout(call: ArrayCall) -> str:
    """numba goes through a Fortran-ordered array by columns."""
    return str(getattr(call.args[0][1], "layout", "C"))


@lowers("sum", optional=["axis", "dtype"])
def _sum(call: ArrayCall) -> Any:
    """In the order of the addresses."""
    array, order = call.elements(0), _layout(call)
    known = order != "A" or not isinstance(array, View) or array.is_row_major
    whole = isinstance(getattr(call.result, "dtype", call.result), types.Integer | types.Boolean)
    if call.markers.exact and not known and not whole:
        raise call.markers.unsupported("the order of this `sum` depends on strides, and `exact` is set")
    if call.markers.exact and _SUMS_BY_ROWS:
        order = "C"
    return _over_axis(call, lambda part, type: fold(call.scalars, "sum", type, part, order))


@lowers("prod", "any", "all")
def _accumulate(call: ArrayCall) -> Any:
    return fold(call.scalars, call.name, call.result, call.elements(0), _layout(call))


@lowers("count_nonzero", optional=["axis"])
def _count_nonzero(call: ArrayCall) -> Any:
    scalars = call.scalars

    def count(part: Elements, type: Any) -> Any:
        return fold(scalars, "sum", type, elementwise(scalars, types.boolean, [part], lambda item: item))

    return _over_axis(call, count)


def _average(scalars: ScalarLowering, array: Elements, accumulator: Any, order: str) -> Typed:
    total = fold(scalars, "sum", accumulator, array, order)
    return scalars.apply(operator.truediv, [(total, accumulator), (array.size.value, types.int64)])


@lowers("mean")
def _mean(call: ArrayCall) -> Any:
    array = call.elements(0)
    accumulator = array.dtype if isinstance(array.dtype, types.Float | types.Complex) else types.float64
    if call.name != "mean" or not _EMPTY_MEAN_IS_NAN or isinstance(accumulator, types.Complex):
        call.markers.trap_if(array.size.equals(0))
    return call.scalars.cast(_average(call.scalars, array, accumulator, _layout(call)), call.result)


@lowers("var", "std")
def _spread(call: ArrayCall) -> Any:
    scalars, array, typing = call.scalars, call.elements(0), call.scalars.context.typing_context
    type = typing.resolve_function_type(typing.resolve_value_type(np.mean), (call.args[0][1],), {}).return_type
    mean = _mean(replace(call, result=type)), type
    if isinstance(array.dtype, types.Complex):
        raise call.refusal()

    def square(item: Typed) -> Typed:
        return scalars.apply(operator.mul, [scalars.apply(operator.sub, [item, mean])] * 2)

    variance = _average(scalars, elementwise(scalars, types.float64, [array], square), types.float64, _layout(call))
    return scalars.cast(scalars.apply(math.sqrt, [variance]) if call.name == "std" else variance, call.result)


def _worst(call: ArrayCall, dtype: Any) -> Any:
    """The identity of a minimum or a maximum."""
    least, greatest = (-math.inf, math.inf) if isinstance(dtype, types.Float) else (dtype.minval, dtype.maxval)
    return call.scalars.context.get_constant(dtype, greatest if "min" in call.name else least)


def _best(call: ArrayCall, array: Elements, type: Any, nan_wins: bool = True) -> Any:
    """The first of the least or greatest elements, or its position."""
    scalars, dtype, wants_place = call.scalars, array.dtype, call.name.startswith("arg")
    markers, builder = scalars.markers, scalars.builder
    if isinstance(dtype, types.Complex):
        raise call.refusal()
    for extent in array.shape:
        markers.trap_if(extent <= 0)
    zero = markers.int(0)
    mask = common_mask([array]) if nan_wins and not wants_place and dtype != types.boolean else None
    first = _worst(call, dtype) if mask else array.read([zero] * len(array.shape))
    best, place = cgutils.alloca_once_value(builder, first), markers.counter(zero)

    def compare(item: Any) -> Any:
        current = builder.load(best)
        better, _ = scalars.apply(operator.lt if "min" in call.name else operator.gt, [(item, dtype), (current, dtype)])
        if nan_wins and isinstance(dtype, types.Float):
            first_nan = builder.and_(
                builder.fcmp_unordered("uno", item, item), builder.fcmp_ordered("ord", current, current)
            )
            better = builder.or_(better, first_nan)
        builder.store(builder.select(better, item, current), best)
        return better

    if mask:
        with each_element(array) as item:
            compare(item)
    else:
        with markers.nest(array.shape, "C" if wants_place else _layout(call)) as position:
            better = compare(array.read(position))
            here = flat_position(position, array.shape).value
            builder.store(builder.select(better, here, builder.load(place)), place)
    if wants_place:
        return scalars.convert(builder.load(place), types.int64, type)
    return scalars.convert(builder.load(best), dtype, type)


@lowers("min", "amin", "max", "amax", "argmin", "argmax", optional=["axis"])
def _extreme(call: ArrayCall) -> Any:
    if call.optional(1, "axis"):
        call.markers.trap_if(call.elements(0).size.equals(0))
    return _over_axis(call, partial(_best, call))


@lowers(min, max)
def _builtin_extreme(call: ArrayCall) -> Any:
    """Unlike NumPy's, it passes over a NaN that is not the first element."""
    return _best(call, call.vector(0), call.result, nan_wins=False)


@lowers(sum)
def _builtin_sum(call: ArrayCall) -> Any:
    return fold(call.scalars, "sum", call.result, call.vector(0))


@lowers("ptp")
def _ptp(call: ArrayCall) -> Any:
    array = call.elements(0)
    ends = [(_best(replace(call, name=name), array, array.dtype), array.dtype) for name in ("max", "min")]
    return call.scalars.cast(call.scalars.apply(operator.sub, ends), call.result)


@lowers("nanmin", "nanmax")
def _extreme_of_numbers(call: ArrayCall) -> Any:
    """The last of the least or greatest numbers, which tells 0.0 from -0.0, or NaN if there is no number."""
    scalars, array, builder = call.scalars, call.elements(0), call.markers.builder
    if not isinstance(array.dtype, types.Float):
        return _best(call, array, call.result)
    call.markers.trap_if(array.size.equals(0))
    relation = "<=" if call.name == "nanmin" else ">="
    best = cgutils.alloca_once_value(builder, _worst(call, array.dtype))
    found = cgutils.alloca_once_value(builder, cgutils.false_bit)
    with each_element(array, _layout(call)) as item:
        current = builder.load(best)
        builder.store(builder.select(builder.fcmp_ordered(relation, item, current), item, current), best)
        builder.store(builder.or_(builder.load(found), builder.fcmp_ordered("ord", item, item)), found)
    value = builder.select(builder.load(found), builder.load(best), scalars.context.get_constant(array.dtype, math.nan))
    return scalars.convert(value, array.dtype, call.result)
