"""Live-in and live-out analysis: which parts of the buffers have to be copied to a device, and which back."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import islpy as isl

from ...abi.binary import Bounds, Transfer
from ...scop.affine import dimensions
from ...scop.budget import TooIntricate, operation_limit
from ...scop.dependences import union, unwritten_reads
from ...scop.expr import FALSE, TRUE, ZERO, Expr, const, maximum, minimum, select
from ...scop.from_isl import FromIsl, one_axis
from ...scop.interface import Buffer
from ...scop.model import Access, Scop, accesses_to
from ..plan.nodes import Plan

_MOST_WRITES = 6
_MOST_CASES = 24
_MOST_OPERATIONS = 300_000
"""Of isl's, for the boxes of one buffer. Past them, it is copied whole."""
_AT_LEAST = isl.Map("{ [i] -> [j] : j >= i }")
_NOWHERE = const(2**62), const(-(2**62))
"""The ends of an axis of an empty box, which leave the hull with another box as it is."""


def transfers(scop: Scop) -> tuple[Transfer, ...]:
    """All of each buffer goes in, and all of a written one comes back."""
    return tuple(
        Transfer(buffer, FALSE if buffer.is_new else TRUE, name in scop.written, _whole(buffer), _whole(buffer))
        for name, array in scop.arrays.items()
        if (buffer := array.buffer)
    )


def minimise_transfers(plan: Plan, scop: Scop, partial: bool) -> Plan:
    """Leave out the uploads that nothing depends on, and with `partial` the elements outside a box.

    for j in range(1, m): b[k, j] = a[k, j - 1]    ->    in: a[k:k+1, 0:m-1]    out: b[k:k+1, 1:m]
    """
    names = {array.buffer: name for name, array in scop.arrays.items()}
    return replace(plan, transfers=tuple(_least(scop, names[t.buffer], t, partial) for t in plan.transfers))


def bound_writes(plan: Plan, scop: Scop) -> Plan:
    """For a plan that works in place, and so copies only what it may have to take back."""
    names = {array.buffer: name for name, array in scop.arrays.items()}

    def boxed(transfer: Transfer) -> Transfer:
        writes = [access for access in accesses_to(scop.statements, names[transfer.buffer]) if access.writes]
        solid = _is_solid(scop, transfer.buffer, writes)
        with suppress(TooIntricate), operation_limit(_MOST_OPERATIONS):
            changed = _bounds(scop, transfer.buffer, [access.relation.range() for access in writes])
            return replace(transfer, changed=changed, solid=solid)
        return transfer

    return replace(plan, transfers=tuple(boxed(each) if each.written else each for each in plan.transfers))


def _is_solid(scop: Scop, buffer: Buffer, accesses: Sequence[Access]) -> bool:
    """Whether the box around all that may be written is surely written, at any sizes."""
    writes = [access for access in accesses if access.writes]
    if not (sure := [access.relation.range() for access in writes if access.exact]):
        return False
    with suppress(TooIntricate), operation_limit(_MOST_OPERATIONS):
        reached = union(access.relation.range() for access in writes)
        box = isl.Set.from_params(reached.params())
        for axis in range(buffer.rank):
            line = one_axis(reached, axis).remove_divs().reset_tuple_id()
            box = box.flat_product(line.apply(_AT_LEAST).intersect(line.apply(_AT_LEAST.reverse())))
        box = box.flat_product(isl.Set("{ [part] : 0 <= part < 2 }")) if buffer.parts > 1 else box
        box = box.intersect_params(scop.context) if scop.context else box
        return bool(box.is_subset(union(sure).reset_tuple_id()))
    return False


def _least(scop: Scop, name: str, transfer: Transfer, partial: bool) -> Transfer:
    if transfer.buffer.is_new:
        return replace(transfer, needed=(_NOWHERE,) * transfer.buffer.rank, solid=True)
    # A convergence loop may end before it has written anything.
    accesses = [replace(a, exact=False) if s.until else a for s in scop.statements for a in s.accesses_to(name)]
    sure = _sure_writes(accesses)
    reads = unwritten_reads(scop.statements, name) if sure else (a.relation for a in accesses if not a.writes)
    old = [relation.range() for relation in reads]
    if partial and transfer.buffer.rank:
        solid = _is_solid(scop, transfer.buffer, accesses)
        with suppress(TooIntricate), operation_limit(_MOST_OPERATIONS):
            changed = _bounds(scop, transfer.buffer, [access.relation.range() for access in accesses if access.writes])
            gaps = _has_gaps(scop, transfer.buffer, changed, sure) if sure else TRUE
            needed = _hull(_bounds(scop, transfer.buffer, old), _provided(gaps, changed))
            return replace(transfer, needed=needed, changed=changed, solid=solid)
    if not sure:
        return transfer
    return replace(transfer, upload=_any_point(scop.from_isl, [scop.elements(name).subtract(union(sure)), *old]))


def _sure_writes(accesses: Sequence[Access]) -> list[isl.Set]:
    """The elements that are written whatever the data, if it looks worth finding out what that spares."""
    writes = [access.relation.range() for access in accesses if access.writes and access.exact]
    is_simple = 0 < len(writes) <= _MOST_WRITES and len(accesses) <= 8 * _MOST_WRITES
    return writes if is_simple and accesses[0].writes else []


def _any_point(from_isl: FromIsl, sets: Iterable[isl.Set]) -> Expr:
    """A condition that holds if one of the sets has a point, and perhaps otherwise too."""
    cases: isl.Set = union(points.params() for points in sets)
    return from_isl.condition(cases) if cases.n_basic_set() <= _MOST_CASES else TRUE


def _whole(buffer: Buffer) -> Bounds:
    return tuple((ZERO, extent) for extent in buffer.shape)


def _provided(condition: Expr, box: Bounds) -> Bounds:
    return tuple((select(condition, start, _NOWHERE[0]), select(condition, stop, _NOWHERE[1])) for start, stop in box)


def _hull(first: Bounds, second: Bounds) -> Bounds:
    return tuple((minimum(a[0], b[0]), maximum(a[1], b[1])) for a, b in zip(first, second, strict=True))


def _bounds(scop: Scop, buffer: Buffer, sets: Sequence[isl.Set]) -> Bounds:
    """A box around some elements. A subscript that depends on data can be anywhere along its axis."""
    if not sets:
        return (_NOWHERE,) * buffer.rank
    box = []
    for axis, extent in enumerate(buffer.shape):
        line = union(one_axis(points, axis).remove_divs() for points in sets)
        if line.is_bounded():
            first, last = scop.from_isl.bounds(line, 0)
            box.append((maximum(first, 0), minimum(last + 1, extent)))
        else:
            box.append((ZERO, extent))
    return _provided(scop.from_isl.condition(line), tuple(box))


def _has_gaps(scop: Scop, buffer: Buffer, box: Bounds, sure: Sequence[isl.Set]) -> Expr:
    """Whether an element of the box may stay unwritten, so that its old value has to make the round trip."""
    ends = {f"_{end}{axis}": value for axis, pair in enumerate(box) for end, value in zip("ab", pair, strict=True)}
    inside = [f"_a{axis} <= i{axis} < _b{axis}" for axis in range(buffer.rank)]
    inside += [f"0 <= i{buffer.rank} < {buffer.parts}"] * (buffer.parts > 1)
    elements = isl.Set(f"[{', '.join(ends)}] -> {{ [{dimensions(len(inside))}] : {' and '.join(inside)} }}")
    return _any_point(FromIsl({**scop.parameters, **ends}), [elements.subtract(union(sure).reset_tuple_id())])
