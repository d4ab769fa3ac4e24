"""A stable partition by one digit, which is one pass of a radix sort. Each block has a chunk of the items.

    counting   how many items of each digit a chunk has
    summing    for each digit, how many are in the chunks before
    placing    a tile at a time, each item gets its rank among those of its digit

The tile is put in order in shared memory first, so that neighbouring threads get neighbouring slots.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...abi.chip import Chip
from ...scop.expr import Expr, ceil_div, const, make, maximum, minimum, select
from ..mapping.accumulators import WARP
from ..mapping.launch import Launch
from ..mapping.workspace import Workspace
from ..plan.nodes import (
    BLOCK,
    THREAD,
    Atomic,
    Barrier,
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

DIGIT_BITS = 8
DIGITS = THREADS = 1 << DIGIT_BITS
"""Where a block works on the digits, each has a thread."""
_WARPS, _ROWS = THREADS // WARP, 8
_TILE = THREADS * _ROWS
_RESIDENT_BLOCKS = 6
"""As many as the shared memory of a multiprocessor holds."""

Digits = Callable[[Expr, Callable[[Expr], list[Step]]], list[Step]]
"""From an item and a use of its digit to the steps that make that use, unless the item takes no part."""


def narrow(value: Expr | int) -> Expr:
    return const(value, "i32") if isinstance(value, int) else make("trunc", "i32", value)


def wide(value: Expr) -> Expr:
    return make("sext", "i64", value)


class Sums(NamedTuple):
    steps: list[Step]
    before: Expr
    """Of the earlier threads."""
    total: Expr


def block_sums(space: Workspace, value: Expr) -> Sums:
    """An exclusive scan of a 32-bit count from each thread."""
    cells, warps, level, other = space.stack("i32", 2), space.shared("i32", _WARPS), space.index(), space.index()
    mine, theirs, prefix, before, total, part = (space.var("i32") for _ in range(6))
    mask, warp, zero = make("shl", "i64", const(1), level), THREAD[0] // WARP, narrow(0)
    exchanging: list[Step] = [load(cells, 0, prefix), load(cells, 1, mine), Shuffle(theirs, mine, mask)]
    exchanging += [
        store(cells, 0, prefix + select((THREAD[0] & mask).equals(0), zero, theirs)),
        store(cells, 1, mine + theirs),
    ]
    adding: list[Step] = [load(cells, 0, prefix), load(cells, 1, mine), load(warps, other, part)]
    adding += [store(cells, 0, prefix + select(other < warp, part, zero)), store(cells, 1, mine + part)]
    steps: list[Step] = [
        store(cells, 0, zero),
        store(cells, 1, value),
        unrolled(level, WARP.bit_length() - 1, exchanging),
    ]
    steps += [*space.move(cells, 1, warps, warp, (THREAD[0] % WARP).equals(0)), store(cells, 1, zero), Barrier()]
    steps += [unrolled(other, _WARPS, adding), Barrier(), load(cells, 0, before), load(cells, 1, total)]
    return Sums(steps, before, total)


class Partition:
    def __init__(self, space: Workspace, count: Expr, chip: Chip) -> None:
        """`count` is below 2 ** 31."""
        most_blocks = _RESIDENT_BLOCKS * chip.multiprocessors
        length = maximum(ceil_div(count, _TILE * most_blocks), 1) * _TILE
        self.blocks = maximum(ceil_div(count, length), 1)
        self._start = BLOCK[0] * length
        self._stop = minimum(self._start + length, count)
        self._counts, self.totals = (
            space.lasting("i32", const(DIGITS * most_blocks)),
            space.lasting("i32", const(DIGITS)),
        )

    def counting(self, launch: Launch, digits: Digits, first: Sequence[Step] = ()) -> Kernel:
        space, digit = launch.space, THREAD[0]
        bins, item = space.shared("i32", DIGITS), space.index()
        adding = digits(item, lambda found: [Atomic("add", bins, (found,), narrow(1))])
        steps: list[Step] = [*first, store(bins, digit, narrow(0)), Barrier()]
        steps += [for_range(item, self._start + THREAD[0], self._stop, adding, THREADS), Barrier()]
        steps += space.move(bins, digit, self._counts, digit * self.blocks + BLOCK[0])
        return space.kernel(launch.line, "the keys of each chunk, counted", steps, [self.blocks], THREADS)

    def summing(self, launch: Launch, with_total: Callable[[Expr, Expr], list[Step]] = lambda *_: []) -> Kernel:
        """A block for each digit. One thread of it does more `with_total(digit, total)`."""
        space, digit, share = launch.space, BLOCK[0], ceil_div(self.blocks, THREADS)
        running, chunk, count, old, own = space.stack("i32"), space.index(), *(space.var("i32") for _ in range(3))
        ends, cell = (THREAD[0] * share, minimum((THREAD[0] + 1) * share, self.blocks)), digit * self.blocks + chunk
        adding: list[Step] = [load(self._counts, cell, count), load(running, 0, old), store(running, 0, old + count)]
        sums = block_sums(space, own)
        steps: list[Step] = [store(running, 0, narrow(0)), rolled(chunk, *ends, adding), load(running, 0, own)]
        steps += [
            *sums.steps,
            store(running, 0, sums.before),
            rolled(chunk, *ends, [*adding, store(self._counts, cell, old)]),
        ]
        steps += when(
            THREAD[0].equals(0), [store(self.totals, digit, sums.total), *with_total(digit, wide(sums.total))]
        )
        return space.kernel(launch.line, "the counts of the chunks, summed", steps, [const(DIGITS)], THREADS)

    def placing(
        self, space: Workspace, digits: Digits, origin: Expr, step: int, place: Callable[[Expr, Expr], list[Step]]
    ) -> list[Step]:
        """`place(item, slot)` for each item. Those of the thread's digit have slots from `origin` on, `step` apart."""
        tile, earlier, start = _Tile(space), space.var("i32"), space.stack("i64")
        steps: list[Step] = [load(self._counts, THREAD[0] * self.blocks + BLOCK[0], earlier)]
        steps += [store(start, 0, origin + wide(earlier) * step), *tile.clearing()]
        body = [*tile.ranking(digits, self._stop), *tile.placing(start, step, place)]
        return [*steps, rolled(tile.first, self._start, self._stop, body, _TILE)]


