"""Let a region hold a time loop that swaps its buffers.

    for t in range(n): step(a, b); a, b = b, a      ->      x, y, turns = a, b, 0
                                                            for t in range(n): step(a, b); a, b = b, a; turns += 1
                                                            if turns % 2 >= 1: x, y = y, x
                                                            a, b = x, y

Nothing then needs the names that the loop leaves, by any of its exits. The lowering unrolls it until each name has its
own array again.
"""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any

from numba.core import ir, types

from ...scop.flow import Flow
from .cfg import add_block, retarget, statement_start
from .exits import join
from .lowering.blocks import STORES, assignments, assignments_behind, control_flow, copied_variable, is_in_try, liveness
from .lowering.pranges import threaded_loops
from .lowering.rotations import TURNS, Rotation, rotation_of
from .lowering.scalars import Code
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
    if not all(old in rotation.sources for names in _needed(code, rotation).values() for old in names.values()):
        return False
    origins = (each for name in rotation.sources for each in assignments_behind(name, assignments(repeated)))
    is_guarded = any(is_in_try(block) for block in repeated.values())
    if is_guarded or not all(map(copied_variable, origins)) or len(entries := _entries(flow, header)) != 1:
        return False
    body = code.blocks[entries[0]].body
    return isinstance(body[-1], ir.Branch) or not any(
        isinstance(s, ir.Assign) and s.target.name in rotation.sources for s in body[statement_start(body) :]
    )


def _entries(flow: Flow[int], header: int) -> list[int]:
    return [label for label in flow.predecessors[header] if label not in flow.loops[header]]


def _count(code: Code, flow: Flow[int], header: int, rotation: Rotation) -> None:
    blocks, (entry,), loc = code.blocks, _entries(flow, header), code.blocks[header].terminator.loc
    needed, before, step = _needed(code, rotation), Statements(code, loc), Statements(code, loc)
    turns = before.assign(before.variable(types.int64, TURNS), before.constant(0))
    step.increase(turns, step.constant(1))
    retarget(blocks[rotation.latch], {header: (latch := add_block(blocks, *step.body, ir.Jump(header, loc)))})
    if any(needed.values()):
        saved = {name: _copy(code, before, ir.Var(turns.scope, name, loc)) for name in rotation.sources}
        targets = []
        for (label, target), names in needed.items():
            restored = (ir.Assign(saved[str(old)], ir.Var(turns.scope, name, loc), loc) for name, old in names.items())
            following = add_block(blocks, *restored, ir.Jump(target, loc))
            for turn in reversed(range(1, rotation.period)) if names else ():
                following = _turn_again(code, rotation, saved, (turns, turn), following)
            retarget(blocks[label], {target: following})
            targets.append(following)
        if len(targets) > 1:
            join(blocks, code.typemap, header, flow.loops[header] | {latch}, targets)
    if isinstance(blocks[entry].terminator, ir.Branch):  # the first test of a `while`
        retarget(blocks[entry], {header: add_block(blocks, *before.body, ir.Jump(header, loc))})
    else:
        start = statement_start(blocks[entry].body)
        blocks[entry].body[start:start] = before.body


def _needed(code: Code, rotation: Rotation) -> dict[tuple[int, int], dict[str, str | None]]:
    """Of the variables that each way out leaves, those that later code uses and that do not keep their arrays."""
    live = liveness(code.blocks)
    return {
        way: {name: old for name, old in sorted(has.items()) if name in live[way[1]] and _moves(rotation, name, old)}
        for way, has in rotation.exits.items()
    }


def _moves(rotation: Rotation, name: str, old: str | None) -> bool:
    return name != old or name in rotation.sources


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
