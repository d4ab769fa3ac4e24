"""Read a `def` of the text formats as effects. Names are followed as the statements would assign them."""

from __future__ import annotations

import ast
import itertools
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from ..scop.effects import Allocate, Carried, Effect, For, Guard, Load, Store, Trap, While
from ..scop.expr import ZERO, Expr, all_of, conjuncts, index, input_, postorder, select, var
from ..scop.interface import Buffer, Source
from .expressions import TYPE_NAMES, ExpressionReader, Sized, Value
from .function import Routine, interface_of, model_name, user_name
from .kinds import Array, Kind, Number, format_kind, leaves, read_kind, read_number
from .syntax import arguments, callee, count, fault

_MOST_DEPENDENCES = 1 << 25
"""Each operation keeps the set of the loads and counters that it depends on, at about 32 bytes for each."""
_MOST_TERMS = 2000


def read_parameters(node: ast.FunctionDef) -> dict[str, Kind]:
    given = node.args
    if given.posonlyargs or given.vararg or given.kwonlyargs or given.kwarg or node.decorator_list:
        raise fault(node, f"`{node.name}` can have only plain parameters")
    parameters: dict[str, Kind] = {}
    for parameter in given.args:
        if not parameter.annotation or parameter.arg in parameters:
            raise fault(parameter, f"`{parameter.arg}` has to appear once, and with its type")
        parameters[parameter.arg] = read_kind(parameter.annotation)
    return parameters


def read_routine(function: str, node: ast.FunctionDef) -> Routine:
    parameters = read_parameters(node)
    results = {name: read_kind(kind) for name, kind in _keywords(node.returns).items()}
    *body, last = node.body if isinstance(node.body[-1], ast.Return) else [*node.body, ast.Return(None)]
    returned = _keywords(last.value if isinstance(last, ast.Return) else None)
    if returned.keys() != results.keys():
        raise fault(node.body[-1], f"`{node.name}` has to end by returning {', '.join(results) or 'nothing'}")
    reader = _Reader({name: _given(name, kind) for name, kind in parameters.items()})
    effects = tuple(reader.block(body, ()))
    outputs = tuple(output for name, kind in results.items() for output in reader.result(returned[name], kind))
    interface, locals_ = interface_of(parameters, results), tuple(reader.locals.values())
    source = Source(function, reader.first_line, "", interface, locals_, (), frozenset(reader.distinct))
    return Routine(parameters, results, source, effects, outputs)


def _keywords(node: ast.expr | None) -> Mapping[str, ast.expr]:
    if node is None:
        return {}
    if not isinstance(node, ast.Call) or callee(node) != "dict" or node.args or not all(k.arg for k in node.keywords):
        raise fault(node, "{} is not of the form `dict(name=...)`")
    return {str(keyword.arg): keyword.value for keyword in node.keywords}


def _given(name: str, kind: Kind) -> Value:
    if isinstance(kind, Array):
        return Sized(buffer := kind.buffer(model_name(name)), buffer.shape)
    if isinstance(kind, Number):
        parts = tuple(input_(model_name(path), kind.type) for path, _ in leaves(name, kind))
        return parts if kind.parts > 1 else parts[0]
    return tuple(_given(f"{name}[{k}]", item) for k, item in enumerate(kind or ()))


def _assigned(body: Sequence[ast.stmt]) -> list[str]:
    """In the order of their last assignments."""
    nodes = (node for statement in body for node in ast.walk(statement))
    targets = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    targets.sort(key=lambda node: (node.lineno, node.col_offset), reverse=True)
    return list(dict.fromkeys(node.id for node in targets))[::-1]


