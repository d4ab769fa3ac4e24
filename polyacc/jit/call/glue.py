"""The memory that compiled host code shares with Python. `glue.ll` says how it is used."""

import ctypes
import secrets
from importlib.resources import files

import llvmlite.binding as llvm

from ...codegen.native import host_object
from ...runtime.program import ObjectCode, keep_for_ever
from ..store.folder import CacheNamespace, Folder
from ..store.key import installation
from . import turns

WHERE = {"cuda": 1, "emulate": 2, "cpu": 4}
ENTER, COMMIT, RAISE, ABANDON, IDLE, TOUCH = range(6)
DECLINED, RAN, REPLAY = range(3)
NEVER, UNLESS_DEFERRING, ALWAYS = range(3)
STATE = "numba.dynamic.globals.polyacc."
"""How the symbols of records and slots begin. It keeps numba's own cache from storing a caller without them."""

_word = ctypes.c_int64
_FUNCTIONS = ("queue", "enter", "defer", "commit", "touch", "leave", "region")
_RunUnlocked = ctypes.PYFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3)
_code: ObjectCode | None = None


class Call(ctypes.Structure):
    """One call of a decorated function, on its stack."""

    _fields_ = (("where", _word), ("deferring", _word), ("open", _word), ("cause", _word))

    @property
    def address(self) -> int:
        return ctypes.addressof(self)


class Record(ctypes.Structure):
    """One compiled signature."""

    _fields_ = (
        ("callback", ctypes.py_object),
        ("wants_entry", _word),
        ("wants_idle", _word),
        ("calls", _word * 8),
        ("name", ctypes.c_char_p),
        ("push_range", _word),
        ("pop_range", _word),
    )


class Slot(ctypes.Structure):
    """One region."""

    _fields_ = (
        ("callback", ctypes.py_object),
        ("run", ctypes.c_void_p),
        ("pool", ctypes.c_void_p),
        ("threads", ctypes.c_double),
        ("skip", _word),
        ("skipped", _word),
        ("where", _word),
    )


def new_symbol() -> str:
    return STATE + secrets.token_hex(16)


def publish(memory: ctypes.Structure, symbol: str) -> None:
    """Let compiled code find `memory` by `symbol`."""
    keep_for_ever(memory)
    llvm.add_symbol(symbol, ctypes.addressof(memory))


def load(folder: Folder | None) -> None:
    """Provide the functions of `glue.ll`, if that is still to do. Call it under numba's compiler lock."""
    global _code
    if not _code:
        text, cache = (
            files(__package__).joinpath("glue.ll").read_text(),
            CacheNamespace(installation() if folder else "", folder),
        )
        publish(turns.TURN, "polyacc_turn")
        code = ObjectCode(cache.fetch("glue", lambda: host_object(text, 0)))
        for name in _FUNCTIONS:
            llvm.add_symbol(f"polyacc_{name}", code.address(f"polyacc_{name}"))
        _code = code


def run_unlocked(run: int, frame: int, pool: int) -> int:
    """Run a program for the CPU without the GIL, which a caller with `nogil=True` had given up."""
    assert _code
    return int(_RunUnlocked(_code.address("polyacc_run_unlocked"))(run, frame, pool))
