"""What a function takes from outside itself, read from its bytecode."""

from __future__ import annotations

import dis
import sys
import sysconfig
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

_VERSIONED = ("llvmlite", "numba", "numpy", "polyacc")
_SELF_CONTAINED = """
    abc array bisect builtins cmath collections contextlib copy dataclasses decimal enum fractions functools heapq
    inspect itertools math numbers operator random re statistics string struct textwrap types typing warnings
"""
"""The standard modules whose functions read no files and no environment."""
_READERS = {"numpy.fromfile", "numpy.genfromtxt", "numpy.load", "numpy.loadtxt"}
_NAME_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def nested(code: CodeType) -> Iterator[CodeType]:
    """`code` and that of the functions and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def names_in(code: CodeType) -> set[str]:
    """Of the globals and the attributes that it uses."""
    return {name for each in nested(code) for name in each.co_names}


def captured(function: Any) -> Mapping[str, Any]:
    """Its closure variables and globals, with the values that they have now."""
    return ChainMap(_enclosed(function), function.__globals__)


def _enclosed(function: Any) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            values[name] = cell.cell_contents
    return values


def frozen(function: Any, values: Mapping[str, Any] | None = None) -> Any:
    """A copy that later assignments to its globals and closure variables do not reach. `values` replace some."""
    code, values = function.__code__, values or {}
    names = {"__name__", "__builtins__", *names_in(code)} & function.__globals__.keys()
    scope = {name: values.get(name, function.__globals__[name]) for name in names}
    enclosed = {name: values.get(name, value) for name, value in _enclosed(function).items()}
    cells = tuple(CellType(enclosed[name]) if name in enclosed else CellType() for name in code.co_freevars)
    copy = FunctionType(code, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def references(function: Any) -> Iterator[tuple[str, Any]]:
    """Each use of a global or closure variable, with its value. A module's attributes are followed."""
    enclosed, outside = _enclosed(function), ChainMap(function.__globals__, {"open": open})
    for code in nested(function.__code__):
        path, value = "", None
        for instruction in dis.get_instructions(code):
            op, name = instruction.opname, instruction.argval
            if op == "EXTENDED_ARG":
                continue
            if path and op in _ATTRIBUTE_LOADS and isinstance(value, ModuleType) and not instruction.is_jump_target:
                path, value = f"{path}.{name}", getattr(value, name, None)
                continue
            if path:
                yield path, value
            scope = enclosed if op == "LOAD_DEREF" else outside
            path, value = (name, scope[name]) if op in _NAME_LOADS and name in scope else ("", None)


def imports(code: CodeType) -> Iterator[str]:
    """The modules that it imports while it runs."""
    if dis.opmap["IMPORT_NAME"] in code.co_code[::2]:
        yield from (each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME")


def is_library(module: object) -> bool:
    """Whether the module of this name changes only with the version of Python or of a package that the key has."""
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names:  # unless a file of the user's has taken the name
        file = getattr(sys.modules.get(package), "__file__", None)
        return not file or file.startswith((sysconfig.get_path("stdlib"), sys.base_exec_prefix))
    return package in _VERSIONED


def library_name(value: Any) -> str | None:
    """The name under which a library offers `value`, if one does."""
    name = getattr(value, "__name__", None)
    for module in (getattr(value, "__module__", None), "numpy", "numpy.random", "random"):
        if isinstance(name, str) and is_library(module) and getattr(sys.modules.get(str(module)), name, None) is value:
            return f"{module}.{name}"
    return None


def looks_outside(name: str) -> bool:
    """Whether a library's function, such as `os.getenv`, may give an overload something else in each process."""
    package = name.partition(".")[0].lstrip("_")
    return name in _READERS or package not in (*_SELF_CONTAINED.split(), *_VERSIONED)
