"""What a search has found."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..profiling import duration
from .variants import Variant

_SHOWN = 10


@dataclass(frozen=True)
class Trial:
    variant: Variant
    seconds: float | None
    """The least that its kernels took in a call, if it was timed."""
    status: Literal["passed", "incorrect", "duplicate", "failed"]
    note: str = ""


@dataclass(frozen=True, repr=False)
class Tuning:
    """Print it for a table."""

    default: Trial
    best: Trial
    """The default, unless another was clearly faster."""
    trials: list[Trial]
    device: str
    file: Path | None
    """Where the choice was saved."""

    @property
    def config(self) -> dict[str, object]:
        return self.best.variant.config

    @property
    def gain(self) -> float:
        return self.default.seconds / self.best.seconds if self.default.seconds and self.best.seconds else 1.0

    def __str__(self) -> str:
        name = self.best.variant.name
        if self.best.status != "passed":
            return f"Nothing was tuned: {self.best.note}."
        verdict = f"{name} stays" if self.best is self.default else f"{name} is {self.gain:.2f} times as fast"
        device = "the emulator (these are not GPU times)" if self.device == "emulate" else self.device
        timed = sorted((each for each in self.trials if each.status == "passed"), key=lambda each: each.seconds or 0)
        shown = [each for k, each in enumerate(timed) if k < _SHOWN or each in (self.default, self.best)]
        shown += (each for each in self.trials if each.status in ("incorrect", "failed"))
        rows = [f"{verdict} on {device}, of {len(self.trials)} tried.", *map(self._row, shown)]
        return "\n".join(rows + [f"Saved in {self.file}"] * bool(self.file))

    __repr__ = __str__

    def _row(self, trial: Trial) -> str:
        time = duration(trial.seconds) if trial.seconds and trial.status == "passed" else trial.status
        return f"{'*' * (trial is self.best):1} {time:>9}  {trial.variant.name}  {trial.note}".rstrip()
