"""A call that says where it is to run: by `device=` or `stream=`, or by having arguments on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import lru_cache
from inspect import CO_GENERATOR
from typing import Any

from ...abi.table import ELEMENTS_PER_LAUNCH, WRITE
from ...arrays.device_array import DeviceArray
from ...arrays.places import checked_device, checked_stream, chosen_gpu
from ...errors import DeviceError, OffloadError, OffloadWarning
from ...runtime import cuda
from ...runtime.captures import refusal
from ...runtime.capturing import CapturingTable
from ...runtime.device import Fault
from ...runtime.table import EVERYTHING, BufferTable
from ...runtime.views import View
from .arguments import snapshot
from .foreign import Foreign
from .handover import THREAD, open_offer
from .results import Results, home_of
from .state import FunctionState

_KEYWORDS = ("device", "stream")
_NUMBERS = frozenset({type(None), bool, int, float, complex})


@dataclass(frozen=True, slots=True)
class Route:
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
    is_simple: bool
    """Whether all the foreign arrays are on the machine's only GPU."""


@lru_cache(1024)
def _route(given: tuple[View, ...], ordinal: int | None, stream: int | None) -> Route | None:
    if not (views := tuple(view for view in given if view.gpu is not None)):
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
    is_simple = views == given and device.gpus == 1
    probes = tuple(map(device.capture_probe, (ours, *producers)))
    return Route(device, views, ours, producers, any(view.hides_stream for view in filled), probes, is_simple)


