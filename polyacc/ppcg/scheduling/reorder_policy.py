"""Which orders of execution the options and the target allow us to change."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ...scop.dependences import Dependence, among, components
from ...scop.effects import Store
from ...scop.model import Access, Statement
from ...scop.names import SourceIndex
from ...scop.reductions import Reduction

_ATOMIC = ("add", "fadd", "and", "or", "xor", "smin", "smax", "umin", "umax")


@dataclass(frozen=True)
class ReorderPolicy:
    exact: bool

    elects_writers: ClassVar[bool] = True
    """Whether a scatter runs in parallel. If not, it is better to share out a loop inside it."""

    def may_reorder(self, reduction: Reduction | None) -> bool:
        return reduction is not None and not (self.exact and reduction.reorders_rounding)

    def may_be_atomic(self, reduction: Reduction) -> bool:
        return reduction.op in _ATOMIC and reduction.updates[0].value.type not in ("i1", "i8", "i16")

    def commutes(self, dependence: Dependence) -> bool:
        return dependence.commutes and self.may_reorder(dependence.first.reduction)

    def relaxes(self, dependence: Dependence, depth: int) -> bool:
        """Whether to schedule the loops from `depth` inwards as if the dependence were not there.

        That is for reductions which have no other parallelism: into one cell, or into cells that the
        data picks. The others keep their order here, and may be shared out within a block later.
        """
        if not self.commutes(dependence):
            return False
        ends, outer = (dependence.first, dependence.second), set(SourceIndex.first(depth))
        updates = (update for access in ends if access.reduction for update in access.reduction.updates)
        return all(is_fixed(update, outer) for update in updates) or any(map(self._scatters, ends))

    def _scatters(self, access: Access) -> bool:
        """Whether it is an atomic update of a cell that the model cannot predict. Others of that array then join it."""
        assert access.reduction
        by_data = not all(each.varies_only_with(SourceIndex) for each in access.reduction.updates[0].subscripts)
        scattered = by_data or not (access.digits or access.relation.is_single_valued())
        return scattered and self.may_be_atomic(access.reduction)

    def is_parallel(self, statement: Statement, nest: Sequence[Statement], found: list[Dependence], depth: int) -> bool:
        """Whether a loop is parallel for `statement` as written, once independent statements are split off."""
        members = [other for other in nest if other.shared_loops(statement) > depth]
        binding = [d for d in among(found, members, depth) if not self.relaxes(d, depth)]
        cycle = next(c for c in components(members, ((d.source, d.sink) for d in binding)) if statement in c)
        return not any(d.level == depth for d in among(binding, cycle))


def is_fixed(update: Store, known: set[str]) -> bool:
    """Whether the cell depends on nothing but the indices `known`."""
    return all(subscript.free <= known for subscript in update.subscripts)
