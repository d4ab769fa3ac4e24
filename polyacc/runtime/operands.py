"""The arrays of one launch, as its frame and its binary describe them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from ..abi.binary import Transfer
from .boxes import Box, Packing
from .host_buffers import Extent, HostBuffer
from .owners import Owner
from .program import ProbeResult, Program, Words


class Reuse(NamedTuple):
    """What the caller expects of a region's arrays after it. A wrong guess costs only copies."""

    lasting: bool = False
    """Whether other launches may follow before a commit."""
    repeats: bool = False
    """Whether this region is likely to be among them."""
    rewritten: frozenset[str] = frozenset()
    """The buffers that a repeated region is likely to write."""
    own: Callable[[int], Owner] | None = None
    """Takes a reference to an owner in a frame. Without it, the caller keeps the arrays alive."""


ONCE = Reuse()


class Operand(NamedTuple):
    name: str
    word: int
    """Where it starts in the frame."""
    address: int
    owner: int
    written: bool
    solid: bool
    needed: Box | None
    changed: Box | None
    packing: Packing
    extent: Extent | None
    """None if it has no elements."""
    strides: Sequence[int] | None
    """Those on the device, if they differ."""
    is_new: bool = False
    """Whether it has been allocated for this launch, and has no values."""

    def within(self, buffers: Iterable[HostBuffer]) -> Operand:
        """A view of an array that is on the device becomes a use of all that array."""
        whole = self.extent and next((each for each in buffers if each.holds(self.extent, self.packing.itemsize)), None)
        if not whole or self.is_new:
            return self
        box = whole.packing.whole
        changed = box if self.written else None
        return self._replace(
            solid=False, needed=box, changed=changed, packing=whole.packing, extent=whole.extent, strides=None
        )

    def place(self, frame: Words, buffer: HostBuffer) -> None:
        """Make the frame describe the device's copy."""
        frame[self.word] = buffer.address + self.address - buffer.extent.address
        if self.strides:
            frame[self.word + 2 + len(self.strides) : self.word + 2 + 2 * len(self.strides)] = self.strides


class NewArray(NamedTuple):
    """One that host code has allocated for a launch, in C order."""

    owner: int
    extent: Extent
    packing: Packing
    whole: Box


def new_arrays(places: Iterable[tuple[slice, int]], frame: Sequence[int]) -> list[NewArray]:
    """Those that have elements. `places` are the words of each up to its strides, with the size of an element."""
    return [array for words, itemsize in places if (array := _new_array(itemsize, *frame[words]))]


@lru_cache(256)
def _new_array(itemsize: int, address: int, owner: int, *shape: int) -> NewArray | None:
    """The host's allocator gives a loop the same few addresses again and again."""
    packing = Packing(shape or (1,), itemsize)
    return NewArray(owner, Extent.gapless(address, packing.size), packing, packing.whole) if all(shape) else None


def operands(program: Program, frame: Words, answers: ProbeResult) -> list[Operand]:
    words, found = frame.tolist(), []
    for transfer, (upload, *ends) in zip(program.binary.transfers, answers.transfers, strict=True):
        k = program.binary.interface.word[transfer.buffer.address]
        address, owner, *layout = words[k : k + 2 + 2 * transfer.buffer.rank]
        packing, extent, strides = _locate(transfer, address, *layout)
        needed = packing.box(*ends[: len(ends) // 2]) if upload else None
        changed = packing.box(*ends[len(ends) // 2 :]) if transfer.written else None
        uses = transfer.written, transfer.solid, needed, changed
        name, is_new = transfer.buffer.name, transfer.buffer.is_new
        found.append(Operand(name, k, address, owner, *uses, packing, extent, strides, is_new))
    return found


@lru_cache(256)
def _locate(transfer: Transfer, address: int, *layout: int) -> tuple[Packing, Extent | None, Sequence[int] | None]:
    buffer = transfer.buffer
    shape, strides = layout[: buffer.rank], layout[buffer.rank :]
    packing = Packing.of(buffer, shape, strides)
    if 0 in shape:
        return packing, None, None
    if buffer.layout == "A" and buffer.rank:
        packed = [stride * (extent > 1) for stride, extent in zip(packing.strides, packing.shape, strict=True)]
        if any(ours not in (0, theirs) for ours, theirs in zip(packed, strides, strict=True)):
            return packing, Extent(address, buffer.itemsize, packing.shape, strides), packed
    return packing, Extent.gapless(address, packing.size), None
