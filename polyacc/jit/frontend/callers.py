"""How compiled code, numba's or ours, calls a decorated function.

numba's own lowering of a call is replaced by one that goes straight to the body, for LLVM to inline.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from llvmlite import ir as llvm
from numba.core import cgutils, imputils

from ..call.specialization import Specialization
from .borrowing import can_borrow
from .entries import BODY, Manner
from .lowering.markers import I1, I64

_EAGER_CALLS = 8
"""On a GPU, so many calls with arrays on the host waste about 3 ms."""
_PARFOR = "__numba_parfor_gufunc"
"""In the name of the function that numba's threads run."""


class _WithManner:
    """Stands for a builder while numba's calling convention emits a call, and adds the arguments that it lacks."""

    def __init__(self, builder: Any, manner: Manner) -> None:
        self._builder, self._manner = builder, manner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._builder, name)

    def call(self, callee: Any, args: list[Any], **options: Any) -> Any:
        return self._builder.call(callee, [*args, *self._manner] if callee.name.endswith(BODY) else args, **options)


def lower_calls_of(compiled: Any, context: Any) -> None:
    """`compiled` is one of numba's compile results."""
    call = partial(_call, compiled.fndesc, compiled.metadata["polyacc"])
    vars(call).update(libs=(compiled.library,))
    context.remove_user_function(compiled.entry_point)
    context._defns[compiled.entry_point].append(call, compiled.fndesc.argtypes)


def _call(fndesc: Any, callee: Specialization, context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """A failure counts as a `raise`, since the caller's references are pruned only if every other path drops them."""
    convention, manner = context.call_conv, _manner(builder, callee)
    usual = convention.get_function_type(fndesc.restype, fndesc.argtypes)
    kind = llvm.FunctionType(usual.return_type, [*usual.args, *(each.type for each in manner)])
    body = cgutils.get_or_insert_function(builder.module, kind, fndesc.mangled_name + BODY)
    status, result = convention.call_function(_WithManner(builder, manner), body, fndesc.restype, fndesc.argtypes, args)
    with cgutils.if_unlikely(builder, status.is_error):
        if can_borrow(fndesc.argtypes):
            with builder.if_then(builder.not_(convention.check_try_status(builder).in_try)):
                raising = builder.store(status.excinfoptr, convention._get_excinfo_argument(builder.function))
                raising.set_metadata("numba_exception_output", builder.module.add_metadata([cgutils.true_bit]))
                builder.ret(status.code)
        convention.return_status_propagate(builder, status)
    return imputils.fix_returning_optional(context, builder, signature, status, result)


def _manner(builder: Any, callee: Specialization) -> Manner:
    """A target that the user names is used at any size, but not for each pixel or pair.

    So the first few calls from one place count as calls from Python, unless the caller's own call does not.
    """
    caller, options = builder.function, callee.options
    own = Manner.of(caller) if caller.name.endswith(BODY) else Manner(I1(1), I1(_PARFOR in caller.name))
    if options.strict or options.policy.is_automatic or not callee.regions:
        return own._replace(enters_at_once=I1(options.strict))
    calls = cgutils.alloca_once(builder, I64)
    builder.store(builder.add(earlier := builder.load(calls), I64(1)), calls)
    is_early = builder.icmp_unsigned("<", earlier, I64(_EAGER_CALLS))
    return own._replace(enters_at_once=builder.and_(is_early, own.enters_at_once))
