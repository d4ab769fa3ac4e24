"""The memory that compiled host code shares with Python. `glue.ll` and `asks.ll` say how it is used."""

import ctypes
import secrets
from ctypes import c_int64, c_void_p, py_object

import llvmlite.binding as llvm

from ...abi import binary, layouts
from ...abi.table import DRIVER, NEW_ELEMENT, OLD_ELEMENT, READ, Element, Row, Table
from ...abi.timers import IN, OUT, REGIONS, Account
from ...codegen.native import host_object
from ...runtime.program import ObjectCode, keep_for_ever
from ..store.folder import CacheNamespace, Folder
from ..store.key import installation
from . import handover, turns

NUMBA, CPU, DEVICE = range(3)
"""Where a region runs. The last two are also bits of `Call.where`."""
ENTER, LEAVE, ABANDON, IDLE, FAULT = range(5)
PATIENCE, USUAL_TOLL = 1 << 30, 1 << 24
"""64 tiny launches in a row are a pattern, and have wasted only a few milliseconds."""
STATE = "numba.dynamic.globals.polyacc."
"""How the symbols of records and slots begin. It keeps numba's own cache from storing a caller without them."""

_FUNCTIONS = ("queue", "enter", "leave", "place", "region", "lacks", "follows", "ask", "ask_element", "put")
_RunUnlocked = ctypes.PYFUNCTYPE(ctypes.c_int32, *[c_void_p] * 3)
_code: ObjectCode | None = None


class Call(ctypes.Structure):
    """One call of a decorated function, on its stack."""

    _fields_ = (
        ("table", c_void_p),  # null until the call uses a device
        ("where", c_int64),  # the places in which its regions have run
        ("cause", c_int64),  # why it last fell back
        ("is_entered", c_int64),  # compiled callers leave that to the first region that needs it
        ("patience", c_int64),  # with tiny runs; see `tiny.py`
        ("outer", c_void_p),  # the account that the thread had before it
    )


class Record(ctypes.Structure):
    """One compiled signature."""

    _fields_ = (
        ("on_event", py_object),
        ("on_ask", py_object),
        ("function", c_int64),  # the same for all the signatures of a function
        ("asks", c_int64),  # whether it can work with arguments that stay on a GPU
        ("patience", c_int64),  # that of a call without arguments on a GPU, when it enters
        ("wants_entry", c_int64),
        ("wants_idle", c_int64),  # whether Python is to hear of a call that offloads nothing
        ("calls", c_int64 * 4),  # by `Call.where`
        ("name", ctypes.c_char_p),
        ("push_range", c_void_p),  # NVTX's, if a tool listens
        ("pop_range", c_void_p),
        ("charge", c_void_p),  # those of `runtime/meter.ll`, under `polyacc exec`
        ("count", c_void_p),
        ("accounts", Account * 3),  # by place
    )


class Slot(ctypes.Structure):
    """One region."""

    _fields_ = (
        ("callback", py_object),
        ("place", c_int64),  # unless the cost model chooses
        ("run", c_void_p),  # a program for the CPU, once there is one
        ("pool", c_void_p),
        ("threads", ctypes.c_double),
        ("enter", c_void_p),  # a program for the device
        ("skip", c_int64),  # whether to leave the region to numba when the host has its arrays
        ("skipped", c_int64),
    )


def new_symbol() -> str:
    return STATE + secrets.token_hex(16)


def publish(memory: ctypes.Structure, symbol: str) -> None:
    """Let compiled code find `memory` by `symbol`."""
    keep_for_ever(memory)
    llvm.add_symbol(symbol, ctypes.addressof(memory))


def _text() -> str:
    shared = {
        "polyacc_turn": turns.Turn,
        "polyacc_handover": handover.Handover,
        "offer": handover.Offer,
        "table": Table,
        "row": Row,
        "element": Element,
    }
    events = {"ENTER": ENTER, "LEAVE": LEAVE, "ABANDON": ABANDON, "IDLE": IDLE, "FAULT": FAULT}
    statuses = {"DONE": binary.DONE, "BROKEN": binary.BROKEN, "INTERRUPTED": binary.INTERRUPTED}
    others = {"NUMBA": NUMBA, "CPU": CPU, "DEVICE": DEVICE, "READ": READ}
    others |= {"PATIENCE": PATIENCE, "USUAL_TOLL": USUAL_TOLL, "IN": IN, "OUT": OUT, "REGIONS": REGIONS}
    elements = {"OLD_ELEMENT": OLD_ELEMENT, "NEW_ELEMENT": NEW_ELEMENT, "ELEMENT_BYTES": ctypes.sizeof(Element)}
    numbers = events | statuses | elements | others | {name: position for position, name in enumerate(DRIVER)}
    return layouts.read(__package__, "glue.ll", "asks.ll", call=Call, record=Record, slot=Slot, **shared, **numbers)


def load(folder: Folder | None) -> None:
    """Provide the functions of `glue.ll`, if that is still to do. Call it under numba's compiler lock."""
    global _code
    if not _code:
        publish(turns.TURN, "polyacc_turn")
        publish(handover.HANDOVER, "polyacc_handover")
        cache = CacheNamespace(installation() if folder else "", folder)
        code = ObjectCode(cache.fetch("glue", lambda: host_object(_text(), 1)))
        for name in _FUNCTIONS:
            llvm.add_symbol(f"polyacc_{name}", code.address(f"polyacc_{name}"))
        _code = code


def run_unlocked(run: int, frame: int, pool: int) -> int:
    """Run a program for the CPU without the GIL, which a caller with `nogil=True` had given up."""
    assert _code
    return int(_RunUnlocked(_code.address("polyacc_run_unlocked"))(run, frame, pool))
