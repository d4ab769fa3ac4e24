"""numba's pipeline for a decorated function: one more pass, and the lowering of what that pass adds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from llvmlite import ir as llvm
from numba.core import callconv, cgutils, compiler, compiler_machinery, ir_utils, lowering, typed_passes, types

from ..runtime import cuda
from ..scop.rejection import Rejection
from . import glue
from .compiled import Compiled, Region
from .execution import Executor
from .finder import Finder
from .ledger import Ledger
from .lowering.markers import I64
from .lowering.region import fields
from .lowering.scalars import Code, is_plain
from .options import Options
from .pieces import Piece, Structure, merge_blocks, split_statements
from .residency import find_scopes, is_harmless
from .rewrite import Rewriter
from .variants import COMPILING, WORKER

_LONGEST_BLOCK = 64
"""Statements of numba IR. LLVM's `sroa` takes time that grows with the square of a block's length."""
_POINTER = llvm.IntType(8).as_pointer()


def pipeline_for(options: Options) -> type:
    warned: dict[str, object] = {}

    class Pipeline(compiler.CompilerBase):
        def define_pipelines(self) -> list[Any]:
            with COMPILING.held:
                WORKER.start_early()
            self.state.polyacc = (options, warned)
            manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
            manager.add_pass_after(_ExtractRegions, typed_passes.NopythonRewrites)
            manager.passes = [
                (_LowerHost if each is typed_passes.NativeLowering else each, text) for each, text in manager.passes
            ]
            manager.finalize()
            return [manager]

    return Pipeline


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _ExtractRegions(compiler_machinery.FunctionPass):
    """Only extracts. A region is scheduled and compiled when a call first reaches it."""

    _name = "polyacc_extract_regions"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        (options, warned), function = state.polyacc, state.func_ir
        blocks = {label: block.copy() for label, block in function.blocks.items()}
        code = Code(blocks, state.typemap, state.calltypes, state.targetctx)
        compiled = Compiled(state.func_id.func.__name__, function.loc.filename, function.loc.line, options, code)
        if function.is_generator:
            compiled.rejections.append(Rejection(compiled.line, "the function is a generator"))
        else:
            _extract_regions(compiled, function)
        ledger = Ledger(compiled, warned)
        Executor(compiled, ledger).install()
        state.metadata.update({"polyacc": compiled, "polyacc.ledger": ledger})
        return bool(compiled.regions)


def _extract_regions(compiled: Compiled, function: Any) -> None:
    """Give `compiled` its regions, and make `function` call them."""
    options = compiled.options
    code = replace(compiled.code, blocks=split_statements(function.blocks, compiled.code.typemap))
    on_device = options.target in ("cuda", "emulate") or (options.target == "auto" and cuda.usable_device() is not None)
    with COMPILING.held:
        finder = Finder(compiled.name, code, options.exact, on_device)
        finder.run()
    scopes = list(find_scopes(code, finder.structure, finder.regions)) if on_device else []
    resident = {found.piece for scope in scopes for found in scope.regions}
    regions = [found for found in finder.regions if found.has_loops or found.piece in resident]
    compiled.adopt(regions, finder.rejections, scopes)
    if not regions:
        return
    compiled.decides_early = (
        len(regions) == 1 and not finder.rejections and _comes_first(regions[0].piece, code, finder.structure)
    )
    rewriter = Rewriter(code, finder.structure, scopes)
    for region in compiled.regions:
        rewriter.guard(region)
    for scope in scopes:
        rewriter.defer(scope)
    function.blocks = merge_blocks(code.blocks, _LONGEST_BLOCK)
    function._reset_analysis_variables()
    function._definitions = ir_utils.build_definitions(function.blocks)


def _comes_first(piece: Piece, code: Code, structure: Structure) -> bool:
    """Whether a piece runs at most once, and before anything else that could change an argument."""
    before = structure.flow.reaching([piece.entry]) - piece.blocks
    repeats = any(piece.exit in loop for loop in structure.flow.loops.values())
    return not repeats and all(is_harmless(code, code.blocks[label]) for label in before)


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _LowerHost(typed_passes.BaseNativeLowering):
    _name = "polyacc_lower_host"

    @property
    def lowering_class(self) -> type:
        return _HostLowering


class _HostLowering(lowering.Lower):
    def lower_function_body(self) -> Any:
        if self.generator_info:
            return super().lower_function_body()
        builder = self.builder
        self._record = self._symbol(self.metadata["polyacc"].record)
        self._call = builder.bitcast(cgutils.alloca_once(builder, I64, len(glue.Call._fields_)), _POINTER)
        self._unwind = builder.append_basic_block("polyacc.unwind")
        self._checked("enter", self._record, self._call)
        tail = super().lower_function_body()
        self._lower_unwinding()
        for block in [block for block in self.function.blocks if isinstance(block.terminator, llvm.Ret)]:
            self._lower_leaving(block)
        return tail

    def _lower_unwinding(self) -> None:
        """When a callback raises, let go of the variables, or else the user's arrays would never be freed."""
        self.builder.position_at_end(self._unwind)
        for name, address in self.varmap.items():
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

    def _symbol(self, memory: Any) -> Any:
        return cgutils.add_global_variable(self.module, llvm.IntType(8), glue.publish(memory))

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
        if expr.op in ("polyacc.defer", "polyacc.commit"):
            return self.builder.icmp_signed(
                "!=", self._checked(expr.op.split(".")[1], self._record, self._call), I64(0)
            )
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
        outcome = self._checked("region", self._symbol(region.slot), self._call, builder.bitcast(frame, _POINTER))
        result = self.context.get_value_type(type)(None)
        flags = [builder.icmp_signed("==", outcome, I64(wanted)) for wanted in (glue.RAN, glue.REPLAY)]
        for position, (path, field) in enumerate(fields(result.type), interface.trap_word + 1 - len(flags)):
            value = flags[path[0]] if path[0] < len(flags) else builder.load(word(position, field))
            result = builder.insert_value(result, value if value.type == field else builder.trunc(value, field), path)
        return result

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
