"""The operands of a call of a ufunc, wherever they are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays.device_array import DeviceArray, can_hold, on_host, to_device
from ..arrays.dlpack import Unusable
from ..arrays.libraries import in_library_of, library_of
from ..arrays.protocols import view_of
from ..jit.call.foreign import foreign_among
from ..runtime.cuda import LEGACY_STREAM
from ..runtime.views import View
from ..scop.rejection import Unsupported

PLACEMENT = frozenset({"device", "stream"})
"""The keywords that a call takes beside NumPy's, as a jitted function does."""
WEAK = (int, float, complex)
"""Python's numbers, which take their precision from the other operands."""

Keywords = tuple[tuple[str, Any], ...]


class Misfit(Unsupported):
    """The call is wrong, and NumPy is to say how."""


class Form(NamedTuple):
    """All that decides how an operand is treated."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    is_number: bool = False
    is_writable: bool = False
    weak: type | None = None
    """One of `WEAK`, for such a number."""


@lru_cache(1024)
def _outline(view: View) -> NDArray[Any]:
    return view.array(None)


class Call:
    """The arguments of a ufunc or of one of its methods."""

    __slots__ = ("args", "kwargs", "on_device", "placement")

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.args, self.kwargs, self.placement = args, kwargs, {name: kwargs[name] for name in PLACEMENT & {*kwargs}}
        if self.placement:
            self.kwargs = {name: value for name, value in kwargs.items() if name not in PLACEMENT}
        self.on_device: dict[int, tuple[Any, DeviceArray]] = {}
        """By identity, each `DeviceArray` and each other array on a GPU, with a `DeviceArray` in the same memory."""
        for array in foreign_among((*args, *self.kwargs.values())):
            if type(array) is DeviceArray:
                self.on_device[id(array)] = array, array
                continue
            with suppress(Unusable):  # NumPy may yet convert it, or else says why not
                held: list[object] = [array]
                if (view := view_of(array, LEGACY_STREAM, held)).gpu is not None:
                    self.on_device[id(array)] = array, DeviceArray(view, held)

    def of_ufunc(self, inputs: int, count: int, written: Set[int], is_elementwise: bool) -> tuple[list[Any], Keywords]:
        """The `count` operands, with None for an output that is to be made, and the other keywords."""
        given, others = list(self.args), dict(self.kwargs)
        if "out" in others:
            if (len(given), len(outs := _items(others.pop("out")))) != (inputs, count - inputs):
                raise Misfit("`out` does not have one entry for each output")
            given += outs
        if not inputs <= len(given) <= count:
            raise Misfit("the number of arguments is wrong")
        targets = [given[k] for k in written if k < len(given)]
        for k, value in enumerate(given[:inputs]):
            if value is None or type(value) in (list, tuple, range):
                given[k] = np.asarray(value)
            elif targets and k not in written:
                given[k] = self._apart_from(value, targets, is_elementwise)
        return given + [None] * (count - len(given)), _hashable(others) if others else ()

    def of_fold(self, is_reduction: bool, identity: Any) -> tuple[list[Any], Keywords]:
        """The same for `reduce` or `accumulate`: the array, any initial value, and None for the output."""
        others = dict(zip(("axis", "dtype"), self.args[1:], strict=False))
        if len(self.args) > 3 or others.keys() & self.kwargs.keys() or not self.is_array(self.args[0]):
            raise Unsupported("these arguments are not offloaded")
        others |= {name: value for name, value in self.kwargs.items() if name != "out" or value is not None}
        initial = others.pop("initial", identity) if is_reduction else None
        if self.is_array(initial):
            raise Unsupported("`initial` is an array")
        return [self.args[0], *([] if initial is None else [initial]), None], _hashable(others)

    def is_array(self, value: Any) -> bool:
        return type(value) is np.ndarray or id(value) in self.on_device

    def outline(self, value: Any) -> NDArray[Any] | None:
        """A NumPy array with the address and the layout of an array. Its elements must not be touched."""
        if type(value) is np.ndarray:
            return value
        return _outline(self.on_device[id(value)][1]._view) if id(value) in self.on_device else None

    def form(self, value: Any) -> Form:
        if (array := self.outline(value)) is not None:
            if not (flags := array.flags).aligned:
                raise Unsupported("an operand is not aligned")
            return Form(array.dtype, array.shape, array.strides, False, flags.writeable)
        if type(value) in WEAK:
            return Form(np.dtype(type(value)), is_number=True, weak=type(value))
        if isinstance(value, bool | np.generic):
            return Form(np.dtype(type(value)) if type(value) is bool else value.dtype, is_number=True)
        raise Unsupported(f"an operand is of type {type(value).__name__}")

    def _apart_from(self, value: Any, written: Iterable[Any], is_elementwise: bool) -> Any:
        """An input, or a copy if it overlaps what is written.

        As in NumPy, the very same elements need none, unless the function gets arrays, which it may read again.
        """
        if (array := self.outline(value)) is None:
            return value
        for other in map(self.outline, written):
            if other is not None and np.may_share_memory(array, other):
                if is_elementwise and (other is array or _place(array) == _place(other)):
                    continue
                if array is value:
                    return array.copy("K")
                copy = self.on_device[id(value)][1].copy("K")
                self.on_device[id(copy)] = copy, copy
                return copy
        return value

    def on_copies(self, function: Callable[..., Any]) -> tuple[Any, int]:
        """Make the call with copies in host memory. Gives the result, and the bytes that came from a GPU."""
        arrays = {key: ours for key, (_, ours) in self.on_device.items()}
        copies = {key: array.copy_to_host() for key, array in arrays.items()}
        before = {key: copy.tobytes() for key, copy in copies.items()}
        for key, copy in copies.items():
            copy.flags.writeable = arrays[key]._view.writable

        def here(value: Any) -> Any:
            return tuple(map(here, value)) if type(value) is tuple else copies.get(id(value), value)

        result = function(*here(tuple(self.args)), **{name: here(value) for name, value in self.kwargs.items()})
        for key, copy in copies.items():
            if copy.tobytes() != before[key]:
                arrays[key][...] = copy
        known = {id(value): value for value in (*self.args, *self.kwargs.values(), *_items(self.kwargs.get("out")))}
        known |= {id(copy): self.on_device[key][0] for key, copy in copies.items()}
        results = [known[id(each)] if id(each) in known else self._moved(each) for each in _items(result)]
        fetched = sum(array.nbytes for array in arrays.values() if array._view.gpu is not None)
        return tuple(results) if type(result) is tuple else results[0], fetched

    def _moved(self, result: Any) -> Any:
        """A new array goes where the first of the device arrays is, and into its library."""
        model, ours = next(iter(self.on_device.values()))
        if type(result) is not np.ndarray or not can_hold(result.dtype):
            return result
        if ours._view.gpu is None:
            return on_host(result)
        moved = to_device(result, device=ours._view.gpu)
        with suppress(Unusable):
            return in_library_of(model, moved) if library_of(model) else moved
        return moved


def _hashable(kwargs: Mapping[str, Any]) -> Keywords:
    keywords = tuple((name, tuple(value) if type(value) is list else value) for name, value in kwargs.items())
    for name, value in keywords:
        try:
            hash(value)
        except TypeError:
            raise Unsupported(f"`{name}=` is not offloaded") from None
    return keywords


def _items(value: Any) -> tuple[Any, ...]:
    return value if type(value) is tuple else (value,)


def _place(array: NDArray[Any]) -> tuple[Any, ...]:
    return array.ctypes.data, array.shape, array.strides, array.dtype
