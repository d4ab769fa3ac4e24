"""What a region's inputs will be for given arguments, found without running the function."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numba.core import ir

from ..scop.expr import FLOATS, Expr, const
from .finder import Found
from .lowering.blocks import control_flow
from .lowering.scalars import Code
from .lowering.variables import user_name

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.neg)


@dataclass(frozen=True)
class _Fresh:
    """An array that the function allocates."""

    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return reduce(operator.mul, self.shape, 1)

    def copy(self) -> _Fresh:
        return self

    def __len__(self) -> int:
        return self.shape[0]


def first_values(code: Code, arguments: Sequence[object]) -> dict[str, Any]:
    """The first value of each variable that is an argument, a size or a new array."""
    values: dict[str, Any] = {}
    for label in control_flow(code.blocks).order:
        for assignment in code.blocks[label].find_insts(ir.Assign):
            with suppress(LookupError, ArithmeticError, AttributeError, TypeError):
                values.setdefault(assignment.target.name, _evaluate(assignment.value, values, arguments))
    return values


def _evaluate(node: Any, values: Mapping[str, Any], arguments: Sequence[object]) -> Any:
    """Raises `LookupError` for whatever depends on the elements of an array."""
    if isinstance(node, ir.Arg):
        return arguments[node.index]
    if isinstance(node, ir.Const | ir.Global | ir.FreeVar):
        return node.value
    if isinstance(node, ir.Var):
        return values[node.name]
    match getattr(node, "op", None):
        case "getattr":
            owner = values[node.value.name]
            return getattr(_Fresh(owner.shape) if node.attr == "copy" else owner, node.attr)
        case "build_tuple":
            return tuple(values[item.name] for item in node.items)
        case "exhaust_iter" | "static_getitem" if isinstance(whole := values[node.value.name], tuple):
            return whole if node.op == "exhaust_iter" else whole[node.index]
        case "binop" | "unary" if node.fn in _ARITHMETIC:
            sides = [values[side.name] for side in ((node.lhs, node.rhs) if node.op == "binop" else (node.value,))]
            if all(isinstance(side, int | np.integer) for side in sides):
                return node.fn(*sides)
        case "call":
            function = values[node.func.name]
            if isinstance(getattr(function, "__self__", None), _Fresh):
                return function()
            first = values[node.args[0].name]
            if function is len:
                return len(first)
            if any(function is each for each in (np.empty, np.zeros, np.ones, np.full)):
                return _Fresh(first if isinstance(first, tuple) else (first,))
            if any(function is each for each in (np.empty_like, np.zeros_like, np.ones_like, np.full_like, np.copy)):
                return _Fresh(first.shape)
    raise LookupError


def known_inputs(found: Found, values: Mapping[str, Any]) -> dict[Expr, Expr]:
    interface = found.lowered.source.interface
    named = {user_name(name): values[name] for name in reversed(found.lowered.inputs) if name in values}
    known: dict[Expr, Any] = {}
    for scalar in interface.inputs[: len(interface.scalars)]:
        if isinstance(value := named.get(scalar.value), int | np.integer | np.bool_) and scalar.type not in FLOATS:
            known[scalar] = int(value)
    arrays = [named.get(buffer.name) for buffer in interface.buffers]
    arrays[len(arrays) - len(found.lowered.constants) :] = (value for value, _ in found.lowered.constants)
    for buffer, array in zip(interface.buffers, arrays, strict=True):
        if isinstance(array, np.ndarray):
            known |= zip(buffer.placement, (array.ctypes.data, *array.shape, *array.strides), strict=True)
        elif isinstance(array, _Fresh):
            known |= zip(buffer.shape, array.shape, strict=True)
    return {name: const(int(value), name.type) for name, value in known.items()}
