"""Which buffers have to be copied to a device, and which back."""

import islpy as isl

from ..scop.dependences import union, unwritten_reads
from ..scop.expr import TRUE, Expr
from ..scop.model import Scop
from .plan import Transfer

_MOST_WRITES = 6
_MOST_CASES = 24


def transfers(scop: Scop) -> tuple[Transfer, ...]:
    return tuple(
        Transfer(array.buffer, _needs_upload(scop, name), name in scop.written)
        for name, array in scop.arrays.items()
        if array.buffer
    )


def _needs_upload(scop: Scop, name: str) -> Expr:
    """Unless the region writes every element before reading it, the old contents matter."""
    accesses = [access for statement in scop.statements for access in statement.accesses if access.array == name]
    writes = [access.relation.range() for access in accesses if access.writes and access.exact]
    if not writes or len(writes) > _MOST_WRITES or not accesses[0].writes or len(accesses) > 8 * _MOST_WRITES:
        return TRUE
    unwritten = scop.elements(name).subtract(union(writes))
    cases: isl.Set = union([unwritten.params(), *(reads.params() for reads in unwritten_reads(scop.statements, name))])
    return scop.from_isl.condition(cases) if cases.n_basic_set() <= _MOST_CASES else TRUE
