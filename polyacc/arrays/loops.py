"""What the driver cannot do for a `DeviceArray`, as loops that polyacc compiles for itself."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

jit: Any = None
"""The decorator, which builds on this package. Importing polyacc sets it, in `plugins.py`."""


def assign(target: Any, source: Any) -> None:
    for index in np.ndindex(target.shape):
        target[index] = source[index]


def assign_truth(target: Any, source: Any) -> None:
    for index in np.ndindex(target.shape):
        target[index] = source[index] != 0


def fill(target: Any, value: Any) -> None:
    for index in np.ndindex(target.shape):
        target[index] = value


@cache
def compiled(loop: Callable[..., None]) -> Any:
    return jit(loop, target="cuda")
