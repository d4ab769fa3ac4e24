"""Other ways to see the same elements: reshaped, with the axes in another order, reversed or stretched."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numba.core import types

from .arrays import ArrayCall, elementwise, lowers
from .markers import Int
from .samples import Samples
from .values import TEMPORARY, Axis, Elements, Slice, View, broadcast_moves, flat_position, position_at, volume

_VIEWS = """
    asarray atleast_1d atleast_2d atleast_3d broadcast_to expand_dims flip fliplr flipud moveaxis reshape swapaxes
    transpose view
"""
_COPYING_UNLESS = {"ravel": "C", "ascontiguousarray": "C", "asfortranarray": "F"}
"""These give a view of an array whose type has this layout."""


def takes_view(callee: Any, array: Any, result: Any) -> bool:
    """Whether numba's function or method, of these types, surely touches no element."""
    key = getattr(callee, "typing_key", None)
    name = key.removeprefix("array.") if isinstance(key, str) else getattr(key, "__name__", "")
    if not isinstance(array, types.Array) or not isinstance(result, types.Array):
        return False
    if not isinstance(key, str) and getattr(np, name, None) is not key:
        return False
    if name == "asarray" and result.dtype != array.dtype:
        return False
    return name in _VIEWS.split() or _COPYING_UNLESS.get(name) == array.layout


def reshaped(array: Elements, shape: Sequence[Int]) -> Elements:
    """The elements in row-major order, in a shape that may have a -1.

    The axes fall into groups of equal size before and after. Each group is merged into one axis, which is then split.
    Only merging needs a division, so most subscripts stay affine:

        (n, m, 6) -> (n * m, 2, 3)      new[k, p, q] is old[k // m, k % m, 3 * p + q]
    """
    samples, markers = Samples(array.markers), array.markers
    shape = [samples.settled(extent, -1) for extent in shape]
    if sum(extent.constant == -1 for extent in shape) > 1:
        raise markers.unsupported("this shape has more than one -1")
    groups = _groups([samples.of(extent) for extent in array.shape], [samples.of(extent) for extent in shape])
    merged = _merged(array, [old for old, _ in groups], samples)
    if isinstance(merged, View):
        splits = (_split(axis, shape[new]) for axis, (_, new) in zip(merged.axes, groups, strict=True))
        return replace(merged, axes=tuple(axis for split in splits for axis in split))
    wholes = (Axis(extent, None, markers.int(1)) for extent in merged.shape)
    shape = [axis.extent for whole, (_, new) in zip(wholes, groups, strict=True) for axis in _split(whole, shape[new])]
    return merged.remapped(shape, lambda at: [flat_position(at[new], shape[new]) for _, new in groups])


def _groups(old: Sequence[Fraction], new: Sequence[Fraction]) -> list[tuple[slice, slice]]:
    """The shortest runs of old and of new axes that have the same size."""
    cuts = [(0, 0)]
    if all(old) and all(new):
        new = [-Fraction(math.prod(old), math.prod(new)) if extent == -1 else extent for extent in new]
        before, after = (list(accumulate(side, operator.mul)) for side in (old, new))
        shared = (size for size in dict.fromkeys(before) if size in after and size not in (1, before[-1], after[-1]))
        cuts += [(before.index(size) + 1, after.index(size) + 1) for size in shared]
    return [(slice(a, b), slice(c, d)) for (a, c), (b, d) in pairwise([*cuts, (len(old), len(new))])]


def _merged(array: Elements, groups: Sequence[slice], samples: Samples) -> Elements:
    """With one axis for each group."""
    if all(group.stop - group.start == 1 for group in groups):
        return array.stored or array
    shape = [samples.settled(extent, 1) for extent in array.shape]

    def locate(position: Sequence[Int]) -> list[Int]:
        return [
            offset for flat, group in zip(position, groups, strict=True) for offset in position_at(flat, shape[group])
        ]

    return array.remapped([volume(array.markers, shape[group]) for group in groups], locate)


def _split(axis: Axis, shape: Sequence[Int]) -> list[Axis]:
    markers = axis.extent.markers
    known = volume(markers, [markers.int(1) if extent.constant == -1 else extent for extent in shape])
    markers.trap_if(known <= 0)
    rest = axis.extent if known.constant == 1 else axis.extent // known
    axes: list[Axis] = []
    size = markers.int(1)
    for extent in (rest if extent.constant == -1 else extent for extent in reversed(shape)):
        markers.trap_if(extent < 0)
        axes, size = [Axis(extent, axis.of, axis.step * size), *axes], size * extent
    markers.trap_if(~size.equals(axis.extent))
    return axes


