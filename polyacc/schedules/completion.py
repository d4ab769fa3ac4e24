"""What `auto` does: it leaves untouched nests to the usual scheduler, and shares out the loops of the others."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from ..errors import ScheduleError
from .checks import Checked
from .nesting import Nesting
from .tree import BLOCK_AXES, THREAD_AXES, For, Node, Tree, blocks, loops, renamed


def is_untouched(nesting: Nesting, nodes: Sequence[Node]) -> bool:
    """Whether some outermost nodes are statements of the source, in the loops and the order that it gave them."""
    members = blocks(*nodes)
    return (
        not any(loop.mode or loop.caches for loop in loops(*nodes))
        and all(block.statement in nesting.tree.scop.statements for block in members)
        and all(block.variables == tuple(loop.variable for loop in nesting.paths[block]) for block in members)
        and all(
            a.statement.position < b.statement.position
            and len(nesting.shared(a, b)) == a.statement.shared_loops(b.statement)
            for a, b in itertools.pairwise(members)
        )
    )


def completed(checked: Checked, left: Sequence[Node], on_cpu: bool) -> Checked:
    """Mark loops wherever that is legal, outside the outermost nodes `left`. No loop moves or loses its mark."""
    numbers = itertools.count()
    # The copies of loops around an initialisation need names of their own.
    body = tuple(renamed(node, lambda loop: f"{loop.name}#{next(numbers)}") for node in checked.body)
    names = [loop.name for old, new in zip(checked.body, body, strict=True) if old not in left for loop in loops(new)]
    current = Checked(replace(checked.tree, body=body))
    # Outermost loops first, then the loops on the host around those that were parallel already, and reductions last.
    for may_reduce, name in [*((False, name) for name in names + names[::-1]), *((True, name) for name in names)]:
        loop = next(loop for loop in loops(*current.tree.body) if loop.name == name)
        if not loop.mode and (mode := _wanted(current.tree, loop, on_cpu, may_reduce)):
            try:
                marked = Checked(current.tree.replaced(loop, replace(loop, mode=mode)))
            except ScheduleError:
                continue
            current = marked if may_reduce or marked.atomic == current.atomic else current
    return current


def _wanted(tree: Tree, loop: For, on_cpu: bool, may_reduce: bool) -> str:
    """How a loop would best run, if it could."""
    path, inside = tree.path(loop), loops(*loop.body)
    modes = {each.mode for each in (*path, *inside) if each.is_spread}
    if not modes:
        return "parallel"
    if may_reduce:
        return ""
    if modes == {"parallel"} and not any(each.is_spread for each in path):
        return "parallel" if len(loop.body) == 1 and inside[0].is_spread and not loop.caches else ""
    if modes == {"parallel"}:
        is_adjacent = bool(path) and path[-1].mode == "parallel" and len(path[-1].body) == 1
        return "parallel" if is_adjacent and not on_cpu and not any(each.is_spread for each in inside) else ""
    if not any(each.is_spread for each in path):
        return next((axis for axis in BLOCK_AXES if axis not in modes), "")
    return "" if modes & {*THREAD_AXES} else THREAD_AXES[0]
