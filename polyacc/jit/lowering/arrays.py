"""NumPy's array operations as loops, with the types, order and errors that numba gives them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba.core import cgutils, ir, types
from numba.core.typing.npydecl import NumpyRulesInplaceArrayOperator

from .iteration import Typed
from .markers import Int
from .scalars import ScalarLowering
from .values import TEMPORARY, Elements, Lazy, View, broadcast_shape, broadcast_to, constant


@dataclass(frozen=True)
class Call:
    """A call of a NumPy function or an array method, whose receiver is then the first argument."""

    scalars: ScalarLowering
    name: str
    args: Sequence[Typed]
    keywords: dict[str, Typed]
    result: Any
    """The numba type of the result."""
    target: str
    """The user's name for the result."""

    def expect(self, count: int, *optional: str) -> None:
        """Refuse other arguments than `count` positional ones and the `optional` ones, which the types cover."""
        if not count <= len(self.args) <= count + len(optional) or not set(self.keywords) <= set(optional):
            raise self.scalars.markers.unsupported(f"`{self.name}` with these arguments is not offloaded")

    def elements(self, position: int) -> Elements:
        return as_elements(self.scalars, self.args[position])


def as_elements(scalars: ScalarLowering, operand: Typed) -> Elements:
    value, type = operand
    if isinstance(value, Elements):
        return value
    if not isinstance(type, types.Number | types.Boolean):
        raise scalars.markers.unsupported(f"a value of type {type} is used as an array")
    return constant(scalars.markers, types.unliteral(type), value)


def elementwise(
    scalars: ScalarLowering, dtype: Any, operands: Sequence[Elements], function: Callable[..., Typed]
) -> Lazy:
    shape = broadcast_shape(operands)
    stretched = [broadcast_to(operand, shape) for operand in operands]

    def element(position: Sequence[Int]) -> Any:
        return scalars.cast(function(*((each.read(position), each.dtype) for each in stretched)), dtype)

    return Lazy(scalars.markers, dtype, shape, element, operands)


def expression(scalars: ScalarLowering, expr: Any) -> Lazy:
    """An `arrayexpr`, which numba defines as its tree of operators applied to scalars."""
    names = list(dict.fromkeys(variable.name for variable in expr.list_vars()))
    operands = [as_elements(scalars, (scalars.loadvar(name), scalars.typeof(name))) for name in names]

    def evaluate(node: Any, leaves: dict[str, Typed]) -> Typed:
        if isinstance(node, ir.Var):
            return leaves[node.name]
        if isinstance(node, ir.Const):
            type = scalars.context.typing_context.resolve_value_type_prefer_literal(node.value)
            return scalars.context.get_constant_generic(scalars.builder, type, node.value), type
        function, args = node
        return scalars.apply(function, [evaluate(arg, leaves) for arg in args])

    return elementwise(
        scalars, expr.ty.dtype, operands, lambda *items: evaluate(expr.expr, dict(zip(names, items, strict=True)))
    )


def update(scalars: ScalarLowering, op: Any, target: Typed, source: Typed) -> View:
    """`target += source` and the like. numba goes element by element, even if the two overlap."""
    view: View = target[0].view()
    operand = as_elements(scalars, source)
    if isinstance(operand, Lazy):
        scalars.markers.distinct.update(frozenset([view.name, other]) for other in operand.sources)
        operand = operand.view() if view.name in operand.sources else operand
    operand = broadcast_to(operand, view.shape)
    ufunc = getattr(np, NumpyRulesInplaceArrayOperator._op_map[op])
    signature = view.dtype(view.dtype, operand.dtype)
    layouts = [getattr(type, "layout", None) for _, type in (target, source)]
    with scalars.markers.nest(view.shape, "F" if layouts.count("F") > layouts.count("C") else "C") as position:
        view.write(position, scalars.ufunc(ufunc, signature, [view.read(position), operand.read(position)]))
    return view


def _shape(call: Call) -> Sequence[Int]:
    value, type = call.args[0]
    if call.name.endswith("_like"):
        return call.elements(0).shape
    scalars = call.scalars
    if isinstance(type, types.BaseTuple):
        shape = [scalars.as_int(scalars.builder.extract_value(value, k), item) for k, item in enumerate(type)]
    else:
        shape = [scalars.as_int(value, type)]
    for extent in shape:
        scalars.markers.trap_if(extent < 0)
    return shape


def _empty(call: Call) -> Elements:
    call.expect(1, "dtype")
    return View.allocate(call.scalars.markers, call.target, call.result.dtype, _shape(call))


def _filled(call: Call) -> Elements:
    given = call.name.startswith("full")
    call.expect(1 + given, "dtype")
    scalars, dtype = call.scalars, call.result.dtype
    value = call.args[1] if given else (scalars.markers.int(int(call.name.startswith("ones"))).value, types.int64)
    return constant(scalars.markers, dtype, scalars.cast(value, dtype), _shape(call))


def _arange(call: Call) -> Elements:
    call.expect(len(call.args) if len(call.args) < 3 and call.result.dtype == types.int64 else -1)
    if not all(isinstance(type, types.Integer) for _, type in call.args):
        call.expect(-1)
    *given, stop = (call.scalars.as_int(*arg) for arg in call.args)
    start = given[0] if given else call.scalars.markers.int(0)
    length = (stop >= start).usually("a range ends before it starts").choose(stop - start, 0)
    return Lazy(call.scalars.markers, types.int64, [length], lambda position: (start + position[0]).value)


def _copy(call: Call) -> Elements:
    call.expect(1, "dtype")
    return elementwise(call.scalars, call.result.dtype, [call.elements(0)], lambda item: item)


