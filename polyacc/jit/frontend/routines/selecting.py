"""Order statistics, found without moving the elements. `least` is the least key of their type.

A function that is given a `rank` finds the keys at that and at the next. NaNs rank last, and are never asked for.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .keys import counted, key_of
from .radix import DIGITS
from .routine import Routine

Array = Any
Key = Any

GROUP = 16
"""Digits. A search goes through the totals of the groups and then through one group."""


@Routine
def by_counting(array: Array, rank: int, least: Key) -> tuple[Key, Key]:
    """Compare each element with all the others, which takes no branch and no memory."""
    lower = upper = least
    for item in np.nditer(array):
        x, below = item.item(), np.int32(0)  # type: ignore[attr-defined]
        for other in np.nditer(array):
            below = counted(below, other.item() < x)  # type: ignore[attr-defined]
        key = key_of(x) if x == x else least
        lower = max(lower, key if below <= rank else least)
        upper = max(upper, key if below <= rank + 1 else least)
    return lower, upper


@Routine
def key_range(array: Array, least: Key) -> tuple[int, int]:
    """The least key in the array, and how far the greatest is from it, without a sign."""
    low, high = ~least, least
    for item in np.nditer(array):
        key = key_of(item.item())  # type: ignore[attr-defined]
        low, high = min(low, key), max(high, key)
    return np.int64(low), np.int64(high) - low  # type: ignore[return-value]


@Routine
def count_digits(array: Array, low: int, shift: int, digits: int, counts: Array, totals: Array) -> None:
    """A histogram of the keys from `low` on, in so many bins of `2 ** shift`, and the totals of its groups."""
    for digit in range(DIGITS):
        counts[digit] = 0
    for item in np.nditer(array):
        bin = np.uint64(key_of(item.item()) - low) >> np.uint64(shift)  # type: ignore[attr-defined]
        if bin < np.uint64(digits):
            counts[np.int64(bin) & (DIGITS - 1)] += 1
    for group in range(DIGITS // GROUP):
        totals[group] = 0
        for k in range(GROUP):
            totals[group] += counts[group * GROUP + k]


@Routine
def from_key_on(array: Array, rank: int, least: Key, low: int) -> tuple[Key, Key]:
    """Given that the key at the rank is the first from `low` on."""
    lower = following = ~least
    reached = 0
    for item in np.nditer(array):
        key = key_of(item.item())  # type: ignore[attr-defined]
        lower = min(lower, key if key >= low else ~least)
    for item in np.nditer(array):
        key = key_of(item.item())  # type: ignore[attr-defined]
        reached += key <= lower
        following = min(following, key if key > lower else ~least)
    return lower, lower if reached > rank + 1 else following


@Routine
def extract_least(keys: Array, least: Key, found: Array, positions: Array) -> None:
    """The start of a stable sort, with two passes for each item: one for its key, and one for its position."""
    last, last_at = np.int64(least), -1
    for rank in range(len(found)):
        best, best_at = ~np.int64(least), len(keys)
        for j in range(len(keys)):
            best = min(best, keys[j] if (keys[j] > last) | ((keys[j] == last) & (j > last_at)) else ~least)
        passed = last_at if best == last else -1
        for j in range(len(keys)):
            best_at = min(best_at, j if (keys[j] == best) & (j > passed) else len(keys))
        found[rank], positions[rank], last, last_at = best, best_at, best, best_at


@Routine
def place_of_percentile(q: float, scale: float, count: int) -> tuple[int, float, bool]:
    """The rank at or below it, the weight of the next, and whether numba takes the element at that rank as it is."""
    percent = q * scale
    place = 1 + (count - 1) * (percent / 100.0)
    is_end = (percent == 0) | (percent == 100) | (count <= 1)
    if not ((q >= 0) & (q <= 100 / scale) & (is_end | (place < count))):
        raise ValueError
    whole = int(place)
    return max(whole - 1, 0), place - whole, is_end


@Routine
def between(lower: float, upper: float, weight: float, is_end: bool) -> float:
    """numba has rules of its own for an infinite end."""
    if is_end & (abs(lower) == np.inf):
        raise ValueError
    return lower if is_end else lower * (1 - weight) + upper * weight
