"""What a region's inputs will be for given arguments, found without running the function."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, SupportsInt, TypeGuard

import numpy as np

from ...scop.expr import FLOATS, Expr, Substitution, const
from ...scop.interface import Interface
from ...tuples import named_leaves
from .members import Member

FAILURES = (LookupError, ArithmeticError, AttributeError, TypeError, ValueError)


@dataclass(frozen=True)
class _Fresh:
    """An array that the function allocates or has as a constant."""

    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def copy(self) -> _Fresh:
        return self

    def __len__(self) -> int:
        return self.shape[0]


@dataclass(frozen=True)
class Step:
    """`target = op(*operands)`, with a `detail` such as the attribute or the operator."""

    target: str
    op: str
    operands: tuple[str, ...] = ()
    detail: Any = None


@dataclass(frozen=True)
class ShapeEvaluator:
    """The assignments of a function that pass on arguments, compute sizes or make arrays, as plain data."""

    steps: tuple[Step, ...]

    def first_values(self, arguments: Sequence[object], given: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The first value of each variable that does not depend on the elements of an array, or that is `given`."""
        values = dict(given or {})
        for step in self.steps:
            with suppress(*FAILURES):
                values.setdefault(step.target, _evaluate(step, [values[name] for name in step.operands], arguments))
        return values


def sizes_in(constant: object) -> object:
    """A constant's integers and shapes. The rest is dropped, as it may be large or impossible to pickle."""
    if isinstance(constant, tuple):
        return tuple(map(sizes_in, constant))
    if isinstance(constant, np.ndarray | _Fresh):
        return _Fresh(constant.shape)
    return int(constant) if _is_integer(constant) else None


def shapes_in(value: object) -> Iterator[tuple[int, ...]]:
    """Of the arrays among some of the evaluator's values."""
    leaves = (leaf for _, leaf in named_leaves("", value))
    return (leaf.shape for leaf in leaves if isinstance(leaf, np.ndarray | _Fresh))


def _is_integer(value: object) -> TypeGuard[SupportsInt]:
    """NumPy counts a time span among the integers."""
    return isinstance(value, int | np.integer | np.bool_) and not isinstance(value, np.timedelta64)


def _evaluate(step: Step, operands: Sequence[Any], arguments: Sequence[object]) -> Any:
    first: Any = operands[0] if operands else None
    match step.op:
        case "constant":
            return step.detail
        case "argument":
            return arguments[step.detail]
        case "same":
            return first
        case "attribute":
            return getattr(_Fresh(first.shape) if step.detail == "copy" else first, step.detail)
        case "tuple":
            return tuple(operands)
        case "item" if isinstance(first, tuple):
            return first[step.detail]
        case "arithmetic" if all(map(_is_integer, operands)):
            return step.detail(*operands)
        case "method" if isinstance(first.__self__, _Fresh):
            return first()
        case "len":
            return len(first)
        case "range":
            return range(*operands)
        case "new":
            return _Fresh(tuple(map(operator.index, first if isinstance(first, tuple) else (first,))))
        case "like":
            return _Fresh(first.shape)
    raise LookupError


@dataclass(frozen=True)
class Sources:
    """Where the inputs of a region come from."""

    variables: tuple[str, ...]
    constants: tuple[tuple[int, ...], ...]
    """The shapes of the global arrays, which are the arguments that follow the variables."""
    members: tuple[tuple[str, Member], ...]
    """Each with the name that the interface has for it."""
    yields: Mapping[str, tuple[Expr, ...]]
    """The shapes of the new buffers, which are the last."""
    results: Mapping[str, str]
    """The buffer that each of some variables is afterwards."""
    derived: Mapping[Expr, Expr]

    def known_results(self, interface: Interface, known: Mapping[Expr, Expr]) -> dict[str, Any]:
        shapes = {each.name: [known.get(extent) for extent in each.shape] for each in interface.buffers}
        complete = ((variable, shapes[name]) for variable, name in self.results.items() if all(shapes[name]))
        return {variable: _Fresh(tuple(each.value for each in shape if each)) for variable, shape in complete}

    def known_inputs(self, interface: Interface, values: Mapping[str, Any]) -> dict[Expr, Expr]:
        arguments = [*map(values.get, self.variables), *map(_Fresh, self.constants)]
        members = ((name, member) for name, member in reversed(self.members) if not member.blank)
        given = ((name, member.in_value(arguments[member.argument])) for name, member in members)
        named = dict(leaf for name, value in given for leaf in named_leaves(name, value))
        known: dict[Expr, Any] = {}
        for scalar in interface.inputs[: len(interface.scalars)]:
            if _is_integer(value := named.get(scalar.value)) and scalar.type not in FLOATS:
                known[scalar] = int(value)
        buffers = [buffer for buffer in interface.buffers if not buffer.is_new]
        for buffer in buffers:
            if isinstance(array := named.get(buffer.name), np.ndarray):
                known |= zip(buffer.placement, (array.ctypes.data, *array.shape, *array.strides), strict=True)
            elif isinstance(array, _Fresh):
                known |= zip(buffer.shape, array.shape, strict=True)
        known = {name: const(int(value), name.type) for name, value in known.items()}
        derived = zip(self.derived, map(Substitution(known), self.derived.values()), strict=True)
        known |= {name: value for name, value in derived if value.op == "const"}
        for buffer in interface.buffers[len(buffers) :]:
            shape = zip(buffer.shape, map(Substitution(known), self.yields[buffer.name]), strict=True)
            known |= {name: extent for name, extent in shape if extent.op == "const"}
        return known
