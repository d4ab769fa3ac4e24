"""One compiled signature at run time: where each region runs, and what happens when it cannot."""

from __future__ import annotations

import threading
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import numba
from numba.core.runtime import _nrt_python
from numba.np.ufunc import parallel

from ..binary import DONE, NO_MEMORY, TRAPPED, Target
from ..errors import BugWarning, DeviceError, OffloadError, OffloadWarning
from ..runtime import cuda
from ..runtime.device import Fault
from ..runtime.emulator import Emulator
from ..runtime.program import Answers, Program, Words, words_at
from ..runtime.session import Session, Trapped
from ..runtime.threads import Pool
from ..scop.expr import FLOATS, Expr, const
from ..scop.interface import Assumption
from ..scop.rejection import Rejection
from . import glue
from .finder import Found
from .lowering.scalars import Code
from .options import Options
from .variants import Inputs, Variants

WORTH_A_GPU = 4e6
"""Array accesses in one run of a region, from which `target="auto"` uses the GPU."""

_TRAP = "the data makes numba raise an exception, or a subscript is out of bounds"


def _thread_count() -> int:
    """`numba.get_num_threads` would start numba's own pool, which nothing has asked for."""
    return int(numba.get_num_threads() if parallel._is_initialized else numba.config.NUMBA_NUM_THREADS)


_POOL = Pool(_thread_count)


class _Owner:
    def __init__(self, address: int) -> None:
        self._meminfo = _nrt_python._MemInfo(address)
        self._meminfo.acquire()

    @property
    def abandoned(self) -> bool:
        return bool(self._meminfo.refcount == 1)


@dataclass(eq=False)
class Region:
    found: Found
    variants: Variants
    resident: bool
    """Whether its arrays may stay on the device after it."""
    slot: glue.Slot = field(default_factory=glue.Slot)
    refusal: Rejection | None = None
    """Why it is skipped in every call."""


