"""One problem, through each provider: verified, timed and set against the roofline."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import polyacc

from ..errors import pass_on_interrupt
from ..measurement.stopwatch import Spread
from ..measurement.verification import Tolerance, Values, precision, usual_epsilon
from ..measurement.workspace import Workspace
from ..tuning import Trial, Tuning, Variant
from ..tuning.devices import describe
from ..usage import UsageError
from .job import Job, Search
from .operations.base import Work
from .providers import Candidate, Case, Provider, Unavailable
from .results import Disposition, Result, Roof

_TRIALS = {"passed": Disposition.PASSED, "incorrect": Disposition.INCORRECT, "failed": Disposition.FAILED}


def described(error: Exception) -> str:
    pass_on_interrupt(error)
    return str(error) if isinstance(error, UsageError | Unavailable) else f"{type(error).__name__}: {error}"


class Run:
    """An exception ends up in a result, so that other problems and providers go on."""

    def __init__(self, job: Job, number: int, announce: Callable[[str], None]) -> None:
        self._job, self._number, self._announce = job, number, announce
        self._problem = job.problems[number - 1]
        self._expected: dict[str, Values] = {}

    def results(self) -> Iterator[Result]:
        for provider in self._job.providers:
            blank = Result(self._number, self._job.operation.name, self._problem, provider.name, Disposition.NOT_RUN)
            try:
                provider.check(self._job.operation, self._problem)
                yield from self._results(provider, blank)
            except Exception as error:
                yield _after(error, blank)

    def _results(self, provider: Provider, blank: Result) -> Iterator[Result]:
        job = self._job
        if job.mode == "dry_run":
            yield from self._planned(provider, blank)
        elif provider is job.polyacc and job.search:
            yield from self._searched(job.search, blank)
        else:
            for variant in self._variants(provider, self._case):
                named = replace(blank, kernel=variant.name if variant else "")
                try:
                    result = (self._traced if job.mode == "trace" else self._profiled)(provider, variant, named)
                except Exception as error:
                    result = _after(error, named)
                yield result

    def _variants(self, provider: Provider, case: Case | None) -> list[Variant | None]:
        if provider is not self._job.polyacc or not self._job.selection or not case:
            return [None]
        if not (variants := self._job.polyacc.variants(case, self._job.selection)):
            raise Unavailable(Disposition.NOT_SUPPORTED, "None of the selected kernel variants suits this problem.")
        return [*variants]

    def _planned(self, provider: Provider, blank: Result) -> Iterator[Result]:
        case, outlines = self._job.sketch(self._problem), self._job.operation.outlines(self._problem)
        if outlines is None:
            blank = replace(blank, notes=("A dry run does not call the maker, so it has no counts or variants.",))
        elif reason := self._job.shortage(outlines):
            blank = replace(blank, notes=(f"It is too large to run: {reason}.",))
        work = self._job.polyacc.work(case) if case else Work()
        for variant in self._variants(provider, case):
            yield replace(blank, work=work, kernel=variant.name if variant else "")

    def _traced(self, provider: Provider, variant: Variant | None, blank: Result) -> Result:
        if provider is self._job.polyacc:
            self._job.polyacc.function(self._case, variant)(*self._case.arguments)
        else:
            provider.candidate(self._case).call()
        return replace(blank, disposition=Disposition.NOT_VERIFIED)

    def _profiled(self, provider: Provider, variant: Variant | None, blank: Result) -> Result:
        """The first call and the last are verified, as later calls may replay what the first one recorded."""
        job, workspace = self._job, self._workspace
        self._announce(f"compiling {blank.kernel or provider.name}")
        workspace.reset()
        blank = replace(blank, work=self._work)
        candidate = job.polyacc.candidate(self._case, variant) if variant else provider.candidate(self._case)
        blank = replace(blank, kernel=candidate.kernel, compile_seconds=candidate.compile_seconds)
        disposition, notes = Disposition.NOT_VERIFIED, list[str]()
        if job.verifiers:
            self._announce(f"verifying {blank.kernel or provider.name}")
            disposition, notes = self._verdict(provider, candidate, self._results_of(candidate))
        self._announce(f"timing {blank.kernel or provider.name}")
        samples = job.repeats.samples(candidate.call, workspace)
        if disposition is Disposition.PASSED:
            disposition, notes = self._verdict(provider, candidate, workspace.results(samples[-1].returned))
        elif disposition is Disposition.NOT_VERIFIED and job.save_workspace == "always":
            notes = [*notes, self._save(provider, candidate, workspace.results(samples[-1].returned))]
        copies = [sample.copies for sample in samples if sample.copies is not None]
        return replace(
            blank,
            disposition=disposition,
            notes=(*notes, *candidate.notes()),
            place=samples[-1].place,
            runtime=Spread.of([sample.runtime for sample in samples]),
            copies=Spread.of(copies) if copies else None,
            whole=Spread.of([sample.whole for sample in samples]),
            roof=self._roof(samples[-1].place),
        )

    def _verdict(self, provider: Provider, candidate: Candidate, actual: Values) -> tuple[Disposition, list[str]]:
        disposition, notes = Disposition.NOT_VERIFIED, []
        for verifier in self._job.verifiers:
            try:
                if verifier is provider:
                    self._expected.setdefault(verifier.name, actual)
                expected = self._reference(verifier)
            except Unavailable as reason:
                notes.append(f"Not verified against {verifier.name}. {reason}")
                continue
            if mismatch := self._tolerance.mismatch(actual, expected):
                disposition = Disposition.INCORRECT
                notes.insert(0, f"Against {verifier.name}, {mismatch}.")
            elif disposition is Disposition.NOT_VERIFIED:
                disposition = Disposition.PASSED
        when = {Disposition.INCORRECT: ("incorrect", "always"), Disposition.PASSED: ("always",)}.get(disposition, ())
        if self._job.save_workspace in when:
            notes.append(self._save(provider, candidate, actual))
        return disposition, notes

    def _reference(self, verifier: Provider) -> Values:
        if verifier.name not in self._expected:
            verifier.check(self._job.operation, self._problem)
            is_slow = verifier.name == "numba" and self._job.operation.library(self._problem)
            advice = " (--verification-providers=numpy is faster)" if is_slow else ""
            self._announce(f"the reference, with {verifier.name}{advice}")
            try:
                self._expected[verifier.name] = self._results_of(verifier.candidate(self._case))
            except Exception as error:
                raise UsageError(f"The reference, {verifier.name}, failed with {described(error)}") from error
        return self._expected[verifier.name]

    def _results_of(self, candidate: Candidate) -> Values:
        self._workspace.reset()
        return self._workspace.results(candidate.call().returned)

    def _save(self, provider: Provider, candidate: Candidate, actual: Values) -> str:
        stem = f"{self._job.operation.name}-{self._number}-{candidate.kernel or provider.name}"
        path = Path(re.sub(r"[^\w-]+", "_", stem) + ".npz")
        references = {f"expected{number or ''}": each for number, each in enumerate(self._expected.values())}
        try:
            self._workspace.save(path, {"actual": actual, **references})
        except OSError as error:
            return f"The workspace could not be saved in {path}: {error.strerror}."
        return f"The workspace is saved in {path}."

    def _searched(self, search: Search, blank: Result) -> Iterator[Result]:
        """The other trials keep the search's times, and the winner is profiled like any variant."""
        job = self._job
        self._variants(job.polyacc, self._case)
        self._workspace.reset()
        self._announce("searching")
        try:
            tuning = job.polyacc.search(
                self._case,
                job.selection,
                search.budget,
                self._tolerance.epsilon,
                lambda trial: self._announce(f"searching, last tried {trial.variant.name}"),
            )
        except polyacc.OffloadError as error:
            raise Unavailable(Disposition.NOT_SUPPORTED, f"There is nothing to search: {error}") from None
        best = replace(self._profiled(job.polyacc, tuning.best.variant, blank), compile_seconds=None)
        others = [trial for trial in tuning.trials if trial.variant != tuning.best.variant and trial.status in _TRIALS]
        yield from (_of_trial(each, best) for each in others if search.reports_all or each.status == "incorrect")
        yield replace(best, notes=(*best.notes, _finding(tuning, len(others) + 1)))

    def _roof(self, place: str) -> Roof | None:
        flops, traffic = self._work
        if place == "emulate" or flops is None or traffic is None:
            return None
        with suppress(polyacc.DeviceError):
            device = describe("cuda" if place == "cuda" else "cpu")
            bandwidth = device.bandwidth_for(traffic // 2)  # An element may count twice: as read and as written.
            unit = self._job.operation.tensor_unit(self._problem) or self._job.polyacc.math
            if bandwidth and (peak := device.peak(precision(self._workspace.dtypes), unit)):
                return Roof(device.name, bandwidth, peak, is_measured=place != "cuda")
        return None

    @cached_property
    def _case(self) -> Case:
        self._announce("making the inputs")
        return self._job.case(self._problem)

    @cached_property
    def _workspace(self) -> Workspace:
        return Workspace(self._case.function, self._case.arguments)

    @cached_property
    def _work(self) -> Work:
        return self._job.polyacc.work(self._case)

    @cached_property
    def _tolerance(self) -> Tolerance:
        job = self._job
        usual = max(usual_epsilon(self._workspace.dtypes, job.polyacc.math), job.operation.epsilon or 0)
        return Tolerance(usual if job.epsilon is None else job.epsilon, job.floor)


def _after(error: Exception, blank: Result) -> Result:
    disposition = error.disposition if isinstance(error, Unavailable) else Disposition.FAILED
    return replace(blank, disposition=disposition, notes=(described(error),))


def _finding(tuning: Tuning, count: int) -> str:
    if tuning.best.status != "passed":
        return f"Nothing was tuned: {tuning.best.note}."
    winner = "The default" if tuning.best is tuning.default else f"{tuning.gain:.2f} times as fast as the default, it"
    verdict = f"{winner} is the best of {count} variants." if count > 1 else "Only the default was tried."
    return f"{verdict} The choice is saved in {tuning.file}." if tuning.file else verdict


def _of_trial(trial: Trial, best: Result) -> Result:
    return replace(
        best,
        kernel=trial.variant.name,
        disposition=_TRIALS[trial.status],
        notes=(trial.note,) if trial.note else (),
        runtime=Spread.of([trial.seconds]) if trial.seconds else None,
        copies=None,
        whole=None,
    )
