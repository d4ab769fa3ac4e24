"""numba's pipeline for a decorated function: one more pass, and the lowering of what that pass adds."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

from llvmlite import binding
from llvmlite import ir as llvm
from numba.core import callconv, cgutils, codegen, compiler, compiler_machinery, errors, lowering, typed_passes, types
from numba.parfors.parfor_lowering import ParforLower

from .. import timing
from . import glue, turns
from .activation import activate
from .cache.folder import Folder
from .chooser import chooser
from .compiled import Family, Region
from .extraction import extract_regions
from .lowering.markers import I64
from .lowering.region import fields
from .lowering.scalars import Code, is_plain
from .parfors import NUMBAS_PASSES, MakeParfors, NoParfors
from .timeline import holding
from .variants import COMPILING, WORKER

_POINTER = llvm.IntType(8).as_pointer()


class Pipeline(compiler.CompilerBase):
    family: Family

    @classmethod
    def of(cls, family: Family) -> type[Pipeline]:
        """A class, because numba compiles what remains around a `with` block by another instance of the same."""
        return type(cls.__name__, (cls,), {"family": family})

    def __init__(self, *args: Any) -> None:
        with timing.stage("worker's start"), holding(COMPILING.held):
            WORKER.start_early()
        with timing.stage("numba's start"):
            super().__init__(*args)
        self.state.polyacc = self.family
        self._arguments = args

    def compile_extra(self, function: Any) -> Any:
        try:
            with timing.stage("numba's front end"):  # `_ExtractRegions` ends it, and begins the stages that follow
                return super().compile_extra(function)
        except NoParfors:
            return self._without_parfors().compile_extra(function)
        except Exception as error:
            compiled = self.state.metadata.get("polyacc")
            if not (self.state.flags.auto_parallel.enabled and compiled and compiled.regions):
                raise
            cause = f"{type(error).__name__}: {error}"
        result = self._without_parfors().compile_extra(function)
        message = f"`{compiled.name}`: the loops that are not offloaded run on one thread, as parallel=True failed"
        warnings.warn_explicit(f"{message} with {cause}", errors.NumbaWarning, compiled.filename, compiled.line)
        return result

    def _without_parfors(self) -> Pipeline:
        *others, flags, variables = self._arguments
        flags = flags.copy()
        flags.auto_parallel = False
        return type(self)(*others, flags, variables)

    def define_pipelines(self) -> list[Any]:
        manager = compiler_machinery.PassManager("nopython")
        for each, text in compiler.DefaultPassBuilder.define_nopython_pipeline(self.state).passes:
            if each not in NUMBAS_PASSES:
                manager.add_pass(_LowerHost if issubclass(each, typed_passes.BaseNativeLowering) else each, text)
        manager.add_pass_after(_ExtractRegions, typed_passes.NopythonRewrites)
        if self.state.flags.auto_parallel.enabled:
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
        timing.switch("extraction")
        blocks = {label: block.copy() for label, block in state.func_ir.blocks.items()}
        code = Code(blocks, state.typemap, state.calltypes, state.targetctx)
        compiled = state.metadata["polyacc"] = extract_regions(state.polyacc, state.func_ir, code)
        compiled.code = code
        activate(compiled)
        timing.switch("numba's back end")
        with timing.stage("glue"):
            glue.load(Folder.configured() if compiled.options.cache else None)
        return bool(compiled.regions or compiled.outline.touches)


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
        with timing.stage("native_lowering"):
            return super().run_pass(state)

    @property
    def lowering_class(self) -> Any:
        return _lowering


def _lowering(context: Any, *args: Any, **kwargs: Any) -> _HostLowering:
    return (_ParallelHostLowering if context.auto_parallel.enabled else _HostLowering)(context, *args, **kwargs)


class _HostLowering(lowering.Lower):
    def lower_function_body(self) -> Any:
        if self.generator_info:
            return super().lower_function_body()
        builder = self.builder
        self._record = self._symbol(self.metadata["polyacc"].symbol)
        self._call = builder.bitcast(cgutils.alloca_once(builder, I64, len(glue.Call._fields_)), _POINTER)
        self._unwind = builder.append_basic_block("polyacc.unwind")
        self._checked("enter", self._record, self._call)
        tail = super().lower_function_body()
        self._lower_unwinding()
        for block in [block for block in self.function.blocks if isinstance(block.terminator, llvm.Ret)]:
            self._lower_leaving(block)
        return tail

    def create_cpython_wrapper(self, release_gil: bool = False) -> None:
        if release_gil or self.generator_info:
            super().create_cpython_wrapper(release_gil)
            return
        library = turns.Queueing(self.library, self.fndesc.llvm_cpython_wrapper_name)
        self.context.create_cpython_wrapper(library, self.fndesc, self.env, self.call_helper)

    def _lower_unwinding(self) -> None:
        """When a callback raises, let go of the variables, or else the user's arrays would never be freed."""
        self.builder.position_at_end(self._unwind)
        for name, address in self.varmap.items():
            if name in self.fndesc.typemap:  # a parfor leaves some of its own behind
                self.decref(self.typeof(name), self.builder.load(address))
        self.call_conv.return_exc(self.builder)

    def _lower_leaving(self, block: Any) -> None:
        """`return status` becomes `leave(status); return status`, unless `leave` raises."""
        builder, status = self.builder, block.instructions.pop().return_value
        block.terminator = None
        builder.position_at_end(block)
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
            self.builder.branch(self._unwind)
        return result

    def lower_expr(self, type: Any, expr: Any) -> Any:
        if expr.op == "polyacc.region":
            return self._lower_region(type, expr.region.region, expr.args)
        if expr.op in ("polyacc.defer", "polyacc.commit", "polyacc.touch"):
            details = [I64(expr.number)] if expr.op == "polyacc.touch" else []
            result = self._checked(expr.op.split(".")[1], self._record, self._call, *details)
            return self.builder.icmp_signed("!=", result, I64(0))
        return super().lower_expr(type, expr)

    def _lower_region(self, type: Any, region: Region, arguments: list[Any]) -> Any:
        builder, interface = self.builder, region.variants.source.interface
        frame = cgutils.alloca_once(builder, I64, interface.words)

        def word(position: int, type: Any) -> Any:
            narrow = llvm.IntType(8) if type == llvm.IntType(1) else type
            return builder.bitcast(builder.gep(frame, [I64(position)]), narrow.as_pointer())

        parts = [
            part
            for variable in arguments
            for part in self._parts(self.loadvar(variable.name), self.typeof(variable.name))
        ]
        for position, (_, value) in enumerate(sorted(parts, key=lambda part: part[0])):
            builder.store(
                builder.zext(value, llvm.IntType(8)) if value.type == llvm.IntType(1) else value,
                word(position, value.type),
            )
        slot, words = self._symbol(region.symbol), builder.bitcast(frame, _POINTER)
        outcome = self._checked("region", slot, self._call, words, self._chooser(region))
        result = self.context.get_value_type(type)(None)
        flags = [builder.icmp_signed("==", outcome, I64(wanted)) for wanted in (glue.RAN, glue.REPLAY)]
        for position, (path, field) in enumerate(fields(result.type), interface.trap_word + 1 - len(flags)):
            value = flags[path[0]] if path[0] < len(flags) else builder.load(word(position, field))
            result = builder.insert_value(result, value if value.type == field else builder.trunc(value, field), path)
        return result

    def _chooser(self, region: Region) -> Any:
        if not (costs := region.outline.costs):
            return _POINTER(None)
        name = "polyacc.choose." + region.symbol.removeprefix(glue.STATE)
        if name not in self.module.globals:
            module = binding.parse_assembly(chooser(name, region.outline.source.interface, costs.choice))
            module.triple, module.data_layout = self.module.triple, self.module.data_layout
            self.library.add_llvm_module(module)
        signature = llvm.FunctionType(I64, [_POINTER, I64, llvm.DoubleType()])
        return self.builder.bitcast(cgutils.get_or_insert_function(self.module, signature, name), _POINTER)

    def _parts(self, value: Any, type: Any) -> Iterator[tuple[bool, Any]]:
        """The words of the frame that hold a value, each with whether it describes an array."""
        builder = self.builder
        if is_plain(type):
            yield from (
                (False, builder.extract_value(value, path) if path else value) for path, _ in fields(value.type)
            )
        elif isinstance(type, types.BaseTuple):
            for k, item in enumerate(type):
                yield from self._parts(builder.extract_value(value, k), item)
        else:
            array = self.context.make_array(type)(self.context, builder, value)
            addresses = [builder.ptrtoint(pointer, I64) for pointer in (array.data, array.meminfo)]
            layout = [
                item for each in (array.shape, array.strides) for item in cgutils.unpack_tuple(builder, each, type.ndim)
            ]
            yield from ((True, item) for item in addresses + layout)


class _ParallelHostLowering(_HostLowering, ParforLower):
    pass
