"""Which arrays host code uses the elements of. The answers may name too many, but never too few."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba.core import ir, types

from ...abi.table import OPAQUE, READ, WRITE
from ..call.glue import STATE
from .lowering.array_lists import is_array_list
from .lowering.blocks import STORES, SUBSCRIPTS, assignments, is_own, op_of
from .lowering.records import has_records
from .lowering.scalars import Code, is_phantom, is_plain
from .lowering.views import takes_view
from .read_only import COPYING_OPS, REGROUPING_OPS, is_reader
from .rewrite import is_region_call

_MEASURES = (len, isinstance, np.shape, np.size, np.ndim, np.empty_like, np.full_like, np.ones_like, np.zeros_like)
_DESCRIPTIONS = {"T", "dtype", "flags", "imag", "itemsize", "nbytes", "ndim", "real", "shape", "size", "strides"}
_LIBRARIES = {"builtins", "cmath", "math", "numba", "numpy", "operator", "_operator", "random", "_random"}
"""numba's versions of their functions reach no arrays but their arguments."""
_SELF_CONTAINED = (
    types.Number
    | types.UnicodeType
    | types.UnicodeIteratorType
    | types.CharSeq
    | types.UnicodeCharSeq
    | types.NPDatetime
    | types.NPTimedelta
    | types.EnumMember
    | types.ArrayFlags
    | types.NumPyRandomGeneratorType
    | types.NumpyNdIndexType
    | types.ExceptionInstance
    | types.RangeType
    | types.RangeIteratorType
    | types.SliceType
)
_MEMBERS = {
    types.Optional: "type",
    types.BoundFunction: "this",
    types.Pair: "first_type",
    types.ArrayIterator: "array_type",
    types.EnumerateType: "source_type",
    types.ZipType: "source_types",
    types.UniTupleIter: "container",
    types.BaseTuple: "types",
}
"""The types whose values have their arrays as members, and the attributes that give the members' types."""
_CONTENTS = {
    types.List | types.ListType | types.Set: "dtype",
    types.DictType: "value_type",
    types.ClassInstanceType: "struct",
    types.ListIter | types.SetIter: "container",
    types.ListTypeIteratorType | types.DictIteratorType: "yield_type",
}


def _inner(type: Any, attributes: dict[Any, str]) -> Sequence[Any] | None:
    inner = next((getattr(type, name) for kind, name in attributes.items() if isinstance(type, kind)), None)
    if isinstance(inner, dict):
        return list(inner.values())
    return inner if inner is None or isinstance(inner, tuple) else [inner]


def has_arrays(type: Any) -> bool:
    if is_plain(type) or is_phantom(type) or isinstance(type, _SELF_CONTAINED):
        return False
    inner = _inner(type, _MEMBERS | _CONTENTS)
    return inner is None or any(map(has_arrays, inner))


def _is_traceable(type: Any) -> bool:
    """Whether all the arrays that a value can reach are members of it. Those of a list, say, are not."""
    if isinstance(type, types.Buffer | types.Record) or not has_arrays(type):
        return True
    members = _inner(type, _MEMBERS)
    return members is not None and all(map(_is_traceable, members))


def _has_state(type: Any) -> bool:
    """Whether a call can change a value other than through its arrays."""
    type = type.this if isinstance(type, types.BoundFunction) else type
    return isinstance(type, types.NumPyRandomGeneratorType) or _inner(type, _CONTENTS) is not None


def _is_returnable(type: Any) -> bool:
    """Whether the caller can be given a value with the arrays in it still on the GPU."""
    if isinstance(type, types.BaseTuple | types.Optional | types.List):
        return all(map(_is_returnable, _inner(type, _MEMBERS | _CONTENTS) or ()))
    return isinstance(type, types.Array) or not has_arrays(type)


@dataclass(frozen=True)
class Uses:
    variables: dict[str, int]
    """Whether the arrays in each are `READ` or may be written too."""
    beyond: int
    """The use that may reach any other array: `WRITE`, `OPAQUE`, or 0."""
    lines: range


@dataclass(frozen=True)
class Element:
    """`array[index]`, with an integer for each axis. `index` is a variable or a constant, or a field's name."""

    array: str
    index: Any
    use: int


