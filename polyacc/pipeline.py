"""The stages of the compiler, in order."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import ParamSpec, TypeVar

from . import timing
from .abi.binary import Binary, KernelInfo
from .abi.target import Target
from .codegen import native
from .codegen.emulation import EmulatedKernelWriter, write_launcher
from .codegen.graphs import BatchingHostWriter
from .codegen.host import DeviceHostWriter, temporaries, write_probe
from .codegen.in_place import write_in_place
from .codegen.text import Module
from .cpu.histograms import HostReorderPolicy
from .cpu.in_place import accumulate_in_place
from .cpu.kernel import TaskWriter
from .cpu.mapping import CpuMapper
from .cpu.timed import TimedCpuHostWriter
from .cpu.undo import with_undo
from .nvptx.kernel import PtxKernelWriter
from .nvptx.library import shortfalls
from .nvptx.lines import LocatedKernelWriter
from .nvptx.ptx import TRIPLE, emit_ptx
from .ppcg.gpu import GpuMapper
from .ppcg.mapping.host_program import make_plan
from .ppcg.mapping.launch import Mapper
from .ppcg.mapping.printing import format_code, format_plan
from .ppcg.passes.copy_in import copy_in
from .ppcg.passes.early_reject import screen
from .ppcg.passes.index32 import narrow
from .ppcg.passes.launch_batching import with_graphs
from .ppcg.passes.precision import assign_flags
from .ppcg.passes.privatize import privatize
from .ppcg.passes.transfers import with_least_copies, with_written_boxes
from .ppcg.passes.watchdog import with_short_launches
from .ppcg.plan.footprint import with_memory_bound
from .ppcg.plan.nodes import Plan
from .ppcg.scheduling.reorder_policy import ReorderPolicy
from .ppcg.scheduling.scheduler import Schedule, schedule
from .schedules.planning import checked_for, leaves_everything, plan_by_hand
from .schedules.printing import format_tree
from .schedules.script import Script
from .scop import limits, reader
from .scop.budget import TooIntricate, operation_limit
from .scop.expr import const
from .scop.extract import Reader, extract
from .scop.interface import Assumption, Source, Variant
from .scop.model import Scop
from .scop.rejection import Unsupported

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _run(step: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Run a pass as a stage of its name."""
    with timing.stage(step.__name__):
        return step(*args, **kwargs)


def model(source: Source, variant: Variant, exact: bool, read: Reader = reader.read, by_hand: bool = False) -> Scop:
    """The quick stages, which decide whether a region is worth trying, unless the user has. Raises `Unsupported`."""
    policy = ReorderPolicy(exact, atomics=True)
    try:
        with operation_limit(limits.MODELLING_OPERATIONS):
            scop = _run(extract, source, variant, read)
            scop = _run(privatize, scop, policy)
            scop = _run(assign_flags, scop, exact)
            return scop if by_hand else _run(screen, scop, policy, variant.dropped)
    except TooIntricate:
        raise Unsupported("its bounds and subscripts are too intricate to analyse", source.line) from None


def build(
    scop: Scop,
    target: Target,
    first_kernel: int,
    use_isl: bool,
    begin: Callable[[str], None],
    script: Script | None = None,
) -> Binary:
    """The slow stages, which the compile worker runs. `begin` hears of each. Raises `Unsupported`."""
    begin("schedule")
    if script:
        plan, listing = follow_script(scop, script, target, first_kernel, use_isl)
    else:
        plan, listing = map_schedule(optimise(prepare(scop, target), target, use_isl), target, first_kernel)
    begin("translate")
    return _run(translate, plan, target, listing)


def policy_of(target: Target) -> ReorderPolicy:
    return (HostReorderPolicy if target.kind == "cpu" else ReorderPolicy)(target.exact, atomics=True)


def prepare(scop: Scop, target: Target) -> Scop:
    """The statements that a schedule for `target` places."""
    if target.kind == "cpu":
        return _run(accumulate_in_place, scop)
    return _run(copy_in, scop) if target.config.everywhere.tiles else scop


def optimise(scop: Scop, target: Target, use_isl: bool) -> Schedule:
    on_cpu = target.kind == "cpu"
    return _run(schedule, scop, policy_of(target), target.config, keep_scratch_local=on_cpu, use_isl=use_isl)


