"""Values, lists and ranges on the command line, and the problems that they span."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

from ..usage import UsageError, look_up

MAX_PROBLEMS = 100_000

Problem: TypeAlias = dict[str, Any]
"""One value for each parameter."""
Reader: TypeAlias = Callable[[str], Sequence[Any]]
"""From one item of a list to the values that it stands for."""


@dataclass(frozen=True)
class Parameter:
    """A flag that can be swept."""

    name: str
    read: Reader
    default: Any
    help: str = ""
    required: bool = False

    def values(self, text: str) -> list[Any]:
        values: list[Any] = []
        for item in items(text):
            values += self.read(item)
            _check_length(len(values))
        return values


def items(text: str) -> list[str]:
    """Of a list with commas."""
    found = [item.strip() for item in text.split(",")]
    if not all(found):
        raise UsageError(f"{text!r} has an empty item" if text.strip() else "the value is missing")
    return found


def problems(sweep: Mapping[str, Sequence[Any]]) -> list[Problem]:
    """All combinations. The last parameter varies fastest."""
    if (count := math.prod(map(len, sweep.values()))) > MAX_PROBLEMS:
        factors = " x ".join(f"{len(values):,} of --{name}" for name, values in sweep.items() if len(values) > 1)
        raise UsageError(f"the sweep is too large: {count:,} problems ({factors}), and the limit is {MAX_PROBLEMS:,}")
    return [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]


def integer(text: str, least: int | None = None) -> int:
    try:
        value = int(text)
    except ValueError:
        raise UsageError(f"{text!r} is not a whole number") from None
    if least is not None and value < least:
        raise UsageError(f"{value} is too small: the least is {least}")
    if abs(value) >= 1 << 63:
        raise UsageError(f"{value} is too large for 64 bits")
    return value


def real(text: str, least: float | None = None) -> float:
    try:
        value = float(text)
    except ValueError:
        raise UsageError(f"{text!r} is not a number") from None
    if not math.isfinite(value):
        raise UsageError(f"{text!r} is not a finite number")
    if least is not None and value < least:
        raise UsageError(f"{text} is too small: the least is {least:g}")
    return value


def boolean(text: str) -> bool:
    truths = {"true": True, "false": False, "on": True, "off": False, "yes": True, "no": False, "1": True, "0": False}
    return truths[look_up(text, truths, "truth value")]


def integers(least: int | None = None) -> Reader:
    return lambda item: [int(value) for value in _span(item, lambda text: Fraction(integer(text)), least)]


def reals(least: int | None = None) -> Reader:
    """The steps are taken in decimal, so that 0:0.3:0.1 ends at 0.3."""
    return lambda item: [float(value) for value in _span(item, lambda text: Fraction(repr(real(text))), least)]


def names(known: Collection[str], noun: str) -> Reader:
    return lambda item: [look_up(item, known, noun)]


def _span(item: str, number: Callable[[str], Fraction], least: int | None) -> list[Fraction]:
    """Of `start`, `start:end` or `start:end:step`. The end is included."""
    parts = item.split(":")
    if len(parts) > 3 or not all(parts):
        raise UsageError(f"{item!r} is no range: write START:END or START:END:STEP")
    numbers = [number(part) for part in parts]
    start, end, step = numbers[0], numbers[:2][-1], numbers[2] if len(numbers) == 3 else 1
    if step <= 0:
        raise UsageError(f"the step of the range {item} must be positive")
    if end < start:
        raise UsageError(f"the range {item} is empty, as it ends before it starts: write START:END:STEP")
    if least is not None and start < least:
        raise UsageError(f"{parts[0]} is too small: the least is {least}")
    count = (end - start) // step + 1
    _check_length(count)
    return [start + index * step for index in range(count)]


def _check_length(count: int) -> None:
    if count > MAX_PROBLEMS:
        raise UsageError(f"the sweep is too large: {count:,} values, and the limit is {MAX_PROBLEMS:,} problems")
