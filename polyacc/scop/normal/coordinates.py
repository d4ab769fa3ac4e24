"""Give a search over all pairs the number of its coordinates as a constant, if a call has only a few.

    for i: for j: (for k in range(x.shape[1]): d += ...); best = min(best, d)   ->   ... for k in range(3) ...

With many coordinates, the distances are a product in tiles, and go through memory. With few they stay in registers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import islpy as isl

from ..affine import Affine, loop_index
from ..dependences import nests
from ..expr import ZERO, Expr
from ..interface import Assumption
from ..model import Scop, Statement

MOST_COORDINATES = 4
ANY_COORDINATES = "few coordinates"
"""A variant that drops this key serves any number of them, as a stored file has to."""


def fix_coordinates(scop: Scop) -> Scop:
    """The first model assumes that they are many. The variant for a call with 3 assumes that they are 3."""
    for nest in nests(scop.statements) if ANY_COORDINATES not in scop.dropped else ():
        for name, line in dict(_coordinate_counts(scop, nest)).items():
            count = scop.parameters[name]
            keys = {n: f"{line}: there are {n} coordinates" for n in range(1, MOST_COORDINATES + 1)}
            if known := next((n for n, key in keys.items() if key in scop.dropped), None):
                reason = f"the number of coordinates is not {known}"
                new = [Assumption(~count.equals(known), reason, line, ANY_COORDINATES)]
                own = (each for each in scop.statements if each.position[0] == nest[0].position[0])
                fixed = {each: _with_value(scop, each, name, known) for each in own}
                scop = replace(scop, statements=tuple(fixed.get(each, each) for each in scop.statements))
            else:
                new = [Assumption(count.equals(n), key.partition(": ")[2], line, key) for n, key in keys.items()]
            scop = replace(scop, assumptions=(*scop.assumptions, *new))
    return scop


def _coordinate_counts(scop: Scop, nest: Sequence[Statement]) -> Iterator[tuple[str, int]]:
    """The parameters that are the lengths of sums over a pair, where the loop over its second member reduces those."""
    names = {value: name for name, value in scop.parameters.items()}
    for statement in (each for each in nest if each.depth > 2 and each.reductions):
        sums = [each.array for each in statement.stores if scop.arrays[each.array].scope == statement.depth - 1]
        users = (each for each in nest if each.position > statement.position and any(map(each.accesses_to, sums)))
        if _is_over_pairs(statement) and any(_reduces(each, loop_index(statement.depth - 2)) for each in users):
            first, last = scop.from_isl.bounds(statement.domain, statement.depth - 1)
            if first is ZERO and last + 1 in names:
                yield names[last + 1], statement.line


def _is_over_pairs(statement: Statement) -> bool:
    """Whether it reads a row for the one index, and a row for the other."""
    first, second, inner = (loop_index(statement.depth - k).value for k in (3, 2, 1))
    indices = [{name for each in access.effect.subscripts for name in each.free} for access in statement.accesses]
    return {frozenset(each & {first, second}) for each in indices if inner in each} >= {
        frozenset([first]),
        frozenset([second]),
    }


def _reduces(statement: Statement, index: Expr) -> bool:
    cells = (each.updates[0].subscripts for each in statement.reductions)
    return any(all(index.value not in subscript.free for subscript in cell) for cell in cells)


def _with_value(scop: Scop, statement: Statement, name: str, value: int) -> Statement:
    count = scop.parameters[name]
    given = Affine(parameters=scop.parameters, closed=True).satisfying(count.equals(value))

    def fixed(points: isl.Set | isl.Map) -> isl.Set | isl.Map:
        points = points.intersect_params(given)
        return points.eliminate(isl.dim_type.param, points.find_dim_by_name(isl.dim_type.param, name), 1)

    accesses = tuple(replace(each, relation=fixed(each.relation)) for each in statement.accesses)
    return replace(statement, domain=fixed(statement.domain), accesses=accesses)
