"""The two passes in numba's pipeline, and the type inference that the second one runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from numba.core import (
    compiler,
    compiler_machinery,
    errors,
    registry,
    typed_passes,
    typeinfer,
    types,
    typing,
    untyped_passes,
    utils,
)
from numba.core.dispatcher import OmittedArg

from ...narrow_types import Narrow, declared, is_narrow, narrow_type_of
from .conversions import Constants, Conversions
from .uses import Use, check_container, function_of, is_narrow_array, jitable_template, narrow_in, use_of, widened

TWINS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
"""For a helper of numba's, the same function with these passes."""
_CHECKED: WeakSet[Any] = WeakSet()
"""The identities of the functions that go through them."""


def with_narrow_floats(manager: Any) -> Any:
    """Changes one of numba's pass managers, which has yet to be finalised."""
    manager.add_pass_after(_Constants, untyped_passes.InlineInlinables)
    inference = typed_passes.NopythonTypeInference
    manager.passes = [(_Inference if each is inference else each, text) for each, text in manager.passes]
    return manager


class Compiler(compiler.CompilerBase):
    """numba's own, but for these passes."""

    def define_pipelines(self) -> list[Any]:
        manager = with_narrow_floats(compiler.DefaultPassBuilder.define_nopython_pipeline(self.state))
        manager.finalize()
        return [manager]


class Dispatcher(registry.CPUDispatcher):
    """numba's own, but for these passes and for the types of its arguments."""

    def typeof_pyval(self, value: object) -> Any:
        try:
            kind = narrow_type_of(value)
        except ValueError:  # another item of a tuple has no type
            kind = None
        if kind is None:
            return super().typeof_pyval(value)
        self._types_active_call.add(kind)  # the caller keeps only its number
        return kind

    def compile(self, signature: Any) -> Any:
        return super().compile(declared(signature))

    def get_call_template(self, args: Any, kws: Any) -> Any:
        """A caller without these passes would hand a narrow result to all of NumPy, and `np.sort` would miss a NaN."""
        template, _, args, kws = found = super().get_call_template(args, kws)
        if any(narrow_in(each.return_type) for each in template.cases) and len(stack := self.typingctx.callstack):
            chosen, caller = self.typingctx.resolve_overload(self.py_func, template.cases, args, kws), stack[0].func_id
            is_checked = caller in _CHECKED or caller.func_name.startswith("__numba_parfor_gufunc")
            if not is_checked and chosen and (element := narrow_in(chosen.return_type)):
                raise errors.TypingError(
                    f"`{self.__name__}` returns {element}, which numba's `{caller.func_name}` cannot take. "
                    "Decorate that with `polyacc.jit`, or convert the result with `astype(np.float32)`."
                )
        return found

    def _compile_for_args(self, *args: Any) -> Any:
        """numba would blame any typing error on the arguments that `numba.typeof` refuses."""
        values = [each.value if isinstance(each, OmittedArg) else each for each in args]
        if not any(map(is_narrow, values)):
            return super()._compile_for_args(*args)
        kinds = (types.Omitted(a.value) if isinstance(a, OmittedArg) else self.typeof_pyval(a) for a in args)
        try:
            return self.compile(tuple(kinds))
        except errors.ForceLiteralArg:
            return super()._compile_for_args(*args)
        except errors.TypingError as error:
            raise error.with_traceback(None) from None


def njit(function: Any, locals: Any = (), **options: Any) -> Dispatcher:
    """As `numba.njit` with keywords."""
    return Dispatcher(function, dict(locals), {"boundscheck": None, **options, "nopython": True}, Compiler)


def _twin_of(callee: Any) -> Any:
    """A decorated function is its own, and so is a helper whose signatures are fixed."""
    if template := jitable_template(callee):
        helper, function, options = callee.typing_key, callee.typing_key, template._jit_options
    else:
        helper, function = callee.dispatcher, callee.dispatcher.py_func
        options = {**helper.targetoptions, "locals": helper.locals}
        if helper._compiler.pipeline_class is not compiler.Compiler or not helper._can_compile:
            return helper
    if helper not in TWINS:
        TWINS[helper] = njit(function, **options)
    return TWINS[helper]


