"""The number of points in an isl set, in closed form: a polynomial in the parameters for each of some cases."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache, cached_property, lru_cache

import islpy as isl

from .affine import loop_index
from .expr import FALSE, TRUE, Expr, Substitution, all_of, const, index, product, select, total
from .floats import float_product, float_total, volume
from .from_isl import FromIsl

_MOST_CASES = 24
_IN, _OUT, _PARAM, _DIV = isl.dim_type.in_, isl.dim_type.out, isl.dim_type.param, isl.dim_type.div
_STEP = index("step")


@dataclass(frozen=True)
class _Polynomial:
    terms: Mapping[tuple[Expr, ...], Fraction]
    """Coefficients, by the integer expressions that they multiply."""

    @staticmethod
    def of(value: Expr | Fraction | int) -> _Polynomial:
        if isinstance(value, Expr) and value.op != "const":
            return _Polynomial({(value,): Fraction(1)})
        return _Polynomial({(): Fraction(value.value if isinstance(value, Expr) else value)})

    def __add__(self, other: _Polynomial) -> _Polynomial:
        sums = {term: self.terms.get(term, 0) + other.terms.get(term, 0) for term in (*self.terms, *other.terms)}
        return _Polynomial({term: Fraction(value) for term, value in sums.items() if value})

    def __mul__(self, other: _Polynomial) -> _Polynomial:
        pairs = itertools.product(self.terms.items(), other.terms.items())
        return sum((_Polynomial({tuple(sorted(s + t, key=repr)): a * b}) for (s, a), (t, b) in pairs), _Polynomial({}))

    def __pow__(self, exponent: int) -> _Polynomial:
        return math.prod([self] * exponent, start=_Polynomial.of(1))

    def powers_of(self, name: Expr) -> Iterator[tuple[int, _Polynomial]]:
        for term, coefficient in self.terms.items():
            yield term.count(name), _Polynomial({tuple(factor for factor in term if factor is not name): coefficient})

    def summed(self, name: Expr, first: _Polynomial, last: _Polynomial, step: int) -> _Polynomial:
        """Over `name` = `first`, `first + step`, ..., `last`."""
        of, zero = _Polynomial.of, _Polynomial({})
        value, count = first + of(_STEP) * of(step), (last + first * of(-1)) * of(Fraction(1, step)) + of(1)
        shifted = sum((rest * value**power for power, rest in self.powers_of(name)), zero)
        terms = ((rest, k, c) for power, rest in shifted.powers_of(_STEP) for k, c in enumerate(_power_sum(power)))
        return sum((rest * of(coefficient) * count**k for rest, k, coefficient in terms), zero)


@cache
def _power_sum(power: int) -> tuple[Fraction, ...]:
    """The coefficients of 0**p + ... + (n - 1)**p in n. They follow from summing (t + 1)**(p + 1) - t**(p + 1)."""
    coefficients = [Fraction(k == power + 1) for k in range(power + 2)]
    for lower in range(power):
        for k, coefficient in enumerate(_power_sum(lower)):
            coefficients[k] -= math.comb(power + 1, lower) * coefficient
    return tuple(coefficient / (power + 1) for coefficient in coefficients)


@dataclass(frozen=True, eq=False)
class Count:
    cases: tuple[tuple[Expr, _Polynomial], ...]
    """The count is the sum of the polynomials whose conditions hold."""

    def at(self, known: Mapping[Expr, Expr]) -> int | None:
        """None if it depends on an input that is not `known`."""
        value, total = Substitution(known), Fraction(0)
        for condition, polynomial in self.cases:
            if (holds := value(condition)).op != "const":
                return None
            for term, coefficient in polynomial.terms.items() if holds is TRUE else ():
                if any(value(factor).op != "const" for factor in term):
                    return None
                total += coefficient * math.prod(value(factor).value for factor in term)
        return round(total)

    def is_at_most(self, most: int) -> Expr:
        """Roughly, and in few integer operations: each case is held to it alone, and a huge count may wrap around."""
        tests = []
        for condition, polynomial in self.cases:
            scale = math.lcm(*(each.denominator for each in polynomial.terms.values()))
            points = total(product(term) * int(each * scale) for term, each in polynomial.terms.items())
            tests.append((points <= most * scale) | (~condition if len(self.cases) > 1 else FALSE))
        return all_of(tests)

    @cached_property
    def estimate(self) -> Expr:
        """As a double."""
        cases = []
        for condition, polynomial in self.cases:
            terms = (float_product([volume(t), const(float(c), "double")]) for t, c in polynomial.terms.items())
            cases.append(select(condition, float_total(terms), const(0, "double")))
        return float_total(cases)


@dataclass(frozen=True)
class _Unhashed:
    points: isl.Set = field(compare=False)


def count(points: isl.Set, parameters: Mapping[str, Expr]) -> Count:
    """Exact, unless a bound rounds an outer index, as `i // 2` does, or there are too many cases.

    The rounding is then left out, or a box around the points is counted.
    """
    return _count(str(points.reset_tuple_id()), _Unhashed(points), tuple(parameters.items()))


@lru_cache(maxsize=256)
def _count(text: str, given: _Unhashed, parameters: tuple[tuple[str, Expr], ...]) -> Count:
    """The statements of a loop share their count."""
    points, from_isl = given.points, FromIsl(dict(parameters))
    cases = list(itertools.islice(_sums(points.coalesce(), _Polynomial.of(1), from_isl), _MOST_CASES + 1))
    if len(cases) > _MOST_CASES:
        bounds = (from_isl.bounds(points, k) for k in range(points.dim(isl.dim_type.set)))
        box = math.prod((_Polynomial.of(last - first + 1) for first, last in bounds), start=_Polynomial.of(1))
        cases = [(points, box)]
    return Count(tuple((from_isl.condition(where), polynomial) for where, polynomial in cases))


def _sums(points: isl.Set, weight: _Polynomial, from_isl: FromIsl) -> Iterator[tuple[isl.Set, _Polynomial]]:
    """The sum of `weight` over the points, from the innermost dimension outwards."""
    if not (rank := points.dim(isl.dim_type.set)):
        yield from [] if points.is_empty() else [(points, weight)]
        return
    for part in (piece.to_set() for piece in points.compute_divs().make_disjoint().get_basic_sets()):
        line = isl.Map.from_domain(part).move_dims(_OUT, 0, _IN, rank - 1, 1)
        step = part.get_stride(rank - 1).to_python()
        ends = (_pieces(bound, from_isl) for bound in (line.dim_min(0), line.dim_max(0)))
        for (lowest, first), (highest, last) in itertools.product(*ends):
            summed = weight.summed(loop_index(rank - 1), first, last, step)
            yield from _sums(lowest.intersect(highest).coalesce(), summed, from_isl)


def _pieces(bound: isl.PwAff, from_isl: FromIsl) -> list[tuple[isl.Set, _Polynomial]]:
    """A bound that only the parameters decide is one factor, whatever minima and maxima it has."""
    domain, rank = bound.domain(), bound.dim(_IN)
    if bound.n_piece() > 1 and (fixed := isl.Map.from_pw_aff(bound).project_out(_IN, 0, rank)).is_single_valued():
        return [(domain, _Polynomial.of(from_isl.value(fixed.range().dim_max(0))))]
    return [(where, _linear(value, from_isl)) for where, value in bound.get_pieces()]


def _linear(value: isl.Aff, from_isl: FromIsl) -> _Polynomial:
    of, rank = _Polynomial.of, value.dim(_IN)
    if not value.involves_dims(_IN, 0, rank) and value.get_denominator_val().is_one():
        return of(from_isl.value(isl.PwAff.from_aff(value.project_domain_on_params())))
    total = of(Fraction(str(value.get_constant_val())))
    for kind in (_IN, _PARAM, _DIV):
        for k in range(value.dim(kind)):
            if coefficient := Fraction(str(value.get_coefficient_val(kind, k))):
                total += of(coefficient) * _variable(value, kind, k, from_isl)
    return total


def _variable(value: isl.Aff, kind: isl.dim_type, position: int, from_isl: FromIsl) -> _Polynomial:
    if kind == _IN:
        return _Polynomial.of(loop_index(position))
    if kind == _PARAM:
        space = isl.LocalSpace.from_space(value.get_domain_space())
        return _linear(isl.Aff.var_on_domain(space, kind, position), from_isl)
    quotient = value.get_div(position)
    if not quotient.involves_dims(_IN, 0, value.dim(_IN)):
        return _linear(quotient.floor(), from_isl)
    divisor = quotient.get_denominator_val().to_python()
    return _linear(quotient, from_isl) + _Polynomial.of(Fraction(1 - divisor, 2 * divisor))  # the mean loss in rounding
