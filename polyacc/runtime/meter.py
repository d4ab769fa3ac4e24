"""The meter behind `polyacc exec`: which function had each thread's time, and made its copies.

A thread's time counts for one *account* at a time, or for none. A call changes that account when it begins and ends,
and around each region, so no moment counts twice and nothing is stored for each call. Unlike a profile, the meter
adds no event and no wait, and leaves launches in native code.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import PYFUNCTYPE, c_int64, c_void_p

from ..abi.timers import Account, Meter
from .program import timing_function

total: Account | None = None
"""The counts of all threads, in calls and outside them. It is None unless the meter has been started."""

_Address, _Charge = PYFUNCTYPE(c_void_p), PYFUNCTYPE(c_void_p, c_void_p, c_int64)
_Count = PYFUNCTYPE(None, c_int64, c_int64)


def start() -> None:
    """Meter the signatures that are compiled or loaded from now on."""
    global total
    total = total or Account.from_address(_Address(timing_function("start_meters"))())


def functions() -> tuple[int, int]:
    """The addresses of `charge` and `count` for native code, which are null unless the meter has been started."""
    return (timing_function("charge"), timing_function("count")) if total else (0, 0)


def count(what: int, amount: int) -> None:
    if total:
        _Count(timing_function("count"))(what, amount)


def own() -> Meter:
    """This thread's."""
    return Meter.from_address(_Address(timing_function("own_meter"))())


@contextmanager
def paused() -> Iterator[None]:
    """The block's time counts for no account."""
    if not total:
        yield
        return
    charge = _Charge(timing_function("charge"))
    outer = charge(None, 0)
    try:
        yield
    finally:
        charge(outer, 0)


@contextmanager
def muted() -> Iterator[None]:
    """The calls that this thread makes in the block are not the program's, and count only for `own().nanoseconds`."""
    meter = own()
    try:
        meter.is_muted = True
        yield
    finally:
        meter.is_muted = False
