"""Scans and filters by reduce-then-scan, with a chunk of the outermost loop for each task."""

from __future__ import annotations

from ..ppcg.mapping.accumulators import Accumulator, cleared
from ..ppcg.mapping.launch import Launch
from ..ppcg.mapping.scans import Pass, Summaries, in_order, over_points
from ..ppcg.mapping.serial import Place
from ..ppcg.plan.nodes import If, Let, Step, for_range, load, rolled, store, unrolled, when
from ..ppcg.scheduling.idioms.running_values import Running
from ..ppcg.scheduling.idioms.scans import Scan, commutes
from ..scop.expr import ONE, ZERO, Expr, const, maximum
from .accumulators import TaskReductions
from .loops import Loops
from .processor import Processor
from .tasks import MOST_TASKS, TASK, Cuts, Limits, cost, make_kernel

_GROUP = 4
"""So many steps are composed apart from the chunk's function, so that they need not wait for it."""


def map_scan(launch: Launch, scan: Scan, processor: Processor) -> list[Step]:
    """A loop that is short or unstable runs as it is, in one task."""
    if not launch.axes:
        return [_in_one_task(launch)]
    *passes, last = (Pass(launch.alternative(), scan, level) for level in range(len(scan.levels) + 1))
    totals = TaskReductions(last.launch, processor)
    cuts = Cuts(totals.doublings(cost(launch)))
    chunks = _Chunks(cuts.cut(last.axes[0]), cuts.tasks, processor)
    kernels: list[Step] = [*map(chunks.summarising, passes), *chunks.running(last, totals)]
    return [If(scan.amplifies | cuts.tasks.equals(1), (_in_one_task(launch),), tuple(kernels))]


def _in_one_task(launch: Launch) -> Step:
    return make_kernel(
        launch, ["a single thread, where a scan is short or a factor is above 1"], ONE, in_order(launch), {}
    )


class _Chunks:
    def __init__(self, limits: Limits, tasks: Expr, processor: Processor) -> None:
        self._limits, self._tasks, self._processor = limits, tasks, processor
        self._summaries: dict[Running, Summaries] = {}

    def _starting(self, own: Pass) -> tuple[list[Step], dict[Running, tuple[Expr, Expr]]]:
        """Set the running values. Also returns them before and after the chunk."""
        space, steps, ends = own.space, list[Step](), {}
        space.put_small_on_stack()
        for running in own.known:
            summaries, function, chunk = self._summaries[running], own.accumulator(running), space.index()
            initial, last, after = (
                space.var(own.type_of(running)),
                space.var(own.type_of(running)),
                space.stack(own.type_of(running)),
            )
            steps += [*function.clear(), rolled(chunk, 0, TASK, function.absorb(summaries.functions, chunk))]
            steps += [load(summaries.initial, 0, initial), *function.apply(initial, own.values[running], 0)]
            steps += [
                *function.absorb(summaries.functions, TASK),
                *function.apply(initial, after, 0),
                load(after, 0, last),
            ]
            fetch, first = own.value(running)
            steps.append(fetch)
            ends[running] = first, last
        return steps, ends

    def _inside(self, own: Pass, place: Place) -> Place:
        return place.at(own.launch.inside([own.axes[0].index.value]))

    def summarising(self, own: Pass) -> Step:
        space, limits, name = own.space, self._limits, own.axes[0].index
        functions = {running: own.accumulator(running) for running in own.wanted}
        steps = [*self._starting(own)[0], *cleared(functions.values())]
        place = self._inside(own, Place(space, own.launch.scanner))
        if own.skips_to_the_end:
            limits = Limits(maximum(limits.start, limits.stop - 1), limits.stop)
        if len(own.axes) == 1:
            steps += self._innermost(own, functions, name, limits, place)
        else:
            steps.append(for_range(name, limits.start, limits.stop, self._rows(own, functions, place)))
        for running, function in functions.items():
            fetch, initial = own.initial(running)
            summaries = Summaries(space.lasting(initial.type, ONE), function.global_memories(const(MOST_TASKS)))
            steps += [
                *function.save(summaries.functions, TASK),
                *when(TASK.equals(0), [fetch, store(summaries.initial, 0, initial)]),
            ]
            self._summaries[running] = summaries
        return make_kernel(own.launch, ["the chunks of a scan, summarised"], self._tasks, steps, {})

    def _rows(self, own: Pass, functions: dict[Running, Accumulator], place: Place) -> list[Step]:
        name = next(axis for axis in own.launch.axes if axis not in place.scanner.names)
        bounds, inside = place.scanner.range(name, own.launch.points)
        if bounds.index is not own.axes[-1].index:
            return bounds.loop(self._rows(own, functions, place.at(inside)))
        return when(
            bounds.guard,
            self._innermost(own, functions, bounds.index, Limits(bounds.start, bounds.stop), place.at(inside)),
        )

    def _innermost(
        self, own: Pass, functions: dict[Running, Accumulator], name: Expr, limits: Limits, place: Place
    ) -> list[Step]:
        """In vectors if the order is free, and else in groups."""
        space, parts, loops = own.space, own.launch.body.parts, Loops(own.launch, self._processor)
        earlier = set(space.memories)
        body = own.summarising(functions, place)
        if commutes(own.wanted) and not own.known and not space.private:
            width = 2 * loops.patterns.lanes(parts)
            if vectors := loops.in_lanes(
                name, limits, width, body, space.memories.keys() - earlier, list(functions.values())
            ):
                return vectors
        groups = {running: own.accumulator(running) for running in functions}
        first, item, end = space.index(), space.index(), limits.whole(_GROUP)
        grouped = [
            *cleared(groups.values()),
            unrolled(item, _GROUP, [Let(name, first + item), *own.summarising(groups, place)]),
        ]
        grouped += (step for running, group in groups.items() for step in functions[running].absorb(group.cells, ZERO))
        return [rolled(first, limits.start, end, grouped, _GROUP), rolled(name, end, limits.stop, body)]

    def running(self, own: Pass, totals: TaskReductions) -> list[Step]:
        steps, ends = self._starting(own)
        body = over_points(own.launch, lambda place: own.running(place, ends), self._inside(own, totals.place))
        steps += own.unless_idle(ends, [for_range(own.axes[0].index, self._limits.start, self._limits.stop, body)])
        steps += own.range_checks(ends)
        steps += when(TASK.equals(self._tasks - 1), own.store_finals(self._summaries))
        return totals.kernels(["a scan, a chunk for each task"], self._tasks, steps, {})
