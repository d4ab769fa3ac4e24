"""Array types for the kernels' signatures, and a way to fill arrays from a formula."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[np.float64]


def tabulate(formula: Callable[..., Any], *shape: int, dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """The array whose element `[i, j, ...]` is `formula(i, j, ...)`, computed for all indices at once."""
    array = np.empty(shape, dtype)
    array[...] = formula(*np.indices(shape, sparse=True))
    return array
