"""Every pass of the compiler, in order.

model       Source   -> Scop        while numba compiles the function
prepare     Scop     -> Scop        from here on in the compile worker, and by the target's back end
schedule    Scop     -> Schedule
reschedule  Schedule -> Schedule    the dependences are verified after each pass
make_plan   Schedule -> Plan
lower       Plan     -> Plan
translate   Plan     -> Binary
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import ParamSpec, TypeVar

from . import timing
from .abi.binary import Binary, KernelInfo
from .abi.target import Target, TargetKind
from .codegen import native
from .codegen.emulation import EmulatedKernelWriter
from .codegen.graphs import BatchingHostWriter
from .codegen.host import DeviceHostWriter, write_probe
from .codegen.kernel import KernelWriter, Signature
from .codegen.launching import write_launching
from .codegen.text import Module
from .cpu.histograms import HostReorderPolicy
from .cpu.host_loops import gather_time_loops, solve_by_rows
from .cpu.in_place import accumulate_in_place
from .cpu.kernel import TaskWriter
from .cpu.mapping import CpuMapper
from .cpu.program import CpuHostWriter
from .cpu.undo import Undo, save_old_values
from .cpu.vectorize import suits_slp
from .nvptx.kernel import PtxKernelWriter
from .nvptx.library import shortfalls
from .nvptx.lines import LocatedKernelWriter
from .nvptx.ptx import TRIPLE, emit_ptx
from .ppcg.analysis.wavefronts import tile_wavefronts
from .ppcg.gpu.mapper import GpuMapper
from .ppcg.mapping.convergence import fetch_flags_together
from .ppcg.mapping.host_program import Mapper, make_plan
from .ppcg.mapping.notes import with_misses
from .ppcg.mapping.printing import format_code, format_plan
from .ppcg.passes.copy_in import copy_in
from .ppcg.passes.early_reject import reject_sequential
from .ppcg.passes.footprint import bound_temporaries
from .ppcg.passes.index32 import narrow_indices
from .ppcg.passes.late_writes import guard_late_writes
from .ppcg.passes.launch_batching import batch_launches
from .ppcg.passes.lifetimes import share_temporaries
from .ppcg.passes.load_batching import batch_loads
from .ppcg.passes.precision import assign_flags
from .ppcg.passes.privatize import privatize
from .ppcg.passes.promises import take_promises
from .ppcg.passes.scalar_steps import fuse_scalar_steps
from .ppcg.passes.transfers import bound_writes, minimise_transfers
from .ppcg.passes.trap_precheck import add_prechecks
from .ppcg.passes.watchdog import slice_long_launches
from .ppcg.plan.nodes import Kernel, Plan
from .ppcg.scheduling.blocking import block_factorisations
from .ppcg.scheduling.declining import near_misses
from .ppcg.scheduling.fusion import fuse
from .ppcg.scheduling.idioms.recognition import take_idioms
from .ppcg.scheduling.pivots import gather_rounds
from .ppcg.scheduling.products import assume_long_products, split_products
from .ppcg.scheduling.reorder_policy import ReorderPolicy
from .ppcg.scheduling.schedule import Schedule
from .ppcg.scheduling.scheduler import schedule
from .ppcg.scheduling.verifier import verify
from .schedules.planning import checked_for, leaves_everything, plan_by_hand
from .schedules.printing import format_tree
from .schedules.script import Script
from .scop import limits, reader
from .scop.budget import TooIntricate, operation_limit
from .scop.counted import KEPT_OPAQUE
from .scop.effects import prune
from .scop.expr import const
from .scop.extract import Extraction, Reader
from .scop.inlining import inline_producers
from .scop.interface import Assumption, Source, Variant
from .scop.model import Scop
from .scop.normal import AS_SPELLED, LATER_FORMS
from .scop.normal.blocks import BLOCKS, OrderMatters, check_order
from .scop.normal.coordinates import fix_coordinates
from .scop.normal.divisors import drop_safe_tests
from .scop.normal.forwarding import forward_temporaries
from .scop.normal.loops import assume_ends_apart, follow_substitutions, fuse_rows, plain_subscripts, unroll_turns
from .scop.normal.neighbourhoods import unroll_neighbourhoods
from .scop.ragged.checks import hoist_checks
from .scop.ragged.normal_forms import count_whiles, merge_exits, share_bounds
from .scop.rejection import Unsupported
from .scop.scalars import demote_carried, forward_loads, spill
from .scop.unflatten import unflatten

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _run(step: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Run a pass as a stage of its name."""
    with timing.stage(step.__name__):
        return step(*args, **kwargs)


