"""numba's pipeline for a decorated function: one more pass, and the lowering of what that pass adds."""

from __future__ import annotations

from collections.abc import Iterator, Set
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from llvmlite import ir as llvm
from numba.core import (
    callconv,
    cgutils,
    codegen,
    compiler,
    compiler_machinery,
    lowering,
    typed_passes,
    types,
    untyped_passes,
)
from numba.parfors.parfor import Parfor
from numba.parfors.parfor_lowering import ParforLower

from ... import timing
from ...abi.table import WRITE
from ...runtime.table import EVERYTHING
from ..call import glue, turns
from ..call.handover import THREAD
from ..call.specialization import Specialization
from ..call.state import FunctionState
from ..call.timeline import holding
from ..call.variants import COMPILING, WORKER
from ..store.folder import Folder
from .asks import Ask, element_span, insert_asks, spans
from .borrowing import borrowed_variables
from .bytecode import PlainControlFlow
from .entries import Entries, FromPython, call_glue, if_raised
from .expansion import expand_calls
from .extraction import extract_regions
from .keying import key_pranges
from .lowering.blocks import FITS, KEEP, TRIM
from .lowering.markers import I64
from .lowering.scalars import Code
from .narrow.passes import with_narrow_floats
from .parfors import NUMBAS_PASSES, MakeParfors, numbas_parfors
from .region_calls import RegionCall
from .rewrite import is_region_call, region_number
from .trimming import lower_on_host
from .unwinding import keep_apart, pin_reference, unwound_variables, without_increfs
from .workload import Workload

_MOST_INLINED = 120
"""Statements of numba's IR. A loop for the distance of two points has about 35."""


@dataclass
class Attempt:
    """One run of the pipeline, and how far it got."""

    state: FunctionState
    bug: str | None = None
    """The traceback of an earlier attempt. No region is looked for then."""
    has_pranges: bool = False
    """Whether the user has asked for them, even if numba's threads turn out not to be had."""
    is_typed: bool = False
    """Whether numba's front end has accepted the function."""
    has_regions: bool = False


class Pipeline(compiler.CompilerBase):
    attempt: Attempt

    @classmethod
    def of(cls, attempt: Attempt) -> type[Pipeline]:
        """A class, because numba compiles what remains around a `with` block by another instance of the same."""
        return type(cls.__name__, (cls,), {"attempt": attempt})

    def __init__(self, *args: Any) -> None:
        with timing.stage("worker's start"), holding(COMPILING.held):
            WORKER.start_early()
        with timing.stage("numba's start"):
            super().__init__(*args)
        self.state.polyacc = self.attempt

    def compile_extra(self, function: Any) -> Any:
        with timing.stage("numba's front end"):  # `_ExtractRegions` ends it, and begins the stages that follow
            return super().compile_extra(function)

    def define_pipelines(self) -> list[Any]:
        """After a bug, numba's parallel passes stay in their place."""
        manager, replaced = compiler_machinery.PassManager("nopython"), () if self.attempt.bug else NUMBAS_PASSES
        for each, text in compiler.DefaultPassBuilder.define_nopython_pipeline(self.state).passes:
            if each not in replaced:
                manager.add_pass(_LowerHost if issubclass(each, typed_passes.BaseNativeLowering) else each, text)
        if not self.attempt.bug:
            manager.add_pass_after(PlainControlFlow, untyped_passes.IRProcessing)
        with_narrow_floats(manager).add_pass_after(_ExtractRegions, typed_passes.NopythonRewrites)
        if self.state.flags.auto_parallel.enabled and replaced:
            manager.add_pass_after(MakeParfors, _ExtractRegions)
        manager.finalize()
        return [manager]


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _ExtractRegions(compiler_machinery.FunctionPass):
    """Only extracts. A region is scheduled and compiled when a call first reaches it."""

    _name = "polyacc_extract_regions"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        attempt: Attempt = state.polyacc
        attempt.is_typed = True
        timing.switch("extraction")
        if attempt.bug:
            compiled = Specialization.after_bug(attempt.state, attempt.bug)
        else:
            expand_calls(state)
            if attempt.has_pranges:
                key_pranges(state, attempt.state.options.exact)
            compiled = extract_regions(attempt.state, state)
        state.metadata["polyacc"], attempt.has_regions = compiled, bool(compiled.regions)
        if THREAD.first_call and THREAD.first_call[0] is attempt.state:
            (_, build_ahead), THREAD.first_call = THREAD.first_call, None
            build_ahead(compiled)
        timing.switch("numba's back end")
        with timing.stage("glue"):
            glue.load(Folder.configured() if compiled.options.cache else None)
        return bool(compiled.regions)


