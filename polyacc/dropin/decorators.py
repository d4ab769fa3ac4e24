"""Make numba's decorators give polyacc's functions.

The decorators themselves stay, and what they call to make a function is replaced. So numba checks their arguments as
always, and it does not matter under which name, or how early, a module has imported one.
"""

from __future__ import annotations

import inspect
import os
import time
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numba
from numba.core import caching, decorators
from numba.np.ufunc import decorators as ufunc_decorators
from numba.np.ufunc import dufunc
from numba.stencils import stencil

from ..jit import numba_options
from ..jit.dispatcher import make_function
from ..jit.options import Options
from ..ufuncs import guvectorize, vectorize
from ..ufuncs.stencils import Stencil
from .selection import Selection, checked_modules

_Decorator = Callable[[Any], Any]
_DECORATORS = {__name__, decorators.__name__, stencil.__name__, ufunc_decorators.__name__}
"""The modules whose frames lie between the user of a decorator and `_is_the_users`."""
_UFUNC_OPTIONS = {"boundscheck", "cache", "fastmath", "identity", "is_dynamic", "nopython", "target", "writable_args"}

selection = Selection()


def install(*, target: str | None = None, only: str | Iterable[str] = (), skip: str | Iterable[str] = ()) -> None:
    """Let numba's decorators be polyacc's, for all the functions that are decorated from now on, in any module.

    target  As in `polyacc.jit`. It becomes this process's `POLYACC_TARGET`.
    only    Take only the functions of these modules and packages. The main module is `__main__`.
    skip    Leave those of these to numba.

    What polyacc does not take, such as `forceobj=True`, stays numba's. Another call replaces `only` and `skip`.
    """
    global selection
    checked = Options.checked(target=target).target
    selection = Selection(checked_modules(only), checked_modules(skip))
    if target:
        os.environ["POLYACC_TARGET"] = checked
    _patch()


@cache
def _patch() -> None:
    decorators._jit = partial(_jit, decorators._jit)
    stencil._stencil = partial(_stencil, stencil._stencil)
    ufunc_decorators.Vectorize = partial(_builder, ufunc_decorators.Vectorize, vectorize)
    ufunc_decorators.GUVectorize = partial(_builder, ufunc_decorators.GUVectorize, guvectorize)
    ufunc_decorators.dufunc = SimpleNamespace(DUFunc=_bare_vectorize)
    _separate_numbas_cache()


def _separate_numbas_cache() -> None:
    """What stays numba's can have code of ours linked into it, so its files are not those that a plain run reads."""
    usual = caching.CacheImpl.get_filename_base
    caching.CacheImpl.get_filename_base = lambda *args: f"{usual(*args)}.polyacc"


def _jit(usual: Callable[..., _Decorator], signatures: list[Any] | None, **given: Any) -> _Decorator:
    """In place of the function in which `numba.jit` and `numba.njit` end."""
    numbas = usual(signatures, **given)
    keywords = {name: value for name, value in given.items() if name not in ("target", "targetoptions")}
    options = _options(keywords | given["targetoptions"]) if given["target"] == "cpu" else None
    if not options or not _is_the_users():
        return numbas
    return lambda function: make_function(function, options, signatures) if _takes(function) else numbas(function)


def _options(keywords: Mapping[str, Any]) -> Options | None:
    """None if polyacc does not take one. numba passes None for an option that a helper is to inherit."""
    given = {name: value for name, value in keywords.items() if value is not None and name != "nopython"}
    cache = bool(given.pop("cache", False))
    if not given.keys() <= numba_options.CHECKS.keys():
        return None
    try:
        return Options.checked(cache=cache, **given)
    except (TypeError, ValueError):
        return None


def _stencil(usual: Callable[..., _Decorator], mode: str, options: Mapping[str, Any]) -> _Decorator:
    """In place of the function in which `numba.stencil` ends."""
    numbas = usual(mode, options)
    if not _is_the_users():
        return numbas
    return lambda function: Stencil(function, options) if _takes(function) else numbas(function)


class _Builder:
    """Stands for what numba's `vectorize` and `guvectorize` add the signatures to, and then have built."""

    def __init__(self, build: Callable[[list[Any]], Any]) -> None:
        self._build, self._signatures = build, list[Any]()
        self.add = self._signatures.append

    def disable_compile(self) -> None:
        """Our decorators do that by themselves."""

    def build_ufunc(self) -> Any:
        start = time.perf_counter()
        ufunc = self._build(self._signatures)
        ufunc._tally.compile_seconds += time.perf_counter() - start
        return ufunc


def _builder(
    usual: Callable[..., Any], ours: Callable[..., _Decorator], function: Any, *layout: str, **given: Any
) -> Any:
    """numba's `target="cpu"` is only its default, and leaves the choice to ours."""
    is_known = given.keys() <= _UFUNC_OPTIONS and given.get("target", "cpu") in ("cpu", "parallel")
    if not (is_known and _is_the_users() and _takes(getattr(function, "py_func", function))):
        return usual(function, *layout, **given)
    options = {name: value for name, value in given.items() if (name, value) != ("target", "cpu")}
    if options.pop("is_dynamic", False):
        return _Builder(lambda _: ours(*layout, **options)(function))
    return _Builder(lambda signatures: ours(signatures, *layout, **options)(function))


def _bare_vectorize(function: Any, **given: Any) -> Any:
    is_taken = not given and _is_the_users() and _takes(function)
    return vectorize(function) if is_taken else dufunc.DUFunc(function, **given)


def _is_the_users() -> bool:
    """numba uses its decorators too, as for overloads and the methods of a `jitclass`, and so does polyacc."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") in _DECORATORS:
        frame = frame.f_back
    return not frame or not _is_internal(frame.f_globals.get("__name__"))


def _is_internal(module: object) -> bool:
    return str(module).partition(".")[0] in ("numba", "numba_cuda", "polyacc")


def _takes(function: Any) -> bool:
    is_plain = inspect.isfunction(function) and not _is_internal(function.__module__)
    return is_plain and not numba.config.DISABLE_JIT and selection.takes(function)
