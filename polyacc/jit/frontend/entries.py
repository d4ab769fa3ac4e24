"""The two ways into a compiled function. Both call one body, with a flag that says whether to enter at once.

    from Python:          enter(call); ...; leave(call)
    from compiled code:   ...; if call.is_entered: leave(call)

On the second way, the first region that leaves numba's loops enters. So a helper that offloads nothing costs its
caller nothing, and LLVM can inline it.
"""

from __future__ import annotations

import copy
import ctypes
from typing import Any, NamedTuple

from llvmlite import ir as llvm
from numba.core import callconv, cgutils, types

from ..call import glue
from ..call.specialization import Specialization
from .lowering.markers import I1, I64

POINTER = llvm.IntType(8).as_pointer()
BODY, _FROM_PYTHON = ".body", ".python"


class Manner(NamedTuple):
    """The last parameters of a body, each an `i1`."""

    enters_at_once: Any
    is_among_threads: Any
    """Whether it is called from a loop on numba's threads, so that no other core is free."""

    @staticmethod
    def of(body: Any) -> Manner:
        return Manner(*body.args[-len(Manner._fields) :])


def symbol(module: Any, name: str) -> Any:
    """The address of a record or a slot."""
    return module.globals.get(name) or cgutils.add_global_variable(module, llvm.IntType(8), name)


def call_glue(builder: Any, name: str, *args: Any) -> Any:
    signature = llvm.FunctionType(I64, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"polyacc_{name}"), args)


def if_raised(builder: Any, result: Any) -> Any:
    return cgutils.if_unlikely(builder, builder.icmp_signed("<", result, I64(0)))


def load_field(builder: Any, address: Any, field: Any, type: Any = I64) -> Any:
    """`field` is an attribute of a ctypes structure's class."""
    return builder.load(builder.bitcast(builder.gep(address, [I64(field.offset)]), type.as_pointer()))


def stack_words(builder: Any, count: int) -> Any:
    """Without the zero that numba's `alloca_once` stores, in each iteration of a caller that inlines the function."""
    with builder.goto_entry_block():
        return builder.alloca(I64, count)


class FromPython:
    """Stands for a function's descriptor while numba makes its wrapper, which then calls the entry for Python."""

    def __init__(self, fndesc: Any) -> None:
        self._fndesc, self.llvm_func_name = fndesc, fndesc.llvm_func_name + _FROM_PYTHON

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fndesc, name)


class Entries:
    """`builder` is that of the body. `call` points at its `Call`, which has no values until it is *prepared*."""

    def __init__(self, context: Any, module: Any, fndesc: Any, compiled: Specialization) -> None:
        self._context, self._fndesc, self._is_strict = context, fndesc, compiled.options.strict
        self._usual = context.declare_function(module, fndesc)
        self.record, self.body = symbol(module, compiled.symbol), self._declare(BODY, *[I1] * len(Manner._fields))
        self.manner = Manner.of(self.body)
        self.builder = builder = llvm.IRBuilder(self.body.append_basic_block("entry"))
        self._words = builder.alloca(llvm.ArrayType(I64, ctypes.sizeof(glue.Call) // 8))
        self.call = builder.bitcast(self._words, POINTER)
        self._is_prepared, self._is_alert = (cgutils.alloca_once(builder, I1) for _ in range(2))
        """Both are apart from the `Call`, so that they stay in registers, and are known if nothing is offloaded."""

    def _declare(self, suffix: str, *further: Any) -> Any:
        usual, fndesc = self._usual, self._fndesc
        signature = llvm.FunctionType(callconv.errcode_t, [*usual.ftype.args, *further])
        function = llvm.Function(usual.module, signature, usual.name + suffix)
        self._context.call_conv.decorate_function(self.as_usual(function), fndesc.args, fndesc.argtypes, fndesc.noalias)
        return function

    def as_usual(self, function: Any) -> Any:
        """What numba's calling convention is to see of a function: only the parameters that it knows."""
        seen = copy.copy(function)
        seen.args = function.args[: len(self._usual.args)]
        return seen

    def enter(self) -> None:
        """At the start of the body."""
        with self.builder.if_then(self.manner.enters_at_once):
            self.prepare()
            with if_raised(self.builder, call_glue(self.builder, "enter", self.record, self.call)):
                self._context.call_conv.return_exc(self.builder)
            self.take_note()

    def take_note(self) -> None:
        """After anything that may have given the call a table of buffers, or patience."""
        builder = self.builder
        table, patience = (load_field(builder, self.call, each) for each in (glue.Call.table, glue.Call.patience))
        is_alert = builder.or_(cgutils.is_not_null(builder, table), builder.icmp_signed(">", patience, I64(0)))
        builder.store(is_alert, self._is_alert)

    def is_alert(self) -> Any:
        """Whether the call may have either."""
        return self.builder.load(self._is_alert)

    def is_positive(self, field: Any) -> Any:
        """Of the call's `table` or `patience`."""
        return self._is_positive(field, self._is_alert)

    def prepare(self) -> None:
        builder = self.builder
        with builder.if_then(builder.not_(builder.load(self._is_prepared))):
            builder.store(self._words.allocated_type(None), self._words)
            builder.store(cgutils.true_bit, self._is_prepared)

    def _is_positive(self, field: Any, provided: Any) -> Any:
        builder, result = self.builder, cgutils.alloca_once_value(self.builder, cgutils.false_bit)
        with cgutils.if_unlikely(builder, builder.load(provided)):
            builder.store(builder.icmp_signed(">", load_field(builder, self.call, field), I64(0)), result)
        return builder.load(result)

    def leave(self, status: Any) -> None:
        """Return `status`, unless leaving raises."""
        builder = self.builder
        with (
            cgutils.if_unlikely(builder, self._is_positive(glue.Call.is_entered, self._is_prepared)),
            if_raised(builder, call_glue(builder, "leave", self.record, self.call, builder.sext(status, I64))),
        ):
            with builder.if_then(builder.icmp_signed("==", status, callconv.RETCODE_OK)):
                self._drop_result(builder)
            self._context.call_conv.return_exc(builder)
        builder.ret(status)

    def define(self, inlines: bool, recurs: bool) -> None:
        """If it `inlines`, compiled callers get a copy of the body whatever LLVM thinks of its size.

        If it `recurs`, it does so through numba's usual entry, which therefore gets a copy too.
        """
        if (inlines and not recurs) or self._fndesc.inline:
            self.body.attributes -= {"noinline", "optnone"}
            self.body.attributes.add("alwaysinline")
        for function, enters in ((self._declare(_FROM_PYTHON), True), (self._usual, self._is_strict)):
            builder = llvm.IRBuilder(function.append_basic_block("entry"))
            copies = recurs and not enters and "noinline" not in self.body.attributes
            arguments = [*function.args, *Manner(I1(enters), I1(0))]
            builder.ret(builder.call(self.body, arguments, attrs=["alwaysinline" if copies else "noinline"]))

    def _drop_result(self, builder: Any) -> None:
        context, type = self._context, self._fndesc.restype
        type = type.type if isinstance(type, types.Optional) else type  # None is returned as a status of its own
        if context.enable_nrt:
            returned = context.data_model_manager[type].from_return(builder, builder.load(builder.function.args[0]))
            context.nrt.decref(builder, type, returned)
