"""The mapping that suits any kernel: each task takes a box of its points."""

from __future__ import annotations

from collections.abc import Sequence

from ..ppcg.accumulators import Accumulator
from ..ppcg.geometry import by_contiguity
from ..ppcg.launch import Launch
from ..ppcg.nesting import Nest
from ..ppcg.plan import Kernel, Loop, Memory, Step
from ..ppcg.scan import Range
from ..ppcg.serial import Place
from ..scop.expr import BYTES, ONE, ZERO, Expr, const, index, minimum
from .loops import Free, Loops
from .processor import Processor
from .tasks import MOST_DOUBLINGS, MOST_TASKS, TASK, Cuts, Limits, cost, doublings, make_kernel, place_private

_ORIGIN = index("x0")
_TRANSPOSED_COLUMNS, _REUSED_COLUMNS, _STREAMED_COLUMNS = 32, 256, 2048
_STACK_BYTES = 32 << 10


def map_points(launch: Launch, processor: Processor) -> tuple[list[Step], list[Nest]]:
    space, body, axes = launch.space, launch.body, by_contiguity(launch)
    loops = Loops(launch, processor)
    inside = bool(axes) and not any(space.private.values()) and loops.goes_inside(body.parts, axes[0].index.value)
    columns = _columns(launch, loops, axes, inside)
    place_private(space, *((axes[0].index - _ORIGIN, columns) if inside and columns else ()))

    cuts = Cuts(doublings(cost(launch)))
    limits = [cuts.cut(axis) for axis in axes[:0:-1]][::-1]
    if axes:
        limits.insert(0, cuts.cut(axes[0], *_grain(loops, launch, processor, inside)))

    outermost = Place(space, launch.scanner, reassociate=not launch.exact)
    accumulators, place = outermost.accumulating(body.parts, body.shared)
    if not axes:
        steps = loops.parts(body.parts, place)
    else:
        tile = Limits(_ORIGIN, minimum(_ORIGIN + columns, limits[0].stop)) if columns else limits[0]
        row = Free(axes[0].index.value, body.parts, frozenset(() if inside else space.private), tile)
        steps = loops.rows(row, list(zip(axes[1:], limits[1:], strict=True)), place)
        if columns:
            steps = [Loop(_ORIGIN, limits[0].start, limits[0].stop, tuple(steps), const(columns), "rolled")]

    partials = {
        a: a.memories(lambda _, type: space.lasting(Memory("global", type, const(MOST_TASKS)))) for a in accumulators
    }
    steps = [step for accumulator in accumulators for step in accumulator.clear()] + steps
    steps += [step for accumulator, memories in partials.items() for step in accumulator.save(memories, TASK)]
    summary = ", ".join(["tiles shared among threads" if axes else "a single thread", *loops.remarks])
    kernel = make_kernel(launch, summary, cuts.tasks, steps, cuts.tasks > 1, {"cta_n": columns} if columns else {})
    return [kernel, *_finish(launch, partials, cuts.tasks)], loops.shared_out


def _columns(launch: Launch, loops: Loops, axes: Sequence[Range], inside: bool) -> int | None:
    """Narrow tiles keep in cache what neighbouring rows share. Without such reuse, rows stay whole."""
    space, parts = launch.space, launch.body.parts
    inner = loops.patterns.long_loops(parts)
    if inside:
        reused = len(axes) > 1 or any(loops.patterns.long_loops(nest.parts) for nest in inner)
        columns = space.settings.cta_n or (_REUSED_COLUMNS if reused else _STREAMED_COLUMNS)
        scalars = sum(BYTES[space.scop.arrays[name].type] for name in space.private)
        return min(columns, 1 << max(_STACK_BYTES // max(scalars, 1), 4).bit_length() - 1)
    if len(axes) > 1 and space.settings.tiles and loops.patterns.is_transposed(parts, axes[0].index.value):
        return space.settings.cta_n or _TRANSPOSED_COLUMNS
    return None


def _grain(loops: Loops, launch: Launch, processor: Processor, inside: bool) -> tuple[int, int]:
    """The unit in which the first axis is cut, and how often it may be halved. Long rows are what prefetches well."""
    if inside:
        return 32, min((processor.cores - 1).bit_length(), MOST_DOUBLINGS)
    return 8 if loops.patterns.long_loops(launch.body.parts) else 16, MOST_DOUBLINGS


def _finish(launch: Launch, partials: dict[Accumulator, list[str]], tasks: Expr) -> list[Step]:
    """Combine the tasks' results in order, so that the number of threads does not change them."""
    if not partials:
        return []
    space, task = launch.space, launch.space.index()
    steps: list[Step] = []
    for accumulator, memories in partials.items():
        combining = Loop(task, ZERO, tasks, tuple(accumulator.absorb(memories, task)), hint="rolled")
        steps += [*accumulator.clear(), combining, *accumulator.commit()]
    single = (ONE, ONE, ONE)
    return [Kernel(f"{space.name}.finish", launch.line, "", single, single, 1, space.memories, space.finish(steps))]
