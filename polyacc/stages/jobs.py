"""What the compile worker does for the stages. Each job is some of `pipeline.build`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from .. import pipeline
from ..abi.binary import Binary, Sequential
from ..abi.target import Target, TargetKind
from ..codegen.sequential import compile_sequential
from ..files import Malformed
from ..formats.function import Routine
from ..formats.schedule import Entry, checked_schedule, entries_of
from ..schedules.script import Script
from ..scop.model import Scop

Begin = Callable[[str], None]


def optimise(scop: Scop, target: Target, use_isl: bool, begin: Begin) -> tuple[Entry, ...]:
    begin("schedule")
    backend = pipeline.backend_for(target)
    scop = backend.prepare(scop)
    return entries_of(scop, backend.schedule(scop, use_isl).nodes)


def translate(
    scop: Scop,
    given: Script | Sequence[Entry],
    targets: Sequence[Target],
    first_kernel: int,
    use_isl: bool,
    begin: Begin,
) -> dict[TargetKind, Binary] | Malformed:
    """The targets differ only in their kind, so one mapping serves them all."""
    begin("schedule")
    backend = pipeline.backend_for(targets[0])
    if isinstance(given, Script):
        plan, listing = backend.follow_script(scop, given, first_kernel, use_isl)
    else:
        try:
            schedule = checked_schedule(backend.prepare(scop), backend.policy, backend.target.config, given)
        except Malformed as fault:
            return fault
        begin("schedule")
        plan, listing = backend.map(schedule, first_kernel)
    binaries = {}
    for target in targets:
        begin("translate")
        binaries[target.kind] = pipeline.backend_for(target).translate(plan, listing)
    return binaries


def sequential(routines: Mapping[str, Routine], use_isl: bool, begin: Begin) -> dict[str, Sequential]:
    begin("translate")
    return {name: compile_sequential(each.source, each.effects, each.outputs) for name, each in routines.items()}
