"""All that one command asks for, and the checks that come before anything is run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..errors import pass_on_interrupt
from ..host_memory import host_memory
from ..measurement.stopwatch import Repeats
from ..tuning.devices import describe
from ..usage import UsageError
from .distributions import Inputs
from .offloaded import Polyacc
from .operations.base import Arguments, Operation
from .providers import Case, Provider
from .results import as_flags
from .selection import Selection
from .sweeps import Problem
from .tensors import ArraySpec

_SAMPLED = 16
"""The most problems whose variants are listed to check the patterns."""


@dataclass(frozen=True)
class Search:
    budget: float
    """Seconds for each problem."""
    reports_all: bool


@dataclass(frozen=True)
class Job:
    mode: str
    operation: Operation
    problems: Sequence[Problem]
    inputs: Inputs
    polyacc: Polyacc
    """It counts the work even if it is not among the providers."""
    providers: Sequence[Provider]
    selection: Selection
    search: Search | None
    repeats: Repeats
    verifiers: Sequence[Provider]
    epsilon: float | None
    floor: float | None
    save_workspace: str

    @cached_property
    def varied(self) -> list[str]:
        """The parameters that differ between the problems."""
        first, *others = self.problems
        return [k for k, value in first.items() if any(each[k] is not value and each[k] != value for each in others)]

    def case(self, problem: Problem) -> Case:
        arguments = self.operation.arguments(problem, self.inputs)
        if reason := self.shortage(arguments):
            raise UsageError(f"The problem is too large: {reason}.")
        return Case(self.operation, problem, arguments)

    def sketch(self, problem: Problem) -> Case | None:
        """A case with placeholders for arrays, if their shapes can be known and NumPy can describe them."""
        outlines = self.operation.outlines(problem)
        if outlines is None:
            return None
        try:
            arguments = tuple(each.placeholder() if isinstance(each, ArraySpec) else each for each in outlines)
        except (ValueError, OverflowError):
            return None
        return Case(self.operation, problem, arguments)

    def shortage(self, arguments: Arguments) -> str | None:
        """Why the arrays do not fit. A run also keeps their first values, each set of results, and room to compare."""
        size = sum(each.nbytes for each in arguments if isinstance(each, ArraySpec | np.ndarray))
        copies = 1 if self.mode == "trace" else 2 + (len(self.verifiers) + 2 if self.verifiers else 0)
        copies += self.polyacc.target == "emulate"
        on_gpu = self.mode in ("profile", "trace") and self.polyacc.target == "cuda" and self.polyacc in self.providers
        on_host, on_device = host_memory(), describe("cuda").memory if on_gpu else None
        if size * copies > on_host:
            needed = f", a run needs {copies} times that" if size <= on_host else ""
            return f"its arrays take {_gibibytes(size)}{needed}, and this machine has {_gibibytes(on_host)} of memory"
        if on_device and size > on_device:
            return f"its arrays take {_gibibytes(size)}, and the GPU has {_gibibytes(on_device)} of memory"
        return None

    def check_sizes(self) -> None:
        for problem in reversed(self.problems):
            if reason := self.shortage(self.operation.outlines(problem) or ()):
                sizes = {name: value for name, value in problem.items() if isinstance(value, int) and value > 1}
                raise UsageError(f"the problem {' '.join(as_flags(sizes))} is too large: {reason}")

    def check_selection(self) -> None:
        """Each pattern has to match in some problem. One that cannot be compiled fails later, on its own."""
        names: dict[str, None] = {}
        complaint = None
        for problem in (*self.problems[:: len(self.problems) // _SAMPLED + 1], self.problems[-1]):
            try:
                case = self.sketch(problem) or (None if self.mode == "dry_run" else self.case(problem))
                names |= dict.fromkeys(each.name for each in (self.polyacc.variants(case, Selection()) if case else ()))
            except Exception as error:
                pass_on_interrupt(error)
                continue
            if names and not (complaint := self.selection.complaint(list(names))):
                return
        if complaint:
            raise UsageError(complaint)


def _gibibytes(size: int) -> str:
    return f"{size / (1 << 30):,.1f} GiB"