def _fill(call: Call) -> None:
    call.elements(0).view().assign(call.elements(1))


def _transpose(call: Call) -> Elements:
    call.expect(1)
    return call.elements(0).view().transposed()


def _where(call: Call) -> Elements:
    call.expect(3)
    scalars, dtype = call.scalars, call.result.dtype

    def choose(condition: Typed, yes: Typed, no: Typed) -> Typed:
        truth = scalars.cast(condition, types.boolean)
        return scalars.builder.select(truth, scalars.cast(yes, dtype), scalars.cast(no, dtype)), dtype

    return elementwise(scalars, dtype, [call.elements(k) for k in range(3)], choose)


def _fold(scalars: ScalarLowering, op: Any, type: Any, initial: int, array: Elements, order: str = "C") -> Any:
    builder = scalars.builder
    running = cgutils.alloca_once_value(builder, scalars.convert(scalars.markers.int(initial).value, types.int64, type))
    with scalars.markers.nest(array.shape, order) as position:
        item = scalars.convert(array.read(position), array.dtype, type)
        builder.store(scalars.cast(scalars.apply(op, [(builder.load(running), type), (item, type)]), type), running)
    return builder.load(running)


def _memory_order(call: Call) -> str:
    """numba sums and multiplies in the order of the addresses."""
    array, layout = call.elements(0), call.args[0][1].layout
    known = layout != "A" or not isinstance(array, View) or array.is_row_major
    if not known and call.scalars.markers.exact and not isinstance(call.result, types.Integer | types.Boolean):
        raise call.scalars.markers.unsupported(
            f"the order of this `{call.name}` depends on strides, and `exact` is set"
        )
    return str(layout)


def _accumulate(call: Call) -> Any:
    call.expect(1)
    op, initial = {
        "sum": (operator.add, 0),
        "prod": (operator.mul, 1),
        "any": (operator.or_, 0),
        "all": (operator.and_, 1),
    }[call.name]
    return _fold(call.scalars, op, call.result, initial, call.elements(0), _memory_order(call))


def _mean(call: Call) -> Any:
    call.expect(1)
    scalars, array = call.scalars, call.elements(0)
    scalars.markers.trap_if(array.size.equals(0))
    total = _fold(scalars, operator.add, call.result, 0, array, _memory_order(call))
    return scalars.cast(
        scalars.apply(operator.truediv, [(total, call.result), (array.size.value, types.int64)]), call.result
    )


def _extreme(call: Call) -> Any:
    """The first NaN wins, and otherwise the first of the least or greatest."""
    call.expect(1)
    scalars, array = call.scalars, call.elements(0)
    markers, builder, dtype = scalars.markers, scalars.builder, array.dtype
    if isinstance(dtype, types.Complex):
        call.expect(-1)
    for extent in array.shape:
        markers.trap_if(extent <= 0)
    zero = markers.int(0)
    best = cgutils.alloca_once_value(builder, array.read([zero] * len(array.shape)))
    place = markers.counter(zero)
    with markers.nest(array.shape) as position:
        item, current = array.read(position), builder.load(best)
        better, _ = scalars.apply(operator.lt if "min" in call.name else operator.gt, [(item, dtype), (current, dtype)])
        if isinstance(dtype, types.Float):
            first_nan = builder.and_(
                builder.fcmp_unordered("uno", item, item), builder.fcmp_ordered("ord", current, current)
            )
            better = builder.or_(better, first_nan)
        flat = zero
        for extent, offset in zip(array.shape, position, strict=True):
            flat = flat * extent + offset
        builder.store(builder.select(better, item, current), best)
        builder.store(builder.select(better, flat.value, builder.load(place)), place)
    return builder.load(place if call.name.startswith("arg") else best)


def _dot(call: Call) -> Any:
    """With at least one vector. A product of two matrices is left to the BLAS that numba calls."""
    call.expect(2)
    scalars, left, right = call.scalars, call.elements(0), call.elements(1)
    if len(left.shape) + len(right.shape) > 3:
        raise scalars.markers.unsupported("numba hands a product of two matrices to BLAS")
    scalars.markers.trap_if(~left.shape[-1].equals(right.shape[0]))
    if len(left.shape) < len(right.shape):
        left, right = right.view().transposed(), left

    def entry(outer: Sequence[Int]) -> Any:
        def term(k: Sequence[Int]) -> Any:
            return scalars.apply(operator.mul, [(left.read([*outer, *k]), left.dtype), (right.read(k), right.dtype)])[0]

        return _fold(scalars, operator.add, left.dtype, 0, Lazy(scalars.markers, left.dtype, right.shape, term))

    if len(left.shape) == 1:
        return entry([])
    return Lazy(scalars.markers, left.dtype, left.shape[:1], entry, [left, right]).view(call.target or TEMPORARY)


FUNCTIONS: dict[str, Callable[[Call], Any]] = {
    **dict.fromkeys(("empty", "empty_like"), _empty),
    **dict.fromkeys(("zeros", "zeros_like", "ones", "ones_like", "full", "full_like"), _filled),
    **dict.fromkeys(("sum", "prod", "any", "all"), _accumulate),
    **dict.fromkeys(("min", "amin", "max", "amax", "argmin", "argmax"), _extreme),
    **dict.fromkeys(("copy", "astype"), _copy),
    "arange": _arange,
    "dot": _dot,
    "fill": _fill,
    "mean": _mean,
    "transpose": _transpose,
    "where": _where,
}
"""The allow-list, by the name of the NumPy function or the array method."""
