"""Map a kernel onto tasks for the host's threads, with the contiguous loop innermost for the vectoriser."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from ..ppcg.accumulators import Accumulator
from ..ppcg.blocking import block
from ..ppcg.geometry import by_contiguity, count_of, unflatten
from ..ppcg.launch import HostLoop, Launch, Site
from ..ppcg.nesting import Instance, Nest, Part, instances, nests_in, points_of
from ..ppcg.plan import BLOCK, Kernel, Let, Loop, Memory, Step, when
from ..ppcg.scan import Range
from ..ppcg.schedule import Parallel
from ..ppcg.scheduler import Schedule
from ..ppcg.serial import Place, serial
from ..ppcg.strides import FAR, contiguity, stride
from ..scop.effects import accesses
from ..scop.expr import ONE, ZERO, Expr, ceil_div, const, index, make, maximum, minimum, select, volume

MOST_TASKS = 64
_WORTH_THREADS = 100_000
"""Statement instances in a launch. Below this, waking the other threads costs more than it saves."""
_ORIGIN = index("x0")


class CpuMapper:
    def refine(self, schedule: Schedule) -> Schedule:
        return block(schedule)

    def kernel(self, launch: Launch) -> tuple[list[Step], list[Nest]]:
        return _map_to_tasks(launch)

    def sequence(self, nodes: Sequence[Parallel], site: Site) -> list[Step]:
        return [step for node in nodes for step in site.steps(node)]

    def loop(self, loop: HostLoop) -> list[Step]:
        return loop.as_scheduled()


def _map_to_tasks(launch: Launch) -> tuple[list[Step], list[Nest]]:
    space, body, axes = launch.space, launch.body, by_contiguity(launch)
    sunk = _should_sink(launch, axes)
    width, height = _tile(launch, axes, sunk)
    tiles = [ceil_div(axis.extent, size) for axis, size in zip(axes, (width, height), strict=False)]
    count = count_of(axes[2:])
    for number in tiles:
        count *= number
    tasks = minimum(count, MOST_TASKS)
    for name in space.private:
        if not space.fits_stack(name):
            space.put_in_slabs(name, BLOCK[0], tasks, const(MOST_TASKS), interleave=False)
        else:
            space.put_on_stack(name, *((axes[0].index - _ORIGIN, width.value) if sunk else ()))

    outermost = Place(space, launch.scanner, reassociate=not launch.exact)
    accumulators, place = outermost.accumulating(body.parts, body.shared)
    steps = _tile_steps(launch, place, axes, (width, height), tiles, sunk) if axes else serial(body.parts, place)
    if axes:
        share = ceil_div(count, tasks)
        steps = [
            Loop(index("x1"), BLOCK[0] * share, minimum((BLOCK[0] + 1) * share, count), tuple(steps), hint="rolled")
        ]
    partials = {
        a: a.memories(lambda _, type: space.lasting(Memory("global", type, const(MOST_TASKS)))) for a in accumulators
    }
    steps = [step for accumulator in accumulators for step in accumulator.clear()] + steps
    steps += [step for accumulator, memories in partials.items() for step in accumulator.save(memories, BLOCK[0])]

    spans = [select(span.guard, span.extent, ZERO) for span in map(launch.span, _deepest(body.parts))]
    worth = make("fogt", "i1", volume([count_of(axes), *spans]), const(_WORTH_THREADS, "double"))
    summary = "tiles shared among threads" if axes else "a single thread"
    kernel = Kernel(
        space.name,
        launch.line,
        summary,
        (tasks, ONE, ONE),
        (ONE, ONE, ONE),
        1,
        space.memories,
        space.finish(steps),
        worth,
    )
    vectorised = [
        nest
        for nest in nests_in(body.parts)
        if nest.kind != "sequential" and not sunk and not any(nests_in(nest.parts))
    ]
    return [kernel, *_finish(launch, partials, tasks)], vectorised


def _deepest(parts: Sequence[Part]) -> list[Nest]:
    return max(([part, *_deepest(part.parts)] for part in parts if isinstance(part, Nest)), key=len, default=[])


def _should_sink(launch: Launch, axes: Sequence[Range]) -> bool:
    """Whether to run the first axis inside the point's own loops, where it makes better vectors than they do."""
    loops, arrays = _deepest(launch.body.parts), launch.space.scop.arrays
    if not axes or not loops or any(launch.space.private.values()):
        return False
    along_axis = contiguity(instances(loops[-1:]), axes[0].index.value, arrays)
    along_loop = contiguity(instances(loops[-1:]), loops[-1].name, arrays)
    return along_axis > 0 and (along_axis >= along_loop or loops[-1].kind == "sequential")


