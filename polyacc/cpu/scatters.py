"""A scatter by the owner-computes rule: a task has some of the cells, and runs the iterations that go there, in order.

    for i: body   ->   each task: for each strip: list the i whose key is the task's; for those: body

The list is made without a branch, which would be mispredicted half of the time. No task waits for another, and each
cache holds only its own share of the cells.
"""

from __future__ import annotations

from dataclasses import replace

from ..ppcg.mapping.launch import Launch
from ..ppcg.mapping.scans import in_order, over_points
from ..ppcg.mapping.serial import Place, serial
from ..ppcg.plan.nodes import If, Kernel, Let, Step, load, rolled, store, when
from ..ppcg.scheduling.idioms.keys import Key
from ..ppcg.scheduling.idioms.scatters import Scatter
from ..scop.affine import loop_index
from ..scop.effects import rewrite
from ..scop.expr import ONE, ZERO, Expr, Substitution, as_number, make, maximum, minimum, select
from ..scop.floats import volume
from .accumulators import TaskReductions
from .processor import Processor
from .tasks import TASK, Cuts, cost, log2, make_kernel, place_private

_STRIP = 512
_MOST_DOUBLINGS = 3
"""Each task reads all the keys, so more than eight gain nothing."""
_PIECES = 8
"""The binary logarithm of the number of runs of cells. The tasks have them in turn, in case the keys are uneven."""


def map_scatter(launch: Launch, scatter: Scatter, processor: Processor) -> list[Step]:
    place_private(launch.space)
    alone = make_kernel(launch, ["a single thread, in the order of the source"], ONE, in_order(launch), {})
    if not (key := scatter.key) or len(launch.axes) < scatter.rank:
        return [alone]
    launch = launch.alternative()
    place_private(launch.space)
    totals, (axis, *_) = TaskReductions(launch, processor), launch.axes.values()
    most = minimum(totals.doublings(cost(launch)), min(processor.cores.bit_length() - 1, _MOST_DOUBLINGS))
    cuts = Cuts(select(key.pays, most, 0))
    part, inside = cuts.cut(axis), Place(launch.space, launch.inside([axis.index.value]))
    plain = rolled(
        axis.index, part.start, part.stop, over_points(launch, lambda at: serial(launch.body.parts, at), inside)
    )
    steps = _own_iterations(launch, key, cuts.tasks, totals.place, key.depth - scatter.depth)
    shared, *others = totals.kernels(["the cells shared among threads, where they are many"], cuts.tasks, steps, {})
    assert isinstance(shared, Kernel)
    shared = replace(shared, plain_body=launch.space.finish([plain]))
    return [
        If(cuts.tasks > 1, (shared, *others), (replace(alone, summary=f"{alone.summary}, where the cells are few"),))
    ]


def _own_iterations(launch: Launch, key: Key, tasks: Expr, place: Place, loops: int) -> list[Step]:
    """The innermost of so many `loops` is the one that is listed."""
    space, name = launch.space, next(axis for axis in launch.axes if axis not in place.scanner.names)
    bounds, inside = place.scanner.range(name, launch.points)
    if loops > 1:
        return bounds.loop(_own_iterations(launch, key, tasks, place.at(inside), loops - 1))
    member = next(each for each in launch.members if each.statement is key.statement)
    moved = Substitution({loop_index(depth): value for depth, value in enumerate(member.indices)})
    listed, count, owner = space.stack("i64", _STRIP), space.stack("i64"), space.stack("i64")
    length, total, task, point = (space.var("i64") for _ in range(4))
    first, item = space.index(), space.index()
    piece = make("lshr", "i64", moved(key.value), maximum(log2(volume([key.extent]), 62) - _PIECES, 0))
    finding = [*rewrite(key.loads, moved), store(owner, 0, piece & (tasks - 1))]
    listing: list[Step] = [
        store(owner, 0, ZERO),
        *when(inside.guard([member.points])[0], finding),
        load(owner, 0, task),
    ]
    listing += [
        load(count, 0, length),
        store(listed, length, bounds.index),
        store(count, 0, length + as_number(task.equals(TASK))),
    ]
    body = over_points(launch, lambda at: serial(launch.body.parts, at), place.at(inside))
    strip: list[Step] = [
        store(count, 0, ZERO),
        rolled(bounds.index, first, minimum(first + _STRIP, bounds.stop), listing),
        load(count, 0, total),
        rolled(item, 0, total, [load(listed, item, point), Let(bounds.index, point), *body]),
    ]
    return when(bounds.guard, [rolled(first, bounds.start, bounds.stop, strip, _STRIP)])
