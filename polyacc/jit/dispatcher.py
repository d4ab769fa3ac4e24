"""The decorator, and the function that it returns."""

from __future__ import annotations

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numba
from numba.core import registry, serialize, sigutils, typeinfer, types
from numba.core.dispatcher import OmittedArg

from ..binary import Binary
from ..errors import OffloadError
from ..runtime import cuda
from ..runtime.program import Program
from ..scop.printing import format_scop
from .arguments import bind, check_types, mismatch, snapshot
from .compiled import Compiled
from .foresight import first_values, known_inputs
from .host import pipeline_for
from .options import TARGETS, Options
from .report import Outcome, Report, make_report
from .variants import COMPILING, Inputs


@dataclass(frozen=True)
class Stats:
    calls: Mapping[str, int]
    """Calls by where they ran: `cuda`, `emulate`, `cpu`, or `numba` if nothing was offloaded."""
    fallbacks: Mapping[str, int]
    """How often a loop was left to numba, by cause."""


class Function(registry.CPUDispatcher):
    """What `polyacc.jit` returns. It is called like the function itself."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        super().__init__(function, targetoptions={"nopython": True}, pipeline_class=pipeline_for(options))
        self._options = options
        self._declared: list[Any] | None = None

    @property
    def stats(self) -> Stats:
        ledgers = [result.metadata["polyacc.ledger"] for result in list(self.overloads.values())]
        return Stats(
            sum((each.calls() for each in ledgers), Counter()), sum((each.fallbacks() for each in ledgers), Counter())
        )

    def explain(self, *args: Any, **kwargs: Any) -> Report:
        """What a call with these arguments would do with each loop, and why. The function is not run."""
        compiled, arguments = self._compiled_for(args, kwargs)
        outcomes = list(self._outcomes(compiled, arguments, self._options.target))
        return make_report(self.py_func, outcomes, compiled.rejections)

    def inspect_scop(self, *args: Any, **kwargs: Any) -> str:
        """The polyhedral model of each region: domains, accesses and assumptions."""
        compiled, _ = self._compiled_for(args, kwargs)
        with COMPILING.held:
            regions = [f"# the region at line {r.line}\n{format_scop(r.variants.scop)}" for r in compiled.regions]
        return "\n\n".join([*regions, *(f"# line {each.line}: {each.reason}" for each in compiled.rejections)])

    def inspect_schedule(self, *args: Any, **kwargs: Any) -> str:
        """The schedule of each region, and the loops that it was mapped to."""
        return self._inspect(args, kwargs, self._options.target, "#", lambda binary: binary.listing)

    def inspect_llvm(self, *args: Any, **kwargs: Any) -> str:
        """The kernels as LLVM IR, before optimisation."""
        return self._inspect(args, kwargs, self._options.target, ";", lambda binary: binary.llvm)

    def inspect_ptx(self, *args: Any, **kwargs: Any) -> str:
        """The kernels as PTX, for this machine's GPU or else for sm_90."""
        return self._inspect(args, kwargs, "cuda", "//", lambda binary: binary.ptx)

    def _inspect(self, args: Any, kwargs: Any, kind: str, comment: str, text: Callable[[Binary], str]) -> str:
        compiled, arguments = self._compiled_for(args, kwargs)
        results = [
            outcome.result for outcome in self._outcomes(compiled, arguments, "cuda" if kind == "auto" else kind)
        ]
        return "\n".join(
            text(each) if isinstance(each, Binary) else f"{comment} line {each.line} is not offloaded: {each.reason}"
            for each in (*results, *compiled.rejections)
        )

    def _compiled_for(self, args: Any, kwargs: Any) -> tuple[Compiled, list[Any]]:
        values, omitted = bind(self.py_func, args, kwargs)
        check_types(self.py_func, {name: value for name, value in values.items() if name not in omitted})
        kinds = tuple(
            types.Omitted(value) if name in omitted else self.typeof_pyval(value) for name, value in values.items()
        )
        if self._declared is not None:
            chosen = self.typingctx.resolve_overload(self.py_func, self.nopython_signatures, kinds, {})
            if not chosen:
                raise mismatch(self, kinds)
            kinds = tuple(chosen.args)
        elif kinds not in self.overloads:
            self.compile(kinds)
        return self.overloads[kinds].metadata["polyacc"], list(values.values())

    def _compile_for_args(self, *args: Any) -> Any:
        """numba calls this when no signature fits, with one value for each parameter."""
        values = zip(inspect.signature(self.py_func).parameters, args, strict=False)
        check_types(self.py_func, {name: value for name, value in values if not isinstance(value, OmittedArg)})
        return super()._compile_for_args(*args)

    def _explain_matching_error(self, *args: Any) -> None:
        """numba calls this in place of `_compile_for_args` if the signatures were declared."""
        raise mismatch(
            self, [types.Omitted(a.value) if isinstance(a, OmittedArg) else self.typeof_pyval(a) for a in args]
        )

    def _outcomes(self, compiled: Compiled, arguments: list[Any], kind: str) -> Iterator[Outcome]:
        values = first_values(compiled.code, arguments)
        for region in compiled.regions:
            known = known_inputs(region.found, values)
            inputs = Inputs(known.copy)
            resident = bool(region.scope)
            target = compiled.target(region.automatic_kind(inputs, resident) if kind == "auto" else kind)
            result = region.variants.choose(target, inputs)
            yield Outcome(region.line, result.binary if isinstance(result, Program) else result, known, resident)

    def __reduce__(self) -> Any:
        """By name if another process can import it, and else by value."""
        if getattr(sys.modules.get(self.__module__), self.__qualname__, None) is self and self.__module__ != "__main__":
            return self.__qualname__
        return _rebuild, (self._uuid, serialize.dumps((self.py_func, self._declared)), asdict(self._options))


