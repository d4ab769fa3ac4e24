"""Keep reference counts out of the loops around a region, and around the call of a helper that has one.

numba counts a reference for each variable, and then prunes the pairs of atomic operations that it can match. A
region is in the way of that, since it adds paths and can fail. A view in a short loop would then cost many times
what the loop does. So host code borrows what its caller holds.
"""

from __future__ import annotations

from types import EllipsisType, NoneType
from typing import Any

from numba.core import ir, types
from numba.parfors.parfor import Parfor

from .asks import flattened
from .lowering.blocks import SUBSCRIPTS, assignments, op_of
from .lowering.scalars import is_plain
from .rewrite import is_region_call

_HARMLESS = types.Array | types.Record | types.UnicodeType | types.Dummy | types.FunctionType
"""Values of these types refer to no array that could be replaced."""
_LISTS = types.List | types.ListType
_BASIC_TYPES = types.Integer | types.SliceType | types.EllipsisType | types.NoneType
_BASIC_VALUES = (int, slice, EllipsisType, NoneType)
"""Subscripts that take a view. The others make a copy."""


def borrowed_variables(blocks: dict[int, Any], typemap: Any, arguments: tuple[Any, ...]) -> set[str]:
    """Those that only ever hold an argument, a part of one, or an iterator over one."""
    if not can_borrow(tuple(each for each in arguments if not _is_only_read(each, blocks, typemap))):
        return set()
    lenders: dict[str, set[str | None]] = {}
    for each in assignments(blocks):
        lenders.setdefault(each.target.name, set()).add(_lender(each, typemap))
    parfors = [parfor for block in blocks.values() for parfor in block.find_insts(Parfor)]
    borrowed = set(lenders) - {each.target.name for each in flattened(parfors) if isinstance(each, ir.Assign)}
    while owners := {name for name in borrowed if not lenders[name] <= borrowed}:
        borrowed -= owners
    return borrowed


def can_borrow(arguments: tuple[Any, ...]) -> bool:
    """Whether a function with arguments of these types surely frees nothing that its caller uses."""
    return all(map(_cannot_free_another, arguments))


def _cannot_free_another(type: Any) -> bool:
    """A list may hold the last reference to another argument, if the caller's own has been pruned."""
    if isinstance(type, types.BaseTuple):
        return all(map(_cannot_free_another, type))
    if isinstance(type, types.Optional):
        return _cannot_free_another(type.type)
    if isinstance(type, types.List | types.ListType | types.Set):
        return is_plain(type.dtype)
    if isinstance(type, types.DictType):
        return is_plain(type.key_type) and is_plain(type.value_type)
    return is_plain(type) or isinstance(type, _HARMLESS)


def _is_only_read(type: Any, blocks: dict[int, Any], typemap: Any) -> bool:
    """Whether it is the type of a list of arrays, and no such list is changed or handed on, so that it frees none."""

    def reads(statement: Any) -> bool:
        if not isinstance(statement, ir.Assign):
            return False
        value, result = statement.value, typemap[statement.target.name]
        if op_of(value) == "call":
            return is_region_call(value) or getattr(typemap[value.func.name], "typing_key", None) is len
        is_copy = isinstance(value, ir.Arg | ir.Var) and result == type
        return is_copy or op_of(value) == "getiter" or (op_of(value) in SUBSCRIPTS and result == type.dtype)

    if not isinstance(type, _LISTS) or not isinstance(type.dtype, types.Array):
        return False
    statements = (each for block in blocks.values() for each in block.body)
    return all(reads(each) for each in statements if any(typemap.get(v.name) == type for v in each.list_vars()))


def _lender(assignment: Any, typemap: Any) -> str | None:
    """The variable whose memory the value lies in. That of an argument is the target itself."""
    value, type = assignment.value, typemap[assignment.target.name]
    if isinstance(value, ir.Arg):
        return assignment.target.name if _is_kept(typemap[f"arg.{value.name}"], type) else None
    if isinstance(value, ir.Var):
        return str(value.name) if _is_kept(typemap[value.name], type) else None
    if op_of(value) not in (*SUBSCRIPTS, "exhaust_iter", "getiter", "iternext", "pair_first"):
        return None
    whole = typemap[value.value.name]
    if whole.__class__ is types.Array:
        is_part = value.op == "getiter" or (value.op in SUBSCRIPTS and _is_basic(value, typemap))
    elif isinstance(whole, types.BaseTuple):
        is_part = value.op in (*SUBSCRIPTS, "exhaust_iter") and (type == whole or type in whole.types)
    elif isinstance(whole, _LISTS):
        is_part = value.op == "getiter" or (value.op in SUBSCRIPTS and type == whole.dtype)
    else:
        is_part = isinstance(whole, types.ArrayIterator | types.ListIter | types.ListTypeIteratorType | types.Pair)
    return value.value.name if is_part else None


def _is_kept(given: Any, wanted: Any) -> bool:
    """Whether the conversion from one type to the other leaves the value as it is."""
    return bool(given == wanted or given.__class__ is wanted.__class__ is types.Array)


def _is_basic(subscript: Any, typemap: Any) -> bool:
    if subscript.op == "static_getitem":
        index = subscript.index
        return all(type(each) in _BASIC_VALUES for each in (index if isinstance(index, tuple) else [index]))
    index = typemap[subscript.index.name]
    return all(isinstance(each, _BASIC_TYPES) for each in (index if isinstance(index, types.BaseTuple) else [index]))
