"""Compile, verify and time configurations, within a budget."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..errors import OffloadError, pass_on_interrupt
from ..jit.call.generators import snapshot_of_random
from ..jit.numba_options import keywords_of
from ..jit.redecorating import without_polyacc
from ..jit.report.tuning import Trial, Variant
from ..measurement.copies import clone
from ..measurement.verification import deviation, leaves, precision
from ..profiling import profile
from .space import BuiltKernel
from .workbench import Workbench

MARGIN = 1.05
"""A winner is this much faster than the default, in its least time and in three rounds of four."""
FINALISTS = 3
_MOST_RUNS, _RUNS_SECONDS = 12, 0.15
_LEAST_ROUNDS, _MOST_ROUNDS, _ROUNDS_SECONDS = 3, 40, 1.5
_FINAL = "(in the final)"
_HOPELESS = 2
_TOLERANCES = {"f64": 1e-9, "f32": 2e-4, "math": 1e-2}
_MOST_SLACK = 10
_WARM_UPS = 2
"""A batch of launches becomes a graph when it comes for the third time."""


@dataclass(frozen=True)
class Measured:
    trial: Trial
    kernels: tuple[BuiltKernel, ...] = ()
    times: Mapping[str, float] = field(default_factory=dict)
    """The shortest time of each kernel that ran. It is empty unless the results were right."""

    @property
    def seconds(self) -> float:
        return sum(self.times.values()) if self.times else float("inf")


@dataclass(frozen=True)
class _Run:
    outcome: object
    times: dict[str, float]
    launches: int
    fallbacks: set[str]


class Trials:
    """The budget starts once numba and the default have run, as there can be no search without them."""

    def __init__(
        self, bench: Workbench, budget: float, tolerance: float | None, on_trial: Callable[[Trial], object] | None
    ) -> None:
        self.bench, self._on_trial = bench, on_trial
        self.measured: dict[str, Measured] = {}
        self._by_kernels: dict[tuple[BuiltKernel, ...], Measured] = {}
        self._run_seconds = 0.0
        self._preferred = ""
        if not bench.resolved():
            causes = (*bench.refusals(), *bench.original.rejections)
            why = next((f"line {each.line}: {each.reason}" for each in causes), "it has no loop over arrays")
            raise OffloadError(f"`{bench.original.name}` has no kernel to tune: {why}.")
        self._refusals = bench.refusals()
        self._expected = self._numbas_outcome()
        with bench.observing() as self.sizes:
            self._first = self._run()
        self._tolerance = self._own_tolerance() if tolerance is None else tolerance
        self.default = self.measure({})
        self._deadline = time.monotonic() + budget

    def _numbas_outcome(self) -> object:
        """Under `parallel=True`, plain numba would draw other random numbers than the function's own fallback."""
        if keywords_of((bench := self.bench).function).get("parallel"):
            with bench.without_kernels():
                return self._outcome_of(bench.function)
        return self._outcome_of(without_polyacc(bench.function, bench.original.function))

    def _outcome_of(self, function: Callable[..., object]) -> object:
        """Each call draws the same random numbers, and leaves them to be drawn again."""
        (args, kwargs), restorers = clone((self.bench.args, self.bench.kwargs)), snapshot_of_random()
        try:
            return function(*args, **kwargs), args, kwargs
        finally:
            for restore in restorers:
                restore()

    def _own_tolerance(self) -> float:
        """Where the default has numba's bits under `exact`, so must the others. A badly conditioned sum gets more."""
        options, found = self.bench.original.options, deviation(self._first.outcome, self._expected)
        dtypes = {leaf.dtype for leaf in leaves(self._expected) if isinstance(leaf, np.ndarray | np.generic)}
        usual = _TOLERANCES["math" if options.math else precision(dtypes)]
        return 0.0 if options.exact and not found else min(max(usual, 4 * found), _MOST_SLACK * usual)

    @property
    def seconds_left(self) -> float:
        """Not counting the time that the final comparison will need."""
        final = (FINALISTS + 1) * _LEAST_ROUNDS * self._run_seconds
        return self._deadline - time.monotonic() - final

    def _run(self, per_kernel: bool = True) -> _Run:
        started, function = time.monotonic(), self.bench.function
        before = Counter(function.stats.fallbacks)
        with profile(per_kernel=per_kernel) as timed:
            outcome = self._outcome_of(function)
        times: dict[str, float] = {}
        rows = [row for row in timed.rows if row.kind != "copy" and row.file == self.bench.original.filename]
        for row in rows:
            times[row.name] = times.get(row.name, 0) + row.seconds
        spent = time.monotonic() - started
        self._run_seconds = min(self._run_seconds or spent, spent)
        fallbacks = set(Counter(function.stats.fallbacks) - before)
        return _Run(outcome, times, sum(row.calls for row in rows), fallbacks)

    def kernels_with(self, config: Mapping[str, Any]) -> tuple[BuiltKernel, ...]:
        self.bench.use(config)
        return self.bench.resolved()

    def measure(self, config: Mapping[str, Any]) -> Measured:
        variant = self.bench.variant(config)
        if variant.name not in self.measured:
            found = self.measured[variant.name] = self._measure(variant)
            if self._on_trial:
                self._on_trial(found.trial)
        return self.measured[variant.name]

    def _measure(self, variant: Variant) -> Measured:
        kernels = self.kernels_with(variant.config)
        if refusal := next((each for each in self.bench.refusals() if each not in self._refusals), None):
            return Measured(Trial(variant, None, "failed", refusal.reason))
        if same := self._by_kernels.get(kernels):
            return replace(same, trial=_duplicate(variant, same.trial.variant))
        found = self._by_kernels[kernels] = self._verified(variant, kernels)
        return found

    def prefer(self, config: Mapping[str, Any]) -> None:
        """Make it the first finalist. If it duplicates another candidate, it is verified and replaces that one."""
        found = self.measure(config)
        self._preferred = found.trial.variant.name
        if found.trial.status == "duplicate" and (other := self._by_kernels[found.kernels]) is not self.default:
            ours, theirs = found.trial.variant, other.trial.variant
            self.bench.use(config)
            self.measured[ours.name] = self._by_kernels[found.kernels] = self._verified(ours, found.kernels)
            self.measured[theirs.name] = replace(other, trial=_duplicate(theirs, ours))

    def _verified(self, variant: Variant, kernels: tuple[BuiltKernel, ...]) -> Measured:
        started = time.monotonic()
        try:
            run = self._run()
        except Exception as error:  # numba has raised nothing on these arguments
            pass_on_interrupt(error)
            return Measured(Trial(variant, None, "incorrect", f"the call raised {error!r}"), kernels)
        if reasons := run.fallbacks - self._first.fallbacks:
            return Measured(Trial(variant, None, "failed", min(reasons)), kernels)
        if (error_size := deviation(run.outcome, self._expected)) > self._tolerance:
            note = f"the results are {error_size:.1e} from numba's, and {self._tolerance:.1e} is allowed"
            return Measured(Trial(variant, None, "incorrect", note), kernels)
        if not run.times:
            return Measured(Trial(variant, None, "failed", self._why_idle()), kernels)
        times = self._least_times(run.times, started)
        return Measured(Trial(variant, sum(times.values()), "passed"), kernels, times)

    def _why_idle(self) -> str:
        if self.bench.original.options.policy.is_automatic and not self._first.fallbacks:
            return 'target="auto" leaves so little work to numba\'s loops'
        return "no kernel runs for these arguments"

    def _least_times(self, times: dict[str, float], started: float) -> dict[str, float]:
        """The first run is cold, so there is a second unless that would take long and change nothing."""
        best = min((each.seconds for each in self.measured.values()), default=float("inf"))
        for runs in range(1, _MOST_RUNS):
            is_enough = runs > 1 or sum(times.values()) > _HOPELESS * best
            if is_enough and time.monotonic() - started > _RUNS_SECONDS:
                break
            again = self._run().times
            times = {name: min(seconds, again.get(name, seconds)) for name, seconds in times.items()}
        return times

    def final(self) -> list[Trial]:
        """The default, and those that beat it when all are timed again in turns, as a whole and with their graphs."""
        passed = [each for each in self.measured.values() if each.trial.status == "passed" and each is not self.default]
        hopeful = [each for each in passed if each.seconds < self.default.seconds]
        hopeful.sort(key=lambda each: (each.trial.variant.name != self._preferred, each.seconds))
        finalists = [each.trial for each in (self.default, *hopeful[:FINALISTS])]
        if len(finalists) == 1:
            return finalists
        usual, *others = times = self._rounds([each.variant for each in finalists])
        default, *timed = (
            replace(t, seconds=min(own), note=t.note or _FINAL) for t, own in zip(finalists, times, strict=True)
        )
        for trial in (default, *timed):
            self.measured[trial.variant.name] = replace(self.measured[trial.variant.name], trial=trial)
        is_sound = default.status == "passed"
        return [default, *(t for t, own in zip(timed, others, strict=True) if not is_sound or _beats(own, usual))]

    def _rounds(self, variants: Sequence[Variant]) -> list[list[float]]:
        def run(variant: Variant) -> float:
            self.bench.use(variant.config)
            whole = self._run(per_kernel=False)
            return float("inf") if whole.fallbacks - self._first.fallbacks else sum(whole.times.values())

        if self.bench.kind.is_gpu and self._first.launches > len(self.default.kernels):
            for variant in [*variants] * _WARM_UPS:
                run(variant)
        times: list[list[float]] = [[] for _ in variants]
        started = time.monotonic()
        for number in range(_MOST_ROUNDS):
            if number >= _LEAST_ROUNDS and time.monotonic() - started > _ROUNDS_SECONDS:
                break
            for k in range(number, number + len(variants)):  # each goes first in turn
                times[k % len(variants)].append(run(variants[k % len(variants)]))
        return times


def _duplicate(variant: Variant, of: Variant) -> Trial:
    return Trial(variant, None, "duplicate", f"the same kernels as {of.name}")


def _beats(own: Sequence[float], usual: Sequence[float]) -> bool:
    wins = sum(ours * MARGIN < theirs for ours, theirs in zip(own, usual, strict=True))
    return wins >= 3 / 4 * len(own) and min(own) * MARGIN < min(usual)
