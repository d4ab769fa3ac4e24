"""What a benchmark is: a loop function, and its inputs at five standard sizes."""

import inspect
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

    def extents(self, size: str) -> dict[str, int]:
        """Those of MINI, SMALL, MEDIUM, LARGE or EXTRALARGE (in any letter case), by PolyBench's names."""
        if size.upper() not in SIZES:
            raise ValueError(f"unknown size {size!r}: choose from {', '.join(SIZES)}")
        names = (name.rstrip("_") for name in inspect.signature(self._make_inputs).parameters)
        return dict(zip(names, self._extents[SIZES.index(size.upper())], strict=True))

    def arguments(self, size: str, **extents: int) -> Arguments:
        """New arguments for `function` at a standard size, with any of its extents replaced."""
        standard = self.extents(size)
        for name in extents.keys() - standard.keys():
            raise TypeError(f"{self.name} has no extent {name!r}: choose from {', '.join(standard)}")
        return self._make_inputs(*(standard | extents).values())
