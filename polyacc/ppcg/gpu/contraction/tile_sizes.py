"""The sizes of a contraction's tile: those that were asked for, as far as registers and shared memory allow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ....abi.chip import Chip
from ....scop.effects import Store, accesses
from ....scop.expr import BYTES, index, postorder
from ....scop.functions import LIBM
from ....scop.partials import in_cell_type
from ...analysis.loop_bounds import Range
from ...analysis.nesting import Nest, instances
from ...mapping.accumulators import WARP
from ...mapping.launch import Launch
from ...plan.async_copy import VECTOR_BYTES
from ...plan.tensor_cores import Instruction
from .matching import Staged
from .operand_layout import OperandLayout
from .shapes import MatrixShape, Shape
from .staging import shared_elements

_EASY_WORDS, _MOST_WORDS = 64, 128
"""Registers for the cells of a thread's points: as many as leave room for several blocks, and as many as fit."""
_EASY_FETCHED, _MOST_FETCHED = 32, 64
"""The same for operands on their way to shared memory."""
_MOST_POINTS, _MOST_HEAVY_POINTS = 64, 16
_LIGHT_OPERATIONS = 24
_LEAST_DEPTH = 4
_DEPTHS = {"tf32": 32, "f16": 32, "bf16": 32, "int8": 64}


