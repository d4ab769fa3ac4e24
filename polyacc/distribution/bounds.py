"""The domain of a statement as bounds on each of its loops, which need no isl to be evaluated."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

import islpy as isl

from ..scop.affine import as_parameters, loop_index
from ..scop.effects import Guard
from ..scop.expr import ZERO, Expr, ceil_div, conjuncts, const, total
from ..scop.model import Scop, Statement

_SET = isl.dim_type.set
_Ends = tuple[tuple[Expr, ...], tuple[Expr, ...]]
"""The starts and the stops of one loop."""


@dataclass(frozen=True)
class Bounds:
    starts: tuple[tuple[Expr, ...], ...]
    """For each loop, values that its index is not below. They depend on the inputs and the indices outside it."""
    stops: tuple[tuple[Expr, ...], ...]
    conditions: Guard
    """What else holds in the domain."""

    def map(self, change: Callable[[Expr], Expr]) -> Bounds:
        starts, stops = (tuple(tuple(map(change, ends)) for ends in side) for side in (self.starts, self.stops))
        return Bounds(starts, stops, conjuncts(*map(change, self.conditions)))

    def terms(self) -> Iterator[Expr]:
        """The domain, as conditions."""
        for depth, (starts, stops) in enumerate(zip(self.starts, self.stops, strict=True)):
            yield from (loop_index(depth) >= start for start in starts)
            yield from (loop_index(depth) < stop for stop in stops)
        yield from self.conditions


@lru_cache(1024)
def bounds_of(statement: Statement, scop: Scop) -> Bounds:
    domain, names = statement.domain, [loop_index(depth).value for depth in range(statement.depth)]
    for depth, name in enumerate(names):
        domain = domain.set_dim_name(_SET, depth, name)
    around = domain.remove_divs().convex_hull()
    leaves = {**scop.parameters, **{loop_index(k).value: loop_index(k) for k in range(statement.depth)}}
    ends = [_closed(_ends(around, depth, leaves), domain, depth, scop) for depth in range(statement.depth)]
    rest = around.to_set().params() if around.to_set().is_subset(domain) else as_parameters(domain, names)
    conditions = conjuncts(scop.from_isl.condition(rest))
    return Bounds(tuple(starts for starts, _ in ends), tuple(stops for _, stops in ends), conditions)


def _closed(ends: _Ends, domain: isl.Set, depth: int, scop: Scop) -> _Ends:
    """The hull of a union such as `j < i or j < m` is open, so its end is the farthest that the loop ever goes."""
    if all(ends):
        return ends
    least, most = scop.from_isl.bounds(domain, depth)
    return ends[0] or (least,), ends[1] or (most + 1,)


def _ends(domain: isl.BasicSet, depth: int, leaves: Mapping[str, Expr]) -> _Ends:
    outer = domain.project_out(_SET, depth + 1, domain.dim(_SET) - depth - 1).remove_divs()
    starts: list[Expr] = []
    stops: list[Expr] = []
    for constraint in outer.get_constraints():
        factors = {name: value.to_python() for name, value in constraint.get_coefficients_by_name().items()}
        own = factors.pop(loop_index(depth).value, 0)
        for sign in (1, -1)[: 1 + constraint.is_equality()] if own else ():
            # sign * (own * index + rest) >= 0
            side = -sign if sign * own > 0 else sign
            rest = _sum({name: side * factor for name, factor in factors.items()}, leaves)
            if sign * own > 0:
                starts.append(ceil_div(rest, abs(own)))
            else:
                stops.append(rest // abs(own) + 1)
    return tuple(starts), tuple(stops)


def _sum(factors: Mapping[str | int, int], leaves: Mapping[str, Expr]) -> Expr:
    named = sorted((name, factor) for name, factor in factors.items() if isinstance(name, str))
    value = total(leaves[name] * factor for name, factor in named if factor > 0)
    for name, factor in named:
        value -= leaves[name] * -factor if factor < 0 else ZERO
    return value + const(factors.get(1, 0))
