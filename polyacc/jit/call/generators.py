"""The host's generators around a region that draws from them: their states go in, and afterwards they move on.

A region never touches the generator itself. So if it traps or is declined, numba's loops find it as it was.
"""

from __future__ import annotations

import ctypes
import math
import random
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeAlias

import numba
import numpy as np
from numba import _helperlib

from ...abi.table import UNOWNED
from ...abi.twister import JUMP, JUMPS, STATE
from ...codegen.host import FrameValues
from ...codegen.native import host_object
from ...codegen.text import Function, Module
from ...host_memory import host_memory
from ...runtime.program import ObjectCode, Words, keep_for_ever
from ...scop.expr import Expr, input_
from ...scop.interface import Interface
from .ragged import Unfit

NUMPYS, PYTHONS, BIT_GENERATOR = "np.random", "random", "Generator"
"""The first two are the Mersenne Twisters that numba has for each thread."""
SEEDED, MIXED = "seeded", "mixed"
CODES = {"unit": 0, "normal": -1}
"""That of an integer is its bound."""
Pattern: TypeAlias = "tuple[tuple[Expr, Expr | Pattern], ...]"
"""In their order, the codes of draws or the patterns of loops, each after how often it comes."""

_ADDRESSES = {NUMPYS: _helperlib.rnd_get_np_state_ptr, PYTHONS: _helperlib.rnd_get_py_state_ptr}
_BYTES_A_DRAW, _MEMORY_SHARE = 16, 4
_WORD = (1 << 64) - 1


@dataclass(frozen=True)
class Drawing:
    """A region's use of one generator."""

    name: str
    generator: str
    kind: str
    """`unit`, `normal`, `integer`, `MIXED`, or `SEEDED` for any draws after a `seed` in each iteration."""
    outputs: tuple[int, ...]
    line: int
    array: str
    """The one that its draws read."""
    pattern: Pattern = ()

    @property
    def is_stream(self) -> bool:
        return self.kind != SEEDED

    def input(self, field: str, type: str = "i64") -> Expr:
        return input_(f"{self.name}.{field}", type)


class _State(ctypes.Structure):
    """numba's `rnd_state_t`."""

    _fields_ = (
        ("index", ctypes.c_int),
        ("words", ctypes.c_uint32 * STATE),
        ("has_spare", ctypes.c_int),
        ("spare", ctypes.c_double),
    )


def snapshot_of_random() -> list[Callable[[], object]]:
    """Copy this thread's Mersenne Twisters, each with its spare normal number. Calling the results puts them back."""
    states = (_State.from_address(address()) for address in _ADDRESSES.values())
    return [partial(ctypes.memmove, ctypes.addressof(each), bytes(each), ctypes.sizeof(each)) for each in states]


class _Copies(threading.local):
    """Of the states, by region. A journal may refer to one until the call ends."""

    def __init__(self) -> None:
        self.arrays: dict[tuple[str, str], Any] = {}


_COPIES = _Copies()


class Lent(ABC):
    """A generator during one run of a region."""

    span: tuple[int, int] | None = None
    """Host memory that the region reads and writes. Ask for it before `load` and before `advance`."""

    def __init__(self, drawing: Drawing, interface: Interface, frame: Words) -> None:
        self._drawing, self._interface, self._frame = drawing, interface, frame
        self._count = self._get("draws") if drawing.is_stream else 0
        if not 0 <= self._count * _BYTES_A_DRAW <= host_memory() // _MEMORY_SHARE:
            raise Unfit("the random numbers that it draws at once would take over a quarter of the memory")

    def _get(self, field: str) -> int:
        return int(self._frame[self._interface.word[self._drawing.input(field)]])

    def _set(self, **fields: int) -> None:
        for field, value in fields.items():
            self._frame.view(np.uint64)[self._interface.word[self._drawing.input(field)]] = value

    def _place(self, field: str, vector: Any, owner: int) -> None:
        first = self._interface.word[self._drawing.input(f"{field}.data")]
        self._frame[first : first + 4] = vector.ctypes.data, owner, len(vector), vector.itemsize

    def _output(self, number: int, dtype: Any = np.int64) -> Any:
        return self._frame.view(dtype)[self._interface.trap_word + 1 + self._drawing.outputs[number]].item()

    @abstractmethod
    def load(self, threads: int | None) -> None:
        """Fill in the frame, for so many threads or for a device. Raises `Unfit`."""

    @abstractmethod
    def advance(self) -> None: ...


