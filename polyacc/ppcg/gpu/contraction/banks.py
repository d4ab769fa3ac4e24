"""Padding for a tile in shared memory, against bank conflicts."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

from ....scop.expr import Expr, Substitution, const
from ...mapping.accumulators import WARP
from ...plan.nodes import THREAD

_BANKS, _BANK_BYTES = 32, 4
_Number = TypeVar("_Number", int, Expr)


@dataclass(frozen=True)
class Padded:
    """Rows of `pitch` elements, with a gap of `skew` more after each `group` of them."""

    pitch: int
    group: int = 1
    skew: int = 0

    def position(self, row: _Number, column: _Number) -> _Number:
        return row * self.pitch + row // self.group * self.skew + column


@dataclass(frozen=True)
class Pattern:
    """One access by a warp: each thread takes `count` elements of a row, from a column on."""

    row: Expr
    column: Expr
    count: int = 1

    @property
    def places(self) -> list[tuple[int, int]]:
        lanes = (Substitution({THREAD[0]: const(lane)}) for lane in range(WARP))
        return [(at(self.row).value, at(self.column).value) for at in lanes]


@lru_cache(256)
def padded(length: int, itemsize: int, unit: int, *patterns: Pattern) -> Padded:
    """The layout with the fewest conflicts, and then the least padding. Rows start at multiples of `unit` elements."""
    gaps = [0, *(size // itemsize for size in (4, 8, 16, 32, 64) if size % (unit * itemsize) == 0)]
    layouts = [Padded(length + gap, group, skew) for gap in gaps for skew in gaps for group in (4, 2)[: 1 + bool(skew)]]
    accesses = [(pattern.places, pattern.count * itemsize) for pattern in patterns]
    conflicts: dict[Padded, int] = {}
    for layout in sorted(layouts, key=lambda layout: layout.position(4, 0)):
        addresses = (([layout.position(*place) * itemsize for place in places], size) for places, size in accesses)
        conflicts[layout] = sum(itertools.starmap(_conflicts, addresses))
        if not conflicts[layout]:
            break
    return min(conflicts, key=conflicts.__getitem__)


def _conflicts(addresses: Sequence[int], size: int) -> int:
    """Wide accesses go through the banks by half or quarter warps."""
    width = max(size, _BANK_BYTES)
    lanes = _BANKS * _BANK_BYTES // width
    groups = ({address // width for address in addresses[first : first + lanes]} for first in range(0, WARP, lanes))
    return sum(max(Counter(word % lanes for word in words).values()) - 1 for words in groups)