class HostUses:
    def __init__(self, typemap: Any, calltypes: Any, blocks: dict[int, Any]) -> None:
        self._typemap, self._calltypes = typemap, calltypes
        self._has_addresses = any(isinstance(type, types.ArrayCTypes) for type in typemap.values())
        """With those, any number may point at an array."""
        assigned = [(each.target.name, each.value) for each in assignments(blocks)]
        others = {name for name, x in assigned if op_of(x) != "getattr" or not self._is_field(x.value, x.attr)}
        self._from_fields = {name for name, _ in assigned} - others
        """To store one of these in a field, as in a swap, puts no argument on a GPU into an instance."""

    def of(self, statements: Sequence[Any]) -> Uses | None:
        """With a variable come those that the statements derive it from."""
        variables: dict[str, int] = {}
        for name, use in (each for statement in statements for each in self._uses(statement)):
            variables[name] = max(use, variables.get(name, READ))
        todo, sources = list(variables), defaultdict[str, list[str]](list)
        for assignment in (each for each in statements if variables and isinstance(each, ir.Assign)):
            sources[assignment.target.name] += self._sources(assignment)
        while todo:
            for source in sources[name := todo.pop()]:
                if variables.get(source, 0) < variables[name]:
                    variables[source] = variables[name]
                    todo.append(source)
        is_opaque = any(map(self._is_opaque, statements))
        is_traceable = all(_is_traceable(self._typemap[name]) for name in variables)
        beyond = WRITE if not is_traceable or (self._has_addresses and (is_opaque or variables)) else OPAQUE * is_opaque
        lines = [statement.loc.line or 0 for statement in statements if is_own(statement)] or [0]
        return Uses(variables, beyond, range(min(lines), max(lines) + 1)) if variables or beyond else None

    def element(self, statement: Any) -> Element | None:
        """If that is all that a statement uses."""
        if field := self._field(statement):
            return field
        if isinstance(statement, STORES):
            access, array, value, use = statement, statement.target, statement.value, WRITE
        elif op_of(statement) in SUBSCRIPTS:
            access, array, value, use = statement.value, statement.value.value, statement.target, READ
        else:
            return None
        is_static = isinstance(statement, ir.StaticSetItem) or op_of(statement) == "static_getitem"
        index, type = (is_static and access.index_var) or access.index, self._typemap[array.name]
        kind = self._typemap[index.name] if isinstance(index, ir.Var) else index
        subscripts = list(kind) if isinstance(kind, tuple | types.BaseTuple) else [kind]
        if type.__class__ is not types.Array or not is_plain(type.dtype) or not is_plain(self._typemap[value.name]):
            return None
        are_integers = all(isinstance(each, types.Integer) or each.__class__ is int for each in subscripts)
        return Element(array.name, index, use) if are_integers and len(subscripts) == type.ndim > 0 else None

    def _field(self, statement: Any) -> Element | None:
        """A number in a record, as an attribute or by a constant name."""
        access = statement.value if isinstance(statement, ir.Assign) else statement
        if isinstance(access, ir.SetAttr | ir.StaticSetItem):
            record, use = access.target, WRITE
        elif op_of(access) in ("getattr", "static_getitem"):
            record, use = access.value, READ
        else:
            return None
        is_attribute = isinstance(access, ir.SetAttr) or op_of(access) == "getattr"
        type, name = self._typemap[record.name], access.attr if is_attribute else access.index
        is_number = isinstance(type, types.Record) and name in type.fields and is_plain(type.typeof(name))
        return Element(record.name, name, use) if is_number else None

    def loads_global(self, statement: Any) -> bool:
        """Of a large global array numba freezes only the address, so it may be an argument too."""
        if op_of(statement) == "getattr":
            return isinstance(self._typemap[statement.value.value.name], types.Module)
        return isinstance(statement, ir.Assign) and isinstance(statement.value, ir.Global | ir.FreeVar)

    def is_pure(self, statement: Any) -> bool:
        """Whether it changes nothing that the caller can see."""
        callee = self._callee(statement)
        may_change = op_of(statement) == "inplace_binop" or (callee and _function(callee) not in _MEASURES)
        if may_change and any(_has_state(self._typemap[each.name]) for each in statement.value.list_vars()):
            return False
        if callee is not None and (not _library(callee) or "random" in _module(callee)):
            return False
        return isinstance(statement, ir.Assign | ir.Jump | ir.Branch) and not self.of([statement])

    def _sources(self, assignment: Any) -> list[str]:
        """The variables whose arrays the target may share memory with."""
        is_new = op_of(assignment) in COPYING_OPS or _function(self._callee(assignment)) in _MEASURES
        is_array = isinstance(self._typemap[assignment.target.name], types.Array)
        return [] if is_new and is_array else self._operands(assignment)

    def _operands(self, statement: Any) -> list[str]:
        value = statement.value if isinstance(statement, ir.Assign) else statement
        used = [value] if isinstance(value, ir.Var) else value.list_vars() if isinstance(value, ir.Inst) else []
        return [variable.name for variable in used if has_arrays(self._typemap[variable.name])]

    def _callee(self, statement: Any) -> Any:
        is_call = op_of(statement) == "call" and not is_region_call(statement.value)
        return self._typemap[statement.value.func.name] if is_call else None

    def _uses(self, statement: Any) -> Iterator[tuple[str, int]]:
        if not (operands := self._operands(statement)) or self._leaves_elements_alone(statement, operands):
            return
        written: Iterable[str] = operands
        if isinstance(statement, STORES):
            written = [statement.target.name]
        elif op_of(statement) == "inplace_binop":
            written = [statement.value.lhs.name]
        elif (
            isinstance(statement, ir.Print)
            or op_of(statement) in (*COPYING_OPS, *SUBSCRIPTS, "iternext")
            or (op_of(statement) == "getattr" and isinstance(self._typemap[statement.value.value.name], types.Record))
            or ((callee := self._callee(statement)) and is_reader(callee, statement.value))
        ):
            written = []
        yield from ((name, WRITE if name in written else READ) for name in operands)

    def _leaves_elements_alone(self, statement: Any, operands: Sequence[str]) -> bool:
        if isinstance(statement, ir.Return):
            return _is_returnable(self._typemap[statement.value.name])
        if isinstance(statement, ir.SetAttr):
            is_new = statement.value.name in operands and statement.value.name not in self._from_fields
            return self._is_field(statement.target, statement.attr) and not is_new
        if not isinstance(statement, ir.Assign):
            return False
        expr, op, result = statement.value, op_of(statement), self._typemap[statement.target.name]
        if not op or op in (*REGROUPING_OPS, "getiter") or is_region_call(expr):
            return _is_traceable(result) or op != "getiter"
        if op == "binop":
            return expr.fn in (operator.is_, operator.is_not)
        if isinstance(callee := self._callee(statement), types.BoundFunction):
            return takes_view(callee, callee.this, result) and operands == [expr.func.name]
        if op == "call":
            kinds = (result, *(self._typemap[name] for name in operands))
            is_view = all(isinstance(each, types.Array) for each in kinds)
            is_view &= len(operands) == 1 and operands == [each.name for each in expr.args[:1]]
            return _function(callee) in _MEASURES or (is_view and takes_view(callee, kinds[1], result))
        if op not in ("getattr", "exhaust_iter", "iternext", *SUBSCRIPTS) or operands != [expr.value.name]:
            return False
        if isinstance(owner := self._typemap[expr.value.name], types.BaseTuple | types.UniTupleIter):
            return op != "getattr" or expr.attr in getattr(owner, "fields", ())
        if isinstance(owner, types.ArrayIterator):
            return isinstance(owner.yield_type, types.Array)
        if op == "getattr":
            is_description = expr.attr in _DESCRIPTIONS or isinstance(result, types.BoundFunction)
            is_description |= has_records(owner) and isinstance(result, types.Array)
            return is_description if isinstance(owner, types.Array) else self._is_field(expr.value, expr.attr)
        if is_array_list(owner) and op in SUBSCRIPTS:
            return True
        is_view = op in SUBSCRIPTS and isinstance(owner, types.Array) and isinstance(result, types.Array | types.Record)
        return is_view and (op != "getitem" or _is_basic(self._typemap[expr.index.name]))

    def _is_field(self, owner: Any, name: str) -> bool:
        """Of a `jitclass`. To get or set it moves no element."""
        return isinstance(type := self._typemap[owner.name], types.ClassInstanceType) and name in type.struct

    def _is_opaque(self, statement: Any) -> bool:
        """Whether it may run code that reaches arrays by other ways than its operands: Python, C, or an intrinsic."""
        callee = self._callee(statement)
        if callee is None or _library(callee):
            return False
        if callee.__class__ is not types.Dispatcher:
            return True
        helper = callee.dispatcher.overloads.get(tuple(self._calltypes[statement.value].args))
        if not helper or helper.objectmode:
            return True
        if (code := Code.kept_by(helper)) is not None:  # one from a disk cache has only its machine code
            statements = (each for block in code.blocks.values() for each in block.body)
            if any(map(HostUses(code.typemap, code.calltypes, code.blocks)._is_opaque, statements)):
                return True
        has_addresses = self._has_addresses or any(
            not name.startswith(STATE) for name in helper.library._dynamic_globals
        )
        return has_addresses or _takes_gil(helper.library)


