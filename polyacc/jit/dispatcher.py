"""The decorator, and the function that it returns."""

from __future__ import annotations

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numba
import numpy as np
from numba.core import registry, serialize, sigutils, typeinfer, types

from ..binary import Binary
from ..errors import OffloadError
from ..runtime import cuda
from ..runtime.program import Program
from ..scop.printing import format_scop
from .compiled import Compiled
from .foresight import first_values, known_inputs
from .host import pipeline_for
from .options import Options
from .report import Outcome, Report, make_report
from .variants import Inputs


@dataclass(frozen=True)
class Stats:
    calls: Mapping[str, int]
    """Calls by where they ran: `cuda`, `emulate`, `cpu`, or `numba` if nothing was offloaded."""
    fallbacks: Mapping[str, int]
    """How often a loop was left to numba, by cause."""


class Function(registry.CPUDispatcher):
    """What `polyacc.jit` returns. It is called like the function itself."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        super().__init__(function, targetoptions={"nopython": True}, pipeline_class=pipeline_for(options, set()))
        self._options = options
        self._declared: list[Any] | None = None

    @property
    def stats(self) -> Stats:
        compiled = [result.metadata["polyacc"] for result in list(self.overloads.values())]
        return Stats(
            sum((each.calls() for each in compiled), Counter()), sum((each.fallbacks() for each in compiled), Counter())
        )

    def explain(self, *args: Any, **kwargs: Any) -> Report:
        """What a call with these arguments would do with each loop, and why. The function is not run."""
        compiled, arguments = self._compiled_for(args, kwargs)
        outcomes = list(self._outcomes(compiled, arguments, self._options.target))
        kinds = [outcome.result.target.kind for outcome in outcomes if isinstance(outcome.result, Binary)]
        code = self.py_func.__code__
        last = max((line for *_, line in code.co_lines() if line), default=code.co_firstlineno)
        lines = range(code.co_firstlineno, last + 1)
        return make_report(
            compiled.name, code.co_filename, lines, max(kinds, default="cpu"), outcomes, compiled.rejections
        )

    def inspect_scop(self, *args: Any, **kwargs: Any) -> str:
        """The polyhedral model of each region: domains, accesses and assumptions."""
        compiled, _ = self._compiled_for(args, kwargs)
        regions = (
            f"# the region at line {r.variants.source.line}\n{format_scop(r.variants.scop)}" for r in compiled.regions
        )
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
        signature = inspect.signature(self.py_func)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.py_func.__name__}(): {error}") from None
        given = set(bound.arguments)
        bound.apply_defaults()
        kinds = tuple(
            types.Omitted(value)
            if name not in given and signature.parameters[name].default is value
            else self.typeof_pyval(value)
            for name, value in bound.arguments.items()
        )
        if self._declared is None:
            self.compile(kinds)
        elif chosen := self.typingctx.resolve_overload(self.py_func, self.nopython_signatures, kinds, {}):
            kinds = tuple(chosen.args)
        else:
            raise TypeError(f"{self.py_func.__name__}() has no signature for ({', '.join(map(str, kinds))})")
        return self.overloads[kinds].metadata["polyacc"], list(bound.arguments.values())

    def _outcomes(self, compiled: Compiled, arguments: list[Any], kind: str) -> Iterator[Outcome]:
        values = first_values(compiled.code, arguments)
        for region in compiled.regions:
            known = known_inputs(region.found, values)
            inputs = Inputs(known.copy)
            result = region.variants.choose(
                compiled.target(compiled.choose_kind(region, inputs) if kind == "auto" else kind), inputs
            )
            yield Outcome(
                region.variants.source.line,
                result.binary if isinstance(result, Program) else result,
                known,
                region.resident,
            )

    def __reduce__(self) -> Any:
        if getattr(sys.modules.get(self.__module__), self.__qualname__, None) is self and self.__module__ != "__main__":
            return self.__qualname__
        return _rebuild, (serialize.dumps((self.py_func, self._declared)), asdict(self._options))


class _StrictFunction(Function):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Whether a call offloads anything may show only at its end, so what it could change before is saved."""
        compiled, arguments = self._compiled_for(args, kwargs)
        exposed = compiled.regions and compiled.changes_arrays_itself
        saved = [(array, array.copy()) for array in _writable_arrays(arguments)] if exposed else []
        try:
            return super().__call__(*args, **kwargs)
        except OffloadError:
            for array, contents in saved:
                array[...] = contents
            raise


def _writable_arrays(value: object) -> Iterator[Any]:
    if isinstance(value, np.ndarray) and value.flags.writeable:
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _writable_arrays(item)


def _rebuild(pickled: bytes, options: dict[str, Any]) -> Any:
    function, signatures = serialize.loads(pickled)
    return jit(signatures, **options)(function)


def _signatures(given: object) -> list[Any] | None:
    if given is None:
        return None
    signatures = given if isinstance(given, list) else [given]
    for signature in signatures:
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
    **unknown: object,
) -> Any:
    """Compile a function as `numba.njit` does, and run its loop nests in parallel.

    Use it bare, or call it with options and optionally with one numba signature or a list of them.

    target  "cuda" offloads all that can be, at any size. "emulate" runs the same kernels on the CPU.
            "cpu" uses the CPU's cores and vectors. "auto" uses the GPU if there is one and the work is
            large, and else the CPU. The default is `POLYACC_TARGET`, or "auto".
    exact   Never reorder or fuse floating-point operations, so that the results have numba's bits.
    strict  Raise `OffloadError` from a call that offloads nothing.
    """
    options = Options.checked(target, exact, strict, unknown)
    bare = callable(function_or_signatures) and not sigutils.is_signature(function_or_signatures)
    signatures = None if bare else _signatures(function_or_signatures)

    def decorate(function: Any) -> Any:
        if not inspect.isfunction(function):
            hint = " Pass its `py_func`." if hasattr(function, "py_func") else ""
            raise TypeError(f"polyacc.jit takes a plain Python function, not {function!r}.{hint}")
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