def _reorder(step: Callable[[Schedule], Schedule], before: Schedule) -> Schedule:
    """Run a pass that changes the order of execution, and verify what it has made."""
    after = _run(step, before)
    _run(verify, after, step.__name__, before)
    return after


def extract(source: Source, variant: Variant, read: Reader, inlines: bool) -> Scop:
    """From a tree of guarded effects to the polyhedral model. Raises `Unsupported`."""
    region, opens = Extraction(source, variant, read), KEPT_OPAQUE not in variant.dropped
    effects = _run(region.read_effects)
    if opens:
        effects = _run(region.flag_convergence, effects)
    effects = _run(region.split_exits, effects)
    effects = _run(unflatten, effects)
    if opens:
        effects = _run(share_bounds, effects)
        effects = _run(merge_exits, effects)
        effects = _run(count_whiles, effects)
        effects = _run(region.temporaries.place_temporaries, effects)
    if opens and AS_SPELLED not in variant.dropped:
        effects = effects if BLOCKS in variant.dropped else _run(region.merge_blocks, effects)
        effects = _run(unroll_neighbourhoods, effects)
        effects = effects if LATER_FORMS in variant.dropped else _run(drop_safe_tests, effects)
    effects = _run(region.settle_control, effects)
    if inlines:
        effects = _run(inline_producers, effects, region.cells.arrays, region.outputs)
    if opens:
        effects = _run(region.rows.claim_rows, effects)
    effects = _run(demote_carried, effects, region.cells, opens)
    effects = _run(region.store_outputs, effects)
    effects = _run(forward_loads, effects)
    if opens:
        effects = _run(hoist_checks, effects, region.rows.verdicts)
    effects = _run(prune, effects, set())
    effects = _run(spill, effects, region.cells)
    effects = _run(prune, effects, set())
    return _run(region.build_statements, effects)


def model(
    source: Source,
    variant: Variant,
    exact: bool,
    read: Reader = reader.read,
    by_hand: bool = False,
    inlines: bool = True,
) -> Scop:
    """The quick stages, which decide whether a region is worth trying, unless the user has. Raises `Unsupported`."""
    policy, inlines = ReorderPolicy(exact), inlines and not by_hand
    variant = replace(variant, dropped=variant.dropped | {KEPT_OPAQUE}) if by_hand else variant
    try:
        with operation_limit(limits.MODELLING_OPERATIONS):
            scop = _run(extract, source, variant, read, inlines)
            _run(check_order, scop, exact)
            kept = {array.name for array in scop.arrays.values()}
            has_inlined = inlines and any(each.name not in kept for each in source.locals)
            if KEPT_OPAQUE not in variant.dropped:
                scop = _run(take_promises, scop, policy)
            scop = _run(privatize, scop, policy)
            scop = _run(assign_flags, scop, exact)
            if variant.dropped.isdisjoint({KEPT_OPAQUE, AS_SPELLED}):
                scop = _run(fix_coordinates, scop)
                scop = _run(assume_long_products, scop, policy)
            with suppress(*[Unsupported] if has_inlined else []):
                return scop if by_hand else _run(reject_sequential, scop, policy)
        return model(source, variant, exact, read, inlines=False)  # a temporary may be the part that is parallel
    except OrderMatters:
        return model(source, replace(variant, dropped=variant.dropped | {BLOCKS}), exact, read, by_hand, inlines)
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
    backend = backend_for(target)
    begin("schedule")
    if script:
        plan, listing = backend.follow_script(scop, script, first_kernel, use_isl)
    else:
        plan, listing = backend.map(backend.schedule(backend.prepare(scop), use_isl), first_kernel)
    begin("translate")
    return _run(backend.translate, plan, listing)


def backend_for(target: Target) -> Backend:
    return _BACKENDS[target.kind](target)


