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
from .lowering.blocks import control_flow, liveness, loops_without
from .lowering.markers import I64
from .rewrite import blocks_with_regions


class Ask(ir.Stmt):
    """With an `element`, the next statement is the one that uses it."""

    def __init__(self, uses: Uses, loc: Any, element: Element | None = None) -> None:
        self.uses, self.loc, self.element = uses, loc, element

    def list_vars(self) -> list[Any]:
        return []


def insert_asks(blocks: dict[int, Any], typemap: Any, calltypes: Any) -> None:
    analysis, flow, live = HostUses(typemap, calltypes, blocks), control_flow(blocks), liveness(blocks)
    loops = loops_without(flow, blocks_with_regions(blocks))
    for header, loop in loops.items():
        body = [statement for label in sorted(loop) for statement in blocks[label].body]
        if asks := _hoisted(body, live[header], blocks[header].loc, analysis):
            label = add_block(blocks, *asks, ir.Jump(header, blocks[header].loc))
            for entry in set(flow.predecessors[header]) - loop:
                retarget(blocks[entry], {header: label})
    for label in set(flow.order).difference(*loops.values()):
        blocks[label].body = [each for statement in blocks[label].body for each in _with_ask(statement, analysis)]


def _with_ask(statement: Any, analysis: HostUses) -> Iterator[Any]:
    if isinstance(statement, Parfor):
        yield from _hoisted([statement], parfor_defs(statement).usemap, statement.loc, analysis)
    elif not isinstance(statement, ir.Del) and (uses := analysis.of([statement])):
        yield Ask(uses, statement.loc, None if uses.beyond else analysis.element(statement))
    yield statement


def _hoisted(body: list[Any], live: set[str], loc: Any, analysis: HostUses) -> list[Any]:
    """What goes before a loop. Its other variables get their arrays from the `live` ones or globals, or new ones."""
    statements = list(flattened(body))
    if not (uses := analysis.of(statements)):
        return []
    inner = uses.variables.keys() - live
    loads = [each for each in statements if analysis.loads_global(each) and each.target.name in inner]
    inner -= {each.target.name for each in loads}
    variables = {name: use for name, use in uses.variables.items() if name not in inner}
    return [*loads, Ask(replace(uses, variables=variables), loc)] if variables or uses.beyond else []


def flattened(statements: list[Any]) -> Iterator[Any]:
    """With the statements of each parfor in its place."""
    for statement in statements:
        if isinstance(statement, Parfor):
            for block in (statement.init_block, *statement.loop_body.values()):
                yield from flattened(block.body)
        elif not isinstance(statement, ir.Del):
            yield statement


def spans(context: Any, builder: Any, type: Any, value: Any) -> Iterator[tuple[Any, Any]]:
    """The start and the stop of the memory of each array that is a member of a value."""
    if isinstance(type, types.Buffer):
        array = context.make_array(type)(context, builder, value)
        shape, strides = (cgutils.unpack_tuple(builder, each, type.ndim) for each in (array.shape, array.strides))
        yield get_array_memory_extents(context, builder, type, array, shape, strides, array.data)
    elif isinstance(type, types.Record):
        start = builder.ptrtoint(value, I64)
        yield start, builder.add(start, I64(type.size))
    elif isinstance(type, types.BoundFunction):
        yield from spans(context, builder, type.this, value)
    elif has_arrays(type):
        for member, get in context.data_model_manager[type].traverse(builder):
            yield from spans(context, builder, member, get(value))


def element_span(lowering: Any, element: Element) -> tuple[Any, Any]:
    context, builder, type, index = lowering.context, lowering.builder, lowering.typeof(element.array), element.index
    if isinstance(type, types.Record):
        start = builder.add(builder.ptrtoint(lowering.loadvar(element.array), I64), I64(type.offset(index)))
        return start, builder.add(start, I64(context.get_abi_sizeof(context.get_data_type(type.typeof(index)))))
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
