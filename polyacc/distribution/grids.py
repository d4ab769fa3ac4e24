"""Where arrays and loops are cut. The cuts of the Dask arguments spread along the subscripts to all the others."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import dask.array as da
import numpy as np

from .boxes import Box, Boxes, Ints
from .nests import Link
from .trace import Step, Tensor


@dataclass(frozen=True, eq=False)
class Grid:
    cuts: tuple[Ints, ...]
    """For each axis, where each block starts and where the last one stops. No block is empty."""

    @staticmethod
    def over(box: Box, cuts: Iterable[Ints]) -> Grid:
        """With those of `cuts` that are inside a box."""
        return Grid(tuple(np.unique(np.clip([*ends, *inner], *ends)) for ends, inner in zip(box, cuts, strict=True)))

    @property
    def shape(self) -> tuple[int, ...]:
        """In blocks."""
        return tuple(len(cuts) - 1 for cuts in self.cuts)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def chunks(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(np.diff(cuts).tolist()) or (0,) for cuts in self.cuts)


def blocks_between(cuts: Sequence[Ints]) -> Boxes:
    """In row-major order."""
    shape = [len(each) - 1 for each in cuts]
    count = math.prod(shape)
    positions = np.indices(shape).reshape(len(shape), count)
    return Boxes.of([(each[k], each[k + 1]) for each, k in zip(cuts, positions, strict=True)], np.ones(count, bool))


def cuts_of(chunks: Sequence[Sequence[float]]) -> list[Ints]:
    return [np.cumsum([0, *sizes], dtype=np.int64) for sizes in chunks]


def infer_grids(steps: Iterable[Step], tensors: Iterable[Tensor]) -> dict[Tensor, Grid]:
    """An axis that no cut reaches gets the chunks that Dask would choose for it."""
    distinct = {(step.nest, step.tensors): step for step in steps}.values()
    tensors = list(dict.fromkeys(itertools.chain(tensors, *(step.tensors for step in distinct))))
    inner = {(each, k): cuts for each in tensors if isinstance(each.given, da.Array) for k, cuts in _inner(each)}
    links = {step: list(step.whole.links()) for step in distinct}
    known = -1
    while known < (known := len(inner)):
        for step, found in links.items():
            along = _axis_cuts(step, found, inner)
            for link in (link for link in found if link.axis in along):
                inner.setdefault((step.tensors[link.operand], link.dimension), _in_array(link, along[link.axis]))
    return {tensor: _completed(tensor, inner) for tensor in tensors}


def _inner(tensor: Tensor) -> Iterable[tuple[int, Ints]]:
    return enumerate(cuts[1:-1] for cuts in Grid.over(tensor.box, cuts_of(tensor.given.chunks)).cuts)


def _completed(tensor: Tensor, inner: Mapping[tuple[Tensor, int], Ints]) -> Grid:
    found = [inner.get((tensor, k)) for k in range(len(tensor.box))]
    grid = Grid.over(tensor.box, (np.zeros(0, np.int64) if cuts is None else cuts for cuts in found))
    if 0 in grid.shape or all(cuts is not None for cuts in found):
        return grid
    wanted = tuple("auto" if cuts is None else max(sizes) for cuts, sizes in zip(found, grid.chunks, strict=True))
    chosen = cuts_of(da.core.normalize_chunks(wanted, tuple(map(sum, grid.chunks)), dtype=tensor.dtype))
    axes = zip(found, chosen, tensor.box, strict=True)
    return Grid.over(tensor.box, (own + start if cuts is None else cuts for cuts, own, (start, _) in axes))


def axis_cuts(step: Step, grids: Mapping[Tensor, Grid]) -> dict[int, Ints]:
    """Where to cut each axis of a step, for those that a chunk's boundary crosses."""
    inner = {(tensor, k): cuts[1:-1] for tensor in step.tensors for k, cuts in enumerate(grids[tensor].cuts)}
    return _axis_cuts(step, step.whole.links(), inner)


def _axis_cuts(step: Step, links: Iterable[Link], inner: Mapping[tuple[Tensor, int], Ints]) -> dict[int, Ints]:
    """Those of what is written, so that a task makes whole chunks, unless what is read has much smaller ones."""
    best: dict[int, tuple[float, Ints]] = {}
    tile = step.whole.tiles
    for link in links:
        if (cuts := inner.get((step.tensors[link.operand], link.dimension))) is None:
            continue
        cuts = np.unique(_in_loop(link, cuts))
        cuts = cuts[(cuts > tile.start[0, link.axis]) & (cuts < tile.stop[0, link.axis])]
        score = len(cuts) * (2.5 if step.nest.operands[link.operand].written else 1)
        if score > best.get(link.axis, (0,))[0]:
            best[link.axis] = score, cuts
    return {axis: cuts for axis, (_, cuts) in best.items()}


def _in_loop(link: Link, cuts: Ints) -> Ints:
    """The first iteration beyond each cut of an array."""
    return -((link.least - cuts) // link.factor) if link.factor > 0 else (link.least - cuts) // -link.factor + 1


def _in_array(link: Link, cuts: Ints) -> Ints:
    return link.least + (cuts * link.factor if link.factor > 0 else (cuts - 1) * link.factor)
