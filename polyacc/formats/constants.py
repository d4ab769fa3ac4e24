"""A global array in the text formats. Its elements become Python objects only a few at a time."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..files import Malformed, shortened
from .kinds import read_number
from .syntax import arguments, callee, fault, literal

MOST_WRITTEN_BYTES = 64 << 20
"""No text that is longer is within the limit on code, as each row of a constant counts towards that."""

_ELEMENTS: Mapping[str, Any] = {"b": int, "i": int, "u": int, "f": float, "c": complex}
_AT_ONCE = 1 << 16
_PIECE = re.compile(rf".{{1,{_AT_ONCE}}}\S*", re.DOTALL)
_ROW = re.compile(r"(\S.{0,109}) ")


def format_constant(name: str, array: NDArray[Any]) -> str:
    """Raises `Malformed` for one that could not be read again."""
    lines, size = [f"{name} = constant({array.shape}, {array.dtype},"], 0
    for row in _rows(array.view(np.uint8) if array.dtype == bool else array):
        lines.append(f"    '{row} '")
        if (size := size + len(lines[-1])) > MOST_WRITTEN_BYTES:
            raise Malformed(f"the global array `{name}` is too large for a file. Pass it as an argument")
    return "\n".join([*lines, ")"])


def _rows(array: NDArray[Any]) -> Iterator[str]:
    last = ""
    for start in range(0, array.size, _AT_ONCE):
        elements = " ".join(map(repr, array.flat[start : start + _AT_ONCE].tolist()))
        *full, last = _ROW.findall(f"{last} {elements} ")
        yield from full
    yield last


def read_constant(node: ast.stmt) -> tuple[str, NDArray[Any]]:
    match node:
        case ast.Assign([ast.Name(name)], value) if callee(value) == "constant":
            given = arguments(value, "shape", "type", "elements")
            dtype, text = read_number(given["type"]).numpy, literal(given["elements"], str)
            words = (word for piece in _PIECE.finditer(text) for word in piece[0].split())
            try:
                elements = np.fromiter(map(_ELEMENTS.get(dtype.kind, float), words), dtype)
                return name, elements.reshape(literal(given["shape"], tuple))
            except (ValueError, TypeError, OverflowError) as error:
                raise fault(node, f"the elements of `{name}` are wrong: {shortened(error)}") from None
    raise fault(node, "{} does not belong in this file")
