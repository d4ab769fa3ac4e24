"""The one rule for host code: before it uses elements of an array, it asks the table of buffers for them.

    x = a[i]            ->   ask_element(a[i], READ); x = a[i]
    a[i] = x            ->   ask_element(a[i], WRITE); a[i] = x; put(a[i])
    np.sort(a)          ->   ask(a, READ); np.sort(a)
    for i: a[i] = ...   ->   ask(a, WRITE); for i: a[i] = ...          if there is no region in the loop

This is done last, when numba's passes can no longer move anything. A call without a table pays one test each time.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from numba.core import cgutils, ir, types
from numba.np.arrayobj import get_array_memory_extents
from numba.parfors.parfor import Parfor, parfor_defs

from .cfg import add_block, retarget
from .host_uses import Element, HostUses, Uses, has_arrays
from .lowering.blocks import control_flow, liveness
from .lowering.markers import I64
from .rewrite import is_region_call


class Ask(ir.Stmt):
    """With an `element`, the next statement is the one that uses it."""

    def __init__(self, uses: Uses, loc: Any, element: Element | None = None) -> None:
        self.uses, self.loc, self.element = uses, loc, element

    def list_vars(self) -> list[Any]:
        return []


def insert_asks(blocks: dict[int, Any], typemap: Any, calltypes: Any) -> None:
    analysis, flow, live = HostUses(typemap, calltypes), control_flow(blocks), liveness(blocks)
    with_regions = {label for label, block in blocks.items() if any(map(is_region_call, block.find_exprs()))}
    covered: set[int] = set()
    for header, loop in sorted(flow.loops.items(), key=lambda item: -len(item[1])):
        if header not in covered and loop.isdisjoint(with_regions):
            covered |= loop
            statements = [each for label in sorted(loop) for each in _flattened(blocks[label].body)]
            if uses := _among(analysis.of(statements), live[header]):
                _ask_before(header, set(flow.predecessors[header]) - loop, uses, blocks)
    for label in set(flow.order) - covered:
        blocks[label].body = [each for statement in blocks[label].body for each in _with_ask(statement, analysis)]


def _ask_before(header: int, entries: set[int], uses: Uses, blocks: dict[int, Any]) -> None:
    loc = blocks[header].loc
    label = add_block(blocks, Ask(uses, loc), ir.Jump(header, loc))
    for entry in entries:
        retarget(blocks[entry], {header: label})


def _with_ask(statement: Any, analysis: HostUses) -> Iterator[Any]:
    uses = analysis.of(list(_flattened([statement])))
    if uses := _among(uses, parfor_defs(statement).usemap) if isinstance(statement, Parfor) else uses:
        yield Ask(uses, statement.loc, None if uses.beyond else analysis.element(statement))
    yield statement


def _flattened(statements: list[Any]) -> Iterator[Any]:
    for statement in statements:
        if isinstance(statement, Parfor):
            for block in (statement.init_block, *statement.loop_body.values()):
                yield from _flattened(block.body)
        elif not isinstance(statement, ir.Del):
            yield statement


def _among(uses: Uses | None, live: set[str]) -> Uses | None:
    """Other variables get their arrays from these, or new ones."""
    variables = {name: use for name, use in uses.variables.items() if name in live} if uses else {}
    return replace(uses, variables=variables) if uses and (variables or uses.beyond) else None


def spans(context: Any, builder: Any, type: Any, value: Any) -> Iterator[tuple[Any, Any]]:
    """The start and the stop of the memory of each array that is a member of a value."""
    if isinstance(type, types.Buffer):
        array = context.make_array(type)(context, builder, value)
        shape, strides = (cgutils.unpack_tuple(builder, each, type.ndim) for each in (array.shape, array.strides))
        yield get_array_memory_extents(context, builder, type, array, shape, strides, array.data)
    elif isinstance(type, types.BoundFunction):
        yield from spans(context, builder, type.this, value)
    elif has_arrays(type):
        for member, get in context.data_model_manager[type].traverse(builder):
            yield from spans(context, builder, member, get(value))


def element_span(lowering: Any, element: Element) -> tuple[Any, Any]:
    context, builder, type, index = lowering.context, lowering.builder, lowering.typeof(element.array), element.index
    if not isinstance(index, ir.Var):
        subscripts = [I64(each) for each in (index if isinstance(index, tuple) else [index])]
    else:
        kind, value = lowering.typeof(index.name), lowering.loadvar(index.name)
        is_tuple = isinstance(kind, types.BaseTuple)
        items = zip(cgutils.unpack_tuple(builder, value), kind, strict=True) if is_tuple else [(value, kind)]
        subscripts = [context.cast(builder, item, item_type, types.intp) for item, item_type in items]
    array = context.make_array(type)(context, builder, lowering.loadvar(element.array))
    start = builder.ptrtoint(cgutils.get_item_pointer(context, builder, type, array, subscripts, wraparound=True), I64)
    return start, builder.add(start, array.itemsize)
