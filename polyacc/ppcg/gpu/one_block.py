"""Run a whole host loop in one block, where its launches would take longer than its work."""

from ...scop.expr import Expr, all_of
from ..launch import HostLoop
from ..nesting import body_of, instances, nests_in, points_of
from ..schedule import Parallel, Placed, Sequential, kernels, loops_of, strip_mined

_STEPS_PER_LAUNCH = 512
"""Launches stay short, for the sake of Ctrl-C and of a display's watchdog."""
_MOST_POINTS = 8192


def in_one_block(loop: HostLoop) -> tuple[Sequential, Expr] | None:
    """For a loop around single loops that are parallel as written, at the sizes where these are short.

    for t: launch(for i: f); launch(for i: g)   ->   launch(for t: (for i: f); barrier; (for i: g); barrier)
    """
    statements = sorted((s for kernel, _ in kernels([loop.node]) for s in kernel.statements), key=lambda s: s.position)
    if max(statement.depth for statement in statements) != 2:
        return None
    kernel = Parallel(tuple(Placed(s, strip_mined(s, _STEPS_PER_LAUNCH), loops_of(s, ())) for s in statements), 0)
    inner = [nest for nest in nests_in(body_of(loop.schedule, kernel).parts) if nest.depth == 1]
    if not any(instances(inner)) or any(nest.kind == "sequential" for nest in inner):
        return None
    spans = (loop.scanner.range(nest.name, points_of([nest]))[0] for nest in inner)
    return Sequential((kernel,)), all_of(~span.guard | (span.extent <= _MOST_POINTS) for span in spans)
