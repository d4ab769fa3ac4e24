"""`polyacc exec --verify`: make the first offloaded call of each signature under plain numba too, on copies.

Whether a call offloads is known only afterwards, so its arguments are copied beforehand. To copy them for each of a
million tiny calls would take hours. So a function has a budget for copies that turn out to be needless. Once that is
spent, it copies only for sizes of a new magnitude, and an offloaded call that it has missed renews the budget.
"""

from __future__ import annotations

import os
import sys
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numba.core.compiler_lock import global_compiler_lock

from ..abi.timers import REGIONS
from ..errors import pass_on_interrupt
from ..jit.call.arguments import bind
from ..jit.call.generators import snapshot_of_random
from ..jit.call.handover import is_offered
from ..jit.call.placement import Placed
from ..jit.call.specialization import Specialization
from ..jit.dispatcher import Function
from ..runtime import meter
from . import reference
from .copies import clone
from .probing import difference, probed
from .verification import Values, is_comparable, named_parts

Call = Callable[..., Any]

_BUDGET = 0.05
"""Seconds. A program with a hundred functions loses at most five."""
_MOST_MAGNITUDES = 1024
_RUNS, _ENOUGH_SECONDS = 4, 1.0
"""A first call is slow on both sides, so a short one is repeated, and the best time counts."""


@dataclass(frozen=True)
class Verdict:
    status: Literal["agrees", "differs", "unchecked"]
    detail: str = ""
    """A clause: the first difference, or why the call was not checked."""
    seconds: float | None = None
    numba_seconds: float | None = None


_MISSED = Verdict("unchecked", "it offloaded only where no copies were made, as in calls from code that stays numba's")


@dataclass
class _Watch:
    """One function's calls so far, by `_magnitude`."""

    budget: float
    settled: set[Hashable] = field(default_factory=set)
    """Their signature has its verdict."""
    idle: set[Hashable] = field(default_factory=set)
    """One of them has been copied, and offloaded nothing."""


class _Outcome(NamedTuple):
    values: Values
    seconds: float


