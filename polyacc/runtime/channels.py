"""What calls keep for a stream of the user's, so that the next can launch on it without allocating or waiting."""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np

from ..abi.batcher import FUNCTIONS
from ..abi.binary import InPlace
from .captures import refusal
from .cuda import PER_THREAD_STREAM, Cuda
from .device import Fault
from .memory import size_class
from .mirrors import Mirror, Mirrors, address_space, mirrors_of, room_for
from .session import Owner, Session
from .timers import RECORDER
from .views import View

MOST_STREAMS = 32
_MOST_MIRRORS = 256
_NO_ARGUMENTS: tuple[Sequence[Any], Mapping[str, Any]] = (), {}
_SCRATCH_SHARE = 16
"""Between calls, a channel keeps at most one part in this many of the device's memory."""

KEY: int = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_tss_alloc", ctypes.pythonapi))()
"""Under which native code finds the words of its thread's channel."""
ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(("PyThread_tss_create", ctypes.pythonapi))(KEY)
_publish = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(("PyThread_tss_set", ctypes.pythonapi))


class _Thread(threading.local):
    channel: StreamState | None = None
    """That of the innermost call."""
    published = 0


THREAD = _Thread()
_Key = tuple[Cuda, int, int, type]
"""The stream's handle, its thread if each has its own, and the kind of channel."""
_spare: dict[_Key, list[Any]] = {}


class StreamState:
    """A call has it to itself, from `take` to `give_back`."""

    mirrors: Mirrors
    """Of the current call's arguments."""
    arguments: tuple[Sequence[Any], Mapping[str, Any]]
    """The current call's, with the mirrors' stand-ins."""

    def __init__(self, device: Cuda, key: _Key) -> None:
        self.device, self.stream, self._key = device, device.stream(key[1]), key
        launch, *functions = device.addresses([FUNCTIONS[0], *InPlace.DRIVER])
        first = [launch, self.stream.handle, self.stream.batcher_address, int(device.open())]
        words = [*first, *[0] * (InPlace.FUNCTIONS - len(first)), *functions]
        self.words = (ctypes.c_int64 * len(words))(*words)
        self.address = ctypes.addressof(self.words)
        self._space = np.empty(0, np.uint8)
        self._known: dict[tuple[View, ...], Mirrors] = {}
        self._outer: StreamState | None = None
        self._is_bloated = False
        self._kept: deque[tuple[int, object]] = deque()
        self.cause: tuple[int, str] | None = None
        """The line at which the current call first fetched something, and why."""

    @classmethod
    def take(cls, device: Cuda, handle: int) -> Self:
        key = device, handle, threading.get_ident() if handle == PER_THREAD_STREAM else 0, cls
        try:
            channel: Self = _spare[key].pop()
        except LookupError:
            channel = cls(device, key)
        if channel.cause:  # Ctrl-C has cut the last call's end short
            channel.forget_mirrors()
        thread = THREAD
        channel._outer, thread.channel = thread.channel, channel
        if thread.published != channel.address:
            channel._publish()
        return channel

    def _publish(self) -> None:
        _publish(KEY, self.address)
        THREAD.published = self.address

    def give_back(self) -> None:
        THREAD.channel, self.arguments = self._outer, _NO_ARGUMENTS
        if self._outer:
            self._outer._publish()
        if self._is_bloated:
            with suppress(Fault), self.device.current():
                self._drop_scratch()
        if (others := _spare.get(self._key)) is None:
            self.make_room()
            others = _spare.setdefault(self._key, [])
        others.append(self)

    def make_room(self) -> None:
        """Among the spare channels, which other threads may be taking meanwhile."""
        for key in list(_spare)[: 1 - MOST_STREAMS]:
            channels = _spare.pop(key, [])
            with suppress(IndexError):
                while True:
                    channels.pop().close()

    def mirror(self, views: tuple[View, ...]) -> Mirrors:
        if not (mirrors := self._known.get(views)):
            each = mirrors_of(views)
            if (room := room_for(each)) > len(self._space) or len(self._known) == _MOST_MIRRORS:
                self._known, self._space = {}, address_space(max(size_class(room), len(self._space)))
            mirrors = self._known[views] = Mirrors(views, each, self._space)
        self.mirrors = mirrors
        return mirrors

    def fetch(self, mirrors: Iterable[Mirror], line: int, why: str) -> None:
        self.cause = self.cause or (line, why)
        with self.device.current():
            self.mirrors.fetch(mirrors, self.device, self.stream.handle)
        self.review()

    def review(self) -> None:
        """Native code may launch by itself while no array is on the host, and nothing is being timed."""
        is_direct = not RECORDER.detail and all(mirror.fetched is None for mirror in self.mirrors.each)
        self.words[InPlace.MIRRORS] = self.mirrors.table if is_direct else 0

    def forget_mirrors(self) -> None:
        """Give their pages back to the host, once nothing refers to them."""
        self._known, self._space = {}, np.empty(0, np.uint8)
        vars(self).pop("mirrors", None)
        self.cause = None

    def keep(self, owner: object) -> None:
        """Hold on to the owner of some memory until the work that is queued now is done, and a later call sees that."""
        while self._kept and self.device.has_passed(self._kept[0][0]):
            self._kept.popleft()
        self._kept.append((self.device.record(self.stream.handle), owner))

    def grow_scratch(self) -> None:
        """To what the host program has asked for."""
        self._drop_scratch()
        wanted = self.words[InPlace.WANTED]
        self.words[InPlace.SCRATCH], self.words[InPlace.CAPACITY] = self.device.allocate(wanted), wanted
        self._is_bloated = wanted > self.device.capacity // _SCRATCH_SHARE

    def _drop_scratch(self) -> None:
        if self.words[InPlace.SCRATCH]:
            self.device.wait(self.stream.handle)
        self._release_scratch()

    def _release_scratch(self) -> None:
        address = self.words[InPlace.SCRATCH]
        self.words[InPlace.SCRATCH] = self.words[InPlace.CAPACITY] = self._is_bloated = False
        if address:
            self.device.release(address)

    def close(self) -> None:
        """The user may have destroyed the stream by now."""
        with suppress(Fault), self.device.current():
            if self.words[InPlace.SCRATCH] or self._kept:
                self.device.wait_for_all()
            self._release_scratch()
            self.device.drop_graphs(self.stream)

    def failure(self) -> Fault:
        """After a host program has returned `FAILED`."""
        status, function = self.words[InPlace.FAILURE], self.words[InPlace.FAILED_IN]
        if function < len(InPlace.DRIVER):
            return self.device.fault(InPlace.DRIVER[function], status)
        return self.device.launch_failure(status, self.stream)


class BorrowingSession(Session):
    """For arrays on the host, on a stream of the user's."""

    def __init__(self, device: Cuda, own: Callable[[int], Owner] | None, handle: int) -> None:
        if device.is_capturing(handle):
            raise refusal("its arrays are in host memory, so it would wait for their copies. Pass them on the GPU")
        self._channels = [StreamState.take(device, handle)]
        super().__init__(device, own, self._channels[0].stream)

    def close(self) -> None:
        super().close()
        if self._channels:  # after Ctrl-C, a session may be closed twice
            self._channels.pop().give_back()
