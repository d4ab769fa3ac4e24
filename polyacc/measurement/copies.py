"""Copies of arguments that a compiled function cannot tell from the originals."""

from __future__ import annotations

import copy
import ctypes
import enum
import numbers
from collections.abc import Mapping, MutableMapping, MutableSequence
from typing import Any

import numba
import numpy as np
from numba.core import types
from numba.core.dispatcher import Dispatcher
from numba.experimental.jitclass.base import imp_dtor
from numba.extending import intrinsic
from numpy.typing import NDArray

from ..runtime.host_buffers import Extent
from .verification import fields_of, leaves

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
            container = value.copy() if hasattr(value, "copy") else copy.copy(value)
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                container[key] = self.copy(item)
            return container
        if isinstance(value, np.generic | set):
            return value.copy()
        if isinstance(value, np.random.Generator):
            return copy.deepcopy(value)
        if isinstance(value, _UNCHANGING):
            return value
        if fields := fields_of(value):
            instance = _blank_like(value)
            for name, item in fields.items():
                setattr(instance, name, self.copy(item))
            return instance
        raise TypeError(f"it is run on copies of its arguments, and polyacc cannot copy a {type(value).__name__}")

    def _view(self, array: NDArray[Any]) -> NDArray[Any]:
        start, memory = next(each for each in reversed(self._stretches) if each[0] <= array.ctypes.data)
        view: NDArray[Any] = np.ndarray(array.shape, array.dtype, memory, array.ctypes.data - start, array.strides)
        view.flags.writeable = array.flags.writeable
        return view


@intrinsic
def _allocate_like(_: Any, kind: Any) -> Any:
    def lower(context: Any, builder: Any, *_: Any) -> Any:
        data, instance = context.get_data_type(kind.get_data_type()), context.make_helper(builder, kind)
        size = context.get_constant(types.uintp, context.get_abi_sizeof(data))
        instance.meminfo = context.nrt.meminfo_alloc_dtor(builder, size, imp_dtor(context, builder.module, kind))
        instance.data = builder.bitcast(context.nrt.meminfo_data(builder, instance.meminfo), data.as_pointer())
        builder.store(data(None), instance.data)
        return instance._getvalue()

    return kind(kind), lower


@numba.njit
def _blank_like(instance: Any) -> Any:
    """Another instance of a `jitclass`, whose `__init__` has not run."""
    return _allocate_like(instance)


def _copied(start: int, stop: int) -> NDArray[np.uint8]:
    room = np.empty(stop - start + _ALIGNMENT, np.uint8)
    memory = room[(start - room.ctypes.data) % _ALIGNMENT :]
    ctypes.memmove(memory.ctypes.data, start, stop - start)
    return memory
