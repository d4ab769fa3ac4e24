"""`polyacc extract`."""

from __future__ import annotations

import argparse
import ast
import inspect
from collections.abc import Sequence
from typing import Any

from numba.core import types

from ..files import Malformed
from ..formats.common import blaming
from ..formats.function import Function
from ..formats.kinds import Array, Kind, read_kind
from ..formats.scop import parse_scop, scop_text
from ..formats.syntax import parse
from ..jit.dispatcher import Function as Decorated
from ..stages.compiling import model
from ..stages.extraction import Extraction, with_free_defaults
from ..usage import UsageError
from .source_flags import OPERAND, compiling, decorated, read_arguments
from .stage_flags import INPUTS, StageParser, add_tuning, destination, emit


def main(words: Sequence[str]) -> int:
    parser = StageParser("extract", OPERAND, "Write a function's loops as a .scop, for some types of arguments.")
    parser.output("the .scop (standard output)")
    parser.flag("--inputs", str, "FILE", INPUTS)
    parser.flag("--signature", _signature, "TYPES", 'or their types, as in "float64[:, ::1], int64"')
    parser.flag("--region", int, "N", "the region to take, from 0, if the function is not one region")
    add_tuning(parser)
    if not (flags := parser.options(words)):
        return 0
    if flags.inputs and flags.signature is not None:
        raise UsageError("give --inputs or --signature, not both")
    path = destination(flags.output, flags.operand.rpartition(":")[0], flags.inputs)
    with compiling():
        function = _extracted(decorated(flags, "cuda"), flags)
    with blaming(flags.operand):
        emit(path, scop_text(function, model(parse_scop(scop_text(function)))))
    return 0


def _extracted(function: Decorated, flags: argparse.Namespace) -> Function:
    if flags.inputs:
        bound = read_arguments(function, flags.inputs)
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
    return getattr(types, kind.dtype.replace("bool", "boolean")) if kind else types.none
