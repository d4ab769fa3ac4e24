"""What compiled host code asks of Python during a call: to run a region, and to bring arrays to the host.

The call gets its table of buffers when it first uses a device, unless it came with one for its arguments on a GPU.
Whatever goes wrong on the device, the host's arrays are recovered from the table's journal. With arguments on a GPU
there is no journal, and a `Fault` ends the call.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from numba.core.runtime import _nrt_python

from ...abi.binary import BROKEN, DONE, FAILED, NO_MEMORY, TRAPPED
from ...abi.table import OPAQUE, READ, WRITE, Table
from ...abi.target import TargetKind
from ...errors import DeviceError, OffloadWarning
from ...runtime.captures import refusal
from ...runtime.capturing import CapturingTable
from ...runtime.cuda import PER_THREAD_STREAM
from ...runtime.device import Fault, NoRoom
from ...runtime.emulator import EMULATOR
from ...runtime.host_buffers import Extent
from ...runtime.launcher import Trapped
from ...runtime.operands import Reuse, new_arrays, operands
from ...runtime.program import ProbeResult, Program, Words, words_at
from ...runtime.table import EVERYTHING, BufferTable
from ...runtime.threads import Pool
from ...scop.expr import FLOATS, TRUE, Expr, const
from ...scop.interface import Assumption
from ...scop.rejection import OWN_ORDER, Rejection, too_small
from . import glue, turns
from .cores import find_numbas_counter, thread_count
from .generators import Lent, lend
from .handover import THREAD
from .outline import RegionOutline
from .ragged import Unfit, ragged_buffers
from .regions import Region
from .specialization import Specialization
from .stats import CallStats
from .variants import Inputs

_FAULTS = (Fault, MemoryError)
_REASONS = {
    TRAPPED: "the data makes numba raise an exception, or a subscript is out of bounds or outside its row, "
    "or two iterations get one slot",
    NO_MEMORY: "there is no memory for temporaries",
}
_FREE_TRIPS = 2
"""How often a call may fetch an argument from the GPU before regions have to be worth the next time."""
_BYTES_A_STEP = 4
"""Copying them there and back takes about as long as a statement does in numba's loops."""
_Words: Any = ctypes.c_int64 * (1 << 20)
"""Longer than any frame."""
_Enter = cache(ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p))
_POOL = Pool(thread_count, find_numbas_counter)


class _Owner:
    """A reference to the memory of one of numba's arrays. That of a Python object has no size, and may be shared."""

    __slots__ = ("_meminfo", "size", "start")

    def __init__(self, address: int) -> None:
        self._meminfo = _nrt_python._MemInfo(address)
        self._meminfo.acquire()
        self.start, self.size = self._meminfo.data, memoryview(self._meminfo).nbytes

    @property
    def abandoned(self) -> bool:
        return bool(self.size and self._meminfo.refcount == 1)


def _reason(region: Region, status: int) -> str:
    sorts = status == TRAPPED and OWN_ORDER in region.variants.source.notes
    return f"{_REASONS[status]}, or {OWN_ORDER}" if sorts else _REASONS[status]


def _had_room(outline: RegionOutline, frame: Words) -> bool:
    """If not, host code runs the region again."""
    interface = outline.source.interface
    guesses = (each for each in interface.buffers if each.name in outline.needs)
    return all(
        frame[interface.trap_word + 1 + outline.needs[e.name]] <= frame[interface.word[e.shape[0]]] for e in guesses
    )


def _table(call: glue.Call) -> BufferTable | None:
    return Table.from_address(call.table).owner if call.table else None


