"""NumPy's functions whose loops are among the `routines`, or are made of other lowerings."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numba.core import types

from ..routines import arithmetic, searching
from .arrays import LOWERINGS, ArrayCall, elementwise, lowers
from .formulas import evenly_spaced
from .helpers import for_routine, run
from .joining import joined, with_new_axis
from .markers import I64, Int
from .reductions import fold
from .values import TEMPORARY, Elements, Lazy, Typed, View

_STRIDE = 32
"""`interp` first places every so many values, so that those between need only a short search if they are sorted."""
_KNOTS_PER_VALUE, _FREE_KNOTS = 4, 4096
"""With more knots than this, checking their order would take longer than numba's whole `interp`."""


def _whole(number: Int) -> Typed:
    return number.value, types.int64


def _truth(call: ArrayCall, value: bool) -> Typed:
    return call.scalars.context.get_constant(types.boolean, value), types.boolean


def _real(call: ArrayCall, array: Elements) -> Elements:
    if isinstance(array.dtype, types.Complex):
        raise call.refusal()
    return array


def _for_each(call: ArrayCall, array: Elements, element: Any) -> Any:
    """A number or a new array. It is stored at once, because a search is too dear to repeat for each use."""
    if not isinstance(call.result, types.Array):
        return call.scalars.cast(element([]), call.result)
    dtype = call.result.dtype
    lazy = Lazy(call.markers, dtype, array.shape, lambda position: call.scalars.cast(element(position), dtype))
    return lazy.view(call.target)


