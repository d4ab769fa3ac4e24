"""Arguments that are arrays of other libraries, and the NumPy arrays that numba's code gets in their place."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np
from numba.core.dispatcher import OmittedArg
from numba.extending import typeof_impl

from ...arrays.device_array import DeviceArray
from ...arrays.dlpack import Unusable
from ...arrays.protocols import speaks_a_protocol, view_of
from ...arrays.transfers import copy_of
from ...runtime.cuda import LEGACY_STREAM
from ...runtime.device_buffers import DeviceArguments
from ...runtime.views import View
from .arguments import ArgumentError, bind

Arguments = tuple[Sequence[Any], Mapping[str, Any]]
_MOST_CLASSES = 1024
_NONE: Mapping[View, Any] = {}


class _Kind(IntEnum):
    NUMBAS = 0
    FOREIGN = 1
    TUPLE = 2
    UNKNOWN = 3
    """An instance may have a protocol that its class has not."""


class _Kinds(dict[type, _Kind]):
    """By class. This is asked of every argument of a call on device arrays, so a hit runs no Python."""

    def __missing__(self, kind: type) -> _Kind:
        if len(self) == _MOST_CLASSES:
            self.clear()
        if issubclass(kind, tuple):
            found = _Kind.TUPLE
        elif typeof_impl.dispatch(kind) is not typeof_impl.dispatch(object):  # NumPy's arrays speak DLPack too
            found = _Kind.NUMBAS
        else:
            found = _Kind.FOREIGN if speaks_a_protocol(kind) else _Kind.UNKNOWN
        return self.setdefault(kind, found)


_KINDS = _Kinds()
_FOREIGN, _TUPLE = _Kind.FOREIGN, _Kind.TUPLE


def foreign_among(values: Iterable[Any]) -> list[Any]:
    """Also those within tuples."""
    found = []
    for value in values:
        if kind := _KINDS[type(value)]:
            if kind is _TUPLE:
                found += foreign_among(value)
            elif kind is _FOREIGN or speaks_a_protocol(value):
                found.append(value)
    return found


def check_defaults(function: Callable[..., Any], args: Sequence[Any]) -> None:
    """numba makes a constant of a default. `args` are as its dispatcher has them."""
    for name, value in zip(inspect.signature(function).parameters, args, strict=False):
        if isinstance(value, OmittedArg) and foreign_among([value.value]):
            kind = type(value.value).__name__
            raise ArgumentError(f"{function.__name__}(): the default of `{name}` is a {kind}. Pass it as an argument.")


def leaves(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from leaves(value) if isinstance(value, tuple) else (value,)


def _replaced(values: Iterable[Any], others: Mapping[int, Any]) -> list[Any]:
    """`others` has the replacements by the identity of what they replace."""
    return [like(v, _replaced(v, others)) if isinstance(v, tuple) else others.get(id(v), v) for v in values]


def like(model: Any, items: list[Any]) -> Any:
    return getattr(model, "_make", type(model))(items)


def _stand_ins(views: Sequence[View], values: Mapping[View, Any]) -> dict[View, Any]:
    """Arrays in new memory with the strides, alignment and overlaps of the views."""
    stand_ins = DeviceArguments(views).stand_ins
    for view, elements in values.items():
        stand_ins[view].flags.writeable = True
        stand_ins[view][...] = elements
        stand_ins[view].flags.writeable = view.writable
    return stand_ins


class Foreign:
    """The foreign arrays of one call, and a view of each."""

    __slots__ = ("_args", "_copies", "_function", "_kwargs", "arrays", "held", "views")

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], stream: int = LEGACY_STREAM
    ) -> None:
        """Those that do not name a stream are asked to be ready on `stream`."""
        self._function, self._args, self._kwargs = function, args, kwargs
        self.held: list[object] = []
        self._copies: Mapping[View, Any] = _NONE
        self.arrays = foreign_among((*args, *kwargs.values()) if kwargs else args)
        views = []
        for array in self.arrays:
            try:
                views.append(array._view if type(array) is DeviceArray else view_of(array, stream, self.held))
            except Unusable as why:
                raise ArgumentError(f"{function.__name__}(): {self._names([array])} {why}.") from None
        self.views = tuple(views)

    @property
    def owner(self) -> object:
        """What keeps the arrays' memory alive."""
        return self.arrays, self.held

    @property
    def originals(self) -> Arguments:
        return self._args, self._kwargs

    def _names(self, arrays: Iterable[object]) -> str:
        wanted, values = set(map(id, arrays)), bind(self._function, self._args, self._kwargs)[0]
        return ", ".join(f"`{name}`" for name, value in values.items() if wanted & set(map(id, leaves([value]))))

    def names(self, views: Iterable[View]) -> str:
        """Of the parameters that have them."""
        wanted = set(views)
        return self._names(array for array, view in zip(self.arrays, self.views, strict=True) if view in wanted)

    def arguments(self, stand_ins: Mapping[View, Any]) -> Arguments:
        """With NumPy arrays throughout: views of host memory, and stand-ins for what is on a GPU."""
        if plain := self._plain(stand_ins):
            return plain, self._kwargs
        others = {
            id(array): self._on_host(array, view) if view.gpu is None else stand_ins[view]
            for array, view in zip(self.arrays, self.views, strict=True)
        }
        kwargs = self._kwargs and dict(zip(self._kwargs, _replaced(self._kwargs.values(), others), strict=True))
        return _replaced(self._args, others), kwargs

    def _on_host(self, array: object, view: View) -> Any:
        return self._copies[view] if view in self._copies else view.array((array, self.held))

    def read_only_on_host(self) -> list[View]:
        return [view for view in self.views if not view.writable and view.gpu is None and view.nbytes]

    @contextmanager
    def protecting(self, views: Sequence[View]) -> Iterator[None]:
        """Meanwhile `arguments` has copies of these. Raises `ValueError` afterwards if one of those has changed."""
        self._copies = _stand_ins(views, {view: view.array(None) for view in views})
        yield
        shifts = {view: view.address - copy.ctypes.data for view, copy in self._copies.items()}
        if changed := [v for v in views if not np.array_equal(v.stretches.array(0), v.stretches.array(shifts[v]))]:
            name, names = self._function.__name__, self.names(changed)
            raise ValueError(f"`{name}` would write to a read-only array ({names}), which has been left as it was")

    def _plain(self, stand_ins: Mapping[View, Any]) -> list[Any] | None:
        """The same in a third of the time, if all the arrays are on a GPU and are positional arguments themselves."""
        args, position = [*self._args], 0
        try:
            for k, array in enumerate(self.arrays):
                while args[position] is not array:
                    position += 1
                args[position] = stand_ins[self.views[k]]
                position += 1
        except LookupError:
            return None
        return args

    def for_questions(self, with_values: bool = False) -> Arguments:
        """NumPy arrays that are laid out as the arguments are. Those for the GPU's have no values unless asked."""
        if not (views := [view for view in self.views if view.gpu is not None]):
            return self.arguments({})
        return self.arguments(_stand_ins(views, {view: copy_of(view) for view in views} if with_values else {}))
