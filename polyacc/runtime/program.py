"""A binary, loaded into this process."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, compress, pairwise
from time import CLOCK_MONOTONIC
from typing import ClassVar, NamedTuple
from weakref import WeakValueDictionary

import llvmlite.binding as llvm
import numpy as np
from numpy.typing import NDArray

from ..abi import layouts
from ..abi.binary import Binary, Failure, Sequential
from ..abi.table import MOST_GPUS
from ..abi.timers import IN, LAPS, OUT, WITHIN, Account, Lap, Meter, Ring, Timer, Watch
from ..codegen.native import host_machine, host_object
from ..scop.interface import Assumption
from .timers import Activity, Detail, Timers

Words = NDArray[np.int64]


def words_at(address: int, count: int) -> Words:
    return np.frombuffer(memoryview((ctypes.c_int64 * count).from_address(address)), np.int64)


def keep_for_ever(value: object) -> None:
    """For what compiled code or a native thread may use until the process ends, past the interpreter's clean-up."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


class ObjectCode:
    """An object file with symbols of its own, so that functions that share a name do not collide."""

    def __init__(self, code: bytes) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), host_machine(0))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        keep_for_ever(self._engine)
        self._addresses: dict[str, int] = {}

    def address(self, symbol: str) -> int:
        """Remembered, as calls ask again and again, and Ctrl-C within llvmlite can leave its lock held."""
        if symbol not in self._addresses:
            self._addresses[symbol] = int(self._engine.get_function_address(symbol))
        return self._addresses[symbol]


@cache
def _timing_code() -> ObjectCode:
    numbers = {"LAPS": LAPS, "CLOCK": CLOCK_MONOTONIC, "IN": IN, "OUT": OUT, "WITHIN": WITHIN}
    numbers["METER_BYTES"] = ctypes.sizeof(Meter)
    structures = {"timer": Timer, "lap": Lap, "ring": Ring, "meter": Meter, "account": Account, "total": Account}
    text = layouts.read(__package__, "events.ll", "meter.ll", **structures, **numbers)
    return ObjectCode(host_object(text, 0))


@cache
def timing_function(name: str) -> int:
    """The address of a function of `events.ll` or `meter.ll`, which are compiled when one is first needed."""
    return _timing_code().address(name)


def _aim(watch: Watch, region: int, detail: Detail) -> None:
    """`region` is the address of a program's first timer, which those of its kernels follow."""
    if detail:
        watch.now, watch.add_since = timing_function("now"), timing_function("add_since")
    watch.region = region if Detail.NOTHING < detail < Detail.KERNELS else 0
    watch.kernels = region + ctypes.sizeof(Timer) if detail == Detail.KERNELS else 0


class Origin(NamedTuple):
    """Where a region is in the user's source."""

    function: str = ""
    file: str = ""
    line: int = 0


@dataclass(frozen=True)
class ProbeResult:
    """What a binary needs for one call."""

    work: float
    broken: list[Assumption]
    transfers: list[list[int]]
    """The words of each, as `Binary` describes them."""


class Program:
    by_kernels: ClassVar[WeakValueDictionary[int, Program]] = WeakValueDictionary()
    """Those for a device, by the address that a journal knows them by."""

    def __init__(self, binary: Binary, origin: Origin) -> None:
        self.binary, self.origin = binary, origin
        self.code = ObjectCode(binary.code)
        pointer = ctypes.c_void_p
        self._probe = ctypes.PYFUNCTYPE(None, pointer, pointer)(self.code.address("probe"))
        self.run = ctypes.PYFUNCTYPE(ctypes.c_int32, pointer, pointer)(self.code.address("run"))
        """For the CPU. It raises what a signal handler raised while it ran, as does `queue` for a device."""
        self.queue = ctypes.PYFUNCTYPE(ctypes.c_int32, *[pointer] * 5)(self.code.address("queue"))
        self.kernels: dict[int, list[int]] = {}
        """The kernels' handles, by the ordinal of each device that has loaded them."""
        counts = [1, len(binary.assumptions), *(1 + 4 * t.buffer.rank for t in binary.transfers)]
        self._sections = [slice(*ends) for ends in pairwise(accumulate(counts))]
        self._answers = ctypes.c_int64 * sum(counts)
        kind = binary.target.kind
        kernels = (Activity("kernel", kernel.name, kind, origin.file, kernel.line) for kernel in binary.kernels)
        region = Activity("region", origin.function, kind, origin.file, origin.line)
        watch = self.code.address("watch")  # on the CPU the program reads the clock itself
        self.timers = Timers([region, *kernels], partial(_aim, Watch.from_address(watch)) if watch else None)

    def bind(self, ordinal: int, kernels: list[int]) -> None:
        address, handles = self.code.address("kernels"), (ctypes.c_uint64 * len(kernels))(*kernels)
        keep_for_ever(handles)
        self.by_kernels[address], self.kernels[ordinal] = self, kernels
        words_at(address, MOST_GPUS)[ordinal : ordinal + 1] = ctypes.addressof(handles)

    def probe(self, frame: int) -> ProbeResult:
        answers = self._answers()
        self._probe(frame, answers)
        fails, *transfers = (answers[section] for section in self._sections)
        broken = list(compress(self.binary.assumptions, fails))
        return ProbeResult(ctypes.c_double.from_buffer(answers).value, broken, transfers)


class SequentialProgram:
    """A region as it was written, for one thread of the host."""

    def __init__(self, sequential: Sequential) -> None:
        self._failures = sequential.failures
        self._run = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(ObjectCode(sequential.code).address("run"))

    def run(self, frame: Words) -> Failure | None:
        status = self._run(frame.ctypes.data)
        return self._failures[status - 1] if status else None