class _Inferer(typeinfer.TypeInferer):
    """Gives each variable the type that it will have once the conversions are written out."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.read: set[str] = set()

    def copy(self, skip_recursion: bool = False) -> Any:
        clone = super().copy(skip_recursion)
        clone.__class__, clone.read = _Inferer, set()
        return clone

    def add_type(self, var: str, tp: Any, loc: Any, unless_locked: bool = False) -> None:
        if isinstance(tp, Narrow):
            self.read.add(var)
        super().add_type(var, types.float32 if isinstance(tp, Narrow) else tp, loc, unless_locked)

    def resolve_call(self, fnty: Any, pos_args: Any, kw_args: Any) -> Any:
        return _resolved(self.context, super().resolve_call, fnty, pos_args, kw_args)


class _PartialContext:
    """Stands for the typing context while numba types a function in part, for `isinstance` and `literal_unroll`."""

    def __init__(self, context: Any) -> None:
        self.numbas = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self.numbas, name)

    def resolve_function_type(self, callee: Any, args: Any, keywords: Any) -> Any:
        signature = _resolved(self.numbas, self.numbas.resolve_function_type, callee, args, keywords)
        is_read = signature and isinstance(signature.return_type, Narrow)
        return signature.replace(return_type=types.float32) if is_read else signature


def _resolved(context: Any, resolve: Callable[..., Any], callee: Any, args: Any, keywords: Any) -> Any:
    """The signature of a call, with the result that it will have once the conversions are written out."""
    if (use := use_of(callee, args, keywords)) is Use.AS_IT_IS:
        return resolve(callee, args, keywords)
    if use is Use.HELPER:
        kind = types.Dispatcher(twin := _twin_of(callee))
        return resolve(types.RecursiveCall(kind) if twin.is_compiling else kind, args, keywords)
    if use is Use.INTO:  # the second typing checks the operation itself
        is_update = function_of(callee) in utils.INPLACE_BINOPS_TO_OPERATORS.values()
        return typing.signature(args[0 if is_update else -1], *args)
    args, keywords = tuple(map(widened, args)), {name: widened(each) for name, each in keywords.items()}
    if not isinstance(callee, types.BoundFunction) or not is_narrow_array(callee.this):
        return resolve(callee, args, keywords)
    signature = resolve(context.resolve_getattr(widened(callee.this), function_of(callee)), args, keywords)
    return signature and signature.replace(recvr=callee.this)


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class _Constants(compiler_machinery.FunctionPass):
    _name = "polyacc_narrow_constants"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        _CHECKED.add(state.func_id)
        Constants(state.func_ir, state.args).run()
        state.typingctx = _PartialContext(state.typingctx)
        return True


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _Inference(typed_passes.BaseTypeInference):
    """A function without narrow floats is typed only once."""

    _name = "nopython_type_inference_with_narrow_floats"

    def run_pass(self, state: Any) -> bool:
        state.typingctx = state.typingctx.numbas
        inferer = _Inferer(state.typingctx, state.func_ir, errors.WarningsFixer(errors.NumbaWarning))
        calling = state.typingctx.callstack.register(state.targetctx.target, inferer, state.func_id, state.args)
        with calling, inferer.warnings:
            for position, (name, type) in enumerate(zip(state.func_ir.arg_names, state.args, strict=True)):
                inferer.seed_argument(name, position, type)
            if state.return_type is not None:
                inferer.seed_return(state.return_type)
            for name, type in state.locals.items():
                inferer.seed_type(name, type)
            inferer.build_constraint()
            state.typing_errors = inferer.propagate()
            state.typemap, result, state.calltypes = inferer.unify()
        if narrow := list(filter(narrow_in, set(state.typemap.values()))):
            for type in narrow:
                check_container(type)
            Conversions(state, inferer.read, _twin_of).run()
        elif state.targetctx.enable_nrt and not isinstance(result, types.Function | types.Phantom):
            state.return_type = result
            return True
        return bool(super().run_pass(state))  # it also refuses the results that cannot be returned
