"""How a decorated function travels to another process: by name if that can import it, and else by value.

Stored pickles name `_load`, `_empty` and `_fill`, so these keep their names, their parameters and this module.
"""

from __future__ import annotations

import copyreg
import io
import pickle
import sys
from functools import reduce
from typing import Any

from numba.core import serialize

from .call.variants import Lock
from .dispatcher import DumpingFunction, Function, StrictFunction, class_for
from .options import Options

VERSION = 2

_Pending = list[tuple[Function, list[Any] | None]]
_CLOUDPICKLES = ("cloudpickle", "joblib.externals.cloudpickle")
_LOADING = Lock()
"""Held until the declared signatures are compiled, so that no other thread gets the function too early."""


def register() -> None:
    for kind in (Function, DumpingFunction, StrictFunction):
        copyreg.pickle(kind, _reduce)


def _reduce(function: Function) -> Any:
    if _is_importable(function):
        return function.__qualname__
    pickler = _Pickler(file := io.BytesIO())
    pickler.dump((function, pickler.pending))
    return _load, (VERSION, function._uuid, file.getvalue())


def _is_importable(function: Function) -> bool:
    module = sys.modules.get(function.__module__)
    if function.__module__ in ("__main__", "__mp_main__") or getattr(module, "__spec__", None) is None:
        return False
    for cloudpickle in filter(None, map(sys.modules.get, _CLOUDPICKLES)):
        by_value: Any = getattr(cloudpickle, "list_registry_pickle_by_value", tuple)()
        if any(f"{function.__module__}.".startswith(f"{name}.") for name in by_value):
            return False
    return reduce(lambda owner, name: getattr(owner, name, None), function.__qualname__.split("."), module) is function


class _Pickler(serialize.NumbaPickler):
    """Makes each function empty at first and fills it in afterwards, so that functions may refer to each other."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=4)
        self.pending: _Pending = []
        """Stays empty here. The loader's copy collects the new functions, each with its declared signatures."""

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, Function) or _is_importable(value):
            return super().reducer_override(value)
        state = value._uuid, value.py_func, value._options, value._declared, self.pending
        return _empty, (value._uuid, value._options.strict), state, None, None, _fill


def _empty(identity: str, strict: bool) -> Any:
    kind = class_for(strict)
    return Function._memo.get(identity) or kind.__new__(kind)


def _fill(function: Function, state: tuple[str, Any, Options, list[Any] | None, _Pending]) -> None:
    identity, python, options, signatures, pending = state
    if not hasattr(function, "py_func"):
        Function.__init__(function, python, options)
        function._set_uuid(identity)
        pending.append((function, signatures))


def _load(version: int, identity: str, pickled: bytes) -> Any:
    """A worker that is sent the same function with every task compiles it only once."""
    if version > VERSION:
        raise pickle.UnpicklingError(f"the function has version {version}, and this polyacc reads only up to {VERSION}")
    with _LOADING.held:
        if (known := Function._memo.get(identity)) is not None:
            return known
        function, pending = pickle.loads(pickled)
        _declare(pending)
        return function


def _declare(pending: _Pending) -> None:
    """Compile the declared signatures, now that all helpers are filled in. A failure leaves nothing in the memo."""
    try:
        for function, signatures in pending:
            if signatures is not None:
                function._declare(signatures)
    except BaseException:
        for function, _ in pending:
            Function._memo.pop(function._uuid, None)
        raise
