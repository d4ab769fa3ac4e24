"""From a schedule to a plan: the host program around the kernels that a target maps."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import cache, partial

from ..scop.affine import Affine
from ..scop.expr import Expr, const, make, select, volume
from ..scop.model import Scop
from .launch import Launch
from .names import kernel_name
from .nesting import Body, Nest, body_of, points_of
from .notes import Notes
from .plan import If, Loop, Memory, Plan, Step, when
from .scan import Scanner
from .schedule import Node, Parallel, Sequential, kernels
from .scheduler import Schedule
from .storage import Storage
from .transfers import transfers
from .workspace import Workspace

Mapper = Callable[[Launch], tuple[list[Step], list[Nest]]]
"""Returns the host's steps for one launch, and the inner loops that it shares out among threads."""

Alternative = Callable[[Schedule, Sequential, Scanner], tuple[Sequential, Expr] | None]
"""Returns another schedule for an outermost host loop, and the sizes at which that one is better."""


def make_plan(schedule: Schedule, mapper: Mapper, first_kernel: int, alternative: Alternative | None = None) -> Plan:
    """Raises `Unsupported` if the heaviest statements would run in a single thread."""
    scop, notes, builder = schedule.scop, Notes(schedule), _Builder(schedule, mapper, first_kernel)
    scanner, storage = Scanner.outermost(Affine(parameters=scop.parameters)), Storage(scop, schedule.nodes)
    host: list[Step] = []
    for node in schedule.nodes:
        if isinstance(node, Sequential) and alternative and (found := alternative(schedule, node, scanner)):
            nodes = [found[0] if each is node else each for each in schedule.nodes]
            other = tuple(builder.host(found[0], scanner, Storage(scop, nodes), None))
            host.append(If(found[1], other, tuple(builder.host(node, scanner, storage, notes))))
        else:
            host += builder.host(node, scanner, storage, notes)
    return Plan(
        interface=scop.interface,
        assumptions=scop.assumptions,
        transfers=transfers(scop),
        memories=builder.memories,
        host=tuple(host),
        outputs=scop.outputs,
        work=work(scop),
        loops=notes.finish(),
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
        self.memories: dict[str, Memory] = {}
        self._schedule = schedule
        self._mapper = mapper
        self._numbers = itertools.count(first_kernel)
        self._body = cache(partial(body_of, schedule))

    def host(
        self, node: Node, scanner: Scanner, storage: Storage, notes: Notes | None, depth: int = 0
    ) -> Iterator[Step]:
        sets = [points for kernel, _ in kernels([node]) for points in points_of(self._body(kernel).parts)]
        if isinstance(node, Parallel):
            guard, inside = scanner.guard(sets)
            launch = self._launch(self._body(node), inside, storage)
            steps, shared_out = self._mapper(launch)
            if notes:
                notes.add(launch, shared_out)
            yield from when(guard, steps)
        else:
            bounds, inside = scanner.range(f"h{depth}", sets)
            body = tuple(step for part in node.body for step in self.host(part, inside, storage, notes, depth + 1))
            yield from when(bounds.guard, [Loop(bounds.index, bounds.start, bounds.stop, body)])

    def _launch(self, body: Body, scanner: Scanner, storage: Storage) -> Launch:
        scop, outer = self._schedule.scop, body.kernel.relaxed_from
        space = Workspace(scop, storage, body, kernel_name(scop.function, next(self._numbers)), self.memories)
        axes = {name: scanner.range(name, points_of(body.parts))[0] for name in body.axes}
        deepest = max(body.kernel.statements, key=lambda statement: statement.depth)
        line = min((loop.line for loop in deepest.loops[outer:]), default=deepest.line)
        return Launch(body, space, scanner, axes, line, self._schedule.freedom.exact)
