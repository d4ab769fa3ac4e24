"""The typed IR of the functions that a region calls, which are lowered again as part of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numba.core import types, typing
from numba.np.ufunc.ufuncbuilder import UFuncDispatcher

from ...call.specialization import Specialization
from ..recompiling import Compiling, compiled_again, snapshot_of
from ..routines.routine import Routine
from .markers import Markers
from .sampling import is_sampler
from .scalars import Code, ScalarLowering
from .values import Elements, Typed, together

_LIBRARIES = ("builtins", "cmath", "math", "numba", "numpy", "operator", "random")

_WRITTEN_AS_LOOPS = {np.cross, np.nanmean, np.nanstd, np.nansum, np.nanvar, np.round, np.searchsorted, np.trace}
"""NumPy functions whose implementation in numba is plain enough to be lowered like a helper."""


def is_library(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "builtins").split(".")[0].lstrip("_") in _LIBRARIES


def dispatcher_of(callee: Any, signature: Any, within_library: bool) -> Any:
    """What compiles a function that is to be lowered as a helper, or None for any other.

    Helpers are `njit` functions, the user's `register_jitable` functions and overloads, numba's samplers,
    and those functions of arrays in its library that are listed above or that these call.
    """
    if isinstance(callee, types.Dispatcher):
        return callee.dispatcher
    if not isinstance(callee, types.Function):
        return None
    if is_library(callee.typing_key) and not is_sampler(callee):
        takes_arrays = any(isinstance(type, types.Array) for type in signature.args)
        if not takes_arrays or not (within_library or callee.typing_key in _WRITTEN_AS_LOOPS):
            return None
    overloads = (template for template in callee.templates if hasattr(template, "_compiled_overloads"))
    for dispatcher, _ in (entry for template in overloads for entry in template._impl_cache.values()):
        if dispatcher and any(c.entry_point is callee.get_impl_key(signature) for c in dispatcher.overloads.values()):
            return dispatcher
    return None


def code_of(markers: Markers, dispatcher: Any, signature: Any) -> Code:
    """From the IR that numba kept when it compiled the function.

    It is compiled again if it came from a disk cache without that, has parfors, or has globals that have changed since.
    """
    if not isinstance(dispatcher, Compiling) or not dispatcher.targetoptions.get("nopython", True):
        raise markers.unsupported("object mode needs the Python interpreter")
    name = dispatcher.py_func.__name__
    if isinstance(signature.return_type, types.Generator):
        raise markers.unsupported(f"`{name}` is a generator. Let it return an array")
    is_ufunc = isinstance(dispatcher, UFuncDispatcher)
    compiled = dispatcher.overloads[signature] if is_ufunc else dispatcher.get_compile_result(signature)
    if compiled.objectmode:
        raise markers.unsupported("object mode needs the Python interpreter")
    ours = Specialization.of(compiled)
    if ours and ours.options.exact and not markers.exact:
        raise markers.unsupported(f"`{name}` is exact, and its caller is not. Give both the same `exact`")
    snapshot = None
    if not is_library(dispatcher.py_func) and not (snapshot := snapshot_of(dispatcher, compiled)):
        raise markers.unsupported(f"`{name}` may have been compiled when its globals had other values")
    code = Code.kept_by(compiled)
    has_parfors = code and not ours and code.context.auto_parallel.enabled
    if not code or has_parfors or (snapshot and snapshot.spoils_ir()):
        if snapshot and (lost := snapshot.lost()):
            raise markers.unsupported(f"`{name}` was compiled when {lost[0]} had another value")
        code = Code.kept_by(compiled_again(dispatcher, compiled, snapshot))
    assert code
    return code


def run(scalars: ScalarLowering, routine: Routine, *args: Typed) -> Typed:
    """Lower a call of one of polyacc's own functions."""
    typed, name = routine.typed(tuple(types.unliteral(type) for _, type in args)), routine.py_func.__name__
    scalars.markers.routine_lines.add(scalars.markers.line)
    code = Code(name, typed.func_ir.blocks, typed.typemap, typed.calltypes, typed.targetctx, is_routine=True)
    return scalars.inline_code(name, code, typed.return_type(*typed.args), args), typed.return_type


def for_routine(array: Elements) -> Typed:
    """As an argument of one. Its subscripts are never negative."""
    return replace(array.view(), wraps=False), types.Array(array.dtype, len(array.shape), "A")


def by_position(signature: Any, args: Sequence[Typed], keywords: dict[str, Typed]) -> Sequence[Typed]:
    """One argument for each parameter. A default is left in its type, as `Omitted`."""
    return tuple(
        typing.fold_arguments(
            signature.pysig,
            list(args),
            keywords,
            lambda position, parameter, item: item,
            lambda position, parameter, default: (None, types.Omitted(default)),
            lambda position, parameter, items: together(items),
        )
    )
