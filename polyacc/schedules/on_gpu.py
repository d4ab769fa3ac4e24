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

from ..ppcg.mapping.geometry import MOST_BLOCKS, flattened
from ..ppcg.plan.nodes import BLOCK, THREAD, Barrier, Kernel, Let, Step, for_range, rolled, unrolled, when
from ..scop.expr import ONE, TRUE, ZERO, Expr, all_of, ceil_div, const, index, maximum, minimum, product, select
from .tree import BLOCK_AXES, THREAD_AXES, Cache, For, Node, fixed_range, known_in, loops, most_values, points
from .vector_loads import in_vectors
from .writer import Place, Spread, View, Writer

_MOST_THREADS, _MOST_ALONG = 1024, (1024, 1024, 64)
_SPREAD_THREADS, _REDUCING_BLOCKS = 256, 1024
_MOST_UNROLLED_COPIES, _MOST_LANES = 32, 16
_NOWHERE = const(2**62)
_COORDINATES = dict(zip(BLOCK_AXES + THREAD_AXES, BLOCK + THREAD, strict=True))


def _has_threads(*nodes: Node) -> bool:
    return any(loop.mode in THREAD_AXES for loop in loops(*nodes))


class GpuWriter(Writer):
    def kernel(self, line: int) -> Kernel:
        root, place = self.nodes[0], Place(self.host, self.host)
        if isinstance(root, For) and root.mode == "parallel":
            spread = Spread(self, root, lambda loop: loop.mode == "parallel")
            most = _REDUCING_BLOCKS if self.checked.atomic & set(self.reductions(root)) else MOST_BLOCKS[0]
            count = minimum(ceil_div(spread.count, _SPREAD_THREADS), most)
            steps = spread.steps(place, BLOCK[0] * _SPREAD_THREADS + THREAD[0], spread.count, count * _SPREAD_THREADS)
            summary = "as scheduled, with a thread for each point"
            return self.space.kernel(line, summary, steps, [count], _SPREAD_THREADS)
        grid, block, threads = self._grid, self._block, product(self._block)
        most = threads.value if threads.op == "const" else _MOST_THREADS
        summary = "as scheduled" if self._bound else "as scheduled, in a single thread"
        return self.space.kernel(line, summary, self.sequence(self.nodes, place), grid, most, block=block)

    @cached_property
    def _bound(self) -> dict[str, list[For]]:
        found = {axis: [loop for loop in loops(*self.nodes) if loop.mode == axis] for axis in _COORDINATES}
        return {axis: bound for axis, bound in found.items() if bound}

    def _ends(self, bound: Sequence[For]) -> tuple[Expr, Expr]:
        """The start and the stop of all the values that some loops take in the launch."""
        ranges = [self.host.range(loop.variable, points(loop))[0] for loop in bound]
        if len(ranges) == 1:
            return select(ranges[0].guard, ranges[0].start, 0), select(ranges[0].guard, ranges[0].stop, 0)
        stop = reduce(maximum, (select(each.guard, each.stop, ZERO - _NOWHERE) for each in ranges))
        start = reduce(minimum, (select(each.guard, each.start, _NOWHERE) for each in ranges))
        return select(start < stop, start, 0), select(start < stop, stop, 0)

    @cached_property
    def _grid(self) -> Sequence[Expr]:
        ends = (self._ends(self._bound[axis]) if axis in self._bound else (ZERO, ONE) for axis in BLOCK_AXES)
        return [minimum(maximum(stop - start, 1), most) for (start, stop), most in zip(ends, MOST_BLOCKS, strict=True)]

    @cached_property
    def _block(self) -> Sequence[Expr]:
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

    def is_shared(self, cache: Cache) -> bool:
        """Where no loop is bound, each thread has its own."""
        return bool(self._bound) and cache.memory == "shared"

    def _separates(self, loop: For) -> bool:
        """Whether barriers are needed between the parts of its body, or between its iterations."""
        return _has_threads(*loop.body) and (len(loop.body) > 1 or not loop.is_bound)

    def _synchronises(self, node: Node) -> bool:
        return any(any(map(self.is_shared, loop.caches)) or self._separates(loop) for loop in loops(node))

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
            uniform = place.uniform.within(bounds.index, values.start, values.stop)
            bounds = replace(bounds, start=const(values.start), stop=const(values.stop))
        inside = replace(place, scanner=place.scanner.knowing(bounds.index, given=uniform.context), uniform=uniform)
        return bounds.loop(self.body(loop, inside), "unroll" if values else "rolled")

    def _over_blocks(self, loop: For, place: Place) -> list[Step]:
        """All the loops along an axis count from one origin, so that equal values mean the same block."""
        axis, name, bound = BLOCK_AXES.index(loop.mode), index(loop.variable), self._bound[loop.mode]
        start, stop = self._ends(bound)
        given = self.host.range(loop.variable, points(loop))[1].context if len(bound) == 1 else None
        scanner, uniform = (each.knowing(name, given=given) for each in (place.scanner, place.uniform))
        inside = replace(place, scanner=scanner, uniform=uniform)
        return [rolled(name, start + BLOCK[axis], stop, self.body(loop, inside), self._grid[axis])]

    def _over_threads(self, loop: For, place: Place) -> list[Step]:
        axis, name = THREAD_AXES.index(loop.mode), index(loop.variable)
        thread, size, values = THREAD[axis], self._block[axis], fixed_range(loop, place.scanner.names)
        if values and size.op == "const" and len(values) <= size.value:
            inside = place.scanner.within(name, values.start, values.start + size.value)
            return [Let(name, thread + values.start), *self.body(loop, place.at(inside))]
        if not self._synchronises(loop):
            bounds, inside = place.scanner.range(loop.variable, points(loop))
            body = self.body(loop, place.at(inside))
            return when(bounds.guard, [rolled(name, bounds.start + thread, bounds.stop, body, size)])
        bounds, first = place.uniform.range(loop.variable, points(loop))[0], self.space.index()
        body = (Let(name, first + thread), *self.body(loop, place.at(place.scanner.knowing(name))))
        return when(bounds.guard, [rolled(first, bounds.start, bounds.stop, body, size)])

    def copies(self, loop: For, views: Sequence[View], place: Place, inward: bool) -> list[Step]:
        """All the threads copy a shared cache together, between barriers."""
        shared = [view for view in views if self.space.memories[view.memory].space == "shared"]
        own = super().copies(loop, [view for view in views if view not in shared], place, inward)
        alone = when(self._idle(loop, place, THREAD_AXES)[0], own)
        together = [step for view in shared for step in self._copy_together(view, place, inward)]
        if together:
            together = [Barrier(), *together, Barrier()]
        elif shared and inward:
            together = [Barrier()]
        return together + alone if inward else alone + together

    def _copy_together(self, view: View, place: Place, inward: bool) -> list[Step]:
        """Neighbouring threads take neighbouring elements."""
        shape, threads, turn, flat = view.box.shape, product(self._block), self.space.index(), self.space.index()
        thread = flattened(THREAD, self._block)
        offsets = [flat // math.prod(shape[k + 1 :]) % length for k, length in enumerate(shape)]
        if not (steps := self.copy_one(view, offsets, place.uniform, place.views, inward)):
            return []
        if threads.op != "const" or view.box.size > _MOST_UNROLLED_COPIES * threads.value:
            return [for_range(flat, thread, view.box.size, steps, threads)]
        steps = when(flat < view.box.size if view.box.size % threads.value else TRUE, steps)
        return [unrolled(turn, -(-view.box.size // threads.value), [Let(flat, turn * threads + thread), *steps])]

    def vectorised(self, loop: For, place: Place) -> list[Step]:
        """Unrolled, with the loads of neighbouring elements as vectors where their address allows."""
        name, values = index(loop.variable), fixed_range(loop, place.scanner.names)
        if values and len(values) <= _MOST_LANES:

            def build(at: Place) -> list[Step]:
                body = self.body(loop, at.at(at.scanner.within(name, values.start, values.stop)))
                return in_vectors(self, loop, const(values.start), len(values), body)

            return self.versioned(loop, place, build)
        (bounds, inside), first, lanes = place.scanner.range(loop.variable, points(loop)), self.space.index(), 4
        body, end = self.body(loop, place.at(inside)), bounds.start + bounds.extent // lanes * lanes
        whole = for_range(first, bounds.start, end, in_vectors(self, loop, first, lanes, body), lanes)
        return when(bounds.guard, [whole, rolled(name, maximum(end, bounds.start), bounds.stop, body)])
