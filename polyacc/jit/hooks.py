"""What a decorated function needs from the packages above `jit`. Importing polyacc sets these, in `plugins.py`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .report.tuning import Tuning

search: Callable[..., Tuning]
"""`tuning.search`, for `Function.tune`."""
dump: Callable[..., None]
"""`stages.dump.dump`, for `POLYACC_DUMP`."""
