"""Which references host code releases when it raises (stack unwinding).

numba releases none. It depends on its pruning pass, which removes an incref if every path from it leads to a decref
or a `raise`. That pass gives up on the paths through a region, so the arguments would never be freed.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir as llvm
from numba.core import analysis, cgutils
from numba.core.runtime import nrtdynmod

from .lowering.blocks import control_flow, loops_without
from .rewrite import blocks_with_regions

_RETAIN = "NRT_polyacc_retain"
"""Without the prefix, numba 0.62 may take the function for one that needs no counts, and remove all its decrefs."""


def unwound_variables(blocks: dict[int, Any]) -> set[str]:
    """All but the locals of numba's own loops. Pruning still works for those, and keeps atomics out of the loops."""
    loops = loops_without(control_flow(blocks), blocks_with_regions(blocks))
    assigned = analysis.compute_use_defs(blocks).defmap
    return {name for label in set(blocks).difference(*loops.values()) for name in assigned[label]}


def pin_reference(context: Any, builder: Any, type: Any, value: Any) -> None:
    """Exchange the reference that comes with `value` for one whose incref the pruning pass cannot see.

    That pass stops looking at a `raise`. It would remove the incref and leave the decref of the unwinding.
    """
    for _, meminfo in context.nrt.get_meminfos(builder, type, value):
        builder.call(_retain(builder.module), [builder.bitcast(meminfo, cgutils.voidptr_t)])
    context.nrt.decref(builder, type, value)


def _retain(module: Any) -> Any:
    function = cgutils.get_or_insert_function(module, nrtdynmod.incref_decref_ty, _RETAIN)
    if function.is_declaration:
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        builder = llvm.IRBuilder(function.append_basic_block())
        builder.call(cgutils.get_or_insert_function(module, nrtdynmod.incref_decref_ty, "NRT_incref"), function.args)
        builder.ret_void()
    return function
