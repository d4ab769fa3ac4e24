"""A digest of a function and of all that numba would compile into it, which is the same in every process.

Values are accepted by allow-list. Anything else raises `Uncacheable`.
"""

from __future__ import annotations

import enum
import hashlib
import weakref
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.core import compiler, cpu_options, extending, imputils, registry, types
from numba.core.typing import templates
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.gufunc import GUFunc
from numba.np.ufunc.ufuncbuilder import UFuncDispatcher
from numba.stencils.stencil import StencilFunc

from ..frontend.captures import frozen, imports, is_library, library_name, looks_outside, nested, references
from ..frontend.frozen_globals import stencil_globals
from ..frontend.narrow.passes import TWINS
from ..frontend.recompiling import Compiling, snapshot_of
from ..narrow_types import is_narrow

_LITERALS = (type(None), type(...), bool, int, str, bytes, range)
_DATA = (int, float, complex, np.generic, np.ndarray)
"""The kinds of a library's attributes that are digested, since a program may assign to them."""
_CODE_FIELDS = "name argcount posonlyargcount kwonlyargcount flags code consts names varnames freevars cellvars"
_CODE_FIELDS += " firstlineno linetable exceptiontable"
"""Reports and errors give lines, so these count. The file's name does not: that of a notebook's cell is arbitrary."""


class Uncacheable(Exception):
    """The message completes the sentence "it is not cached, because"."""


