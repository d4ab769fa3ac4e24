"""What the package is under an untested numba: the decorator is `numba.njit`, and all else says why it is missing.

This module keeps to numba's public interface.
"""

import inspect
import sys
import warnings
from functools import cache
from typing import Any, NoReturn

import numba

from .errors import OffloadError, OffloadWarning
from .versions import OBJECTION

_OWN_OPTIONS = ("target", "exact", "strict", "math", "config", "cache", "lineinfo", "device", "stream")
"""`cache` is among them because numba's own cache would miss a change to a helper in another file."""
_Dispatcher: Any = object if numba.config.DISABLE_JIT else type(numba.njit(lambda: None))


class _Unavailable:
    """Prints as the reason, and raises it on any other use."""

    def __init__(self, name: str) -> None:
        self._reason = f"{name} is not available: {OBJECTION}"

    def __repr__(self) -> str:
        return self._reason

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise OffloadError(self._reason)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else OffloadError(self._reason)


class _Function(_Dispatcher):
    """numba's own, with the names that polyacc adds."""

    timings = tune = schedule = with_schedule = _Unavailable("this part of a decorated function")
    inspect_scop = inspect_schedule = inspect_ptx = timings

    @property
    def stats(self) -> _Unavailable:
        stats = _Unavailable("this part of `stats`")
        vars(stats).update(super().stats._asdict())
        return stats

    def explain(self, *args: Any, **kwargs: Any) -> _Unavailable:
        return _Unavailable("offloading")


@cache
def _warn_once() -> None:
    warnings.warn(f"`polyacc.jit` is plain `numba.njit`, and offloads nothing: {OBJECTION}", OffloadWarning, 4)


def _for_numba(options: dict[str, Any]) -> dict[str, Any]:
    if options.get("strict"):
        raise OffloadError(f"strict=True cannot be met, as nothing is offloaded: {OBJECTION}")
    _warn_once()
    return {name: value for name, value in options.items() if name not in _OWN_OPTIONS}


def jit(signature_or_function: Any = None, **options: Any) -> Any:
    """`numba.njit`, which gives the same answers as polyacc's decorator."""
    bare, numbas = inspect.isfunction(signature_or_function), _for_numba(options)

    def decorate(function: Any) -> Any:
        compiled = numba.njit(None if bare else signature_or_function, **numbas)(function)
        if type(compiled) is _Dispatcher:
            compiled.__class__ = _Function
        return compiled

    return decorate(signature_or_function) if bare else decorate


def vectorize(ftylist_or_function: Any = (), **options: Any) -> Any:
    """`numba.vectorize`."""
    if inspect.isfunction(ftylist_or_function):
        return numba.vectorize(**_for_numba(options))(ftylist_or_function)
    return numba.vectorize(ftylist_or_function, **_for_numba(options))


def guvectorize(*args: Any, **options: Any) -> Any:
    """`numba.guvectorize`."""
    return numba.guvectorize(*args, **_for_numba(options))


def stencil(func_or_mode: Any = "constant", **options: Any) -> Any:
    """`numba.stencil`."""
    return numba.stencil(func_or_mode, **_for_numba(options))


def install(**_: object) -> None:
    """numba's decorators stay its own."""
    _for_numba({})


def device_name() -> None:
    """polyacc would use no GPU."""


def __getattr__(name: str) -> Any:
    """The package takes this as its own, for the public names that it could not import."""
    if name in vars(sys.modules["polyacc"]).get("__all__", ()):
        return _Unavailable(f"`polyacc.{name}`")
    raise AttributeError(f"module 'polyacc' has no attribute {name!r}")
