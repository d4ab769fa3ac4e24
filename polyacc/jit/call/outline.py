"""What the front end has found in a function."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...schedules.script import Script
from ...scop.expr import TRUE, Expr
from ...scop.interface import Assumption, Source
from ...scop.rejection import Rejection
from . import glue
from .costs import Costs
from .effort import Effort
from .generators import Drawing
from .members import Member, Update
from .shape_eval import ShapeEvaluator, Sources
from .tiny import Smallness
from .wording import Wording


@dataclass(frozen=True)
class RegionOutline:
    source: Source
    assumptions: tuple[Assumption, ...]
    """Those of its first model."""
    has_loops: bool
    sources: Sources
    written: frozenset[str]
    """The buffers that it may write."""
    group: tuple[int, ...]
    """The numbers of the regions, this one among them, between which its arrays are likely to stay on the device."""
    repeats: bool
    """Whether it lies in one of numba's loops."""
    costs: Costs | None
    """Under `target="auto"`."""
    script: Script | None = None
    """The user's schedule for it."""
    yields: Mapping[str, tuple[Expr, ...]] = field(default_factory=dict)
    """The buffers that it makes for later code, with their shapes. Host code allocates them, with no values."""
    escapes: tuple[Any, ...] = ()
    """How host code gets each array among its results."""
    needs: Mapping[str, int] = field(default_factory=dict)
    """The buffers whose length is a guess, with the output that tells how long each should have been."""
    is_worthwhile: Expr = TRUE
    """The condition on its inputs under which it runs at all."""
    smallness: Smallness = field(default_factory=Smallness)
    members: tuple[Member, ...] = ()
    """What its frame holds, in order."""
    updates: tuple[Update, ...] = ()
    drawings: tuple[Drawing, ...] = ()

    @property
    def has_lists(self) -> bool:
        return any(buffer.rows for buffer in self.source.interface.buffers)

    @property
    def needs_python(self) -> bool:
        """For each run: to put together the buffers of lists, or to lend it generators."""
        return self.has_lists or bool(self.drawings)


@dataclass(frozen=True)
class Outline:
    """Plain data, and all that calls and reports need of the extraction."""

    regions: tuple[RegionOutline, ...]
    rejections: tuple[Rejection, ...]
    """The loops, and the statements on whole arrays, that are in no region."""
    shapes: ShapeEvaluator
    decides_early: bool = True
    """Whether it is known that a call offloads nothing before the call has changed anything."""
    error_model: str = "python"
    """numba's, which a helper inherits from its first caller."""
    asks: bool = False
    """Whether its host code asks for the elements that it uses, so that arrays can stay on a device."""
    host_uses: tuple[tuple[int, tuple[str, ...]], ...] = ()
    """The lines outside the regions that need whole arrays, with the user's names for those."""
    rewritten: frozenset[str] = frozenset()
    """The buffers that are written, or exchanged for others, in a loop around a region."""
    respects_read_only: bool = False
    """Whether it surely leaves read-only arguments unchanged."""
    efforts: tuple[Effort, ...] = ()
    """What each line has to do."""
    has_arrays: bool = True
    wording: Wording = field(default_factory=Wording)
    identity: str = field(default_factory=partial(secrets.token_hex, 16))
    """What the cache files its regions' binaries under."""
    symbol: str = field(default_factory=glue.new_symbol)
    """By which host code finds the record."""
