"""Run the short loops of a host loop in one block, where their launches would take longer than their work."""

import itertools
from collections.abc import Callable, Iterable, Sequence

from ...scop.expr import Expr, all_of
from ..analysis.loop_bounds import Scanner
from ..analysis.nesting import Body, nests_in
from ..mapping.host_program import HostLoop, Site
from ..plan.nodes import If, Step
from ..scheduling.bands import is_skewed
from ..scheduling.schedule import Parallel, Placed, Sequential, loops_of, statements_in, strip_mined

_STEPS_PER_LAUNCH = 512
"""Launches stay short, for the sake of Ctrl-C and of a display's watchdog."""
_MOST_POINTS = 8192
_MOST_POINTS_IN_PART = 4096
"""Where fewer launches are saved."""


def in_one_block(loop: HostLoop) -> tuple[Sequential, Expr] | None:
    """For a loop around single loops that are parallel as written, at the sizes where these are short.

    for t: launch(for i: f); launch(for i: g)   ->   launch(for t: (for i: f); barrier; (for i: g); barrier)
    """
    statements = statements_in([loop.node])
    if max(statement.depth for statement in statements) != 2 or is_skewed(loop.node, 0):
        return None
    kernel = Parallel(tuple(Placed(s, strip_mined(s, _STEPS_PER_LAUNCH), loops_of(s, ())) for s in statements), 0)
    short = _are_short(loop.site.program.body(kernel), 1, loop.site.scanner, _MOST_POINTS)
    return (Sequential((kernel,)), short) if short else None


def join_short_kernels(
    nodes: Sequence[Parallel], site: Site, usual: Callable[[Sequence[Parallel]], Iterable[Step]]
) -> list[Step]:
    """The same for one step of a loop that has larger kernels too. Those are mapped in the `usual` way.

    for k: launch(norm); launch(scale); launch(update)   ->   for k: launch(norm; barrier; scale); launch(update)
    """
    whole_loop = any(isinstance(loop, Sequential) and loop.body == tuple(nodes) for loop in site.schedule.nodes)
    if not site.schedule.config.everywhere.one_block or (whole_loop and all(map(_is_single_loop, nodes))):
        return list(usual(nodes))
    steps: list[Step] = []
    for single, group in itertools.groupby(nodes, _is_single_loop):
        run = list(group)
        if single and len(run) > 1:
            members = sorted((m for node in run for m in node.members), key=lambda m: m.statement.position)
            alone = (Placed(m.statement, m.time, loops_of(m.statement, ())) for m in members)
            joined = Parallel(tuple(alone), run[0].depth)
            if short := _are_short(site.program.body(joined), joined.depth, site.scanner, _MOST_POINTS_IN_PART):
                in_one = site.instead(run, joined, "in place of the next kernels when their loops are short")
                steps.append(If(short, tuple(in_one), tuple(usual(run))))
                continue
        steps += usual(run)
    return steps


def _is_single_loop(kernel: Parallel) -> bool:
    """Whether it lies in host loops of the source's own, and has no more than one other."""
    outer = range(kernel.depth)
    return bool(outer) and all(
        m.statement.depth - kernel.depth in (0, 1) and m.time.is_subset(loops_of(m.statement, outer))
        for m in kernel.members
    )


def _are_short(body: Body, depth: int, scanner: Scanner, most: int) -> Expr | None:
    """When the loops at `depth` are short enough for a block. None unless there are some, and it can share them out."""
    inner = [nest for nest in nests_in(body.parts) if nest.depth == depth]
    if not inner or any(nest.kind == "sequential" for nest in inner):
        return None
    spans = (nest.range(scanner)[0] for nest in inner)
    return all_of(~span.guard | (span.extent <= most) for span in spans)
