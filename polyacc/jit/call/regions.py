"""A region at work in this process."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from ...runtime.program import Words
from ...scop.rejection import Rejection
from . import glue
from .outline import RegionOutline
from .variants import Variants


@dataclass(eq=False)
class Region:
    outline: RegionOutline
    variants: Variants
    symbol: str
    """By which host code finds the slot."""
    slot: glue.Slot = field(default_factory=glue.Slot)
    refusal: Rejection | None = None
    """Why it is skipped in every call."""
    witness: Callable[[Words], None] | None = None
    """Is shown the next frame that comes through Python, with the arrays on the host."""

    @cached_property
    def new_buffers(self) -> list[tuple[slice, int]]:
        """Those that it yields, as `new_arrays` takes them."""
        interface = self.outline.source.interface
        starts = ((interface.word[each.address], each) for each in interface.buffers if each.is_new)
        return [(slice(k, k + 2 + each.rank), each.itemsize) for k, each in starts]

    @property
    def line(self) -> int:
        return self.variants.source.line
