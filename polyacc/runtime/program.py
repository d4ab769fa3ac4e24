"""A binary, loaded into this process."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from itertools import accumulate, compress, pairwise

import llvmlite.binding as llvm
import numpy as np
from numpy.typing import NDArray

from ..binary import Binary
from ..codegen.native import host_machine
from ..scop.interface import Assumption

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

    def address(self, symbol: str) -> int:
        return int(self._engine.get_function_address(symbol))


@dataclass(frozen=True)
class Answers:
    """What a binary needs for one call."""

    work: float
    broken: list[Assumption]
    temporaries: list[int]
    transfers: list[list[int]]
    """The words of each, as `Binary` describes them."""


class Program:
    def __init__(self, binary: Binary) -> None:
        self.binary = binary
        self.code = ObjectCode(binary.code)
        pointer = ctypes.c_void_p
        more = [ctypes.c_double] if binary.target.kind == "cpu" else []
        self._probe = ctypes.PYFUNCTYPE(None, pointer, pointer)(self.code.address("probe"))
        self.run = ctypes.PYFUNCTYPE(ctypes.c_int32, pointer, pointer, *more)(self.code.address("run"))
        """Raises what a signal handler raised while it ran."""
        self.places = [(transfer, binary.interface.word[transfer.buffer.address]) for transfer in binary.transfers]
        """Each transfer, and where its buffer starts in the frame."""
        counts = [1, len(binary.assumptions), binary.temporaries, *(1 + 4 * t.buffer.rank for t in binary.transfers)]
        self._sections = [slice(*ends) for ends in pairwise(accumulate(counts))]
        self._answers = ctypes.c_int64 * sum(counts)

    def probe(self, frame: int) -> Answers:
        answers = self._answers()
        self._probe(frame, answers)
        fails, temporaries, *transfers = (answers[section] for section in self._sections)
        broken = list(compress(self.binary.assumptions, fails))
        return Answers(ctypes.c_double.from_buffer(answers).value, broken, temporaries, transfers)
