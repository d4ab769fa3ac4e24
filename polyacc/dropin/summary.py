"""What a run has come to, by function: the data behind the table, the page and the `.json` report."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from types import CodeType
from typing import Any

from ..abi.timers import IN, OUT
from ..jit.call import glue
from ..jit.call.specialization import Specialization
from ..jit.report.obstacles import Coverage, Obstacle, survey_of
from ..measurement.shadowing import Verdict, Verifier
from ..ufuncs.tallies import TALLIES, Tally
from .selection import module_of

VERSION = 1

_LEAST_SHARE = 0.01
"""An obstacle that holds back less of the work than this is no news, unless numba's loops are `_NOTICEABLE`."""
_NOTICEABLE = 0.1
"""Of a function's time."""


@dataclass(frozen=True)
class Entry:
    """One function of the source, with all its signatures and all the closures that were made of it."""

    module: str
    name: str
    code: CodeType
    calls: int
    """Those from Python, and those from compiled code that reached a kernel. Others count as their callers' time."""
    places: Mapping[str, float]
    """The seconds in `numba`, `cpu`, `cuda` or `emulate`, without compilation and without the calls that it made."""
    compile_seconds: float
    bytes_to_device: int
    bytes_to_host: int
    coverage: Coverage
    verdicts: Mapping[str, Verdict]
    """By signature."""

    @property
    def seconds(self) -> float:
        return sum(self.places.values())

    @property
    def differs(self) -> bool:
        return any(each.status == "differs" for each in self.verdicts.values())

    @property
    def main_obstacle(self) -> Obstacle | None:
        """A time loop that launches kernels needs no remedy, so it comes last."""
        main = min(self.coverage.obstacles, key=lambda each: each.launches, default=None)
        is_slowed = self.places.get("numba", 0) >= _NOTICEABLE * self.seconds
        return (
            main if main and self.calls and (is_slowed or (main.share >= _LEAST_SHARE and not main.launches)) else None
        )

    def as_json(self) -> dict[str, Any]:
        numbers = ("calls", "seconds", "places", "compile_seconds", "bytes_to_device", "bytes_to_host")
        return {
            "module": self.module,
            "name": self.name,
            "file": self.code.co_filename,
            "line": self.code.co_firstlineno,
            **{name: getattr(self, name) for name in numbers},
            "obstacles": [
                {name: getattr(each, name) for name in ("file", "line", "subject", "message", "remedy", "share")}
                for each in self.coverage.obstacles
            ],
            "verification": [{"signature": signature, **asdict(each)} for signature, each in self.verdicts.items()],
        }


@dataclass(frozen=True)
class Summary:
    command: Sequence[str]
    status: int
    """The program's own."""
    seconds: float
    verify_seconds: float
    """The part of that which `--verify` has added."""
    entries: Sequence[Entry]
    """The longest first."""
    notes: Sequence[str]

    @property
    def differs(self) -> bool:
        return any(each.differs for each in self.entries)

    def as_json(self) -> str:
        run = {name: getattr(self, name) for name in ("command", "status", "seconds", "verify_seconds", "notes")}
        functions = [each.as_json() for each in self.entries]
        return (
            json.dumps({"format": "polyacc report", "version": VERSION, **run, "functions": functions}, indent=2) + "\n"
        )


def entries(verifier: Verifier | None) -> list[Entry]:
    """Of all that this process has compiled."""
    functions = defaultdict[tuple[str, int, str], tuple[list[Specialization], list[Tally]]](lambda: ([], []))
    for compiled in Specialization.every():
        functions[_identity(compiled.state.function)][0].append(compiled)
    for tally in (each for each in list(TALLIES) if each.calls or each.compile_seconds):
        functions[_identity(tally.function)][1].append(tally)
    found = (_entry(*parts, verifier) for parts in functions.values())
    return sorted(found, key=lambda each: (-each.seconds, -each.compile_seconds, each.module, each.name))


def _identity(function: Any) -> tuple[str, int, str]:
    """The loop nests that are written for a ufunc or a stencil have its own."""
    return function.__code__.co_filename, function.__code__.co_firstlineno, function.__qualname__


def _entry(signatures: Sequence[Specialization], tallies: Sequence[Tally], verifier: Verifier | None) -> Entry:
    function = tallies[0].function if tallies else signatures[0].state.function
    places, verdicts = defaultdict(float, numba=sum(each.seconds for each in tallies)), dict[str, Verdict]()
    for each in signatures:
        for place, account in zip(_places(each), each.record.accounts, strict=True):
            places[place] += account.nanoseconds / 1e9
        verdict, signature = verifier.verdict_on(each) if verifier else None, each.timeline.title
        if verdict and (signature not in verdicts or verdict.status == "differs"):  # closures share their signatures
            verdicts[signature] = verdict
    accounts = [account for each in signatures for account in each.record.accounts]
    coverage = survey_of([each for each in signatures if each.record.accounts[glue.NUMBA].calls] or signatures)
    calls = sum(each.calls for each in (*accounts, *tallies))
    return Entry(
        module_of(function),
        function.__qualname__.replace("<locals>.", ""),
        function.__code__,
        calls,
        {place: seconds for place, seconds in sorted(places.items(), key=lambda item: -item[1]) if seconds},
        sum(each.timeline.nanoseconds / 1e9 for each in signatures) + sum(each.compile_seconds for each in tallies),
        sum(each.counts[IN] for each in accounts),
        sum(each.counts[OUT] for each in accounts),
        _with_refusals(coverage, tallies, calls) if tallies else coverage,
        verdicts,
    )


def _with_refusals(coverage: Coverage, tallies: Sequence[Tally], calls: int) -> Coverage:
    """A ufunc can run as a kernel, apart from the calls that it has refused."""
    file, line, _ = _identity(tallies[0].function)
    refusals = sum((each.refusals for each in tallies), Counter[str]()).most_common()
    refused = (Obstacle(file, line, why, "", "a call of this ufunc", line, count / calls) for why, count in refusals)
    return replace(coverage, obstacles=(*refused, *coverage.obstacles), offloaded=coverage.offloaded | {line})


def _places(compiled: Specialization) -> tuple[str, str, str]:
    """For each of its accounts. The time of an attempt that never ran anything is that of where the work went."""
    _, on_cpu, on_device, on_both = compiled.record.calls
    cpu = "cpu" if on_cpu or on_both else "numba"
    return "numba", cpu, compiled.options.policy.kind.value if on_device or on_both else cpu
