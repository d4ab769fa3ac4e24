"""Check a schedule against the exact dependences."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from ...scop.dependences import Dependence, dependences, nests
from ...scop.model import Scop
from .reorder_policy import ReorderPolicy
from .schedule import Node, Ordered, Schedule, Violation, kernels, statements_in, violated


def verify(schedule: Schedule, author: str, verified: Schedule | None = None) -> None:
    """Raises `AssertionError`, since a pass that breaks a dependence has a bug.

    What has the same place as in `verified`, the schedule that the pass was given, is not checked again.
    """
    moved = set(kernels(schedule.nodes)).difference(kernels(verified.nodes) if verified else ())
    if not (changed := {statement for kernel, _ in moved for statement in kernel.statements}):
        return
    within = (d for d in schedule.dependences if d.source.position[0] == d.sink.position[0])
    found = [d for d in (*within, *across_nests(schedule.scop, schedule.nodes)) if {d.source, d.sink} & changed]
    for violation in broken(schedule.nodes, found, schedule.policy):
        raise AssertionError(f"`{author}` breaks the dependence {violation.pairs}")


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
