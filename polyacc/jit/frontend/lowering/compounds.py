"""Inputs that are more than numbers and arrays. A region takes only those of their members that it uses."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ....scop.rejection import Unsupported
from ...call.members import Member
from .markers import Int, Markers
from .scalars import ScalarLowering
from .values import Elements, Typed, View

Subscript = Sequence[Typed] | str
"""A string is the name of a field."""


class Inputs(Protocol):
    markers: Markers

    def fetch(self, member: Member, name: str, type: Any, rows: str = "") -> Any:
        """The value of a member, always the same one. The first use adds it to the frame. `rows` is as in `Buffer`."""

    def note_sharing(self, first: str, second: str) -> None:
        """Two buffers have bytes in common, so that the region can only read them."""

    def write(self, name: str, value: Any) -> int:
        """Make a plain value an output. Returns its position."""

    def update(self, member: Member, name: str, value: Any) -> None:
        """Have host code store a plain value in a member, once the region has run."""


class Compound(ABC):
    """A value that lowers the operations on itself. Whatever a subclass does not define is refused."""

    markers: Markers

    @property
    @abstractmethod
    def description(self) -> str:
        """With its name."""

    def refusal(self, what: str) -> Unsupported:
        return self.markers.unsupported(f"{what} {self.description} is not offloaded")

    @property
    def length(self) -> Int:
        raise self.refusal("the length of")

    def at(self, position: Int) -> Any:
        """What a loop over it gives, for a position that is known to be in range."""
        raise self.refusal("a loop over")

    def attribute(self, scalars: ScalarLowering, name: str, type: Any) -> Any:
        raise self.refusal(f"the attribute `{name}` of")

    def set_attribute(self, scalars: ScalarLowering, name: str, value: Typed) -> None:
        raise self.refusal(f"assigning `{name}` of")

    def item(self, scalars: ScalarLowering, index: Subscript, type: Any) -> Any:
        raise self.refusal("a subscript of")

    def selected(self, select: Callable[[View], Elements]) -> Compound:
        """`self[mask]` or `self[indices]`, given what that subscript does to an array of numbers."""
        raise self.refusal("an array as a subscript of")

    def set_item(self, scalars: ScalarLowering, index: Subscript, value: Typed) -> None:
        raise self.refusal("assigning an item of")
