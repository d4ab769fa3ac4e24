"""A radix sort, least significant digit first. Each pass is a counting sort, whose stable ranks a back end knows."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from .routine import Routine

Array = Any

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS


@numba.njit(inline="always")
def _from_place(distance: int, place: int) -> Any:
    """The digits from this place on of an unsigned distance between two keys."""
    return np.int64(np.uint64(distance) >> np.uint64(place * DIGIT_BITS))


@Routine
def radix_sort(keys: Array, positions: Array | None, places: int, must_differ: bool) -> int:
    """Sort `keys[0]` stably, and `positions[0]` with it. Returns the span of the keys, without a sign.

    Each digit of the span gets a pass, from one row of the arrays to the other. If the keys `must_differ`, and are
    too close together for that, none does.
    """
    count = keys.shape[1]
    least, greatest = 2**63 - 1, -(2**63)
    for i in range(count):
        least, greatest = min(least, keys[0, i]), max(greatest, keys[0, i])
    if must_differ & (0 <= greatest - least < count - 1):
        raise ValueError
    counts, cursors = np.zeros((places, DIGITS), np.int32), np.empty((places, DIGITS), np.int32)
    for place in range(places):
        if _from_place(greatest - least, place):
            for i in range(count):
                counts[place, _from_place(keys[0, i] - least, place) & (DIGITS - 1)] += 1
    for place in range(places):
        running = 0
        for digit in range(DIGITS):
            cursors[place, digit] = running
            running += counts[place, digit]
    for place in range(places):
        if _from_place(greatest - least, place):
            for i in range(count):
                key = keys[place % 2, i]
                digit = _from_place(key - least, place) & (DIGITS - 1)
                slot = cursors[place, digit]
                cursors[place, digit] = slot + 1
                keys[(place + 1) % 2, slot] = key
                if positions is not None:
                    positions[(place + 1) % 2, slot] = positions[place % 2, i]
    return greatest - least
