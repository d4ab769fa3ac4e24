"""The host loop for steps that their own results end. `scop/convergence.py` has given it a flag."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ...abi.binary import LoopNote
from ...scop.convergence import UNBOUNDED, is_exit
from ...scop.expr import ONE, Expr, product, var
from ...scop.model import Scop
from ..analysis.loop_bounds import Range
from ..passes.trap_precheck import written_by
from ..plan.nodes import (
    STATUS,
    Barrier,
    Kernel,
    Memory,
    OpenLoop,
    Pause,
    Plan,
    Poll,
    Step,
    load,
    map_launches,
    unless_set,
    when,
)
from ..scheduling.schedule import Node, Sequential, statements_in
from .open_loops import FOR_EVER

_FIRST_WAIT, _MOST_AHEAD = 4, 32
"""Steps. A wait leaves the GPU idle for about 20 µs, and a step past the end costs its launches, about half of that.

The sum is least with about `2 * sqrt(n)` steps between the waits of a loop that takes `n`.
"""


def between_exits(loop: Sequential) -> Iterator[Sequence[Node]]:
    """Its body, cut after each kernel that may end it."""
    cuts = [k + 1 for k, node in enumerate(loop.body) if any(map(is_exit, statements_in([node])))]
    return (loop.body[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True))


def with_endings(notes: Sequence[LoopNote], scop: Scop) -> tuple[LoopNote, ...]:
    """The notes of such loops say so, and not which of their dependences comes first."""
    loops = {(each.loops[0].line, each.loops[0].name) for each in scop.statements if each.until}
    reason = f"its own results end it. A GPU tests that itself, and runs up to {_MOST_AHEAD} steps between two waits"
    return tuple(replace(each, reason=reason) if (each.line, each.name) in loops else each for each in notes)


@dataclass(frozen=True)
class Convergence:
    steps: Range
    parts: Sequence[Sequence[Step]]
    """The launches of one step. Only the last of a part may set the flag."""
    flag: str
    line: int

    def tested_by_host(self) -> OpenLoop:
        """For a host that shares its memory with the kernels."""
        body: list[Step] = []
        for number, part in enumerate(self.parts):
            fetch = load(self.flag, 0, var(f"{self.flag}.{number}", "i32"))
            body += (fetch, *when(fetch.result.equals(0), part))
        ended, trapped = (load(name, 0, var(f"{self.flag}.{name}", "i32")) for name in (self.flag, STATUS))
        return self._loop([*body, ended, trapped], ~(ended.result | trapped.result).equals(0))

    def tested_by_kernels(self) -> OpenLoop:
        """The host queues several steps between two waits. Those past the end do nothing.

        for t: launch(f); wait; if ended: break
        ->   for t: launch(if not ended: f); now and then: (wait; if ended: break)
        """
        launches = (step for part in self.parts for step in part)
        body = map_launches(launches, lambda kernel, _: self._while_running(kernel))
        done = self.steps.index - self.steps.start + 1
        is_due = ((done >= _FIRST_WAIT) & (done & (done - 1)).equals(0)) | (done % _MOST_AHEAD).equals(0)
        poll = Poll(var(f"{self.flag}.seen", "i1"), self.flag, is_due)
        return self._loop([*body, poll], poll.result)

    def _while_running(self, kernel: Kernel) -> Kernel:
        """A kernel that sets the flag has one block, in which no thread may do so before all have read it."""
        fetch, rest = unless_set(self.flag, kernel).body
        is_racy = product(kernel.block) is not ONE and self.flag in written_by(kernel.body)
        return replace(kernel, body=(fetch, *([Barrier()] if is_racy else []), rest))

    def _loop(self, body: Sequence[Step], until: Expr) -> OpenLoop:
        """It also ends after a trap, since it might never converge on the garbage that follows."""
        steps, stop = self.steps, FOR_EVER if self.steps.stop is UNBOUNDED else self.steps.stop
        return OpenLoop(steps.index, steps.start, stop, (Pause(), *body), line=self.line, until=until)


def fetch_flags_together(plan: Plan) -> Plan:
    """Put each flag that the host polls into `STATUS`, so that one copy brings both it and that of the traps."""
    words = enumerate(plan.flags, len(plan.outputs) + 2)
    return replace(plan, memories={**plan.memories, **{flag: Memory("status", "i32", word=k) for k, flag in words}})
