"""Find what the user calls the values of a function, where the model has other names for them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from numba.core import types

from ..call.wording import INLINED_PREFIX, Wording
from .lowering.scalars import Code
from .lowering.values import TEMPORARY
from .lowering.variables import loop_name, user_name

_MADE_UP = {"result": "the result", "list": "the new list", "size": "the size", "value": "an intermediate value"}
"""The variables that the front end adds, whose names go on with `.polyacc`."""


def wording_of(code: Code, function: Any) -> Wording:
    """A name that two variables would spell differently is left as it is."""
    variables = {name: label for name in code.typemap if (label := user_name(name))}
    added = {label for name, label in variables.items() if name.startswith(f"{label}.polyacc")}
    own = {*function.__code__.co_varnames, *(label for name, label in variables.items() if ".polyacc" not in name)}
    phrases = {label: text for label, text in _MADE_UP.items() if label in added or label == "value"}
    phrases = {label: text for label, text in (phrases | {TEMPORARY: "a temporary array"}).items() if label not in own}
    phrases |= {name: f"`{name}`" for name in function.__code__.co_varnames if INLINED_PREFIX.match(name)}
    spellings = defaultdict[str, set[str]](set)
    for name, label in variables.items():
        for by_position, by_field in _items(label, loop_name(label), code.typemap[name]):
            spellings[by_position].add(f"`{by_field}`")
    return Wording(phrases | {name: found.pop() for name, found in spellings.items() if len(found) == 1})


def _items(by_position: str, by_field: str, type: Any) -> Iterator[tuple[str, str]]:
    for k, item in enumerate(type if isinstance(type, types.BaseTuple) else ()):
        step = f".{type.fields[k]}" if isinstance(type, types.BaseNamedTuple) else f"[{k}]"
        yield f"{by_position}[{k}]", by_field + step
        yield from _items(f"{by_position}[{k}]", by_field + step, item)
