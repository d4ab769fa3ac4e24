"""What became of each loop of the source, and whether enough of them became parallel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...abi.binary import LoopNote, Role
from ...scop.dependences import Dependence
from ...scop.exits import END
from ...scop.model import Loop
from ...scop.names import HostIndex, PointIndex
from ...scop.rejection import Unsupported
from ..analysis.nesting import Instance, Nest, instances, nests_in
from ..analysis.wavefronts import Wavefront
from ..scheduling.declining import Miss
from ..scheduling.idioms.ranks import Ranking
from ..scheduling.idioms.scans import Scan
from ..scheduling.idioms.scatters import Scatter
from ..scheduling.reasons import why_sequential
from ..scheduling.schedule import Schedule
from .launch import Launch

_IDIOMS: dict[type, Role] = {Scan: "scan", Scatter: "scatter", Ranking: "ranking"}


def with_misses(notes: Sequence[LoopNote], misses: Sequence[Miss]) -> tuple[LoopNote, ...]:
    """Add to the note of each loop why the first mapping that nearly suited it has declined, unless another took it."""

    def completed(note: LoopNote) -> LoopNote:
        own = (m for m in misses if (m.loop.line, m.loop.name) == (note.line, note.name) and note.role in m.roles)
        miss = next(own, None)
        return replace(note, reason=f"{note.reason or 'it has no mapping of its own'}. {miss.text}") if miss else note

    return tuple(map(completed, notes))


def _interest(note: LoopNote) -> tuple[bool, bool]:
    """A loop may be split among several kernels. The note that says the most stands for all."""
    return bool(note.reason), note.role in (*_IDIOMS.values(), "search", "wavefront")


class Notes:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._notes: list[LoopNote] = []
        self._deepest_parallel = 0
        self._stuck: list[tuple[int, LoopNote]] = []
        """The depth of each statement that a single thread repeats, and the loop that is to blame."""

    def add(self, launch: Launch, shared_out: Sequence[Nest]) -> None:
        for instance in launch.members:
            around = [nest for nest in nests_in(launch.body.parts) if instance in instances([nest])]
            spread = {nest.depth for nest in around if nest in shared_out}
            depth = instance.statement.depth
            notes = [self._note(launch, instance, k, k in spread) for k in range(depth)]
            self._notes += (note for note in notes if note.name)
            if launch.axes or spread:
                self._deepest_parallel = max(self._deepest_parallel, depth)
            elif not all(launch.span(nest).count for nest in around):
                # A sum that `exact` keeps in order is let through beside parallel loops as deep as itself.
                weight = depth - any(reduction.reorders_rounding for reduction in instance.reductions)
                self._stuck += [(weight, note) for note in notes if note.role == "sequential" and note.reason][:1]
            elif not around and depth == launch.body.kernel.depth:  # a launch for each instance
                self._stuck += [(depth, note) for note in notes if note.reason][-1:]

    def finish(self) -> tuple[LoopNote, ...]:
        """One note for each loop. Raises `Unsupported` if the heaviest statements would run in a single thread."""
        for weight, note in self._stuck:
            if weight >= self._deepest_parallel:
                raise Unsupported(note.reason, note.line)
        chosen = {(note.line, note.name): note for note in sorted(self._notes, key=_interest)}
        return tuple(sorted(chosen.values(), key=lambda note: note.line))

    def _grounds(self, loop: Loop) -> str:
        """Why a loop is parallel, if its subscripts do not show it."""
        arrays = (self._schedule.scop.arrays.get(name) for name in sorted(loop.owns))
        names = ", ".join(f"`{array.name}`" for array in arrays if array and array.buffer)
        if not names:
            return ""
        if loop.is_promised:
            return f"`prange` promises that its iterations do not meet in {names}"
        return f"each call checks that its iterations keep to rows of {names} that follow one another"

    def _note(self, launch: Launch, instance: Instance, depth: int, spread: bool) -> LoopNote:
        statement, policy = instance.statement, self._schedule.policy
        loop, kernel = statement.loops[depth], launch.space.name
        if isinstance(launch.body.kernel, Wavefront) and depth in launch.body.kernel.band.loops:
            return LoopNote(loop.line, loop.name, kernel, "wavefront")
        carried = [
            d
            for d in self._schedule.dependences
            if d.level == depth and d.is_carried and statement in (d.source, d.sink)
        ]
        if spread or instance.indices[depth].varies_with(PointIndex):
            return LoopNote(loop.line, loop.name, kernel, self._role(launch, instance, carried), self._grounds(loop))
        binding = [d for d in carried if not policy.commutes(d)] or carried
        reason = why_sequential(self._schedule.scop, binding, policy) if binding else ""
        return LoopNote(loop.line, loop.name, kernel, "sequential" if instance.is_free(depth) else "host", reason)

    def _role(self, launch: Launch, instance: Instance, carried: Sequence[Dependence]) -> Role:
        """Of a loop whose iterations are shared out, although it may carry dependences."""
        scop, policy = self._schedule.scop, self._schedule.policy
        if not carried:
            return "parallel"
        if role := _IDIOMS.get(type(launch.body.kernel)):
            return role
        if all(map(policy.commutes, carried)):
            return "search" if any(scop.arrays[d.first.array].name == END for d in carried) else "reduction"
        is_skewed = any(each.varies_with(HostIndex) and each.varies_with(PointIndex) for each in instance.indices)
        return "wavefront" if is_skewed else "parallel"
