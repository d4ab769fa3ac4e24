"""The function that the decorator returns."""

from __future__ import annotations

import inspect
import os
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numba
from numba.core import types

from ..abi.binary import Binary
from ..abi.target import TargetKind, TargetPolicy
from ..errors import OffloadError
from ..runtime.device import Fault
from ..runtime.program import Program
from ..schedules.replay import check_target
from ..schedules.script import Script
from ..scop.printing import format_scop
from . import hooks
from .call.arguments import snapshot
from .call.handover import is_offered
from .call.placement import Placed
from .call.specialization import Specialization
from .call.timeline import printed_afterwards
from .call.variants import COMPILING
from .calling import Dispatcher
from .frontend.scheduling import UNCHOSEN, Saved, Schedule, chosen_region, replayed, script_of, signature_of
from .options import Options
from .report.dry_run import DryRun, dry_run
from .report.explain import Report, make_report
from .timings import Timings

if TYPE_CHECKING:
    from .report.tuning import Tuning


@dataclass(frozen=True)
class Stats:
    calls: Mapping[str, int]
    """Calls by where they ran: `cuda`, `emulate`, `cpu`, or `numba` if nothing was offloaded."""
    fallbacks: Mapping[str, int]
    """How often a loop was left to numba, by cause."""
    cache_path: str | None = field(default=None, compare=False)
    cache_hits: Mapping[Any, int] = field(default_factory=Counter, compare=False)
    """As in numba: the signatures that were loaded from the cache."""
    cache_misses: Mapping[Any, int] = field(default_factory=Counter, compare=False)
    """Those that were compiled."""


