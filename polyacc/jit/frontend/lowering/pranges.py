"""Find the loops that numba would run on its threads."""

from __future__ import annotations

from typing import Any

from numba import pndindex, prange
from numba.core import ir, ir_utils
from numba.parfors.parfor import internal_prange

from .blocks import control_flow, op_of
from .scalars import Code


def threaded_loops(code: Code) -> set[int]:
    return pranges(code) if getattr(code.context.auto_parallel, "prange", False) else set()


def pranges(code: Code) -> set[int]:
    """The headers of those that `parallel=True` gives threads. numba runs one with a `break` or a `raise` in order."""
    flow, definitions = control_flow(code.blocks), ir_utils.build_definitions(code.blocks)

    def is_prange(header: int) -> bool:
        value: Any = next(code.blocks[header].find_exprs("iternext"), None)
        while isinstance(value, ir.Var) or op_of(value) in ("iternext", "getiter"):
            found = definitions[(value if isinstance(value, ir.Var) else value.value).name]
            value = found[0] if len(found) == 1 else None
        callee = code.typemap[value.func.name] if op_of(value) == "call" else None
        return getattr(callee, "typing_key", None) in (prange, internal_prange, pndindex)

    def has_one_exit(header: int, loop: set[int]) -> bool:
        return all(label == header or loop.issuperset(flow.successors[label]) for label in loop)

    return {header for header, loop in flow.loops.items() if has_one_exit(header, loop) and is_prange(header)}
