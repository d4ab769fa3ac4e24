"""Stable ranks within a key. With few keys one partition gives them, and with many a radix sort of the moves."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from ...abi.chip import Chip
from ...scop.affine import host_index
from ...scop.effects import Store, Trap
from ...scop.expr import (
    FALSE,
    ONE,
    TRUE,
    Expr,
    all_of,
    as_number,
    ceil_div,
    const,
    dot,
    make,
    maximum,
    minimum,
    product,
    select,
    total,
)
from ...scop.floats import Double, volume
from ..mapping.geometry import count_of, unflatten
from ..mapping.launch import Launch
from ..mapping.ranks import Cursors
from ..mapping.scans import in_order
from ..mapping.serial import Place
from ..mapping.storage import own_extents, row_major
from ..plan.nodes import (
    BLOCK,
    THREAD,
    Atomic,
    Barrier,
    If,
    Kernel,
    Step,
    for_range,
    load,
    map_steps,
    rolled,
    store,
    when,
)
from ..scheduling.idioms.ranks import Ranking
from .digits import DIGIT_BITS, DIGITS, THREADS, Digits, Partition, block_sums, narrow, wide
from .grid_reductions import GridReductions

_RESIDENT_BLOCKS = 8
_MOST = 2**31 - 1
"""Moves and keys, which are numbered in 32 bits."""


def map_ranking(launch: Launch, ranking: Ranking, chip: Chip) -> list[Step]:
    if not launch.axes:
        return [launch.space.kernel(launch.line, "a single thread", in_order(launch), [ONE], 1)]
    are_few = ranking.keys <= DIGITS if ranking.is_plain and not launch.body.shared else FALSE
    if are_few.op == "const":
        return (_FewKeys if are_few is TRUE else _ManyKeys)(launch, ranking, chip).steps()
    few, many = _FewKeys(launch, ranking, chip).steps(), _ManyKeys(launch.alternative(), ranking, chip).steps()
    return [If(are_few, tuple(few), tuple(many))]


class _Ranker:
    def __init__(self, launch: Launch, ranking: Ranking, chip: Chip) -> None:
        self._launch, self._ranking, self._axes = launch, ranking, list(launch.axes.values())
        sizes = [*launch.largest_extents, const(len(ranking.moves))]
        self._fits = (Double(volume(sizes)) < _MOST) & (ranking.keys < _MOST)
        self._points = select(self._fits, count_of(self._axes), 0)
        self._count = self._points * len(ranking.moves)
        """The moves that could happen, in the order of the source. Each is an item."""
        self._most_items = select(self._fits, product(sizes), 0)
        self._partition = Partition(launch.space, self._count, chip)
        self._most_blocks = _RESIDENT_BLOCKS * chip.multiprocessors

    def _helper(self) -> Cursors:
        """For a kernel that does not run the body."""
        launch = self._launch.alternative()
        launch.space.leave_out(launch.space.private)
        return Cursors(launch, self._ranking)

    def _place(self, launch: Launch) -> Place:
        return Place(launch.space, launch.inside(launch.body.axes))

    def _keys(self, cursors: Cursors, item: Expr, use: Callable[[Expr], list[Step]]) -> list[Step]:
        moves, place = len(self._ranking.moves), self._place(cursors.launch)
        each = (when((item % moves).equals(k), cursors.with_key(k, place, use)) for k in range(moves))
        return [*unflatten(item // moves, self._axes[::-1]), *(step for steps in each for step in steps)]

    def _counting(self, cursors: Cursors, digits: Digits) -> Kernel:
        return self._partition.counting(cursors.launch, digits, when(~self._fits, [Trap((), self._launch.line)]))


class _FewKeys(_Ranker):
    """A key is a digit, and the thread that learns the slot of an iteration runs it."""

    def steps(self) -> list[Step]:
        launch, ranking, partition = self._launch, self._ranking, self._partition
        space, own, counter, summer = launch.space, Cursors(launch, ranking), self._helper(), self._helper()
        origins, old = space.lasting("i64", const(DIGITS)), summer.space.var(own.type)

        def advancing(key: Expr, count: Expr) -> list[Step]:
            moving = [
                *summer.fetch(key, old),
                store(origins, key, wide(old)),
                *summer.put(key, ranking.advanced(old, count)),
            ]
            return when(count > 0, moving)

        def running(item: Expr, slot: Expr) -> list[Step]:
            body = own.iteration([make("trunc", own.type, slot)], self._place(launch), by_ranges=True)
            return [*unflatten(item, self._axes[::-1]), *body]

        space.put_small_on_stack()
        count, origin = space.var("i32"), space.var("i64")
        sums, overlap = block_sums(space, count), space.var("i32")
        placing = partition.placing(space, partial(self._keys, own), origin, ranking.step, running)
        checking = self._checking(origin, wide(count), wide(sums.before), overlap)
        steps: list[Step] = [
            load(partition.totals, THREAD[0], count),
            load(origins, THREAD[0], origin, count > 0),
            *sums.steps,
        ]
        steps += when(sums.total > 0, [*checking, If(overlap.equals(0), tuple(placing), (Trap((), launch.line),))])
        return [
            self._counting(counter, partial(self._keys, counter)),
            partition.summing(summer.launch, advancing),
            space.kernel(launch.line, "stable ranks, a chunk for each block", steps, [partition.blocks], THREADS),
        ]

    def _checking(self, origin: Expr, count: Expr, before: Expr, overlap: Expr) -> list[Step]:
        """Find whether the ranges of two cursors `overlap`. If each begins where the last ends, one look will do."""
        space, step, own, other = self._launch.space, self._ranking.step, THREAD[0], self._launch.space.index()
        if not self._ranking.targets:
            return [store(none := space.stack("i32"), 0, narrow(0)), load(none, 0, overlap)]
        starts, stops, first, flags = (
            *(space.shared("i64", size) for size in (DIGITS, DIGITS, 1)),
            space.shared("i32", 2),
        )
        start = origin + (count - 1) * min(step, 0)
        stop, shift, is_used = start + (count - 1) * abs(step) + 1, start - before * abs(step), count > 0
        expected, their_start, their_stop, is_loose = *(space.var("i64") for _ in range(3)), space.var("i32")
        steps: list[Step] = [store(starts, own, start), store(stops, own, select(is_used, stop, start))]
        steps += [store(first, 0, shift, is_used, before.equals(0)), store(flags, own, narrow(0), own < 2), Barrier()]
        steps += [load(first, 0, expected), store(flags, 0, narrow(1), is_used, ~shift.equals(expected)), Barrier()]
        meets = is_used & ~other.equals(own) & (maximum(start, their_start) < minimum(stop, their_stop))
        comparing: list[Step] = [
            load(starts, other, their_start),
            load(stops, other, their_stop),
            store(flags, 1, narrow(1), meets),
        ]
        steps += [load(flags, 0, is_loose), *when(is_loose > 0, [rolled(other, 0, DIGITS, comparing)]), Barrier()]
        return [*steps, load(flags, 1, overlap)]


class _ManyKeys(_Ranker):
    """Sorted by key, a move finds its rank from the first of its kind. One that does not happen sorts last."""

    def steps(self) -> list[Step]:
        space, ranking, scop = self._launch.space, self._ranking, self._launch.space.scop
        self._pass = host_index(self._launch.body.kernel.depth)
        passes = ONE + total(as_number(ranking.keys >= 1 << bit) for bit in range(DIGIT_BITS, 32, DIGIT_BITS))
        self._sorted_keys, self._items = (space.lasting("i32", self._most_items * 2) for _ in range(2))
        """Each pass reads one half and writes the other."""
        self._last = passes % 2 * self._count
        type, keys = space.type_of(ranking.cursors), select(self._fits, ranking.keys, 0)
        self._firsts, self._origins, self._slots = (
            space.lasting("i32", keys),
            space.lasting(type, keys),
            space.lasting(type, self._most_items),
        )
        self._words = {name: product(own_extents(scop.arrays[name])) // 32 + 1 for name in sorted(ranking.targets)}
        self._marks = {name: space.lasting("i32", words) for name, words in self._words.items()}
        """A bit for each element of a target, which the iteration that stores to it sets."""
        sorting = [self._counting_digits(), self._partition.summing(self._helper().launch), self._moving()]
        return [
            for_range(self._pass, 0, passes, sorting),
            self._finding_firsts(),
            self._finding_slots(),
            self._running(),
        ]

    def _digit(self, key: Expr) -> Expr:
        return make("lshr", "i64", wide(key), self._pass * DIGIT_BITS) % DIGITS

    def _stored(self, item: Expr) -> Expr:
        return self._pass % 2 * self._count + item

    def _counting_digits(self) -> Kernel:
        cursors = self._helper()
        cell, key = cursors.space.stack("i32"), cursors.space.var("i32")

        def digits(item: Expr, use: Callable[[Expr], list[Step]]) -> list[Step]:
            finding = [
                store(cell, 0, narrow(self._ranking.keys)),
                *self._keys(cursors, item, lambda found: [store(cell, 0, narrow(found))]),
            ]
            finding += cursors.space.move(cell, 0, self._sorted_keys, item)
            known = load(self._sorted_keys, self._stored(item), key), store(cell, 0, key)
            return [If(self._pass.equals(0), tuple(finding), known), load(cell, 0, key), *use(self._digit(key))]

        return self._counting(cursors, digits)

    def _moving(self) -> Kernel:
        launch, partition = self._helper().launch, self._partition
        space, is_first, half = launch.space, self._pass.equals(0), (self._pass + 1) % 2 * self._count
        count, key, source = (space.var("i32") for _ in range(3))

        def digits(item: Expr, use: Callable[[Expr], list[Step]]) -> list[Step]:
            return [load(self._sorted_keys, self._stored(item), key), *use(self._digit(key))]

        def move(item: Expr, slot: Expr) -> list[Step]:
            loads = [
                load(self._sorted_keys, self._stored(item), key),
                load(self._items, self._stored(item), source, ~is_first),
            ]
            moved = select(is_first, narrow(item), source)
            return [*loads, store(self._sorted_keys, slot, key), store(self._items, slot, moved)]

        sums = block_sums(space, count)
        steps = [load(partition.totals, THREAD[0], count), *sums.steps]
        steps += partition.placing(space, digits, half + wide(sums.before), 1, move)
        return space.kernel(launch.line, "a pass of a radix sort of the keys", steps, [partition.blocks], THREADS)

    def _blocks(self, count: Expr) -> Expr:
        return maximum(minimum(ceil_div(count, THREADS), self._most_blocks), 1)

    def _strided(self, name: Expr, count: Expr, blocks: Expr, steps: list[Step]) -> Step:
        return for_range(name, BLOCK[0] * THREADS + THREAD[0], count, steps, blocks * THREADS)

    def _in_sorted_order(self, cursors: Cursors, position: Expr, key: Expr, towards: int) -> tuple[list[Step], Expr]:
        """Load the key at a position. Also returns whether the neighbour on one side has another."""
        other, has_neighbour = cursors.space.var("i32"), (position + towards >= 0) & (position + towards < self._count)
        loads: list[Step] = [load(self._sorted_keys, self._last + position, key)]
        loads.append(load(self._sorted_keys, self._last + position + towards, other, has_neighbour))
        return loads, ~has_neighbour | ~other.equals(key)

    def _finding_firsts(self) -> Kernel:
        cursors = self._helper()
        space, blocks = cursors.space, self._blocks(maximum(self._count, total(self._words.values())))
        position, key, old = space.index(), space.var("i32"), space.var(cursors.type)
        loads, is_first = self._in_sorted_order(cursors, position, key, -1)
        noting = [
            *cursors.fetch(wide(key), old),
            store(self._origins, wide(key), old),
            store(self._firsts, wide(key), narrow(position)),
        ]
        steps = [
            self._strided(
                position, self._count, blocks, [*loads, *when(is_first & (wide(key) < self._ranking.keys), noting)]
            )
        ]
        for name, marks in self._marks.items():
            steps.append(self._strided(position, self._words[name], blocks, [store(marks, position, narrow(0))]))
        return space.kernel(self._launch.line, "the first move of each cursor", steps, [blocks], THREADS)

    def _finding_slots(self) -> Kernel:
        cursors, ranking, blocks = self._helper(), self._ranking, self._blocks(self._count)
        space, position = cursors.space, cursors.space.index()
        key, first, item, origin = *(space.var("i32") for _ in range(3)), space.var(cursors.type)
        (loads, is_last), rank = self._in_sorted_order(cursors, position, key, 1), position - wide(first)
        finding: list[Step] = [load(self._firsts, wide(key), first), load(self._origins, wide(key), origin)]
        finding += [
            load(self._items, self._last + position, item),
            store(self._slots, wide(item), ranking.advanced(origin, rank)),
        ]
        finding += when(is_last, cursors.put(wide(key), ranking.advanced(origin, rank + 1)))
        steps = [self._strided(position, self._count, blocks, [*loads, *when(wide(key) < ranking.keys, finding)])]
        return space.kernel(self._launch.line, "the slot of each move", steps, [blocks], THREADS)

    def _running(self) -> Kernel:
        launch, moves, blocks = self._launch, len(self._ranking.moves), self._blocks(self._points)
        space, cursors, totals = launch.space, Cursors(launch, self._ranking), GridReductions(launch)
        space.put_small_on_stack()
        point, values = space.index(), [space.var(cursors.type) for _ in range(moves)]
        body = cursors.iteration(values, totals.place.at(launch.inside(launch.body.axes)), by_ranges=False)
        steps: list[Step] = [load(self._slots, point * moves + k, value) for k, value in enumerate(values)]
        steps += [*unflatten(point, self._axes[::-1]), *map_steps(body, self._marking)]
        shape = (const(THREADS), ONE, ONE), const(DIGIT_BITS), (blocks, ONE, ONE)
        steps = totals.around([self._strided(point, self._points, blocks, steps)], *shape, THREADS, self._most_blocks)
        summary = ", ".join(["stable ranks by a radix sort, one thread for each point", *totals.remarks])
        return space.kernel(launch.line, summary, steps, [blocks], THREADS)

    def _marking(self, step: Step) -> Iterator[Step] | None:
        return self._stored_once(step) if isinstance(step, Store) and step.array in self._marks else None

    def _stored_once(self, access: Store) -> Iterator[Step]:
        """The second store to an element traps."""
        space, array = self._launch.space, self._launch.space.scop.arrays[access.array]
        element, old = dot(access.subscripts[array.scope :], row_major(array.extents)), space.var("i32")
        bit, trap = make("shl", "i32", narrow(1), narrow(element % 32)), Trap((), access.line)
        plain = Store((), access.line, access.array, access.subscripts, access.value)
        marking = Atomic("or", self._marks[access.array], (element // 32,), bit, old)
        storing = marking, If((old & bit).equals(0), (plain,), (trap,))
        yield from when(all_of(access.guard), [If(all_of(access.in_bounds), storing, (trap,))])
