"""Find the loops that are unrolled because their index picks an array from a tuple.

for d in range(len(axes)): f(axes[d])   ->   f(axes[0]); f(axes[1])
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from numba.core import ir, types

from .blocks import assignments, op_of
from .scalars import Code, is_plain

MOST_COPIES = 16
"""Compile time grows with each. A longer loop stays on the host, where the nests in it are compiled once."""


@dataclass(frozen=True)
class _Pick:
    variable: str
    length: int
    """Of the tuple if the variable is the subscript itself, and else 0."""


class Picks:
    """The backward slice of a function from the subscripts of its tuples of arrays."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self.iterators: dict[str, int] = {}
        """The variables of the iterators whose items reach a subscript, with the `length` of that pick."""
        self.parameters: dict[int, int] = {}
        """The same for parameters, by position."""
        statements = assignments(code.blocks)
        definitions = defaultdict(list)
        for each in statements:
            definitions[each.target.name].append(each.value)
        todo, seen = [pick for each in statements for pick in self._picks(each.value)], set()
        while todo:
            if (pick := todo.pop()) not in seen:
                seen.add(pick)
                todo += (source for value in definitions[pick.variable] for source in self._sources(value, pick.length))

    def _has_arrays(self, variable: Any) -> bool:
        return isinstance(type := self._code.typemap[variable.name], types.BaseTuple) and not is_plain(type)

    def _picks(self, value: Any) -> Iterator[_Pick]:
        typemap = self._code.typemap
        if op_of(value) == "getitem" and self._has_arrays(value.value):
            yield _Pick(value.index.name, len(typemap[value.value.name]))
        elif op_of(value) == "call" and any(map(self._has_arrays, value.list_vars())):
            callee, signature = typemap[value.func.name], self._code.calltypes.get(value)
            compiled = isinstance(callee, types.Dispatcher) and callee.dispatcher.overloads.get(tuple(signature.args))
            if compiled and (code := Code.kept_by(compiled)):
                names = list(signature.pysig.parameters)
                given = dict(zip(names, value.args, strict=False)) | dict(value.kws)
                lengths = {names[position]: length for position, length in Picks(code).parameters.items()}
                yield from (_Pick(given[name].name, length) for name, length in lengths.items() if name in given)

    def _sources(self, value: Any, length: int) -> list[_Pick]:
        if isinstance(value, ir.Var):
            return [_Pick(value.name, length)]
        if isinstance(value, ir.Arg):
            self.parameters[value.index] = max(length, self.parameters.get(value.index, 0))
        match op_of(value):
            case "iternext":
                self.iterators[value.value.name] = max(length, self.iterators.get(value.value.name, 0))
            case "pair_first" | "exhaust_iter" | "static_getitem":
                return [_Pick(value.value.name, length)]
            case "binop" | "inplace_binop" | "unary":
                return [_Pick(operand.name, 0) for operand in value.list_vars()]
        return []
