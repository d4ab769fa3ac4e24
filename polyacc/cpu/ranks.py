"""Stable ranks on the host. Each task counts the keys of its chunk, and then runs the chunk with cursors of its own."""

from __future__ import annotations

from ..ppcg.mapping.geometry import count_of
from ..ppcg.mapping.launch import Launch
from ..ppcg.mapping.ranks import Cursors
from ..ppcg.mapping.scans import in_order, over_points
from ..ppcg.mapping.serial import Place
from ..ppcg.plan.nodes import If, Kernel, Step, for_range, load, store, when
from ..ppcg.scheduling.idioms.ranks import Ranking
from ..scop.expr import FALSE, ONE, TRUE, ZERO, Expr, const, make, minimum, product, select
from ..scop.floats import volume
from .tasks import MOST_DOUBLINGS, MOST_TASKS, TASK, Cuts, cost, doublings, log2, make_kernel, place_private

MOVES_FOR_A_COUNT = 6
"""At least. One thread goes through all the counts."""
_PADDING = 16
"""Counts between the rows of two tasks, so that they share no cache line."""


def map_ranking(launch: Launch, ranking: Ranking) -> list[Step]:
    if not launch.axes or not ranking.is_plain or launch.body.shared:
        return [_in_one_task(launch)]
    chunks = _Chunks(launch, ranking)
    return [If(chunks.tasks.equals(1), (_in_one_task(launch.alternative()),), tuple(chunks.kernels()))]


def _in_one_task(launch: Launch) -> Kernel:
    place_private(launch.space)
    return make_kernel(launch, ["a single thread, in the order of the source"], ONE, in_order(launch), {})


class _Chunks:
    def __init__(self, launch: Launch, ranking: Ranking) -> None:
        self._launch, self._ranking, self._axis = launch, ranking, next(iter(launch.axes.values()))
        moves_for_a_row = (ranking.keys + 1) * MOVES_FOR_A_COUNT
        rows = count_of(launch.axes.values()) // moves_for_a_row
        most_tasks = minimum(product(launch.largest_extents) // moves_for_a_row, MOST_TASKS)
        cuts = Cuts(minimum(doublings(cost(launch)), log2(volume([rows]), MOST_DOUBLINGS)))
        self._chunk, self.tasks, self._row = cuts.cut(self._axis), cuts.tasks, ranking.keys + _PADDING
        self._counts = launch.space.lasting("i64", select(most_tasks > 1, most_tasks * self._row, 0))
        """For each task and key, first the number of moves and then the cursor."""
        self._used = launch.space.lasting("i1", select(most_tasks > 1, ranking.keys, 0))
        self._is_tangled = launch.space.lasting("i1", ONE)
        """Whether the ranges of the cursors do not follow one another, so that one task has to do all."""

    def kernels(self) -> list[Kernel]:
        return [self._counting(self._helper()), self._summing(self._helper()), self._running()]

    def _helper(self) -> Cursors:
        launch = self._launch.alternative()
        launch.space.leave_out(launch.space.private)
        return Cursors(launch, self._ranking)

    def _over_chunk(self, cursors: Cursors, step: int, runs_body: bool) -> Step:
        """Add `step` to the task's own count for each move."""
        launch, old = cursors.launch, cursors.space.var("i64")

        def at_point(place: Place) -> list[Step]:
            def with_key(key: Expr) -> list[Step]:
                cell = TASK * self._row + key
                body = cursors.iteration([make("trunc", cursors.type, old)], place, by_ranges=True) if runs_body else []
                return [load(self._counts, cell, old), store(self._counts, cell, old + step), *body]

            return cursors.with_key(0, place, with_key)

        body = over_points(launch, at_point, Place(launch.space, launch.inside([self._axis.index.value])))
        return for_range(self._axis.index, self._chunk.start, self._chunk.stop, body)

    def _counting(self, cursors: Cursors) -> Kernel:
        key = cursors.space.index()
        clearing = for_range(key, 0, self._ranking.keys, [store(self._counts, TASK * self._row + key, ZERO)])
        steps = [clearing, self._over_chunk(cursors, 1, runs_body=False)]
        return make_kernel(cursors.launch, ["the keys of each chunk, counted"], self.tasks, steps, {})

    def _summing(self, cursors: Cursors) -> Kernel:
        """It leaves the cursors as they are. The row of the last task ends up with their final values."""
        space, step = cursors.space, self._ranking.step
        key, task, running, reach = space.index(), space.index(), space.stack("i64"), space.stack("i64")
        count, before, moves, end, origin = *(space.var("i64") for _ in range(4)), space.var(cursors.type)
        cell, first = task * self._row + key, make("sext", "i64", origin)
        adding = [load(self._counts, cell, count), load(running, 0, before)]
        start = first + (moves - 1) * min(step, 0)
        dealing: list[Step] = [*cursors.fetch(key, origin), store(running, 0, first), load(reach, 0, end)]
        dealing += [store(self._is_tangled, 0, TRUE, start < end)] if self._ranking.targets else []
        dealing += [store(reach, 0, start + (moves - 1) * abs(step) + 1)]
        dealing += [
            for_range(
                task,
                0,
                self.tasks,
                [*adding, store(running, 0, before + count * step), store(self._counts, cell, before)],
            )
        ]
        summing = for_range(task, 0, self.tasks, [*adding, store(running, 0, before + count)])
        each_key = [
            store(running, 0, ZERO),
            summing,
            load(running, 0, moves),
            store(self._used, key, moves > 0),
            *when(moves > 0, dealing),
        ]
        steps: list[Step] = [
            store(self._is_tangled, 0, FALSE),
            store(reach, 0, const(-(2**63))),
            for_range(key, 0, self._ranking.keys, each_key),
        ]
        return make_kernel(cursors.launch, ["the counts of the chunks, summed"], ONE, steps, {})

    def _running(self) -> Kernel:
        launch, cursors = self._launch, Cursors(self._launch, self._ranking)
        space, key = launch.space, launch.space.index()
        place_private(space)
        is_tangled, is_used, last = space.var("i1"), space.var("i1"), space.var("i64")
        putting = [
            load(self._counts, TASK * self._row + key, last),
            *cursors.put(key, make("trunc", cursors.type, last)),
        ]
        finishing = for_range(key, 0, self._ranking.keys, [load(self._used, key, is_used), *when(is_used, putting)])
        shared = (
            self._over_chunk(cursors, self._ranking.step, runs_body=True),
            *when(TASK.equals(self.tasks - 1), [finishing]),
        )
        alone = when(TASK.equals(0), in_order(launch))
        steps: list[Step] = [load(self._is_tangled, 0, is_tangled), If(is_tangled, tuple(alone), shared)]
        return make_kernel(launch, ["stable ranks, a chunk for each task"], self.tasks, steps, {})
