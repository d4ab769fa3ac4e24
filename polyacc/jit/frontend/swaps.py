"""Let a region hold a time loop that swaps its buffers.

    for t in range(n): step(a, b); a, b = b, a      ->      x, y, turns = a, b, 0
                                                            for t in range(n): step(a, b); a, b = b, a; turns += 1
                                                            if turns % 2 >= 1: x, y = y, x
                                                            a, b = x, y

Nothing then needs the names that the loop leaves. The lowering unrolls it until each name has its own array again.
"""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any

from numba.core import ir, types

from ...scop.flow import Flow
from .cfg import add_block, retarget
from .lowering.blocks import STORES, assignments, assignments_behind, control_flow, copied_variable, is_in_try, liveness
from .lowering.pranges import threaded_loops
from .lowering.rotations import TURNS, Rotation, rotation_of
from .lowering.scalars import Code
from .lowering.variables import user_name
from .typed_ir import Statements

_MOST_STORES = 18
"""In the unrolled loop. Each costs the compilation of a kernel, and a longer step is beyond time tiles."""


def count_swaps(code: Code) -> Code:
    """With a copy of the blocks, if a loop has changed."""
    flow = control_flow(code.blocks)
    for header in flow.loops:
        rotation = rotation_of(code, flow, header)
        if rotation and not rotation.counter and _is_time_loop(code, flow, header, rotation):
            code = replace(code, blocks={label: block.copy() for label, block in code.blocks.items()})
            _count(code, flow, header, rotation)
            return count_swaps(code)
    return code


def _is_time_loop(code: Code, flow: Flow[int], header: int, rotation: Rotation) -> bool:
    """The arrays that a loop around it makes are scratch, and that loop may be parallel."""
    repeated = {label: code.blocks[label] for loop in flow.loops.values() if header in loop for label in loop}
    if threaded_loops(code) & {label for label, loop in flow.loops.items() if header in loop}:
        return False
    stores = sum(isinstance(each, STORES) for label in flow.loops[header] for each in code.blocks[label].body)
    if stores * rotation.period > _MOST_STORES:
        return False
    origins = (each for name in rotation.sources for each in assignments_behind(name, assignments(repeated)))
    is_guarded = any(is_in_try(block) for block in repeated.values())
    if is_guarded or not all(map(copied_variable, origins)) or len(entries := _entries(flow, header)) != 1:
        return False
    body = code.blocks[entries[0]].body
    return not any(
        isinstance(s, ir.Assign) and s.target.name in rotation.sources for s in body[_statement_start(body) :]
    )


def _statement_start(body: list[Any]) -> int:
    """Where a block begins to make the iterator of the loop that it enters."""
    start = len(body) - 1
    while start and isinstance(body[start - 1], ir.Assign) and not user_name(body[start - 1].target.name):
        start -= 1
    return start


def _entries(flow: Flow[int], header: int) -> list[int]:
    return [label for label in flow.predecessors[header] if label not in flow.loops[header]]


def _count(code: Code, flow: Flow[int], header: int, rotation: Rotation) -> None:
    test, (entry,) = code.blocks[header].terminator, _entries(flow, header)
    before, step = Statements(code, test.loc), Statements(code, test.loc)
    turns = before.assign(before.variable(types.int64, TURNS), before.constant(0))
    step.increase(turns, step.constant(1))
    code.blocks[rotation.latch].body[-1:-1] = step.body
    needed = liveness(code.blocks)[test.falsebr] & rotation.sources.keys()
    own = {name: ir.Var(turns.scope, name, test.loc) for name in rotation.sources} if needed else {}
    saved = {name: _copy(code, before, variable) for name, variable in own.items()}
    if saved:
        restored = [ir.Assign(saved[name], own[name], test.loc) for name in sorted(needed)]
        following = add_block(code.blocks, *restored, ir.Jump(test.falsebr, test.loc))
        for turn in reversed(range(1, rotation.period)):
            following = _turn_again(code, rotation, saved, (turns, turn), following)
        retarget(code.blocks[header], {test.falsebr: following})
    start = _statement_start(code.blocks[entry].body)
    code.blocks[entry].body[start:start] = before.body


def _copy(code: Code, statements: Statements, variable: Any) -> Any:
    return statements.assign(statements.variable(code.typemap[variable.name], variable.name.split(".")[0]), variable)


def _turn_again(code: Code, rotation: Rotation, saved: dict[str, Any], count: tuple[Any, int], following: int) -> int:
    """A block that swaps the saved names once more, if the loop has made so many turns since its last full period."""
    turns, turn = count
    loc = code.blocks[rotation.latch].terminator.loc
    test, swap = Statements(code, loc), Statements(code, loc)
    old = {name: swap.assign(swap.variable(code.typemap[name]), variable) for name, variable in saved.items()}
    for name, source in rotation.sources.items():
        swap.assign(saved[name], old[source])
    rest = test.call(operator.mod, turns, test.constant(rotation.period))
    is_due = test.call(operator.ge, rest, test.constant(turn))
    swapping = add_block(code.blocks, *swap.body, ir.Jump(following, loc))
    return add_block(code.blocks, *test.body, ir.Branch(is_due, swapping, following, loc))
