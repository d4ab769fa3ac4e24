"""Without `nogil`, calls from different threads take turns, as numba's do by holding the GIL.

A call of ours can lose the GIL: when it runs Python, to compile or to move arrays, and when it waits for a GPU. So it
holds the turn for that long, and other calls wait before they begin. `glue.ll` takes the turn and gives it back.
"""

import ctypes
import os
import threading
import time
from typing import Any

from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock

_LOOK_SECONDS = 5e-4
_MOST_SECONDS = 300
"""The holder may be in a signal handler that waits for this very thread."""


class Turn(ctypes.Structure):
    """The GIL guards it."""

    _fields_ = (("holder", ctypes.c_ulong), ("waiting", ctypes.c_int64), ("wait", ctypes.py_object))


def is_ours() -> bool:
    return bool(TURN.holder == threading.get_ident())


class Queueing:
    """Stands for a library while numba adds a function's wrapper to it, and lets a call from Python queue first."""

    def __init__(self, library: Any, wrapper: str) -> None:
        self._library, self._wrapper = library, wrapper

    def add_ir_module(self, module: Any) -> None:
        entry, word = module.get_global(self._wrapper).entry_basic_block, ir.IntType(64)
        branch, entry.terminator = entry.instructions.pop(), None
        builder = ir.IRBuilder(entry)
        result = builder.call(ir.Function(module, ir.FunctionType(word, ()), "polyacc_queue"), ())
        with builder.if_then(builder.icmp_signed("<", result, word(0)), likely=False):
            builder.ret(entry.function.return_value.type(None))
        builder.cbranch(*branch.operands)
        self._library.add_ir_module(module)


def _wait() -> bool:
    """Until the turn is free and those who came earlier have had theirs. False if the call is to begin regardless."""
    if global_compiler_lock.is_locked():  # by this thread, and the holder may need it
        return False
    deadline = time.monotonic() + _MOST_SECONDS
    with _queue:
        while TURN.holder and time.monotonic() < deadline:
            time.sleep(_LOOK_SECONDS)
    return time.monotonic() < deadline


def _reset() -> None:
    global _queue
    TURN.holder, TURN.waiting, _queue = 0, 0, threading.RLock()


TURN, _queue = Turn(wait=_wait), threading.RLock()
os.register_at_fork(after_in_child=_reset)
