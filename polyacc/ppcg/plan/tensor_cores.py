"""The matrix products that a warp does in one piece: which a chip has, and what they mean."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ...scop.expr import FLOATS, Expr, Substitution, const, index, make, select, var
from ...scop.fastmath import CONTRACT
from ...scop.narrow import BFLOAT16, FLOAT16, NarrowFloat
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
HALF_FORMATS = {"f16": FLOAT16, "bf16": BFLOAT16}


@dataclass(frozen=True)
class Instruction:
    """The product of a `rows` x `depth` and a `depth` x 8 matrix."""

    format: str
    rows: int
    depth: int
    factor_type: str
    """Before the factors are rounded to the format. `i16` is for those that have it already."""
    sum_type: str
    packed: int
    """The factors in one register."""
    is_exact: bool = False

    @staticmethod
    def best(format: str, architecture: int) -> Instruction | None:
        shapes = ((rows, depth) for first, rows, depth in _SHAPES[format] if architecture >= first)
        return next((Instruction(format, rows, depth, *_FORMATS[format]) for rows, depth in shapes), None)

    def exact(self) -> Instruction:
        """The same for factors that come from narrow floats, so that none is rounded."""
        return replace(self, factor_type="i16" if self.packed == 2 else self.factor_type, is_exact=True)

    @property
    def stored(self) -> NarrowFloat | None:
        """The format of factors that are given as its bits."""
        return HALF_FORMATS[self.format] if self.factor_type == "i16" else None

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
            value = as_multiplied(factor, self.instruction, signed)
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


@dataclass(frozen=True, eq=False)
class LoadMatrices(Primitive):
    """Each warp loads one, two or four matrices of 8 x 8 halves from shared memory into a stack memory (`ldmatrix`).

    Row r of matrix i begins at the `position` of lane `8i + r`, which is aligned to 16 bytes. For e below 2, lane
    `4g + t` gets `target[slots[i] + e]` = M[g, 2t + e], or M[2t + e, g] if the matrices are `transposed`.
    """

    target: str
    slots: tuple[int, ...]
    source: str
    position: Expr
    transposed: bool

    def __str__(self) -> str:
        kind = "transposed matrices" if self.transposed else "matrices"
        return f"{self.target}{list(self.slots)} = {kind} at {self.source}[{self.position}]"

    def spelled_out(self) -> list[Step]:
        thread, half, value = THREAD[0], index("m0"), var("m3", "i16")
        row, column = (thread % 32 // 4, thread % 4 * 2 + half)[:: -1 if self.transposed else 1]
        steps: list[Step] = []
        for number, slot in enumerate(self.slots):
            start = Substitution({thread: thread // 32 * 32 + 8 * number + row})(self.position)
            steps += [load(self.source, start + column, value), store(self.target, half + slot, value)]
        return [for_range(half, 0, 2, steps)]


def plus(a: Expr, b: Expr) -> Expr:
    return make("fadd", a.type, a, b, flags=frozenset({CONTRACT})) if a.type in FLOATS else a + b


def times(a: Expr, b: Expr) -> Expr:
    return make("fmul", a.type, a, b, flags=frozenset({CONTRACT})) if a.type in FLOATS else a * b


def widened(byte: Expr, signed: bool) -> Expr:
    return make("sext" if signed else "zext", "i32", byte)


def as_multiplied(factor: Expr, instruction: Instruction, signed: bool) -> Expr:
    """The value that the tensor cores take a factor for."""
    if half := HALF_FORMATS.get(instruction.format):
        return half.widen(factor if instruction.stored else half.shorten(factor))
    if instruction.format == "tf32":  # ties go away from zero
        rounded = make("bitcast", "i32", factor) + (1 << 12) & const(-1 << 13, "i32")
        return select(make("funo", "i1", factor, factor), factor, make("bitcast", "float", rounded))
    return widened(factor, signed) if instruction.format == "int8" else factor
