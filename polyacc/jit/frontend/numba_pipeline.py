"""numba's pipeline for a decorated function: one more pass, and the lowering of what that pass adds."""

from __future__ import annotations

from collections.abc import Callable, Set
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from llvmlite import binding
from llvmlite import ir as llvm
from numba.core import callconv, cgutils, codegen, compiler, compiler_machinery, lowering, typed_passes, types
from numba.parfors.parfor import Parfor
from numba.parfors.parfor_lowering import ParforLower

from ... import timing
from ...abi.table import READ, WRITE
from ...runtime.table import EVERYTHING
from ...scop.expr import TRUE
from ..call import glue, turns
from ..call.costs import chooser
from ..call.members import Part
from ..call.regions import Region
from ..call.specialization import Specialization
from ..call.state import FunctionState
from ..call.timeline import holding
from ..call.variants import COMPILING, WORKER
from ..store.folder import Folder
from .asks import Ask, element_span, insert_asks, spans
from .expansion import expand_calls
from .extraction import extract_regions
from .frames import Frame, sizer
from .keying import key_pranges
from .lowering.blocks import FITS, KEEP, TRIM
from .lowering.lists import is_growable
from .lowering.markers import I64
from .parfors import NUMBAS_PASSES, MakeParfors, numbas_parfors
from .rewrite import is_region_call, region_number
from .room import column_types, extend
from .trimming import lower_on_host
from .unwinding import keep_apart, pin_reference, unwound_variables

_POINTER = llvm.IntType(8).as_pointer()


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
        manager.add_pass_after(_ExtractRegions, typed_passes.NopythonRewrites)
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
        timing.switch("numba's back end")
        with timing.stage("glue"):
            glue.load(Folder.configured() if compiled.options.cache else None)
        return bool(compiled.regions)


