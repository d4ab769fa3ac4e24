"""Mapping kernels onto the host's threads, caches and vectors."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import ClassVar

from ..ppcg.analysis.nesting import Instance, Nest, map_instances, nests_in
from ..ppcg.analysis.wavefronts import Wavefront
from ..ppcg.mapping.host_program import Mapper
from ..ppcg.mapping.launch import Launch
from ..ppcg.mapping.stretches import Stretches
from ..ppcg.plan.nodes import Let, Loop, OpenLoop, Step, map_steps, when
from ..ppcg.scheduling.idioms.ranks import Ranking
from ..ppcg.scheduling.idioms.scans import Scan
from ..ppcg.scheduling.idioms.scatters import Scatter
from ..scop.effects import Load
from ..scop.expr import Expr
from .contractions import map_contraction
from .points import map_points
from .processor import Processor, host
from .ranks import map_ranking
from .scans import map_scan
from .scatters import map_scatter
from .time_tiles import map_time_tiles
from .wavefronts import WavefrontTiler


@dataclass(frozen=True)
class CpuMapper(Mapper):
    processor: Processor = field(default_factory=host)

    stretches: ClassVar[Stretches] = Stretches(least=64, equal=4, doublings=1)
    """At most a quarter is done in vain. The short ones run without threads, as any small launch does."""

    def cut_short(self, loop: Loop, fetch: Load, is_past: Expr) -> Loop:
        body = map_steps(loop.body, lambda step: None if isinstance(step, Let) else when(~is_past, [step]))
        return OpenLoop(loop.index, loop.start, loop.stop, (fetch, *body), hint=loop.hint, line=0, until=is_past)

    def kernel(self, launch: Launch) -> tuple[list[Step], list[Nest]]:
        if isinstance(launch.body.kernel, Wavefront):
            return WavefrontTiler(launch, launch.body.kernel, self.processor).launches(), []
        if isinstance(launch.body.kernel, Ranking):
            return map_ranking(launch, launch.body.kernel), []
        if isinstance(launch.body.kernel, Scan):
            return map_scan(launch, launch.body.kernel, self.processor), []
        if isinstance(launch.body.kernel, Scatter):
            return map_scatter(launch, launch.body.kernel, self.processor), []
        if mapped := map_time_tiles(launch, self.processor):
            return mapped
        parts = tuple(map_instances(part, _tidied) for part in launch.body.parts)
        originals = dict(zip(nests_in(parts), nests_in(launch.body.parts), strict=True))
        launch = replace(launch, body=replace(launch.body, parts=parts))
        steps, shared_out = map_contraction(launch, self.processor) or map_points(launch, self.processor)
        return steps, [originals[nest] for nest in shared_out]


def _tidied(member: Instance) -> Instance:
    """Without the divisions that a coordinate stands for already, such as the number of a block of steps."""
    return replace(member, points=member.points.detect_equalities().remove_redundancies())
