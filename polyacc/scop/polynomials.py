"""Integer expressions multiplied out, so that what cancels is seen to."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from .expr import Expr, const, product, total

Monomial = tuple[Expr, ...]
_MOST_TERMS, _MOST_DEPTH = 16, 12


@dataclass(frozen=True)
class Polynomial:
    terms: Mapping[Monomial, int]
    """The coefficient of each product. A factor is anything but a sum, a product or a constant."""

    @staticmethod
    def of(value: Expr, depth: int = 0) -> Polynomial:
        if value.op == "const":
            return _collected([((), value.value)])
        if value.op in ("add", "sub", "mul") and value.type == "i64" and depth < _MOST_DEPTH:
            a, b = (Polynomial.of(arg, depth + 1) for arg in value.args)
            result = a + b if value.op == "add" else a - b if value.op == "sub" else a * b
            if len(result.terms) <= _MOST_TERMS:
                return result
        return Polynomial({(value,): 1})

    def __add__(self, other: Polynomial) -> Polynomial:
        return _collected([*self.terms.items(), *other.terms.items()])

    def __neg__(self) -> Polynomial:
        return Polynomial({monomial: -factor for monomial, factor in self.terms.items()})

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + -other

    def __mul__(self, other: Polynomial) -> Polynomial:
        pairs = itertools.product(self.terms.items(), other.terms.items())
        return _collected((tuple(sorted(m + n, key=repr)), a * b) for (m, a), (n, b) in pairs)

    @property
    def constant(self) -> int:
        return self.terms.get((), 0)

    @property
    def varying(self) -> Polynomial:
        """The terms that change during a run of the region."""
        return Polynomial({m: factor for m, factor in self.terms.items() if any(each.free for each in m)})

    @property
    def fixed(self) -> Polynomial:
        return self - self.varying

    @property
    def value(self) -> Expr:
        return total(product(monomial) * const(factor) for monomial, factor in self.terms.items())


def _collected(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    sums: Counter[Monomial] = Counter()
    for monomial, factor in terms:
        sums[monomial] += factor
    return Polynomial({monomial: factor for monomial, factor in sums.items() if factor})
