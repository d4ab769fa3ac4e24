"""Order statistics, found without moving the elements. `least` is the least key of their type.

The first two find the keys at a `rank` and at the next. NaNs rank last, and are never asked for.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .keys import counted, key_of
from .radix import DIGIT_BITS, DIGITS
from .routine import Routine

Array = Any
Key = Any

_GROUP = 16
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
def by_digits(array: Array, rank: int, least: Key, places: int) -> tuple[Key, Key]:
    """Radix selection: a histogram of the keys that begin with the digits found so far gives the next digit."""
    counts, totals = np.zeros((places, DIGITS), np.int64), np.zeros((places, DIGITS // _GROUP), np.int64)
    found, passed = 0, 0
    for place in range(places):
        shift = (places - 1 - place) * DIGIT_BITS
        for item in np.nditer(array):
            leading = np.int64(np.uint64(key_of(item.item()) - least) >> np.uint64(shift))  # type: ignore[attr-defined]
            if leading & -DIGITS == found << DIGIT_BITS:
                counts[place, leading & (DIGITS - 1)] += 1
        for group in range(DIGITS // _GROUP):
            for k in range(_GROUP):
                totals[place, group] += counts[place, group * _GROUP + k]
        digit, running = 0, passed
        for group in range(DIGITS // _GROUP):
            running += totals[place, group]
            digit, passed = (digit + _GROUP, running) if running <= rank else (digit, passed)
        first, running = digit, passed
        for k in range(_GROUP):
            running += counts[place, (first + k) & (DIGITS - 1)]
            digit, passed = (digit + 1, running) if running <= rank else (digit, passed)
        found = found << DIGIT_BITS | digit
    lower, following, reached = found + least, ~least, 0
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
