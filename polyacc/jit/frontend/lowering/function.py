"""Lower the statements of typed numba IR: those of a region, or those of a helper that it calls."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import numpy as np
from numba.core import ir, types

from ....scop.rejection import Unsupported
from . import arrays, blocks, decorators, draws, helpers, products, records, times
from .blocks import FITS, KEEP, STORES, TRIM, op_of
from .compounds import Compound
from .control import RESULT, BlockLowering, LoopIterator
from .instances import Instance
from .iteration import Counted, as_range, iterable
from .lists import Growing, is_growable
from .scalars import Code, is_phantom, is_plain
from .values import TEMPORARY, Elements, Listed, Maybe, Method, Slice, Typed
from .variables import describe, user_name

_PRINT = "`print` has to run on the host. Store the values in an array, and print them after the loop"
_RECURSION = "a kernel cannot make a recursive call. Write the function with a loop"
_MOST_NESTED_CALLS = 32


class FunctionLowering(BlockLowering):
    _in_library = False
    _arguments: Sequence[Typed] = ()

    def _lower_statement(self, statement: Any) -> None:
        if not blocks.is_copy(statement):
            self._locate(statement)
        needed = [] if self._takes_none(statement) else blocks.operands_of(statement)
        if isinstance(statement, ir.Assign):
            name, type = statement.target.name, self.typeof(statement.target.name)
            with self.narrowed(needed):
                value = self._evaluate(statement.value, name, type)
            self.storevar(value, name)
        elif isinstance(statement, STORES):
            with self.narrowed(needed):
                self.set_item(statement)
        elif isinstance(statement, ir.SetAttr):
            with self.narrowed(needed):
                self.set_attribute(statement)
        else:
            raise self.markers.unsupported(_PRINT if isinstance(statement, ir.Print) else "this has to run on the host")

    def _takes_none(self, statement: Any) -> bool:
        """Whether it tests values that may be None or hands them on. Anything else raises for None."""
        if op_of(statement) == "binop":
            return statement.value.fn in (operator.is_, operator.is_not)
        if op_of(statement) == "call":
            callee = self.typeof(statement.value.func.name)
            function = getattr(callee, "typing_key", None)
            is_overload = isinstance(function, FunctionType) and not helpers.is_library(function)
            return is_overload or isinstance(callee, types.Dispatcher | types.NamedTupleClass)
        return blocks.is_copy(statement) or op_of(statement) in ("build_tuple", "cast")

    def _evaluate(self, value: Any, name: str, type: Any) -> Any:
        if isinstance(value, ir.Expr):
            if isinstance(type, types.Optional) and (own := self._own_type(value)) not in (None, type):
                return self.convert(self._expression(value, name, own), own, type)
            own = self._own_type(value) if isinstance(type, types.Number) else None
            if isinstance(own, types.Number | types.Boolean) and types.unliteral(own) != types.unliteral(type):
                return self.convert(self._expression(value, name, types.unliteral(own)), types.unliteral(own), type)
            return self._expression(value, name, type)
        if is_phantom(type):
            return None
        if isinstance(type, types.RecursiveCall):  # its name may not be defined yet
            raise self.markers.unsupported(_RECURSION)
        if isinstance(value, ir.Var):
            return self.cast(self.typed(value), type)
        if isinstance(value, ir.Arg) and self._depth:
            given = self._arguments[value.index]
            return self.cast(
                (self.constant(given[1].value, name) if isinstance(given[1], types.Omitted) else given), type
            )
        if isinstance(value, ir.Const | ir.Global | ir.FreeVar):
            if isinstance(type, types.Optional):
                return self.cast(self.constant(value.value, getattr(value, "name", name)), type)
            if is_plain(type):
                return self.context.get_constant_generic(self.builder, type, value.value)
            return self.constant(value.value, getattr(value, "name", name))[0]
        raise self.markers.unsupported("this kind of statement is not offloaded")

    def _own_type(self, expr: Any) -> Any:
        """`locals=` can give the variable that it is assigned to another. None if numba has no record of it."""
        if signature := self.fndesc.calltypes.get(expr):
            return signature.return_type
        typing = self.context.typing_context
        if expr.op == "getattr":
            return typing.resolve_getattr(self.typeof(expr.value.name), expr.attr)
        if expr.op == "static_getitem" and isinstance(owner := self.typeof(expr.value.name), types.BaseTuple):
            return owner.types[expr.index] if isinstance(expr.index, int) else None
        return None

    def _expression(self, expr: Any, name: str, type: Any) -> Any:
        if expr.op == "call":
            return self._call(expr, name, type)
        if expr.op in (FITS, KEEP):
            raise self.markers.unsupported(f"the size of `{user_name(expr.value.name)}` depends on data")
        if expr.op == TRIM:
            roomy = self.loadvar(expr.value.name)
            return roomy.copy(TEMPORARY) if isinstance(roomy, records.Records) else arrays.trimmed(self, roomy, type)
        if expr.op == "getiter":
            over = iterable(self, self.typed(expr.value))
            start = over.start if isinstance(over, Counted) else self.markers.int(0)
            return LoopIterator(over, self.markers.counter(start))
        if is_phantom(type) and expr.op in ("getattr", "cast", "null", "undef"):
            return None
        operands = [self.typed(variable) for variable in expr.list_vars()]
        if is_plain(type) and _are_simple(operands):
            return self.lower_expr(type, expr)
        match expr.op:
            case "arrayexpr":
                return arrays.expression(self, expr)
            case "binop" if expr.fn is operator.matmul:
                sides = [self.typed(expr.lhs), self.typed(expr.rhs)]
                return products.dot(arrays.ArrayCall(self, "dot", sides, {}, type, user_name(name) or TEMPORARY))
            case "binop" if expr.fn in (operator.is_, operator.is_not) and types.none in (k for _, k in operands):
                is_none = self.markers.int(0) > 0
                for value, _ in operands:
                    is_none = ~value.is_present if isinstance(value, Maybe) else is_none
                return (is_none if expr.fn is operator.is_ else ~is_none).value
            case "binop" if expr.fn is operator.add and isinstance(type, types.BaseTuple):
                return self.pack([*self.unpack(self.typed(expr.lhs)), *self.unpack(self.typed(expr.rhs))], type)
            case "inplace_binop" if isinstance(self.typeof(expr.lhs.name), types.Array):
                if expr.fn is not operator.imatmul:
                    return arrays.update(self, expr.fn, self.typed(expr.lhs), self.typed(expr.rhs))
            case "getitem" | "static_getitem":
                return self.get_item(expr, type)
            case "getattr":
                return self._attribute(expr, type)
            case "build_tuple":
                return self.pack([self.typed(item) for item in expr.items], type)
            case "build_list" if expr.items and isinstance(type, types.List) and is_plain(type.dtype):
                return Listed(self.markers, type.dtype, [self.cast(self.typed(x), type.dtype) for x in expr.items])
            case "build_list" if is_growable(type):
                return Growing(self.markers, type.dtype)
            case "exhaust_iter" if not isinstance(operands[0][1], types.BaseTuple):
                return self._exhaust(operands[0], type)
            case "cast" | "exhaust_iter":
                return self.cast(operands[0], type)
            case "null" | "undef":
                raise self.markers.unsupported(f"`{user_name(name)}` is used where it may not have been assigned")
        culprits = ((v.name, self.typeof(v.name)) for v in expr.list_vars() if not _are_simple([self.typed(v)]))
        name, type = next(culprits, (name, type))
        if isinstance(type, types.Array):
            raise self.markers.unsupported("this operation on an array is not offloaded")
        raise self.unsupported_value(name, type)

    def _attribute(self, expr: Any, type: Any) -> Any:
        value, kind = owner = self.typed(expr.value)
        if isinstance(type, types.BoundFunction):
            return self.cast(owner, type.this) if is_plain(kind) else Method(expr.attr, owner)
        if isinstance(kind, types.Module):
            return self.constant(getattr(kind.pymod, expr.attr), expr.attr)[0]
        if isinstance(kind, types.BaseNamedTuple):
            return self.cast(self.unpack(owner)[kind.fields.index(expr.attr)], type)
        if isinstance(kind, types.RangeType):
            return self.convert(getattr(as_range(self, owner).given, expr.attr).value, types.int64, type)
        if isinstance(value, Slice) and (bound := getattr(value, expr.attr)):
            return bound.value
        if isinstance(value, Compound):
            return value.attribute(self, expr.attr, type)
        if isinstance(value, Elements):
            return arrays.attribute(self, value, expr.attr, type)
        raise self.unsupported_value(expr.value.name, kind)

    def _exhaust(self, source: Typed, type: Any) -> Any:
        """`x, y, z = source`."""
        over = iterable(self, source)
        if not isinstance(over, Counted):
            raise self.markers.unsupported(f"unpacking {describe(source[1])} is not offloaded")
        self.markers.trap_if(~(over.stop - over.start).equals(len(type)))
        return self.pack([over.item(over.start + k) for k in range(len(type))], type)

    def _call(self, expr: Any, name: str, type: Any) -> Any:
        callee, signature = self.typeof(expr.func.name), self.fndesc.calltypes[expr]
        if isinstance(callee, types.RecursiveCall):
            raise self.markers.unsupported(_RECURSION)
        if isinstance(callee, types.ObjModeDispatcher) or not isinstance(
            callee, types.Function | types.BoundFunction | types.NumberClass | types.Dispatcher | types.NamedTupleClass
        ):
            raise self.markers.unsupported("a kernel cannot call into object mode or through a function pointer")
        args = [self.typed(arg) for arg in expr.args] + (self.unpack(self.typed(expr.vararg)) if expr.vararg else [])
        keywords = {keyword: self.typed(arg) for keyword, arg in expr.kws}
        function = getattr(callee, "typing_key", None)
        spelling, lower = getattr(function, "__name__", None), arrays.LOWERINGS.get(function)
        if isinstance(function, decorators.Decorated):
            call = arrays.ArrayCall(self, spelling or "stencil", args, keywords, type, user_name(name) or TEMPORARY)
            with self.markers.any_order():
                return decorators.lower(call, function, signature)
        if draws.is_draw(callee, signature):
            call = arrays.ArrayCall(self, str(spelling), args, keywords, type, user_name(name) or TEMPORARY)
            return draws.lower(call, callee, signature, self.loadvar(expr.func.name))
        if not lower and (dispatcher := helpers.dispatcher_of(callee, signature, self._in_library)):
            folded = helpers.by_position(signature, args, keywords)
            return self.inline(spelling or dispatcher.py_func.__name__, dispatcher, signature, folded, type)
        if isinstance(method := self.loadvar(expr.func.name), Method):
            if isinstance(method.receiver[0], Growing) and method.name == "append" and args:
                return method.receiver[0].append(self, args[0])
            if isinstance(method.receiver[0], Instance):
                folded = helpers.by_position(signature, args, keywords)
                return method.receiver[0].call(self, method.name, folded, signature, type)
            if not isinstance(method.receiver[0], Elements | Compound):
                raise self.markers.unsupported(f"`{method.name}` of {describe(method.receiver[1])} is not offloaded")
            spelling, lower, args = method.name, arrays.LOWERINGS.get(method.name), [method.receiver, *args]
        if _are_simple([*args, *keywords.values()]):
            if isinstance(function, np.ufunc) and (function.nin, function.nout) == (len(args), 1):
                return self.cast(self.apply(function, args), type)
            if is_plain(type):
                return self.lower_call(type, expr)
            if is_phantom(type) and isinstance(signature.return_type, types.Phantom | types.DTypeSpec):
                return None
        if isinstance(callee, types.NamedTupleClass):
            return self.pack(helpers.by_position(signature, args, keywords), type)
        if isinstance(function, np.ufunc) and (function.nin + 1, function.nout) == (len(args), 1):
            return arrays.apply_into(self, function, args[:-1], args[-1][0].view())
        if not lower:
            raise self.markers.unknown_function(f"`{spelling or function}`")
        call = arrays.ArrayCall(self, str(spelling), args, keywords, type, user_name(name) or TEMPORARY, name)
        return records.lower(lower, call) if records.are_involved(call) else times.with_times(lower, call)

    def inline(self, name: str, dispatcher: Any, signature: Any, args: Sequence[Typed], type: Any) -> Any:
        code = helpers.code_of(self.markers, dispatcher, signature)
        result = self.inline_code(name, code, signature, args, helpers.is_library(dispatcher.py_func))
        return self.convert(result, signature.return_type, type)

    def inline_code(self, name: str, code: Code, signature: Any, args: Sequence[Typed], library: bool = False) -> Any:
        if self._depth == _MOST_NESTED_CALLS:
            raise self.markers.unsupported(f"calls are nested more than {_MOST_NESTED_CALLS} deep")
        helper = FunctionLowering(self.markers, code, self.constant_array, self._depth + 1)
        helper._in_library = library
        helper._arguments = [
            item if isinstance(item[1], types.Omitted) else (self.cast(item, wanted), wanted)
            for item, wanted in zip(args, signature.args, strict=True)
        ]
        helper.fndesc.typemap[RESULT] = signature.return_type
        try:
            with code.context.push_code_library(self.context.active_code_library), self.builder.within(code.context):
                helper.lower_blocks(min(code.blocks), set(code.blocks))
        except Unsupported as refusal:
            if helper._in_library:
                raise self.markers.unknown_function(f"`{name}` with these arguments") from None
            raise self.markers.unsupported(f"in `{name}`, {refusal.reason}") from None
        return helper.loadvar(RESULT)


def _are_simple(operands: Sequence[Typed]) -> bool:
    """Whether numba's own lowering can take them."""
    return all(is_plain(type) or is_phantom(type) for _, type in operands)
