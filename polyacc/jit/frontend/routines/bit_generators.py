"""The doubles of NumPy's PCG64 and Philox, from any place in their sequences. A wide number is (high, low)."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from .intrinsics import philox_4x64, wide_product
from .routine import Routine

Array = Any
Wide = tuple[Any, Any]

_MULTIPLIER = np.uint64(0x2360ED051FC65DA4), np.uint64(0x4385DF649FCCF645)
_ZERO, _ONE = (np.uint64(0), np.uint64(0)), (np.uint64(0), np.uint64(1))
_RUN = 1024
"""The states that are computed from one. A jump costs about as much as 60 of them."""
_inline: Any = numba.njit(inline="always")


@_inline
def _fraction(word: Any) -> Any:
    return (
        np.int32(word >> np.uint64(37)) * 2.0**26 + np.int32(word >> np.uint64(11) & np.uint64(2**26 - 1))
    ) * 2.0**-53


@_inline
def _multiply_add(a: Wide, b: Wide, c: Wide) -> Wide:
    high, low = wide_product(a[1], b[1])
    low += c[1]
    return high + a[0] * b[1] + a[1] * b[0] + c[0] + np.uint64(low < c[1]), low


@_inline
def _jump(steps: int, increment: Wide) -> tuple[Wide, Wide]:
    """The factor and the addend of so many steps of the congruential generator, by squaring (Brown, 1994)."""
    factor, addend, square = _ONE, _ZERO, _MULTIPLIER
    while steps > 0:
        if steps & 1:
            factor, addend = _multiply_add(factor, square, _ZERO), _multiply_add(addend, square, increment)
        square, increment = _multiply_add(square, square, _ZERO), _multiply_add(square, increment, increment)
        steps >>= 1
    return factor, addend


@Routine
def fill_from_pcg64(values: Array, words: Any) -> None:
    """`words` begin with the state and the increment."""
    state, increment, runs = (words[0], words[1]), (words[2], words[3]), (len(values) + _RUN - 1) // _RUN
    steps, starts = np.empty((4, _RUN), np.uint64), np.empty((2, runs), np.uint64)
    for j in range(min(_RUN, len(values))):
        (steps[0, j], steps[1, j]), (steps[2, j], steps[3, j]) = _jump(j + 1, increment)
    for run in range(runs):
        factor, addend = _jump(_RUN * run, increment)
        starts[0, run], starts[1, run] = _multiply_add(state, factor, addend)
    for run in range(runs):
        for j in range(min(_RUN, len(values) - _RUN * run)):
            start = starts[0, run], starts[1, run]
            high, low = _multiply_add(start, (steps[0, j], steps[1, j]), (steps[2, j], steps[3, j]))
            word, turn = high ^ low, high >> np.uint64(58)
            values[_RUN * run + j] = _fraction(word >> turn | word << (np.uint64(64) - turn & np.uint64(63)))


@Routine
def fill_from_philox(values: Array, words: Any) -> None:
    """`words` are the counter of the first block, lowest first, and the key. The lowest does not carry here."""
    for block in range(len(values) // 4):
        counter = words[0] + np.uint64(block), words[1], words[2], words[3]
        a, b, c, d = philox_4x64((words[4], words[5]), counter)
        values[4 * block], values[4 * block + 1] = _fraction(a), _fraction(b)
        values[4 * block + 2], values[4 * block + 3] = _fraction(c), _fraction(d)
