"""Group the steps into phases. Between phases the tasks exchange halos, and within one they recompute them.

A phase grows backwards from its last step. Each task wants one block of every array that outlives the phase. That
says which iterations of the last step it needs, these say which elements it needs before that step, and so on.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..scop.affine import loop_index
from ..scop.expr import ONE
from .boxes import FAR, Boxes, hull, terms
from .grids import Grid, blocks_between
from .nests import Reach
from .trace import Discard, Step, Tensor

TASK_COST = 500_000
"""What Dask's handling of a task takes, in iterations of a simple loop."""
MOST_FUSED = 256
_COPIES = 3
"""Of each element in a task: into its window, out of it, and as a halo."""


@dataclass(frozen=True, eq=False)
class Unfused:
    """A step that has tasks of its own."""

    step: Step
    is_unused: bool
    """Whether no result depends on it, so that it runs only to raise what it may."""


@dataclass(frozen=True, eq=False)
class Fused:
    """Steps that share their tasks: one for each block of `grid`."""

    grid: Grid
    steps: tuple[tuple[Step, Boxes], ...] = ()
    """Each with its tile in each task."""
    windows: Mapping[Tensor, Boxes] = field(default_factory=dict)
    needed: Mapping[Tensor, Boxes] = field(default_factory=dict)
    """The elements whose values from before the phase matter."""
    results: Mapping[Tensor, Boxes] = field(default_factory=dict)
    written: frozenset[Tensor] = frozenset()
    waste: float = 0
    """The iterations that are run more than once."""

    @property
    def overhead(self) -> float:
        """What another phase would cost. Waste grows with the square of the steps, so the two are best kept equal."""
        copied = sum(float(boxes.volumes.sum()) for boxes in self.results.values())
        return self.grid.count * TASK_COST + _COPIES * copied

    @property
    def cells(self) -> Boxes:
        """The blocks, with the outer ones reaching on for ever. Each task is responsible for what lies in its own."""
        return blocks_between([np.array([-FAR, *cuts[1:-1], FAR]) for cuts in self.grid.cuts])


Phase = Unfused | Fused | Discard


def phases_of(events: Sequence[Step | Discard], grids: Mapping[Tensor, Grid], results: set[Tensor]) -> list[Phase]:
    """The steps that nothing depends on are left out."""
    used, phases, position = list(_used(events, results)), list[Phase](), 0
    while position < len(used):
        event, live = used[position]
        fused, count = _longest(used, position, grids)
        if fused and len(fused.steps) > 1:
            phases.append(fused)
            position += count
        else:
            phases.append(event if isinstance(event, Discard) else Unfused(event, live.isdisjoint(event.written)))
            position += 1
    return phases[::-1]


Used = tuple[Step | Discard, frozenset[Tensor]]
"""An event, and the arrays whose contents matter after it."""


def _used(events: Sequence[Step | Discard], results: set[Tensor]) -> Iterator[Used]:
    """From the last to the first."""
    live = frozenset(results)
    for event in reversed(events):
        if isinstance(event, Discard):
            yield event, live
            live -= {event.tensor}
        elif event.nest.may_trap or not live.isdisjoint(event.written):
            yield event, live
            live |= set(event.tensors)


def _longest(used: Sequence[Used], position: int, grids: Mapping[Tensor, Grid]) -> tuple[Fused | None, int]:
    """The phase that ends with the event at `position`, and its number of events."""
    last, live = used[position]
    if isinstance(last, Discard) or not (outputs := [tensor for tensor in last.written if tensor in live]):
        return None, 0
    phase, count = Fused(grids[max(outputs, key=lambda tensor: len(tensor.box))]), 0
    for event, _ in used[position : position + MOST_FUSED]:
        if isinstance(event, Discard):
            live -= {event.tensor}
            needed = {tensor: boxes for tensor, boxes in phase.needed.items() if tensor is not event.tensor}
            phase = replace(phase, needed=needed)
        elif (longer := _preceded(phase, event, live)) and _pays(longer, event, grids):
            phase = longer
        else:
            break
        count += 1
    return phase, count


