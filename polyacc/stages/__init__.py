"""The compiler's stages from file to file, and running what they make."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any


def load(path: str | os.PathLike[str], *, target: str | None = None) -> Callable[..., Any]:
    """The function in a binary that `polyacc translate` has written. It needs no Python source.

    `target` is "cuda" or "emulate". The default is `POLYACC_TARGET` if it is one of these, and else the GPU if
    there is one. A binary holds machine code, so load only those that you trust.
    """
    from . import loaded  # the compile worker imports this package too, and does without numba

    return loaded.load(path, target)
