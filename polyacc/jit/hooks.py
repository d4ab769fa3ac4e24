"""What a decorated function needs from the packages above `jit`. Importing polyacc sets these, in `plugins.py`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .report.tuning import Tuning

search: Callable[..., Tuning]
"""`tuning.search`, for `Function.tune`."""
dump: Callable[..., None]
"""`stages.dump.dump`, for `POLYACC_DUMP`."""
verify: Callable[..., Any] | None = None
"""Under `polyacc exec --verify`, it makes each call from Python. It gets the function, a call and its arguments."""
