"""What host code asks of Python during a call whose arguments are on the GPU.

Kernels change those arguments where they are, so no work can be done again from the start. A region that cannot run
leaves all as it was before it, and host code says when it is about to use an array (see `touches`).
A `Fault` ends the call.
"""

from __future__ import annotations

from ...abi.binary import FAILED, TRAPPED
from ...runtime import channels
from ...runtime.channels import StreamState
from ...runtime.device import Fault
from ...runtime.in_place import InPlaceSession, NoRoom, mirrored
from ...runtime.program import ProbeResult, Program, Words, words_at
from ...runtime.recording import CapturingStream
from ...runtime.session import Trapped
from ...scop.rejection import Rejection
from . import glue
from .arguments import bind
from .executor import Executor, Owner, inputs_in
from .foreign import leaves
from .specialization import Region

_FREE_TRIPS = 2
"""How often a call may fetch an array before regions have to be worth the next time."""
_BYTES_A_STEP = 4
"""Copying them there and back takes about as long as a statement does in numba's loops."""


def _channel() -> StreamState:
    channel = channels.THREAD.channel
    assert channel
    return channel


class InPlaceExecutor(Executor):
    def install(self) -> None:
        super().install()
        for region in self._compiled.regions:
            region.slot.skip, region.slot.pool, region.slot.where = glue.NEVER, channels.KEY, glue.WHERE["cuda"]

    def _on_event(self, address: int, event: int, number: int) -> int:
        if event != glue.TOUCH:
            return super()._on_event(address, event, number)
        call, channel, touch = glue.Call.from_address(address), _channel(), self._compiled.outline.touches[number]
        self._commit(call)
        values = list(bind(self._compiled.function, *channel.arguments)[0].values())
        if mirrors := channel.mirrors.behind(leaves(values[k] for k in touch.parameters)):
            causes = (self._ledger.cause(call), *self._compiled.rejections)
            cause = next((each for each in causes if each and each.line in touch.lines), None)
            line = cause.line if cause else touch.lines[0]
            channel.fetch(mirrors, line, f"line {line} runs there" + (f": {cause.reason}" if cause else ""))
        return 0

    def _end_scope_by_exception(self, call: glue.Call) -> None:
        """Here the only scope is the call, and it may also have returned."""
        self._commit(call)

    def _on_region(self, region: Region, address: int, frame_address: int, tried: int) -> int:
        call, frame = glue.Call.from_address(address), words_at(frame_address, region.variants.source.interface.words)
        if tried == FAILED:
            raise _channel().failure()
        try:
            if tried == TRAPPED:
                raise Trapped
            return self._run_in_place(region, call, frame, _channel())
        except Trapped:
            return self._decline(call, self._trap_in(region))
        except NoRoom as why:
            return self._decline(call, Rejection(region.line, f"the GPU's memory is full: {why}"))

    def _run_in_place(self, region: Region, call: glue.Call, frame: Words, channel: StreamState) -> int:
        answers: dict[Program, ProbeResult] = {}
        inputs = inputs_in(region.variants.source.interface, frame, answers)
        program = region.variants.choose(self._compiled.target("cuda"), inputs)
        if isinstance(program, Rejection):
            return self._decline(call, program)
        used = mirrored(channel, program, frame).values()
        if any(written and not mirror.is_writable for mirror, written in used):
            raise ValueError(f"`{self._compiled.name}` would write to a read-only array at line {region.line}")
        is_on_host = not call.open and all(mirror.fetched is not None for mirror, _ in used)
        if is_on_host and not region.outline.has_loops:
            return self._decline(call)
        if isinstance(channel, CapturingStream):
            channel.hold(self._warm(region, program, frame, channel), frame, region.line)
            call.where |= glue.WHERE["cuda"]
            return glue.RAN
        tired = [m for m, written in used if written and m.fetched is not None and m.fetches >= _FREE_TRIPS]
        if answers[program].work * _BYTES_A_STEP < sum(mirror.stop - mirror.start for mirror in tired):
            return self._decline(call, Rejection(region.line, "it has less work than copying its arrays again"))
        self._prepare(region, program, channel)
        self._launch(call, program, frame, answers[program], channel)
        return glue.RAN

    def _warm(self, region: Region, program: Program, frame: Words, channel: StreamState) -> Program:
        """Calls like this one may never have loaded `program`, if a more general variant was in the slot."""
        loaded = (each for each in (program, *region.variants.programs) if channel.device.has_loaded(each))
        return next((each for each in loaded if not each.probe(frame.ctypes.data).broken), program)

    def _prepare(self, region: Region, program: Program, channel: StreamState) -> None:
        """Also lets later calls launch the program without coming through Python."""
        try:
            self._compiled.load_on_gpu(program)
        except Fault as fault:
            raise NoRoom(str(fault)) if fault.out_of_memory else fault from None
        _, kernels = channel.device.load(program)
        words_at(program.code.address("kernels"), len(kernels))[:] = kernels
        self._compiled.choices.fill_slot(region, program)

    def _launch(
        self, call: glue.Call, program: Program, frame: Words, answers: ProbeResult, channel: StreamState
    ) -> None:
        if call.open and not self._sessions[call.address].admit(program, frame):
            self._commit(call)
        if not call.open:
            call.open = True
            self._sessions[call.address] = InPlaceSession(channel, Owner)
            self._sessions[call.address].admit(program, frame)
        session = self._sessions[call.address]
        assert isinstance(session, InPlaceSession)
        session.run(program, frame, answers)
        call.where |= glue.WHERE["cuda"]
        channel.review()
        if not session.holds_arrays:
            self._commit(call)

    def _commit(self, call: glue.Call) -> None:
        if call.open:
            self._sessions[call.address].commit()
        self._discard(call)