class _Tile:
    """A warp has consecutive items, and takes them a row of one for each lane at a time."""

    def __init__(self, space: Workspace) -> None:
        self._space, self.first, self._row = space, space.index(), space.index()
        self._warp, self._lane = THREAD[0] // WARP, THREAD[0] % WARP
        self._item = (self._warp * _ROWS + self._row) * WARP + self._lane
        self._digits, self._ranks = space.stack("i32", _ROWS), space.stack("i32", _ROWS)
        self._lanes = space.shared("i32", 2 * _WARPS * DIGITS)
        """For each warp and digit, a bit for each lane that has it in this row. Odd rows have a table of their own."""
        self._seen = space.shared("i32", _WARPS * DIGITS)
        """For each warp and digit, the items in the rows before. Later, where the first of them goes in the tile."""

    def _cleared(self, memory: str, rows: int) -> Step:
        return unrolled(row := self._space.index(), rows, [store(memory, row * DIGITS + THREAD[0], narrow(0))])

    def clearing(self) -> list[Step]:
        return [self._cleared(self._lanes, 2 * _WARPS)]

    def ranking(self, digits: Digits, stop: Expr) -> list[Step]:
        """Find the rank of each item among those of its warp and digit."""
        space, row, item = self._space, self._row, self.first + self._item
        digit, peers, old = (space.var("i32") for _ in range(3))
        finding = when(item < stop, digits(item, lambda found: [store(self._digits, row, narrow(found))]))
        cell, takes_part = self._warp * DIGITS + wide(digit), digit < DIGITS
        lanes, bit = cell + row % 2 * (_WARPS * DIGITS), make("shl", "i32", narrow(1), narrow(self._lane))
        lower = peers & (bit - 1)
        leading = [store(self._seen, cell, old + _bits_in(peers)), store(self._lanes, lanes, narrow(0))]
        ranking: list[Step] = [
            load(self._digits, row, digit),
            *when(takes_part, [Atomic("or", self._lanes, (lanes,), bit)]),
        ]
        ranking += [
            Barrier(),
            load(self._lanes, lanes, peers, takes_part),
            load(self._seen, cell, old, takes_part),
            Barrier(),
        ]
        ranking += [store(self._ranks, row, old + _bits_in(lower)), *when(takes_part & lower.equals(0), leading)]
        steps = [
            self._cleared(self._seen, _WARPS),
            unrolled(row, _ROWS, [store(self._digits, row, narrow(DIGITS)), *finding]),
        ]
        return [*steps, Barrier(), unrolled(row, _ROWS, ranking), Barrier()]

    def placing(self, start: str, step: int, place: Callable[[Expr, Expr], list[Step]]) -> list[Step]:
        """`start` holds the next slot of the thread's digit."""
        space, warp, position = self._space, self._space.index(), self._space.index()
        running, order, origins = space.stack("i32"), space.shared("i32", _TILE), space.shared("i64", DIGITS)
        count, old, own, digit, rank, first, entry = (space.var("i32") for _ in range(7))
        slot, origin, cell, sums = space.var("i64"), space.var("i64"), warp * DIGITS + THREAD[0], block_sums(space, own)
        adding: list[Step] = [load(self._seen, cell, count), load(running, 0, old), store(running, 0, old + count)]
        steps: list[Step] = [
            store(running, 0, narrow(0)),
            unrolled(warp, _WARPS, adding),
            load(running, 0, own),
            *sums.steps,
        ]
        steps += [store(running, 0, sums.before), unrolled(warp, _WARPS, [*adding, store(self._seen, cell, old)])]
        steps += [load(start, 0, slot), store(start, 0, slot + wide(own) * step)]
        steps += [store(origins, THREAD[0], slot - wide(sums.before) * step), Barrier()]
        ordering: list[Step] = [
            load(self._ranks, self._row, rank),
            load(self._seen, self._warp * DIGITS + wide(digit), first),
        ]
        ordering.append(store(order, wide(first + rank), digit * _TILE + narrow(self._item)))
        steps += [
            unrolled(self._row, _ROWS, [load(self._digits, self._row, digit), *when(digit < DIGITS, ordering)]),
            Barrier(),
        ]
        running_one: list[Step] = [load(order, position, entry), load(origins, wide(entry // _TILE), origin)]
        running_one += place(self.first + wide(entry % _TILE), origin + position * step)
        return [*steps, for_range(position, THREAD[0], wide(sums.total), running_one, THREADS), Barrier()]


def _bits_in(word: Expr) -> Expr:
    return make("call", word.type, word, value="ctpop")
