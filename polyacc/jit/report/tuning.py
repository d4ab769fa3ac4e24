"""What `tune` returns: the configurations that were tried, with their names and times."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from ...abi.kernel_names import plain_name
from ...abi.settings import Settings
from ...profiling import duration

_SHOWN = 10
_PREFIXES = {
    "op_class": "",
    "cta_m": "m",
    "cta_n": "n",
    "cta_k": "k",
    "stages": "stages",
    "split_k_slices": "splitk",
    "threads": "threads",
    "time_steps": "steps",
}
_ORDER = list(dict.fromkeys([*_PREFIXES, *(each.name for each in fields(Settings))]))


@dataclass(frozen=True)
class Variant:
    name: str
    config: dict[str, Any]
    """As `jit(config=...)` takes it."""

    @staticmethod
    def of(function: str, config: Mapping[str, Any]) -> Variant:
        """The name spells out the settings, as `gemm_simt_m128_k16` and `f_no_fusion_kernel1_threads64` do."""
        own = {int(name.rsplit("_", 1)[1]): value for name, value in config.items() if isinstance(value, Mapping)}
        words = list(_words(config))
        for number in sorted(number for number in own if own[number]):
            words += [f"kernel{number}", *_words(own[number])]
        return Variant("_".join([plain_name(function), *(words or ["default"])]), dict(config))


def _words(settings: Mapping[str, Any]) -> Iterator[str]:
    for name in filter(settings.__contains__, _ORDER):
        value = settings[name]
        if isinstance(value, bool):
            yield name if value else f"no_{name}"
        else:
            yield f"{_PREFIXES.get(name, name)}{value}"


@dataclass(frozen=True)
class Trial:
    variant: Variant
    seconds: float | None
    """The shortest time of its kernels in one call, if it was timed."""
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
        return "\n".join([*rows, f"Saved in {self.file}"] if self.file else rows)

    __repr__ = __str__

    def _row(self, trial: Trial) -> str:
        time = duration(trial.seconds) if trial.seconds and trial.status == "passed" else trial.status
        return f"{'*' if trial is self.best else ' '} {time:>9}  {trial.variant.name}  {trial.note}".rstrip()
