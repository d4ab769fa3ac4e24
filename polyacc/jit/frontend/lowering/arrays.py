"""NumPy's array operations as loops, with the types, order and errors that numba gives them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numba.core import ir, types
from numba.core.typing.npydecl import NumpyRulesInplaceArrayOperator
from numba.np.unsafe.ndarray import empty_inferred

from ....scop.rejection import Unsupported
from .compounds import Compound
from .lists import Growing
from .markers import I64, Int, Markers, is_element, is_time
from .samples import Samples
from .scalars import ScalarLowering, is_plain
from .selections import Selected, common_mask, select
from .values import Elements, Flat, Lazy, Listed, Typed, View, broadcast_shape, broadcast_to, constant
from .variables import describe


@dataclass(frozen=True)
class ArrayCall:
    """A call of a NumPy function or an array method, whose receiver is then the first argument."""

    scalars: ScalarLowering
    name: str
    args: Sequence[Typed]
    keywords: dict[str, Typed]
    result: Any
    """The numba type of the result."""
    target: str
    """The user's name for the result."""
    variable: str = ""
    """numba's name for it."""

    @property
    def markers(self) -> Markers:
        return self.scalars.markers

    def refusal(self) -> Unsupported:
        return self.markers.unsupported(f"`{self.name}` with these arguments is not offloaded")

    def optional(self, position: int, name: str) -> Typed | None:
        given = self.args[position] if position < len(self.args) else self.keywords.get(name)
        return given if given and given[1] != types.none else None

    def integer(self, position: int, name: str, default: int) -> Int:
        if (given := self.optional(position, name)) and not isinstance(given[1], types.Integer):
            raise self.refusal()
        return self.scalars.as_int(*given) if given else self.markers.int(default)

    def constant(self, given: Typed | None, default: int = 0) -> int:
        """An argument that has to be known now, since it decides which loops there are."""
        if not given:
            return default
        if isinstance(given[1], types.Literal):
            return int(given[1].literal_value)
        if not isinstance(given[1], types.Integer):
            raise self.refusal()
        if (value := Samples(self.markers).settled(self.scalars.as_int(*given)).constant) is None:
            raise self.markers.unsupported(f"`{self.name}` is offloaded only with constant axes and options")
        return value

    def axis(self, given: Typed | None) -> int:
        """One of the result's, by default the first."""
        axis, rank = self.constant(given), int(self.result.ndim)
        if not -rank <= axis < rank:
            raise self.refusal()
        return axis % rank

    def elements(self, position: int) -> Elements:
        return as_elements(self.scalars, self.args[position])

    def vector(self, position: int) -> Elements:
        if len((array := self.elements(position)).shape) != 1:
            raise self.refusal()
        return array

    def extents(self, position: int) -> list[Int]:
        """A shape that is given as a tuple, or as the integers from `position` on."""
        given = self.args[position:]
        given = self.scalars.unpack(given[0]) if isinstance(given[0][1], types.BaseTuple) else given
        return [self.scalars.as_int(*extent) for extent in given]

    def new_shape(self) -> list[Int]:
        """The same from the first argument on. numba raises if an extent is negative."""
        shape = self.extents(0)
        for extent in shape:
            self.markers.trap_if(extent < 0)
        return shape


_Lowering = Callable[[ArrayCall], Any]
LOWERINGS: dict[Any, _Lowering] = {}
"""The allow-list of functions that take or give more than numbers, and of array methods by their names."""


def lowers(*callees: Any, required: int | None = 1, optional: Sequence[str] = ()) -> Callable[[_Lowering], _Lowering]:
    """Put a lowering on the allow-list. A name stands for the array method and for NumPy's function, if there is one.

    Calls with other arguments than so many `required` ones and the `optional` ones are refused. With None, any
    number of positional arguments will do.
    """

    def register(lower: _Lowering) -> _Lowering:
        def checked(call: ArrayCall) -> Any:
            fits = required is None or required <= len(call.args) <= required + len(optional)
            if not fits or not set(call.keywords) <= set(optional):
                raise call.refusal()
            return lower(call)

        for callee in callees:
            LOWERINGS[callee] = checked
            if isinstance(callee, str) and hasattr(np, callee):
                LOWERINGS[getattr(np, callee)] = checked
        return lower

    return register


