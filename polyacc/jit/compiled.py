"""One compiled signature: its regions, and the target that each is compiled for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..binary import Target
from ..ppcg.chip import Chip
from ..ppcg.settings import Config
from ..runtime import cuda
from ..scop.expr import Substitution, product
from ..scop.rejection import Rejection
from . import glue
from .finder import Found
from .lowering.scalars import Code
from .options import Options
from .residency import Scope
from .variants import Inputs, Variants

WORTH_A_GPU = 4e6
"""Array accesses in one run of a region, from which `target="auto"` uses the GPU."""
_LARGE_ARRAY = WORTH_A_GPU / 8
"""Elements, from which a sweep over an array may be worth a GPU."""


@dataclass(eq=False)
class Region:
    found: Found
    variants: Variants
    scope: list[Region] = field(default_factory=list)
    """The regions, this one among them, between which its arrays may stay on the device."""
    slot: glue.Slot = field(default_factory=glue.Slot)
    refusal: Rejection | None = None
    """Why it is skipped in every call."""

    @property
    def line(self) -> int:
        return self.variants.source.line

    def automatic_kind(self, inputs: Inputs, deferring: bool) -> str:
        """A little work on a large array, such as on its edges, goes to the GPU if other work in its scope may."""
        if not cuda.usable_device():
            return "cpu"
        deciding = self.scope if deferring and self._has_large_array(inputs) else [self]
        return "cuda" if any(region.variants.work(inputs) >= WORTH_A_GPU for region in deciding) else "cpu"

    def _has_large_array(self, inputs: Inputs) -> bool:
        known = Substitution(inputs.values())
        sizes = (known(product(buffer.shape)) for buffer in self.variants.source.interface.buffers)
        return any(size.op == "const" and size.value >= _LARGE_ARRAY for size in sizes)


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
    _targets: dict[str, Target] = field(default_factory=dict)

    def adopt(self, regions: Sequence[Found], rejections: Sequence[Rejection], scopes: Sequence[Scope]) -> None:
        self.rejections = sorted(rejections, key=lambda rejection: rejection.line)
        for found in regions:
            previous = self.regions[-1].variants if self.regions else None
            variants = Variants(found.lowered.source, found.scop, self.options.exact, previous)
            self.regions.append(Region(found, variants))
        for scope in scopes:
            members = [region for region in self.regions if region.found.piece.entry in scope.blocks]
            for region in members:
                region.scope = members

    def target(self, kind: str) -> Target:
        if kind not in self._targets:
            options, device = self.options, cuda.usable_device() if kind == "cuda" else None
            chip = device.chip if device else Chip()
            target = Target(kind, options.exact, chip, options.math, Config.of(options.config))
            if kind == "cuda" and not device:  # a later call may still find one
                return target
            self._targets[kind] = target
        return self._targets[kind]
