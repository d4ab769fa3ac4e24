"""The ways in which the launches of a host loop can be made fewer."""

from ..blocking import block
from ..chip import Chip
from ..launch import HostLoop
from ..plan import If, Step
from ..scheduler import Schedule
from ..wavefronts import tile_wavefronts
from .one_block import in_one_block
from .time_tiles import in_time_tiles


def reschedule_loops(schedule: Schedule) -> Schedule:
    return tile_wavefronts(block(schedule))


def map_loop(loop: HostLoop, chip: Chip) -> list[Step]:
    settings = loop.schedule.config.everywhere
    if settings.one_block and (found := in_one_block(loop)):
        return [If(found[1], tuple(loop.rescheduled(found[0])), tuple(loop.as_scheduled()))]
    return (settings.time_tiles and in_time_tiles(loop)) or loop.as_scheduled()
