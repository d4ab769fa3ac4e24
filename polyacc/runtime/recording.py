"""A call on a stream that the user is capturing, whose launches become nodes of the user's graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NoReturn

import numpy as np

from ..abi.binary import DONE, Environment, InPlace
from .captures import Capture, refusal
from .channels import StreamState
from .events import batcher_without_graphs
from .in_place import launch_in_place, mirrored
from .memory import size_class
from .mirrors import Mirror
from .program import Program, Words


class CapturingStream(StreamState):
    """Nothing runs during a capture, so nothing can be waited for or copied to the host.

    The regions are held back until the call ends, so that a call that is refused leaves the graph as it was.
    A graph may be replayed on any stream at any time, so its scratch memory is its own.
    """

    _capture: Capture | None = None

    def begin(self, capture: Capture, producers: Sequence[int]) -> None:
        """`producers` are other streams in the same capture, which the call comes between.

        The calls that a capture has on one stream follow one another, and so share their scratch memory.
        """
        if not self._capture:
            self.stream.batcher = batcher_without_graphs(self.words[Environment.LAUNCH], self.stream.handle)
            self.words[Environment.BATCHER] = self.stream.batcher_address
        elif capture.number != self._capture.number:
            self.words[InPlace.SCRATCH] = self.words[InPlace.CAPACITY] = 0
        self._capture, self._producers = capture, producers
        self._held: list[tuple[Program, Words]] = []

    def refuse(self, why: str) -> NoReturn:
        self._held = []
        raise refusal(why)

    def fetch(self, mirrors: Iterable[Mirror], line: int, why: str) -> None:
        self.refuse(f"it would copy arrays from the GPU to the host, because {why}")

    def hold(self, program: Program, frame: Words, line: int) -> None:
        """The frame has the outputs that the host computes already."""
        binary, on_device, theirs = program.binary, mirrored(self, program, frame), frame.copy()
        if binary.computed_outputs:
            self.refuse(f"it would wait for the result of line {line}. Store that in an array on the GPU")
        if binary.may_trap:
            self.refuse(
                f"it would wait to learn whether line {line} raises an exception. That takes a `raise`, a subscript "
                'that comes from the data, or a division by the data without error_model="numpy"'
            )
        for transfer, word in program.places:
            if word in on_device:
                theirs[word] += on_device[word][0].shift
            elif frame[word + 2 : word + 2 + transfer.buffer.rank].all():
                self.refuse(f"line {line} uses `{transfer.buffer.name}`, which is in host memory. Pass it on the GPU")
        if not self.device.has_loaded(program):
            self.refuse(f"the kernels of line {line} are not loaded yet. Make the same call once before the capture")
        self._held.append((program, theirs))

    def submit(self) -> None:
        held, producers, self._held = self._held, self._producers if self._held else (), []
        with self.device.current():
            for producer in producers:
                self.device.order(producer, self.stream.handle)
            for program, frame in held:
                kernels = np.array(self.device.load(program)[1], np.uint64)
                if launch_in_place(self, program, frame, frame, self.address, kernels.ctypes.data) != DONE:
                    raise self.failure()
            for consumer in producers:
                self.device.order(self.stream.handle, consumer)

    def grow_scratch(self) -> None:
        """The earlier block stays with the graph."""
        assert self._capture
        size = size_class(self.words[InPlace.WANTED])
        self.words[InPlace.SCRATCH] = self.device.allocate_for_graph(size, self._capture.graph)
        self.words[InPlace.CAPACITY] = size

    def make_room(self) -> None:
        """Closing another channel waits for the whole device, which would end the capture."""

    def close(self) -> None:
        """Its graphs own all that it has allocated."""
