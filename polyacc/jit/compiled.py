"""One compiled signature: its regions, and the target that each is compiled for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..binary import Target
from ..runtime import cuda
from ..scop.rejection import Rejection
from . import glue
from .finder import Found
from .lowering.scalars import Code
from .options import Options
from .variants import Inputs, Variants

WORTH_A_GPU = 4e6
"""Array accesses in one run of a region, from which `target="auto"` uses the GPU."""


@dataclass(eq=False)
class Region:
    found: Found
    variants: Variants
    resident: bool
    """Whether its arrays may stay on the device after it."""
    slot: glue.Slot = field(default_factory=glue.Slot)
    refusal: Rejection | None = None
    """Why it is skipped in every call."""

    @property
    def line(self) -> int:
        return self.variants.source.line

    def automatic_kind(self, inputs: Inputs) -> str:
        return "cuda" if cuda.usable_device() and self.variants.work(inputs) >= WORTH_A_GPU else "cpu"


@dataclass(eq=False)
class Compiled:
    name: str
    filename: str
    line: int
    options: Options
    code: Code
    """The function as numba typed it, before any region was cut out."""
    regions: list[Region] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)
    """The loops that are in no region."""
    decides_early: bool = True
    """Whether a call that offloads nothing is known for one before it has changed anything."""
    record: glue.Record = field(default_factory=glue.Record)

    def adopt(self, regions: Sequence[Found], rejections: Sequence[Rejection], resident: set[int]) -> None:
        self.rejections = sorted(rejections, key=lambda rejection: rejection.line)
        for found in regions:
            previous = self.regions[-1].variants if self.regions else None
            variants = Variants(found.lowered.source, found.scop, self.options.exact, previous)
            self.regions.append(Region(found, variants, found.piece.entry in resident))

    def target(self, kind: str) -> Target:
        device = cuda.usable_device() if kind == "cuda" else None
        return Target(kind, self.options.exact, device.architecture if device else 90)
