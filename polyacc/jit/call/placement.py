"""A call that says where it is to run: by `device=` or `stream=`, or by having arguments on a GPU."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from inspect import CO_GENERATOR
from typing import TYPE_CHECKING, Any, NamedTuple

from ...abi.binary import InPlace
from ...arrays.places import UserStream, checked_device, checked_stream
from ...errors import DeviceError, OffloadError, OffloadWarning
from ...runtime import cuda
from ...runtime.captures import refusal
from ...runtime.channels import StreamState
from ...runtime.device import Fault
from ...runtime.recording import CapturingStream
from ...runtime.timers import RECORDER
from ...runtime.views import View
from .arguments import snapshot
from .foreign import Foreign

if TYPE_CHECKING:
    from ..calling import Dispatcher

_KEYWORDS = ("device", "stream")


class _Thread(threading.local):
    stream: UserStream | None = None
    """What the innermost call on arrays of the host was given as `stream=`."""


THREAD = _Thread()


class Route(NamedTuple):
    """Where a call with arguments on a GPU runs."""

    device: cuda.Cuda
    views: tuple[View, ...]
    stream: int
    producers: tuple[int, ...]
    """The other streams of its arguments. It comes after their work so far, and before their later work."""
    hides_stream: bool
    """Whether a producer has a stream that is not known, and so cannot be made to wait."""
    probes: tuple[Callable[[], bool], ...]
    """For each of the streams, whether it is being captured."""


@lru_cache(1024)
def _route(views: tuple[View, ...], ordinal: int | None, stream: int | None) -> Route | None:
    if not (views := tuple(view for view in views if view.gpu is not None)):
        return None
    filled = [view for view in views if view.nbytes] or views[:1]
    gpus = sorted({view.gpu or 0 for view in filled})
    if len(gpus) > 1:
        raise ValueError(f"its arguments are on different GPUs: {', '.join(map(str, gpus))}")
    if ordinal not in (None, *gpus):
        raise ValueError(f"device={ordinal} was asked for, but its arguments are on GPU {gpus[0]}")
    ours = stream or next((view for view in filled if not view.hides_stream), filled[0]).stream
    producers = tuple({view.stream for view in filled} - {ours})
    device = cuda.open_device(gpus[0])
    probes = tuple(map(device.capture_probe, (ours, *producers)))
    return Route(device, views, ours, producers, any(view.hides_stream for view in filled), probes)


def _fetch_all(channel: StreamState, edition: Dispatcher) -> None:
    options = edition._options
    why = "it has a schedule for the CPU" if options.script else f'it has target="{options.target}"'
    channel.fetch(channel.mirrors.each, edition.py_func.__code__.co_firstlineno, why)


class Placed:
    """One call, taken apart."""

    __slots__ = ("device", "foreign", "function", "is_usual", "route", "stream")

    def __init__(self, function: Dispatcher, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.function, self.device, self.stream = function, function._options.device, function._options.stream
        rest = self._take_keywords(kwargs) if kwargs else kwargs
        handle = self.stream.handle if self.stream else None
        self.foreign = Foreign(function.py_func, args, rest, handle or cuda.LEGACY_STREAM)
        self.is_usual = not self.foreign.arrays and len(rest) == len(kwargs)
        """Whether it has nothing that numba does not know."""
        try:
            self.route = _route(self.foreign.views, self.device, handle)
        except ValueError as error:
            raise ValueError(f"{function.__name__}(): {error}") from None
        except Fault as fault:
            raise DeviceError(f"`{function.__name__}` has arguments on a GPU that it cannot use: {fault}") from None

    def _take_keywords(self, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        """A parameter of the function's own keeps its name."""
        code = self.function.py_func.__code__
        own = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        ours = {name: kwargs[name] for name in _KEYWORDS if name in kwargs and name not in own}
        self.stream = checked_stream(ours.get("stream")) or self.stream
        if (device := checked_device(ours.get("device"))) is not None:
            self.device = device
        return {name: value for name, value in kwargs.items() if name not in ours} if ours else kwargs

    @property
    def edition(self) -> Dispatcher:
        """What compiles and runs it."""
        if route := self.route:
            return self.function._edition(route.device.ordinal, self.function._runs_in_place)
        return self.function._edition(self.device or 0, False)

    def run(self) -> Any:
        if views := self.foreign.read_only_on_host():
            compiled, _ = self.edition._compiled_for(*self.foreign.for_questions())
            if not compiled.outline.respects_read_only:
                with self.foreign.protecting(views):
                    return self._run()
        return self._run()

    def _run(self) -> Any:
        if self.route:
            return self._on_gpu(self.route)
        args, kwargs = given = self.foreign.arguments({})
        outer, THREAD.stream = THREAD.stream, self.stream
        try:
            return self.foreign.restored(self.edition(*args, **kwargs), given, None)
        finally:
            THREAD.stream = outer

    def _on_gpu(self, route: Route) -> Any:
        if self.function.py_func.__code__.co_flags & CO_GENERATOR:
            names = self.foreign.names(route.views)
            raise TypeError(f"`{self.function.__name__}` is a generator, so it cannot take arrays on a GPU ({names})")
        try:
            if route.device.lost:
                raise Fault(route.device.lost)
            for is_capturing in route.probes:
                if is_capturing():
                    return self._captured(route)
            channel = StreamState.take(route.device, route.stream)
            try:
                return self._through(channel, route)
            finally:
                channel.give_back()
        except Fault as fault:
            names = self.foreign.names(route.views)
            raise DeviceError(
                f"`{self.function.__name__}`: the GPU failed: {fault}. "
                f"The contents of the device arguments ({names}) are undefined."
            ) from None

    def _through(self, channel: StreamState, route: Route) -> Any:
        edition, device, mirrors = self.edition, route.device, channel.mirror(route.views)
        args, kwargs = channel.arguments = self.foreign.arguments(mirrors.stand_ins)
        restorers = self._snapshot(route) if edition._options.strict else ()
        channel.words[InPlace.MIRRORS] = 0 if RECORDER.detail else mirrors.table
        if route.producers:
            with device.current():
                for producer in route.producers:
                    device.order(producer, route.stream)
        keeps_writes = True
        try:
            if not edition._options.in_place:
                _fetch_all(channel, edition)
            result = edition(*args, **kwargs)
            return result if result is None else self.foreign.restored(result, (args, kwargs), mirrors)
        except (Fault, OffloadError) as error:
            keeps_writes = isinstance(error, OffloadError) and not edition._options.strict  # it is then a helper's
            for restore in restorers:
                restore()
            raise
        finally:
            if route.producers or route.hides_stream or channel.cause or self.foreign.lends:
                self._finish(channel, route, keeps_writes)

    def _captured(self, route: Route) -> Any:
        """Join the capture that one of the call's streams is in. A graph cannot wait for the other streams."""
        device = route.device
        with device.current():
            named = [each for each in (route.stream, *route.producers) if each != cuda.LEGACY_STREAM]
            captures = {each: found for each in named or [route.stream] if (found := device.capture_of(each))}
        if len({capture.number for capture in captures.values()}) != 1:
            raise refusal("its arguments' streams are not all in one capture")
        stream, *producers = captures
        channel = CapturingStream.take(device, stream)
        try:
            channel.begin(captures[stream], producers)
            edition, mirrors = self.edition, channel.mirror(route.views)
            args, kwargs = channel.arguments = self.foreign.arguments(mirrors.stand_ins)
            if not edition._options.in_place:
                _fetch_all(channel, edition)
            try:
                return self.foreign.restored(edition(*args, **kwargs), (args, kwargs), mirrors)
            finally:
                channel.submit()
        finally:
            channel.give_back()

    def _snapshot(self, route: Route) -> list[Any]:
        """Of what is on the host. The GPU's arrays are unchanged if nothing is offloaded and nothing is stored."""
        args, kwargs = self.foreign.arguments(dict.fromkeys(route.views))
        return list(snapshot((*args, *kwargs.values())))

    def _finish(self, channel: StreamState, route: Route, keeps_writes: bool) -> None:
        device, mirrors, cause = route.device, channel.mirrors, channel.cause
        if cause:
            channel.forget_mirrors()
        with suppress(*() if keeps_writes else (Fault,)), device.current():
            if keeps_writes:
                mirrors.store(mirrors.each, device, route.stream)
            for consumer in {*route.producers, *[cuda.LEGACY_STREAM] * self.foreign.lends} - {route.stream}:
                device.order(route.stream, consumer)
            if route.hides_stream and self.stream:
                channel.keep(self.foreign.owner)
            elif route.hides_stream:
                device.wait(route.stream)
        if cause and keeps_writes and mirrors.fetched:
            self._warn_of_copies(*cause, mirrors.fetched, mirrors.stored)

    def _warn_of_copies(self, line: int, why: str, fetched: Mapping[View, int], stored: Mapping[View, int]) -> None:
        def listed(traffic: Mapping[View, int]) -> str:
            return f"{self.foreign.names(traffic)} ({sum(traffic.values()):,} bytes)"

        back = f", and {listed(stored)} back" if stored else ""
        message = f"this call copied {listed(fetched)} from the GPU to the host{back}, as {why}."
        self.function._state.warn(OffloadWarning, f"copies at {line}", line, message)
