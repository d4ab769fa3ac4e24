"""Check a schedule against the exact dependences."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from ...scop.affine import outputs
from ...scop.convergence import is_exit
from ...scop.dependences import Dependence, dependences, nests
from ...scop.model import Scop
from .reorder_policy import ReorderPolicy
from .schedule import Node, Ordered, Schedule, Sequential, Violation, kernels, loops_of, statements_in, violated


def verify(schedule: Schedule, author: str, verified: Schedule | None = None) -> None:
    """Raises `AssertionError`, since a pass that breaks a dependence has a bug.

    What has the same place as in `verified`, the schedule that the pass was given, is not checked again.
    """
    assert keeps_exits(schedule.nodes), f"`{author}` moves a statement across the exit of its loop"
    moved = set(kernels(schedule.nodes)).difference(kernels(verified.nodes) if verified else ())
    if not (changed := {statement for kernel, _ in moved for statement in kernel.statements}):
        return
    within = (d for d in schedule.dependences if d.source.position[0] == d.sink.position[0])
    found = [d for d in (*within, *across_nests(schedule.scop, schedule.nodes)) if {d.source, d.sink} & changed]
    for violation in broken(schedule.nodes, found, schedule.policy):
        raise AssertionError(f"`{author}` breaks the dependence {violation.pairs}")


def keeps_exits(nodes: Sequence[Node]) -> bool:
    """Whether each convergence loop is a host loop by itself, in whose body no statement has passed an exit."""
    for flag in {each.until for each in statements_in(nodes) if each.until}:
        loop, *others = (node for node in nodes if any(each.until == flag for each in statements_in([node])))
        if others or not isinstance(loop, Sequential):
            return False
        places = {m.statement: (m, kernel, position) for kernel, position in kernels(loop.body) for m in kernel.members}
        for statement, (member, _, position) in places.items():
            steps = outputs(member.time, 0, 1).intersect_domain(statement.domain)
            if statement.until != flag or not steps.is_subset(loops_of(statement, [0])):
                return False
            for exit in filter(is_exit, places):
                _, kernel, theirs = places[exit]
                follows = statement.position > exit.position
                may_share = not kernel.rank and statement.depth == 1
                if len(theirs) > 1 or not (may_share if position == theirs else (position > theirs) == follows):
                    return False
    return True


def across_nests(scop: Scop, nodes: Sequence[Node]) -> Iterator[Dependence]:
    """The dependences between nests that do not run wholly one after the other."""
    turn = {statement: k for k, node in enumerate(nodes) for statement in statements_in([node])}
    for earlier, later in combinations(nests(statements_in(nodes)), 2):
        for source in earlier:
            if sinks := [sink for sink in later if turn[sink] <= turn[source]]:
                yield from dependences(scop, [source], sinks)


def broken(nodes: Sequence[Node], found: Sequence[Dependence], policy: ReorderPolicy) -> Iterator[Violation]:
    """Those of `violated` that neither a reduction's algebra nor the order within a kernel excuses."""
    homes = {statement: kernel for kernel, _ in kernels(nodes) for statement in kernel.statements}
    for violation in violated(nodes, found):
        dependence, _, same_launch = violation
        kernel = homes[dependence.source]
        if same_launch and isinstance(kernel, Ordered) and kernel.keeps(dependence):
            continue
        in_one_nest = dependence.source.position[0] == dependence.sink.position[0]
        relaxed = in_one_nest and policy.relaxes(dependence, kernel.relaxed_from)
        if not relaxed or (dependence.breaks_ties and not same_launch):
            yield violation