class _StrictFunction(Function):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Whether a call offloads anything may show only at its end, so what it could change before is saved."""
        compiled, arguments = self._compiled_for(args, kwargs)
        restorers = [] if compiled.decides_early else list(snapshot(tuple(arguments)))
        try:
            return super().__call__(*args, **kwargs)
        except OffloadError:
            for restore in restorers:
                restore()
            raise


def _rebuild(identity: str, pickled: bytes, options: dict[str, Any]) -> Any:
    """A worker that is sent the same function with every task compiles it only once."""
    if (known := Function._memo.get(identity)) is not None:
        return known
    function, signatures = serialize.loads(pickled)
    rebuilt = jit(signatures, **options)(function)
    rebuilt._set_uuid(identity)
    return rebuilt


def _signatures(given: object) -> list[Any] | None:
    if given is None:
        return None
    signatures = given if isinstance(given, list) else [given]
    for signature in signatures:
        if isinstance(signature, str) and signature in TARGETS:
            raise TypeError(f'polyacc.jit takes signatures here. Did you mean target="{signature}"?')
        try:
            sigutils.normalize_signature(signature)
        except Exception as error:
            raise TypeError(
                f"polyacc.jit takes a function or numba signatures, and {signature!r} is neither ({error})"
            ) from None
    return signatures


def jit(
    function_or_signatures: Any = None,
    /,
    *,
    target: str | None = None,
    exact: bool = False,
    strict: bool = False,
    math: str | None = None,
    config: Mapping[str, Any] | None = None,
    **unknown: object,
) -> Any:
    """Compile a function as `numba.njit` does, and run its loop nests in parallel.

    Use it bare, or call it with options and optionally with one numba signature or a list of them.

    target  "cuda" offloads all that can be, at any size. "emulate" runs the same kernels on the CPU.
            "cpu" uses the CPU's cores and vectors. "auto" uses the GPU if there is one and the work is
            large, and else the CPU. The default is `POLYACC_TARGET`, or "auto".
    exact   Never reorder or fuse floating-point operations, so that the results have numba's bits.
    strict  Raise `OffloadError` from a call that offloads nothing.
    math    "tf32", "f16" or "bf16" lets tensor cores do float32 matrix products at that precision.
    config  Overrule the compiler's choices: {"stages": 2, "graphs": False, "f_kernel_0": {"cta_m": 128}}.
    """
    options = Options.checked(target, exact, strict, math, config, unknown)
    bare = callable(function_or_signatures) and not sigutils.is_signature(function_or_signatures)
    signatures = None if bare else _signatures(function_or_signatures)

    def decorate(function: Any) -> Any:
        if not inspect.isfunction(function):
            hint = " Pass its `py_func`." if hasattr(function, "py_func") else ""
            raise TypeError(f"polyacc.jit takes a plain Python function, not {function!r}.{hint}")
        options.check_kernels(function.__name__)
        if numba.config.DISABLE_JIT:
            return function
        decorated = (_StrictFunction if options.strict else Function)(function, options)
        if signatures is not None:
            with typeinfer.register_dispatcher(decorated):
                for signature in signatures:
                    decorated.compile(signature)
            decorated.disable_compile()
            decorated._declared = signatures
        return decorated

    return decorate(function_or_signatures) if bare else decorate


def device_name() -> str | None:
    """The name of the GPU that polyacc would use, or None if there is no usable one."""
    device = cuda.usable_device()
    return device.name if device else None