class _Library(codegen.JITCodeLibrary):
    """numba's own, with stages."""

    add_ir_module = timing.stage("LLVM: function passes")(codegen.JITCodeLibrary.add_ir_module)
    _optimize_final_module = timing.stage("LLVM: module passes")(codegen.JITCodeLibrary._optimize_final_module)
    _finalize_specific = timing.stage("LLVM: machine code")(codegen.JITCodeLibrary._finalize_specific)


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
    _put: tuple[Any, ...] | None = None
    """Variables for the start, the stop and the row of the element that the next statement writes."""

    def lower_function_body(self) -> Any:
        if self.generator_info:
            return super().lower_function_body()
        builder, compiled = self.builder, self.metadata["polyacc"]
        if (compiled.regions or compiled.outline.asks) and self.context.enable_nrt:
            in_registers = set() if self._disable_sroa_like_opt else self._singly_assigned_vars
            self._unwound = unwound_variables(self.blocks, self.fndesc.typemap) - in_registers
        self._record = self._symbol(compiled.symbol)
        self._call = builder.bitcast(cgutils.alloca_once(builder, I64, len(glue.Call._fields_)), _POINTER)
        self._checked("enter", self._record, self._call)
        tail = super().lower_function_body()
        self._lower_unwinding([block for block in self._returning() if _raises(block.terminator)])
        for block in self._returning():
            self._lower_leaving(block)
        return tail

    def create_cpython_wrapper(self, release_gil: bool = False) -> None:
        if release_gil or self.generator_info:
            super().create_cpython_wrapper(release_gil)
            return
        library = turns.Queueing(self.library, self.fndesc.llvm_cpython_wrapper_name)
        self.context.create_cpython_wrapper(library, self.fndesc, self.env, self.call_helper)

    def storevar(self, value: Any, name: str, argidx: int | None = None) -> None:
        if name in self._unwound:
            pin_reference(self.context, self.builder, self.typeof(name), value)
        super().storevar(value, name, argidx)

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

    def _lower_leaving(self, block: Any) -> None:
        """`return status` becomes `leave(status); return status`, unless `leave` raises."""
        builder, status = self.builder, self._reopen(block)
        with self._if_raised(self._glue("leave", self._record, self._call, builder.sext(status, I64))):
            with builder.if_then(builder.icmp_signed("==", status, callconv.RETCODE_OK)):
                self._drop_result()
            self.call_conv.return_exc(builder)
        builder.ret(status)

    def _drop_result(self) -> None:
        type = self.fndesc.restype
        type = type.type if isinstance(type, types.Optional) else type  # None is returned as a status of its own
        returned = self.builder.load(self.function.args[0])
        self.decref(type, self.context.data_model_manager[type].from_return(self.builder, returned))

    def _symbol(self, name: str) -> Any:
        return cgutils.add_global_variable(self.module, llvm.IntType(8), name)

    def _glue(self, name: str, *args: Any) -> Any:
        signature = llvm.FunctionType(I64, [arg.type for arg in args])
        return self.builder.call(cgutils.get_or_insert_function(self.module, signature, f"polyacc_{name}"), args)

    def _if_raised(self, result: Any) -> Any:
        return cgutils.if_unlikely(self.builder, self.builder.icmp_signed("<", result, I64(0)))

    def _checked(self, name: str, *args: Any) -> Any:
        with self._if_raised(result := self._glue(name, *args)):
            self.call_conv.return_exc(self.builder)
        return result

    def lower_expr(self, type: Any, expr: Any) -> Any:
        if is_region_call(expr):
            return self._lower_region(type, self.metadata["polyacc"].regions[region_number(expr)], expr.args)
        if expr.op in (FITS, KEEP, TRIM):
            name = expr.value.name
            return lower_on_host(self.context, self.builder, expr.op, self.loadvar(name), self.typeof(name), type)
        return super().lower_expr(type, expr)

    def lower_inst(self, statement: Any) -> None:
        if isinstance(statement, Ask):
            return self._lower_ask(statement)
        put, self._put = self._put, None
        super().lower_inst(statement)
        if put:
            start, stop, row = map(self.builder.load, put)
            with cgutils.if_unlikely(self.builder, self.builder.icmp_signed("!=", row, I64(0))):
                self._checked("put", self._record, self._call, start, stop, row)

    def _if_table(self) -> Any:
        table = self.builder.load(self.builder.bitcast(self._call, I64.as_pointer()))
        return cgutils.if_unlikely(self.builder, self.builder.icmp_signed("!=", table, I64(0)))

    def _spans(self, name: str) -> list[tuple[Any, Any]]:
        return list(spans(self.context, self.builder, self.typeof(name), self.loadvar(name)))

    def _lower_ask(self, ask: Ask) -> None:
        uses, lines = ask.uses, I64(ask.uses.lines[0] << 32 | ask.uses.lines[-1])
        if element := ask.element:
            put = tuple(cgutils.alloca_once_value(self.builder, I64(0)) for _ in range(3))
            with self._if_table():
                span = element_span(self, element)
                row = self._checked("ask_element", self._record, self._call, *span, I64(element.use), lines)
                for value, variable in zip((*span, row), put, strict=True):
                    self.builder.store(value, variable)
            self._put = put if element.use == WRITE else None
            return
        if uses.beyond:
            with self._if_table():
                self._checked("ask", self._record, self._call, *map(I64, EVERYTHING), I64(uses.beyond), lines)
        for name, use in sorted(uses.variables.items()) if uses.beyond != WRITE else ():
            self._ask_for(name, use, lines)

    def _ask_for(self, name: str, use: int, lines: Any) -> None:
        with self._if_table():
            for span in self._spans(name):
                self._checked("ask", self._record, self._call, *span, I64(use), lines)

    def _lacks(self, region: Region, frame: Frame) -> Any:
        """Not 0 if the host could not run the region without asking, or what that makes would have to be copied."""
        if not self.metadata["polyacc"].outline.asks:
            return I64(0)
        builder, lacks = self.builder, cgutils.alloca_once_value(self.builder, I64(0))
        with self._if_table():
            if region.outline.yields:
                builder.store(self._glue("follows", self._call), lacks)
            found = (span for value, type in frame.arrays for span in spans(self.context, builder, type, value))
            for buffer, span in zip(region.variants.source.interface.buffers, found, strict=False):
                use = I64(WRITE if buffer.name in region.outline.written else READ)
                builder.store(builder.or_(builder.load(lacks), self._glue("lacks", self._call, *span, use)), lacks)
        return builder.load(lacks)

    def _lower_region(self, type: Any, region: Region, arguments: list[Any]) -> Any:
        """
        if sizes(frame) and (place := where(frame)) and allocate(frame) and run(frame, place): (True, *results)

        If a list had too little room, all that is done again.
        """
        builder, slot, outline = self.builder, self._symbol(region.symbol), region.outline
        inputs = [(self.loadvar(each.name), self.typeof(each.name)) for each in arguments]
        parameters = {k for k, each in enumerate(arguments) if each.name in self.fndesc.args}
        for k in sorted({each.argument for each in outline.members if Part.VALUE in each.path}):
            self._ask_for(arguments[k].name, READ, I64(region.line << 32 | region.line))
        frame = Frame(self.context, builder, outline, inputs, parameters)
        result = cgutils.alloca_once_value(builder, self.context.get_value_type(type)(None))
        outcome = cgutils.alloca_once_value(builder, I64(0))
        lists = [(value, kind) for value, kind in inputs if is_growable(kind)]
        builder.branch(start := builder.append_basic_block("polyacc.region"))
        builder.position_at_end(start)
        with ExitStack() as conditions:

            def provided(value: Any) -> None:
                conditions.enter_context(builder.if_then(cgutils.is_not_null(builder, value)))

            if outline.yields or outline.sources.derived or outline.is_worthwhile is not TRUE:
                provided(builder.call(self._sizer(region), [frame.address]))
            lacks = self._lacks(region, frame)
            provided(builder.or_(choice := self._choice(region, slot, frame), lacks))
            provided(place := self._glue("place", slot, choice, lacks))
            if outline.yields:
                provided(frame.allocate())
            builder.store(status := self._glue("region", slot, self._call, frame.address, place, lacks), outcome)
            provided(builder.icmp_signed(">", status, I64(0)))
            if outline.needs:
                with cgutils.if_unlikely(builder, frame.lacked_room(outline.needs)):
                    frame.release()
                    builder.branch(start)
            frame.store_updates()
            values = frame.results([*type.types[1:], *(column_types(kind) for _, kind in lists)], outline.escapes)
            builder.store(self.context.make_tuple(builder, type, [cgutils.true_bit, *values[: len(type) - 1]]), result)
            for (value, kind), columns in zip(lists, values[len(type) - 1 :], strict=True):
                self._extend(value, kind, columns, outline.source.line)
        frame.release()
        with self._if_raised(builder.load(outcome)):
            self.call_conv.return_exc(builder)
        return builder.load(result)

    def _extend(self, items: Any, type: Any, columns: Any, line: int) -> None:
        """Append to a list what a region has collected for it."""
        kinds = column_types(type)
        if self.metadata["polyacc"].outline.asks:
            with self._if_table():
                for span in spans(self.context, self.builder, kinds, columns):
                    self._checked("ask", self._record, self._call, *span, I64(READ), I64(line << 32 | line))
        extend(self.context, self.builder, items, type, columns)
        self.decref(kinds, columns)

    def _choice(self, region: Region, slot: Any, frame: Frame) -> Any:
        """The place that the cost model or the target gives. It is inlined, so that a small region costs no call."""
        builder = self.builder

        def field(offset: int, type: Any) -> Any:
            return builder.load(builder.bitcast(builder.gep(slot, [I64(offset)]), type.as_pointer()))

        if not (costs := region.outline.costs):
            return field(glue.Slot.place.offset, I64)
        write = partial(chooser, interface=region.outline.source.interface, choice=costs.choice)
        threads = field(glue.Slot.threads.offset, llvm.DoubleType())
        return builder.call(self._generated("choose", region, write, threads.type), [frame.address, threads])

    def _sizer(self, region: Region) -> Any:
        return self._generated("size", region, partial(sizer, outline=region.outline))

    def _generated(self, kind: str, region: Region, write: Callable[[str], str], *parameters: Any) -> Any:
        """A function of a region's frame, whose text `write` gives for its name."""
        name = f"polyacc.{kind}.{region.symbol.removeprefix(glue.STATE)}"
        if name not in self.module.globals:
            module = binding.parse_assembly(write(name))
            module.triple, module.data_layout = self.module.triple, self.module.data_layout
            self.library.add_llvm_module(module)
        return cgutils.get_or_insert_function(self.module, llvm.FunctionType(I64, [_POINTER, *parameters]), name)


class _ParallelHostLowering(_HostLowering, ParforLower):
    def lower_inst(self, statement: Any) -> None:
        with numbas_parfors() if isinstance(statement, Parfor) else nullcontext():
            super().lower_inst(statement)


def _raises(end: Any) -> bool:
    return end.return_value not in (callconv.RETCODE_OK, callconv.RETCODE_NONE)
