"""The memory that compiled host code shares with Python. `glue.ll` says how it is used."""

import ctypes
import itertools
from functools import cache
from importlib.resources import files

import llvmlite.binding as llvm

from ..codegen.native import host_object
from ..runtime.program import ObjectCode, keep_for_ever

WHERE = {"cuda": 1, "emulate": 2, "cpu": 4}
ENTER, COMMIT, RAISE, ABANDON, IDLE = range(5)
DECLINED, RAN, REPLAY = range(3)
NEVER, UNLESS_DEFERRING, ALWAYS = range(3)

_word = ctypes.c_int64
_symbols = itertools.count()


class Call(ctypes.Structure):
    """One call of a decorated function, on its stack."""

    _fields_ = (("where", _word), ("deferring", _word), ("open", _word), ("cause", _word))

    @property
    def address(self) -> int:
        return ctypes.addressof(self)


class Record(ctypes.Structure):
    """One compiled signature."""

    _fields_ = (("callback", ctypes.py_object), ("wants_entry", _word), ("wants_idle", _word), ("calls", _word * 8))


class Slot(ctypes.Structure):
    """One region."""

    _fields_ = (
        ("callback", ctypes.py_object),
        ("run", ctypes.c_void_p),
        ("pool", ctypes.c_void_p),
        ("most_work", ctypes.c_double),
        ("skip", _word),
        ("skipped", _word),
        ("asks_if_deferring", _word),
    )


def publish(memory: ctypes.Structure) -> str:
    """A symbol by which compiled code finds `memory`."""
    _load_glue()
    keep_for_ever(memory)
    llvm.add_symbol(symbol := f"polyacc_state_{next(_symbols)}", ctypes.addressof(memory))
    return symbol


@cache
def _load_glue() -> None:
    code = ObjectCode(host_object(files(__package__).joinpath("glue.ll").read_text(), 0))
    for name in ("enter", "defer", "commit", "leave", "region"):
        llvm.add_symbol(f"polyacc_{name}", code.address(f"polyacc_{name}"))
