"""Shapes of grids and blocks, as functions of the sizes of a launch."""

from collections.abc import Iterable, Sequence

from ...scop.affine import host_index
from ...scop.expr import ONE, Expr, Substitution, as_number, ceil_div, const, index, make, maximum, product, total
from ..analysis.loop_bounds import Range
from ..analysis.strides import contiguity
from ..plan.nodes import Kernel, Let, Loop, for_range
from .launch import Launch

MOST_BLOCKS = (2**31 - 1, 65535, 65535)
FIRST_BLOCK = host_index(99)
"""Of a launch by `in_grids`. A block's number is this plus its coordinate."""


def in_grids(blocks: Expr, kernel: Kernel) -> Loop:
    """The host covers what one grid cannot, since a loop inside the kernel would cost registers."""
    return for_range(FIRST_BLOCK, 0, blocks, [kernel], MOST_BLOCKS[0])


def log2_ceil(value: Expr, most: int) -> Expr:
    return total(as_number(value > const(1 << k)) for k in range(most))


def by_contiguity(launch: Launch) -> list[Range]:
    """The axes, first the one along which neighbouring threads should lie."""
    arrays = launch.space.scop.arrays
    names = sorted(launch.axes, key=lambda name: contiguity(launch.members, name, arrays))[::-1]
    return [launch.axes[name] for name in names]


def count_of(axes: Iterable[Range]) -> Expr:
    return product(axis.extent for axis in axes)


def tiles_of(axes: Sequence[Range], sizes: Sequence[Expr | int]) -> list[Range]:
    """The numbers of the tiles along each axis."""
    return [Range.up_to(index(f"t{k}"), ceil_div(axis.extent, sizes[k])) for k, axis in enumerate(axes)]


def at_either_end(size: Expr, axes: Sequence[Range]) -> Expr:
    """The larger of the values that `size` has at the first point of the axes and at the last."""
    first, last = ({axis.index: axis.stop - 1 if far else axis.start for axis in axes} for far in (False, True))
    return maximum(Substitution(first)(size), Substitution(last)(size))


def flattened(position: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """The number of a thread in its block or of a block in its grid, with x fastest."""
    return total(position[k] * product(shape[:k]) for k in range(3) if shape[k] is not ONE)


def unflatten(flat: Expr, axes: Sequence[Range]) -> list[Let]:
    """Bind the axes, the first of them fastest, from one number below the product of their extents."""
    steps = []
    for axis in axes[:-1]:
        steps.append(Let(axis.index, axis.start + make("urem", "i64", flat, axis.extent)))
        flat = make("udiv", "i64", flat, axis.extent)
    return [*steps, *(Let(axis.index, axis.start + flat) for axis in axes[-1:])]
