"""Privatised histograms: a copy for each block, in shared memory, where it is small enough.

atomic h[f(i)] += w   ->   clear copy; barrier; atomic copy[f(i)] += w; barrier; atomic h[:] += copy[:]
"""

from __future__ import annotations

from dataclasses import dataclass

from ...scop.expr import BYTES, FLOATS, TRUE, Expr, const, differs, dot, make, product, select
from ...scop.floats import Double, volume
from ...scop.partials import Partial, for_bins
from ...scop.reductions import Reduction
from ..analysis.loop_bounds import Range
from ..analysis.nesting import nests_in
from ..mapping.accumulators import atomically
from ..mapping.geometry import count_of, unflatten
from ..mapping.launch import Launch
from ..mapping.storage import row_major
from ..plan.nodes import Atomic, Barrier, If, Step, for_range, load, store, when

_SHARED_BYTES = 16 << 10
"""For all of a kernel's copies. It leaves room for as many blocks as a multiprocessor can have."""


def has_fixed_size(launch: Launch, reduction: Reduction) -> bool:
    array = launch.space.scop.arrays[reduction.updates[0].array]
    return bool(array.extents) and not array.scope


@dataclass(frozen=True)
class Histogram:
    launch: Launch
    partial: Partial
    copy: str
    fits: Expr

    @staticmethod
    def new(launch: Launch, reduction: Reduction, among: int) -> Histogram:
        """Counts are kept in 32 bits, as only those have an atomic addition of their own in shared memory."""
        space, (update,) = launch.space, reduction.updates
        type, fits = for_bins(reduction).type, TRUE
        if reduction.op == "add" and type == "i64" and update.value.op == "const" and not reduction.is_repeated:
            spans = map(launch.span, nests_in(launch.body.parts))
            lengths = (select(span.guard, span.extent + 1, 1) for span in spans)
            most = volume([count_of(launch.axes.values()), *lengths, const(min(abs(update.value.value), 2**31))])
            type, fits = "i32", Double(most) < 2**31
        capacity = _SHARED_BYTES // among // BYTES[type]
        fits &= Double(volume(space.scop.arrays[update.array].extents)) <= capacity
        return Histogram(launch, Partial(reduction, type), space.shared(type, capacity), fits)

    @property
    def _extents(self) -> tuple[Expr, ...]:
        return self.launch.space.scop.arrays[self.partial.reduction.updates[0].array].extents

    def clear(self, thread: Expr, threads: Expr) -> list[Step]:
        bin = self.launch.space.index()
        empty = store(self.copy, bin, self.partial.identity[0])
        return when(self.fits, [for_range(bin, thread, product(self._extents), [empty], threads), Barrier()])

    def contribute(self) -> list[Step]:
        def in_copy(atomic: Atomic) -> Step:
            bin = dot(atomic.subscripts, row_major(self._extents))
            term = make("trunc", self.partial.type, atomic.value)
            return If(self.fits, (Atomic(atomic.op, self.copy, (bin,), term),), (atomic,))

        return atomically(self.partial.reduction, in_copy)

    def flush(self, thread: Expr, threads: Expr) -> list[Step]:
        """A bin that the block left empty may not belong to the histogram at all, so it is not touched."""
        space, (update,), (empty,) = self.launch.space, self.partial.reduction.updates, self.partial.identity
        bin, value = space.index(), space.var(empty.type)
        axes = [Range.up_to(space.index(), extent) for extent in self._extents]
        term = value if value.type in FLOATS else make("sext", update.value.type, value)
        atomic = Atomic(self.partial.reduction.op, update.array, tuple(axis.index for axis in axes), term)
        body = (load(self.copy, bin, value), *when(differs(value, empty), [*unflatten(bin, axes[::-1]), atomic]))
        return when(self.fits, [Barrier(), for_range(bin, thread, product(self._extents), body, threads)])