def _takes_gil(library: Any) -> bool:
    """Apart from its wrappers for C, which take it to report an exception."""
    functions = (each for each in library._get_module_for_linking().functions if not each.is_declaration)
    return any("@numba_gil_ensure" in str(each) for each in functions if not each.name.startswith("cfunc."))


def _is_basic(index: Any) -> bool:
    """Whether a subscript takes a view. A list of positions takes a copy."""
    items = index if isinstance(index, types.BaseTuple) else [index]
    return not any(isinstance(item, types.List | types.ListType | types.Set | types.BaseTuple) for item in items)


def _function(callee: Any) -> Any:
    return callee.typing_key if isinstance(callee, types.Function) else None


def _module(callee: Any) -> str:
    function = _function(callee)
    owner = getattr(function, "__self__", None)  # `np.random.random` is a method of a hidden generator
    return str(getattr(function, "__module__", None) or type(function if owner is None else owner).__module__)


def _library(callee: Any) -> str | None:
    """The package that a callee belongs to, if it is one of `_LIBRARIES`."""
    if isinstance(callee, types.NumberClass | types.NamedTupleClass | types.ExceptionClass):
        return "builtins"
    if isinstance(callee, types.BoundFunction):
        this = callee.this
        is_known = isinstance(this, types.Array) or not (has_arrays(this) or isinstance(this, types.ClassInstanceType))
        return "builtins" if is_known else None
    package = _module(callee).partition(".")[0] if isinstance(callee, types.Function) else None
    is_intrinsic = package == "numba" and not str(getattr(_function(callee), "__module__", "")).startswith("numba.")
    return package if package in _LIBRARIES and not is_intrinsic else None
