"""From a schedule to a plan: the host program, and what all targets need for each kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from ..scop.affine import Affine
from ..scop.expr import Expr, const, index, make, select, volume
from ..scop.model import Scop
from ..scop.rejection import Rejection, Unsupported
from .names import kernel_name
from .nesting import Body, Instance, Nest, body_of, instances, nests_in, points_of
from .plan import Loop, LoopNote, Memory, Plan, Step, when
from .reasons import why_sequential
from .scan import Range, Scanner
from .schedule import Node, Parallel, kernels
from .scheduler import Schedule
from .storage import Storage
from .transfers import transfers
from .workspace import Workspace


@dataclass(frozen=True)
class Launch:
    """One kernel as a target's mapping receives it."""

    body: Body
    space: Workspace
    scanner: Scanner
    """On the host, where the launch is known to have work."""
    axes: dict[str, Range]
    """The bounding box of its points."""
    line: int
    exact: bool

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


Mapper = Callable[[Launch], tuple[list[Step], list[Nest]]]
"""Returns the host's steps for one launch, and the inner loops that it shares out among threads."""


def make_plan(schedule: Schedule, mapper: Mapper, first_kernel: int) -> Plan:
    """Raises `Unsupported` if the heaviest statements would run in a single thread."""
    scop = schedule.scop
    builder = _Builder(schedule, mapper, first_kernel)
    host = tuple(builder.host(schedule.nodes, Scanner.outermost(Affine(parameters=scop.parameters)), 0))
    _check_parallel(builder.weights)
    notes = {(note.line, note.name): note for note in sorted(builder.notes, key=lambda note: bool(note.reason))}
    return Plan(
        scop.interface,
        scop.assumptions,
        transfers(scop),
        builder.memories,
        host,
        scop.outputs,
        scop.may_trap,
        work(scop),
        tuple(sorted(notes.values(), key=lambda note: note.line)),
    )


def work(scop: Scop) -> Expr:
    total, from_isl = const(0, "double"), scop.from_isl
    deepest = max((statement.depth for statement in scop.statements), default=0)
    for statement in (statement for statement in scop.statements if statement.depth >= deepest - 1):
        bounds = [from_isl.bounds(statement.domain, k) for k in range(statement.depth)]
        size = volume([last - first + 1 for first, last in bounds] + [const(len(statement.accesses))])
        total = make("fadd", "double", total, select(from_isl.condition(statement.domain), size, const(0, "double")))
    return total


def _check_parallel(weights: Sequence[tuple[int, Rejection | None]]) -> None:
    parallel = max((depth for depth, rejection in weights if not rejection), default=0)
    for depth, rejection in weights:
        if rejection and depth >= parallel:
            raise Unsupported(rejection.reason, rejection.line)


class _Builder:
    def __init__(self, schedule: Schedule, mapper: Mapper, first_kernel: int) -> None:
        self.memories: dict[str, Memory] = {}
        self.notes: list[LoopNote] = []
        self.weights: list[tuple[int, Rejection | None]] = []
        """The depth of each statement, and why it runs in a single thread if it does."""
        self._schedule = schedule
        self._mapper = mapper
        self._storage = Storage(schedule.scop, schedule.nodes)
        self._bodies = {kernel: body_of(schedule, kernel) for kernel, _ in kernels(schedule.nodes)}
        self._names = {
            kernel: kernel_name(schedule.scop.function, n) for n, kernel in enumerate(self._bodies, first_kernel)
        }

    def host(self, nodes: Sequence[Node], scanner: Scanner, depth: int) -> Iterator[Step]:
        for node in nodes:
            sets = [points for kernel, _ in kernels([node]) for points in points_of(self._bodies[kernel].parts)]
            if isinstance(node, Parallel):
                guard, inside = scanner.guard(sets)
                yield from when(guard, self._launch(self._bodies[node], inside))
            else:
                bounds, inside = scanner.range(f"h{depth}", sets)
                body = tuple(self.host(node.body, inside, depth + 1))
                yield from when(bounds.guard, [Loop(bounds.index, bounds.start, bounds.stop, body)])

    def _launch(self, body: Body, scanner: Scanner) -> list[Step]:
        scop, kernel = self._schedule.scop, body.kernel
        space = Workspace(scop, self._storage, body, self._names[kernel], self.memories)
        axes = {name: scanner.range(name, points_of(body.parts))[0] for name in body.axes}
        deepest = max(kernel.statements, key=lambda statement: statement.depth)
        line = deepest.loops[kernel.relaxed_from].line if deepest.depth > kernel.relaxed_from else deepest.line
        steps, spread = self._mapper(Launch(body, space, scanner, axes, line, self._schedule.freedom.exact))
        for instance in instances(body.parts):
            around = {nest.depth: nest for nest in spread if instance in instances([nest])}
            notes = [self._note(instance, depth, body, around.get(depth)) for depth in range(instance.statement.depth)]
            self.notes += (note for note in notes if note.name)
            short = all(
                scanner.range(n.name, points_of([n]))[0].count
                for n in nests_in(body.parts)
                if instance in instances([n])
            )
            stuck = next((note for note in notes if note.role == "sequential" and note.reason), None)
            alone = stuck and not body.axes and not around and not short
            self.weights.append(
                (instance.statement.depth, Rejection(stuck.line, stuck.reason) if stuck and alone else None)
            )
        return steps

    def _note(self, instance: Instance, depth: int, body: Body, spread: Nest | None) -> LoopNote:
        statement, schedule = instance.statement, self._schedule
        loop, name = statement.loops[depth], self._names[body.kernel]
        carried = [
            d for d in schedule.dependences if d.level == depth and d.is_carried and statement in (d.source, d.sink)
        ]
        if spread or any(index.startswith("p") for index in instance.indices[depth].free):
            reduces = carried and all(map(schedule.freedom.commutes, carried))
            return LoopNote(loop.line, loop.name, name, "reduction" if reduces else "parallel")
        binding = [d for d in carried if not schedule.freedom.commutes(d)] or carried
        reason = why_sequential(schedule.scop, binding, schedule.freedom) if binding else ""
        return LoopNote(loop.line, loop.name, name, "sequential" if instance.is_free(depth) else "host", reason)
