"""A kernel of a schedule on a GPU's grid.

A bound loop strides over what its axis cannot cover. What is in no loop along an axis runs where that coordinate
is zero. Barriers separate all that follows one another in a block and has loops over threads inside, and every
thread reaches them: a loop with barriers runs over the values of all threads, and the checks are further in.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce

from ..ppcg.mapping.geometry import MOST_BLOCKS
from ..ppcg.plan.nodes import BLOCK, THREAD, Barrier, Kernel, Let, Loop, Step, Triple, unrolled, when
from ..scop.expr import ONE, TRUE, ZERO, Expr, all_of, ceil_div, const, index, maximum, minimum, product, select, total
from .caches import cached_box
from .spreading import Spread
from .tree import BLOCK_AXES, THREAD_AXES, For, Node, fixed_range, known_in, loops, most_values, points
from .vector_loads import in_vectors
from .writer import Place, View, Writer

_MOST_THREADS, _MOST_ALONG = 1024, (1024, 1024, 64)
_SPREAD_THREADS, _REDUCING_BLOCKS = 256, 1024
_MOST_UNROLLED_COPIES, _MOST_LANES = 32, 16
_NOWHERE = const(2**62)
_COORDINATES = dict(zip(BLOCK_AXES + THREAD_AXES, BLOCK + THREAD, strict=True))


def _has_threads(*nodes: Node) -> bool:
    return any(loop.mode in THREAD_AXES for loop in loops(*nodes))


class GpuWriter(Writer):
    def kernel(self, name: str, line: int) -> Kernel:
        root, place = self.nodes[0], Place(self.host, self.host)
        if isinstance(root, For) and root.mode == "parallel":
            spread = Spread(self, root, lambda loop: loop.mode == "parallel")
            most = _REDUCING_BLOCKS if self.checked.atomic & set(self.reductions(root)) else MOST_BLOCKS[0]
            count, most_threads = minimum(ceil_div(spread.count, _SPREAD_THREADS), most), _SPREAD_THREADS
            grid, block = (count, ONE, ONE), (const(_SPREAD_THREADS), ONE, ONE)
            steps = spread.steps(place, BLOCK[0] * _SPREAD_THREADS + THREAD[0], spread.count, count * _SPREAD_THREADS)
            summary = "as scheduled, with a thread for each point"
        else:
            grid, block, steps = self._grid, self._block, self.sequence(self.nodes, place)
            most_threads = threads.value if (threads := product(block)).op == "const" else _MOST_THREADS
            summary = "as scheduled" if self._bound else "as scheduled, in a single thread"
        return Kernel(name, line, summary, grid, block, most_threads, self.memories, tuple(steps))

    @cached_property
    def _bound(self) -> dict[str, list[For]]:
        found = {axis: [loop for loop in loops(*self.nodes) if loop.mode == axis] for axis in _COORDINATES}
        return {axis: bound for axis, bound in found.items() if bound}

    def _ends(self, bound: Sequence[For]) -> tuple[Expr, Expr]:
        """The start and the stop of all the values that some loops take in the launch."""
        ranges = [self.host.range(loop.variable, points(loop))[0] for loop in bound]
        if len(ranges) == 1:
            return select(ranges[0].guard, ranges[0].start, ZERO), select(ranges[0].guard, ranges[0].stop, ZERO)
        stop = reduce(maximum, (select(each.guard, each.stop, ZERO - _NOWHERE) for each in ranges))
        start = reduce(minimum, (select(each.guard, each.start, _NOWHERE) for each in ranges))
        return select(start < stop, start, ZERO), select(start < stop, stop, ZERO)

    @cached_property
    def _grid(self) -> Triple:
        ends = (self._ends(self._bound[axis]) if axis in self._bound else (ZERO, ONE) for axis in BLOCK_AXES)
        x, y, z = (
            minimum(maximum(stop - start, 1), most) for (start, stop), most in zip(ends, MOST_BLOCKS, strict=True)
        )
        return x, y, z

    @cached_property
    def _block(self) -> Triple:
        """The axes of fixed length get their threads first, and the others share what a block has left."""
        wanted = [reduce(maximum, map(self._length, self._bound.get(axis, ())), ONE) for axis in THREAD_AXES]
        left, sizes = const(_MOST_THREADS), {}
        for k in sorted(range(3), key=lambda k: wanted[k].op != "const"):
            sizes[k] = minimum(wanted[k], minimum(left, _MOST_ALONG[k]))
            left //= sizes[k]
        return sizes[0], sizes[1], sizes[2]

    def _length(self, loop: For) -> Expr:
        if length := most_values(points(loop), loop.variable, known_in(self.checked.paths[loop])):
            return const(length)
        start, stop = self._ends([loop])
        return stop - start

    def _shares(self, loop: For) -> bool:
        """Whether it has a cache for a whole block. Where no loop is bound, each thread has its own."""
        return bool(self._bound) and any(cache.memory == "shared" for cache in loop.caches)

    def _separates(self, loop: For) -> bool:
        """Whether barriers are needed between the parts of its body, or between its iterations."""
        return _has_threads(*loop.body) and (len(loop.body) > 1 or not loop.is_bound)

    def _synchronises(self, node: Node) -> bool:
        return any(self._shares(loop) or self._separates(loop) for loop in loops(node))

    def _idle(self, node: Node, place: Place, axes: Sequence[str]) -> tuple[Expr, Place]:
        """The condition under which a thread takes part in a node, as far as `axes` decide it."""
        unused = {*self._bound} & {*axes} - place.settled - {loop.mode for loop in loops(node)}
        first = all_of(_COORDINATES[axis].equals(0) for axis in sorted(unused))
        return first, replace(place, settled=place.settled | unused)

    def sequence(self, nodes: Sequence[Node], place: Place, loop: For | None = None) -> list[Step]:
        if not loop or not self._separates(loop):
            return super().sequence(nodes, place)
        steps: list[Step] = []
        for node, following in itertools.zip_longest(nodes, nodes[1:]):
            steps += self.node(node, place)
            steps += [Barrier()] * (_has_threads(node, following) if following else not loop.is_bound)
        return steps

    def node(self, node: Node, place: Place) -> list[Step]:
        first, place = self._idle(node, place, BLOCK_AXES if self._synchronises(node) else tuple(_COORDINATES))
        return when(first, super().node(node, place))

    def loop(self, loop: For, place: Place) -> list[Step]:
        if loop.is_bound:
            place = replace(place, settled=place.settled | {loop.mode})
            return self._over_blocks(loop, place) if loop.mode in BLOCK_AXES else self._over_threads(loop, place)
        if not self._synchronises(loop):
            return super().loop(loop, place)
        bounds, uniform = place.uniform.range(loop.variable, points(loop))
        values = fixed_range(loop, place.uniform.names) if loop.mode == "unroll" else None
        if values:
            uniform = self.knowing(
                place.uniform, bounds.index, bounds.index >= values.start, bounds.index < values.stop
            )
            bounds = replace(bounds, start=const(values.start), stop=const(values.stop))
        inside = replace(place, scanner=place.scanner.knowing(bounds.index, given=uniform.context), uniform=uniform)
        body = self.body(loop, inside)
        return bounds.loop(body, "unroll" if values else "rolled")

    def _over_blocks(self, loop: For, place: Place) -> list[Step]:
        """All the loops along an axis count from one origin, so that equal values mean the same block."""
        axis, name, bound = BLOCK_AXES.index(loop.mode), index(loop.variable), self._bound[loop.mode]
        start, stop = self._ends(bound)
        given = self.host.range(loop.variable, points(loop))[1].context if len(bound) == 1 else None
        inside = replace(
            place, scanner=place.scanner.knowing(name, given=given), uniform=place.uniform.knowing(name, given=given)
        )
        return [Loop(name, start + BLOCK[axis], stop, self.body(loop, inside), self._grid[axis], "rolled")]

    def _over_threads(self, loop: For, place: Place) -> list[Step]:
        axis, name = THREAD_AXES.index(loop.mode), index(loop.variable)
        thread, size, values = THREAD[axis], self._block[axis], fixed_range(loop, place.scanner.names)
        if values and size.op == "const" and len(values) <= size.value:
            inside = self.knowing(place.scanner, name, name >= values.start, name < values.start + size.value)
            return [Let(name, thread + values.start), *self.body(loop, place.at(inside))]
        if not self._synchronises(loop):
            bounds, inside = place.scanner.range(loop.variable, points(loop))
            body = self.body(loop, place.at(inside))
            return when(bounds.guard, [Loop(name, bounds.start + thread, bounds.stop, body, size, "rolled")])
        bounds, first = place.uniform.range(loop.variable, points(loop))[0], self.index()
        body = (Let(name, first + thread), *self.body(loop, place.at(place.scanner.knowing(name))))
        return when(bounds.guard, [Loop(first, bounds.start, bounds.stop, body, size, "rolled")])

    def caches(self, loop: For, place: Place) -> tuple[list[Step], list[Step], list[View]]:
        """All the threads fill a shared cache together, between barriers."""
        if not self._bound:
            return super().caches(loop, place)
        views: list[View] = []
        alone: tuple[list[Step], ...] = [], []
        together: tuple[list[Step], ...] = [], []
        for cache in loop.caches:
            box = cached_box(self.checked, loop, cache, is_shared := cache.memory == "shared")
            views.append(view := View(box, self.memory(box.type, box.size, is_shared), cache.writes))
            for inward, steps in zip((True, False), together if is_shared else alone, strict=True):
                steps += (self._copy_together if is_shared else self.copy_alone)(view, place, inward)
        first = self._idle(loop, place, THREAD_AXES)[0]
        fill, flush = ([Barrier(), *steps, Barrier()] if steps else [] for steps in together)
        if self._shares(loop) and not fill:
            fill = [Barrier()]
        return [*fill, *when(first, alone[0])], [*when(first, alone[1]), *flush], views

    def _copy_together(self, view: View, place: Place, inward: bool) -> list[Step]:
        """Neighbouring threads take neighbouring elements."""
        shape, threads, turn, flat = view.box.shape, product(self._block), self.index(), self.index()
        thread = total(THREAD[k] * product(self._block[:k]) for k in range(3) if self._block[k] is not ONE)
        offsets = [flat // math.prod(shape[k + 1 :]) % length for k, length in enumerate(shape)]
        if not (steps := self.copy_one(view, offsets, place.uniform, place.views, inward)):
            return []
        if threads.op != "const" or view.box.size > _MOST_UNROLLED_COPIES * threads.value:
            return [Loop(flat, thread, const(view.box.size), tuple(steps), threads)]
        steps = when(flat < view.box.size if view.box.size % threads.value else TRUE, steps)
        return [unrolled(turn, -(-view.box.size // threads.value), [Let(flat, turn * threads + thread), *steps])]

    def vectorised(self, loop: For, place: Place) -> list[Step]:
        """Unrolled, with the loads of neighbouring elements as vectors where their address allows."""
        name, values = index(loop.variable), fixed_range(loop, place.scanner.names)
        if values and len(values) <= _MOST_LANES:

            def build(at: Place) -> list[Step]:
                body = self.body(loop, at.at(self.knowing(at.scanner, name, name >= values.start, name < values.stop)))
                return in_vectors(self, loop, const(values.start), len(values), body)

            return self.versioned(loop, place, build)
        (bounds, inside), first, lanes = place.scanner.range(loop.variable, points(loop)), self.index(), 4
        body, end = self.body(loop, place.at(inside)), bounds.start + bounds.extent // lanes * lanes
        whole = Loop(first, bounds.start, end, tuple(in_vectors(self, loop, first, lanes, body)), const(lanes))
        return when(bounds.guard, [whole, Loop(name, maximum(end, bounds.start), bounds.stop, body, hint="rolled")])
