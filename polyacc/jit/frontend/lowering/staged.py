"""Numbers and matrices whose operators emit code, so that an algorithm can be written as if it ran here.

One text then serves twice: with `Registers` its loops run while lowering and leave straight-line code, and with
`Scratch` they become loops of the region.
"""

from __future__ import annotations

import copy
import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba.core import cgutils, types

from .markers import Int
from .scalars import ScalarLowering
from .values import TEMPORARY, Elements, View

Index = Any
"""A Python integer in an unrolled loop, and an `Int` in any other."""


def _operator(function: Any) -> Callable[..., Number]:
    def apply(first: Number, *others: Number | float) -> Number:
        operands = [first, *(each if isinstance(each, Number) else first.like(each) for each in others)]
        return Number(first.scalars, *first.scalars.apply(function, [(each.value, each.type) for each in operands]))

    return apply


@dataclass(frozen=True, eq=False)
class Number:
    scalars: ScalarLowering
    value: Any
    type: Any

    __add__, __sub__, __mul__ = map(_operator, (operator.add, operator.sub, operator.mul))
    __truediv__, __neg__ = _operator(np.divide), _operator(operator.neg)
    __lt__, __gt__, equals = map(_operator, (operator.lt, operator.gt, operator.eq))
    __and__, __or__ = _operator(operator.and_), _operator(operator.or_)
    sqrt, _conjugate, _absolute = map(_operator, (np.sqrt, np.conj, abs))

    def like(self, constant: float) -> Number:
        return Number(self.scalars, self.scalars.context.get_constant(self.type, constant), self.type)

    def to(self, type: Any) -> Number:
        return Number(self.scalars, self.scalars.convert(self.value, self.type, type), type)

    @property
    def is_complex(self) -> bool:
        return isinstance(self.type, types.Complex)

    def _part(self, k: int) -> Number:
        return Number(self.scalars, self.scalars.builder.extract_value(self.value, k), self.type.underlying_float)

    @property
    def real(self) -> Number:
        return self._part(0) if self.is_complex else self

    @property
    def conjugate(self) -> Number:
        return self._conjugate() if self.is_complex else self

    @property
    def magnitude(self) -> Number:
        """LAPACK's measure of a pivot, which needs no square root."""
        return self._part(0).magnitude + self._part(1).magnitude if self.is_complex else self._absolute()

    def choose(self, yes: Number, no: Number) -> Number:
        return Number(self.scalars, self.scalars.builder.select(self.value, yes.value, no.value), yes.type)

    def require(self) -> None:
        """Unless this truth value holds, numba takes over."""
        self.scalars.markers.trap_if(~self.scalars.markers.int(self.value))


class Variable:
    """A number that a loop hands from one iteration to the next."""

    def __init__(self, initial: Number) -> None:
        self._like, self._slot = initial, cgutils.alloca_once_value(initial.scalars.builder, initial.value)

    @property
    def value(self) -> Number:
        return Number(self._like.scalars, self._like.scalars.builder.load(self._slot), self._like.type)

    @value.setter
    def value(self, number: Number) -> None:
        number.scalars.builder.store(number.to(self._like.type).value, self._slot)


class Matrix(ABC):
    """A copy of an array with two axes."""

    rows: Index
    columns: Index

    def __init__(self, scalars: ScalarLowering, dtype: Any) -> None:
        self.scalars, self.dtype = scalars, dtype

    def number(self, constant: float) -> Number:
        return Number(self.scalars, self.scalars.context.get_constant(self.dtype, constant), self.dtype)

    @abstractmethod
    def range(self, start: Index, stop: Index) -> Iterator[Index]: ...

    @abstractmethod
    def __getitem__(self, position: tuple[Index, Index]) -> Number: ...

    @abstractmethod
    def __setitem__(self, position: tuple[Index, Index], number: Number) -> None: ...

    @abstractmethod
    def store(self, target: View) -> None:
        """Copy it to an array of its first shape."""

    @abstractmethod
    def copy(self) -> Matrix: ...


class Registers(Matrix):
    """Padded to a constant order with the identity, which changes neither a solution nor a determinant."""

    def __init__(self, scalars: ScalarLowering, array: Elements, order: int) -> None:
        super().__init__(scalars, array.dtype)
        self.rows, self.columns = (min(extent.constant or order, order) for extent in array.shape)
        self._cells = {}
        for i, j in itertools.product(range(self.rows), range(self.columns)):
            cell = Variable(self.number(float(i == j)))
            with self._if_inside(array, i, j) as position:
                cell.value = Number(scalars, array.read(position), array.dtype)
            self._cells[i, j] = cell.value

    @contextmanager
    def _if_inside(self, array: Elements, i: int, j: int) -> Iterator[list[Int]]:
        markers = self.scalars.markers
        with markers.builder.if_then(((array.shape[0] > i) & (array.shape[1] > j)).value):
            yield [markers.int(i), markers.int(j)]

    def range(self, start: Index, stop: Index) -> Iterator[Index]:
        return iter(range(start, stop))

    def __getitem__(self, position: tuple[Index, Index]) -> Number:
        return self._cells[position]

    def __setitem__(self, position: tuple[Index, Index], number: Number) -> None:
        self._cells[position] = number.to(self.dtype)

    def store(self, target: View) -> None:
        for (i, j), number in self._cells.items():
            with self._if_inside(target, i, j) as position:
                target.write(position, number.value)

    def copy(self) -> Matrix:
        twin = copy.copy(self)
        twin._cells = dict(self._cells)
        return twin


class Scratch(Matrix):
    def __init__(self, scalars: ScalarLowering, array: Elements) -> None:
        super().__init__(scalars, array.dtype)
        self._view = array.copy(TEMPORARY)
        self.rows, self.columns = array.shape

    def range(self, start: Index, stop: Index) -> Iterator[Index]:
        markers = self.scalars.markers
        with markers.nest([markers.int(stop) - start]) as (count,):
            yield count + start

    def __getitem__(self, position: tuple[Index, Index]) -> Number:
        return Number(self.scalars, self._view.read([*map(self.scalars.markers.int, position)]), self.dtype)

    def __setitem__(self, position: tuple[Index, Index], number: Number) -> None:
        self._view.write([*map(self.scalars.markers.int, position)], number.to(self.dtype).value)

    def store(self, target: View) -> None:
        target.assign(self._view)

    def copy(self) -> Matrix:
        return Scratch(self.scalars, self._view)
