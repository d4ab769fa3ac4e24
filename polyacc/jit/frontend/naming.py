"""Find what the user calls the values of a function, where the model has other names for them."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import CodeType
from typing import Any

from numba.core import types

from ..call.wording import Wording
from .finder import Candidate
from .lowering.helpers import is_library
from .lowering.scalars import Code
from .lowering.values import TEMPORARY
from .lowering.variables import loop_name, user_name
from .recompiling import Compiling


def wording_of(function: Any, code: Code, regions: Sequence[Candidate]) -> Wording:
    """An item that two variables of one name would spell differently is left as it is."""
    names = frozenset(name for each in _with_helpers(function, code) for name in _variables(each.__code__))
    labels = {name: label for name in code.typemap if (label := user_name(name)) and not name.startswith("arg.")}
    arrays = {label for name, label in labels.items() if isinstance(code.typemap[name], types.Array)}
    for source in (found.lowered.source for found in regions):
        new = (buffer for buffer in source.interface.buffers if buffer.is_new)
        arrays |= {buffer.name.partition(" ")[0] for buffer in (*new, *source.locals)}
    made_up = (each for each in {*arrays, TEMPORARY, "value"} if each.isidentifier() and loop_name(each) not in names)
    spellings = defaultdict[str, set[str]](set)
    for name, label in labels.items():
        for by_position, by_field in _items(label, label, code.typemap[name]):
            spellings[by_position].add(by_field)
    return Wording(names, {k: found.pop() for k, found in spellings.items() if len(found) == 1}, frozenset(made_up))


def _with_helpers(function: Any, code: Code) -> list[Any]:
    """Those that its types show, and those that a global or a closure leads to."""
    found = [
        function,
        *(each.dispatcher.py_func for each in code.typemap.values() if isinstance(each, types.Dispatcher)),
    ]
    found = list(dict.fromkeys(filter(inspect.isfunction, found)))
    for each in found:
        for value in _referred_to(each):
            helper = value.py_func if isinstance(value, Compiling) else value
            if inspect.isfunction(helper) and not is_library(helper) and helper not in found:
                found.append(helper)
    return found


def _referred_to(function: Any) -> Iterator[Any]:
    yield from map(function.__globals__.get, function.__code__.co_names)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is still empty
            yield cell.cell_contents


def _variables(code: CodeType) -> Iterator[str]:
    """Also those of its comprehensions and inner functions."""
    yield from (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _variables(inner)


def _items(by_position: str, by_field: str, type: Any) -> Iterator[tuple[str, str]]:
    for k, item in enumerate(type if isinstance(type, types.BaseTuple) else ()):
        step = f".{type.fields[k]}" if isinstance(type, types.BaseNamedTuple) else f"[{k}]"
        yield f"{by_position}[{k}]", by_field + step
        yield from _items(f"{by_position}[{k}]", by_field + step, item)
