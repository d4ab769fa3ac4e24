"""Sorting by comparisons: in loops that are parallel, and with numba's own exchanges where those show."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from .keys import counted
from .routine import Routine

Array = Any

RUN_BITS = 3
RUN = 1 << RUN_BITS
"""Items that a network sorts before the first merge. LLVM takes seconds over a network of twice as many."""
PIECE = 2 * RUN
"""Items that one iteration of a merge places."""
MOST_INSERTED = 15
"""numba's quicksort sorts so many items by insertion, which keeps ties in order."""


@Routine
def count_ranks(row: Array, ranks: Array) -> None:
    """The place of each element in a stable sort. The counts fall short only in a row with ties or NaNs."""
    total = 0
    for i in range(len(row)):
        below = np.int32(0)
        for j in range(len(row)):
            below = counted(below, row[j] < row[i])
        ranks[i] = below
        total += int(below)
    if 2 * total < len(row) * (len(row) - 1):
        for i in range(len(row)):
            below = ranks[i]
            for j in range(i):
                below = counted(below, row[j] == row[i])
            if row[i] != row[i]:
                for j in range(len(row)):
                    below = counted(below, (row[j] == row[j]) | (j < i))
            ranks[i] = below


def _merging(key: Callable[[Any, Array], Any]) -> Routine:
    def merge(items: Array, pieces: int, levels: int, keys: Array) -> None:
        """A stable merge sort of the sorted runs in `items[0]`. It ends in `items[levels % 2]`.

        Each piece of a merge finds where it begins in both halves by bisection (the merge path), so all are parallel.
        """
        for level in range(levels):
            source, target, width = items[level % 2], items[(level + 1) % 2], RUN << level
            for piece in range(pieces):
                first = piece * PIECE
                start = first & -2 * width
                middle, stop = min(start + width, pieces * PIECE), min(start + 2 * width, pieces * PIECE)
                left, most = max(start, first - (stop - middle)), min(first, middle)
                for _ in range(level + RUN_BITS + 1):
                    probe = (left + most) >> 1
                    if left < most and key(source[probe], keys) <= key(source[middle + first - probe - 1], keys):
                        left = probe + 1
                    else:
                        most = probe
                for k in range(PIECE):
                    right = middle + first + k - left
                    a, b = source[min(left, stop - 1)], source[min(right, stop - 1)]
                    from_left = (right >= stop) | ((left < middle) & (key(a, keys) <= key(b, keys)))
                    target[first + k] = a if from_left else b
                    left += from_left

    return Routine(merge)


merge_keys = _merging(numba.njit(inline="always")(lambda item, keys: item))
merge_positions = _merging(numba.njit(inline="always")(lambda item, keys: keys[item]))


@numba.njit(inline="always")
def _exchange(keys: Array, order: Array, i: int, j: int) -> None:
    keys[i], keys[j] = keys[j], keys[i]
    order[i], order[j] = order[j], order[i]


@numba.njit(inline="always")
def _partition(keys: Array, order: Array, low: int, high: int) -> int:
    """Around the median of three, with the exchanges that numba makes. Returns the place of the pivot."""
    middle = (low + high) >> 1
    for step in range(4):
        i, j = (middle, high) if step & 1 else (low, middle)
        if step == 3 or keys[j] < keys[i]:
            _exchange(keys, order, i, j)
    pivot, i, j = keys[high], low, high - 1
    while True:
        while i < high and keys[i] < pivot:
            i += 1
        while j >= low and pivot < keys[j]:
            j -= 1
        if i >= j:
            break
        _exchange(keys, order, i, j)
        i, j = i + 1, j - 1
    _exchange(keys, order, i, high)
    return i


@Routine
def quicksort(keys: Array, order: Array, ends: Array) -> None:
    """It leaves ties where numba's does. In place of a stack, `ends` has the end of the part after each pivot."""
    low, high = 0, len(keys) - 1
    while low < len(keys):
        if high - low >= MOST_INSERTED:
            pivot = _partition(keys, order, low, high)
            ends[pivot], high = high, pivot - 1
            continue
        for i in range(low + 1, high + 1):
            key, position, j = keys[i], order[i], i
            while j > low and key < keys[j - 1]:
                keys[j], order[j] = keys[j - 1], order[j - 1]
                j -= 1
            keys[j], order[j] = key, position
        low, high = high + 2, ends[high + 1] if high + 1 < len(keys) else high


@Routine
def quickselect(keys: Array, order: Array, rank: int) -> None:
    """It leaves each item where numba's `partition` does."""
    low, high, pivot = 0, len(keys) - 1, -1
    while pivot != rank:
        pivot = _partition(keys, order, low, high)
        low, high = (pivot + 1, high) if pivot < rank else (low, pivot - 1)
