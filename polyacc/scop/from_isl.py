"""isl's sets, functions and AST expressions as `Expr`s."""

import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import islpy as isl

from .expr import Expr, any_of, const, index, maximum, minimum, select

_Op = isl.ast_expr_op_type
_BINARY: dict[Any, Callable[[Expr, Expr], Expr]] = {
    _Op.add: operator.add,
    _Op.sub: operator.sub,
    _Op.mul: operator.mul,
    **dict.fromkeys((_Op.div, _Op.fdiv_q, _Op.pdiv_q), operator.floordiv),
    **dict.fromkeys((_Op.pdiv_r, _Op.zdiv_r), operator.mod),  # `zdiv_r` is only ever compared with zero
    **dict.fromkeys((_Op.and_, _Op.and_then), lambda a, b: _truth(a) & _truth(b)),
    **dict.fromkeys((_Op.or_, _Op.or_else), lambda a, b: _truth(a) | _truth(b)),
    _Op.min: minimum,
    _Op.max: maximum,
    _Op.eq: Expr.equals,
    _Op.lt: operator.lt,
    _Op.le: operator.le,
    _Op.gt: operator.gt,
    _Op.ge: operator.ge,
}


def _truth(value: Expr) -> Expr:
    return value if value.type == "i1" else ~value.equals(0)


def one_axis(points: isl.Set, axis: int) -> isl.Set:
    """The values of one dimension."""
    later = points.dim(isl.dim_type.set) - axis - 1
    return points.project_out(isl.dim_type.set, axis + 1, later).project_out(isl.dim_type.set, 0, axis)


class FromIsl:
    """A name stands for the parameter of that name, or else for the index of that name."""

    def __init__(self, parameters: Mapping[str, Expr]) -> None:
        self._parameters = parameters

    def ast(self, node: isl.AstExpr) -> Expr:
        kind = node.get_type()
        if kind == isl.ast_expr_type.int:
            return const(node.get_val().to_python())
        if kind == isl.ast_expr_type.id:
            name = node.get_id().get_name()
            return self._parameters[name] if name in self._parameters else index(name)
        op, args = node.get_op_type(), [self.ast(node.get_op_arg(k)) for k in range(node.get_op_n_arg())]
        if op == _Op.minus:
            return const(0) - args[0]
        if op in (_Op.cond, _Op.select):
            return select(_truth(args[0]), args[1], args[2])
        return reduce(_BINARY[op], args)

    def ast_condition(self, node: isl.AstExpr) -> Expr:
        return _truth(self.ast(node))

    def condition(self, points: isl.Set) -> Expr:
        """Whether there is a point in `points`, as a condition on the parameters."""
        cases = points.params().compute_divs().coalesce()
        build = isl.AstBuild.from_context(isl.Set.universe(cases.get_space()))
        return any_of(self.ast_condition(build.expr_from_set(case.to_set())) for case in cases.get_basic_sets())

    def value(self, function: isl.PwAff) -> Expr:
        """A function of the parameters. Where it is undefined, the value is arbitrary."""
        function = function.coalesce()
        if function.n_piece() == 0:
            return const(0)
        return self.ast(isl.AstBuild.from_context(function.domain().params()).expr_from_pw_aff(function))

    def bounds(self, points: isl.Set, dimension: int, context: isl.Set | None = None) -> tuple[Expr, Expr]:
        """A lower and an upper bound, inclusive, of one dimension of a bounded set that is not empty."""
        line = one_axis(points, dimension).coalesce()
        if line.n_basic_set() <= 1:
            known = line.params().intersect(context) if context else line.params()
            return self.value(line.dim_min(0).gist_params(known)), self.value(line.dim_max(0).gist_params(known))
        # Comparing the parts inside isl takes time that is exponential in their number.
        lowest, highest = const(2**62), const(-(2**62))
        for part in (piece.to_set() for piece in line.get_basic_sets()):
            present = self.condition(part)
            lowest = select(present, minimum(lowest, self.value(part.dim_min(0))), lowest)
            highest = select(present, maximum(highest, self.value(part.dim_max(0))), highest)
        return lowest, highest
