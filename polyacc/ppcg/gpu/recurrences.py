"""Warp specialisation: one warp runs the rows of a recurrence, and others move them through shared memory.

    for j: s += A[i, j]; B[i, j] = s   ->   for chunk: (load the next | s += a[j]; b[j] = s | store the last); barrier

The movers lie along whichever axis is contiguous, so memory is read and written in whole lines. They work a
chunk ahead, so the chain of dependent operations does not wait for a load.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...abi.chip import Chip
from ...scop.effects import Effect, While, operands
from ...scop.expr import BYTES, ONE, TRUE, Expr, all_of, any_of, ceil_div, conjuncts, index, minimum, postorder, select
from ...scop.functions import LIBM
from ...scop.names import PointIndex
from ..analysis.loop_bounds import Range
from ..analysis.nesting import Nest
from ..analysis.strides import stride
from ..mapping.accumulators import WARP
from ..mapping.geometry import FIRST_BLOCK, MOST_BLOCKS, at_either_end, by_contiguity, count_of, in_grids, unflatten
from ..mapping.launch import Launch
from ..mapping.register_reuse import Queues, Stream, find_streams, is_known_early
from ..mapping.serial import Place, promote, serial
from ..plan.nodes import BLOCK, THREAD, Barrier, If, Let, Loop, Step, load, rolled, store, unrolled, when
from ..plan.straight_line import straightened

_MOVERS = 256
_THREADS = WARP + _MOVERS
_PITCH = WARP + 1
_CHUNKS = (64, 32, 16, 8)
_SHARED_BYTES = 56 << 10
_SHORT = 24
"""Iterations. Fewer do not repay the barriers."""
_ENOUGH_ROWS = 128
"""For one multiprocessor to hide the latency of loads by itself."""
_SPARSEST = 4
"""Every row waits through the iterations of all the others, so it needs to have this part of them."""
_MOST_OPERATIONS = 200
_CHUNK, _HALF = map(index, ("z0", "z1"))
_Buffers = dict[Stream, str]


@dataclass(frozen=True, eq=False)
class _Recurrence:
    """One of the loops of a row."""

    bounds: Range
    """Those of all the rows together."""
    length: Expr
    """Of the first row or the last, whichever is longer."""
    before: list[Step]
    effects: list[Effect]
    after: list[Step]
    streams: list[Stream]
    inputs: dict[Stream, bool]
    """The streams that are loaded, and whether memory is contiguous along the loop."""
    outputs: list[Stream]
    """The streams whose stores have to be transposed."""

    @property
    def buffered(self) -> list[Stream]:
        return [*self.inputs, *self.outputs]

    @property
    def is_bound_by_strides(self) -> bool:
        """Whether even a GPU that is full of rows would mostly wait for the lines that it fetches in vain."""
        nodes = list(postorder(operands(self.effects), lambda node: bool(node.free)))
        heavy = len(nodes) > _MOST_OPERATIONS or any(n.op == "call" and n.value in LIBM and n.free for n in nodes)
        strided = (stream.head.subscripts for stream, along in self.inputs.items() if along)
        differs_by_point = any(subscript.varies_with(PointIndex) for subscripts in strided for subscript in subscripts)
        return not heavy and bool(self.outputs or differs_by_point)


def map_to_recurrences(launch: Launch, chip: Chip) -> list[Step] | None:
    """None unless each point has a long sequential loop that runs along some arrays."""
    space = launch.space
    if not space.settings.transposition or not launch.axes or not all(map(space.fits_stack, space.private)):
        return None
    nests = (part for part in launch.body.parts if isinstance(part, Nest) and part.kind == "sequential")
    loops = {nest: loop for nest in nests if (loop := _recurrence(launch, nest))}
    width = sum(BYTES[space.type_of(s.head.array)] for loop in loops.values() for s in loop.buffered)
    room = min(_SHARED_BYTES, chip.shared_bytes - 1024)
    fitting = [chunk for chunk in _CHUNKS if 2 * chunk * _PITCH * width <= room]
    if not loops or not fitting:
        return None
    chunk = next((each for each in fitting if each <= (space.settings.cta_k or each)), fitting[-1])
    return _Pipeline(launch, chunk).launches(loops, chip)


def _recurrence(launch: Launch, nest: Nest) -> _Recurrence | None:
    space, scanner = launch.space, launch.inside(launch.body.axes)
    bounds, span = nest.range(launch.scanner)
    if bounds.count is not None and bounds.count < _SHORT:
        return None
    before, after, place = promote([nest], Place(space, scanner))
    effects = straightened(serial(nest.parts, place.at(scanner.knowing(bounds.index, given=span.context))))
    if not effects or any(isinstance(effect, While) for effect in effects):
        return None
    lanes, arrays = by_contiguity(launch)[0].index.value, space.scop.arrays

    def is_along(stream: Stream) -> bool:
        across = stride(stream.head, lanes, arrays)
        return not across or stride(stream.head, nest.name, arrays) < across

    streams = find_streams(space, effects, bounds.index)
    inputs = {stream: is_along(stream) for stream in streams if stream.exposed()}
    outputs = [stream for stream in streams if is_along(stream) and _may_defer_stores(stream)]
    length = at_either_end(nest.range(scanner)[0].extent, by_contiguity(launch))
    return _Recurrence(bounds, length, before, effects, after, streams, inputs, outputs) if inputs or outputs else None


def _may_defer_stores(stream: Stream) -> bool:
    """Whether another thread can tell which cell an iteration has written."""
    guards = (term for access in stream.stores for term in access.guard)
    return len({stream.lags[access] for access in stream.stores}) == 1 and all(map(is_known_early, guards))


class _Pipeline:
    """The first warp of a block has the rows. Each buffer has two halves, which it and the movers use in turn."""

    def __init__(self, launch: Launch, chunk: int) -> None:
        self._launch, self._space, self._chunk = launch, launch.space, chunk
        self._axes = by_contiguity(launch)
        self._rows = count_of(self._axes)
        self._turns = WARP * chunk // _MOVERS

    def launches(self, loops: dict[Nest, _Recurrence], chip: Chip) -> list[Step]:
        """At sizes where the buffers would not pay, every thread has a row to itself."""
        launch, space = self._launch, self._space
        space.put_small_on_stack()
        few = self._rows < _ENOUGH_ROWS * chip.multiprocessors
        pays = any_of(
            loop.bounds.guard & (loop.bounds.extent >= _SHORT) & (TRUE if loop.is_bound_by_strides else few)
            for loop in loops.values()
        )
        pays &= all_of(~loop.bounds.guard | (loop.bounds.extent // _SPARSEST <= loop.length) for loop in loops.values())
        place, staged = Place(space, launch.inside(launch.body.axes)), []
        for part in launch.body.parts:
            staged += self._loop(loops[part]) if part in loops else self._in_first_warp(serial([part], place))
        plain = self._at_row((FIRST_BLOCK + BLOCK[0]) * _THREADS + THREAD[0], serial(launch.body.parts, place))
        blocks = ceil_div(self._rows, select(pays, WARP, _THREADS))
        grid, body = [minimum(blocks - FIRST_BLOCK, MOST_BLOCKS[0])], [If(pays, tuple(staged), tuple(plain))]
        summary = f"one thread for each point, fed {self._chunk} iterations ahead through shared memory"
        return [in_grids(blocks, space.kernel(launch.line, summary, body, grid, _THREADS, {"cta_k": self._chunk}))]

    def _at_row(self, row: Expr, steps: Sequence[Step]) -> list[Step]:
        return when(row < self._rows, [*unflatten(row, self._axes), *steps]) if steps else []

    def _in_first_warp(self, steps: Sequence[Step]) -> list[Step]:
        return when(THREAD[0] < WARP, self._at_row((FIRST_BLOCK + BLOCK[0]) * WARP + THREAD[0], steps))

    def _buffers(self, streams: Sequence[Stream]) -> _Buffers:
        space = self._space
        return {s: space.shared(space.type_of(s.head.array), 2 * self._chunk * _PITCH) for s in streams}

    def _position(self, half: Expr, iteration: Expr, row: Expr) -> Expr:
        return (half * self._chunk + iteration) * _PITCH + row

    def _loop(self, loop: _Recurrence) -> list[Step]:
        """The rounds start a chunk early, for the first loads, and end a chunk late, for the last stores."""
        bounds, chunk, queues = loop.bounds, self._chunk, Queues(self._space, loop.streams)
        inputs, outputs = self._buffers(list(loop.inputs)), self._buffers(loop.outputs)
        running = (bounds.start <= _CHUNK) & (bounds.stop > _CHUNK)
        computing = when(running, self._in_first_warp(self._compute(loop, queues, inputs, outputs)))
        roles = If(THREAD[0] < WARP, tuple(computing), tuple(self._move(loop, queues, inputs, outputs)))
        one_round = Let(_HALF, (_CHUNK - bounds.start) // chunk % 2), roles, Barrier()
        steps = [
            *self._in_first_warp([*loop.before, *queues.fill(bounds.start, bounds.stop)]),
            Barrier(),
            rolled(_CHUNK, bounds.start - chunk, bounds.stop + chunk * bool(outputs), one_round, chunk),
            *self._in_first_warp(loop.after),
        ]
        return when(bounds.guard, steps)

    def _compute(self, loop: _Recurrence, queues: Queues, inputs: _Buffers, outputs: _Buffers) -> list[Step]:
        """A few iterations at a time, whose loads from shared memory come first, and then the rest singly."""
        space, count = self._space, minimum(loop.bounds.stop - _CHUNK, self._chunk)

        def group(start: Expr | int, stop: Expr, size: int) -> Loop:
            first, number = space.index(), space.index()
            position = self._position(_HALF, first + number, THREAD[0])
            early: list[Step] = []
            body: list[Step] = [Let(loop.bounds.index, _CHUNK + first + number)]
            for stream, buffer in inputs.items():
                value = queues.var(stream)
                kept = space.stack(value.type, size)
                early += [load(buffer, position, value), store(kept, number, value)]
                body += [load(kept, number, value), store(queues.memories[stream], 0, value)]
            body += queues.redirect(loop.effects, outputs)
            for stream, buffer in outputs.items():
                body += space.move(queues.memories[stream], stream.lags[stream.stores[0]], buffer, position)
            steps = unrolled(number, size, early), unrolled(number, size, [*body, *queues.advance()])
            return rolled(first, start, stop, steps, size)

        size = 8 if len(inputs) <= 2 and len(loop.effects) <= 24 else 4 if len(loop.effects) <= 64 else 1
        return [group(0, count // size * size, size), *[group(count // size * size, count, 1)] * (size > 1)]

    def _move(self, loop: _Recurrence, queues: Queues, inputs: _Buffers, outputs: _Buffers) -> list[Step]:
        """The loads of the next chunk are under way while the last one is stored."""
        bounds, turn = loop.bounds, self._space.index()

        def element(along: bool, origin: Expr) -> tuple[list[Step], Expr, Expr]:
            """Of a mover in one turn: its indices, whether it exists, and its position in a buffer."""
            mover, length = THREAD[0] - WARP, self._chunk if along else WARP
            fast, slow = mover % length, mover // length + turn * (_MOVERS // length)
            iteration, lane = (fast, slow) if along else (slow, fast)
            row = (FIRST_BLOCK + BLOCK[0]) * WARP + lane
            bind: list[Step] = [*unflatten(row, self._axes), Let(bounds.index, origin + iteration)]
            return bind, (row < self._rows) & (bounds.index < bounds.stop), self._position(ONE - _HALF, iteration, lane)

        fetches, deposits, stores = [], [], []
        for stream, buffer in inputs.items():
            bind, exists, position = element(loop.inputs[stream], _CHUNK + self._chunk)
            value = queues.var(stream)
            kept, fetch = self._space.stack(value.type, self._turns), stream.fetch(bounds.index, bounds.stop, value)
            fetch = replace(fetch, guard=conjuncts(exists, *fetch.guard))
            fetches.append(unrolled(turn, self._turns, [*bind, fetch, store(kept, turn, value)]))
            deposits.append(
                unrolled(turn, self._turns, [*bind, load(kept, turn, value), store(buffer, position, value)])
            )
        for stream, buffer in outputs.items():
            bind, exists, position = element(True, _CHUNK - self._chunk)
            value, written = queues.var(stream), any_of(all_of(access.guard) for access in stream.stores)
            put = load(buffer, position, value), replace(stream.stores[0], guard=(), value=value)
            stores.append(unrolled(turn, self._turns, [*bind, *when(exists & written, put)]))
        return [*fetches, *when(bounds.start < _CHUNK, stores), *deposits]