def flattened(array: Elements) -> Elements:
    return _merged(array, [slice(0, len(array.shape))], Samples(array.markers))


def _leave_to_host_if_better(call: ArrayCall, result: Elements) -> Elements:
    """A view that numba makes before the region is a plain array to it, and needs no division at each access."""
    source, markers = call.args[0][0], call.markers
    is_own_statement = call.target != TEMPORARY and not markers.in_loop and not call.scalars.is_helper
    is_given = isinstance(source, View) and source.storage.buffer not in markers.locals
    if is_own_statement and is_given and isinstance(result, View) and result.locate is not source.locate:
        raise markers.unsupported(f"`{call.target}` is only a view, which the host makes without moving elements")
    return result


@lowers("reshape", required=None)
def _reshape(call: ArrayCall) -> Elements:
    """numba gives most shapes of a Fortran-ordered matrix an exception, and the others a wrong layout."""
    array, shape = call.elements(0), call.extents(1)
    if not shape or (len(array.shape) > 1 and call.args[0][1].layout != "C"):
        raise call.refusal()
    return _leave_to_host_if_better(call, reshaped(array, shape))


@lowers("ravel", "flatten")
def _ravel(call: ArrayCall) -> Elements:
    """numba copies unless the type says that the array is contiguous."""
    flat = flattened(call.elements(0))
    if call.name == "ravel" and getattr(call.args[0][1], "layout", None) == "C":
        return _leave_to_host_if_better(call, flat)
    return elementwise(call.scalars, call.result.dtype, [flat], lambda item: item)


def _permuted(call: ArrayCall, order: Sequence[int]) -> View:
    array = call.elements(0).view()
    if sorted(order) != list(range(len(array.axes))):
        raise call.refusal()
    return replace(array, axes=tuple(array.axes[k] for k in order))


@lowers("transpose", required=None, optional=["axes"])
def _transpose(call: ArrayCall) -> Elements:
    if not (first := call.optional(1, "axes")):
        return call.elements(0).view().transposed()
    given = call.scalars.unpack(first) if isinstance(first[1], types.BaseTuple) else call.args[1:]
    return _permuted(call, [call.axis(item) for item in given])


@lowers("swapaxes", required=3)
def _swapaxes(call: ArrayCall) -> Elements:
    first, second = map(call.axis, call.args[1:])
    return _permuted(call, [{first: second, second: first}.get(k, k) for k in range(call.result.ndim)])


@lowers("moveaxis", required=3)
def _moveaxis(call: ArrayCall) -> Elements:
    (source, destination), order = map(call.axis, call.args[1:]), list(range(call.result.ndim))
    order.insert(destination, order.pop(source))
    return _permuted(call, order)


@lowers("flip", "flipud", "fliplr")
def _flip(call: ArrayCall) -> Elements:
    array = call.elements(0)
    whole, backwards = Slice(None, None, None), Slice(None, None, call.markers.int(-1))
    items = {"flipud": [backwards], "fliplr": [whole, backwards]}.get(call.name, [backwards] * len(array.shape))
    if not 0 < len(items) <= len(array.shape):
        raise call.refusal()
    return array.view().subscript(items, check_bounds=False)


@lowers("expand_dims", optional=["axis"])
def _expand_dims(call: ArrayCall) -> Elements:
    before = [Slice(None, None, None)] * call.axis(call.optional(1, "axis"))
    return call.elements(0).view().subscript([*before, None], check_bounds=False)


@lowers("broadcast_to", optional=["shape"])
def _broadcast_to(call: ArrayCall) -> Elements:
    array, given, markers = call.elements(0), call.optional(1, "shape"), call.markers
    assert given
    shape = replace(call, args=[given]).new_shape()
    if (added := len(shape) - len(array.shape)) < 0:
        raise call.refusal()
    view = array.view()
    kept = zip(view.axes, shape[added:], broadcast_moves(view, shape), strict=True)
    axes = [Axis(extent, None, markers.int(0)) for extent in shape[:added]]
    axes += [Axis(extent, axis.of, moving.choose(axis.step, 0)) for axis, extent, moving in kept]
    return replace(view, axes=tuple(axes))


@lowers("ascontiguousarray", "asfortranarray")
def _contiguous(call: ArrayCall) -> Elements:
    """Where the type has no layout, the strides decide whether numba copies."""
    array, layout = call.elements(0), getattr(call.args[0][1], "layout", "A")
    if layout == "A" or not array.shape:
        raise call.refusal()
    if layout == call.result.layout or len(array.shape) == 1:
        return array
    return elementwise(call.scalars, array.dtype, [array], lambda item: item)
