"""Mapping kernels onto a GPU's grid, threads and memories."""

from ..launch import Launch
from ..nesting import Nest
from ..plan import Step
from .teams import loops_to_share, map_to_teams
from .threads import map_to_threads
from .tiles import map_to_tiles


def map_to_gpu(launch: Launch, architecture: int) -> tuple[list[Step], list[Nest]]:
    """Tiles where points share data, teams where a point has too much to do alone, and else a thread per point."""
    if not launch.body.shared:
        if kernel := map_to_tiles(launch, tensor_cores=architecture >= 80):
            return [kernel], []
        if shared := loops_to_share(launch):
            return [map_to_teams(launch, shared)], shared
    return [map_to_threads(launch)], []
