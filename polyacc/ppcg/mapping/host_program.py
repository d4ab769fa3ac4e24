"""From a schedule to a plan: the host program around the kernels that a target maps."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import islpy as isl

from ...abi.kernel_names import kernel_name
from ...scop.affine import Affine
from ...scop.expr import ZERO, Expr, const, make, select, volume
from ...scop.model import Scop, Statement
from ...scop.names import HostIndex
from ..analysis.loop_bounds import Scanner
from ..analysis.nesting import Body, Nest, points_of
from ..analysis.wavefronts import kernel_body
from ..passes.transfers import transfers
from ..plan.nodes import Loop, Memory, Pause, Plan, Step, map_launches, map_steps, when
from ..scheduling.schedule import Node, Parallel, Schedule, Sequential, kernels, statements_in
from .launch import Launch, Mapper
from .notes import Notes
from .pauses import whole_loops
from .storage import Storage
from .workspace import Workspace


def make_plan(schedule: Schedule, mapper: Mapper, first_kernel: int) -> Plan:
    """Raises `Unsupported` if the heaviest statements would run in a single thread."""
    scop, builder = schedule.scop, _Builder(schedule, mapper, first_kernel)
    host = builder.sequence(
        schedule.nodes, builder.scanner, lambda loop: builder.pausing(loop, mapper.loop(_HostLoop(builder, loop)))
    )
    return Plan(
        interface=scop.interface,
        assumptions=scop.assumptions,
        transfers=transfers(scop),
        memories=builder.memories,
        host=tuple(host),
        outputs=scop.outputs,
        work=work(scop),
        loops=builder.notes.finish(),
    )


def work(scop: Scop) -> Expr:
    total, from_isl = const(0, "double"), scop.from_isl
    deepest = max((statement.depth for statement in scop.statements), default=0)
    for statement in (statement for statement in scop.statements if statement.depth >= deepest - 1):
        bounds = [from_isl.bounds(statement.domain, k) for k in range(statement.depth)]
        size = volume([last - first + 1 for first, last in bounds] + [const(len(statement.accesses))])
        total = make("fadd", "double", total, select(from_isl.condition(statement.domain), size, const(0, "double")))
    return total


class _Builder:
    def __init__(self, schedule: Schedule, mapper: Mapper, first_kernel: int) -> None:
        self.schedule = schedule
        self.scanner = Scanner.outermost(Affine(parameters=schedule.scop.parameters))
        self.memories: dict[str, Memory] = {}
        self.notes = Notes(schedule)
        self._storage = Storage(schedule.scop, schedule.nodes)
        self._mapper = mapper
        self._numbers = itertools.count(first_kernel)
        self.body = cache(partial(kernel_body, schedule))
        self._whole_loops = set(whole_loops(schedule.scop, schedule.nodes))

    def pausing(self, node: Node, steps: list[Step]) -> list[Step]:
        """A mapper pauses between iterations of its loop. That only helps if the rest of the region keeps its place."""
        if node in self._whole_loops:
            return steps
        return list(map_steps(steps, lambda step: [] if isinstance(step, Pause) else None))

    def points(self, node: Node) -> list[isl.Set]:
        return [points for kernel, _ in kernels([node]) for points in points_of(self.body(kernel).parts)]

    def workspace(self, node: Node, storage: Storage | None = None) -> Workspace:
        name = kernel_name(self.schedule.scop.function, next(self._numbers))
        settings = self.schedule.config.for_kernel(name)
        return Workspace(self.schedule.scop, storage or self._storage, node, name, settings, self.memories)

    def sequence(self, nodes: Sequence[Node], scanner: Scanner, loop: Callable[[Sequential], list[Step]]) -> list[Step]:
        steps: list[Step] = []
        kernels: list[Parallel] = []
        for node in (*nodes, None):
            if isinstance(node, Parallel):
                kernels.append(node)
                continue
            steps += self._mapper.sequence(kernels, _Site(self, scanner))
            steps += loop(node) if node else []
            kernels = []
        return steps

    def launch(self, body: Body, scanner: Scanner, other: Storage | None = None) -> tuple[Expr, Launch]:
        node, points = body.kernel, points_of(body.parts)
        guard, inside = scanner.guard(points)
        axes = {name: inside.range(name, points)[0] for name in body.axes}
        line = _line(node.statements, node.relaxed_from)

        def named() -> Launch:
            return Launch(body, self.workspace(node, other), inside, axes, line, named)

        return guard, named()

    def steps(self, node: Node, scanner: Scanner, other: Storage | None = None, leave: Expr = ZERO) -> list[Step]:
        """`other` is the storage of an alternative schedule, if `node` is part of one."""
        if isinstance(node, Sequential):
            bounds, inside = scanner.range(HostIndex.numbered(len(scanner.names)), self.points(node))
            if other:
                body = [step for part in node.body for step in self.steps(part, inside, other)]
            else:
                body = self.sequence(node.body, inside, lambda loop: self.pausing(loop, self.steps(loop, inside)))
            return when(bounds.guard, [Loop(bounds.index, bounds.start, bounds.stop - leave, (Pause(), *body))])
        guard, launch = self.launch(self.body(node), scanner, other)
        steps, shared_out = self._mapper.kernel(launch)
        if not other:
            self.notes.add(launch, shared_out)
        return when(guard, self.pausing(node, steps))


def _line(statements: Sequence[Statement], depth: int) -> int:
    """The line of the first loop from `depth` inwards around the deepest statement."""
    deepest = max(statements, key=lambda statement: statement.depth)
    return min((loop.line for loop in deepest.loops[depth:]), default=deepest.line)


def _replaced(nodes: Sequence[Node], old: Sequence[Node], new: Node) -> tuple[Node, ...]:
    kept = (new if node is old[0] else node for node in nodes if node not in old[1:])
    return tuple(Sequential(_replaced(n.body, old, new)) if isinstance(n, Sequential) else n for n in kept)


def _remarked(steps: Sequence[Step], remark: str) -> list[Step]:
    return list(map_launches(steps, lambda kernel, _: replace(kernel, summary=kernel.summary + remark)))


class _Site:
    def __init__(self, builder: _Builder, scanner: Scanner) -> None:
        self._builder, self.schedule, self.scanner = builder, builder.schedule, scanner

    def steps(self, node: Parallel) -> list[Step]:
        return self._builder.steps(node, self.scanner)

    def instead(self, old: Sequence[Parallel], new: Parallel) -> list[Step]:
        storage = Storage(self.schedule.scop, _replaced(self.schedule.nodes, old, new))
        steps = self._builder.steps(new, self.scanner, storage)
        return _remarked(steps, ", in place of the next kernels when their loops are short")

    def body(self, node: Parallel) -> Body:
        return self._builder.body(node)

    def launch(self, body: Body) -> tuple[Expr, Launch]:
        return self._builder.launch(body, self.scanner)

    def note(self, launch: Launch, shared_out: Sequence[Nest]) -> None:
        self._builder.notes.add(launch, shared_out)


class _HostLoop:
    def __init__(self, builder: _Builder, node: Sequential) -> None:
        self._builder = builder
        self.schedule, self.node, self.scanner = builder.schedule, node, builder.scanner
        self.bounds = self.scanner.range(HostIndex.numbered(0), builder.points(node))[0]
        self.line = _line(statements_in([node]), 0)

    def as_scheduled(self, leave: Expr = ZERO) -> list[Step]:
        return self._builder.steps(self.node, self.scanner, leave=leave)

    def rescheduled(self, node: Sequential) -> list[Step]:
        storage = Storage(self.schedule.scop, _replaced(self.schedule.nodes, [self.node], node))
        steps = self._builder.steps(node, self.scanner, storage)
        return _remarked(steps, ", in place of the loop's other kernels when its steps are small")

    def body(self, node: Parallel) -> Body:
        return self._builder.body(node)

    def workspace(self) -> Workspace:
        return self._builder.workspace(self.node)
