"""Write the conversions of narrow floats into numba's IR, which is in SSA form."""

from __future__ import annotations

import operator
from collections.abc import Callable, Set
from types import ModuleType, SimpleNamespace
from typing import Any

import numba
import numpy as np
from numba.core import analysis, errors, ir, ir_utils, types

from ....runtime.dtypes import bits_of
from ...narrow_types import NARROW, is_narrow, narrow_type_of
from .uses import Use, function_of, is_narrow_array, narrow_in, refusal, use_of

_TAKING_TYPES = """
    array asarray astype dtype empty empty_like eye full full_like identity ones ones_like view zeros zeros_like
"""
"""A string that these are given is the name of a type."""


class _Rewriter:
    """Replaces each assignment by what `rewrite` emits for it."""

    def __init__(self, function: Any) -> None:
        self.function = function
        function._definitions = ir_utils.build_definitions(function.blocks)
        self._body: list[Any] = []

    def run(self) -> None:
        for label, block in self.function.blocks.items():
            self.label, self.block, self._body = label, block, []
            for statement in self.block.body:
                if isinstance(statement, ir.Assign):
                    self.loc = statement.loc
                    statement.value = self.rewrite(statement.value, statement.target)
                self._body.append(statement)
            self.block.body = self._body
        self.function._definitions = ir_utils.build_definitions(self.function.blocks)

    def rewrite(self, value: Any, target: Any) -> Any:
        raise NotImplementedError

    def emit(self, value: Any) -> Any:
        """The temporary that gets the value."""
        self._body.append(ir.Assign(value, target := self.block.scope.redefine("$narrow", self.loc), self.loc))
        return target

    def constant(self, value: Any, name: str) -> Any:
        return self.emit(ir.Global(name, value, self.loc))

    def call_method(self, receiver: Any, name: str, *args: Any) -> Any:
        return ir.Expr.call(self.emit(ir.Expr.getattr(receiver, name, self.loc)), list(args), (), self.loc)

    def definition(self, variable: Any) -> Any:
        return ir_utils.guard(ir_utils.get_definition, self.function, variable)


class Constants(_Rewriter):
    """Before any typing: the globals and defaults for which numba has no type, or one that it cannot compile."""

    def __init__(self, function: Any, arguments: tuple[Any, ...]) -> None:
        super().__init__(function)
        self._arguments = arguments

    def rewrite(self, value: Any, target: Any) -> Any:
        if _op(value) == "call" and self._name(self.definition(value.func)) in _TAKING_TYPES.split():
            value.args = [self._named_type(each) for each in value.args]
            value.kws = [(name, self._named_type(each)) for name, each in value.kws]
        return self._spelled(constant, self._name(value)) if is_narrow(constant := self._known(value)) else value

    def _spelled(self, constant: Any, name: str) -> Any:
        if not is_narrow(constant):
            return ir.Global(name, constant, self.loc)
        if isinstance(constant, tuple):
            items = [self.emit(self._spelled(item, f"{name}[{k}]")) for k, item in enumerate(constant)]
            if hasattr(constant, "_fields"):
                return ir.Expr.call(self.constant(constant.__class__, name), items, (), self.loc)
            return ir.Expr.build_tuple(items, self.loc)
        if isinstance(type := narrow_type_of(constant), types.Array):
            bits = self.constant(constant.view(bits_of(constant.dtype)), name)
            return self.call_method(bits, "view", self.constant(types.NumberClass(type.dtype), name))
        if isinstance(type, types.DType):
            return _dtype(type, self.loc)
        return ir.Global(name, type if isinstance(type, types.NumberClass) else np.float32(constant), self.loc)

    @staticmethod
    def _name(value: Any) -> str:
        if isinstance(value, ir.Global | ir.FreeVar | ir.Arg):
            return str(value.name)
        return str(value.attr) if _op(value) == "getattr" else ""

    def _known(self, value: Any) -> Any:
        if isinstance(value, ir.Global | ir.FreeVar):
            return value.value
        if isinstance(value, ir.Arg) and isinstance(default := self._arguments[value.index], types.Omitted):
            return default.value
        if _op(value) == "getattr" and isinstance(module := self._known(self.definition(value.value)), ModuleType):
            return vars(module).get(value.attr)
        return None

    def _named_type(self, variable: Any) -> Any:
        value = self.definition(variable)
        name = value.value if isinstance(value, ir.Const) else self._known(value)
        is_format = isinstance(name, str) and name in NARROW
        return self.constant(types.NumberClass(NARROW[name]), name) if is_format else variable


