"""Where a host program may let Python's signal handlers run: only in states that the source's loops pass through.

Between two launches of a wavefront, say, the array holds a mixture of time steps.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import islpy as isl

from ...scop.affine import outputs
from ...scop.dependences import union
from ...scop.effects import may_trap
from ...scop.model import Scop, Statement
from ..scheduling.schedule import Node, Placed, Sequential, loops_of, members_in

_IN_ORDER = isl.Map("{ [i] -> [j] : i <= j }")


def whole_loops(scop: Scop, nodes: Sequence[Node], depth: int = 0) -> Iterator[Node]:
    """The nodes that run one loop of the source, after all that precedes it and before all that follows.

    If the node is a host loop, each of its iterations also runs the next few of the source's.
    """
    members = [[m for m in members_in([node]) if _shows(scop, m.statement)] for node in nodes]
    for k, node in enumerate(nodes):
        before, after = ([m.statement for group in side for m in group] for side in (members[:k], members[k + 1 :]))
        own = [member.statement for member in members[k]]
        # The statements that a transformation has made may have their loops in another order.
        if not set(own) <= set(scop.statements) or not is_whole_loop(own, before, after, depth):
            continue
        if not isinstance(node, Sequential):
            yield node
        elif _is_monotone(times := union(_times(member, depth) for member in members[k])):
            yield node
            if times.is_injective():
                yield from whole_loops(scop, node.body, depth + 1)


def is_whole_loop(
    own: Sequence[Statement], before: Iterable[Statement], after: Iterable[Statement], depth: int
) -> bool:
    if len({s.position[depth] for s in own}) > 1 or any(s.depth <= depth for s in own):
        return False
    earlier, later = ([s.position[depth] for s in side] for side in (before, after))
    return bool(own) and max(earlier, default=-1) < own[0].position[depth] < min(later, default=2**62)


def _shows(scop: Scop, statement: Statement) -> bool:
    """Whether the caller can tell that it has run."""
    return may_trap(statement.body) or any(a.writes and scop.arrays[a.array].buffer for a in statement.accesses)


def _times(member: Placed, depth: int) -> isl.Map:
    """From the index of the source's loop to that of the host's."""
    time = outputs(member.time, depth, depth + 1).intersect_domain(member.statement.domain)
    return time.apply_domain(loops_of(member.statement, [depth]))


def _is_monotone(times: isl.Map) -> bool:
    return bool(_IN_ORDER.apply_domain(times).apply_range(times).is_subset(_IN_ORDER))
