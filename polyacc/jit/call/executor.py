"""What compiled host code asks of Python during a call: to run a region, and to bring its results back.

While a call is `deferring`, no array on the host has changed since the start of its scope (see
`residency`). So whatever goes wrong on a device, the session is discarded and the work is done again:
that of the scope if the session held results of earlier regions, and else just that of the region.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial

from numba.core.runtime import _nrt_python

from ...abi.binary import DONE, NO_MEMORY, TRAPPED
from ...errors import DeviceError
from ...runtime.channels import BorrowingSession
from ...runtime.device import Fault
from ...runtime.emulator import Emulator
from ...runtime.program import ProbeResult, Program, Words, words_at
from ...runtime.session import Session, Trapped
from ...runtime.threads import Pool
from ...scop.expr import FLOATS, Expr, const
from ...scop.interface import Assumption, Interface
from ...scop.rejection import Rejection
from . import glue, placement, turns
from .cores import find_numbas_counter, thread_count
from .costs import KINDS
from .specialization import Region, Specialization
from .stats import CallStats
from .variants import Inputs

_FAULTS = (Fault, MemoryError)
REASONS = {
    TRAPPED: "the data makes numba raise an exception, or a subscript is out of bounds",
    NO_MEMORY: "there is no memory for temporaries",
}


_POOL = Pool(thread_count, find_numbas_counter)


class Owner:
    """A reference to the memory of one of numba's arrays."""

    def __init__(self, address: int) -> None:
        self._meminfo = _nrt_python._MemInfo(address)
        self._meminfo.acquire()

    @property
    def abandoned(self) -> bool:
        return bool(self._meminfo.refcount == 1)


def inputs_in(interface: Interface, frame: Words, answers: dict[Program, ProbeResult]) -> Inputs:
    """The inputs in a frame. Each program that is tried on them leaves its `answers`."""

    def broken(program: Program) -> Sequence[Assumption]:
        answers[program] = program.probe(frame.ctypes.data)
        return answers[program].broken

    @cache
    def values() -> dict[Expr, Expr]:
        known = zip(interface.inputs, frame.tolist(), strict=False)
        return {name: const(word, name.type) for name, word in known if name.type not in FLOATS}

    return Inputs(values, broken)


