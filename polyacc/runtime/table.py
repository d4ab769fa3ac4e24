"""The table of buffers: which arrays of a call are on its device, and which side has their values.

    buffer          whose memory                    the other side has
    HostBuffer      the user's or the function's    a copy on the device, of the boxes that regions have used
    DeviceBuffer    the user's, on the GPU          address space on the host, filled when host code asks

A region gets its arrays through `run`, and host code through `to_host`. Native code has a row for each buffer, and
comes here only when one has to change its state. While all the buffers are the host's, a journal is kept, from which
`recover` computes again what a failed device held. With arguments on the GPU, the function's own arrays stay there when
it returns, and `detach` gives their memory to its results.
"""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any, Self

from ..abi.table import ELEMENTS_PER_LAUNCH, OPAQUE, READ, UNOWNED, WRITE, Row
from .assignments import Assignment
from .boxes import Box, Packing, hull, slices
from .claims import Claim, Claims
from .device import Device, Fault, NoRoom
from .device_buffers import NO_ARGUMENTS, DeviceArguments, StandIns
from .host_buffers import Extent, HostBuffer, new_row
from .journal import Journal, Launch, Store
from .launcher import Launcher, Trapped
from .operands import ONCE, NewArray, Operand, Reuse, operands
from .owners import Owner, Owners
from .program import ProbeResult, Program, Words, keep_for_ever
from .staging import Staging
from .timers import RECORDER

MOST_STREAMS = 32
EVERYTHING = 0, (1 << 63) - 1
_MOST_BUFFERS = 256
_LEAST_BACKLOG, _BACKLOG_SHARE = 64 << 20, 4
"""The journal may hold on to this many bytes of the host's memory, or this many times what a commit would fetch."""
_ALIGNMENT = 16
"""That of the widest element."""
_ROW_BYTES = ctypes.sizeof(Row)
_OWNER = attrgetter("owner")
_CLAIMS = Claims()

_Key = tuple[Device, int | None, int, type]
"""The user's stream, the thread if each has its own, and the class of the table."""
_spare: dict[_Key, list[Any]] = {}


