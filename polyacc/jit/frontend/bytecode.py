"""Undo what Python 3.12 and later do to comprehensions and to `break`, which would hide their loops."""

from __future__ import annotations

from collections.abc import Set
from typing import Any

from numba.core import compiler_machinery, ir, ir_utils, postproc
from numba.core.unsafe import eh

from .lowering.blocks import control_flow, op_of

_BRACKETS = (eh.mark_try_block, eh.end_try_block, eh.exception_check)


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class PlainControlFlow(compiler_machinery.FunctionPass):
    _name = "polyacc_plain_control_flow"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        code = state.func_ir
        if not (_drop_cleanups(code.blocks) | _drop_restores(code.blocks) | _merge_returns(code.blocks)):
            return False
        code.blocks = {label: code.blocks[label] for label in sorted(control_flow(code.blocks).order)}
        code.blocks = ir_utils.simplify_CFG(code.blocks)
        code._definitions = ir_utils.build_definitions(code.blocks)
        postproc.PostProcessor(code).run()
        return True


def _drop_cleanups(blocks: dict[int, Any]) -> bool:
    """A comprehension lies in a `try`, whose handler only restores its variable. The function may have no other."""
    checks = [block for block in blocks.values() if eh.exception_check in _brackets(block).values()]
    if not checks or not all(_is_cleanup(blocks[block.terminator.truebr]) for block in checks):
        return False
    for block in checks:
        block.body[-1] = ir.Jump(block.terminator.falsebr, block.terminator.loc)
    for block in blocks.values():
        block.body = _without(block.body, _brackets(block).keys())
    return True


def _drop_restores(blocks: dict[int, Any]) -> bool:
    """A comprehension keeps the old value of its variable on Python's stack, even if there was none."""
    sources = ir_utils.build_definitions(blocks)
    found = {
        name for name, values in sources.items() if all(isinstance(v, ir.Expr) and v.op == "undef" for v in values)
    }
    copies = {
        n: {v.name for v in values}
        for n, values in sources.items()
        if n[0] == "$" and all(isinstance(v, ir.Var) for v in values)
    }
    while more := {name for name, origins in copies.items() if origins <= found} - found:
        found |= more
    for block in blocks.values():
        block.body = _without(block.body, found)
    return bool(found)


def _without(statements: list[Any], names: Set[str]) -> list[Any]:
    return [each for each in statements if names.isdisjoint(variable.name for variable in each.list_vars())]


def _brackets(block: Any) -> dict[str, Any]:
    """The variables that hold numba's functions for entering, testing and leaving a `try`."""
    loads = (each for each in block.find_insts(ir.Assign) if isinstance(each.value, ir.Global))
    return {each.target.name: each.value.value for each in loads if any(each.value.value is b for b in _BRACKETS)}


def _is_cleanup(handler: Any) -> bool:
    """numba cannot raise an exception again, and has a failed assertion in that place."""
    *body, end = handler.body
    rest = _without(body, _brackets(handler).keys())
    only_moves = all(isinstance(each, ir.Assign) and isinstance(each.value, ir.Var | ir.Const) for each in rest)
    return only_moves and isinstance(end, ir.StaticRaise) and "RERAISE" in str(end.exc_args)


def _merge_returns(blocks: dict[int, Any]) -> bool:
    """A `break` gets a copy of the short `return` that follows its loop. It jumps to the original again."""
    originals: dict[object, int] = {}
    returns = {label: key for label in sorted(blocks, reverse=True) if (key := _returned(blocks[label]))}
    for label, key in returns.items():
        if originals.setdefault(key, label) != label:
            blocks[label].body = [ir.Jump(originals[key], blocks[label].loc)]
    return len(originals) < len(returns)


def _returned(block: Any) -> tuple[object, ...] | None:
    """The line and the variables of a block that only returns a tuple of those."""
    match block.body:
        case [ir.Assign() as first, ir.Assign() as cast, ir.Return() as end] if op_of(first) == "build_tuple":
            is_plain = op_of(cast) == "cast" and not any(item.is_temp for item in first.value.items)
            return (end.loc.line, *(item.name for item in first.value.items)) if is_plain else None
    return None
