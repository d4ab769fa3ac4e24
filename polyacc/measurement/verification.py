"""When the results of one call count as those of another, for the profiler, tuning and the benchmark."""

from __future__ import annotations

import enum
import math
from collections.abc import Collection, Iterator, Mapping, MutableSequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numba.core import types
from numpy.typing import NDArray

from ..runtime.dtypes import bits_of, format_of

Values: TypeAlias = dict[str, Any]
"""The arrays among the arguments and the parts of the result, by name."""

_EPSILONS = {"f64": 1e-9, "f32": 1e-4, "tf32": 5e-3, "f16": 5e-3, "bf16": 4e-2}


def precision(dtypes: Collection[np.dtype[Any]]) -> str:
    """That of the least precise floating-point type. Narrower floats are read as float32."""
    is_single = any(format_of(each) or (each.kind in "fc" and np.finfo(each).bits <= 32) for each in dtypes)
    return "f32" if is_single else "f64"


def usual_epsilon(dtypes: Collection[np.dtype[Any]], math: str | None) -> float:
    """Enough for sums in another order. `math` only changes products of float32."""
    least = precision(dtypes)
    return _EPSILONS[math if math and least == "f32" else least]


@dataclass(frozen=True)
class Tolerance:
    """For floating-point numbers. Integers must be equal, and NaN agrees with NaN only."""

    epsilon: float
    """Zero asks for the same bits."""
    floor: float | None = None
    """Smaller values count as zero, and each error is measured against its own values."""

    def mismatch(self, actual: Mapping[str, Any], expected: Mapping[str, Any]) -> str | None:
        """Describe the first value that differs, or return None if all agree."""
        for name in {**expected, **actual}:
            if found := self._difference(name, actual.get(name), expected.get(name)):
                return found
        return None

    def _difference(self, name: str, actual: Any, expected: Any) -> str | None:
        if not is_numeric(actual) or not is_numeric(expected):
            return None if _is_same(actual, expected) else f"{name} is {actual!r:.60}, expected {expected!r:.60}"
        ours, theirs = np.asarray(actual), np.asarray(expected)
        if ours.shape != theirs.shape:
            return f"{name} has the shape {ours.shape}, expected {theirs.shape}"
        wrong = np.asarray(self._wrong(ours, theirs))
        if not wrong.any():
            return None
        if not wrong.ndim:
            return f"{name} is {ours}, expected {theirs}"
        first = np.unravel_index(wrong.argmax(), wrong.shape)
        return (
            f"{name}[{', '.join(map(str, first))}] is {ours[first]!s}, expected {theirs[first]!s}"
            f" ({wrong.sum()} of {wrong.size} elements differ)"
        )

    def _wrong(self, ours: NDArray[Any], theirs: NDArray[Any]) -> Any:
        if theirs.dtype.kind not in "fc" and not format_of(theirs.dtype):
            return _errors(ours, theirs) > self.epsilon
        wrong = _errors(ours, theirs, self.floor is not None) > self.epsilon if self.epsilon else _unlike(ours, theirs)
        return wrong & ~((abs(ours) < self.floor) & (abs(theirs) < self.floor)) if self.floor else wrong


def deviation(actual: object, expected: object) -> float:
    """The largest error of a float, relative to the largest in its array. All else has to be equal, types included."""
    ours, theirs = list(leaves(actual)), list(leaves(expected))
    return max(map(_deviation_of_leaf, ours, theirs), default=0.0) if len(ours) == len(theirs) else math.inf


def _deviation_of_leaf(actual: Any, expected: Any) -> float:
    if not isinstance(expected, np.ndarray | np.generic | float | complex):
        return 0.0 if _is_same(actual, expected) else math.inf
    ours, theirs = np.asarray(actual), np.asarray(expected)
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return math.inf
    return float(_errors(ours, theirs).max(initial=0))