class _Twister(Lent):
    def __init__(self, drawing: Drawing, interface: Interface, frame: Words, region: str) -> None:
        super().__init__(drawing, interface, frame)
        self._state, self._is_idle = _State.from_address(_ADDRESSES[drawing.generator]()), False
        self._copy = _COPIES.arrays.setdefault((region, drawing.name), np.empty(STATE, np.uint32))
        self.span = self._copy.ctypes.data, self._copy.ctypes.data + self._copy.nbytes

    def load(self, threads: int | None) -> None:
        state = self._state
        self._copy[:] = np.frombuffer(state.words, np.uint32)
        self._place("state", self._copy, owner=0)
        length = state.index + self._plan_draws() + STATE
        jumps = -(-length // JUMP)
        rows = -(-jumps // threads) if threads and jumps <= JUMPS + 1 else 1  # a jump costs a thread a million words
        streams = -(-jumps // rows)
        self._set(index=state.index, streams=streams, rows=rows, span=rows * JUMP if streams > 1 else length)

    def _plan_draws(self) -> int:
        """Returns how many words they may take."""
        if self._drawing.kind == "unit":
            return 2 * self._count
        if self._drawing.kind == "normal":
            self._frame.view(np.float64)[self._interface.word[self._drawing.input("spare", "double")]] = (
                self._state.spare
            )
            self._set(has_spare=self._state.has_spare, attempts=_attempts(self._count // 2 + 1, math.pi / 4))
            return 4 * self._get("attempts")
        bound, is_numpys = max(self._get("bound"), 1), self._drawing.generator == NUMPYS
        if (bits := (bound - is_numpys).bit_length()) > 32:
            raise Unfit("the range of its random integers needs more than 32 bits")
        self._is_idle = not bits
        self._set(
            shift=0 if is_numpys else 32 - bits, mask=2**bits - 1, attempts=_attempts(self._count, bound / 2**bits)
        )
        return self._get("attempts")

    def advance(self) -> None:
        state, end = self._state, self._output(0)
        if not self._is_idle:
            np.frombuffer(state.words, np.uint32)[:] = self._copy
            state.index = end - max(end - 1, 0) // STATE * STATE
        if self._drawing.kind == "normal":
            state.has_spare = (self._count - state.has_spare) % 2
            state.spare = self._output(1, np.float64) if state.has_spare else 0.0


def _attempts(wanted: int, share: float) -> int:
    """By Chernoff's bound, the chance that these are too few is below e^-100."""
    return math.ceil((wanted + 15 * math.sqrt(wanted) + 200) / share)


@numba.njit
def _draw_numpys(codes: Any) -> None:
    floats = codes.view(np.float64)
    for k, code in enumerate(codes):
        if code > 0:
            codes[k] = np.random.randint(0, code)
        else:
            floats[k] = np.random.standard_normal() if code else np.random.random()


@numba.njit
def _draw_pythons(codes: Any) -> None:
    floats = codes.view(np.float64)
    for k, code in enumerate(codes):
        if code > 0:
            codes[k] = random.randrange(code)
        else:
            floats[k] = random.gauss(0.0, 1.0) if code else random.random()


@cache
def _evaluator(formula: Expr, interface: Interface) -> Callable[[int], int]:
    """Native code, as a condition may be about floats."""
    if formula.op == "const":
        return lambda frame: formula.value
    function = Function(module := Module())
    function.do(f"ret {FrameValues(function, interface).typed(formula)}")
    function.define("i64 @value(ptr %frame)")
    keep_for_ever(code := ObjectCode(host_object(str(module), 0)))
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(code.address("value"))


class _Mixed(Lent):
    """numba's own samplers draw the numbers, and the generator is put back until the region has run."""

    def load(self, threads: int | None) -> None:
        self._numbers = self._codes(self._drawing.pattern)
        self._state = state = _State.from_address(_ADDRESSES[self._drawing.generator]())
        before = bytes(state)
        try:
            (_draw_numpys if self._drawing.generator == NUMPYS else _draw_pythons)(self._numbers)
            self._after = bytes(state)
        finally:
            ctypes.memmove(ctypes.byref(state), before, len(before))
        self._place("numbers", self._numbers, UNOWNED)

    def _codes(self, pattern: Pattern) -> Any:
        parts = [np.empty(0, np.int64)]
        for times, item in ((self._value(times), item) for times, item in pattern):
            if times:
                parts.append(np.tile(self._codes(item) if isinstance(item, tuple) else self._value(item), times))
        return parts[1] if len(parts) == 2 else np.concatenate(parts)

    def _value(self, formula: Expr) -> int:
        return int(_evaluator(formula, self._interface)(self._frame.ctypes.data))

    def advance(self) -> None:
        ctypes.memmove(ctypes.byref(self._state), self._after, len(self._after))


class _Seeded(Lent):
    def load(self, threads: int | None) -> None:
        pass

    def advance(self) -> None:
        if (seed := self._output(0) - 1) < 0:
            return
        _helperlib.rnd_seed(address := _ADDRESSES[self._drawing.generator](), seed)
        state, twin = _State.from_address(address), np.random.MT19937(0)
        words = np.frombuffer(state.words, np.uint32)
        twin.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": state.index}}
        twin.random_raw(self._output(1), output=False)
        words[:], state.index = twin.state["state"]["key"], twin.state["state"]["pos"]
        if not math.isnan(spare := self._output(2, np.float64)):
            state.has_spare, state.spare = True, spare


class _BitGenerator(Lent):
    def __init__(self, drawing: Drawing, interface: Interface, frame: Words) -> None:
        super().__init__(drawing, interface, frame)
        self.bits = ctypes.cast(self._get("identity"), ctypes.py_object).value.bit_generator
        if (kind := type(self.bits)) not in (np.random.PCG64, np.random.Philox):
            raise Unfit(f"`{drawing.name}` is built on {kind.__name__}, and only PCG64 and Philox are offloaded")
        self._state, self._is_philox = self.bits.state, kind is np.random.Philox

    def load(self, threads: int | None) -> None:
        inner = self._state["state"]
        if self._is_philox:  # its buffer holds the block of its counter
            words, index = [*map(int, inner["counter"]), *map(int, inner["key"])], self._state["buffer_pos"]
            if words[0] + (index + self._count) // 4 > _WORD:
                raise Unfit(f"the counter of `{self._drawing.name}` carries into its second word")
        else:
            words, index = [half for key in ("state", "inc") for half in divmod(inner[key], 1 << 64)], 0
        self._set(is_philox=self._is_philox, index=index, **{f"words[{k}]": word for k, word in enumerate(words)})

    def advance(self) -> None:
        """NumPy's own `advance` drops the half of a word that a 32-bit draw has left."""
        if not self._is_philox:
            self.bits.advance(self._count)
        elif (end := self._state["buffer_pos"] + self._count) <= 4:
            self.bits.random_raw(self._count)
        else:
            self.bits.advance((end - 1) // 4 - 1).random_raw((end - 1) % 4 + 1)
        self.bits.state = self.bits.state | {key: self._state[key] for key in ("has_uint32", "uinteger")}


def lend(drawings: tuple[Drawing, ...], interface: Interface, frame: Words, region: str) -> list[Lent]:
    """Raises `Unfit`."""
    owns = [_BitGenerator(each, interface, frame) for each in drawings if each.generator == BIT_GENERATOR]
    if len({id(each.bits) for each in owns}) < len(owns):
        raise Unfit("two of its generators are one")
    lent: list[Lent] = [*owns]
    for each in (each for each in drawings if each.generator != BIT_GENERATOR):
        kind = {SEEDED: _Seeded, MIXED: _Mixed}.get(each.kind)
        lent.append(kind(each, interface, frame) if kind else _Twister(each, interface, frame, region))
    return lent