class Fingerprint:
    def __init__(self, *values: object) -> None:
        self.objects: list[Any] = []
        """The functions, classes, modules and types met, in an order that equal fingerprints share."""
        self._numbers: dict[int, int] = {}
        self._hash = hashlib.sha256()
        self._names: set[str] = set()
        """Those that any code met so far may look up as attributes."""
        self._within = "its signature"
        self._add(values)
        self._add_indirect()

    def __str__(self) -> str:
        return self._hash.hexdigest()

    def number(self, value: object) -> int | None:
        """Its place among the `objects`."""
        return self._numbers.get(id(value))

    def _write(self, *words: object) -> None:
        self._hash.update(f"{words!a}".encode())

    def _add_all(self, kind: str, values: Iterable[object]) -> None:
        self._write(kind)
        for value in values:
            self._add(value)
        self._write("end")

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind in _LITERALS:
            self._write(hex(value) if kind is int else value, kind.__name__)
        elif kind in (float, complex) or kind is np.ndarray or isinstance(value, np.generic):
            self._add_array(kind.__name__, np.asarray(value))
        elif kind in (tuple, list):
            self._add_all(kind.__name__, value)
        elif kind is dict:
            self._add_all("dict", value.items())
        elif kind in (set, frozenset) and all(type(item) in (*_LITERALS, float) for item in value):
            self._add_all("set", sorted(value, key=ascii))
        elif kind is slice:
            self._add_all("slice", (value.start, value.stop, value.step))
        elif kind is CodeType:
            self._add_all("code", (getattr(value, f"co_{field}") for field in _CODE_FIELDS.split()))
        elif isinstance(value, tuple) and hasattr(value, "_fields"):
            self._add_all("named tuple", (kind, *value))
        elif isinstance(value, enum.Enum):
            self._add_all("member", (kind, value.name))
        elif kind is cpu_options.ParallelOptions:
            self._write(value.encode())
        elif isinstance(value, np.dtype) or (isinstance(value, type) and is_narrow(value)):
            self._write(repr(value))
        elif name := library_name(value):
            if looks_outside(name):
                raise Uncacheable(f"{self._within} may give something else in another process")
            self._write("library", name)
        elif self._is_new(value):
            self._add_object(value)

    def _is_new(self, value: object) -> bool:
        """An object that has been met is only referred to, which ends recursion."""
        if new := id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.objects)
            self.objects.append(value)
        self._write("object", self._numbers[id(value)])
        return new

    def _add_array(self, kind: str, array: np.ndarray[Any, Any]) -> None:
        if array.dtype.hasobject:
            raise Uncacheable(f"{self._within} holds Python objects")
        self._write(kind, repr(array.dtype), array.shape, array.strides, array.flags.aligned)
        self._hash.update(array.tobytes())

    def _add_object(self, value: Any) -> None:
        if isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, registry.CPUDispatcher):
            self._add_dispatcher(value)
        elif isinstance(value, DUFunc) and value._frozen:
            self._add_all("ufunc", (value._dispatcher, value.types))
        elif isinstance(value, GUFunc) and value._frozen:
            builder = value.gufunc_builder
            declared = [signature.args for signature in builder._sigs]
            self._add_all("gufunc", (value._dispatcher, builder.signature, builder.targetoptions, declared))
        elif isinstance(value, UFuncDispatcher):
            self._add_all("body", (value.py_func, value.targetoptions))
        elif isinstance(value, StencilFunc):
            values = stencil_globals(value)
            self._add_all("stencil", (frozen(value.kernel_ir.func_id.func, values), values, value.options))
        elif isinstance(value, extending._Intrinsic):
            self._add_all("intrinsic", (value._defn, value._prefer_literal))
        elif isinstance(value, ModuleType):
            self._write("module", value.__name__)
        elif isinstance(value, types.Type) and is_library(type(value).__module__):
            self._add_all("type", (type(value).__name__, *_parts_of_type(value)))
        elif isinstance(value, type) and (parts := _parts_of_class(value)):
            self._add_all("class", (value.__module__, value.__qualname__, *parts))
        else:
            kind = value.__name__ if isinstance(value, type) else type(value).__name__
            raise Uncacheable(f"{self._within} has a `{kind}` in it, whose changes would go unnoticed")

    def _add_function(self, function: FunctionType) -> None:
        outer, name = self._within, function.__name__
        self._within = f"a default of `{name}`"
        self._add_all("function", (function.__module__, function.__qualname__, function.__code__))
        self._add((function.__defaults__, function.__kwdefaults__))
        for code in nested(function.__code__):
            self._names.update(code.co_names, (constant for constant in code.co_consts if isinstance(constant, str)))
            for module in (module for module in imports(code) if not is_library(module)):
                raise Uncacheable(f"`{name}` imports `{module}` while it runs")
        for path, value in references(function):
            self._within = f"`{path}`, which `{name}` uses,"
            self._add_all(path, [value])
        self._within = outer

    def _add_dispatcher(self, dispatcher: Any) -> None:
        name, state = dispatcher.py_func.__name__, getattr(dispatcher, "_state", None)
        if state:
            self._is_new(state)
            self._is_new(dispatcher.py_func.__globals__)  # numba's description of a function from `exec` holds them
            self._add(state.options.as_key())
        elif dispatcher._compiler.pipeline_class is not compiler.Compiler:
            raise Uncacheable(f"`{name}` has a compiler pipeline of its own")
        if not dispatcher.targetoptions.get("nopython", True) or dispatcher.targetoptions.get("forceobj"):
            raise Uncacheable(f"`{name}` runs in object mode")
        declared = [] if dispatcher._can_compile else dispatcher.nopython_signatures
        self._add([(signature.return_type, *signature.args) for signature in declared])
        self._add((dispatcher.targetoptions, dict(dispatcher.locals), dispatcher.py_func))

    def _add_indirect(self) -> None:
        """What no code names outright: overloads, and the attributes of a module that is passed around as a value."""
        done: set[tuple[int, str]] = set()
        while todo := [each for each in self._indirect() if (id(each[0]), each[1]) not in done]:
            for owner, name, value in todo:
                done.add((id(owner), name))
                self._within = f"`{name}`"
                self._add_all(name, [value])

    def _indirect(self) -> Iterator[tuple[object, str, object]]:
        for module in self.objects:
            for name in sorted(self._names & vars(module).keys()) if isinstance(module, ModuleType) else ():
                if isinstance(value := vars(module)[name], _DATA) or not is_library(module.__name__):
                    yield module, f"{module.__name__}.{name}", value
        for template in self._overloads():
            function, inline = template._overload_func, template._inline._inline
            options = getattr(template, "_jit_options", None), inline, template.prefer_literal
            yield template, function.__name__, (template.key, _if_users(function), options)
        for function, key in self._users_lowerings:
            if self._may_call(key):
                yield function, function.__name__, function

    def _overloads(self) -> list[Any]:
        return [each for each in self._users_overloads if self._may_call(getattr(each, "_attr", each.key))]

    def _may_call(self, key: Any) -> bool:
        """A function of a library may be called by numba's own code, or through an operator."""
        return key in self._names if isinstance(key, str) else id(key) in self._numbers or bool(library_name(key))

    @cached_property
    def _users_overloads(self) -> list[Any]:
        declared = (*templates.builtin_registry.functions, *templates.builtin_registry.attributes)
        return list(filter(_is_users_overload, declared))

    @cached_property
    def _users_lowerings(self) -> list[tuple[Any, Any]]:
        return [(each, key) for each, key, _ in imputils.builtin_registry.functions if _if_users(each)]

    def check_helpers(self, root: object) -> None:
        """Raise if a helper was compiled with other globals than the current ones, which are what was digested."""
        implementations = (entry[0] for each in self._overloads() for entry in each._impl_cache.values())
        twins = (twin for helper, twin in list(TWINS.items()) if id(helper) in self._numbers)
        for helper in (*self.objects, *implementations, *twins):
            if isinstance(helper, Compiling) and helper is not root and _if_users(helper.py_func):
                name = helper.py_func.__name__
                for compiled in list(helper.overloads.values()):
                    if not (snapshot := snapshot_of(helper, compiled)):
                        raise Uncacheable(f"`{name}` may have been compiled when its globals had other values")
                    if changes := snapshot.changes():
                        raise Uncacheable(f"`{name}` was compiled when {changes[0]} had another value")


@cache
def _is_users_overload(template: Any) -> bool:
    """That of `register_jitable` is numba's, but the function that it stands for is not."""
    function, key = getattr(template, "_overload_func", None), getattr(template, "key", None)
    return bool(function and (_if_users(function) or (isinstance(key, FunctionType) and _if_users(key))))


@cache
def _if_users(function: Any) -> Any:
    module = getattr(function, "__globals__", {}).get("__name__", getattr(function, "__module__", None))
    return None if is_library(module) else function


def _parts_of_type(kind: Any) -> list[object]:
    if isinstance(kind, types.Omitted):
        return [kind.value]
    if isinstance(kind, types.ClassInstanceType):
        return [kind.class_type.class_def]
    if isinstance(kind.key, weakref.ref):
        return [kind.key()]
    inner = (value for value in vars(kind).values() if isinstance(value, types.Type))  # a key may be a mere name
    return [kind.key, *inner]


def _parts_of_class(kind: Any) -> list[object]:
    """Nothing for a class of which numba may use more than this."""
    if issubclass(kind, enum.Enum):
        return [issubclass(kind, int), {name: member.value for name, member in kind.__members__.items()}]
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return [kind._fields, kind.__new__.__defaults__]
    if issubclass(kind, BaseException):
        return [kind.__bases__]
    return []
