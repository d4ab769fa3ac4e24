"""Store the results of a device in the user's arrays: only what the function has written, and all at once.

Python runs signal handlers between its instructions. So that none sees half the results, and Ctrl-C cannot strike
there, the calling thread makes all the stores, or waits for them, within one call of a built-in function.
"""

from __future__ import annotations

import ctypes
import operator
import sys
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .copiers import in_threads

_LEAST_SHARED_BYTES = 1 << 21
_libc = ctypes.CDLL(None)


class Delivery(NamedTuple):
    elements: NDArray[Any]
    values: NDArray[Any]
    baseline: NDArray[Any] | None = None
    """What the device began with, unless all the elements are written. One that has not changed is left alone."""
    where: NDArray[Any] | None = None
    """In place of that, a mask of the elements that are written."""

    def assignment(self) -> tuple[NDArray[Any], Any, NDArray[Any]]:
        """The arguments of `setitem`."""
        if self.where is not None:
            return self.elements, self.where, self.values[self.where]
        if self.baseline is None:
            return self.elements, ..., self.values
        if self.values.dtype.kind == "c":
            changed = _differ(self.values.real, self.baseline.real) | _differ(self.values.imag, self.baseline.imag)
        else:
            changed = self.values != self.baseline
        return self.elements, changed, self.values[changed]


def _differ(first: NDArray[Any], second: NDArray[Any]) -> Any:
    return first.view(np.uint64) != second.view(np.uint64)


def deliver(deliveries: Sequence[Delivery]) -> None:
    if sum(each.values.nbytes for each in deliveries) < _LEAST_SHARED_BYTES or sys.is_finalizing():
        deque(starmap(operator.setitem, [each.assignment() for each in deliveries]), 0)
        return
    assignments = in_threads(each.assignment for each in deliveries)
    if not _uninterrupted(lambda: in_threads(partial(operator.setitem, *each) for each in assignments)):
        deque(starmap(operator.setitem, assignments), 0)


def _uninterrupted(job: Callable[[], object]) -> bool:
    """Run it in a new thread, while this one waits where it handles no signals. False if it has not succeeded."""
    handle, done = ctypes.c_void_p(), []
    start = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: done.append(job()))
    calls = (
        partial(_libc.pthread_create, ctypes.byref(handle), None, start, None),
        partial(_libc.pthread_join, handle, None),
    )
    any(map(operator.call, calls))
    return bool(done)
