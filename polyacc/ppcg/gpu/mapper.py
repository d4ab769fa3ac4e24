"""Choose the mapping for each kernel and each host loop."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from ...abi.chip import Chip
from ...scop.effects import Load
from ...scop.expr import Expr
from ..analysis.nesting import Nest
from ..analysis.wavefronts import Wavefront
from ..mapping.convergence import Convergence
from ..mapping.host_program import HostLoop, Mapper, Site
from ..mapping.launch import Launch
from ..mapping.stretches import Stretches
from ..plan.nodes import If, Loop, Step, map_launches
from ..scheduling.idioms.ranks import Ranking
from ..scheduling.idioms.scans import Scan
from ..scheduling.idioms.scatters import Scatter
from ..scheduling.pivots import Rounds
from ..scheduling.reorder_policy import ReorderPolicy
from ..scheduling.schedule import Ordered, Parallel
from .bulk import BulkTiler
from .coarsening.kernel import coarsen
from .contraction.matching import report_untiled
from .contraction.tiles import map_to_tiles
from .one_block import in_one_block, join_short_kernels
from .pivots import RoundTiler
from .planes import map_to_planes
from .ranks import map_ranking
from .recurrences import map_to_recurrences
from .row_fusion import map_sequence
from .scans import map_scan
from .scatters import Election
from .segments import map_to_segments
from .teams import TeamKernel, loops_to_share
from .threads import map_to_threads
from .time_tiles import as_time_tiles
from .wavefronts import WavefrontTiler

_WHEN_SMALL = "in place of the loop's other kernels when its steps are small"


@dataclass(frozen=True)
class GpuMapper(Mapper):
    chip: Chip
    math: str | None
    policy: ReorderPolicy

    stretches: ClassVar[Stretches] = Stretches(least=1 << 20, equal=1, doublings=2)
    """The first takes about as long as its launch."""

    def cut_short(self, loop: Loop, fetch: Load, is_past: Expr) -> Loop:
        """Each kernel makes the test, so that the host need not wait."""
        body = map_launches(loop.body, lambda kernel, _: replace(kernel, body=(fetch, If(~is_past, kernel.body))))
        return replace(loop, body=body)

    def converging(self, loop: Convergence) -> Loop:
        return loop.tested_by_kernels()

    def kernel(self, launch: Launch) -> tuple[list[Step], list[Nest]]:
        """Tiles where points share data, teams where a point has too much to do alone, and else a thread each."""
        match kernel := launch.body.kernel:
            case Wavefront(has_bulk=True):
                return BulkTiler(launch, kernel, self.chip).launches(), []
            case Wavefront():
                return WavefrontTiler(launch, kernel).launches(self.chip), []
            case Scatter():
                return Election(launch, kernel, self.chip).launches(), []
            case Rounds():
                return RoundTiler(launch, kernel).launches(), []
            case Ranking():
                return map_ranking(launch, kernel, self.chip), []
            case Scan():
                return map_scan(launch, kernel, self.chip), []
        if launch.body.shared:
            report_untiled(launch)
            return self._point_by_point(launch)
        if steps := map_to_tiles(launch, self.chip, self.math):
            return steps, []
        steps, shared = self._point_by_point(launch)
        if not (choices := list(coarsen(launch, self.chip, self.policy, bool(shared)))):
            report_untiled(launch)
        for pays, strips in reversed(choices):
            steps = [If(pays, (strips,), tuple(steps))]
        return steps, shared

    def _point_by_point(self, launch: Launch) -> tuple[list[Step], list[Nest]]:
        if not launch.body.shared:
            if launch.space.settings.teams and (shared := loops_to_share(launch)):
                return TeamKernel(launch, shared, self.chip).steps(), shared
            if steps := map_to_planes(launch, self.chip) or map_to_recurrences(launch, self.chip):
                return steps, []
        segments = map_to_segments(launch, self.chip, self.policy) if launch.space.settings.teams else None
        return [segments or map_to_threads(launch, self.chip)], []

    def sequence(self, nodes: Sequence[Parallel], site: Site) -> list[Step]:
        steps: list[Step] = []
        for ordered, run in itertools.groupby(nodes, lambda node: isinstance(node, Ordered)):
            if ordered:
                steps += (step for node in run for step in site.steps(node))
            else:
                steps += join_short_kernels(list(run), site, lambda some: map_sequence(some, site, self.chip))
        return steps

    def loop(self, loop: HostLoop) -> list[Step]:
        """Time tiles on large arrays and one block on small ones both save launches."""
        settings = loop.site.schedule.config.everywhere
        tiling = as_time_tiles(loop, self.chip) if settings.time_tiles else None
        one_block = in_one_block(loop) if settings.one_block else None
        alone = loop.site.instead([loop.node], one_block[0], _WHEN_SMALL) if one_block else []
        steps = tiling.launches() if tiling else loop.as_scheduled()
        if not one_block:
            return steps
        return [If(one_block[1] & ~tiling.pays if tiling else one_block[1], tuple(alone), tuple(steps))]