def as_elements(scalars: ScalarLowering, operand: Typed) -> Elements:
    value, type = operand
    if isinstance(value, Compound):
        raise value.refusal("this use of")
    if isinstance(value, Elements):
        return value
    if isinstance(value, Growing):
        return value.numbers(scalars)
    if not is_element(type):
        raise scalars.markers.unsupported(f"{describe(type)} is used as an array")
    return constant(scalars.markers, types.unliteral(type), value)


def listed(scalars: ScalarLowering, operand: Typed) -> Listed:
    value, type = operand
    if isinstance(value, Listed):
        return value
    kinds = set(map(types.unliteral, type)) if isinstance(type, types.BaseTuple) and is_plain(type) else set()
    if len(kinds) != 1:
        raise scalars.markers.unsupported(f"{describe(type)} is used as a sequence of numbers")
    (dtype,) = kinds
    return Listed(scalars.markers, dtype, [scalars.cast(item, dtype) for item in scalars.unpack(operand)])


def attribute(scalars: ScalarLowering, array: Elements, name: str, type: Any) -> Any:
    match name:
        case "shape":
            return scalars.pack([(extent.value, types.intp) for extent in array.shape], type)
        case "size":
            return array.size.value
        case "ndim":
            return scalars.markers.int(len(array.shape)).value
        case "T":
            return array.view().transposed()
        case "flat" if array.shape:
            return Flat(array.view())
        case "real" | "imag" if isinstance(array.dtype, types.Complex):
            return replace(array.view(), part=int(name == "imag"))
        case "real":
            return array
    raise scalars.markers.unsupported(f"the attribute `{name}` of an array is not offloaded")


def elementwise(
    scalars: ScalarLowering, dtype: Any, operands: Sequence[Elements], function: Callable[..., Typed]
) -> Lazy:
    """Operands that one mask selects are taken from before the selection, where their positions are known."""
    if mask := common_mask([operand for operand in operands if operand.shape]):
        unselected = [
            operand.items if isinstance(operand, Selected) and operand.shape else operand for operand in operands
        ]
        return select(mask, [elementwise(scalars, dtype, unselected, function)])[0]
    shape = broadcast_shape(operands)
    stretched = [broadcast_to(operand, shape) for operand in operands]

    def element(position: Sequence[Int]) -> Any:
        return scalars.cast(function(*((each.read(position), each.dtype) for each in stretched)), dtype)

    return Lazy(scalars.markers, dtype, shape, element, operands, pointwise=True)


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


def update(scalars: ScalarLowering, op: Any, target: Typed, source: Typed) -> Elements:
    """`target += source` and the like. In `x[mask] += 1`, the target is a copy that nothing else has."""
    ufunc, operands = getattr(np, NumpyRulesInplaceArrayOperator._op_map[op]), [target[0], as_elements(scalars, source)]
    if operands[0].shape and common_mask([operand for operand in operands if operand.shape]):
        dtype = operands[0].dtype
        signature = dtype(*(operand.dtype for operand in operands))
        return elementwise(
            scalars, dtype, operands, lambda *items: (scalars.ufunc(ufunc, signature, [x for x, _ in items]), dtype)
        )
    target = target[0].view(), target[1]
    return apply_into(scalars, ufunc, [target, source], target[0])


def apply_into(scalars: ScalarLowering, ufunc: np.ufunc, args: Sequence[Typed], out: View) -> View:
    """`ufunc(*args, out)`. numba goes element by element, even where an argument overlaps `out`."""
    given = [as_elements(scalars, arg) for arg in args]
    operands = [broadcast_to(out.apart_from(each) if isinstance(each, Lazy) else each, out.shape) for each in given]
    signature = out.dtype(*(operand.dtype for operand in operands))
    layouts = [getattr(type, "layout", None) for _, type in args]
    with scalars.markers.nest(out.shape, "F" if layouts.count("F") > layouts.count("C") else "C") as position:
        out.write(position, scalars.ufunc(ufunc, signature, [operand.read(position) for operand in operands]))
    return out


def _shape(call: ArrayCall) -> Sequence[Int]:
    return call.elements(0).shape if call.name.endswith("_like") else replace(call, args=call.args[:1]).new_shape()


@lowers("empty", "empty_like", empty_inferred, optional=["dtype"])
def _empty(call: ArrayCall) -> Elements:
    return View.allocate(call.markers, call.target, call.result.dtype, _shape(call), call.result.layout)