class Conversions(_Rewriter):
    """After the first typing. The variables in `read` get a narrow float, and are typed as float32."""

    def __init__(self, state: Any, read: Set[str], twin_of: Callable[[Any], Any]) -> None:
        super().__init__(state.func_ir)
        self._typemap, self._read, self._twin_of = state.typemap, read, twin_of
        self._is_parallel = state.flags.auto_parallel.enabled

    def rewrite(self, value: Any, target: Any) -> Any:
        match _op(value):
            case "call" if is_narrow_array(self._type(target)) and (respelled := self._respelled(value)):
                return respelled
            case "call":
                value = self._call(value)
            case "getattr" if value.attr == "dtype" and is_narrow_array(self._type(value.value)):
                return _dtype(self._type(target), self.loc)  # see `_respelled`
            case "unary" if self._use(value.fn, value.value) is Use.WIDENED:
                value.value = self._widened(value.value)
            case "binop" | "inplace_binop":
                value = self._binary(value)
        return ir.Expr.unary(operator.pos, self.emit(value), self.loc) if target.name in self._read else value

    def _type(self, variable: Any) -> Any:
        return self._typemap.get(variable.name)

    def _use(self, callee: Any, *args: Any) -> Use:
        return use_of(callee, [self._type(each) for each in args], {})

    def _widened(self, variable: Any) -> Any:
        if not is_narrow_array(self._type(variable)):
            return variable
        return self.emit(self.call_method(variable, "astype", self.constant(np.float32, "float32")))

    def _assigned(self, output: Any, value: Any) -> Any:
        result, everything = self.emit(value), self.emit(ir.Const(..., self.loc))
        self._body.append(ir.SetItem(output, everything, result, self.loc))
        return output

    def _binary(self, expr: Any) -> Any:
        use, output = self._use(expr.fn, expr.lhs, expr.rhs), expr.lhs
        if use is not Use.AS_IT_IS:
            expr.lhs, expr.rhs = self._widened(expr.lhs), self._widened(expr.rhs)
        if use is not Use.INTO:
            return expr
        if self._is_reduction(output):
            message = f"a `prange` cannot reduce into an array of {narrow_in(self._type(output))}, as each step rounds."
            raise errors.TypingError(f"{message} Reduce into float32, and convert the result with `astype`.", self.loc)
        return self._assigned(output, ir.Expr.binop(expr.immutable_fn, expr.lhs, expr.rhs, self.loc))

    def _is_reduction(self, array: Any) -> bool:
        """Whether a `prange` around this statement carries the variable, of which numba gives each thread a copy."""
        blocks = self.function.blocks
        for loop in analysis.compute_cfg_from_blocks(blocks).loops().values() if self._is_parallel else ():
            header = blocks[loop.header]
            phis = (each for each in header.find_insts(ir.Assign) if _op(each.value) == "phi")
            carried = {each.target.unversioned_name for each in phis}
            if self.label in loop.body and array.unversioned_name in carried and self._is_prange(header):
                return True
        return False

    def _is_prange(self, header: Any) -> bool:
        value: Any = next(header.find_exprs("iternext"), None)
        while _op(value) in ("iternext", "getiter"):
            value = self.definition(value.value)
        return _op(value) == "call" and function_of(self._type(value.func)) in (numba.prange, numba.pndindex)

    def _respelled(self, call: Any) -> Any:
        """numba's later passes expand some calls that make an array, and then ask NumPy for its type by name.

        np.array([x, y], T)   ->   np.array([x, y]).astype(T)
        np.zeros(n, T)        ->   np.full(n, 0, T)                with `parallel=True`
        """
        function, keywords = function_of(self._type(call.func)), sorted(call.kws, key=lambda pair: pair[0] == "dtype")
        given = [*call.args, *(each for _, each in keywords)]
        if call.vararg or len(given) != 2:
            return None
        contents, dtype = given
        if function is np.array:
            return self.call_method(self.emit(ir.Expr.call(call.func, [contents], (), self.loc)), "astype", dtype)
        if function in (np.zeros, np.ones) and self._is_parallel:
            filling = self.emit(ir.Const(int(function is np.ones), self.loc))
            return ir.Expr.call(self.constant(np.full, "full"), [contents, filling, dtype], (), self.loc)
        return None

    def _call(self, call: Any) -> Any:
        callee, starred = self._type(call.func), list(self._type(call.vararg)) if call.vararg else []
        keywords = {name: self._type(each) for name, each in call.kws}
        if (use := use_of(callee, [*map(self._type, call.args), *starred], keywords)) is Use.AS_IT_IS:
            return call
        if use is Use.HELPER:
            call.func = self.constant(twin := self._twin_of(callee), twin.__name__)
            return call
        items = (ir.Expr.static_getitem(call.vararg, k, None, self.loc) for k in range(len(starred)))
        args = [*call.args, *map(self.emit, items)]
        self._typemap.update({each.name: type for each, type in zip(args[len(call.args) :], starred, strict=True)})
        output = args.pop() if use is Use.INTO else None
        if isinstance(callee, types.BoundFunction) and is_narrow_array(callee.this):
            if _op(method := self.definition(call.func)) != "getattr":
                raise refusal(function_of(callee), callee.this)
            call.func = self.emit(ir.Expr.getattr(self._widened(method.value), method.attr, self.loc))
        call.args, call.vararg = [self._widened(each) for each in args], None
        call.kws = [(name, self._widened(each)) for name, each in call.kws]
        return self._assigned(output, call) if output else call


def _dtype(type: Any, loc: Any) -> Any:
    return ir.Global("dtype", SimpleNamespace(_numba_type_=type), loc)


def _op(value: Any) -> str | None:
    return value.op if isinstance(value, ir.Expr) else None
