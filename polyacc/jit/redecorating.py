"""Decorate a function again, for the commands and `distribute`. It may be plain, numba's or polyacc's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from numba.core import typeinfer

from .cache.fingerprint import Fingerprint, Uncacheable
from .call.arguments import bind
from .call.foreign import Foreign
from .call.specialization import Specialization
from .dispatcher import Function, make_function
from .frontend.narrow import passes as narrow
from .numba_options import keywords_of
from .options import Options

_SEMANTIC_OPTIONS = ("error_model", "boundscheck", "locals")
"""The options of numba that change a function's answer."""


def options_of(given: Any) -> Options:
    """A function that numba decorated keeps numba's options."""
    return given._options if isinstance(given, Function) else Options.checked(**keywords_of(given))


def with_options(given: Any, **changes: Any) -> Function:
    """A new function that differs from `given` by `changes`, is not strict, and does not use the cache."""
    options = replace(options_of(given), strict=False, cache=False, **changes)
    return make_function(getattr(given, "py_func", given), options, getattr(given, "_declared", None))


def without_polyacc(given: Function, python: Any) -> Any:
    """What `numba.njit` makes of `python` with the options and signatures of `given`. It takes narrow floats too."""
    function = narrow.njit(python, **keywords_of(given))
    if given._declared is not None:
        with typeinfer.register_dispatcher(function):
            for signature in given._declared:
                function.compile(signature)
        function.disable_compile()
    return function


def as_function(given: Any) -> Function:
    """`given` itself if it is polyacc's. Otherwise the result is shared for as long as the globals stay the same."""
    if isinstance(given, Function):
        return given
    try:
        return _decorated(given, str(Fingerprint(given)))
    except Uncacheable:
        return _decorated(given, object())


@lru_cache(64)
def _decorated(given: Any, fingerprint: object) -> Function:
    kept = {name: value for name, value in keywords_of(given).items() if name in _SEMANTIC_OPTIONS}
    declared = None if getattr(given, "_can_compile", True) else given.nopython_signatures
    return make_function(getattr(given, "py_func", given), Options.checked(**kept), declared)


def host_values(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """Each parameter's value, with NumPy arrays for those of other libraries, and the omitted parameters."""
    return bind(function.py_func, *Foreign(function.py_func, args, kwargs).for_questions(with_values=True))


def compiled_with_ir(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Specialization:
    """The disk cache keeps no IR, so what comes from there is compiled again."""
    compiled, _ = function._compiled_for(args, kwargs)
    return compiled if compiled.code else _uncached(function, compiled)._compiled_for(args, kwargs)[0]


@lru_cache(64)
def _uncached(function: Function, compiled: Specialization) -> Function:
    return make_function(compiled.function, replace(compiled.options, cache=False), function._declared)