@lowers("interp", required=3)
def _interp(call: ArrayCall) -> Any:
    scalars, markers = call.scalars, call.markers
    xs = elementwise(scalars, types.float64, [_real(call, call.elements(0))], lambda item: item)
    knots, values = (for_routine(_real(call, call.vector(k))) for k in (1, 2))
    count = knots[0].shape[0]
    markers.trap_if((count <= 0) | ~count.equals(values[0].shape[0]))

    def x(position: Sequence[Int]) -> Typed:
        return xs.read(position), types.float64

    if not xs.shape:
        j = run(scalars, searching.interval, x([]), knots)
        return _for_each(call, xs, lambda _: run(scalars, searching.interpolate, x([]), knots, values, j))
    markers.decline_if(count > xs.size * _KNOTS_PER_VALUE + _FREE_KNOTS, "`interp` has far more knots than values")
    run(scalars, searching.require_sorted, knots, _truth(call, True))
    *rows, length = xs.shape
    anchors = View.allocate(markers, TEMPORARY, types.int64, [*rows, (length + (_STRIDE - 1)) // _STRIDE])
    with markers.nest(anchors.shape) as (*row, k):
        ends = _whole(markers.int(0)), _whole(count - 1)
        anchors.write([*row, k], run(scalars, searching.sorted_interval, x([*row, k * _STRIDE]), knots, *ends)[0])

    def element(position: Sequence[Int]) -> Typed:
        row, k, value = position[:-1], position[-1] // _STRIDE, x(position)
        following = (k + 1 < anchors.shape[-1]).choose(k + 1, k)
        low, high = (markers.int(anchors.read([*row, each])) for each in (k, following))
        j = run(scalars, searching.sorted_interval, value, knots, _whole(low), _whole(high))
        return run(scalars, searching.interpolate, value, knots, values, j)

    return _for_each(call, xs, element)


@lowers("digitize", required=2, optional=["right"])
def _digitize(call: ArrayCall) -> Any:
    scalars, xs, edges = call.scalars, _real(call, call.elements(0)), for_routine(_real(call, call.vector(1)))
    right = scalars.cast(call.optional(2, "right") or _truth(call, False), types.boolean), types.boolean
    rising = run(scalars, searching.is_rising, edges)
    run(scalars, searching.require_sorted, edges, rising)
    return _for_each(
        call, xs, lambda at: run(scalars, searching.edges_passed, (xs.read(at), xs.dtype), edges, right, rising)
    )


@lowers("histogram", optional=["bins", "range"])
def _histogram(call: ArrayCall) -> tuple[Elements, Elements]:
    scalars, markers, xs = call.scalars, call.markers, _real(call, call.elements(0))
    bins, span = call.optional(1, "bins"), call.optional(2, "range")
    if bins and isinstance(bins[0], Elements):
        edges: Elements = _real(call, bins[0].view())
        if len(edges.shape) != 1:
            raise call.refusal()
        count, routine, given = edges.shape[0] - 1, searching.count_between_edges, [for_routine(edges)]
        markers.trap_if(count < 0)
        run(scalars, searching.require_sorted, given[0], _truth(call, True))
    else:
        if span and not isinstance(span[1], types.BaseTuple):
            raise call.refusal()
        count, routine = call.integer(1, "bins", 10), searching.count_in_even_bins
        given = scalars.unpack(span or run(scalars, searching.limits, (xs.view(), call.args[0][1])))
        markers.trap_if((count <= 0) | ~markers.int(scalars.apply(operator.le, given)[0]))
        edges = evenly_spaced(scalars, given[0], given[1], count + 1, call.result[1].dtype)
    counts = View.allocate(markers, "counts", types.intp, [count])
    with markers.nest(counts.shape) as position:
        counts.write(position, I64(0))
    with markers.nest(xs.shape, getattr(call.args[0][1], "layout", "C")) as position:
        run(scalars, routine, (xs.read(position), xs.dtype), *given, for_routine(counts))
    return counts, edges


@lowers("convolve", "correlate", required=2, optional=["mode"])
def _convolve(call: ArrayCall) -> Elements:
    scalars, markers, dtype = call.scalars, call.markers, call.result.dtype
    signal, kernel, given = call.vector(0), call.vector(1), call.optional(2, "mode")
    mode = getattr(given[1], "literal_value", None) if given else "full" if call.name == "convolve" else "valid"
    if mode not in ("full", "same", "valid"):
        raise call.refusal()
    if markers.exact and isinstance(dtype, types.Float | types.Complex):
        raise markers.unsupported(f"numba's `{call.name}` adds in the order of BLAS, and `exact` is set")
    (n,), (m,) = signal.shape, kernel.shape
    markers.trap_if((n <= 0) | (m <= 0))
    in_order = (n >= m).usually(f"the second argument of `{call.name}` is the longer")
    longer, shorter = in_order.choose(n, m), in_order.choose(m, n)
    middle = (shorter - 1) // 2
    if call.name == "correlate":
        forwards, middle = kernel, in_order.choose(middle, shorter // 2)
        kernel = Lazy(markers, forwards.dtype, [m], lambda at: forwards.read([m - 1 - at[0]]), [forwards])
        if isinstance(kernel.dtype, types.Complex):
            kernel = elementwise(scalars, kernel.dtype, [kernel], lambda item: scalars.apply(np.conj, [item]))
    first, length = {
        "full": (markers.int(0), n + m - 1),
        "same": (middle, longer),
        "valid": (shorter - 1, longer - shorter + 1),
    }[mode]
    by_blas = all(isinstance(each.dtype, types.Float | types.Complex) for each in (signal, kernel))
    zero = (scalars.convert(I64(0), types.int64, dtype), dtype) if by_blas else (I64(0), types.int64)
    out = View.allocate(markers, call.target, dtype, [length])
    run(scalars, arithmetic.convolve, for_routine(signal), for_routine(kernel), _whole(first), zero, for_routine(out))
    return out


def _variables(call: ArrayCall, array: Elements, by_rows: bool) -> Elements:
    """With a row for each variable."""
    if len(array.shape) == 1:
        return with_new_axis(array, 0)
    if len(array.shape) != 2:
        raise call.refusal()
    return array if by_rows else array.view().transposed()


@lowers("cov", optional=["y", "rowvar", "bias", "ddof"])
def _cov(call: ArrayCall) -> Elements:
    """numba raises for a matrix with one row, and does not transpose a second argument that has one."""
    scalars, markers, dtype = call.scalars, call.markers, call.result.dtype
    by_rows, second = bool(call.constant(call.optional(2, "rowvar"), 1)), call.optional(1, "y")
    given = [call.elements(0), *([replace(call, args=[second]).elements(0)] if second else [])]
    if not by_rows and not call.result.ndim:
        raise call.refusal()
    for array in given[: 1 if by_rows else 2]:
        markers.trap_if(array.shape[0].equals(1) if len(array.shape) == 2 else markers.int(0) > 0)
    parts = [_variables(call, array, by_rows) for array in given]
    matrix = types.Array(dtype, 2, "C")
    data = joined(replace(call, target=TEMPORARY), parts, 0, matrix) if second else parts[0]
    rows, samples = data.shape
    markers.decline_if(data.size.equals(0), "`cov` is given no data")
    bias = scalars.cast(call.optional(3, "bias") or _truth(call, False), types.boolean)
    free = samples - (call.integer(4, "ddof", 0) if call.optional(4, "ddof") else markers.int(bias).choose(0, 1))
    scale = scalars.apply(np.divide, [_whole(markers.int(1)), _whole((free > 0).choose(free, 0))])

    def mean(position: Sequence[Int]) -> Any:
        row = Lazy(markers, data.dtype, [samples], lambda along: data.read([position[0], *along]))
        return scalars.apply(operator.truediv, [(fold(scalars, "sum", dtype, row), dtype), _whole(samples)])[0]

    means = Lazy(markers, dtype, [rows], mean).view()
    pair = [data, with_new_axis(means, 1)]
    centred = elementwise(scalars, dtype, pair, lambda *items: scalars.apply(operator.sub, items)).view()
    mirrored: Elements = centred.transposed()
    if isinstance(dtype, types.Complex):
        mirrored = elementwise(scalars, dtype, [mirrored], lambda item: scalars.apply(np.conj, [item]))
    sides = [(centred, matrix), (mirrored, matrix.copy(layout="F"))]
    if call.result.ndim:
        product = LOWERINGS[np.dot](replace(call, args=sides, keywords={}, result=matrix, target=TEMPORARY))
    else:
        zero = markers.int(0)
        lines = [centred.row(zero), mirrored.view().transposed().row(zero)]
        total = LOWERINGS[np.dot](replace(call, args=list(map(for_routine, lines)), keywords={}, result=dtype))
        product = Lazy(markers, dtype, [], lambda _: total)
    return elementwise(scalars, dtype, [product], lambda item: scalars.apply(operator.mul, [item, scale]))
