"""The assumptions about how the caller's arrays lie in memory."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from .expr import BYTES, ZERO, Expr, all_of, any_of, const, maximum, minimum, product, select, total
from .interface import Assumption, Buffer


def element_strides(buffer: Buffer) -> list[Expr]:
    """The strides, counted in values of `buffer.type`. A complex array has one more, of 1."""
    if buffer.layout == "A":
        strides = [stride // BYTES[buffer.type] for stride in buffer.strides]
    else:
        faster = (buffer.shape[k + 1 :] if buffer.layout == "C" else buffer.shape[:k] for k in range(buffer.rank))
        strides = [product(extents) * buffer.parts for extents in faster]
    return [*strides, const(1)] if buffer.parts > 1 else strides


def span(buffer: Buffer) -> tuple[Expr, Expr]:
    """The first address of a buffer, and the one past its last."""
    if buffer.layout != "A":
        return buffer.address, buffer.address + product(buffer.shape) * buffer.itemsize
    reaches = [stride * (extent - 1) for stride, extent in zip(buffer.strides, buffer.shape, strict=True)]
    start = buffer.address + total(minimum(reach, 0) for reach in reaches)
    stop = buffer.address + total(maximum(reach, 0) for reach in reaches) + buffer.itemsize
    return start, select(is_empty(buffer), start, stop)


def stretch(buffer: Buffer, box: Sequence[tuple[Expr, Expr]]) -> tuple[Expr, Expr]:
    """The offset and the length of the memory from a box's first element to its last, in values of `buffer.type`."""
    strides = element_strides(buffer)[: buffer.rank]
    ends = [(stride * start, stride * (stop - 1)) for stride, (start, stop) in zip(strides, box, strict=True)]
    first, last = (total(pick(*pair) for pair in ends) for pick in (minimum, maximum))
    return first, select(any_of(start >= stop for start, stop in box), ZERO, last - first + buffer.parts)


def layout_assumptions(
    buffers: Sequence[Buffer], written: set[str], aliases: Sequence[tuple[Buffer, Buffer]], line: int
) -> Iterator[Assumption]:
    """Elements are aligned, and no byte that is written belongs to two of them."""
    for first, second in aliases:
        same = all_of(a.equals(b) for a, b in zip(first.placement, second.placement, strict=True))
        yield Assumption(~same, f"`{first.name}` and `{second.name}` are not one array", line)
    for buffer in buffers:
        offsets = [buffer.address, *(buffer.strides if buffer.layout == "A" else ())]
        misaligned = any_of(~(offset % BYTES[buffer.type]).equals(0) for offset in offsets)
        yield Assumption(misaligned, f"the elements of `{buffer.name}` are not aligned", line)
        if buffer.name in written and buffer.layout == "A":
            yield Assumption(_overlaps_itself(buffer), f"the elements of `{buffer.name}` overlap one another", line)
    for first, second in combinations(buffers, 2):
        if first.name in written or second.name in written:
            (start, stop), (other_start, other_stop) = span(first), span(second)
            overlap = maximum(start, other_start) < minimum(stop, other_stop)
            reason = f"`{first.name}` and `{second.name}` overlap in memory"
            yield Assumption(overlap, reason, line, overlap=(first.name, second.name))


def is_empty(buffer: Buffer) -> Expr:
    return any_of(extent.equals(0) for extent in buffer.shape)


def _overlaps_itself(buffer: Buffer) -> Expr:
    """False if each stride steps over all that the smaller strides reach."""
    axes = [
        (maximum(stride, ZERO - stride), extent) for stride, extent in zip(buffer.strides, buffer.shape, strict=True)
    ]
    clashes = []
    for k, (stride, extent) in enumerate(axes):
        covered = total(select(other <= stride, other * (n - 1), ZERO) for other, n in axes[:k] + axes[k + 1 :])
        clashes.append((extent > 1) & (stride < covered + buffer.itemsize))
    return any_of(clashes) & ~is_empty(buffer)
