"""The assumptions about how the caller's arrays lie in memory."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from itertools import combinations

from .expr import BYTES, FALSE, ZERO, Expr, all_of, any_of, const, maximum, minimum, product, select, total
from .interface import Assumption, Buffer


def element_strides(buffer: Buffer) -> list[Expr]:
    """The strides, in the buffer's units. A complex array has one more, from one part to the other."""
    if buffer.rows:
        strides = [ZERO, const(buffer.itemsize // buffer.unit)]
    elif buffer.layout == "A":
        strides = [stride // buffer.unit for stride in buffer.strides]
    else:
        faster = (buffer.shape[k + 1 :] if buffer.layout == "C" else buffer.shape[:k] for k in range(buffer.rank))
        strides = [product(extents) * buffer.parts for extents in faster]
    return [*strides, const(BYTES[buffer.type] // buffer.unit)] if buffer.parts > 1 else strides


def span(buffer: Buffer) -> tuple[Expr, Expr]:
    """The first address of a buffer, and the one past its last."""
    if buffer.layout != "A":
        return buffer.address, buffer.address + product(buffer.shape) * buffer.itemsize
    reaches = [stride * (extent - 1) for stride, extent in zip(buffer.strides, buffer.shape, strict=True)]
    start = buffer.address + total(minimum(reach, 0) for reach in reaches)
    stop = buffer.address + total(maximum(reach, 0) for reach in reaches) + buffer.itemsize
    return start, select(is_empty(buffer), start, stop)


def stretch(buffer: Buffer, box: Sequence[tuple[Expr, Expr]]) -> tuple[Expr, Expr]:
    """The offset and the length of the memory from a box's first element to its last, in the buffer's units."""
    strides = element_strides(buffer)[: buffer.rank]
    ends = [(stride * start, stride * (stop - 1)) for stride, (start, stop) in zip(strides, box, strict=True)]
    first, last = (total(pick(*pair) for pair in ends) for pick in (minimum, maximum))
    return first, select(
        any_of(start >= stop for start, stop in box), ZERO, last - first + buffer.itemsize // buffer.unit
    )


def as_aligned(buffer: Buffer, dropped: Set[str]) -> Buffer:
    """With the alignment that a variant still assumes."""
    units = (unit for unit in _alignments(buffer) if _alignment_key(buffer, unit) not in dropped)
    unit = next(units, 1)
    return replace(buffer, alignment=unit) if unit < buffer.unit else buffer


def _alignments(buffer: Buffer) -> list[int]:
    """Those that can be assumed of it, from the greatest on."""
    return [unit for unit in (8, 4, 2) if unit <= buffer.unit] if _may_be_packed(buffer) else [buffer.unit]


def _alignment_key(buffer: Buffer, unit: int) -> str | None:
    return f"`{buffer.name}` is aligned to {unit} bytes" if _may_be_packed(buffer) else None


def _may_be_packed(buffer: Buffer) -> bool:
    """A field of records has strides of its own."""
    return buffer.layout == "A" and not buffer.rows


def layout_assumptions(
    buffers: Sequence[Buffer], written: set[str], aliases: Sequence[tuple[Buffer, Buffer]], line: int
) -> Iterator[Assumption]:
    """Elements are aligned, and no byte that is written belongs to two of them."""
    for first, second in aliases:
        same = all_of(a.equals(b) for a, b in zip(first.placement, second.placement, strict=True))
        yield Assumption(~same, f"`{first.name}` and `{second.name}` are not one array", line)
    for buffer in buffers:
        offsets = [buffer.address, *(buffer.strides if buffer.layout == "A" else ())]
        for unit in _alignments(buffer):
            misaligned, key = any_of(~(offset % unit).equals(0) for offset in offsets), _alignment_key(buffer, unit)
            yield Assumption(misaligned, f"the elements of `{buffer.name}` are not aligned", line, key)
        if buffer.name in written and buffer.layout == "A" and not buffer.rows:
            yield Assumption(_overlaps_itself(buffer), f"the elements of `{buffer.name}` overlap one another", line)
    for first, second in combinations((each for each in buffers if not each.rows), 2):
        if first.name in written or second.name in written:
            (start, stop), (other_start, other_stop) = span(first), span(second)
            overlap = (maximum(start, other_start) < minimum(stop, other_stop)) & ~_interleave(first, second)
            reason = f"`{first.name}` and `{second.name}` overlap in memory. If the old values were meant, pass a copy"
            yield Assumption(overlap, reason, line, overlap=(first.name, second.name))


def is_empty(buffer: Buffer) -> Expr:
    return any_of(extent.equals(0) for extent in buffer.shape)


def _interleave(first: Buffer, second: Buffer) -> Expr:
    """Whether each lies in the gaps of the other, as two fields of an array of records do, or `a[::2]` and `a[1::2]`.

    Modulo one of the strides, their addresses then fall into two intervals that do not meet.
    """
    if first.layout != "A" or second.layout != "A":
        return FALSE
    cases = []
    for period in (
        maximum(maximum(stride, ZERO - stride), 1) for stride in max(first.strides, second.strides, key=len)
    ):
        (start, width), (other_start, other_width) = _folded(first, period), _folded(second, period)
        distance = (other_start - start) % period
        cases.append((distance >= width) & (distance + other_width <= period))
    return any_of(cases)


def _folded(buffer: Buffer, period: Expr) -> tuple[Expr, Expr]:
    """The start and the length of its span, without the axes whose strides are multiples of `period`."""
    axes = zip(buffer.strides, buffer.shape, strict=True)
    reaches = [select((stride % period).equals(0), ZERO, stride * (extent - 1)) for stride, extent in axes]
    start = buffer.address + total(minimum(reach, 0) for reach in reaches)
    return start, total(maximum(reach, ZERO - reach) for reach in reaches) + buffer.itemsize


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
