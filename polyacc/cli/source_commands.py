"""The commands that start from a Python function: `explain` and `extract`."""

from __future__ import annotations

import argparse
import ast
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from numba.core import types
from numba.core.errors import NumbaError

from ..abi.target import TargetPolicy
from ..errors import ScheduleError
from ..files import Malformed
from ..formats.common import blaming
from ..formats.function import Function, Options
from ..formats.kinds import Array, Kind, read_kind
from ..formats.scop import parse_scop, scop_text
from ..formats.syntax import parse
from ..jit.dispatcher import Function as Decorated
from ..jit.narrow_types import NARROW
from ..jit.options import TARGETS
from ..jit.redecorating import options_of, with_options
from ..profiler.distributions import Inputs
from ..profiler.operations.user import UserFunction, is_maker, load
from ..schedules.replay import check_target
from ..stages.compiling import model
from ..stages.extraction import Extraction, with_free_defaults
from ..usage import UsageError
from .stage_flags import INPUTS_OR_MAKER, StageParser, add_tuning, destination, emit, tuned

_OPERAND = "FILE.py:NAME"


def explain(words: Sequence[str]) -> None:
    parser = StageParser("explain", _OPERAND, "Say what a call would do with each loop, and why. Nothing is run.")
    parser.flag("--inputs", str, "FILE", INPUTS_OR_MAKER)
    parser.choice("--target", TARGETS, "in place of the decorator's")
    add_tuning(parser)
    flags = parser.options(words, "inputs")
    function = _decorated(flags, flags.target)
    bound = _read_arguments(function, flags)
    print(function.explain(*bound.args, **bound.kwargs))


def extract(words: Sequence[str]) -> None:
    parser = StageParser("extract", _OPERAND, "Write a function's loops as a .scop, for some types of arguments.")
    parser.output("the .scop (standard output)")
    parser.flag("--inputs", str, "FILE", INPUTS_OR_MAKER)
    parser.flag("--signature", _signature, "TYPES", 'or their types, as in "float64[:, ::1], int64"')
    parser.flag("--region", int, "N", "the region to take, from 0, if the function is not one region")
    add_tuning(parser)
    flags = parser.options(words)
    if flags.inputs and flags.signature is not None:
        raise UsageError("give --inputs or --signature, not both")
    inputs = flags.inputs.rpartition(":")[0] if flags.inputs and is_maker(flags.inputs) else flags.inputs
    path = destination(flags.output, flags.operand.rpartition(":")[0], inputs)
    with _compiling():
        function = _extracted(_decorated(flags, "cuda"), flags)
    with blaming(flags.operand):
        emit(path, scop_text(function, model(parse_scop(scop_text(function)))))


def _extracted(function: Decorated, flags: argparse.Namespace) -> Function:
    if flags.inputs:
        bound = _read_arguments(function, flags)
        compiled, arguments = function._compiled_for(bound.args, bound.kwargs)
        kinds = next(kinds for kinds, result in function.overloads.items() if result.metadata["polyacc"] is compiled)
    else:
        kinds, arguments = _declared(function, flags.signature), None
    found = _extraction(function, kinds, arguments).function(flags.region)
    omitted = {k: kind.value for k, kind in enumerate(kinds) if isinstance(kind, types.Omitted)}
    if found.call and any(value is not None for value in omitted.values()):
        general = tuple(function.typeof_pyval(omitted[k]) if k in omitted else kind for k, kind in enumerate(kinds))
        return with_free_defaults(found, lambda: _extraction(function, general, arguments).whole)
    return found


def _extraction(function: Decorated, kinds: tuple[Any, ...], arguments: Sequence[Any] | None) -> Extraction:
    if kinds not in function.overloads:
        function.disable_compile(False)
        function.compile(kinds)
    return Extraction(function.overloads[kinds].metadata["polyacc"], arguments)


def _declared(function: Decorated, given: tuple[Any, ...] | None) -> tuple[Any, ...]:
    if given is None:
        if len(function.signatures) != 1:
            raise UsageError("the types of the arguments are missing: give --inputs or --signature")
        return tuple(function.signatures[0])
    parameters = list(inspect.signature(function.py_func).parameters.values())
    rest = parameters[len(given) :]
    if len(given) > len(parameters) or any(each.default is each.empty for each in rest):
        names = ", ".join(each.name for each in parameters)
        raise UsageError(f"--signature has {len(given)} types, and `{function.__name__}` takes {names}")
    return (*given, *(types.Omitted(each.default) for each in rest))


def _signature(text: str) -> tuple[Any, ...]:
    """numba's notation, with or without the result's type."""
    try:
        match parse(text.strip()):
            case [ast.Expr(ast.Call(args=items) | ast.Tuple(items))]:
                return tuple(_numba_type(read_kind(item)) for item in items)
            case [ast.Expr(item)]:
                return (_numba_type(read_kind(item)),)
    except Malformed as fault:
        raise UsageError(fault.cause) from None
    raise UsageError('write the types as in "float64[:, ::1], int64"')


def _numba_type(kind: Kind) -> Any:
    if isinstance(kind, tuple):
        return types.BaseTuple.from_types([_numba_type(item) for item in kind])
    if isinstance(kind, Array):
        return types.Array(_numba_type(kind.element), kind.rank, kind.layout)
    if kind and kind.dtype in NARROW:
        return NARROW[kind.dtype]
    return getattr(types, kind.dtype.replace("bool", "boolean")) if kind else types.none


def _decorated(flags: argparse.Namespace, target: str | None) -> Decorated:
    """Without a `target`, it keeps its own."""
    given = load(flags.operand)
    if not inspect.isfunction(python := getattr(given, "py_func", given)):
        raise UsageError(f"{flags.operand} is not a Python function")
    own = options_of(given)
    new = tuned(Options(own.exact, own.math, own.config, script=own.script), flags, python.__name__)
    with _compiling():
        if new.script:
            check_target(new.script, TargetPolicy(target or own.target).kind)
        return with_options(
            given, target=target or own.target, exact=new.exact, math=new.math, config=new.config, script=new.script
        )


@contextmanager
def _compiling() -> Iterator[None]:
    try:
        yield
    except ScheduleError as error:
        raise UsageError(str(error)) from None
    except NumbaError as error:
        raise UsageError(f"numba cannot compile the function for these arguments:\n{str(error).strip()}") from None


def _read_arguments(function: Decorated, flags: argparse.Namespace) -> inspect.BoundArguments:
    """A maker is called with its defaults."""
    source = UserFunction(flags.operand, flags.inputs)
    if missing := [each.name for each in source.parameters if each.required]:
        raise UsageError(f"the maker's parameter `{missing[0]}` needs a default for this command")
    try:
        bound = source.given({each.name: each.default for each in source.parameters}, Inputs())
    except (UsageError, MemoryError):
        raise
    except Exception as error:
        raise UsageError(f"{flags.inputs} failed with {type(error).__name__}: {error}") from None
    with blaming(flags.inputs):
        try:
            with _compiling():
                function._compiled_for(bound.args, bound.kwargs)
        except TypeError as error:
            raise Malformed(str(error)) from None
    return bound
