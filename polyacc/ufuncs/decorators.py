"""The decorators, with the arguments that numba's take.

numba's are taken from their own modules, since `polyacc.install` puts these in their place in `numba`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, overload

from numba import config
from numba.core.extending import is_jitted
from numba.np.ufunc import decorators as numbas
from numba.stencils.stencil import stencil as numbas_stencil

from ..jit.options import OWN
from .calling import GUFunc, UFunc
from .stencils import Stencil

_Function = Callable[..., Any]


@overload
def vectorize(ftylist_or_function: _Function, **options: Any) -> UFunc: ...
@overload
def vectorize(ftylist_or_function: object = (), **options: Any) -> Callable[[_Function], UFunc]: ...
def vectorize(ftylist_or_function: Any = (), **options: Any) -> Any:
    """Make a ufunc of a function of numbers, as `numba.vectorize` does, and run its calls in parallel.

    Use it bare, or call it with a list of signatures. Without any, it compiles for the types of each call.

    target  That of `polyacc.jit`, or "parallel", which is the default target with numba's threads to fall back on.

    It takes numba's `identity`, `nopython`, `fastmath`, `boundscheck` and `cache`, and polyacc's own options.
    """
    is_bare = inspect.isfunction(ftylist_or_function) or is_jitted(ftylist_or_function)
    signatures = [] if is_bare else _listed(ftylist_or_function)

    def decorate(function: Any) -> Any:
        if _is_numbas(options):
            return numbas.vectorize(signatures, **_for_numba(options))(function)
        return UFunc(_plain(function, "vectorize"), options).declared(signatures, is_final=bool(signatures))

    return decorate(ftylist_or_function) if is_bare else decorate


def guvectorize(*args: Any, **options: Any) -> Callable[[_Function], GUFunc]:
    """Make a generalised ufunc of a function of arrays, as `numba.guvectorize` does, and run its calls in parallel.

    It takes a list of signatures and a layout such as "(n),()->(n)". With the layout alone, it compiles for the
    types of each call, which then has to pass the outputs. The options are those of `vectorize`, and `writable_args`.
    """
    if len(args) not in (1, 2):
        raise TypeError("guvectorize() takes one or two positional arguments")
    signatures = _listed(args[0]) if len(args) == 2 else []

    def decorate(function: Any) -> Any:
        if _is_numbas(options):
            return numbas.guvectorize(*args, **_for_numba(options))(function)
        made = GUFunc(_plain(function, "guvectorize"), {"is_dynamic": len(args) == 1, **options}, args[-1])
        return made.declared(signatures, is_final=bool(signatures))

    return decorate


@overload
def stencil(func_or_mode: _Function, **options: Any) -> Stencil: ...
@overload
def stencil(func_or_mode: str = "constant", **options: Any) -> Callable[[_Function], Stencil]: ...
def stencil(func_or_mode: Any = "constant", **options: Any) -> Any:
    """Apply a function with relative subscripts to each element, as `numba.stencil` does, in parallel.

    It takes numba's `neighborhood`, `cval` and `standard_indexing`, and polyacc's own options.
    """
    is_bare = not isinstance(func_or_mode, str)
    checked = numbas_stencil("constant" if is_bare else func_or_mode, **_without_own(options))

    def decorate(function: Any) -> Any:
        return checked(function) if _is_numbas(options) else Stencil(_plain(function, "stencil"), options)

    return decorate(func_or_mode) if is_bare else decorate


def _listed(signatures: Any) -> list[Any]:
    return [signatures] if isinstance(signatures, str) else list(signatures or ())


def _plain(function: Any, decorator: str) -> Any:
    if not inspect.isfunction(python := function.py_func if is_jitted(function) else function):
        raise TypeError(f"polyacc.{decorator} takes a plain Python function, not {function!r}")
    return python


def _is_numbas(options: dict[str, Any]) -> bool:
    """Whether nothing could be offloaded."""
    return bool(config.DISABLE_JIT or options.get("forceobj"))


def _without_own(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in OWN}


def _for_numba(options: dict[str, Any]) -> dict[str, Any]:
    target = "parallel" if options.get("target") == "parallel" else "cpu"
    return {**_without_own(options), "target": target, "cache": options.get("cache", False)}
