"""Expressions as isl sees them: piecewise affine functions of loop indices and parameters.

A parameter is any expression that is fixed during a run of the region and is not itself affine
in other parameters, such as `A.shape[0]` or `n * m`.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import islpy as isl

from .expr import Expr, describe, index, postorder
from .limits import PARAMETER_MAGNITUDE
from .names import ISL_INDEX, HostIndex, PointIndex, SourceIndex

_RELATIONS = {"eq": "=", "ne": "!=", "slt": "<", "sle": "<=", "sgt": ">", "sge": ">="}
_ARITHMETIC = ("add", "sub", "mul", "shl", "ashr", "and", "floordiv", "floormod")
_RESERVED = re.compile(
    ISL_INDEX.pattern
    + r"|exists|and|or|implies|not|infty|infinity|nan|min|max|rat|true|false|ceild|floord|mod|ceil|floor",
    re.IGNORECASE,
)
_MOST_PIECES = 12
_LONGEST_TEXT = 2000
_MOST_WEIGHT = 2**16


def loop_index(depth: int) -> Expr:
    """The index of the loop that `depth` other loops surround."""
    return index(SourceIndex.numbered(depth))


def host_index(number: int) -> Expr:
    """The schedule's host loops are numbered from 0 inwards. Those that a mapping adds take any other number."""
    return index(HostIndex.numbered(number))


def point_index(axis: int) -> Expr:
    return index(PointIndex.numbered(axis))


def dimensions(count: int, prefix: str = "i") -> str:
    return ", ".join(f"{prefix}{k}" for k in range(count))


def outputs(relation: isl.Map, start: int, stop: int) -> isl.Map:
    """With only the dimensions of its range from `start` to `stop`."""
    out = isl.dim_type.out
    return relation.project_out(out, stop, relation.dim(out) - stop).project_out(out, 0, start)


def both(*conditions: str) -> str:
    return " and ".join(filter(None, conditions))


@dataclass(frozen=True)
class Form:
    """An affine value, as pieces of isl text: (where it applies, what it is there)."""

    pieces: tuple[tuple[str, str], ...]
    weight: float
    """The value is at most this many times the largest index or parameter in it."""

    def relation(self, other: str) -> str:
        """The constraint `other = self`."""
        return "(" + " or ".join(f"({both(where, f'{other} = {value}')})" for where, value in self.pieces) + ")"

    @property
    def is_small(self) -> bool:
        length = sum(len(where) + len(value) for where, value in self.pieces)
        return len(self.pieces) <= _MOST_PIECES and self.weight <= _MOST_WEIGHT and length <= _LONGEST_TEXT


def is_extent(parameter: Expr) -> bool:
    return parameter.op == "input" and ".shape[" in parameter.value


def too_large(parameter: Expr) -> str:
    """The key of the assumption that lets `parameter` be a parameter of the model."""
    return f"`{describe(parameter)}` is beyond {PARAMETER_MAGNITUDE:.0e}"


