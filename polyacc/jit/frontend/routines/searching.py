"""What `interp`, `digitize` and `histogram` do with one value."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from .routine import Routine

Array = Number = Any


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


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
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
    """Of one `x` alone. Looking where numba does gives its answer without a pass over all the knots."""
    count = len(knots)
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
    """Evenly spaced knots need no search, and an `x` that lies between the knots `low` and `high` a short one."""
    last = len(knots) - 1
    start, stop = np.float64(knots[0]), np.float64(knots[last])
    if not start <= x < stop:
        return last if x >= stop else 0
    place = (x - start) * (last / (stop - start))
    j = int(place) if 0 <= place < last else 0
    if not knots[j] <= x < knots[j + 1]:
        j = _bisect(x, knots, low if knots[low] <= x else 0, high if x < knots[high] else last) - 1
    return j


@Routine
def interpolate(x: float, knots: Array, values: Array, j: int) -> Number:
    """Within the interval `j`. Where an infinite end spoils the line from the left, it is drawn from the right."""
    last = len(knots) - 1
    if last == 0 or x > knots[last]:
        return np.float64(values[last])
    if x < knots[0]:
        return np.float64(values[0])
    if x != x:
        return x
    x0, y0 = np.float64(knots[j]), np.float64(values[j])
    if j == last or x == x0:
        return y0
    x1, y1 = np.float64(knots[j + 1]), np.float64(values[j + 1])
    slope = (y1 - y0) / (x1 - x0)
    y = slope * (x - x0) + y0
    y = y if y == y else slope * (x - x1) + y1
    return y0 if y != y and y0 == y1 else y


@Routine
def edges_passed(x: Number, edges: Array, right: bool, rising: bool) -> int:
    """`digitize`, for which a NaN is greater than any number."""
    low, high = 0, len(edges)
    while low < high:
        middle = (low + high) >> 1
        edge = edges[middle]
        if (x != x or (edge < x if right else edge <= x)) == rising:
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
    place = (x - start) * (len(counts) / (stop - start))
    inside = 0 <= place < len(counts)
    if start < stop and (inside or x == stop):
        counts[int(place) if inside else len(counts) - 1] += 1


@Routine
def limits(array: Array) -> tuple[float, float]:
    """The least and the greatest number, passing over NaNs."""
    least, greatest = np.inf, -np.inf
    for item in np.nditer(array):
        x = item.item()
        least = x if x < least else least
        greatest = x if x > greatest else greatest
    return least, greatest