class Function(Dispatcher):
    """What `polyacc.jit` returns. It is called like the function itself."""

    @property
    def stats(self) -> Stats:
        counts = list(self._state.stats)
        return Stats(
            sum((each.calls() for each in counts), Counter()),
            sum((each.fallbacks() for each in counts), Counter()),
            **super().stats._asdict(),
        )

    @printed_afterwards()
    def explain(self, *args: Any, **kwargs: Any) -> Report:
        """What a call with these arguments would do with each loop, and why. The function is not run."""
        with (placed := Placed(self, args, kwargs)).current():
            compiled, regions = self._dry_run(args, kwargs)
            arguments = self._compiled_for(args, kwargs)[1]
            return make_report(compiled, arguments, regions, in_place=bool(placed.route and compiled.record.asks))

    @printed_afterwards()
    def timings(self, *args: Any, **kwargs: Any) -> Timings:
        """Where the compilation for these arguments went, with all that a call needs. The function is not run."""
        with Placed(self, args, kwargs).current():
            compiled, regions = self._dry_run(args, kwargs)
            with suppress(Fault):  # without a GPU, there is only the driver's share to leave out
                if compiled.options.policy.requires_gpu:
                    compiled.open_gpu()
            for program in (region.program for region in regions if region.runs_kernels):
                with suppress(Fault):
                    if isinstance(program, Program) and program.binary.target.kind.is_gpu and compiled.state.gpu():
                        compiled.load_on_gpu(program)
        return compiled.timeline.report()

    def tune(self, *args: Any, budget: float = 30.0, **kwargs: Any) -> Tuning:
        """Search for about `budget` seconds for the fastest settings, which later calls with these sizes then use.

        The function runs many times, on copies of the arguments.
        """
        with (placed := Placed(self, args, kwargs)).current():
            on_gpu = placed.route and self._state.runs_in_place and self._options.policy.is_automatic
            subject = self._with(target="cuda") if on_gpu else self
            tuning = hooks.search(subject, *placed.foreign.for_questions(with_values=True), budget=budget)
        for result in list(self.overloads.values()) if on_gpu else ():
            result.metadata["polyacc"].choices.reload()
        return tuning

    def schedule(self, *args: Any, region: int | None = None, **kwargs: Any) -> Schedule:
        """The loops as they are written, for arguments of these types. Its methods are the steps that change them."""
        compiled, _ = self._unscheduled._compiled_for(*Placed(self, args, kwargs).foreign.for_questions())
        signature = next(k for k, each in self._unscheduled.overloads.items() if each.metadata["polyacc"] is compiled)
        regions = [each for each in compiled.regions if each.outline.has_loops]
        chosen = regions[chosen_region(self.__name__, [each.line for each in regions], compiled.rejections, region)]
        return replayed(chosen.variants.scop, self._options.exact, Script((), region), signature)

    def with_schedule(self, schedule: Schedule | Saved) -> Function:
        """A new function with the same options, which runs by a schedule or by a saved one."""
        script, signature = script_of(schedule), signature_of(schedule)
        check_target(script, self._options.policy.kind)
        scheduled = self._with(script=script)
        if self._declared is None and signature and len(signature) == len(inspect.signature(self.py_func).parameters):
            with suppress(numba.TypingError):  # the schedule may come from another function
                scheduled.compile(signature)
        return scheduled

    @cached_property
    def _unscheduled(self) -> Function:
        return self._with(script=UNCHOSEN)

    def _with(self, **changes: Any) -> Function:
        return make_function(self.py_func, replace(self._options, **changes), self._declared)

    def inspect_scop(self, *args: Any, **kwargs: Any) -> str:
        """The polyhedral model of each region: domains, accesses and assumptions."""
        compiled, _ = self._compiled_for(args, kwargs)
        with COMPILING.held:
            regions = [f"# the region at line {r.line}\n{format_scop(r.variants.scop)}" for r in compiled.regions]
        return "\n\n".join([*regions, *(f"# line {each.line}: {each.reason}" for each in compiled.rejections)])

    def inspect_schedule(self, *args: Any, **kwargs: Any) -> str:
        """The schedule of each region, and the loops that it was mapped to."""
        return self._inspect(args, kwargs, self._options.policy.kind, "#", lambda binary: binary.listing)

    def inspect_llvm(self, *args: Any, **kwargs: Any) -> Any:
        """The kernels for these arguments as LLVM IR, before optimisation.

        With a signature or with nothing, it is numba's method, and gives the host code.
        """
        given = [*args, *kwargs.values()]
        if len(given) <= 1 and set(kwargs) <= {"signature"} and all(map(self._is_signature, given)):
            return super().inspect_llvm(*given)
        return self._inspect(args, kwargs, self._options.policy.kind, ";", lambda binary: binary.llvm)

    def _is_signature(self, value: object) -> bool:
        """numba takes None for all of them. It is an argument if the function has been compiled for None alone."""
        if value is None:
            return (types.none,) not in self.overloads
        return isinstance(value, tuple) and all(isinstance(item, types.Type) for item in value)

    def inspect_ptx(self, *args: Any, **kwargs: Any) -> str:
        """The kernels as PTX, for this machine's GPU or else for sm_90."""
        return self._inspect(args, kwargs, TargetKind.CUDA, "//", lambda binary: binary.ptx)

    @printed_afterwards()
    def _inspect(self, args: Any, kwargs: Any, kind: TargetKind, comment: str, text: Callable[[Binary], str]) -> str:
        with Placed(self, args, kwargs).current():
            compiled, regions = self._dry_run(args, kwargs, TargetPolicy(kind))
            results = [region.program for region in regions]
        return "\n".join(
            text(each.binary)
            if isinstance(each, Program)
            else f"{comment} line {each.line} is not offloaded: {each.reason}"
            for each in (*results, *compiled.rejections)
        )

    def _dry_run(
        self, args: Any, kwargs: Any, policy: TargetPolicy | None = None
    ) -> tuple[Specialization, list[DryRun]]:
        compiled, arguments = self._compiled_for(args, kwargs)
        in_place = compiled.record.asks and Placed(self, args, kwargs).route
        policy = TargetPolicy.CUDA if in_place else policy or self._options.policy
        return compiled, list(dry_run(compiled, arguments, policy))

    def __copy__(self) -> Function:
        """As with any function, a copy is the function itself."""
        return self

    def __deepcopy__(self, memo: object) -> Function:
        return self


class DumpingFunction(Function):
    """Sends every call through Python, for `POLYACC_DUMP` and `--verify`, even if its signature is compiled already."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._dump(args, kwargs)
        return hooks.verify(self, super().__call__, args, kwargs) if hooks.verify else super().__call__(*args, **kwargs)


class StrictFunction(DumpingFunction):
    @printed_afterwards()
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A call may fail to offload after it has changed its arguments, so they are saved first."""
        if is_offered(self._state):
            return super().__call__(*args, **kwargs)
        if (result := self._call_fallback(args, kwargs)) is not NotImplemented:
            return result
        compiled, arguments = self._compiled_for(args, kwargs)
        restorers = [] if compiled.outline.decides_early else list(snapshot(tuple(arguments)))
        try:
            return super().__call__(*args, **kwargs)
        except OffloadError:
            for restore in restorers:
                restore()
            raise


def class_for(strict: bool) -> type[Function]:
    is_watched = hooks.verify or os.environ.get("POLYACC_DUMP")
    return StrictFunction if strict else DumpingFunction if is_watched else Function


def make_function(python: Callable[..., Any], options: Options, signatures: list[Any] | None) -> Function:
    function = class_for(options.strict)(python, options)
    if signatures is not None:
        function._declare(signatures)
    return function
