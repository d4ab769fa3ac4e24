"""The reductions of a step whose tiles each yield a partial result."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from ..runtime.dtypes import format_of
from ..scop.expr import FLOATS, float_value
from ..scop.partials import in_cell_type
from ..scop.reductions import Reduction
from .boxes import FAR, Boxes
from .tasks import Combiner
from .trace import Step, Tensor


@dataclass(frozen=True)
class Partials:
    """A tile's results are those of `operands`, the ranks of `ranked`, what it writes alone, and then `scattered`."""

    operands: Sequence[int] = ()
    ranked: Sequence[int] = ()
    identities: Mapping[int, bytes] = field(default_factory=dict)
    """What all the tiles of a group but the first start from. Those of a selection all start from the old values."""
    combiners: tuple[Combiner, ...] = ()
    scattered: Mapping[int, Combiner] = field(default_factory=dict)
    """The other reductions, in which each tile reaches only a part of what its group does, as in `r[i + 1] -= flux`.

    Every tile starts from the identity in a window of its own, and each block takes in the windows that overlap it.
    """

    @property
    def slots(self) -> int:
        return len(self.operands) + len(self.ranked)

    def boxes(self, windows: Sequence[Boxes], groups: Sequence[Sequence[int]]) -> dict[int, Boxes]:
        """The same windows for all the tiles of a group, and for all the arrays of a selection."""
        shared: dict[int, Boxes] = {}
        for combiner in self.combiners:
            together = [self.operands[slot] for slot in combiner.slots if slot < len(self.operands)]
            shared |= dict.fromkeys(together, _around(reduce(operator.and_, (windows[k] for k in together)), groups))
        return shared


def _around(boxes: Boxes, groups: Sequence[Sequence[int]]) -> Boxes:
    start, stop = np.where(boxes.present[:, None], boxes.start, FAR), np.where(boxes.present[:, None], boxes.stop, -FAR)
    present = boxes.present.copy()
    for rows in map(list, groups):
        start[rows], stop[rows], present[rows] = start[rows].min(axis=0), stop[rows].max(axis=0), present[rows].any()
    return Boxes(start, stop, present)


def _is_scattered(boxes: Boxes, groups: Sequence[Sequence[int]]) -> bool:
    return bool(_around(boxes, groups).volumes.sum() > 2 * boxes.volumes.sum())


def partials_of(step: Step, windows: Sequence[Boxes], groups: Sequence[Sequence[int]]) -> Partials:
    if not groups:
        return Partials()
    reductions = {k: operand.reduction for k, operand in enumerate(step.nest.operands) if operand.reduction}
    operands = [k for k, each in reductions.items() if each.op == "select" or not _is_scattered(windows[k], groups)]
    ranked = [step.nest.operands.index(each) for each in step.nest.selections]
    identities, combiners, scattered = {}, [], {}
    for k, reduction in reductions.items():
        numbers = _numbers(step.tensors[k], reduction)
        if reduction.op != "select":
            identities[k] = _identity(reduction, step.tensors[k], numbers)
            if k in operands:
                combiners.append(Combiner(reduction.op, (operands.index(k),), numbers))
            else:
                scattered[k] = Combiner(reduction.op, (0,), numbers)
        elif k in ranked:
            companions = [operands.index(other) for other in operands if reductions[other] is reduction and other != k]
            slots = (operands.index(k), *companions, len(operands) + ranked.index(k))
            combiners.append(Combiner("select", slots, numbers, tuple(reduction.outcomes)))
    return Partials(operands, ranked, identities, tuple(combiners), scattered)


def _numbers(tensor: Tensor, reduction: Reduction) -> str:
    if tensor.dtype.kind in "fc" and not format_of(tensor.dtype):
        return np.finfo(tensor.dtype).dtype.name
    return f"{'u' if reduction.is_unsigned else 'i'}{tensor.dtype.itemsize}"


def _identity(reduction: Reduction, tensor: Tensor, numbers: str) -> bytes:
    (value,) = in_cell_type(reduction).identity
    number = np.array(float_value(value) if value.type in FLOATS else value.value).astype(numbers)
    return number.tobytes() * (tensor.dtype.itemsize // number.itemsize)