class Compiled:
    def __init__(self, name: str, filename: str, line: int, options: Options, warned: set[str], code: Code) -> None:
        self.name, self.filename, self.line, self.options, self.code = name, filename, line, options, code
        self.regions: list[Region] = []
        self.rejections: list[Rejection] = []
        self.changes_arrays_itself = True
        """False if it has one region, runs it at most once, and writes to no array before that."""
        self.record = glue.Record(
            self._event, options.target == "cuda" or options.strict, options.target == "cuda" or options.strict
        )
        self._warned = warned
        self._fallbacks: Counter[str] = Counter()
        self._sessions: dict[int, Session] = {}
        self._latest = threading.local()

    def adopt(self, regions: Sequence[Found], rejections: Sequence[Rejection], resident: set[int]) -> None:
        self.rejections = sorted(rejections, key=lambda rejection: rejection.line)
        for found in regions:
            previous = self.regions[-1].variants if self.regions else None
            region = Region(
                found,
                Variants(found.lowered.source, found.scop, self.options.exact, previous),
                found.piece.entry in resident,
            )
            region.slot.callback = partial(self._run, region)
            region.slot.skip = glue.NEVER if found.has_loops else glue.UNLESS_DEFERRING
            self.regions.append(region)
        for rejection in rejections:
            self._report_bug(rejection)

    def target(self, kind: str) -> Target:
        device = cuda.usable_device() if kind == "cuda" else None
        return Target(kind, self.options.exact, device.architecture if device else 90)

    def choose_kind(self, region: Region, inputs: Inputs) -> str:
        return "cuda" if cuda.usable_device() and region.variants.work(inputs) >= WORTH_A_GPU else "cpu"

    def calls(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for where, count in enumerate(self.record.calls):
            counts[next((kind for kind, bit in glue.WHERE.items() if where & bit), "numba")] += count
        return +counts

    def fallbacks(self) -> Counter[str]:
        counts = self._fallbacks.copy()
        for rejection in self.rejections:
            counts[rejection.reason] += sum(self.record.calls)
        for region in self.regions:
            if region.refusal:
                counts[region.refusal.reason] += region.slot.skipped
        return +counts

    def _warn(self, category: type[Warning], message: str, line: int, once_per: str) -> None:
        if once_per not in self._warned:
            self._warned.add(once_per)
            warnings.warn_explicit(message, category, self.filename, line)

    def _report_bug(self, rejection: Rejection) -> None:
        if rejection.bug:
            message = f"`{self.name}`: the loop runs as numba's own because of a bug in polyacc:\n{rejection.bug}"
            self._warn(BugWarning, message, rejection.line, rejection.reason)

    def _event(self, address: int, event: int, _: int) -> int:
        call = glue.Call.from_address(address)
        if event == glue.ENTER:
            self._enter()
        elif call.open:
            fault = self._close(call, address, commit=True)
            if fault and event == glue.LEAVE:
                raise DeviceError(f"`{self.name}` raised an exception, and its results were then lost: {fault}")
            if fault:
                self._note_fault(fault, self.line)
            return fault is None
        else:
            self._offloaded_nothing()
        return 0

    def _enter(self) -> None:
        if self.options.target == "cuda":
            try:
                cuda.open_device()
            except Fault as fault:
                raise DeviceError(
                    f'`{self.name}` has target="cuda", but there is no usable GPU: {fault}. '
                    'target="cpu" runs on the processor, target="emulate" runs the GPU kernels on it, '
                    'and target="auto" chooses by itself.'
                ) from None
        self._latest.rejection = None
        self.record.wants_entry = self.options.strict
        if self.options.strict and all(region.refusal for region in self.regions):
            self._offloaded_nothing()

    def _offloaded_nothing(self) -> None:
        candidates = (
            getattr(self._latest, "rejection", None),
            *(region.refusal for region in self.regions),
            *self.rejections,
        )
        why = next(filter(None, candidates), None)
        if not why and self.regions:
            return  # the call never reached a loop
        if why and why.reason in self._warned and not self.options.strict:
            return
        line = why.line if why else self.line
        message = f"`{self.name}` offloaded nothing: " + (
            f"line {line}: {why.reason}." if why else "it has no loop over arrays."
        )
        if self.options.strict:
            raise OffloadError(message)
        self.record.wants_idle = False
        self._warn(
            OffloadWarning, f"{message} It ran as numba's own loops; `{self.name}.explain(...)` says more.", line, ""
        )

    def _run(self, region: Region, address: int, frame: int, tried: int) -> int:
        call = glue.Call.from_address(address)
        words = words_at(frame, region.variants.source.interface.words)
        try:
            if tried in (TRAPPED, NO_MEMORY):
                return self._decline(region, call, address, self._cpu_failure(region, tried))
            return self._dispatch(region, call, address, words)
        except BaseException:
            self._close(call, address, commit=False)
            raise

    def _dispatch(self, region: Region, call: glue.Call, address: int, frame: Words) -> int:
        interface, answers = region.variants.source.interface, {}

        def broken(program: Program) -> Sequence[Assumption]:
            answers[program] = program.probe(frame.ctypes.data)
            return answers[program].broken

        @cache
        def values() -> dict[Expr, Expr]:
            known = zip(interface.inputs, frame.tolist(), strict=False)
            return {name: const(word, name.type) for name, word in known if name.type not in FLOATS}

        inputs, kind = Inputs(values, broken), self.options.target
        if kind == "auto":
            kind = "cuda" if call.open else self.choose_kind(region, inputs)
        if not region.found.has_loops and kind == "cpu":
            return self._decline(region, call, address, None)
        if kind == "cuda" and not cuda.usable_device():
            return self._survive(region, call, address, Fault(str(cuda.open_device().lost)))
        program = region.variants.choose(target := self.target(kind), inputs)
        if isinstance(program, Rejection):
            self._report_bug(program)
            if region.variants.refuses_all(target) and (self.options.target != "auto" or not cuda.usable_device()):
                region.refusal, region.slot.skip = program, glue.ALWAYS
            return self._decline(region, call, address, program)
        if kind == "cpu":
            return self._run_on_cpu(region, call, address, program, frame)
        return self._run_on_device(region, call, address, program, frame, answers[program])

    def _run_on_cpu(self, region: Region, call: glue.Call, address: int, program: Program, frame: Words) -> int:
        slot, rival = region.slot, self.options.target == "auto" and cuda.usable_device()
        _POOL.worker_code = _POOL.worker_code or program.code.address("pool.work")
        slot.pool, slot.most_work = _POOL.address, WORTH_A_GPU if rival else float("inf")
        slot.run = slot.run or program.code.address("run")
        call.deferring = False
        if (status := program.run(frame.ctypes.data, _POOL.address, float("inf"))) != DONE:
            return self._decline(region, call, address, self._cpu_failure(region, status))
        call.where |= glue.WHERE["cpu"]
        return glue.RAN

    def _cpu_failure(self, region: Region, status: int) -> Rejection:
        return Rejection(
            region.variants.source.line, _TRAP if status == TRAPPED else "there is no memory for temporaries"
        )

    def _run_on_device(
        self, region: Region, call: glue.Call, address: int, program: Program, frame: Words, answers: Answers
    ) -> int:
        kind, earlier = program.binary.target.kind, bool(call.open)
        if earlier and not self._sessions[address].can_run(program, frame):
            if fault := self._close(call, address, commit=True):
                self._note_fault(fault, region.variants.source.line)
                return glue.REPLAY
            earlier = False
        if not earlier:
            self._sessions[address] = Session(
                cuda.open_device() if kind == "cuda" else Emulator(), _Owner if call.deferring else None
            )
            call.open = True
        try:
            self._sessions[address].run(program, frame, answers)
        except Trapped:
            self._close(call, address, commit=False)
            return glue.REPLAY if earlier else self._decline(region, call, address, self._cpu_failure(region, TRAPPED))
        except (Fault, MemoryError) as error:
            return self._survive(region, call, address, error, earlier)
        if not call.deferring and (fault := self._close(call, address, commit=True)):
            return self._survive(region, call, address, fault)
        call.where |= glue.WHERE[kind]
        return glue.RAN

    def _close(self, call: glue.Call, address: int, commit: bool) -> Exception | None:
        """End the session, if there is one. Returns what kept its results from reaching the host."""
        call.open = call.deferring = False
        if not (session := self._sessions.pop(address, None)):
            return None
        try:
            if commit:
                session.commit()
        except (Fault, MemoryError) as error:
            return error
        finally:
            session.close()
        return None

    def _survive(
        self, region: Region, call: glue.Call, address: int, fault: Exception, earlier: bool | None = None
    ) -> int:
        """The host's arrays are as they were when the session began, so the work since then can be done again."""
        earlier = bool(call.open) if earlier is None else earlier
        self._close(call, address, commit=False)
        self._note_fault(fault, region.variants.source.line)
        if earlier:
            return glue.REPLAY
        self._refuse_if_strict(call)
        return glue.DECLINED

    def _note_fault(self, fault: Exception, line: int) -> None:
        cause = f"the GPU failed: {str(fault) or 'the host is out of memory'}"
        self._fallbacks[cause] += 1
        self._latest.rejection = Rejection(line, cause)
        if not self.options.strict:
            self._warn(
                OffloadWarning, f"`{self.name}` goes on without the GPU and has lost nothing, but {cause}.", line, cause
            )

    def _decline(self, region: Region, call: glue.Call, address: int, why: Rejection | None) -> int:
        if fault := self._close(call, address, commit=True):
            self._note_fault(fault, region.variants.source.line)
            return glue.REPLAY
        if why:
            self._fallbacks[why.reason] += 1
            self._latest.rejection = why
            self._refuse_if_strict(call)
        return glue.DECLINED

    def _refuse_if_strict(self, call: glue.Call) -> None:
        """With only one region to run there is nothing to wait for, and nothing to undo yet."""
        if self.options.strict and not call.where and not self.changes_arrays_itself:
            self._offloaded_nothing()
