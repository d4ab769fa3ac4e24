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
from ..runtime.host_buffers import Extent

_ALIGNMENT = 4096
_UNCHANGING = (type(None), numbers.Number, str, bytes, slice, range, type, enum.Enum, np.dtype, Dispatcher)


def clone(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arrays keep their strides and alignment, and overlap as before. Raises `TypeError` for what has no copy."""
    return tuple(_Copier([leaf for leaf in leaves(args) if isinstance(leaf, np.ndarray) and leaf.size]).copy(args))


class _Copier:
    def __init__(self, arrays: list[NDArray[Any]]) -> None:
        stretches: list[list[int]] = []
        for start, stop in sorted(Extent(a.ctypes.data, a.itemsize, a.shape, a.strides).span for a in arrays):
            if stretches and start < stretches[-1][1]:
                stretches[-1][1] = max(stop, stretches[-1][1])
            else:
                stretches.append([start, stop])
        self._stretches = [(start, _copied(start, stop)) for start, stop in stretches]
        """A copy of each stretch of memory that some overlapping arrays lie in."""
        self._done: dict[int, tuple[object, Any]] = {}
        """Each original is kept alive beside its copy, so that its identity is not given to another."""

    def copy(self, value: Any) -> Any:
        if id(value) not in self._done:
            self._done[id(value)] = value, self._new(value)
        return self._done[id(value)][1]

    def _new(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return self._view(value) if value.size else value
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(self.copy, value))
        if isinstance(value, MutableMapping | MutableSequence):
            container = value.copy()  # type: ignore[union-attr]
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                container[key] = self.copy(item)
            return container
        if isinstance(value, np.generic | set):
            return value.copy()
        if isinstance(value, np.random.Generator):
            return copy.deepcopy(value)
        if isinstance(value, _UNCHANGING):
            return value
        kind = type(value).__name__
        raise TypeError(f"tuning runs the function on copies of its arguments, and cannot copy a {kind}")

    def _view(self, array: NDArray[Any]) -> NDArray[Any]:
        start, memory = next(each for each in reversed(self._stretches) if each[0] <= array.ctypes.data)
        view: NDArray[Any] = np.ndarray(array.shape, array.dtype, memory, array.ctypes.data - start, array.strides)
        view.flags.writeable = array.flags.writeable
        return view


def _copied(start: int, stop: int) -> NDArray[np.uint8]:
    room = np.empty(stop - start + _ALIGNMENT, np.uint8)
    memory = room[(start - room.ctypes.data) % _ALIGNMENT :]
    ctypes.memmove(memory.ctypes.data, start, stop - start)
    return memory
