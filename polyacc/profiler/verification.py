"""When one provider's results count as another's."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .tensors import Array
from .workspace import is_numeric

_EPSILONS = {"f64": 1e-9, "f32": 1e-4, "tf32": 5e-3, "f16": 5e-3, "bf16": 4e-2}


def precision(dtypes: Collection[np.dtype[Any]]) -> str:
    """That of the least precise floating-point type."""
    return "f32" if any(each.kind in "fc" and np.finfo(each).bits <= 32 for each in dtypes) else "f64"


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
    """Smaller values count as zero, and each error is measured against its own values.

    Without a floor it is measured against the largest value in its array, since a sum may cancel.
    """

    def mismatch(self, actual: Mapping[str, Any], expected: Mapping[str, Any]) -> str | None:
        """Describe the first value that differs, or return None if all agree."""
        for name in {**expected, **actual}:
            if found := self._difference(name, actual.get(name), expected.get(name)):
                return found
        return None

    def _difference(self, name: str, actual: Any, expected: Any) -> str | None:
        if not is_numeric(actual) or not is_numeric(expected):
            same = type(actual) is type(expected) and actual == expected
            return None if same else f"{name} is {actual!r:.60}, expected {expected!r:.60}"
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

    @np.errstate(all="ignore")
    def _wrong(self, ours: Array, theirs: Array) -> Any:
        right = ours == theirs
        if theirs.dtype.kind not in "fc":
            return ~right
        if not self.epsilon:
            right &= (np.signbit(ours.real) == np.signbit(theirs.real)) & (
                np.signbit(ours.imag) == np.signbit(theirs.imag)
            )
        elif not right.all():
            size = abs(theirs)
            scale = size.max(where=np.isfinite(size), initial=0) if self.floor is None else size + abs(ours)
            right |= (abs(ours - theirs) <= self.epsilon * scale) & np.isfinite(ours) & np.isfinite(theirs)
        if self.floor:
            right |= (abs(ours) < self.floor) & (abs(theirs) < self.floor)
        return ~(right | (np.isnan(ours) & np.isnan(theirs)))
