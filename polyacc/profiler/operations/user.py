"""A function from a file of the user's, with arguments from an `.npz` file or a maker whose parameters become flags."""

from __future__ import annotations

import copy
import importlib.util
import inspect
import os
import random
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from ...files import Malformed
from ...formats import npz
from ...formats.common import blaming
from ...jit.numba_options import keywords_of
from ...stages.values import check_names
from ...tuples import map_leaves
from ...usage import UsageError, advice
from ..distributions import Inputs
from ..sweeps import Parameter, Problem, Reader, boolean, integers, reals
from .base import Arguments, Function, Operation

_modules: dict[Path, ModuleType] = {}


def load(reference: str) -> Function:
    """What `FILE.py:NAME` names. A file runs once, however many names are taken from it."""
    file, _, name = reference.rpartition(":")
    if not file or not name:
        raise UsageError(f"{reference!r} is not of the form FILE.py:NAME")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise UsageError(f"there is no file {file}")
    if path not in _modules:
        _modules[path] = _imported(path)
    functions: dict[str, Function] = {key: value for key, value in vars(_modules[path]).items() if callable(value)}
    if name not in functions:
        raise UsageError(f"{file} has no function {name!r}" + (f": {advice(name, functions)}" if functions else ""))
    return functions[name]


def _imported(path: Path) -> ModuleType:
    """Under its own name if that is free. As for a script, the files beside it can be imported.

    A file in a package is made a module of it, so that its relative imports work.
    """
    name, root = path.stem, path.parent
    while root.name.isidentifier() and (root / "__init__.py").is_file():
        name, root = f"{root.name}.{name}", root.parent
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_loader(name, loader := SourceFileLoader(name, str(path)))
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.extend(dict.fromkeys(map(str, (root, path.parent))))
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise UsageError(f"importing {path.name} failed with {type(error).__name__}: {error}") from error
    return module


def by_position(function: Function) -> Function:
    """Providers are called by position, so `f(a, *, out)` becomes `f(a, out)`, without defaults."""
    if not inspect.isfunction(function) or not (code := function.__code__).co_kwonlyargcount:
        return function
    if code.co_flags & inspect.CO_VARARGS:
        return function
    code = code.replace(co_argcount=code.co_argcount + code.co_kwonlyargcount, co_kwonlyargcount=0)
    return FunctionType(code, function.__globals__, function.__name__, None, function.__closure__)


def is_maker(inputs: str) -> bool:
    """Whether the value of `--inputs` is `FILE.py:MAKER`, and not an `.npz` file, whose name may have a colon too."""
    return ":" in inputs and inputs.rpartition(":")[2].isidentifier() and not os.path.exists(inputs)


def _saved_arguments(function: Function, path: str) -> dict[str, Any]:
    """Those in an `.npz` file, by the function's parameters. An array without axes is a number."""
    if path.endswith(".py"):
        raise UsageError(f"--inputs needs the name of a function too, as in {path}:MAKER")
    required = {name: each.default is each.empty for name, each in inspect.signature(function).parameters.items()}
    with blaming(path):
        values = npz.read_values(path)
        try:
            check_names(function.__name__, values, required)
        except TypeError as error:
            raise Malformed(str(error)) from None
    return {name: map_leaves(lambda array: array if array.ndim else array[()], each) for name, each in values.items()}


class UserFunction(Operation):
    def __init__(self, function: str, inputs: str) -> None:
        """`inputs` names a maker or an `.npz` file, which is then a maker without parameters."""
        found = load(function)
        if not inspect.isfunction(plain := getattr(found, "py_func", found)):
            raise UsageError(f"{function} is not a Python function")
        self._function, self._signature = by_position(plain), inspect.signature(plain)
        self._decorated, self._saved = found, None if is_maker(inputs) else _saved_arguments(plain, inputs)
        self._maker = load(inputs) if self._saved is None else lambda: self._saved
        self.name, self.summary = function.rpartition(":")[2], f"{function}, with arguments from {inputs}"
        declared = inspect.signature(self._maker).parameters
        self._takes_seed = "seed" in declared
        self.parameters = [
            _parameter(each)
            for each in declared.values()
            if each.name != "seed" and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]

    def function(self, problem: Problem) -> Function:
        return self._function

    def numba_options(self, exact: bool) -> dict[str, Any]:
        """Without those that would give the reference more than one thread, or make an `exact` result inexact."""
        given, dropped = keywords_of(self._decorated), ("parallel", "fastmath") if exact else ("parallel",)
        return {name: value for name, value in given.items() if name not in dropped}

    def arguments(self, problem: Problem, inputs: Inputs) -> Arguments:
        bound = self.given(problem, inputs)
        bound.apply_defaults()
        arguments = (*bound.args, *bound.kwargs.values())
        if self._saved:  # calls change their arguments, and each problem of a sweep begins with the file's
            arguments = copy.deepcopy(arguments)
        inputs.refill(arguments)
        return arguments

    def given(self, problem: Problem, inputs: Inputs) -> inspect.BoundArguments:
        """The maker returns a tuple or a list, a dict by the function's parameters, or a single argument."""
        random.seed(inputs.seed)
        np.random.seed(inputs.seed % (1 << 32))
        values = {each.name: problem[each.name] for each in self.parameters}
        try:
            made = self._maker(**values, **({"seed": inputs.seed} if self._takes_seed else {}))
        except SystemExit as ending:
            raise UsageError(f"The maker called exit({ending.code!r}).") from None
        if made is None:
            raise TypeError(f"the maker returned None, and not the arguments of `{self.name}`")
        return self._bound(made if isinstance(made, dict | tuple | list) else [made])

    def _bound(self, made: dict[str, Any] | Sequence[Any]) -> inspect.BoundArguments:
        in_order = inspect.signature(self._function).bind_partial
        try:
            given = self._signature.bind_partial(**made) if isinstance(made, dict) else in_order(*made)
            bound = inspect.BoundArguments(self._signature, given.arguments)
            return self._signature.bind(*bound.args, **bound.kwargs)
        except TypeError as error:
            raise TypeError(f"the maker's result does not fit {self.name}{self._signature}: {error}") from None


def _parameter(declared: inspect.Parameter) -> Parameter:
    """Its type is that of its annotation, or else that of its default."""
    required = declared.default is declared.empty
    readers: dict[str, Reader] = {
        "int": integers(),
        "float": reals(),
        "bool": lambda item: [boolean(item)],
        "str": lambda item: [item],
    }
    annotated = getattr(declared.annotation, "__name__", str(declared.annotation))
    read = readers.get(annotated) or readers.get(type(declared.default).__name__) or _guessed
    if annotated != "int" and type(declared.default) is int:
        read = _numbers
    return Parameter(declared.name, read, None if required else declared.default, "of the maker", required)


def _numbers(item: str) -> list[Any]:
    """Whole numbers, unless one has a point or an exponent."""
    return list(reals()(item) if "." in item or "e" in item.lower() else integers()(item))


def _guessed(item: str) -> list[Any]:
    if item.lstrip("+-.:")[:1].isdigit():
        return _numbers(item)
    with suppress(KeyError):
        return [{"true": True, "false": False}[item.lower()]]
    return [item]
