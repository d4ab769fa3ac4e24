"""A dependence that is in the way, told by one pair of iterations."""

from __future__ import annotations

import islpy as isl

from ..scop.dependences import Dependence
from ..scop.model import Access
from .nesting import Pairs
from .tree import Block, Tree

_PARAM, _SET = isl.dim_type.param, isl.dim_type.set
_SMALL = 64
_VERBS = {(True, True): "writes", (True, False): "reads", (False, True): "may write", (False, False): "may read"}
"""By whether an access is exact, and whether it writes."""


def witness(tree: Tree, dependence: Dependence, pairs: Pairs) -> str:
    """Such as: line 5 writes `A[1, 2]` in iteration (i=1, j=2), and then line 5 reads it in iteration (i=2, j=1)."""
    first, second = dependence.first, dependence.second
    touched = pairs.source.widened(first.relation, isl.dim_type.in_).reset_tuple_id(isl.dim_type.out)
    also = pairs.sink.widened(second.relation, isl.dim_type.in_).reset_tuple_id(isl.dim_type.out)
    relation = pairs.relation
    elements = relation.domain_map().apply_range(touched).intersect(relation.range_map().apply_range(also))
    values = _small_point(elements.wrap().flatten())
    middle = len(pairs.source.variables)
    end = middle + len(pairs.sink.variables)
    earlier, later = _iteration(tree, pairs.source, values[:middle]), _iteration(tree, pairs.sink, values[middle:end])
    verbs = [_VERBS[access.exact, access.writes] for access in (first, second)]
    return (
        f"line {pairs.source.statement.line_of(first)} {verbs[0]} {_element(tree, first, values[end:])}{earlier}, "
        f"and then line {pairs.sink.statement.line_of(second)} {verbs[1]} it{later}{_remark(tree, dependence)}"
    )


def _small_point(points: isl.Set) -> list[int]:
    """The first point at small sizes, or else any."""
    count = points.dim(_SET)
    points = points.move_dims(_SET, count, _PARAM, 0, points.dim(_PARAM))
    for least in (0, -_SMALL):
        box = points
        for k in range(points.dim(_SET)):
            box = box.lower_bound_val(_SET, k, least).upper_bound_val(_SET, k, _SMALL)
        if not box.is_empty():
            for k in range(count):  # `lexmin` fails on some sets with divisions
                greatest = box.dim_max_val(k)
                box = box.fix_val(_SET, k, box.dim_min_val(k) if greatest.is_pos() else greatest)
            points = box
            break
    point = points.sample_point()
    return [point.get_coordinate_val(_SET, k).to_python() for k in range(count)]


def _iteration(tree: Tree, block: Block, values: list[int]) -> str:
    shown = [
        f"{tree.labels[name]}={-value if name in tree.backwards else value}"
        for loop, name, value in zip(block.statement.loops, block.variables, values, strict=False)
        if loop.line
    ]
    return f" in iteration ({', '.join(shown)})" if shown else ""


def _element(tree: Tree, access: Access, subscripts: list[int]) -> str:
    array, name = tree.scop.arrays[access.array], tree.array_name(access.array)
    if not array.extents:
        return f"`{name}`"
    if not access.relation.is_single_valued():
        return f"an element of `{name}`"
    rank = array.buffer.rank if array.buffer else len(array.extents)
    return f"`{name}[{', '.join(map(str, subscripts[array.scope :][:rank]))}]`"


def _remark(tree: Tree, dependence: Dependence) -> str:
    reduction = dependence.first.reduction
    if not dependence.commutes or not reduction or len(reduction.replaces) < 2:
        return ""
    if reduction.op == "select" or reduction.narrows:
        return " (in a schedule, this kind of minimum or maximum keeps its order)"
    is_kept = tree.exact and reduction.reorders_rounding
    return " (`exact=True` keeps the order of a floating-point reduction)" if is_kept else ""
