"""The Dask tasks of the phases."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import Task, TaskRef

from . import tasks
from .boxes import Box, Boxes, Ints
from .grids import Grid
from .partials import Partials, partials_of
from .phases import Fused, Phase, Unfused
from .running import Where
from .stored import Block, Inputs, Overlap, Parts, Position, Stored
from .tasks import Combiner, Invocation, Job, Window
from .tiles import tiling_of
from .trace import Discard, Step, Tensor

_FAN_IN = 8


class Source(NamedTuple):
    """Where a task's window comes from."""

    dtype: np.dtype[Any]
    box: Box
    contents: Stored | None
    is_written: bool
    fill: bytes = b""

    def window(self, inputs: Inputs) -> Window:
        if self.contents:
            return inputs.window(self.contents, self.dtype, self.box)
        return Window(self.dtype, tuple(stop - start for start, stop in self.box), (), self.fill)


Kept = tuple[int, Box | None]
"""A window, and the part of it that a task returns."""
_RANKS = Source(np.dtype(np.int64), (), None, True, np.int64(tasks.UNRANKED).tobytes())


class Graph:
    def __init__(
        self, function: str, token: str, where: Where, grids: Mapping[Tensor, Grid], given: dict[Tensor, Stored]
    ) -> None:
        self._function, self._token, self._where, self._grids = function, token, where, grids
        self._contents = given
        self.tasks: dict[Hashable, Task] = {}
        self._checks: list[Hashable] = []
        """The tasks that no result depends on, but that may raise."""

    def contents(self, tensor: Tensor) -> Stored:
        if tensor not in self._contents:
            self._contents[tensor] = Stored(self._grids[tensor], {})
        return self._contents[tensor]

    def add(self, phase: Phase) -> None:
        if isinstance(phase, Discard):
            self._contents.pop(phase.tensor, None)
        elif isinstance(phase, Fused):
            self._add_fused(phase)
        else:
            self._add_unfused(phase)

    def task(self, kind: str, function: Callable[..., Any], inputs: Iterable[Hashable]) -> Hashable:
        key = (f"{self._function}{kind}-{self._token}", len(self.tasks))
        self.tasks[key] = Task(key, function, *map(TaskRef, inputs))
        return key

    def tree(self, kind: str, function: Callable[..., Any], keys: Sequence[Hashable]) -> Hashable:
        while len(keys) > 1:
            keys = [self.task(kind, function, keys[k : k + _FAN_IN]) for k in range(0, len(keys), _FAN_IN)]
        return keys[0]

    def barrier(self) -> list[Hashable]:
        """What every result is to wait for, if anything."""
        done = [self.task("_check", tasks.nothing, [key]) for key in self._checks]
        return [self.tree("_check", tasks.nothing, done)] if done else []

    def _cut(self, key: Hashable, parts: Parts) -> Hashable:
        return self.task("_halo", partial(tasks.cut, parts), [key])

    def _run(
        self, calls: tuple[Invocation, ...], tiles: Ints, sources: Sequence[Source], results: Sequence[Kept]
    ) -> Hashable:
        inputs = Inputs()
        windows = inputs.with_edges_cut([source.window(inputs) for source in sources], self._cut)
        origins = tuple(tuple(start for start, _ in source.box) for source in sources)
        written = frozenset(k for k, source in enumerate(sources) if source.is_written)
        kept = tuple((k, _slices(box, origins[k])) for k, box in results)
        job = Job(self._where, calls, tiles.tobytes(), tuple(windows), origins, written, kept)
        return self.task("", partial(tasks.run, job), inputs.keys)

    def _add_fused(self, phase: Fused) -> None:
        tensors = list(phase.windows)
        calls = tuple(_call(step, map(tensors.index, step.tensors), ranked=False) for step, _ in phase.steps)
        tiles = np.hstack([boxes.table() for _, boxes in phase.steps])
        old = {tensor: self.contents(tensor) for tensor in phase.needed}
        sources = (_sources(each, phase.windows[each], old.get(each), each in phase.written) for each in tensors)
        results = (_kept(tensors.index(tensor), boxes) for tensor, boxes in phase.results.items())
        each_task = zip(tiles, zip(*sources, strict=True), zip(*results, strict=True), strict=True)
        keys = [self._run(calls, *parts) for parts in each_task]
        for tensor in phase.written:
            self._contents.pop(tensor, None)
        for slot, (tensor, boxes) in enumerate(phase.results.items()):
            grid = Grid.over(tensor.box, (cuts[1:-1] for cuts in phase.grid.cuts))
            blocks = (Block(key, slot) for key in itertools.compress(keys, boxes.present))
            self._contents[tensor] = Stored(grid, dict(zip(np.ndindex(grid.shape), blocks, strict=True)))

    def _add_unfused(self, phase: Unfused) -> None:
        """What is only read comes from before the step in every round."""
        step, tiling = phase.step, tiling_of(phase.step, self._grids)
        old = {tensor: self.contents(tensor) for tensor in step.tensors}
        self._contents |= {tensor: Stored(old[tensor].grid, dict(old[tensor].blocks)) for tensor in step.written}
        uses = zip(step.tensors, step.nest.operands, strict=True)
        contents = [self._contents[tensor] if operand.written else old[tensor] for tensor, operand in uses]
        for rows in _runs(tiling.rounds):
            groups = [] if tiling.groups is None else _runs(tiling.groups[rows])
            keys = self._add_round(step, tiling.tiles[rows], contents, groups)
            self._checks += keys if phase.is_unused else []

    def _add_round(
        self, step: Step, tiles: Boxes, contents: Sequence[Stored], groups: Sequence[Sequence[int]]
    ) -> list[Hashable]:
        """Tiles that run side by side. The partial results of each of `groups` are combined."""
        tiled, operands = step.nest.tiled(step.times, tiles), step.nest.operands
        windows = step.windows(tiled)
        partials = partials_of(step, windows, groups)
        shared, scattered = partials.boxes(windows, groups), {k: windows[k] for k in partials.scattered}
        own = {
            k: _widened(step.tensors[k].within(tiled.touched(k, only_writes=True)), contents[k])
            for k, operand in enumerate(operands)
            if operand.written and k not in shared | scattered
        }
        windows = [shared[k] if k in shared else boxes | own.get(k, boxes) for k, boxes in enumerate(windows)]
        sources = [_sources(each, windows[k], contents[k], operands[k].written) for k, each in enumerate(step.tensors)]
        for k, identity in partials.identities.items():
            for row in (row for group in groups for row in (group if k in scattered else group[1:])):
                sources[k][row] = sources[k][row]._replace(contents=None, fill=identity)
        ranks = {len(sources) + n: shared[k] for n, k in enumerate(partials.ranked)}
        sources += ([_RANKS._replace(box=box) for box in _rows(boxes)] for boxes in ranks.values())
        results = {k: shared[k] for k in partials.operands} | ranks | own | scattered
        call, kept = _call(step, range(len(sources)), bool(ranks)), list(itertools.starmap(_kept, results.items()))
        keys = [
            self._run((call,), tile, [each[row] for each in sources], [each[row] for each in kept])
            for row, tile in enumerate(tiles.table())
        ]
        has_more = len(results) > partials.slots
        totals = [self._combined(partials, [keys[row] for row in group], has_more) for group in groups if shared]
        for slot, k in enumerate(partials.operands):
            self._write(step.tensors[k], totals, slot, shared[k][[group[0] for group in groups]])
        for slot, k in enumerate(own, partials.slots):
            self._write(step.tensors[k], keys, slot, own[k])
        for slot, (k, combiner) in enumerate(partials.scattered.items(), partials.slots + len(own)):
            self._accumulate(step.tensors[k], keys, slot, scattered[k], combiner)
        return keys

    def _combined(self, partials: Partials, keys: Sequence[Hashable], has_more: bool) -> Hashable:
        if has_more:
            keys = [self.task("_partial", partial(tasks.first, partials.slots), [key]) for key in keys]
        return self.tree("_combine", partial(tasks.combine, partials.combiners), keys)

    def _write(self, tensor: Tensor, keys: Sequence[Hashable], slot: int, boxes: Boxes) -> None:
        """A result that is just one block takes that block's place. Other blocks are patched."""
        stored = self.contents(tensor)
        for position, found in _by_block(stored, keys, slot, boxes).items():
            if len(found) == 1 and found[0][1] == stored.box(position):
                stored.blocks[position] = found[0][0]
                continue
            inputs = Inputs()
            old = inputs.window(stored, tensor.dtype, stored.box(position))
            pieces = tuple(inputs.piece(block, overlap.in_box, overlap.in_block) for block, _, overlap in found)
            stored.blocks[position] = Block(self.task("_patch", partial(tasks.patch, old, pieces), inputs.keys))

    def _accumulate(
        self, tensor: Tensor, keys: Sequence[Hashable], slot: int, boxes: Boxes, combiner: Combiner
    ) -> None:
        """Each block takes in the partial results that overlap it, a few at a time."""
        stored = self.contents(tensor)
        for position, found in _by_block(stored, keys, slot, boxes).items():
            for some in (found[k : k + _FAN_IN] for k in range(0, len(found), _FAN_IN)):
                inputs = Inputs()
                old = inputs.window(stored, tensor.dtype, stored.box(position))
                pieces = (inputs.piece(block, each.in_box, each.in_block, each.is_edge) for block, _, each in some)
                old, new = inputs.with_edges_cut([old, old._replace(pieces=tuple(pieces))], self._cut)
                function = partial(tasks.accumulate, combiner, old, new.pieces)
                stored.blocks[position] = Block(self.task("_combine", function, inputs.keys))