class Backend(ABC):
    """The passes that all targets share. A subclass lists those of its own."""

    policy: ReorderPolicy
    mapper: Mapper
    keeps_scratch_local: bool
    work_per_trip: int
    """The loads and operations that take as long as storing a double and fetching it back from memory."""

    def __init__(self, target: Target) -> None:
        self.target, self.settings = target, target.config.everywhere

    def prepare(self, scop: Scop) -> Scop:
        """The statements that a schedule for this target places."""
        if AS_SPELLED in scop.dropped:
            return scop
        scop = _run(plain_subscripts, scop)
        scop = _run(forward_temporaries, scop, self.work_per_trip)
        if self.settings.time_tiles:
            scop = _run(unroll_turns, scop)
        if self.settings.wavefronts:
            scop = _run(fuse_rows, scop)
        return _run(assume_ends_apart, scop)

    def schedule(self, scop: Scop, use_isl: bool) -> Schedule:
        """What a `.plan` file holds."""
        scheduled = _run(schedule, scop, self.policy, self.target.config, self.keeps_scratch_local, use_isl)
        _run(verify, scheduled, "schedule")
        return _reorder(fuse, scheduled) if self.settings.fusion else scheduled

    @abstractmethod
    def reschedule(self, scheduled: Schedule) -> Schedule:
        """Transform the host loops for which the mapper has something better than a launch for each step."""

    def map(self, scheduled: Schedule, first_kernel: int) -> tuple[Plan, str]:
        """The plan and its listing."""
        with near_misses() as misses:
            scheduled = self.reschedule(scheduled)
            plan = _run(make_plan, scheduled, self.mapper, first_kernel)
        plan = self.lower(replace(plan, loops=with_misses(plan.loops, misses)), scheduled.scop)
        return plan, _run(format_plan, scheduled, plan)

    def follow_script(self, scop: Scop, script: Script, first_kernel: int, use_isl: bool) -> tuple[Plan, str]:
        """The same for the user's schedule, whose steps are checked again."""

        def scheduler(part: Scop) -> Schedule:
            return self.reschedule(self.schedule(part, use_isl))

        checked = _run(checked_for, scop, script, self.target.exact)
        if leaves_everything(checked):
            with suppress(Unsupported):
                return self.map(self.schedule(self.prepare(scop), use_isl), first_kernel)
        plan = _run(plan_by_hand, checked, self.target, first_kernel, scheduler, self.mapper)
        plan = self.lower(plan, checked.tree.scop)
        return plan, f"{_run(format_tree, checked.tree)}\n\n{_run(format_code, plan)}"

    @abstractmethod
    def lower(self, plan: Plan, scop: Scop) -> Plan:
        """The passes from plan to plan."""

    @abstractmethod
    def translate(self, plan: Plan, listing: str) -> Binary:
        """Write LLVM IR for the kernels and the host program, and compile it."""

    def _write_kernels(
        self, writer: type[KernelWriter], module: Module, plan: Plan
    ) -> tuple[Plan, dict[Kernel, Signature]]:
        """The plan gains an assumption for each kernel that calls a function which a GPU rounds in another way."""
        signatures = {}
        for kernel in plan.kernels:
            with timing.stage(kernel.name):
                written = writer(module, plan, kernel, self.target)
                signatures[kernel] = written.write()
            for reason in islice(shortfalls(written.library_calls, self.target.exact), 1):
                on_gpu = Assumption(const(self.target.kind.is_gpu, "i1"), reason, kernel.line)
                plan = replace(plan, assumptions=(*plan.assumptions, on_gpu))
        return _run(share_temporaries, plan, signatures.__getitem__, not self.target.kind.has_device), signatures

    def _binary(self, plan: Plan, listing: str, code: bytes, llvm: str, ptx: str = "") -> Binary:
        kernels = (
            KernelInfo(k.name, k.line, k.summary, k.whole_grid or k.grid, k.block, k.dynamic_shared_bytes, k.choices)
            for k in plan.kernels
            if k.summary
        )
        return Binary(
            target=self.target,
            interface=plan.interface,
            assumptions=plan.assumptions,
            transfers=plan.transfers,
            computed_outputs=tuple(k for k, value in enumerate(plan.outputs) if value is None),
            may_trap=plan.may_trap,
            converges=bool(plan.flags),
            kernels=tuple(kernels),
            loops=plan.loops,
            code=code,
            ptx=ptx,
            llvm=llvm,
            listing=listing,
        )


