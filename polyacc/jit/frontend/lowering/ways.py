"""The choice of an algorithm for sorting or selecting, by the size of the array.

Each function is a generator. It yields once for each algorithm, with the builder in the branch that takes it. The
model assumes that the first branch is taken, so the others are compiled only for a call that needs them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from numba.core import types

from ..routines.keys import key_type
from ..routines.sorting import PIECE
from .markers import Int
from .networks import fixed_shape
from .ranking import POSITION, ByDigits, Compared, Counted, Extracted, InRegisters, Merged, Narrowed, Ranked, Sorted
from .scalars import ScalarLowering
from .selections import cut
from .values import TEMPORARY, Elements, View, flat_position

_MOST_SORTED_IN_REGISTERS, _MOST_SELECTED_IN_REGISTERS = 16, 49
"""LLVM takes seconds over larger networks. A median needs only a part of one, so a window of 7 by 7 still fits."""
_MOST_COUNTED, _MOST_COMPARED = 200, {types.int64: 112, types.int32: 225}
"""Around here, comparing all pairs in AVX2's vectors takes as long as the algorithm for long rows."""
_MOST_EXTRACTED = 24
"""The same for two passes for each rank."""


@dataclass(frozen=True)
class Wanted:
    """What a caller needs of a sort."""

    with_positions: bool = False
    is_alone: bool = False
    """Whether there is only this one row, so that all the parallelism has to come from within it."""
    must_differ: bool = False
    """Whether ties would send the call to numba anyway."""
    first: Int | None = None
    last: Int | None = None
    """With one of these two, only so many ranks at that end are asked for."""


def sorted_ways(scalars: ScalarLowering, array: Elements, wanted: Wanted) -> Iterator[Sorted]:
    markers, with_positions, count = array.markers, wanted.with_positions, wanted.first or wanted.last
    if with_positions or wanted.is_alone:
        markers.decline_if(array.size > POSITION.maxval - PIECE, "an array is too long to sort")
    for shape in _if_fixed(array, _MOST_SORTED_IN_REGISTERS):
        if shape:
            yield InRegisters(scalars, array, shape, with_positions)
            continue
        if wanted.is_alone:
            yield ByDigits(scalars, array, with_positions, wanted.must_differ)
            continue
        for is_few in _branches((count <= _MOST_EXTRACTED).usually("many ranks are used")) if count else [False]:
            if count and is_few:
                yield Extracted(scalars, array, with_positions, count, from_end=not wanted.first)
            else:
                for is_short in _if_short(array, _MOST_COUNTED):
                    yield (Counted if is_short else Merged)(scalars, array, with_positions)


def selected_ways(scalars: ScalarLowering, array: Elements) -> Iterator[Ranked]:
    for shape in _if_fixed(array, _MOST_SELECTED_IN_REGISTERS):
        if shape:
            yield InRegisters(scalars, array, shape, with_positions=False)
            continue
        most = _MOST_COMPARED[key_type(array.dtype)]
        for is_short in _if_short(array, most) if array.markers.in_loop else [False]:
            if is_short and len(array.shape) > 1:
                yield Compared(scalars, _gathered(array, most))
            else:
                yield (Compared if is_short else Narrowed)(scalars, array.stored or array.copy(TEMPORARY))


def _gathered(window: Elements, most: int) -> View:
    """As one row, which fills vectors where the window's own would not."""
    markers = window.markers
    row = View.allocate(markers, TEMPORARY, window.dtype, [markers.int(most)])
    with markers.nest(window.shape) as position:
        row.write([flat_position(position, window.shape)], window.read(position))
    return cut(row, 0, window.size)


def _if_fixed(array: Elements, most: int) -> Iterator[list[int] | None]:
    """The constant shape in the branch where the array has it, and None in the other."""
    shape, holds = fixed_shape(array, most) or (None, array.markers.int(0) > 0)
    return (shape if is_fixed else None for is_fixed in _branches(holds))


def _if_short(array: Elements, most: int) -> Iterator[bool]:
    """Each axis has its own limit, since the model can assume only what is affine."""
    is_short = array.markers.int(1) > 0
    for extent in array.shape:
        is_short &= (extent <= int((most + 0.5) ** (1 / len(array.shape)))).usually(
            "a row is too long to compare all pairs"
        )
    return _branches(is_short)


def _branches(condition: Int) -> Iterator[bool]:
    if condition.constant is not None:
        yield bool(condition.constant)
        return
    with condition.markers.builder.if_else(condition.value) as branches:
        for branch, holds in zip(branches, (True, False), strict=True):
            with branch:
                yield holds
