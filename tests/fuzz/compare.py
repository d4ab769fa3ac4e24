"""Run a program under numba and under polyacc, and find the first difference."""

import ctypes
import ctypes.util
import itertools
import platform
import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from unittest import mock

import numba
import numpy as np

import polyacc
from polyacc.jit.call import executor
from polyacc.runtime.device import Fault
from polyacc.runtime.emulator import Emulator

from .narrow import FORMATS

_LIBM = ctypes.CDLL(ctypes.util.find_library("m"))
_FE_INEXACT = 0x20 if platform.machine() == "x86_64" else 0x10
_INJECTED = "injected"
GPU_FAILED = "the GPU failed: "
"""How the reason for such a fallback begins."""


class Invalid(Exception):
    """numba does not compile the program."""


@dataclass(frozen=True)
class Verdict:
    failure: str | None = None
    launched: bool = False
    """Whether any call that was compared ran kernels."""
    compared: int = 0
    """The number of calls."""
    rounded: int = 0
    """Of those, the calls without `exact` that ran generated code, and in which numba rounded."""
    threaded: int = 0
    """And those that shared a kernel among the CPU's threads."""


@dataclass(frozen=True)
class Outcome:
    raised: type | None
    values: dict[str, np.ndarray]
    """What was returned, and the memory of every array."""
    rounded: bool


def _failing(doomed):
    numbers = itertools.count(1)

    def counted(operation):
        def method(*args):
            if next(numbers) == doomed:
                raise Fault(_INJECTED)
            return operation(*args)

        return method

    names = "allocate", "upload", "download", "wait"
    return mock.patch.multiple(Emulator, **{name: counted(getattr(Emulator, name)) for name in names})


def device_fault(function):
    """One that was not injected. polyacc does the work again on the host, so the results do not show it."""
    faults = (reason for reason in function.stats.fallbacks if reason.startswith(GPU_FAILED))
    return next((reason for reason in faults if not reason.endswith(_INJECTED)), None)


@contextmanager
def _one_thread():
    """Then a `prange` adds in the order of the source, and rounds where the inexact flag shows it."""
    threads = numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        yield
    finally:
        numba.set_num_threads(threads)


def noting_rounding(function, *arguments):
    """Its result, and whether the processor's inexact flag shows that it rounded anything."""
    _LIBM.feclearexcept(_FE_INEXACT)
    result = function(*arguments)
    return result, bool(_LIBM.fetestexcept(_FE_INEXACT))


def run(function, program, call, for_numba=False):
    arguments, memories = program.arguments(call, for_numba)
    try:
        with _failing(call.fault) if call.fault else nullcontext():
            (result, rounded), raised = noting_rounding(function, *arguments), None
    except (ArithmeticError, ValueError, IndexError, AssertionError) as error:
        result, rounded, raised = None, bool(_LIBM.fetestexcept(_FE_INEXACT)), type(error)
    results = () if result is None else result if isinstance(result, tuple) else (result,)
    memories |= {name: each.astype(np.float32) for name, each in memories.items() if each.dtype.name in FORMATS}
    return Outcome(raised, {f"result {k}": np.array([each]) for k, each in enumerate(results)} | memories, rounded)


def expectations(program, threaded=False):
    """numba's outcome for each call that has only one right answer.

    A subscript out of bounds has none. Neither has a call in which numba rounded, if a sum may be reordered.
    Arrays that overlap can make a sum of any statement, and a race of any `prange`.
    """
    try:
        options = {"parallel": program.parallel, "boundscheck": not program.parallel, "no_cfunc_wrapper": True}
        reference = numba.njit(program.signature(for_numba=True), **options)(program.function(for_numba=True))
    except (numba.NumbaError, SyntaxError) as error:
        raise Invalid(str(error)) from None
    calls = [call for call in program.calls if threaded or not call.threaded]
    calls = [call for call in calls if call.overlap is None or not program.parallel]
    with _one_thread() if program.parallel else nullcontext():
        outcomes = [(call, run(reference, program, call, for_numba=True)) for call in calls]
    return [(call, o) for call, o in outcomes if _is_settled(program, call, o)]


def _is_settled(program, call, outcome):
    if outcome.raised in (IndexError, AssertionError):  # the latter is numba's parallel passes, wrong on empty slices
        return False
    if program.exact or (program.may_round and call.overlap is None):
        return True
    return not outcome.rounded


def difference(expected, actual):
    """Values are compared bit for bit, except that all NaNs are alike."""
    if expected.raised is not actual.raised:
        return f"raised {actual.raised}, and numba {expected.raised}"
    for name, want in expected.values.items():
        got = actual.values[name]
        if (want.dtype, want.shape) != (got.dtype, got.shape):
            return f"{name} is a {got.dtype} of {got.shape}, and numba's a {want.dtype} of {want.shape}"
        want, got, bits = want.ravel(), got.ravel(), f"u{want.itemsize}"
        wrong = np.flatnonzero((want.view(bits) != got.view(bits)) & ((want == want) | (got == got)))
        if wrong.size:
            first = wrong[:4]
            return f"{name} differs in {wrong.size} of {want.size}: at {first} it has {got[first]}, not {want[first]}"
    return None


def check(program, target, expected=None):
    """Compare `target` with numba. `expected` saves compiling the program again for another target."""
    expected = expectations(program, threaded=target == "cpu") if expected is None else expected
    rounded, threaded, pool = 0, 0, executor._POOL._state
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", polyacc.OffloadWarning)
        warnings.simplefilter("error", polyacc.BugWarning)
        try:
            options = {"target": target, "exact": program.exact, "config": program.config, "parallel": program.parallel}
            function = polyacc.jit(program.signature(), **options)(program.function())
            for call, outcome in expected:
                pool.tasks, before = 0, function.stats.calls[target]
                actual = run(function, program, call)
                if failure := device_fault(function) or difference(outcome, actual):
                    return Verdict(f"{failure}\nin {call}")
                rounded += outcome.rounded and not program.exact and function.stats.calls[target] > before
                threaded += pool.tasks > 1
        except Exception as error:
            return Verdict(f"{type(error).__name__}: {error}")
    return Verdict(None, bool(set(function.stats.calls) - {"numba"}), len(expected), rounded, threaded)