class _MeteredReader(ExpressionReader):
    """The sets of a chain of operations grow with its square, so a short text could fill any memory."""

    def __init__(self, names: Mapping[str, Value]) -> None:
        super().__init__(names)
        self._seen: set[Expr] = set()
        self._dependences = 0

    def value(self, node: ast.expr) -> Value:
        _check_terms(node)
        return self.counted(found, node) if isinstance(found := super().value(node), Expr) else found

    def counted(self, root: Expr, where: ast.AST) -> Expr:
        for node in postorder([root], lambda node: node not in self._seen):
            self._dependences += 0 if node in self._seen else len(node.free)
            self._seen.add(node)
        if self._dependences > _MOST_DEPENDENCES:
            raise fault(where, "the code is too large: its values depend on too many loads")
        return root


def _check_terms(node: ast.expr) -> None:
    terms = node.values if isinstance(node, ast.BoolOp) else node.comparators if isinstance(node, ast.Compare) else []
    if len(terms) > _MOST_TERMS:
        raise fault(node, f"this condition is too long: the limit is {_MOST_TERMS:,} terms")


class _Reader:
    def __init__(self, names: dict[str, Value]) -> None:
        self._names, self._line, self._numbers = ChainMap(names), 0, itertools.count()
        self._read = _MeteredReader(self._names)
        self.first_line = 0
        self.locals: dict[str, Buffer] = {}
        self.distinct: set[frozenset[str]] = set()

    @contextmanager
    def _scope(self) -> Iterator[dict[str, Value]]:
        """What is assigned meanwhile goes into the dict, and is then forgotten here."""
        assigned: dict[str, Value] = {}
        self._names.maps.insert(0, assigned)
        yield assigned
        del self._names.maps[0]

    def _fresh(self, type: str) -> Expr:
        return var(f"v{next(self._numbers)}", type)

    def result(self, node: ast.expr, kind: Kind) -> Iterator[Expr]:
        if isinstance(kind, Number) and kind.parts == 1:
            yield self._read.scalar(node, kind.type)
            return
        parts = tuple(part for _, part in leaves("", kind)) if isinstance(kind, Number) else kind
        if not isinstance(parts, tuple) or not isinstance(node, ast.Tuple) or len(node.elts) != len(parts):
            raise fault(node, f"{{}} cannot be returned as {format_kind(kind)}")
        for item, part in zip(node.elts, parts, strict=True):
            yield from self.result(item, part)

    def block(self, body: Sequence[ast.stmt], guard: Guard) -> Iterator[Effect]:
        for node in body:
            yield from self._statement(node, guard)

    def _statement(self, node: ast.stmt, guard: Guard) -> Iterator[Effect]:
        match node:
            case ast.Pass():
                pass
            case ast.Expr() if callee(node) == "line":
                self._line = count(arguments(node, "number")["number"])
                self.first_line = self.first_line or self._line
            case ast.Expr() if callee(node) == "distinct":
                pair = arguments(node, "first", "second").values()
                self.distinct.add(frozenset(self._read.array(array).buffer.name for array in pair))
            case ast.Raise(None):
                yield Trap(guard, self._line)
            case ast.Assign([ast.Subscript() as target], value):
                array, subscripts = self._read.subscripts(target)
                stored = self._read.scalar(value, array.buffer.type)
                yield Store(guard, self._line, array.buffer.name, subscripts, stored)
            case ast.Assign([ast.Name() as target], ast.Call() as value) if callee(value) == "empty":
                yield self._allocation(target, value, guard)
            case ast.Assign([ast.Name() as target], ast.Subscript(whole) as value) if self._is_array(whole):
                array, subscripts = self._read.subscripts(value)
                self._assign(target, result := self._fresh(array.buffer.type))
                yield Load(guard, self._line, array.buffer.name, subscripts, result)
            case ast.Assign([ast.Name() as target], value):
                self._assign(target, self._read.scalar(value))
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                for each, found in zip(targets, [self._read.scalar(value) for value in values], strict=True):
                    self._assign(each, found)
            case ast.If():
                yield from self._branch(node, guard)
            case ast.For(ast.Name(name), ast.Call() as span, _, []) if callee(span) in ("range", "prange"):
                yield self._for(node, name, span, guard)
            case ast.While(ast.Constant(True), [*body, ast.If(ast.UnaryOp(ast.Not(), again), [ast.Break()], [])], []):
                with self._loop(body) as carried:
                    line, effects, repeats = self._line, tuple(self.block(body, ())), self._read.scalar(again, "i1")
                yield While(guard, line, repeats, tuple(carried), effects)
            case _:
                raise fault(node, "{} is not a statement of this format")

    def _is_array(self, node: ast.expr) -> bool:
        return isinstance(self._read.value(node), Sized)

    def _assign(self, target: ast.expr, value: Expr) -> None:
        if not isinstance(target, ast.Name) or not isinstance(old := self._names.get(target.id, value), Expr):
            raise fault(target, "{} cannot be assigned a number")
        if old.type != value.type:
            raise fault(target, f"{{}} is {TYPE_NAMES[old.type]}, and is assigned {TYPE_NAMES[value.type]}")
        self._names[target.id] = value

    def _allocation(self, target: ast.Name, call: ast.Call, guard: Guard) -> Allocate:
        given, name = arguments(call, "shape", "type"), model_name(target.id)
        if target.id in self._names or name in self.locals:
            raise fault(target, "{} is already in use")
        if not isinstance(given["shape"], ast.Tuple):
            raise fault(given["shape"], "{} is not a tuple")
        shape = tuple(self._read.scalar(extent, "i64") for extent in given["shape"].elts)
        self.locals[name] = Array(read_number(given["type"]), len(shape), "C").buffer(name)
        self._names[target.id] = Sized(self.locals[name], shape)
        return Allocate(guard, self._line, name, shape)

    def _branch(self, node: ast.If, guard: Guard) -> Iterator[Effect]:
        """A name that only one branch knows stays known. Elsewhere its value is arbitrary."""
        _check_terms(test := node.test)
        parts = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]
        terms = [self._read.scalar(part, "i1") for part in parts]
        condition = self._read.counted(all_of(terms), node)
        with self._scope() as yes:
            yield from self.block(node.body, conjuncts(*guard, *terms))
        with self._scope() as no:
            yield from self.block(node.orelse, conjuncts(*guard, ~condition))
        for name, assigned in (yes | no).items():
            before = self._names.get(name, assigned)
            value, other = yes.get(name, before), no.get(name, before)
            if other is not value:
                if not isinstance(value, Expr) or not isinstance(other, Expr) or value.type != other.type:
                    raise fault(node, f"`{name}` has another type in each branch")
                value = self._read.counted(select(condition, value, other), node)
            self._names[name] = value

    def _for(self, node: ast.For, name: str, span: ast.Call, guard: Guard) -> For:
        if name in self._names:
            raise fault(node.target, "{} is already in use")
        if len(span.args) not in (1, 2) or span.keywords:
            raise fault(span, "`range` takes a stop, or a start and a stop")
        start, stop = [ZERO, *(self._read.scalar(bound, "i64") for bound in span.args)][-2:]
        with self._loop(node.body) as carried:
            counter = self._names[name] = index(f"n{next(self._numbers)}")
            line, body = self._line, tuple(self.block(node.body, ()))
        return For(guard, line, user_name(name), counter, start, stop, tuple(carried), body, callee(span) == "prange")

    @contextmanager
    def _loop(self, body: Sequence[ast.stmt]) -> Iterator[list[Carried]]:
        """A loop carries the names that have a value before it and are assigned in it. They are listed at its end."""
        before = {name: value for name in _assigned(body) if isinstance(value := self._names.get(name), Expr)}
        inside = {name: self._fresh(value.type) for name, value in before.items()}
        carried: list[Carried] = []
        with self._scope() as assigned:
            assigned |= inside
            yield carried
            following = {name: self._read.scalar(ast.Name(name)) for name in before}
        for name, first in before.items():
            final = self._names[name] = self._fresh(first.type)
            carried.append(Carried(inside[name], first, following[name], final, user_name(name)))
