"""Sorting networks: straight-line code for a few keys, which stay in registers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from .markers import Int
from .samples import Samples
from .values import Elements

Item = tuple[Any, ...]
"""A key, and perhaps a position that settles ties."""


def _comparators(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge sort."""
    for level in range((count - 1).bit_length()):
        for distance in (1 << bit for bit in range(level, -1, -1)):
            for start in range(distance % (1 << level), count - distance, 2 * distance):
                pairs = ((i, i + distance) for i in range(start, min(start + distance, count - distance)))
                yield from ((i, j) for i, j in pairs if i >> level + 1 == j >> level + 1)


def sort_items(builder: Any, items: Sequence[Item]) -> list[Item]:
    """What nothing uses is dead code, so a median costs less than a sort."""
    items = list(items)
    for i, j in _comparators(len(items)):
        first, second = items[i], items[j]
        in_order = builder.icmp_signed("<", first[-1], second[-1])
        if len(first) > 1:
            is_tie = builder.icmp_signed("==", first[0], second[0])
            in_order = builder.select(is_tie, in_order, builder.icmp_signed("<", first[0], second[0]))
        items[i] = tuple(builder.select(in_order, a, b) for a, b in zip(first, second, strict=True))
        items[j] = tuple(builder.select(in_order, b, a) for a, b in zip(first, second, strict=True))
    return items


def fixed_shape(array: Elements, most: int) -> tuple[list[int], Int] | None:
    """The shape of an array that seems always to have the same `most` elements or fewer, and whether it does.

    `image[i - 1 : i + 2, j - 1 : j + 2]` is 3 by 3, except where an edge cuts it.
    """
    markers = array.markers
    samples = list(map(Samples(markers).of, array.shape))
    if any(each.denominator != 1 or each < 1 for each in samples) or math.prod(samples) > most:
        return None
    shape, holds = list(map(int, samples)), markers.int(1) > 0
    for extent, fixed in zip(array.shape, shape, strict=True):
        holds &= extent.equals(fixed)
    return shape, holds.usually("a window is cut by an edge")


def read_all(array: Elements, shape: Sequence[int]) -> list[Any]:
    return [array.read([*map(array.markers.int, position)]) for position in itertools.product(*map(range, shape))]
