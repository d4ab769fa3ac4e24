"""The host's part in a region that appends: how much room to try first, and how the items get into a list."""

from __future__ import annotations

from functools import reduce
from typing import Any

import islpy as isl
from numba.core import cgutils, types
from numba.cpython.listobj import ListInstance
from numba.np.arrayobj import load_item

from ...scop.counting import count
from ...scop.expr import Expr, Substitution, const, make
from ...scop.floats import Double, float_total, volume
from ...scop.limits import PARAMETER_MAGNITUDE
from ...scop.model import Scop
from ...scop.work import has_opaque_loop
from .lowering.lists import numbers_in

_LEAST_ROOM, _ROOM_PER_ELEMENT, _LAST_CHANCE = 1 << 16, 4, 16
"""Items. A region that changes the caller's arrays cannot run twice, and gets so many times more."""


def first_room(scop: Scop, name: str) -> Expr:
    """As many rows as there can be appends, unless that is far more than the region has elements or iterations."""
    key = next((key for key, array in scop.arrays.items() if array.buffer and array.buffer.name == name), None)
    if key is None:  # no append can happen, as in `[0 for i in range(0)]`
        return const(1)
    writers = [each for each in scop.statements if any(store.array == key for store in each.stores)]
    given = {key: array.buffer for key, array in scop.arrays.items() if array.buffer and not array.buffer.is_new}
    outermost = (each.domain.project_out(isl.dim_type.set, 1, each.depth - 1) for each in writers if each.depth)
    sizes = [*(volume(each.shape) for each in given.values()), *(count(d, scop.parameters).estimate for d in outermost)]
    factor = 1 if scop.written.isdisjoint(given) else _LAST_CHANCE
    largest = reduce(Double.at_least, map(Double, sizes), Double.of(0))
    room = (largest * _ROOM_PER_ELEMENT + _LEAST_ROOM) * factor
    if not any(map(has_opaque_loop, writers)):
        appends = (
            count(each.domain, scop.parameters).estimate
            for each in writers
            for store in each.stores
            if store.array == key and store.effect.subscripts[1:2] in ((), (const(0),))
        )
        room = room.at_most(Double(float_total(appends, 1)))
    # The domain of an unconditional append ends with the room, which is yet to be chosen.
    return Substitution({scop.arrays[key].extents[0]: const(PARAMETER_MAGNITUDE)})(make("fptosi", "i64", room.node))


def column_types(type: Any) -> Any:
    """Of what a region yields for a list of this type."""
    return types.Tuple([types.Array(number, 1, "C") for number in numbers_in(type.dtype)])


def length(context: Any, builder: Any, items: Any, type: Any) -> Any:
    if isinstance(type, types.List):
        return ListInstance(context, builder, type, items).size
    return context.compile_internal(builder, _length, types.intp(type), [items])


def extend(context: Any, builder: Any, items: Any, type: Any, columns: Any) -> None:
    """Append an item for each row of the columns."""
    kinds = column_types(type)
    values = zip(kinds, cgutils.unpack_tuple(builder, columns), strict=True)
    arrays = [context.make_array(kind)(context, builder, value) for kind, value in values]

    def item(row: Any) -> Any:
        numbers = (
            load_item(context, builder, kind, builder.gep(array.data, [row]))
            for kind, array in zip(kinds, arrays, strict=True)
        )

        def packed(part: Any) -> Any:
            is_tuple = isinstance(part, types.BaseTuple)
            return context.make_tuple(builder, part, [packed(each) for each in part]) if is_tuple else next(numbers)

        return packed(type.dtype)

    if isinstance(type, types.List):
        instance = ListInstance(context, builder, type, items)
        before = instance.size
        with builder.if_then(cgutils.is_not_null(builder, arrays[0].nitems)):
            instance.resize(builder.add(before, arrays[0].nitems))
        with cgutils.for_range(builder, arrays[0].nitems) as loop:
            instance.inititem(builder.add(before, loop.index), item(loop.index), incref=False)
    else:
        with cgutils.for_range(builder, arrays[0].nitems) as loop:
            context.compile_internal(builder, _append, types.none(type, type.dtype), [items, item(loop.index)])


def _length(items: Any) -> int:
    return len(items)


def _append(items: Any, item: Any) -> None:
    items.append(item)
