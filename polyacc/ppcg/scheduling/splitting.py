"""Index-set splitting: cut a statement's domain where a dependence turns round."""

from collections.abc import Iterator, Sequence

import islpy as isl

from ...scop.dependences import Dependence
from ...scop.model import Statement

_MOST_PIECES = 9


def split_at_pivots(nest: Sequence[Statement], found: list[Dependence], depth: int) -> list[Statement] | None:
    """Split a lone statement at the planes to which its dependences are tied, if there are any.

        for i: A[i] = f(A[k])   ->   for i < k: ...;   i = k: ...;   for i > k: ...

    In Floyd-Warshall, every dependence within a round starts or ends in row k or in column k.
    """
    if len(nest) != 1:
        return None
    (statement,) = nest
    pieces = [statement.domain]
    for level in range(depth, statement.depth):
        parts = (part for d in found if d.level == level for part in d.relation.get_basic_maps())
        planes = [plane for part in parts for plane in _pivots(part, statement, depth, level)]
        if planes and len(pieces) * 3 <= _MOST_PIECES:
            cuts = (planes[0].neg().pos_set(), planes[0].zero_set(), planes[0].pos_set())
            pieces = [part for piece in pieces for cut in cuts if not (part := piece.intersect(cut)).is_empty()]
    if len(pieces) == 1:
        return None
    return [statement.restricted(piece.coalesce(), f"{statement.name}_{k}") for k, piece in enumerate(pieces)]


def _pivots(pairs: isl.BasicMap, statement: Statement, depth: int, level: int) -> Iterator[isl.PwAff]:
    """The functions `i[level] - f(outer indices)` that are zero at one end of all the pairs."""
    for ends in (pairs.domain(), pairs.range()):
        for constraint in ends.affine_hull().remove_divs().get_constraints():
            involved = [k for k in range(depth, statement.depth) if constraint.involves_dims(isl.dim_type.set, k, 1)]
            if constraint.is_equality() and involved == [level]:
                yield isl.PwAff.from_aff(constraint.get_aff())
