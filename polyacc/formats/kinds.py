"""The types of arguments and results, spelled as numba's signatures have them."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ..runtime.dtypes import dtype_named
from ..scop.interface import Buffer
from ..scop.narrow import NARROW_FLOATS
from ..tuples import named_leaves
from .syntax import fault

MACHINE_TYPES = {
    "bool": "i1",
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    "float32": "float",
    "float64": "double",
}
"""The types of expressions. Their integers have no sign: the operations do."""
_DTYPES = {
    **MACHINE_TYPES,
    **{f"uint{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    "complex64": "float",
    "complex128": "double",
}
_SYNONYMS = {
    **{f"{name[0]}{int(bits[0]) // 8}": name for name in _DTYPES if (bits := re.search(r"\d+", name))},
    **dict.fromkeys(("b1", "boolean", "bool_"), "bool"),
    "intp": "int64",
    "uintp": "uint64",
    "intc": "int32",
    "double": "float64",
    "f2": "float16",
}
_DTYPES |= {name: format.storage for name, format in NARROW_FLOATS.items()}
_MOST_AXES = 32


@dataclass(frozen=True)
class Number:
    dtype: str
    """NumPy's name."""

    @property
    def type(self) -> str:
        return _DTYPES[self.dtype]

    @property
    def numpy(self) -> np.dtype[Any]:
        return dtype_named(self.dtype)

    @property
    def parts(self) -> int:
        return 2 if self.dtype.startswith("complex") else 1


@dataclass(frozen=True)
class Array:
    element: Number
    rank: int
    layout: str

    def buffer(self, name: str) -> Buffer:
        stored = "i8" if self.element.dtype == "bool" else self.element.type
        return Buffer(name, stored, self.rank, self.layout, self.element.parts)


Kind: TypeAlias = "Number | Array | tuple[Kind, ...] | None"


def leaves(name: str, kind: Kind) -> Iterator[tuple[str, Number | Array]]:
    """The arrays and the real numbers in a value, as `t[0]`, `t[1][0]` and so on."""
    for path, leaf in named_leaves(name, kind):
        if isinstance(leaf, Number) and leaf.parts > 1:
            yield from named_leaves(path, (Number("float32" if leaf.type == "float" else "float64"),) * leaf.parts)
        elif leaf:
            yield path, leaf


def format_tuple(items: Iterable[str]) -> str:
    listed = list(items)
    return f"({listed[0]},)" if len(listed) == 1 else f"({', '.join(listed)})"


def format_kind(kind: Kind) -> str:
    if isinstance(kind, tuple):
        return format_tuple(map(format_kind, kind))
    if not isinstance(kind, Array):
        return kind.dtype if kind else "None"
    contiguous = {"C": kind.rank - 1, "F": 0}.get(kind.layout)
    axes = ("::1" if axis == contiguous else ":" for axis in range(kind.rank))
    return f"{kind.element.dtype}[{', '.join(axes) or '()'}]"


def read_kind(node: ast.expr) -> Kind:
    match node:
        case ast.Constant(None):
            return None
        case ast.Tuple(items):
            return tuple(map(read_kind, items))
        case ast.Subscript(element, index):
            axes = [ast.unparse(axis) for axis in (index.elts if isinstance(index, ast.Tuple) else [index])]
            rest = [":"] * (len(axes) - 1)
            for layout, wanted in (("C", [*rest, "::1"]), ("F", ["::1", *rest]), ("A", [*rest, ":"])):
                if axes in ([], wanted) and len(axes) <= _MOST_AXES:
                    return Array(read_number(element), len(axes), layout)
            raise fault(node, "{} is no type of array. Write `float64[:, ::1]`, `float64[::1, :]` or `float64[:, :]`")
    return read_number(node)


def read_number(node: ast.expr) -> Number:
    name = _SYNONYMS.get(node.id, node.id) if isinstance(node, ast.Name) else None
    if name not in _DTYPES:
        raise fault(node, f"{{}} is no type of number. The types are {', '.join(_DTYPES)}")
    return Number(str(name))
