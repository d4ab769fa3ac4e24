"""From a scop to a plan, and from a plan to a binary. Every failure is raised as `Malformed`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from .. import pipeline
from ..abi.binary import Binary
from ..abi.target import TargetKind
from ..errors import ScheduleError
from ..files import Malformed
from ..formats.binary import TARGETS, Executable
from ..formats.device import Device
from ..formats.function import Function
from ..formats.plan import Planned
from ..jit.call.variants import COMPILING, WORKER
from ..ppcg.passes.index32 import WIDE
from ..runtime import cuda
from ..schedules.replay import replay
from ..scop.model import Scop
from ..scop.normal.coordinates import ANY_COORDINATES
from ..scop.rejection import Rejection, Unsupported
from . import jobs

_T = TypeVar("_T")


def local_device() -> Device:
    """This machine's GPU, or else the one that the decorator assumes when there is none."""
    device = cuda.usable_device()
    return Device(device.name, device.chip) if device else Device.typical("sm_90")


def model(function: Function, inlines: bool = True) -> Scop:
    """The user's schedule, if there is one, is checked against it."""
    region, exact, script = function.region, function.options.exact, function.options.script
    try:
        with COMPILING.held:
            variant = replace(function.variant, dropped=function.variant.dropped | {ANY_COORDINATES})
            scop = pipeline.model(region.source, variant, exact, region.read, bool(script), inlines)
            if script:
                replay(scop, script, exact)
            return scop
    except ScheduleError as error:
        raise Malformed(f"the schedule does not hold: {error}") from None
    except Unsupported as refusal:
        raise _refused(Rejection(refusal.line, refusal.reason)) from None


def _refused(rejection: Rejection) -> Malformed:
    where = f" in source line {rejection.line}" if rejection.line else ""
    return Malformed(f"the loop{where} cannot be offloaded: {rejection.reason}")


def _in_worker(job: Callable[[bool, jobs.Begin], _T | Malformed]) -> _T:
    with COMPILING.held:
        result = WORKER.run(job)
    if isinstance(result, Rejection):
        raise _refused(result)
    if isinstance(result, Malformed):
        raise result
    return result


def optimise(function: Function, device: Device) -> Planned:
    planned, scop = Planned(function, device, ()), model(function)
    if function.options.script:
        return planned
    return replace(planned, schedule=_in_worker(partial(jobs.optimise, scop, planned.target(TargetKind.CUDA))))


def kernels(planned: Planned, kinds: Sequence[TargetKind]) -> dict[TargetKind, Binary]:
    function, targets = planned.function, [planned.target(kind) for kind in kinds]
    schedule = function.options.script or planned.schedule
    scop = model(function, planned.inlines)
    return _in_worker(partial(jobs.translate, scop, schedule, targets, function.first_kernel))


def widened(planned: Planned, kind: TargetKind) -> Binary:
    """The same schedule, for arrays so large that their indices need 64 bits."""
    variant = planned.function.variant
    function = replace(planned.function, variant=replace(variant, dropped=variant.dropped | {WIDE}))
    return kernels(replace(planned, function=function), [kind])[kind]


def translate(planned: Planned) -> Executable:
    return completed(Executable(planned, kernels(planned, TARGETS), {}), TargetKind.CUDA)


def completed(executable: Executable, kind: TargetKind) -> Executable:
    """With all that it takes to run on `kind` here. What another polyacc or machine has made is made again."""
    planned, binaries = executable.planned, executable.binaries
    if kind not in binaries:
        try:
            binaries = kernels(planned, [kind])
        except Malformed:  # this polyacc cuts the region into other statements
            binaries = kernels(planned := optimise(planned.function, planned.device), [kind])
    sequential = executable.sequential or _in_worker(partial(jobs.sequential, planned.function.routines))
    return Executable(planned, binaries, sequential)
