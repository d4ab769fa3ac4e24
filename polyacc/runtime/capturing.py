"""A call on a stream that the user is capturing, whose launches become nodes of the user's graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from .captures import Capture, refusal
from .cuda import Cuda
from .device_buffers import DeviceArguments
from .events import batcher_without_graphs
from .launcher import Launcher
from .memory import Block, size_class
from .operands import ONCE, Operand, Reuse, operands
from .program import ProbeResult, Program, Words
from .table import BufferTable


class _GraphLauncher(Launcher):
    """A graph may be replayed on any stream at any time, so its memory is its own."""

    device: Cuda
    capture: Capture | None = None
    blocks: dict[int, tuple[int, Block]]
    """Those of the call's arrays by their addresses, with their sizes."""
    _spare: list[int]

    def join(self, capture: Capture) -> None:
        """The calls that a capture has on one stream follow one another, and so share their scratch memory."""
        if not self.capture:
            self.stream.batcher = batcher_without_graphs(self.native.launch, self.stream.handle)
        elif capture.number != self.capture.number:
            self.native.scratch = self.native.capacity = 0
        self.capture, self.blocks, self._spare = capture, {}, []

    def watch(self) -> None:
        """Nothing runs during a capture, so there is nothing to time."""

    def allocate(self, size: int) -> int:
        assert self.capture
        for address in self._spare:
            if self.blocks[address][0] == size:
                self._spare.remove(address)
                return address
        with self.device.current():
            block = self.device.allocate_for_graph(size, self.capture.graph)
        self.blocks[block.lease.address] = size, block
        return block.lease.address

    def release(self, address: int) -> None:
        self._spare.append(address)

    def _grow_scratch(self) -> None:
        """The earlier block stays with the graph."""
        assert self.capture
        block = self.device.allocate_for_graph(size := size_class(self.native.wanted), self.capture.graph)
        self.native.scratch, self.native.capacity = block.lease.address, size

    def close(self) -> None:
        """Its graphs own all that it has allocated."""


class CapturingTable(BufferTable):
    """Nothing runs during a capture, so nothing can be waited for or copied to the host.

    The regions are held back until the call ends, so that a call that is refused leaves the graph as it was.
    """

    device: Cuda
    launcher: _GraphLauncher
    _LAUNCHER = _GraphLauncher

    def join(self, capture: Capture, arguments: DeviceArguments) -> None:
        self.begin(arguments, elements=0)
        self.launcher.join(capture)
        self.native.is_direct = False
        self._held: list[tuple[Program, Words]] = []

    def refuse(self, why: str) -> NoReturn:
        self._held = []
        raise refusal(why)

    def to_host(self, start: int, stop: int, use: int) -> None:
        cause = self.arguments.cause[1] if self.arguments.cause else "host code uses an array that kernels have made"
        self.refuse(f"it would copy arrays from the GPU to the host, because {cause}")

    def commit(self) -> None:
        self.refuse("it would copy an array that kernels have made to the host, where something refers to it")

    def _spanning(self, start: int, stop: int) -> NoReturn:
        self.refuse("host code makes one of its results, which would have to be copied to the GPU")

    def run(self, program: Program, frame: Words, answers: ProbeResult, reuse: Reuse = ONCE) -> None:
        """The frame has the outputs that the host computes already."""
        binary, theirs, line = program.binary, frame.copy(), program.origin.line
        if binary.converges:
            self.refuse(f"it would wait to learn when the loop of line {line} ends. Give that a fixed number of steps")
        if binary.computed_outputs:
            self.refuse(f"it would wait for the result of line {line}. Store that in an array on the GPU")
        if binary.may_trap:
            self.refuse(
                f"it would wait to learn whether line {line} raises an exception. That takes a `raise`, a subscript "
                'that comes from the data, or a division by the data without error_model="numpy"'
            )
        with self._changing():
            self._collect()
            for operand in (each for each in operands(program, frame, answers) if each.extent):
                if argument := self.arguments.at(operand.address):
                    theirs[operand.word] += argument.shift
                else:
                    self._place(operand.within(self._buffers.values()), theirs, reuse, line)
        if self.device.ordinal not in program.kernels:
            self.refuse(f"the kernels of line {line} are not loaded yet. Make the same call once before the capture")
        self._held.append((program, theirs))

    def _place(self, operand: Operand, frame: Words, reuse: Reuse, line: int) -> None:
        if not operand.is_new and operand.extent not in self._buffers:
            self.refuse(f"line {line} uses `{operand.name}`, which is in host memory. Pass it on the GPU")
        operand.place(frame, self._to_device(operand, reuse))

    def submit(self, producers: Sequence[int]) -> None:
        """`producers` are other streams in the same capture, which the call comes between."""
        held, producers, self._held = self._held, producers if self._held else (), []
        with self.device.current():
            for producer in producers:
                self.device.order(producer, self.stream)
            for program, frame in held:
                self.launcher.launch(program, frame, frame, anywhere=False)
            for consumer in producers:
                self.device.order(self.stream, consumer)

    def clear(self) -> None:
        self._buffers, self.native.is_torn, self.launcher.blocks = {}, 0, {}
        self._owners.keep_only(())

    def give_back(self) -> None:
        self.clear()
        super().give_back()

    def _make_room(self) -> None:
        """Closing another table waits for the whole device, which would end the capture."""
