"""Cut one step into tiles, along the chunks of its arrays."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from .boxes import FAR, Boxes, Ints
from .grids import Grid, axis_cuts
from .trace import Step, Tensor

ENOUGH_TILES = 16
"""With this many independent tiles, a reduction is passed from task to task, which stores no partial results."""


@dataclass(frozen=True, eq=False)
class Tiling:
    tiles: Boxes
    rounds: Ints
    """For each tile. Those of one round go on from what the earlier rounds wrote."""
    groups: Ints | None
    """If tiles yield partial results: the same number for those that are to be combined."""


def tiling_of(step: Step, grids: Mapping[Tensor, Grid]) -> Tiling:
    axes, cuts = step.nest.axes, axis_cuts(step, grids)
    tiles = step.whole.tiles
    for k in (k for k in sorted(cuts) if axes[k].is_parallel):
        tiles, _, _ = _divided(step, tiles, k, cuts[k])
    others = [k for k in sorted(cuts) if not axes[k].is_parallel and not _is_short(tiles, k, cuts[k])]
    ordered = sorted((k for k in others if axes[k].is_ordered), key=lambda k: len(cuts[k]))
    reducing = [k for k in others if axes[k].reduces]
    is_wide = bool(ordered) and others == ordered[-1:] and len(tiles) >= min(ENOUGH_TILES, len(cuts[others[0]])) > 1
    if is_wide or (ordered and not reducing):
        tiles, _, rounds = _divided(step, tiles, ordered[-1], cuts[ordered[-1]])
        return Tiling(tiles, rounds, None)
    groups = np.arange(len(tiles))
    for k in reducing:
        tiles, parents, _ = _divided(step, tiles, k, cuts[k])
        groups = groups[parents]
    return Tiling(tiles, np.zeros(len(tiles), np.int64), groups if reducing else None)


def _pieces(tiles: Boxes, axis: int, cuts: Ints) -> tuple[Ints, Ints]:
    """The first piece of an axis that each tile reaches, and how many."""
    first = np.searchsorted(cuts, tiles.start[:, axis], side="right")
    return first, np.searchsorted(cuts, tiles.stop[:, axis], side="left") - first + 1


def _is_short(tiles: Boxes, axis: int, cuts: Ints) -> bool:
    """Whether a loop only runs over the neighbours of a point, as in `for k in range(i - r, i + r)`."""
    return bool(_pieces(tiles, axis, cuts)[1].max(initial=0) <= min(3, len(cuts)))


def _divided(step: Step, tiles: Boxes, axis: int, cuts: Ints) -> tuple[Boxes, Ints, Ints]:
    """The tiles cut along one more axis. For each new one, the tile that it came from and its place along the axis."""
    first, counts = _pieces(tiles, axis, cuts)
    parents = np.repeat(np.arange(len(tiles)), counts)
    places = first[parents] + np.arange(len(parents)) - np.repeat(np.cumsum(counts) - counts, counts)
    ends, slabs = np.array([-FAR, *cuts, FAR]), Boxes.everything(len(parents), len(step.nest.axes))
    slabs.start[:, axis], slabs.stop[:, axis] = ends[places], ends[places + 1]
    divided = step.nest.tiled(step.times, tiles[parents] & slabs).tiles
    return divided[divided.present], parents[divided.present], places[divided.present]
