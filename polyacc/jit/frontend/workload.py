"""How much work a statement of numba's IR may stand for, by its types and by the code of the helper that it calls."""

from __future__ import annotations

import operator
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
from numba.core import types

from .lowering.array_lists import is_array_list
from .lowering.arrays import LOWERINGS
from .lowering.blocks import STORES, TRIM, control_flow, op_of
from .lowering.helpers import is_library
from .lowering.scalars import Code
from .lowering.views import takes_view

_MEASURES = {"len", "isinstance", "shape", "size", "ndim", "item"}


class Work(IntEnum):
    NONE = 0
    MAKING = 1
    """A new array from numbers that a region can make, as of `np.zeros` or `np.linspace`."""
    HEAVY = 2
    """Anything that goes through the elements of an array."""


def _has_arrays(type: Any) -> bool:
    return any(map(_has_arrays, type)) if isinstance(type, types.BaseTuple) else isinstance(type, types.Array)


def _reaches_arrays(type: Any) -> bool:
    """Also through the fields of an instance, and in a list."""
    if isinstance(type, types.BaseTuple | types.ClassInstanceType):
        return any(map(_reaches_arrays, type if isinstance(type, types.BaseTuple) else type.struct.values()))
    return isinstance(type, types.Array) or is_array_list(type)


class Workload:
    def __init__(self, code: Code) -> None:
        self._blocks, self._typemap, self._calltypes = code.blocks, code.typemap, code.calltypes

    @cached_property
    def _repeated(self) -> set[int]:
        """The identities of the statements in loops."""
        loops = control_flow(self._blocks).loops.values()
        return {id(statement) for loop in loops for label in loop for statement in self._blocks[label].body}

    @property
    def is_heavy(self) -> bool:
        statements = (statement for block in self._blocks.values() for statement in block.body)
        return bool(self._repeated) or any(self.of(statement) is Work.HEAVY for statement in statements)

    def of(self, statement: Any) -> Work:
        op = op_of(statement)
        if op == "call":
            work = self._of_call(statement.value, self._typemap[statement.target.name])
            return work or (Work.HEAVY if self._hides_work(statement) else Work.NONE)
        if isinstance(statement, STORES):
            is_heavy = self._takes_part(self._typemap[statement.target.name], self._calltypes[statement].args[1])
        elif op == "getitem":
            is_heavy = _has_arrays(self._typemap[statement.value.index.name])
        elif op in ("arrayexpr", "inplace_binop", "binop", "unary"):
            is_heavy = any(isinstance(self._typemap[each.name], types.Array) for each in statement.list_vars())
            is_heavy &= op != "binop" or statement.value.fn not in (operator.is_, operator.is_not)
        else:
            is_heavy = op == TRIM
        return Work.HEAVY if is_heavy else Work.NONE

    def multiplies_matrices(self, statement: Any) -> bool:
        if op_of(statement) == "call":
            function = getattr(self._typemap[statement.value.func.name], "typing_key", None)
        else:
            function = statement.value.fn if op_of(statement) == "binop" else None
        return function in (operator.matmul, np.dot) and getattr(self._typemap[statement.target.name], "ndim", 0) == 2

    @staticmethod
    def _takes_part(array: Any, index: Any) -> bool:
        """Whether a subscript stands for more than one element."""
        subscripts = index if isinstance(index, types.BaseTuple) else [index]
        return isinstance(array, types.Array) and sum(isinstance(s, types.Integer) for s in subscripts) < array.ndim

    def _hides_work(self, statement: Any) -> bool:
        """Whether a helper has loops or arrays that its signature does not show. In a loop it is taken to be small."""
        callee, signature = self._typemap[statement.value.func.name], self._calltypes.get(statement.value)
        if isinstance(callee, types.BoundFunction) and isinstance(callee.this, types.ClassInstanceType):
            dispatcher, signature = callee.this.jit_methods.get(callee.typing_key[1]), signature.as_function()
        else:
            dispatcher = callee.dispatcher if callee.__class__ is types.Dispatcher else None
        compiled = dispatcher and signature and dispatcher.overloads.get(tuple(signature.args))
        if not compiled or id(statement) in self._repeated:
            return False
        return bool((code := Code.kept_by(compiled)) and Workload(code).is_heavy)

    def _of_call(self, call: Any, result: Any) -> Work:
        callee, operands = self._typemap[call.func.name], [self._typemap[each.name] for each in call.list_vars()]
        arrays = [type for each in operands if _has_arrays(type := getattr(each, "this", each))]
        function = getattr(callee, "typing_key", None)
        is_method = isinstance(getattr(callee, "this", None), types.ClassInstanceType)
        if is_method or isinstance(callee, types.Dispatcher):
            has_arrays = any(_reaches_arrays(getattr(each, "this", each)) for each in operands)
            return Work.HEAVY if has_arrays or _has_arrays(result) else Work.NONE
        if isinstance(callee, types.BoundFunction):
            name = function[1] if isinstance(function, tuple) else str(function).removeprefix("array.")
        elif isinstance(callee, types.NamedTupleClass):
            return Work.NONE
        elif isinstance(callee, types.Function) and is_library(function) and "random" not in repr(function).lower():
            name = getattr(function, "__name__", "")
        else:
            return Work.HEAVY if arrays or _has_arrays(result) else Work.NONE
        if not arrays and not _has_arrays(result):
            return Work.NONE
        if not arrays or name.endswith("_like"):
            return Work.MAKING if function in LOWERINGS else Work.HEAVY
        is_view = takes_view(callee, arrays[0], result)
        return Work.NONE if is_view or name in _MEASURES or isinstance(result, types.IteratorType) else Work.HEAVY
