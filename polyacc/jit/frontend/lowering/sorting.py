"""`sort`, `argsort`, `partition` and `unique`. Where numba's algorithm shows, it is followed or left to numba."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
from numba.core import cgutils, ir, types

from ....scop.rejection import OWN_ORDER
from ..routines import sorting
from ..routines.keys import from_key, key_type, to_tying_key
from ..routines.routine import Routine
from .arrays import ArrayCall, lowers
from .blocks import op_of
from .helpers import for_routine, run
from .markers import Int
from .quantiles import Sample, order_statistic, sortable
from .ranking import POSITION, Sorted
from .samples import Samples
from .selections import select
from .values import TEMPORARY, Awaited, Elements, Lazy, Slice, Typed, View
from .ways import Wanted, sorted_ways


class _Part:
    """The ranks that a sort has to give: all of them, or those of a slice."""

    def __init__(self, call: ArrayCall, array: Elements, cut: Slice | None = None) -> None:
        markers, self._length, self._cut = call.markers, array.shape[-1], cut
        self.start, self.count = markers.int(0), self._length
        if cut:
            self.start, _, self.count = cut.clip(self._length, call.name)
        self.is_alone = len(array.shape) == 1 and not markers.in_loop

    def ranks(self, way: Sorted) -> Iterator[Int]:
        return way.ranks(self.start, self.start + self.count) if self._cut else way.ranks()

    @property
    def _with_neighbours(self) -> tuple[Int, Int]:
        """A tie with the rank before or after would show too."""
        start, stop = self.start, self.start + self.count
        return (start > 0).choose(start - 1, 0), (stop < self._length).choose(stop + 1, self._length)

    def wanted(self, with_positions: bool = False, must_differ: bool = False) -> Wanted:
        if not self._cut:
            return Wanted(with_positions, self.is_alone, must_differ)
        (start, stop), wanted = self._with_neighbours, Wanted(with_positions, self.is_alone)
        return replace(wanted, first=stop) if self._cut.stop else replace(wanted, last=self._length - start)

    def any_neighbours(self, way: Sorted, test: Callable[[Int, Int], Int]) -> Int:
        """Whether `test` holds for some key and the next."""
        markers, builder = way.markers, way.scalars.builder
        start, stop = self._with_neighbours if self._cut else (markers.int(0), None)
        found = cgutils.alloca_once_value(builder, cgutils.false_bit)
        for rank in way.ranks(start + 1, stop):
            holds = test(markers.int(way.key(rank - 1)), markers.int(way.key(rank)))
            builder.store(builder.or_(builder.load(found), holds.value), found)
        return markers.int(builder.load(found))

    def decline_mixed_zeros(self, way: Sorted) -> None:
        markers, builder, dtype = way.markers, way.scalars.builder, way.array.dtype

        def is_unsure(*keys: Int) -> Int:
            first, second = (from_key(builder, key.value, dtype) for key in keys)
            return ~keys[0].equals(keys[1]) & markers.int(builder.fcmp_ordered("==", first, second))

        if isinstance(dtype, types.Float):
            markers.decline_if(self.any_neighbours(way, is_unsure), OWN_ORDER)


def _awaiting(call: ArrayCall, array: Elements, whole: Callable[[], View], part: Callable[[Typed], Any]) -> Elements:
    """The result, unless all that uses it is a subscript, for which a `part` may do."""
    code = call.scalars.code
    users = [
        (label, each)
        for label, block in code.blocks.items()
        for each in block.body
        if not isinstance(each, ir.Del) and call.variable in (variable.name for variable in each.list_vars())
    ]
    match users:
        case [_, (call.scalars.label, user)] if call.target == TEMPORARY and len(array.shape) == 1:
            if op_of(user) in ("getitem", "static_getitem") and user.value.value.name == call.variable:
                return Awaited(array, call.result.dtype, whole, part)
    return whole()


def _plain_slice(index: Typed) -> Slice | None:
    cut = index[0]
    return cut if isinstance(cut, Slice) and not cut.step and not cut.is_whole else None


@contextmanager
def _rows(array: Elements, result: View) -> Iterator[tuple[Elements, View]]:
    """A loop over all the axes but the last."""
    markers = array.markers
    with markers.nest(array.shape[:-1]) as outer:
        row: Elements = Lazy(markers, array.dtype, array.shape[-1:], lambda at: array.read([*outer, *at]), [array])
        yield reduce(View.row, outer, array.stored) if array.stored else row, reduce(View.row, outer, result)


def _sort_into(call: ArrayCall, array: Elements, result: View) -> View:
    part = _Part(call, array)
    with _rows(array, result) as (row, target):
        for way in sorted_ways(call.scalars, row, part.wanted()):
            part.decline_mixed_zeros(way)
            for rank in part.ranks(way):
                target.write([rank], from_key(call.scalars.builder, way.key(rank), row.dtype))
    return result


@lowers("sort", optional=["kind"])
def _sort_in_place(call: ArrayCall) -> None:
    array = sortable(call).view()
    _sort_into(call, array, array)


@lowers(np.sort)
def _sort(call: ArrayCall) -> Elements:
    array = sortable(call)

    def whole() -> View:
        return _sort_into(call, array, View.allocate(call.markers, call.target, array.dtype, array.shape))

    def part(index: Typed) -> Any:
        if isinstance(index[1], types.Integer):
            return order_statistic(call, array, _wrapped(call.scalars.as_int(*index), array.shape[0]))
        return _sorted_slice(call, array, cut) if (cut := _plain_slice(index)) else None

    return _awaiting(call, array, whole, part)


def _sorted_slice(call: ArrayCall, array: Elements, cut: Slice) -> View:
    part, markers, builder = _Part(call, array, cut), call.markers, call.markers.builder
    result = View.allocate(markers, call.target, array.dtype, [part.count])
    for way in sorted_ways(call.scalars, array, part.wanted()):
        sample = Sample(way, skips_nans=False)
        for rank in part.ranks(way):
            result.write(
                [rank - part.start], sample.checked(from_key(builder, way.key(rank), array.dtype), array.dtype)
            )
    return result


def _wrapped(rank: Int, length: Int) -> Int:
    rank.markers.trap_if((rank >= length) | (rank + length < 0))
    return (rank < 0).choose(rank + length, rank)


@lowers("argsort", optional=["kind"])
def _argsort(call: ArrayCall) -> Elements:
    array, kind = sortable(call), call.optional(1, "kind")
    name = getattr(kind[1], "literal_value", None) if kind else "quicksort"
    if len(array.shape) != 1 or name not in ("quicksort", "mergesort", "stable"):
        raise call.refusal()
    order = partial(_order, call, array, name != "quicksort")
    return _awaiting(call, array, order, lambda index: order(cut) if (cut := _plain_slice(index)) else None)


def _order(call: ArrayCall, array: Elements, is_stable: bool, cut: Slice | None = None) -> View:
    """A row with ties that show is sorted again as numba does it. A whole array is left to numba for that."""
    scalars, markers, part = call.scalars, call.markers, _Part(call, array, cut)
    result = View.allocate(markers, call.target, call.result.dtype, [part.count])
    has_ties = cgutils.alloca_once_value(markers.builder, cgutils.false_bit)
    for way in sorted_ways(scalars, array, part.wanted(True, must_differ=not is_stable)):
        for rank in part.ranks(way):
            result.write([rank - part.start], scalars.convert(way.position(rank), POSITION, result.dtype))
        if not is_stable and (is_long := way.size > sorting.MOST_INSERTED).constant != 0:
            markers.builder.store((is_long & part.any_neighbours(way, Int.equals)).value, has_ties)
    if not is_stable and part.is_alone:
        markers.decline_if(markers.int(markers.builder.load(has_ties)), OWN_ORDER)
    elif not is_stable:
        with markers.builder.if_then(markers.builder.load(has_ties)):
            ends = View.allocate(markers, TEMPORARY, POSITION, array.shape)
            order = _exchanged(call, sorting.quicksort, array, for_routine(ends))
            with markers.nest(result.shape) as (place,):
                result.write([place], scalars.convert(order.read([part.start + place]), POSITION, result.dtype))
    return result


def _exchanged(call: ArrayCall, routine: Routine, row: Elements, last: Typed) -> View:
    """The permutation that one of numba's own algorithms makes."""
    markers = call.markers
    markers.decline_if(row.size > POSITION.maxval, "an array is too long to sort")
    keys, order = (View.allocate(markers, TEMPORARY, type, row.shape) for type in (key_type(row.dtype), POSITION))
    with markers.nest(row.shape) as position:
        keys.write(position, to_tying_key(markers.builder, row.read(position), row.dtype))
        order.write(position, call.scalars.convert(position[0].value, types.int64, POSITION))
    run(call.scalars, routine, for_routine(keys), for_routine(order), last)
    return order


