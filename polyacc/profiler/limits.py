"""Whether a problem fits into this machine."""

from __future__ import annotations

import numpy as np

from ..host_memory import host_memory
from .operations.base import Arguments
from .tensors import Outline


def shortage(arguments: Arguments, copies: int, device_memory: int | None) -> str | None:
    """Why the arrays or their outlines cannot be held, as many times over as a run needs them."""
    size = sum(each.nbytes for each in arguments if isinstance(each, Outline | np.ndarray))
    if size * copies > host_memory():
        needed = f", a run needs {copies} times that" if size <= host_memory() else ""
        return f"its arrays take {_gibibytes(size)}{needed}, and this machine has {_gibibytes(host_memory())} of memory"
    if device_memory and size > device_memory:
        return f"its arrays take {_gibibytes(size)}, and the GPU has {_gibibytes(device_memory)} of memory"
    return None


def _gibibytes(size: int) -> str:
    return f"{size / (1 << 30):,.1f} GiB"
