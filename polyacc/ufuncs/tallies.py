"""For `polyacc exec`: the time that a ufunc spends in numba's own loop, which the meter of compiled code never sees."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..runtime import meter

TALLIES: list[Tally] = []
"""Those of the ufuncs that were made while the meter ran."""


@dataclass(eq=False)
class Tally:
    function: Any
    refusals: Counter[str]
    """Why calls were left to numba, other than for their size."""
    calls: int = 0
    seconds: float = 0.0
    compile_seconds: float = 0.0

    def __post_init__(self) -> None:
        if meter.total:
            TALLIES.append(self)

    def timed(self, compiler: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A call in which the `compiler` gains a signature is nearly all compilation, and counts as that."""
        signatures, start = len(compiler.overloads), time.perf_counter()
        try:
            return call(*args, **kwargs)
        finally:
            self.calls += 1
            if len(compiler.overloads) == signatures:
                self.seconds += time.perf_counter() - start
            else:
                self.compile_seconds += time.perf_counter() - start
