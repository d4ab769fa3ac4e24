"""The loop nest around the body of a ufunc, as a Python function. For the layout "(n),()->(n)" it may be:

def scale(rows, factor):
    n0 = rows.shape[0]
    n1 = factor.shape[0]
    out = np.empty((n0, n1, rows.shape[2]), t2)
    for i0 in range(n0):
        for i1 in range(n1):
            body(rows[i0, 0, :], t1(factor[i1]), out[i0, i1, :])
    return out
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from .writing import parameters_of, written

Axis = int | str | None
"""The number of the loop that goes over it, the name of a core dimension, or None if it has one element for all."""
_Named = Sequence[tuple[str, "Operand"]]


@dataclass(frozen=True)
class Operand:
    dtype: np.dtype[Any]
    """That of the caller's array, or of the one that the nest makes."""
    inner: np.dtype[Any]
    """That which the body has."""
    axes: tuple[Axis, ...] = ()
    is_array_inside: bool = False
    """The body of a generalised ufunc takes an array of one element for an output with no core axes."""
    is_number: bool = False
    is_new: bool = False
    is_written: bool = False

    def memory_order(self, loops: Sequence[int]) -> list[int]:
        """Of a new array's axes, from the outermost on: those of the loops in their order, and then the core axes."""
        ranks = [loops.index(axis) if isinstance(axis, int) else len(loops) for axis in self.axes]
        return sorted(range(len(ranks)), key=ranks.__getitem__)

    def part(self, name: str) -> str:
        """What the body gets of it in one iteration."""
        subscripts = ["0" if axis is None else ":" if isinstance(axis, str) else f"i{axis}" for axis in self.axes]
        if self.is_number or set(subscripts) == {":"}:
            return name
        if self.is_array_inside and ":" not in subscripts:
            return f"{name}[{', '.join(subscripts)}, None]" if subscripts else f"{name}.reshape(1)"
        return f"{name}[{', '.join(subscripts) or '()'}]"


@dataclass(frozen=True)
class Nest:
    """It has no sizes, so all calls that broadcast alike share one compilation."""

    operands: tuple[Operand, ...]
    order: tuple[int, ...]
    """The loops from the outermost on."""

    def taking_its_outputs(self) -> Self:
        return replace(self, operands=tuple(replace(operand, is_new=False) for operand in self.operands))

    def function(self, model: Callable[..., Any], body: Any) -> Callable[..., Any]:
        """It takes the operands that are not new, and returns those that are."""
        named = list(zip(self._names(model), self.operands, strict=True))
        extents = _extents(named)
        lines = [
            *(f"n{loop} = {extents[loop]}" for loop in self.order),
            *(f"{name} = {self._new(each, f't{k}', extents)}" for k, (name, each) in enumerate(named) if each.is_new),
            *self._statements(named),
            f"return {', '.join(name for name, operand in named if operand.is_new)}",
        ]
        scope = {"body": body, **{f"t{k}": operand.inner.type for k, operand in enumerate(self.operands)}}
        return written(model, [name for name, operand in named if not operand.is_new], lines, scope)

    def _new(self, operand: Operand, dtype: str, extents: dict[Axis, str]) -> str:
        order = operand.memory_order(self.order)
        made = f"np.empty(({''.join(f'{extents[operand.axes[axis]]}, ' for axis in order)}), {dtype})"
        if order == sorted(order):
            return made
        if order == sorted(order, reverse=True):
            return f"{made}.T"  # numba takes seconds to compile its `transpose`
        return f"{made}.transpose({tuple(map(order.index, range(len(order))))})"

    def _names(self, model: Callable[..., Any]) -> list[str]:
        raise NotImplementedError

    def _statements(self, named: _Named) -> Iterable[str]:
        raise NotImplementedError


class Elementwise(Nest):
    """A call of what `vectorize` makes."""

    def _names(self, model: Callable[..., Any]) -> list[str]:
        names, out = parameters_of(model), "out"
        while out in names:
            out += "_"
        return [*names, out]

    def _statements(self, named: _Named) -> Iterable[str]:
        *inputs, (out, result) = named
        args = (f"t{k}({operand.part(name)})" for k, (name, operand) in enumerate(inputs))
        return _loops(self.order, f"{result.part(out)} = body({', '.join(args)})")


class Generalised(Nest):
    """A call of what `guvectorize` makes. As in NumPy, an array of another type is converted as a whole."""

    def _names(self, model: Callable[..., Any]) -> list[str]:
        return parameters_of(model)

    def _statements(self, named: _Named) -> Iterator[str]:
        args, copied_back = [], []
        for k, (name, operand) in enumerate(named):
            if not operand.is_array_inside:
                args.append(f"t{k}({operand.part(name)})")
            elif operand.is_number or operand.dtype != operand.inner:
                yield f"cast_{name} = " + (f"np.full(1, {name})" if operand.is_number else f"{name}.astype(t{k})")
                args.append(operand.part(f"cast_{name}"))
                if operand.is_written:
                    copied_back.append(f"{name}[...] = cast_{name}")
            else:
                args.append(operand.part(name))
        yield from _loops(self.order, f"body({', '.join(args)})")
        yield from copied_back


class Reduction(Nest):
    """`reduce`, of an array and perhaps an initial value. The compiler finds out whether the order is free."""

    def _names(self, model: Callable[..., Any]) -> list[str]:
        return ["array", "initial", "out"] if len(self.operands) == 3 else ["array", "out"]

    def _statements(self, named: _Named) -> Iterator[str]:
        array, out, dtype = self.operands[0], self.operands[-1], f"t{len(named) - 1}"
        reduced = [loop for loop in self.order if loop not in out.axes]
        update = f"{out.part('out')} = body({out.part('out')}, t0({array.part('array')}))"
        if len(named) == 3:
            start = "initial"
        else:
            start = f"{dtype}({_first(array, reduced).part('array')})"
            update = f"if {' + '.join(f'i{loop}' for loop in reduced)} > 0: {update}"
        yield from _loops([loop for loop in self.order if loop in out.axes], f"{out.part('out')} = {start}")
        yield from _loops(self.order, update)


@dataclass(frozen=True)
class Scan(Nest):
    """`accumulate`."""

    loop: int

    def _names(self, model: Callable[..., Any]) -> list[str]:
        return ["array", "out"]

    def _statements(self, named: _Named) -> Iterator[str]:
        array, out = self.operands
        others = [loop for loop in self.order if loop != self.loop]
        first, previous = _first(array, [self.loop]), [f"i{k} - 1" if k == self.loop else f"i{k}" for k in out.axes]
        yield from _loops(others, f"{first.part('out')} = t0({first.part('array')})")
        step = f"{out.part('out')} = body(out[{', '.join(previous)}], t0({array.part('array')}))"
        yield from _loops(self.order, step, from_second=self.loop)


def _loops(order: Sequence[int], statement: str, from_second: int | None = None) -> Iterator[str]:
    for depth, loop in enumerate(order):
        yield "    " * depth + f"for i{loop} in range({int(loop == from_second)}, n{loop}):"
    yield "    " * len(order) + statement


def _first(operand: Operand, loops: Sequence[int]) -> Operand:
    """Its elements in the first iteration of these loops."""
    return replace(operand, axes=tuple(None if axis in loops else axis for axis in operand.axes))


def _extents(named: _Named) -> dict[Axis, str]:
    """For each loop and each core dimension, the first operand's axis that has it."""
    extents: dict[Axis, str] = {None: "1"}
    for name, operand in named:
        for position, axis in enumerate(() if operand.is_new else operand.axes):
            extents.setdefault(axis, f"{name}.shape[{position}]")
    return extents
