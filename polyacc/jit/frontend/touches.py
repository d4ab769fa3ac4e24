"""Find where host code may use the elements of arrays, and of which arguments.

Arguments that are on the GPU have to be fetched there. The answer may name too many, but never too few.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba.core import ir, types

from .cfg import Piece, Structure
from .finder import is_own
from .lowering.scalars import Code
from .residency import is_harmless_statement, is_inert

_VIEWS = {"array.reshape", "array.transpose", "array.view"}
_MEASURES = (np.shape, np.size, np.ndim, isinstance)
_DESCRIPTIONS = {"flags", "imag", "itemsize", "nbytes", "real", "strides"}
_SELF_CONTAINED = (
    types.Number,
    types.UnicodeType,
    types.CharSeq,
    types.UnicodeCharSeq,
    types.NPDatetime,
    types.NPTimedelta,
    types.EnumMember,
    types.ArrayFlags,
    types.NumPyRandomGeneratorType,
    types.ExceptionInstance,
)


@dataclass(frozen=True)
class Touch:
    lines: range
    parameters: frozenset[int]
    """By position. It may have none, as arrays that the function has made can be on the GPU too."""


@dataclass(frozen=True)
class Site:
    """Blocks that need the same arrays on the host throughout, as no kernel runs among them."""

    entry: int
    blocks: frozenset[int]
    touch: Touch


def find_sites(code: Code, structure: Structure, regions: Sequence[Piece]) -> Iterator[Site]:
    """One for numba's own version of each region, each loop with no region in it, and each other block, if need be."""
    origins, taken = _Origins(code), set[int]()
    loops = (Piece(header, frozenset(loop), header) for header, loop in structure.flow.loops.items())
    singles = (Piece(label, frozenset([label]), label) for label in structure.flow.order)
    for piece in (*regions, *sorted(loops, key=lambda loop: -len(loop.blocks)), *singles):
        if taken.isdisjoint(piece.blocks):
            taken |= piece.blocks
            if touch := origins.touch(list(structure.statements(piece))):
                yield Site(piece.entry, piece.blocks, touch)


def _may_reach_arrays(type: Any) -> bool:
    if is_inert(type) or isinstance(type, _SELF_CONTAINED):
        return False
    if isinstance(type, types.BaseTuple):
        return any(map(_may_reach_arrays, type))
    if isinstance(type, types.DictType):
        return _may_reach_arrays(type.value_type)
    if isinstance(type, types.List | types.ListType | types.Set):
        return _may_reach_arrays(type.dtype)
    if isinstance(type, types.Optional):
        return _may_reach_arrays(type.type)
    return _may_reach_arrays(type.this) if isinstance(type, types.BoundFunction) else True


def _is_made_of_arrays(type: Any) -> bool:
    """Whether the caller can be given a value with the arrays in it still on the GPU."""
    if isinstance(type, types.BaseTuple):
        return all(map(_is_made_of_arrays, type))
    if isinstance(type, types.Optional | types.List):
        return _is_made_of_arrays(type.type if isinstance(type, types.Optional) else type.dtype)
    return isinstance(type, types.Array) or not _may_reach_arrays(type)


def _is_traceable(type: Any) -> bool:
    """Whether a value has no arrays but those that it was made from. A list, say, can gain others."""
    if isinstance(type, types.BaseTuple):
        return all(map(_is_traceable, type))
    if isinstance(type, types.BoundFunction | types.Optional):
        return _is_traceable(type.this if isinstance(type, types.BoundFunction) else type.type)
    return isinstance(type, types.Array | types.Record | types.IteratorType | types.Pair) or not _may_reach_arrays(type)


class _Origins:
    """The parameters whose memory each variable may refer to."""

    def __init__(self, code: Code) -> None:
        self._code = code
        assignments = [each for block in code.blocks.values() for each in block.find_insts(ir.Assign)]
        self._all = {each.value.index for each in assignments if isinstance(each.value, ir.Arg)}
        self._has_addresses = any(isinstance(type, types.ArrayCTypes) for type in code.typemap.values())
        self._found: dict[str, set[int]] = defaultdict(set)
        growing = True
        while growing:
            growing = False
            for assignment in assignments:
                known, more = self._found[assignment.target.name], self._of_value(assignment)
                growing |= not more <= known
                known |= more

    def _of_value(self, assignment: Any) -> set[int]:
        if isinstance(value := assignment.value, ir.Arg):
            return {value.index}
        op, is_array = getattr(value, "op", None), isinstance(self._code.typemap[assignment.target.name], types.Array)
        is_new = op in ("arrayexpr", "binop") or (op == "call" and is_harmless_statement(self._code, assignment))
        return set() if is_array and is_new else self._of(self._operands(assignment))

    def _operands(self, statement: Any) -> list[str]:
        value = statement.value if isinstance(statement, ir.Assign) else statement
        used = [value] if isinstance(value, ir.Var) else value.list_vars() if isinstance(value, ir.Inst) else []
        return [variable.name for variable in used if _may_reach_arrays(self._code.typemap[variable.name])]

    def _of(self, names: Collection[str]) -> set[int]:
        if all(_is_traceable(self._code.typemap[name]) for name in names):
            return set().union(*(self._found[name] for name in names))
        return self._all

    def touch(self, statements: Sequence[Any]) -> Touch | None:
        harmful = [statement for statement in statements if not self._leaves_elements_alone(statement)]
        names = [name for statement in harmful for name in self._operands(statement)]
        if not names and not (harmful and self._has_addresses):  # with which any number may point at an array
            return None
        lines = [statement.loc.line or 0 for statement in statements if is_own(statement)] or [0]
        return Touch(
            range(min(lines), max(lines) + 1), frozenset(self._all if self._has_addresses else self._of(names))
        )

    def _leaves_elements_alone(self, statement: Any) -> bool:
        typemap = self._code.typemap
        if isinstance(statement, ir.Return):
            return _is_made_of_arrays(typemap[statement.value.name])
        if isinstance(statement, ir.Jump) or is_harmless_statement(self._code, statement):
            return True
        op = getattr(statement.value, "op", None) if isinstance(statement, ir.Assign) else None
        if op == "binop":
            return statement.value.fn in (operator.is_, operator.is_not)
        if op == "getattr" and isinstance(owner := typemap[statement.value.value.name], types.BaseNamedTuple):
            return statement.value.attr in owner.fields
        if op == "call" and getattr(typemap[statement.value.func.name], "typing_key", None) in _MEASURES:
            return True
        if op == "getattr" and isinstance(typemap[statement.value.value.name], types.Array):
            return statement.value.attr in _DESCRIPTIONS or isinstance(
                typemap[statement.target.name], types.BoundFunction
            )
        if op == "call" and isinstance(method := typemap[statement.value.func.name], types.BoundFunction):
            is_view = method.typing_key in _VIEWS or (method.typing_key == "array.ravel" and method.this.layout == "C")
            return is_view and self._operands(statement) == [statement.value.func.name]
        return False
