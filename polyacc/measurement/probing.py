"""Tell a wrong result from one that the program does not define.

numba's code is run twice more: rounding down with new memory full of zeros, and rounding up with it full of ones
(Kahan's test of a computation's sensitivity to rounding). An element that then changes is uncertain by that much. So
a sum may cancel or be a long one in float32, and cells of `np.empty` may stay unwritten, without a false alarm.
"""

from __future__ import annotations

import ctypes
import math
import os
import pickle
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, partial
from typing import Any

import numpy as np

from ..abi import layouts
from ..codegen.native import host_object
from ..runtime.dtypes import format_of
from ..runtime.program import ObjectCode
from .verification import Tolerance, Values, is_numeric, usual_epsilon

Run = Callable[[Callable[[], AbstractContextManager[None]]], Values]
"""Makes the call on new copies, within the context that it is given."""

_NEAREST, _UPWARDS, _DOWNWARDS = 1, 2, 3
"""As `llvm.set.rounding` numbers them."""
_SPREADS = 4
"""How many times its uncertainty an element may be off. Errors that all go one way are far larger than random ones."""
_NOISE = 1000
"""Units in the last place of an array's typical element. A fused multiply-add can leave that where numba has 0."""
_SLOWDOWN, _LEAST_SECONDS = 20, 10
"""A loop may never converge under directed rounding, so the runs have a limit."""


class _Allocator(ctypes.Structure):
    """Python's `PyMemAllocatorEx`."""

    _fields_ = tuple((name, ctypes.c_void_p) for name in ("context", "malloc", "calloc", "realloc", "free"))


@cache
def _code() -> tuple[Callable[[], None], Callable[[int, int], None]]:
    code = ObjectCode(host_object(layouts.read(__package__, "probing.ll", allocator=_Allocator), 0))
    disturb = ctypes.PYFUNCTYPE(None, ctypes.c_int32, ctypes.c_uint8)(code.address("disturb"))
    return ctypes.PYFUNCTYPE(None)(code.address("fill_new_memory")), disturb


def difference(actual: Values, expected: Values, math: str | None, others: Sequence[Values] = ()) -> str | None:
    """Describe the first value that differs by more than the `others`, which are numba's too, differ from it."""
    actual, expected, *others = map(_by_fields, (actual, expected, *others))
    for name in {**expected, **actual}:
        ours, theirs = actual.get(name), expected.get(name)
        dtypes = [np.asarray(theirs).dtype] if is_numeric(theirs) else []
        tolerance = Tolerance(usual_epsilon(dtypes, math), floor=None if math else 0.0)
        if tolerance.mismatch({name: ours}, {name: theirs}):
            forgiven = _forgiven(ours, theirs, [each.get(name) for each in others])
            if found := tolerance.mismatch({name: ours}, {name: forgiven}):
                return found
    return None


def _by_fields(values: Values) -> Values:
    """With an array for each field of an array of records."""
    found: Values = {}
    for name, value in values.items():
        fields = value.dtype.names if isinstance(value, np.ndarray | np.void) else None
        found |= _by_fields({f"{name}[{each!r}]": value[each] for each in fields}) if fields else {name: value}
    return found


@np.errstate(all="ignore")
def _forgiven(actual: Any, expected: Any, others: Sequence[Any]) -> Any:
    """`expected`, with the elements of `actual` where those are within the uncertainty."""
    values = [actual, expected, *others]
    if not all(map(is_numeric, values)) or len({np.shape(each) for each in values}) > 1:
        return actual if any(Tolerance(0).mismatch({"": each}, {"": expected}) for each in others) else expected
    ours, theirs, *rest = map(np.asarray, values)
    if format_of(theirs.dtype) and ours.dtype == theirs.dtype:
        ours, theirs, *rest = (each.astype(np.float32) for each in (ours, theirs, *rest))
        return _forgiven(ours, theirs, rest).astype(expected.dtype)
    spread = np.max([np.zeros(theirs.shape), *(_distance(each, theirs) for each in rest)], axis=0)
    if theirs.dtype.kind not in "fc":
        return np.where(spread > 0, ours, theirs)
    sizes = abs(theirs[np.isfinite(theirs) & (theirs != 0)])
    typical = np.quantile(sizes, 0.25) if sizes.size else 0  # not the largest, which may stand for "none"
    noise = _NOISE * np.finfo(theirs.dtype).eps * typical
    return np.where(_distance(ours, theirs) <= _SPREADS * spread + noise, ours, theirs)


def _distance(first: Any, second: Any) -> Any:
    """Infinite between different values that are not both finite floats."""
    apart = np.nan_to_num(abs(first - second), nan=np.inf, posinf=np.inf) if second.dtype.kind in "fc" else np.inf
    return np.where((first == second) | ((first != first) & (second != second)), 0, apart)


def probed(judge: Callable[[Sequence[Values]], str | None], run: Run, seconds: float) -> str | None:
    """What `judge` says with the two further runs, each of which should take about `seconds`.

    They are made in a forked process, as they may go out of bounds or never end. If so, `judge` gets none.
    """
    fill_new_memory, _ = _code()
    reader, writer = os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # the child needs no other thread
        child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_LEAST_SECONDS + math.ceil(_SLOWDOWN * seconds))
            fill_new_memory()
            runs = [run(partial(_disturbed, *each)) for each in ((_DOWNWARDS, 0), (_UPWARDS, 0xFF))]
            signal.alarm(0)
            os.write(writer, pickle.dumps(judge(runs)))
        finally:
            os._exit(0)
    os.close(writer)
    try:
        with open(reader, "rb") as pipe:
            answer = pipe.read()
    except BaseException:  # Ctrl-C
        os.kill(child, signal.SIGKILL)
        raise
    finally:
        with suppress(ChildProcessError):  # the program may reap its children by itself
            os.waitpid(child, 0)
    found: str | None = pickle.loads(answer) if answer else judge(())
    return found


@contextmanager
def _disturbed(rounding: int, byte: int) -> Iterator[None]:
    _, disturb = _code()
    disturb(rounding, byte)
    try:
        yield
    finally:
        disturb(_NEAREST, byte)