def map_schedule(scheduled: Schedule, target: Target, first_kernel: int) -> tuple[Plan, str]:
    """The plan and its listing. They are the same for `cuda` and `emulate`."""
    scop, mapper = scheduled.scop, _mapper(target)
    scheduled = _run(mapper.refine, scheduled)
    plan = _finish(_run(make_plan, scheduled, mapper, first_kernel), scop, target)
    return plan, _run(format_plan, scheduled, plan)


def follow_script(scop: Scop, script: Script, target: Target, first_kernel: int, use_isl: bool) -> tuple[Plan, str]:
    """The plan and its listing for the user's schedule, whose steps are checked again."""
    checked = _run(checked_for, scop, script, target.exact)
    if leaves_everything(checked):
        with suppress(Unsupported):
            return map_schedule(optimise(prepare(scop, target), target, use_isl), target, first_kernel)
    scheduler = partial(optimise, target=target, use_isl=use_isl)
    plan = _run(plan_by_hand, checked, target, first_kernel, scheduler, _mapper(target))
    plan = _finish(plan, checked.tree.scop, target)
    return plan, f"{_run(format_tree, checked.tree)}\n\n{_run(format_code, plan)}"


def _mapper(target: Target) -> Mapper:
    return CpuMapper() if target.kind == "cpu" else GpuMapper(target.chip, target.math)


def _finish(plan: Plan, scop: Scop, target: Target) -> Plan:
    on_cpu = target.kind == "cpu"
    if not on_cpu:
        plan = _run(narrow, plan, scop, target.config)
        plan = _run(with_least_copies, plan, scop, target.config.everywhere.partial_copies)
        plan = _run(with_graphs, plan, target.config)
        plan = _run(with_short_launches, plan, target.chip)
    elif plan.may_trap:
        plan = _run(with_written_boxes, plan, scop)
    return _run(with_memory_bound, plan, scop, on_cpu)


def translate(plan: Plan, target: Target, listing: str) -> Binary:
    plan, host = with_undo(plan) if target.kind == "cpu" else plan, Module()
    kernels = Module() if target.kind == "cuda" else host
    for_ptx = PtxKernelWriter if target.source_file is None else LocatedKernelWriter
    writer = {"cuda": for_ptx, "emulate": EmulatedKernelWriter, "cpu": TaskWriter}[target.kind]
    signatures = {}
    for kernel in plan.kernels:
        with timing.stage(kernel.name):
            written = writer(kernels, plan, kernel, target)
            signatures[kernel] = written.write()
        for reason in islice(shortfalls(written.library_calls, target.exact), 1):
            on_gpu = Assumption(const(target.kind == "cuda", "i1"), reason, kernel.line)
            plan = replace(plan, assumptions=(*plan.assumptions, on_gpu))
    llvm = str(kernels)
    with timing.stage("host program"):
        on_device = BatchingHostWriter if target.kind == "cuda" else DeviceHostWriter
        if target.kind == "cpu":
            TimedCpuHostWriter(host, plan, signatures).write()
        else:
            on_device(host, plan, signatures, target.in_place).write()
        write_probe(host, plan)
        if target.kind == "emulate":
            write_launcher(host)
        if target.in_place:
            write_in_place(host, plan)
    names = [kernel.name for kernel in plan.kernels]
    return Binary(
        target=target,
        interface=plan.interface,
        assumptions=plan.assumptions,
        transfers=plan.transfers,
        temporaries=len(temporaries(plan)),
        computed_outputs=tuple(k for k, value in enumerate(plan.outputs) if value is None),
        may_trap=plan.may_trap,
        needs_status=plan.needs_status,
        kernels=tuple(
            KernelInfo(k.name, k.line, k.summary, k.whole_grid or k.grid, k.block, k.dynamic_shared_bytes, k.choices)
            for k in plan.kernels
            if k.summary
        ),
        loops=plan.loops,
        code=_run(
            native.host_object,
            str(host),
            {"cuda": 0, "emulate": 1, "cpu": 2}[target.kind],
            vectorise=target.kind == "cpu",
            portable=target.kind == "cuda",
        ),
        ptx=_run(emit_ptx, llvm, names, target.chip.architecture) if target.kind == "cuda" else "",
        llvm=f'target triple = "{TRIPLE}"\n{llvm}' if target.kind == "cuda" else llvm,
        listing=listing,
    )