@dataclass(frozen=True)
class TileSizer:
    launch: Launch
    x: Range
    y: Range
    loops: Sequence[Staged]
    instruction: Instruction | None
    chip: Chip

    def layouts(self, shape: Shape) -> list[list[OperandLayout]]:
        axes, space = (self.x.index, self.y.index), self.launch.space
        return [
            [OperandLayout(space, operand, shape, self.chip, (*axes, index(nest.name))) for operand in loop.operands]
            for loop, nest in zip(self.loops, self._nests, strict=True)
        ]

    def shape(self) -> Shape | None:
        """None if there are so many operands that not even the smallest tile fits."""
        for tile in self._tiles():
            if not (shape := self._dealt(*tile)):
                continue
            for depth, stages, yielding in self._pipelines():
                candidate = replace(shape, depth=depth, stages=stages)
                if self._fits(layouts := self.layouts(candidate), candidate, easily=yielding):
                    return replace(candidate, stages=max(layout.buffers for phase in layouts for layout in phase))
        return None

    @property
    def _nests(self) -> list[Nest]:
        return [loop.part for loop in self.loops if isinstance(loop.part, Nest)]

    @property
    def words(self) -> int:
        """The registers that each point keeps while the loops run."""
        types = []
        for loop in self.loops:
            cells = [part.type for reduction in loop.accumulated for part in in_cell_type(reduction).identity]
            if self.instruction:  # only sums of integers are flushed on the way
                wide = [type for type in cells if type == "i64"]
                cells = [self.instruction.sum_type] * len(cells) + wide
            stores = (a for member in instances([loop.part]) for a in accesses(member.body) if isinstance(a, Store))
            types += cells or list({(a.array, a.subscripts): a.value.type for a in stores}.values())
        return max(sum(-(-BYTES[type] // 4) for type in types), 1)

    @property
    def is_light(self) -> bool:
        """Whether the loops' bodies are short enough to be repeated for many points and iterations."""
        staged = {operand.value for loop in self.loops for operand in loop.operands}
        effects = [effect for member in instances(self._nests) for effect in member.body]
        values = (effect.value for effect in effects if isinstance(effect, Store))
        nodes = [
            node for node in postorder(values, lambda node: node not in staged) if node.args and node not in staged
        ]
        costly = any(node.op.endswith(("div", "rem", "mod")) or node.value in LIBM for node in nodes)
        plain = len(effects) == len(list(accesses(effects)))
        return bool(self.instruction) or (plain and not costly and len(nodes) <= _LIGHT_OPERATIONS)

    def _points(self, words: int) -> int:
        most = min(words // self.words, _MOST_POINTS if self.is_light else _MOST_HEAVY_POINTS)
        if self.instruction and self.instruction.stored:  # or shared memory could not feed the tensor cores
            most = _MOST_WORDS // self.words
        return 1 << max(most, 1).bit_length() - 1

    def _tiles(self) -> Iterator[tuple[int, int]]:
        """The columns and rows that are wanted, and then ever fewer. Fast tensor cores need more reuse."""
        settings, fast = self.launch.space.settings, self.instruction and self.instruction.format != "f64"
        least = (8, 16) if self.instruction else (4, 4)
        usual = (128, 128 if self.words == 1 else 64) if fast else (64, 64)
        wanted = zip((settings.cta_n, settings.cta_m), usual, (self.x, self.y), least, strict=True)
        columns, rows = (max(given or _covering(size, axis.count), low) for given, size, axis, low in wanted)
        while True:
            yield columns, rows
            if (columns, rows) == least:
                return
            columns, rows = (columns // 2, rows) if columns >= rows or rows == least[1] else (columns, rows // 2)

    def _dealt(self, columns: int, rows: int) -> Shape | None:
        """Four warps if there is work for them, and more before the registers run short."""
        area, easy, most = columns * rows, self._points(_EASY_WORDS), self._points(_MOST_WORDS)
        if self.instruction and area <= 128 * min(most, 32):  # fewer points would reload each fragment too often
            easy = max(easy, min(most, 32))
        threads = max(min(area // easy, 256), min(area // 4, 128), min(area, WARP))
        threads *= 2 if area > threads * most and area <= 2 * threads * easy else 1
        if (points := area // threads) > most:
            return None
        if self.instruction:
            across, down = _near_square(threads // WARP, columns // 8, rows // 16, 2)
            wide, high = 4 * across, 8 * down
            return MatrixShape((wide, high), (columns // wide, rows // high), instruction=self.instruction)
        narrowest = min(BYTES[operand.value.type] for loop in self.loops for operand in loop.operands)
        across, down = _near_square(threads, columns, rows, 1)
        run = min(VECTOR_BYTES // narrowest, 4) if points > 1 else 1
        shape = Shape((across, down), (columns // across, rows // down), run=run)
        of_columns = (layout for phase in self.layouts(shape) for layout in phase if self.x.index in layout.lengths)
        # Reading narrower elements one by one would cost more than it saves.
        return replace(shape, interleaved=narrowest == 8 or all(layout.transposes for layout in of_columns))

    def _pipelines(self) -> Iterator[tuple[int, int, bool]]:
        """Depths and stages, with whether they have to leave room for other blocks. Our own choices give way first."""
        settings, least = self.launch.space.settings, self.instruction.depth if self.instruction else _LEAST_DEPTH
        usual = _DEPTHS.get(self.instruction.format, 16) if self.instruction else 16
        longest = max((self.launch.span(nest).count or usual) for nest in self._nests)
        depth, stages = max(settings.cta_k or _covering(usual, longest), least), settings.stages or 3
        for shallower in dict.fromkeys((depth, depth if settings.cta_k else max(depth // 2, least))):
            for fewer in dict.fromkeys((stages, settings.stages or 2)):
                yield shallower, fewer, True
        while depth >= least:
            yield from ((depth, fewer, False) for fewer in range(settings.stages or 2, min(stages, 2) - 1, -1))
            depth //= 2
        yield least, 1, False

    def _fits(self, layouts: list[list[OperandLayout]], shape: Shape, easily: bool) -> bool:
        fetched = max(sum(layout.registers for layout in phase) for phase in layouts)
        if fetched > (_EASY_FETCHED if easily or shape.size > 256 else _MOST_FETCHED):
            return False
        size = sum(count * BYTES[type] for type, count in shared_elements(layouts).items())
        blocks = 3 if shape.size <= 128 and self.words * shape.slots <= _EASY_WORDS else 2
        return size <= (self.chip.shared_bytes // blocks - 1024 if easily else self.chip.shared_bytes)


def _covering(size: int, count: int | None) -> int:
    """`size`, or the least power of two that covers `count` if that is smaller."""
    return size if count is None else min(size, 1 << (count - 1).bit_length())


def _near_square(parts: int, columns: int, rows: int, height: int) -> tuple[int, int]:
    """Cut columns and rows, which are `height` times as large, into `parts` pieces that are as square as may be."""
    across = down = 1
    while across * down < parts:
        if columns > across and (columns // across >= rows // down * height or rows == down):
            across *= 2
        else:
            down *= 2
    return across, down
