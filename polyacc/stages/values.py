"""The arguments of a binary: checking them against their types, and the frames that carry them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..files import shortened
from ..formats.common import StageError
from ..formats.function import Routine, model_name
from ..formats.kinds import Array, Kind, Number, format_kind
from ..formats.npz import Numeric
from ..runtime.dtypes import format_of, name_of
from ..runtime.host_buffers import array_at
from ..runtime.program import Words
from ..tuples import named_leaves

_WIDER = {"b": "b", "i": "biu", "u": "biu", "f": "biuf", "c": "biufc"}
"""The kinds of number that convert to each."""


class InputError(StageError, TypeError):
    """An argument has the wrong name, type or shape."""


def check_names(function: str, given: Collection[str], is_required: Mapping[str, bool]) -> None:
    """`is_required` has all the parameters."""
    unknown = [f"`{shortened(name)}`" for name in given if name not in is_required]
    missing = [f"`{name}`" for name, required in is_required.items() if required and name not in given]
    if not unknown and not missing:
        return
    wrong = [f"has no parameter {' or '.join(unknown[:3])}"] if unknown else []
    wrong += [f"needs {', '.join(missing)}"] if missing else []
    advice = ". Give `np.savez` each argument by its name" if "`arr_0`" in unknown else ""
    raise InputError(f"`{function}` {' and '.join(wrong)}. Its parameters are {', '.join(is_required)}{advice}")


def converted(name: str, value: Any, kind: Kind) -> Any:
    """A number as NumPy's scalar of that type. An array stays itself, whatever its layout."""
    if isinstance(kind, tuple):
        if (isinstance(value, tuple) or (isinstance(value, np.ndarray) and value.ndim)) and len(value) == len(kind):
            return tuple(converted(f"{name}[{k}]", value[k], item) for k, item in enumerate(kind))
    elif isinstance(kind, Array):
        if type(value) in (np.ndarray, np.memmap) and (value.dtype, value.ndim) == (kind.element.numpy, kind.rank):
            return value
    elif isinstance(kind, Number):
        given = np.asarray(value if isinstance(value, Numeric) else None)
        if not given.ndim and _family(given.dtype) in _WIDER[_family(kind.numpy)]:
            return _narrowed(name, given, kind.numpy)
    elif value is None:
        return None
    raise InputError(f"`{name}` is {_described(value)}, but the binary takes {_wanted(kind)}")


def _family(dtype: np.dtype[Any]) -> str:
    return "f" if format_of(dtype) else dtype.kind


def _narrowed(name: str, given: NDArray[Any], dtype: np.dtype[Any]) -> Any:
    """A float may be rounded, but not to infinity."""
    with np.errstate(over="ignore"):
        number = given.astype(dtype)[()]
    if int(number) != int(given) if dtype.kind in "iu" else np.isfinite(number) != np.isfinite(given):
        raise InputError(f"`{name}` is {given}, which does not fit in {dtype}")
    return number


def _described(value: object) -> str:
    if type(value) is np.ndarray:
        return f"an array of {name_of(value.dtype)} with shape {value.shape}" if value.ndim else f"one {value.dtype}"
    return f"a tuple of {len(value)}" if isinstance(value, tuple) else f"of type {shortened(type(value).__name__)}"


def _wanted(kind: Kind) -> str:
    if isinstance(kind, Array):
        return f"an array of {kind.element.dtype} with {kind.rank} ax{'i' if kind.rank == 1 else 'e'}s"
    return f"one {kind.dtype}" if isinstance(kind, Number) else format_kind(kind)


class Frame:
    """The words for one run of a routine. An array with another layout than the routine's takes part as a copy."""

    def __init__(self, routine: Routine, values: Mapping[str, Any]) -> None:
        self.routine, self._written = routine, routine.written
        kinds = dict(leaf for pair in routine.parameters.items() for leaf in named_leaves(*pair))
        leaves = dict(leaf for name in routine.parameters for leaf in named_leaves(name, values[name]))
        arrays = {model_name(path): (leaves[path], kind) for path, kind in kinds.items() if isinstance(kind, Array)}
        self._given = {name: array for name, (array, _) in arrays.items()}
        self.arrays = {name: self._laid_out(name, *pair) for name, pair in arrays.items()}
        self.words: Words = np.zeros(routine.source.interface.words, np.int64)
        numbers = [(leaves[path], kind) for path, kind in kinds.items() if isinstance(kind, Number)]
        reals = [real for value, kind in numbers for real in (value.real, value.imag)[: kind.parts]]
        for position, real in enumerate(reals):
            self.words[position : position + 1].view(real.dtype)[0] = real
        layout = [word for a in self.arrays.values() for word in (a.ctypes.data, 0, *a.shape, *a.strides)]
        self.words[len(reals) : len(reals) + len(layout)] = layout

    def _laid_out(self, name: str, array: NDArray[Any], kind: Array) -> NDArray[Any]:
        if name in self._written and not array.flags.writeable:
            raise InputError(f"`{name}` is read-only, and the function writes to it")
        if name in self._written and _overlaps_itself(array):
            raise InputError(f"the elements of `{name}` overlap one another, and the function writes to it")
        if array.flags.aligned and (kind.layout == "A" or array.flags[kind.layout]):  # type: ignore[index]
            return array
        for other in self._given.keys() - {name}:
            if self._written & {name, other} and self.overlap(name, other):
                raise InputError(f"`{name}` overlaps `{other}`, and does not have the layout of {format_kind(kind)}")
        return array.copy("F" if kind.layout == "F" else "C")

    def overlap(self, first: str, second: str) -> bool:
        try:
            return bool(np.shares_memory(self._given[first], self._given[second], max_work=1 << 16))  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def copy_back(self) -> None:
        for name in self._written & self._given.keys():
            if self.arrays[name] is not self._given[name]:
                self._given[name][...] = self.arrays[name]

    def results(self) -> dict[str, Any]:
        words = iter(self.words[self.routine.source.interface.trap_word + 1 :])
        return {name: _value(kind, words, iter(())) for name, kind in self.routine.results.items()}


def values_in(routine: Routine, frame: Words) -> dict[str, Any]:
    """The inputs in a frame that the decorator has filled. The arrays are the caller's memory."""
    scalars, buffers = iter(frame), iter(frame[len(routine.source.interface.scalars) :].tolist())
    return {name: _value(kind, scalars, buffers) for name, kind in routine.parameters.items()}


def _value(kind: Kind, scalars: Iterator[np.int64], buffers: Iterator[int]) -> Any:
    if isinstance(kind, Number):
        size = kind.numpy.itemsize // kind.parts
        return np.frombuffer(b"".join(word.tobytes()[:size] for word in islice(scalars, kind.parts)), kind.numpy)[0]
    if not isinstance(kind, Array):
        return tuple(_value(item, scalars, buffers) for item in kind or ())
    (address, _, *layout), dtype = islice(buffers, 2 + 2 * kind.rank), kind.element.numpy
    shape, strides = tuple(layout[: kind.rank]), tuple(layout[kind.rank :])
    return np.empty(shape, dtype) if 0 in shape else array_at(address, dtype.itemsize, shape, strides).view(dtype)


def _overlaps_itself(array: NDArray[Any]) -> bool:
    """False if each stride steps over all that the smaller ones reach."""
    reach = array.itemsize
    for stride, extent in sorted((abs(s), n) for s, n in zip(array.strides, array.shape, strict=True) if n > 1):
        if stride < reach:
            return bool(array.size)
        reach += stride * (extent - 1)
    return False
