"""Scans and filters by reduce-then-scan. Each block has a chunk of the loop, and takes it a tile at a time.

In a tile, a thread composes the steps of some consecutive iterations, and the block scans those functions. In the last
pass the running values then go through shared memory, so that neighbouring threads run neighbouring iterations.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from ...abi.chip import Chip
from ...scop.effects import While, walk
from ...scop.expr import FALSE, FLOATS, ONE, TRUE, Expr, any_of, ceil_div, const, maximum, minimum
from ...scop.partials import either
from ...scop.recurrences import Composition
from ..analysis.nesting import nests_in
from ..mapping.accumulators import WARP, Accumulator, cleared
from ..mapping.geometry import count_of, unflatten
from ..mapping.launch import Launch
from ..mapping.scans import Pass, Summaries, in_order
from ..mapping.serial import Place
from ..plan.nodes import (
    BLOCK,
    THREAD,
    Barrier,
    If,
    Kernel,
    Shuffle,
    Step,
    for_range,
    load,
    rolled,
    store,
    unrolled,
    when,
)
from ..scheduling.idioms.running_values import Running
from ..scheduling.idioms.scans import Scan
from .grid_reductions import GridReductions

_LEVELS = 8
_THREADS = 1 << _LEVELS
_RESIDENT_BLOCKS = 8
_ITEMS = 7
"""The iterations of a thread in a tile. An odd number spreads them over the banks of shared memory."""
_FLAGS = 64
"""A chunk with more tiles uses each flag for several of them."""


def map_scan(launch: Launch, scan: Scan, chip: Chip) -> list[Step]:
    if not launch.axes:
        return [_in_one_thread(launch)]
    summaries: dict[Running, Summaries] = {}
    is_filter = scan.only_appends and len(scan.levels) == 1 and _is_order_free(scan.levels[0])
    busy = launch.space.lasting("i1", const(_RESIDENT_BLOCKS * chip.multiprocessors * _FLAGS)) if is_filter else None
    launches = [launch, *(launch.alternative() for _ in scan.levels)]
    passes = [_Tiler(Pass(each, scan, level), summaries, busy, chip).kernel() for level, each in enumerate(launches)]
    if scan.amplifies is FALSE:
        return list(passes)
    return [If(scan.amplifies, (_in_one_thread(launch.alternative()),), tuple(passes))]


def _is_order_free(level: Sequence[Running]) -> bool:
    """Whether its steps give the same bits in any order."""
    return all(each.composition.commutes and each.composition.type not in FLOATS for each in level)


def _in_one_thread(launch: Launch) -> Kernel:
    return launch.space.kernel(launch.line, "a single thread, where a factor is above 1", in_order(launch), [ONE], 1)


class _Tiler:
    def __init__(self, own: Pass, summaries: dict[Running, Summaries], busy: str | None, chip: Chip) -> None:
        """In `busy`, the first pass of a filter tells the second which tiles append anything."""
        self._busy = busy
        self._pass, self._summaries, self._space, launch = own, summaries, own.space, own.launch
        has_loops = any(nests_in(launch.body.parts)) or any(
            isinstance(e, While) for m in launch.members for e in walk(m.body)
        )
        self._items = 1 if has_loops else _ITEMS if len(own.scan.running) <= 2 else 3
        self._tile, self._most_blocks = self._items * _THREADS, _RESIDENT_BLOCKS * chip.multiprocessors
        self._count = count_of(own.axes)
        self._length = maximum(ceil_div(self._count, self._tile * self._most_blocks) * self._tile, self._tile)
        self._blocks = ceil_div(self._count, self._length)
        self._first, self._item = self._space.index(), self._space.index()
        self._totals = GridReductions(launch) if own.is_last else None
        outermost = self._totals.place if self._totals else Place(self._space, launch.scanner)
        self._place = outermost.at(launch.inside(launch.body.axes))
        self._carried = {each: own.accumulator(each) for each in (*own.known, *own.wanted)}
        """The function of all that comes before the tile. For the level that is wanted, that is within the chunk."""
        self._before = {each: self._space.stack(own.type_of(each), self._items + 1) for each in own.known}
        """A running value before each of the thread's iterations, and after the last."""
        self._space.put_small_on_stack()

    def kernel(self) -> Kernel:
        own, space, start = self._pass, self._space, BLOCK[0] * self._length
        stop = minimum(start + self._length, self._count)
        steps = cleared(self._carried.values())
        for running in own.known:
            steps += self._earlier_chunks(running)
        tile = [step for level in own.scan.levels if level[0] in own.known for step in self._scanning(level)]
        if own.is_last:
            steps.append(rolled(self._first, start, stop, self._unless_idle(self._with_running(tile)), self._tile))
        elif not own.known and _is_order_free(own.wanted):
            steps += self._in_any_order(start, stop)
        else:
            tile += self._summarising(own.wanted)[0]
            if own.skips_to_the_end:
                start += (stop - 1 - start) // self._tile * self._tile
            steps.append(rolled(self._first, start, stop, tile, self._tile))
        steps += (step for running in own.wanted for step in self._publishing(running))
        summary = ["a scan, a chunk for each block" if own.is_last else "the chunks of a scan, summarised"]
        if self._totals:
            shape = (const(_THREADS), ONE, ONE), const(_LEVELS), (self._blocks, ONE, ONE)
            steps = self._totals.around(steps, *shape, _THREADS, self._most_blocks)
            summary += self._totals.remarks
        return space.kernel(own.launch.line, ", ".join(summary), steps, [self._blocks], _THREADS)

    def _in_any_order(self, start: Expr, stop: Expr) -> list[Step]:
        """Neighbouring threads take neighbouring iterations, and the block combines its threads only once."""
        own, space, item = self._pass, self._space, self._item
        threads = {running: own.accumulator(running) for running in own.wanted}
        tile: list[Step] = [
            unrolled(item, self._items, self._at(item * _THREADS + THREAD[0], own.summarising(threads, self._place)))
        ]
        before: list[Step] = []
        after = [step for each, total in threads.items() for step in self._block_scan(total, self._carried[each])[0]]
        if self._busy:
            flags, is_keeper = space.shared("i1", _FLAGS), THREAD[0] < _FLAGS
            tile = _watching(threads.values(), tile, lambda grows: [store(flags, self._flag, TRUE, grows)])
            before = [store(flags, THREAD[0], FALSE, is_keeper), Barrier()]
            after += when(is_keeper, space.move(flags, THREAD[0], self._busy, BLOCK[0] * _FLAGS + THREAD[0]))
        return [*cleared(threads.values()), *before, rolled(self._first, start, stop, tile, self._tile), *after]

    @property
    def _flag(self) -> Expr:
        return self._first // self._tile % _FLAGS

    @property
    def _is_last_tile(self) -> Expr:
        return self._first + self._tile >= self._count

    def _unless_idle(self, tile: list[Step]) -> list[Step]:
        if not self._busy:
            return tile
        is_busy = self._space.var("i1")
        return [load(self._busy, BLOCK[0] * _FLAGS + self._flag, is_busy), *when(is_busy | self._is_last_tile, tile)]

    def _publishing(self, running: Running) -> list[Step]:
        carried, (fetch, initial) = self._carried[running], self._pass.initial(running)
        summaries = Summaries(self._space.lasting(initial.type, ONE), carried.global_memories(const(self._most_blocks)))
        self._summaries[running] = summaries
        copying = when(BLOCK[0].equals(0), [fetch, store(summaries.initial, 0, initial)])
        return when(THREAD[0].equals(0), [*carried.save(summaries.functions, BLOCK[0]), *copying])

    def _earlier_chunks(self, running: Running) -> list[Step]:
        own, chunk, share = self._pass.accumulator(running), self._space.index(), ceil_div(self._blocks, _THREADS)
        absorbing = own.absorb(self._summaries[running].functions, chunk)
        composing = for_range(chunk, THREAD[0] * share, minimum((THREAD[0] + 1) * share, BLOCK[0]), absorbing)
        return [*own.clear(), composing, *self._block_scan(own, self._carried[running])[0]]

    def _block_scan(self, own: Accumulator, carried: Accumulator) -> tuple[list[Step], Accumulator]:
        """Compose the threads' functions into `carried`. Also returns all that comes before the thread's own."""
        space, composition, warps = self._space, own.partial, _THREADS // WARP
        assert isinstance(composition, Composition)
        lane, warp = THREAD[0] & const(WARP - 1), THREAD[0] // WARP
        (loads, total), prefix, steps = own.read(), composition.identity, list[Step]()
        for mask in (const(1 << level) for level in range(WARP.bit_length() - 1)):
            theirs, is_upper = [space.var(part.type) for part in total], ~(lane & mask).equals(0)
            steps += (Shuffle(other, mine, mask) for mine, other in zip(total, theirs, strict=True))
            prefix = either(is_upper, composition.combine(theirs, prefix), prefix)
            pair = (
                (theirs, total)
                if composition.commutes
                else (either(is_upper, theirs, total), either(is_upper, total, theirs))
            )
            total = composition.combine(*pair)
        totals, other, before = own.scratch(warps), space.index(), Accumulator.new(space, composition)
        steps = [*loads, *steps, *own.write(total), *when(lane.equals(0), own.save(totals, warp)), Barrier()]
        taking = when(other.equals(warp), carried.save(before.cells, before.slot))
        steps += [*before.clear(), unrolled(other, warps, [*taking, *carried.absorb(totals, other)]), Barrier()]
        return [*steps, *before.add(prefix)], before

    def _at(self, position: Expr, steps: Sequence[Step]) -> list[Step]:
        flat = self._first + position
        return when(flat < self._count, [*unflatten(flat, self._pass.axes[::-1]), *steps])

    def _summarising(
        self, level: Sequence[Running]
    ) -> tuple[list[Step], dict[Running, tuple[Accumulator, Accumulator]]]:
        """Also returns, for each running value, the function of each of the thread's iterations and of all before."""
        own, item = self._pass, self._item
        each = {running: replace(own.accumulator(running, self._items), slot=item) for running in level}
        threads = {running: own.accumulator(running) for running in level}
        lower = own.known[: own.known.index(level[0])] if level[0] in own.known else own.known
        starting = [
            step for running in lower for step in self._space.move(self._before[running], item, own.values[running], 0)
        ]
        body = cleared(each.values())
        body += self._at(THREAD[0] * self._items + item, [*starting, *own.summarising(each, self._place)])
        body += (step for running in level for step in threads[running].absorb(each[running].cells, item))
        steps, functions = [*cleared(threads.values()), unrolled(item, self._items, body)], {}
        for running in level:
            scanning, before = self._block_scan(threads[running], self._carried[running])
            steps += scanning
            functions[running] = each[running], before
        return steps, functions

    def _scanning(self, level: Sequence[Running]) -> list[Step]:
        """Find the running values of a level before each of the thread's iterations."""
        steps, functions = self._summarising(level)
        for running, (each, before) in functions.items():
            values, type = self._before[running], self._pass.type_of(running)
            initial, old = self._space.var(type), self._space.var(type)
            steps += [load(self._summaries[running].initial, 0, initial), *before.apply(initial, values, 0)]
            steps.append(
                unrolled(
                    self._item, self._items, [load(values, self._item, old), *each.apply(old, values, self._item + 1)]
                )
            )
        return steps

    def _with_running(self, scanning: list[Step]) -> list[Step]:
        """A filter is done with a tile in which it appends nothing, unless that is the last."""
        if not self._pass.scan.only_appends:
            return [*scanning, *self._running()]
        running = self._running()
        return _watching(self._carried.values(), scanning, lambda grows: when(grows | self._is_last_tile, running))

    def _running(self) -> list[Step]:
        """A value after an iteration is the one that the next starts from, where the tile has a next."""
        own, space, item, items = self._pass, self._space, self._item, self._items
        position, steps, starting, ends = item * _THREADS + THREAD[0], list[Step](), list[Step](), {}
        for running, values in self._before.items():
            shared, (first, last) = (
                space.shared(own.type_of(running), self._tile + 1),
                (space.var(own.type_of(running)) for _ in range(2)),
            )
            steps.append(unrolled(item, items, space.move(values, item, shared, THREAD[0] * items + item)))
            steps += space.move(values, items, shared, self._tile, THREAD[0].equals(_THREADS - 1))
            starting += [
                load(shared, position, first),
                load(shared, position + 1, last),
                store(own.values[running], 0, first),
            ]
            ends[running] = first, last
        finishing = when((self._first + position).equals(self._count - 1), own.store_finals(self._summaries))
        iteration = own.unless_idle(ends, own.running(self._place, ends))
        body = [*starting, *iteration, *own.range_checks(ends), *finishing]
        return [*steps, Barrier(), unrolled(item, items, self._at(position, body))]


def _watching(counters: Collection[Accumulator], steps: list[Step], then: Callable[[Expr], list[Step]]) -> list[Step]:
    """The `steps`, and `then` those that are told whether a counter has changed."""
    before, after = ([each.read() for each in counters] for _ in range(2))
    grows = any_of(~old[0].equals(new[0]) for (_, old), (_, new) in zip(before, after, strict=True))
    first, second = ([step for loads, _ in reads for step in loads] for reads in (before, after))
    return [*first, *steps, *second, *then(grows)]
