"""Which references host code releases when it raises (stack unwinding).

numba releases none. It depends on its pruning pass, which removes an incref if every path from it leads to a decref
or a `raise`. That pass gives up on the paths through a region, so the arguments would never be freed.
"""

from __future__ import annotations

from collections.abc import Set
from itertools import takewhile
from typing import Any

from llvmlite import ir as llvm
from numba.core import analysis, cgutils, ir
from numba.core.runtime import nrtdynmod

from .lowering.blocks import control_flow, loops_without, op_of
from .rewrite import TEMPORARY, blocks_with_regions

_RETAIN = "NRT_polyacc_retain"
"""Without the prefix, numba 0.62 may take the function for one that needs no counts, and remove all its decrefs."""


def unwound_variables(blocks: dict[int, Any], typemap: Any) -> set[str]:
    """All but the locals of numba's own loops. Pruning still works for those, and keeps atomics out of the loops."""
    loops = loops_without(control_flow(blocks), blocks_with_regions(blocks))
    assigned = analysis.compute_use_defs(blocks).defmap
    outside = {name for label in set(blocks).difference(*loops.values()) for name in assigned[label]}
    return outside & _at_risk(blocks, typemap)


def _at_risk(blocks: dict[int, Any], typemap: Any) -> set[str]:
    """The variables that may hold a value while a statement raises. The others are only passed on."""
    holding = {label: set[str]() for label in blocks}
    found, todo = set[str](), set(blocks)
    while todo:
        block = blocks[label := todo.pop()]
        held = set(holding[label])
        for statement in block.body:
            if isinstance(statement, ir.Del):
                held.discard(statement.value)
            elif not _only_passes_on(statement, typemap):
                found |= held
            if isinstance(statement, ir.Assign):
                held.add(statement.target.name)
        for target in block.terminator.get_targets():
            todo |= set() if held <= holding[target] else {target}
            holding[target] |= held
    return found


def _only_passes_on(statement: Any, typemap: Any) -> bool:
    """A copy to another type may fail, as that of an optional value does."""
    if isinstance(statement, ir.Assign) and isinstance(statement.value, ir.Var):
        return bool(typemap[statement.value.name] == typemap[statement.target.name])
    is_result = op_of(statement) == "static_getitem" and statement.value.value.name.startswith(TEMPORARY)
    is_ours = isinstance(statement, ir.Branch) and statement.cond.name.startswith(TEMPORARY)
    return is_result or is_ours or isinstance(statement, ir.Jump)


def without_increfs(block: Any, unwound: Set[str]) -> set[int]:
    """The identities of the assignments whose reference needs no pinning: it is a new array's, or moves in pinned."""
    found, pinned = set[int](), set(unwound)
    for position, each in enumerate(block.body):
        if not isinstance(each, ir.Assign):
            continue
        dying = {d.value for d in takewhile(lambda s: isinstance(s, ir.Del), block.body[position + 1 :])}
        if op_of(each) == "arrayexpr" or (isinstance(each.value, ir.Var) and each.value.name in pinned & dying):
            found.add(id(each))
            pinned.add(each.target.name)
        elif each.target.name not in unwound:
            pinned.discard(each.target.name)
    return found


def pin_reference(context: Any, builder: Any, type: Any, value: Any) -> None:
    """Exchange the reference that comes with `value` for one whose incref the pruning pass cannot see.

    That pass stops looking at a `raise`. It would remove the incref and leave the decref of the unwinding.
    """
    for _, meminfo in context.nrt.get_meminfos(builder, type, value):
        builder.call(_retain(builder.module), [builder.bitcast(meminfo, cgutils.voidptr_t)])
    context.nrt.decref(builder, type, value)


def keep_apart(builder: Any) -> None:
    """At the end of a block that raises. LLVM would merge the stores by which the pruning pass knows such blocks."""
    builder.asm(llvm.FunctionType(llvm.VoidType(), []), "", "", [], side_effect=True)


def _retain(module: Any) -> Any:
    function = cgutils.get_or_insert_function(module, nrtdynmod.incref_decref_ty, _RETAIN)
    if function.is_declaration:
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        builder = llvm.IRBuilder(function.append_basic_block())
        builder.call(cgutils.get_or_insert_function(module, nrtdynmod.incref_decref_ty, "NRT_incref"), function.args)
        builder.ret_void()
    return function