def _tile(launch: Launch, axes: Sequence[Range], sunk: bool) -> tuple[Expr, Expr]:
    """Narrow tiles keep in cache what neighbouring rows share. Without such reuse, rows are cut only to make tasks."""
    arrays = launch.space.scop.arrays
    if sunk:
        return const(256), const(8)
    if not axes:
        return ONE, ONE
    name = axes[0].index.value
    strided = any(
        stride(a, name, arrays) == FAR and arrays[a.array].extents for m in launch.members for a in accesses(m.body)
    )
    if len(axes) > 1 and (strided or any(nests_in(launch.body.parts))):
        return const(16 if any(nests_in(launch.body.parts)) else 32), const(32)
    pieces = ceil_div(const(MOST_TASKS), count_of(axes[1:]))
    return maximum(ceil_div(axes[0].extent, pieces), 1 if any(nests_in(launch.body.parts)) else 256), ONE


def _tile_steps(
    launch: Launch, place: Place, axes: Sequence[Range], size: Sequence[Expr], tiles: Sequence[Expr], sunk: bool
) -> list[Step]:
    """The code for tile number `x1`. Consecutive tiles share the same part of the first axis."""
    x, tile = axes[0], index("x1")
    scanner = launch.inside([axis.index.value for axis in axes[1:]])
    inner = _Inner(x, size[0], bool(launch.body.shared) and not launch.exact)
    parts = launch.body.parts
    steps = inner.sunk(parts, place.at(scanner)) if sunk else inner.loop(parts, place.at(scanner))
    if len(axes) == 1:
        return [Let(_ORIGIN, x.start + tile * size[0]), *steps]
    y, rest = axes[1], tile // tiles[1]
    first = y.start + tile % tiles[1] * size[1]
    rows = Loop(y.index, first, minimum(first + size[1], y.stop), tuple(steps), hint="rolled")
    return [Let(_ORIGIN, x.start + rest % tiles[0] * size[0]), *unflatten(rest // tiles[0], axes[2:]), rows]


class _Inner:
    """The loop over one tile of the first axis."""

    def __init__(self, axis: Range, width: Expr, regroup: bool) -> None:
        self._name, self._width, self._regroup = axis.index.value, width, regroup

    def loop(self, parts: Sequence[Part], place: Place) -> list[Step]:
        bounds, inside = place.scanner.range(self._name, points_of(parts))
        start, stop = maximum(bounds.start, _ORIGIN), minimum(bounds.stop, _ORIGIN + self._width)
        body = tuple(serial(parts, place.at(inside)))
        return when(bounds.guard, [Loop(bounds.index, start, stop, body, hint="reassociate" if self._regroup else "")])

    def sunk(self, parts: Sequence[Part], place: Place) -> list[Step]:
        """Points are independent, so their loops can be run in step with this one innermost."""
        steps: list[Step] = []
        for is_statement, group in groupby(parts, lambda part: isinstance(part, Instance)):
            if is_statement:
                steps += self.loop(list(group), place)
                continue
            for nest in group:
                assert isinstance(nest, Nest)
                bounds, inside = place.scanner.range(nest.name, points_of([nest]))
                body = tuple(self.sunk(nest.parts, place.at(inside)))
                steps += when(bounds.guard, [Loop(bounds.index, bounds.start, bounds.stop, body)])
        return steps


def _finish(launch: Launch, partials: dict[Accumulator, list[str]], tasks: Expr) -> list[Step]:
    """Combine the tasks' results in order, so that the number of threads does not change them."""
    if not partials:
        return []
    space, task = launch.space, launch.space.index()
    steps: list[Step] = []
    for accumulator, memories in partials.items():
        steps += [
            *accumulator.clear(),
            Loop(task, ZERO, tasks, tuple(accumulator.absorb(memories, task))),
            *accumulator.commit(),
        ]
    single = (ONE, ONE, ONE)
    return [Kernel(f"{space.name}.finish", launch.line, "", single, single, 1, space.memories, space.finish(steps))]
