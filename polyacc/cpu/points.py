"""The mapping that suits any kernel: each task takes a box of its points."""

from __future__ import annotations

from collections.abc import Sequence

from ..ppcg.analysis.loop_bounds import Range
from ..ppcg.analysis.nesting import Nest
from ..ppcg.mapping.geometry import by_contiguity
from ..ppcg.mapping.launch import Launch
from ..ppcg.mapping.serial import Place
from ..ppcg.plan.nodes import Let, Step, rolled
from ..scop.expr import BYTES, index, minimum
from .accumulators import TaskReductions
from .loops import Free, Loops
from .processor import Processor
from .tasks import MOST_DOUBLINGS, Cuts, Limits, cost, place_private

_ORIGIN = index("x0")
_TRANSPOSED_COLUMNS, _REUSED_COLUMNS, _STREAMED_COLUMNS = 32, 256, 2048
_STACK_BYTES = 32 << 10


def map_points(launch: Launch, processor: Processor) -> tuple[list[Step], list[Nest]]:
    space, body, axes = launch.space, launch.body, by_contiguity(launch)
    loops, totals = Loops(launch, processor), TaskReductions(launch, processor)
    inside = bool(axes) and not any(space.private.values()) and loops.goes_inside(body.parts, axes[0].index.value)
    columns = _columns(launch, loops, axes, inside)
    place_private(space, *((axes[0].index - _ORIGIN, columns) if inside and columns else ()))

    box = [Limits(index(f"first{k}"), index(f"stop{k}")) for k in range(len(axes))]
    steps = _over(loops, launch, list(zip(axes, box, strict=True)), columns, inside, totals.place)

    cuts = Cuts(totals.doublings(cost(launch)))
    for axis, limits in zip(axes[::-1], box[::-1], strict=True):
        # Long rows are what prefetches well, so a loop that went inside the others is cut only once for each core.
        most = (processor.cores - 1).bit_length() if inside and axis is axes[0] else MOST_DOUBLINGS
        own = cuts.cut(axis, loops.units.get(axis.index.value, 1), min(most, MOST_DOUBLINGS))
        steps[:0] = [Let(limits.start, own.start), Let(limits.stop, own.stop)]

    summary = ["tiles shared among threads" if axes else "a single thread", *loops.remarks]
    return totals.kernels(summary, cuts.tasks, steps, {"cta_n": columns} if columns else {}), loops.shared_out


def _columns(launch: Launch, loops: Loops, axes: Sequence[Range], inside: bool) -> int | None:
    """Narrow tiles keep in cache what neighbouring rows share. Without such reuse, rows stay whole."""
    space, parts = launch.space, launch.body.parts
    if inside:
        nested = any(loops.patterns.long_loops(nest.parts) for nest in loops.patterns.long_loops(parts))
        columns = space.settings.cta_n or (_REUSED_COLUMNS if nested or len(axes) > 1 else _STREAMED_COLUMNS)
        scalars = sum(BYTES[space.type_of(name)] for name in space.private)
        return min(columns, 1 << max(_STACK_BYTES // max(scalars, 1), 4).bit_length() - 1)
    names = [axis.index.value for axis in axes]
    if axes and space.settings.tiles and loops.patterns.is_transposed(parts, names[0], names[1:]):
        return space.settings.cta_n or _TRANSPOSED_COLUMNS
    return None


def _over(
    loops: Loops, launch: Launch, box: Sequence[tuple[Range, Limits]], columns: int | None, inside: bool, place: Place
) -> list[Step]:
    """The loops over a task's points. Tiles of the first axis go outermost."""
    if not box:
        return loops.parts(launch.body.parts, place)
    (axis, limits), *outer = box
    tile = Limits(_ORIGIN, minimum(_ORIGIN + columns, limits.stop)) if columns else limits
    row = Free(axis.index.value, launch.body.parts, frozenset(() if inside else launch.space.private), tile)
    steps = loops.rows(row, outer, place)
    return [rolled(_ORIGIN, limits.start, limits.stop, steps, columns)] if columns else steps
