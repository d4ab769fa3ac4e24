"""Other views of an array's memory, as NumPy has them. Nothing here touches an element."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ..runtime.views import View, packed_strides, shared_view

Shape = tuple[int, ...]


def relaid(view: View, shape: Shape, strides: Shape, offset: int = 0, dtype: np.dtype[Any] | None = None) -> View:
    dtype = view.dtype if dtype is None else dtype
    return shared_view(view.address + offset, shape, strides, dtype, view.writable, view.gpu, view.stream)


def _outline(shape: Any) -> Any:
    """A NumPy array of any size in one byte, for NumPy to raise its own errors about."""
    return np.broadcast_to(False, shape)


def checked_shape(shape: Any) -> Shape:
    return tuple(_outline(shape).shape)


def _subscript(item: Any, shape: Shape) -> Any:
    if item is None or item is ... or type(item) in (int, slice):
        return item
    if isinstance(item, bool | np.bool_ | list | tuple | range) or getattr(item, "ndim", 0) > 0:
        raise TypeError(
            f"a DeviceArray takes integers, slices, None and ... as subscripts, and no {type(item).__name__}. "
            "Use this one in a decorated function, or on `copy_to_host()`."
        )
    if not hasattr(item, "__index__"):
        _outline(shape)[item]
    return operator.index(item)


@lru_cache(256)
def _element(view: View, *subscripts: int) -> View:
    """A loop comes back to the same few."""
    return indexed(view, (*subscripts, ...))[0]


def _field(view: View, name: str) -> View:
    field = view.array(None)[name]
    offset = field.ctypes.data - (view.address or 1) if field.size else 0
    return relaid(view, field.shape, field.strides, offset, field.dtype)


def indexed(view: View, key: Any) -> tuple[View, bool]:
    """Also whether NumPy gives a number. With `...` in the key, it only computes an address."""
    if isinstance(key, str):
        return _field(view, key), False
    items = [_subscript(item, view.shape) for item in (key if isinstance(key, tuple) else (key,))]
    if len(items) == len(view.shape) and all(type(item) is int for item in items):
        return _element(view, *items), True
    has_ellipsis = any(item is ... for item in items)
    where = operator.attrgetter("ctypes.data", "shape", "strides")
    address, shape, strides = where(view.array(None)[tuple(items) if has_ellipsis else (*items, ...)])
    return relaid(view, shape, strides, address - (view.address or 1) if all(shape) else 0), not (shape or has_ellipsis)


def reshaped(view: View, shape: Any) -> View | None:
    """None if that takes a copy."""
    shape = _outline(view.shape).reshape(shape).shape
    if not view.nbytes:
        return relaid(view, shape, packed_strides(shape, view.dtype.itemsize))
    axes = [axis for axis in zip(view.shape, view.strides, strict=True) if axis[0] > 1]
    left, stride, strides = 1, view.dtype.itemsize, []
    for extent in reversed(shape):
        while left % extent:  # the axes so far do not make up this one
            more, step = axes.pop()
            if left > 1 and step != left * stride:
                return None
            left, stride = left * more, step if left == 1 else stride
        strides.append(stride)
        left, stride = left // extent, stride * extent
    return relaid(view, shape, tuple(strides[::-1]))


def broadcast(shape: Shape, strides: Shape, wanted: Shape) -> Shape:
    """The strides of a value that is assigned to an array of the `wanted` shape."""
    missing = len(wanted) - len(shape)
    axes = [(1, 0)] * missing + list(zip(shape, strides, strict=True))[max(-missing, 0) :]
    fits = all(extent in (1, other) for (extent, _), other in zip(axes, wanted, strict=True))
    if not fits or math.prod(shape[: max(-missing, 0)]) != 1:
        raise ValueError(f"could not broadcast input array from shape {shape} into shape {wanted}")
    return tuple(0 if extent == 1 else stride for extent, stride in axes)


def new_strides(shape: Shape, itemsize: int, order: Any, model: View | None = None) -> Shape:
    """Those of a new array. The orders "A" and "K" follow the `model`."""
    if order not in (orders := ("C", "F", "A", "K") if model else ("C", "F")):
        raise ValueError(f"order must be one of {', '.join(map(repr, orders))}, not {order!r}")
    axes = list(range(len(shape)))
    if model and order in "AK":
        flags = model.array(None).flags
        order = "C" if flags.c_contiguous else "F" if flags.f_contiguous else order
        if order == "K":
            axes.sort(key=lambda axis: -abs(model.strides[axis]))
    if order == "F":
        axes.reverse()
    strides = dict(zip(axes, packed_strides(tuple(shape[axis] for axis in axes), itemsize), strict=True))
    return tuple(strides[axis] for axis in range(len(shape)))


def as_words(views: Sequence[View]) -> list[View]:
    """With one more axis, over the unsigned integers that make up an element. Copies then share their loops."""
    itemsize = views[0].dtype.itemsize
    size = math.gcd(8, itemsize, *(number for view in views for number in (view.address, *view.strides)))
    return [relaid(v, (*v.shape, itemsize // size), (*v.strides, size), dtype=np.dtype(f"u{size}")) for v in views]


def simplified(views: Sequence[View]) -> list[View]:
    """Arrays of one shape with the fewest axes that keep their elements paired, in the order of the first's memory."""
    offsets, axes = [0] * len(views), []
    for extent, *strides in zip(views[0].shape, *(view.strides for view in views), strict=True):
        if strides[0] < 0:
            offsets = [offset + stride * (extent - 1) for offset, stride in zip(offsets, strides, strict=True)]
            strides = [-stride for stride in strides]
        if extent > 1:
            axes.append((strides, extent))
    joined: list[tuple[list[int], int]] = []
    for strides, extent in sorted(axes):
        if joined and strides == [stride * joined[0][1] for stride in joined[0][0]]:
            joined[0] = joined[0][0], joined[0][1] * extent
        else:
            joined.insert(0, (strides, extent))
    joined = joined or [([view.dtype.itemsize for view in views], 1)]
    shape = tuple(extent for _, extent in joined)
    return [relaid(view, shape, tuple(axis[0][k] for axis in joined), offsets[k]) for k, view in enumerate(views)]