class Placed:
    """One call of a decorated function, taken apart."""

    __slots__ = ("device", "foreign", "function", "is_usual", "results", "route", "state", "stream")
    state: FunctionState
    results: Results | None

    def __init__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.function, self.state, self.results = function, function._state, None
        self.device, self.stream = self.state.options.device, self.state.options.stream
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

    @contextmanager
    def current(self) -> Iterator[None]:
        """Meanwhile, what this thread compiles and runs is for the call's GPU and stream."""
        if self.device and not self.route and self.state.options.policy.kind.is_gpu:
            chosen_gpu(self.device)
        outer = THREAD.device, THREAD.stream
        try:
            if not self.is_usual:
                ordinal = self.route.device.ordinal if self.route else self.device
                THREAD.device, THREAD.stream = (self.state, ordinal), self.stream
            yield
        finally:
            THREAD.device, THREAD.stream = outer

    def run(self) -> Any:
        if (route := self.route) and route.is_simple:
            return self._on_gpu(route)
        with self.current(), self._protecting():
            if route:
                return self._on_gpu(route)
            args, kwargs = given = self.foreign.arguments({})
            return Results(self.state, self.foreign).restored(self.function(*args, **kwargs), given)

    def _protecting(self) -> AbstractContextManager[None]:
        """Other libraries' read-only arrays in host memory."""
        if views := self.foreign.read_only_on_host():
            compiled, _ = self.function._compiled_for(*self.foreign.for_questions())
            if not compiled.outline.respects_read_only:
                return self.foreign.protecting(views)
        return nullcontext()

    def _on_gpu(self, route: Route) -> Any:
        if self.state.function.__code__.co_flags & CO_GENERATOR:
            names = self.foreign.names(route.views)
            raise TypeError(f"`{self.function.__name__}` is a generator, so it cannot take arrays on a GPU ({names})")
        try:
            if route.device.lost:
                raise Fault(route.device.lost)
            for is_capturing in route.probes:
                if is_capturing():
                    return self._captured(route)
            table = BufferTable.take(route.device, route.stream, route.stream == cuda.PER_THREAD_STREAM)
            try:
                result = self._through(table, route)
            finally:
                table.give_back()
            return self.results.converted(result) if self.results else result
        except Fault as fault:
            names = self.foreign.names(route.views)
            raise DeviceError(
                f"`{self.function.__name__}`: the GPU failed: {fault}. "
                f"The contents of the device arguments ({names}) are undefined."
            ) from None

    def _call(self, table: BufferTable, route: Route) -> Any:
        """Offer the table to the function's host code, and call that with the stand-ins."""
        on_gpu = table.arguments
        args, kwargs = given = self.foreign.arguments(on_gpu.stand_ins)
        if not self.state.asks:
            on_gpu.cause = self.function.py_func.__code__.co_firstlineno, "a bug in polyacc has left it to numba"
            table.to_host(*EVERYTHING, WRITE)
        offer = THREAD.offer or open_offer()
        outer = offer.function, offer.table
        try:
            offer.table, offer.function = table.address, id(self.state)
            result = self.function(*args, **kwargs) if kwargs else self.function(*args)
        finally:
            offer.function, offer.table = outer
        if type(result) in _NUMBERS:
            return result
        self.results = Results(self.state, self.foreign, table, route.device)
        return self.results.restored(result, given)

    def _through(self, table: BufferTable, route: Route) -> Any:
        device, is_strict = route.device, self.state.options.strict
        table.begin(table.stand_ins.of(route.views), 0 if is_strict else ELEMENTS_PER_LAUNCH)
        if route.producers or self.stream or route.stream != cuda.LEGACY_STREAM:
            home = home_of(self.foreign)[1]
            table.launcher.home = 0 if home == route.stream else home
        else:
            table.launcher.home = 0
        restorers = self._snapshot(route) if is_strict else ()
        if route.producers:
            with device.current():
                for producer in route.producers:
                    device.order(producer, route.stream)
        keeps_writes = True
        try:
            return self._call(table, route)
        except (Fault, OffloadError) as error:
            keeps_writes = isinstance(error, OffloadError) and not is_strict  # it is then a helper's
            for restore in restorers:
                restore()
            raise
        finally:
            if keeps_writes:
                table.conclude()
            consumers = self.results.streams - {route.stream} if self.results else ()
            if route.producers or route.hides_stream or table.arguments.cause or consumers:
                self._finish(table, route, {*route.producers, *consumers}, keeps_writes)

    def _captured(self, route: Route) -> Any:
        """Join the capture that one of the call's streams is in. A graph cannot wait for the other streams."""
        device = route.device
        with device.current():
            named = [each for each in (route.stream, *route.producers) if each != cuda.LEGACY_STREAM]
            captures = {each: found for each in named or [route.stream] if (found := device.capture_of(each))}
        if len({capture.number for capture in captures.values()}) != 1:
            raise refusal("its arguments' streams are not all in one capture")
        stream, *producers = captures
        table = CapturingTable.take(device, stream, stream == cuda.PER_THREAD_STREAM)
        try:
            table.join(captures[stream], table.stand_ins.of(route.views))
            for array in self.foreign.arrays:
                if type(array) is DeviceArray:
                    array._escape()  # the graph may be replayed on any stream
            try:
                result = self._call(table, route)
                table.conclude()
            finally:
                table.submit(producers)
        finally:
            table.give_back()
        return self.results.converted(result) if self.results else result

    def _snapshot(self, route: Route) -> list[Any]:
        """Of what is on the host. The GPU's arrays are unchanged if nothing is offloaded and nothing is stored."""
        args, kwargs = self.foreign.arguments(dict.fromkeys(route.views))
        return list(snapshot((*args, *kwargs.values())))

    def _finish(self, table: BufferTable, route: Route, consumers: set[int], keeps_writes: bool) -> None:
        device, on_gpu = route.device, table.arguments
        if on_gpu.cause:
            table.forget_arguments()
        with suppress(*() if keeps_writes else (Fault,)), device.current():
            for buffer in on_gpu.buffers if keeps_writes else ():
                on_gpu.to_device(buffer, False, device, route.stream)
            for consumer in consumers:
                device.order(route.stream, consumer)
            if route.hides_stream and self.stream:
                device.keep(table.launcher.kept, route.stream, self.foreign.owner)
            elif route.hides_stream:
                device.wait(route.stream)
        if on_gpu.cause and keeps_writes and on_gpu.fetched:
            self._warn_of_copies(*on_gpu.cause, on_gpu.fetched, on_gpu.stored)

    def _warn_of_copies(self, line: int, why: str, fetched: Mapping[View, int], stored: Mapping[View, int]) -> None:
        def listed(traffic: Mapping[View, int]) -> str:
            return f"{self.foreign.names(traffic)} ({sum(traffic.values()):,} bytes)"

        back = f", and {listed(stored)} back" if stored else ""
        message = f"this call copied {listed(fetched)} from the GPU to the host{back}, as {why}."
        self.state.warn(OffloadWarning, f"copies at {line}", line, message)
