"""Tell the user what became of the calls of one signature: the counts, the warnings and the errors of `strict`."""

from __future__ import annotations

from collections import Counter

from ...abi.table import Table
from ...errors import BugWarning, OffloadError, OffloadWarning
from ...scop.rejection import Rejection
from . import glue
from .coverage import Coverage, coverage
from .specialization import Specialization

_HELD_BACK = "held back"
"""The topic of the one warning that a function gives of work that stays with numba."""
_LEAST_SCALAR_WORK = 1e6
"""Operations, or about a millisecond. A function without arrays that does less is a helper, and does not warn."""


class CallStats:
    def __init__(self, compiled: Specialization) -> None:
        self._compiled = compiled
        self._strict = compiled.options.strict
        self._warned, self._warn = compiled.state.warned, compiled.state.warn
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
        counts = Counter[str]()
        for why, count in list(self._compiled.setbacks.items()):
            counts[why.reason] += count
        for rejection in self._compiled.rejections:
            counts[rejection.reason] += sum(self._compiled.record.calls)
        for region in self._compiled.regions:
            if region.refusal:
                counts[region.refusal.reason] += region.slot.skipped
        return +counts

    def entered(self, call: glue.Call) -> None:
        if self._strict and all(region.refusal for region in self._compiled.regions):
            self.offloaded_nothing(call)
        self._check_share(call)

    def faulted(self, call: glue.Call, fault: Exception, line: int) -> None:
        why = Rejection(line, f"the GPU failed: {str(fault) or 'the host is out of memory'}")
        self._warn(OffloadWarning, why.reason, line, f"{why.reason}. No data is lost: the work is done again.")
        self.count(call, why)

    def count(self, call: glue.Call, why: Rejection) -> None:
        why = self._compiled.outline.wording.rejection(why)
        self._compiled.setbacks[why] += 1
        if is_new := why not in self._causes:
            self._causes.append(why)
        call.cause = self._causes.index(why)
        self._warn_of_bug(why)
        if is_new:
            self._check_share(call)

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
        why = next(filter(None, (self._causes[call.cause], *(region.refusal for region in compiled.regions))), None)
        if not why and not compiled.rejections and compiled.regions:
            return  # the call never reached a loop
        if self._strict:
            main = next(iter(coverage(compiled).obstacles), None)
            line, reason = (why.line, why.reason) if why else (main.start, main.reason) if main else (0, "")
            message = f"line {line}: {reason}" if reason else "it has no loop over arrays"
            raise OffloadError(f"`{compiled.name}` offloaded nothing: {message}.")
        if not is_quiet and (not why or why.reason not in self._warned):
            compiled.record.wants_idle = False
            if not (found := coverage(compiled)).helpers:
                self._warn_of_obstacle(found, "nothing was offloaded")

    def _check_share(self, call: glue.Call) -> None:
        """A few kernels do not make up for a hot loop. A call with arguments on a GPU warns of its copies instead."""
        compiled = self._compiled
        if not compiled.options.policy.requires_gpu or not (compiled.rejections or compiled.setbacks):
            return
        has_arguments = call.table and Table.from_address(call.table).owner.has_arguments
        if not has_arguments and 0 < (found := coverage(compiled)).share < 0.5:
            self._warn_of_obstacle(found, f"{found.portion} of its work is offloaded")

    def _warn_of_obstacle(self, found: Coverage, verdict: str) -> None:
        compiled = self._compiled
        if not found.obstacles or not (compiled.outline.has_arrays or found.work > _LEAST_SCALAR_WORK):
            return
        main = found.obstacles[0]
        line, text = (main.start, main.text) if not main.call else (main.call, str(main))
        if main.reason not in self._warned:  # a failure of the GPU, or a bug, has a warning of its own
            self._warn(OffloadWarning, _HELD_BACK, line, f"{verdict}: {text} `{compiled.name}.explain(...)` says more.")

    def _warn_of_bug(self, why: Rejection) -> None:
        if why.bug:
            message = f"the loop runs as numba's own because of a bug in polyacc:\n{why.bug}"
            self._warn(BugWarning, why.reason, why.line, message)