def _by_block(
    stored: Stored, keys: Sequence[Hashable], slot: int, boxes: Boxes
) -> dict[Position, list[tuple[Block, Box, Overlap]]]:
    """The results of the tiles that reach into each block."""
    touched = defaultdict(list)
    for key, box in zip(keys, boxes.rows(), strict=True):
        for overlap in () if box is None else stored.overlaps(box):
            touched[overlap.position].append((Block(key, slot), box or (), overlap))
    return touched


def _sources(tensor: Tensor, boxes: Boxes, contents: Stored | None, is_written: bool) -> list[Source]:
    return [Source(tensor.dtype, box, contents, is_written) for box in _rows(boxes)]


def _kept(window: int, boxes: Boxes) -> list[Kept]:
    return [(window, box) for box in boxes.rows()]


def _call(step: Step, windows: Iterable[int], ranked: bool) -> Invocation:
    kernel, fixed = step.nest.kernel(step.times, ranked)
    return Invocation(kernel, len(step.nest.axes), tuple(windows), tuple(time.least for time in step.times), fixed)


def _rows(boxes: Boxes) -> list[Box]:
    """A box that is not present becomes an empty one."""
    empty = ((0, 0),) * boxes.start.shape[1]
    return [empty if box is None else box for box in boxes.rows()]


def _slices(box: Box | None, origin: Sequence[int]) -> tasks.Slices:
    if box is None:
        return (slice(0, 0),) * len(origin)
    return tuple(slice(start - first, stop - first) for (start, stop), first in zip(box, origin, strict=True))


def _runs(labels: Ints) -> list[list[int]]:
    """The rows that have each label, in the order of the labels."""
    order, known = np.argsort(labels, kind="stable").tolist(), labels.tolist()
    return [list(rows) for _, rows in itertools.groupby(order, known.__getitem__)]


def _widened(changed: Boxes, stored: Stored) -> Boxes:
    """A tile that has a block to itself makes all of that block, which saves a task that would patch it."""
    rows = changed.rows()
    found = [[] if box is None else [each.position for each in stored.overlaps(box)] for box in rows]
    visitors = Counter(itertools.chain(*found))
    start, stop = changed.start.copy(), changed.stop.copy()
    for row, positions in enumerate(found):
        if len(positions) == 1 == visitors[positions[0]] and positions[0]:
            start[row], stop[row] = zip(*stored.box(positions[0]), strict=True)
    return Boxes(start, stop, changed.present)
