"""The matrix products that a warp does in one piece: which a chip has, and what they mean."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...scop.expr import FLOATS, Expr, const, index, make, select, var
from ...scop.fastmath import CONTRACT
from .nodes import THREAD, Barrier, Loop, Primitive, Step, for_range, load, store

_FORMATS = {
    "f64": ("double", "double", 1),
    "tf32": ("float", "float", 1),
    "f16": ("float", "float", 2),
    "bf16": ("float", "float", 2),
    "int8": ("i8", "i32", 4),
}
"""The last three fields of each format's `Instruction`."""
_SHAPES = {
    "f64": ((90, 16, 4), (80, 8, 4)),
    "tf32": ((80, 16, 8),),
    "f16": ((80, 16, 16), (75, 16, 8)),
    "bf16": ((80, 16, 16),),
    "int8": ((80, 16, 32), (75, 8, 16)),
}
"""The first architecture, the rows and the depth of each instruction, the best first."""


@dataclass(frozen=True)
class Instruction:
    """The product of a `rows` x `depth` and a `depth` x 8 matrix."""

    format: str
    rows: int
    depth: int
    factor_type: str
    """Before the factors are rounded to the format."""
    sum_type: str
    packed: int
    """The factors in one register."""

    @staticmethod
    def best(format: str, architecture: int) -> Instruction | None:
        shapes = ((rows, depth) for first, rows, depth in _SHAPES[format] if architecture >= first)
        return next((Instruction(format, rows, depth, *_FORMATS[format]) for rows, depth in shapes), None)

    @property
    def share(self) -> int:
        """A lane's part of the depth."""
        return self.depth // 4


@dataclass(frozen=True, eq=False)
class MatrixProduct(Primitive):
    """Each warp adds L times R to S, which has `rows` x `columns` blocks of 8 x 8. The whole block takes part.

    `sum`, `left` and `right` are stack memories. With n for the instruction's share and h below that, lane `4g + t`
    has `left[nr + h]` = L[8r + g, nt + h], `right[nc + h]` = R[nt + h, 8c + g] and, for e below 2,
    `sum[2(columns r + c) + e]` = S[8r + g, 8c + 2t + e]. Factors are first rounded to the instruction's format.
    """

    instruction: Instruction
    sum: str
    left: str
    right: str
    rows: int
    columns: int
    signed: tuple[bool, bool]
    """For each side, if the factors are integers."""
    synchronises = True

    def __str__(self) -> str:
        return f"{self.sum} += {self.left} @ {self.right} in {self.instruction.format}"

    @property
    def factors(self) -> int:
        """Of one lane."""
        return (self.rows + self.columns) * self.instruction.share

    def spelled_out(self, exchange: str) -> list[Step]:
        """The same in plain steps, with a shared memory that holds `factors` values of the sums' type a thread."""
        thread, share, type = THREAD[0], self.instruction.share, self.instruction.sum_type
        number, cell, k = index("m0"), index("m1"), index("m2")
        factor = var("m3", self.instruction.factor_type)
        left, right, old = (var(f"m{n}", type) for n in (4, 5, 6))

        def publish(memory: str, first: int, blocks: int, signed: bool) -> Loop:
            place = thread * self.factors + first * share + number
            value = _as_multiplied(factor, self.instruction.format, signed)
            return for_range(number, 0, blocks * share, [load(memory, number, factor), store(exchange, place, value)])

        def published(first_lane: Expr, block: Expr) -> Expr:
            return (first_lane + k // share) * self.factors + block * share + k % share

        row, column = cell // (2 * self.columns), cell // 2 % self.columns
        term = (
            load(exchange, published(thread // 4 * 4, row), left),
            load(exchange, published(thread // 32 * 32 + (thread % 4 * 2 + cell % 2) * 4, column + self.rows), right),
            load(self.sum, cell, old),
            store(self.sum, cell, plus(old, times(left, right))),
        )
        depth = for_range(k, 0, self.instruction.depth, term)
        return [
            publish(self.left, 0, self.rows, self.signed[0]),
            publish(self.right, self.rows, self.columns, self.signed[1]),
            Barrier(),
            for_range(cell, 0, 2 * self.rows * self.columns, [depth]),
            Barrier(),
        ]


def plus(a: Expr, b: Expr) -> Expr:
    return make("fadd", a.type, a, b, flags=frozenset({CONTRACT})) if a.type in FLOATS else a + b


def times(a: Expr, b: Expr) -> Expr:
    return make("fmul", a.type, a, b, flags=frozenset({CONTRACT})) if a.type in FLOATS else a * b


def widened(byte: Expr, signed: bool) -> Expr:
    return make("sext" if signed else "zext", "i32", byte)


def _as_multiplied(factor: Expr, format: str, signed: bool) -> Expr:
    """The value that the tensor cores take a factor for."""
    match format:
        case "int8":
            return widened(factor, signed)
        case "tf32":
            return _shortened(factor, 13, ties_to_even=False)
        case "bf16":
            return _shortened(factor, 16, ties_to_even=True)
        case "f16":
            return _to_half(factor)
    return factor


def _shortened(value: Expr, dropped: int, ties_to_even: bool) -> Expr:
    """A float rounded to nearest, so that its last `dropped` bits are zeros."""
    bits = make("bitcast", "i32", value)
    tie = bits // (1 << dropped) % 2 if ties_to_even else 1
    rounded = (bits + ((1 << dropped - 1) - 1) + tie) & const(-1 << dropped, "i32")
    return select(make("funo", "i1", value, value), value, make("bitcast", "float", rounded))


def _to_half(value: Expr) -> Expr:
    """The nearest float16. Its subnormal numbers are as far apart as the floats just above one half."""
    size, half = make("call", "float", value, value="fabs"), const(0.5, "float")
    subnormal = make("fsub", "float", plus(size, half), half)
    rounded = select(make("folt", "i1", size, const(2**-14, "float")), subnormal, _shortened(size, 13, True))
    bounded = select(make("foge", "i1", size, const(65520, "float")), const(math.inf, "float"), rounded)
    return make("call", "float", bounded, value, value="copysign")
