"""Everything that a `for` can run over, as counters with step one and a function of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numba
import numpy as np
from numba.core import cgutils, types
from numba.core.inline_closurecall import length_of_iterator
from numba.parfors.parfor import internal_prange

from .arrays import ArrayCall, listed, lowers
from .compounds import Compound
from .lists import Growing
from .markers import Int, Markers
from .scalars import ScalarLowering, is_plain
from .values import Elements, Flat, Listed, Slice, Typed, View, flat_position, together
from .variables import describe


@dataclass(frozen=True)
class Counted:
    start: Int
    stop: Int
    item: Callable[[Int], Typed]
    copies: int | None = None
    """If its items are different arrays, so that a loop over it has to be unrolled, how many there are at most."""


@dataclass(frozen=True, kw_only=True)
class Range(Counted):
    given: Slice
    """The start, the stop and the step, as `range` got them."""


@dataclass(frozen=True)
class Nest:
    """All the positions in a shape, which one `for` of the user's visits as a nest of loops."""

    shape: Sequence[Int]
    item: Callable[[Sequence[Int]], Typed]


Iterable = Counted | Nest


def iterable(scalars: ScalarLowering, operand: Typed) -> Iterable:
    value, type = operand
    if isinstance(value, Iterable):
        return value
    if isinstance(type, types.RangeType):
        return as_range(scalars, operand)
    if isinstance(value, Elements):
        return _rows(_iterated(value), type)
    if isinstance(value, Growing):
        return _rows(_iterated(value.numbers(scalars)), type)
    if isinstance(value, Compound):
        kind = type.iterator_type.yield_type
        return Counted(scalars.markers.int(0), value.length, lambda counter: (value.at(counter), kind))
    if isinstance(value, Flat):
        if value.is_named:
            raise scalars.markers.unsupported("an iterator over `flat` is kept in a variable")
        array = _iterated(value.array)
        return Nest(array.shape, lambda position: (array.read(position), array.dtype))
    if isinstance(value, Listed) or (isinstance(type, types.BaseTuple) and is_plain(type)):
        items, markers = listed(scalars, operand), scalars.markers
        return Counted(markers.int(0), markers.int(len(items.values)), lambda k: (items.pick(k), items.dtype))
    if isinstance(type, types.BaseTuple):
        return _members(scalars, operand)
    raise scalars.markers.unsupported(f"a loop over {describe(type)} is not offloaded")


def _members(scalars: ScalarLowering, operand: Typed) -> Counted:
    items = [(_iterated(item) if isinstance(item, Elements) else item, type) for item, type in scalars.unpack(operand)]
    markers = scalars.markers

    def item(counter: Int) -> Typed:
        if counter.constant is None or counter.constant >= len(items):
            raise markers.unsupported(f"a loop over a tuple of {len(items)} arrays is too long to unroll")
        return items[counter.constant]

    return Counted(markers.int(0), markers.int(len(items)), item, len(items))


def _iterated(array: Elements) -> View:
    """An iterator hides which array it holds, so that array's memory must not be reused for another."""
    view = array.view()
    view.markers.scratch.discard(view.name)
    view.markers.own.discard(view.name)
    return view


def _rows(array: View, type: Any) -> Counted:
    def item(counter: Int) -> Typed:
        row = array.row(counter)
        return (row, type.copy(ndim=type.ndim - 1, layout="A")) if row.axes else (row.read([]), type.dtype)

    return Counted(array.markers.int(0), array.shape[0], item)


@lowers(range, numba.prange, internal_prange, required=None)
def _range(call: ArrayCall) -> Range:
    scalars, markers, type = call.scalars, call.markers, call.result.dtype
    bounds = [
        scalars.as_int(*arg) if isinstance(arg[1], types.Literal) else scalars.as_int(scalars.cast(arg, type), type)
        for arg in call.args
    ]
    start, stop, step = [markers.int(0), *bounds, markers.int(1)] if len(bounds) == 1 else [*bounds, markers.int(1)][:3]
    return _counting(markers, type, start, stop, step)


def as_range(scalars: ScalarLowering, operand: Typed) -> Range:
    """One that comes from the frame or from several branches is numba's structure, whose step is not known."""
    value, type = operand
    if isinstance(value, Range):
        return value
    start, stop, step = (scalars.as_int(part, type.dtype) for part in cgutils.unpack_tuple(scalars.builder, value, 3))
    step = step.equals(1).usually("a range has a step other than 1").choose(1, step)
    return _counting(scalars.markers, type.dtype, start, stop, step)


