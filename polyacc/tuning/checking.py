"""How far the outcome of a call is from numba's."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .copies import leaves

_TOLERANCES = {8: 1e-9, 4: 2e-4}
"""By the bytes of the narrowest float. They allow for long sums in another order."""
_ROUNDED_FACTORS = 1e-2


def usual_tolerance(expected: object, rounds_factors: bool) -> float:
    types = (leaf.dtype for leaf in leaves(expected) if isinstance(leaf, np.ndarray | np.generic))
    narrowest = min((type.itemsize // (1 + (type.kind == "c")) for type in types if type.kind in "fc"), default=8)
    return _ROUNDED_FACTORS if rounds_factors else _TOLERANCES[narrowest]


def deviation(actual: object, expected: object) -> float:
    """The largest error of a float, relative to the largest in its array. All else has to be equal."""
    ours, theirs = list(leaves(actual)), list(leaves(expected))
    return max(map(_of_leaf, ours, theirs), default=0.0) if len(ours) == len(theirs) else math.inf


def _of_leaf(actual: Any, expected: Any) -> float:
    if isinstance(expected, np.random.Generator):
        actual, expected = (str(each.bit_generator.state) for each in (actual, expected))
    if not isinstance(expected, np.ndarray | np.generic | float | complex):
        return 0.0 if type(actual) is type(expected) and actual == expected else math.inf
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if expected.dtype.names:
        return max(_of_leaf(actual[name], expected[name]) for name in expected.dtype.names)
    if np.array_equal(actual, expected, equal_nan=expected.dtype.kind in "fcmM"):
        return 0.0
    finite = np.isfinite(expected) if expected.dtype.kind in "fc" else None
    if finite is None or not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    with np.errstate(all="ignore"):
        worst = float(np.max(np.abs(actual[finite] - expected[finite])) / np.max(np.abs(expected[finite])))
    return math.inf if math.isnan(worst) else worst
