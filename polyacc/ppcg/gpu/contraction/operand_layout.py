"""How the threads of a block copy an operand from global memory, and its layout in shared memory."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeVar

from ....abi.chip import Chip
from ....scop.effects import accesses, operands, rewrite
from ....scop.expr import BYTES, ZERO, Expr, Substitution, const, index, maximal, postorder
from ...analysis.operands import Operand
from ...analysis.strides import stride
from ...mapping.accumulators import WARP
from ...mapping.workspace import Workspace
from ...plan.async_copy import ASYNC_ARCHITECTURE, ASYNC_BYTES, VECTOR_BYTES
from ...plan.nodes import THREAD
from .collapse_loops import Unwrapped, wraps
from .shapes import MatrixShape, Shape

NOWHERE = index("s9")
"""The second index of an operand that has only one."""
_SECTOR_BYTES = 32
_BANKS, _BANK_BYTES = 32, 4
_Number = TypeVar("_Number", int, Expr)


@dataclass(frozen=True, eq=False)
class OperandLayout:
    """Neighbouring threads fetch neighbouring elements `along` one index, in turns that also step `across`."""

    space: Workspace
    operand: Operand
    shape: Shape
    chip: Chip
    names: tuple[Expr, ...]
    """The indices x and y, and then that of the loop if there is one."""

    @cached_property
    def lengths(self) -> dict[Expr, int]:
        """Of the operand's two indices, the loop's first."""
        lengths = list(zip(self.names, (*self.shape.tile, self.shape.depth), strict=False))
        own = [(name, length) for name, length in lengths[2:] + lengths[:2] if name.value in self.operand.indices]
        return dict([(NOWHERE, 1), *own][-2:])

    @cached_property
    def along(self) -> Expr:
        loads, arrays = list(accesses(rewrite(self.operand.loads, Unwrapped()))), self.space.scop.arrays
        names = [name for name in reversed(self.lengths) if name is not NOWHERE]
        return min(names, key=lambda name: sum(stride(load, name.value, arrays) for load in loads))

    @property
    def across(self) -> Expr:
        return next(name for name in self.lengths if name is not self.along)

    @property
    def _order(self) -> tuple[Expr, ...]:
        """The rows and columns in shared memory. Threads that read vectors need a row for each iteration."""
        return (self.across, self.along) if isinstance(self.shape, MatrixShape) else tuple(self.lengths)

    @property
    def transposes(self) -> bool:
        return self._order[0] is self.along

    @property
    def _itemsize(self) -> int:
        return BYTES[self.operand.value.type]

    @cached_property
    def is_async(self) -> bool:
        """Whether it goes straight to shared memory, and not by way of registers."""
        if self.chip.architecture < ASYNC_ARCHITECTURE or self.shape.stages < 2 or not self.operand.is_plain:
            return False
        return self._itemsize in ASYNC_BYTES or (self._longest_vector > 1 and not self.transposes)

    @property
    def vector(self) -> int:
        """The elements that a thread fetches at once where they are aligned."""
        return 1 if self.is_async and self.transposes else self._longest_vector

    @cached_property
    def _longest_vector(self) -> int:
        load = self.operand.only_load
        if not load or len(self.names) < 3 or self.operand.value.type == "i1":
            return 1
        array, count = self.space.scop.arrays[load.array], VECTOR_BYTES // BYTES[load.result.type]
        if (array.buffer and array.buffer.parts > 1) or self.lengths[self.along] < count or load.result.type == "i1":
            return 1
        others = list(load.subscripts)
        contiguous = others.pop(array.contiguous_axis)
        return count if _is_run(contiguous, others, self.along, self.across) else 1

    @property
    def periods(self) -> list[Expr]:
        """The extents at which a collapsed index wraps around. A vector must not straddle one."""
        subscripts = (subscript for load in accesses(self.operand.loads) for subscript in load.subscripts)
        return [node.args[1] for node in postorder(subscripts) if wraps(node, self.along)]

    def lanes(self, vector: int) -> int:
        """The threads that lie side by side."""
        most = min(self.lengths[self.along] // vector, self.shape.size)
        if self.transposes and len(self.names) > 2:  # a few sectors of several rows spread over the banks
            return min(most, max(_SECTOR_BYTES // (vector * self._itemsize), 4))
        if self.across is self.names[-1] and self._divides(self.across):  # one iteration a thread, so one division
            return min(most, max(self.shape.size // self.lengths[self.across], 4))
        return most

    def _divides(self, name: Expr) -> bool:
        return any(wraps(node, name) for node in postorder([self.operand.value, *operands(self.operand.loads)]))

    def turns(self, vector: int) -> int:
        lanes = self.lanes(vector)
        return self.lengths[self.along] // (lanes * vector) * -(-self.lengths[self.across] * lanes // self.shape.size)

    def offsets(self, turn: Expr, vector: int, thread: Expr = THREAD[0]) -> dict[Expr, Expr]:
        """Where in the tile the thread's vector starts. In a block with threads to spare, that may be past its end."""
        lanes = self.lanes(vector)
        steps = self.lengths[self.along] // (lanes * vector)
        across = thread // lanes + turn // steps * (self.shape.size // lanes)
        return {
            self.along: (thread % lanes + turn % steps * lanes) * vector,
            self.across: self.shape.scattered(across) if self._gathers else across,
        }

    @property
    def _gathers(self) -> bool:
        """Elements that arrive one by one may as well lie as their readers want them."""
        return self.transposes and self.across is self.names[0]

    def _place(self, offsets: Mapping[Expr, Expr]) -> tuple[Expr, Expr]:
        row, column = (offsets.get(name, ZERO) for name in self._order)
        return row, self.shape.gathered(column) if self._gathers else column

    @cached_property
    def _padded(self) -> Padded:
        written, read = self.offsets(ZERO, self.vector), dict(zip(self.names, self.shape.first_read(), strict=False))
        most = VECTOR_BYTES // self._itemsize
        stored, loaded = 1 if self.transposes else min(self.vector, most), min(self.shape.run, most)
        reading = Pattern(*self._place(read), loaded)
        if isinstance(self.shape, MatrixShape) and self.shape.instruction.stored:  # eight rows make a matrix
            reading = Pattern(THREAD[0] % 8, ZERO, most)
        patterns = Pattern(*self._place(written), stored), reading
        return padded(self.lengths[self._order[1]], self._itemsize, max(stored, reading.count), *patterns)

    def position(self, offsets: Mapping[Expr, Expr]) -> Expr:
        return self._padded.position(*self._place(offsets))

    def shift(self, turn: Expr, vector: int) -> Expr:
        """How far a turn's position is from the first one's. All being powers of two, that is one for all threads."""
        return self.position(self.offsets(turn, vector, ZERO))

    @property
    def size(self) -> int:
        """The elements of one buffer, which ends where a vector may start."""
        unit = VECTOR_BYTES // self._itemsize
        return -(-self._padded.position(self.lengths[self._order[0]], 0) // unit) * unit

    @property
    def buffers(self) -> int:
        return self.shape.stages if self.is_async else min(self.shape.stages, 2)

    @property
    def registers(self) -> int:
        """The words that a thread holds between fetching and depositing."""
        words = sum(-(-BYTES[result.type] // 4) for result in self.operand.results)
        return 0 if self.is_async else self.turns(self.vector) * self.vector * words


def _is_run(contiguous: Expr, others: list[Expr], along: Expr, across: Expr) -> bool:
    """Whether only the contiguous subscript follows `along`, by steps of one, and nothing else that varies moves it."""

    def is_step(node: Expr) -> bool:
        return node is along or wraps(node, along)

    def is_fixed(node: Expr) -> bool:
        return along.value not in node.free or (node.op == "udiv" and node.args[0] is along)

    terms = maximal([contiguous], lambda node: node.op != "add")
    moving = [term for term in terms if not term.free.isdisjoint((along.value, across.value))]
    sums = (node for node in postorder([contiguous]) if node.op == "add")
    twice = any(all(along.value in arg.free for arg in node.args) for node in sums)
    leaves = maximal(others, lambda node: is_fixed(node) or is_step(node))
    return len(moving) == 1 and is_step(moving[0]) and not twice and all(map(is_fixed, leaves))


@dataclass(frozen=True)
class Padded:
    """Rows of `pitch` elements, with a gap of `skew` more after each `group` of them."""

    pitch: int
    group: int = 1
    skew: int = 0

    def position(self, row: _Number, column: _Number) -> _Number:
        return row * self.pitch + row // self.group * self.skew + column


@dataclass(frozen=True)
class Pattern:
    """One access by a warp: each thread takes `count` elements of a row, from a column on."""

    row: Expr
    column: Expr
    count: int = 1

    @property
    def places(self) -> list[tuple[int, int]]:
        lanes = (Substitution({THREAD[0]: const(lane)}) for lane in range(WARP))
        return [(at(self.row).value, at(self.column).value) for at in lanes]


@lru_cache(256)
def padded(length: int, itemsize: int, unit: int, *patterns: Pattern) -> Padded:
    """The least padding that gives the fewest bank conflicts. Rows start at multiples of `unit` elements."""
    gaps = [0, *(size // itemsize for size in (4, 8, 16, 32, 64) if size % (unit * itemsize) == 0)]
    layouts = [Padded(length + gap, group, skew) for gap in gaps for skew in gaps for group in (4, 2)[: 1 + bool(skew)]]
    accesses = [(pattern.places, pattern.count * itemsize) for pattern in patterns]
    conflicts: dict[Padded, int] = {}
    for layout in sorted(layouts, key=lambda layout: layout.position(4, 0)):
        addresses = (([layout.position(*place) * itemsize for place in places], size) for places, size in accesses)
        conflicts[layout] = sum(itertools.starmap(_conflicts, addresses))
        if not conflicts[layout]:
            break
    return min(conflicts, key=conflicts.__getitem__)


def _conflicts(addresses: Sequence[int], size: int) -> int:
    """The bank conflicts of a warp. Wide accesses go through the banks by half or quarter warps."""
    width = max(size, _BANK_BYTES)
    lanes = _BANKS * _BANK_BYTES // width
    groups = ({address // width for address in addresses[first : first + lanes]} for first in range(0, WARP, lanes))
    return sum(max(Counter(word % lanes for word in words).values()) - 1 for words in groups)