class BufferTable:
    """A call has it to itself from `take` to `give_back`. What is left then serves the next call on that stream."""

    _LAUNCHER = Launcher

    def __init__(self, key: _Key) -> None:
        self._key, self.device = key, key[0]
        self.launcher = self._LAUNCHER(self.device, self.device.stream(key[1]))
        self.native, self.stream = self.launcher.native, self.launcher.stream.handle
        self.native.owner, self.address = self, ctypes.addressof(self.native)
        self.arguments, self.stand_ins = NO_ARGUMENTS, StandIns()
        self.has_delivered = False
        """Whether any results of this call have reached the host."""
        self._buffers: dict[Extent, HostBuffer] = {}
        self._journal, self._owners = Journal(self.native), Owners()
        self._staging: Staging | None = None
        self._may_pin = True
        self._rows = ctypes.create_string_buffer(16 * _ROW_BYTES)
        self._published: dict[Extent, bytes] = {}
        """The row of each buffer of the host."""
        self._argument_rows = b""
        self._journal.stop()

    @classmethod
    def take(cls, device: Device, stream: int | None = None, per_thread: bool = False) -> Self:
        """Without a `stream` it has one of its own."""
        key = device, stream, threading.get_ident() if per_thread else 0, cls
        try:
            table: Self = _spare[key].pop()
        except LookupError:
            return cls(key)
        return table

    def begin(self, arguments: DeviceArguments = NO_ARGUMENTS, elements: int = ELEMENTS_PER_LAUNCH) -> None:
        """Kernels change device `arguments` where they are, so with those no work can be done again."""
        native = self.native
        self.arguments, native.rows, native.count = arguments, arguments.rows, arguments.count
        self._argument_rows = arguments.first_rows
        if RECORDER.detail or self.launcher.stopwatch:
            self.launcher.watch()
        native.is_direct, native.elements = not self.launcher.stopwatch, elements
        if arguments is NO_ARGUMENTS:
            self.has_delivered, native.is_open = False, True
            self._journal.begin()

    @property
    def has_arguments(self) -> bool:
        return self.arguments is not NO_ARGUMENTS

    @property
    def has_unowned(self) -> bool:
        return any(buffer.owner == UNOWNED for buffer in self._buffers.values())

    def give_back(self) -> None:
        is_in_use = self.native.is_open or self.native.is_torn or self._buffers or self._staging or self._owners
        if is_in_use or self.launcher.stopwatch:  # whose laps are read when the stream is waited for
            self.clear()
        if self.launcher.is_bloated:
            self.launcher.drop_scratch()
        if (others := _spare.get(self._key)) is None:
            self._make_room()
            others = _spare.setdefault(self._key, [])
        others.append(self)

    def forget_arguments(self) -> None:
        """Give the pages of the stand-ins back to the host, once nothing else refers to them."""
        self.arguments, self.stand_ins = NO_ARGUMENTS, StandIns()

    def _make_room(self) -> None:
        """Among the spare tables of the user's streams, which other threads may be taking meanwhile."""
        for key in [key for key in list(_spare) if key[1] is not None][: 1 - MOST_STREAMS]:
            tables = _spare.pop(key, [])
            with suppress(IndexError):
                while True:
                    tables.pop().launcher.close()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """If anything cuts the change short, such as Ctrl-C, the table stays torn, and its results are not trusted."""
        self.native.is_torn += 1
        try:
            with self.device.current():
                yield
        finally:
            self._publish()
        self.native.is_torn -= 1

    def _publish(self) -> None:
        self._argument_rows = b"".join(bytes(each.row()) for each in self.arguments.buffers)
        self._published = {extent: bytes(each.row()) for extent, each in self._buffers.items()}
        self._join_rows()

    def _join_rows(self) -> None:
        rows, native = self._argument_rows + b"".join(self._published.values()), self.native
        memory = self._rows if len(rows) <= len(self._rows) else ctypes.create_string_buffer(2 * len(rows))
        memory.raw = rows
        native.rows, native.count, self._rows = ctypes.addressof(memory), len(rows) // _ROW_BYTES, memory

    def provide(self, arrays: Sequence[NewArray], own: Callable[[int], Owner]) -> bool:
        """Give new arrays their rows, for native code to launch with. False if it takes `run`.

        A loop that rebinds an array comes here at each step, so this touches neither the driver nor the other rows.
        """
        native, buffers, owners = self.native, self._buffers, self._owners
        if not native.is_direct or not owners.are_strangers(map(_OWNER, arrays)):
            return False
        native.is_torn += 1
        self._collect()
        if has_room := not self._is_crowded() if native.journal else len(buffers) < _MOST_BUFFERS:
            try:
                for owner, extent, packing, whole in arrays:
                    address = self.launcher.allocate(size := extent.shape[0])
                    buffers[extent] = HostBuffer(extent, packing, address, owner, whole, whole, (whole,), is_new=True)
                    self._published[extent] = new_row(extent.address, size, address)
                    owners.add(owner, own, is_input=False)
            except NoRoom:
                has_room = False
        self._join_rows()
        native.is_torn -= 1
        if not has_room:
            self.withdraw(arrays)
        return has_room

    def withdraw(self, arrays: Sequence[NewArray]) -> None:
        """Undo `provide`, as the launch has not come about."""
        keys = {each.owner for each in arrays}
        self._drop([buffer for buffer in self._buffers.values() if buffer.owner in keys])
        self._join_rows()
        for key in keys:
            self._owners.forget(key)

    def run(self, program: Program, frame: Words, answers: ProbeResult, reuse: Reuse = ONCE) -> None:
        """Fills in the frame's outputs. After `Trapped` or a `Fault`, a torn table needs `recover` or `clear`."""
        wanted = operands(program, frame, answers)
        on_host = [each for each in wanted if each.extent and not self.arguments.at(each.address)]
        with self._changing():
            self._collect()
            if self._is_crowded(len(frame)):
                self._flush()
            failure = self._try(program, frame, wanted, on_host, reuse)
            if isinstance(failure, NoRoom) and self._buffers:
                self._flush()
                failure = self._try(program, frame, wanted, on_host, reuse)
        if failure:
            raise failure

    def _try(
        self, program: Program, frame: Words, wanted: Sequence[Operand], on_host: Sequence[Operand], reuse: Reuse
    ) -> Exception | None:
        """A region that traps or finds no room leaves the accounts as they were."""
        self._may_pin = program.binary.target.config.everywhere.pinned_staging
        if self.launcher.stopwatch:
            self.native.is_open = True
        on_host = self._make_way(on_host)
        mark, before = self.native.journal, {extent: buffer.copy() for extent, buffer in self._buffers.items()}
        try:
            theirs = frame.copy()
            for operand in wanted:
                if operand.extent and (argument := self.arguments.at(operand.address)):
                    self.arguments.to_device(argument, operand.written, self.device, self.stream)
                    theirs[operand.word] += argument.shift
            for operand in on_host:
                operand.place(theirs, self._to_device(operand, reuse))
            self.launcher.launch(program, theirs, frame, anywhere=self._journal.is_kept)
        except (Trapped, NoRoom) as failure:
            self.device.wait(self.stream)
            self._drop([buffer for extent, buffer in self._buffers.items() if extent not in before])
            self._buffers = before
            return failure
        except Fault:
            self.native.journal = mark  # timing can fail after the launch, which the caller is then to make again
            raise
        return None

    @property
    def _copies(self) -> Staging:
        """A call that has needed this waits for its stream when it ends."""
        self._staging = self._staging or Staging(self.device, self.stream, self._may_pin)
        return self._staging

    def _make_way(self, wanted: Sequence[Operand]) -> list[Operand]:
        """A view of a buffer uses that buffer. Any other overlap, where either side is written, evicts it."""
        while True:
            uses = [each.within(self._buffers.values()) for each in wanted]
            extents = [(each.extent, each.written) for each in uses if each.extent]
            stale = [buffer for buffer in self._buffers.values() if _conflicts(buffer, extents)]
            if not stale:
                break
            self._hand_over(stale, WRITE)
        claims = [Claim(*extent.span, written) for extent, written in extents]
        if claims and not _CLAIMS.take(self, claims):  # to wait, it must hold nothing that another thread waits for
            self._flush()
            _CLAIMS.release(self)
            _CLAIMS.take(self, claims)
        return uses

    def _to_device(self, operand: Operand, reuse: Reuse) -> HostBuffer:
        assert operand.extent
        self._owners.add(operand.owner, reuse.own, is_input=False)
        may_stay = self.has_arguments and self._owners.is_numbas(operand.owner)
        self.native.is_open |= not may_stay
        if not (buffer := self._buffers.get(operand.extent)):
            address = self.launcher.allocate(operand.packing.size)
            buffer = self._buffers[operand.extent] = HostBuffer(operand.extent, operand.packing, address, operand.owner)
        if buffer.is_new or operand.is_new:
            buffer.renew(operand.packing, operand.written)
            return buffer
        if buffer.packing != operand.packing:
            if buffer.valid:
                self._upload(buffer, buffer.use(buffer.packing.whole, None, lasting=True))
            buffer.repack(operand.packing)
        needed, changed = operand.needed, operand.changed
        # A box with gaps is always needed, so one that is not has none at these sizes.
        is_unsure = changed and not buffer.note_written(changed, operand.solid or hull(needed, changed) != needed)
        is_rewritten = operand.name in reuse.rewritten and (not buffer.valid or (changed and reuse.repeats))
        if is_unsure or (is_rewritten and buffer.packing.whole not in buffer.written):
            self._copies.keep_baseline(buffer)
        self._upload(buffer, buffer.use(needed, changed, reuse.lasting or may_stay))
        if changed and reuse.repeats and buffer.baseline is not None:
            buffer.dirty = buffer.valid  # so that native code can launch whatever writes there next
        return buffer

    def _upload(self, buffer: HostBuffer, boxes: Sequence[Box]) -> None:
        if boxes:
            self._owners.add(buffer.owner, None, is_input=True)
            self._copies.upload(buffer, boxes)

    def to_host(self, start: int, stop: int, use: int) -> None:
        """Let host code `READ` or `WRITE` this memory, or run `OPAQUE` code."""
        with self._changing():
            if use != OPAQUE:
                self.arguments.to_host(start, stop, use, self.device, self.stream)
            self._collect()
            overlapping = [each for each in self._buffers.values() if each.extent.meets(start, stop)]
            self._hand_over([each for each in overlapping if use != READ or each.dirty], use)

    def commit(self) -> None:
        """Bring all the results to the host, where they change the user's arrays all at once or not at all."""
        with self._changing():
            self._collect()
            self._flush()

    def leave(self) -> None:
        """The same with arguments on a GPU, but for what numba has allocated: that may be among the results."""
        with self._changing():
            self._collect()
            self._hand_over([each for each in self._buffers.values() if not self._owners.is_numbas(each.owner)], WRITE)
        self.native.is_open = False

    def owner_at(self, start: int) -> int | None:
        """The key of numba's allocation at this address, if the table holds a reference to it."""
        return self._owners.at(start)

    def detach(self, owner: int | None, allocation: int, start: int, stop: int) -> tuple[int, int]:
        """Part with device memory that has the values of these bytes of numba's `allocation`, after `leave`.

        Returns its address, and the address on the host that this stands for. Raises `NoRoom`, with the values on the
        host. The rows are out of date afterwards.
        """
        buffer = self._buffers.get(Extent.gapless(start, stop - start))
        if not (buffer and buffer.is_new and buffer.dirty):
            buffer = self._completed(owner, start - (start - allocation) % _ALIGNMENT, stop)
        if owner:
            self._owners.forget(owner)
        if not buffer:
            raise NoRoom(f"there is no room for {stop - start:,} bytes", True)
        del self._buffers[buffer.extent], self._published[buffer.extent]
        if self in _CLAIMS:
            _CLAIMS.keep_only(self, {extent.span for extent in self._buffers})
        return buffer.address, buffer.extent.address

    def _completed(self, owner: int | None, start: int, stop: int) -> HostBuffer | None:
        """The owner's only buffer, with the values of all these bytes."""
        with self._changing():
            self._collect()
            ours = [each for each in self._buffers.values() if each.owner == owner]
            buffer = next((each for each in ours if _can_serve(each, start, stop)), None)
            self._hand_over([each for each in ours if each is not buffer], WRITE)
            if buffer := buffer or self._spanning(start, stop):
                buffer.baseline = None
                self._upload(buffer, buffer.use(buffer.packing.whole, None, lasting=True))
        return buffer

    def _spanning(self, start: int, stop: int) -> HostBuffer | None:
        try:
            address = self.launcher.allocate(size := stop - start)
        except NoRoom:
            return None
        extent = Extent.gapless(start, size)
        return self._buffers.setdefault(extent, HostBuffer(extent, Packing((size,), 1), address, 0))

    def conclude(self) -> None:
        """After the last `detach`. What is left and can still be reached, as through a list, is for the host."""
        if self._buffers and not self.native.is_torn:
            self._collect()
            if self._buffers:
                self.commit()

    def _commit(self, keeps: bool = True) -> None:
        self._fetch(self._dirty(), keeps, self._journal.emptying())
        if self._journal.is_kept:
            self._journal.begin()
        self._owners.keep_only({buffer.owner for buffer in self._buffers.values()})

    def _flush(self) -> None:
        self._commit(keeps=False)
        self._drop(list(self._buffers.values()))
        self._owners.keep_only(())

    def _dirty(self) -> list[HostBuffer]:
        return [buffer for buffer in self._buffers.values() if buffer.dirty]

    def _hand_over(self, buffers: Sequence[HostBuffer], use: int) -> None:
        """The journal starts from these as they are on the host, so it needs a snapshot of them, or else a commit."""
        if not buffers:
            return
        if len(self._journal):
            others = [each for each in self._dirty() if each not in buffers]
            if _size(buffers) < _size(others) and not self._is_crowded():
                for buffer in buffers:
                    box = buffer.dirty if use == READ else None
                    self._journal.snapshot(buffer.elements[slices(box or buffer.packing.whole)])
            else:
                self._commit()
        self._fetch([buffer for buffer in buffers if buffer.dirty])
        if use != READ:
            for buffer in buffers if len(self._journal) else ():
                self._journal.hand_over(buffer.elements)
            self._drop(buffers)

    def _fetch(self, buffers: Sequence[HostBuffer], keeps: bool = True, along: Sequence[Assignment] = ()) -> None:
        if buffers or along:
            self._copies.download(buffers, keeps, along)
            self.has_delivered |= bool(buffers)

    def _drop(self, buffers: Sequence[HostBuffer]) -> None:
        """In this order the next call gets the same addresses, and so the same graphs."""
        for buffer in reversed(buffers):
            self._published.pop(buffer.extent, None)
            self.launcher.release(self._buffers.pop(buffer.extent).address)
        if self in _CLAIMS:
            _CLAIMS.keep_only(self, {extent.span for extent in self._buffers})

    def _collect(self) -> None:
        """Drop the arrays that host code has let go of. Later work on the stream may use their memory at once."""
        if abandoned := self._owners.collect(self._journal.is_kept and len(self._journal) > 0):
            self._drop([buffer for buffer in self._buffers.values() if buffer.owner in abandoned])

    def _is_crowded(self, words: int = 0) -> bool:
        """The journal needs room for so many `words`, after each buffer has been handed over."""
        words += 2 * len(self._buffers)
        backlog = self._owners.backlog + self._journal.snapshot_bytes
        is_long = backlog > max(_LEAST_BACKLOG, _BACKLOG_SHARE * _size(self._dirty())) or self._owners.is_overfull
        return is_long or len(self._buffers) > _MOST_BUFFERS or not self._journal.has_room(words)

    def rewind(self) -> list[Launch | Store]:
        """Forget the device. The host is left as at the start of the journal, with the steps that follow from there."""
        steps = self._journal.rewind() if len(self._journal) else []
        self._empty()
        self._owners.keep_only(())
        return steps

    def recover(self, on_host: Callable[[Program, Words], None], has_device: bool) -> None:
        """Do the work of the journal again, on the device while that works, and leave the results on the host."""
        _arrays = self._owners.all()  # which the steps refer to by address
        todo = deque(self.rewind())
        while todo or len(self._journal):
            step = todo[0] if todo else None
            try:
                if has_device and isinstance(step, Launch):
                    self.run(*step, step.program.probe(step.frame.ctypes.data), Reuse(lasting=True))
                elif has_device:
                    self.commit()
            except (Fault, Trapped, MemoryError):
                todo.extendleft(reversed(self.rewind()))
                has_device = False
                continue
            if isinstance(step, Store):
                step.apply()
            elif step and not has_device:
                on_host(*step)
            if step:
                todo.popleft()

    def clear(self) -> None:
        """Give back all that the call has taken, and any results that have not been committed, as after Ctrl-C."""
        self.rewind()
        self._journal.stop()
        self.native.is_open = False

    def _empty(self) -> None:
        """A device on which this fails twice is given up, as its queue cannot be emptied."""
        buffers, self._buffers, self.native.is_torn = list(self._buffers.values()), {}, 0
        self._publish()
        _CLAIMS.release(self)
        for last_try in (False, True):
            try:
                return self._release_device(buffers)
            except Fault as fault:
                if last_try:
                    self.device.give_up(fault)
                    keep_for_ever(self._staging)
                    self._staging = None

    def _release_device(self, buffers: list[HostBuffer]) -> None:
        with self.device.current():
            if self._staging:
                self._staging.wait()
                self._staging.give_back()
            elif self._key[1] is None or self.launcher.stopwatch:
                self.device.wait(self.stream)
            while buffers:
                self.launcher.release(buffers.pop().address)
            if self._key[1] is None:
                self.launcher.drop_scratch()
                self.device.settle(self.stream)
            self._staging = None


def _can_serve(buffer: HostBuffer, start: int, stop: int) -> bool:
    """Whether the device has these bytes laid out and aligned as the host has."""
    first = buffer.extent.address
    covers = first <= start and stop <= first + buffer.extent.shape[0]
    return buffer.is_gapless and covers and (start - first) % _ALIGNMENT == 0


def _conflicts(buffer: HostBuffer, extents: Sequence[tuple[Extent, bool]]) -> bool:
    """`extents` are those of a launch, each with whether it is written."""
    is_changed = buffer.dirty or (buffer.extent, True) in extents
    others = (other for other, written in extents if other != buffer.extent and (written or is_changed))
    return any(map(buffer.extent.overlaps, others))


def _size(buffers: Iterable[HostBuffer]) -> int:
    return sum(buffer.packing.size for buffer in buffers)
