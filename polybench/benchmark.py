"""What a benchmark is: a loop function, and its inputs at five standard sizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

SIZES = ("MINI", "SMALL", "MEDIUM", "LARGE", "EXTRALARGE")

Arguments: TypeAlias = tuple[Any, ...]


@dataclass(frozen=True)
class Benchmark:
    """One PolyBench kernel. `function` is undecorated, and leaves its results in its arguments."""

    name: str
    function: Callable[..., None]
    _make_inputs: Callable[..., Arguments] = field(repr=False)
    _extents: Sequence[tuple[int, ...]] = field(repr=False, compare=False)  # for `_make_inputs`, by size

    def arguments(self, size: str) -> Arguments:
        """New arguments for `function` at MINI, SMALL, MEDIUM, LARGE or EXTRALARGE (in any letter case)."""
        if size.upper() not in SIZES:
            raise ValueError(f"unknown size {size!r}: choose from {', '.join(SIZES)}")
        return self._make_inputs(*self._extents[SIZES.index(size.upper())])
