"""Mapping kernels onto a GPU's grid, threads and memories."""

from dataclasses import dataclass

from ..launch import HostLoop, Launch
from ..nesting import Nest
from ..plan import If, Step
from .one_block import in_one_block
from .teams import loops_to_share, map_to_teams
from .threads import map_to_threads
from .tiles import map_to_tiles
from .time_tiles import in_time_tiles


@dataclass(frozen=True)
class GpuMapper:
    architecture: int

    def kernel(self, launch: Launch) -> tuple[list[Step], list[Nest]]:
        """Tiles where points share data, teams where a point has too much to do alone, and else a thread each."""
        if not launch.body.shared:
            if kernel := map_to_tiles(launch, tensor_cores=self.architecture >= 80):
                return [kernel], []
            if shared := loops_to_share(launch):
                return [map_to_teams(launch, shared)], shared
        return [map_to_threads(launch)], []

    def loop(self, loop: HostLoop) -> list[Step]:
        if found := in_one_block(loop):
            return [If(found[1], tuple(loop.rescheduled(found[0])), tuple(loop.as_scheduled()))]
        return in_time_tiles(loop) or loop.as_scheduled()