class _Library(codegen.JITCodeLibrary):
    """numba's own, with stages."""

    add_ir_module = timing.stage("LLVM: function passes")(codegen.JITCodeLibrary.add_ir_module)
    _optimize_final_module = timing.stage("LLVM: module passes")(codegen.JITCodeLibrary._optimize_final_module)
    _finalize_specific = timing.stage("LLVM: machine code")(codegen.JITCodeLibrary._finalize_specific)

    def _optimize_functions(self, module: Any) -> None:
        """numba's wrappers are left to the module passes, which go over them twice anyway."""
        if module.name.endswith("wrapper"):
            module.data_layout = self._codegen._data_layout
        else:
            super()._optimize_functions(module)


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _LowerHost(typed_passes.BaseNativeLowering):
    _name = "polyacc_lower_host"

    def run_pass(self, state: Any) -> Any:
        state.library = _Library(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        if state.metadata["polyacc"].outline.asks:
            with timing.stage("asks"):
                insert_asks(state.func_ir.blocks, state.typemap, state.calltypes)
        with timing.stage("native_lowering"):
            return super().run_pass(state)

    @property
    def lowering_class(self) -> Any:
        return _lowering


def _lowering(context: Any, *args: Any, **kwargs: Any) -> _HostLowering:
    return (_ParallelHostLowering if context.auto_parallel.enabled else _HostLowering)(context, *args, **kwargs)


class _HostLowering(lowering.Lower):
    _unwound: Set[str] = frozenset()
    _borrowed: Set[str] = frozenset()
    _unpinned: Set[int] = frozenset()
    _counts_references = _pins = True
    _put: tuple[Any, ...] | None = None
    """Variables for the start, the stop and the row of the element that the next statement writes."""

    @property
    def compiled(self) -> Specialization:
        compiled: Specialization = self.metadata["polyacc"]
        return compiled

    def setup_function(self, fndesc: Any) -> None:
        if self.generator_info:
            super().setup_function(fndesc)
            return
        self.entries = Entries(self.context, self.module, fndesc, self.compiled)
        self.function, self.builder = self.entries.body, self.entries.builder
        if self.flags.dbg_optnone:
            self.function.attributes.add("optnone")
            self.function.attributes.add("noinline")
        self.entry_block = self.function.entry_basic_block
        self.call_helper = self.call_conv.init_call_helper(self.builder)

    def extract_function_arguments(self) -> Any:
        function = self.function if self.generator_info else self.entries.as_usual(self.function)
        self.fnargs = self.call_conv.decode_arguments(self.builder, self.fndesc.argtypes, function)
        return self.fnargs

    def lower_function_body(self) -> Any:
        if self.generator_info:
            return super().lower_function_body()
        compiled, typemap = self.compiled, self.fndesc.typemap
        if self.context.enable_nrt:
            self._borrowed = borrowed_variables(self.blocks, typemap, self.fndesc.argtypes)
            if compiled.regions or compiled.outline.asks:
                in_registers = set() if self._disable_sroa_like_opt else self._singly_assigned_vars
                self._unwound = unwound_variables(self.blocks, typemap) - in_registers - self._borrowed
                self._unpinned = set().union(*(without_increfs(each, self._unwound) for each in self.blocks.values()))
        self.entries.enter()
        tail = super().lower_function_body()
        self._lower_unwinding([block for block in self._returning() if _raises(block.terminator)])
        for block in self._returning():
            self.entries.leave(self._reopen(block))
        inlines = bool(compiled.regions) and not self.flags.debuginfo and _is_short(compiled.code)
        self.entries.define(inlines, recurs=any(isinstance(each, types.RecursiveCall) for each in typemap.values()))
        return tail

    def create_cpython_wrapper(self, release_gil: bool = False) -> None:
        if self.generator_info:
            super().create_cpython_wrapper(release_gil)
            return
        library = self.library if release_gil else turns.Queueing(self.library, self.fndesc.llvm_cpython_wrapper_name)
        self.context.create_cpython_wrapper(library, FromPython(self.fndesc), self.env, self.call_helper, release_gil)

    def storevar(self, value: Any, name: str, argidx: int | None = None) -> None:
        """The reference that comes with a borrowed value is dropped at once, so numba prunes the pair."""
        if name in self._unwound and self._pins:
            pin_reference(self.context, self.builder, self.typeof(name), value)
        elif name in self._borrowed:
            self.decref(self.typeof(name), value)
        with self._releasing(name):
            super().storevar(value, name, argidx)

    def delvar(self, name: str) -> None:
        with self._releasing(name):
            super().delvar(name)

    @contextmanager
    def _releasing(self, name: str) -> Iterator[None]:
        self._counts_references = name not in self._borrowed
        yield
        self._counts_references = True

    def decref(self, type: Any, value: Any) -> None:
        if self._counts_references:
            super().decref(type, value)

    def _returning(self) -> list[Any]:
        return [block for block in self.function.blocks if isinstance(block.terminator, llvm.Ret)]

    def _lower_unwinding(self, raising: list[Any]) -> None:
        """The blocks that return an error go on to one that releases the variables first."""
        builder, unwinding = self.builder, self.builder.append_basic_block("polyacc.unwind")
        builder.position_at_end(unwinding)
        status = builder.phi(callconv.errcode_t)
        for name in sorted(self._unwound & self.varmap.keys()):
            self.decref(self.typeof(name), builder.load(self.varmap[name]))
        builder.ret(status)
        for block in raising:
            status.add_incoming(self._reopen(block), block)
            keep_apart(builder)
            builder.branch(unwinding)

    def _reopen(self, block: Any) -> Any:
        """Take away its `return`, and build on from there. Gives the status that it returned."""
        status, block.terminator = block.instructions.pop().return_value, None
        self.builder.position_at_end(block)
        return status

    def _checked(self, name: str, *args: Any) -> Any:
        result = call_glue(self.builder, name, self.entries.record, self.entries.call, *args)
        with if_raised(self.builder, result):
            self.call_conv.return_exc(self.builder)
        return result

    def lower_expr(self, type: Any, expr: Any) -> Any:
        if is_region_call(expr):
            return RegionCall(self, self.compiled.regions[region_number(expr)], expr.args).lower(type)
        if expr.op in (FITS, KEEP, TRIM):
            name = expr.value.name
            return lower_on_host(self.context, self.builder, expr.op, self.loadvar(name), self.typeof(name), type)
        return super().lower_expr(type, expr)

    def lower_inst(self, statement: Any) -> None:
        if isinstance(statement, Ask):
            return self._lower_ask(statement)
        put, self._put = self._put, None
        self._pins = id(statement) not in self._unpinned
        super().lower_inst(statement)
        self._pins = True
        if put:
            start, stop, row = map(self.builder.load, put)
            with cgutils.if_unlikely(self.builder, self.builder.icmp_signed("!=", row, I64(0))):
                self._checked("put", start, stop, row)

    def if_table(self) -> Any:
        return cgutils.if_unlikely(self.builder, self.entries.is_positive(glue.Call.table))

    def _lower_ask(self, ask: Ask) -> None:
        uses, lines = ask.uses, I64(ask.uses.lines[0] << 32 | ask.uses.lines[-1])
        if element := ask.element:
            put = tuple(cgutils.alloca_once_value(self.builder, I64(0)) for _ in range(3))
            with self.if_table():
                span = element_span(self, element)
                row = self._checked("ask_element", *span, I64(element.use), lines)
                for value, variable in zip((*span, row), put, strict=True):
                    self.builder.store(value, variable)
            self._put = put if element.use == WRITE else None
            return
        if uses.beyond:
            with self.if_table():
                self._checked("ask", *map(I64, EVERYTHING), I64(uses.beyond), lines)
        for name, use in sorted(uses.variables.items()) if uses.beyond != WRITE else ():
            self.ask_for(name, use, lines)

    def ask_for(self, name: str, use: int, lines: Any) -> None:
        self.ask_for_value(self.loadvar(name), self.typeof(name), use, lines)

    def ask_for_value(self, value: Any, type: Any, use: int, lines: Any) -> None:
        with self.if_table():
            for span in spans(self.context, self.builder, type, value):
                self._checked("ask", *span, I64(use), lines)


class _ParallelHostLowering(_HostLowering, ParforLower):
    def lower_inst(self, statement: Any) -> None:
        with numbas_parfors() if isinstance(statement, Parfor) else nullcontext():
            super().lower_inst(statement)


def _is_short(code: Code) -> bool:
    """Whether it is a few loops over elements. LLVM would inline those, were it not for the calls of the regions."""
    statements, work = [each for block in code.blocks.values() for each in block.body], Workload(code)
    return len(statements) <= _MOST_INLINED and not any(map(work.of, statements))


def _raises(end: Any) -> bool:
    return end.return_value not in (callconv.RETCODE_OK, callconv.RETCODE_NONE)
