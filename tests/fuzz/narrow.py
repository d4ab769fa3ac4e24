"""Any program with some of its arrays as floats of 16 or 8 bits.

numba refuses those. It gets float32 arrays with the same values, and the source with each store rounded explicitly.
"""

import ast
import math
from dataclasses import replace
from functools import cache

import numba
import numpy as np

from tests.support.narrow import TYPES, cast, every_pattern

FORMATS = {dtype.__name__: dtype for dtype in TYPES}
_READING_ATTRIBUTES = ("max", "mean", "min", "shape", "size", "sum")


@cache
def rounder(name):
    """To the nearest value of a format, as a float32. It only compares, and so leaves the inexact flag alone."""
    values = cast(every_pattern(FORMATS[name]), np.float64)
    values = values[: np.isfinite(values).argmin() + 1]  # up to what an overflow gives
    steps = np.r_[values[:-1], 2 * values[-2] - values[-3]]
    ties, values = (steps[1:] + steps[:-1]) / 2, values.astype(np.float32)

    @numba.vectorize(["float32(float64)"])
    def rounded(x):
        if math.isnan(x):
            return x
        k = np.searchsorted(ties, abs(x))
        is_odd_tie = k % 2 == 1 and k < len(ties) and ties[k] == abs(x)
        return math.copysign(values[k + is_odd_tie], x)

    return rounded


def _root(node):
    return _root(node.value) if isinstance(node, ast.Subscript) else getattr(node, "id", None)


class _Explicit(ast.NodeTransformer):
    def __init__(self, formats):
        self._formats = formats

    def _rounded(self, target, value):
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            return ast.Tuple([self._rounded(*pair) for pair in zip(target.elts, value.elts, strict=True)])
        name = self._formats.get(_root(target))
        return ast.Call(ast.Name(name), [value], []) if name else value

    def visit_Assign(self, node):
        return ast.Assign(node.targets, self._rounded(node.targets[0], node.value), lineno=0)

    def visit_AugAssign(self, node):
        if _root(node.target) not in self._formats:
            return node
        return self.visit_Assign(ast.Assign([node.target], ast.BinOp(node.target, node.op, node.value)))


def explicit_source(source, arrays):
    """In it, the name of a format is its `rounder`."""
    formats = {array.name: array.dtype for array in arrays if array.dtype in FORMATS}
    return ast.unparse(_Explicit(formats).visit(ast.parse(source))) if formats else source


def _is_plainly_used(name, array, program, parents):
    """Whether this use of an array leaves it no other name, and is no store that `_Explicit` would miss."""
    node, rank = name, 1 if array.layout == "flat" else len(array.axes)
    while isinstance(parent := parents[node], ast.Subscript) and parent.value is node:
        node, items = parent, getattr(parent.slice, "elts", [parent.slice])
        names = {each.name for each in program.arrays}
        rank -= sum(not isinstance(each, ast.Slice) and getattr(each, "id", None) not in names for each in items)
        rank += 2 * sum(isinstance(each, ast.Constant) and each.value in (None, ...) for each in items)
    if isinstance(node.ctx, ast.Store):  # a prange promises nothing about updates that round
        if node is name or program.parallel:
            return False
        if isinstance(parent, ast.Tuple):
            return isinstance(getattr(parents[parent], "value", None), ast.Tuple)
        return not isinstance(parent.value, ast.Tuple | ast.List) and len(getattr(parent, "targets", ())) < 2
    if isinstance(parent, ast.Assign) and isinstance(parent.targets[0], ast.Subscript):
        return True
    is_measured = isinstance(parent, ast.Call) and ast.unparse(parent.func) == "len"
    is_computed = isinstance(parent, ast.BinOp | ast.Compare | ast.UnaryOp | ast.AugAssign)
    return not rank or is_measured or is_computed or getattr(parent, "attr", None) in _READING_ATTRIBUTES


def narrowed(program, rng):
    tree = ast.parse(program.source)
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    usual = rng.choice(list(FORMATS))

    def changed(array):
        uses = (node for node in parents if isinstance(node, ast.Name) and node.id == array.name)
        if "float" not in array.dtype:
            return array
        if rng.random() < 0.8 and all(_is_plainly_used(use, array, program, parents) for use in uses):
            return replace(array, dtype=usual if rng.random() < 0.7 else rng.choice(list(FORMATS)))
        return array

    source = program.source.replace("np.float32(", f"{usual}(", rng.choice((0, 1)))
    return replace(program, source=source, arrays=tuple(map(changed, program.arrays)))
