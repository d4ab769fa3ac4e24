"""From a schedule to a plan: the host program around the kernels that a target maps."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import ClassVar

from ...abi.binary import LoopNote
from ...abi.kernel_names import kernel_name
from ...scop.affine import Affine
from ...scop.convergence import as_expected
from ...scop.effects import Load
from ...scop.expr import ZERO, Expr, const, select, var
from ...scop.floats import float_total, volume
from ...scop.model import Scop, Statement
from ...scop.names import HostIndex
from ..analysis.loop_bounds import Scanner
from ..analysis.nesting import Body, Nest, points_of
from ..analysis.wavefronts import kernel_body
from ..passes.transfers import transfers
from ..plan.nodes import Loop, Memory, Pause, Plan, Step, load, map_launches, map_steps, when
from ..scheduling.cutoffs import Cutoff, cutoff_of
from ..scheduling.schedule import Node, Parallel, Schedule, Sequential, kernels, statements_in
from .convergence import Convergence, between_exits, with_endings
from .launch import Launch
from .notes import Notes
from .pauses import whole_loops
from .storage import Storage
from .stretches import FIRST, STOP, Stretches, within_stretch
from .workspace import Workspace


class Mapper(ABC):
    """A target's mappings. It is offered each outermost host loop, each run of kernels, and each kernel."""

    stretches: ClassVar[Stretches]

    @abstractmethod
    def cut_short(self, loop: Loop, fetch: Load, is_past: Expr) -> Loop:
        """A host loop whose kernels do nothing from the iteration on in which a test of their result holds."""

    @abstractmethod
    def kernel(self, launch: Launch) -> tuple[list[Step], list[Nest]]:
        """The host's steps for one launch, and the inner loops that it shares out among threads."""

    def sequence(self, nodes: Sequence[Parallel], site: Site) -> list[Step]:
        return [step for node in nodes for step in site.steps(node)]

    def loop(self, loop: HostLoop) -> list[Step]:
        return loop.as_scheduled()

    def converging(self, loop: Convergence) -> Loop:
        return loop.tested_by_host()


def make_plan(schedule: Schedule, mapper: Mapper, first_kernel: int, others: Sequence[Node] = ()) -> Plan:
    """Raises `Unsupported` if the heaviest statements would run in a single thread.

    `others` have the statements of the region that another plan runs. What they share with this one has to last.
    """
    program = _Program(replace(schedule, nodes=(*schedule.nodes, *others)), mapper, first_kernel)
    site = Site(program, Scanner.outermost(Affine(parameters=schedule.scop.parameters)))
    host: list[Step] = []
    for cutoff, run in itertools.groupby(schedule.nodes, partial(cutoff_of, schedule)):
        nodes = list(run)
        host += site.in_stretches(nodes, cutoff) if cutoff else site.sequence(nodes)
    return plan_of(schedule.scop, program.memories, host, with_endings(program.notes.finish(), schedule.scop))


def plan_of(scop: Scop, memories: Mapping[str, Memory], host: Iterable[Step], loops: tuple[LoopNote, ...]) -> Plan:
    work = _work(as_expected(scop))
    return Plan(scop.interface, scop.assumptions, transfers(scop), memories, tuple(host), scop.outputs, work, loops)


def _work(scop: Scop) -> Expr:
    sizes, from_isl = [], scop.from_isl
    deepest = max((statement.depth for statement in scop.statements), default=0)
    for statement in (statement for statement in scop.statements if statement.depth >= deepest - 1):
        bounds = [from_isl.bounds(statement.domain, k) for k in range(statement.depth)]
        size = volume([last - first + 1 for first, last in bounds] + [const(len(statement.accesses))])
        sizes.append(select(from_isl.condition(statement.domain), size, const(0, "double")))
    return float_total(sizes, 0)


class _Program:
    """What all the kernels of a plan share."""

    def __init__(self, schedule: Schedule, mapper: Mapper, first_kernel: int) -> None:
        self.schedule, self.mapper = schedule, mapper
        self.memories: dict[str, Memory] = {}
        self.notes = Notes(schedule)
        self.storage = Storage(schedule.scop, schedule.nodes)
        self.numbers = itertools.count(first_kernel)
        self.body = cache(partial(kernel_body, schedule))
        self.whole_loops = set(whole_loops(schedule.scop, schedule.nodes))