@lowers("zeros", "zeros_like", "ones", "ones_like", optional=["dtype"])
@lowers("full", "full_like", required=2, optional=["dtype"])
def _filled(call: ArrayCall) -> Elements:
    scalars, dtype = call.scalars, call.result.dtype
    number = I64(int(call.name.startswith("ones"))), dtype if is_time(dtype) else types.int64
    value = call.args[1] if call.name.startswith("full") else number
    if not is_plain(value[1]):
        raise call.refusal()
    return constant(scalars.markers, dtype, scalars.cast(value, dtype), _shape(call))


@lowers("array", optional=["dtype"])
def _array(call: ArrayCall) -> Elements:
    """Of a tuple or a list of numbers. Each is stored by itself, so that no subscript selects among them."""
    if isinstance(growing := call.args[0][0], Growing):
        return growing.as_array(call.scalars, call.target, call.result)
    scalars, dtype, items = call.scalars, call.result.dtype, listed(call.scalars, call.args[0])
    if call.result.ndim != 1:
        raise call.refusal()
    array = View.allocate(scalars.markers, call.target, dtype, [scalars.markers.int(len(items.values))])
    for k, item in enumerate(items.values):
        array.write([scalars.markers.int(k)], scalars.convert(item, items.dtype, dtype))
    return array


@lowers("copy", "astype", optional=["dtype"])
def _copy(call: ArrayCall) -> Elements:
    return elementwise(call.scalars, call.result.dtype, [call.elements(0)], lambda item: item)


@lowers("fill", required=2)
def _fill(call: ArrayCall) -> None:
    call.elements(0).view().assign(call.elements(1))


@lowers("where", required=3)
def _where(call: ArrayCall) -> Elements:
    scalars, dtype = call.scalars, call.result.dtype

    def choose(condition: Typed, yes: Typed, no: Typed) -> Typed:
        truth = scalars.cast(condition, types.boolean)
        return scalars.builder.select(truth, scalars.cast(yes, dtype), scalars.cast(no, dtype)), dtype

    return elementwise(scalars, dtype, [call.elements(k) for k in range(3)], choose)


@lowers("clip", required=3)
def _clip(call: ArrayCall) -> Elements:
    scalars, bounds = call.scalars, list(zip((max, min), call.args[1:], strict=True))
    given = [type for _, type in call.args[1:] if type != types.none]
    if not all(isinstance(type, types.Number) for type in given) or not any(map(is_plain, given)):
        raise call.refusal()

    def clip(item: Typed) -> Typed:
        for limit, bound in bounds:
            item = scalars.apply(limit, [item, bound]) if is_plain(bound[1]) else item
        return item

    return elementwise(scalars, call.result.dtype, [call.elements(0)], clip)


@lowers("outer", required=2)
def _outer(call: ArrayCall) -> Elements:
    scalars, dtype, sides = call.scalars, call.result.dtype, [call.vector(0), call.vector(1)]

    def element(position: Sequence[Int]) -> Any:
        factors = [(side.read([k]), side.dtype) for side, k in zip(sides, position, strict=True)]
        return scalars.cast(scalars.apply(np.multiply, factors), dtype)

    return Lazy(scalars.markers, dtype, [side.shape[0] for side in sides], element, sides)


@lowers("real", "imag")
def _component(call: ArrayCall) -> Any:
    return attribute(call.scalars, call.elements(0), call.name, call.result)


@lowers("item")
def _item(call: ArrayCall) -> Any:
    array = call.elements(0)
    array.markers.trap_if(~array.size.equals(1))
    return array.read([array.markers.int(0)] * len(array.shape))


@lowers("asarray")
def _asarray(call: ArrayCall) -> Any:
    if isinstance(call.args[0][0], Growing):
        return _array(call)
    if not isinstance(call.args[0][0], Elements):
        raise call.refusal()
    return call.elements(0)


def trimmed_type(type: Any) -> Any:
    """The type of `argwhere` has no layout, and its result has Fortran's."""
    return type.copy(layout="F") if type.layout == "A" else type


def trimmed(scalars: ScalarLowering, roomy: Any, type: Any) -> Any:
    """A copy of an array, or of each in a tuple."""
    if isinstance(roomy, tuple):
        return tuple(trimmed(scalars, each, type.dtype) for each in roomy)
    if isinstance(roomy, Compound):
        raise roomy.refusal("the size of")
    copy = elementwise(scalars, roomy.dtype, [roomy], lambda item: item)
    copy.layout = trimmed_type(type).layout
    return copy
