"""The parts of a region's inputs that its frame holds by themselves: fields of records and of instances, and lists."""

from __future__ import annotations

from enum import Enum
from typing import Any, NamedTuple, TypeAlias

import numpy as np


class Field(NamedTuple):
    """Some bytes of each record of an array, seen as an array of their own."""

    offset: int
    dtype: str
    shape: tuple[int, ...] = ()
    """Of a field that is an array, which is in C order."""


class Part(Enum):
    IDENTITY = "the address of a record, of an instance of a `jitclass`, or of the Python object of a generator"
    VALUE = "the number in a field of a single record"
    ROWS = "a list's own memory, with a row of words for each of its arrays"
    ELEMENTS = "the elements of all the arrays of a list"


class Blank(NamedTuple):
    """An input that comes from no argument. It is zero until the frame's sizer or Python fills it in."""

    name: str
    type: Any


Step: TypeAlias = "int | str | Field | Part | Blank"
"""An integer picks an item of a tuple, and a string an attribute."""


class Member(NamedTuple):
    """The way to a value from an argument of the region."""

    argument: int
    path: tuple[Step, ...] = ()

    @staticmethod
    def of(blank: Blank) -> Member:
        return Member(-1, (blank,))

    @property
    def blank(self) -> Blank | None:
        return next((step for step in self.path if isinstance(step, Blank)), None)

    def then(self, step: Step) -> Member:
        return Member(self.argument, (*self.path, step))

    def in_value(self, value: Any) -> Any:
        """Given the argument as Python has it. None if only compiled code can tell."""
        for step in self.path:
            if isinstance(step, Field) and isinstance(value, np.ndarray | np.void):
                value = np.asarray(value)
                layout = {"names": ["field"], "formats": [(step.dtype, step.shape)], "offsets": [step.offset]}
                value = value.view(np.dtype(layout | {"itemsize": value.itemsize}))["field"]  # type: ignore[call-overload]
            elif step is Part.VALUE and value is not None:
                value = value[()]
            elif isinstance(step, int) and isinstance(value, tuple):
                value = value[step]
            else:
                value = getattr(value, step, None) if isinstance(step, str) else None
        return value


class Update(NamedTuple):
    """A field of an instance that a region assigns. Host code stores it, from this output and those that follow."""

    member: Member
    output: int


class Row(NamedTuple):
    """Where numba's description of an array has its parts, counted in words."""

    rank: int

    @property
    def size(self) -> int:
        return 2

    @property
    def address(self) -> int:
        return 4

    @property
    def shape(self) -> range:
        return range(5, 5 + self.rank)

    @property
    def strides(self) -> range:
        return range(5 + self.rank, 5 + 2 * self.rank)

    @property
    def words(self) -> int:
        return self.strides.stop
