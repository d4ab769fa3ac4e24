"""Give an array whose length the data decides a region that finds it, and another that has its length as an input.

    y = f(x[mask])   ->   roomy = x[mask]          a region ends here, with a view of a buffer that is large enough
                          y = f(trim(roomy))       the next begins, and copies from the view or just reads it

On the host, numba's own code makes the array, and `trim` finds nothing to do.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numba.core import cgutils, ir, types
from numba.core.runtime.nrtdynmod import _meminfo_struct_type
from numba.np.arrayobj import _array_copy

from .cfg import pending_temporaries
from .lowering.arrays import trimmed_type
from .lowering.blocks import ROOMY, TRIM, is_in_try, liveness, op_of
from .lowering.lists import is_growable
from .lowering.scalars import Code
from .lowering.values import TEMPORARY
from .lowering.variables import user_name

_SIZED_BY_DATA = {np.argwhere, np.extract, np.flatnonzero, np.nonzero, "array.nonzero"}
_MEMINFO_SIZE = 4
"""The field of numba's record of an allocation that has its bytes."""


def sized_by_data(statements: Iterable[Any], code: Code) -> Iterator[str]:
    """The variables to which these statements assign such an array, or a tuple of them."""
    for each in statements:
        if op_of(each) in ("getitem", "call") and ROOMY not in each.target.name and _has_data_size(each, code):
            yield each.target.name


def _has_data_size(assignment: Any, code: Code) -> bool:
    value, typemap, result = assignment.value, code.typemap, code.typemap[assignment.target.name]
    if not isinstance(result.dtype if isinstance(result, types.UniTuple) else result, types.Array):
        return False
    if value.op == "getitem":
        index = typemap[value.index.name]
        items = index if isinstance(index, types.BaseTuple) else [index]
        return any(isinstance(item, types.Array) and item.dtype == types.boolean for item in items)
    function, args = getattr(typemap[value.func.name], "typing_key", None), [typemap[arg.name] for arg in value.args]
    if function is np.array or function is np.asarray:
        return any(map(is_growable, args[:1]))
    return len(args) == 1 if function is np.where else function in _SIZED_BY_DATA


def with_trims(code: Code, variables: set[str]) -> tuple[Code, dict[str, str]]:
    """A copy in which these variables are trimmed, and the name of the roomy variable of each. The type map grows."""
    blocks, roomy = {label: block.copy() for label, block in code.blocks.items()}, {}
    for block in (each for each in blocks.values() if not is_in_try(each)):
        for statement in [each for each in block.find_insts(ir.Assign) if each.target.name in variables]:
            if op_of(statement) in ("getitem", "call"):
                roomy[statement.target.name] = _split(block, statement, code.typemap)
    live = liveness(blocks)
    for block in blocks.values():
        after = set[str]().union(*(live[target] for target in block.terminator.get_targets()))
        _name_pending(block, after, code.typemap)
    return replace(code, blocks=blocks), roomy


def _loosened(type: Any) -> Any:
    if isinstance(type, types.UniTuple):
        return types.UniTuple(_loosened(type.dtype), len(type))
    return type.copy(layout="A") if type.ndim > 1 else type


def _split(block: Any, statement: Any, typemap: Any) -> str:
    """The trim comes as late as it can, so that several arrays share the wait for their lengths."""
    target, loc = statement.target, statement.loc
    roomy = ir.Var(block.scope, f"{user_name(target.name) or TEMPORARY}{ROOMY}{len(typemap)}", loc)
    typemap[roomy.name] = _loosened(typemap[target.name])
    position = next(k for k, each in enumerate(block.body) if each is statement)
    block.body[position] = ir.Assign(statement.value, roomy, loc)
    later = (k for k in range(position + 1, len(block.body)) if target.name in _mentioned(block.body[k]))
    block.body.insert(next(later, len(block.body) - 1), ir.Assign(ir.Expr(TRIM, loc, value=roomy), target, loc))
    return str(roomy.name)


def _mentioned(statement: Any) -> list[str]:
    return [variable.name for variable in statement.list_vars()]


def _name_pending(block: Any, live: set[str], typemap: Any) -> None:
    """No region ends within an expression, so what is pending at a trim is kept in variables meanwhile."""
    for position in reversed(range(len(block.body))):
        statement = block.body[position]
        if isinstance(statement, ir.Assign):
            live.discard(statement.target.name)
            live.update(variable.name for variable in statement.list_vars() if variable is not statement.target)
        else:
            live.update(_mentioned(statement))
        if op_of(statement) == TRIM:
            block.body[position : position + 1] = _around(statement, pending_temporaries(live, typemap), typemap)


def _around(trim: Any, pending: Sequence[str], typemap: Any) -> list[Any]:
    before, after = [], []
    for name in pending:
        old, new = (ir.Var(trim.target.scope, each, trim.loc) for each in (name, f"value.polyacc.{len(typemap)}"))
        typemap[new.name] = typemap[name]
        before.append(ir.Assign(old, new, trim.loc))
        after.append(ir.Assign(new, old, trim.loc))
    return [*before, trim, *after]


def lower_trim(context: Any, builder: Any, value: Any, given: Any, wanted: Any) -> Any:
    """For the host. An array that fills its allocation is the result already."""
    if isinstance(given, types.UniTuple):
        items = cgutils.unpack_tuple(builder, value)
        return context.make_tuple(
            builder, wanted, [lower_trim(context, builder, item, given.dtype, wanted.dtype) for item in items]
        )
    array, result = context.make_array(given)(context, builder, value), cgutils.alloca_once_value(builder, value)
    record = builder.bitcast(array.meminfo, _meminfo_struct_type.as_pointer())
    size = builder.load(cgutils.gep_inbounds(builder, record, 0, _MEMINFO_SIZE))
    with builder.if_else(builder.icmp_signed("==", size, builder.mul(array.nitems, array.itemsize))) as (full, roomy):
        with full:
            context.nrt.incref(builder, given, value)
        with roomy:
            builder.store(_array_copy(context, builder, trimmed_type(wanted)(given), [value]), result)
    return builder.load(result)
