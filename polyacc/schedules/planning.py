"""From a user's schedule to a plan: the host program around its kernels."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..abi.binary import LoopNote
from ..abi.kernel_names import kernel_name
from ..abi.target import Target
from ..errors import ScheduleError
from ..ppcg.analysis.loop_bounds import Scanner
from ..ppcg.mapping.host_program import Mapper, make_plan, plan_of
from ..ppcg.mapping.pauses import is_whole_loop
from ..ppcg.mapping.storage import Storage
from ..ppcg.mapping.workspace import Workspace
from ..ppcg.plan.nodes import Kernel, Let, Memory, Pause, Plan, Step, for_range, when
from ..ppcg.scheduling.schedule import Parallel, Placed, Schedule
from ..scop.affine import host_index
from ..scop.expr import index
from ..scop.model import Scop, Statement
from ..scop.rejection import Unsupported
from .checks import MOST_LOCAL_BYTES, Checked
from .completion import completed, is_untouched
from .on_cpu import CpuWriter
from .on_gpu import GpuWriter
from .replay import replay
from .script import Script
from .tree import For, Node, blocks, decodable, loops, points

Scheduler = Callable[[Scop], Schedule]


def checked_for(scop: Scop, script: Script, exact: bool) -> Checked:
    """A variant of a region has dependences of its own, so the steps may not hold. Raises `Unsupported` then."""
    try:
        return Checked(replay(scop, script, exact))
    except ScheduleError as error:
        raise Unsupported(f"the schedule does not hold for these arguments: {error}".removesuffix(".")) from None


def leaves_everything(checked: Checked) -> bool:
    return checked.tree.automatic and is_untouched(checked, checked.body)


def plan_by_hand(checked: Checked, target: Target, first_kernel: int, scheduler: Scheduler, mapper: Mapper) -> Plan:
    """`scheduler` and `mapper` are the usual ones, for what `auto` leaves to them. Raises `Unsupported`."""
    planner = _Planner(checked, target, first_kernel)
    try:
        host = planner.finishing(scheduler, mapper) if checked.tree.automatic else planner.by_hand(checked.body)
    except ScheduleError as error:  # without a block's threads, a shared cache has another shape
        raise Unsupported(f"the schedule does not suit this target: {error}") from None
    notes = tuple(sorted(dict.fromkeys(planner.notes), key=lambda note: note.line))
    return plan_of(checked.tree.scop, planner.memories, host, notes)


def _in_one_launch(statements: Sequence[Statement]) -> Parallel:
    """A placing from which `Storage` concludes nothing: what these statements use gets a cell for each subscript."""
    return Parallel(tuple(Placed.as_written(statement, 0) for statement in statements), 0)


class _Planner:
    def __init__(self, checked: Checked, target: Target, first_kernel: int) -> None:
        self.memories: dict[str, Memory] = {}
        self.notes: list[LoopNote] = []
        self._checked, self._target, self._number = checked, target, first_kernel
        self._scop, self._on_cpu = checked.tree.scop, not target.kind.has_device
        self._storage = Storage(self._scop, [_in_one_launch(list(checked.blocks))])

    def finishing(self, scheduler: Scheduler, mapper: Mapper) -> list[Step]:
        original = self._checked
        left = [node for node in original.body if is_untouched(original, [node])]
        self._checked = checked = completed(original, left, self._on_cpu)
        steps: list[Step] = []
        for run in self._runs():
            try:
                is_left = is_untouched(checked, run)
                steps += self._as_usual(run, scheduler, mapper) if is_left else self.by_hand(run)
            except Unsupported:
                if not is_left:
                    raise
                self._checked = completed(checked, [n for n in checked.body if n not in run], self._on_cpu)
                steps += self.by_hand([self._checked.body[checked.body.index(node)] for node in run])
                self._checked = checked
        return steps

    def _runs(self) -> list[list[Node]]:
        """The outermost nodes, with neighbours that are as in the source together."""
        runs: list[list[Node]] = []
        for node in self._checked.body:
            if runs and is_untouched(self._checked, [*runs[-1], node]):
                runs[-1].append(node)
            else:
                runs.append([node])
        return runs

    def _as_usual(self, nodes: Sequence[Node], scheduler: Scheduler, mapper: Mapper) -> list[Step]:
        ours = tuple(block.statement for block in blocks(*nodes))
        others = [statement for statement in self._checked.blocks if statement not in ours]
        scheduled = replace(scheduler(replace(self._scop, statements=ours)), scop=self._scop)
        plan = make_plan(scheduled, mapper, self._number, [_in_one_launch(others)] if others else [])
        numbers = (kernel.name.partition(".")[0].rpartition("_")[2] for kernel in plan.kernels)
        self._number = max((int(number) + 1 for number in numbers if number.isdigit()), default=self._number)
        self.memories.update(plan.memories)
        self.notes += plan.loops
        return list(plan.host)

    def by_hand(self, nodes: Sequence[Node], scanner: Scanner | None = None, lets: tuple[Let, ...] = ()) -> list[Step]:
        """`lets` give the variables of the loops on the host their values, there and again in each kernel."""
        scanner = scanner or Scanner.outermost(self._checked.tree.affine)
        steps: list[Step] = []
        for is_serial, group in itertools.groupby(nodes, lambda node: not any(k.is_spread for k in loops(node))):
            for part in [list(group)] if is_serial else ([node] for node in group):
                if isinstance(loop := part[0], For) and not self._checked.kernel_of(loop):
                    steps += self._host_loop(loop, scanner, lets)
                else:
                    guard, inside = scanner.guard(points(*part))
                    steps += when(guard, [self._kernel(part, inside, lets)])
        return steps

    def _host_loop(self, loop: For, scanner: Scanner, lets: tuple[Let, ...]) -> list[Step]:
        (bounds, inside), counter = scanner.range(loop.variable, points(loop)), host_index(len(lets))
        decoded = [Let(index(name), value) for name, value in decodable(loop, inside.names).items()]
        own = (Let(bounds.index, counter), *decoded)
        body = self.by_hand(loop.body, inside.knowing(*(let.name for let in decoded)), (*lets, *own))
        self.notes.append(LoopNote(loop.line, _shown(loop), "", "host"))
        pauses = [Pause()] if not lets and self._is_as_in_source(loop) else []
        return when(bounds.guard, [for_range(counter, bounds.start, bounds.stop, [*pauses, *own, *body])])

    def _is_as_in_source(self, loop: For) -> bool:
        """Whether an outermost loop runs the iterations of one of the source's, in their order and in its place."""
        nodes = self._checked.body
        sides = [loop], nodes[: nodes.index(loop)], nodes[nodes.index(loop) + 1 :]
        own, before, after = ([block.statement for block in blocks(*side)] for side in sides)
        return is_whole_loop(own, before, after, 0) and all(b.variables[0] == loop.variable for b in blocks(loop))

    def _kernel(self, nodes: Sequence[Node], scanner: Scanner, lets: tuple[Let, ...]) -> Kernel:
        members = blocks(*nodes)
        name, self._number = kernel_name(self._scop.function, self._number), self._number + 1
        line = next((loop.line for loop in loops(*nodes)), members[0].statement.line)
        node, settings = _in_one_launch([block.statement for block in members]), self._target.config.for_kernel(name)
        space = Workspace(self._scop, self._storage, node, name, settings, self.memories)
        kernel = (CpuWriter if self._on_cpu else GpuWriter)(self._checked, nodes, scanner, space).kernel(line)
        if not self._on_cpu:
            self._check_fit(kernel)
        for loop in loops(*nodes):
            is_parallel = loop.is_spread or loop.mode == "vectorize"
            self.notes.append(LoopNote(loop.line, _shown(loop), name, "parallel" if is_parallel else "sequential"))
        return replace(kernel, body=(*lets, *kernel.body))

    def _check_fit(self, kernel: Kernel) -> None:
        for space, most in (("shared", self._target.chip.shared_bytes), ("stack", 4 * MOST_LOCAL_BYTES["gpu"])):
            if (size := sum(m.padded_bytes for m in kernel.memories.values() if m.space == space)) > most:
                kind = "shared" if space == "shared" else "local"
                reason = f"the schedule's {kind} caches take {size:,} bytes, and this GPU has room for {most:,}"
                raise Unsupported(reason, kernel.line)


def _shown(loop: For) -> str:
    return loop.name.partition("#")[0]