@np.errstate(all="ignore")
def _errors(ours: NDArray[Any], theirs: NDArray[Any], by_own_size: bool = False) -> Any:
    """Of each element: 0 if it is equal, a fraction if both are finite floats, and else infinity.

    The fraction is of the largest value in the array, since a sum may cancel, or else of the two values themselves.
    """
    if format_of(theirs.dtype) and ours.dtype == theirs.dtype and not ours.dtype.names:
        errors = _errors(ours.astype(np.float32), theirs.astype(np.float32), by_own_size)
        apart = ours.view(bits := bits_of(ours.dtype)).astype(np.int32) - theirs.view(bits)
        # The last bit of a float32 may decide between two neighbours, or whether it overflows.
        return np.where(abs(apart) == 1, np.minimum(errors, np.finfo(np.float32).eps), errors)
    if theirs.dtype.names and ours.dtype == theirs.dtype:
        fields = (_errors(ours[name], theirs[name]) for name in theirs.dtype.names)
        return np.max([each.max(tuple(range(theirs.ndim, each.ndim)), initial=0) for each in fields], axis=0)
    equal = (ours == theirs) | ((ours != ours) & (theirs != theirs))
    if theirs.dtype.kind not in "fc" or np.all(equal):
        return np.where(equal, np.float32(0), np.float32(np.inf))
    size = abs(theirs)
    scale = size + abs(ours) if by_own_size else size.max(where=np.isfinite(size), initial=0)
    fractions = abs(ours - theirs) / scale
    return np.where(equal, 0, np.where(np.isnan(fractions), np.inf, fractions))


def _unlike(ours: NDArray[Any], theirs: NDArray[Any]) -> Any:
    """Where the bits differ, other than those of NaNs."""
    signs = (np.signbit(ours.real) != np.signbit(theirs.real)) | (np.signbit(ours.imag) != np.signbit(theirs.imag))
    return ((ours != theirs) | signs) & ~(np.isnan(ours) & np.isnan(theirs))


def _is_same(actual: Any, expected: Any) -> bool:
    if type(actual) is not type(expected):
        return False
    if isinstance(expected, np.random.Generator):
        return str(actual.bit_generator.state) == str(expected.bit_generator.state)
    return bool(actual == expected)


def is_numeric(value: Any) -> bool:
    """Whether NumPy can hold it without objects."""
    try:
        return not np.asarray(value).dtype.hasobject
    except ValueError:
        return False


def is_comparable(value: Any) -> bool:
    """Whether two calls that do the same leave equal ones, as they do not of functions and of opaque objects."""
    return value is None or isinstance(value, np.random.Generator | set | list | enum.Enum) or is_numeric(value)


def fields_of(value: object) -> dict[str, Any]:
    """Those of an instance of a `jitclass` that holds only numbers and arrays. Any other field may be unset."""
    kind = getattr(value, "_numba_type_", None)
    if not isinstance(kind, types.ClassInstanceType):
        return {}
    is_plain = all(isinstance(each, types.Number | types.Boolean | types.Array) for each in kind.struct.values())
    return {name: getattr(value, name) for name in kind.struct} if is_plain else {}


def named_parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A list of numbers is one part, and so is each number in a dict."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_parts(f"{name}[{key!r}]", [item] if _is_plain(item) else item)
    elif isinstance(value, tuple) or (isinstance(value, MutableSequence) and not all(map(_is_plain, value))):
        for index, item in enumerate(value):
            yield from named_parts(f"{name}[{index}]", item)
    elif isinstance(value, MutableSequence):
        yield name, list(value)
    elif fields := fields_of(value):
        yield from ((f"{name}.{field}", item) for field, item in fields.items())
    else:
        yield name, value


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else np.isscalar(value)


def leaves(value: object) -> Iterator[Any]:
    """What is not a container, in a fixed order."""
    if isinstance(value, Mapping):
        value = tuple(value.items())
    elif fields := fields_of(value):
        value = tuple(fields.values())
    if isinstance(value, tuple | MutableSequence):
        for item in value:
            yield from leaves(item)
    else:
        yield value
