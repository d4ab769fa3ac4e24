"""A call on a stream that the user is capturing, whose launches become nodes of the user's graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from .captures import Capture, refusal
from .cuda import Cuda
from .device_buffers import DeviceArguments
from .events import batcher_without_graphs
from .launcher import Launcher
from .memory import size_class
from .operands import ONCE, Reuse, operands
from .program import ProbeResult, Program, Words
from .table import BufferTable


class _GraphLauncher(Launcher):
    """A graph may be replayed on any stream at any time, so its scratch memory is its own."""

    device: Cuda
    capture: Capture | None = None

    def join(self, capture: Capture) -> None:
        """The calls that a capture has on one stream follow one another, and so share their scratch memory."""
        if not self.capture:
            self.stream.batcher = batcher_without_graphs(self.native.launch, self.stream.handle)
        elif capture.number != self.capture.number:
            self.native.scratch = self.native.capacity = 0
        self.capture = capture

    def _grow_scratch(self) -> None:
        """The earlier block stays with the graph."""
        assert self.capture
        size = size_class(self.native.wanted)
        self.native.scratch, self.native.capacity = self.device.allocate_for_graph(size, self.capture.graph), size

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

    def _refuse(self, why: str) -> NoReturn:
        self._held = []
        raise refusal(why)

    def to_host(self, start: int, stop: int, use: int) -> None:
        assert self.arguments.cause
        self._refuse(f"it would copy arrays from the GPU to the host, because {self.arguments.cause[1]}")

    def run(self, program: Program, frame: Words, answers: ProbeResult, reuse: Reuse = ONCE) -> None:
        """The frame has the outputs that the host computes already."""
        binary, theirs, line = program.binary, frame.copy(), program.origin.line
        if binary.computed_outputs:
            self._refuse(f"it would wait for the result of line {line}. Store that in an array on the GPU")
        if binary.may_trap:
            self._refuse(
                f"it would wait to learn whether line {line} raises an exception. That takes a `raise`, a subscript "
                'that comes from the data, or a division by the data without error_model="numpy"'
            )
        for operand in (each for each in operands(program, frame, answers) if each.extent):
            if not (argument := self.arguments.at(operand.address)):
                self._refuse(f"line {line} uses `{operand.name}`, which is in host memory. Pass it on the GPU")
            theirs[operand.word] += argument.shift
        if self.device.ordinal not in program.kernels:
            self._refuse(f"the kernels of line {line} are not loaded yet. Make the same call once before the capture")
        self._held.append((program, theirs))

    def submit(self, producers: Sequence[int]) -> None:
        """`producers` are other streams in the same capture, which the call comes between."""
        held, producers, self._held = self._held, producers if self._held else (), []
        with self.device.current():
            for producer in producers:
                self.device.order(producer, self.stream)
            for program, frame in held:
                self.launcher.launch(program, frame, frame, None, anywhere=False)
            for consumer in producers:
                self.device.order(self.stream, consumer)

    def clear(self) -> None:
        self.native.is_torn = 0

    def _make_room(self) -> None:
        """Closing another table waits for the whole device, which would end the capture."""