def _counting(markers: Markers, type: Any, start: Int, stop: Int, step: Int) -> Range:
    """With a step of 1 or -1 the counter is the value itself or its negative, which keeps subscripts simple."""
    given = Slice(start, stop, step)
    if not type.signed:
        markers.trap_if((start < 0) | (stop < 0) | (step < 0))

    def item(value: Int) -> Typed:
        narrow = markers.context.get_value_type(type)
        return value.value if narrow == value.value.type else markers.call("narrow", narrow, value.value), type

    if (unit := step.constant) in (1, -1):
        return Range(start * unit, stop * unit, lambda counter: item(counter * unit), given=given)
    markers.trap_if(step.equals(0))
    forwards = step > 0
    distance, stride = forwards.choose(stop - start, start - stop), forwards.choose(step, step * -1)
    count = (distance + stride - 1) // stride
    return Range(markers.int(0), count, lambda counter: item(start + step * counter), given=given)


@lowers(len)
def _len(call: ArrayCall) -> Any:
    value, type = call.args[0]
    if isinstance(value, Growing):
        return value.length().value
    if isinstance(type, types.RangeType):
        counted = as_range(call.scalars, call.args[0])
        length = (counted.stop > counted.start).choose(counted.stop - counted.start, 0)
        return call.scalars.convert(length.value, types.int64, call.result)
    if isinstance(value, Compound):
        return value.length.value
    if isinstance(value, Listed) or isinstance(type, types.BaseTuple):
        return call.markers.int(len(value.values if isinstance(value, Listed) else type)).value
    return (value.array.size if isinstance(value, Flat) else call.elements(0).shape[0]).value


@lowers(length_of_iterator)
def _length_of_iterator(call: ArrayCall) -> Any:
    """With it, numba replaces a list that gets an item in each iteration and then becomes an array."""
    if not isinstance(over := call.args[0][0].over, Counted):
        raise call.refusal()
    length = (over.stop >= over.start).usually("a range ends before it starts").choose(over.stop - over.start, 0)
    return call.scalars.convert(length.value, types.int64, call.result)


@lowers(tuple)
def _tuple(call: ArrayCall) -> Any:
    """As in `f(x, *rest)`, which numba spells `f(*((x,) + tuple(rest)))`."""
    if not isinstance(call.args[0][1], types.BaseTuple):
        raise call.refusal()
    return call.scalars.pack(call.scalars.unpack(call.args[0]), call.result)


@lowers(enumerate, optional=["start"])
def _enumerate(call: ArrayCall) -> Iterable:
    start = call.optional(1, "start")
    first = call.scalars.as_int(*start) if start else call.markers.int(0)
    inner = iterable(call.scalars, call.args[0])

    def numbered(count: Int, item: Typed) -> Typed:
        return together([((first + count).value, types.intp), item])

    if isinstance(inner, Nest):
        return Nest(inner.shape, lambda position: numbered(flat_position(position, inner.shape), inner.item(position)))
    return Counted(inner.start, inner.stop, lambda at: numbered(at - inner.start, inner.item(at)), inner.copies)


@lowers(zip, required=None)
def _zip(call: ArrayCall) -> Counted:
    parts = [part for arg in call.args if isinstance(part := iterable(call.scalars, arg), Counted)]
    if not parts or len(parts) < len(call.args):
        raise call.refusal()
    shortest = parts[0].stop - parts[0].start
    for part in parts[1:]:
        length = part.stop - part.start
        shortest = (length < shortest).choose(length, shortest)
    zero = shortest.markers.int(0)
    copies = min((part.copies for part in parts if part.copies), default=None)
    return Counted(zero, shortest, lambda at: together([part.item(part.start + at) for part in parts]), copies)


def _as_tuple(position: Sequence[Int]) -> Typed:
    return together([(offset.value, types.intp) for offset in position])


@lowers(np.ndindex, numba.pndindex, required=None)
def _ndindex(call: ArrayCall) -> Iterable:
    shape = call.new_shape()
    if not shape:
        raise call.refusal()
    return Nest(shape, _as_tuple)


@lowers(np.ndenumerate)
def _ndenumerate(call: ArrayCall) -> Iterable:
    array = _iterated(call.elements(0))
    if not array.shape:
        raise call.refusal()
    return Nest(array.shape, lambda at: together([_as_tuple(at), (array.read(at), array.dtype)]))


@lowers(np.nditer)
def _nditer(call: ArrayCall) -> Iterable:
    """Its items are arrays without axes."""
    array, type = _iterated(call.elements(0)), call.args[0][1]
    if not array.shape:
        raise call.refusal()
    array = array.transposed() if type.layout == "F" else array
    return Nest(array.shape, lambda at: (reduce(View.row, at, array), type.copy(ndim=0, layout="C")))