@lowers(np.partition, np.argpartition, required=2)
def _partition(call: ArrayCall) -> Elements:
    scalars, markers, array = call.scalars, call.markers, sortable(call)
    given, length = call.integer(1, "kth", 0), array.shape[-1]
    markers.trap_if(given + length <= 0)
    rank, gives_positions = _wrapped(given, length), call.name == "argpartition"

    def whole() -> View:
        if _Part(call, array).is_alone:
            raise markers.unsupported(f"the order that `{call.name}` leaves is that of numba's sequential algorithm")
        result = View.allocate(markers, call.target, call.result.dtype, array.shape, call.result.layout)
        with _rows(array, result) as (row, target):
            order = _exchanged(call, sorting.quickselect, row, (rank.value, types.int64))
            with markers.nest(row.shape) as position:
                source = scalars.as_int(order.read(position), POSITION)
                target.write(position, source.value if gives_positions else row.read([source]))
        return result

    def part(index: Typed) -> Any:
        samples = Samples(markers)
        if gives_positions or not isinstance(index[1], types.Integer):
            return None
        if samples.of(asked := scalars.as_int(*index)) != samples.of(given):
            return None
        markers.trap_if(~asked.equals(given))
        return order_statistic(call, array, rank)

    return _awaiting(call, array, whole, part)


@lowers(np.unique)
def _unique(call: ArrayCall) -> Elements:
    """A filter of the sorted keys. All NaNs count as one."""
    array, builder = sortable(call), call.markers.builder
    markers, dtype = array.markers, array.dtype
    keys = View.allocate(markers, TEMPORARY, key_type(dtype), [array.size])
    part = _Part(call, keys)
    for way in sorted_ways(call.scalars, array, part.wanted()):
        part.decline_mixed_zeros(way)
        for rank in part.ranks(way):
            keys.write([rank], way.key(rank))

    def is_new(at: Sequence[Int]) -> Any:
        pair = (numbers.read([each]) for each in (at[0], (at[0] > 0).choose(at[0] - 1, 0)))
        own, last = (markers.int(to_tying_key(builder, number, dtype)) for number in pair)
        return (at[0].equals(0) | ~own.equals(last)).value

    numbers = Lazy(markers, dtype, keys.shape, lambda at: from_key(builder, keys.read(at), dtype), [keys])
    return select(Lazy(markers, types.boolean, keys.shape, is_new, [keys]), [numbers], call.target)[0]
