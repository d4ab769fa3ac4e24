"""numba's Mersenne Twister, word for word: as streams that run in parallel, and as a generator for one iteration."""

from __future__ import annotations

import math
from typing import Any

import numba
import numpy as np

from ....abi.twister import JUMPS, MIDDLE, STATE, TWIST
from .intrinsics import jump_word
from .routine import Routine

Array = Any
Cursor = tuple[Any, Any, Any]
"""The place in a ring of words, how many have been drawn, and the spare normal number or NaN."""

RING = 1024
_LAG, _TERMS = STATE - MIDDLE, 32 * STATE
_HEAD = STATE + 2 * _LAG * -(-(_TERMS + 1) // (2 * _LAG))
_inline: Any = numba.njit(inline="always")


@_inline
def _twist(first: Any, second: Any) -> Any:
    joined = np.uint32(first & 0x80000000 | second & 0x7FFFFFFF)
    return np.uint32(joined >> 1 ^ (TWIST if joined & 1 else 0))


@_inline
def _tempered(word: Any) -> Any:
    word = np.uint32(word ^ word >> 11)
    word = np.uint32(word ^ word << 7 & 0x9D2C5680)
    word = np.uint32(word ^ word << 15 & 0xEFC60000)
    return np.uint32(word ^ word >> 18)


@_inline
def _fraction(first: Any, second: Any) -> Any:
    return (np.int32(_tempered(first) >> 5) * 2.0**26 + np.int32(_tempered(second) >> 6)) * 2.0**-53


@_inline
def _extend(words: Array, start: int, length: int) -> None:
    """From the state at `start`. A word needs the one `_LAG` before it, so who makes that can go on to it at once."""
    for step in range((length - STATE + 2 * _LAG - 1) // (2 * _LAG)):
        for j in range(_LAG):
            k = 2 * _LAG * step + j
            if k + STATE < length:
                first = words[start + k + MIDDLE] ^ _twist(words[start + k], words[start + k + 1])
                words[start + k + STATE] = first
                if k + STATE + _LAG < length:
                    second = _twist(words[start + k + _LAG], words[start + k + _LAG + 1])
                    words[start + k + STATE + _LAG] = first ^ second


@Routine
def generate(words: Array, state: Array, streams: int, span: int, rows: int) -> None:
    """Fill `words` with the untempered sequence that begins with `state`. A stream has `span` words, or `rows` jumps.

    The jumps from one state are a product of two matrices over GF(2): the polynomials, and the words that follow it.
    """
    count, groups = min(streams - 1, JUMPS), (streams + JUMPS - 2) // JUMPS
    starts, masks = np.empty((groups * count + 1, STATE), np.uint32), np.empty((count, _TERMS), np.int32)
    heads = np.empty((min(groups, 1), _HEAD), np.uint32)  # as a row, it gets a team, and not a launch for each step
    for j in range(STATE):
        starts[0, j] = state[j]
    for s in range(count):
        for q in range(_TERMS):
            masks[s, q] = -(jump_word(((s + 1) * rows - 1) * STATE + (q >> 5)) >> (q & 31) & 1)
    for group in range(groups):
        for head in heads:
            for j in range(STATE):
                head[j] = starts[JUMPS * group, j]
            _extend(head, 0, _HEAD)
        for s in range(count):
            for j in range(STATE):
                total = np.uint32(0)
                for q in range(_TERMS):
                    total = np.uint32(total ^ np.uint32(masks[s, q]) & heads[0, q + j + 1])
                starts[JUMPS * group + s + 1, j] = total
    for s in range(streams):
        for j in range(STATE):
            words[s * span + j] = starts[s, j]
        _extend(words, s * span, span)


@Routine
def keep_state(state: Array, words: Array, end: int) -> None:
    """The block of words that numba holds once it has drawn up to `end`."""
    first = max(end - 1, 0) // STATE * STATE
    for j in range(STATE):
        if 0 <= first + j < len(words):
            state[j] = words[first + j]


@Routine
def unit_at(words: Array, first: int) -> Any:
    return _fraction(words[first], words[first + 1])


@Routine
def polar_filter(values: Array, words: Array, first: int, attempts: int, has_spare: int, spare: float) -> Any:
    """Marsaglia's polar method. Fills all but the last two `values`, and returns where the words that it took end."""
    values[0], n, taken = spare, has_spare, 0
    for attempt in range(attempts):
        k = first + 4 * attempt
        x, y = 2.0 * _fraction(words[k], words[k + 1]) - 1.0, 2.0 * _fraction(words[k + 2], words[k + 3]) - 1.0
        square = x * x + y * y
        if (square < 1.0) & (square != 0.0):
            if 0 <= n < len(values) - 2:
                factor = math.sqrt(-2.0 * math.log(square) / square)
                values[n], values[n + 1] = factor * y, factor * x
                taken = max(taken, attempt + 1)
            n += 2
    return first + 4 * taken


@Routine
def range_filter(values: Array, words: Array, first: int, attempts: int, shift: int, mask: int, bound: int) -> Any:
    """The same for the integers below `bound`, from some bits of each word."""
    n = taken = 0
    for attempt in range(attempts):
        value = _tempered(words[first + attempt]) >> shift & mask
        if value < bound:
            if 0 <= n < len(values) - 2:
                values[n] = value
                taken = max(taken, attempt + 1)
            n += 1
    return first + taken


@Routine
def seed(ring: Array, value: Any) -> Cursor:
    word = np.uint32(value)
    for k in range(STATE):
        ring[k] = word
        word = np.uint32(1812433253 * np.int64(word ^ word >> 30) + k + 1)
    return np.int64(0), np.int64(0), math.nan


@_inline
def _next_word(ring: Array, k: int) -> Any:
    word = ring[k + MIDDLE & RING - 1] ^ _twist(ring[k & RING - 1], ring[k + 1 & RING - 1])
    ring[k + STATE & RING - 1] = word
    return np.uint32(word)


@_inline
def _next_unit(ring: Array, k: int) -> Any:
    return _fraction(_next_word(ring, k), _next_word(ring, k + 1))


@Routine
def next_unit(ring: Array, cursor: Cursor) -> tuple[Any, Cursor]:
    k, used, spare = cursor
    return _next_unit(ring, k), (k + 2 & RING - 1, used + 2, spare)


@Routine
def next_normal(ring: Array, cursor: Cursor) -> tuple[Any, Cursor]:
    k, used, value = cursor
    spare = math.nan
    while value != value:
        x, y = 2.0 * _next_unit(ring, k) - 1.0, 2.0 * _next_unit(ring, k + 2) - 1.0
        k, used, square = k + 4 & RING - 1, used + 4, x * x + y * y
        if square < 1.0 and square != 0.0:
            factor = math.sqrt(-2.0 * math.log(square) / square)
            value, spare = factor * y, factor * x
    return value, (k, used, spare)


@Routine
def next_below(ring: Array, cursor: Cursor, bound: int, bits: int, is_numpys: bool) -> tuple[Any, Cursor]:
    """From the low `bits` of NumPy's words, or the high ones of Python's. Of two, NumPy's first is the upper."""
    k, used, spare = cursor
    value: Any = bound if bits else 0
    while value >= bound:
        word, own = np.int64(_tempered(_next_word(ring, k))), bits - 32 if bits > 32 else bits
        k, used = k + 1 & RING - 1, used + 1
        low = np.int64(0)
        if bits > 32:
            second = np.int64(_tempered(_next_word(ring, k)))
            k, used = k + 1 & RING - 1, used + 1
            word, low = (word, second) if is_numpys else (second, word)
        value = (word & (1 << own) - 1 if is_numpys else word >> 32 - own) << bits - own | low
    return value, (k, used, spare)
