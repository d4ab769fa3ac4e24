"""A scatter on the host: one thread in the order of the source, since an election would cost more than threads gain."""

from __future__ import annotations

from ..ppcg.mapping.launch import Launch
from ..ppcg.mapping.scans import in_order
from ..ppcg.plan.nodes import Step
from ..scop.expr import ONE
from .tasks import make_kernel, place_private


def map_scatter(launch: Launch) -> list[Step]:
    place_private(launch.space)
    return [make_kernel(launch, ["a single thread, in the order of the source"], ONE, in_order(launch), {})]