class Verifier:
    """It makes each call from Python. A forked process inherits it, but could not report, and so checks nothing."""

    def __init__(self) -> None:
        meter.start()
        assert meter.total
        self.seconds = 0.0
        """What the checks have added to the program's time."""
        self._verdicts: dict[Specialization, Verdict] = {}
        self._covered: set[Specialization] = set()
        """Those signatures, and their helpers."""
        self._counts, self._process = meter.total.counts, os.getpid()
        self._watches = defaultdict[Function, _Watch](lambda: _Watch(_BUDGET))
        self._references = reference.References(may_be_parallel=True), reference.References(may_be_parallel=False)

    def verdict_on(self, compiled: Specialization) -> Verdict | None:
        """None if it has offloaded nothing, or is a helper that was checked as a part of its caller."""
        has_offloaded = any(account.counts[REGIONS] for account in compiled.record.accounts)
        return self._verdicts.get(compiled, _MISSED if has_offloaded and compiled not in self._covered else None)

    def __call__(self, function: Function, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        watch, magnitude = self._watches[function], _magnitude((*args, *kwargs.items()) if kwargs else args)
        if magnitude in watch.settled:
            return call(*args, **kwargs)
        is_wanted = watch.budget > 0 or (magnitude not in watch.idle and len(watch.idle) < _MOST_MAGNITUDES)
        if is_wanted and not is_offered(function._state) and os.getpid() == self._process:
            return self._copy_and_call(_Trial(function, call, args, kwargs), watch, magnitude)
        regions = self._counts[REGIONS]
        result = call(*args, **kwargs)
        if self._counts[REGIONS] != regions:
            watch.budget = _BUDGET
        return result

    def _copy_and_call(self, trial: _Trial, watch: _Watch, magnitude: Hashable) -> Any:
        regions, before = self._counts[REGIONS], meter.own().nanoseconds
        self.seconds += trial.copying_seconds

        def conclude(result: object) -> None:
            if self._counts[REGIONS] == regions:
                watch.budget -= trial.copying_seconds
                watch.idle.add(magnitude)
                return
            seconds = (meter.own().nanoseconds - before) / 1e9
            if (compiled := trial.compiled) not in self._verdicts:
                symbols = trial.compile_result.library._get_module_for_linking().global_variables
                self._covered.update(Specialization.linked_into(each.name for each in symbols))
                self._verdicts[compiled] = Verdict("unchecked", "the check was interrupted")
                start = time.perf_counter()
                self._verdicts[compiled] = trial.verdict(result, seconds, *self._references)
                self.seconds += time.perf_counter() - start
            watch.settled.add(magnitude)

        try:
            result = trial.make()
        except Exception as error:
            conclude(error)
            raise
        conclude(result)
        return result


def _magnitude(value: Any) -> Any:
    """The same for arguments of one type whose sizes and integers have as many bits. Every call pays for this."""
    if (kind := type(value)) is np.ndarray:
        return value.dtype, value.ndim, value.flags.num, value.size.bit_length()
    if kind is int:
        return value.bit_length()
    if isinstance(value, tuple):
        return kind, *map(_magnitude, value)
    return (kind, _magnitude(value[0])) if kind is list and value else getattr(value, "_numba_type_", kind)


class _Trial:
    """One call, with copies of its arguments and of the random generators as they were before it."""

    def __init__(self, function: Function, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        start = time.perf_counter()
        self._function, self._call, self._given = function, call, (args, kwargs)
        self._rewinders, self._objection = snapshot_of_random(), ""
        try:
            self._pristine = clone(self._given)
        except (TypeError, MemoryError) as error:
            self._objection = str(error) or "there is no memory for copies of its arguments"
        self.copying_seconds = time.perf_counter() - start

    def make(self) -> Any:
        return self._call(*self._given[0], **self._given[1])

    @cached_property
    def compiled(self) -> Specialization:
        return self._function._compiled_for(*self._given)[0]

    @property
    def compile_result(self) -> Any:
        return next(
            each for each in list(self._function.overloads.values()) if Specialization.of(each) is self.compiled
        )

    def verdict(self, result: object, seconds: float, *references: reference.References) -> Verdict:
        """Call it straight after the call, with what that returned or raised. The program sees nothing of it."""
        roots = [self._function, *self._given[0], *self._given[1].values()]
        if self._objection:
            return Verdict("unchecked", self._objection)
        restorers = snapshot_of_random()
        try:
            if effect := reference.outside_effect(roots):
                return Verdict("unchecked", f"{effect}, whose effects a second call would repeat")
            with meter.muted(), _silenced():
                return self._judge(_Outcome(self._values(result, *self._given), seconds), roots, *references)
        except Exception as error:
            pass_on_interrupt(error)
            first_line = next(iter(str(error).strip().splitlines()), "")
            return Verdict("unchecked", f"the check failed with {type(error).__name__}: {first_line}")
        finally:
            for restore in restorers:
                restore()

    def _judge(
        self, ours: _Outcome, roots: Sequence[object], usual: reference.References, serial: reference.References
    ) -> Verdict:
        plain, math = self._plain(usual), self._function._options.math
        theirs = self._run(plain)
        verdict = Verdict("agrees", "", self._best(self._call, ours), self._best(plain, theirs))
        if not (found := difference(ours.values, theirs.values, math)):
            return verdict
        if threading.active_count() > 1:  # another thread may have written to its own part of an argument meanwhile
            ours = self._run(self._call)
        alone = theirs
        if reference.is_parallel(roots):
            if reference.draws(roots):
                return replace(verdict, status="unchecked", detail="numba's threads do not repeat random numbers")
            alone = self._run(plain := self._plain(serial))
        found = probed(
            lambda others: difference(ours.values, theirs.values, math, [alone.values, *others]),
            lambda context: self._run(plain, context).values,
            alone.seconds + self.copying_seconds,
        )
        return replace(verdict, status="differs", detail=found) if found else verdict

    def _plain(self, references: reference.References) -> Call:
        with global_compiler_lock, warnings.catch_warnings(action="ignore"):
            dispatcher = references.compiled(self._function, self.compile_result)

        def call(*args: Any, **kwargs: Any) -> Any:
            keywords = {name: references.in_place_of(value) for name, value in self._own(kwargs).items()}
            return dispatcher(*map(references.in_place_of, args), **keywords)

        return call

    def _own(self, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Without `device` and `stream`, which numba does not know."""
        return kwargs and Placed(self._function, (), kwargs).foreign.originals[1]

    def _run(self, call: Call, context: Callable[[], AbstractContextManager[None]] = nullcontext) -> _Outcome:
        args, kwargs = clone(self._pristine)
        for rewind in self._rewinders:
            rewind()
        with context():
            start = time.perf_counter()
            try:
                result = call(*args, **kwargs)
            except Exception as error:
                pass_on_interrupt(error)
                result = error
            seconds = time.perf_counter() - start
        return _Outcome(self._values(result, args, kwargs), seconds)

    def _best(self, call: Call, first: _Outcome) -> float:
        times = [first.seconds]
        while len(times) < _RUNS and sum(times) < _ENOUGH_SECONDS:
            times.append(self._run(call).seconds)
        return min(times)

    def _values(self, result: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Values:
        """All that a call has returned or raised, and all that it could have changed."""
        error = repr(result) if isinstance(result, Exception) else None
        values = {"the exception": error, "result": None if error else result}
        arguments, _ = bind(self._function.py_func, args, self._own(kwargs))
        values |= {f"the argument {name}" if name in values else name: value for name, value in arguments.items()}
        return {name: part for pair in values.items() for name, part in named_parts(*pair) if is_comparable(part)}


class _Silencer:
    """Stands for standard output, and passes on only what the program's other threads write."""

    def __init__(self) -> None:
        self.stream, self.thread = sys.stdout, threading.get_ident()

    def write(self, text: str) -> int:
        others = {each.ident for each in threading.enumerate()} - {self.thread}  # numba's own threads are not listed
        return self.stream.write(text) if not self.thread or threading.get_ident() in others else len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def _silenced() -> Iterator[None]:
    sys.stdout = silencer = _Silencer()
    try:
        yield
    finally:
        silencer.thread = 0  # another thread's silencer may still write through it
        if sys.stdout is silencer:
            sys.stdout = silencer.stream
