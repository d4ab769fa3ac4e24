"""How the statements of a loop go through memory, which decides along which loop the vectors lie."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..ppcg.analysis.nesting import Nest, Part, instances, nests_in
from ..ppcg.analysis.strides import FAR, stride
from ..ppcg.mapping.launch import Launch
from ..scop.effects import Load, Store, While, accesses
from ..scop.expr import BYTES
from ..scop.names import SCHEDULED
from .processor import Processor

_SHORT = 8
_MOST_LANES = 16


class Patterns:
    def __init__(self, launch: Launch, processor: Processor) -> None:
        self._launch, self._processor, self._arrays = launch, processor, launch.space.scop.arrays
        self._counts: dict[Nest, int | None] = {}

    def is_short(self, nest: Nest) -> bool:
        """Whether the loop and those in it have a few iterations each, and are best written out."""
        if nest not in self._counts:
            self._counts[nest] = self._launch.span(nest).count
        return (self._counts[nest] or FAR) < _SHORT and not self.long_loops(nest.parts)

    def long_loops(self, parts: Sequence[Part]) -> list[Nest]:
        return [part for part in parts if isinstance(part, Nest) and not self.is_short(part)]

    def innermost(self, parts: Sequence[Part]) -> list[Nest]:
        """The long loops that have no others in them."""
        return [nest for nest in nests_in(parts) if not self.is_short(nest) and not self.long_loops(nest.parts)]

    def lanes(self, parts: Sequence[Part]) -> int:
        """As many as a vector holds of the elements that are stored."""
        stores = (access for access in self._accesses(parts) if isinstance(access, Store))
        widest = max((BYTES[store.value.type] for store in stores), default=8)
        narrowest = min((BYTES[self._arrays[a.array].type] for a in self._elements(parts)), default=widest)
        return min(self._processor.vector_bytes // max(narrowest, widest // 2), _MOST_LANES)

    def is_light(self, parts: Sequence[Part]) -> bool:
        """Whether several vectors of each value would still fit the registers."""
        return len(list(self._accesses(parts))) <= 8

    def has_opaque_reads(self, parts: Sequence[Part]) -> bool:
        return any(access.in_bounds and self._in_opaque_loop(access) for access in self._accesses(parts))

    def is_contiguous(self, parts: Sequence[Part], name: str) -> bool:
        """Whether few accesses, and no stores, would have to be made lane by lane along `name`."""
        steps = [(access, self._step(access, name)) for access in self._elements(parts)]
        scattered = [access for access, step in steps if step > 1]
        whole = sum(step == 1 for _, step in steps)
        cost = sum(4 if access.in_bounds else 2 for access in scattered)
        return cost <= whole and all(isinstance(access, Load) for access in scattered)

    def only_reads(self, parts: Sequence[Part]) -> bool:
        """Whether all that changes from one iteration to the next is loaded."""
        return not any(isinstance(a, Store) and any(s.free for s in a.subscripts) for a in self._elements(parts))

    def streams(self, nest: Nest, name: str) -> bool:
        """Whether all that changes in the loop is contiguous along `name`, or the same for all its values."""
        moving = (a for a in self._elements([nest]) if self._moves(a, nest))
        return all(stride(access, name, self._arrays) <= 1 for access in moving)

    def crosses_rows(self, nest: Nest, name: str) -> bool:
        """Whether the loop goes down the columns of something whose rows lie along `name`."""
        return any(
            stride(access, name, self._arrays) == 1 and stride(access, nest.name, self._arrays) == FAR
            for access in self._elements([nest])
        )

    def shares_loads(self, nest: Nest, name: str) -> bool:
        """Whether the loop runs over something that is the same for all values of `name`."""
        return any(self._step(a, nest.name) and not self._step(a, name) for a in self._elements([nest]))

    def is_transposed(self, parts: Sequence[Part], name: str, others: Sequence[str]) -> bool:
        """Whether something is contiguous along one of the `others`, and far from it along `name`."""
        far = (access for access in self._elements(parts) if stride(access, name, self._arrays) == FAR)
        return any(stride(access, other, self._arrays) == 1 for access in far for other in others)

    def _moves(self, access: Load | Store, nest: Nest) -> bool:
        return any(self._step(access, loop.name) for loop in nests_in([nest]))

    def _step(self, access: Load | Store, name: str) -> int:
        """Unlike `stride`, this counts on nothing that is only known at run time."""
        buffer, distance = self._arrays[access.array].buffer, stride(access, name, self._arrays)
        picked = not all(subscript.varies_only_with(*SCHEDULED) for subscript in access.subscripts)
        if picked and not self._in_opaque_loop(access):
            return FAR
        return FAR if distance and buffer and (buffer.layout == "A" or buffer.parts > 1) else distance

    def _in_opaque_loop(self, access: Load | Store) -> bool:
        """`suits_vectors` sees to it that the lanes agree on what the data picks there."""
        return any(isinstance(e, While) and access in e.body for member in self._launch.members for e in member.body)

    def _elements(self, parts: Sequence[Part]) -> Iterator[Load | Store]:
        """The accesses to arrays that are not kept in registers."""
        private = self._launch.space.private
        return (a for a in self._accesses(parts) if private.get(a.array, a.subscripts))

    @staticmethod
    def _accesses(parts: Sequence[Part]) -> Iterator[Load | Store]:
        return (access for instance in instances(parts) for access in accesses(instance.body))
