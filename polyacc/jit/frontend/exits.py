"""Give one way out to each loop that a `return` can end, so that it is a statement like any other.

for i in range(n):                  for i in range(n):
    if x[i] < 0: return i     ->        if x[i] < 0: left = True; break
return -1                           else: left = False
                                    if left: return i
                                    return -1
"""

from __future__ import annotations

from typing import Any

from numba.core import ir, types

from ...scop.flow import Flow
from .cfg import add_block, retarget
from .lowering.blocks import control_flow, is_in_try, liveness, op_of, raising_blocks


def join_exits(blocks: dict[int, Any], typemap: Any) -> None:
    """From the innermost loops outwards."""
    flow = control_flow(blocks)
    for header in sorted(flow.loops, key=lambda header: len(flow.loops[header])):
        loop = flow.loops[header]
        leaving = {target for label in loop for target in flow.successors[label]} - loop - raising_blocks(blocks)
        targets = sorted(leaving, key=flow.rank.__getitem__)
        is_plain = len(targets) > 1 and not any(is_in_try(blocks[label]) for label in loop | leaving)
        if is_plain and not _meet(blocks, flow, loop, targets):
            if all(_only_returns(blocks, flow, typemap, target) for target in targets):
                for label in loop:
                    retarget(blocks[label], dict.fromkeys(targets, targets[0]))
            else:
                join(blocks, typemap, header, loop, targets)
            flow = control_flow(blocks)
    for label in blocks.keys() - flow.rank.keys():
        del blocks[label]


def _meet(blocks: dict[int, Any], flow: Flow[int], loop: set[int], targets: list[int]) -> bool:
    """Whether all the ways from the targets to the function's end pass through one block, as after a `break`."""
    ends = [label for label in flow.order if isinstance(blocks[label].terminator, ir.Return)]
    common = set.intersection(*map(flow.reachable, targets)) - loop
    return any(flow.reaching(ends, stop=label) & set(targets) <= {label} for label in common)


def _only_returns(blocks: dict[int, Any], flow: Flow[int], typemap: Any, start: int) -> bool:
    """Whether nothing follows but `return None`, of which Python makes a copy for each `break`."""
    statements = [statement for label in flow.reachable(start) for statement in blocks[label].body]
    only_passes = all(
        isinstance(each, ir.Jump | ir.Return | ir.Assign) and op_of(each) in (None, "cast") for each in statements
    )
    return only_passes and all(typemap[name.name] == types.none for each in statements for name in each.list_vars())


def join(blocks: dict[int, Any], typemap: Any, header: int, loop: set[int], targets: list[int]) -> None:
    """A variable that only some of the targets need gets a zero on the way to the others."""
    live, scope = liveness(blocks), blocks[header].scope
    assigned = {each.target.name for label in loop for each in blocks[label].find_insts(ir.Assign)} - live[header]
    needed = assigned & set().union(*(live[target] for target in targets))
    unset = {target: {name: _zero(typemap[name]) for name in sorted(needed - live[target])} for target in targets}
    if any(zero is None for zeros in unset.values() for zero in zeros.values()):
        return
    loc = blocks[header].terminator.loc
    flags = {target: f"exit.polyacc.{header}.{len(typemap) + k}" for k, target in enumerate(targets[1:])}
    typemap.update(dict.fromkeys(flags.values(), types.boolean))
    choice = targets[0]
    for target, flag in flags.items():
        choice = add_block(blocks, ir.Branch(ir.Var(scope, flag, loc), target, choice, loc))
    ways = {}
    for target in targets:
        values = unset[target] | {flag: other == target for other, flag in flags.items()}
        setting = (ir.Assign(ir.Const(value, loc), ir.Var(scope, name, loc), loc) for name, value in values.items())
        ways[target] = add_block(blocks, *setting, ir.Jump(choice, loc))
    for label in loop:
        retarget(blocks[label], ways)


def _zero(type: Any) -> Any:
    """None for a type that has none."""
    if type.__class__ in (types.Tuple, types.UniTuple):
        items = tuple(map(_zero, type))
        return None if None in items else items
    if isinstance(type, types.IntegerLiteral | types.BooleanLiteral):
        return type.literal_value
    return type.cast_python_value(0) if isinstance(type, types.Number | types.Boolean) else None
