"""How often a call is repeated, and what its times come to."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .workspace import Workspace


class Sample(NamedTuple):
    """One call. The times are seconds."""

    returned: Any
    place: str
    """`cuda`, `emulate` or `cpu`, or `numba` if polyacc offloaded nothing."""
    whole: float
    runtime: float
    """Of the kernels alone on a GPU, and elsewhere of the whole call."""
    copies: float | None = None


def clocked(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Sample:
    start = time.perf_counter()
    returned = function(*arguments)
    seconds = time.perf_counter() - start
    return Sample(returned, "cpu", seconds, seconds)


@dataclass(frozen=True)
class Repeats:
    """After the warm-up, calls go on until there are `least` and `seconds` have passed, or there are `most`."""

    warmup: int
    least: int
    seconds: float = 0.0
    most: int = 1_000_000

    def samples(self, call: Callable[[], Sample], workspace: Workspace) -> list[Sample]:
        """Only the last keeps what the call returned, and the workspace is left with its results."""
        for _ in range(self.warmup):
            workspace.reset()
            call()
        samples: list[Sample] = []
        end = time.perf_counter() + self.seconds
        while len(samples) < self.least or (len(samples) < self.most and time.perf_counter() < end):
            samples[-1:] = [each._replace(returned=None) for each in samples[-1:]]
            workspace.reset()
            samples.append(call())
        return samples


@dataclass(frozen=True)
class Spread:
    """Of some times, in seconds."""

    median: float
    least: float
    most: float
    deviation: float
    scatter: float
    """Half the distance between the quartiles, which a few disturbed calls do not move."""
    count: int

    @staticmethod
    def of(times: Sequence[float]) -> Spread:
        least, lower, median, upper, most = map(float, np.quantile(times, np.linspace(0, 1, 5)))
        return Spread(median, least, most, float(np.std(times)), (upper - lower) / 2, len(times))
