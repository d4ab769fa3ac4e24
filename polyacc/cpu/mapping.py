"""Mapping kernels onto the host's threads, caches and vectors."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..ppcg.blocking import block
from ..ppcg.launch import HostLoop, Launch
from ..ppcg.nesting import Nest
from ..ppcg.plan import Step
from ..ppcg.scheduler import Schedule
from .contractions import map_contraction
from .points import map_points
from .processor import Processor, host


@dataclass(frozen=True)
class CpuMapper:
    processor: Processor = field(default_factory=host)

    def refine(self, schedule: Schedule) -> Schedule:
        return block(schedule)

    def kernel(self, launch: Launch) -> tuple[list[Step], list[Nest]]:
        return map_contraction(launch, self.processor) or map_points(launch, self.processor)

    def loop(self, loop: HostLoop) -> list[Step]:
        return loop.as_scheduled()
