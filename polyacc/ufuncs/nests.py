"""The loop nest around the body of a ufunc, as a Python function. For "(n),()->(n)" it may be:

def scale(rows, factor):
    n0, n1 = rows.shape[0], factor.shape[1]
    out = np.empty((n0, n1, rows.shape[2]), t2)
    for i0 in range(n0):
        for i1 in range(n1):
            body(rows[i0, 0], t1(factor[0, i1]), out[i0, i1])
    return out
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .writing import parameters_of, written


@dataclass(frozen=True)
class Operand:
    dtype: np.dtype[Any]
    """That of the caller's array, or of the one that the nest makes."""
    inner: np.dtype[Any]
    """That which the body has."""
    axes: tuple[int | None, ...]
    """The loop of each loop axis, or None for one that is broadcast."""
    core: tuple[str, ...]
    is_array_inside: bool
    """The body of a generalised ufunc takes an array of one element for an output with no core axes."""
    is_number: bool = False
    is_new: bool = False
    is_written: bool = False


@dataclass(frozen=True)
class Nest:
    """It has no sizes, so all calls that broadcast alike share one compilation."""

    operands: tuple[Operand, ...]
    order: tuple[int, ...]
    """The loops from the outermost on."""
    is_elementwise: bool
    """Whether the body returns the one output."""

    def function(self, model: Callable[..., Any], body: Any) -> Callable[..., Any]:
        """It takes the operands that are not new, and returns those that are."""
        names = parameters_of(model)
        if self.is_elementwise:
            names.append("out" + "_" * max(len(name) - 2 if name.startswith("out") else 0 for name in names))
        named = list(zip(names, self.operands, strict=True))
        scope = {f"t{k}": operand.inner.type for k, operand in enumerate(self.operands)}
        parameters = [name for name, operand in named if not operand.is_new]
        return written(model, parameters, list(self._lines(named)), {**scope, "body": body})

    def _lines(self, named: Sequence[tuple[str, Operand]]) -> Iterator[str]:
        extents = _extents(named)
        yield from (f"n{loop} = {extents[loop]}" for loop in self.order)
        args, copied_back = [], []
        for k, (name, operand) in enumerate(named):
            if operand.is_new:
                yield f"{name} = {self._allocation(operand, f't{k}', extents)}"
            if operand.is_array_inside and (operand.is_number or operand.dtype != operand.inner):
                yield f"cast_{name} = " + (f"np.full(1, {name})" if operand.is_number else f"{name}.astype(t{k})")
                if operand.is_written:
                    copied_back.append(f"{name}[...] = cast_{name}")
                name = f"cast_{name}"
            part = _part(name, operand)
            is_converted = operand.dtype != operand.inner and not (operand.is_array_inside or operand.is_written)
            args.append(f"t{k}({part})" if is_converted else part)
        for depth, loop in enumerate(self.order):
            yield "    " * depth + f"for i{loop} in range(n{loop}):"
        target = f"{args.pop()} = " if self.is_elementwise else ""
        yield "    " * len(self.order) + f"{target}body({', '.join(args)})"
        yield from copied_back
        new = [name for name, operand in named if operand.is_new]
        yield f"return {', '.join(new)}"

    def _allocation(self, operand: Operand, dtype: str, extents: dict[int | str, str]) -> str:
        """The loop axes lie in memory in the order of the loops, and the core axes innermost."""
        shape = [*(f"n{loop}" for loop in self.order), *(extents[name] for name in operand.core)]
        made = f"np.empty(({''.join(f'{extent}, ' for extent in shape)}), {dtype})"
        axes = (*map(self.order.index, range(len(self.order))), *range(len(self.order), len(shape)))
        return made if list(axes) == sorted(axes) else f"{made}.transpose({axes})"


def _extents(named: Sequence[tuple[str, Operand]]) -> dict[int | str, str]:
    """For each loop and each core dimension, the first operand's axis that has it."""
    extents: dict[int | str, str] = {}
    for name, operand in named:
        axes: list[int | str | None] = [] if operand.is_new else [*operand.axes, *operand.core]
        for position, axis in enumerate(axes):
            if axis is not None:
                extents.setdefault(axis, f"{name}.shape[{position}]")
    return extents


def _part(name: str, operand: Operand) -> str:
    """What the body gets of an operand in one iteration."""
    subscripts = ["0" if loop is None else f"i{loop}" for loop in operand.axes]
    if operand.is_number or (operand.core and not subscripts):
        return name
    if operand.is_array_inside and not operand.core:
        return f"{name}[{', '.join(subscripts)}, None]" if subscripts else f"{name}.reshape(1)"
    return f"{name}[{', '.join(subscripts) or '()'}]"
