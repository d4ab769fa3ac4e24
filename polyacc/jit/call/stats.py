"""Tell the user what became of the calls of one signature: the counts, the warnings and the errors of `strict`."""

from __future__ import annotations

from collections import Counter

from ...errors import BugWarning, OffloadError, OffloadWarning
from ...scop.rejection import Rejection
from . import glue
from .specialization import Specialization

_NOTHING_OFFLOADED = "nothing offloaded"


class CallStats:
    def __init__(self, compiled: Specialization) -> None:
        self._compiled = compiled
        self._strict = compiled.options.strict
        self._warned, self._warn = compiled.state.warned, compiled.state.warn
        self._fallbacks: Counter[str] = Counter()
        self._causes: list[Rejection | None] = [None]
        """What the number in `Call.cause` stands for."""
        compiled.record.wants_idle = self._strict or compiled.options.policy.requires_gpu
        for rejection in compiled.rejections:
            self._warn_of_bug(rejection)

    def calls(self) -> Counter[str]:
        """A call that ran in several places counts for the device."""
        numba, cpu, *device = self._compiled.record.calls
        return Counter({"numba": numba, "cpu": cpu}) + Counter({self._compiled.options.policy.kind.value: sum(device)})

    def fallbacks(self) -> Counter[str]:
        counts = self._fallbacks.copy()
        for rejection in self._compiled.rejections:
            counts[rejection.reason] += sum(self._compiled.record.calls)
        for region in self._compiled.regions:
            if region.refusal:
                counts[region.refusal.reason] += region.slot.skipped
        return +counts

    def entered(self, call: glue.Call) -> None:
        if self._strict and all(region.refusal for region in self._compiled.regions):
            self.offloaded_nothing(call)

    def faulted(self, call: glue.Call, fault: Exception, line: int) -> None:
        why = Rejection(line, f"the GPU failed: {str(fault) or 'the host is out of memory'}")
        self.count(call, why)
        self._warn(OffloadWarning, why.reason, line, f"{why.reason}. No data is lost: the work is done again.")

    def count(self, call: glue.Call, why: Rejection) -> None:
        self._fallbacks[why.reason] += 1
        if why not in self._causes:
            self._causes.append(why)
        call.cause = self._causes.index(why)
        self._warn_of_bug(why)

    def cause(self, call: glue.Call) -> Rejection | None:
        """Why a region of the call was last left to numba."""
        return self._causes[int(call.cause)]

    def declined(self, call: glue.Call) -> None:
        """numba's loops are about to run a region."""
        if self._strict and self._compiled.outline.decides_early:
            self.offloaded_nothing(call)

    def offloaded_nothing(self, call: glue.Call, is_quiet: bool = False) -> None:
        """A call with arguments on a GPU `is_quiet`: it warns of its copies instead."""
        compiled = self._compiled
        causes = (self._causes[call.cause], *(region.refusal for region in compiled.regions), *compiled.rejections)
        why = next(filter(None, causes), None)
        if not why and compiled.regions:
            return  # the call never reached a loop
        message = f"line {why.line}: {why.reason}." if why else "it has no loop over arrays."
        if self._strict:
            raise OffloadError(f"`{compiled.name}` offloaded nothing: {message}")
        if not is_quiet and (not why or why.reason not in self._warned):
            compiled.record.wants_idle = False
            advice = f"It ran as numba's own loops; `{compiled.name}.explain(...)` says more."
            line = why.line if why else compiled.line
            self._warn(OffloadWarning, _NOTHING_OFFLOADED, line, f"nothing was offloaded: {message} {advice}")

    def _warn_of_bug(self, why: Rejection) -> None:
        if why.bug:
            message = f"the loop runs as numba's own because of a bug in polyacc:\n{why.bug}"
            self._warn(BugWarning, why.reason, why.line, message)
