"""A chunk of a contraction's loop on the tensor cores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

from ....scop.expr import FLOATS, TRUE, Expr, ceil_div, const, select
from ....scop.reductions import Reduction
from ...mapping.accumulators import Accumulator
from ...plan.nodes import THREAD, If, Let, Step, load, rolled, store, unrolled, when
from ...plan.tensor_cores import MatrixProduct, as_multiplied, plus, times
from .products import Product, converted
from .shapes import MatrixShape
from .software_pipeline import Chunks
from .tile import CHUNK, SLOT, X, Y, in_groups

_EXACT_TERMS = 1 << 15
"""So many products of bytes add up in 32 bits without wrapping."""
_UNROLLED_STEPS = 4
_Number = TypeVar("_Number", int, Expr)


class MatrixLoop:
    """Sums that lack a factor, or whose type is not the cell's, are kept apart and flushed into the accumulators."""

    def __init__(
        self,
        chunks: Chunks,
        shape: MatrixShape,
        products: Sequence[Product],
        accumulators: Mapping[Reduction, Accumulator],
    ) -> None:
        self._chunks, self._space, self._shape, self._products = chunks, chunks.tile.space, shape, products
        self._stages = {stage.operand.value: stage for stage in chunks.stages}
        self._type = shape.instruction.sum_type
        self._sums = {product.reduction: accumulators[product.reduction].cells[0] for product in products}
        self._factors = {each.reduction: each.outer for each in products if each.outer}
        self._apart = {
            reduction: accumulators[reduction]
            for reduction in self._sums
            if accumulators[reduction].partial.type != self._type or reduction in self._factors
        }
        self._sums |= {reduction: self._space.stack(self._type, shape.slots) for reduction in self._apart}

    def steps(self, start: Expr, stop: Expr) -> list[Step]:
        chunks, shape, instance = self._chunks, self._shape, self._products[0].left.instance
        active = chunks.tile.at_point.visible([instance.points])
        complete = chunks.is_complete(instance, active)
        use: list[Step] = [self._whole()]
        if not self._ends_in_zeros:
            use = [If(chunks.is_full, tuple(use), (self._tail(),))]
        if complete is not TRUE:
            scanner = chunks.at_iteration.knowing(given=active if active.n_basic_set() == 1 else None)
            use = [If(complete, tuple(use), (self._pointwise(scanner.guard([instance.points])[0]),))]
        if any(accumulator.partial.type == "i64" for accumulator in self._apart.values()):
            period = _EXACT_TERMS // shape.depth >> (len(self._products) - 1).bit_length()
            use += when((chunks.number % period).equals(period - 1), [self._flush(), self._clear()])
        return [self._clear(), *chunks.pipeline(start, stop, use), self._flush()]

    def _clear(self) -> Step:
        zeros = [store(self._sums[reduction], SLOT, const(-0.0, self._type)) for reduction in self._apart]
        return unrolled(SLOT, self._shape.slots, zeros)

    def _flush(self) -> Step:
        steps: list[Step] = []
        for reduction, accumulator in self._apart.items():
            sum = self._space.var(self._type)
            steps.append(load(self._sums[reduction], SLOT, sum))
            if factor := self._factors.get(reduction):
                sum = times(factor, converted(sum, factor.type))
            steps += accumulator.add([converted(sum, accumulator.partial.type)])
        return unrolled(SLOT, self._shape.slots, steps)

    def _whole(self) -> Step:
        step, deep = self._space.index(), self._shape.instruction.depth
        steps = self._multiply(step * deep, None)
        return in_groups(self._space, step, self._shape.depth // deep, _UNROLLED_STEPS, steps)

    @property
    def _ends_in_zeros(self) -> bool:
        """Whether the copies fill the last chunk up with what changes no sum."""
        chunks = self._chunks
        plain = all(stage.operand.is_plain for stage in chunks.stages)
        return self._type not in FLOATS and plain and chunks.bounds.stop.free.isdisjoint(X.free | Y.free)

    def _tail(self) -> Step:
        """The last chunk. Past the end of the loop each product is -0.0, which changes no sum."""
        step, deep, length = self._space.index(), self._shape.instruction.depth, self._chunks.length
        return rolled(step, 0, ceil_div(length, deep), self._multiply(step * deep, length))

    def _multiply(self, first: Expr, length: Expr | None) -> list[Step]:
        """One instruction's depth, from the iteration `first` of the chunk on."""
        instruction, (columns, rows) = self._shape.instruction, self._shape.blocks
        steps: list[Step] = []
        for product in self._products:
            if instruction.stored and not length:
                left, fill_left = self._matrices(product.left.value, rows, first, is_left=True)
                right, fill_right = self._matrices(product.right.value, columns, first, is_left=False)
            else:
                one = const(1, instruction.factor_type)
                left, fill_left = self._fragments(product.left.value, product.scale, rows, first, length, -0.0)
                right, fill_right = self._fragments(product.right.value, one, columns, first, length, 0.0)
            sum = self._sums[product.reduction]
            steps += [*fill_left, *fill_right]
            steps.append(MatrixProduct(instruction, sum, left, right, rows, columns, product.signed))
        return steps

    def _fragments(
        self, operand: Expr, scale: Expr, blocks: int, first: Expr, length: Expr | None, padding: float
    ) -> tuple[str, list[Step]]:
        """A stack memory, and the steps that put a thread's factors of one side into it."""
        chunks, share, number = self._chunks, self._shape.instruction.share, self._space.index()
        x, y, k = self._shape.fragment(number // share, number % share)
        offsets = {chunks.tile.x.index: x, chunks.tile.y.index: y, chunks.bounds.index: first + k}
        memory, staged = self._space.stack(operand.type, blocks * share), self._space.var(operand.type)
        stored = self._shape.instruction.stored
        zero = stored.shorten(const(padding, "float")) if stored else const(padding, operand.type)
        value = select(first + k < length if length else TRUE, times(scale, staged), zero)
        steps = [chunks.read(self._stages[operand], offsets, staged), store(memory, number, value)]
        return memory, [unrolled(number, blocks * share, steps)]

    def _matrices(self, operand: Expr, blocks: int, first: Expr, is_left: bool) -> tuple[str, list[Step]]:
        """The same for halves, up to four matrices at a time. They arrive in the order of the product's registers."""
        chunks, share = self._chunks, self._shape.instruction.share
        memory, deep = self._space.stack(operand.type, blocks * share), share // 2
        high = min(4 // deep, blocks)

        def place(number: _Number) -> tuple[_Number, _Number]:
            """The block of a matrix, and which eight of the iterations it has."""
            return (number % high, number // high % deep) if is_left else (number // deep % high, number % deep)

        names, (block, part) = (chunks.tile.x.index, chunks.tile.y.index, chunks.bounds.index), place(THREAD[0] // 8)
        corner, steps = dict(zip(names, (*self._shape.corner(block), part * 8), strict=True)), []
        for lowest in range(0, blocks, high):
            shift = dict(zip(names, (const(8 * lowest), const(8 * lowest), first), strict=True))
            slots = tuple((lowest + b) * share + 2 * p for b, p in map(place, range(high * deep)))
            steps.append(chunks.read_matrices(self._stages[operand], corner, shift, memory, slots))
        return memory, steps

    def _pointwise(self, present: Expr) -> Step:
        """For a chunk on the edge of a triangle. Zeros cannot stand for what is missing, as `0 * inf` is no zero."""
        chunks, inner, instruction = self._chunks, self._space.index(), self._shape.instruction
        offsets = {chunks.bounds.index: inner, **chunks.tile.offsets}
        steps: list[Step] = []
        for product in self._products:
            left, right = (self._space.var(product.scale.type) for _ in range(2))
            steps.append(chunks.read(self._stages[product.left.value], offsets, left))
            steps.append(chunks.read(self._stages[product.right.value], offsets, right))
            factors = [times(product.scale, left), right]
            if factors[0].type not in FLOATS:
                factors = [as_multiplied(factor, instruction, product.signed[k]) for k, factor in enumerate(factors)]
            term = times(*factors)
            old, sum = self._space.var(self._type), self._sums[product.reduction]
            steps += [load(sum, SLOT, old), store(sum, SLOT, select(present, plus(old, term), old))]
        body = (Let(chunks.bounds.index, CHUNK + inner), *chunks.tile.each_point(steps))
        return rolled(inner, 0, chunks.length, body)