class Executor:
    """Serves all the calls of one signature, from any thread."""

    def __init__(self, compiled: Specialization) -> None:
        self._compiled, self._stats, options = compiled, CallStats(compiled), compiled.options
        self._is_automatic, self._device_kind = options.policy.is_automatic, options.policy.kind
        compiled.state.stats.append(self._stats)
        compiled.record.on_event, compiled.record.on_ask = self._on_event, self._on_ask
        compiled.record.wants_entry = options.policy.requires_gpu or options.strict
        for region in compiled.regions:
            slot, outline = region.slot, region.outline
            slot.callback = partial(self._on_yield if outline.yields else self._on_region, region)
            slot.skip = not outline.has_loops and not (outline.yields and outline.group)
            slot.place, slot.threads = glue.DEVICE if self._device_kind.has_device else glue.CPU, thread_count()

    def _on_event(self, address: int, event: int, *_: int) -> int:
        table = _table(call := glue.Call.from_address(address))
        if event == glue.ENTER:
            self._enter(call, table)
        elif event == glue.IDLE:
            self._stats.offloaded_nothing(call, is_quiet=bool(table and table.has_arguments))
        elif event == glue.FAULT and table:
            self._survive(call, table.launcher.failure(), self._compiled.line)
        elif event == glue.LEAVE and table and table.has_arguments and not table.native.is_torn:
            table.leave()
        elif table:
            try:
                if event == glue.LEAVE and not table.native.is_torn:
                    table.commit()
            except _FAULTS as fault:
                self._survive(call, fault, self._compiled.line)
            self._close(call)
        return 0

    def _enter(self, call: glue.Call, table: BufferTable | None) -> None:
        compiled, options = self._compiled, self._compiled.options
        if options.policy.requires_gpu:
            compiled.require_gpu()
        compiled.record.wants_entry = options.strict
        self._stats.entered(call)
        if table and not compiled.record.asks:
            table.arguments.cause = compiled.line, self._why_on_host()
            table.to_host(*EVERYTHING, WRITE)
            call.table = None

    def _why_on_host(self) -> str:
        if not self._compiled.state.runs_in_place:
            options = self._compiled.options
            return "it has a schedule for the CPU" if options.script else f'it has target="{options.target}"'
        return next((each.reason for each in self._compiled.rejections if each.bug), "it was compiled without a GPU")

    def _on_ask(self, address: int, start: int, stop: int, use: int, lines: int) -> int:
        call, (first, last) = glue.Call.from_address(address), divmod(lines, 1 << 32)
        small = (too_small(each.line) for each in self._compiled.regions if each.outline.is_worthwhile is not TRUE)
        causes = (self._stats.cause(call), *self._compiled.rejections, *small)
        cause = next((each for each in causes if each and first <= each.line <= last), Rejection(first, ""))
        self._to_host(call, start, stop, use, cause)
        return 0

    def _to_host(self, call: glue.Call, start: int, stop: int, use: int, cause: Rejection) -> None:
        if not (table := _table(call)):
            return
        arguments = table.arguments
        if not arguments.cause and use != OPAQUE and any(each.meets(start, stop) for each in arguments.buffers):
            because = f": {cause.reason}" if cause.reason else ""
            arguments.cause = cause.line, f"line {cause.line} runs there{because}"
        try:
            table.to_host(start, stop, use)
        except _FAULTS as fault:
            self._survive(call, fault, cause.line)

    def _region_to_host(self, region: Region, call: glue.Call, frame: Words, why: str = "") -> None:
        if not call.table:
            return
        interface, words = region.variants.source.interface, frame.tolist()
        for buffer in (each for each in interface.buffers if not each.rows):
            shape, strides = (tuple(words[interface.word[e]] for e in part) for part in (buffer.shape, buffer.strides))
            span = Extent(words[interface.word[buffer.address]], buffer.itemsize, shape, strides).span
            use = WRITE if buffer.name in region.outline.written else READ
            self._to_host(call, *span, use, Rejection(region.line, why))

    def _on_yield(self, region: Region, address: int, frame: int, place: int, status: int, lacks: int) -> int:
        """A launch that brings new arrays usually lacks only their rows, and can then be native code's after all."""
        call, enter = glue.Call.from_address(address), region.slot.enter
        if status == BROKEN and place == glue.DEVICE and enter and not region.witness and (table := _table(call)):
            arrays = new_arrays(region.new_buffers, _Words.from_address(frame))
            try:
                is_ready = table.provide(arrays, _Owner)
            except _FAULTS as fault:
                self._survive(call, fault, region.line)
                is_ready = False
            if is_ready:
                if (status := _Enter(enter)(frame, table.address)) == DONE:
                    call.where |= glue.DEVICE
                    return True
                table.withdraw(arrays)
        return self._on_region(region, address, frame, place, status, lacks)

    def _on_region(self, region: Region, address: int, frame_address: int, place: int, status: int, lacks: int) -> int:
        """`status` is what native code got from the program that it tried in `place`, if there was one."""
        call, frame = glue.Call.from_address(address), words_at(frame_address, region.variants.source.interface.words)
        if not (outline := region.outline).needs_python:
            return self._run(region, call, frame, place, status, lacks)
        if outline.drawings and isinstance(table := _table(call), CapturingTable):
            table.refuse(
                f"line {outline.drawings[0].line} draws random numbers, and a replay could not move the generator on. "
                "Draw them into an array on the GPU before each replay, and pass that"
            )
        try:
            lists = ragged_buffers(outline.source.interface, frame, outline.written)
            generators = lend(outline.drawings, outline.source.interface, frame, region.symbol)
            for generator in self._on_host(region, call, generators):
                generator.load(thread_count() if place == glue.CPU else None)
        except Unfit as why:
            return self._decline(call, Rejection(region.line, str(why)))
        for each in lists:
            for span in each.in_table(call.table):
                self._to_host(call, *span, WRITE if each.is_written else READ, Rejection(region.line, ""))
            each.place(packed=place != glue.CPU)
        if has_run := self._run(region, call, frame, place, status, lacks):
            for each in lists:
                each.write_back()
            for generator in self._on_host(region, call, generators) if _had_room(outline, frame) else ():
                generator.advance()
        return has_run

    def _on_host(self, region: Region, call: glue.Call, generators: Sequence[Lent]) -> Sequence[Lent]:
        for span in (each.span for each in generators if each.span):
            self._to_host(call, *span, WRITE, Rejection(region.line, ""))
        return generators

    def _run(self, region: Region, call: glue.Call, frame: Words, place: int, status: int, lacks: int) -> int:
        if witness := region.witness:
            self._region_to_host(region, call, frame)
            region.witness = None
            witness(frame)
        if place == glue.CPU and status in _REASONS:
            return self._decline(call, Rejection(region.line, _reason(region, status)))
        if place == glue.CPU or (self._is_automatic and not lacks and not self._compiled.state.gpu()):
            return self._run_on_cpu(region, call, frame)
        try:
            return self._run_on_device(region, call, frame, status)
        except Trapped:
            if (table := _table(call)) and table.native.is_torn:
                table.recover(self._redo, has_device=True)
            has_watchdog = self._compiled.target(self._device_kind).chip.watchdog_seconds
            late = ", or a loop ran long enough to near the display's watchdog" if has_watchdog else ""
            return self._decline(call, Rejection(region.line, _reason(region, TRAPPED) + late))
        except _FAULTS as fault:
            if isinstance(fault, NoRoom) and (table := _table(call)) and table.has_arguments:
                why = f"the GPU's memory is full: {fault}"
                self._compiled.state.warn(OffloadWarning, why, region.line, f"{why}. This line runs on the host.")
                return self._decline(call, Rejection(region.line, why))
            self._survive(call, fault, region.line)
        return self._run_on_cpu(region, call, frame) if self._is_automatic else self._decline(call)

    def _choose(self, region: Region, kind: TargetKind, frame: Words) -> tuple[Program, ProbeResult] | Rejection:
        interface, answers = region.variants.source.interface, dict[Program, ProbeResult]()

        def broken(program: Program) -> Sequence[Assumption]:
            answers[program] = program.probe(frame.ctypes.data)
            return answers[program].broken

        @cache
        def values() -> dict[Expr, Expr]:
            known = zip(interface.inputs, frame.tolist(), strict=False)
            return {name: const(word, name.type) for name, word in known if name.type not in FLOATS}

        program = region.variants.choose(self._compiled.target(kind), Inputs(values, broken, frame.ctypes.data))
        return program if isinstance(program, Rejection) else (program, answers[program])

    def _refuse(self, region: Region, call: glue.Call, kind: TargetKind, why: Rejection) -> int:
        has_two_targets = self._is_automatic and self._compiled.state.gpu() is not None
        if region.variants.refuses_all(self._compiled.target(kind)) and not has_two_targets:
            region.refusal, region.slot.skip = self._compiled.outline.wording.rejection(why), True
        return self._decline(call, why)

    def _run_on_cpu(self, region: Region, call: glue.Call, frame: Words, why: str = "") -> int:
        """Also fills the region's slot, so that later calls run the program without coming through Python."""
        if not region.outline.has_loops:
            return self._decline(call)
        if isinstance(chosen := self._choose(region, TargetKind.CPU, frame), Rejection):
            return self._refuse(region, call, TargetKind.CPU, chosen)
        self._region_to_host(region, call, frame, why)
        region.slot.pool, region.slot.threads = _POOL.address, thread_count()
        status = _run_in_threads(chosen[0], frame)
        self._compiled.choices.fill_slot(region, chosen[0])
        if status != DONE:
            return self._decline(call, Rejection(region.line, _reason(region, status)))
        call.where |= glue.CPU
        return True

    def _run_on_device(self, region: Region, call: glue.Call, frame: Words, status: int) -> int:
        kind, table = self._device_kind, _table(call)
        if table and status in (FAILED, TRAPPED):
            raise Trapped if status == TRAPPED else table.launcher.failure()
        if kind.is_gpu and (lost := self._compiled.open_gpu().lost):
            raise Fault(lost)
        if isinstance(chosen := self._choose(region, kind, frame), Rejection):
            if self._is_automatic and not chosen.bug:
                return self._run_on_cpu(region, call, frame, chosen.reason)
            return self._refuse(region, call, kind, chosen)
        program, answers = chosen
        if table and table.has_arguments and (why := self._objection(region, table, program, frame, answers)):
            return self._decline(call, Rejection(region.line, why))
        if isinstance(table, CapturingTable):  # earlier calls may have run a more general variant, and loaded only that
            loaded = (each for each in (program, *region.variants.programs) if table.device.ordinal in each.kernels)
            program = next((each for each in loaded if not each.probe(frame.ctypes.data).broken), program)
            answers = program.probe(frame.ctypes.data)
        else:
            if kind.is_gpu:
                self._compiled.load_on_gpu(program)
            self._compiled.choices.fill_slot(region, program)
        table, outline = table or self._open(call), region.outline
        is_alone = len(self._compiled.regions) == 1 and not outline.repeats
        reuse = Reuse(not is_alone, outline.repeats, self._compiled.outline.rewritten, _Owner)
        table.run(program, frame, answers, reuse)
        if is_alone and table.has_arguments:
            if table.native.is_open:
                table.leave()
        elif is_alone:
            try:
                table.commit()
            except _FAULTS:
                if table.rewind():  # the usual fallback is quicker than a replay
                    raise
            self._close(call)
        call.where |= glue.DEVICE
        if not is_alone and table.has_unowned:  # its memory may be freed at any time
            self._to_host(call, *EVERYTHING, OPAQUE, Rejection(region.line, ""))
        return True

    def _objection(
        self, region: Region, table: BufferTable, program: Program, frame: Words, answers: ProbeResult
    ) -> str | None:
        """Against a launch that writes to arguments on the GPU."""
        uses = (each for each in operands(program, frame, answers) if each.written and each.extent)
        written = [buffer for each in uses if (buffer := table.arguments.at(each.address))]
        if not all(buffer.is_writable for buffer in written):
            raise ValueError(f"`{self._compiled.name}` would write to a read-only array at line {region.line}")
        again = sum(each.stop - each.start for each in written if each.is_on_host and each.fetches >= _FREE_TRIPS)
        return "it has less work than copying its arrays again" if answers.work * _BYTES_A_STEP < again else None

    def _open(self, call: glue.Call) -> BufferTable:
        device = self._compiled.open_gpu() if self._device_kind.is_gpu else None
        stream = (THREAD.stream or self._compiled.options.stream) if device else None
        if device and stream and device.is_capturing(stream.handle):
            raise refusal("its arrays are in host memory, so it would wait for their copies. Pass them on the GPU")
        handle = stream.handle if stream else None
        table = BufferTable.take(device or EMULATOR, handle, per_thread=handle == PER_THREAD_STREAM)
        table.begin()
        call.table = table.address
        return table

    def _close(self, call: glue.Call) -> None:
        """A table with arguments on a GPU belongs to whoever has offered it."""
        if table := _table(call):
            table.clear()
            if not table.has_arguments:
                call.table = None
                table.give_back()

    def _survive(self, call: glue.Call, fault: Exception, line: int) -> None:
        if table := _table(call):
            if table.has_arguments:
                raise fault
            if not table.has_delivered:
                call.where &= ~glue.DEVICE
            table.recover(self._redo, has_device=False)
            self._close(call)
        self._stats.faulted(call, fault, line)

    def _redo(self, program: Program, frame: Words) -> None:
        """Run a launch of the journal on the host."""
        region = next(each for each in self._compiled.regions if program in each.variants.programs)
        chosen = self._choose(region, TargetKind.CPU, frame) if region.outline.has_loops else None
        if isinstance(chosen, tuple) and _run_in_threads(chosen[0], frame) == DONE:
            return
        if isinstance(sequential := region.variants.sequential, Rejection) or sequential.run(frame):
            raise DeviceError(
                f"`{self._compiled.name}`: the GPU failed, and line {region.line} could not be run again on the host. "
                "The arrays lack its results and those that follow."
            )

    def _decline(self, call: glue.Call, why: Rejection | None = None) -> int:
        """Leave the region to numba's loops, which ask for their arrays as all host code does."""
        if why:
            self._stats.count(call, why)
        self._stats.declined(call)
        return False


def _run_in_threads(program: Program, frame: Words) -> int:
    _POOL.worker_code = _POOL.worker_code or program.code.address("pool.work")
    run = program.run if turns.is_ours() else partial(glue.run_unlocked, program.code.address("run"))
    return int(run(frame.ctypes.data, _POOL.address))
