"""Split a matrix product from a reduction of its elements, as tiles need points that are independent.

for i: for j: s = a[i, :] @ b[:, j]; total += s * s   ->   t = a @ b;  for i: for j: total += t[i, j] ** 2
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations

from ...scop.affine import loop_index
from ...scop.dependences import among, nests
from ...scop.expr import TRUE
from ...scop.interface import Assumption
from ...scop.model import Scop, Statement
from ...scop.names import SourceIndex
from .reorder_policy import ReorderPolicy
from .schedule import Node, Parallel, Schedule, violated
from .scheduler import FRUGAL

_SHORT = 32
"""With fewer terms, an element is computed in less time than it takes to store it and to read it again."""
LONG_PRODUCTS = "a product whose elements are reduced has too few terms to be worth storing"


def shares_both_ways(statement: Statement) -> bool:
    """Whether its innermost loop reduces operands of which a row of points shares one, and a column another."""
    *outer, inner = (loop_index(depth).value for depth in range(statement.depth)) if statement.depth else [""]
    indices = [{name for each in access.effect.subscripts for name in each.free} for access in statement.accesses]
    operands = [each for each in indices if inner in each]
    is_reduced = any(all(inner not in s.free for s in each.updates[0].subscripts) for each in statement.reductions)
    lacks = {(x, y) for x, y in permutations(outer, 2) if any(x in each and y not in each for each in operands)}
    return is_reduced and any((y, x) in lacks for x, y in lacks)


def assume_long_products(scop: Scop, policy: ReorderPolicy) -> Scop:
    """A call with short ones gets a variant in which they are not split off."""
    for nest in nests(scop.statements) if not scop.dropped & {LONG_PRODUCTS, FRUGAL} else ():
        for product in _reduced_products(scop, nest, policy):
            first, last = scop.from_isl.bounds(product.domain, product.depth - 1)
            if (is_short := last - first + 1 < _SHORT) is not TRUE:
                long = Assumption(is_short, LONG_PRODUCTS, product.line, LONG_PRODUCTS)
                scop = replace(scop, assumptions=(*scop.assumptions, long))
    return scop


def _reduced_products(scop: Scop, nest: Sequence[Statement], policy: ReorderPolicy) -> Iterator[Statement]:
    for product in (each for each in nest if each.depth > 2 and shares_both_ways(each)):
        scalars = {each.array for each in product.stores if scop.arrays[each.array].scope == product.depth - 1}
        users = (s for s in nest if s.position > product.position and any(map(s.accesses_to, scalars)))
        totals = (each for user in users for each in user.reductions if policy.may_reorder(each))
        cells = (each.updates[0].subscripts for each in totals)
        if any(not any(s.varies_with(SourceIndex) for s in each) for each in cells):  # a total, or a histogram
            yield product


def split_products(schedule: Schedule) -> Schedule:
    """Cut each kernel after the last of its products that `assume_long_products` has found."""
    lines = {each.line for each in schedule.scop.assumptions if each.key == LONG_PRODUCTS}
    return replace(schedule, nodes=tuple(new for node in schedule.nodes for new in _split(schedule, node, lines)))


def _split(schedule: Schedule, node: Node, lines: set[int]) -> Sequence[Node]:
    if type(node) is not Parallel:
        return [node]
    ends = (k + 1 for k, each in enumerate(node.statements) if each.line in lines and shares_both_ways(each))
    if not 0 < (cut := max(ends, default=0)) < len(node.members):
        return [node]
    halves = [replace(node, members=members) for members in (node.members[:cut], node.members[cut:])]
    is_legal = all(each.same_launch for each in violated(halves, among(schedule.dependences, node.statements)))
    return halves if is_legal else [node]
