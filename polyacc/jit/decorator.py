"""The decorator."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Set
from typing import Any, Literal, TypedDict, Unpack, overload

import numba
from numba.core import sigutils

from ..runtime import cuda
from .dispatcher import make_function
from .jitted import Decorator, Jitted, P, R
from .narrow_types import declared
from .options import TARGETS, Options


class _Keywords(TypedDict, total=False):
    """What a type checker lets through. `Options.checked` decides at run time."""

    target: str | None
    exact: bool
    strict: bool
    math: str | None
    config: Mapping[str, Any] | None
    cache: bool
    lineinfo: bool
    device: Any
    stream: Any
    boundscheck: bool | None
    debug: bool
    error_model: str
    fastmath: bool | Set[str] | Mapping[str, bool]
    forceinline: bool
    forceobj: Literal[False]
    inline: str | Callable[..., bool]
    locals: Mapping[str, Any]
    looplift: bool
    no_cfunc_wrapper: bool
    no_cpython_wrapper: bool
    nogil: bool
    nopython: bool
    parallel: bool | Mapping[str, bool]


@overload
def jit(  # type: ignore[overload-overlap]
    signature_or_function: Callable[P, R], **options: Unpack[_Keywords]
) -> Jitted[P, R]: ...
@overload
def jit(signature_or_function: object = None, **options: Unpack[_Keywords]) -> Decorator: ...
def jit(signature_or_function: Any = None, **keywords: Any) -> Any:
    """Compile a function as `numba.njit` does, and run its loop nests in parallel.

    Use it bare, or call it with options and optionally with one numba signature or a list of them.

    target  "cuda" offloads all that can be, at any size. "emulate" runs the same kernels on the CPU.
            "cpu" uses the CPU's cores and vectors. "auto" uses the GPU if there is one and the work is
            large, and else the CPU. The default is `POLYACC_TARGET`, or "auto".
    exact   Never reorder or fuse floating-point operations, so that the results have numba's bits.
    strict  Raise `OffloadError` from a call that offloads nothing.
    math    "tf32", "f16" or "bf16" lets tensor cores do float32 matrix products at that precision.
    config  Overrule the compiler's choices: {"stages": 2, "graphs": False, "f_kernel_0": {"cta_m": 128}}.
    cache   Keep what is compiled on disk, for later processes: in `POLYACC_CACHE_DIR`, or ~/.cache/polyacc.
    lineinfo  Put the lines of the Python source into the PTX, for NVIDIA's profilers.
    device  The number of the GPU. The default is the one that holds the arguments, or else the first.
    stream  The CUDA stream to run on. The default is that of the arguments on the GPU. A call takes both too.

    numba's options mean what they do there: `fastmath`, `boundscheck`, `error_model`, `nogil`, `parallel`,
    `locals`, `inline`, `forceinline` and `debug`.
    """
    options = Options.checked(**keywords)
    bare = callable(signature_or_function) and not sigutils.is_signature(signature_or_function)
    signatures = None if bare else _signatures(signature_or_function)

    def decorate(function: Any) -> Any:
        if not inspect.isfunction(function):
            raise TypeError(f"polyacc.jit takes a plain Python function, not {function!r}.{_hint(function)}")
        options.check_kernels(function.__name__)
        if numba.config.DISABLE_JIT:
            return function
        return make_function(function, options, signatures)

    return decorate(signature_or_function) if bare else decorate


def _hint(given: object) -> str:
    if isinstance(given, staticmethod | classmethod):
        return f" Put `@{type(given).__name__}` above it."
    return " Pass its `py_func`." if hasattr(given, "py_func") else ""


def _signatures(given: object) -> list[Any] | None:
    if given is None:
        return None
    signatures = given if isinstance(given, list) else [given]
    for signature in signatures:
        if isinstance(signature, str) and signature in TARGETS:
            raise TypeError(f'polyacc.jit takes signatures here. Did you mean target="{signature}"?')
        try:
            declared(signature)
        except Exception as error:
            raise TypeError(
                f"polyacc.jit takes a function or numba signatures, and {signature!r} is neither ({error})"
            ) from None
    return signatures


def device_name() -> str | None:
    """The name of the GPU that polyacc would use, or None if there is no usable one."""
    device = cuda.usable_device()
    return device.name if device else None