class Affine:
    """The translation for one region. It gives None for what is not affine."""

    def __init__(
        self, dropped: frozenset[str] = frozenset(), parameters: Mapping[str, Expr] | None = None, closed: bool = False
    ) -> None:
        """If `closed`, it adds no parameter, as the model is finished and has an assumption about each."""
        self.parameters = dict(parameters or {})
        self._dropped, self._closed = dropped, closed
        self._identifiers: dict[object, str] = {value: name for name, value in self.parameters.items()}
        self._forms: dict[Expr, Form | None] = {}
        self._conditions: dict[Expr, str | None] = {}

    def identifier(self, key: object, hint: str) -> str:
        """A name for `key` that isl can parse, and that is as near to `hint` as may be."""
        if key not in self._identifiers:
            name = re.sub(r"[^A-Za-z0-9]+", "_", hint.replace(".shape[", "_")).strip("_")
            name = name if name[:1].isalpha() else "t" + name
            while _RESERVED.fullmatch(name) or name in self._identifiers.values():
                name += "_"
            self._identifiers[key] = name
        return self._identifiers[key]

    def value(self, expr: Expr) -> Form | None:
        self._translate(expr)
        return self._forms[expr]

    def condition(self, expr: Expr) -> str | None:
        self._translate(expr)
        return self._conditions[expr]

    def constraints(self, guard: Iterable[Expr]) -> str:
        """The affine terms of `guard`."""
        return both(*(self.condition(term) or "" for term in guard))

    def set(self, depth: int, constraints: str, name: str = "") -> isl.Set:
        return isl.Set(self._text(f"{name}[{dimensions(depth)}]", constraints))

    def map(self, name: str, depth: int, target: str, values: Sequence[Expr], constraints: str) -> isl.Map:
        """From loop indices to `target[values]`, where a value that is not affine may be anything."""
        forms = (self.value(value) for value in values)
        equations = (form.relation(f"o{k}") for k, form in enumerate(forms) if form)
        spaces = f"{name}[{dimensions(depth)}] -> {target}[{dimensions(len(values), 'o')}]"
        return isl.Map(self._text(spaces, both(constraints, *equations))).coalesce()

    def where(self, constraints: str) -> isl.Set:
        """A set with no dimensions, in which the indices are parameters too."""
        return isl.Set(self._text("", constraints, indices=True))

    def satisfying(self, *conditions: Expr) -> isl.Set:
        """The same for expressions. Those that are not affine are left out."""
        return self.where(self.constraints(conditions))

    def _text(self, spaces: str, constraints: str, indices: bool = False) -> str:
        words = dict.fromkeys(re.findall(r"\w+", constraints))
        names = [word for word in words if word in self.parameters or (indices and ISL_INDEX.fullmatch(word))]
        return f"[{', '.join(names)}] -> {{ {spaces} : {constraints or 'true'} }}"

    def extents_are_sizes(self, points: isl.Set) -> isl.Set:
        """The part of `points` in which no extent of an array is negative."""
        for position, name in enumerate(points.get_var_names(isl.dim_type.param)):
            if is_extent(self.parameters[name]):
                points = points.lower_bound_val(isl.dim_type.param, position, 0)
        return points

    def _translate(self, root: Expr) -> None:
        def expands(node: Expr) -> bool:
            is_whole = node.op in ("select", "call") and not node.free
            return node not in self._forms and node.type in ("i1", "i64", "i32") and not is_whole

        for node in postorder([root], expands):
            if node not in self._forms:
                inner = expands(node)
                self._conditions[node] = self._condition(node) if inner and node.type == "i1" else None
                form = self._form(node) if inner and node.type != "i1" else None
                self._forms[node] = form if form and form.is_small else self._parameter(node)

    def _parameter(self, node: Expr) -> Form | None:
        if node.free or node.type != "i64" or node.op == "const" or too_large(node) in self._dropped:
            return None
        if self._closed and node not in self._identifiers:
            return None
        leaf = node.args[0] if node.op == "sext" else node
        name = self.identifier(node, leaf.value if leaf.op == "input" else f"value{len(self.parameters)}")
        self.parameters[name] = node
        return Form((("", name),), 1)

    def _form(self, node: Expr) -> Form | None:
        if node.op in ("const", "index"):
            return Form((("", str(node.value)),), abs(node.value) / PARAMETER_MAGNITUDE if node.op == "const" else 1)
        if node.op in ("sext", "narrow"):
            return self._forms[node.args[0]]
        if node.op == "select":
            return self._choice(*node.args)
        if node.type != "i64" or node.op not in _ARITHMETIC:
            return None
        left, right = (self._forms[arg] for arg in node.args)
        if not left or not right:
            return None
        if node.op in ("add", "sub"):
            sign = "+" if node.op == "add" else "-"
            pairs = itertools.product(left.pieces, right.pieces)
            pieces = tuple((both(p, q), f"{a} {sign} ({b})") for (p, a), (q, b) in pairs)
            return Form(pieces, left.weight + right.weight)
        return _by_constant(node.op, left, node.args[1].value) if node.args[1].op == "const" else None

    def _choice(self, condition: Expr, yes: Expr, no: Expr) -> Form | None:
        first, second = self._forms[yes], self._forms[no]
        if not (first and second and (holds := self._conditions[condition]) and (fails := self.condition(~condition))):
            return None
        pieces = [(both(holds, where), value) for where, value in first.pieces]
        pieces += [(both(fails, where), value) for where, value in second.pieces]
        return Form(tuple(pieces), max(first.weight, second.weight))

    def _condition(self, node: Expr) -> str | None:
        if node.op == "const":
            return "true" if node.value else "false"
        if node.op in ("and", "or"):
            a, b = (self._conditions[arg] for arg in node.args)
            return f"({a} {node.op} {b})" if a and b and len(a + b) < _LONGEST_TEXT else None
        if node.op not in _RELATIONS:
            return None
        left, right = (self._forms[arg] for arg in node.args)
        if not left or not right or len(left.pieces) * len(right.pieces) > _MOST_PIECES:
            return None
        pairs = itertools.product(left.pieces, right.pieces)
        return "(" + " or ".join(f"({both(p, q, f'{a} {_RELATIONS[node.op]} {b}')})" for (p, a), (q, b) in pairs) + ")"


def _by_constant(op: str, form: Form, constant: int) -> Form | None:
    if op in ("shl", "ashr") and 0 <= constant < 32:
        op, constant = "mul" if op == "shl" else "floordiv", 1 << constant
    elif op == "and" and constant > 0 and constant & (constant + 1) == 0:
        op, constant = "floormod", constant + 1
    if op == "mul":
        pattern, weight = f"{constant}*({{}})", form.weight * abs(constant)
    elif op in ("floordiv", "floormod") and 0 < constant <= _MOST_WEIGHT:
        pattern, weight = f"floor(({{}})/{constant})" if op == "floordiv" else f"(({{}}) mod {constant})", form.weight
    else:
        return None
    return Form(tuple((where, pattern.format(value)) for where, value in form.pieces), weight)


def as_parameters(points: isl.Set, names: Sequence[str]) -> isl.Set:
    """Turn the dimensions of `points` into the parameters `names`."""
    parameter, dimension = isl.dim_type.param, isl.dim_type.set
    for k, name in enumerate(names):
        points = points.set_dim_id(dimension, k, isl.Id.read_from_str(points.get_ctx(), name))
    return points.move_dims(parameter, points.dim(parameter), dimension, 0, len(names)).params()