class Executor:
    """Serves all the calls of one signature, from any thread."""

    def __init__(self, compiled: Specialization, ledger: CallStats) -> None:
        self._compiled, self._ledger, self._target = compiled, ledger, compiled.options.target
        self._sessions: dict[int, Session] = {}
        """By the address of the call."""

    def install(self) -> None:
        record = self._compiled.record
        record.callback = self._on_event
        record.wants_entry = self._target == "cuda" or self._compiled.options.strict
        for region in self._compiled.regions:
            region.slot.callback = partial(self._on_region, region)
            region.slot.skip = glue.NEVER if region.outline.has_loops else glue.UNLESS_DEFERRING
            region.slot.threads, region.slot.where = thread_count(), glue.WHERE["cpu"]

    def _on_event(self, address: int, event: int, _: int) -> int:
        call = glue.Call.from_address(address)
        match event:
            case glue.ENTER:
                self._enter(call)
            case glue.COMMIT:
                return self._end_scope(call)
            case glue.RAISE:
                self._end_scope_by_exception(call)
            case glue.ABANDON:
                self._discard(call)
            case glue.IDLE:
                self._ledger.offloaded_nothing(call)
        return 0

    def _enter(self, call: glue.Call) -> None:
        if self._target == "cuda":
            try:
                self._compiled.open_gpu()
            except Fault as fault:
                raise DeviceError(
                    f'`{self._compiled.name}` has target="cuda", but there is no usable GPU: {fault}. '
                    'target="cpu" runs on the processor, target="emulate" runs the GPU kernels on it, '
                    'and target="auto" chooses by itself.'
                ) from None
        self._compiled.record.wants_entry = self._compiled.options.strict
        self._ledger.entered(call)

    def _end_scope(self, call: glue.Call) -> bool:
        """False if the scope has to be run again."""
        try:
            self._commit(call)
        except _FAULTS as fault:
            self._discard(call)
            self._ledger.faulted(call, fault, self._compiled.line)
            return False
        return True

    def _end_scope_by_exception(self, call: glue.Call) -> None:
        """numba leaves the results of the statements before an exception, but there is no way back to redo them."""
        try:
            self._commit(call)
        except _FAULTS as fault:
            self._discard(call)
            raise DeviceError(
                f"`{self._compiled.name}` raised an exception, and the results that were still on the GPU "
                f"could not be fetched: {fault}. The arrays are as they were before the loop."
            ) from None

    def _on_region(self, region: Region, address: int, frame_address: int, tried: int) -> int:
        """`tried` is what the region's program for the CPU returned, if that failed, and else a position in `KINDS`."""
        call, frame = glue.Call.from_address(address), words_at(frame_address, region.variants.source.interface.words)
        if tried in REASONS:
            return self._decline(call, Rejection(region.line, REASONS[tried]))
        has_earlier_results = call.open
        try:
            if witness := region.witness:
                self._commit(call)
                region.witness = None
                witness(frame)
            return self._run(
                region, call, frame, self._automatic(call, tried) if self._target == "auto" else self._target
            )
        except (Trapped, *_FAULTS) as failure:
            replay = has_earlier_results and call.deferring
            self._discard(call)
            if isinstance(failure, Trapped):
                return glue.REPLAY if replay else self._decline(call, self._trap_in(region))
            self._ledger.faulted(call, failure, region.line)
        if replay:
            return glue.REPLAY
        return self._run(region, call, frame, "cpu") if self._target == "auto" else self._decline(call)

    def _trap_in(self, region: Region) -> Rejection:
        """Why a kernel on the device may have trapped."""
        chip = self._compiled.target("emulate" if self._target == "emulate" else "cuda").chip
        late = ", or a loop ran long enough to near the display's watchdog" if chip.watchdog_seconds else ""
        return Rejection(region.line, REASONS[TRAPPED] + late)

    def _automatic(self, call: glue.Call, tried: int) -> str:
        """Once the arrays are on the GPU, everything goes there."""
        return "cuda" if call.open or (tried == KINDS.index("cuda") and self._compiled.state.gpu()) else "cpu"

    def _run(self, region: Region, call: glue.Call, frame: Words, kind: str) -> int:
        answers: dict[Program, ProbeResult] = {}
        inputs = inputs_in(region.variants.source.interface, frame, answers)
        if kind == "cpu" and not region.outline.has_loops:
            return self._decline(call)
        if kind == "cuda" and (lost := self._compiled.open_gpu().lost):
            raise Fault(lost)
        program = region.variants.choose(target := self._compiled.target(kind), inputs)
        if isinstance(program, Rejection) and kind == "cuda" and self._target == "auto" and not program.bug:
            self._commit(call)
            return self._run(region, call, frame, "cpu")
        if isinstance(program, Rejection):
            if region.variants.refuses_all(target) and not self._has_two_targets():
                region.refusal, region.slot.skip = program, glue.ALWAYS
            return self._decline(call, program)
        if kind == "cpu":
            return self._run_on_cpu(region, call, program, frame)
        if kind == "cuda":
            self._compiled.load_on_gpu(program)
        return self._run_on_device(call, program, frame, answers[program])

    def _has_two_targets(self) -> bool:
        return self._target == "auto" and self._compiled.state.gpu() is not None

    def _run_on_cpu(self, region: Region, call: glue.Call, program: Program, frame: Words) -> int:
        """Also fills the region's slot, so that later calls run the program without coming through Python."""
        slot = region.slot
        _POOL.worker_code = _POOL.worker_code or program.code.address("pool.work")
        slot.pool, slot.threads = _POOL.address, thread_count()
        self._compiled.choices.fill_slot(region, program)
        call.deferring = False
        run = program.run if turns.is_ours() else partial(glue.run_unlocked, program.code.address("run"))
        if (status := run(frame.ctypes.data, _POOL.address)) != DONE:
            return self._decline(call, Rejection(region.line, REASONS[status]))
        call.where |= glue.WHERE["cpu"]
        return glue.RAN

    def _run_on_device(self, call: glue.Call, program: Program, frame: Words, answers: ProbeResult) -> int:
        if call.open and not self._sessions[call.address].admit(program, frame):
            self._commit(call)
        if not call.open:
            call.open = True
            self._sessions[call.address] = self._session(Owner if call.deferring else None)
            self._sessions[call.address].admit(program, frame)
        self._sessions[call.address].run(program, frame, answers)
        if not call.deferring:
            self._commit(call)
        return glue.RAN

    def _session(self, own: type[Owner] | None) -> Session:
        if self._target == "emulate":
            return Session(Emulator(), own)
        stream = placement.THREAD.stream or self._compiled.options.stream
        device = self._compiled.open_gpu()
        return BorrowingSession(device, own, stream.handle) if stream else Session(device, own)

    def _decline(self, call: glue.Call, why: Rejection | None = None) -> int:
        """Leave the region to numba's loops, which need the arrays on the host."""
        self._commit(call)
        if why:
            self._ledger.count(call, why)
        self._ledger.declined(call)
        return glue.DECLINED

    def _commit(self, call: glue.Call) -> None:
        """Bring the results to the host. If that raises, the call is still open and deferring."""
        if call.open:
            self._sessions[call.address].commit()
            call.where |= glue.WHERE["emulate" if self._target == "emulate" else "cuda"]
        self._discard(call)

    def _discard(self, call: glue.Call) -> None:
        if session := self._sessions.get(call.address):
            session.close()
            del self._sessions[call.address]
        call.open = call.deferring = False
