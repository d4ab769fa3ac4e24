"""Arithmetic on estimates, which are expressions in float64."""

from collections.abc import Iterable
from functools import reduce

from ...scop.expr import Expr, const, make, select


def number(value: Expr | float) -> Expr:
    return value if isinstance(value, Expr) else const(value, "double")


def total(terms: Iterable[Expr | float]) -> Expr:
    return reduce(lambda a, b: make("fadd", "double", a, number(b)), terms, number(-0.0))


def times(a: Expr, b: Expr | float) -> Expr:
    return make("fmul", "double", a, number(b))


def less(a: Expr, b: Expr) -> Expr:
    return make("folt", "i1", a, b)


def least(a: Expr, b: Expr) -> Expr:
    return select(less(a, b), a, b)


def most(a: Expr, b: Expr) -> Expr:
    return select(less(a, b), b, a)
