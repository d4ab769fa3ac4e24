"""Put a function's regions into its numba IR."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from numba.core import ir, types

from .cfg import add_block, retarget
from .finder import Candidate
from .lowering.blocks import op_of
from .lowering.scalars import Code

TEMPORARY = "$polyacc."
"""How the names of our own variables begin."""
_REGION = TEMPORARY + "region."
"""With a region's number, the variable that stands for it as a callee."""
_numbers = itertools.count()


def is_region_call(value: Any) -> bool:
    """Whether the value of an assignment runs a region."""
    return op_of(value) == "call" and bool(value.func.name.startswith(_REGION))


def blocks_with_regions(blocks: dict[int, Any]) -> set[int]:
    return {label for label, block in blocks.items() if any(map(is_region_call, block.find_exprs()))}


def region_number(call: Any) -> int:
    return int(call.func.name.removeprefix(_REGION))


def _run_region() -> None:
    """numba's passes take an unknown function to have side effects, so they neither drop nor move its calls."""


def insert_guards(code: Code, regions: Sequence[Candidate]) -> None:
    """
    loops   ->   if run_region(inputs): take its outputs
                 else: loops
    """
    guards = [_guard(code, found, number) for number, found in enumerate(regions)]
    for found, guard in zip(regions, guards, strict=True):
        for label in code.blocks.keys() - found.piece.blocks - {guard}:
            retarget(code.blocks[label], {found.piece.entry: guard})


def _guard(code: Code, found: Candidate, number: int) -> int:
    """Adds the blocks of one guard, and returns the label of its test."""
    typemap, entry = code.typemap, code.blocks[found.piece.entry]
    loc = entry.body[0].loc

    def variable(name: str) -> Any:
        return ir.Var(entry.scope, name, loc)

    def define(body: list[Any], value: Any, type: Any, name: str = "") -> Any:
        target = variable(name or f"{TEMPORARY}{next(_numbers)}")
        typemap[target.name] = type
        body.append(ir.Assign(value, target, loc))
        return target

    test: list[Any] = []
    arguments = list(map(variable, found.lowered.inputs))
    arguments += (define(test, ir.Global("constant", value, loc), type) for value, type in found.lowered.constants)
    callee = define(test, ir.Global("run_region", _run_region, loc), types.Opaque("region"), f"{_REGION}{number}")
    call = ir.Expr.call(callee, arguments, (), loc)
    type = types.Tuple([types.boolean, *(typemap[name] for name in found.outputs)])
    code.calltypes[call] = type(*(typemap[each.name] for each in arguments))
    result = define(test, call, type)
    ran, *outputs = (ir.Expr.static_getitem(result, k, None, loc) for k in range(len(type)))
    condition = define(test, ran, types.boolean)

    taking = [ir.Assign(item, variable(name), loc) for name, item in zip(found.outputs, outputs, strict=True)]
    saved = {name: define(taking, variable(source), typemap[source]) for name, source in found.aliases.items()}
    taking += (ir.Assign(copy, variable(name), loc) for name, copy in saved.items())  # all at once, as in a swap
    taken = add_block(code.blocks, *taking, ir.Jump(found.piece.exit, loc))
    return add_block(code.blocks, *test, ir.Branch(condition, taken, found.piece.entry, loc))
