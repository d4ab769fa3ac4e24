"""Slice out of a function the assignments that decide the shapes of its arrays."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import numba
import numpy as np
from numba.core import ir

from ..call.shape_eval import FAILURES, ShapeEvaluator, Step, sizes_in
from .lowering.blocks import control_flow
from .lowering.scalars import Code

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.neg)
_CALLS = {
    "len": (len,),
    "same": (enumerate, zip),  # only their lengths are asked for
    "new": (np.empty, np.zeros, np.ones, np.full),
    "like": (np.empty_like, np.zeros_like, np.ones_like, np.full_like, np.copy),
}


def slice_shapes(code: Code) -> ShapeEvaluator:
    constants: dict[str, Any] = {}
    steps, order = [], control_flow(code.blocks).order
    for assignment in (each for label in order for each in code.blocks[label].find_insts(ir.Assign)):
        name, node = assignment.target.name, assignment.value
        try:
            constants.setdefault(name, value := _constant(node, constants))
            steps.append(Step(name, "constant", detail=sizes_in(value)))
        except FAILURES:
            steps += filter(None, [_step(name, node, constants)])
    return ShapeEvaluator(tuple(steps))


def _constant(node: Any, constants: Mapping[str, Any]) -> Any:
    if isinstance(node, ir.Const | ir.Global | ir.FreeVar):
        return node.value
    if isinstance(node, ir.Var):
        return constants[node.name]
    if node.op == "getattr" and node.attr != "copy":
        return getattr(constants[node.value.name], node.attr)
    raise LookupError


def _step(name: str, node: Any, constants: Mapping[str, Any]) -> Step | None:
    if isinstance(node, ir.Arg):
        return Step(name, "argument", detail=node.index)
    if isinstance(node, ir.Var):
        return Step(name, "same", (node.name,))
    match getattr(node, "op", None):
        case "getattr":
            return Step(name, "attribute", (node.value.name,), node.attr)
        case "build_tuple":
            return Step(name, "tuple", tuple(item.name for item in node.items))
        case "getiter":
            return Step(name, "same", (node.value.name,))
        case "exhaust_iter":
            return Step(name, "item", (node.value.name,), slice(None))
        case "static_getitem" if isinstance(node.index, int | slice):
            return Step(name, "item", (node.value.name,), node.index)
        case "binop" | "unary" if node.fn in _ARITHMETIC:
            sides = (node.lhs, node.rhs) if node.op == "binop" else (node.value,)
            return Step(name, "arithmetic", tuple(side.name for side in sides), node.fn)
        case "call" if node.func.name not in constants:
            return Step(name, "method", (node.func.name,))
        case "call" if any(constants[node.func.name] is each for each in (range, numba.prange)):
            return Step(name, "range", tuple(each.name for each in node.args))
        case "call" if node.args:
            for op, functions in _CALLS.items():
                if any(constants[node.func.name] is each for each in functions):
                    return Step(name, op, (node.args[0].name,))
    return None