def _preceded(phase: Fused, step: Step, live: frozenset[Tensor]) -> Fused | None:
    """`phase` with one more step at its start, if that can be."""
    new_results = [tensor for tensor in step.written if tensor in live and tensor not in phase.results]
    owned = step.written if step.nest.may_trap else new_results
    if any(len(tensor.box) != len(phase.grid.cuts) for tensor in owned):
        return None
    if not step.written or any(step.tensors.count(tensor) > 1 for tensor in step.written):
        return None
    results = {tensor: tensor.within(phase.cells) for tensor in new_results}
    needed = _joined(phase.needed, results.items())
    tiled = step.nest.tiled(step.times, hull(_tiles(phase, step, needed)))
    needed = _joined(needed, zip(step.tensors, step.windows(tiled), strict=True))
    return Fused(
        phase.grid,
        ((step, tiled.tiles), *phase.steps),
        _joined(phase.windows, ((tensor, needed[tensor]) for tensor in step.tensors)),
        needed,
        {**phase.results, **results},
        phase.written | set(step.written),
        phase.waste + max(tiled.work - step.whole.work, 0),
    )


def _joined(known: Mapping[Tensor, Boxes], more: Iterable[tuple[Tensor, Boxes]]) -> dict[Tensor, Boxes]:
    joined = dict(known)
    for tensor, boxes in more:
        joined[tensor] = joined[tensor] | boxes if tensor in joined else boxes
    return joined


def _tiles(phase: Fused, step: Step, needed: Mapping[Tensor, Boxes]) -> Iterator[Boxes]:
    """The iterations that each task has to run. One that may raise is run by some task, whether needed or not."""
    count = phase.grid.count
    yield Boxes.everything(count, len(step.nest.axes)).where(np.zeros(count, bool))
    for tensor, reaches in zip(step.tensors, step.nest.reaches, strict=True):
        for write in (reach for reach in reaches if reach.writes):
            if tensor in needed:
                yield _writers(step, write, needed[tensor] & step.whole.reached(write))
            if step.nest.may_trap:
                yield _writers(step, write, phase.cells)


def _writers(step: Step, write: Reach, wanted: Boxes) -> Boxes:
    """Tiles with all the iterations in which a store writes to the `wanted` elements. Only parallel axes are cut."""
    axes = {loop_index(axis.depth): k for k, axis in enumerate(step.nest.axes) if axis.is_parallel}
    ends = [(np.full(len(wanted), -FAR), np.full(len(wanted), FAR))] * len(step.nest.axes)
    spans = step.whole.members[write.member].spans
    for dimension, subscript in enumerate(write.subscripts):
        for index, factor in terms(subscript).items():
            if index is ONE or index not in axes:
                continue
            rest = spans(subscript - index * factor)
            low, high = wanted.start[:, dimension] - rest.most, wanted.stop[:, dimension] - 1 - rest.least
            low, high = (low, high) if factor > 0 else (-high, -low)
            start, stop = ends[axes[index]]
            ends[axes[index]] = np.maximum(start, -(-low // abs(factor))), np.minimum(stop, high // abs(factor) + 1)
    return Boxes.of(ends, wanted.present)


def _pays(phase: Fused, first: Step, grids: Mapping[Tensor, Grid]) -> bool:
    """A step whose arrays have many more chunks than the phase has tasks is better spread over tasks of its own."""
    is_spread = all(2 * grids[tensor].count <= 3 * phase.grid.count for tensor in first.tensors)
    return is_spread and phase.waste <= phase.overhead and _is_local(phase, first, grids)


def _is_local(phase: Fused, step: Step, grids: Mapping[Tensor, Grid]) -> bool:
    """Whether the windows stay about as large as the chunks, and hold no ghost cells that would go stale."""
    for tensor in step.tensors:
        window, most = phase.windows[tensor], [2 * max(sizes) + 2 for sizes in grids[tensor].chunks]
        if (window.extents > most).any():
            return False
        if tensor in phase.written and (tensor.within(window).extents != window.extents).any():
            return False
    return True
