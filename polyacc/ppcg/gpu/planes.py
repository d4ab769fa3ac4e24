"""2.5D blocking: a run of points for each thread, across the planes of a stencil, with reuse in registers."""

from __future__ import annotations

from collections.abc import Sequence

from ...abi.chip import Chip
from ...scop.effects import Effect
from ...scop.expr import BYTES, Expr, ceil_div, const, index, maximum, minimum, power_of_two
from ..analysis.loop_bounds import Range
from ..mapping.geometry import FIRST_BLOCK, MOST_BLOCKS, by_contiguity, count_of, in_grids, log2_ceil, unflatten
from ..mapping.launch import Launch
from ..mapping.register_reuse import Queues, Stream, find_streams
from ..mapping.serial import Place, serial
from ..plan.nodes import BLOCK, THREAD, Let, Step, for_range, store, when
from ..plan.straight_line import straightened

_THREADS = 256
_ENOUGH_THREADS = 1024
"""For one multiprocessor. Runs are only as long as leaves that many."""
_LONGEST_RUN = 32
_QUEUE_BYTES = 288
_WIDE_QUEUE = 7
"""From a radius of 3 on, a block of 8 rows would load nearly as many again for their neighbours."""
_RUN, _COLUMN, _ROW, _START = map(index, ("t0", "t1", "t2", "t3"))


def map_to_planes(launch: Launch, chip: Chip) -> list[Step] | None:
    """None unless neighbouring points read the same cells, along an axis other than the contiguous one.

    each (i, j, k): f(A[i - 1, j, k], A[i + 1, j, k])   ->   each (run, j, k): for i in run: load A[i + 1, j, k]; f
    """
    space, axes = launch.space, by_contiguity(launch)
    if not space.settings.plane_streaming or len(axes) < 2 or not all(map(space.fits_stack, space.private)):
        return None
    effects = straightened(serial(launch.body.parts, Place(space, launch.inside(launch.body.axes))))
    if not effects:
        return None
    choices = {axis: _worth_queues(launch, effects, axis) for axis in axes[:0:-1]}
    along = max(choices, key=lambda axis: sum(map(_saved_loads, choices[axis])))
    if not choices[along]:
        return None
    return _launches(launch, chip, effects, [axis for axis in axes if axis is not along], along, choices[along])


def _saved_loads(stream: Stream) -> int:
    return len(set(stream.lags.values())) - 1


def _worth_queues(launch: Launch, effects: Sequence[Effect], axis: Range) -> list[Stream]:
    """The streams that save the most loads for their registers, as far as those last."""
    space, room, chosen = launch.space, _QUEUE_BYTES, []
    streams = (s for s in find_streams(space, effects, axis.index) if _saved_loads(s) and not s.stores)
    for stream in sorted(streams, key=lambda stream: -_saved_loads(stream) / stream.length):
        size = stream.length * max(BYTES[space.type_of(stream.head.array)], 4)
        if size <= room:
            chosen.append(stream)
            room -= size
    return chosen


def _launches(
    launch: Launch, chip: Chip, effects: Sequence[Effect], across: list[Range], along: Range, streams: list[Stream]
) -> list[Step]:
    space, (x, *others) = launch.space, across
    space.put_small_on_stack()
    wanted = count_of([*across, along]) // (_ENOUGH_THREADS * chip.multiprocessors)
    runs = ceil_div(along.extent, maximum(minimum(wanted, _LONGEST_RUN), 1))
    length = ceil_div(along.extent, runs)
    is_wide = others and max(stream.length for stream in streams) >= _WIDE_QUEUE
    threads = space.settings.threads or (2 * _THREADS if is_wide else _THREADS)
    # A block that is several rows deep finds the neighbours within a plane in its cache.
    width = power_of_two(log2_ceil(x.extent, 5 if others else min(threads.bit_length() - 1, 7)))
    height, rows = const(threads) // width, [*others, Range.up_to(_RUN, ceil_div(along.extent, length))]
    blocks = [Range.up_to(_COLUMN, ceil_div(x.extent, width)), Range.up_to(_ROW, ceil_div(count_of(rows), height))]
    row = _ROW * height + THREAD[1]
    run = [
        *unflatten(row, rows),
        Let(_START, along.start + _RUN * length),
        *_run(Queues(space, streams), effects, along.index, minimum(_START + length, along.stop)),
    ]
    steps = [
        *unflatten(FIRST_BLOCK + BLOCK[0], blocks),
        Let(x.index, x.start + _COLUMN * width + THREAD[0]),
        *when((x.index < x.stop) & (row < count_of(rows)), run),
    ]
    summary = f"a run of points for each thread, with the {'planes' if others else 'rows'} that they share in registers"
    grid = [minimum(count_of(blocks) - FIRST_BLOCK, MOST_BLOCKS[0])]
    kernel = space.kernel(launch.line, summary, steps, grid, threads, {"threads": threads}, (width, height))
    return [in_grids(count_of(blocks), kernel)]


def _run(queues: Queues, effects: Sequence[Effect], name: Expr, stop: Expr) -> list[Step]:
    heads: list[Step] = []
    for stream, memory in queues.memories.items():
        value = queues.var(stream)
        heads += [stream.fetch(name, stop, value), store(memory, 0, value)]
    return [
        *queues.fill(_START, stop),
        for_range(name, _START, stop, [*heads, *queues.redirect(effects), *queues.advance()]),
    ]
