"""The parts of a schedule, as the mapping for a target receives them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Protocol

from ...scop.expr import ZERO, Expr, index
from ..analysis.loop_bounds import Range, Scanner
from ..analysis.nesting import Body, Instance, Nest, instances, points_of
from ..plan.nodes import Step
from ..scheduling.schedule import Parallel, Schedule, Sequential
from .workspace import Workspace


@dataclass(frozen=True)
class Launch:
    """One kernel."""

    body: Body
    space: Workspace
    scanner: Scanner
    """On the host, where the launch is known to have work."""
    axes: dict[str, Range]
    """The bounding box of its points."""
    line: int
    alternative: Callable[[], Launch]
    """The same work under the next name, for a kernel that runs instead of this one at some sizes."""

    @property
    def members(self) -> list[Instance]:
        return list(instances(self.body.parts))

    def inside(self, names: Sequence[str]) -> Scanner:
        """The place where the axes `names` have values within the box."""
        sets = points_of(self.body.parts)
        boxes = (self.scanner.range(name, sets)[1] for name in names)
        return reduce(lambda a, b: a.knowing(*map(index, b.names), given=b.context), boxes, self.scanner)

    def span(self, nest: Nest) -> Range:
        """The values that a loop takes at any point."""
        return self.scanner.range(nest.name, points_of([nest]))[0]


class HostLoop(Protocol):
    """An outermost host loop."""

    schedule: Schedule
    node: Sequential
    scanner: Scanner
    bounds: Range
    line: int

    def as_scheduled(self, leave: Expr = ZERO) -> list[Step]:
        """The loop and its kernels, without its last `leave` iterations."""

    def rescheduled(self, node: Sequential) -> list[Step]:
        """The same statements under another schedule."""

    def body(self, node: Parallel) -> Body: ...

    def workspace(self) -> Workspace:
        """For a kernel of the mapper's own making."""


class Site(Protocol):
    """A place in the host program."""

    schedule: Schedule
    scanner: Scanner

    def steps(self, node: Parallel) -> list[Step]:
        """A kernel of the schedule, mapped in the usual way."""

    def instead(self, old: Sequence[Parallel], new: Parallel) -> list[Step]:
        """An alternative to some kernels of the schedule that follow one another."""

    def body(self, node: Parallel) -> Body: ...

    def launch(self, body: Body) -> tuple[Expr, Launch]:
        """A kernel that the mapper maps by itself, and when it has work."""

    def note(self, launch: Launch, shared_out: Sequence[Nest]) -> None:
        """Record what became of the loops of such a kernel."""


class Mapper(Protocol):
    def kernel(self, launch: Launch) -> tuple[list[Step], list[Nest]]:
        """The host's steps for one launch, and the inner loops that it shares out among threads."""

    def sequence(self, nodes: Sequence[Parallel], site: Site) -> list[Step]:
        """Kernels that follow one another."""

    def loop(self, loop: HostLoop) -> list[Step]: ...
