"""What goes into a region and what comes out, and where it lies in the frame.

A frame is an array of 64-bit words, filled by the caller:

    the scalars | for each buffer: address, owner, shape, strides in bytes | trap flag | the outputs

A narrower value lies at the start of its word.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from . import limits
from .expr import BYTES, Expr, input_


@dataclass(frozen=True)
class Scalar:
    name: str
    type: str


@dataclass(frozen=True)
class Buffer:
    """An array as numba has it. A complex element is `parts` = 2 values of `type`."""

    name: str
    type: str
    rank: int
    layout: str = "C"
    parts: int = 1
    is_new: bool = field(default=False, compare=False, repr=False)
    """Whether it is allocated for the region to yield, and so has no values to copy in or to take back."""
    alignment: int = field(default=0, compare=False, repr=False)
    """In bytes, if the model takes it to be less than that of `type`, as in a field of packed records."""
    rows: str = field(default="", compare=False, repr=False)
    """If it holds the elements of a list of arrays, the buffer that tells where each begins.

    Its first axis then counts the arrays and has a stride of 0. The caller sees to it that they overlap nothing.
    """

    @property
    def stored_shape(self) -> tuple[Expr, ...]:
        """The extents along which it takes memory."""
        return self.shape[1:] if self.rows else self.shape

    @property
    def unit(self) -> int:
        """The bytes that offsets in it count, and that its elements are aligned to."""
        return self.alignment or BYTES[self.type]

    @property
    def itemsize(self) -> int:
        return BYTES[self.type] * self.parts

    @property
    def address(self) -> Expr:
        return input_(f"{self.name}.data")

    @property
    def shape(self) -> tuple[Expr, ...]:
        return tuple(input_(f"{self.name}.shape[{axis}]") for axis in range(self.rank))

    @property
    def strides(self) -> tuple[Expr, ...]:
        return tuple(input_(f"{self.name}.strides[{axis}]") for axis in range(self.rank))

    @property
    def placement(self) -> tuple[Expr, ...]:
        """Two buffers that agree in these are the same array."""
        return self.address, *self.shape, *self.strides


@dataclass(frozen=True)
class Interface:
    scalars: tuple[Scalar, ...]
    buffers: tuple[Buffer, ...]
    outputs: tuple[Scalar, ...]

    @cached_property
    def inputs(self) -> tuple[Expr, ...]:
        """The words before the trap flag."""
        words = [input_(scalar.name, scalar.type) for scalar in self.scalars]
        for buffer in self.buffers:
            words += [buffer.address, input_(f"{buffer.name}.owner"), *buffer.shape, *buffer.strides]
        return tuple(words)

    @cached_property
    def word(self) -> dict[Expr, int]:
        return {value: k for k, value in enumerate(self.inputs)}

    @property
    def trap_word(self) -> int:
        return len(self.inputs)

    @property
    def words(self) -> int:
        return self.trap_word + 1 + len(self.outputs)


@dataclass(frozen=True)
class Assumption:
    """`broken` is a condition on the inputs. If it holds, `reason` says why the model does not apply."""

    broken: Expr
    reason: str
    line: int
    key: str | None = None
    """By which a variant can drop this assumption, if the model can do without it."""
    overlap: tuple[str, str] | None = None
    """The two buffers, if this assumes that they share no memory."""


@dataclass(frozen=True)
class Variant:
    """How to model a region again, for calls that broke an assumption of its first model."""

    dropped: frozenset[str] = frozenset()
    """Assumptions that are not to be made."""
    aliases: tuple[tuple[str, str], ...] = ()
    """Pairs of buffers of which the second is the very same array as the first."""

    def without(self, broken: Sequence[Assumption]) -> Variant:
        """Drop those of the broken assumptions that a model can do without."""
        return replace(self, dropped=self.dropped | {each.key for each in broken if each.key})

    def joining(self, broken: Sequence[Assumption], source: Source, are_one: Callable[[str, str], bool]) -> Variant:
        """Model overlapping buffers as one array if they are one, and the lowering does not need them apart."""
        aliases = {name: root for root, name in self.aliases}
        for pair in (each.overlap for each in broken if each.overlap):
            first, second = (aliases.get(name, name) for name in pair)
            joined = {name: first if root == second else root for name, root in {**aliases, second: first}.items()}
            separate = all(len({joined.get(name, name) for name in pair}) == len(pair) for pair in source.distinct)
            if first != second and separate and are_one(first, second):
                aliases = joined
        return replace(self, aliases=tuple(sorted((root, name) for name, root in aliases.items())))


def find_variant(
    broken_in: Callable[[Variant], Sequence[Assumption]],
    relax: Callable[[Variant, Sequence[Assumption]], Variant] = Variant.without,
) -> tuple[Variant, Sequence[Assumption]]:
    """Relax the first model until a call breaks none of its assumptions. Returns the last, and what it still breaks."""
    variant, broken = Variant(), broken_in(Variant())
    for _ in range(1, limits.VARIANTS_PER_REGION):
        if not broken or (relaxed := relax(variant, broken)) == variant:
            break
        variant, broken = relaxed, broken_in(relaxed)
    return variant, broken


@dataclass(frozen=True)
class Source:
    """A region as numba lowered it: an LLVM function with marker calls, and the tables they refer to."""

    function: str
    line: int
    llvm: str
    interface: Interface
    locals: tuple[Buffer, ...]
    """The arrays that the region allocates."""
    notes: tuple[str, ...]
    """The texts that markers refer to: names, and what it means if a `usually` fails."""
    distinct: frozenset[frozenset[str]]
    """Pairs of buffers whose lowering is right only if they are different arrays."""