class _Device(Backend):
    """The GPU and its emulator have the same plan."""

    keeps_scratch_local = False
    work_per_trip = 64  # an H100 does 88 operations on doubles while it moves 16 bytes

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.policy = ReorderPolicy(target.exact)
        self.mapper = GpuMapper(target.chip, target.math, self.policy)

    def prepare(self, scop: Scop) -> Scop:
        scop = super().prepare(scop)
        if self.settings.blocking and AS_SPELLED not in scop.dropped:
            scop = _run(follow_substitutions, scop, self.policy.exact)
        return _run(copy_in, scop) if self.settings.tiles else scop

    def reschedule(self, scheduled: Schedule) -> Schedule:
        scheduled = _reorder(take_idioms, scheduled)
        if self.settings.tiles:
            scheduled = _reorder(split_products, scheduled)
        if self.settings.blocking:
            scheduled = _reorder(block_factorisations, scheduled)
            scheduled = _reorder(gather_rounds, scheduled)
        if self.settings.wavefronts:
            scheduled = _reorder(tile_wavefronts, scheduled)
        return scheduled

    def lower(self, plan: Plan, scop: Scop) -> Plan:
        plan = _run(fetch_flags_together, plan)
        plan = _run(fuse_scalar_steps, plan) if self.settings.fusion else plan
        plan = _run(batch_loads, plan)
        plan = _run(narrow_indices, plan, scop, self.target.config)
        plan = _run(minimise_transfers, plan, scop, self.settings.partial_copies)
        plan = _run(batch_launches, plan, self.target.config)
        plan = _run(slice_long_launches, plan, self.target.chip)
        plan = _run(guard_late_writes, plan)
        return _run(bound_temporaries, plan, scop, on_host=False)

    def _write_host(
        self, writer: type[DeviceHostWriter], module: Module, plan: Plan, signatures: dict[Kernel, Signature]
    ) -> None:
        with timing.stage("host program"):
            writer(module, plan, signatures).write()
            write_probe(module, plan)
            write_launching(module, plan)


class _Cuda(_Device):
    def translate(self, plan: Plan, listing: str) -> Binary:
        target, kernels, host, plan = self.target, Module(), Module(), _run(add_prechecks, plan)
        writer = PtxKernelWriter if target.source_file is None else LocatedKernelWriter
        plan, signatures = self._write_kernels(writer, kernels, plan)
        self._write_host(BatchingHostWriter, host, plan, signatures)
        code, llvm = _run(native.host_object, str(host), level=0, portable=True), str(kernels)
        ptx = _run(emit_ptx, llvm, [kernel.name for kernel in plan.kernels], target.chip.architecture)
        return self._binary(plan, listing, code, f'target triple = "{TRIPLE}"\n{llvm}', ptx)


class _Emulator(_Device):
    def translate(self, plan: Plan, listing: str) -> Binary:
        module, plan = Module(), _run(add_prechecks, plan)
        plan, signatures = self._write_kernels(EmulatedKernelWriter, module, plan)
        llvm = str(module)
        self._write_host(DeviceHostWriter, module, plan, signatures)
        return self._binary(plan, listing, _run(native.host_object, str(module), level=1), llvm)


class _Cpu(Backend):
    keeps_scratch_local = True
    work_per_trip = 32  # a core with AVX2 does about 20 while it moves 16 bytes, and a new array also faults its pages

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.policy, self.mapper = HostReorderPolicy(target.exact), CpuMapper()

    def prepare(self, scop: Scop) -> Scop:
        return _run(accumulate_in_place, super().prepare(scop))

    def reschedule(self, scheduled: Schedule) -> Schedule:
        scheduled = _reorder(take_idioms, scheduled)
        if self.settings.tiles:
            scheduled = _reorder(split_products, scheduled)
        scheduled = _reorder(solve_by_rows, scheduled)
        if self.settings.blocking:
            scheduled = _reorder(block_factorisations, scheduled)
        if self.settings.wavefronts:
            scheduled = _reorder(tile_wavefronts, scheduled)
        if self.settings.time_tiles:
            scheduled = _reorder(gather_time_loops, scheduled)
        return scheduled

    def lower(self, plan: Plan, scop: Scop) -> Plan:
        if plan.may_trap:
            plan = _run(bound_writes, plan, scop)
        return _run(bound_temporaries, plan, scop, on_host=True)

    def translate(self, plan: Plan, listing: str) -> Binary:
        module, undo = Module(), Undo(plan)
        plan = _run(save_old_values, plan, undo)
        plan, signatures = self._write_kernels(TaskWriter, module, plan)
        llvm = str(module)
        with timing.stage("host program"):
            CpuHostWriter(module, plan, signatures, undo).write()
            write_probe(module, plan)
        code = _run(native.host_object, str(module), level=2, vectorise=True, slp=suits_slp(plan))
        return self._binary(plan, listing, code, llvm)


_BACKENDS: dict[TargetKind, type[Backend]] = {
    TargetKind.CUDA: _Cuda,
    TargetKind.EMULATE: _Emulator,
    TargetKind.CPU: _Cpu,
}
