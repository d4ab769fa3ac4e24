"""Mapping kernels onto a GPU's grid, threads and memories."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ...abi.chip import Chip
from ..analysis.nesting import Nest
from ..mapping.launch import HostLoop, Launch, Site
from ..plan.nodes import Step
from ..scheduling.schedule import Ordered, Parallel
from ..scheduling.scheduler import Schedule
from .contraction.tiles import map_to_tiles
from .loops import map_loop, reschedule_loops
from .one_block import join_short_kernels
from .pivots import map_to_rounds
from .planes import map_to_planes
from .recurrences import map_to_recurrences
from .row_fusion import map_sequence
from .teams import loops_to_share, map_to_teams
from .threads import map_to_threads
from .wavefronts import map_to_wavefront


@dataclass(frozen=True)
class GpuMapper:
    chip: Chip
    math: str | None

    def refine(self, schedule: Schedule) -> Schedule:
        return reschedule_loops(schedule)

    def kernel(self, launch: Launch) -> tuple[list[Step], list[Nest]]:
        """Tiles where points share data, teams where a point has too much to do alone, and else a thread each."""
        if steps := map_to_wavefront(launch, self.chip) or map_to_rounds(launch):
            return steps, []
        if not launch.body.shared:
            if steps := map_to_tiles(launch, self.chip, self.math):
                return steps, []
            if launch.space.settings.teams and (shared := loops_to_share(launch)):
                return map_to_teams(launch, shared, self.chip), shared
            if steps := map_to_planes(launch, self.chip) or map_to_recurrences(launch, self.chip):
                return steps, []
        return [map_to_threads(launch, self.chip)], []

    def sequence(self, nodes: Sequence[Parallel], site: Site) -> list[Step]:
        steps: list[Step] = []
        for ordered, run in itertools.groupby(nodes, lambda node: isinstance(node, Ordered)):
            if ordered:
                steps += (step for node in run for step in site.steps(node))
            else:
                steps += join_short_kernels(list(run), site, lambda some: map_sequence(some, site, self.chip))
        return steps

    def loop(self, loop: HostLoop) -> list[Step]:
        return map_loop(loop, self.chip)
