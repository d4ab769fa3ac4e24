"""What `interp`, `digitize` and `histogram` do with one value."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from .routine import Routine

Array = Any
Number = Any


@Routine
def is_rising(table: Array) -> bool:
    if len(table) == 0:
        return True
    if table[0] != table[0]:
        raise ValueError
    return bool(table[0] <= table[len(table) - 1])


@Routine
def require_sorted(table: Array, rising: bool) -> None:
    """In a table without order, or with a NaN, the result depends on which entries numba happens to look at."""
    for i in range(1, len(table)):
        before, after = table[i - 1], table[i]
        if not (before <= after if rising else before >= after):
            raise ValueError


@numba.njit(inline="always")
def _bisect(x: Number, knots: Array, low: int, high: int) -> int:
    """The first position from `low` on whose knot lies beyond `x`, or `high`."""
    while low < high:
        middle = (low + high) >> 1
        if x >= knots[middle]:
            low = middle + 1
        else:
            high = middle
    return low


@Routine
def interval(x: float, knots: Array) -> int:
    """The last knot that is not beyond `x`, or -1. Looking where numba does gives its answer for knots in any order."""
    count = len(knots)
    if x > knots[count - 1]:
        return count - 1
    if x < knots[0] or x != x:
        return -1 if x == x else 0
    if count <= 4:
        j = 0
        while j + 1 < count and x >= knots[j + 1]:
            j += 1
        return j
    if x < knots[1] or x < knots[2] or x < knots[3]:
        return 0 if x < knots[1] else 1 if x < knots[2] else 2
    return _bisect(x, knots, 3, 9 if count > 10 and x < knots[9] else count) - 1  # type: ignore[no-any-return]


@Routine
def sorted_interval(x: float, knots: Array, low: int, high: int) -> int:
    """The same for sorted knots, given the intervals of a value before `x` and of one after it.

    If those are the same, or if the knots are evenly spaced, the first guess is right.
    """
    last = len(knots) - 1
    start, stop = np.float64(knots[0]), np.float64(knots[last])
    if (x < start) | (x >= stop) | (x != x):
        return -1 if x < start else last if x >= stop else 0
    place = (x - start) * (last / (stop - start))
    j = low if low == high else int(place) if place < last else 0
    j = max(min(j, last - 1), 0)
    if (x < knots[j]) | (x >= knots[j + 1]):
        low, high = max(low, 0), min(high + 1, last)
        j = _bisect(x, knots, low + 1 if knots[low] <= x else 1, high if x < knots[high] else last) - 1
    return j


@Routine
def interpolate(x: float, knots: Array, values: Array, j: int) -> Number:
    """Within the interval `j`. Where an infinite end spoils the line from the left, it is drawn from the right."""
    left, right = max(j, 0), min(j + 1, len(knots) - 1)
    x0, y0 = np.float64(knots[left]), np.float64(values[left])
    x1, y1 = np.float64(knots[right]), np.float64(values[right])
    slope = (y1 - y0) / (x1 - x0)
    y = slope * (x - x0) + y0
    y = y if y == y else slope * (x - x1) + y1
    return y0 if (left == right) | (x == x0) | ((y != y) & (y0 == y1) & (x == x)) else y


@Routine
def edges_passed(x: Number, edges: Array, right: bool, rising: bool) -> int:
    """`digitize`, for which a NaN is greater than any number."""
    low, high = 0, len(edges)
    while low < high:
        middle = (low + high) >> 1
        edge = edges[middle]
        if ((x != x) | (edge < x) | ((edge == x) & ~right)) == rising:
            low = middle + 1
        else:
            high = middle
    return low


@Routine
def count_between_edges(x: Number, edges: Array, counts: Array) -> None:
    if len(counts) > 0 and edges[0] <= x <= edges[len(counts)]:
        counts[_bisect(x, edges, 1, len(counts)) - 1] += 1


@Routine
def count_in_even_bins(x: Number, start: Number, stop: Number, counts: Array) -> None:
    """The last bin includes its end. A NaN is put past that, so one branch does for all."""
    bins = np.float64(len(counts))
    place, most = (x - start) * (bins / (stop - start)), bins - 1 if x == stop else bins
    place = place if place < most else most
    if (start < stop) & (place >= 0) & (place < bins):
        counts[int(place)] += 1


@Routine
def limits(array: Array) -> tuple[float, float]:
    """The least and the greatest number, passing over NaNs."""
    least, greatest = np.inf, -np.inf
    for item in np.nditer(array):
        x = item.item()  # type: ignore[attr-defined]
        least = x if x < least else least
        greatest = x if x > greatest else greatest
    return least, greatest
