"""A rough count of the operations in each line of a function, also where there is no polyhedral model.

It only has to tell the hot loop from the others. A loop or an array whose size the arguments do not give is taken to
complete one pass over the largest array, which is right for a row of a matrix and for a ragged row.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from .shape_eval import ShapeEvaluator, shapes_in

_UNKNOWN_SHAPE = (1000, 1000)
"""That of the largest array, if no argument is known."""
_FEW = 8
"""The least size that is guessed. A window of 3 x 3 and a short search are about that long."""


@dataclass(frozen=True, eq=False)
class SourceLoop:
    line: int
    name: str
    """Empty for a `while`."""
    iterator: str | None
    item: str | None
    """The variables that have what it goes through, and the current element of that."""
    around: tuple[SourceLoop, ...]
    """The outermost comes first."""
    walks: frozenset[int]
    """The depths of the loops, up to itself, whose variables its body depends on. A time loop is usually not one."""

    @property
    def nest(self) -> tuple[SourceLoop, ...]:
        return (*self.around, self)

    @property
    def walked(self) -> list[SourceLoop]:
        return [loop for depth, loop in enumerate(self.nest) if depth in self.walks]


@dataclass(frozen=True)
class HelperCall:
    """Of another of polyacc's functions, which offloads its own loops."""

    symbol: str
    arguments: tuple[str, ...]


@dataclass(frozen=True)
class Effort:
    """Of the scalar statements of a line, or of one statement on whole arrays."""

    line: int
    loop: SourceLoop | None
    """The innermost one around it."""
    region: int | None
    operations: int
    """In all, or for each element of the largest of the `arrays`."""
    arrays: tuple[str, ...] | None = None
    is_product: bool = False
    """Whether it multiplies matrices."""
    helper: HelperCall | None = None


class Weights:
    """For one call."""

    def __init__(self, efforts: Sequence[Effort], shapes: ShapeEvaluator, arguments: Sequence[Any]) -> None:
        self.values = shapes.first_values(arguments)
        known = list(shapes_in(tuple(self.values.values()))) or [_UNKNOWN_SHAPE]
        self._largest, self._longest = max(map(math.prod, known)), max(max(each, default=1) for each in known)
        self._trips: dict[SourceLoop, float] = {}
        loops = {loop for effort in efforts if effort.loop for loop in effort.loop.nest}
        self._walked = {each for loop in loops for each in loop.walked}
        middles: dict[str, int] = {}
        for depth in range(max((len(loop.nest) for loop in loops), default=0)):
            for loop in (each for each in loops if len(each.around) == depth):
                over = self.values.get(loop.iterator or "")
                if isinstance(over, range) and over and loop.item:
                    middles[loop.item] = (over.start + over.stop) // 2  # for the bounds of a triangular nest
                self._trips[loop] = self._length(loop, over)
            self.values = shapes.first_values(arguments, middles)

    def repeats(self, loop: SourceLoop | None) -> float:
        """How often its body runs."""
        return math.prod(self._trips[each] for each in loop.nest) if loop else 1

    def of(self, effort: Effort) -> float:
        elements = 1.0
        if effort.arrays is not None:
            known = shapes_in(tuple(map(self.values.get, effort.arrays)))
            walked = effort.loop.walked if effort.loop else []
            elements = max(map(math.prod, known), default=self._rest_of_pass(walked))
        return self.repeats(effort.loop) * effort.operations * elements ** (1.5 if effort.is_product else 1)

    def _length(self, loop: SourceLoop, over: Any) -> float:
        """At least 1, so that the obstacles of a call with empty arrays still have an order."""
        if isinstance(over, range):
            return max((over.stop - over.start) / over.step, 1)
        if isinstance(over, tuple) or getattr(over, "shape", None):
            return max(len(over), 1)
        if loop not in self._walked:
            return _FEW
        return min(self._rest_of_pass(each for each in loop.walked if each is not loop), max(self._longest, _FEW))

    def _rest_of_pass(self, walked: Iterable[SourceLoop]) -> float:
        return max(self._largest / math.prod(self._trips[loop] for loop in walked), _FEW)
