"""End a loop where a guard would make the rest of it idle, as in a last block that is not full.

for j in range(m): if first + j < n: f(j)   ->   for j in range(min(m, n - first)): f(j)
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from functools import reduce

from ..ppcg.analysis.nesting import Part, instances, map_instances
from ..scop.counted import offset_from
from ..scop.effects import Load
from ..scop.expr import TRUE, Expr, Substitution, index, minimum


def cut_off(parts: Sequence[Part], name: str, known: Set[str]) -> tuple[Expr, tuple[Part, ...]] | None:
    """Where the loop over `name` can stop, in terms of the indices `known`, and its body without those guards."""
    guards = [effect.guard for member in instances(parts) for effect in member.body if not isinstance(effect, Load)]
    stops: dict[Expr, Expr] = {}
    for term in (term for first in guards[:1] for term in first if all(term in guard for guard in guards)):
        if term.op == "slt" and term.free <= {name, *known} and name not in term.args[1].free:
            offset = offset_from(index(name), term.args[0], {name})
            stops |= {term: term.args[1] - offset} if offset else {}
    if not stops:
        return None
    holding = Substitution(dict.fromkeys(stops, TRUE))
    return reduce(minimum, stops.values()), tuple(map_instances(p, lambda each: each.rewritten(holding)) for p in parts)
