"""A decorated function as plain numba compiles it, with all its helpers, and what it does besides computing."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numba
import numpy as np
from numba.core import compiler, registry, typeinfer, types
from numba.core.typing import ctypes_utils

from ..jit.dispatcher import Function
from ..jit.frontend.captures import frozen, is_library, references
from ..jit.frontend.frozen_globals import SNAPSHOTS, helpers_in
from ..jit.frontend.narrow.passes import njit
from ..jit.frontend.recompiling import inherited_options
from ..jit.numba_options import keywords_of
from ..tuples import map_leaves, named_leaves


class References:
    """Makes numba's dispatchers in place of the user's, each once. Use it under numba's compiler lock."""

    def __init__(self, may_be_parallel: bool) -> None:
        self._may_be_parallel = may_be_parallel
        self._made: dict[object, Any] = {}

    def compiled(self, function: Function, result: Any) -> Any:
        """For the signature of one of the function's compile results."""
        reference = self._of(function, result)
        if reference._can_compile:
            reference.compile(tuple(map(self._type_for, result.signature.args)))
        return reference

    def in_place_of(self, value: Any) -> Any:
        """Anything but a dispatcher stays itself."""
        return self._of(value, next(iter(value.overloads.values()), None)) if _is_replaceable(value) else value

    def _type_for(self, kind: Any) -> Any:
        return numba.typeof(self.in_place_of(kind.dispatcher)) if isinstance(kind, types.Dispatcher) else kind

    def _of(self, dispatcher: Any, result: Any) -> Any:
        """With the globals that `result` was compiled with, and the options that it inherited from its first caller."""
        if (key := result.library if result else dispatcher) in self._made:
            return self._made[key]
        snapshot = SNAPSHOTS.get(key)
        python = snapshot.restored() if snapshot else frozen(dispatcher.py_func)
        options = keywords_of(dispatcher) | (inherited_options(result) if result else {})
        if not self._may_be_parallel:
            options.pop("parallel", None)
        reference = self._made[key] = njit(python, **options)
        with typeinfer.register_dispatcher(reference):
            for path, value in list(references(python)):
                if any(_is_replaceable(leaf) for _, leaf in named_leaves(path, value)):
                    _rebind(python, path.split("."), map_leaves(self.in_place_of, value))
            if not dispatcher._can_compile:
                for signature in dispatcher.nopython_signatures:
                    reference.compile(signature)
                reference.disable_compile()
        return reference


def _is_replaceable(value: object) -> bool:
    if not isinstance(value, registry.CPUDispatcher) or is_library(value.py_func.__module__):
        return False
    is_usual = value._compiler.pipeline_class is compiler.Compiler and value.targetoptions.get("nopython")
    return isinstance(value, Function) or bool(is_usual)


def _rebind(function: Any, path: Sequence[str], value: object) -> None:
    """Change what a name, or an attribute of a module, is for a function that has globals of its own."""
    name, *attributes = path
    if name in function.__code__.co_freevars:
        cell = function.__closure__[function.__code__.co_freevars.index(name)]
        cell.cell_contents = _with(cell.cell_contents, attributes, value)
    else:
        function.__globals__[name] = _with(function.__globals__[name], attributes, value)


def _with(module: Any, attributes: Sequence[str], value: object) -> object:
    if not attributes:
        return value
    copy, (name, *rest) = ModuleType(module.__name__), attributes
    vars(copy).update(vars(module) | {name: _with(getattr(module, name), rest, value)})
    return copy


def _uses(roots: Sequence[object]) -> Iterator[tuple[str, object]]:
    """The roots, and all that their code and that of their helpers refers to, each with the function that does."""
    todo, seen = [("", root) for root in roots], set[object]()
    while todo:
        yield (use := todo.pop())
        for helper in helpers_in(use[1], all_of_them=True):
            if helper not in seen:
                seen.add(helper)
                values = (leaf for reference in references(helper) for _, leaf in named_leaves(*reference))
                todo += ((helper.__name__, value) for value in values)


def outside_effect(roots: Sequence[object]) -> str | None:
    """What a call may do that a second call on copies would do again. `roots` are the function and its arguments."""
    for user, value in _uses(roots):
        options = value.targetoptions if isinstance(value, registry.CPUDispatcher) else {}
        if value is numba.objmode or options.get("forceobj"):
            return f"`{user}` runs Python code in object mode"
        if ctypes_utils.is_ctypes_funcptr(value) or isinstance(value, types.ExternalFunction) or _is_cffi(value):
            return f"`{user}` calls a C function"
        if value is numba.carray or value is numba.farray:
            return f"`{user}` reaches memory through a pointer"
    return None


def _is_cffi(value: object) -> bool:
    return type(value).__module__ == "_cffi_backend"


def is_parallel(roots: Sequence[object]) -> bool:
    return any(_is_replaceable(value) and keywords_of(value).get("parallel") for _, value in _uses(roots))


def draws(roots: Sequence[object]) -> bool:
    """Whether it uses `random` or `np.random`."""
    modules = (vars(random), vars(np.random))
    return any(each.get(getattr(value, "__name__", ""), each) is value for _, value in _uses(roots) for each in modules)
