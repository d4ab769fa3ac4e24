"""What a call has been told of where to run, on its way through numba's dispatcher to its host code."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from ctypes import PYFUNCTYPE, c_int, c_int64, c_size_t, c_void_p, pythonapi
from typing import Any

from ...arrays.places import UserStream


class Handover(ctypes.Structure):
    """The key under which each thread has its `Offer`. It stays null in a process that has no device arrays."""

    _fields_ = (("key", c_void_p),)


class Offer(ctypes.Structure):
    """The next call of the `function` takes the table, and sets that word to 0."""

    _fields_ = (("function", c_int64), ("table", c_void_p))


class _Thread(threading.local):
    offer: Offer | None = None
    device: tuple[object, int | None] = None, None
    """The function and the GPU of the innermost call that names one, or has arguments on one."""
    stream: UserStream | None = None
    """What the innermost call on arrays of the host was given as `stream=`."""
    first_call: tuple[object, Callable[[Any], None]] | None = None
    """The function that is being compiled for a call, and what to do with its `Specialization` before the host code."""


HANDOVER, THREAD = Handover(), _Thread()
_KEY = PYFUNCTYPE(c_void_p)(("PyThread_tss_alloc", pythonapi))()
PYFUNCTYPE(c_int, c_void_p)(("PyThread_tss_create", pythonapi))(_KEY)
_get = PYFUNCTYPE(c_void_p, c_void_p)(("PyThread_tss_get", pythonapi))
_set = PYFUNCTYPE(c_int, c_void_p, c_void_p)(("PyThread_tss_set", pythonapi))
_calloc = PYFUNCTYPE(c_void_p, c_size_t, c_size_t)(("PyMem_RawCalloc", pythonapi))


def is_offered(function: object) -> bool:
    """Whether a call of it is on its way with stand-ins, which have no values."""
    return bool(THREAD.offer and THREAD.offer.function == id(function))


def open_offer() -> Offer:
    """This thread's. It is never freed, as a native thread may outlive its state in Python."""
    _set(_KEY, address := _get(_KEY) or _calloc(1, ctypes.sizeof(Offer)))
    HANDOVER.key = _KEY
    THREAD.offer = offer = Offer.from_address(address)
    return offer
