"""A single record that is a parameter of the function, as settings often are.

Its numbers are scalars of the frame, so that they can bound loops, and need no copy to a device. That is right as
long as the region writes nothing that shares the record's memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numba.core import types

from ....scop.interface import Buffer
from ...call.members import Field, Member, Part
from .compounds import Inputs
from .markers import I64, Int, Markers


class Settings:
    def __init__(self, inputs: Inputs, member: Member, name: str, size: int) -> None:
        self._inputs, self._member, self._name, self._size = inputs, member, name, size
        self.is_used = False

    def number(self, step: Field, label: str) -> Any:
        self.is_used = True
        return self._inputs.fetch(
            self._member.then(step).then(Part.VALUE), label, numba.from_dtype(np.dtype(step.dtype))
        )

    def require_apart(self, written: Sequence[Buffer]) -> None:
        markers = self._inputs.markers
        address = markers.int(self._inputs.fetch(self._member.then(Part.IDENTITY), f"id({self._name})", types.intp))
        for buffer in written:
            start, stop = _span(markers, buffer)
            reason = f"`{self._name}` and `{buffer.name}` overlap in memory"
            markers.decline_if((start < address + self._size) & (address < stop), reason)


def _span(markers: Markers, buffer: Buffer) -> tuple[Int, Int]:
    address, *layout = (markers.int(markers.call("input", I64, markers.note(each.value))) for each in buffer.placement)
    start, stop = address, address + buffer.itemsize
    for extent, stride in zip(layout[: buffer.rank], layout[buffer.rank :], strict=True):
        reach = (extent > 0).choose(extent - 1, 0) * stride
        start, stop = start + (reach < 0).choose(reach, 0), stop + (reach > 0).choose(reach, 0)
    return start, stop
