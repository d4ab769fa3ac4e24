"""Whether a function surely leaves its read-only arrays unchanged.

numba's types refuse `a[i] = x`, but not `a.flat[i] = x`, `a.sort()` or `np.add(b, 1, a)`, and functions such as
`np.ascontiguousarray` give a writable view. So the uses that only read are accepted by allow-list.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numba.core import ir, types

from ..call.specialization import Specialization
from .lowering.blocks import FITS, KEEP, STORES, TRIM
from .lowering.scalars import Code, is_phantom, is_plain

_READERS = """
    all amax amin any argmax argmin astype copy count_nonzero dot empty_like flatten full_like item max mean median min
    ones_like prod shape size std sum var where zeros_like
"""
"""NumPy's functions and the methods of arrays whose results are new. Only `np.dot` can be given an output."""
_READING: set[object] = {len, max, min, sum, np.linalg.norm, *_READERS.split()}
_READING |= {getattr(np, name) for name in _READERS.split() if hasattr(np, name)}
_VIEWING = {enumerate, zip, np.ndenumerate, np.transpose, "reshape", "transpose"}
COPYING_OPS = ("arrayexpr", "binop", "unary", TRIM)
REGROUPING_OPS = ("build_tuple", "cast", "pair_first", "pair_second", FITS, KEEP)
_VIEWING_OPS = ("exhaust_iter", "getattr", "getitem", "getiter", "iternext", "static_getitem")


def respects_read_only(code: Code) -> bool:
    return all(_only_reads(each, code.typemap, code.calltypes) for block in code.blocks.values() for each in block.body)


def _parts(type: Any) -> Iterator[Any]:
    """The types that a value is made of, or that it yields."""
    if isinstance(type, types.BaseTuple):
        inner = list(type)
    elif isinstance(type, types.Pair):
        inner = [type.first_type]
    elif isinstance(type, types.IteratorType):
        sources = getattr(type, "source_types", None) or [getattr(type, "source_type", type.yield_type)]
        inner = [type.yield_type, getattr(type, "array_type", type.yield_type), *sources]
    elif isinstance(type, types.BoundFunction | types.Optional):
        inner = [type.this if isinstance(type, types.BoundFunction) else type.type]
    else:
        inner = []
        yield type
    for each in inner:
        yield from _parts(each)


def _is_inert(type: Any) -> bool:
    is_range = isinstance(type, types.RangeType | types.RangeIteratorType | types.SliceType)
    return is_plain(type) or is_phantom(type) or is_range


def _is_read_only(type: Any) -> bool:
    return isinstance(type, types.Array) and not type.mutable


def _has_read_only(type: Any) -> bool:
    return any(map(_is_read_only, _parts(type)))


def _only_reads(statement: Any, typemap: Any, calltypes: Any) -> bool:
    """No value that can write to a read-only array comes of it either."""
    value = statement.value if isinstance(statement, ir.Assign) else statement
    used = value.list_vars() if isinstance(value, ir.Inst) else []
    if not any(_has_read_only(typemap[variable.name]) for variable in used) or isinstance(value, ir.Return | ir.Print):
        return True
    if isinstance(value, STORES):
        target = typemap[value.target.name]
        return isinstance(target, types.Array) and target.mutable
    if not isinstance(value, ir.Expr):
        return False
    if value.op in (*COPYING_OPS, *REGROUPING_OPS):
        return True
    if value.op == "inplace_binop":
        return not _has_read_only(typemap[value.lhs.name])
    result = typemap[statement.target.name]
    if value.op == "call":
        return _call_only_reads(typemap[value.func.name], calltypes[value], result)
    return value.op in _VIEWING_OPS and _adds_no_writer(result, [typemap[variable.name] for variable in used])


def _adds_no_writer(result: Any, operands: list[Any]) -> bool:
    """A writable array in the result has to be an item of a writable operand, or the copy that an array selects."""
    has_writable = len(operands) > 1 or isinstance(operands[0], types.BaseTuple | types.ZipType | types.EnumerateType)
    has_writable &= any(isinstance(part, types.Array) and part.mutable for each in operands for part in _parts(each))
    return all(
        _is_inert(part) or _is_read_only(part) or (has_writable and isinstance(part, types.Array))
        for part in _parts(result)
    )


def _call_only_reads(callee: Any, signature: Any, result: Any) -> bool:
    if isinstance(callee, types.Dispatcher):
        return _helper_only_reads(callee.dispatcher.overloads.get(tuple(signature.args)))
    function = _function(callee)
    if isinstance(function, np.ufunc) or function is np.dot:
        return not any(map(_has_read_only, signature.args[getattr(function, "nin", 2) :]))
    if function in _VIEWING:
        return _adds_no_writer(result, [getattr(callee, "this", types.none), *signature.args])
    return function in _READING


def _function(callee: Any) -> Any:
    """For a method of an array, its name."""
    function = getattr(callee, "typing_key", None)
    if not isinstance(callee, types.BoundFunction):
        return function
    if not isinstance(callee.this, types.Array):
        return None
    return function[1] if isinstance(function, tuple) else str(function).removeprefix("array.")  # or (Array, "sum")


def is_reader(callee: Any, call: Any) -> bool:
    """Whether a call surely writes to none of its arguments."""
    if isinstance(function := _function(callee), np.ufunc) or function in (np.dot, "dot"):
        inputs = getattr(function, "nin", 1 if function == "dot" else 2)
        return not call.vararg and len(call.args) + len(call.kws) <= inputs
    return function in _READING


def _helper_only_reads(compiled: Any) -> bool:
    if compiled and (ours := Specialization.of(compiled)):
        return ours.outline.respects_read_only
    code = Code.kept_by(compiled) if compiled else None
    return code is not None and respects_read_only(code)
