"""End a region where the data has decided the length of an array, so that the next has that length as an input.

    y = f(x[mask])   ->   roomy = x[mask]                                a view of a buffer that is large enough
                          value = keep(roomy) if fits(roomy) else trim(roomy)
                          y = f(value)

`trim` copies, and is a region by itself. What numba's own code has made always fits.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from numba.core import cgutils, ir, types
from numba.core.runtime.nrtdynmod import _meminfo_struct_type
from numba.np.arrayobj import _array_copy

from .cfg import add_block, pending_temporaries
from .lowering.arrays import trimmed_type
from .lowering.blocks import FITS, KEEP, ROOMY, TRIM, is_in_try, liveness, op_of
from .lowering.lists import is_growable
from .lowering.scalars import Code
from .lowering.values import TEMPORARY
from .lowering.variables import user_name

_SIZED_BY_DATA = {np.argwhere, np.extract, np.flatnonzero, np.nonzero, np.unique, "array.nonzero"}
_MOST_ROOM = 2
"""A result keeps an allocation of up to so many times its size, as a list does. With a copy, numba would be faster."""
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
    if function is np.repeat or function == (types.Array, "repeat"):
        return isinstance(typemap[[*value.args, *dict(value.kws).values()][-1].name], types.Array)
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
    for block in list(blocks.values()):
        after = set[str]().union(*(live[target] for target in block.terminator.get_targets()))
        for statement, pending in list(_trims(block, after, code.typemap)):
            _branch(blocks, block, statement, pending, code.typemap)
    return replace(code, blocks=blocks), roomy


def _loosened(type: Any) -> Any:
    if isinstance(type, types.UniTuple):
        return types.UniTuple(_loosened(type.dtype), len(type))
    return type.copy(layout="A") if type.ndim > 1 else type


def _split(block: Any, statement: Any, typemap: Any) -> str:
    """A `fits` marks the place of the choice. That is late, so that several arrays share the wait for their lengths."""
    target, loc = statement.target, statement.loc
    roomy = ir.Var(block.scope, f"{user_name(target.name) or TEMPORARY}{ROOMY}{len(typemap)}", loc)
    typemap[roomy.name] = _loosened(typemap[target.name])
    position = next(k for k, each in enumerate(block.body) if each is statement)
    block.body[position] = ir.Assign(statement.value, roomy, loc)
    later = (k for k in range(position + 1, len(block.body)) if target.name in _mentioned(block.body[k]))
    block.body.insert(next(later, len(block.body) - 1), ir.Assign(ir.Expr(FITS, loc, value=roomy), target, loc))
    return str(roomy.name)


def _mentioned(statement: Any) -> list[str]:
    return [variable.name for variable in statement.list_vars()]


def _trims(block: Any, live: set[str], typemap: Any) -> Iterator[tuple[Any, list[str]]]:
    """The new ones, from the last, each with the other parts of the expression around it."""
    for statement in reversed(block.body):
        used = _mentioned(statement)
        if isinstance(statement, ir.Assign):
            used.remove(statement.target.name)
            live.discard(statement.target.name)
        live.update(used)
        if op_of(statement) == FITS and typemap[statement.target.name] != types.boolean:
            yield statement, pending_temporaries(live, typemap)


def _branch(blocks: dict[int, Any], block: Any, statement: Any, pending: Sequence[str], typemap: Any) -> None:
    """No region begins or ends within an expression, so what is `pending` is kept in variables meanwhile."""
    position = next(k for k, each in enumerate(block.body) if each is statement)
    loc, roomy = statement.loc, statement.value.value

    def variable(name: str, type: Any) -> Any:
        typemap[name := f"{name}.polyacc.{len(typemap)}"] = type
        return ir.Var(block.scope, name, loc)

    kept = [(ir.Var(block.scope, name, loc), variable(TEMPORARY, typemap[name])) for name in pending]
    value = variable(user_name(statement.target.name) or TEMPORARY, typemap[statement.target.name])
    restoring = (ir.Assign(new, old, loc) for old, new in [*kept, (statement.target, value)])
    rest = add_block(blocks, *restoring, *block.body[position + 1 :])
    arms = [
        add_block(blocks, ir.Assign(ir.Expr(op, loc, value=roomy), value, loc), ir.Jump(rest, loc))
        for op in (KEEP, TRIM)
    ]
    fits = variable("$fits", types.boolean)
    del block.body[position:]
    for old, new in kept:
        _keep(block.body, old, new)
    block.body += ir.Assign(statement.value, fits, loc), ir.Branch(fits, *arms, loc)


def _keep(body: list[Any], old: Any, new: Any) -> None:
    """If it can, `new` gets the expression itself. numba's parallel passes need that to be its only assignment."""
    for position, each in reversed(list(enumerate(body))):
        if op_of(each) not in (None, FITS) and each.target.name == old.name:
            body[position : position + 1] = ir.Assign(each.value, new, each.loc), ir.Assign(new, old, each.loc)
            return
    body.append(ir.Assign(old, new, old.loc))


def lower_on_host(context: Any, builder: Any, op: str, value: Any, given: Any, wanted: Any) -> Any:
    """`fits`, `keep` or `trim`, of an array or a tuple of them."""
    if isinstance(given, types.UniTuple):
        items, each = cgutils.unpack_tuple(builder, value), getattr(wanted, "dtype", None)
        results = [lower_on_host(context, builder, op, item, given.dtype, each) for item in items]
        return reduce(builder.and_, results) if op == FITS else context.make_tuple(builder, wanted, results)
    if op == TRIM:
        return _array_copy(context, builder, trimmed_type(wanted)(given), [value])
    if op == KEEP:
        context.nrt.incref(builder, given, value)
        return value
    return _fits(context.make_array(given)(context, builder, value), given.ndim, builder)


def _fits(array: Any, rank: int, builder: Any) -> Any:
    """Whether it has no gaps, and uses enough of its allocation.

    Only one axis is cut. If that is not the slowest, a longer stride reaches past the bytes of its elements.
    """
    used, record = builder.mul(array.nitems, array.itemsize), _meminfo_struct_type.as_pointer()
    size = builder.load(cgutils.gep_inbounds(builder, builder.bitcast(array.meminfo, record), 0, _MEMINFO_SIZE))
    fits = builder.icmp_signed("<=", size, builder.mul(used, used.type(_MOST_ROOM)))
    shape, strides = (cgutils.unpack_tuple(builder, each, rank) for each in (array.shape, array.strides))
    for extent, stride in zip(shape, strides, strict=True):
        fits = builder.and_(fits, builder.icmp_signed("<=", builder.mul(extent, stride), used))
    return builder.or_(fits, builder.icmp_signed("==", size, used))
