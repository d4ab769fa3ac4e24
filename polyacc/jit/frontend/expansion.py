"""Replace a call by its loops in the host's own IR, so that they can lie in different regions.

A region cannot allocate an array whose size it computes. Inlined, `bincount` is a region that finds the size, and
another that takes it as an input.
"""

from __future__ import annotations

import inspect
from typing import Any

import numba
import numpy as np
from numba.core import ir_utils, types
from numba.core.inline_closurecall import InlineWorker

from .cfg import pending_temporaries
from .lowering.blocks import control_flow, is_in_try, liveness, op_of
from .lowering.markers import is_number
from .lowering.variables import user_name
from .routines import counting

_EXPANSIONS = {np.bincount: counting.bincount}


def expand_calls(state: Any) -> None:
    """Changes the typed IR in the state of numba's pipeline."""
    function = state.func_ir
    while not function.is_generator and (found := _next_call(state)):
        block, position = found
        statement = block.body[position]
        signature = state.calltypes[statement.value]
        args = tuple(numba.typeof(type.value) if isinstance(type, types.Omitted) else type for type in signature.args)
        contexts: tuple[Any, ...] = state.typingctx, state.targetctx, {}, state.pipeline, state.flags.copy()
        worker = InlineWorker(*contexts, None, state.typemap, state.calltypes)
        callee = state.typemap[statement.value.func.name].typing_key
        routine = _EXPANSIONS[callee](signature.return_type.dtype)
        parameters = inspect.signature(routine).parameters
        given = dict(zip(parameters, statement.value.args, strict=False)) | dict(statement.value.kws)
        *_, inlined, ((rest, _), *_) = worker.inline_function(function, block, position, routine, args)
        labels = {new.name: user_name(old) for old, new in inlined.items()}
        labels |= {inlined[old].name: user_name(variable.name) or "value" for old, variable in given.items()}
        named = {name: label for name in state.typemap if (label := labels.get(name.split(".")[0]))}
        pending = pending_temporaries(liveness(function.blocks)[rest] - {statement.target.name}, state.typemap)
        _rename(function.blocks, state.typemap, named | dict.fromkeys(pending, "value"))
        function._definitions = ir_utils.build_definitions(function.blocks)


def _next_call(state: Any) -> tuple[Any, int] | None:
    """numba gives no threads to a `prange` with a `raise` in it, so with `parallel` the calls in loops stay."""
    blocks = state.func_ir.blocks
    calls = [
        (label, position)
        for label, block in blocks.items()
        for position, statement in enumerate(block.body)
        if op_of(statement) == "call" and _is_expandable(statement.value, state) and not is_in_try(block)
    ]
    loops = control_flow(blocks).loops.values() if calls and state.flags.auto_parallel.enabled else ()
    return next(((blocks[label], k) for label, k in calls if not any(label in loop for loop in loops)), None)


def _is_expandable(call: Any, state: Any) -> bool:
    callee = state.typemap[call.func.name]
    if not isinstance(callee, types.Function) or callee.typing_key not in _EXPANSIONS or call.vararg:
        return False
    return all(
        is_number(type.dtype if isinstance(type, types.Array) else type)
        or isinstance(type, types.NoneType | types.Omitted)
        for type in state.calltypes[call].args
    )


def _rename(blocks: dict[int, Any], typemap: Any, labels: dict[str, str]) -> None:
    """So that reports show each variable under its label."""
    names = {name: f"{label}.polyacc.{name}" for name, label in labels.items()}
    typemap.update({new: typemap[old] for old, new in names.items()})
    ir_utils.replace_var_names(blocks, names)