@dataclass(frozen=True)
class Site:
    """A place in the host program."""

    program: _Program
    scanner: Scanner
    alternative: Storage | None = None
    """The storage of another schedule, if the place is within that."""

    @property
    def schedule(self) -> Schedule:
        return self.program.schedule

    def sequence(self, nodes: Sequence[Node]) -> list[Step]:
        steps: list[Step] = []
        for are_kernels, run in itertools.groupby(nodes, lambda node: isinstance(node, Parallel)):
            if are_kernels and not self.alternative:
                steps += self.program.mapper.sequence([node for node in run if isinstance(node, Parallel)], self)
            else:
                steps += (step for node in run for step in self.steps(node))
        return steps

    def steps(self, node: Node) -> list[Step]:
        """A node of the schedule, mapped in the usual way."""
        if isinstance(node, Sequential):
            loop = HostLoop(self, node)
            if node.until and not self.scanner.names:
                return loop.until_converged()
            if self.alternative:
                return loop.as_scheduled()
            return self._pausing(node, loop.as_scheduled() if self.scanner.names else self.program.mapper.loop(loop))
        guard, launch = self.launch(self.program.body(node))
        steps, shared_out = self.program.mapper.kernel(launch)
        if not self.alternative:
            self.program.notes.add(launch, shared_out)
        return when(guard, self._pausing(node, steps))

    def in_stretches(self, nodes: Sequence[Node], cutoff: Cutoff) -> list[Step]:
        """The kernels of one nest, of which the stretches past the `cutoff` are left out."""
        scop, mapper = self.schedule.scop, self.program.mapper
        inside = replace(
            self, scanner=self.scanner.knowing(FIRST, STOP, given=self.scanner.affine.satisfying(FIRST < STOP))
        )
        steps = [step for node in nodes for step in inside.steps(node)]
        fetch = load(cutoff.cell, 0, var("cutoff", scop.arrays[cutoff.cell].type))
        guard, loop = mapper.stretches.loop(scop, statements_in(nodes), steps)
        return when(guard, [mapper.cut_short(loop, fetch, cutoff.is_before(fetch.result, FIRST))])

    def instead(self, old: Sequence[Node], new: Node, remark: str) -> list[Step]:
        """An alternative to some nodes that follow one another. The summaries of its kernels get the `remark`."""
        storage = Storage(self.schedule.scop, _replaced(self.schedule.nodes, old, new))
        steps = replace(self, alternative=storage).steps(new)
        return list(map_launches(steps, lambda kernel, _: replace(kernel, summary=f"{kernel.summary}, {remark}")))

    def launch(self, body: Body) -> tuple[Expr, Launch]:
        """When a kernel has work, and the kernel."""
        body = within_stretch(body, self.scanner.affine) if FIRST.value in self.scanner.names else body
        node, points = body.kernel, points_of(body.parts)
        guard, inside = self.scanner.guard(points)
        axes = {name: inside.range(name, points)[0] for name in body.axes}
        line = _line(node.statements, node.relaxed_from)

        def named() -> Launch:
            return Launch(body, self.workspace(node), inside, axes, line, named)

        return guard, named()

    def workspace(self, node: Node) -> Workspace:
        """For the next kernel."""
        program, scop = self.program, self.schedule.scop
        name = kernel_name(scop.function, next(program.numbers))
        settings = self.schedule.config.for_kernel(name)
        return Workspace(scop, self.alternative or program.storage, node, name, settings, program.memories)

    def _pausing(self, node: Node, steps: list[Step]) -> list[Step]:
        """A mapper pauses between iterations of its loop. That only helps if the rest of the region keeps its place."""
        if node in self.program.whole_loops:
            return steps
        return list(map_steps(steps, lambda step: [] if isinstance(step, Pause) else None))


class HostLoop:
    def __init__(self, site: Site, node: Sequential) -> None:
        self.site, self.node = site, node
        points = [each for kernel, _ in kernels([node]) for each in points_of(site.program.body(kernel).parts)]
        self.bounds, self._inside = site.scanner.range(HostIndex.numbered(len(site.scanner.names)), points)
        self.line = _line(statements_in([node]), 0)

    def as_scheduled(self, leave: Expr = ZERO) -> list[Step]:
        """The loop and its kernels, without its last `leave` iterations."""
        body = replace(self.site, scanner=self._inside).sequence(self.node.body)
        return replace(self.bounds, stop=self.bounds.stop - leave).loop([Pause(), *body])

    def until_converged(self) -> list[Step]:
        """It may never end, so it always pauses. No other nest shares a launch with it, which makes that safe."""
        program, inside = self.site.program, replace(self.site, scanner=self._inside)
        parts = [inside.sequence(nodes) for nodes in between_exits(self.node)]
        loop = Convergence(self.bounds, parts, self.node.until, self.line)
        return when(self.bounds.guard, [program.mapper.converging(loop)])


def _line(statements: Sequence[Statement], depth: int) -> int:
    """The line of the first loop from `depth` inwards around the deepest statement."""
    deepest = max(statements, key=lambda statement: statement.depth)
    return min((loop.line for loop in deepest.loops[depth:]), default=deepest.line)


def _replaced(nodes: Sequence[Node], old: Sequence[Node], new: Node) -> tuple[Node, ...]:
    kept = (new if node is old[0] else node for node in nodes if node not in old[1:])
    return tuple(Sequential(_replaced(n.body, old, new)) if isinstance(n, Sequential) else n for n in kept)
