"""`median`, `percentile` and `quantile`, with numba's arithmetic between the two nearest ranks."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from ....scop.rejection import OWN_ORDER
from ..routines import selecting
from ..routines.keys import from_key, is_sortable
from .arrays import ArrayCall, listed, lowers
from .helpers import run
from .markers import Int
from .ranking import Ranked
from .values import Elements, Lazy, Typed, View, position_at
from .ways import Wanted, selected_ways, sorted_ways


def sortable(call: ArrayCall) -> Elements:
    """The first argument."""
    array = call.args[0][0]
    if not isinstance(array, Elements) or not array.shape or not is_sortable(array.dtype):
        raise call.refusal()
    return array


class Sample:
    """The numbers of an array, without its NaNs."""

    def __init__(self, way: Ranked, skips_nans: bool) -> None:
        self._way, self._scalars, self._dtype = way, way.scalars, way.array.dtype
        markers, builder = way.array.markers, way.scalars.builder
        self.count, self.is_spoilt, self._has_minus_zero = way.size, markers.int(0) > 0, markers.int(0) > 0
        """`is_spoilt` by a NaN that is not to be skipped."""
        if not isinstance(self._dtype, types.Float):
            return
        numbers, word = markers.counter(markers.int(0)), ir.IntType(self._dtype.bitwidth)
        nan, minus_zero = (cgutils.alloca_once_value(builder, cgutils.false_bit) for _ in range(2))
        for number in way.elements():
            is_nan = markers.int(builder.fcmp_unordered("uno", number, number))
            is_minus_zero = markers.int(builder.bitcast(number, word)).equals(markers.int(word(-1 << word.width - 1)))
            builder.store((markers.int(builder.load(numbers)) + is_nan.choose(0, 1)).value, numbers)
            for flag, holds in ((nan, is_nan), (minus_zero, is_minus_zero)):
                builder.store(builder.or_(builder.load(flag), holds.value), flag)
        self._has_minus_zero = markers.int(builder.load(minus_zero))
        if skips_nans:
            self.count = markers.int(builder.load(numbers))
        else:
            self.is_spoilt = markers.int(builder.load(nan))

    def pair(self, rank: Int) -> list[Typed]:
        return [(from_key(self._scalars.builder, key, self._dtype), self._dtype) for key in self._way.pair(rank)]

    def checked(self, value: Any, type: Any) -> Any:
        """A result, unless it is a zero that might have the other sign under numba."""
        markers = self._scalars.markers
        is_zero, _ = self._scalars.apply(operator.eq, [(value, type), _whole(markers.int(0))])
        markers.decline_if(self._has_minus_zero & markers.int(is_zero), OWN_ORDER)
        return value


def _whole(number: Int) -> Typed:
    return number.value, types.int64


def order_statistic(call: ArrayCall, array: Elements, rank: Int) -> Any:
    """The element that a sort puts at this rank, which it has."""
    builder = call.markers.builder
    result = cgutils.alloca_once(builder, call.scalars.context.get_value_type(array.dtype))
    for way in selected_ways(call.scalars, array):
        sample = Sample(way, skips_nans=True)
        value, _ = sample.pair(rank)[0]
        if isinstance(array.dtype, types.Float):
            value = sample.checked(builder.select((rank < sample.count).value, value, value.type(np.nan)), array.dtype)
        builder.store(value, result)
    return builder.load(result)


@lowers(np.median, np.nanmedian)
def _median(call: ArrayCall) -> Any:
    scalars, markers, builder, array = call.scalars, call.markers, call.markers.builder, sortable(call)
    markers.decline_if(array.size.equals(0), f"`{call.name}` is given no data")
    result = cgutils.alloca_once(builder, scalars.context.get_value_type(call.result))
    for way in selected_ways(scalars, array):
        sample = Sample(way, call.name == "nanmedian")
        markers.decline_if(sample.is_spoilt, OWN_ORDER)
        half = builder.ashr((sample.count - 1).value, sample.count.value.type(1))
        pair = sample.pair((sample.count > 0).choose(markers.int(half), 0))
        mean = scalars.apply(operator.truediv, [scalars.apply(operator.add, pair), _whole(markers.int(2))])
        is_even = (sample.count & 1).equals(0)
        median = builder.select(is_even.value, scalars.cast(mean, call.result), scalars.cast(pair[0], call.result))
        median = builder.select((sample.count > 0).value, median, median.type(np.nan))
        builder.store(sample.checked(median, call.result), result)
    return builder.load(result)


def _percentile(call: ArrayCall, sample: Sample, q: Typed) -> Any:
    scalars, builder = call.scalars, call.markers.builder
    share, scale = scalars.cast(q, types.float64), 100.0 if "quantile" in call.name else 1.0
    given = (share, types.float64), (share.type(scale), types.float64), _whole(sample.count)
    rank, weight, is_end = scalars.unpack(run(scalars, selecting.place_of_percentile, *given))
    pair = [(scalars.cast(each, types.float64), types.float64) for each in sample.pair(scalars.as_int(*rank))]
    is_defined = ~sample.is_spoilt & (sample.count > 0)
    value, _ = run(scalars, selecting.between, *pair, weight, (builder.and_(is_end[0], is_defined.value), is_end[1]))
    return sample.checked(builder.select(is_defined.value, value, value.type(np.nan)), types.float64)


@lowers(np.percentile, np.quantile, np.nanpercentile, np.nanquantile, required=2)
def _percentiles(call: ArrayCall) -> Any:
    """One is selected. For several, it pays to sort."""
    scalars, markers, array, skips_nans = call.scalars, call.markers, sortable(call), call.name.startswith("nan")
    markers.decline_if(array.size.equals(0), f"`{call.name}` is given no data")
    if not isinstance(call.result, types.Array):
        if not isinstance(call.args[1][1], types.Integer | types.Float):
            raise call.refusal()
        result = cgutils.alloca_once(markers.builder, scalars.context.get_value_type(types.float64))
        for way in selected_ways(scalars, array):
            markers.builder.store(_percentile(call, Sample(way, skips_nans), call.args[1]), result)
        return markers.builder.load(result)
    shares = _shares(call)
    results = View.allocate(markers, call.target, types.float64, shares.shape)
    for way in sorted_ways(scalars, array, Wanted(is_alone=not markers.in_loop)):
        sample = Sample(way, skips_nans)
        with markers.nest(shares.shape) as position:
            results.write(position, _percentile(call, sample, (shares.read(position), shares.dtype)))
    return results


def _shares(call: ArrayCall) -> Elements:
    """The second argument as a vector."""
    markers, given = call.markers, call.args[1][0]
    if isinstance(given, Elements):
        shares = given.remapped([given.size], lambda at: position_at(at[0], given.shape))
    else:
        items = listed(call.scalars, call.args[1])
        shares = Lazy(markers, items.dtype, [markers.int(len(items.values))], lambda at: items.pick(at[0]))
    if not isinstance(shares.dtype, types.Integer | types.Float):
        raise call.refusal()
    return shares
