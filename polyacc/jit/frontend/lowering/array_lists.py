"""Lists of arrays, as ragged rows: one buffer for the elements of all the arrays, and a table of where each lies.

    tracks[i][k]   ->   elements[i, rows[i].start + k]

The first axis has a stride of 0. It tells the model that two arrays of a list share no element, which
`jit/call/ragged.py` checks when it fills in both buffers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from numba.core import types

from ...call.members import Member, Part, Row
from .compounds import Compound, Inputs, Subscript
from .markers import Int, is_element
from .scalars import ScalarLowering
from .values import View

ROWS = types.Array(types.int64, 2, "C")


def is_array_list(type: Any) -> bool:
    item = type.dtype if isinstance(type, types.List | types.ListType) else None
    return item.__class__ is types.Array and is_element(item.dtype) and item.ndim > 0  # type: ignore[union-attr]


def elements_type(list_type: Any) -> Any:
    return types.Array(list_type.dtype.dtype, 2, "A")


class ArrayList(Compound):
    def __init__(self, inputs: Inputs, member: Member, name: str, type: Any) -> None:
        self.markers, self._inputs, self._member, self._name, self._type = inputs.markers, inputs, member, name, type

    @property
    def description(self) -> str:
        return f"the list `{self._name}`"

    @property
    def length(self) -> Int:
        """As `rows.shape[0]`, it needs none of the arrays."""
        return self._rows.shape[0]

    @property
    def _rows(self) -> View:
        rows: View = self._inputs.fetch(self._member.then(Part.ROWS), f"{self._name}.(rows)", ROWS)
        return rows

    def at(self, position: Int) -> View:
        markers, item, rows = self.markers, self._type.dtype, self._rows
        if not markers.in_loop:
            raise markers.unsupported(f"the host picks this array from `{self._name}`")
        member, type = self._member.then(Part.ELEMENTS), elements_type(self._type)
        elements: View = self._inputs.fetch(member, self._name, type, rows.name)
        row = Row(item.ndim)

        def word(column: int) -> Int:
            return markers.int(rows.read([position, markers.int(column)]))

        start, shape = word(row.address), [word(column) for column in row.shape]
        strides = [word(column) for column in row.strides] if item.layout == "A" else _packed(shape, item.layout)

        def locate(subscripts: Sequence[Int]) -> list[Int]:
            """The model can check only the sum."""
            offset = start
            for subscript, extent, stride in zip(subscripts, shape, strides, strict=True):
                markers.trap_if((subscript < 0) | (subscript >= extent))
                offset += subscript if stride.constant == 1 else subscript * stride
            return [position, offset]

        return replace(View.whole(markers, elements.storage, shape), locate=locate)

    def item(self, scalars: ScalarLowering, index: Subscript, type: Any) -> View:
        if isinstance(index, str) or len(index) != 1 or not isinstance(index[0][1], types.Integer):
            raise self.refusal("a slice of")
        position, length = scalars.as_int(*index[0]), self.length
        position = (
            (position >= 0).usually(f"a subscript of `{self._name}` is negative").choose(position, position + length)
        )
        self.markers.trap_if((position < 0) | (position >= length))
        return self.at(position)


def _packed(shape: Sequence[Int], layout: str) -> list[Int]:
    strides = [shape[0].markers.int(1)]
    for extent in shape[:-1] if layout == "F" else shape[:0:-1]:
        strides.append(extent if len(strides) == 1 else strides[-1] * extent)
    return strides if layout == "F" else strides[::-1]
