"""Boxes of elements or of iterations, one for each task, and interval arithmetic on all of them at once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..scop.expr import ONE, Expr
from ..scop.names import SourceIndex

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
FAR = 1 << 52
"""A bound that stands for no bound. Below it, doubles are exact."""


@dataclass(frozen=True, eq=False)
class Boxes:
    """A row for each task, and a column for each axis. A box that is not `present` has arbitrary ends."""

    start: Ints
    stop: Ints
    present: Flags

    @staticmethod
    def of(ends: Sequence[tuple[Any, Any]], present: Flags) -> Boxes:
        """From the start and the stop along each axis, each a number or a column."""
        start, stop = np.empty((2, len(present), len(ends)), np.int64)
        for axis, (first, after) in enumerate(ends):
            start[:, axis], stop[:, axis] = first, after
        return Boxes(start, stop, present & (start < stop).all(axis=1))

    @staticmethod
    def everything(count: int, rank: int) -> Boxes:
        return Boxes.of([(-FAR, FAR)] * rank, np.ones(count, bool))

    def __len__(self) -> int:
        return len(self.present)

    def __getitem__(self, rows: Any) -> Boxes:
        return Boxes(self.start[rows], self.stop[rows], self.present[rows])

    def __and__(self, other: Boxes) -> Boxes:
        start, stop = np.maximum(self.start, other.start), np.minimum(self.stop, other.stop)
        return Boxes(start, stop, self.present & other.present & (start < stop).all(axis=1))

    def __or__(self, other: Boxes) -> Boxes:
        """The least box around both."""
        mine, theirs = self.present[:, None], other.present[:, None]
        start = np.minimum(np.where(mine, self.start, FAR), np.where(theirs, other.start, FAR))
        stop = np.maximum(np.where(mine, self.stop, -FAR), np.where(theirs, other.stop, -FAR))
        return Boxes(start, stop, self.present | other.present)

    def where(self, kept: Flags) -> Boxes:
        return Boxes(self.start, self.stop, self.present & kept)

    @property
    def extents(self) -> Ints:
        return np.where(self.present[:, None], self.stop - self.start, 0)

    @property
    def volumes(self) -> NDArray[np.float64]:
        volumes: NDArray[np.float64] = self.extents.prod(axis=1, dtype=float) * self.present
        return volumes

    def table(self) -> Ints:
        """For each box: whether it is present, its starts and its stops."""
        return np.column_stack([self.present, self.start, self.stop]).astype(np.int64)

    def rows(self) -> list[Box | None]:
        rows = zip(self.start.tolist(), self.stop.tolist(), self.present.tolist(), strict=True)
        return [tuple(zip(start, stop, strict=True)) if present else None for start, stop, present in rows]


Box = tuple[tuple[int, int], ...]
"""The start and the stop along each axis."""


def hull(boxes: Iterable[Boxes]) -> Boxes:
    return reduce(Boxes.__or__, boxes)


class Span(NamedTuple):
    """The least and the greatest that a value may be, each a number or a column. Those of a condition are 0 or 1."""

    least: Any
    most: Any


@lru_cache(4096)
def terms(value: Expr) -> Mapping[Expr, int]:
    """`value` as a sum of multiples. The constant is a multiple of `ONE`."""
    if value.op == "const":
        return {ONE: value.value} if value.value else {}
    if value.type != "i64":
        return {value: 1}
    if value.op in ("add", "sub"):
        total = Counter(terms(value.args[0]))
        (total.update if value.op == "add" else total.subtract)(terms(value.args[1]))
        return {leaf: factor for leaf, factor in total.items() if factor}
    if value.op in ("mul", "shl") and (by := value.args[1]).op == "const":
        scale = by.value if value.op == "mul" else 1 << (by.value & 63)
        return {leaf: factor * scale for leaf, factor in terms(value.args[0]).items()}
    if value.op == "sext" and value.args[0].op == "narrow":
        return terms(value.args[0].args[0])
    return {value: 1}


class Spans:
    """The spans of expressions whose inputs are numbers, given those of the loop indices."""

    def __init__(self, indices: Mapping[Expr, Span]) -> None:
        self._known = {ONE: Span(1, 1), **indices}

    def bind(self, index: Expr, span: Span) -> None:
        self._known[index] = span

    def __call__(self, value: Expr) -> Span:
        if value not in self._known:
            self._known[value] = self._condition(value) if value.type == "i1" else self._integer(value)
        return self._known[value]

    def _integer(self, value: Expr) -> Span:
        parts = terms(value)
        if value in parts:
            return self._operation(value)
        if all(leaf.op in ("index", "const") and abs(factor) < FAR for leaf, factor in parts.items()):
            return self._sum(parts, int)
        return _bounded(self._sum(parts, float), [self(leaf) for leaf in parts])

    def _sum(self, parts: Mapping[Expr, int], kind: type) -> Span:
        least = most = kind(0)
        for leaf, factor in parts.items():
            low, high = self(leaf)[:: 1 if factor > 0 else -1]
            least, most = least + low * kind(factor), most + high * kind(factor)
        return Span(least, most)

    def _operation(self, value: Expr) -> Span:
        if value.op == "select":
            test, yes, no = map(self, value.args)
            either = np.minimum(yes.least, no.least), np.maximum(yes.most, no.most)
            return Span(*(np.where(test.least, yes[k], np.where(test.most, either[k], no[k])) for k in range(2)))
        if value.op == "narrow" or (value.op == "zext" and value.args[0].type == "i1"):
            return self(value.args[0])
        if value.type != "i64" or value.op not in ("mul", "floordiv", "floormod", "ashr", "and"):
            return Span(-FAR, FAR)
        left, right = map(self, value.args)
        if value.op == "mul":
            corners = [np.multiply(a, b, dtype=float) for a in left for b in right]
            return _bounded(Span(reduce(np.minimum, corners), reduce(np.maximum, corners)), [left, right])
        by = value.args[1].value if value.args[1].op == "const" else 0
        return _by_constant(value.op, left, by) if 0 < by < FAR else Span(-FAR, FAR)

    def _condition(self, value: Expr) -> Span:
        if value.op == "const":
            return Span(value.value, value.value)
        if value.op in ("and", "or"):
            join = np.minimum if value.op == "and" else np.maximum
            return Span(*map(join, *map(self, value.args)))
        if value.op not in ("eq", "ne", "slt", "sle", "sgt", "sge") or value.args[0].type != "i64":
            return Span(0, 1)
        left, right = value.args[:: -1 if value.op in ("sgt", "sge") else 1]
        low, high = (-FAR, FAR) if is_from_data(value) else self(right - left)
        if value.op in ("eq", "ne"):
            surely, perhaps = (low == 0) & (high == 0), (low <= 0) & (high >= 0)
            return Span(1 * surely, 1 * perhaps) if value.op == "eq" else Span(1 - perhaps, 1 - surely)
        gap = value.op in ("slt", "sgt")
        return Span(1 * (low >= gap), 1 * (high >= gap))


def is_from_data(value: Expr) -> bool:
    """Whether it depends on more than the inputs and the loop indices."""
    return not value.varies_only_with(SourceIndex)


def _by_constant(op: str, span: Span, constant: int) -> Span:
    is_open = (span.least <= -FAR) | (span.most >= FAR)
    if op in ("floordiv", "ashr"):
        divisor = constant if op == "floordiv" else 1 << min(constant, 62)
        return Span(np.where(is_open, -FAR, span.least // divisor), np.where(is_open, FAR, span.most // divisor))
    if op == "and":
        return Span(0, constant)
    wraps = is_open | (span.least // constant != span.most // constant)
    return Span(np.where(wraps, 0, span.least % constant), np.where(wraps, constant - 1, span.most % constant))


def _bounded(span: Span, operands: Iterable[Span]) -> Span:
    """Integers wrap around, so a value that may be very large may be anything."""
    is_open = reduce(np.logical_or, [(each.least <= -FAR) | (each.most >= FAR) for each in (span, *operands)])
    least, most = np.where(is_open, -FAR, span.least), np.where(is_open, FAR, span.most)
    return Span(least.astype(np.int64), most.astype(np.int64))
