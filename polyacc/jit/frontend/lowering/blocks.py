"""Questions about the blocks of numba's IR."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

from numba.core import analysis, ir
from numba.core.unsafe import eh

from ....scop.flow import Flow

STORES = ir.SetItem | ir.StaticSetItem
SUBSCRIPTS = ("getitem", "static_getitem")
FITS, KEEP, TRIM, ROOMY = "fits", "keep", "trim", ".polyacc.roomy"
"""Expressions of our own, and what the name of their operand has in it. `trimming` explains them."""


def op_of(node: Any) -> str | None:
    """The kind of an expression, or of the one that a statement assigns."""
    value = node.value if isinstance(node, ir.Assign) else node
    return value.op if isinstance(value, ir.Expr) else None


def assignments(blocks: dict[int, Any]) -> list[Any]:
    return [each for label in sorted(blocks) for each in blocks[label].find_insts(ir.Assign)]


def copied_variable(assignment: Any) -> str | None:
    """The variable whose array the target gets. `a += 1` assigns `a`, but keeps its array."""
    value = assignment.value.lhs if op_of(assignment) == "inplace_binop" else assignment.value
    return value.name if isinstance(value, ir.Var) else None


def assignments_behind(name: str, statements: Sequence[Any]) -> Iterator[Any]:
    """Those to an array variable, and to all the variables that it is a copy of."""
    todo, seen = [name], set()
    while todo:
        if (current := todo.pop()) not in seen:
            seen.add(current)
            own = [each for each in statements if isinstance(each, ir.Assign) and each.target.name == current]
            todo += filter(None, map(copied_variable, own))
            yield from own


def views_among(assignments: Sequence[Any]) -> set[str]:
    """The variables that get an item of something, or a copy of one."""
    views = {each.target.name for each in assignments if op_of(each) in (*SUBSCRIPTS, "pair_first")}
    for each in assignments:
        if isinstance(each.value, ir.Var) and each.value.name in views:
            views.add(each.target.name)
    return views


def liveness(blocks: dict[int, Any]) -> dict[int, set[str]]:
    """The variables that are live at the start of each block."""
    uses = analysis.compute_use_defs(blocks)
    live = {label: set(uses.usemap[label]) for label in blocks}
    flow, changed = control_flow(blocks), True
    while changed:
        changed = False
        for label in reversed(flow.order):
            size = len(live[label])
            for target in flow.successors[label]:
                live[label] |= live[target] - uses.defmap[label]
            changed |= len(live[label]) != size
    return live


def control_flow(blocks: dict[int, Any]) -> Flow[int]:
    return Flow(min(blocks), {label: block.terminator.get_targets() for label, block in blocks.items()})


def loops_without(flow: Flow[int], labels: set[int]) -> dict[int, set[int]]:
    """The outermost loops that have none of these blocks, by their headers."""
    free = {header: loop for header, loop in flow.loops.items() if loop.isdisjoint(labels)}
    return {header: loop for header, loop in free.items() if not any(loop < other for other in free.values())}


def dominates(flow: Flow[int], earlier: int, later: int) -> bool:
    """Whether every way to `later` leads through `earlier`."""
    return earlier == flow.order[0] or flow.order[0] not in flow.reaching([later], stop=earlier)


def straight_before(flow: Flow[int], label: int) -> list[int]:
    """The block, and those that lead to it with no other way in or out."""
    labels = [label]
    while len(before := flow.predecessors[labels[-1]]) == 1 and len(flow.successors[before[0]]) == 1:
        labels.append(before[0])
    return labels


def can_end_early(blocks: dict[int, Any], flow: Flow[int], label: int) -> bool:
    """Whether the outermost loop around a block is a `while`, or has a `break` or a `return`."""
    header, loop = max((each for each in flow.loops.items() if label in each[1]), key=lambda each: len(each[1]))
    targets = {target for each in loop - {header} for target in blocks[each].terminator.get_targets()}
    return not any(blocks[header].find_exprs("iternext")) or bool(targets - loop - raising_blocks(blocks))


def is_in_try(block: Any) -> bool:
    """numba catches what is raised in a block, and only there, if the block ends by checking for an exception."""
    values = (assignment.value for assignment in block.find_insts(ir.Assign))
    return any(isinstance(value, ir.Global) and value.value is eh.exception_check for value in values)


def raising_blocks(blocks: dict[int, Any]) -> set[int]:
    """The blocks from which only a `raise` can follow."""
    raising = {
        label for label, block in blocks.items() if isinstance(block.terminator, ir.StaticRaise | ir.DynamicRaise)
    }
    while more := {
        label
        for label, block in blocks.items()
        if label not in raising and raising.issuperset(block.terminator.get_targets() or [None])
    }:
        raising |= more
    return raising


def ways_out(blocks: dict[int, Any], inside: Set[int], raising: Set[int]) -> set[int]:
    """The blocks that follow those `inside`, without traps. If all of them raise, the last in the source is no trap."""
    following = {target for label in inside for target in blocks[label].terminator.get_targets()} - inside
    in_order = sorted(following, key=lambda label: (blocks[label].terminator.loc.line or 0, label))
    return following - raising or set(in_order[-1:])


def is_own(statement: Any) -> bool:
    """Whether its line can be trusted. Jumps and the copies that replace phis borrow theirs."""
    return not isinstance(statement, ir.Jump) and not (
        isinstance(statement, ir.Assign) and isinstance(statement.value, ir.Var) and not statement.value.is_temp
    )


def loop_line(blocks: dict[int, Any], flow: Flow[int], header: int) -> int:
    """That of the `for` or the `while`. Python may test a `while` at the bottom, so that the body comes first."""
    if fetch := next(blocks[header].find_exprs("iternext"), None):
        return int(fetch.loc.line or 0)
    body = (each for label in sorted(flow.loops[header], key=flow.rank.__getitem__) for each in blocks[label].body)
    first = next(filter(is_own, body), blocks[header].terminator)
    return int(min(each.loc.line or 0 for each in (first, *(blocks[k].terminator for k in flow.latches(header)))))


def leaving_blocks(successors: Mapping[int, Sequence[int]], inside: Set[int], raising: Set[int]) -> list[int]:
    """The blocks that return, or jump out other than to raise."""
    return [label for label, targets in successors.items() if not targets or set(targets) - inside - raising]


def is_copy(statement: Any) -> bool:
    """Its line cannot be trusted: a copy that stands for a phi has that of another statement."""
    return isinstance(statement, ir.Assign) and isinstance(statement.value, ir.Var)


def operands_of(statement: Any) -> list[str]:
    used = statement.value if isinstance(statement, ir.Assign) else statement
    return [variable.name for variable in used.list_vars()] if isinstance(used, ir.Inst) else []
