"""What the signatures of a decorated function share."""

from __future__ import annotations

import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Protocol

from ... import timing
from ...abi.target import TargetKind
from ...arrays.places import chosen_gpu
from ...runtime import cuda
from ...schedules.replay import intended_kind
from ..options import Options
from .handover import THREAD


class Counts(Protocol):
    def calls(self) -> Counter[str]: ...

    def fallbacks(self) -> Counter[str]: ...


@dataclass(eq=False)
class FunctionState:
    function: Any
    options: Options
    warned: dict[str, object] = field(default_factory=dict)
    """The topics of the warnings so far."""
    stats: list[Counts] = field(default_factory=list)
    """Of each signature."""
    asks: bool = True
    """False once a signature is numba's own code, which does not take a table of buffers."""

    def has_device(self) -> bool:
        """Whether host code is to provide for arrays that stay on a device."""
        if not self.options.policy.is_automatic:
            return self.options.policy.kind.has_device
        with timing.stage("driver's start"):
            return self.gpu() is not None

    @property
    def runs_in_place(self) -> bool:
        """Whether kernels use the arguments that are on a GPU."""
        script, policy = self.options.script, self.options.policy
        return policy.kind.is_gpu and not (policy.is_automatic and script and intended_kind(script) is TargetKind.CPU)

    @property
    def ordinal(self) -> int | None:
        """A helper follows its caller, unless it names a GPU itself."""
        caller, chosen = THREAD.device
        return chosen if caller is self or self.options.device is None else self.options.device

    def gpu(self) -> cuda.Cuda | None:
        return chosen_gpu(self.ordinal)

    def warn(self, category: type[Warning], topic: str, line: int, message: str) -> None:
        """Once for each topic, however many threads come at once."""
        if self.warned.setdefault(topic, ours := object()) is ours:
            name, file = self.function.__name__, self.function.__code__.co_filename
            warnings.warn_explicit(f"`{name}`: {message}", category, file, line)
