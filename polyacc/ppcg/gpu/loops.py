"""The ways in which the launches of a host loop can be made fewer."""

from ...abi.chip import Chip
from ..analysis.wavefronts import tile_wavefronts
from ..mapping.launch import HostLoop
from ..plan.nodes import If, Step
from ..scheduling.blocking import block
from ..scheduling.pivots import gather_rounds
from ..scheduling.scheduler import Schedule
from .one_block import in_one_block
from .time_tiles import as_time_tiles


def reschedule_loops(schedule: Schedule) -> Schedule:
    return tile_wavefronts(gather_rounds(block(schedule)))


def map_loop(loop: HostLoop, chip: Chip) -> list[Step]:
    settings = loop.schedule.config.everywhere
    tiling = as_time_tiles(loop, chip) if settings.time_tiles else None
    one_block = in_one_block(loop) if settings.one_block else None
    alone = loop.rescheduled(one_block[0]) if one_block else []
    steps = tiling.launches() if tiling else loop.as_scheduled()
    if not one_block:
        return steps
    return [If(one_block[1] & ~tiling.pays if tiling else one_block[1], tuple(alone), tuple(steps))]
