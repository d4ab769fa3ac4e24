"""Functions whose result has a size that the data decides. Being inlined into host code, they raise as numba does.

Each is made for the type of its result's elements.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

Array = Any


def bincount(dtype: Any) -> Callable[..., Array]:
    def bincount(a: Array, weights: Array = None, minlength: int = 0) -> Array:
        """numba does not check the sign of the first element."""
        if (len(a) if weights is None else len(weights)) != len(a):
            raise ValueError("bincount(): weights and list don't have the same length")
        if minlength < 0:
            raise ValueError("'minlength' must not be negative")
        least, greatest = 0, np.int64(a[0] if len(a) else -1)
        for i in range(1, len(a)):
            least, greatest = min(least, a[i]), max(greatest, a[i])
        if least < 0:
            raise ValueError("bincount(): first argument must be non-negative")
        length: Any = max(greatest + 1, minlength)
        counts = np.zeros(length, dtype)
        for i in range(len(a)):
            counts[a[i]] += 1 if weights is None else weights[i]
        return counts

    return bincount
