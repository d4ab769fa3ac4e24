"""What became of one problem under one provider."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from ..measurement.stopwatch import Spread
from .operations.base import Work
from .sweeps import Problem

EMULATOR_NOTE = "These are times of the emulator on the CPU, not GPU times."


class Disposition(StrEnum):
    PASSED = "Passed"
    INCORRECT = "Incorrect"
    FAILED = "Failed"
    NOT_VERIFIED = "Not verified"
    NOT_RUN = "Not run"
    NOT_SUPPORTED = "Not supported"
    NOT_AVAILABLE = "Not available"

    @property
    def is_bad(self) -> bool:
        return self in (Disposition.INCORRECT, Disposition.FAILED)


@dataclass(frozen=True)
class Roof:
    """A device's limits, for the problem's type."""

    device: str
    bytes_per_second: float
    flops_per_second: float
    is_measured: bool = False
    """A run that beats a measured limit has only shown that the limit is a little higher."""


@dataclass(frozen=True)
class Result:
    number: int
    """Of the problem, from 1."""
    operation: str
    problem: Problem
    provider: str
    disposition: Disposition
    kernel: str = ""
    notes: tuple[str, ...] = ()
    work: Work = Work()  # noqa: RUF009
    place: str = ""
    runtime: Spread | None = None
    copies: Spread | None = None
    whole: Spread | None = None
    compile_seconds: float | None = None
    roof: Roof | None = None

    @property
    def gibibytes_per_second(self) -> float | None:
        return self._rate(self.work.bytes, 1 << 30)

    @property
    def gigaflops_per_second(self) -> float | None:
        return self._rate(self.work.flops, 1e9)

    @property
    def intensity(self) -> float | None:
        return self.work.flops / self.work.bytes if self.work.flops is not None and self.work.bytes else None

    @property
    def bound(self) -> str | None:
        """Which of the device's limits allows less."""
        times = self._least_times()
        return max(times, key=times.__getitem__) if times else None

    @property
    def roofline_share(self) -> float | None:
        """The least time that the device's limits allow, over the time taken."""
        share = self._rate(max(self._least_times().values(), default=None), 1)
        return min(share, 1.0) if share and self.roof and self.roof.is_measured else share

    @property
    def remarks(self) -> str:
        """The notes on one line, for a file."""
        return " ".join([*self.notes, *([EMULATOR_NOTE] if self.place == "emulate" else [])])

    def _least_times(self) -> dict[str, float]:
        flops, size = self.work
        if not self.roof or flops is None or size is None:
            return {}
        return {"memory": size / self.roof.bytes_per_second, "arithmetic": flops / self.roof.flops_per_second}

    def _rate(self, amount: float | None, unit: float) -> float | None:
        seconds = self.runtime and self.runtime.median
        return amount / unit / seconds if amount is not None and seconds else None


def fastest_first(results: Iterable[Result]) -> list[Result]:
    """By GFLOP/s, or by time where nothing was counted. What is wrong or was not timed comes last."""
    return sorted(
        results,
        key=lambda each: (
            each.disposition.is_bad or not each.runtime,
            -(each.gigaflops_per_second or 0),
            each.runtime.median if each.runtime else 0,
        ),
    )


def spelled(value: object) -> str:
    """A parameter's value, as its flag takes it."""
    if isinstance(value, bool):
        return str(value).lower()
    return repr(float(value)).removesuffix(".0") if isinstance(value, float) else str(value)


def as_flags(problem: Problem) -> list[str]:
    return [f"--{name}={spelled(value)}" for name, value in problem.items() if value is not None]
