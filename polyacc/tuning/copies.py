"""Copies of arguments that a compiled function cannot tell from the originals."""

from __future__ import annotations

import copy
import ctypes
import enum
import numbers
from collections.abc import Mapping, MutableMapping, MutableSequence
from typing import Any

import numpy as np
from numba.core.dispatcher import Dispatcher
from numpy.typing import NDArray

from ..measurement.verification import leaves

_ALIGNMENT = 4096
_UNCHANGING = (type(None), numbers.Number, str, bytes, slice, range, type, enum.Enum, np.dtype, Dispatcher)


def clone(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arrays keep their strides and alignment, and overlap as before. Raises `TypeError` for what has no copy."""
    arrays = {id(leaf): leaf for leaf in leaves(args) if isinstance(leaf, np.ndarray)}
    return tuple(_rebuilt(args, _Memory(list(arrays.values())), {}))


def _span(array: NDArray[Any]) -> tuple[int, int]:
    reaches = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True)]
    start = array.ctypes.data + sum(min(reach, 0) for reach in reaches)
    return start, start + sum(map(abs, reaches)) + array.itemsize


class _Memory:
    """A copy of each stretch of memory that some overlapping arrays lie in."""

    def __init__(self, arrays: list[NDArray[Any]]) -> None:
        stretches: list[list[int]] = []
        for start, stop in sorted(_span(array) for array in arrays if array.size):
            if stretches and start < stretches[-1][1]:
                stretches[-1][1] = max(stop, stretches[-1][1])
            else:
                stretches.append([start, stop])
        self._copies = [(start, _copied(start, stop)) for start, stop in stretches]

    def view(self, array: NDArray[Any]) -> NDArray[Any]:
        if not array.size:
            return array
        start, memory = next(each for each in reversed(self._copies) if each[0] <= array.ctypes.data)
        view: NDArray[Any] = np.ndarray(array.shape, array.dtype, memory, array.ctypes.data - start, array.strides)
        view.flags.writeable = array.flags.writeable
        return view


def _copied(start: int, stop: int) -> NDArray[np.uint8]:
    room = np.empty(stop - start + _ALIGNMENT, np.uint8)
    memory = room[(start - room.ctypes.data) % _ALIGNMENT :]
    ctypes.memmove(memory.ctypes.data, start, stop - start)
    return memory


def _rebuilt(value: Any, memory: _Memory, done: dict[int, tuple[object, Any]]) -> Any:
    """`done` keeps each original alive beside its copy, so that its identity is not given to another."""
    if id(value) not in done:
        done[id(value)] = value, _new(value, memory, done)
    return done[id(value)][1]


def _new(value: Any, memory: _Memory, done: dict[int, tuple[object, Any]]) -> Any:
    if isinstance(value, np.ndarray):
        return memory.view(value)
    if isinstance(value, tuple):
        items = [_rebuilt(item, memory, done) for item in value]
        return getattr(value, "_make", tuple)(items)
    if isinstance(value, MutableMapping | MutableSequence):
        container = value.copy()  # type: ignore[union-attr]
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            container[key] = _rebuilt(item, memory, done)
        return container
    if isinstance(value, np.generic | set):
        return value.copy()
    if isinstance(value, np.random.Generator):
        return copy.deepcopy(value)
    if isinstance(value, _UNCHANGING):
        return value
    raise TypeError(f"tuning runs the function on copies of its arguments, and cannot copy a {type(value).__name__}")
