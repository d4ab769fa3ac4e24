"""A Python function from generated lines, which reports and profiles take for the user's function."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

_RESERVED = re.compile(r"([int]\d+|np|body|range|device|stream|cast_.*)_*")
"""The names that generated lines and the keywords of a jitted call have for themselves."""


def parameters_of(function: Callable[..., Any]) -> list[str]:
    """The user's names, as far as they are free."""
    names = inspect.signature(function).parameters
    return [f"the_{name}" if _RESERVED.fullmatch(name.rpartition("the_")[2]) else name for name in names]


def written(
    model: Callable[..., Any], parameters: Sequence[str], lines: Sequence[str], scope: Mapping[str, Any]
) -> Callable[..., Any]:
    """It has the name and the file of the `model`, and the last of its statements spans the model's lines."""
    code = model.__code__
    tree = ast.parse("\n    ".join([f"def nest({', '.join(parameters)}):", *lines]))
    for node in ast.walk(tree):
        if isinstance(node, ast.stmt | ast.expr | ast.arg | ast.keyword):
            node.lineno = node.end_lineno = code.co_firstlineno
            if isinstance(node, ast.Return):
                node.end_lineno = max(end or 0 for _, end, _, _ in code.co_positions())
    names = {"__name__": __name__, "np": np, **scope}
    exec(compile(tree, code.co_filename, "exec"), names)
    function: Any = names.pop("nest")
    function.__code__ = function.__code__.replace(co_name=code.co_name, co_qualname=code.co_qualname)
    function.__name__, function.__qualname__ = model.__name__, model.__qualname__
    function.__module__ = model.__module__
    return function  # type: ignore[no-any-return]
